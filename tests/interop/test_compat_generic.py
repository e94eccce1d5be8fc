"""sparse_generic_solve: whichever solvers it is given, the gradient is that of the true Aᴴ."""

from functools import partial

import pytest
import torch
from migrated import (
    as_layout,
    assert_as_dense,
    assert_second_derivatives_as_dense,
    dense_matrix,
    layouts,
    quiet,
    residual,
    sides,
)

from tsolve import compat
from tsolve.compat import bicgstab, linear_cg, minres, sparse_generic_solve

pytestmark = quiet


def plain(A, b):
    return torch.linalg.solve(A.to_dense(), b)


def transposing(A, b):
    return torch.linalg.solve(A.to_dense().mT, b)


PAIRS = {
    "neither": (None, None),
    "own": (bicgstab, None),
    "own twice": (bicgstab, bicgstab),
    "own as transpose_solve alone": (None, bicgstab),
    "own and transposing": (bicgstab, transposing),
    "plain": (plain, None),
    "plain twice": (plain, plain),
    "plain and transposing": (plain, transposing),
    "plain and another plain": (plain, partial(plain)),
    "plain and own": (plain, bicgstab),
    "plain as transpose_solve alone": (None, plain),
    "transposing alone": (None, transposing),
}


@layouts
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_on_a_nonsymmetric_matrix(layout, pair, dtype, device):
    dense = dense_matrix(dtype=dtype, device=device)
    A = as_layout(dense, layout, torch.int32)

    def solve(A, B):
        return sparse_generic_solve(A, B, *PAIRS[pair])

    for columns in ((), (1,), (3,)):
        assert_as_dense(solve, A, sides(dense, *columns))
    assert_second_derivatives_as_dense(solve, A, sides(dense))


@layouts
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("solver", [linear_cg, bicgstab, minres])
def test_the_calls_of_the_benchmarks(layout, index_dtype, dtype, solver, device):
    settings = {
        linear_cg: compat.LinearCGSettings(
            cg_tolerance=1e-5, max_cg_iterations=1000, terminate_cg_by_size=False, verbose_linalg=False
        ),
        bicgstab: compat.BICGSTABSettings(reltol=1e-5, abstol=1e-8, matvec_max=2000, precon=None),
        minres: compat.MINRESSettings(minres_tolerance=1e-5, max_cg_iterations=1000, verbose_linalg=False),
    }[solver]
    dense = dense_matrix(hermitian=True, dtype=dtype, device=device)
    solve = partial(sparse_generic_solve, solve=solver, transpose_solve=solver, settings=settings)
    assert_as_dense(solve, as_layout(dense, layout, index_dtype), sides(dense))


def test_options_without_a_solver_are_those_of_minres():
    dense = dense_matrix(hermitian=True)
    with pytest.warns(RuntimeWarning, match="method='minres'.*iterations=2,") as caught:
        sparse_generic_solve(dense.to_sparse(), sides(dense), settings=compat.MINRESSettings(max_cg_iterations=2))
    assert caught[0].filename == __file__


@layouts
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("backward", ["absent", "the same", "its own"])
def test_what_the_callables_are_given(layout, index_dtype, backward, device):
    dense, calls = dense_matrix(dtype=torch.complex128, device=device), []
    A = as_layout(dense, layout, index_dtype).requires_grad_()

    def recorded(solver):
        return lambda M, b, **kwargs: calls.append((solver, M, b.shape, kwargs)) or solver(M, b)

    solve = recorded(plain)
    transpose_solve = {"absent": None, "the same": solve, "its own": recorded(transposing)}[backward]
    sparse_generic_solve(A, sides(dense, 2), solve, transpose_solve, colour="red").abs().sum().backward()

    expected = [(plain, dense), (transposing, dense) if backward == "its own" else (plain, dense.mH)]
    for (solver, M, shape, kwargs), (expected_solver, matrix) in zip(calls, expected, strict=True):
        assert (solver, M.layout, shape, kwargs) == (expected_solver, layout, (20, 2), {"colour": "red"})
        assert layout == torch.sparse_coo or M.col_indices().dtype == index_dtype
        assert torch.equal(M.to_dense(), matrix) and not M.requires_grad


def test_callables_that_hold_their_own_factors(device):
    dense = dense_matrix(dtype=torch.complex128, device=device)
    inverse = dense.inverse()
    solve = partial(sparse_generic_solve, solve=lambda _, b: inverse @ b, transpose_solve=lambda _, g: inverse.mT @ g)
    assert_as_dense(solve, dense.to_sparse(), sides(dense))
    assert_second_derivatives_as_dense(solve, dense.to_sparse(), sides(dense))


