"""Peak GPU memory of a forward and backward pass on 16M, in bytes for each unknown.

python -m benchmarks.memory

It counts everything that torch's allocator holds: the pattern, the values, b, x, both gradients and all
temporaries. The first pass also analyses the pattern and its transpose.
"""

import torch

import tsolve

from .harness import describe_machine
from .problems import laplacian


def main() -> None:
    print(describe_machine("cuda"))
    _, rows, cols, values, b = laplacian("16M", torch.float64, "cuda")
    torch.cuda.reset_peak_memory_stats()
    pattern = tsolve.Pattern(rows, cols, (len(b), len(b)))
    del _, rows, cols
    values.requires_grad_(), b.requires_grad_()
    for name, options in [
        ("first pass, 100 steps", {"rtol": 0, "max_iterations": 100}),
        ("later pass, 100 steps", {"rtol": 0, "max_iterations": 100}),
        ("later pass, 1,000 steps", {"rtol": 0, "max_iterations": 1000}),
    ]:
        tsolve.solve(tsolve.SparseMatrix(pattern, values), b, **options).square().sum().backward()
        print(f"{name:26}{torch.cuda.max_memory_allocated() / len(b):6.0f} bytes an unknown")
        values.grad = b.grad = None
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
