"""Choose the diagonal D with which LSMR works on MD, and find out whether its error bound can be trusted there.

M⁺ = D (MD)⁺ if M has full column rank. If it does not, that still holds for a D that is constant on the columns that
take part in a dependence, since such a D commutes with the projection on the null space.

Badly scaled rows cannot be undone, and they give singular values that can hide from LSMR. One test serves both
purposes. For a random z, the vector z − (MD)⁺MDz is z's part in the directions that LSMR does not see. If it is zero, M
has full rank and LSMR has met its smallest singular value. Otherwise it must be a null vector of every row, however
light.
"""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import FIRST_FAILURE, Mask, Reals, Status
from ..._kernels.portable.residuals import unit_of
from ..._kernels.probes import probe
from ..._operators.damped import DampedOperator
from ..options import Options
from .error_bound import ErrorBound, Prior, Units, by_lsmr, where
from .lsmr import Spectrum

# Columns whose sizes are within this ratio are left as they are.
_EVEN = 32

# Without further care, the gradient for a heavy row of A has a relative error of ε times the square of its weight.
_MOST_HARMLESS = 2**14

# The part of z along a null vector is of order 1, and below this for both of two z with a chance of about 1e-6.
_UNSEEN = 1e-3


def _on_host(per_system: Tensor) -> Reals:
    return per_system.view(-1, 1).cpu().numpy()


def _spread(M: DampedOperator, sizes: Tensor) -> Reals:
    """The ratio of the largest to the smallest that is not zero, or NaN if M is not finite.

    No singular value is below the damp, so a size counts as at least that.
    """
    least, damp = sizes.where(sizes > 0, torch.inf).amin(-1, keepdim=True), M.damp.abs()
    largest = sizes.amax(-1, keepdim=True).maximum(damp)
    return _on_host(largest.nan_to_num(torch.nan, torch.nan) / least.maximum(damp))


def _screen(M: DampedOperator, spread: float, *, of_rows: bool) -> tuple[Mask, Tensor]:
    """Whether the spread may be exceeded, and a mask of the zeros. This is all the work for a well-scaled matrix."""
    for sizes in M.rough_sizes(of_rows=of_rows):
        if not (exceeds := _spread(M, sizes) > spread).any():
            break
    return exceeds, sizes == 0


def _inverse(sizes: Tensor) -> Tensor:
    """As powers of two. It is zero for a row or column of zeros."""
    return unit_of(sizes) * (sizes > 0)


def _weights(applies: Mask, sizes: Tensor) -> Tensor:
    """For `Units`. An element whose size is zero is exactly zero, so it may have any weight."""
    return where(applies, (sizes / sizes.amax(-1, keepdim=True)).where(sizes > 0, 1), 1)


def _spectrum(fit: ErrorBound, applies: Mask, other: Spectrum) -> Spectrum:
    smallest, largest = fit.spectrum.smallest.min(1, keepdims=True), fit.spectrum.largest.max(1, keepdims=True)
    return Spectrum(np.where(applies, smallest, other.smallest), np.where(applies, largest, other.largest))


