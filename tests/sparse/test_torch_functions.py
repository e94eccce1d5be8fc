"""torch's functions on a SparseMatrix, and right-hand sides that are not dense tensors."""

import functools
import operator

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from dense_twins import assert_as_dense, matrices
from hypothesis import given
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import assert_near, suited_to
from scattered import scattered

import tsolve


def shifted(A):
    """Well conditioned, with a positive determinant."""
    return A + tsolve.diags(torch.full(A.shape[-1:], 20, dtype=A.dtype, device=A.device))


def assert_solved(actual, expected):
    """The CPU factors such small systems. A GPU iterates, which bounds the norm of the error and not each element."""
    if actual.is_cuda:
        assert_near(actual, expected, 1e-7)
    else:
        assert_trees_close(actual, expected)


@given(matrices(), st.data())
def test_matmul(A, data):
    *batch, m, n = A.shape
    X = torch.randn(data.draw(st.sampled_from([(n,), (n, 2), (*batch, n, 3)])), dtype=A.dtype)
    for function in (torch.matmul, torch.linalg.matmul):
        assert_as_dense(function, function, A, X)
        assert_as_dense(function, function, torch.randn(2, m, dtype=A.dtype), A)
    assert isinstance(assert_as_dense(*[lambda A: torch.matmul(A, other=A.mH)] * 2, A), tsolve.SparseMatrix)


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize(("outer", "batch", "side"), [((), (), (4, 4)), ((4,), (), (4, 4)), ((), (2,), (2, 4, 4))])
def test_solves(outer, batch, side, left, device):
    A = shifted(scattered((*batch, 4, 4), outer, torch.complex128, device)[0])
    B = torch.randn(side, dtype=A.dtype).to(device)
    for upper, unit in [(True, False), (False, True)]:
        solve = functools.partial(torch.linalg.solve_triangular, upper=upper, left=left, unitriangular=unit)
        assert_as_dense(solve, solve, A, B)
    if left or not outer:  # torch refuses a B that might be a batch of vectors.
        assert_as_dense(*[functools.partial(torch.linalg.solve, left=left)] * 2, A, B, assert_close=assert_solved)


def test_determinants_and_the_other_functions(device):
    A = shifted(scattered((4, 4), device=device)[0])
    x = torch.randn(4, 2, dtype=A.dtype).to(device)
    for function in (
        torch.logdet,
        lambda A: torch.slogdet(A).logabsdet * torch.linalg.slogdet(-A[1:, 1:]).sign,
        lambda A: torch.linalg.solve(A=A, B=x[:, 0]),
        lambda A: torch.mm(A, x) + torch.mv(A, x[:, 0])[:, None] + torch.bmm(A[None], x[None]),
        lambda A: torch.sum(torch.abs(torch.tril(A, diagonal=1)), dim=0),
        lambda A: torch.block_diag(torch.triu(torch.clone(A)), torch.conj(A), torch.detach(A)),
    ):
        assert_as_dense(function, function, A)


def test_a_tensor_on_the_left_of_an_operator_still_gives_way():
    (A, a), (_, b) = scattered((4, 4)), scattered((4, 4))
    for operation in (operator.add, operator.sub, operator.mul, operator.matmul):
        assert_trees_close(operation(b, A).to_dense(), operation(b, a))
    with pytest.raises(TypeError, match=r"is torch\.float64 but the dense operand is torch\.float32"):
        b.float() @ A


def test_compiled_operators_keep_their_operands_in_order():
    def function(A, x):
        return A @ x + 2 * (x @ A) + (A - x).to_dense() + (A / x.exp()).to_dense()

    torch.compiler.reset()
    A, x = scattered((4, 4))[0], torch.randn(4, 4, dtype=torch.float64)
    assert_as_dense(torch.compile(function, backend="aot_eager"), function, A, x)


