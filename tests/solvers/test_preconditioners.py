"""Incomplete factors and block Jacobi against their definitions, and what every built-in preconditioner promises."""

import copy

import modes
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import (
    DTYPES,
    HERMITIAN_ONLY,
    KRYLOV,
    arrow,
    assert_near,
    default_rtol,
    dominant,
    graph_laplacian,
    poisson,
    random_like,
    relative_residual,
    sparse,
    tridiagonal,
)
from routes import every_backend

import tsolve
from tsolve._kernels import kernels_for, portable
from tsolve._kernels.readback import Reader
from tsolve._operators.stored import StoredOperator
from tsolve._solvers.krylov.method import Krylov
from tsolve._solvers.options import Options
from tsolve._solvers.preconditioners.sweeps import SweepState
from tsolve._solvers.protocol import Problem
from tsolve._sparse.indices.triangle import triangle_of

BUILT_IN = {"amg": "amg", "ic0": "ic0", "ilu0": "ilu0", "block jacobi": tsolve.BlockJacobi(6)}
every_preconditioner = pytest.mark.parametrize("name", BUILT_IN)
double = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def diffusion(side, dtype, device, *, hermitian):
    """Uneven, complex if the dtype is, and with a drift unless it must be Hermitian."""
    kappa = torch.randn(side, side, dtype=torch.float64).mul(0.5).exp()
    A = tsolve.gallery.convection_diffusion((side, side), (0.0 if hermitian else 0.4, 0.0), kappa).to(device, dtype)
    twist = 0.02j * (A.pattern.rows - A.pattern.cols).sign() if dtype.is_complex else torch.zeros((), device=device)
    return A.with_values(A.values * twist.exp().to(dtype))


def set_up(A, option, adjoint=False):
    """The preconditioner, its state for A, and the operator A or Aᴴ."""
    structure, shared = A.pattern._structure, {}
    operators = [
        StoredOperator(structure, torch.atleast_2d(A.values), Reader(A.device, {}, may_assume=False), adjoint=flag)
        for flag in (False, adjoint)
    ]
    for operator in operators:
        operator.states, operator.shared_states = {}, shared
        operator.prepare()
    preconditioner = Options(preconditioner=option).chosen_preconditioner(has_entries=True)
    return preconditioner, preconditioner.state_for(operators[0]), operators[1]


def inverse_of(A, option, adjoint=False):
    """A built-in preconditioner as a dense matrix."""
    identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device).expand(A.shape[:-2].numel(), -1, -1)
    preconditioner, state, operator = set_up(A, option, adjoint)
    return preconditioner.solve(state, Problem(operator, identity)).x.mT.reshape(A.shape)


def unpivoted_lu(matrix):
    n = len(matrix)
    L, U = torch.eye(n).to(matrix), matrix.clone()
    for k in range(n):
        L[k + 1 :, k] = U[k + 1 :, k] / U[k, k]
        U[k + 1 :] -= L[k + 1 :, k, None] * U[k]
    return L, U


@double
@pytest.mark.parametrize("name", ["ic0", "ilu0"])
@pytest.mark.parametrize("shape", ["ragged", "long rows"])
def test_incomplete_factors_have_no_fill_and_match_the_matrix_on_its_pattern(name, shape, dtype, device):
    matrix = dominant(150, hermitian=name == "ic0", complex_=dtype.is_complex, per_row=5)
    A = sparse(matrix if shape == "ragged" else matrix + arrow(150), dtype, device)
    product, dense = inverse_of(A, name).inverse(), A.to_dense()
    assert_near(product * (dense != 0), dense, 1e-12)
    assert (product * (dense == 0)).abs().max() > 1e-3
    for factor in unpivoted_lu(product):
        assert (factor * (dense == 0)).abs().max() < 1e-11


