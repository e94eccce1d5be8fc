"""Real matrices, from the SuiteSparse Matrix Collection."""

import csv
import statistics

import pytest
from problems import random_like, relative_residual

import tsolve

POSITIVE_DEFINITE = (
    "apache1 shallow_water1 Dubcova1 bcsstk25 bcsstk38 ex15 s3rmt3m3 bcsstk16 bcsstk15 1138_bus gr_30_30".split()  # noqa: SIM905
)
OTHERS = ["bratu3d", "tuma2", "epb3", "bayer10", "sherman5", "orsirr_1", "west0479", "mhd1280b", "qc324"]


def load(data, name, device):
    return tsolve.io.read(data / "matrices" / f"{name}.mtx.gz", device=device)


@pytest.mark.parametrize("name", POSITIVE_DEFINITE + OTHERS)
def test_forward_and_adjoint_with_default_options(name, data, device):
    A = load(data, name, device)
    b, x_bar = (A @ random_like(A, A.shape[0])).requires_grad_(), A.mH @ random_like(A, A.shape[0])
    x = tsolve.solve(A, b)
    x.backward(x_bar)
    assert relative_residual(A, x, b) <= 1e-8
    assert relative_residual(A.mH, b.grad, x_bar) <= 1e-8


@pytest.mark.parametrize("name", ["coater2", "stokes64"])
def test_singular_matrices_raise_for_a_b_outside_their_range(name, data, device):
    A = load(data, name, device)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, 1 + random_like(A, A.shape[0]))


@pytest.mark.exhaustive
def test_jacobi_cg_takes_as_many_steps_as_scipy(data, device):
    with open(data / "matrices" / "INDEX.tsv") as index:
        counts = {row["name"]: row["jacobi_cg_iterations"] for row in csv.DictReader(index, delimiter="\t")}
    deviations = []
    for name in POSITIVE_DEFINITE:
        A = load(data, name, device)
        _, info = tsolve.solve_ex(A, A @ random_like(A, A.shape[0]), method="cg", preconditioner="jacobi")
        assert info.converged
        deviations.append(abs(int(info.iterations) / int(counts[name]) - 1))
    assert statistics.median(deviations) <= 0.15
