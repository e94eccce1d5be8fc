"""`history=True` and `progress=True`."""

import copy
import re
import sys
import types

import pytest
import scipy.sparse.linalg
import torch
from problems import KRYLOV, assert_near, dominant, poisson, random_like, relative_residual, sparse, suited_to
from sharding import device_of, shard

import tsolve


def as_operator(A):
    return tsolve.LinearOperator(lambda x: A @ x, tuple(A.shape))


@pytest.mark.parametrize("kind", ["compiled", "compiled with ilu0", "in torch operations"])
@pytest.mark.parametrize("method", ["cg", "bicgstab", "minres", tsolve.GMRES(restart=4)], ids=str)
def test_each_entry_is_the_residual_after_that_many_steps(method, kind, device):
    A = sparse(poisson(24), device=device)
    b, given = random_like(A, 576, 3), as_operator(A) if kind == "in torch operations" else A
    options = {"method": method, "preconditioner": "ilu0" if "ilu0" in kind else None, "rtol": 0}
    history = tsolve.solve_ex(given, b, max_iterations=10, history=True, **options)[1].history
    expected = [relative_residual(A, tsolve.solve(given, b, max_iterations=k, **options), b) for k in range(11)]
    assert history.device == b.device
    torch.testing.assert_close(history.cpu(), torch.tensor([row.tolist() for row in expected], dtype=torch.float64))


def test_cg_follows_scipy(device):
    A, matrix, residuals = sparse(poisson(9), device=device), poisson(9), [1.0]
    b = random_like(A, 81)

    def record(x):
        residuals.append(relative_residual(A, torch.from_numpy(x), b))

    scipy.sparse.linalg.cg(matrix, b.cpu().numpy(), rtol=1e-6, callback=record)
    info = tsolve.solve_ex(A, b, method="cg", preconditioner=None, rtol=1e-6, history=True)[1]
    assert info.history.tolist() == pytest.approx(residuals, rel=1e-4)


@pytest.mark.parametrize("method", [*KRYLOV, "direct"])
def test_watching_changes_no_result_and_columns_end_on_their_own(method, device):
    A = suited_to(method, 50, device=device)
    A = A.with_values(A.values * torch.tensor([[1], [3]], device=device))
    b = random_like(A, 2, 50, 3).requires_grad_()
    b.data[1, :, 2] = 0
    plain, unwatched = tsolve.solve_ex(A, b, method=method)
    x, info = tsolve.solve_ex(A, b, method=method, history=True)
    x.sum().backward()
    assert_near(x, plain, 1e-13)
    assert unwatched.history is None and torch.equal(info.iterations, unwatched.iterations)
    for each in (info, info.adjoint, copy.deepcopy(info)):
        assert each.history.shape == (2, each.iterations.max() + 1, 3)
        assert torch.equal(each.history.isfinite().sum(1), each.iterations + 1)
        assert torch.equal(each.history.gather(1, each.iterations[:, None])[:, 0], each.residual)


@pytest.mark.parametrize("scale", [1, 1e-200])
def test_it_starts_at_the_guess_and_runs_through_every_attempt(scale, device):
    A = sparse(scale * (poisson(12, shift=-1.3)), device=device)
    b, x0 = scale * random_like(A, 144), random_like(A, 144)
    info = tsolve.solve_ex(A, b, x0=x0, history=True)[1]
    assert info.converged and info.fallbacks and len(info.history) == info.iterations + 1
    assert info.history.isfinite().all()
    assert float(info.history[0]) == pytest.approx(float(((b - A @ x0) / scale).norm() / (b / scale).norm()))


def test_a_right_hand_side_that_needs_scaling(device):
    A = suited_to("cg", 30, torch.float32, device)
    b = random_like(A, 30)
    usual, scaled = (tsolve.solve_ex(A, factor * b, history=True)[1].history for factor in (1, 2.0**100))
    torch.testing.assert_close(scaled, usual, rtol=1e-2, atol=0)


def test_each_pass_of_a_callable_counts_as_a_step(device):
    A = suited_to("auto", 9, device=device)

    def roughly(A, b):
        return 0.99 * torch.linalg.solve(A.to_dense(), b)

    info = tsolve.solve_ex(A, random_like(A, 9), method=roughly, rtol=2e-6, history=True)[1]
    assert info.history.tolist() == pytest.approx([1, 1e-2, 1e-4, 1e-6])


