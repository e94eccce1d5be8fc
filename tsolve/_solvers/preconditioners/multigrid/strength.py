"""How strongly each node is coupled to each neighbour, which decides what may be aggregated."""

import torch
from torch import Tensor

from ...._kernels.probes import probe
from ..completion import reciprocal_or_zero
from .aggregation import Graph
from .chebyshev import step_lengths
from .grid import Matrix, take_blocks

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

STRONG, STRONG_FOR_BLOCKS = 0.15, 0.1
"""An entry counts if it is this share of the largest in its row, once the diagonal is scaled to 1. The entries of
blocks vary more without being weak."""


def _at_both_ends(A: Matrix, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Two vectors at the rows and at the columns of each block, in shapes that broadcast to its own."""
    pattern, block, nodes = A.grid.pattern, A.grid.block, A.grid.nodes
    at_rows = take_blocks(left.reshape(len(left), nodes.count, block, 1), pattern.rows)
    return at_rows, take_blocks(A.extended(right).reshape(len(right), nodes.width, 1, block), pattern.cols)


def _signed(A: Matrix, entries: Tensor, scales: Tensor) -> Tensor:
    """The entries of one field, scaled on both sides and summed over the batch. If the scales have a near-null vector's
    signs, the result is as if that vector were positive."""
    left, right = _at_both_ends(A, scales.conj_physical(), scales)
    return (entries * left).mul_(right).real.sum(0).flatten()


def is_stretched(A: Matrix, vector: Tensor) -> bool:
    """Whether the sizes of the entries would mislead. With bilinear elements, diffusion along x alone is K ⊗ M, and the
    mass matrix M couples the nodes along y and along the diagonals too. Its large positive entries give it away."""
    grid, scales, count = A.grid, A.unit_scales(), A.grid.nodes.ranks.count
    is_large = _signed(A, A.values, scales * vector.sgn()) > _LARGE_POSITIVE * len(scales)
    rows = grid.pattern.rows[is_large & ~grid.is_diagonal].unique_consecutive()
    if count(len(rows)) <= _SHARE_OF_STRETCHED_ROWS * grid.unknowns:
        return False
    # Systems of equations have positive entries for other reasons, and so have matrices that are not like diffusion.
    sums = A.times(vector.expand(len(scales), -1)) * scales.square()
    is_diffusion = count(int((sums.abs() < _NEARLY_ZERO * vector.abs()).sum())) > 0.5 * len(scales) * grid.unknowns
    return bool(is_diffusion and not count(grid.pattern.by_rows.profile.block > 1))


def _nearness(A: Matrix, vector: Tensor) -> Tensor:
    """For each entry, the reciprocal of the squared change of smooth error along it. That is the algebraic distance of
    Ron, Safro and Brandt (2011), from random vectors after some smoothing."""
    pattern, nodes, inverse = A.grid.pattern, A.grid.nodes, A.relaxation().scales.square()[..., None]
    seeds = range(nodes.ranks.rank * _TEST_VECTORS, (nodes.ranks.rank + 1) * _TEST_VECTORS)
    x = torch.stack([probe(vector, seed) for seed in seeds], 1) * A.unit_scales()[..., None]
    for length in step_lengths(_DEGREE) * _SMOOTHINGS:
        x -= length * inverse * pattern.product(A.values.flatten(1), nodes.extended(x))
    distances, rows = inverse.new_zeros(pattern.entries), pattern.rows + nodes.below
    for error in nodes.extended(x * reciprocal_or_zero(vector)[:, None]).unbind(2):
        distances += (error.index_select(1, rows) - error.index_select(1, pattern.cols)).abs().square_().sum(0)
    return distances.reciprocal_()


def is_influential(A: Matrix, graph: Graph, vector: Tensor) -> Tensor:
    """Whether each entry of one field is large within its own row, as Ruge and Stüben (1987) measure it. A soft node
    follows a stiff neighbour, though on a unit diagonal their entry is small. Without that entry, the coarse functions
    of an inclusion would drop to zero within one cell."""
    sizes = A.values.flatten(1).abs().mul_(A.extended(vector).abs().index_select(1, A.grid.pattern.cols)).sum(0)
    return sizes.masked_fill_(A.grid.is_diagonal, 0) > (STRONG * graph.largest(sizes)).index_select(0, graph.rows)


def node_graph(A: Matrix, vector: Tensor | None) -> tuple[Graph, Tensor, Tensor]:
    """The edges from the rank's nodes, their weights, and which of its unknowns need a coarse level. The systems of a
    batch share them. `vector` is the near-nullspace if the elements are stretched."""
    grid, scales = A.grid, A.unit_scales()
    is_coupled = (A.relaxation().roots * scales).square().mean(0) > 1 + _COUPLED
    left, right = _at_both_ends(A, scales, scales)
    sizes = A.values.abs().mul_(left).mul_(right)
    sizes = (sizes[0] if len(sizes) == 1 else sizes.mean(0)).flatten(1)
    weights = (sizes[:, 0] if grid.block == 1 else sizes.norm(dim=1)).float().masked_fill_(grid.is_diagonal, 0)
    graph = Graph(grid.nodes.count, grid.pattern.rows.long(), grid.pattern.cols.long() - grid.nodes.below)
    if vector is not None:
        nearness, counts = _nearness(A, vector), weights > STRONG * graph.largest(weights)[graph.rows]
        is_near = _FAR * nearness >= graph.largest(nearness.where(counts, 0))[graph.rows]
        weights *= is_near & (_signed(A, A.values.sgn(), vector.sgn()[None]) < 0)
    return graph, weights, is_coupled
