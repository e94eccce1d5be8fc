"""How long a user waits: for the first solve of a process, for Ctrl-C, and for autograd itself.

The first solve is timed from just after `import torch` (and torch's own start of CUDA) to the end of its backward
pass, once with empty kernel caches and then in later processes.
"""

import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tsolve

from ..harness import Bench, differentiated
from ..problems import laplacian

FIRST_SOLVE = """
import sys, time, torch
n, device = 10_000, sys.argv[1]
index = torch.arange(n, device=device)
rows, cols = torch.cat((index, index[1:], index[:-1])), torch.cat((index, index[:-1], index[1:]))
values = torch.where(rows == cols, 3.0, -1.0).double().requires_grad_()
b = torch.ones(n, dtype=values.dtype, device=device)
b.sum().item()
start = time.perf_counter()
import tsolve
tsolve.solve(tsolve.SparseMatrix.from_coo(rows, cols, values, (n, n)), b).sum().backward()
values.grad.sum().item()
print(time.perf_counter() - start)
"""


FIRST_USE = """
import sys, time, torch
torch.ones(1, device=sys.argv[1]).item()
start = time.perf_counter()
import tsolve
A = tsolve.gallery.{matrix}.to(sys.argv[1])
tsolve.solve(A.with_values(A.values.requires_grad_()), A.values.new_ones(A.shape[0]), {options}).sum().backward()
A.values.grad.sum().item()
print(time.perf_counter() - start)
"""

METHODS = {
    "cg": ("poisson((32, 32))", "method='cg'"),
    "minres": ("poisson((32, 32))", "method='minres'"),
    "gmres": ("poisson((32, 32))", "method='gmres'"),
    "bicgstab with ilu0": ("poisson((32, 32))", "method='bicgstab', preconditioner='ilu0'"),
    "the default, with multigrid": ("poisson((64, 64, 32))", ""),
    "Cholesky in 2D": ("poisson((64, 64))", "method='direct'"),
    "LU in 2D": ("convection_diffusion((64, 64), (50.0, 30.0))", "method='direct'"),
    "Cholesky in 3D": ("poisson((30, 30, 30))", "method='direct'"),
}


def first_solves(program: str, device: str, processes: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "TSOLVE_CACHE_DIR": cache}
        command = [sys.executable, "-c", program, device]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(processes)]


def interruption(device: str, method: str) -> float:
    """The time from the signal to the KeyboardInterrupt, with the device idle again."""
    problem = laplacian("1M", torch.float64, device)
    A = tsolve.SparseMatrix.from_coo(problem.rows, problem.cols, problem.values, problem.shape)
    tsolve.solve(A, problem.b, method="cg", rtol=0, max_iterations=1)
    endless = {} if method == "direct" else {"rtol": 0, "max_iterations": 10**9}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.perf_counter()
    try:
        tsolve.solve(A, problem.b, method=method, **endless)
    except KeyboardInterrupt:
        problem.b.sum().item()
    return time.perf_counter() - start - 1


class Idle(torch.autograd.Function):
    """What any Function in Python must do, with no kernel: allocate a result and two gradients."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return torch.empty_like(a)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return torch.empty_like(gradient), torch.empty_like(gradient)


def run(bench: Bench) -> None:
    one, functions = torch.ones(1, device=bench.device), {"a Function in Python": Idle.apply, "torch.mul": torch.mul}
    entrants = {name: partial(differentiated, function, one, one, one) for name, function in functions.items()}
    bench.race("a pass with next to no work", entrants, error=lambda _: math.nan)

    cold, *warm = first_solves(FIRST_SOLVE, bench.device, 4)
    bench.record("the first solve", "ever", forward_ms=1e3 * cold)
    bench.record("the first solve", "of a later process", forward_ms=1e3 * statistics.median(warm))
    for name, (matrix, options) in METHODS.items():
        (seconds,) = first_solves(FIRST_USE.format(matrix=matrix, options=options), bench.device, 1)
        bench.record("the first use of a method", name, forward_ms=1e3 * seconds)
    for method in ("cg", "gmres", "direct"):
        bench.record(
            "from Ctrl-C to KeyboardInterrupt on 1M", method, forward_ms=1e3 * interruption(bench.device, method)
        )
