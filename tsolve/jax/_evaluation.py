"""What the primitives compute, on torch tensors.

Values have the shape (*outer, entries). Dense operands have (*outer, *members, n) or (*outer, *members, n, columns),
where `members` is the pattern's own batch. The values may have 1 where the dense operands have more. A `Fold` turns
such a dimension into further columns, so one matrix is packed and factored once.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.solve import checked, form_of
from .._solvers.info import Info
from .._solvers.options import Options
from .._solvers.request import REPORT, CallSite, Context, Request, solver_for
from .._sparse.indices.members import stacked, unstacked
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import Fold, folded_values
from .._sparse.pattern import Pattern
from .._torch.shortcuts import current_stream
from ._contexts import contexts_of


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """All but the arrays of one call of the user's. The solves for its derivatives have the same."""

    pattern: Pattern
    options: Options
    """Its `nullspace` is a tuple of sides, with None for each that is an array."""
    on_failure: str
    site: CallSite


class Operands(NamedTuple):
    """Of a solve. The primitive takes the leaves of this tree."""

    values: Any
    b: Any
    null_vectors: tuple[Any, ...]
    x0: Any = None
    earlier: Any = None
    """For a derivative, the result of its solve. It is never read, but keeps XLA from running the derivative first."""


class _Request(Request):
    """Here each solve is a request of its own, and may run on a thread of XLA's, far from the user's line."""

    def __init__(self, context: Context, fold: Fold, call: Call, previous: Request | None) -> None:
        super().__init__(context, fold, call.on_failure)
        self._site = call.site
        if previous is not None and previous._shortcut:
            self._shortcut, self._shape = previous._shortcut, previous._shape


def _on(device: torch.device, pattern: Pattern) -> Pattern:
    """JAX chooses the device, so the pattern follows. Its indices are copied there once."""
    if pattern.device == device:
        return pattern
    moved = vars(pattern).setdefault("_on_devices", {})
    return moved[device] if device in moved else moved.setdefault(device, pattern.to(device))


class _Folding:
    """Between the primitives' shapes and the (copies, members · n, columns) that a structure takes."""

    def __init__(self, pattern: Pattern, outer: Sequence[int], dense: Tensor) -> None:
        batch = *outer, *pattern._batch
        self.fold = Fold(batch, dense.shape[: len(batch)], dense.shape[-1] if dense.ndim > len(batch) + 1 else None)
        self._copies, self._members = math.prod(outer), pattern._count

    def folded(self, dense: Tensor) -> Tensor:
        return stacked(self.fold.dense(dense), self._copies, self._members)

    def by_system(self, result: Tensor, rows: int) -> Tensor:
        return unstacked(result, self.fold.tasks[0], rows)


def product(values: Tensor, x: Tensor, *, pattern: Pattern, transposed: bool) -> list[Tensor]:
    """A x, or Aᵀ x."""
    structure, folding = _on(x.device, pattern)._structure, _Folding(pattern, values.shape[:-1], x)
    y = (structure.transposed() if transposed else structure).product(folded_values(values), folding.folded(x))
    return [folding.fold.unfold(folding.by_system(y, pattern._shape[transposed]))]


def sampled_product(u: Tensor, v: Tensor, *, pattern: Pattern, outer: tuple[int, ...]) -> list[Tensor]:
    """u vᵀ at the entries, summed over the batch dimensions in which `outer` has 1."""
    structure, folding = _on(u.device, pattern)._structure, _Folding(pattern, outer, u)
    return [structure.sampled_product(folding.folded(u), folding.folded(v).conj()).view(*outer, pattern.nnz)]


def has_info(call: Call, role: str) -> bool:
    return call.on_failure == REPORT and role == "forward"


def solve(*leaves: Tensor, tree: Any, call: Call, role: str, adjoint: bool, expects: int) -> list[Tensor]:
    """A⁻¹ b or A⁻ᴴ b, and then the status, the iterations and the residual if the solve `has_info`."""
    values, b, null_vectors, x0, _ = tree.unflatten(leaves)
    pattern, folding = _on(b.device, call.pattern), _Folding(call.pattern, values.shape[:-1], b)

    def new_context(values: Tensor, *null_vectors: Tensor) -> Context:
        options = dataclasses.replace(call.options, nullspace=with_vectors(call.options.nullspace, null_vectors))
        return Context(form_of(checked(SparseMatrix(pattern, values), options)), solver_for, options, False, True)

    # What torch has allocated for one stream is not safe on another.
    settings = call.options, b.device, current_stream(b.device.index) if b.is_cuda else None
    tensors = folded_values(values), *null_vectors
    with contexts_of(call.pattern).using(settings, tensors, new_context, role, expects) as kept:
        kept.request = request = _Request(kept.context, folding.fold, call, None if role == "forward" else kept.request)
        guess = None if x0 is None else folding.folded(x0)
        x, report = request.solve(role, adjoint, False, folding.folded(b), guess, kept.tensors[:1])
    x = folding.fold.unfold(folding.by_system(x, pattern._shape[0]))
    if not has_info(call, role):
        return [x]
    assert report is not None
    info = Info(folding.by_system(report, 3), folding.fold, request.record)
    return [x, info.status.int(), info.iterations.int(), info.residual.to(x.dtype.to_real())]


def with_vectors(sides: tuple[Any, ...], vectors: Sequence[Tensor]) -> Any:
    """The `nullspace` option as `tsolve.solve` takes it."""
    rest = iter(vectors)
    filled = tuple(next(rest) if side is None else side for side in sides)
    return filled if len(filled) > 1 else next(iter(filled), None)
