"""The time of one Krylov step, from a whole call with a fixed number of them.

tsolve gets a known pattern and fresh values, so its time includes packing the values and checking the true residual.
"""

from functools import partial
from typing import NamedTuple

import torch

import tsolve

from .. import formats
from ..harness import Bench, Variant
from ..problems import Problem, arrow, laplacian, power_law
from ..solvers import Limits, Solve
from ..timing import copy_bandwidth


class Case(NamedTuple):
    problem: str
    steps: int
    dtype: torch.dtype = torch.float64
    method: str = "cg"


CASES = {
    "cpu": [Case("small", 100), Case("wide", 100), Case("1M", 50)],
    "cuda": [
        Case("small", 100),
        Case("wide", 300, torch.float32),
        Case("wide", 300),
        Case("1M", 300),
        Case("16M", 100),
        Case("wide", 300, method="bicgstab"),
        Case("wide", 300, method="minres"),
        Case("small", 300, method="gmres"),
        Case("wide", 300, method="gmres"),
    ],
}


def bytes_per_cg_step(problem: Problem) -> int:
    """For a loop that keeps nothing on the chip: the values, and its passes over a vector.

    On the CPU each value has a two-byte offset, and there are ten passes. On a GPU the rows of a grid share their
    offsets, and there are seven.
    """
    offsets, passes = (2 * len(problem.values), 10) if problem.b.is_cpu else (0, 7)
    return problem.values.nbytes + offsets + passes * problem.b.nbytes


def on_grids(bench: Bench) -> None:
    bandwidth = copy_bandwidth(bench.device)
    for name, steps, dtype, method in CASES[bench.device]:
        if not bench.wants(case := f"a step of {method} on {name}", variant := Variant(dtype=dtype)):
            continue
        solve = Solve(problem := laplacian(name, dtype, bench.device), method, Limits(steps))
        entrants = {"tsolve": solve.tsolve} | solve.peers_at_their_best()
        times = bench.race(case, entrants, variant, error=problem.relative_residual, divided_by=steps)
        if method == "cg" and "tsolve" in times:
            rate = bytes_per_cg_step(problem) / times["tsolve"]
            print(f"  from memory, that would be {rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of the copy bandwidth")


def on_other_storages(bench: Bench, steps: int = 50) -> None:
    matrices = {
        "elasticity": partial(tsolve.gallery.elasticity, (48, 48, 48), device=bench.device),
        "power law": partial(power_law, 2**20, torch.float64, bench.device),
        "arrow": partial(arrow, 2**20, torch.float64, bench.device),
    }
    for name, make in matrices.items():
        if bench.wants(case := f"{steps} steps of cg on {name}", Variant()):
            solve = Solve(Problem.of(make()), "cg", Limits(steps))
            entrants = {"tsolve": solve.tsolve, formats.array_library(bench.device): solve.scipy_or_cupy}
            bench.race(case, entrants, Variant(), error=solve.problem.relative_residual)


def run(bench: Bench) -> None:
    on_grids(bench)
    on_other_storages(bench)
