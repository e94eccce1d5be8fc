"""What factoring a pattern would take, in memory and in time. Times are in nanoseconds."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..._kernels.multifrontal.layout import Kind
from ..._operators.protocol import Symmetry
from ..._operators.stored import StoredOperator
from ..._sparse.indices.positions import scipy_graph
from ..._sparse.indices.structure import Structure
from .. import memory
from ..protocol import Rates, Workload
from .analysis import Matching, analysis_for, first_matching
from .placing import HOST, bytes_to_factor, place_to_factor

# A smaller batch is factored in about a millisecond whatever its fill, so its cost is not worth an analysis.
_WORTH_ANALYSING = 2000

# SuperLU's pivots off the diagonal need a column ordering, whose factors are up to about this many times as large.
_FILL_OF_PIVOTING = 3


# These are fitted to meshes in 2D and 3D.
ON_CPU, ON_GPU = Rates(3e5, 300, 9, 0.05, scaling=0.75), Rates(1e6, 5, 0.05, 1.5e-4, step=5e4)
TO_ANALYSE, _SUPERLU = Rates(0, 300, 30), Rates(3e5, 1500, 60, 0.45)

# The multiply-adds in double precision that a multiprocessor does in each cycle, by compute capability, as the CUDA
# Programming Guide lists them. All other cards do 2 or 4.
_DOUBLE_PRECISION_LANES = {(6, 0): 32, (7, 0): 32, (8, 0): 32, (9, 0): 64, (10, 0): 64}


@functools.cache
def rates_on(device: torch.device, *, is_single: bool = False) -> Rates:
    """ON_GPU is fitted to an H100, which spends about half of a multiply-add's time on the arithmetic itself. In single
    precision, which does without tensor cores, a multiprocessor of any card is about as fast."""
    if device.type != "cuda":
        return ON_CPU if device == HOST else ON_GPU
    card = torch.cuda.get_device_properties(device)
    lanes = 64 if is_single else _DOUBLE_PRECISION_LANES.get((card.major, card.minor), 2)
    slowdown = 132 / card.multi_processor_count * (1 + 64 / lanes) / 2
    return ON_GPU._replace(multiply_add=slowdown * ON_GPU.multiply_add)


def fits_on_host(size: int) -> bool:
    return size <= memory.SHARE * memory.available_memory()


def _is_tiny(structure: Structure) -> bool:
    return structure.entries + structure.shape[0] < _WORTH_ANALYSING


def multifrontal_time(A: StoredOperator, workload: Workload, symmetry: Symmetry) -> float:
    """To factor and solve once. It is infinite if the factors would not fit in memory."""
    structure, values, itemsize = A.given, A.given_values, 16 if workload.is_complex else 8
    is_general = symmetry == Symmetry.GENERAL
    if _is_tiny(structure):
        fits = fits_on_host(workload.systems * itemsize * 2 * A.n**2)
        return (ON_CPU if workload.on_cpu else ON_GPU).time(workload, 3 * workload.entries) if fits else math.inf
    matching = first_matching(structure, is_general=is_general, has_zero_diagonal=A.has_zero_diagonal)
    analysis = analysis_for(structure, values, Matching.NONE if symmetry == Symmetry.DEFINITE else matching)
    sizes = analysis, Kind.GENERAL if is_general else Kind.HERMITIAN, len(values), itemsize
    place, share = place_to_factor(*sizes, values.device), sizes[1].sides / structure.members
    if place == HOST and not fits_on_host(bytes_to_factor(*sizes, HOST)):
        return math.inf
    return rates_on(place).time(workload, share * analysis.entries, share * analysis.multiply_adds, analysis.steps)


def cholesky_time(structure: Structure, values: Tensor, workload: Workload, repeats: int = 1) -> float:
    """To factor that often and solve once. It is infinite if all those factors would not fit in memory."""
    analysis = analysis_for(structure, None, Matching.NONE)
    sizes = analysis, Kind.DEFINITE, repeats * workload.systems, values.itemsize
    if (place := place_to_factor(*sizes, values.device)) == HOST:
        needed = bytes_to_factor(*sizes, HOST)
        if not (memory.is_negligible(needed) or fits_on_host(needed)):
            return math.inf
    return rates_on(place).time(workload, analysis.entries, repeats * analysis.multiply_adds, analysis.steps)


def _in_each_factor(structure: Structure, values: Tensor) -> tuple[float, float]:
    """The entries and multiply-adds of one system, with pivots on the diagonal."""
    if _is_tiny(structure):
        return 4 * structure.entries / structure.members, 0
    analysis = analysis_for(structure, values, Matching.NONE)
    return analysis.entries / structure.members, analysis.multiply_adds / structure.members


def bytes_for_superlu(structure: Structure, values: Tensor) -> int:
    """Of one system. Each entry has an index, SuperLU copies its arrays as they grow, and A is copied a few times."""
    n, stored, itemsize = structure.n, structure.entries / structure.members, 16 if values.is_complex() else 8
    entries = min(_FILL_OF_PIVOTING * _in_each_factor(structure, values)[0], n * n / 2)
    return int((itemsize + 4) * (2.5 * entries + 4 * stored) + 64 * itemsize * n)


def superlu_time(A: StoredOperator, workload: Workload) -> float:
    """Any values may call for pivoting, so memory allows for it. Time does only where the pattern calls for it."""
    if not fits_on_host(workload.systems * bytes_for_superlu(A.given, A.given_values)):
        return math.inf
    entries, multiply_adds = _in_each_factor(A.given, A.given_values)
    fill = 1 if A.given.is_symmetric and not A.has_zero_diagonal else _FILL_OF_PIVOTING
    return workload.systems * _SUPERLU.time(workload._replace(systems=1), fill * entries, fill**1.5 * multiply_adds)


def is_flat(structure: Structure) -> bool:
    """A mesh in 2D is about √n edges across, and one in 3D far fewer."""
    from scipy.sparse.csgraph import dijkstra

    graph = scipy_graph(structure)
    distances = dijkstra(graph, indices=int(np.diff(graph.indptr).argmax()), unweighted=True)
    return bool(distances[np.isfinite(distances)].max() >= 0.5 * np.sqrt(len(distances)))
