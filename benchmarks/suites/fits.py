"""Ill-conditioned least-squares problems, beside a direct solve of their normal equations.

It is the forward pass in double precision, on a known pattern. The error is the distance from `lstsq`'s result.
"""

import numpy as np
import scipy.sparse as sp
import torch

import tsolve

from .. import field
from ..harness import Bench


def smoother(columns: int, weight: float) -> sp.sparray:
    """[I; weight D²], where D² takes second differences."""
    differences = sp.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(columns - 2, columns))
    return sp.vstack((sp.eye_array(columns), weight * differences))


def pose_graph(rng: np.random.Generator, count: int) -> sp.sparray:
    """With a prior that holds the first pose."""
    return sp.vstack((field.pose_jacobians(rng, count)(), sp.eye_array(6, 6 * count)))


def _race(bench: Bench, case: str, matrix: sp.sparray) -> None:
    A = tsolve.as_sparse(matrix.tocsr()).to(bench.device)
    b, normal = torch.randn(A.shape[0], dtype=A.dtype).to(A.device), A.mT @ A
    entrants = {
        "tsolve": lambda: lambda: tsolve.lstsq(A, b),
        "normal equations": lambda: lambda: tsolve.solve(A.mT @ A, A.mT @ b, method="direct"),
        "normal equations, given": lambda: lambda: tsolve.solve(normal, A.mT @ b, method="direct"),
    }
    bench.race(case, entrants)


def run(bench: Bench) -> None:
    if bench.wants(case := "a smoother of 2,000 columns"):
        _race(bench, case, smoother(2000, 1e4))
    if bench.wants(case := "a graph of 5,000 poses"):
        _race(bench, case, pose_graph(np.random.default_rng(0), 5000))
