"""The direct method in a CUDA graph."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import DTYPES, assert_near, default_rtol, dominant, graph_laplacian, poisson, random_like, sparse
from replays import assert_like_dense, captured, dense_solve, diffusion, on_own_pattern, replay_of, with_gradients

import tsolve
from tsolve._kernels.cuda.runtime import chains
from tsolve._solvers import memory

pytestmark = pytest.mark.cuda


def saddle_point(seed, skew=0.0):
    rng, K = np.random.default_rng(seed), sp.csr_array(poisson(14))
    B = sp.diags_array(rng.uniform(1, 2, (2, 60)), offsets=[0, 70], shape=(60, 196))
    return sp.block_array([[K + sp.diags_array(rng.random(196)), B.T], [(1 + skew) * B, None]], format="csr")


MATRICES = {
    "definite": lambda seed: poisson(20, shift=0.1 * seed),
    "indefinite": lambda seed: poisson(20, shift=-2.1 - 0.1 * seed),
    "complex symmetric": lambda seed: poisson(20) - (1 + seed + 0.1j) * sp.eye_array(400),
    "general": lambda seed: poisson(20) + (1 + seed) * sp.eye_array(400, k=3),
    "saddle point": saddle_point,
    "general saddle point": lambda seed: saddle_point(seed, 0.5),
}


def matrix(kind, seed):
    return on_own_pattern(tsolve.as_sparse(sp.csr_array(MATRICES[kind](seed))).to("cuda"))


@pytest.mark.parametrize("kind", MATRICES)
def test_a_replay_on_new_values_is_right(kind):
    A = matrix(kind, 0)
    replay = replay_of(A, b := random_like(A, A.shape[0], 2), method="direct")
    for seed, scale in enumerate((1, 1e-30, 1e30), 1):
        A.values.copy_(matrix(kind, seed).values), b.copy_(scale * torch.randn_like(b))
        assert_like_dense(replay(), A, b, 1e-9)


@pytest.mark.filterwarnings("ignore::tsolve.PrecisionWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_batches(dtype):
    A = diffusion(30, dtype, drift=0.3, batch=(3,))
    replay = replay_of(A, b := random_like(A, 3, 900), method="direct")
    A.values.copy_(diffusion(30, dtype, drift=0.3, batch=(3,)).values)
    assert_like_dense(replay(), A, b, default_rtol(dtype))


def test_a_batch_of_different_patterns():
    members = [torch.tensor(dominant(30, hermitian=False, seed=seed).toarray()) for seed in range(3)]
    A = on_own_pattern(tsolve.as_sparse(torch.stack(members).cuda().to_sparse()))
    replay = replay_of(A, b := random_like(A, 3, 30, 2), method="direct")
    A.values.mul_(1 + 0.1 * torch.rand_like(A.values))
    assert_like_dense(replay(), A, b, 1e-12)


def test_auto_replays_the_factors_that_ended_its_warm_up():
    A = matrix("indefinite", 0)
    b = random_like(A, 400)
    replay = captured(lambda: tsolve.solve_ex(A, b))
    A.values.copy_(matrix("indefinite", 1).values)
    x, info = replay()
    assert (info.method, int(info.iterations), bool(info.converged)) == ("direct", 1, True)
    assert_near(x, dense_solve(A, b), 1e-9)


@pytest.mark.parametrize("weighted", [False, True])
def test_only_a_singular_member_gives_nan_and_the_next_replay_is_right(weighted):
    A = diffusion(16, batch=(2,))
    b, good = 1 + random_like(A, 2, 256), A.values.clone()
    replay = replay_of(A, b, method="direct")
    A.values[1] = sparse(graph_laplacian(16, weighted), device="cuda").coalesce().values
    assert all(result[1].isnan().all() and result[0].isfinite().all() for result in replay())
    A.values.copy_(good)
    assert_like_dense(replay(), A, b, 1e-9)


def test_a_replay_of_another_kind_than_the_warm_up_is_right_or_nan():
    A = diffusion(16)
    replay = replay_of(A, b := random_like(A, 256), method="direct")
    A.values.copy_(diffusion(16, drift=1e-7).values)
    assert_like_dense(replay(), A, b, 1e-7)
    A.values.copy_(diffusion(16, drift=5.0).values)
    assert all(result.isnan().all() for result in replay())


@pytest.mark.parametrize("other", ["general", "complex symmetric"])
def test_two_kinds_of_matrix_on_one_pattern(other):
    A = diffusion(12, torch.complex128)
    A = A.with_values(A.values + 0.05j * (A.pattern.rows - A.pattern.cols).sign())
    B = A.with_values(diffusion(12, A.dtype, drift=float(other == "general")).values * (1 + 1j))
    b = random_like(A, 144)
    replay = captured(lambda: tsolve.solve(A, tsolve.solve(B, b, method="direct"), method="direct"))
    assert_near(replay(), dense_solve(A, dense_solve(B, b)), 1e-10)


def test_a_replay_has_the_matching_that_its_warm_up_found_to_be_needed():
    ring = sp.diags_array([1.0, 1.0], offsets=[1, -199], shape=(200, 200))
    A = on_own_pattern(sparse(sp.csr_array(ring + 1e-12 * sp.eye_array(200) + 2 * ring.T), device="cuda"))
    replay = replay_of(A, b := random_like(A, 200), method="direct")
    A.values.mul_(1 + 0.01 * torch.rand_like(A.values))
    assert_like_dense(replay(), A, b, 1e-7)


@pytest.mark.parametrize("is_warmed_up_with_it", [False, True])
def test_a_replaced_pivot_is_made_up_for_or_gives_nan(is_warmed_up_with_it):
    """The pivots of the unknowns that hang from the grid are tiny, and most are not in their neighbour's block."""

    def hanging(diagonal):
        links = sp.eye_array(100)
        return sparse(sp.block_array([[poisson(10), links], [links, diagonal * links]], format="csr"), device="cuda")

    A = on_own_pattern(hanging(-1e-11 if is_warmed_up_with_it else -1))
    replay = replay_of(A, b := random_like(A, 200), method="direct")
    A.values.copy_(hanging(-2e-11).values)
    if is_warmed_up_with_it:
        assert_like_dense(replay(), A, b, 1e-7)
    else:
        assert all(result.isnan().all() for result in replay())


