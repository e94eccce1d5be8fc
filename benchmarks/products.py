"""Products through the public interface, with a known pattern and fresh values, beside the peers.

python -m benchmarks.products --device cuda [--parts gradient vector] [--matrices FOLDER]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tsolve

from .harness import Work, copy_bandwidth, median_seconds, race, start
from .problems import arrow, from_files, laplacian, power_law

# Small products are timed in a train of calls, as a loop would make them.
TRAIN = 20


def with_gradients(function: Callable[..., Tensor], matrix: Tensor, dense: Tensor, upstream: Tensor) -> Work:
    """Both gradients are computed, and the dense operand's is returned for comparison."""
    inputs = matrix.detach().requires_grad_(), dense.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(*inputs), inputs, upstream)[1]


def sparse_mm(A: Tensor, x: Tensor) -> Tensor:
    import torchsparsegradutils

    return torchsparsegradutils.sparse_mm(A, x)


def gradient(args: argparse.Namespace) -> None:
    A = laplacian("wide", torch.float32, args.device).matrix()
    x, upstream = torch.randn(2, A.shape[1], 128, device=args.device)
    csr, coo, shuffle = A.to_torch(), A.to_torch(torch.sparse_coo), torch.randperm(A.pattern.nnz, device=args.device)
    shuffled = tsolve.Pattern(A.pattern.rows[shuffle], A.pattern.cols[shuffle], A.shape)
    entrants = {
        "tsolve": (lambda values, x: A.with_values(values) @ x, A.values),
        "tsolve, given torch's CSR": (tsolve.matmul, csr),
        "tsolve, given torch's COO": (tsolve.matmul, coo),
        "tsolve, entries shuffled": (lambda values, x: tsolve.SparseMatrix(shuffled, values) @ x, A.values[shuffle]),
        "torch.sparse.mm, CSR": (torch.sparse.mm, csr),
        "torchsparsegradutils, CSR": (sparse_mm, csr),
    }
    if args.device == "cpu":  # There torch's backward pass may make a dense matrix, which would take 60 GB.
        del entrants["torch.sparse.mm, CSR"]
    work = {name: partial(with_gradients, *entrant, x, upstream) for name, entrant in entrants.items()}
    race("wide × 128 columns, float32, forward and backward", work, rounds=9 if args.device == "cuda" else 3)
    if args.device == "cuda":
        with torch.autograd.set_multithreading_enabled(False):
            race("The same, with the backward pass in the calling thread", work)


def _beside_torch(title: str, ours: Work, theirs: Work, calls: int = TRAIN) -> float:
    def train(work: Work) -> None:
        for _ in range(calls):
            work()

    mine, other = (result.values() if result.is_sparse_csr else result for result in (ours(), theirs()))
    difference = (mine - other).abs().max() / other.abs().max()
    times = median_seconds({"ours": partial(train, ours), "theirs": partial(train, theirs)}, rounds=2)
    mine, other = (taken / calls for taken in times.values())
    print(f"  {title:48}{mine * 1e6:9.1f}{other * 1e6:9.1f}{other / mine:7.2f} ×  {difference:.0e}", flush=True)
    return mine


def _times(title: str, A: tsolve.SparseMatrix, *columns: int) -> float:
    x, pattern, values, csr = A.values.new_empty(A.shape[1], *columns).normal_(), A.pattern, A.values, A.to_torch()
    calls = TRAIN if A.device.type == "cuda" else 1
    A @ x  # Which chooses the storage.
    title = f"{title}, {A.pattern._structure.storage}"
    return _beside_torch(title, lambda: tsolve.SparseMatrix(pattern, values) @ x, lambda: csr @ x, calls)


