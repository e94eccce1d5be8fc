"""Forward products of other shapes and storages, beside torch's CSR."""

import operator
from functools import partial

import torch

import tsolve

from ..harness import Bench, Work
from ..problems import arrow, from_files, laplacian, power_law
from ..timing import copy_bandwidth
from .layers import calls_in_a_train, in_a_train


def beside_torch(bench: Bench, case: str, ours: Work, theirs: Work) -> dict[str, float]:
    calls = calls_in_a_train(bench.device)
    entrants = {name: partial(in_a_train, work, calls) for name, work in (("tsolve", ours), ("torch.sparse", theirs))}
    return bench.race(case, entrants, divided_by=calls)


def times(bench: Bench, case: str, A: tsolve.SparseMatrix, *columns: int) -> dict[str, float]:
    x, pattern, values, csr = A.values.new_empty(A.shape[1], *columns).normal_(), A.pattern, A.values, A.to_torch()
    return beside_torch(bench, case, lambda: tsolve.SparseMatrix(pattern, values) @ x, partial(operator.matmul, csr, x))


def vector(bench: Bench) -> None:
    device = bench.device
    if bench.wants(case := "16M × a vector"):
        large = laplacian("16M", torch.float64, device)
        # Each value with a two-byte offset, and for each row a pointer, an element of x and one of y.
        moved = large.values.nbytes + 2 * len(large.values) + large.crow.nbytes + 2 * large.b.nbytes
        if taken := times(bench, case, large.matrix()).get("tsolve"):
            print(f"  tsolve moves {moved / taken / copy_bandwidth(device):.0%} of the copy bandwidth")
        del large
    matrices = {name: lambda name=name: laplacian(name, torch.float64, device).matrix() for name in ("1M", "wide")}
    matrices["elasticity"] = partial(tsolve.gallery.elasticity, (48, 48, 48), device=device)
    matrices["power law"] = partial(power_law, 2**20, torch.float64, device)
    matrices["arrow"] = partial(arrow, 2**20, torch.float64, device)
    for name, make in matrices.items():
        if bench.wants(case := f"{name} × a vector"):
            times(bench, case, make())
    for name, A in from_files(bench.folder, device):
        times(bench, f"{name} × a vector", A)


def other_products(bench: Bench, name: str, A: tsolve.SparseMatrix, count: int = 128) -> None:
    u, v = A.values.new_empty(2, A.shape[0], count).normal_()
    csr, left = A.to_torch(), u.T.contiguous()
    beside_torch(bench, f"{count} rows × {name}", lambda: left @ A, lambda: left @ csr)
    beside_torch(
        bench,
        f"rank {count} sampled at {name}",
        lambda: tsolve.sampled_matmul(A.pattern, u, v.T).values,
        lambda: torch.sparse.sampled_addmm(csr, u, v.T, beta=0).values(),
    )


def run(bench: Bench) -> None:
    vector(bench)
    matrices = {
        "wide": laplacian("wide", torch.float32, bench.device).matrix(),
        "power law of 2¹⁷": power_law(2**17, torch.float32, bench.device),
        "elasticity on 24³": tsolve.gallery.elasticity((24, 24, 24), dtype=torch.float32, device=bench.device),
    }
    for name, A in matrices.items():
        for count in (2, 7, 32, 128, 512):
            times(bench, f"{name} × {count} columns", A, count)
        other_products(bench, name, A)
