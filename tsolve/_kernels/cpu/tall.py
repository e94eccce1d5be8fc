"""Products of a tall basis with a few vectors, as in Gram-Schmidt. All are real, and given transposed.

BLAS packs its operands, which for so few vectors takes several times as long as reading the basis. Here a piece of the
vectors stays in the cache while the basis streams past it, four columns at a time.
"""

import numpy as np
import torch
from torch import Tensor

from .openmp import available_threads
from .team import Array, LaunchDescriptor, inline, join, kernel, share

_PIECE = 512


@inline
def _pieces(X: Array, first: int, piece: np.uint64) -> tuple[Array, Array, Array, Array]:
    """Of four columns. One past the end repeats the last."""
    last, top = len(X) - 1, np.int64(piece) * _PIECE
    rows = slice(top, top + _PIECE)
    return X[first, rows], X[min(first + 1, last), rows], X[min(first + 2, last), rows], X[min(first + 3, last), rows]


@kernel
def _inner_products(launch: LaunchDescriptor, X: Array, Y: Array, sums: Array) -> None:
    team, _ = join(launch)
    for piece in share(team, -(-X.shape[1] // _PIECE)):
        for j in range(0, len(X), 4):
            a, b, c, d = _pieces(X, j, piece)
            for k in range(0, len(Y), 2):
                y, z = _pieces(Y, k, piece)[:2]
                ay = by = cy = dy = az = bz = cz = dz = 0.0
                for i in range(np.uint64(y.size)):
                    ay, by, cy, dy = ay + a[i] * y[i], by + b[i] * y[i], cy + c[i] * y[i], dy + d[i] * y[i]
                    az, bz, cz, dz = az + a[i] * z[i], bz + b[i] * z[i], cz + c[i] * z[i], dz + d[i] * z[i]
                for place, term in enumerate((ay, az, by, bz, cy, cz, dy, dz)):
                    sums[team.rank, j + place // 2, k + place % 2] += term


def inner_products(X: Tensor, Y: Tensor) -> Tensor:
    """X Yᵀ."""
    sums = np.zeros((available_threads(), len(X) + 3, len(Y) + 1))
    _inner_products(1, X.numel(), X.numpy(), Y.numpy(), sums)
    return torch.from_numpy(sums.sum(0)[: len(X), : len(Y)])


@kernel
def _subtract_product(launch: LaunchDescriptor, Y: Array, coefficients: Array, X: Array) -> None:
    team, _ = join(launch)
    for piece in share(team, -(-X.shape[1] // _PIECE)):
        for j in range(0, len(X), 4):
            a, b, c, d = _pieces(X, j, piece)
            for k in range(len(Y)):
                y, of = _pieces(Y, k, piece)[0], coefficients[k]
                of_a, of_b, of_c, of_d = of[j], of[j + 1], of[j + 2], of[j + 3]
                for i in range(np.uint64(y.size)):
                    y[i] -= of_a * a[i] + of_b * b[i] + of_c * c[i] + of_d * d[i]


def subtract_product(Y: Tensor, coefficients: Tensor, X: Tensor) -> None:
    """Y −= coefficients X."""
    padded = torch.nn.functional.pad(coefficients, (0, 3)).contiguous()
    _subtract_product(1, X.numel(), Y.numpy(), padded.numpy(), X.numpy())