@pytest.mark.parametrize("name", ["ic0", "ilu0"])
def test_incomplete_factors_are_exact_where_there_is_no_fill(name, device):
    A = sparse(tridiagonal(300), device=device)
    _, info = tsolve.solve_ex(A, random_like(A, 300), method="cg", preconditioner=name)
    assert info.converged and info.iterations == 1


@pytest.mark.parametrize("name", ["ic0", "ilu0"])
def test_incomplete_factors_follow_a_scaling_of_the_unknowns(name, device):
    A = sparse(poisson(8), device=device)
    scales = torch.logspace(-8, 8, 64, dtype=A.dtype, device=device)[torch.randperm(64)]
    scaled = tsolve.diags(scales) @ A @ tsolve.diags(scales)
    found, expected = scales[:, None] * inverse_of(scaled, name) * scales, inverse_of(A, name)
    assert_near(found / found[0, 0], expected / expected[0, 0], 1e-12)  # Set-up scales A as a whole, too.


def test_the_shifts_end_where_a_mirrored_row_overflows(device):
    matrix = sp.eye_array(4000, format="lil")
    matrix[1, 0] = matrix[2, 0] = 1e308
    A = sparse(matrix, device=device)
    assert not tsolve.solve_ex(A, random_like(A, 4000), method="cg", preconditioner="ic0")[1].converged


def test_ic0_reads_only_the_lower_triangle(device):
    A = diffusion(6, torch.complex128, device, hermitian=True)
    assert_near(inverse_of(A.tril(), "ic0"), inverse_of(A, "ic0"), 1e-14)


def test_a_negative_pivot_of_ic0_is_shifted_away(device):
    """Kershaw's matrix is positive definite, and its last incomplete pivot is −5."""
    A = sparse([[3.0, -2, 0, 2], [-2, 3, -2, 0], [0, -2, 3, -2], [2, 0, -2, 3]], device=device)
    easy = A.with_values(A.values.where(A.pattern.rows == A.pattern.cols, 0.1 * A.values))
    both = A.with_values(torch.stack((A.values, easy.values)))
    shifted, unshifted = inverse_of(both, "ic0").inverse()
    assert torch.linalg.eigvalsh(shifted).min() > 0 and 3 < shifted.diagonal().max() < 4.5
    assert_near(unshifted.diagonal(), easy.diagonal(), 1e-14)
    assert tsolve.solve_ex(both, random_like(A, 4), method="cg", preconditioner="ic0")[1].converged.all()


@every_preconditioner
@pytest.mark.parametrize("method", ["gmres", "minres"])
def test_a_missing_diagonal_is_no_obstacle(name, method, device):
    constraints = sp.eye_array(5, 36)
    A = sparse(sp.block_array([[None, constraints], [constraints.T, poisson(6)]]), device=device)
    b, chosen = random_like(A, 41), tsolve.GMRES(41) if method == "gmres" else method
    if method == "minres" and name in ("amg", "ilu0"):  # These are indefinite, as A is.
        with pytest.raises(tsolve.SolveError, match="preconditioner is symmetric positive definite"):
            tsolve.solve(A, b, method=chosen, preconditioner=name)
    else:
        assert relative_residual(A, tsolve.solve(A, b, method=chosen, preconditioner=BUILT_IN[name]), b) <= 1e-8


@double
@pytest.mark.parametrize("size", [1, 4, 7, 100])
def test_block_jacobi_inverts_the_diagonal_blocks(size, dtype, device):
    A = sparse(dominant(30, hermitian=False, complex_=dtype.is_complex, per_row=8), dtype, device)
    block = torch.arange(30, device=device) // size
    assert_near(inverse_of(A, tsolve.BlockJacobi(size)), (A.to_dense() * (block[:, None] == block)).inverse(), 1e-13)


def test_block_jacobi_replaces_a_singular_block(device):
    A = sparse([[1.0, 1, 1, 0], [1, 1, 0, 0], [0, 1, 2, 1], [0, 0, 1, 1]], device=device)
    expected = torch.block_diag(torch.eye(2) / 2, torch.tensor([[1.0, -1], [-1, 2]]))
    assert_near(inverse_of(A, tsolve.BlockJacobi(2)), expected.to(A.values), 1e-14)