def vector(args: argparse.Namespace) -> None:
    print("\nmat-vec in double precision: µs for tsolve and for torch's CSR, their ratio and the largest difference")
    large, bandwidth = laplacian("16M", torch.float64, args.device), copy_bandwidth(args.device)
    # Each value with a two-byte offset, and for each row a pointer, an element of x and one of y.
    moved = large.values.nbytes + 2 * len(large.values) + large.crow.nbytes + 2 * large.b.nbytes
    rate = moved / _times("16M", large.matrix())
    print(f"  that is {rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of the copy bandwidth of {bandwidth / 1e9:,.0f}")
    del large
    for name in ("1M", "wide"):
        _times(name, laplacian(name, torch.float64, args.device).matrix())
    _times("elasticity 48³", tsolve.gallery.elasticity((48, 48, 48), device=args.device))
    _times("power law", power_law(2**20, torch.float64, args.device))
    _times("arrow", arrow(2**20, torch.float64, args.device))
    for name, A in from_files(args.matrices, args.device):
        _times(name, A)


def columns(args: argparse.Namespace) -> None:
    print("\nforward products: µs for tsolve and for torch's CSR, their ratio and the largest difference")
    matrices = {
        "wide": laplacian("wide", torch.float32, args.device).matrix(),
        "power law": power_law(2**17, torch.float32, args.device),
        "elasticity 24³": tsolve.gallery.elasticity((24, 24, 24), dtype=torch.float32, device=args.device),
    }
    for name, A in matrices.items():
        for count in (2, 7, 32, 128, 512):
            _times(f"{name} × {count}", A, count)
        for count in (4, 128):
            _other_products(name, A, count)
    if args.device == "cuda":  # On the CPU, torch has no such product in half precision.
        _times("wide × 128, float16", matrices["wide"].to(torch.float16), 128)


def _other_products(name: str, A: tsolve.SparseMatrix, count: int) -> None:
    u, v = A.values.new_empty(2, A.shape[0], count).normal_()
    csr, left, calls = A.to_torch(), u.T.contiguous(), TRAIN if A.device.type == "cuda" else 1
    _beside_torch(f"{count} × {name}", lambda: left @ A, lambda: left @ csr, calls)
    _beside_torch(
        f"sampled at {name}, rank {count}",
        lambda: tsolve.sampled_matmul(A.pattern, u, v.T).values,
        lambda: torch.sparse.sampled_addmm(csr, u, v.T, beta=0),
        calls,
    )


def batch(args: argparse.Namespace) -> None:
    members, n, entries = 128, 1024, 4096
    places = torch.stack([torch.randperm(n * n, device=args.device)[:entries].sort().values for _ in range(members)])
    owners = torch.arange(members, device=args.device).repeat_interleave(entries)
    pattern = tsolve.Pattern(places.flatten() // n, places.flatten() % n, (members, n, n), owners)
    A = tsolve.SparseMatrix(pattern, torch.randn(pattern.nnz, device=args.device))
    x, upstream = torch.randn(2, members, n, 64, device=args.device)
    csr, coo = A.to_torch(), A.to_torch(torch.sparse_coo)

    def loop() -> Work:
        parts = zip(csr.crow_indices(), csr.col_indices(), csr.values(), strict=True)
        matrices = [torch.sparse_csr_tensor(*part, (n, n)).requires_grad_() for part in parts]
        dense = x.detach().requires_grad_()
        return lambda: torch.autograd.grad(
            torch.stack(list(map(torch.sparse.mm, matrices, dense))), (dense, *matrices), upstream
        )[0]

    entrants = {
        "tsolve": (lambda values, x: A.with_values(values) @ x, A.values),
        "tsolve, given torch's CSR": (tsolve.matmul, csr),
        "tsolve, given torch's COO": (tsolve.matmul, coo),
        "torchsparsegradutils, CSR": (sparse_mm, csr),
        "torchsparsegradutils, COO": (sparse_mm, coo),
    }
    work = {name: partial(with_gradients, *entrant, x, upstream) for name, entrant in entrants.items()}
    title = f"{members} patterns of {n}² with {entries} entries × 64 columns, float32, forward and backward"
    race(title, work | {"a loop of torch.sparse.mm": loop}, rounds=3)


PARTS = {part.__name__: part for part in (gradient, vector, columns, batch)}

if __name__ == "__main__":
    arguments = start(__doc__, list(PARTS))
    for chosen in arguments.parts:
        PARTS[chosen](arguments)