def test_an_error_a_solver_and_a_compiled_graph_carry_it(device):
    A = sparse(poisson(9), device=device)
    b, options = random_like(A, 81), {"method": "cg", "max_iterations": 5, "history": True}
    with pytest.raises(tsolve.SolveError) as raised:
        tsolve.solve(A, b, **options)
    compiled = torch.compile(lambda b: tsolve.solve_ex(A, b, **options), fullgraph=True, backend="aot_eager")
    for info in (copy.deepcopy(tsolve.Solver(A, **options)).solve_ex(b)[1], compiled(b)[1]):
        assert torch.equal(info.history, raised.value.info.history) and len(info.history) == 6
    assert tsolve.solve_ex(A, b.new_empty(81, 0), history=True)[1].history.shape == (1, 0)


def test_on_several_ranks(group):
    A = sparse(dominant(40, hermitian=False), device=device_of(group))
    (S, own, _), b = shard(A, group, "one empty"), random_like(A, 40)
    options = {"method": "gmres", "history": True, "progress": True, "atol": 1e-6}
    whole, part = (tsolve.solve_ex(*system, **options)[1].history for system in ((A, b), (S, b[own])))
    torch.testing.assert_close(part, whole)


@pytest.mark.parametrize("matrix_free", [False, True])
def test_the_bar_ends_full_for_both_solves(matrix_free, device, capsys):
    A = sparse(poisson(12), device=device)
    b, given = random_like(A, 144).requires_grad_(), as_operator(A) if matrix_free else A
    x, info = tsolve.solve_ex(given, b, method="cg", preconditioner=None, progress=True)
    x.sum().backward()
    printed = capsys.readouterr()
    forward, backward, rest = (line.split("\r") for line in printed.err.split("\n"))
    assert len(forward) > 2 and rest == [""] and printed.out == "" and info.history is None
    assert forward[-1].strip() == f"cg [{'#' * 24}] 100%  step {info.iterations}  residual {info.residual:.1e}"
    assert backward[-1].startswith(f"adjoint cg [{'#' * 24}] 100%  step {info.adjoint.iterations} ")
    assert torch.equal(x, tsolve.solve(given, b, method="cg", preconditioner=None)) and capsys.readouterr().err == ""


def test_the_bar_of_a_failure_shows_how_far_it_got(device, capsys):
    A = sparse(poisson(12), device=device)
    info = tsolve.solve_ex(A, random_like(A, 144), method="cg", max_iterations=20, progress=True)[1]
    assert int(re.findall(r"(\d+)%", capsys.readouterr().err)[-1]) == int(-100 * info.residual.log10() / 8)
    tsolve.solve_ex(A, random_like(A, 144) * torch.nan, progress=True)
    assert capsys.readouterr().err.endswith("  0%  step 0  residual nan\n")


def test_in_a_notebook_the_bar_is_a_widget(monkeypatch, capsys):
    notebook = pytest.importorskip("tqdm.notebook")
    A, shown = sparse(poisson(12)), []

    def widget(**options):
        shown.append((bar := notebook.tqdm(**options)).container)
        return bar

    monkeypatch.setattr("tqdm.auto.tqdm", widget)  # As tqdm does under a Jupyter kernel.
    monkeypatch.setitem(sys.modules, "ipykernel", types.SimpleNamespace(version_info=(7, 0)))
    info = tsolve.solve_ex(A, random_like(A, 144), progress=True)[1]
    ((left, bar, right),) = (widget.children for widget in shown)
    assert (bar.value, bar.bar_style, capsys.readouterr().err) == (100, "success", "")
    assert "jacobi" in left.value and str(int(info.iterations)) in right.value


def test_vmap_is_refused_where_it_would_mix_up_the_histories():
    A = sparse(poisson(3))
    b = random_like(A, 4, 9)

    def solved(b, A=A):
        x, info = tsolve.solve_ex(A, b, history=True)
        return x.sum(), info.history

    def with_params(factor):
        return solved(b[0], tsolve.LinearOperator(lambda x, factor: factor * (A @ x), (9, 9), (factor,)))

    for function in (solved, torch.func.grad(solved, has_aux=True), with_params):
        with pytest.raises(ValueError, match="vmap cannot map over a history"):
            torch.vmap(function)(b)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):  # They map only over the derivatives' solves.
        assert torch.equal(jacobian(solved, has_aux=True)(b[0])[1], solved(b[0])[1])


@pytest.mark.parametrize("option", ["history", "progress"])
def test_refusals(option):
    A, b = sparse(poisson(3)), torch.ones(9, dtype=torch.float64)
    with pytest.raises(ValueError, match=f"takes no {option}=True"):
        tsolve.solve(A, b, backend="scipy", **{option: True})
    with pytest.raises(TypeError, match="True or False"):
        tsolve.solve(A, b, **{option: "yes"})
