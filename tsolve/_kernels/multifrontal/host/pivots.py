"""Reduce one block of pivots to a diagonal, as the package's docstring describes."""

from ..compiling import inline, jit
from ..layout import PERTURBED_PIVOT, PIVOT_BLOCK, PIVOT_THRESHOLD, Array
from .blas import at

SQUARE = PIVOT_BLOCK * PIVOT_BLOCK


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
    pivot, link = F[k * n + k], F[k * n + p]
    t = link.conjugate() / abs(link)
    if sides == 2:
        t = t * (pivot / abs(pivot)) if pivot != 0 else t
    else:  # Bunch and Kaufman's second test. The weight keeps a large row p from swamping row k.
        weight = abs(link) / max(abs(link), _largest(F[p * n :], k, n)[1])
        if _size(pivot) >= PIVOT_THRESHOLD * weight * abs(link):
            return False
        t = t * weight
        t = -t if (pivot + t * (t.conjugate() if is_hermitian else t) * F[p * n + p]).real < 0 else t
        for i in range(k, n):
            F[k * n + i] += (t.conjugate() if is_hermitian else t) * F[p * n + i]
    for j in range(k, n):
        F[j * n + k] += t * F[j * n + p]
    for i in range(n):
        H[k * n + i] += t * H[p * n + i]
    return True


@jit
def diagonalise(
    F: Array, H: Array, n: int, sides: int, is_hermitian: bool, zero_pivot: float, pivots: Array, inverses: Array
) -> None:
    """F is the whole n × n block, and is overwritten. H gets H₀, and H₁ after a SQUARE. `pivots` gets D as it was
    found, and `inverses` D⁻¹ as it is used."""
    for side in range(sides):
        for i in range(n * n):
            H[at(side * SQUARE + i)] = 0
        for i in range(n):
            H[at(side * SQUARE + i * n + i)] = 1
    reach = 0  # Below this row, the columns of H that have been used are still zero.
    for k in range(n):
        p, largest = _largest(F[k * n :], k + 1, n)
        reach = max(reach, k + 1)
        if _size(F[k * n + k]) < PIVOT_THRESHOLD * largest and _enlarge_pivot(F, H, n, k, p, sides, is_hermitian):
            reach = max(reach, p + 1)
        pivot = pivots[k] = F.dtype.type(F[k * n + k].real) if is_hermitian else F[k * n + k]
        if _size(pivot) < zero_pivot:
            pivot = F.dtype.type(PERTURBED_PIVOT)
        inverse = inverses[k] = pivot.conjugate() * (1 / (pivot * pivot.conjugate()).real)
        for j in range(k + 1, n):
            of_column, of_row = F[at(j * n + k)] * inverse, F[at(k * n + j)] * inverse
            for i in range(k + 1, n):
                F[at(j * n + i)] -= F[at(k * n + i)] * of_column
            for side in range(sides):
                factor = of_column if side else of_row
                for i in range(reach):
                    H[at(side * SQUARE + j * n + i)] -= H[at(side * SQUARE + k * n + i)] * factor
