"""Products with a stored matrix that show what rounding does: to a residual, and to the entries themselves."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._kernels.portable.residuals import unit_of, widen

if TYPE_CHECKING:
    from .stored import StoredOperator

# Two numbers of this many bits multiply without rounding in double precision, complex ones too.
_LEADING_BITS = 25

_PRIME, _MULTIPLIER = 2**31 - 1, 950_706_376


def _on_each_part(function: Callable[[Tensor], Tensor], numbers: Tensor) -> Tensor:
    return torch.complex(function(numbers.real), function(numbers.imag)) if numbers.is_complex() else function(numbers)


def _leading(numbers: Tensor, bound: Tensor) -> Tensor:
    """The nearest multiples of 2⁻²⁵ times the power of two above `bound`."""
    unit = unit_of(bound) * 2**_LEADING_BITS
    return _on_each_part(torch.round, numbers * unit) / unit


def precise_residual(A: "StoredOperator", b: Tensor, x: Tensor) -> Tensor:
    """b − A x to about 75 bits, for an equilibrated A.

    A and x are each split into a leading part on a common grid, and a rest (Ozaki, Ogita, Oishi and Rump, 2012). Every
    partial sum of the leading parts' product lies on a grid of under 53 bits, so any kernel finds it exactly. The other
    terms are 2²⁵ times smaller, and so are their rounding errors.
    """

    def product(values: Tensor, x: Tensor) -> Tensor:
        return A.product_with(values, x, adjoint=A.is_adjoint)

    values = widen(A.given_values)
    row_norms = product(values.abs(), torch.ones_like(x[:, :1].real))
    largest_row = A.ranks.largest(row_norms).nan_to_num(0, 0).view(len(values), -1).amax(1, keepdim=True)
    head, x_head = _leading(values, largest_row), _leading(x, A.ranks.largest(x)[..., None])
    return (b - product(head, x_head)) - (product(head, x - x_head) + product(values - head, x))


def rounding_errors(values: Tensor, seed: int) -> Tensor:
    """Errors that the values may have met on their way here, of up to an epsilon each.

    Equal values have been rounded alike, so each error is a pseudo-random function of the significand. A value that
    leaves half its bits unused, such as a small integer, has not been rounded.
    """
    eps = torch.finfo(values.dtype).eps

    def errors(parts: Tensor) -> Tensor:
        digits = torch.frexp(parts).mantissa.abs().nan_to_num(0, 0).mul(2 / eps).long()
        draws = (digits % _PRIME + seed) ** 2 % _PRIME * _MULTIPLIER % _PRIME
        is_rounded = digits % 2 ** round(-math.log2(eps) / 2) != 0
        return parts * eps * is_rounded * (draws * (2 / _PRIME) - 1)

    return _on_each_part(errors, widen(values))
