"""A whole solve with systems that take one block each. Its three kernels take less time than torch needs to allocate
their arrays. So all scratch arrays are one allocation, and the tables are in pinned memory, which needs no copies."""

import itertools

import torch
from torch import Tensor

from ...interface import ALL_NORMS, ASYMMETRY_IN_EPSILONS, Execution, Reals, SmallSolve, Statistics
from ..formats.sliced_ell import SlicedEll
from ..runtime import transfers
from ..runtime.launcher import LaunchSequence
from ..runtime.teams import Storage

# Each scratch array starts on a cache line.
_ALIGNMENT = 32


def plan(layout: Storage, solve: SmallSolve) -> Execution | None:
    (systems, columns, _), name, dtype, n = solve.state.shape, solve.method.name, solve.dtype, layout.n
    pack = layout.teams("packing", "pack", dtype, systems, 1)
    names = ("equilibrated", "equilibrated_residual") if solve.is_uneven else ("matrix", "residual")
    check, norm_rows = layout.teams(*names, dtype, systems, columns), ALL_NORMS if solve.is_uneven else 4
    loop, tasks = layout.teams(name, name, dtype, systems, columns, jacobi=solve.jacobi), systems * columns
    if layout.pieces or max(pack.blocks, loop.blocks, loop.column_block, check.blocks) > 1:
        return None
    vectors, is_copied = solve.method.work_vectors(None), isinstance(layout, SlicedEll)
    sizes = systems * layout.slots * is_copied, systems * n, tasks * vectors * n, tasks * n
    *firsts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    offsets = [first * dtype.itemsize for first in firsts]
    state_at = len(Statistics._fields) * systems
    norms_at, first_state = state_at + solve.state.size, solve.state.ravel()

    of_systems, of_tasks = (systems, 1, 1, 0, 0, 0, 0, *layout.struct), (tasks, columns, 1, 0, 0, 0, 0, *layout.struct)
    head = 7, len(layout.struct)
    settings = ASYMMETRY_IN_EPSILONS if solve.test_symmetry else -1, 1 + solve.by_modulus
    starts, cols = (indices.data_ptr() for indices in layout.csr)
    launch = LaunchSequence(
        (pack.kernel, systems, pack.threads, head + (1,) * 8),
        (loop.kernel, tasks, loop.threads, (*head, 10, 4, 1)),
        (check.kernel, tasks, check.threads, head + ((1, 2, 3, 3, 1, 1, 1, 1) if solve.is_uneven else (1,) * 8)),
    )
    ones = layout.csr.cols.new_ones(systems * n, dtype=torch.float64)

    def execute(values: Tensor, b: Tensor) -> tuple[Tensor, list[Reals]]:
        x, scratch = torch.empty_like(b), b.new_empty(total)
        doubles, tables = transfers.staging.reserve(norms_at + norm_rows * tasks)
        base, given, rhs, solution = scratch.data_ptr(), values.data_ptr(), b.data_ptr(), x.data_ptr()
        packed, inverse, work, r = [base + offset for offset in offsets]
        matrix, doubles[state_at:norms_at] = packed if is_copied else given, first_state
        packing = starts, cols, given, packed, inverse, *settings, tables
        arrays = matrix, inverse, rhs, rhs, solution, work, 0, columns, vectors, solve.steps
        inputs: tuple[int, ...] = 0, rhs, solution, 0
        if solve.is_uneven:  # The spreads are the last of the statistics.
            scaling = ones.data_ptr(), ones.data_ptr(), tables + 8 * (state_at - systems)
            inputs = inverse, 1, *scaling, solution, 0, 0, rhs
        checking = matrix, *inputs, solution, r, tables + 8 * norms_at
        try:
            launch(*of_systems, *packing, *of_tasks, *arrays, 0, 0, 0, 0, tables + 8 * state_at, *of_tasks, *checking)
        finally:  # Even after Ctrl-C, the kernels must be done with the pinned memory.
            transfers.wait(b.get_device())
        found = doubles.copy()
        statistics, state, norms = found[:state_at], found[state_at:norms_at], found[norms_at:]
        return x, [statistics.reshape(-1, systems), state.reshape(tasks, -1), norms.reshape(-1, tasks)]

    return execute