def test_torch_s_functions_compile(device):
    def function(A, b):
        return torch.matmul(A, torch.linalg.solve(A.T, b)) * torch.logdet(A)

    torch.compiler.reset()
    A = shifted(scattered((4, 4), device=device)[0])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_as_dense(compiled, function, A, A.values[:4].clone(), assert_close=assert_solved)


SOLVES = {
    "solve": tsolve.solve,
    "solve_ex": lambda A, b: tsolve.solve_ex(A, b)[0],
    "Solver": lambda A, b: tsolve.Solver(A).solve(b),
    "solve_triangular": functools.partial(tsolve.solve_triangular, upper=False),
    "lstsq": tsolve.lstsq,
    "dirichlet": lambda A, b: tsolve.dirichlet(A, b, [0], 2.0)[1],
    "operator": lambda A, b: tsolve.solve(
        tsolve.LinearOperator(lambda x, v: A.with_values(v) @ x, A.shape, A.values), b
    ),
}


@pytest.mark.parametrize("name", SOLVES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_b_may_be_an_array_a_list_or_sparse(name, dtype, device):
    A, solve = suited_to("auto", 5, dtype, device), SOLVES[name]
    for array in (np.array([0.1, 0, 2, 0, -1]), np.array([[1, 0], [0, 0], [2, 0], [0, 3], [0, 1]])):
        b, frozen = torch.tensor(array, dtype=dtype, device=device), array[::-1].astype(">f8")[::-1]
        frozen.flags.writeable = False
        forms = [array, frozen, array.tolist(), sp.coo_array(array), b.to_sparse()]
        forms += [tsolve.as_sparse(b), b.to_sparse_csr(), sp.csc_matrix(array)] if b.ndim == 2 else [tuple(array)]
        for form in forms:
            torch.testing.assert_close(solve(A, form), solve(A, b), rtol=0, atol=0)


def test_a_complex_array_a_guess_and_an_operator_without_params():
    A = suited_to("auto", 3, torch.float32)
    x = tsolve.solve(A, [1j, 0, 1])
    torch.testing.assert_close(x, torch.linalg.solve(A.to_dense().cfloat(), torch.tensor([1j, 0, 1])))
    assert tsolve.solve_ex(A, [1j, 0, 1], x0=x.numpy(), method="gmres", rtol=1e-4)[1].iterations == 0
    doubling = tsolve.LinearOperator(lambda x: 2 * x, (2, 2))
    assert [tsolve.solve(doubling, b).dtype for b in (np.ones(2), [1.0, 1])] == [torch.float64, torch.float32]


def test_a_sparse_b_gets_its_gradient(device):
    A, B = shifted(scattered((4, 4), device=device)[0]), scattered((2, 4, 3), device=device)[0]
    assert_as_dense(functools.partial(tsolve.solve, rtol=1e-13), torch.linalg.solve, A, B)


def test_a_tensor_is_not_multiplied_in_place_but_a_scalar_still_scales():
    A, tensor, scalar = tsolve.eye(3), torch.ones(3, 3), torch.tensor(2.0)
    with pytest.raises(ValueError, match="in place"):
        tensor *= A
    scalar *= A
    assert torch.equal(scalar.to_dense(), 2 * torch.eye(3))


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (np.full(3, 1e-50), "outside the range"),
        ([[1, 1e-50]] * 3, "outside the range"),
        ([1, 1, 1e50], "outside the range"),
        (np.ma.array([1.0, 2, 3], mask=[0, 1, 0]), "masked"),
    ],
)
def test_a_b_that_its_conversion_would_change_is_refused(b, words):
    with pytest.raises(ValueError, match=words):
        tsolve.solve(tsolve.eye(3), b)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", [torch.matmul, lambda A, x: x @ A, lambda A, x: A @ x, tsolve.solve])
def test_jit_trace_is_refused(use):
    A, x = tsolve.eye(3), torch.ones(3)
    use(A, x), use(A, x)
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(lambda x: use(A, x), x)