def test_a_callable_may_return_a_column_for_a_vector_and_another_dtype():
    dense = dense_matrix(dtype=torch.float32)
    solve = partial(sparse_generic_solve, solve=lambda A, b: plain(A, b).double()[:, None])
    assert_as_dense(solve, dense.to_sparse(), sides(dense))


@layouts
@pytest.mark.parametrize("name", ["linear_cg", "bicgstab", "minres"])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_the_solvers_of_torchsparsegradutils_serve_as_callables(layout, name, columns, device):
    solver = getattr(pytest.importorskip("torchsparsegradutils.utils"), name)
    dense = dense_matrix(hermitian=name != "bicgstab", device=device)
    solve = partial(sparse_generic_solve, solve=solver, transpose_solve=solver)
    assert_as_dense(solve, as_layout(dense, layout), sides(dense, *columns))


def test_a_callable_keeps_the_width_of_its_guess_when_the_loss_ignores_columns(device):
    solver = pytest.importorskip("torchsparsegradutils.utils").linear_cg
    dense = dense_matrix(hermitian=True, device=device)
    B = sides(dense, 3)

    def solve(A, B):
        return sparse_generic_solve(A, B, solver, initial_guess=torch.zeros_like(B))[:, 1:]

    assert_as_dense(solve, dense.to_sparse(), B, lambda A, B: torch.linalg.solve(A, B)[:, 1:])


def test_a_loose_callable_is_called_again_on_its_residual():
    dense = dense_matrix()
    solve = partial(sparse_generic_solve, solve=lambda A, b: 0.99 * plain(A, b))
    assert_as_dense(solve, dense.to_sparse(), sides(dense))


def test_a_callable_too_loose_for_that_gives_its_result_with_a_warning():
    dense = dense_matrix()
    b = sides(dense).requires_grad_()
    with pytest.warns(RuntimeWarning, match="did not converge.*callable") as caught:
        x = sparse_generic_solve(dense.to_sparse(), b, lambda A, b: 0.1 * plain(A, b))
    assert caught[0].filename == __file__ and 1e-3 < residual(dense, x, b) <= 0.9
    with pytest.warns(RuntimeWarning, match="adjoint solve failed"):
        x.sum().backward()


def test_a_wrong_transpose_solve_is_reported():
    dense = dense_matrix()
    x = sparse_generic_solve(dense.to_sparse(), sides(dense).requires_grad_(), plain, lambda _, g: g)
    with pytest.warns(RuntimeWarning, match="adjoint solve failed"):
        x.sum().backward()


def test_a_callable_takes_one_sparse_matrix():
    dense = dense_matrix()
    with pytest.raises(TypeError, match="COO or CSR"):
        sparse_generic_solve(dense, sides(dense), plain)
    with pytest.raises(ValueError, match="takes no batch"):
        sparse_generic_solve(torch.stack([dense, dense]).to_sparse(), sides(dense), plain)


@layouts
def test_solvers_with_their_own_factors_of_a_complex_diagonal(layout, device):
    dense = torch.tensor([1 + 2j, 3 - 1j, 2j], dtype=torch.complex128, device=device).diag()

    def divide(_, b):
        return b / dense.diagonal()

    solve = partial(sparse_generic_solve, solve=divide, transpose_solve=partial(divide))
    assert_as_dense(solve, as_layout(dense, layout, torch.int32), sides(dense))


def test_two_built_in_solvers_do_not_warn_of_a_call_that_the_next_makes_up_for(device):
    dense = dense_matrix(hermitian=True, device=device)
    solve = partial(sparse_generic_solve, solve=linear_cg, transpose_solve=minres, max_iter=3)
    assert_as_dense(solve, dense.to_sparse(), sides(dense))


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (linear_cg, {"tolerance": 1e-11, "max_iter": 4}),
        (linear_cg, {"settings": compat.LinearCGSettings(cg_tolerance=1e-11, max_cg_iterations=4)}),
        (minres, {"settings": compat.MINRESSettings(minres_tolerance=1e-11, max_cg_iterations=4)}),
        (bicgstab, {"settings": compat.BICGSTABSettings(reltol=1e-11, abstol=0, matvec_max=6)}),
    ],
)
def test_a_built_in_solver_beside_another_is_held_to_its_own_tolerance(solver, options):
    dense = dense_matrix(hermitian=True)
    x = sparse_generic_solve(dense.to_sparse(), b := sides(dense), solver, lambda A, g, **_: plain(A, g), **options)
    assert residual(dense, x, b) <= 1e-11


def test_the_abstol_of_a_built_in_transpose_solve_does_not_erase_a_small_gradient():
    dense = dense_matrix()
    b, weights = sides(dense).requires_grad_(), 1e-12 * sides(dense)
    sparse_generic_solve(dense.to_sparse(), b, plain, bicgstab).backward(weights)
    assert residual(dense.mT, b.grad, weights) <= 1e-5
