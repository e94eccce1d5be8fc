"""Linear functions of the user's, which are written for one vector: check, map, transpose and scale them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._kernels import kernels_for
from .._kernels.interface import MODERATE_EXPONENT, Scaling
from .._kernels.probes import probe
from .._torch.internals import is_transforming

LinearMap = Callable[[Tensor], Tensor]
"""Acts on each vector of a (systems, columns, n) tensor."""

VectorMap = Callable[[Tensor], Tensor]
"""Acts on one vector."""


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


def identity(vectors: Tensor) -> Tensor:
    return vectors


class OnEachTask:
    """A function of the user's as a LinearMap. It gets a copy of each vector, so it may work in place."""

    def __init__(self, function: VectorMap, source: str) -> None:
        self._function, self._source = function, source

    def on_own_vector(self, vector: Tensor) -> Tensor:
        """For a vector that the function may overwrite. The result may be a buffer of the function's."""
        shape = vector.shape
        return checked(self._function(vector), shape, vector, self._source)

    def __call__(self, vectors: Tensor) -> Tensor:
        result = torch.empty_like(vectors, memory_format=torch.contiguous_format)
        if vectors.shape[:2] == (1, 1):  # The loop's views would take longer than a small product.
            return result.copy_(self.on_own_vector(vectors.reshape(-1).clone()).detach())
        for vector, row in zip(vectors.flatten(0, 1), result.flatten(0, 1), strict=True):
            row.copy_(self.on_own_vector(vector.clone()).detach())
        return result


def transpose_of(function: VectorMap, like: Tensor) -> VectorMap | None:
    """The conjugate transpose of a linear function on vectors like `like`, or None if autograd cannot see
    through it."""

    def traced() -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            origin = torch.zeros(n, dtype=dtype, device=device, requires_grad=True)
            return function(origin.clone()), origin

    def apply(y: Tensor) -> Tensor:
        # Autograd runs each node on the stream of its forward pass, so a graph needs a trace on its own stream.
        ends = traced() if kernels_for(device).is_capturing(device) else (image, origin)
        with torch.inference_mode(False):
            return torch.autograd.grad(*ends, y, retain_graph=True)[0]

    n, dtype, device = like.shape[-1], like.dtype, like.device
    try:
        image, origin = traced()
    except RuntimeError as error:
        if "requires grad" not in str(error):  # What .numpy() and out= say.
            raise
        return None
    return apply if isinstance(image, Tensor) and image.requires_grad else None


def rescaled(inverse: LinearMap, scaling: Scaling | None) -> LinearMap:
    """From an approximate inverse of A to one of R A C."""
    if scaling is None:
        return inverse
    rows, columns = scaling.rows[:, None], scaling.columns[:, None]
    return lambda r: (inverse((r / rows).to(r.dtype)) / columns).to(r.dtype)


def normalised(apply: LinearMap, like: Tensor) -> tuple[LinearMap, float]:
    """The map times a power of two that brings its gain near 1, and that power. NaN if it is not finite."""
    sizes = apply(probe(like, 0)[None, None]).abs()
    gain, largest = torch.stack((sizes.median(), sizes.max())).tolist()
    exponent = math.frexp(gain or 1.0)[1]
    if abs(exponent) <= MODERATE_EXPONENT:
        return apply, 1.0 if math.isfinite(largest) else math.nan
    # Half before and half after, so that neither the function's input nor its output leaves the range.
    half = 2.0 ** -(exponent // 2)
    return lambda vectors: half * apply(half * vectors), half * half


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], cotangent: Any) -> tuple[Tensor, ...]:
    """Plain autograd where it can be used, since torch.func rejects sparse tensors and older Functions in a matvec."""
    if is_transforming():
        return torch.func.vjp(function, *inputs)[1](cotangent)
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh nodes, so that only the direct dependence counts, and not that of x on the same params.
        variables = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        outputs = function(*variables)
    pairs = [(outputs, cotangent)] if isinstance(outputs, Tensor) else zip(outputs, cotangent, strict=True)
    live = [pair for pair in pairs if pair[0].requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, inputs))
    outputs, cotangents = zip(*live, strict=True)
    return torch.autograd.grad(outputs, variables, cotangents, create_graph=higher_order, materialize_grads=True)
