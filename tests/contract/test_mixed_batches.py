"""Batches whose members have different patterns."""

import copy
import io

import pytest
import torch
from problems import DTYPES, assert_near, random_like
from scattered import scattered
from torch.autograd import gradcheck, gradgradcheck
from watching import Operations

import tsolve

COMPRESSED = ["csr", "csc", "bsr", "bsc"]


def torch_batch(layout, dtype=torch.float64, index_dtype=torch.int64, device="cpu"):
    """Of shape (2, 3, 4, 6), and its dense twin. Each member has three 2 × 2 blocks, in places of its own."""
    chosen = torch.rand(2, 3, 6).argsort().lt(3).view(2, 3, 2, 3)
    dense = torch.randn(2, 3, 4, 6, dtype=dtype) * chosen.repeat_interleave(2, 2).repeat_interleave(2, 3)
    if layout == "coo":
        return dense.to_sparse().to(device), dense.to(device)
    kind = getattr(torch, f"sparse_{layout}")
    A = dense.to_sparse(layout=kind, blocksize=(2, 2) if layout.startswith("b") else None)
    parts = [indices.to(device, index_dtype) for indices in indices_of(A)]
    return torch.sparse_compressed_tensor(*parts, A.values().to(device), A.shape, layout=kind), dense.to(device)


def indices_of(A):
    if A.layout == torch.sparse_coo:
        return [A._indices()]
    by_rows = A.layout in (torch.sparse_csr, torch.sparse_bsr)
    return [A.crow_indices(), A.col_indices()] if by_rows else [A.ccol_indices(), A.row_indices()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("layout", "index_dtype"), [("coo", torch.int64), *((n, d) for n in COMPRESSED for d in (torch.int32, torch.int64))]
)
def test_a_torch_batch_gets_its_gradient_in_its_own_layout(layout, index_dtype, dtype, device):
    A, dense = torch_batch(layout, dtype, index_dtype, device)
    converted, x, weights = tsolve.as_sparse(A), random_like(A, 3, 6, 2), random_like(A, 2, 3, 4, 2)
    assert converted.pattern.shape == A.shape and converted.values.shape == (72,)
    assert converted.pattern._structure.members == 6 and converted.pattern.rows.dtype == index_dtype
    y = tsolve.matmul(A.requires_grad_(), x)
    (gradient,) = torch.autograd.grad(y, A, weights)
    assert_near(y, dense @ x, 1e-5)
    assert gradient.layout == A.layout and indices_of(gradient)[0].dtype == index_dtype
    assert_near(gradient.cpu().to_dense(), ((weights @ x.mH) * (dense != 0)).cpu(), 1e-5)


def test_an_uncoalesced_batch_with_an_empty_member(device):
    indices = torch.tensor([[2, 0, 2, 2], [1, 0, 1, 0], [0, 1, 0, 0]], device=device)
    values = torch.tensor([1.0, 2, 3, 4], device=device, requires_grad=True)
    x = torch.tensor([10.0, 100], device=device)
    y = tsolve.matmul(torch.sparse_coo_tensor(indices, values, (3, 2, 2)), x)
    y.sum().backward()
    assert y.tolist() == [[200, 0], [0, 0], [40, 40]] and values.grad.tolist() == [10, 100, 10, 10]


@pytest.mark.parametrize(
    ("outer", "batch", "shape"),
    [
        ((), (3,), (5,)),
        ((), (3,), (3, 5, 2)),
        ((), (3,), (2, 1, 5, 2)),
        ((2,), (3,), (5, 2)),
        ((2, 1), (3, 1), (3, 1, 4, 5, 2)),
        ((), (1,), (4, 5, 2)),
        ((), (0,), (5, 2)),
        ((0,), (2,), (2, 5, 2)),
    ],
)
def test_products_broadcast_in_both_directions(outer, batch, shape, device):
    A, dense = scattered((*batch, 4, 5), outer, device=device)
    x = random_like(A, *shape)
    assert torch.equal(A.to_dense() != 0, dense != 0)
    assert_near(A @ x, dense @ x)
    left = x if x.ndim == 1 else x.mT
    assert_near(left @ A.mT, left @ dense.mT)
    if x.ndim > 1:
        u, stored = random_like(A, 4, 2), A.with_values(torch.ones(A.pattern.nnz).to(x)).to_dense()
        assert_near(tsolve.sampled_matmul(A.pattern, u, left).to_dense(), (u @ left) * stored)


