"""How strongly each node is coupled to each neighbour, which decides what may be aggregated."""

import torch
from torch import Tensor

from ...._kernels.indexing import expand_starts
from ...._kernels.portable import widen
from ...._kernels.probes import probe
from ...._sparse.indices.structure import Structure
from ..completion import Completion, l1_diagonal, reciprocal_or_zero, times_vector, unit_scales
from .aggregation import Graph
from .chebyshev import step_lengths

# A row whose other entries sum to less than this share of its diagonal is solved by smoothing alone.
_COUPLED = 0.1

# On a unit diagonal, a positive entry of this size shows a stretched element. It is 1/4 in the limit.
_LARGE_POSITIVE, _SHARE_OF_STRETCHED_ROWS = 0.1, 0.1

# Relative to the diagonal, for the sum of a row.
_NEARLY_ZERO = 0.05

# Test vectors are smoothed this many times by a polynomial of this degree.
_TEST_VECTORS, _SMOOTHINGS, _DEGREE = 24, 4, 4

# A neighbour is far if its squared distance is over this many times that of the nearest one that counts.
_FAR = 4

STRONG, STRONG_FOR_BLOCKS = 0.15, 0.05
"""An entry counts if it is this share of the largest in its row, once the diagonal is scaled to 1. The entries of
blocks vary more without being weak."""


def _at_both_ends(A: Structure, left: Tensor, right: Tensor) -> Tensor:
    return left.index_select(-1, A.rows) * right.index_select(-1, A.cols)


def _signed(A: Structure, entries: Tensor, vector: Tensor) -> Tensor:
    """As they would be if this near-null vector were positive."""
    return (entries * _at_both_ends(A, vector.sgn().conj(), vector.sgn())).real


def is_stretched(fine: Completion, values: Tensor, vector: Tensor) -> bool:
    """Whether the sizes of the entries would mislead. With bilinear elements, diffusion along x alone is K ⊗ M, and the
    mass matrix M couples the nodes along y and along the diagonals too. Its large positive entries give it away."""
    A, scales = fine.structure, unit_scales(fine, values)
    is_large = _signed(A, (values * _at_both_ends(A, scales, scales)).mean(0), vector) > _LARGE_POSITIVE
    if len(A.rows[is_large & (A.rows != A.cols)].unique()) <= _SHARE_OF_STRETCHED_ROWS * len(vector):
        return False
    # Systems of equations have positive entries for other reasons, and so have matrices that are not like diffusion.
    sums = times_vector(A, values, vector.expand(len(values), -1)) * scales.square()
    return A.by_rows.profile.block == 1 and float((sums.abs() < _NEARLY_ZERO * vector.abs()).double().mean()) > 0.5


def _nearness(fine: Completion, values: Tensor, vector: Tensor) -> Tensor:
    """For each entry, the reciprocal of the squared change of smooth error along it. That is the algebraic distance of
    Ron, Safro and Brandt (2011), from random vectors after some smoothing."""
    A, inverse = fine.structure, reciprocal_or_zero(l1_diagonal(fine, values))[..., None]
    x = torch.stack([probe(vector, seed) for seed in range(_TEST_VECTORS)], 1) * unit_scales(fine, values)[..., None]
    for length in step_lengths(_DEGREE, 1) * _SMOOTHINGS:
        x -= length * inverse * A.product(values, x)
    distances = values.new_zeros(A.entries, dtype=torch.float64)
    for error in (widen(x) * reciprocal_or_zero(widen(vector))[:, None]).unbind(2):
        distances += (error.index_select(1, A.rows) - error.index_select(1, A.cols)).abs().square_().sum(0)
    return distances.reciprocal_()


def node_graph(fine: Completion, values: Tensor, block: int, vector: Tensor | None) -> tuple[Graph, Tensor, Tensor]:
    """The edges between nodes of `block` unknowns, their weights, and which nodes need a coarse level. The systems
    of a batch share them. `vector` is the near-nullspace if the elements are stretched."""
    structure, scales = fine.structure, unit_scales(fine, values)
    rows, cols, nodes = structure.rows, structure.cols, structure.shape[0] // block
    weights = (values.abs() * scales.index_select(1, rows) * scales.index_select(1, cols)).mean(0, keepdim=True).float()
    is_coupled = times_vector(structure, weights, weights.new_ones(1, structure.shape[0]))[0] > 1 + _COUPLED
    if block > 1:
        merged = Structure.from_coordinates(rows // block, cols // block, (nodes, nodes)).by_rows
        weights, (starts, cols) = merged.gather(weights.square()).sqrt(), merged.sorting.csr
        rows, is_coupled = expand_starts(starts, len(cols)), is_coupled.view(nodes, block).any(1)
    graph, weights = Graph(nodes, rows.long(), cols.long()), weights[0].masked_fill(rows == cols, 0)
    if vector is not None:
        nearness, counts = _nearness(fine, values, vector), weights > STRONG * graph.largest(weights)[graph.rows]
        is_near = _FAR * nearness >= graph.largest(nearness.where(counts, 0))[graph.rows]
        weights *= is_near & (_signed(structure, values.sgn().sum(0), vector) < 0)
    return graph, weights, is_coupled
