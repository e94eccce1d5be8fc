"""Multigrid on meshes in 3D, beside Jacobi and, on one CPU thread, PETSc's GAMG.

It is a forward and a backward pass to 1e-8 in double precision. The CPU's systems have a quarter of the unknowns.
"""

import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tsolve

from .. import field, rivals
from ..harness import Bench, Variant
from ..peaks import peak_bytes
from ..problems import Problem
from ..solvers import Limits, Solve
from ..timing import seconds
from .field import ours
from .gradient import Inversion

JACOBI = {"method": "cg", "preconditioner": "jacobi"}


def _multigrid(points: np.ndarray | None, device: str) -> dict[str, Any]:
    return {"preconditioner": tsolve.AMG(coordinates=None if points is None else torch.from_numpy(points).to(device))}


def _on_new_pattern(A: tsolve.SparseMatrix) -> tsolve.SparseMatrix:
    return tsolve.SparseMatrix(tsolve.Pattern(A.pattern.rows, A.pattern.cols, A.shape), A.values)


def _on_system(bench: Bench, name: str) -> None:
    system = field.SYSTEMS[name](np.random.default_rng(0), 0.25 if bench.device == "cpu" else 1)
    choices = {"tsolve, multigrid": _multigrid(system.points, bench.device), "tsolve": {}, "tsolve, Jacobi": JACOBI}
    entrants = {library: partial(ours, system, bench.device, **options) for library, options in choices.items()}
    if bench.device == "cpu":
        entrants["PETSc, GAMG"] = partial(rivals.gamg, system)
    for prepare in list(entrants.values())[:2]:  # So that the first calls in the race load no kernels.
        (work := prepare()).backward(work.forward())
    bench.race(name, entrants, error=lambda x: system.worst_residual(x.numpy(force=True)))


def _plain_step(bench: Bench, case: str, steps: int = 300) -> None:
    matrix = field.heat(np.random.default_rng(0), 1).member(0)
    solve = Solve(problem := Problem.of(tsolve.as_sparse(matrix).to(bench.device)), "cg", Limits(steps))
    entrants = {"tsolve": solve.tsolve} | solve.peers_at_their_best()
    bench.race(case, entrants, Variant(), error=problem.relative_residual, divided_by=steps)


def _on_cube(bench: Bench, case: str, shape: tuple[int, ...]) -> None:
    """The first pass's memory includes the pattern's, but not the values."""
    A = tsolve.gallery.elasticity(shape, device=bench.device)
    choices = {"tsolve, multigrid": _multigrid(field.nodes_of(shape), bench.device), "tsolve": {}}
    choices["tsolve, Jacobi"], inversion = JACOBI, Inversion(A)
    for library, options in choices.items():
        peak = peak_bytes(partial(inversion.ours, is_new=True, **options), bench.device, library)
        bench.record(f"the first pass on {case}", library, peak_mb=peak / 1e6)
    entrants = {name: Inversion(_on_new_pattern(A)).entrant(**options) for name, options in choices.items()}
    bench.race(case, entrants, error=inversion.residual)


def _set_up(bench: Bench, case: str, A: tsolve.SparseMatrix, multigrid: dict[str, Any]) -> None:
    """A solve that ends after a step or so, less the same with Jacobi."""
    b: Tensor = torch.randn_like(A.diagonal())

    def time(options: dict[str, Any], *, is_new: bool) -> float:
        matrices = (_on_new_pattern(A) if is_new else A for _ in range(5))
        return statistics.median(seconds(partial(tsolve.solve, each, b, rtol=0.9, **options)) for each in matrices)

    for library, is_new in (("tsolve, new pattern", True), ("tsolve, known pattern", False)):
        taken = time(multigrid | {"method": "cg"}, is_new=is_new) - time(JACOBI, is_new=is_new)
        bench.record(case, library, forward_ms=1e3 * taken)
        print(f"  that is {len(b) / taken / 1e6:.1f} million unknowns a second")


def run(bench: Bench) -> None:
    threads, device = torch.get_num_threads(), bench.device
    cube, cells = ((32,) * 3, (64,) * 3) if device == "cpu" else ((96,) * 3, (200,) * 3)
    torch.set_num_threads(1 if device == "cpu" else threads)
    for name in filter(bench.wants, ("heat", "beam", "simp3d")):
        _on_system(bench, name)
    if device == "cuda" and bench.wants(case := "a step of cg on heat", Variant()):
        _plain_step(bench, case)
    if bench.wants(case := f"elasticity on {cube[0]}³"):
        _on_cube(bench, case, cube)
    if bench.wants(case := f"the set-up for Poisson on {cells[0]}³"):
        _set_up(bench, case, tsolve.gallery.poisson(cells, device=device), _multigrid(None, device))
    if bench.wants(case := f"the set-up for elasticity on {cube[0]}³"):
        _set_up(bench, case, tsolve.gallery.elasticity(cube, device=device), _multigrid(field.nodes_of(cube), device))
    torch.set_num_threads(threads)
