"""Solve the system in a file with default options, forward and adjoint, and say how it went.

python docs/examples/solve_file.py matrix.mtx.gz [rhs.mtx] [--device cuda]
"""

import argparse
import sys
import time
import warnings

import torch
from torch import Tensor

import tsolve

ROUNDING_FLOOR = 2  # The last value of `info.status` that is not a failure.


def read_system(matrix_path: str, rhs_path: str | None, device: torch.device) -> tuple[tsolve.SparseMatrix, Tensor]:
    """A and b. Without a file for it, b = A x for a random x."""
    A = tsolve.io.read(matrix_path, device=device)
    if A.shape == (1,):  # An array file of one column is read as a vector.
        A = A.reshape(1, 1)
    if len(A.shape) != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(f"{matrix_path}: the matrix must be square, but its shape is {tuple(A.shape)}")
    A = tsolve.as_sparse(A)
    # Checked here because a header may claim any size, and the vectors below are as long as it says.
    if A.pattern.nnz < A.shape[0]:
        raise ValueError(f"{matrix_path}: the matrix is singular: it has fewer entries than rows")
    if rhs_path is None:
        return A, A @ torch.randn(A.shape[1], dtype=A.dtype, device=device)

    b = tsolve.io.read(rhs_path, device=device)
    if b.shape[0] != A.shape[0] or 0 in b.shape:
        raise ValueError(f"{rhs_path}: shape {tuple(b.shape)} does not fit a matrix of shape {tuple(A.shape)}")
    dtype = torch.promote_types(A.dtype, b.dtype)
    return A.to(dtype), b.to_dense().to(dtype)


def report(name: str, info, seconds: float) -> None:
    method = info.method if info.preconditioner is None else f"{info.method} with {info.preconditioner}"
    iterations, residual = int(info.iterations.max()), float(info.residual.max())
    print(f"{name}: method {method}, iterations {iterations}, residual {residual:.1e}, time {seconds:.3f} s")
    for fallback in info.fallbacks:
        print(f"  tried first: {fallback}")


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def solve_both_ways(A: tsolve.SparseMatrix, b: Tensor) -> None:
    start = clock(A.device)
    x, info = tsolve.solve_ex(A, b.requires_grad_())
    seconds = clock(A.device) - start
    if (info.status > ROUNDING_FLOOR).any():
        raise tsolve.SolveError(f"the solve failed: {info}")
    report("forward", info, seconds)

    # The backward pass solves Aᴴ λ = g.
    g = A.mH @ torch.randn_like(x)
    start = clock(A.device)
    with warnings.catch_warnings():
        # Under solve_ex, a failed adjoint solve is only a warning.
        warnings.filterwarnings("error", "the adjoint solve failed", RuntimeWarning)
        x.backward(g)
    report("adjoint", info.adjoint, clock(A.device) - start)


def available_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # Which of them depends on the build of torch.
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Solve the system in a file, forward and adjoint.")
    parser.add_argument("matrix", help="a Matrix Market file, plain or gzipped, or a SciPy .npz")
    parser.add_argument("rhs", nargs="?", help="a file with the right-hand side (default: A x for a random x)")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda:0 (default: cpu)")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    try:
        A, b = read_system(args.matrix, args.rhs, available_device(args.device))
        print(A)
        solve_both_ways(A, b)
    except (OSError, ValueError, tsolve.SolveError, RuntimeWarning) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