class Scaling:
    """D for each system, with what the test found. Its arrays are (systems, 1)."""

    def __init__(self, M: DampedOperator, options: Options) -> None:
        ones, none = M.scale.new_ones(len(M.scale), 1, M.shape[1]), np.zeros((len(M.scale), 1), bool)
        self.factors, self.prior = ones, Prior()
        self.units = {False: Units(), True: Units()}
        """For the solution of the scaled problem, by whether that is the one with Mᴴ."""
        self.is_empty: dict[bool, Tensor] = {}
        """Masks of the rows of zeros, by whether they are those of Mᴴ. A fixed budget needs none."""
        self.is_uneven = none
        """Whether the rows or columns differ enough in size to need any of this."""
        self.status, self.iterations = np.zeros((2, *none.shape), np.int64)
        """The test's, where it shows that LSMR cannot be trusted, and otherwise zero."""
        if options.is_fixed_budget:
            return

        # LSMR sees singular values down to this fraction of the largest. A harmless spread leaves most of that range
        # for the condition of the equilibrated matrix.
        depth = max(options.tolerances(M.dtype, derivative=False)[0] ** 2, torch.finfo(M.dtype).eps)
        harmless = min(max(_EVEN, depth ** (-1 / 3)), _MOST_HARMLESS)
        by_rows, is_empty_row = _screen(M, harmless, of_rows=True)
        by_columns, is_empty_column = _screen(M, _EVEN, of_rows=False)
        self.is_empty = {
            False: torch.nn.functional.pad(is_empty_row, (0, M.shape[0] - M.layout.long_side)),
            True: is_empty_column & (M.damp == 0),
        }
        is_suspect = by_rows | by_columns
        if not is_suspect.any():
            return

        rows = M.sizes(ones, of_rows=True)
        columns = M.sizes(torch.ones_like(rows), of_rows=False)
        column_spread = _spread(M, columns)
        is_weighted = is_suspect & (_spread(M, rows) > harmless)
        self.is_uneven = is_weighted | (is_suspect & (column_spread > _EVEN))
        if not self.is_uneven.any():
            return

        columns = columns.maximum(M.damp.abs())
        self.factors = where(self.is_uneven, _inverse(columns), 1)
        is_deficient = self._test(M, options)
        # Where the scales hide nothing, LSMR on M itself finds the shortest solution, or reports its own failure.
        is_plain = ~self.is_uneven | (~is_weighted & (column_spread <= harmless) & (is_deficient | (self.status > 0)))
        self.factors, self.status = where(is_plain, ones, self.factors), self.status * ~is_plain
        spectrum = Spectrum(
            *(np.where(is_plain, *ends) for ends in zip(Prior().spectrum, self.prior.spectrum, strict=True))
        )
        self.prior = Prior(spectrum, is_weighted & ~is_deficient)

        # A heavy row inflates the sizes of its columns. These sizes do not depend on the rows' weights.
        unweighted = M.sizes(_inverse(rows), of_rows=False)
        required = (
            _weights(~is_plain & is_deficient, columns * self.factors),
            _weights(is_weighted, unweighted * self.factors),
        )
        self.units = {
            False: Units(required, [_weights(~is_plain, self.factors)]),
            True: Units([_weights(is_weighted, sizes) for sizes in (rows, M.sizes(self.factors, of_rows=True))]),
        }

    def _test(self, M: DampedOperator, options: Options) -> Mask:
        """Whether LSMR leaves some directions unseen. Adapts the factors to a null space, and sets the status."""
        z = torch.stack([probe(self.factors, seed) for seed in range(2)]) * (self.factors > 0)
        z = where(self.is_uneven, z, 0).to(torch.promote_types(M.dtype, torch.float64))
        z_norm, default = 2 * math.sqrt(M.shape[1]), Options().tolerances(M.dtype, derivative=False)[0]
        # z may be harder than the user's b, for which the limit was chosen.
        limit = None if options.max_iterations is None else 2 * options.max_iterations
        options = dataclasses.replace(options, rtol=min(default, _UNSEEN / z_norm), max_iterations=limit)
        image = M(self.factors * z)
        fit = by_lsmr(M.with_scaled_columns(self.factors), image, options, adjoint=False)
        self._record(fit, self.is_uneven)

        # Rounding the entries to their dtype turns the null vectors, too.
        error = np.maximum(fit.error, torch.finfo(M.dtype).eps)
        unseen, noise = z - fit.x, torch.from_numpy(error[..., None] * z_norm).to(z.device)
        length = torch.linalg.vector_norm(unseen, dim=-1, keepdim=True)
        is_deficient = (self.status == 0) & (_on_host((length > noise.clamp(_UNSEEN, 0.1)).any(1)) > 0)
        if not is_deficient.any():
            return is_deficient

        # In a null vector the terms of each row cancel.
        unseen = self.factors * unseen * (unseen.abs() > noise)
        terms = M.sizes(unseen.abs().amax(1, keepdim=True), of_rows=True)
        is_hidden = (M(unseen)[..., : M.layout.long_side].abs() > math.sqrt(default) * terms).flatten(1).any(1)
        is_dependent = (unseen != 0).any(1, keepdim=True)
        self.status[is_deficient & ((_on_host(is_hidden | ~is_dependent.flatten(1).any(1))) > 0)] = Status.SINGULAR
        is_null = is_deficient & (self.status == 0)

        # A common factor makes some columns small again, so LSMR must show that it still reaches the whole range.
        common = self.factors.where(is_dependent, torch.inf).amin(-1, keepdim=True)
        self.factors = where(is_null, common.where(is_dependent, self.factors), self.factors)
        reached = 10 * _UNSEEN * self.prior.spectrum.smallest
        fit = by_lsmr(M.with_scaled_columns(self.factors), where(is_null, image, 0), options, adjoint=False)
        self._record(fit, is_null)
        missed = _on_host(torch.linalg.vector_norm(fit.r, dim=-1).amax(1))
        self.status[is_null & (self.status == 0) & ~(missed <= reached)] = Status.SINGULAR
        return is_deficient

    def _record(self, fit: ErrorBound, applies: Mask) -> None:
        status, iterations = (array.max(1, keepdims=True) for array in (fit.status, fit.iterations))
        self.status = np.where(applies & (status >= FIRST_FAILURE), status, self.status)
        self.iterations = np.where(applies, iterations, self.iterations)
        self.prior = Prior(_spectrum(fit, applies, self.prior.spectrum))
