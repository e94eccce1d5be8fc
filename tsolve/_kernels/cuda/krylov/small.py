"""A whole solve with systems that take one block each. Its three kernels take less time than torch needs to allocate
their arrays. So all scratch arrays are one allocation, and the tables are in pinned memory, which needs no copies."""

import itertools

import torch
from torch import Tensor

from ...interface import ASYMMETRY_IN_EPSILONS, Execution, Reals, SmallSolve, Statistics
from ..formats.sliced_ell import SlicedEll
from ..runtime import transfers
from ..runtime.teams import Storage

# Each scratch array starts on a cache line.
_ALIGNMENT = 32


def plan(layout: Storage, solve: SmallSolve) -> Execution | None:
    (systems, columns, _), name, dtype, n = solve.state.shape, solve.method.name, solve.dtype, layout.n
    pack, check = (
        layout.teams("packing", "pack", dtype, systems, 1),
        layout.teams("matrix", "residual", dtype, systems, columns),
    )
    loop, tasks = layout.teams(name, name, dtype, systems, columns, jacobi=solve.jacobi), systems * columns
    if layout.pieces or max(pack.blocks, loop.blocks, loop.column_block, check.blocks) > 1:
        return None
    vectors, is_copied = solve.method.work_vectors(None), isinstance(layout, SlicedEll)
    sizes = systems * layout.slots * is_copied, systems * n, tasks * vectors * n, tasks * n
    *offsets, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    state_at = len(Statistics._fields) * systems
    norms_at, first_state = state_at + solve.state.size, solve.state.ravel()

    of_systems, of_tasks = (systems, 1, 1, 0, 0, 0, 0), (tasks, columns, 1, 0, 0, 0, 0)
    allowed, inverts = ASYMMETRY_IN_EPSILONS if solve.test_symmetry else -1, 1 + solve.by_modulus
    starts, cols = (indices.data_ptr() for indices in layout.csr)

    def execute(values: Tensor, b: Tensor) -> tuple[Tensor, list[Reals]]:
        x, scratch, (doubles, tables) = (
            torch.empty_like(b),
            b.new_empty(total),
            transfers.staging.reserve(norms_at + 4 * tasks),
        )
        base, given, rhs, solution = scratch.data_ptr(), values.data_ptr(), b.data_ptr(), x.data_ptr()
        packed, inverse, work, r = [base + offset * dtype.itemsize for offset in offsets]
        matrix, doubles[state_at:norms_at] = packed if is_copied else given, first_state
        arrays = matrix, inverse, rhs, rhs, solution, work, 0, columns, vectors, solve.steps
        try:
            pack.kernel.launch(
                systems,
                pack.threads,
                of_systems,
                layout.struct,
                starts,
                cols,
                given,
                packed,
                inverse,
                allowed,
                inverts,
                tables,
            )
            loop.kernel.launch(
                tasks, loop.threads, of_tasks, layout.struct, arrays, (0, 0, 0, 0), tables + 8 * state_at
            )
            check.kernel.launch(
                tasks,
                check.threads,
                of_tasks,
                layout.struct,
                matrix,
                0,
                rhs,
                solution,
                0,
                solution,
                r,
                tables + 8 * norms_at,
            )
        finally:  # Even after Ctrl-C, the kernels must be done with the pinned memory.
            transfers.wait(b.get_device())
        doubles = doubles.copy()
        return x, [
            doubles[:state_at].reshape(-1, systems),
            doubles[state_at:norms_at].reshape(tasks, -1),
            doubles[norms_at:].reshape(4, -1),
        ]

    return execute
