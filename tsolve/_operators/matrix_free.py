"""A matrix that is known only by its products: the public class, its form and its operator."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._kernels.interface import Mask, Residual
from .._kernels.portable.residuals import residual_from, widen
from .._kernels.probes import probe
from .._kernels.readback import Reader
from .._sparse.indices.validation import check_shape
from .._sparse.operands import check_dense
from .._torch.autocast import upcast, without_autocast
from .._torch.autograd import is_batched_gradient, is_differentiated, on_each_slice
from .._torch.capture import refuse_capture
from .._torch.compile import Expression, later
from .functions import LinearMap, OnEachTask, VectorMap, checked, normalised, rounding_allowance, transpose_of, vjp
from .protocol import Form, SquareOperator, Symmetry


class LinearOperator:
    """A matrix that is known only by its product with a vector. Under autocast it works in float32.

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
    def _form(self) -> "MatrixFree":
        return MatrixFree(self._matvec, self._rmatvec, self._hermitian, self._shape)

    def _later_form(self) -> Expression:
        from .._torch.dynamo import by_identity

        return later(MatrixFree, by_identity(self._matvec), by_identity(self._rmatvec), self._hermitian, self._shape)

    def __matmul__(self, x: Tensor) -> Tensor:
        """The product with a vector, or with each column of (*batch, n, k)."""
        check_dense("the dense operand", x := upcast(x))
        if x.shape[max(0, x.ndim - 2)] != self._shape[1]:
            raise ValueError(f"cannot multiply shapes {self._shape} and {tuple(x.shape)}")
        if x.ndim > 1 and x.numel() == 0:
            return x.new_zeros(*x.shape[:-2], self._shape[0], x.shape[-1])
        params = self._upcast()._params
        with without_autocast(x.device):
            if x.ndim == 1:
                return self._matvec(x, *params)
            products = torch.stack([self._matvec(column, *params) for column in x.mT.flatten(0, -2)])
        return products.reshape(*x.shape[:-2], x.shape[-1], self._shape[0]).mT

    def _upcast(self, *, always: bool = False) -> "LinearOperator":
        """Under autocast, or always, the operator with its half-precision params in float32."""
        params = [upcast(param, always=always) for param in self._params]
        if all(new.dtype == old.dtype for new, old in zip(params, self._params, strict=True)):
            return self
        return LinearOperator(self._matvec, self._shape, params, self._hermitian, self._rmatvec)

    def _working_dtype(self, b: Tensor) -> torch.dtype:
        """Try the matvec once, to learn whether it is complex and to catch its mistakes before any solve."""
        if not torch.compiler.is_compiling():
            refuse_capture(b.device, "the host runs each step on a LinearOperator, and decides when to stop")
        complex_dtype = torch.promote_types(b.dtype, torch.complex64)
        dtype = complex_dtype if any(param.is_complex() for param in self._params) else b.dtype
        x = torch.zeros(self._shape[1], dtype=dtype, device=b.device)
        with without_autocast(b.device):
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


