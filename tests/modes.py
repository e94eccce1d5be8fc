"""A function of parameters through tsolve, beside the same function in dense torch."""

import torch
from problems import HERMITIAN_ONLY, dense

import tsolve

N = 4


def twins(method, dtype, device, **options):
    """(ours, theirs, theta, b). The pattern is out of order and has duplicates. For CG and MINRES every theta
    gives a Hermitian matrix, as finite differences need."""
    rows, cols = torch.tensor([[2, 0, 3, 1, 0], [1, 3, 0, 1, 3]], device=device)
    diagonal = torch.arange(N, device=device)
    mirrored = (cols, rows) if method in HERMITIAN_ONLY else (rows, cols.flip(0))
    pattern = tsolve.Pattern(torch.cat((rows, mirrored[0], diagonal)), torch.cat((cols, mirrored[1], diagonal)), (N, N))

    def values(theta):
        entries = theta * (1 + 0.1 * theta)
        return torch.cat((entries, entries.conj_physical(), torch.full_like(theta[:N], 6)))

    options = {"rtol": 1e-13, **options}

    def ours(theta, b):
        return tsolve.solve(tsolve.SparseMatrix(pattern, values(theta)), b, method=method, **options)

    def theirs(theta, b):
        # Not linalg.solve, whose own nested forward mode is not to be trusted.
        return torch.linalg.inv(dense(pattern, values(theta))) @ b

    return ours, theirs, (0.5 * torch.randn(5, dtype=dtype)).to(device), torch.randn(N, 2, dtype=dtype).to(device)


def assert_trees_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)
