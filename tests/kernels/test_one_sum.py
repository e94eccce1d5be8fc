"""CG with one sum a step, on the chip and from memory, against the recurrence in torch operations."""

import pytest
import scipy.sparse as sp
import torch
from problems import DTYPES, assert_near, in_blocks, poisson, random_like, relative_residual, sparse

import tsolve
from tsolve._kernels import cuda
from tsolve._kernels.cuda.formats import resident, sliced_ell
from tsolve._kernels.cuda.runtime import teams
from tsolve._sparse.indices import recent

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True, params=["on the chip", "from memory"])
def home(request, monkeypatch):
    if request.param == "from memory":
        monkeypatch.setattr(resident, "shared_bytes", lambda _: 0)
        for module in (teams, sliced_ell):
            monkeypatch.setattr(module, "cache_bytes", lambda _: 0)
    monkeypatch.setattr(recent, "_recent", ())
    sources = set()
    for module in (resident, teams):
        load = module.kernel
        monkeypatch.setattr(module, "kernel", lambda p, *rest, load=load: sources.add(p.source) or load(p, *rest))
    yield
    assert teams.CG_WITH_ONE_SUM in sources and "cg" not in sources


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("jacobi", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 3, 12, 13])
def test_the_iterates_are_cg_s_however_the_launches_are_cut(steps, jacobi, dtype, monkeypatch):
    A = sparse(in_blocks(poisson(61, shift=0.05), 2), dtype, "cuda")
    A, b = A.with_values(A.values * A.values.new_tensor([[1], [-3]])), random_like(A, 2, A.shape[0])
    options = {"method": "cg", "rtol": 0, "max_iterations": steps, "preconditioner": "jacobi" if jacobi else None}
    x, info = tsolve.solve_ex(A, b, **options)
    for values, side, found in zip(A.values, b, x, strict=True):
        one = A.with_values(values)
        by_function = {"preconditioner": (1 / one.diagonal()).mul if jacobi else torch.clone}
        assert_near(found, tsolve.solve(one, side, **options | by_function), 2000 * torch.finfo(dtype).eps)
    assert info.iterations.tolist() == [steps, steps]
    for each in (1, 2):
        monkeypatch.setattr(cuda, "LOOPS", cuda.LOOPS._replace(steps_per_launch=lambda *_, each=each: each))
        assert torch.equal(tsolve.solve(A, b, **options), x)


@pytest.mark.parametrize(("shift", "rtol"), [(0, 1e-12), (100, 1e-15)])
def test_it_converges_as_far_and_as_fast(shift, rtol):
    A = sparse(poisson(130, shift=shift), device="cuda")
    b = random_like(A, A.shape[0])
    x, info = tsolve.solve_ex(A, b, method="cg", preconditioner=None, rtol=rtol)
    _, plain = tsolve.solve_ex(A, b, method="cg", preconditioner=torch.clone, rtol=rtol)
    assert relative_residual(A, x, b) <= 1.5 * rtol and info.iterations <= 1.02 * plain.iterations


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_residual_that_vanishes_at_once_cannot_be_predicted_but_is_noticed(dtype):
    A = sparse(sp.diags_array([3.0, 7.0] * 10_000, format="csr"), dtype, "cuda")
    b = random_like(A, 20_000)
    for preconditioner, steps in ((None, 2), ("jacobi", 1)):
        x, info = tsolve.solve_ex(A, b, method="cg", preconditioner=preconditioner)
        assert info.iterations == steps
        assert_near(x, b / A.diagonal(), 10 * torch.finfo(dtype).eps)


def test_an_indefinite_matrix_and_a_zero_side():
    A = sparse(poisson(130, shift=-1), device="cuda")
    b = random_like(A, A.shape[0])
    assert not tsolve.solve(A, 0 * b, method="cg", preconditioner=None).any()
    with pytest.raises(tsolve.SolveError, match="not positive definite"):
        tsolve.solve(A, b, method="cg", preconditioner=None)
