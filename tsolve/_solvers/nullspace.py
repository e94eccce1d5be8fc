"""A null space that the user has named, which makes a solve x = A⁺b.

b is projected on the range, which is the orthogonal complement of the left null space, and x on the complement of the
right one. Both are orthogonal in the user's units. Rounding leaves each residual a little outside the range, where no
correction can remove it, so that is projected too, in the units of the equilibrated matrix.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.portable import widen
from .._operators.protocol import SquareOperator
from .._torch.compile import constant, later, now
from .._torch.internals import is_mapped
from .subspaces import Span, Subspace, constants_of, tolerance_for

CONSTANT = "constant"

# After the projection of a vector that lies in the null space, this much of it is left by rounding.
_ROUNDING = 8 * torch.finfo(torch.float64).eps


def _sides(choice: Any) -> tuple[Any, ...]:
    """One for both sides, or the right and the left."""
    return tuple(choice) if isinstance(choice, (tuple, list)) else (choice,)


def vectors_in(choice: Any) -> list[Tensor]:
    return [side for side in _sides(choice) if isinstance(side, Tensor)]


def check_nullspace(choice: Any, rows: int) -> list[Any]:
    """All that can be checked without b or the values. Returns what ranks that each hold some rows must agree on."""
    sides, kinds = _sides(choice), f"{CONSTANT!r}, a dense tensor, or a pair (right, left) of those"
    if isinstance(choice, (tuple, list)) and len(sides) != 2:
        raise ValueError(f"nullspace must be {kinds}, got {len(sides)} items. Stack several vectors as columns")
    for side in sides:
        if isinstance(side, Tensor) and side.layout == torch.strided:
            _check_vectors(side, rows)
        elif not isinstance(side, str):
            raise TypeError(f"nullspace must be {kinds}, got {type(side).__name__}")
        elif side != CONSTANT:
            raise ValueError(f"nullspace must be {kinds}, got {side!r}")
    return [side if isinstance(side, str) else f"{math.prod(side.shape[1:])} vectors" for side in sides]


def _check_vectors(vectors: Tensor, rows: int) -> None:
    if vectors.ndim not in (1, 2) or vectors.shape[0] != rows or 0 in vectors.shape[1:]:
        raise ValueError(f"nullspace must have shape ({rows},) or ({rows}, m), got {tuple(vectors.shape)}")
    if vectors.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "nullspace requires grad, but derivatives hold only for changes of A that keep its null space. "
            "Pass nullspace.detach() if yours do."
        )
    if not torch.compiler.is_compiling() and is_mapped(vectors):
        raise ValueError("vmap cannot map over nullspace, which is the same for all systems of a batch")


def _pair(right: Any, left: Any) -> tuple[Any, Any]:
    return right, left


def later_nullspace(choice: Any) -> Any:
    """The option, when a compiled graph runs."""
    sides = [now(constant, side) if isinstance(side, Tensor) else side for side in _sides(choice)]
    return sides[0] if len(sides) == 1 else later(_pair, *sides)


class NullSpace(NamedTuple):
    """Of the operator that solvers work on, which is R A C or its adjoint. It lives as long as that operator."""

    right: Subspace
    left: Subspace
    """In the user's units."""
    scaled_right: Subspace
    scaled_left: Subspace
    columns: Tensor | None
    """C, as (systems, 1, n)."""
    is_wrong: Tensor
    """For each system. Only a captured graph gets this far with a wrong one."""

    def reduced(self, b: Tensor, x0: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The part of b in the range, and that of the guess which is orthogonal to the null space."""
        # If most of b is removed, the rounding errors of that are much of what is left, so it is done twice.
        rest = self.left.removed_from(self.left.removed_from(widen(b)))
        significant = self.left.ranks.total((~(rest.abs() <= _ROUNDING * b.abs())).sum(-1, keepdim=True))
        rest = rest.masked_fill(significant == 0, 0)
        b = rest.masked_fill_(self.is_wrong[:, None, None], torch.nan).to(b.dtype).contiguous()
        return b, None if x0 is None else self.right.removed_from(widen(x0)).to(x0.dtype).contiguous()

    def in_range(self, r: Tensor) -> Tensor:
        return self.scaled_left.removed_from(widen(r)).to(r.dtype).contiguous()

    def shortest(self, correction: Tensor) -> Tensor:
        """The equivalent correction that is orthogonal to the null space once it is in the user's units."""
        if self.columns is None:
            return self.right.removed_from(widen(correction)).to(correction.dtype).contiguous()
        return (self.right.removed_from(correction * self.columns) / self.columns).to(correction.dtype).contiguous()


def _subspace(A: SquareOperator, choice: Any) -> Subspace:
    like = A.like
    if isinstance(choice, str):
        return constants_of(A)
    if choice.device != like.device:
        raise ValueError(f"nullspace is on {choice.device} but the system is on {like.device}")
    if choice.is_complex() and not like.is_complex():
        raise TypeError(f"nullspace is {choice.dtype} but the system is real")
    vectors = torch.atleast_2d(constant(choice).t()).to(torch.promote_types(like.dtype, torch.float64))
    return Span(vectors[None], A.ranks, tolerance_for(like))


def checked_nullspace(A: SquareOperator, choice: Any) -> NullSpace:
    """A and Aᴴ share their subspaces, each of which is the right null space of one and the left of the other."""
    if NullSpace not in A.shared_states:
        with A.ranks.together():
            subspaces = [_subspace(A, side) for side in _sides(choice)]
        right, left = (subspaces[-1], subspaces[0]) if A.is_adjoint else (subspaces[0], subspaces[-1])
        A.shared_states.setdefault(NullSpace, (_checked(A, right, left), A.is_adjoint))
    known, was_adjoint = A.shared_states[NullSpace]
    if was_adjoint != A.is_adjoint:
        known = NullSpace(known.left, known.right, known.scaled_left, known.scaled_right, None, known.is_wrong)
    return known._replace(columns=None if A.scaling is None else A.scaling.columns[:, None])


def _checked(A: SquareOperator, right: Subspace, left: Subspace) -> NullSpace:
    scaled = (right, left) if A.scaling is None else (right / A.scaling.columns, left / A.scaling.rows)
    # A matrix with a NaN is left for the solve to report.
    is_wrong = torch.stack((scaled[0].is_moved_by(A), scaled[1].is_moved_by(A.adjoint())))
    is_uneven = scaled[0].dimension != scaled[1].dimension
    if not A.reader.is_capturing and A.reader.holds(NullSpace, (is_wrong | is_uneven).any()):
        A.reader.read(is_wrong.double())  # An error must not rest on an assumption.
        if is_wrong[int(A.is_adjoint)].any():
            raise ValueError(
                "nullspace is not a null space of A: A times one of its vectors is not zero, or not finite. "
                "A matrix that is held everywhere, by a Dirichlet condition or a shift, needs no nullspace. If only a "
                "part floats, give vectors that are zero outside it. Compute A and the vectors in the solve's dtype."
            )
        if is_wrong.any():
            raise ValueError(
                "nullspace is not a left null space of A: Aᴴ times one of its vectors is not zero, or not finite. "
                "For a matrix that is not Hermitian, pass nullspace=(right, left)."
            )
        raise ValueError("nullspace must have as many independent left vectors as right ones, as a square matrix does")
    return NullSpace(right, left, *scaled, None, is_wrong.any(0))
