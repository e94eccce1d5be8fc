"""Which factorisation a batch of matrices gets, where, and at what cost."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.interface import Counts, Survey
from ..._kernels.portable import widen
from ..._sparse.backends import Library
from ..._sparse.indices import derived
from ..._sparse.indices.canonical import Canonical
from ..._sparse.indices.positions import distinct_entries, scipy_graph
from ..._sparse.indices.structure import Structure
from ..._sparse.systems import Systems
from ...backend import Matrix
from ..memory import available_memory, require_memory
from . import superlu
from .cholesky_batch import Definite
from .factors import Factor, Factors, Solve
from .worker import interruptibly

if TYPE_CHECKING:
    from .analysis import Analysis

__all__ = ["Cost", "available_memory", "cost_of_factoring", "factors_of", "survey_of"]

_HOST = torch.device("cpu")

# SuperLU factors a batch with fewer entries in about a millisecond, and Cholesky's kernels take seconds to compile.
_WORTH_COMPILING = 2000

# The host solves with a smaller system's factors in less time than it takes to launch two sweeps and wait for them.
_ROWS_WORTH_A_DEVICE = 4096


def factors_of(structure: Structure, values: Tensor, library: Library | None, *, admit_singular: bool) -> Factors:
    canonical, width = structure.by_rows, structure.shape[1]
    distinct = canonical.gather(values)
    if library is not None:
        device = library.workplace(values.device)
        systems = Systems(canonical, widen(distinct), width, device, split=True)
        return Factors(systems, library.backend.factor, device, admit_singular=admit_singular)

    systems, n = Systems(canonical, widen(distinct), width, _HOST, split=True), width // structure.members
    signs, eps = _definite_signs(survey_of(structure, values), n), torch.finfo(values.dtype).eps
    definite = Definite(systems, signs, eps, is_worth_compiling=distinct.numel() >= _WORTH_COMPILING)
    device = values.device if values.is_cuda and torch.version.hip is None and n >= _ROWS_WORTH_A_DEVICE else _HOST
    general = superlu.factor if device == _HOST else functools.partial(superlu.factor_for, device)
    if admit_singular:  # "auto" may have counted on Cholesky's factors, which are smaller.
        general = functools.partial(_if_it_fits, general, structure)
    return Factors(systems, general, device, admit_singular=admit_singular, definite=definite)


def _if_it_fits(factor: Factor, structure: Structure, A: Matrix) -> Solve | None:
    if len(A.cols) >= _WORTH_COMPILING:
        needed = cost_of_factoring(structure, cholesky=False, is_complex=A.values.is_complex()).bytes
        require_memory(needed, "the LU factors of A", "Solve with method='minres' or 'gmres', which need no factors")
    return factor(A)


def survey_of(structure: Structure, values: Tensor) -> Survey:
    """A's survey, in which an entry that has no stored mirror image must be negligible in its column too."""

    def survey(canonical: Canonical) -> Survey:
        return canonical.kernels.pack(canonical.layout, canonical.gather(values), test_symmetry=True)[1]

    found = survey(structure.by_rows)
    if bool(found.asymmetric_rows.all()) or derived.once(_is_symmetric, structure):
        return found
    return found._replace(asymmetric_rows=found.asymmetric_rows + survey(structure.by_cols).asymmetric_rows)


def _is_symmetric(structure: Structure) -> bool:
    graph = scipy_graph(structure)
    transposed = graph.tocsc()
    return np.array_equal(transposed.indptr, graph.indptr) and np.array_equal(transposed.indices, graph.indices)


def _definite_signs(survey: Survey, n: int) -> Counts:
    signs = (survey.positive_pivots == n).astype(np.int64) - (survey.negative_pivots == n)
    return signs * ((survey.asymmetric_rows == 0) & (survey.broken_rows == 0))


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
    if structure.entries + structure.shape[0] < _WORTH_COMPILING:
        return Cost(
            _bytes_for_superlu(n, stored, n * n / 2, itemsize), _SUPERLU.work(n, 4 * stored, 0, is_complex=is_complex)
        )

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

    canonical, analyse = structure.by_rows, analysis_of if cholesky else by_minimum_degree
    if analyse not in canonical.kept:
        A = Systems(canonical, torch.empty(1, 0), structure.shape[1], _HOST, split=False)[0]
        canonical.kept[analyse] = interruptibly(lambda _: analyse(A))
    return canonical.kept[analyse]


def _suits_diagonal_pivots(structure: Structure) -> bool:
    rows, cols = distinct_entries(structure)
    return int((rows == cols).sum()) == structure.shape[0] and _is_symmetric(structure)


def _bytes_for_superlu(n: float, stored: float, in_each_factor: float, itemsize: int) -> int:
    """Each entry has an index. SuperLU copies its arrays as they grow, and A is copied a few times on the way to it."""
    return int((itemsize + 4) * (2.5 * in_each_factor + 4 * stored) + 64 * itemsize * n)