@every_preconditioner
@double
def test_the_adjoint_is_the_adjoint(name, dtype, device):
    A = diffusion(16, dtype, device, hermitian=False)
    assert_near(inverse_of(A, BUILT_IN[name], adjoint=True), inverse_of(A, BUILT_IN[name]).mH, 1e-12)


@every_preconditioner
@double
@pytest.mark.parametrize("sign", [1, -1])
def test_it_is_positive_definite_for_a_definite_matrix(name, dtype, sign, device):
    M = inverse_of(sign * diffusion(16, dtype, device, hermitian=True), BUILT_IN[name])
    assert_near(M, M.mH, 1e-11)
    assert torch.linalg.eigvalsh(M).min() > 0


@every_preconditioner
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ["grid", "long rows"])
def test_the_sweeps_agree_with_torch_operations(name, shape, dtype, device):
    A = diffusion(90, dtype, device, hermitian=False) if shape == "grid" else sparse(arrow(700), dtype, device)
    preconditioner, made, operator = set_up(A.with_values(torch.stack((A.values, 3 * A.values))), BUILT_IN[name])
    r = random_like(A, 2, 2, A.shape[0])
    steps, scratch = made.sweeps(operator, adjoint=False)
    if name in ("ic0", "ilu0"):
        lower, upper = made._structure.by_rows, made._structure.by_cols if name == "ic0" else made._structure.by_rows
        triangles = [
            triangle_of(*lower.sorting[:2], upper=False, unit=name == "ilu0"),
            triangle_of(*upper.sorting[:2], upper=True, unit=False),
        ]
        steps = [step._replace(schedule=portable.schedule(t)) for step, t in zip(steps, triangles, strict=True)]
    expected = torch.empty_like(r)
    portable.run_sweeps(portable.arrange_sweeps(steps, scratch, dtype, dtype), r, expected, r.new_zeros(2, 2, scratch))
    assert_near(preconditioner.as_map(made, operator)(r), expected, 1000 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_incomplete_factors_agree_with_torch_operations(dtype, device):
    A = sparse(dominant(300, hermitian=False, complex_=dtype.is_complex, per_row=4) + arrow(300), dtype, device)
    a, values = A.pattern._structure.by_rows, torch.stack((A.values, A.values.conj() + 0.01))
    diagonal = (a.rows == a.cols).nonzero().squeeze(1).int()
    arguments = a.sorting.csr, diagonal, a.schedule(upper=False, unit=True), values
    found, expected = (kernels.factor_incompletely(*arguments) for kernels in (kernels_for(device), portable))
    assert_near(found, expected, 100 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("method", KRYLOV)
@pytest.mark.parametrize(("name", "dtype", "side"), [("amg", torch.float64, 90), ("ic0", torch.complex64, 20)])
def test_the_compiled_loops_take_the_steps_of_the_torch_ones(method, name, dtype, side, device, monkeypatch):
    A = diffusion(side, dtype, device, hermitian=method in HERMITIAN_ONLY)
    b, kernels = random_like(A, side**2, 2), kernels_for(device)
    chosen = tsolve.GMRES(2) if method == "gmres" else method
    solver = tsolve.Solver(A, method=chosen, preconditioner=name, rtol=0, max_iterations=5)
    whole = solver.solve(b)
    monkeypatch.setattr(kernels, "LOOPS", kernels.LOOPS._replace(steps_per_launch=lambda *_: 1))
    assert_near(solver.solve(b), whole, 4 * torch.finfo(dtype).eps)
    monkeypatch.setattr(Krylov, "is_compiled", lambda *_: False)
    assert_near(whole, solver.solve(b), 5000 * torch.finfo(dtype).eps)


@pytest.fixture
def set_ups(monkeypatch):
    calls, original = [], SweepState.__init__
    monkeypatch.setattr(SweepState, "__init__", lambda *a: calls.append(type(a[0])) or original(*a))
    return calls


@every_preconditioner
@pytest.mark.parametrize("method", [*KRYLOV, "auto"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_it_saves_steps_serves_the_adjoint_and_leaves_the_gradient_alone(name, method, dtype, device, set_ups):
    A = diffusion(18, dtype, device, hermitian=method in HERMITIAN_ONLY or name == "ic0")
    # The gallery shares its patterns, and one that expects other tests' values may set up twice.
    A = tsolve.SparseMatrix(tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.shape), A.values)
    leaves = A.values.requires_grad_(), random_like(A, 324, 2).requires_grad_()
    x, info = tsolve.solve_ex(A, leaves[1], method=method, preconditioner=BUILT_IN[name])
    expected = torch.linalg.solve(A.to_dense(), leaves[1])
    for pair in zip(*(torch.autograd.grad(y, leaves, leaves[1].detach()) for y in (x, expected)), strict=True):
        assert_near(*pair, 100 * default_rtol(dtype))
    plain = tsolve.solve_ex(A, leaves[1], method=method, preconditioner=None)[1].iterations
    assert info.preconditioner == info.adjoint.preconditioner == name and len(set_ups) == 1
    assert (torch.maximum(info.iterations, info.adjoint.iterations) < 0.85 * plain).all()


@every_preconditioner
def test_scale_and_sign_do_not_matter(name, device):
    A = diffusion(18, torch.float32, device, hermitian=True)
    b = random_like(A, 324)
    expected, info = tsolve.solve_ex(A, b, preconditioner=BUILT_IN[name])
    scales = torch.tensor([1e-30, -1, 1e30], device=device)[:, None]
    x, scaled = tsolve.solve_ex(A.with_values(A.values * scales), b, preconditioner=BUILT_IN[name])
    assert_near(x * scales, expected.expand_as(x), 1e-3)
    assert (scaled.iterations <= info.iterations + 2).all() and not scaled.fallbacks


@every_preconditioner
@pytest.mark.parametrize("patterns", ["one pattern", "different patterns"])
def test_a_bad_member_of_a_batch_is_flagged_and_the_others_are_solved(name, patterns, device):
    members = [poisson(16), poisson(16) * np.nan, -sp.kronsum(tridiagonal(8), tridiagonal(32)), 0 * poisson(16)]
    dense = torch.tensor(np.stack([member.toarray() for member in members]), device=device)
    A, b = tsolve.as_sparse(dense if patterns == "one pattern" else dense.to_sparse()), random_like(dense, 256)
    x, info = tsolve.solve_ex(A, b, method="cg", preconditioner=BUILT_IN[name])
    assert info.status.tolist() == [0, 9, 0, 8] and info.iterations.max() < 60
    for member in (0, 2):  # After torch.set_num_threads, MKL's LU of a batch can be wrong.
        assert_near(x[member], torch.linalg.solve(dense[member], b))


@every_preconditioner
def test_a_singular_system_is_solved_or_named(name, device):
    A = sparse(graph_laplacian(24, True), device=device)
    b = random_like(A, 576)
    with pytest.raises(tsolve.SolveError, match="singular"):
        tsolve.solve(A, b + 1, method="cg", preconditioner=BUILT_IN[name])
    b -= b.mean()
    x = tsolve.solve(A, b, method="cg", preconditioner=BUILT_IN[name])
    assert relative_residual(A, x, b) <= 1e-8 and x.abs().max() < 1e3


@every_preconditioner
@pytest.mark.parametrize("mode", ["hessian", "vmap over values", "vectorised hessian"])
def test_transforms(name, mode, device):
    ours, theirs, theta, b = modes.twins("bicgstab", torch.float64, device, preconditioner=BUILT_IN[name])
    differentiate = (modes.ANY_DTYPE | modes.REAL_ONLY)[mode]
    modes.assert_trees_close(differentiate(ours, theta, b), differentiate(theirs, theta, b))


@pytest.mark.parametrize("name", ["ic0", "amg", "block jacobi"])
def test_a_full_graph_uses_it(name, device):
    A = diffusion(16, torch.float64, device, hermitian=True)
    b, vectors = random_like(A, 256), 1 + torch.rand(256, 2, device=device)

    def solve(values):
        options = {"ic0": "ic0", "amg": tsolve.AMG(vectors, 2), "block jacobi": tsolve.BlockJacobi(8)}
        return tsolve.solve_ex(A.with_values(values), b, preconditioner=options[name])

    values = A.values.clone().requires_grad_()
    (x, info), (expected, eager) = torch.compile(solve, fullgraph=True, backend="aot_eager")(values), solve(values)
    assert_near(*(torch.autograd.grad(y.sum(), values)[0] for y in (x, expected)), 1e-12)
    assert info.preconditioner == name and info.iterations == eager.iterations


@every_preconditioner
def test_a_solver_sets_up_once_and_can_be_copied(name, device, set_ups):
    A = diffusion(16, torch.float64, device, hermitian=False)
    solver, b = tsolve.Solver(A, preconditioner=BUILT_IN[name]), random_like(A, 256).requires_grad_()
    with torch.inference_mode():
        first = solver.solve(b)
    solver.solve(b).sum().backward()
    assert len(set_ups) == 1 and torch.equal(solver.solve(b), first)
    assert copy.deepcopy(solver).solve_ex(b)[1].preconditioner == name


@every_backend()
@every_preconditioner
def test_another_library_uses_it_or_refuses_it(backend, device, name):
    A = diffusion(16, torch.float64, device, hermitian=True)
    A, b = A.with_values(torch.stack((A.values, 2 * A.values.abs()))), random_like(A, 256)
    options = {"method": "cg", "preconditioner": BUILT_IN[name]}
    if backend == "jax":
        with pytest.raises(ValueError, match=r"takes no (BlockJacobi preconditioner|preconditioner='(amg|ic0|ilu0)')"):
            tsolve.solve(A, b, backend=backend, **options)
    else:
        (_, info), (_, native) = tsolve.solve_ex(A, b, backend=backend, **options), tsolve.solve_ex(A, b, **options)
        assert info.converged.all() and (info.iterations - native.iterations).abs().max() <= 1


def test_malformed_options_are_refused():
    A, b = sparse(poisson(3)), torch.ones(9, dtype=torch.float64)
    operator = tsolve.LinearOperator(lambda x: x, (9, 9))
    for error, message, call in [
        (ValueError, "block_size must be at least 1", lambda: tsolve.BlockJacobi(0)),
        (TypeError, "block_size must be an integer", lambda: tsolve.AMG(block_size=2.0)),
        (TypeError, "must be a dense torch tensor", lambda: tsolve.AMG(np.ones(9))),
        (ValueError, r"shape \(n,\) or \(n, m\)", lambda: tsolve.AMG(torch.ones(9, 0))),
        (TypeError, "not the class AMG", lambda: tsolve.solve(A, b, preconditioner=tsolve.AMG)),
        (ValueError, "does not divide the 9", lambda: tsolve.solve(A, b, preconditioner=tsolve.AMG(block_size=2))),
        (ValueError, "does not fit the 9", lambda: tsolve.solve(A, b, preconditioner=tsolve.AMG(b[1:]))),
        (TypeError, "but A is real", lambda: tsolve.solve(A, b, preconditioner=tsolve.AMG(1j * b))),
        (ValueError, "non-finite", lambda: tsolve.solve(A, b, preconditioner=tsolve.AMG(b / 0))),
        (ValueError, "'ilu0' needs the matrix's entries", lambda: tsolve.solve(operator, b, preconditioner="ilu0")),
        (ValueError, "takes no preconditioner", lambda: tsolve.solve(A, b, method="direct", preconditioner="amg")),
    ]:
        with pytest.raises(error, match=message):
            call()
