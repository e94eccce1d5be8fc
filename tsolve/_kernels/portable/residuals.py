"""The true residual of any operator, from its products. `Kernels` says what these functions return."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..interface import EVEN_SPREAD, FLOOR_IN_EPSILONS, MAX_EXPONENT, Residual, Scaling, Step
from .devices import require_double_precision

Products = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From x to A x and |A||x|, in double precision."""

Reduction = Callable[[Tensor], Tensor]
"""Completes a sum or a maximum, if the vectors hold only some of the n rows."""


def widen(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.float64, torch.complex128):
        return tensor
    require_double_precision(tensor.device)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def unit_of(magnitude: Tensor) -> Tensor:
    """The float64 power of two that brings a magnitude to between 1/2 and 1. It is 1 for zero, Inf and NaN."""
    magnitude = magnitude.detach().double()
    unit = torch.frexp(magnitude).mantissa / magnitude  # This is exact, and `ldexp` would call the slow `pow`.
    return unit.nan_to_num(1).clamp(2.0**-MAX_EXPONENT, 2.0**MAX_EXPONENT)


def residual_from(
    products: Products,
    scale: Tensor | None,
    b: Tensor,
    x: Tensor | None,
    correction: Tensor | None,
    *,
    n: int | None = None,
    total: Reduction | None = None,
) -> Residual:
    """The products are those of A times `scale`."""
    mean = widen(b).abs().div_(n or b.shape[-1]).sum(-1, keepdim=True)
    unit = unit_of(mean if total is None else total(mean))
    x_unit = unit if scale is None else unit / scale[:, None, None]
    if correction is not None:
        step = widen(correction) / x_unit
        x = (step if x is None else step.add_(x)).to(b.dtype)
    b_norm = vector_norm(r := widen(b) * unit, dim=-1)
    if x is None:
        x, r_norm, product_norm = torch.zeros_like(b), b_norm, torch.zeros_like(b_norm)
    else:
        ax, bound = products(x)
        r_norm = vector_norm(r.addcmul_(ax, x_unit, value=-1), dim=-1)
        product_norm = vector_norm(bound.mul_(x_unit), dim=-1)
    norms = torch.stack((unit.squeeze(-1), b_norm, r_norm, product_norm))
    if total is not None:
        norms[1:] = total(norms[1:].square()).sqrt()
    return Residual(x, r.to(b.dtype), norms)


def equilibrated_residual_from(
    products: Products,
    diagonal: Tensor,
    scaling: Scaling,
    b: Tensor,
    step: Step,
    *,
    n: int | None = None,
    total: Reduction = lambda terms: terms,
    largest: Reduction = lambda moduli: moduli.amax(-1),
) -> Residual:
    def norms_of(weights: Tensor, *vectors: Tensor) -> Tensor:
        return total(torch.stack([vector_norm(vector * weights, dim=-1) for vector in vectors]).square()).sqrt()

    rows, columns, spread = scaling.rows[:, None], scaling.columns[:, None], scaling.spread[:, None, None]
    is_uneven = spread > EVEN_SPREAD
    x, limits = torch.zeros_like(b) if step.x is None else step.x, torch.finfo(b.dtype)
    if step.correction is not None and step.unit is not None:
        x = (widen(step.correction) * columns / step.unit[..., None]).add_(x).to(b.dtype)
    r, side = widen(b), widen(b).abs()
    if step.x is None and step.correction is None:
        bound = torch.zeros_like(side)
    else:
        ax, bound = products(x)
        r = r - ax
    miss, unit = r.abs(), unit_of(total((side / (n or b.shape[-1])).sum(-1, keepdim=True)))
    scaled_unit = unit_of(largest(side * rows))[..., None]

    # Where x underflows, its rounding errors are no longer relative.
    least = (spread**-2 / scaled_unit).maximum(limits.tiny / columns) / rows
    sizes = widen(diagonal).abs()[:, None]
    most = 4 * torch.minimum(1 / scaled_unit / rows, sizes * largest(side / sizes)[..., None])
    terms = (bound + side).minimum(most.where(side > 0, torch.inf)).maximum(least)
    weights = torch.where(is_uneven, terms.reciprocal_(), rows * scaled_unit)
    plain, weighted = norms_of(unit, side, miss, bound), norms_of(weights, side, miss, bound)
    is_above_floor = weighted[1] > FLOOR_IN_EPSILONS * limits.eps * (weighted[0] + weighted[2])
    is_dropped = (is_above_floor[..., None] & is_uneven) & (miss * weights <= limits.eps)
    r = (r * rows).mul_(scaled_unit).masked_fill_(is_dropped, 0)
    remainder, whole = norms_of(torch.ones_like(unit), r, side * rows * scaled_unit)
    further = torch.where(is_uneven, unit_of(remainder)[..., None], 1)
    remainder = remainder / (whole + (whole == 0))
    norms = unit[None, ..., 0], plain, weighted, remainder[None], (scaled_unit * further)[None, ..., 0]
    return Residual(x, r.mul_(further).to(b.dtype), torch.cat(norms))
