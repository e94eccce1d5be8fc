"""tsolve.compat's signatures, products, triangular solves and block matrices, and its page in the manual."""

import dataclasses
import importlib
import inspect
import pickle
from functools import partial

import pytest
import torch
from migrated import as_layout, assert_as_dense, dense_matrix, layouts, quiet, sides
from problems import assert_near

import tsolve
from tsolve import compat

pytestmark = quiet


@pytest.mark.filterwarnings("ignore:(?s).*depends on cupy")
@pytest.mark.parametrize("name", compat.__all__)
def test_the_signatures_are_those_of_torchsparsegradutils(name):
    pytest.importorskip("torchsparsegradutils")
    home = {"sparse_solve_c4t": ".cupy", "sparse_solve_j4t": ".jax"}.get(name, "")
    modules = [importlib.import_module(f"torchsparsegradutils{place}") for place in (home, ".utils")]
    original = next(getattr(module, name) for module in modules if hasattr(module, name))

    def comparable(default):
        if hasattr(default, "_asdict"):
            return {field: comparable(value) for field, value in default._asdict().items()}
        return (default.name, default.disabled) if hasattr(default, "disabled") else default

    def parameters(function):
        return [(p.name, p.kind, comparable(p.default)) for p in inspect.signature(function).parameters.values()]

    assert parameters(getattr(compat, name)) == parameters(original)
    assert dataclasses.is_dataclass(getattr(compat, name)) == dataclasses.is_dataclass(original)


def test_settings_are_pickled_under_their_public_name():
    settings = compat.LinearCGSettings(cg_tolerance=1e-3)
    stored = pickle.dumps(settings)
    assert b"tsolve.compat" in stored and pickle.loads(stored) == settings


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_product(layout, dtype, batch, device):
    patterns = torch.rand(*batch, 6, 9).argsort(-1) < 3
    dense = (torch.randn(*batch, 6, 9, dtype=dtype) * patterns).to(device)
    A = as_layout(dense, layout, torch.int32)
    assert_as_dense(compat.sparse_mm, A, sides(dense.mT, 4), torch.matmul)


def test_a_product_with_repeated_random_indices(device):
    A = torch.sparse_coo_tensor(torch.randint(0, 10, (2, 100)), torch.randn(100), (10, 10)).to(device)
    assert_as_dense(compat.sparse_mm, A, torch.randn(10, 100, device=device), torch.matmul)


@layouts
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unitriangular", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_triangular_solve(layout, upper, unitriangular, transpose, batch, device):
    full = dense_matrix(8, dtype=torch.complex128, device=device) * (1 + torch.rand(*batch, 8, 8)).to(device)
    dense = full.triu(int(unitriangular)) if upper else full.tril(-int(unitriangular))

    def reference(T, B):
        T, is_upper = (T.mT, not upper) if transpose else (T, upper)
        return torch.linalg.solve_triangular(T, B, upper=is_upper, unitriangular=unitriangular)

    solve = partial(compat.sparse_triangular_solve, upper=upper, unitriangular=unitriangular, transpose=transpose)
    assert_as_dense(solve, as_layout(dense, layout, torch.int32), sides(dense, 3), reference, 1e-10)


def test_a_triangular_solve_names_a_missing_diagonal_entry():
    with pytest.raises(tsolve.SolveError, match="row 1"):
        compat.sparse_triangular_solve(torch.tensor([[1.0, 1.0], [0.0, 0.0]]).to_sparse(), torch.ones(2, 1))


SHAPES = [(2, 3), (4, 1), (3, 3), (1, 2)]


def random_blocks(device):
    blocks = [(torch.randn(shape) * (torch.rand(shape) < 0.7)).to(device) for shape in SHAPES]
    blocks[1].zero_()
    return blocks


@layouts
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_blocks_are_joined_and_split_again(layout, index_dtype, device):
    dense = random_blocks(device)
    blocks = [as_layout(block, layout, index_dtype).requires_grad_() for block in dense]
    whole = compat.sparse_block_diag(*blocks)
    parts = compat.sparse_block_diag_split(whole, *SHAPES)

    assert torch.equal(whole.to_dense(), torch.block_diag(*dense))
    assert isinstance(parts, tuple)
    for tensor in (whole, *parts):
        assert tensor.layout == layout
        assert layout == torch.sparse_coo or tensor.crow_indices().dtype == tensor.col_indices().dtype == index_dtype
    gradients = torch.autograd.grad(sum(part.to_dense().square().sum() for part in parts), blocks)
    for part, gradient, block in zip(parts, gradients, dense, strict=True):
        assert torch.equal(part.to_dense(), block)
        assert_near(gradient.to_dense(), 2 * block)


@layouts
def test_a_split_drops_what_is_outside_the_blocks(layout):
    dense = torch.arange(1, 13).view(3, 4)
    first, second = compat.sparse_block_diag_split(dense.to_sparse(layout=layout), (1, 3), (2, 1))
    assert first.dtype == compat.sparse_block_diag(first, second).dtype == torch.int64
    assert torch.equal(first.to_dense(), dense[:1, :3]) and torch.equal(second.to_dense(), dense[1:, 3:])


def test_malformed_blocks_are_refused():
    coo = torch.eye(2).to_sparse()
    with pytest.raises(ValueError, match="all COO or all CSR"):
        compat.sparse_block_diag(coo, coo.to_sparse_csr())
    with pytest.raises(ValueError, match="at least one"):
        compat.sparse_block_diag()
    with pytest.raises(TypeError, match="COO or CSR tensor"):
        compat.sparse_block_diag(coo, torch.eye(2))
    for shapes in ([], [(1, 1)], [(1, 1), (1, 1, 1)]):
        with pytest.raises(ValueError, match="do not add up"):
            compat.sparse_block_diag_split(coo, *shapes)
