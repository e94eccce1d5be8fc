"""Peak GPU memory of a forward and backward pass with Jacobi on 16M.

It counts everything that torch's allocator holds: the pattern, the values, b, x, both gradients and all
temporaries. The first pass also analyses the pattern and its transpose.
"""

import gc

import torch

import tsolve

from ..harness import Bench
from ..problems import laplacian


def run(bench: Bench) -> None:
    if bench.device != "cuda":
        return print("\nThe memory suite needs a GPU")
    gc.collect()
    before = torch.cuda.memory_allocated()  # What earlier suites have left, such as the gallery's patterns.
    rows, cols, values, b = laplacian("16M", torch.float64, "cuda")[2:]
    torch.cuda.reset_peak_memory_stats()
    pattern = tsolve.Pattern(rows, cols, (len(b), len(b)))
    del rows, cols
    values.requires_grad_(), b.requires_grad_()
    for name, options in [
        ("first pass, 100 steps", {"rtol": 0, "max_iterations": 100}),
        ("later pass, 100 steps", {"rtol": 0, "max_iterations": 100}),
        ("later pass, 1,000 steps", {"rtol": 0, "max_iterations": 1000}),
    ]:
        tsolve.solve(tsolve.SparseMatrix(pattern, values), b, **options).square().sum().backward()
        bench.record("all memory on 16M", name, peak_mb=(torch.cuda.max_memory_allocated() - before) / 1e6)
        values.grad = b.grad = None
        torch.cuda.reset_peak_memory_stats()
