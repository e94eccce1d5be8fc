"""The factor A = L Lᴴ, solves with it, and the entries of A⁻¹ on its pattern.

Within a panel, D is the diagonal block and B the rows below it. Kernels that can take long work on a range of panels,
so that the caller may stop in between.
"""

import math

import numpy as np

from .blas import ADJOINT, FROM_LEFT, FROM_RIGHT, PLAIN, Routines, cholesky, divide, multiply
from .compiling import Array, inline, kernel
from .panels import Panels

# Up to this width, a panel takes less time to factor than LAPACK takes to start.
_NARROW = 12


@inline
def _panel(panels: Panels, number: int, values: Array) -> tuple[Array, Array, int]:
    """Its values, its rows and its width."""
    rows = panels.rows[panels.row_starts[number] : panels.row_starts[number + 1]]
    return values[panels.value_starts[number] :], rows, panels.column_starts[number + 1] - panels.column_starts[number]


@inline
def _index(position: int) -> np.uint64:
    """Unsigned, which spares an access the test for a negative index and lets its loop be vectorised."""
    return np.uint64(position)


@kernel
def assemble(places: Array, entries: Array, weight: float, values: Array) -> None:
    """Add weight · (A + Aᴴ) below the diagonal, and weight · A on it."""
    for at in range(len(places)):
        if places[at] >= 0:
            values[places[at]] += weight * entries[at]
        else:
            values[~places[at]] += weight * entries[at].conjugate()


@inline
def _factor_narrow(block: Array, height: int, width: int) -> bool:
    for column in range(width):
        pivot_row = column * width
        pivot = block[pivot_row + column].real
        for k in range(column):
            pivot -= (block[pivot_row + k] * block[pivot_row + k].conjugate()).real
        if not pivot > 0:
            return False
        block[pivot_row + column] = root = math.sqrt(pivot)
        for row in range(column + 1, height):
            rest = block[_index(row * width + column)]
            for k in range(column):
                rest -= block[_index(row * width + k)] * block[_index(pivot_row + k)].conjugate()
            block[_index(row * width + column)] = rest * (1 / root)
    return True


@kernel
def factor(blas: Routines, panels: Panels, first: int, last: int, values: Array, slots: Array, buffer: Array) -> bool:
    """Left-looking: each panel takes its updates from the finished ones, and is then factored as a dense block.

    Returns whether every pivot was positive.
    """
    for target in range(first, last):
        block, rows, width = _panel(panels, target, values)
        for slot in range(len(rows)):
            slots[rows[slot]] = slot
        for update in range(panels.update_starts[target], panels.update_starts[target + 1]):
            source, source_rows, depth = _panel(panels, np.int64(panels.updates[update, 0]), values)
            begin = panels.updates[update, 1]
            source, source_rows = source[begin * depth :], source_rows[begin:]
            height, run = len(source_rows), panels.updates[update, 2] - begin
            if run == width and height == len(rows):
                multiply(blas, height, run, depth, -1.0, source, PLAIN, source, ADJOINT, 1.0, block)
                continue
            multiply(blas, height, run, depth, 1.0, source, PLAIN, source, ADJOINT, 0.0, buffer)
            for i in range(height):
                origin = slots[_index(source_rows[i])] * width - rows[0]
                for j in range(run):
                    block[_index(origin + source_rows[_index(j)])] -= buffer[_index(i * run + j)]

        if width <= _NARROW:
            if not _factor_narrow(block, len(rows), width):
                return False
        elif cholesky(blas, width, block):
            divide(blas, len(rows) - width, width, block[width * width :], FROM_RIGHT, block, ADJOINT)
        else:
            return False
    return True