def test_products_in_every_derivative_mode(device):
    A, _ = scattered((2, 1, 3, 4), dtype=torch.complex128, device=device)

    def function(values, x, u):
        return A.with_values(values).mH @ u, tsolve.sampled_matmul(A.pattern, u, x.mT).values

    inputs = tuple(random_like(A, *shape).requires_grad_() for shape in [(A.pattern.nnz,), (4, 2), (3, 3, 2)])
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_conversions(device):
    A, dense = scattered((2, 3, 4, 5), (2,), torch.complex128, device)
    assert A.shape == (2, 2, 3, 4, 5) and A.coalesce().pattern.nnz == (dense[0] != 0).sum() < A.pattern.nnz
    for same in (A, A.coalesce(), A.mT.coalesce().mT, A.to("cpu").to(device), A.to_torch(torch.sparse_coo)):
        assert_near(same.to_dense(), dense)
    assert_near(A.mH.to_dense(), dense.mH)
    with pytest.raises(ValueError, match=r"as many entries in each member.*sparse_coo"):
        A.to_torch()


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_equal_counts_export_to_a_compressed_layout(layout, device):
    source, dense = torch_batch("csr", index_dtype=torch.int32, device=device)
    A = tsolve.as_sparse(source)
    values = torch.stack((A.values, 2 * A.values)).requires_grad_()
    exported = A.with_values(values).to_torch(layout)
    assert indices_of(exported)[0].dtype == torch.int32
    assert torch.equal(exported.detach().cpu().to_dense(), torch.stack((dense, 2 * dense)).cpu())
    assert_near(torch.autograd.grad(tsolve.as_sparse(exported).values.square().sum(), values)[0], 2 * values)


def test_formats_without_batches_refuse(tmp_path):
    A, _ = scattered((2, 3, 3))
    with pytest.raises(ValueError, match="SciPy has no batches"):
        A.to_scipy()
    with pytest.raises(ValueError, match="a file holds one matrix"):
        tsolve.io.write(tmp_path / "batch.mtx", A)


def test_storing_and_copying(device):
    A = scattered((2, 3, 4, 5), (2,), device=device)[0].mT
    torch.save(A, file := io.BytesIO())
    assert b"tsolve._" not in file.getvalue()
    for B in (copy.deepcopy(A), torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert repr(B.pattern) == repr(A.pattern) and torch.equal(B.pattern.members, A.pattern.members)
        assert torch.equal(B.values, A.values) and torch.equal(B.to_dense(), A.to_dense())


def test_offsets_beyond_int32(device):
    size = 2**30 + 1
    last, members = (torch.tensor([index], dtype=torch.int32, device=device) for index in (size - 1, 3))
    pattern = tsolve.Pattern(last, last, (4, size, size), members)
    assert pattern._structure.rows.item() == 4 * size - 1
    assert torch.equal(pattern.cols, last) and pattern.cols.dtype == torch.int32 and pattern.members.item() == 3


def test_a_batch_is_not_mistaken_for_its_block_diagonal_matrix(device):
    batch = torch.tensor([[[1.0, 0], [0, 0]], [[0, 2], [0, 0]]], device=device)
    sources = batch, torch.block_diag(*batch), batch
    assert [tsolve.as_sparse(A.to_sparse()).pattern._structure.members for A in sources] == [2, 1, 2]


@pytest.mark.parametrize("layout", ["coo", *COMPRESSED])
@pytest.mark.parametrize("batched", [True, False])
def test_known_indices_cost_one_comparison_each_and_edits_are_seen(layout, batched, device):
    A, dense = torch_batch(layout, device=device)
    if not batched:
        blocks = (2, 2) if layout.startswith("b") else None
        A = dense[0, 0].cpu().to_sparse(layout=A.layout, blocksize=blocks).to(device)
    first = tsolve.as_sparse(A)
    with Operations() as operations:
        again = tsolve.as_sparse(A)
    assert again.pattern._structure.by_rows is first.pattern._structure.by_rows
    assert operations.names.count("equal") <= 2 * len(indices_of(A)) and not operations.analysis
    assert not {"aminmax", "any", "all", "nonzero"} & set(operations.names)
    indices_of(A)[-1].data[..., -1] = 9
    with pytest.raises(ValueError, match="is 9, which is out of range"):
        tsolve.as_sparse(A)


def test_a_full_graph(device):
    def function(A, x):
        pattern = tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.pattern.shape, A.pattern.members)
        y = tsolve.matmul(tsolve.SparseMatrix(pattern, A.values).mT, x)
        return tsolve.sampled_matmul(A.pattern, x, y.mT).to_dense()

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        A, _ = scattered((3, 1, 4, 5), device=device)
        inputs = A.values.requires_grad_(), random_like(A, 2, 4, 2).requires_grad_()
        actual, expected = compiled(A, inputs[1]), function(A, inputs[1])
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)))
