"""Indexing, `kron`, `block`, `*` and the tensor methods in every derivative mode, and under torch.compile."""

import pytest
import torch
from dense_twins import dense_twin
from modes import MODES, assert_trees_close
from problems import poisson, sparse
from scattered import scattered
from torch.autograd import gradcheck, gradgradcheck

import tsolve


def expression(A, B, rows, c):
    """For either kind of matrix. A is a batch of two, and all are 3 × 3."""
    if isinstance(A, tsolve.SparseMatrix):
        kron, block, diags, times = tsolve.kron, tsolve.block, tsolve.diags, tsolve.SparseMatrix.__mul__
    else:
        kron, diags, times = torch.kron, torch.diag, torch.mul

        def block(rows):
            return torch.cat([torch.cat([0 * row[0] if M is None else M for M in row], 1) for row in rows])

    M = block([[A[0] * A[1].T + diags(c[:2], 1), B[rows][:, rows]], [times(B, c).conj(), None]])
    K = kron(M[1::2, :4].contiguous() if isinstance(M, torch.Tensor) else M[1::2, :4], A[1][rows[:, None], rows[1:]])
    factor, terms = A[:, rows, rows.flip(0)].sum(), K.sum(0) + M[1, 1:].sum() + times(B, c * c[:, None]).sum()
    # The 1 keeps clear of zero, where the modulus in a mode's loss has no second derivative.
    return 1 + (K if isinstance(K, torch.Tensor) else K.to_dense()) * factor + terms


def twins(dtype, device):
    A, B = scattered((2, 3, 3), (), dtype, device)[0], scattered((3, 3), (), dtype, device)[0]
    rows = torch.tensor([2, -3, 2], device=device)
    placements = [dense_twin(M.with_values(torch.eye(M.nnz, dtype=dtype, device=device))).flatten(1) for M in (A, B)]

    def ours(theta, columns):
        return expression(A.with_values(theta), B.with_values(columns.prod(1)), rows, theta[:3])

    def theirs(theta, columns):
        a, b = theta @ placements[0], columns.prod(1) @ placements[1]
        return expression(a.view(A.shape), b.view(B.shape), rows, theta[:3])

    return ours, theirs, A.values / 2, torch.stack((B.values, B.values.cos()), 1)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_derivative_mode(mode, dtype, device):
    ours, theirs, *inputs = twins(dtype, device)
    assert_trees_close(mode(ours, *inputs), mode(theirs, *inputs))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(dtype, device):
    ours, _, *inputs = twins(dtype, device)
    inputs, batched = [t.requires_grad_() for t in inputs], {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, **batched)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **batched)


def test_one_full_graph_serves_other_patterns_and_indices(device):
    torch.compiler.reset()
    compiled = torch.compile(expression, fullgraph=True, backend="aot_eager")
    for step in range(3):
        A, B = scattered((2, 3, 3), device=device)[0], scattered((3, 3), device=device)[0]
        leaves = [t.requires_grad_() for t in (A.values, B.values, B.values[:3].clone())]
        rows = torch.randint(-3, 3, (3,)).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outcomes = compiled(A, B, rows, leaves[2]), expression(dense_twin(A), dense_twin(B), rows, leaves[2])
        assert_trees_close(*((y, torch.autograd.grad(y.square().sum(), leaves)) for y in outcomes))
    with pytest.raises(IndexError, match="out of range"):
        compiled(A, B, rows + 6, leaves[2])


def reduced_solve(A, b, free):
    return torch.linalg.solve(A[free][:, free], b[free])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("indices", {"fullgraph": True, "dynamic": True}),
        pytest.param("slice", {"fullgraph": True}, marks=pytest.mark.exhaustive),
        pytest.param("mask", {"fullgraph": True}, marks=pytest.mark.exhaustive),
        ("mask", {}),
        pytest.param("indices", {"fullgraph": True, "backend": "inductor"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_compiled_solve_for_the_free_unknowns(kind, options, device):
    torch.compiler.reset()
    compiled = torch.compile(reduced_solve, **{"backend": "aot_eager"} | options)
    for side in (3, 4):
        A, unknowns = sparse(poisson(side), device=device), torch.arange(side**2, device=device)
        b, free = A.values.requires_grad_().detach()[: side**2], {"indices": unknowns[side:], "mask": unknowns >= side}
        outcomes = [f(M, b, free.get(kind, slice(3, None))) for f, M in ((compiled, A), (reduced_solve, dense_twin(A)))]
        torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), A.values)) for x in outcomes))
