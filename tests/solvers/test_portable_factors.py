"""The multifrontal method in torch operations, run on the CPU in place of a device that has no kernels of its own."""

import numpy as np
import pytest
import scipy.sparse as sp
import test_direct
import test_slogdet
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import FACTORED_SHAPES, dominant, graph_laplacian, poisson, random_like, sparse
from test_direct import KINDS, assert_solves, of_kind
from torch._subclasses import FakeTensorMode

import tsolve
from tsolve._kernels.multifrontal import analysis
from tsolve._kernels.multifrontal.layout import Kind
from tsolve._kernels.multifrontal.portable import cholesky
from tsolve._kernels.multifrontal.portable.factors import PortableFactors
from tsolve._solvers.direct import factors, placing


@pytest.fixture(autouse=True, scope="module")
def no_kernels():
    with pytest.MonkeyPatch.context() as patch:
        for module in (factors, placing):
            patch.setattr(module, "has_own_kernels", lambda device: False)
        yield


@given(st.sampled_from(KINDS), st.booleans(), st.integers(3, 100), st.integers(1, 3), st.integers(0, 1000))
def test_random_matrices_of_each_kind(kind, is_complex, n, block, seed):
    pattern = sp.kron(dominant(n, hermitian=False, per_row=2, seed=seed), np.ones((block, block)))
    A = tsolve.as_sparse(sp.csr_array(of_kind(kind, pattern, is_complex, np.random.default_rng(seed))))
    assert_solves(A, (1 + seed % 3,))
    test_slogdet.assert_as_dense(A, 1e-7)


@pytest.mark.parametrize("name", FACTORED_SHAPES)
@pytest.mark.parametrize("kind", ["negative", "permuted", "saddle point"])
def test_trees_of_each_shape(name, kind, factored):
    A = sparse(of_kind(kind, sp.csr_array(FACTORED_SHAPES[name]())[:700, :700], False, np.random.default_rng(0)))
    assert (assert_solves(A).iterations == 1 or kind == "saddle point") and not factored
    test_slogdet.assert_as_dense(A, 1e-7)


@pytest.mark.parametrize("one_pattern", [True, False])
@pytest.mark.parametrize("skew", [0, 0.1])
def test_a_batch_whose_members_are_of_different_kinds(one_pattern, skew):
    test_direct.test_a_batch_whose_members_are_of_different_kinds(one_pattern, skew, "cpu")


@pytest.mark.parametrize("one_pattern", [True, False])
def test_a_member_that_fails_disturbs_no_other(one_pattern):
    members = [poisson(9), graph_laplacian(9, True), np.nan * poisson(9), poisson(9, shift=-2.1)]
    matrices = torch.tensor(np.array([member.toarray() for member in members]))
    A = tsolve.as_sparse(matrices if one_pattern else matrices.to_sparse())
    _, info = tsolve.solve_ex(A, 1 + random_like(A, 4, 81), method="direct")
    assert info.converged.tolist() == [True, False, False, True]


def test_the_walks_keep_every_tensor_on_its_device():
    """Fake tensors have no numbers, but refuse operands from two devices."""
    matrix, device, none = sp.csr_array(poisson(20)), torch.device("meta"), np.zeros(1, bool)
    plan = analysis.analyse(matrix.indptr, matrix.indices, analysis.Pivots(), analysis.GPU, 1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        values, scales, b = (
            torch.ones(2, *shape, dtype=torch.float64, device=device) for shape in ([matrix.nnz], (2, 400), (3, 400))
        )
        made = PortableFactors(plan, Kind.GENERAL, values, scales)
        made.factor(np.arange(2), none)
        L = cholesky.factor_from(plan, made.panels[:, 0], made.pivots)
        results = made.solve(np.arange(2), b, transposed=False), made.transposed_inverse(none)
        results += cholesky.tangent(plan, L, values), cholesky.gradient(plan, L, L)
    assert [(x.shape, x.device) for x in results] == [(like.shape, device) for like in (b, values, L, values)]
