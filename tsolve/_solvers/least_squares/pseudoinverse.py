"""Solves with the augmented matrix, which are all that `lstsq` and its derivatives of any order need.

For the tall M of `tall.py`, and a constant γ of about its size,

    K = [ γI  M ]        K⁺ = [ (I − MM⁺) / γ      M⁺ᴴ     ]
        [ Mᴴ  0 ],            [      M⁺        −γ M⁺M⁺ᴴ ].

So x is the lower part of K⁺(b, 0) for a tall A, and the upper part of K⁺(0, b) for a wide one. γ changes neither. It
keeps the other part, which the derivative for A needs, in the same range.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Counts, Mask, Reals
from ..._kernels.portable import widen
from ..._kernels.probes import probe
from ..._operators.augmented import Tall, unit_for
from ..options import Options
from ..plan import default_iteration_limit
from ..status import FIRST_FAILURE, Status
from .error_bound import Fit, Goal, fit


class Account(NamedTuple):
    """The rows of an `Info`."""

    status: Counts
    iterations: Counts
    error: Reals


def _goal(M: Tall, options: Options, *, adjoint: bool) -> Goal:
    layout, limit = M.layout, options.max_iterations
    return Goal(
        rtol=options.tolerances(M.dtype, derivative=False)[0],
        limit=default_iteration_limit(layout.height + layout.width) if limit is None else min(int(limit), 2**62),
        fixed_budget=options.is_fixed_budget,
        dtype=M.dtype,
        product_eps=M.eps,
        wanted=layout.long_side if adjoint else layout.short_side,
    )


def _pseudoinverse(M: Tall, b: Tensor, options: Options, *, adjoint: bool) -> Fit:
    """M⁺b or M⁺ᴴb."""
    goal, (height, width) = _goal(M, options, adjoint=adjoint), M.shape
    return fit(M.adjoint_times, M.times, b, height, goal) if adjoint else fit(M.times, M.adjoint_times, b, width, goal)


def _leaves_range(rounded: Tensor, exact: Tensor) -> Mask:
    size = rounded.abs().amax(-1)
    return (size.isinf() | ((size < torch.finfo(size.dtype).tiny) & (exact != 0).any(-1))).cpu().numpy()


def solve_augmented(M: Tall, b: Tensor, options: Options, *, whole: bool) -> tuple[Tensor, Account]:
    """K⁺b, for b as (systems, columns, n). Unless it is to be `whole`, the block with M⁺M⁺ᴴ counts as zero."""
    unit = unit_for(widen(b).abs().amax(-1, keepdim=True))
    is_finite = b.isfinite().all(-1, keepdim=True) & M.row_sizes.isfinite().all(-1, keepdim=True) & M.damp.isfinite()
    f, g = torch.where(is_finite, widen(b) * unit, 0).split(M.shape, -1)

    fits = [_pseudoinverse(M, f, options, adjoint=False), _pseudoinverse(M, g, options, adjoint=True)]
    upper, lower = fits[0].r + fits[1].x, fits[0].x
    if whole:
        is_sound = torch.from_numpy(fits[1].status[..., None] < FIRST_FAILURE).to(b.device)
        fits.append(_pseudoinverse(M, fits[1].x.where(is_sound, 0), options, adjoint=False))
        lower = lower - fits[2].x
    exact = torch.cat((upper, lower), -1)
    x = torch.where(is_finite, exact * (M.scale / unit), torch.nan).to(b.dtype)

    status = np.max([each.status for each in fits], 0)
    status[(status < FIRST_FAILURE) & _leaves_range(x, exact)] = Status.OUT_OF_RANGE
    status[~is_finite.squeeze(-1).cpu().numpy()] = Status.NON_FINITE
    iterations, errors = zip(*((each.iterations, each.error) for each in fits), strict=True)
    return x, Account(status, np.max(iterations, 0), np.max(errors, 0))


def check_rank(M: Tall, options: Options) -> Account:
    """For each system, SINGULAR if M's columns are dependent. Then Mᴴy = g has no solution for a random g.

    A column without entries does no harm, since it stays zero. A damp that is more than rounding rules it out.
    """
    in_doubt = M.stored_columns() & (M.damp.abs() < torch.finfo(M.dtype).eps ** 0.5)
    g = widen(probe(M.scale.new_empty(M.shape[1], dtype=M.dtype), 0)) * in_doubt
    found = _pseudoinverse(M, g, dataclasses.replace(options, rtol=None), adjoint=True)
    is_deficient = (found.status < FIRST_FAILURE) & ~found.is_consistent
    return Account(np.where(is_deficient, Status.SINGULAR, found.status), found.iterations, found.error)
