"""Run a preconditioner's sweeps from their table, which `_kernels/sweeps.py` lays out.

Each kind of sweep is compiled by itself, for the dtypes and the tile that it is needed with, and its row of the table
starts with the address of that code. So a Krylov loop is compiled once for all preconditioners.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from ..interface import ABSENT, GIVEN, RESULT, UNIT_PIVOT, Sweeps
from ..sweeps import DenseProduct, Gather, Scatter, Substitution, Sweep, Update, tabulate
from .matrix import unit_of
from .rows import ONE, TWO
from .scalars import modulus, narrow, narrow_real, quotient, wide
from .simd import lane_of, load, zero_pack
from .team import (
    Array,
    LaunchDescriptor,
    Team,
    inline,
    jit,
    join,
    kernel,
    share,
    share_rows,
    stand_alone,
    total,
    wait,
)

# The fields that every row has, after the address.
_ROWS, _TARGET, _SOURCE, _VALUES, _NUMBERS, _OWN = range(1, 7)

# Beside a mean of 1, smaller numbers are dropped before they can become subnormal, which would be slow.
_NEGLIGIBLE = 2.0**-70

Vectors = tuple[int, int, int]
"""The addresses of GIVEN, RESULT and the scratch space."""

Run = Callable[[Team, Array, int, Vectors, float], float]
"""run(team, fields, system, vectors, unit) makes one sweep, and returns the unit for the next."""

_TEAM = types.NamedTuple((types.int64, types.int64, types.float64[:, ::1]), Team)
_RUN = types.float64(_TEAM, types.int64[::1], types.int64, types.UniTuple(types.int64, 3), types.float64)


@intrinsic
def _pointer(typing_context: Any, address: Any, dtype: Any, offset: Any) -> Any:
    """To the number that is `offset` after the one at this address."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(builder.inttoptr(values[0], context.get_value_type(result)), [values[2]])

    return result(types.int64, dtype, types.int64), generate


