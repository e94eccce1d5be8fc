"""Run a preconditioner's sweeps from their table, which `_kernels/sweeps.py` lays out."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from ..interface import ABSENT, GIVEN, RESULT, UNIT_PIVOT
from .rows import ONE, TWO
from .scalars import narrow, narrow_real, quotient
from .simd import load
from .team import (
    Array,
    LaunchDescriptor,
    Team,
    inline,
    inline_in_order,
    jit_in_order,
    join,
    kernel,
    share,
    share_rows,
    wait,
)


@intrinsic
def _pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)
    signature = result(address, dtype)
    return signature, lambda context, builder, _, values: builder.inttoptr(values[0], context.get_value_type(result))


@intrinsic
def _as_array(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Numba's `carray` needs reference counts."""
    result = types.Array(pointer.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(result)(context, builder)
        size = context.get_constant(types.intp, pointer.dtype.bitwidth // 8)
        return populate_array(array, values[0], [values[1]], [size], size, meminfo=None)._getvalue()

    return result(pointer, types.intp), generate


@inline
def _indices(address: int) -> Any:
    return _pointer(address, np.int32)


@inline
def _numbers(address: int, count: int, system: int, like: Array) -> Any:
    return _pointer(address + system * count * like.itemsize, like.dtype)


@inline
def _vector(name: int, r: Array, z: Array, scratch: Array) -> Any:
    array = r if name == GIVEN else z if name == RESULT else scratch
    return _numbers(np.int64(array.ctypes.data), max(name, 0), 1, r)


@inline_in_order
def _row_times(starts: Any, cols: Any, values: Any, row: np.uint64, x: Any) -> Any:
    at, end = np.uint64(starts[row]), np.uint64(starts[row + ONE])
    even = odd = narrow(x, 0)
    while at + ONE < end:
        even += values[at] * x[np.uint32(cols[at])]
        odd += values[at + ONE] * x[np.uint32(cols[at + ONE])]
        at += TWO
    if at < end:
        even += values[at] * x[np.uint32(cols[at])]
    return even + odd


@inline_in_order
def _update(team: Team, fields: Array, values: Any, system: int, r: Array, z: Array, scratch: Array) -> None:
    n, factor, zero = fields[1], narrow_real(r, load(fields, 8, 0.0)), narrow(r, 0)
    target, side = _vector(fields[2], r, z, scratch), _vector(fields[3], r, z, scratch)
    base, source = _vector(fields[6], r, z, scratch), _vector(fields[7], r, z, scratch)
    weights, starts, cols = _numbers(fields[9], n, system, r), _indices(fields[10]), _indices(fields[11])
    has_side, has_base = fields[3] != ABSENT, fields[6] != ABSENT
    has_matrix, has_weights = fields[10] != 0, fields[9] != 0
    for i in share_rows(team, _as_array(starts, n + 1)) if has_matrix else share(team, n):
        change = side[i] if has_side else zero
        if has_matrix:
            change -= _row_times(starts, cols, values, i, source)
        if has_weights:
            change *= weights[i]
        target[i] = (base[i] if has_base else zero) + factor * change


@inline_in_order
def _substitute(fields: Array, values: Any, b: Any, x: Any) -> None:
    n, upper = fields[1], fields[11]
    begins, ends, pivots = _indices(fields[6]), _indices(fields[7]), _indices(fields[10])
    cols, sources = _indices(fields[8]), _indices(fields[9])
    for step in range(n):
        row = np.uint64(n - 1 - step if upper else step)
        # Each row waits for the one before, so the division is kept out of that chain.
        inverse = narrow(x, 1) if pivots[row] == UNIT_PIVOT else quotient(narrow(x, 1), values[np.uint32(pivots[row])])
        rest = b[row]
        for at in range(np.uint64(begins[row]), np.uint64(ends[row])):
            rest -= values[np.uint32(sources[at])] * x[np.uint32(cols[at])]
        x[row] = rest * inverse


@jit_in_order
def _run(team: Team, table: Array, system: int, r: Array, z: Array, scratch: Array) -> None:
    for number in range(len(table)):
        wait(team)
        fields = table[number]
        values = _numbers(fields[4], fields[5], system, r)
        if not fields[0]:
            _update(team, fields, values, system, r, z, scratch)
        elif team.rank == 0:
            _substitute(fields, values, _vector(fields[3], r, z, scratch), _vector(fields[2], r, z, scratch))
    wait(team)


def precondition(team: Team, table: Array | None, system: int, r: Array, z: Array, scratch: Array) -> None:
    """z = M r, with a barrier before and after. Nothing at all without a table."""
    raise NotImplementedError("only for compiled code")


@overload(precondition, strict=False, jit_options={"_nrt": False})
def _precondition(team: Any, table: Any, system: Any, r: Any, z: Any, scratch: Any) -> Any:
    if isinstance(table, types.NoneType):
        return lambda team, table, system, r, z, scratch: None
    return lambda team, table, system, r, z, scratch: _run(team, table, system, r, z, scratch)


@kernel
def apply_sweeps(
    launch: LaunchDescriptor, table: Array, columns: int, given: Array, results: Array, scratch: Array
) -> None:
    team, tasks = join(launch)
    for task in tasks:
        _run(team, table, task // columns, given[task], results[task], scratch[task])
