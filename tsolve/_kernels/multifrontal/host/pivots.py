"""Reduce one block of pivots to a diagonal, as the package's docstring describes."""

from ..compiling import inline, jit, variable
from ..layout import PERTURBED_PIVOT, PIVOT_BLOCK, PIVOT_THRESHOLD, Array
from .blas import at, multiply_by_tiles
from .tile import tile_shape

STRIDE, SQUARE = PIVOT_BLOCK, PIVOT_BLOCK * PIVOT_BLOCK


@inline
def _size(number: complex) -> float:
    """Within √2 of the modulus, and much quicker."""
    return abs(number.real) + abs(number.imag)


@inline
def _largest(column: Array, begin: int, end: int) -> tuple[int, float]:
    row, largest = begin, 0.0
    for i in range(begin, end):
        if _size(column[at(i)]) > largest:
            row, largest = i, _size(column[at(i)])
    return row, largest


@inline
def _enlarge_pivot(F: Array, H: Array, n: int, k: int, p: int, sides: int, is_hermitian: bool) -> bool:
    """Add a multiple t of row p to row k, and the same with the columns if F is symmetric. Say whether it did."""
    pivot, link = F[k * STRIDE + k], F[k * STRIDE + p]
    t = link.conjugate() / abs(link)
    if sides == 2:
        t = t * (pivot / abs(pivot)) if pivot != 0 else t
    else:  # Bunch and Kaufman's second test. The weight keeps a large row p from swamping row k.
        weight = abs(link) / max(abs(link), _largest(F[p * STRIDE :], k, n)[1])
        if _size(pivot) >= PIVOT_THRESHOLD * weight * abs(link):
            return False
        t = t * weight
        t = -t if (pivot + t * (t.conjugate() if is_hermitian else t) * F[p * STRIDE + p]).real < 0 else t
        for i in range(k, n):
            F[k * STRIDE + i] += (t.conjugate() if is_hermitian else t) * F[p * STRIDE + i]
    for j in range(k, n):
        F[j * STRIDE + k] += t * F[j * STRIDE + p]
    for i in range(n):
        H[k * STRIDE + i] += t * H[p * STRIDE + i]
    return True


@jit
def _subtract_multiples(M: Array, k: int, n: int, begin: int, end: int, factors: Array) -> None:
    """Of column k, from the later ones. The rows are widened to whole tiles, which is faster than to stop short."""
    height, one = tile_shape(M)[0], variable(1)
    begin, end = begin // height * height, (end + height - 1) // height * height
    column, rest = M[k * STRIDE + begin :], M[(k + 1) * STRIDE + begin :]
    multiply_by_tiles((end - begin, n - k - 1, one), -1.0, column, factors, 1.0, rest, (STRIDE, one, one, STRIDE))


@jit
def diagonalise(
    F: Array, H: Array, n: int, sides: int, is_hermitian: bool, zero_pivot: float, pivots: Array, inverses: Array
) -> None:
    """F is the whole n × n block with zeros below it, and is overwritten. H gets H₀, and H₁ after a SQUARE, and has
    room for two more columns. `pivots` gets D as it was found, and `inverses` D⁻¹ as it is used."""
    for side in range(sides):
        for i in range(n * STRIDE):
            H[at(side * SQUARE + i)] = 0
        for i in range(n):
            H[at(side * SQUARE + i * STRIDE + i)] = 1
    of_rows, of_columns = H[2 * SQUARE :], H[2 * SQUARE + STRIDE :]
    reach = zero = variable(0)  # Below this row, the columns of H that have been used are still zero.
    for k in range(n):
        p, largest = _largest(F[k * STRIDE :], k + 1, n)
        reach = max(reach, k + 1)
        if _size(F[k * STRIDE + k]) < PIVOT_THRESHOLD * largest and _enlarge_pivot(F, H, n, k, p, sides, is_hermitian):
            reach = max(reach, p + 1)
        pivot = pivots[k] = F.dtype.type(F[k * STRIDE + k].real) if is_hermitian else F[k * STRIDE + k]
        if _size(pivot) < zero_pivot:
            pivot = F.dtype.type(PERTURBED_PIVOT)
        inverses[k] = pivot.conjugate() * (1 / (pivot * pivot.conjugate()).real)
        for j in range(k + 1, n):
            of_columns[at(j - k - 1)] = F[at(j * STRIDE + k)] * inverses[k]
            of_rows[at(j - k - 1)] = F[at(k * STRIDE + j)] * inverses[k]
        _subtract_multiples(F, k, n, k + 1, n, of_columns)
        for side in range(sides):
            _subtract_multiples(H[side * SQUARE :], k, n, zero, reach, of_columns if side else of_rows)