@intrinsic
def _as_array(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Numba's `carray` needs reference counts."""
    result = types.Array(pointer.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(result)(context, builder)
        size = context.get_constant(types.intp, pointer.dtype.bitwidth // 8)
        return populate_array(array, values[0], [values[1]], [size], size, meminfo=None)._getvalue()

    return result(pointer, types.intp), generate


@intrinsic
def _call(typing_context: Any, address: Any, team: Any, fields: Any, system: Any, vectors: Any, unit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(_RUN.return_type, _RUN.args).as_pointer())
        return convention.call_function(builder, function, _RUN.return_type, _RUN.args, values[1:])[1]

    return _RUN.return_type(types.int64, *_RUN.args), generate


@inline
def _indices(address: int) -> Any:
    return _pointer(address, np.int32, 0)


@inline
def _values(fields: Array, system: int, dtype: Any) -> Any:
    return _pointer(fields[_VALUES], dtype, system * fields[_NUMBERS])


@inline
def _vector(name: int, vectors: Vectors, dtype: Any) -> Any:
    return _pointer(vectors[0] if name == GIVEN else vectors[1] if name == RESULT else vectors[2], dtype, max(name, 0))


def _update(dtype: Any, tile: int) -> Run:
    """A tile is stored by columns, and each is read as one SIMD pack. Three real numbers are read with a fourth."""
    lanes, size = (0,) * (4 if tile == 3 and isinstance(dtype, types.Float) else tile), np.uint64(tile)

    def update(team: Team, fields: Array, system: int, vectors: Vectors, unit: float) -> float:
        target, source = _vector(fields[_TARGET], vectors, dtype), _vector(fields[_SOURCE], vectors, dtype)
        base, side = _vector(fields[_OWN], vectors, dtype), _vector(fields[_OWN + 1], vectors, dtype)
        has_base, has_side, values = fields[_OWN] != ABSENT, fields[_OWN + 1] != ABSENT, _values(fields, system, dtype)
        factor = narrow_real(target, load(fields, _OWN + 2, 0.0))
        side_factor = narrow_real(target, load(fields, _OWN + 3, 0.0))
        starts, cols = _indices(fields[_OWN + 4]), _indices(fields[_OWN + 5])
        zero = zero_pack(values, lanes)
        for row in share_rows(team, _as_array(starts, fields[_ROWS] // tile + 1)):
            at, end, even, odd = np.uint64(starts[row]), np.uint64(starts[row + ONE]), zero, zero
            while at + ONE < end:
                even += _tile_times(values, at, source, np.uint32(cols[at]), size, zero)
                odd += _tile_times(values, at + ONE, source, np.uint32(cols[at + ONE]), size, zero)
                at += TWO
            if at < end:
                even += _tile_times(values, at, source, np.uint32(cols[at]), size, zero)
            sums = even + odd
            for k in range(size):
                i, result = row * size + k, factor * lane_of(sums, k)
                if has_side:
                    result += side_factor * side[i]
                target[i] = base[i] + result if has_base else result
        return unit

    return update


@inline
def _tile_times(values: Array, at: np.uint64, x: Array, col: np.uint32, size: np.uint64, like: Any) -> Any:
    result = load(values, at * size * size, like) * x[col * size]
    for k in range(ONE, size):
        result += load(values, (at * size + k) * size, like) * x[col * size + k]
    return result


def _substitute(dtype: Any) -> Run:
    def substitute(team: Team, fields: Array, system: int, vectors: Vectors, unit: float) -> float:
        x, b = _vector(fields[_TARGET], vectors, dtype), _vector(fields[_SOURCE], vectors, dtype)
        begins, ends, cols = _indices(fields[_OWN]), _indices(fields[_OWN + 1]), _indices(fields[_OWN + 2])
        sources, pivots, upper = _indices(fields[_OWN + 3]), _indices(fields[_OWN + 4]), fields[_OWN + 5]
        n, values, one = fields[_ROWS], _values(fields, system, dtype), narrow(x, 1)
        for step in range(n if team.rank == 0 else 0):
            row = np.uint64(n - 1 - step if upper else step)
            # Each row waits for the one before, so the division is kept out of that chain.
            inverse = one if pivots[row] == UNIT_PIVOT else quotient(one, values[np.uint32(pivots[row])])
            rest = b[row]
            for at in range(np.uint64(begins[row]), np.uint64(ends[row])):
                rest -= values[np.uint32(sources[at])] * x[np.uint32(cols[at])]
            x[row] = rest * inverse
        return unit

    return substitute


@inline
def _row_times(values: Array, first: np.uint64, x: Array, n: np.uint64) -> Any:
    result = narrow(values, 0)
    for k in range(n):
        result += values[first + k] * x[k]
    return result


def _dense_product(dtype: Any, double: Any) -> Run:
    def dense_product(team: Team, fields: Array, system: int, vectors: Vectors, unit: float) -> float:
        target, source = _vector(fields[_TARGET], vectors, dtype), _vector(fields[_SOURCE], vectors, dtype)
        n, values = np.uint64(fields[_ROWS]), _values(fields, system, double)
        for row in share(team, fields[_ROWS]):
            target[row] = _row_times(values, row * n, source, n)
        return unit

    return dense_product


@inline
def _index(fields: Array, i: np.uint64) -> np.int64:
    return np.int64(_indices(fields[_OWN])[i]) if fields[_OWN] else np.int64(i)


@inline
def _element(source: Any, index: np.int64) -> Any:
    return wide(source[index] if index >= 0 else narrow(source, 0))


def _gather(dtype: Any, outer: Any) -> Run:
    negligible = _NEGLIGIBLE if dtype in (types.float32, types.complex64) else 0.0

    def gather(team: Team, fields: Array, system: int, vectors: Vectors, unit: float) -> float:
        target, source = _vector(fields[_TARGET], vectors, dtype), _vector(fields[_SOURCE], vectors, outer)
        scales, rows, magnitude = _values(fields, system, np.float64), share(team, fields[_ROWS]), 0.0
        if fields[_OWN + 1]:
            for i in rows:
                magnitude += scales[i] * modulus(_element(source, _index(fields, i)))
            unit = unit_of(total(team, magnitude, 0.0, 0.0)[0] / fields[_ROWS])
        for i in rows:
            value = unit * scales[i] * _element(source, _index(fields, i))
            target[i] = 0.0 if modulus(value) < negligible else value
        return unit

    return gather


def _scatter(dtype: Any, outer: Any) -> Run:
    def scatter(team: Team, fields: Array, system: int, vectors: Vectors, unit: float) -> float:
        target, source = _vector(fields[_TARGET], vectors, outer), _vector(fields[_SOURCE], vectors, dtype)
        scales, inverse = _values(fields, system, np.float64), 1 / unit
        for i in share(team, fields[_ROWS]):
            index = _index(fields, i)
            if index >= 0:
                target[index] = inverse * (scales[i] * wide(source[i]))
        return unit

    return scatter


@functools.cache
def _code(make: Callable[..., Run], *choices: torch.dtype | int) -> int:
    kinds = (each if isinstance(each, int) else getattr(types, str(each).removeprefix("torch.")) for each in choices)
    return stand_alone(make(*kinds), _RUN)


def arrange_sweeps(sweeps: Sequence[Sweep], scratch: int, dtype: torch.dtype, outer: torch.dtype) -> Sweeps:
    def code(sweep: Sweep) -> int:
        if isinstance(sweep, Update):
            return _code(_update, dtype, sweep.tile)
        if isinstance(sweep, Substitution):
            return _code(_substitute, dtype)
        if isinstance(sweep, DenseProduct):
            return _code(_dense_product, dtype, sweep.values.dtype)
        return _code({Gather: _gather, Scatter: _scatter}[type(sweep)], dtype, outer)

    def describe(schedule: tuple[Any, ...]) -> tuple[int, ...]:
        return *(array.ctypes.data for array in schedule[:-1]), schedule[-1]

    return tabulate(sweeps, scratch, dtype, code, describe)


@jit
def _run(team: Team, table: Array, system: int, r: Array, z: Array, scratch: Array) -> None:
    vectors, unit = (np.int64(r.ctypes.data), np.int64(z.ctypes.data), np.int64(scratch.ctypes.data)), 1.0
    for number in range(len(table)):
        wait(team)
        unit = _call(table[number, 0], team, table[number], system, vectors, unit)
    wait(team)


def precondition(team: Team, table: Array | None, system: int, r: Array, z: Array, scratch: Array) -> None:
    """z = M r, with a barrier before and after. Nothing at all without a table. `scratch` is bytes."""
    raise NotImplementedError("only for compiled code")


@overload(precondition, strict=False, jit_options={"_nrt": False})
def _precondition(team: Any, table: Any, system: Any, r: Any, z: Any, scratch: Any) -> Any:
    if isinstance(table, types.NoneType):
        return lambda team, table, system, r, z, scratch: None
    return lambda team, table, system, r, z, scratch: _run(team, table, system, r, z, scratch)


@kernel
def run_sweeps(launch: LaunchDescriptor, table: Array, columns: int, r: Array, z: Array, scratch: Array) -> None:
    """All three are a row of bytes for each task."""
    team, tasks = join(launch)
    for task in tasks:
        _run(team, table, task // columns, r[task], z[task], scratch[task])
