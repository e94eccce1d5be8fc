"""CG on several ranks beside one, multigrid's steps, the memory of a rank, and the terms of the cost model.

torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed speed

Every rank has one thread. A time is that of the slowest rank, for a whole call divided by its steps.
"""

import argparse
import ctypes
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import tsolve
from tsolve._operators.sharded.group import Group
from tsolve._solvers.preconditioners.multigrid.partition import Partition
from tsolve.distributed import ShardedMatrix

from .field import nodes_of
from .peaks import resident, return_free_memory
from .problems import GRIDS, Problem, laplacian
from .results import describe_machine
from .solvers import UNREACHABLE
from .timing import seconds

STEPS = 300
PLAIN = {"method": "cg", "preconditioner": None, "rtol": 0, "max_iterations": STEPS}
JACOBI = PLAIN | {"preconditioner": "jacobi"}

_M_MMAP_THRESHOLD = -3

Work = Callable[[], object]


def block_of(problem: Problem, rank: int, ranks: int, block: int = 1) -> tuple[tsolve.SparseMatrix, Tensor]:
    """Copies, so that the whole problem can be freed."""
    n = len(problem.b)
    first, end = (n // block * part // ranks * block for part in (rank, rank + 1))
    own = slice(int(problem.crow[first]), int(problem.crow[end]))
    pattern = tsolve.Pattern(problem.rows[own] - first, problem.cols[own], (end - first, n))
    return tsolve.SparseMatrix(pattern, problem.values[own].clone()), problem.b[first:end].clone()


def sharded(problem: Problem, group: dist.ProcessGroup | None = None) -> tuple[ShardedMatrix, Tensor]:
    rows, b = block_of(problem, dist.get_rank(group), dist.get_world_size(group))
    return ShardedMatrix(rows, group), b


def torch_sla(problem: Problem) -> Work:
    from torch_sla import DSparseTensor

    entries, place = (
        (problem.values, problem.rows.long(), problem.cols.long()),
        (dist.get_rank(), dist.get_world_size()),
    )
    A = DSparseTensor.from_global_distributed(*entries, problem.shape, *place, partition_method="simple", verbose=False)
    limits = {"atol": UNREACHABLE, "rtol": 0, "maxiter": STEPS}
    return partial(A.solve_distributed_shard, A.scatter(problem.b), method="cg", preconditioner=None, **limits)


def slowest_seconds(contenders: Mapping[str, Work | None], rounds: int) -> dict[str, float]:
    """They take turns, after one round of warming up. A rank that has no part in one passes None."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            dist.barrier()
            samples[name].append(Group(None, None).listed(seconds(work) if work else 0.0).max())
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def speed(device: str) -> None:
    problem, ranks, is_first = laplacian("1M", torch.float64, device), dist.get_world_size(), dist.get_rank() == 0
    alone, (A, b) = dist.new_group([0]), sharded(problem)
    contenders = {
        f"ShardedMatrix, {ranks} ranks": partial(tsolve.solve, A, b, **PLAIN),
        "ShardedMatrix, one rank": partial(tsolve.solve, *sharded(problem, alone), **PLAIN) if is_first else None,
        "SparseMatrix, compiled loop": partial(tsolve.solve, problem.matrix(), problem.b, **PLAIN)
        if is_first
        else None,
    }
    try:
        contenders[f"torch-sla, {ranks} ranks"] = peer = torch_sla(problem)
        ours = tsolve.solve(A, b, **PLAIN)
        print(f"torch-sla's result differs by {(peer().to_local() - ours).norm() / ours.norm():.0e}")
    except ImportError as error:
        print(error)
    print(f"\nCG on 1M, {STEPS} steps")
    times = slowest_seconds(contenders, 7)
    for name, time in times.items():
        print(f"  {name:30}{time / STEPS * 1e3:8.2f} ms a step{time / next(iter(times.values())):7.2f} ×")


def multigrid_steps(device: str) -> None:
    rank, ranks, gallery = dist.get_rank(), dist.get_world_size(), tsolve.gallery
    print(f"\nSteps of CG with multigrid, in one process and on {ranks} ranks")
    cases = [(gallery.poisson, shape) for shape in ((256,) * 2, (1024,) * 2, (40,) * 3, (100,) * 3)]
    for make, shape in cases + [(gallery.elasticity, (side,) * 3) for side in (20, 40)]:
        torch.manual_seed(0)
        problem = Problem.of(make(shape, device=device))
        points = torch.from_numpy(nodes_of(shape)).to(device) if make is gallery.elasticity else None
        rows, b = block_of(problem, rank, ranks, 1 if points is None else 3)
        own = None if points is None else points[len(points) * rank // ranks : len(points) * (rank + 1) // ranks]
        shared = tsolve.solve_ex(ShardedMatrix(rows), b, preconditioner=tsolve.AMG(coordinates=own))[1]
        if rank == 0:
            alone = tsolve.solve_ex(problem.matrix(), problem.b, preconditioner=tsolve.AMG(coordinates=points))[1]
            print(f"  {make.__name__:12}{shape!s:18}{int(alone.iterations):4}{int(shared.iterations):4}")


def peak_bytes(prepare: Callable[[Problem], tuple[object, Tensor]], name: str, options: dict[str, object]) -> int:
    """Resident, above the interpreter's: the pattern's analysis, then a forward and a backward pass. Linux only."""
    return_free_memory()
    before, problem = resident(), laplacian(name, torch.float64, "cpu")
    rows, b = prepare(problem)
    del problem
    return_free_memory()
    A = rows if rows.shape[0] == rows.shape[1] else ShardedMatrix(rows)
    del rows
    A.values.requires_grad_()
    tsolve.solve(A, b.requires_grad_(), **options).square().sum().backward()
    return resident("VmHWM") - before


def memory(device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)  # Or the peak would hold a varying amount of freed memory.
    print("\nPeak memory on 1M on the CPU, forward and backward")
    for title, options in [("Jacobi", JACOBI), ("AMG", JACOBI | {"preconditioner": "amg", "max_iterations": 20})]:
        for name in ("512²", "1M"):  # The first loads the kernels.
            whole = peak_bytes(partial(block_of, rank=0, ranks=1), name, options) if rank == 0 else 0
            part = Group(None, None).listed(peak_bytes(partial(block_of, rank=rank, ranks=ranks), name, options)).max()
        if whole:
            share = f"{part * ranks / whole:.2f}/p"
            print(f"  {title:8}one process {whole / 1e6:5.0f} MB, a rank of {ranks} {part / 1e6:5.0f} MB: {share}")


def _multigrid_step(problem: Problem, group: dist.ProcessGroup | None) -> tuple[Work, int]:
    """A solve whose hierarchy is set up already, and its steps."""
    A, b = sharded(problem, group)
    solver = tsolve.Solver(A, method="cg", preconditioner="amg")
    return partial(solver.solve, b), int(solver.solve_ex(b)[1].iterations)


def terms(device: str) -> None:
    """Those of the cost model in docs/distributed.md."""
    group, alone, is_first = Group(None, None), dist.new_group([0]), dist.get_rank() == 0
    print(f"\nCG in ms a step, on one rank and on {group.size}")
    for name in ("small", "512²", "1M") if device == "cpu" else ("small", "1M", "16M"):
        problem = laplacian(name, torch.float64, device)
        for title, prepare in {
            "Jacobi": lambda problem, ranks: (partial(tsolve.solve, *sharded(problem, ranks), **JACOBI), STEPS),
            "multigrid": _multigrid_step,
        }.items():
            runs = {"one": prepare(problem, alone) if is_first else (None, 1)}
            runs |= {"all": prepare(problem, None)} if group.size > 1 else {}
            times = slowest_seconds({ranks: work for ranks, (work, _) in runs.items()}, 3)
            figures = (f"{times[ranks] / steps * 1e3:8.3f} ({steps} steps)" for ranks, (_, steps) in runs.items())
            print(f"  {name:8}{len(problem.b):12,} rows  {title:10}", *figures)
    side, sums = GRIDS["1M"].side, torch.zeros(2, device=device).double()
    calls = {"a reduction": lambda: [group.total(sums) for _ in range(STEPS)]}
    if group.size > 1:
        ghosts = torch.arange(side, device=device) + (group.rank + 1) % group.size * 2 * side
        nodes = Partition(group, 2 * side * np.arange(group.size + 1), ghosts)
        x = torch.zeros(1, nodes.width, 1, device=device)
        calls["an exchange of 4 kB"] = lambda: [nodes.fill_ghosts(x) for _ in range(STEPS)]
    for name, time in slowest_seconds(calls, 3).items():
        print(f"  {name}: {time / STEPS * 1e6:.0f} µs")


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torch_sla")
    parts = {"speed": speed, "steps": multigrid_steps, "terms": terms, "memory": memory}
    with (
        open(os.devnull, "w") as silence,
        redirect_stdout(sys.stdout if os.environ.get("RANK", "0") == "0" else silence),
    ):
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
        parser.add_argument("part", choices=parts, help="one a run, since what the others leave behind hides memory")
        args = parser.parse_args()
        if args.device == "cuda" and args.part == "memory":
            parser.error("memory is measured on the CPU")
        print(*describe_machine(args.device).values(), sep=", ")
        if args.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
        parts[args.part](args.device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
