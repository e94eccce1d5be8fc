"""lstsq against dense torch and SciPy, and its contract."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from migrated import as_layout, layouts
from migrated import assert_as_dense as assert_sparse_gradient
from problems import DTYPES, assert_near, default_rtol, random_like
from rectangular import assert_as_dense, dense_lstsq, full_rank, shapes, with_gradients, with_singular_values
from watching import Operations

import tsolve
from tsolve import PrecisionWarning, SolveError, lstsq

pytestmark = pytest.mark.usefixtures("both_kinds_of_steps")

# Operations that launch nothing. The products are not torch's.
FREE = {"alias", "detach", "new_empty", "permute", "select", "slice", "squeeze", "transpose", "unsqueeze", "view"}


def by_pseudoinverse(A, b):
    return torch.linalg.pinv(A) @ b


def relative_error(x, expected):
    return float(((x - expected).norm(dim=0) / expected.norm(dim=0)).max())


def graded(condition, height=30, width=12, dtype=torch.float64):
    values = torch.logspace(0, -np.log10(condition), min(height, width), dtype=torch.float64)
    return with_singular_values(values, height, width, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(14, 6), (6, 14), (7, 7)])
@pytest.mark.parametrize("damp", [(), (0.7,)], ids=["plain", "damped"])
def test_the_result_and_its_gradients(dtype, shape, damp, device):
    A = full_rank(*shape, dtype=dtype, device=device)
    damp = map(A.real.new_tensor, damp)
    assert_as_dense(A, random_like(A, shape[0], 3), *damp, tolerance=2 * default_rtol(dtype))


@pytest.mark.parametrize("name", ["well1850", "illc1850"])
def test_the_harwell_boeing_problems(name, data, device):
    A = tsolve.io.read(data / "matrices" / f"{name}.mtx.gz", device=device)

    def by_qr(A, b):
        Q, R = torch.linalg.qr(A)
        return torch.linalg.solve_triangular(R, Q.mH @ b, upper=True)

    assert_as_dense(A, random_like(A, 1850, 1), reference=by_qr, tolerance=1e-10)


def test_single_precision_is_not_limited_by_the_square_of_the_condition_number(device):
    A = graded(1e4).to(device, torch.float32)
    assert_as_dense(A, random_like(A, 30), reference=by_pseudoinverse, tolerance=1e-5)


@given(
    height=st.integers(1, 12),
    width=st.integers(1, 12),
    lost=st.integers(0, 3),
    decades=st.integers(0, 4),
    dtype=st.sampled_from([torch.float64, torch.complex128]),
    damp=st.sampled_from([0.0, 0.0, 1e-3, 1.0, 1e3]),
    rtol=st.sampled_from([1e-4, 1e-8]),
    seed=st.integers(0, 2**16),
)
def test_the_error_is_within_the_tolerance_for_any_shape_and_rank(
    height, width, lost, decades, dtype, damp, rtol, seed
):
    torch.manual_seed(seed)
    rank = max(1, min(height, width) - lost)
    A = with_singular_values(torch.logspace(0, -decades, rank), height, width, dtype)
    b = torch.randn(height, 2, dtype=dtype)
    U, S, Vh = torch.linalg.svd(A)
    expected = (Vh[:rank].mH * (S / (S**2 + damp**2))[:rank]) @ U[:, :rank].mH @ b
    assert relative_error(lstsq(A, b, damp=damp, rtol=rtol), expected) <= rtol


def test_a_singular_value_far_below_the_others_is_found(device):
    A = full_rank(200, 40, device=device)
    A[:, 0] *= 1e-6
    x = random_like(A, 40)
    assert relative_error(lstsq(A, A @ x), x) < 1e-8


@shapes
@pytest.mark.parametrize("steps", [1, 3, 5])
def test_a_fixed_budget_gives_scipys_iterate(shape, steps, device):
    A, damp = full_rank(*shape, dtype=torch.complex128), 0.5 * (shape[0] > shape[1])
    b = random_like(A, shape[0])
    expected = scipy.sparse.linalg.lsmr(A.numpy(), b.numpy(), damp, atol=0, btol=0, conlim=0, maxiter=steps)[0]
    x = lstsq(A.to(device), b.to(device), damp=damp, rtol=0, max_iterations=steps)
    assert_near(x.cpu(), torch.from_numpy(expected), 1e-12)


def test_a_generous_budget_does_not_spoil_a_rank_deficient_solve(device):
    A = with_singular_values(torch.linspace(1, 2, 5), 20, 10).to(device)
    b = random_like(A, 20)
    assert_near(lstsq(A, b, rtol=0, max_iterations=500), by_pseudoinverse(A, b), 1e-12)


@shapes
def test_a_rank_deficient_matrix_has_a_gradient_for_b_but_not_for_itself(shape, device):
    A = with_singular_values(torch.linspace(1, 2, 4), *shape).to(device)
    b = random_like(A, shape[0])
    torch.testing.assert_close(with_gradients(lambda b: lstsq(A, b), b), with_gradients(torch.linalg.pinv(A).matmul, b))
    # The second loss does not see the null space, so its adjoint system has a solution.
    for loss in (torch.sum, torch.norm):
        with pytest.raises(SolveError, match=r"adjoint solve failed: A is rank-deficient.*damp"):
            loss(lstsq(A.clone().requires_grad_(), b)).backward()
    with pytest.raises(SolveError, match="tangent solve failed: A is rank-deficient"):
        torch.func.jvp(lambda A: lstsq(A, b), (A,), (A,))
    assert_as_dense(A, b, A.new_tensor(0.1))


@shapes
def test_a_row_or_column_without_entries_is_no_obstacle_to_the_gradient(shape, device):
    A = full_rank(*shape, device=device)
    A[2], A[:, 4] = 0, 0
    A[-1, 2], A[4, -1] = 1, 1
    assert_as_dense(A, random_like(A, shape[0]), reference=by_pseudoinverse)


@shapes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [1e-30, 1e30])
@pytest.mark.parametrize("matrix_free", [False, True])
def test_scale_does_not_matter(shape, dtype, factor, matrix_free, device):
    A = full_rank(*shape, dtype=dtype, device=device)
    b = random_like(A, shape[0])

    def scaled(of_A, of_b, of_loss):
        def function(A, b):
            A = tsolve.LinearOperator(lambda x, M: M @ x, shape, (A * of_A,)) if matrix_free else A * of_A
            return lstsq(A, b * of_b, damp=0.5 * of_A) * of_loss

        return [result / (of_b * of_loss / of_A) for result in with_gradients(function, A, b)]

    expected = with_gradients(lambda A, b: dense_lstsq(A, b, 0.5), A, b)
    for factors in [(factor, factor, 1), (1, factor, 1), (1, 1, factor), (factor, 1, factor)]:
        for actual, wanted in zip(scaled(*factors), expected, strict=True):
            assert_near(actual, wanted, 10 * default_rtol(dtype))


@shapes
@pytest.mark.parametrize("patterns", ["shared", "different", "both"])
def test_batches_broadcast_and_each_matrix_may_have_its_own_damp(shape, patterns, device):
    A = full_rank(2, 3, *shape, device=device)
    if patterns == "both":
        A = tsolve.as_sparse(A[0].to_sparse())
        A = A.with_values(torch.stack((A.values, 2 * A.values + 0.1)))
    A = A.to_sparse() if patterns == "different" else A
    assert_as_dense(A, random_like(A, 4, 1, 3, shape[0], 2), torch.tensor([0.0, 0.5, 2], dtype=A.dtype, device=device))
    b = random_like(A, 2, 3, shape[0])
    assert_near(lstsq(A, b), dense_lstsq(A.to_dense(), b[..., None])[..., 0])


@layouts
@shapes
def test_a_torch_sparse_tensor_gets_a_sparse_gradient(layout, shape, device):
    A = full_rank(*shape, device=device)
    assert_sparse_gradient(lstsq, as_layout(A, layout, torch.int32), random_like(A, shape[0]), dense_lstsq, 1e-8)


def test_a_scipy_matrix_with_a_complex_b():
    A, b = full_rank(14, 6), torch.randn(14, dtype=torch.complex128)
    assert_near(lstsq(scipy.sparse.csc_array(A.numpy()), b), dense_lstsq(A.to(b.dtype), b))
    assert_as_dense(A, b.conj(), A.new_tensor(0.3))


def test_columns_stop_on_their_own(device):
    A = graded(1e3).to(device)
    easy, hard = torch.linalg.svd(A).U[:, 0], random_like(A, 30)
    with pytest.raises(SolveError, match=r"column 2: it reached the iteration limit.*10 iterations") as caught:
        lstsq(A, torch.stack((easy, 0 * easy, hard), 1), max_iterations=10)
    error = caught.value
    assert error.info.status.tolist() == [0, 0, 3] and error.info.iterations.tolist() == [1, 0, 10]
    assert_near(error.x[:, :2], by_pseudoinverse(A, torch.stack((easy, 0 * easy), 1)))


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 0, 2), (3, 2, 0), (3, 2, 2), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("damp", [0.0, 1.0])
def test_nothing_to_solve_gives_zeros(shape, damp, device):
    A = tsolve.as_sparse(torch.zeros(shape[:2], device=device))
    b = torch.ones(shape[0], shape[2], device=device)
    x, *gradients = with_gradients(lambda values, b: lstsq(A.with_values(values), b, damp=damp), A.values, b)
    assert x.shape == shape[1:] and not any(tensor.any() for tensor in (x, *gradients))


def test_a_b_that_is_orthogonal_to_the_range(device):
    A = full_rank(14, 6, device=device)
    b = random_like(A, 14)
    assert lstsq(A, b - A @ dense_lstsq(A, b)).norm() < 1e-14


def test_the_rounding_floor_warns_and_beyond_it_is_an_error(device):
    A = graded(1e10).to(device)
    b = random_like(A, 30)
    with pytest.warns(PrecisionWarning) as caught:
        assert relative_error(lstsq(A, b), by_pseudoinverse(A, b)) < 1e-4
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(SolveError, match="too ill-conditioned"):
        lstsq(graded(1e13).to(device), b)


def test_the_adjoint_is_checked_and_named(device):
    A = graded(1e3).to(device)
    x = lstsq(A, torch.linalg.svd(A).U[:, 0].requires_grad_(), max_iterations=5)
    with pytest.raises(SolveError, match="the adjoint solve failed: it reached the iteration limit"):
        x.sum().backward(retain_graph=True)
    with pytest.raises(SolveError, match=r"the incoming gradient has a non-finite value .* in row 0"):
        x.backward(torch.full_like(x, torch.inf))


@shapes
@pytest.mark.parametrize("culprit", ["A", "b", "damp"])
def test_a_nan_is_traced_to_its_place(shape, culprit, device):
    A = full_rank(2, *shape, device=device)
    operands = {"A": A, "b": random_like(A, 2, shape[0], 2), "damp": A.new_ones(2)}
    operands[culprit][(1, 4, 1)[: operands[culprit].ndim]] = torch.nan
    place = {"A": "column 0 .*: A is non-finite .* in row 4", "b": "column 1: b has .* in row 4", "damp": ".*: damp is"}
    with pytest.raises(SolveError, match=f"system 1, {place[culprit]}") as caught:
        lstsq(**operands)
    assert caught.value.x[1, :, 1].isnan().all()
    assert_near(caught.value.x[0], dense_lstsq(A[0], operands["b"][0], 1.0))


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_a_solution_that_the_dtype_cannot_hold(factor, device):
    A = full_rank(14, 6, dtype=torch.float32, device=device)
    with pytest.raises(SolveError, match="outside the range"):
        lstsq(A / factor, random_like(A, 14) * factor)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"b": torch.ones(2)}, ValueError, "does not fit"),
        ({"b": torch.ones(3).double()}, TypeError, "precision"),
        ({"b": "123"}, TypeError, "b must be"),
        ({"damp": -1}, ValueError, "damp"),
        ({"damp": float("nan")}, ValueError, "damp"),
        ({"damp": 1j}, TypeError, "damp"),
        ({"damp": torch.tensor(1j)}, TypeError, "damp"),
        ({"damp": torch.ones(2)}, ValueError, "damp"),
        ({"rtol": -1.0}, ValueError, "rtol"),
        ({"max_iterations": 2.5}, TypeError, "max_iterations"),
        ({"max_iterations": 0}, SolveError, "iteration limit"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        lstsq(**{"A": torch.eye(3, 2), "b": torch.ones(3), **arguments})


def test_inputs_are_left_alone_and_the_bits_repeat(device):
    A = tsolve.as_sparse(full_rank(14, 6, device=device))
    b = random_like(A, 14)
    before = A.values.clone(), b.clone()
    assert torch.equal(lstsq(A, b), lstsq(A, b))
    assert torch.equal(A.values, before[0]) and torch.equal(b, before[1])
    values = A.values.requires_grad_() * 1
    x = lstsq(A.with_values(values), b)
    values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_steps_save_nothing_for_backward_and_take_few_operations():
    A = graded(1e6, 60, 40).requires_grad_()
    b = random_like(A, 60)

    def cost(steps):
        saved = []
        with Operations() as operations, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            lstsq(A, b, rtol=0, max_iterations=steps)
        return np.array([sum(map(torch.numel, saved)), sum(name not in FREE for name in operations.names)])

    cost(1)
    # Nine a step, and less than one more for the work that eight steps share.
    assert (cost(96) - cost(16) <= [0, 10 * 80]).all()


def differences(x, weights):
    return weights * torch.cat((x.diff(), x[:3], x[-2:]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide", [False, True])
def test_a_rectangular_operator(dtype, wide, device):
    weights = (2 + 0.3 * torch.randn(10, dtype=dtype)).to(device)
    D = torch.stack([differences(unit, 1) for unit in torch.eye(6, dtype=dtype, device=device)], 1)
    functions = differences, lambda y, weights: D.mH @ (weights.conj() * y)
    shape, matvec, rmatvec = ((6, 10), *functions[::-1]) if wide else ((10, 6), functions[0], None)

    def ours(weights, b, damp):
        return lstsq(tsolve.LinearOperator(matvec, shape, (weights,), rmatvec=rmatvec), b, damp=damp)

    def theirs(weights, b, damp):
        double = torch.promote_types(dtype, torch.float64)
        A = (weights[:, None] * D).to(double)
        return dense_lstsq(A.mH if wide else A, b.to(double), damp).to(dtype)

    inputs = weights, random_like(D, shape[0], 2), D.real.new_tensor(1.5)
    for actual, expected in zip(with_gradients(ours, *inputs), with_gradients(theirs, *inputs), strict=True):
        assert_near(actual, expected, 2 * default_rtol(dtype))


def test_an_operators_mistakes_are_caught():
    A, b = full_rank(14, 6), torch.randn(14, dtype=torch.float64, requires_grad=True)
    with pytest.raises(ValueError, match=r"adjoint is wrong.*rmatvec"):
        lstsq(tsolve.LinearOperator(A.matmul, A.shape, rmatvec=(2 * A.T).matmul), b)
    with pytest.raises(ValueError, match=r"rmatvec must return shape \(6,\)"):
        lstsq(tsolve.LinearOperator(A.matmul, A.shape, rmatvec=lambda y: y), b)
    with pytest.raises(SolveError, match="A is non-finite"):
        lstsq(tsolve.LinearOperator((A / 0).matmul, A.shape), b)
    x = lstsq(tsolve.LinearOperator(A.matmul, A.shape, rmatvec=A.T.matmul), b)
    A *= 2
    with pytest.raises(RuntimeError, match="has changed since the solve"):
        x.sum().backward()