@kernel
def solve_vector(panels: Panels, values: Array, x: Array) -> None:
    """Overwrite x with L⁻ᴴ L⁻¹ x. Each solve reads every value once, which leaves BLAS nothing to gain."""
    count = len(panels.column_starts) - 1
    for number in range(count):
        block, rows, width = _panel(panels, number, values)
        own = x[rows[0] :]
        for i in range(len(rows)):
            total = x.dtype.type(0)
            for j in range(i if i < width else width):
                total += block[_index(i * width + j)] * own[_index(j)]
            x[_index(rows[i])] -= total
            if i < width:
                own[i] *= 1 / block[i * width + i].real
    for number in range(count - 1, -1, -1):
        block, rows, width = _panel(panels, number, values)
        own = x[rows[0] :]
        for i in range(len(rows) - 1, -1, -1):
            if i < width:
                own[i] *= 1 / block[i * width + i].real
            known = x[_index(rows[i])]
            for j in range(i if i < width else width):
                own[_index(j)] -= block[_index(i * width + j)].conjugate() * known


@kernel
def solve_columns(blas: Routines, panels: Panels, values: Array, columns: int, x: Array, buffer: Array) -> None:
    """The same for a flattened (n, columns) matrix."""
    count = len(panels.column_starts) - 1
    for number in range(count):
        block, rows, width = _panel(panels, number, values)
        own, below = x[rows[0] * columns :], len(rows) - width
        divide(blas, width, columns, own, FROM_LEFT, block, PLAIN)
        multiply(blas, below, columns, width, 1.0, block[width * width :], PLAIN, own, PLAIN, 0.0, buffer)
        for i in range(below):
            origin = rows[width + i] * columns
            for j in range(columns):
                x[_index(origin + j)] -= buffer[_index(i * columns + j)]
    for number in range(count - 1, -1, -1):
        block, rows, width = _panel(panels, number, values)
        own, below = x[rows[0] * columns :], len(rows) - width
        for i in range(below):
            origin = rows[width + i] * columns
            for j in range(columns):
                buffer[_index(i * columns + j)] = x[_index(origin + j)]
        multiply(blas, width, columns, below, -1.0, block[width * width :], ADJOINT, buffer, PLAIN, 1.0, own)
        divide(blas, width, columns, own, FROM_LEFT, block, ADJOINT)


@kernel
def invert(
    blas: Routines, panels: Panels, first: int, last: int, values: Array, inverse: Array, slots: Array, buffer: Array
) -> None:
    """Selected inversion (Takahashi, Fagan and Chin, 1973), from the last panel back, into zeros.

    Z = A⁻¹ satisfies Z L = L⁻ᴴ, which is upper triangular. With V = −Z[rows of B, rows of B] B, a panel of Z is thus
    V D⁻¹ below and D⁻ᴴ (I − Bᴴ V) D⁻¹ on the diagonal. That part of Z lies in the panels that this one updates, so each
    finished panel adds its share to V in those that update it.
    """
    for target in range(last - 1, first - 1, -1):
        block, rows, width = _panel(panels, target, values)
        z, square, below = inverse[panels.value_starts[target] :], width * width, len(rows) - width
        for i in range(width):
            z[i * width + i] = 1
        multiply(blas, width, width, below, -1.0, block[square:], ADJOINT, z[square:], PLAIN, 1.0, z)
        divide(blas, len(rows), width, z, FROM_RIGHT, block, PLAIN)
        divide(blas, width, width, z, FROM_LEFT, block, ADJOINT)

        for slot in range(len(rows)):
            slots[rows[slot]] = slot
        for update in range(panels.update_starts[target], panels.update_starts[target + 1]):
            number, begin = np.int64(panels.updates[update, 0]), panels.updates[update, 1]
            source, source_rows, depth = _panel(panels, number, values)
            source, source_rows = source[begin * depth :], source_rows[begin:]
            v = inverse[panels.value_starts[number] + begin * depth :]
            height, run = len(source_rows), panels.updates[update, 2] - begin
            for i in range(height):
                origin = slots[_index(source_rows[i])] * width - rows[0]
                for j in range(run):
                    buffer[_index(i * run + j)] = z[_index(origin + source_rows[_index(j)])]
            multiply(blas, height, depth, run, -1.0, buffer, PLAIN, source, PLAIN, 1.0, v)
            mirrored, rest = buffer[run * run :], source[run * depth :]
            multiply(blas, run, depth, height - run, -1.0, mirrored, ADJOINT, rest, PLAIN, 1.0, v)
