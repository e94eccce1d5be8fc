"""Flexible GMRES, and a Solver as a preconditioner."""

import copy

import modes
import pytest
import torch
from problems import DTYPES, assert_near, default_rtol, dominant, poisson, random_like, sparse, suited_to
from sharding import device_of, shard

import tsolve


def drifting(dtype=torch.float64, device="cpu", side=14):
    A = tsolve.gallery.convection_diffusion((side, side), (0.7, -0.3), 1 + torch.rand(side, side).double()).to(
        device, dtype
    )
    return A.with_values(A.values * (1 + 0.1j * (A.pattern.rows == A.pattern.cols))) if dtype.is_complex else A


def assert_like_dense(A, b, tolerance, **options):
    """x and both gradients. Returns the info."""
    values, b = A.values.detach().requires_grad_(), b.detach().requires_grad_()
    x, info = tsolve.solve_ex(A.with_values(values), b, **options)
    expected = torch.linalg.solve(A.with_values(values).to_dense(), b)
    weights = torch.randn_like(expected)
    ours, theirs = ((y, *torch.autograd.grad(y, (values, b), weights)) for y in (x, expected))
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, tolerance)
    assert info.converged.all() and info.adjoint.converged.all()
    return info


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("preconditioner", [None, "jacobi", lambda r: r / 4], ids=["none", "jacobi", "callable"])
def test_with_a_fixed_preconditioner_it_takes_the_steps_of_gmres(preconditioner, dtype, device):
    A = drifting(dtype, device)
    b = random_like(A, 196, 2)
    info = assert_like_dense(A, b, 100 * default_rtol(dtype), method="fgmres", preconditioner=preconditioner)
    plain = tsolve.solve_ex(A, b, method="gmres", preconditioner=preconditioner)[1]
    assert info.method == "fgmres" and (info.iterations - plain.iterations).abs().max() <= 1


def test_a_preconditioner_that_changes_with_every_call_costs_it_nothing(device):
    A = drifting(device=device)
    b, inverse, factors = random_like(A, 196), A.to_dense().inverse(), iter(torch.rand(10_000).add(0.1).tolist())

    def changing(r):
        return next(factors) * (inverse @ r)

    flexible, plain = (
        tsolve.solve_ex(A, b, method=method, preconditioner=changing, max_iterations=30)[1]
        for method in ("fgmres", "gmres")
    )
    assert flexible.converged and flexible.iterations == 1 and not plain.converged


INNER = {
    "a few steps": {"method": "bicgstab", "rtol": 0, "max_iterations": 4},
    "a rough tolerance": {"method": "gmres", "preconditioner": "ilu0", "rtol": 0.1},
    "one that fails": {"method": "gmres", "max_iterations": 8},
    "direct": {"method": "direct"},
    "auto": {"rtol": 0.01},
    "another library": {"method": "direct", "backend": "scipy"},
}


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_any_solver_preconditions_it_and_its_adjoint(inner, dtype, device):
    A = drifting(dtype, device)
    nearby, b = A.with_values(A.values * (1 + 0.02 * torch.rand_like(A.values.real))), random_like(A, 196, 2)
    info = assert_like_dense(A, b, 1e-6, method="fgmres", preconditioner=tsolve.Solver(nearby, **INNER[inner]))
    assert info.preconditioner == "solver" and max(info.iterations.max(), info.adjoint.iterations.max()) <= 16


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_single_precision_factors_give_a_double_precision_answer(dtype, device):
    A = drifting(device=device)
    inner = tsolve.Solver(A.to(torch.float32), method="direct")
    info = assert_like_dense(A.to(dtype), random_like(A.to(dtype), 196), 1e-11, preconditioner=inner, rtol=1e-13)
    assert info.method == "fgmres" and info.iterations <= 4


@pytest.mark.parametrize("method", ["cg", "minres", "bicgstab", "gmres"])
def test_an_exact_solver_serves_the_other_methods_too(method, device):
    A, inner = (
        sparse(poisson(12), device=device),
        tsolve.Solver(sparse(poisson(12, 0.05), device=device), method="direct"),
    )
    assert assert_like_dense(A, random_like(A, 144), 1e-6, method=method, preconditioner=inner).iterations <= 8


