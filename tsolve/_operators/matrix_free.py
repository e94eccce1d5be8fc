"""Linear maps that exist only as functions of the user's, written for one vector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernels.probes import probe
from .._solvers.protocol import LinearMap, VectorMap

# Scales within 2^±16 of 1 are left alone: no recurrence comes near the ends of float32's range on them.
MODERATE_EXPONENT = 16


def rounding_allowance(dtype: torch.dtype) -> float:
    """How far two evaluations of a user's function may differ, relatively, and still count as the same."""
    return torch.finfo(dtype).eps ** 0.6


def checked(result: Any, shape: Sequence[int], like: Tensor, source: str) -> Tensor:
    """What a function of the user's returned, if it is what was asked for."""
    if not isinstance(result, Tensor):
        raise TypeError(f"{source} must return a tensor, got {type(result).__name__}")
    if result.shape != tuple(shape):
        raise ValueError(f"{source} must return shape {tuple(shape)}, got {tuple(result.shape)}")
    if result.dtype != like.dtype:
        raise TypeError(f"{source} returned {result.dtype} for {like.dtype} input; give both the same dtype")
    if result.device != like.device:
        raise ValueError(f"{source} returned a tensor on {result.device} for input on {like.device}")
    return result


def on_each_task(function: VectorMap, source: str) -> LinearMap:
    """The function gets a copy of each vector, so it may work in place."""

    def apply(vectors: Tensor) -> Tensor:
        result = torch.empty_like(vectors, memory_format=torch.contiguous_format)
        for vector, row in zip(vectors.flatten(0, 1), result.flatten(0, 1), strict=True):
            row.copy_(checked(function(vector.clone()), vector.shape, vector, source).detach())
        return result

    return apply


def transpose_of(function: VectorMap, like: Tensor) -> VectorMap | None:
    """The conjugate transpose of a linear function on vectors like `like`, or None if autograd cannot see
    through it."""
    with torch.inference_mode(False), torch.enable_grad():
        origin = torch.zeros(like.shape[-1], dtype=like.dtype, device=like.device, requires_grad=True)
        try:
            image = function(origin.clone())
        except RuntimeError as error:
            if "requires grad" not in str(error):  # What .numpy() and out= say.
                raise
            return None
    if not isinstance(image, Tensor) or not image.requires_grad:
        return None

    def apply(y: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return torch.autograd.grad(image, origin, y, retain_graph=True)[0]

    return apply


def normalised(apply: LinearMap, like: Tensor) -> tuple[LinearMap, float]:
    """The map times a power of two that brings its gain near 1, and that power. NaN if it is not finite."""
    gain = float(apply(probe(like, 0)[None, None]).abs().median()) or 1.0
    exponent = math.frexp(gain)[1]
    if abs(exponent) <= MODERATE_EXPONENT:
        return apply, 1.0 if math.isfinite(gain) else math.nan
    # Half before and half after, so that neither the function's input nor its output leaves the range.
    half = 2.0 ** -(exponent // 2)
    return lambda vectors: half * apply(half * vectors), half * half


@dataclass(frozen=True)
class MatrixFree:
    """A LinearOperator without its parameters, as a Structure is a SparseMatrix without its values."""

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

    def bind(self, params: Sequence[Tensor], like: Tensor, *, adjoint: bool) -> LinearMap:
        return on_each_task(*self.on_one_vector(params, like, adjoint=adjoint))


class Fingerprint:
    """An operator's product with one vector. The derivatives call the user's function again, later, and autograd
    cannot know if a variable that it reads has changed by then."""

    def __init__(self, form: MatrixFree, params: Sequence[Tensor], like: Tensor) -> None:
        self._apply, self._vector = form.bind(params, like, adjoint=False), probe(like, 0)[None, None]
        self._image = self._apply(self._vector)

    def verify(self) -> None:
        size = self._image.abs()
        allowed = rounding_allowance(size.dtype) * (size + size.median())
        if ((self._apply(self._vector) - self._image).abs() > allowed).any():
            raise RuntimeError(
                "the LinearOperator's matvec has changed since the solve, so the gradient would be wrong. It reads a "
                "variable that was reassigned or modified in place, such as a loop variable: pass that in params."
            )
