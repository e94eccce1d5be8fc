"""A new solver is one class and one line in the registry, and a plain solve takes a short path."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from problems import assert_near, dominant, poisson, random_like, sparse

import tsolve
from tsolve._kernels import cpu
from tsolve._solvers import registry
from tsolve._solvers.krylov.method import Krylov
from tsolve._solvers.protocol import Preconditioner
from tsolve._solvers.repeat import Repeat


@dataclass(frozen=True)
class Neumann:
    terms: int


class NeumannSeries(Preconditioner):
    """The first terms of Σ (I − D⁻¹ A)ᵏ D⁻¹."""

    name, option_type, usage, needs_entries = "neumann", Neumann, "Neumann(...)", True

    def setup(self, symbolic, A):
        return A.packed.diagonal.reciprocal()[:, None]

    def as_map(self, state, A):
        def apply(r):
            z = state * r
            for _ in range(self.options.terms - 1):
                z = z + state * (r - A(z))
            return z

        return apply


class MinimalResidual(Krylov):
    name, products = "mr", 100

    def recurrence(self, A, M, r, monitor):
        x = torch.zeros_like(r)
        while monitor.running(x):
            w = A(z := M(r))
            alpha = monitor.coefficient(monitor.dot(w, r) / monitor.dot(w, w))
            x, r = x + alpha * z, r - alpha * w
            monitor.count_step(monitor.norm(r))
        return x


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_method_and_a_preconditioner_with_options_need_only_be_listed(is_compiled, monkeypatch, device):
    monkeypatch.setattr(registry, "METHODS", (*registry.METHODS, MinimalResidual()))
    monkeypatch.setattr(registry, "PRECONDITIONERS", (NeumannSeries(), *registry.PRECONDITIONERS))
    A = sparse(dominant(40, hermitian=False), device=device)
    values, b, steps = A.values.requires_grad_(), random_like(A, 40), []
    expected = torch.linalg.solve(A.to_dense(), b)
    gradient = torch.autograd.grad(expected.sum(), values)[0]

    def solve(terms):
        return tsolve.solve_ex(A, b, method="mr", preconditioner=Neumann(terms))

    torch.compiler.reset()
    for terms in (1, 4):
        x, info = (torch.compile(solve, fullgraph=True, backend="aot_eager") if is_compiled else solve)(terms)
        assert_near(x, expected), assert_near(torch.autograd.grad(x.sum(), values)[0], gradient)
        assert (info.method, info.preconditioner) == ("mr", "neumann")
        steps.append(info.iterations)
    assert steps[1] < steps[0] / 2
    with pytest.raises(ValueError, match=r"unknown preconditioner.*Neumann\(\.\.\.\)"):
        tsolve.solve(A, b, preconditioner="polynomial")
    with pytest.raises(ValueError, match="needs the matrix's entries"):
        tsolve.solve(tsolve.LinearOperator(lambda x: x, (40, 40)), b, preconditioner=Neumann(2))


@pytest.mark.parametrize("hermitian", [True, False])
@pytest.mark.parametrize("n", [64, 6000])
def test_a_default_solve_and_its_adjoint_pass_through_at_most_twelve_files(n, hermitian, device):
    A, package, files = sparse(dominant(n, hermitian=hermitian), device=device), Path(tsolve.__file__).parent, set()
    A.values.requires_grad_()
    b = random_like(A, n).requires_grad_()
    with torch.autograd.set_multithreading_enabled(False):
        for profiler in (None, None, None, lambda frame, *_: files.add(Path(frame.f_code.co_filename))):
            sys.setprofile(profiler)
            try:
                tsolve.solve(A, b).sum().backward()
            finally:
                sys.setprofile(None)
    ours = [file.relative_to(package) for file in files if file.is_relative_to(package)]
    above_the_kernels = sorted(str(file) for file in ours if file.parts[0] != "_kernels")
    assert 4 < len(above_the_kernels) <= 12, above_the_kernels


def changing_values(A):
    """Each kind of matrix four times, so that the pattern has come to expect it when the next arrives."""
    on_diagonal, above = A.pattern.rows == A.pattern.cols, A.pattern.rows < A.pattern.cols
    first = A.pattern.rows == 0
    kinds = [
        A.values,
        A.values * (1 + 0.3 * above),
        -A.values,
        1e-200 * A.values,
        A.values.where(~(on_diagonal & first), -4),
        A.values.where(~(on_diagonal & first), 0),
        A.values.where(~first, torch.nan),
        A.values,
        A.values.where(~first, 0),
    ]
    return [values for values in kinds for _ in range(4)]


@pytest.mark.parametrize("preconditioner", ["auto", "ilu0", tsolve.BlockJacobi(3)], ids=str)
def test_what_a_pattern_assumes_from_earlier_solves_changes_no_bit(preconditioner, device, monkeypatch):
    monkeypatch.setattr(cpu, "IS_ASYNCHRONOUS", True)  # The CPU then makes assumptions, as a GPU does.
    A = sparse(poisson(9), device=device)
    b = random_like(A, 81)
    for values in changing_values(A):
        fresh = tsolve.SparseMatrix(tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.shape), values)
        (x, info), (expected, first) = (
            tsolve.solve_ex(M, b, preconditioner=preconditioner) for M in (A.with_values(values), fresh)
        )
        torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)
        assert repr(info) == repr(first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(81,), (81, 3), (2, 81, 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "minres"}, {"method": "bicgstab", "preconditioner": None}, {"rtol": 0, "max_iterations": 5}],
    ids=str,
)
def test_a_repeated_small_solve_has_the_bits_of_the_first(options, shape, dtype, device, monkeypatch):
    source, hits, run = -sparse(poisson(9, shift=1.0), dtype, device), [], Repeat.run
    monkeypatch.setattr(Repeat, "run", lambda *arguments: hits.append(found := run(*arguments)) or found)
    pattern = tsolve.Pattern(source.pattern.rows, source.pattern.cols, source.shape)
    values = source.values.expand(*shape[:-2], -1).clone().requires_grad_()
    b, results = random_like(source, *shape).requires_grad_(), []
    for _ in range(2):
        x, info = tsolve.solve_ex(tsolve.SparseMatrix(pattern, values), b, **options)
        gradients = torch.autograd.grad(x.square().sum(), (values, b))
        results.append((x, *gradients, info.status, info.iterations, info.residual, info.adjoint.residual))
    assert len(hits) == 2 and None not in hits and all(map(torch.equal, *results))


def test_tsolve_works_without_the_private_functions_of_torch_that_only_save_time():
    code = """