def test_a_solver_follows_the_values():
    A = diffusion(20)
    b, solver = random_like(A, 400), tsolve.Solver(A, method="direct")
    replay = captured(lambda: solver.solve(solver.solve(b)))
    A.values.copy_(diffusion(20).values)
    assert_near(replay(), dense_solve(A, dense_solve(A, b)), 1e-10)


def test_the_adjoint_takes_the_factors_of_the_forward_solve(factored):
    A = diffusion(20, drift=0.5)
    replay_of(A, random_like(A, 400), method="direct")
    assert factored == [1, 1]  # In the warm-up, and in the graph.


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("warm_ups", "reason"), [(0, "the host made the factors"), (1, "the factors do not fit")])
def test_factors_on_the_host_are_refused(warm_ups, reason, monkeypatch):
    """The GPU's memory runs out after that many solves."""
    A, solves = diffusion(12), []
    monkeypatch.setattr(memory, "is_negligible", lambda _: False)
    monkeypatch.setattr(memory, "fits", lambda _, device: device.type == "cpu" or len(solves) < warm_ups)
    b = random_like(A, 144)
    with pytest.raises(RuntimeError, match=f"cannot record this in a CUDA graph: {reason}"):
        captured(lambda: solves.append(tsolve.solve(A, b, method="direct")))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_so_is_a_step_that_had_one_such_solve_among_others(monkeypatch):
    A = diffusion(12)
    b = random_like(A, 144)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "is_negligible", lambda _: False)
        patch.setattr(memory, "fits", lambda _, device: device.type == "cpu")
        tsolve.solve(2 * A, b, method="direct")
    with pytest.raises(RuntimeError, match="the host made the factors in a recent solve"):
        captured(lambda: tsolve.solve(A, b, method="direct"))


@pytest.mark.parametrize("kind", ["definite", "general saddle point"])
def test_a_loop_outside_any_graph_repeats_its_launches_on_new_values(kind, monkeypatch):
    made, make = [], chains._graph_of
    monkeypatch.setattr(chains, "_graph_of", lambda *arguments: made.append(True) or make(*arguments))
    A = matrix(kind, 0)
    b = random_like(A, A.shape[0])
    for seed in range(16):
        A.values.copy_(matrix(kind, seed).values), b.normal_()
        assert_like_dense(with_gradients(lambda A, b: tsolve.solve(A, b, method="direct"), A, b), A, b, 1e-9)
    assert made
