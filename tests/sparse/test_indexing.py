"""A[key] against dense torch, and the patterns that it keeps."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from dense_twins import assert_as_dense, dense_twin, matrices
from hypothesis import given, settings
from hypothesis import strategies as st
from modes import assert_trees_close
from problems import DTYPES, poisson, sparse
from replays import captured, on_own_pattern
from scattered import scattered
from torch import tensor
from watching import Operations

import tsolve
from tsolve import SparseMatrix

BOUNDS = st.none() | st.integers(-7, 7)
SLICES = st.just(slice(None)) | st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))
SPELLINGS = st.sampled_from([torch.clone, torch.Tensor.int, torch.Tensor.numpy, torch.Tensor.tolist])


@st.composite
def keys_for(draw, shape):
    """Any key that torch takes. Its index tensors broadcast to one block."""
    block, key = draw(st.lists(st.sampled_from([2, 3, 1, 2, 3, 0]), min_size=1, max_size=3)), []
    for size in shape:
        key += draw(st.sampled_from([[]] * 6 + [[None], [True]]))
        kind = draw(st.sampled_from(["slice", "indices", "integer", "indices", "mask"])) if size else "slice"
        if kind == "indices":
            sizes = [draw(st.sampled_from([full, 1])) for full in block[draw(st.integers(0, len(block))) :]]
            indices = torch.randint(-size, size, sizes)
            key.append(draw(SPELLINGS)(indices) if indices.numel() else indices)
        elif kind == "mask" and block[-1] <= size:
            key.append(torch.randperm(size) < block[-1])
        else:
            key.append(draw(st.integers(-size, size - 1) if kind == "integer" else SLICES))
    first = draw(st.integers(0, len(key)))
    last = draw(st.integers(first, len(key)))
    return tuple(draw(st.sampled_from([key, key, [..., *key[last:]], key[:first]])))


@settings(max_examples=120)
@given(matrices(), st.data())
def test_any_key_is_read_as_torch_reads_it(A, data):
    key = data.draw(keys_for(A.shape))
    result = assert_as_dense(lambda A: A[key], lambda A: A[key], A)
    if A.ndim == 2:
        assert isinstance(result, SparseMatrix) == (result.ndim >= 2)


@given(matrices(), st.data())
def test_a_mask_of_several_dimensions(A, data):
    first = data.draw(st.integers(0, A.ndim - 1))
    key = *[slice(None)] * first, torch.rand(A.shape[first : data.draw(st.integers(first + 1, A.ndim))]) < 0.5
    assert_as_dense(lambda A: A[key], lambda A: A[key], A)


ROWS, COLS = tensor([3, -1, 0, 3]), tensor([2, 2, 0, -4])
MATRICES = [
    *np.s_[
        ROWS,
        ROWS.tolist(),
        ROWS.numpy(),
        ROWS.numpy()[::-1].astype(np.int16),
        range(3),
        1:,
        ::2,
        ...,
        [],
        np.array([]),
        None,
    ],
    *(
        np.s_[:, COLS],
        np.s_[ROWS[:, None], COLS],
        np.ix_(ROWS, COLS),
        np.s_[1:3, COLS],
        np.s_[tensor(1) :, np.int64(2) :],
    ),
    *(torch.arange(5) % 2 == 0, np.s_[:, np.arange(6) > 1], [True, False, True, True, False], False),
]
VECTORS = [np.s_[ROWS, COLS], 2, np.s_[:, -1], np.s_[1, 2], np.s_[tensor(1), COLS], np.s_[np.int32(1), 1:]]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bfloat16])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_the_usual_keys(dtype, index_dtype, device):
    A, a = scattered((5, 6), (), dtype, device, index_dtype)
    for key in MATRICES:
        expected = a[key.astype(int) if isinstance(key, np.ndarray) else key]
        assert isinstance(A[key], SparseMatrix) and A[key].pattern.rows.dtype == index_dtype
        torch.testing.assert_close(A[key].to_dense(), expected)
    for key in VECTORS:
        torch.testing.assert_close(A[key], a[key])
    torch.testing.assert_close(A[ROWS.to(device)[:, None], COLS].to_dense(), a[ROWS[:, None], COLS])


@pytest.mark.parametrize(("outer", "batch"), [((3,), ()), ((), (3,))])
def test_a_batch_gives_what_its_members_would(outer, batch, device):
    A, a = scattered((*batch, 5, 6), outer, device=device)
    members, rows = torch.arange(3)[:, None], torch.randint(5, (3, 2))
    for key in (
        1,
        [2, 0],
        np.s_[1:],
        np.s_[:, ROWS],
        np.s_[..., ROWS[:, None], COLS],
        np.s_[members, rows],
        np.s_[None, 0],
    ):
        assert isinstance(A[key], SparseMatrix)
        assert_trees_close(A[key].to_dense(), a[key])
    for key in np.s_[:, 0], np.s_[..., ROWS, COLS], np.s_[..., 0], np.s_[0, 0], np.s_[..., 1, 1]:
        assert_trees_close(A[key], a[key])


def test_members_that_share_a_pattern_keep_it(device):
    A, _ = scattered((5, 6), (3,), device=device)
    assert all(B.pattern is A.pattern for B in (A[1], A[[2, 0]], A[:, None], A[...]))
    assert A[:, ROWS].pattern.shape == (4, 6)


def test_the_entries_of_a_result_are_sorted_and_stored_zeros_stay(device):
    A, _ = scattered((9, 9), device=device)
    order = torch.randperm(9)
    B = (0 * A)[order[:, None], order]
    assert B.coalesce() is B and B.nnz == A.coalesce().nnz


def test_picking_the_positions_of_the_entries_sums_duplicates(device):
    A, a = scattered((5, 6), device=device)
    assert_trees_close(A[A.pattern.rows, A.pattern.cols], a[A.pattern.rows, A.pattern.cols])
    D = tsolve.diags(torch.ones(3, device=device))
    D[range(3), range(3)].zero_()
    assert D.values.tolist() == [1, 1, 1]


def test_what_is_left_out_does_not_poison_the_result(device):
    A = tsolve.as_sparse(tensor([[1.0, torch.nan], [0, torch.inf]], device=device))
    assert A[:, :1].values.tolist() == [1] and A[1].tolist() == [0, torch.inf]


def test_the_work_does_not_grow_with_the_size_of_the_result():
    """Its dense form would have 10¹⁰ elements."""
    given, free = poisson(330), torch.randperm(330**2)[:100_000]
    assert (sparse(given)[free[:, None], free].to_scipy() != given[free.numpy()][:, free.numpy()]).nnz == 0
    wide = SparseMatrix(tsolve.Pattern([0, 1], [2**40, 5], (2, 2**41)), tensor([1.0, 2]))
    assert wide[:, 6:].pattern.cols.tolist() == [2**40 - 6] and wide[[1, 0], [5, -(2**40)]].tolist() == [2, 1]


FREE = {
    "indices": lambda device: torch.arange(3, 16, device=device),
    "mask": lambda device: torch.arange(16, device=device) > 2,
    "array": lambda device: np.arange(3, 16),
    "list": lambda device: list(range(3, 16)),
    "slice": lambda device: slice(3, None),
}


@pytest.mark.parametrize("kind", FREE)
def test_a_loop_sorts_nothing_and_gives_the_solver_one_pattern(kind, device):
    A, analysis, orientations = on_own_pattern(sparse(poisson(4), device=device)), [], []
    A.values.requires_grad_()
    for _ in range(3):
        with Operations() as operations:
            free = FREE[kind](device)
            K = (2 * A)[free][:, free]
            tsolve.solve(K, A[0, free], method="cg").sum().backward()
        analysis.append(operations.analysis)
        orientations.append(weakref.ref(K.pattern._structure.by_rows))
        del K
    assert analysis[0] and analysis[1:] == [[], []] and orientations[0]() is orientations[2]() is not None


@pytest.mark.parametrize("kind", ["indices", "mask", "array", "list"])
def test_an_index_that_is_changed_in_place_is_noticed(kind, device):
    (A, a), free = scattered((16, 16), device=device), FREE[kind](device)
    A.values.requires_grad_()
    before, expected = A[free][:, free].to_dense(), dense_twin(A)[free][:, free].detach()
    gradient = torch.autograd.grad(dense_twin(A)[free][:, free].square().sum(), A.values)
    # Through `data`, which leaves the tensor's version as it is.
    changed = free.data if isinstance(free, torch.Tensor) else free
    changed[0], changed[5] = (True, False) if kind == "mask" else (0, 1)
    assert_trees_close((A[free][:, free].to_dense(), A[free, free]), (a[free][:, free], a[free, free]))
    assert_trees_close((before, torch.autograd.grad(before.square().sum(), A.values)), (expected, gradient))


def test_other_indices_in_a_loop_neither_evict_the_steady_one_nor_pile_up():
    A, kept, passing = on_own_pattern(sparse(poisson(8))), [], []
    for step in range(40):
        kept.append(weakref.ref(A[torch.arange(5)].pattern._structure.by_rows))
        passing.append(weakref.ref(A[torch.arange(5) + step + 1].pattern._structure.by_rows))
    assert kept[0]() is kept[-1]() is not None and sum(each() is not None for each in passing) <= 16
    gc.disable()
    try:
        del A
        assert not any(each() for each in kept + passing)
    finally:
        gc.enable()


def test_what_inference_mode_kept_serves_a_backward_pass(device):
    A, _ = scattered((5, 6), device=device)
    with torch.inference_mode():
        A[ROWS], A[ROWS, COLS]
    for key in (ROWS, (ROWS, COLS)):
        assert_as_dense(lambda A, key=key: A[key], lambda A, key=key: A[key], A)


def test_python_and_numpy_do_not_take_it_for_a_sequence():
    A, a = scattered((3, 3))
    assert not np.iterable(A) and np.asarray(A).shape == () and np.array([[A, None]]).shape == (1, 2) and A
    assert_trees_close(((np.float64(2) * A).to_dense(), (sp.eye_array(3) @ A).to_dense()), (2 * a, a))
    for attempt in (list, sum, lambda A: 0 in A):
        with pytest.raises(TypeError, match="not iterable"):
            attempt(A)


@pytest.mark.cuda
def test_slices_and_indices_on_the_host_can_be_captured():
    A, _ = scattered((5, 6), device="cuda")
    replay = captured(lambda: A[ROWS][:, 1:].values)
    A.values.mul_(2)
    assert_trees_close(replay(), A[ROWS][:, 1:].values)
    on_device = ROWS.cuda()
    with pytest.raises(RuntimeError, match="keep the index on the CPU"):
        captured(lambda: A[on_device].values)
