"""Triangular solves, against dense torch."""

import csv

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import MODES, assert_trees_close, twins
from problems import DTYPES, assert_near, dense, dominant, random_like, sparse, tridiagonal
from torch.autograd import gradcheck, gradgradcheck

import tsolve
from tsolve import SolveError, solve_triangular

either_triangle = pytest.mark.parametrize("upper", [False, True], ids=["lower", "upper"])
unit_or_not = pytest.mark.parametrize("unit", [False, True], ids=["stored diagonal", "unit diagonal"])


def triangle(matrix, upper, unit):
    part = matrix.triu(int(unit)) if upper else matrix.tril(-int(unit))
    return part + torch.eye(matrix.shape[-1], device=matrix.device) if unit else part


def general(n, dtype=torch.float64, device="cpu", seed=0):
    """With entries on both sides, and well conditioned with either diagonal."""
    return sparse(dominant(n, hermitian=False, complex_=dtype.is_complex, seed=seed) / 6, dtype, device)


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", DTYPES)
@either_triangle
@unit_or_not
def test_results_and_gradients_equal_dense_torch(layout, index_dtype, dtype, upper, unit, device):
    source = general(23, dtype, device)
    rows, cols = source.pattern.rows.to(index_dtype), source.pattern.cols.to(index_dtype)
    if layout == "coo":  # Out of order, and with duplicates.
        picks = torch.cat((torch.randperm(len(rows)), torch.arange(0, len(rows), 5))).to(device)
        A = tsolve.SparseMatrix.from_coo(rows[picks], cols[picks], source.values[picks], source.shape)
    else:
        A = tsolve.SparseMatrix.from_csr(
            source.to_torch().crow_indices().to(index_dtype), cols, source.values, (23, 23)
        )
    inputs, upstream = (A.values.requires_grad_(), random_like(A, 23, 3).requires_grad_()), random_like(A, 23, 3)
    for view in (lambda M: M, lambda M: M.mT, lambda M: M.mH):
        x = solve_triangular(view(A), inputs[1], upper=upper, unitriangular=unit)
        expected = torch.linalg.solve_triangular(
            view(dense(A.pattern, A.values)), inputs[1], upper=upper, unitriangular=unit
        )
        ours, theirs = ((result, *torch.autograd.grad(result, inputs, upstream)) for result in (x, expected))
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_near(actual, wanted, 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_torch_sparse_matrix_gets_a_sparse_gradient(layout, device):
    source = general(9, device=device)
    A, full, b = source.to_torch(layout).requires_grad_(), source.to_dense().requires_grad_(), random_like(source, 9, 1)
    solve_triangular(A, b, upper=True).sum().backward()
    torch.linalg.solve_triangular(full, b, upper=True).sum().backward()
    assert A.grad.layout == layout
    assert_near(A.grad.to_dense(), full.grad * (full != 0))


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode(mode, dtype, device):
    ours, theirs, theta, b = twins("lower", dtype, device)
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


@either_triangle
@unit_or_not
def test_finite_differences_to_second_order(upper, unit, device):
    A = general(5, torch.complex128, device)

    def function(values, b):
        return solve_triangular(A.with_values(values), b, upper=upper, unitriangular=unit)

    inputs = A.values.requires_grad_(), random_like(A, 5, 2).requires_grad_()
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_as_a_full_graph(backend, device):
    torch.compiler.reset()
    A = general(7, torch.complex128 if backend == "aot_eager" else torch.float64, device)

    def both(values, b):
        M = A.with_values(values * 2)
        return solve_triangular(M.mH, solve_triangular(M, b, upper=False, unitriangular=True), upper=True)

    inputs, graph = (
        (A.values.requires_grad_(), random_like(A, 7, 2).requires_grad_()),
        torch.compile(both, fullgraph=True, backend=backend),
    )
    ours, eager = ((x, torch.autograd.grad(x.abs().sum(), inputs)) for x in (graph(*inputs), both(*inputs)))
    assert_trees_close(ours, eager)
    with pytest.raises(SolveError, match="row 0 is zero"):
        graph(torch.zeros_like(A.values).requires_grad_(), inputs[1])


@pytest.mark.parametrize(
    ("batch", "shape"), [((), (6,)), ((), (2, 6, 3)), ((4,), (6,)), ((4,), (4, 6)), ((4, 1), (3, 6, 2)), ((0,), (6, 1))]
)
def test_shapes_follow_torch_linalg_solve(batch, shape, device):
    A = general(6, device=device)
    A, b = A.with_values(A.values * (1 + 0.1 * random_like(A, *batch, A.pattern.nnz))), random_like(A, *shape)
    assert_near(solve_triangular(A, b, upper=False), torch.linalg.solve(A.to_dense().tril(), b))


@pytest.mark.parametrize(("n", "columns"), [(0, 2), (3, 0)])
def test_nothing_to_solve(n, columns, device):
    A = sparse(sp.eye_array(n), device=device)
    x = solve_triangular(A.with_values(A.values.requires_grad_()), random_like(A, n, columns), upper=True)
    assert x.shape == (n, columns) and not torch.autograd.grad(x.sum(), A.values)[0].any()


@given(
    n=st.integers(1, 70),
    density=st.floats(0, 1),
    columns=st.integers(1, 9),
    upper=st.booleans(),
    seed=st.integers(0, 99),
)
def check_random_patterns(device, n, density, columns, upper, seed):
    A = sparse(sp.random_array((n, n), density=density**2, rng=seed) / n, device=device)
    b = random_like(A, n, columns)
    x = solve_triangular(A, b, upper=upper, unitriangular=True)
    assert_near(triangle(A.to_dense(), upper, True) @ x, b, 1e-13)


def test_random_patterns(device):
    check_random_patterns(device)


@pytest.mark.parametrize("diagonal", ["zero", "missing", "cancelling"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@either_triangle
def test_a_zero_on_the_diagonal_is_named_and_is_fine_under_unitriangular(diagonal, dtype, upper, device):
    extra = {"zero": [0.0], "missing": [], "cancelling": [2.0, -2.0]}[diagonal]
    rows, cols = (torch.tensor(given + [2] * len(extra), device=device) for given in ([0, 1, 3, 3, 0], [0, 1, 3, 0, 3]))
    A = tsolve.SparseMatrix.from_coo(rows, cols, torch.tensor([2.0, 3, 4, 5, 6, *extra]).to(device, dtype), (4, 4))
    for b in (random_like(A, 4), torch.zeros(4, dtype=dtype, device=device)):
        with pytest.raises(SolveError, match="singular: the diagonal entry in row 2 is zero or missing"):
            solve_triangular(A, b, upper=upper)
        x = solve_triangular(A, b, upper=upper, unitriangular=True)
        assert_near(x, torch.linalg.solve(triangle(A.to_dense(), upper, True), b))


def test_the_other_side_is_ignored_whatever_it_holds_and_its_gradient_is_zero(device):
    A = sparse(tridiagonal(5), device=device)
    above, b = A.pattern.cols > A.pattern.rows, random_like(A, 5)
    values = A.values.masked_fill(above, torch.nan).requires_grad_()
    x = solve_triangular(A.with_values(values), b, upper=False)
    assert_near(x, torch.linalg.solve(A.to_dense().tril(), b))
    (gradient,) = torch.autograd.grad(x.sum(), values)
    assert not gradient[above].any() and gradient[~above].all()


def test_strictly_lower_with_a_unit_diagonal_transposed(device):
    full = torch.randn(4, 4, dtype=torch.float64).tril(-1).to(device)
    A, b = tsolve.as_sparse(full.to_sparse_csr()), torch.randn(4, 3, dtype=torch.float64).to(device)
    expected = torch.linalg.solve_triangular(full.T, b, upper=True, unitriangular=True)
    assert_near(solve_triangular(A.mT, b, upper=True, unitriangular=True), expected, 1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", ["nan", "inf", "all bits set"])
def test_a_value_that_is_not_finite_is_named_and_never_hangs(dtype, poison, device):
    A = sparse(tridiagonal(300), dtype, device)
    b, bad = random_like(A, 300, 2), A.values.new_full((1,), torch.inf if poison == "inf" else torch.nan)
    if poison == "all bits set":
        bad.view(torch.int32).fill_(-1)
    for entry, place in ((5, "row 2, column 1"), (6, "row 2, column 2")):
        with pytest.raises(SolveError, match=f"A has a non-finite value .* in {place}"):
            solve_triangular(A.with_values(A.values.index_put((torch.tensor([entry]),), bad)), b, upper=False)
    x = solve_triangular(A, b.requires_grad_(), upper=False)
    broken = b.detach().index_put((torch.tensor([7]), torch.tensor([1])), bad)
    with pytest.raises(SolveError, match=r"the solve failed for column 1: b has a non-finite value .* in row 7"):
        solve_triangular(A, broken, upper=False)
    with pytest.raises(SolveError, match=r"the adjoint solve failed for column 1: the incoming gradient"):
        x.backward(broken)


def test_the_diagnosis_does_not_depend_on_the_default_dtype(device):
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(SolveError, match="row 1 is zero"):
            solve_triangular(sparse([[2.0, 0], [1, 0]], device=device), torch.ones(2, device=device), upper=False)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_overflow_is_reported(device):
    A = sparse(sp.diags_array([-10.0, 1.0], offsets=[-1, 0], shape=(50, 50)), torch.float32, device)
    with pytest.raises(SolveError, match=r"outside the range of torch\.float32"):
        solve_triangular(A, torch.ones(50, device=device), upper=False)


def test_the_error_of_a_batch_names_the_member_and_keeps_the_others(device):
    A = general(6, device=device)
    values, b = A.values.repeat(3, 1), random_like(A, 3, 6)
    values[1, (A.pattern.rows == 4) & (A.pattern.cols == 4)] = 0
    with pytest.raises(SolveError, match=r"for system 1: .* row 4") as caught:
        solve_triangular(A.with_values(values), b, upper=True)
    assert caught.value.info.converged.tolist() == [True, False, True]
    assert_near(caught.value.x[2], torch.linalg.solve(A.to_dense().triu(), b[2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("of_A", "of_b"), [(1e30, 1), (1e-30, 1), (1, 1e30), (1, 1e-30), (1e30, 1e30), (1e-30, 1e-30)])
def test_scale_does_not_matter(dtype, of_A, of_b, device):
    A = general(20, dtype, device)
    b = random_like(A, 20)
    x = solve_triangular(A.with_values(A.values * of_A), b * of_b, upper=False)
    assert_near(x * (of_A / of_b), solve_triangular(A, b, upper=False), 1e-5)


def test_inputs_are_untouched_and_the_bits_repeat(device):
    A = general(5000, device=device)
    b = random_like(A, 2, 5000).T
    before, x = (A.values.clone(), b.clone()), solve_triangular(A, b, upper=False)
    assert all(torch.equal(x, solve_triangular(A, b, upper=False)) for _ in range(3))
    assert torch.equal(A.values, before[0]) and torch.equal(b, before[1])


def test_the_analysis_is_kept_with_the_pattern_and_no_numbers_are(device, monkeypatch):
    A = general(30, device=device)
    b = random_like(A, 30).requires_grad_()
    solve_triangular(A, b, upper=False).sum().backward()
    monkeypatch.delattr("tsolve._sparse.indices.structure.triangle_of")
    A = A.with_values(A.values * (1 + 0.1 * random_like(A, A.pattern.nnz)))
    assert_near(solve_triangular(A.mT, b, upper=True), torch.linalg.solve(A.to_dense().tril().T, b))
    assert_near(solve_triangular(A, b, upper=False), torch.linalg.solve(A.to_dense().tril(), b))


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "upper must be True or False", {"upper": "lower"}),
        (TypeError, "unitriangular must be True or False", {"unitriangular": None}),
        (TypeError, "LinearOperator has none", {"A": tsolve.LinearOperator(lambda x: x, (2, 2))}),
        (TypeError, "A is torch.float32 but b is torch.float64", {"b": torch.ones(2).double()}),
        (TypeError, "got torch.float16", {"A": torch.eye(2).half()}),
        (ValueError, "A must be square", {"A": torch.ones(2, 3)}),
        (ValueError, "does not fit", {"b": torch.ones(3)}),
        (ValueError, "unknown backend", {"backend": "mkl"}),
    ],
)
def test_malformed_input(error, message, arguments):
    with pytest.raises(error, match=message):
        solve_triangular(**{"A": torch.eye(2), "b": torch.ones(2), "upper": True} | arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_triangles_of_real_matrices_solve_to_round_off(dtype, data, device):
    with open(data / "matrices" / "INDEX.tsv") as index:
        names = [row["name"] for row in csv.DictReader(index, delimiter="\t") if row["kind"] == "spd"]
    assert names
    for name in names:
        A = tsolve.io.read(data / "matrices" / f"{name}.mtx.gz").to(device, dtype)
        b, lower = random_like(A, A.shape[0], 2), sp.tril(A.to_scipy()).astype(np.float64)
        for T, x in ((lower, solve_triangular(A, b, upper=False)), (lower.T, solve_triangular(A.mT, b, upper=True))):
            x, rhs = x.double().cpu().numpy(), b.double().cpu().numpy()
            backward_error = (abs(rhs - T @ x) / (abs(T) @ abs(x) + abs(rhs))).max()
            assert backward_error <= 4 * torch.finfo(dtype).eps, name
