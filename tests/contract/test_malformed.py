"""Malformed input gets a ValueError or TypeError that names the offender."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import tensor

import tsolve
from tsolve import GMRES, LinearOperator, Pattern, SparseMatrix

ROWS, COLS, VALUES, B = tensor([0, 0, 1]), tensor([0, 1, 1]), tensor([2.0, 1, 4]), torch.ones(2)
A = SparseMatrix.from_coo(ROWS, COLS, VALUES, (2, 2))
IDENTITY = LinearOperator(lambda x: x, (2, 2))


def csr(crow, cols=COLS):
    return SparseMatrix.from_csr(tensor(crow), cols, VALUES, (2, 2))


def torch_csr(crow, cols):
    return torch.sparse_csr_tensor(tensor(crow), tensor(cols), VALUES, (2, 2), check_invariants=False)


def torch_batch(crow, cols):
    """A sound member, and then this one."""
    indices = tensor([[0, 2, 3], crow]), tensor([[0, 1, 1], cols])
    return tsolve.as_sparse(torch.sparse_csr_tensor(*indices, VALUES.repeat(2, 1), (2, 2, 2), check_invariants=False))


def torch_coo_batch(members, rows):
    indices = tensor([members, rows, COLS.tolist()])
    return tsolve.as_sparse(torch.sparse_coo_tensor(indices, VALUES, (2, 2, 2), check_invariants=False))


def solve_with(**options):
    return lambda: tsolve.solve(A, B, **options)


VALUE_ERRORS = {
    r"rows\[2\] is -1, which is negative": lambda: Pattern(tensor([0, 0, -1]), COLS, (2, 2)),
    r"cols\[1\] is 2, which is out of range": lambda: Pattern(ROWS, tensor([0, 2, 1]), (2, 2)),
    r"cols\[0\] is 4294967296": lambda: SparseMatrix.from_coo(ROWS, tensor([2**32, 1, 1]), VALUES, (2, 2)),
    r"cols\[1\] is -5": lambda: tsolve.solve(torch_csr([0, 2, 3], [0, -5, 1]), B),
    r"cols\[2\] is 7": lambda: tsolve.as_sparse(sp.csr_array((np.ones(3), [0, 1, 7], [0, 2, 3]), shape=(2, 2))),
    "crow falls from 4 to 3": lambda: csr([0, 4, 3]),
    "crow must end at the number of entries, 3, got 2": lambda: csr([0, 1, 2]),
    "crow must end at": lambda: tsolve.matmul(torch_csr([0, 2, 9], [0, 1, 1]), B),
    r"cols\[1, 2\] is 2, which is out of range": lambda: torch_batch([0, 2, 3], [0, 1, 2]),
    r"crow\[1\] falls from 4 to 3 at crow\[1\]\[2\]": lambda: torch_batch([0, 4, 3], [0, 1, 1]),
    r"crow\[1\] must end at the number of entries, 3, got 2": lambda: torch_batch([0, 1, 2], [0, 1, 1]),
    r"indices\[0\]\[1\] is 2, which is out of range": lambda: torch_coo_batch([0, 2, 1], [0, 0, 1]),
    r"rows\[0\] is 2, which is out of range": lambda: torch_coo_batch([0, 1, 1], [2, 0, 1]),
    r"members\[1\] is 1, which is out of range": lambda: Pattern(ROWS, COLS, (1, 2, 2), COLS),
    "members has 2 entries but cols has 3": lambda: Pattern(ROWS, COLS, (2, 2, 2), COLS[:2]),
    r"with members, shape must be \(\*batch": lambda: Pattern(ROWS, COLS, (2, 2), COLS),
    "crow must start at 0": lambda: csr([1, 2, 3]),
    "crow must hold 3 pointers": lambda: csr([0, 3]),
    "rows has 3 entries but cols has 2": lambda: Pattern(ROWS, COLS[:2], (2, 2)),
    "rows must have one dimension": lambda: Pattern(ROWS[None], COLS, (2, 2)),
    "unless `members` is given": lambda: Pattern(ROWS, COLS, (2, 2, 2)),
    "shape must be": lambda: Pattern(ROWS, COLS, (2, -2)),
    "pattern has 3 entries": lambda: A.with_values(VALUES[:2]),
    "values is on meta": lambda: A.with_values(VALUES.to("meta")),
    "A must be square": lambda: tsolve.solve(SparseMatrix.from_coo(ROWS, COLS, VALUES, (2, 3)), B),
    r"b of shape \(3,\) does not fit": lambda: tsolve.solve(A, torch.ones(3)),
    "b must have at least one dimension": lambda: tsolve.solve(A, tensor(1.0)),
    "do not broadcast": lambda: tsolve.solve(A.with_values(VALUES.expand(3, 3)), torch.ones(4, 2, 1)),
    "A is on cpu but b is on meta": lambda: tsolve.solve(A, B.to("meta")),
    r"x0 of shape \(3,\)": solve_with(x0=torch.ones(3)),
    r"x0 of shape \(2,\)": lambda: tsolve.solve(A, torch.ones(2, 2), x0=B),
    "unknown method 'lu'.*'bicgstab'": solve_with(method="lu"),
    "unknown preconditioner 'diagonal'": solve_with(preconditioner="diagonal"),
    "unknown backend 'petsc'": solve_with(backend="petsc"),
    "unknown backend 'mkl'": lambda: tsolve.matmul(A, B, backend="mkl"),
    "rtol must be finite": solve_with(rtol=float("nan")),
    "atol must be finite and not negative": solve_with(atol=-1),
    "max_iterations must be at least 0": solve_with(max_iterations=-1),
    "restart must be at least 1": lambda: GMRES(restart=0),
    "'direct' takes no preconditioner": solve_with(method="direct", preconditioner="jacobi"),
    "'direct' takes no max_iterations": solve_with(method="direct", max_iterations=3),
    "callable method takes no preconditioner": solve_with(method=lambda A, b: b, preconditioner=lambda r: r),
    "'direct' needs the matrix's entries": lambda: tsolve.solve(IDENTITY, B, method="direct"),
    "'jacobi' needs the matrix's entries": lambda: tsolve.solve(IDENTITY, B, preconditioner="jacobi"),
    r"preconditioner must return shape \(2,\)": solve_with(preconditioner=lambda r: r[:, None]),
    r"method must return shape \(2,\)": solve_with(method=lambda A, b: b[:1]),
    r"matvec must return shape \(2,\)": lambda: tsolve.solve(LinearOperator(lambda x: x.sum(), (2, 2)), B),
    "cannot multiply shapes": lambda: A @ torch.ones(3, 2),
    "does not fit a pattern": lambda: tsolve.sampled_matmul(A.pattern, torch.ones(2, 3), torch.ones(2, 3)),
    r"cannot multiply shapes \(2, 2\) and \(3, 3\)": lambda: A @ tsolve.eye(3),
    r"cannot add or subtract shapes \(2, 2\) and \(3, 3\)": lambda: A + tsolve.eye(3),
    r"\(2,\) and \(3,\), do not broadcast": lambda: tsolve.diags(torch.ones(2, 2)) - tsolve.diags(torch.ones(3, 2)),
    r"factor of shape \(3,\) does not broadcast.*to scale each member": lambda: VALUES * A,
    r"cannot multiply shapes \(2, 2\) and \(3, 3\) entry by entry": lambda: A * tsolve.eye(3),
    r"blocks\[0\]\[1\] has 3 rows, but blocks\[0\]\[0\] has 2": lambda: tsolve.block([[A, tsolve.eye(3)]]),
    r"blocks\[1\]\[0\] has 3 columns, but": lambda: tsolve.block([[A], [tsolve.eye(3)]]),
    r"the rows have \[2, 1\] blocks": lambda: tsolve.block([[A, A], [A]]),
    "block needs at least one matrix": lambda: tsolve.block([[None]]),
    "is a batch of shape.*use mT": lambda: A[None].T,
    "names a dimension twice": lambda: A.sum((0, -2)),
    "step must be positive": lambda: A[::-1],
    "the index is on meta": lambda: A[ROWS.to("meta")],
    "vmap cannot map over an index": lambda: torch.func.vmap(lambda rows: A[rows].values)(COLS.expand(2, 3)),
    "b must be rectangular": lambda: tsolve.solve(A, [[1, 2], [3]]),
    r"torch.mv does not take shapes \(2, 2\) and \(2, 2\)": lambda: torch.mv(A, torch.ones(2, 2)),
    "with left=False, B must have rows": lambda: torch.linalg.solve(A, B, left=False),
    "the matrix is on cpu but the factor is on meta": lambda: A / tensor(2.0, device="meta"),
    "n must not be negative": lambda: tsolve.eye(-1),
    "v must have at least one dimension": lambda: tsolve.diags(tensor(1.0)),
    "at least one matrix": tsolve.block_diag,
    "more positions than int64": lambda: sum(SparseMatrix(Pattern(ROWS, c, (4, 2**62)), VALUES) for c in (COLS, ROWS)),
    r"dofs\[1, 0\] is 3, which is out of range": lambda: Pattern.from_elements(tensor([[0, 1], [3, 2]]), 3),
    "dofs must have 2 dimensions": lambda: Pattern.from_elements(ROWS, 2),
    r"fixed\[1\] is -1, which is negative": lambda: tsolve.dirichlet(A, B, [0, -1]),
    r"fixed is a mask of shape \(3,\)": lambda: tsolve.dirichlet(A, B, ROWS.bool()),
    r"fixed is a mask of shape \(3, 2\)": lambda: tsolve.dirichlet(A, B, torch.ones(3, 2).bool()),
    "fixed is on meta": lambda: tsolve.dirichlet(A, B, ROWS.to("meta")),
    "a row for each of the 3 fixed unknowns, got 2": lambda: tsolve.dirichlet(A, B, ROWS, B),
    r"values of shape \(4, 3\) does not fit": lambda: tsolve.dirichlet(A, B, ROWS, torch.ones(4, 3)),
    r"b of shape \(3,\) does not fit A": lambda: tsolve.dirichlet(A, VALUES, ROWS),
    r"A must be square, got shape \(2, 3\)": lambda: tsolve.dirichlet(torch.ones(2, 3), B, ROWS),
    "at least two dimensions": lambda: tsolve.as_sparse(B),
    "dense dimensions": lambda: tsolve.as_sparse(torch.ones(2, 2, 2).to_sparse(2)),
    "vmap cannot map over": lambda: torch.func.vmap(lambda c: Pattern(ROWS, c, (2, 2)).rows)(COLS.expand(2, 3)),
}
TYPE_ERRORS = {
    "rows must be int32 or int64, got torch.float32": lambda: Pattern(ROWS.float(), COLS, (2, 2)),
    "crow must be int32 or int64": lambda: csr([0.0, 2, 3]),
    "shape must be two integers": lambda: Pattern(ROWS, COLS, (2.0, 2)),
    "values must be.*got torch.int64": lambda: A.with_values(ROWS),
    "pattern must be a tsolve.Pattern": lambda: SparseMatrix(A, VALUES),
    "A is torch.float32 but b is torch.float64": lambda: tsolve.solve(A, B.double()),
    "A is torch.float32 but b is torch.complex128": lambda: tsolve.solve(A, B.to(torch.complex128)),
    "A must be float32.*got torch.float16": lambda: tsolve.solve(A.to(torch.float16), B),
    "b must be a tensor, a NumPy array, a list or a sparse matrix, got float": lambda: tsolve.solve(A, 1.0),
    "b must hold numbers": lambda: tsolve.solve(A, ["1", "2"]),
    "b is a list of tensors": lambda: tsolve.solve(A, list(B)),
    "b must be float32.*got torch.bfloat16": lambda: tsolve.solve(A, B.bfloat16()),
    "x0 is torch.complex64 but the system is real": solve_with(x0=B.to(torch.complex64)),
    "left operand is torch.float32 but the right operand is torch.float64": lambda: A + A.to(torch.float64),
    r"matrices\[0\] is torch.float32 but matrices\[2\] is": lambda: tsolve.block_diag(A, A, A.to(torch.float64)),
    "the matrix is torch.float32 but the factor is torch.float64": lambda: A * tensor(2.0).double(),
    "factor must be a number or a dense torch tensor, got SparseMatrix": lambda: A / A,
    r"csr_matrix \* SparseMatrix is ambiguous": lambda: sp.csr_matrix(np.eye(2)) * A,
    "blocks must be a list of rows": lambda: tsolve.block([A, A]),
    r"blocks\[0\]\[0\] is torch.float32 but blocks\[1\]\[1\]": lambda: tsolve.block([[A, None], [A, A.double()]]),
    "A is torch.float32 but B is torch.float64": lambda: tsolve.kron(A, A.double()),
    "offset must be an integer, got list": lambda: tsolve.diags(B, [0, 1]),
    "dim must be an integer": lambda: A.sum(0.0),
    "not iterable": lambda: LinearOperator(lambda x, A: A @ x, (2, 2), A),
    "torch's exp takes no SparseMatrix: apply it to A.values": lambda: torch.exp(A),
    "torch's kron takes no SparseMatrix: use tsolve.kron": lambda: torch.kron(A, A),
    "torch's linalg_eigh takes no SparseMatrix: use tsolve.eigsh": lambda: torch.linalg.eigh(A),
    "got SparseParameter. Pass its .matrix": lambda: tsolve.as_sparse(tsolve.nn.SparseParameter(A)),
    "out= is not supported": lambda: torch.matmul(A, B, out=torch.empty(2)),
    "SciPy sparse matrix, got int": lambda: A + 1,
    "diagonal must be an integer, got float": lambda: A.tril(0.5),
    "n must be an integer": lambda: tsolve.eye(2.0),
    "dtype must be a floating-point": lambda: tsolve.eye(2, dtype=torch.int64),
    "fixed must be int32 or int64 indices or a boolean mask": lambda: tsolve.dirichlet(A, B, B),
    "b is torch.float32 but values is torch.float64": lambda: tsolve.dirichlet(A, B, ROWS, VALUES.double()),
    "the dense operand must be a dense torch tensor, got ndarray": lambda: A @ np.ones(2),
    "got list": lambda: tsolve.solve([[1.0]], B),
    "not the class GMRES": solve_with(method=GMRES),
    "unknown method None": solve_with(method=None),
    "max_iterations must be an integer": solve_with(max_iterations=2.5),
    "rtol must be a real number": solve_with(rtol="tight"),
    "preconditioner must return a tensor": solve_with(preconditioner=lambda r: r.numpy()),
    "matvec returned torch.float64": lambda: tsolve.solve(LinearOperator(lambda x: x.double(), (2, 2)), B),
    "params must be dense tensors": lambda: LinearOperator(lambda x, c: c * x, (2, 2), (2.0,)),
}
INDEX_ERRORS = {
    "index 2 is out of range for dimension -2, which has size 2": lambda: A[2],
    "index -3 is out of range for dimension -1": lambda: A[:, [0, -3]],
    "index 5 is out of range": lambda: A[[0, 5], [0, 0]],
    "too many indices": lambda: A[0, 0, 0],
    r"mask of shape \(3,\) does not fit": lambda: A[ROWS.bool()],
    r"shapes \(3,\), \(2,\) do not broadcast. For a submatrix": lambda: A[ROWS, ROWS[:2]],
    "an index must be.*float32": lambda: A[B],
    "an index must be.*got str": lambda: A["rows"],
    "an index must be.*got SparseMatrix": lambda: A[A],
    "nested list is ambiguous": lambda: A[[[0, 1], [1, 0]]],
    "dim must be from -2 to 1, got 2": lambda: A.sum(2),
}


@pytest.mark.parametrize("message", INDEX_ERRORS)
def test_a_bad_index_is_an_index_error_as_in_torch(message):
    with pytest.raises(IndexError, match=message):
        INDEX_ERRORS[message]()


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_the_offender_is_named(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.cuda
def test_bad_indices_and_mixed_devices_on_the_gpu():
    with pytest.raises(ValueError, match="out of range"):
        Pattern(ROWS.cuda(), COLS.cuda() + 5, (2, 2))
    with pytest.raises(ValueError, match="rows is on cuda:0 but cols is on cpu"):
        Pattern(ROWS.cuda(), COLS, (2, 2))
    with pytest.raises(ValueError, match="A is on cuda:0 but b is on cpu"):
        tsolve.solve(A.to("cuda"), B)
