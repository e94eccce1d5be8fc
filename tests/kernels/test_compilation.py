"""tsolve compiles its kernels in its own way, in which indexing, loops and arithmetic must keep Python's meaning."""

import itertools

import numba
import numpy as np
import pytest

from tsolve._kernels.numba_pipeline import GRAPH_KERNEL, KERNEL

BOUNDS = range(-7, 8)


@pytest.fixture(params=[KERNEL, GRAPH_KERNEL], ids=["numeric", "graph"])
def compiled(request):
    return numba.njit(**request.param)


def list_range(start, stop, step, found):
    count = 0
    for value in range(start, stop, step):
        found[count] = value
        count += 1
    return count


@pytest.mark.parametrize("kind", [np.int32, np.int64, np.uint64])
def test_a_range_has_pythons_values(compiled, kind):
    kernel, found = compiled(list_range), np.empty(len(BOUNDS), kind)
    numbers = [number for number in BOUNDS if number >= np.iinfo(kind).min]
    for bounds in itertools.product(numbers, numbers, filter(None, numbers)):
        assert found[: kernel(*map(kind, bounds), found)].tolist() == list(range(*bounds))
    with pytest.raises(ValueError, match="must not be zero"):
        kernel(kind(0), kind(1), kind(0), found)


def mark_slices(vector, start, stop):
    both, tail, head = vector[start:stop], vector[start:], vector[:stop]
    for at in range(len(both)):
        both[at] += 1
    for at in range(tail.size):
        tail[-1 - at] += 10 * at
    for at in range(head.shape[0]):
        head[at] += 100
    return len(both), len(vector[1:-1]), len(vector[start::2])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_slice_is_numpys_view(compiled, stride):
    kernel = compiled(mark_slices)
    for size, start, stop in itertools.product((0, 1, 5), BOUNDS, BOUNDS):
        ours, numpys = np.zeros((2, size * stride))
        assert kernel(ours[::stride], start, stop) == mark_slices(numpys[::stride], start, stop)
        assert ours.tolist() == numpys.tolist()


def mix_elements(array, i, j, k):
    array[i, np.uint32(j), k] = array[i][j, -1] // 2 + array[-1, 0, np.int8(k)] ** 2 - min(i, k) * max(j, 1.5)


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_element_is_numpys(compiled, order):
    kernel = compiled(mix_elements)
    for index in itertools.product(range(-2, 2), range(3), range(-4, 4)):
        ours, numpys = (np.arange(24, dtype=np.int32).reshape((2, 3, 4), order=order) for _ in range(2))
        kernel(ours, *index)
        mix_elements(numpys, *index)
        assert ours.tolist() == numpys.tolist()


def test_bounds_can_be_checked():
    with pytest.raises(IndexError):
        numba.njit(boundscheck=True, **KERNEL)(list_range)(0, 3, 1, np.empty(4, np.int64)[:2])


def test_the_users_fastmath_stays_out_of_kernels(compiled):
    """It lets LLVM assume that there is no NaN. What it makes of that varies, so this looks for the flag itself."""
    larger = [decorate(lambda a, b: max(a, b)) for decorate in (compiled, numba.njit(fastmath=True), compiled)]
    assert [function(1.0, 2.0) for function in larger] == [2.0] * 3
    assert [" fast " in function.inspect_llvm(function.signatures[0]) for function in larger] == [False, True, False]
