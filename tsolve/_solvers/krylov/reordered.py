"""Run a compiled loop in a pattern's internal order, on vectors that are in the user's."""

import torch
from torch import Tensor

from ..._kernels.interface import Loop, Mask, Recurrence
from ..._operators.stored import StoredOperator
from ..._sparse.indices.bandwidth import Order
from ..protocol import Compiled


def loop_in_order(
    order: Order, method: Recurrence, A: StoredOperator, compiled: Compiled, r: Tensor, state: Tensor
) -> Loop:
    """As `Loops.prepare`. Any sweeps must be for the internal order."""
    (inverse_diagonal, sweeps), kernels, take = compiled, A.kernels, A.structure.by_rows.take
    assert kernels.LOOPS is not None
    if (matrix := A.states.get(Order)) is None:
        _, layout, entries = A.structure.reordered(order)
        matrix = A.states[Order] = kernels.pack(layout, take(A.row_major(), entries), test_symmetry=False)[0]
    side = take(r, order.unknowns)
    shadow = None if method.shadow is None or method.shadow is r else take(method.shadow, order.unknowns)
    inverse_diagonal = None if inverse_diagonal is None else take(inverse_diagonal, order.unknowns)
    inner = kernels.LOOPS.prepare(method._replace(shadow=shadow), matrix, inverse_diagonal, sweeps, side, state)
    x = torch.empty_like(r)

    def advance(steps: int, finished: Mask | None) -> None:
        inner.advance(steps, finished)
        torch.index_select(inner.x, -1, order.places, out=x)

    return inner._replace(x=x, advance=advance)
