"""Systems from applications, beside cuDSS on a GPU and PARDISO on the CPU.

It is a forward and a backward pass to 1e-8 in double precision. The CPU's systems have a quarter of the unknowns.
"""

import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tsolve
from tsolve._kernels.multifrontal.analysis import Analysis

from .. import rivals
from ..field import SYSTEMS, System
from ..harness import Bench, Pass
from ..solvers import account

OURS = {"tsolve": {}, 'tsolve, "direct"': {"method": "direct"}}


def size_of_factors(A: tsolve.SparseMatrix, system: System) -> str:
    """No public name tells this, so it comes from the analysis that the pattern keeps."""
    *_, analysis = (each for each in A.pattern._structure.by_rows.kept.values() if isinstance(each, Analysis))
    count, itemsize = len(system.values) * (1 + (system.kind == "general")), system.values.itemsize
    operations = 2 * count * analysis.multiply_adds * (itemsize // 8) ** 2
    return f", factors of {count * itemsize * analysis.entries / 1e6:.0f} MB and {operations / 1e9:.3g} GFLOP"


def ours(system: System, device: str, **options: Any) -> Pass:
    """On a pattern of its own, so that its first call includes all analysis."""
    rows, cols = (torch.from_numpy(indices).to(device) for indices in system.pattern.tocoo().coords)
    values, b = (torch.from_numpy(array).to(device) for array in (system.values, system.b))
    A = tsolve.SparseMatrix(tsolve.Pattern(rows, cols, system.pattern.shape), values.requires_grad_())

    def remark() -> str:
        x, info = tsolve.solve_ex(A, b, **options)
        torch.autograd.grad(x, values, b)
        return account(info) + (size_of_factors(A, system) if info.method == "direct" else "")

    def forward() -> Tensor:
        return tsolve.solve(A.with_values(1 * values), b, **options)

    return Pass(forward, lambda x: torch.autograd.grad(x, values, b), remark, calls_to_settle=12)


def run(bench: Bench) -> None:
    name_of_rival, rival, scale = (
        ("PARDISO", rivals.pardiso, 0.25) if bench.device == "cpu" else ("cuDSS", rivals.cudss, 1)
    )
    ratios: dict[str, list[float]] = {library: [] for library in OURS}
    for name, make in SYSTEMS.items():
        if not bench.wants(name):
            continue
        system = make(np.random.default_rng(0), scale)
        entrants = {library: partial(ours, system, bench.device, **options) for library, options in OURS.items()}
        entrants[name_of_rival] = partial(rival, system)
        times = bench.race(name, entrants, error=lambda x, system=system: system.worst_residual(x.numpy(force=True)))
        for library in OURS.keys() & times.keys() if name_of_rival in times else ():
            ratios[library].append(times[library] / times[name_of_rival])
    for library, own in ratios.items():
        if own:
            mean = statistics.geometric_mean(own)
            print(f"{library} takes {mean:.2f}× the time of {name_of_rival}, as a geometric mean")
