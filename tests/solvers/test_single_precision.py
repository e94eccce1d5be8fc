"""Factors in single precision: when they are made, that refinement restores the digits, and when they give way."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import assert_near, graph_laplacian, random_like, sparse
from replays import assert_like_dense, replay_of
from test_direct import of_kind

import tsolve
from tsolve._kernels.cuda.direct.factors import DeviceFactors
from tsolve._kernels.multifrontal.host.factors import HostFactors
from tsolve._kernels.multifrontal.layout import Kind
from tsolve._solvers import auto, memory
from tsolve._solvers.direct import cost, precision
from tsolve._solvers.protocol import Workload

GIVEN_UP = "single precision: A was factored in double precision instead"


@pytest.fixture
def precisions(monkeypatch):
    """Of each factorisation. Here "auto" factors at once, and every matrix counts as large."""
    made = []
    for kind in (HostFactors, DeviceFactors):

        def recording(self, *arguments, factor=kind.factor):
            made.append("single" if self.pivots.dtype in (torch.float32, torch.complex64) else "double")
            factor(self, *arguments)

        monkeypatch.setattr(kind, "factor", recording)
    monkeypatch.setattr(precision, "_passes_saved_on", lambda *_: 30)
    monkeypatch.setattr(auto.Auto, "_plan", lambda self, *_: self._factoring())
    monkeypatch.setattr(precision, "_LEAST_WORK", 0)
    monkeypatch.setattr(precision, "_SAVED_SHARE", 20)
    return made


def mesh(kind, is_complex=False):
    grid = tsolve.gallery.poisson((9, 9, 9)).to_scipy()
    return sp.csr_array(of_kind(kind, grid, is_complex, np.random.default_rng(0)))


def solved(A, tolerance=1e-8, **options):
    """Checks x and the gradient for b against answers that are known."""
    expected = 1 + random_like(A, A.shape[0], 2).abs().to(A.dtype)
    x, info = tsolve.solve_ex(A, b := (A @ expected).requires_grad_(), **options)
    x.backward(A.mH @ expected)
    assert_near(x, expected, tolerance), assert_near(b.grad, expected, tolerance)
    return info


@pytest.mark.parametrize(
    ("kind", "is_complex"),
    [
        ("definite", False),
        ("saddle point", False),
        ("permuted", False),
        *(pytest.param(kind, True, marks=pytest.mark.exhaustive) for kind in ("definite", "permuted")),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-120, 1e120])
def test_refinement_restores_the_digits(kind, is_complex, scale, precisions, device):
    info = solved(tsolve.as_sparse(scale * mesh(kind, is_complex)).to(device))
    assert precisions == ["single"] and (info.method, info.fallbacks) == ("direct", ())
    assert torch.tensor(1e-40).mul(1) > 0 and np.float32(1e-40) * np.float32(1) > 0  # Subnormals are back.


def test_a_tolerance_near_the_precision_is_met(precisions):
    assert solved(sparse(mesh("definite")), 1e-13, rtol=1e-14).converged.all() and precisions == ["single"]


def test_an_ill_conditioned_matrix_gets_double_precision_and_its_pattern_remembers(precisions, device):
    A = sparse(graph_laplacian(40, True) + 1e-10 * sp.eye_array(1600), device=device)
    assert solved(A, 1e-4).fallbacks == (GIVEN_UP,) and precisions == ["single", "double"]
    assert not solved(A.with_values(2 * A.values), 1e-4).fallbacks and precisions[2:] == ["double"]


@pytest.mark.parametrize("side", [24, 25, 26])
def test_an_eigenvector_that_single_precision_misses_is_noticed_however_spread_out_it_is(side, precisions):
    laplacian = tsolve.gallery.poisson((side,) * 3).to_scipy()
    A = sparse(0.7 * (laplacian - sp.diags_array(laplacian.sum(1))) + 1e-8 * sp.eye_array(side**3))
    x, info = tsolve.solve_ex(A, A @ (expected := 3 + random_like(A, side**3)))
    assert_near(x, expected, 1e-6)
    assert info.fallbacks == (GIVEN_UP,)


def test_a_singular_matrix_still_raises(precisions, device):
    A = sparse(graph_laplacian(40, True), device=device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, 1 + random_like(A, 1600))


def test_many_solves_that_share_the_factors_change_to_double_precision(precisions):
    A = sparse(mesh("definite"))
    A, u = A.with_values(A.values.requires_grad_()), random_like(A, 729)
    for _ in range(100):
        u = tsolve.solve(A, u / u.norm())
    assert precisions == ["single", "double"]


def test_a_named_method_and_a_solver_keep_double_precision(precisions):
    A = sparse(mesh("definite"))
    solved(A, 1e-14, method="direct")
    tsolve.Solver(A).solve(random_like(A, 729))
    assert precisions == ["double", "double"]


def test_a_named_method_takes_single_precision_if_nothing_else_fits(precisions, monkeypatch):
    A = tsolve.gallery.poisson((36, 36, 36))
    monkeypatch.setattr(memory, "available_memory", lambda: 120e6)
    solved(A, method="direct")
    assert precisions == ["single"]


@pytest.mark.cuda
def test_a_gpu_takes_single_precision_before_it_leaves_the_work_to_the_host(precisions, monkeypatch):
    monkeypatch.setattr(memory, "fits", lambda needed, device: device.type == "cpu" or needed < 150e6)
    monkeypatch.delattr(HostFactors, "factor")
    solved(tsolve.gallery.poisson((38, 38, 38), device="cuda"), method="direct")
    assert precisions == ["single"]


@pytest.mark.cuda
def test_a_graph_replays_the_passes(precisions):
    A = sparse(mesh("definite"), device="cuda")
    replay = replay_of(A, b := random_like(A, 729))
    A.values.mul_(3)
    assert_like_dense(replay(), A, b, 1e-8)
    assert precisions == ["single", "single"]


@pytest.mark.parametrize(("capability", "is_worthwhile"), [((9, 0), False), ((8, 9), True)])
def test_only_a_card_that_is_slow_in_double_precision_gains(capability, is_worthwhile, monkeypatch):
    card = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=128)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(cost, "rates_on", cost.rates_on.__wrapped__)
    cube = SimpleNamespace(entries=2e8, multiply_adds=2e11, steps=400)
    workload = Workload(250_000, 4_000_000, 1, 1, is_complex=False, on_cpu=False)
    assert (precision._passes_saved_on(torch.device("cuda"), cube, Kind.DEFINITE, workload) > 10) == is_worthwhile
