"""What factoring a pattern would take, in memory and in time."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from ..._sparse.indices import derived
from ..._sparse.indices.positions import distinct_entries, scipy_graph
from ..._sparse.indices.structure import Structure
from ..._sparse.systems import CsrPatterns
from .worker import interruptibly

if TYPE_CHECKING:
    from .analysis import Analysis

HOST = torch.device("cpu")

# SuperLU factors a batch with fewer entries in about a millisecond, and Cholesky's kernels take seconds to compile.
WORTH_COMPILING = 2000


def is_symmetric(structure: Structure) -> bool:
    graph = scipy_graph(structure)
    transposed = graph.tocsc()
    return np.array_equal(transposed.indptr, graph.indptr) and np.array_equal(transposed.indices, graph.indices)


class Cost(NamedTuple):
    """Of one system."""

    bytes: int
    """The peak of the host's memory."""
    work: float
    """The time of the numeric factorisation and one solve, in entries of a product on the CPU: about 1 ns each."""


class _Rates(NamedTuple):
    """The work for each of these in a real factorisation, fitted to 2D and 3D meshes on one core."""

    call: float
    unknown: float
    entry: float
    multiply_add: float

    def work(self, n: float, entries: float, multiply_adds: float, *, is_complex: bool) -> float:
        traffic, arithmetic = (1.5, 3.5) if is_complex else (1, 1)
        dense = traffic * self.entry * entries + arithmetic * self.multiply_add * multiply_adds
        return self.call + self.unknown * n + dense


_CHOLESKY, _SUPERLU = _Rates(1e5, 300, 9, 0.05), _Rates(3e5, 1500, 60, 0.45)

# Pivoting off the diagonal needs a column ordering, whose factors are up to about this many times as large.
_FILL_OF_PIVOTING = 3


def cost_of_factoring(structure: Structure, *, cholesky: bool, is_complex: bool) -> Cost:
    """From the analysis of A + Aᵀ, which is kept with the pattern. For a batch of different patterns, the mean."""
    members, itemsize = max(1, structure.members), 16 if is_complex else 8
    n, stored = structure.shape[0] / members, structure.entries / members
    if structure.entries + structure.shape[0] < WORTH_COMPILING:
        work = _SUPERLU.work(n, 4 * stored, 0, is_complex=is_complex)
        return Cost(_bytes_for_superlu(n, stored, n * n / 2, itemsize), work)

    analysis = _analysis(structure, cholesky=cholesky)
    entries, multiply_adds = analysis.entries / members, analysis.multiply_adds / members
    if cholesky:
        needed = (analysis.factor_bytes(itemsize) + analysis.working_bytes(itemsize)) // members
        return Cost(needed, _CHOLESKY.work(n, entries, multiply_adds, is_complex=is_complex))
    # The values may call for pivoting on any pattern, so memory allows for it. Time does only where the pattern does.
    fill = 1 if derived.once(_suits_diagonal_pivots, structure) else _FILL_OF_PIVOTING
    work = _SUPERLU.work(n, fill * entries, fill**1.5 * multiply_adds, is_complex=is_complex)
    return Cost(_bytes_for_superlu(n, stored, min(_FILL_OF_PIVOTING * entries, n * n / 2), itemsize), work)


def _analysis(structure: Structure, *, cholesky: bool) -> "Analysis":
    """SuperLU orders by minimum degree, so a better order says nothing about it."""
    from .analysis import analysis_of, by_minimum_degree

    orientation, analyse = structure.by_rows, analysis_of if cholesky else by_minimum_degree
    if analyse not in orientation.kept:
        A = CsrPatterns.of(orientation, structure.shape[1], HOST, split=False).matrix(torch.empty(1, 0), 0)
        orientation.kept[analyse] = interruptibly(lambda _: analyse(A))
    return orientation.kept[analyse]


def _suits_diagonal_pivots(structure: Structure) -> bool:
    rows, cols = distinct_entries(structure)
    return int((rows == cols).sum()) == structure.shape[0] and is_symmetric(structure)


def _bytes_for_superlu(n: float, stored: float, in_each_factor: float, itemsize: int) -> int:
    """Each entry has an index. SuperLU copies its arrays as they grow, and A is copied a few times on the way to it."""
    return int((itemsize + 4) * (2.5 * in_each_factor + 4 * stored) + 64 * itemsize * n)


def is_flat(structure: Structure) -> bool:
    """A mesh in 2D is about √n edges across, and one in 3D far fewer."""
    from scipy.sparse.csgraph import dijkstra

    graph = scipy_graph(structure)
    distances = dijkstra(graph, indices=int(np.diff(graph.indptr).argmax()), unweighted=True)
    return bool(distances[np.isfinite(distances)].max() >= 0.5 * np.sqrt(len(distances)))
