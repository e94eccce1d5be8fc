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


def first_solves(device: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "TSOLVE_CACHE_DIR": cache}
        command = [sys.executable, "-c", FIRST_SOLVE, device]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(4)]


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

    cold, *warm = first_solves(bench.device)
    bench.record("the first solve", "ever", forward_ms=1e3 * cold)
    bench.record("the first solve", "of a later process", forward_ms=1e3 * statistics.median(warm))
    for method in ("cg", "gmres", "direct"):
        bench.record(
            "from Ctrl-C to KeyboardInterrupt on 1M", method, forward_ms=1e3 * interruption(bench.device, method)
        )
