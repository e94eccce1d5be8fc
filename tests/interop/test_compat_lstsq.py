"""sparse_generic_lstsq, with and without solvers of the user's."""

import pytest
import torch
from migrated import as_layout, assert_as_dense, layouts, quiet, sides
from rectangular import dense_lstsq, full_rank, shapes, with_gradients

from tsolve.compat import sparse_generic_lstsq

pytestmark = quiet


def plain(A, b):
    assert A.layout != torch.strided
    return torch.linalg.pinv(A.to_dense()) @ b


def transposing(A, g):
    return torch.linalg.pinv(A.to_dense().mT) @ g


PAIRS = {"neither": (), "lstsq": (plain,), "transpose_lstsq": (None, transposing), "both": (plain, transposing)}


@layouts
@shapes
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.float32, ()), (torch.complex128, (3,))])
def test_the_result_and_its_gradients(layout, shape, pair, dtype, columns, device):
    dense = full_rank(*shape, dtype=dtype, device=device)
    A, B = as_layout(dense, layout, torch.int32), sides(dense, *columns)
    assert_as_dense(lambda A, B: sparse_generic_lstsq(A, B, *PAIRS[pair]), A, B, dense_lstsq)


@pytest.mark.parametrize("pair", ["neither", "both"])
def test_it_agrees_with_the_original(pair):
    original = pytest.importorskip("torchsparsegradutils").sparse_generic_lstsq
    dense = full_rank(14, 6)
    inputs = dense.to_sparse_csr(), sides(dense, 2)
    actual, expected = (
        [result.to_dense() for result in with_gradients(lambda *x, f=f: f(*x, *PAIRS[pair]), *inputs)]
        for f in (sparse_generic_lstsq, original)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_a_rough_solver_is_refined_and_a_wrong_one_warned_of():
    dense = full_rank(14, 6)
    A, B = dense.to_sparse(), sides(dense, 2)
    assert_as_dense(lambda A, B: sparse_generic_lstsq(A, B, lambda A, b: 1.01 * plain(A, b)), A, B, dense_lstsq)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        sparse_generic_lstsq(A, B, lambda A, b: b[:6])


def test_a_failure_is_a_warning():
    x = sparse_generic_lstsq(torch.ones(3, 2).to_sparse().requires_grad_(), torch.ones(3))
    assert x.tolist() == pytest.approx([0.5, 0.5])
    with pytest.warns(RuntimeWarning, match="rank-deficient"):
        x.sum().backward()


def test_a_solver_of_the_users_takes_no_batch():
    with pytest.raises(ValueError, match=r"A is \(2, 3, 2\)"):
        sparse_generic_lstsq(torch.ones(2, 3, 2).to_sparse(), torch.ones(3), plain)
