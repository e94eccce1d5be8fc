"""The analysis of a pattern: orders, separators, supernodes and matchings."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from problems import FACTORED_SHAPES, definite_matrices
from scipy.optimize import linear_sum_assignment
from scipy.sparse.linalg import splu

import tsolve
from tsolve._kernels.multifrontal.analysis import GPU, HOST, Analysis, Pivots, analyse
from tsolve._kernels.multifrontal.symbolic import dissection, matching, ordering, tree
from tsolve._kernels.multifrontal.symbolic.bisection import Part, bisect
from tsolve._kernels.multifrontal.symbolic.graphs import graph_of


def filled(matrix, order):
    """The pattern of L, by elimination on a dense mask."""
    mask = (matrix.toarray() != 0)[order][:, order]
    for k in range(len(mask)):
        mask[k:, k:] |= np.outer(mask[k:, k], mask[k:, k])
    return np.tril(mask)


@given(definite_matrices(), st.sampled_from([0, 3000]))
def test_supernodes_hold_the_true_fill(matrix, overhead):
    graph = graph_of(matrix.indptr, matrix.indices)
    order = ordering.minimum_degree(graph)
    assert sorted(order) == list(range(matrix.shape[0]))
    supernodes = tree.supernodes_of(graph, order, np.zeros(len(order), bool), overhead)
    lower = filled(matrix, supernodes.order)
    assert lower.sum() == filled(matrix, order).sum()
    for end, width, below in zip(supernodes.widths.cumsum(), supernodes.widths, supernodes.below, strict=True):
        assert lower[end:, end - width : end].any(1).sum() == below


@pytest.mark.parametrize("name", FACTORED_SHAPES)
def test_the_order_fills_no_more_than_superlus(name):
    matrix = sp.csc_array(FACTORED_SHAPES[name]())
    theirs = splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    order = ordering.minimum_degree(graph_of(matrix.indptr, matrix.indices))
    ours = splu(matrix[order][:, order], permc_spec="NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    assert ours.L.nnz <= 1.15 * theirs.L.nnz


@given(definite_matrices())
def test_a_separator_leaves_two_halves_with_their_own_edges(matrix):
    graph = graph_of(matrix.indptr, matrix.indices)
    separator, (left, right) = bisect(Part(graph, np.ones(graph.n, np.int32), np.arange(graph.n, dtype=np.int32)))
    assert sorted([*separator, *left.nodes, *right.nodes]) == list(range(graph.n))
    assert matrix[left.nodes][:, right.nodes].nnz == 0
    for (starts, neighbours), _, nodes in (left, right):
        expected = (matrix.toarray() != 0)[nodes][:, nodes] & ~np.eye(len(nodes), dtype=bool)
        assert all(
            sorted(neighbours[starts[i] : starts[i + 1]]) == [*row.nonzero()[0]] for i, row in enumerate(expected)
        )


@pytest.mark.parametrize("name", FACTORED_SHAPES)
def test_dissection_orders_any_graph(name):
    matrix = sp.csr_array(FACTORED_SHAPES[name]())
    with ThreadPoolExecutor(2) as pool:
        order = dissection.nested_dissection(graph_of(matrix.indptr, matrix.indices), 48, pool)
    assert sorted(order) == list(range(matrix.shape[0]))


def test_a_large_3d_mesh_is_dissected_however_it_is_numbered():
    shuffle = np.random.default_rng(0).permutation(30**3)
    matrix = tsolve.gallery.poisson((30, 30, 30)).to_scipy()[shuffle][:, shuffle].sorted_indices()
    indices = matrix.indptr, matrix.indices
    graph = graph_of(*indices)
    by_degree = Analysis(*indices, Pivots(), graph, ordering.minimum_degree(graph), HOST)
    dissected, by_more_threads = (analyse(*indices, Pivots(), HOST, threads) for threads in (1, 3))
    assert dissected.multiply_adds < 0.5 * by_degree.multiply_adds
    assert np.array_equal(dissected.tree.orders, by_more_threads.tree.orders)


def test_the_unknowns_of_a_node_are_dissected_together():
    nodes = tsolve.gallery.poisson((70, 70)).to_scipy()
    matrices = nodes, sp.kron(nodes, np.ones((3, 3)), "csr")
    scalar, vector = (analyse(each.indptr, each.indices, Pivots(), GPU, 1).fronts[-1]["width"] for each in matrices)
    assert vector % 3 == 0 and vector <= 3 * scalar


@given(st.integers(1, 12), st.integers(0, 1000), st.booleans())
def test_the_graph_is_that_of_the_symmetric_part(n, seed, is_nearly_symmetric):
    rng = np.random.default_rng(seed)
    mask = rng.random((n, n)) < 0.3
    if is_nearly_symmetric:
        mask |= mask.T
        mask[tuple(rng.integers(n, size=2))] = False
    matrix = sp.csr_array(mask)
    starts, neighbours = graph_of(matrix.indptr, matrix.indices)
    found = sp.csr_array((np.ones(len(neighbours)), neighbours, starts), (n, n)).toarray()
    assert np.array_equal(found, (mask | mask.T) & ~np.eye(n, dtype=bool))


@pytest.mark.parametrize("blocks", [1, 2, 30])
def test_dense_blocks_are_dissected_down_to_single_nodes(blocks):
    chain = sp.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(blocks, blocks))
    matrix = sp.block_diag((sp.kron(chain, np.ones((60, 60))), [[1]]), "csr")
    with ThreadPoolExecutor(1) as pool:
        order = dissection.nested_dissection(graph_of(matrix.indptr, matrix.indices), 48, pool)
    assert sorted(order) == list(range(matrix.shape[0]))


def test_a_chain_gets_a_shallow_tree_for_a_gpu():
    matrix = sp.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(50_000, 50_000), format="csr")
    assert analyse(matrix.indptr, matrix.indices, Pivots(), GPU, 1).steps < 50


@given(st.integers(1, 60), st.integers(0, 1000))
def test_a_matching_has_the_largest_product(n, seed):
    rng = np.random.default_rng(seed)
    moduli = 10 ** rng.uniform(-8, 8, (n, n)) * (
        (rng.random((n, n)) < 3 / n) | np.eye(n, dtype=bool)[rng.permutation(n)]
    )
    matrix = sp.csr_array(moduli)
    columns = matching.matched_columns(matrix.indptr, matrix.indices, matrix.data)
    costs = -np.log(moduli, where=moduli > 0, out=np.full_like(moduli, -np.inf))
    assert sorted(columns) == list(range(n))
    assert costs[range(n), columns].sum() == pytest.approx(costs[linear_sum_assignment(costs)].sum(), abs=1e-9)
    pairs = matching.pairs_in(columns, moduli.diagonal().copy())
    assert len(np.unique(pairs)) == pairs.size and all(columns[i] == j or columns[j] == i for i, j in pairs)
