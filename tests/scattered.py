"""Random matrices whose entries are out of order and repeat, each with a dense twin made by torch alone."""

import math

import torch

import tsolve


def scattered(shape, outer=(), dtype=torch.float64, device="cpu", index_dtype=torch.int64):
    """(A, dense). Any dimensions of `shape` before the last two are a batch of different patterns."""
    count, (height, width) = math.prod(shape[:-2]), shape[-2:]
    places = torch.randint(max(math.prod(shape), 1), (math.prod(shape) // 3,))
    places = torch.cat((places, places[:2]))
    members, rows, cols = (t.to(device, index_dtype) for t in _unravel(places, max(height, 1), max(width, 1)))
    pattern = tsolve.Pattern(rows, cols, shape, members if len(shape) > 2 else None)
    values = torch.randn(*outer, len(places), dtype=dtype)
    dense = values.new_zeros(*outer, count * height * width).index_add(-1, places, values).view(*outer, *shape)
    return tsolve.SparseMatrix(pattern, values.to(device)), dense.to(device)


def _unravel(places, height, width):
    return places // (height * width), places // width % height, places % width