import pkgutil, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(f"{name}_has_been_renamed")
import tsolve
from tsolve._torch import shortcuts
assert shortcuts.TensorGuards is None and shortcuts.unwrap_dead_wrappers is None
A = tsolve.gallery.poisson((3, 3))
values, b = A.values.requires_grad_(), torch.ones(9, dtype=A.dtype)
ways = (A, tsolve.solve), (A.to_dense(), torch.linalg.solve)
ours, theirs = (torch.autograd.grad(solve(M, b) @ (M @ b), values)[0] for M, solve in ways)
layer, x = tsolve.nn.SparseLinear.from_dense(torch.nn.Linear(8, 4), 0.5), torch.randn(2, 8)
print(torch.allclose(ours, theirs, atol=1e-7), torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-6))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(tsolve.__file__).parents[1])
        == "True True\n"
    )


def test_a_local_subclass_of_an_option_compiles():
    class Short(tsolve.GMRES):
        pass

    A, method = sparse(dominant(20, hermitian=False)), Short(restart=5)
    solve = torch.compile(lambda b: tsolve.solve(A, b, method=method), fullgraph=True, backend="aot_eager")
    assert_near(solve(b := random_like(A, 20)), torch.linalg.solve(A.to_dense(), b))


def test_an_empty_solve_ignores_the_default_device():
    A = sparse(poisson(3))
    b = random_like(A, 9, 0)
    with torch.device("meta"):
        x, info = tsolve.solve_ex(A, b, history=True)
    assert x.device == info.status.device == info.history.device == b.device