@pytest.mark.parametrize("batch", ["one for all", "one for each", "different patterns"])
def test_batches(batch, device):
    members = [torch.tensor(dominant(30, hermitian=False, seed=seed).toarray(), device=device) for seed in range(3)]
    dense = torch.stack([members[0] * scale for scale in (1, 2, 3)] if batch == "one for all" else members)
    A = tsolve.as_sparse(dense.to_sparse() if batch == "different patterns" else dense)
    inner = tsolve.Solver(members[0] if batch == "one for all" else A, method="direct")
    assert assert_like_dense(A, random_like(A, 3, 30, 2), 1e-9, preconditioner=inner).iterations.max() == 1


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scale_does_not_matter(scale, device):
    A = drifting(torch.float32, device)
    b, scaled = random_like(A, 196), A * scale
    x, info = tsolve.solve_ex(scaled, b, preconditioner=tsolve.Solver(scaled, rtol=0.01))
    assert_near(x * scale, torch.linalg.solve(A.to_dense(), b), 1e-3)
    assert info.converged and info.iterations <= 5


def test_operators_on_either_side(device):
    A = drifting(device=device)
    b, operator = random_like(A, 196), tsolve.LinearOperator(lambda x: A @ x, (196, 196))
    for outer, inner in [(operator, A), (A, operator)]:
        x, info = tsolve.solve_ex(outer, b, preconditioner=tsolve.Solver(inner, rtol=1e-3))
        assert_near(x, torch.linalg.solve(A.to_dense(), b))
        assert info.iterations <= 4


def test_it_follows_the_inner_values_and_survives_a_copy(device):
    A, other = drifting(device=device), drifting(device=device)
    b, outer = random_like(A, 196), tsolve.Solver(A, preconditioner=tsolve.Solver(other, method="direct"))
    assert outer.solve_ex(b)[1].iterations > 3
    other.values.copy_(A.values)
    assert outer.solve_ex(b)[1].iterations == copy.deepcopy(outer).solve_ex(b)[1].iterations == 1


@pytest.mark.parametrize("mode", ["hessian", "vmap over values", "vectorised hessian"])
def test_transforms(mode, device):
    inner = tsolve.Solver(tsolve.eye(modes.twins("gmres", torch.float64, device)[3].shape[0], device=device))
    ours, theirs, theta, b = modes.twins("fgmres", torch.float64, device, preconditioner=inner)
    differentiate = (modes.ANY_DTYPE | modes.REAL_ONLY)[mode]
    modes.assert_trees_close(differentiate(ours, theta, b), differentiate(theirs, theta, b))


def test_a_full_graph(device):
    A = drifting(device=device)
    b, inner = random_like(A, 196), tsolve.Solver(A, method="direct")
    solve = torch.compile(lambda b: tsolve.solve_ex(A, b, preconditioner=inner), fullgraph=True, backend="aot_eager")
    x, info = solve(b)
    assert_near(x, torch.linalg.solve(A.to_dense(), b))
    assert (info.method, info.iterations) == ("fgmres", 1)


def test_on_several_ranks(group):
    A = sparse(dominant(40, hermitian=False), device=device_of(group))
    (S, own, _), b = shard(A, group, "one empty"), random_like(A, 40)
    x, info = tsolve.solve_ex(S, b[own], preconditioner=tsolve.Solver(S, rtol=1e-3))
    torch.testing.assert_close(x, torch.linalg.solve(A.to_dense(), b)[own])
    assert info.method == "fgmres" and info.iterations <= 4


def test_a_solver_that_does_not_fit_is_refused():
    A = suited_to("auto", 9)
    b, batch = random_like(A, 9), A.with_values(A.values.expand(2, -1))
    for error, message, inner in [
        (ValueError, r"shape \(8, 8\), but A has shape \(9, 9\)", suited_to("auto", 8)),
        (ValueError, r"shape \(2, 9, 9\)", batch),
        (TypeError, "but the system is real", A.to(torch.complex128)),
    ]:
        with pytest.raises(error, match=message):
            tsolve.solve(A, b, preconditioner=tsolve.Solver(inner))


def test_vmap_over_the_inner_values_is_refused():
    A = drifting()
    b, values = random_like(A, 196), A.values.expand(2, -1)
    with pytest.raises(ValueError, match="vmap cannot map over the matrix of a preconditioner"):
        torch.vmap(lambda w: tsolve.solve(A, b, preconditioner=tsolve.Solver(A.with_values(w))))(values)


def test_a_subclass_that_can_be_called_is_a_callable():
    class Coarse(tsolve.Solver):
        def __call__(self, r):
            return r / 4

    A = drifting()
    info = assert_like_dense(A, random_like(A, 196), 1e-6, preconditioner=Coarse(suited_to("auto", 6)))
    assert info.preconditioner == "callable"
