"""logdet against dense torch: values, first derivatives in every mode, refusals and failures."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import (
    DTYPES,
    arrow,
    assert_near,
    dense,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    sparse,
    tridiagonal,
)
from test_compile import compiled, fresh_compiler, with_gradients  # noqa: F401 (a fixture)
from torch import func
from torch.autograd import forward_ad, functional
from watching import Operations

import tsolve

KINDS = ["definite", "general", "lower", "upper"]


def example(kind, n, complex_=False, seed=0):
    matrix = dominant(n, hermitian=kind == "definite", complex_=complex_, seed=seed)
    return matrix if kind in ("definite", "general") else sp.tril(matrix) if kind == "lower" else sp.triu(matrix)


def assert_as_dense(A, tolerance=1e-12):
    """The value, and the gradient for every entry."""
    values, wide = A.values.detach().requires_grad_(), torch.promote_types(A.dtype, torch.float64)
    ours, theirs = tsolve.logdet(A.with_values(values)), A.with_values(values.to(wide)).to_dense().logdet().to(A.dtype)
    weights = torch.randn(theirs.shape, dtype=A.dtype).to(A.device)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    assert_near(*(torch.autograd.grad(result, values, weights)[0] for result in (ours, theirs)), tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_value_and_gradient(kind, dtype, device):
    A = sparse(example(kind, 300, dtype.is_complex), dtype, device)
    for view in (A, A.mT, A.mH):
        assert_as_dense(view, 100 * torch.finfo(dtype).eps)


@given(st.sampled_from(KINDS), st.integers(1, 80), st.booleans(), st.integers(0, 60), st.integers(0, 1000))
def test_any_order_with_duplicates_and_stored_zeros(kind, n, complex_, zeros, seed):
    matrix, rng = sp.coo_array(example(kind, n, complex_, seed)), np.random.default_rng(seed)
    rows, cols = (np.concatenate((side, side, rng.integers(n, size=zeros))) for side in matrix.coords)
    values, order = np.concatenate((1.5 * matrix.data, -0.5 * matrix.data, np.zeros(zeros))), rng.permutation(len(rows))
    assert_as_dense(tsolve.SparseMatrix.from_coo(*(torch.tensor(a[order]) for a in (rows, cols, values)), (n, n)))


@pytest.mark.parametrize("one_pattern", [True, False])
@pytest.mark.parametrize("complex_", [False, True])
def test_a_batch_may_mix_the_kinds(one_pattern, complex_, device):
    members = [example(kind, 40, complex_, seed).toarray() for seed, kind in enumerate(KINDS * 2)]
    members[-1] = np.diag(members[-1].diagonal())
    members = torch.tensor(np.array(members), device=device).view(2, 4, 40, 40)
    A = tsolve.as_sparse(members if one_pattern else members.to_sparse())
    assert_as_dense(A)
    assert_as_dense(A.with_values(torch.stack((A.values, 2 * A.values))))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e30), (torch.float64, 1e300)])
@pytest.mark.parametrize("power", [1, -1])
def test_a_large_determinant_does_not_overflow(dtype, scale, power, device):
    n, scale = 20_000, scale**power
    A, tolerance = sparse(scale * tridiagonal(n, 2.5), dtype, device), 100 * torch.finfo(dtype).eps
    expected = np.log(2.5 - 2 * np.cos(np.arange(1, n + 1) * np.pi / (n + 1))).sum() + n * math.log(scale)
    assert float(tsolve.logdet(A)) == pytest.approx(expected, rel=tolerance)
    assert float(tsolve.logdet(A.tril())) == pytest.approx(n * math.log(2.5 * scale), rel=tolerance)


def test_the_gradient_on_a_large_grid_is_that_of_its_spectrum(device):
    side, shift = 300, torch.tensor(0.01, dtype=torch.float64, device=device, requires_grad=True)
    A = sparse(poisson(side), device=device)
    along = 2 - 2 * torch.cos(torch.arange(1, side + 1).to(shift) * torch.pi / (side + 1))
    ours = tsolve.logdet(A + shift * tsolve.eye(side**2, dtype=A.dtype, device=device))
    theirs = (along + along[:, None] + shift).log().sum()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, shift)) for y in (ours, theirs)), rtol=1e-11, atol=0)


def test_signs_and_phases_of_a_triangular_matrix(device):
    for diagonal in ([-2.0, 3, -4], [-2 + 1j, -3 + 1j, -1 + 2j]):
        matrix = np.diag(diagonal) + np.eye(3, k=-1)
        assert_as_dense(tsolve.as_sparse(sp.csr_array(matrix)).to(device))


@pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 2, 2)])
def test_empty_input(shape, device):
    for A in (torch.zeros(shape, device=device, requires_grad=True), torch.zeros(shape, device=device).to_sparse()):
        result = tsolve.logdet(A.requires_grad_())
        assert result.shape == shape[:-2] and not result.any()
        assert torch.autograd.grad(result.sum(), A)[0].shape == shape


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.strided])
@pytest.mark.parametrize("kind", KINDS)
def test_a_torch_tensor_gets_its_gradient_in_its_layout(layout, kind, device):
    matrix = torch.tensor(example(kind, 45).toarray(), device=device)
    A = (matrix.clone() if layout == torch.strided else matrix.to_sparse(layout=layout)).requires_grad_()
    (gradient,) = torch.autograd.grad(tsolve.logdet(A), A)
    assert gradient.layout == layout
    assert_near(gradient.to_dense(), matrix.inverse().T * (1 if layout == torch.strided else matrix != 0), 1e-12)


def test_a_scipy_matrix():
    assert float(tsolve.logdet(tridiagonal(99))) == pytest.approx(math.log(100))


def twins(kind, dtype, device):
    """(ours, theirs, theta), where the matrix keeps its kind for every theta."""
    if kind == "different patterns":
        members = [example(kind, 6, dtype.is_complex, seed).toarray() for seed, kind in enumerate(KINDS)]
        A = tsolve.as_sparse(torch.tensor(np.array(members), device=device).to_sparse())
    else:
        A = sparse(example(kind, 6, dtype.is_complex), dtype, device)
    rows, cols, one = A.pattern.rows, A.pattern.cols, torch.ones_like(A.values)
    placement = A.with_values(one.diag()).to_dense()

    def values(theta):
        return A.values * theta[rows] * theta[cols].conj()

    def theirs(theta):
        return torch.tensordot(values(theta), placement, 1).det().log().real.sin().sum()

    def ours(theta):
        return tsolve.logdet(A.with_values(values(theta))).real.sin().sum()

    return ours, theirs, (1 + 0.1 * torch.randn(6, dtype=dtype)).to(device)


def dual_numbers(f, theta):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(theta, theta.cos()))))


def several(theta):
    return torch.stack((theta, 0.5 * theta, theta.flip(0)), -1)


def batched_gradients(f, theta):
    theta = theta.clone().requires_grad_()
    return torch.autograd.grad(f(theta), theta, theta.detach().abs(), is_grads_batched=True)


FIRST_ORDER = {
    "dual numbers": dual_numbers,
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos()),
    "batched gradients": batched_gradients,
    "func.grad": lambda f, x: func.grad(f)(x),
    "func.jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: func.vmap(f, 1)(several(x)),
    "nested vmap": lambda f, x: func.vmap(func.vmap(f, 1), 2)(several(several(x))),
    "vmap of grad": lambda f, x: func.vmap(func.grad(f), 1)(several(x)),
    "grad of vmap": lambda f, x: func.grad(lambda x: func.vmap(f, 1)(x).prod())(several(x)),
    "vmap of jvp": lambda f, x: func.vmap(lambda dot: func.jvp(f, (x,), (dot,)), 1)(several(x)),
}
SECOND_ORDER = {
    "double backward": lambda f, x: functional.hessian(f, x),
    "vectorised": lambda f, x: functional.hessian(f, x, vectorize=True),
    "hvp": lambda f, x: functional.hvp(f, x, x),
    "forward over reverse": lambda f, x: func.hessian(f)(x),
    "reverse over reverse": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "reverse over forward": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "forward over forward": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "dual numbers over backward": lambda f, x: dual_numbers(
        lambda x: torch.autograd.grad(f(x), x)[0], x.requires_grad_()
    ),
}


@pytest.mark.parametrize("mode", FIRST_ORDER)
@pytest.mark.parametrize("kind", ["definite", "general", "lower", "different patterns"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_derivatives_in_every_mode(mode, kind, dtype, device):
    ours, theirs, theta = twins(kind, dtype, device)
    assert_trees_close(FIRST_ORDER[mode](ours, theta), FIRST_ORDER[mode](theirs, theta))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_against_finite_differences(dtype, device):
    ours, _, theta = twins("different patterns", dtype, device)
    assert torch.autograd.gradcheck(ours, theta.requires_grad_(), check_forward_ad=True, nondet_tol=1e-12)


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize("kind", ["definite", "lower"])
def test_second_derivatives_raise(mode, kind, device):
    ours, _, theta = twins(kind, torch.float64, device)
    with pytest.raises(NotImplementedError, match="logdet has first derivatives only"):
        SECOND_ORDER[mode](ours, theta)


def test_solves_in_the_same_graph_keep_their_second_derivatives(device):
    A = sparse(example("definite", 8), device=device)
    values, b = A.values.requires_grad_(), random_like(A, 8).requires_grad_()

    def derivatives(logdet, x):
        first = torch.autograd.grad(logdet.exp() * x.pow(3).sum(), (values, b), create_graph=True)
        of_solve = torch.autograd.grad(x.pow(3).sum(), values, create_graph=True)[0]
        mixed = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), b, retain_graph=True)
        return mixed, torch.autograd.grad(of_solve.square().sum() + logdet, values)

    solver, matrix = tsolve.Solver(A, method="direct"), dense(A.pattern, values)
    assert_trees_close(
        derivatives(solver.logdet(), solver.solve(b)), derivatives(matrix.logdet(), matrix.inverse() @ b)
    )


@pytest.mark.parametrize("kind", ["definite", "lower", "different patterns"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_compiled(kind, dtype, device):
    ours, theirs, theta = twins(kind, dtype, device)
    ours = compiled(ours)
    for x in (theta, 2 * theta):
        assert_trees_close(with_gradients(ours, x), with_gradients(theirs, x))


@pytest.mark.parametrize("mode", ["func.grad", "func.jvp", "vmap of grad"])
def test_compiled_transforms(mode, device):
    ours, theirs, theta = twins("definite", torch.float64, device)
    assert_trees_close(compiled(lambda x: FIRST_ORDER[mode](ours, x))(theta), FIRST_ORDER[mode](theirs, theta))


def test_a_compiled_gradient_raises_only_if_it_is_differentiated(device):
    ours, theirs, theta = twins("definite", torch.float64, device)
    gradient = compiled(func.grad(ours))(theta.requires_grad_())
    assert_trees_close(gradient, func.grad(theirs)(theta))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        gradient.sum().backward()


@pytest.mark.parametrize(("where", "backend"), [("outside", "aot_eager"), ("inside", "inductor")])
def test_a_compiled_likelihood_on_a_solver(where, backend, device):
    A = sparse(example("definite", 9), device=device)
    values, b, outside = A.values.requires_grad_(), random_like(A, 9), tsolve.Solver(A, method="direct")

    def likelihood(b):
        solver = outside if where == "outside" else tsolve.Solver(A, method="direct")
        return solver.logdet() + b @ solver.solve(b)

    likelihood = compiled(likelihood, backend)
    for _ in range(2):
        matrix = dense(A.pattern, values)
        results = likelihood(b), matrix.logdet() + b @ matrix.inverse() @ b
        assert_trees_close(*((y, torch.autograd.grad(y, values)) for y in results))
        values.data.mul_(2)
    values.data.neg_()
    with pytest.raises(tsolve.SolveError, match="not positive definite"):
        likelihood(b)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_compiled_function_serves_many_sizes(dynamic, device):
    logdet = compiled(lambda A: tsolve.logdet(A), dynamic=dynamic)
    for n in (7, 9, 12):
        A = sparse(example("definite", n), device=device)
        A = A.with_values(A.values * torch.arange(1, n, device=device)[:, None])
        assert_trees_close(logdet(A), A.to_dense().logdet())


@pytest.mark.parametrize("first", ["solve", "logdet"])
def test_one_factorisation_serves_the_logdet_the_solves_and_the_backward_pass(first, factored, device):
    A = sparse(poisson(25), device=device)
    values, b, solver = A.values.requires_grad_(), random_like(A, 625), tsolve.Solver(A, method="direct")
    solver.solve(b) if first == "solve" else solver.logdet()
    matrix = A.to_dense()
    results = solver.logdet() + b @ solver.solve(b), matrix.logdet() + b @ matrix.inverse() @ b
    assert_trees_close(*((y, torch.autograd.grad(y, values)) for y in results))
    assert factored == [1]


def test_a_solver_has_factors_once_it_has_given_a_logdet_and_until_the_values_change(factored, device):
    A = sparse(poisson(6), device=device)
    solver, b = tsolve.Solver(A, method="cg"), random_like(A, 36)
    solver.solve(b)
    assert not factored
    before = solver.logdet()
    assert solver.logdet() == before and factored == [1] and solver.solve_ex(b)[1].method == "cg"
    A.values.mul_(2)
    solver.solve(b)
    assert float(solver.logdet() - before) == pytest.approx(36 * math.log(2)) and factored == [1, 1]


def test_a_known_pattern_is_not_analysed_again_and_the_factor_is_freed_after_backward():
    A = sparse(arrow(50))
    tsolve.logdet(A.with_values(A.values.clone().requires_grad_())).backward()
    with Operations() as operations:
        result = tsolve.logdet(A.with_values((2 * A.values).requires_grad_()))
        result.backward()
    assert not operations.analysis
    assert result.grad_fn.next_functions[0][0].request.context._setup is None


def test_values_changed_before_backward_are_noticed():
    A = sparse(poisson(4))
    values = A.values.requires_grad_() * 1
    result = tsolve.logdet(A.with_values(values))
    values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


FAILURES = [
    (-poisson(5), "negative determinant"),
    ([[1.0, 1], [1, 0]], "negative determinant"),
    ([[1.0, 2], [3, 4]], "negative determinant"),
    ([[1.0, 2], [3, 6]], "singular to working precision"),
    (-graph_laplacian(4, True), "singular to working precision"),
    ([[1.0, 1], [1, 1]], "singular to working precision"),
    *((graph_laplacian(side, True), "singular to working precision") for side in (2, 3, 4, 5, 40, 41)),
    (sp.block_diag((poisson(3), [[0.0]])), "singular: a row is empty"),
    ([[1.0, 0], [1, 0]], "singular: the diagonal entry in row 1 is zero or missing"),
    ([[0.0, 0], [0, 0]], "singular: the diagonal entry in row 0"),
    ([[1.0, 0], [1, -1]], "negative determinant"),
    ([[1.0, 0], [np.nan, 1]], r"non-finite value \(NaN or Inf\) in row 1, column 0"),
    ([[1.0, 1], [1, np.inf]], r"non-finite value \(NaN or Inf\) in row 1, column 1"),
]


@pytest.mark.parametrize(("matrix", "cause"), FAILURES)
@pytest.mark.parametrize("single", [False, True])
def test_a_failure_names_its_cause(matrix, cause, single, device):
    A = tsolve.as_sparse(sp.csr_array(matrix)).to(device)
    A = A.to(torch.complex64 if A.dtype.is_complex else torch.float32) if single else A
    with pytest.raises(tsolve.SolveError, match=f"^logdet failed: .*{cause}"):
        tsolve.logdet(A)


def test_a_failure_names_its_system(device):
    A = sparse(poisson(5), device=device)
    with pytest.raises(tsolve.SolveError, match=r"for system \(1, 0\): A is not positive definite"):
        tsolve.logdet(A.with_values(torch.tensor([[1, 2], [-1, 3]], device=device)[..., None] * A.values))


def test_a_gradient_that_the_dtype_cannot_hold_raises(device):
    A = sparse(1e-37 * tridiagonal(500), torch.float32, device)
    result = tsolve.logdet(A.with_values(A.values.requires_grad_()))
    with pytest.raises(tsolve.SolveError, match="derivative is outside the range"):
        result.backward()


def test_malformed_input():
    operator = tsolve.LinearOperator(lambda x: x, (2, 2))
    for call in (lambda: tsolve.logdet(operator), tsolve.Solver(operator).logdet):
        with pytest.raises(TypeError, match="needs the matrix's entries"):
            call()
    with pytest.raises(ValueError, match="must be square"):
        tsolve.logdet(torch.ones(2, 3))
    with pytest.raises(TypeError, match="float16"):
        tsolve.logdet(torch.eye(2).half())
    with pytest.raises(ValueError, match="'scipy' has no logdet"):
        tsolve.Solver(torch.eye(2), backend="scipy").logdet()
