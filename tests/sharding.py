"""What the tests of distributed solves share. Each rank makes the whole problem from one seed, as the reference."""

import pytest
import torch
import torch.distributed as dist

import tsolve
from tsolve.distributed import ShardedMatrix

# Shares of the rows, for each number of ranks.
BLOCKS = {
    "even": {1: [1], 2: [1, 1], 3: [1, 1, 1], 4: [1, 1, 1, 1]},
    "uneven": {1: [1], 2: [1, 6], 3: [7, 1, 3], 4: [2, 9, 1, 4]},
    "one empty": {1: [1], 2: [0, 1], 3: [2, 0, 3], 4: [3, 1, 2, 0]},
}

# For what does not depend on their number. Three have a first, a middle and a last.
on_three_ranks = pytest.mark.parametrize(
    "group",
    [pytest.param(("gloo", 3), id="gloo3"), pytest.param(("nccl", 1), id="nccl1", marks=pytest.mark.cuda)],
    indirect=True,
)


def device_of(group):
    return torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")


def is_last(group):
    return dist.get_rank(group) == dist.get_world_size(group) - 1


def rows_of(n, group, blocks="uneven", multiple=1):
    shares, rank = BLOCKS[blocks][dist.get_world_size(group)], dist.get_rank(group)
    return slice(*(n // multiple * sum(shares[:end]) // sum(shares) * multiple for end in (rank, rank + 1)))


def local_rows(A, own):
    """Those rows of A in a shuffled order, with values that are a leaf, and which of A's entries they are."""
    rows, cols = A.pattern.rows, A.pattern.cols
    entries = ((rows >= own.start) & (rows < own.stop)).nonzero().squeeze(1)
    entries = entries[torch.randperm(len(entries), generator=torch.Generator().manual_seed(1))]
    pattern = tsolve.Pattern(rows[entries] - own.start, cols[entries], (own.stop - own.start, A.shape[-1]))
    values = A.values.detach()[..., entries].requires_grad_(A.values.requires_grad)
    return tsolve.SparseMatrix(pattern, values), entries


def shard(A, group, blocks="uneven", multiple=1):
    """The ShardedMatrix, and this rank's rows and entries."""
    rows, entries = local_rows(A, own := rows_of(A.shape[-1], group, blocks, multiple))
    return ShardedMatrix(rows, group), own, entries


def assert_part(actual, whole, index, tolerance=1e-6):
    """Relative to the largest element on any rank."""
    torch.testing.assert_close(actual, whole[index], rtol=0, atol=tolerance * float(whole.detach().abs().max()))


def assert_same_on_all(value, group):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    assert all(other == value for other in values), values
