"""The public LinearOperator."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._sparse.indices.validation import check_shape
from .._sparse.operands import check_dense
from .._torch.autograd import is_differentiated
from .matrix_free import MatrixFree, checked


class LinearOperator:
    """A matrix that is known only by its product with a vector.

    Args:
        matvec: matvec(x, *params), linear in x and written for one vector.
        shape: (rows, columns).
        params: the tensors that the operator depends on. Gradients flow to these and to nothing else.
        hermitian: whether the operator is its own adjoint, which lets "auto" use CG and MINRES.
        rmatvec: rmatvec(y, *params), the product with the conjugate transpose. Without it, autograd derives one.
    """

    def __init__(
        self,
        matvec: Callable[..., Tensor],
        shape: Sequence[int],
        params: Sequence[Tensor] = (),
        hermitian: bool = False,
        rmatvec: Callable[..., Tensor] | None = None,
    ) -> None:
        if not callable(matvec) or not (rmatvec is None or callable(rmatvec)):
            raise TypeError(f"{'rmatvec' if callable(matvec) else 'matvec'} must be callable")
        held = (params,) if isinstance(params, Tensor) else tuple(params)
        if not all(isinstance(param, Tensor) and param.layout == torch.strided for param in held):
            raise TypeError("params must be dense tensors")
        self._shape = check_shape(shape)
        if hermitian and self._shape[0] != self._shape[1]:
            raise ValueError(f"a Hermitian operator is square, but shape is {self._shape}")
        self._matvec, self._rmatvec, self._params, self._hermitian = matvec, rmatvec, held, bool(hermitian)

    @property
    def shape(self) -> torch.Size:
        """(rows, columns)."""
        return torch.Size(self._shape)

    @property
    def params(self) -> tuple[Tensor, ...]:
        """The tensors that were given, not copies."""
        return self._params

    @property
    def _form(self) -> MatrixFree:
        return MatrixFree(self._matvec, self._rmatvec, self._hermitian, self._shape)

    def __matmul__(self, x: Tensor) -> Tensor:
        """The product with a vector, or with each column of (*batch, n, k)."""
        check_dense("the dense operand", x)
        if x.shape[max(0, x.ndim - 2)] != self._shape[1]:
            raise ValueError(f"cannot multiply shapes {self._shape} and {tuple(x.shape)}")
        if x.ndim == 1:
            return self._matvec(x, *self._params)
        if x.numel() == 0:
            return x.new_zeros(*x.shape[:-2], self._shape[0], x.shape[-1])
        products = torch.stack([self._matvec(column, *self._params) for column in x.mT.flatten(0, -2)])
        return products.reshape(*x.shape[:-2], x.shape[-1], self._shape[0]).mT

    def _working_dtype(self, b: Tensor) -> torch.dtype:
        """Try the matvec once, to learn whether it is complex and to catch its mistakes before any solve."""
        complex_dtype = torch.promote_types(b.dtype, torch.complex64)
        dtype = complex_dtype if any(param.is_complex() for param in self._params) else b.dtype
        x = torch.zeros(self._shape[1], dtype=dtype, device=b.device)
        y = self._matvec(x, *(param.detach() for param in self._params))
        if isinstance(y, Tensor) and y.dtype == complex_dtype:
            x = x.to(complex_dtype)
        checked(y, self._shape[:1], x, "matvec")
        if y.requires_grad or (not torch.compiler.is_compiling() and is_differentiated(y)):
            raise ValueError(
                "matvec uses a tensor that is being differentiated but is not among the LinearOperator's params, "
                "so its gradient would be lost. Pass it in params, or detach it."
            )
        return x.dtype

    def __repr__(self) -> str:
        return f"LinearOperator(shape={self._shape}, params={len(self._params)}, hermitian={self._hermitian})"
