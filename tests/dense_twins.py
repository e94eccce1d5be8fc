"""Compare an expression in sparse matrices with the same in dense torch."""

import torch
from hypothesis import strategies as st
from modes import assert_trees_close
from scattered import scattered

import tsolve

# The batch of the values, and that of the pattern.
BATCHES = [((), ()), ((), ()), ((2,), ()), ((), (3,)), ((2,), (3,)), ((3, 2), ()), ((), (2, 1))]


@st.composite
def matrices(draw, shape=None, batches=BATCHES, dtypes=(torch.float64, torch.complex128)):
    """With entries that are out of order and repeat, or in CSR's order."""
    torch.manual_seed(draw(st.integers(0, 99)))
    shape, (outer, batch) = shape or draw(st.tuples(*[st.integers(0, 5)] * 2)), draw(st.sampled_from(batches))
    dtype, index_dtype = draw(st.sampled_from(dtypes)), draw(st.sampled_from([torch.int32, torch.int64]))
    A, _ = scattered((*batch, *shape), outer, dtype, index_dtype=index_dtype)
    return A.coalesce() if draw(st.booleans()) else A


def dense_twin(A):
    """By torch alone, and differentiable in A's values."""
    if not isinstance(A, tsolve.SparseMatrix):
        return A
    pattern, (height, width) = A.pattern, A.shape[-2:]
    places = ((0 if pattern.members is None else pattern.members) * height + pattern.rows.long()) * width + pattern.cols
    return A.values.new_zeros(*A.values.shape[:-1], pattern.shape.numel()).index_add(-1, places, A.values).view(A.shape)


def assert_as_dense(ours, theirs, *operands, assert_close=assert_trees_close):
    """The values, and the gradients for all operands. Returns our result."""
    leaves = [(A.values if isinstance(A, tsolve.SparseMatrix) else A).requires_grad_() for A in operands]
    result, expected = ours(*operands), theirs(*map(dense_twin, operands))
    assert_close(dense_twin(result), expected)
    weights = torch.randn_like(expected)
    for pair in zip(*(torch.autograd.grad(y, leaves, weights) for y in (dense_twin(result), expected)), strict=True):
        assert_close(*pair)
    return result