@dataclass(frozen=True)
class MatrixFree(Form):
    """A LinearOperator without its params."""

    matvec: Callable[..., Tensor]
    rmatvec: Callable[..., Tensor] | None
    hermitian: bool
    shape: tuple[int, int]

    def wrong_adjoint(self) -> ValueError:
        if self.rmatvec is not None:
            suspect = "Check that rmatvec is the conjugate transpose of matvec."
        elif self.hermitian:
            suspect = "It has hermitian=True, but is not Hermitian."
        else:
            suspect = "Autograd sees only part of matvec, or matvec is not linear: give an rmatvec."
        return ValueError(f"the LinearOperator's adjoint is wrong: ⟨u, A v⟩ and ⟨Aᴴ u, v⟩ differ. {suspect}")

    def on_one_vector(self, params: Sequence[Tensor], like: Tensor, *, adjoint: bool) -> tuple[VectorMap, str]:
        """The product with A or Aᴴ, and the name of the user's function behind it. `like` gives dtype and device."""

        def forward(x: Tensor) -> Tensor:
            return self.matvec(x, *params)

        if adjoint and (rmatvec := self.rmatvec) is not None:
            return lambda y: rmatvec(y, *params), "rmatvec"
        if not adjoint or self.hermitian:
            return forward, "matvec"
        derived = transpose_of(forward, like.new_empty(self.shape[1]))
        if derived is None:
            raise ValueError("autograd cannot derive the adjoint of this matvec: give the LinearOperator an rmatvec")
        return derived, "matvec"

    def product(self, params: Sequence[Tensor], like: Tensor, *, adjoint: bool) -> LinearMap:
        return OnEachTask(*self.on_one_vector(params, like, adjoint=adjoint))

    def bind(self, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool) -> "MatrixFreeOperator":
        return MatrixFreeOperator(self, params, like, reader, adjoint=adjoint)

    def is_empty(self, tasks: Tensor) -> bool:
        return tasks.numel() == 0

    def fingerprint(self, params: Sequence[Tensor], like: Tensor) -> "Fingerprint":
        return Fingerprint(self, params, like)

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor | None]:
        gradients = iter(self._gradients(params, wanted, y, x))
        return [next(gradients) if want else None for want in wanted]

    def tangent(self, params: Sequence[Tensor], dots: Sequence[Tensor | None], x: Tensor, *, adjoint: bool) -> Tensor:
        # Re⟨y, Ȧ x⟩ is the pullback's inner product with the dots, so Ȧ x is the gradient of that for y. Reverse
        # mode twice works inside any forward mode, which forward mode itself does not.
        wanted = [dot is not None for dot in dots]

        def gradients(y: Tensor) -> tuple[Tensor, ...]:
            return self._gradients(params, wanted, *((x, y) if adjoint else (y, x)))

        y = x.new_zeros(x.shape[0], self.shape[adjoint], x.shape[2])
        with without_autocast(x.device):
            return vjp(gradients, [y], tuple(dot for dot in dots if dot is not None))[0]

    def _gradients(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        if is_batched_gradient(x):  # Its products would hide that they require grad.

            def for_param(place: int, y: Tensor, x: Tensor) -> Tensor:
                return self._gradients(params, [i == place for i in range(len(params))], y, x)[0]

            places = [place for place, want in enumerate(wanted) if want]
            return tuple(on_each_slice(functools.partial(for_param, place), y, x) for place in places)

        def products(*variables: Tensor) -> Tensor:
            supply = iter(variables)
            merged = [next(supply) if want else param for param, want in zip(params, wanted, strict=True)]
            columns = [self.matvec(column.clone(), *merged) for column in x[0].unbind(1)]
            return torch.stack(columns, 1).unsqueeze(0) if columns else torch.zeros_like(y)

        with without_autocast(x.device):
            return vjp(products, [param for param, want in zip(params, wanted, strict=True) if want], y)


class Fingerprint:
    """An operator's product with one vector. The derivatives call the user's function again, later, and autograd
    cannot know if a variable that it reads has changed by then."""

    def __init__(self, form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> None:
        self._apply, self._vector = form.product(params, like, adjoint=False), probe(like, 0)[None, None]
        self._image = self._apply(self._vector)

    def verify(self) -> None:
        size = self._image.abs()
        allowed = rounding_allowance(size.dtype) * (size + size.median())
        if ((self._apply(self._vector) - self._image).abs() > allowed).any():
            raise RuntimeError(
                "the LinearOperator's matvec has changed since the solve, so the gradient would be wrong. It reads a "
                "variable that was reassigned or modified in place, such as a loop variable: pass that in params."
            )


class MatrixFreeOperator(SquareOperator):
    """One system, whose products are in the working precision. It lives for one solve, since the user's function may
    read variables that cannot be compared with their earlier values."""

    def __init__(
        self, form: MatrixFree, params: Sequence[Tensor], like: Tensor, reader: Reader, *, adjoint: bool
    ) -> None:
        self.reader, self.is_adjoint = reader, adjoint
        self.n, self._form, self._like = form.shape[0], form, like.new_empty(0, form.shape[0])
        self._params = params
        self._unscaled = form.product(params, like, adjoint=adjoint)
        self._apply, scale = normalised(self._unscaled, like)
        self.has_sound_rows = scale == 1 or bool(self(self._probe(0)).isfinite().all())
        self.scale = like.new_full((1,), scale, dtype=torch.float64) if self.has_sound_rows and scale != 1 else None
        if adjoint and self.has_sound_rows:
            forward, forward_scale = normalised(form.product(params, like, adjoint=False), like)
            if not self._is_adjoint_of(forward, scale / forward_scale):
                raise form.wrong_adjoint()

    @property
    def like(self) -> Tensor:
        return self._like

    def symmetry(self) -> Symmetry:
        """As declared. Nothing says that a Hermitian one is not definite."""
        return Symmetry.DEFINITE if self._form.hermitian else Symmetry.GENERAL

    def adjoint(self) -> "MatrixFreeOperator":
        return self._form.bind(self._params, self._like, self.reader, adjoint=not self.is_adjoint)

    def as_given(self, system: int) -> LinearOperator:
        apply = self._unscaled
        return LinearOperator(lambda x: apply(x[None, None])[0, 0], self._form.shape, (), self._form.hermitian)

    def non_finite(self, system: int) -> str:
        return "A is non-finite: its product with a finite vector holds NaN or Inf"

    def __call__(self, x: Tensor) -> Tensor:
        return self._apply(x)

    def as_map(self) -> LinearMap:
        return self._apply

    def residual(self, b: Tensor, x: Tensor | None, correction: Tensor | None = None) -> Residual:
        def products(x: Tensor) -> tuple[Tensor, Tensor]:
            # |A| is out of reach, but random signs on x stop the cancellation in A x almost as well.
            ax, bound = widen(self._unscaled(x)), widen(self._unscaled(x * self._probe(1)))
            return (ax, bound) if self.scale is None else (ax * self.scale, bound * self.scale)

        return residual_from(products, self.scale, b, x, correction)

    @functools.cached_property
    def is_hermitian(self) -> Mask:
        return np.array([self._is_adjoint_of(self, 1.0)])

    def magnitudes(self, x: Tensor) -> Tensor:
        """A rough |A||x|, from several sets of random signs."""
        return torch.stack([self(x * self._probe(seed)).abs() for seed in range(3)]).sum(0)

    def _probe(self, seed: int) -> Tensor:
        return probe(self._like, seed)[None, None]

    def _is_adjoint_of(self, other: LinearMap, ratio: float) -> bool:
        """Whether ⟨self u, v⟩ = ratio · ⟨u, other v⟩, up to rounding errors of random sign in the terms.

        u and v are made small where the operator is large, or a few penalty rows would hide all the others.
        """
        size = self(self._probe(0)).abs()
        weight = (size / size.median()).nan_to_num(1, 1).clamp(min=1).rsqrt()
        u, v = weight * self._probe(2), weight * self._probe(3)
        left, right = widen(self(u).conj() * v), ratio * widen(u.conj() * other(v))
        return bool((left - right).sum().abs() <= rounding_allowance(u.dtype) * (left.norm() + right.norm()))
