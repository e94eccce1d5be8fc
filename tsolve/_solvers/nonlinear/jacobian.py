"""The user's function f(x, *params), and its value and Jacobian at one point."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._kernels.probes import probe
from ..._operators.functions import VectorMap, checked, transpose_of
from ..._operators.matrix_free import LinearOperator
from ..._sparse.matrix import SparseMatrix, as_sparse
from ..._sparse.pattern import Pattern

JacobianOption = Pattern | Callable[..., Any] | None

_PROBES = 3


@dataclass(frozen=True)
class NonlinearFunction:
    """It takes and gives vectors, whatever shape the user's function has for x."""

    f: Callable[..., Tensor]
    shape: torch.Size
    jacobian: JacobianOption

    def __call__(self, x: Tensor, *params: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return checked(self.f(self.as_given(x), *params), self.shape, x, "f").reshape(-1)

    def recorded(self, x: Tensor, params: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """A copy of x that requires a gradient, and f of it. So f may itself differentiate, as an energy for forces."""
        with torch.inference_mode(False), torch.enable_grad():
            variable = x.detach().clone().requires_grad_()
            return variable, self(variable, *(p.clone() if p.is_inference() else p.detach() for p in params))

    def value(self, x: Tensor, params: Sequence[Tensor]) -> Tensor:
        return self.recorded(x, params)[1].detach()

    def as_given(self, x: Tensor) -> Tensor:
        """A copy, so that the user's function may work in place."""
        return x.clone().reshape(self.shape)


def noise_level(x: Tensor) -> float:
    """A residual that is this small relative to its terms says nothing more about x."""
    return 32 * torch.finfo(x.dtype).eps


def _agree(a: Tensor, b: Tensor, size: Tensor) -> bool:
    """To half of the digits. NaN is left for the solve to report."""
    return not ((a - b).abs() > math.sqrt(torch.finfo(size.dtype).eps) * (size + size.median())).any()


def _pullback(image: Tensor, variable: Tensor, y: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.autograd.grad(
            image, variable, y, retain_graph=True, create_graph=y.requires_grad, materialize_grads=True
        )[0]


class Linearisation:
    """f and its Jacobian J at x. Autograd's J is the reference, so a pattern or a matrix of the user's that would give
    a wrong gradient is refused."""

    def __init__(self, function: NonlinearFunction, x: Tensor, params: Sequence[Tensor]) -> None:
        variable, image = function.recorded(x, params)
        if not image.requires_grad:
            raise ValueError("autograd sees no dependence of f on x: write f in differentiable torch operations")
        self.value, self._x = image.detach(), x
        # Not a method: the matrix holds it, and a cycle would keep f's graph alive.
        self._adjoint_product = functools.partial(_pullback, image, variable)
        self._probes = torch.stack([probe(x, seed) for seed in range(_PROBES)], 1)
        if x.is_complex():
            self._check_holomorphic()
        self.matrix = self._matrix(function, params)

    def magnitudes(self, x: Tensor) -> Tensor:
        """A rough |J||x|: random signs on x stop the cancellation in J x."""
        return (self.matrix @ (x[:, None] * self._probes)).abs().mean(1)

    @functools.cached_property
    def row_sizes(self) -> Tensor:
        sizes = self.magnitudes(torch.ones_like(self._x))
        return sizes.where(sizes > 0, 1)

    @functools.cached_property
    def terms(self) -> Tensor:
        """The size of what is summed in each row of J x."""
        return self.magnitudes(self._x)

    @property
    def rounding(self) -> Tensor:
        return noise_level(self._x) * self.terms

    def adjoint_matrix(self) -> SparseMatrix | LinearOperator:
        if isinstance(self.matrix, SparseMatrix):
            return self.matrix.mH
        return LinearOperator(self._adjoint_product, self.matrix.shape, (), self._is_hermitian, self._product)

    @functools.cached_property
    def _product(self) -> VectorMap:
        if (product := transpose_of(self._adjoint_product, self._x)) is None:
            raise ValueError("autograd cannot differentiate f's backward pass, so give a Pattern as the jacobian")
        return product

    @functools.cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        """Jᴴ times the probes, and the size of its rows."""
        products = torch.stack([self._adjoint_product(u) for u in self._probes.unbind(1)], 1)
        return products, products.abs().mean(1, keepdim=True)

    @functools.cached_property
    def _is_hermitian(self) -> bool:
        products, size = self._reference
        return _agree(self._product(self._probes[:, 0])[:, None], products[:, :1], size)

    def _check_holomorphic(self) -> None:
        products, size = self._reference
        if not _agree(self._adjoint_product(1j * self._probes[:, 0])[:, None], 1j * products[:, :1], size):
            raise ValueError(
                "f is not holomorphic in x, as with abs or conj, so it has no complex Jacobian. Solve for "
                "torch.view_as_real(x) instead."
            )

    def _matrix(self, function: NonlinearFunction, params: Sequence[Tensor]) -> SparseMatrix | LinearOperator:
        x, shape = self._x, (self._x.numel(),) * 2
        if function.jacobian is None:
            return LinearOperator(self._product, shape, (), self._is_hermitian, self._adjoint_product)
        if isinstance(function.jacobian, Pattern):
            from .colouring import filled  # It loads Numba and SciPy.

            matrix = filled(function.jacobian, self._adjoint_product, x)
            complaint = "f's Jacobian has entries outside the Pattern that was given for it"
        else:
            matrix = as_sparse(function.jacobian(function.as_given(x), *params))
            if matrix.shape != shape:
                raise ValueError(f"jacobian must return shape {shape}, got {tuple(matrix.shape)}")
            matrix = matrix.with_values(checked(matrix.values, matrix.values.shape, x, "jacobian").detach())
            complaint = "jacobian's matrix differs from autograd's derivative of f. Give its Pattern instead"
        if not _agree(matrix.mH @ self._probes, *self._reference):
            raise ValueError(complaint)
        return matrix
