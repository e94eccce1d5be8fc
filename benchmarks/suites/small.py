"""Small solves, whose time is the host's: beside a dense solve, and replayed as a CUDA graph.

One graph holds a direct solve, beside cuDSS where that is installed. The other holds a whole training step of
docs/examples/darcy_inversion.py, and its kernels' own time comes from torch's profiler.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import tsolve

from .. import rivals
from ..field import System
from ..harness import Bench, differentiated
from ..timing import now

_REPLAYS = 50


def darcy_step(size: int, device: str) -> Callable[[], Tensor]:
    sys.path.insert(0, str(Path(__file__).parents[2] / "docs" / "examples"))
    import darcy_inversion as darcy

    truth, wells, sensors = (
        darcy.buried_river(size),
        darcy.lattice(darcy.WELLS, size),
        darcy.lattice(darcy.SENSORS, size),
    )
    truth, wells, sensors = truth.to(device), wells.to(device), sensors.to(device)
    readings, z = darcy.measure(truth, wells, sensors), torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.Adam([z], lr=3 / size, betas=(0.85, 0.96), fused=True, capturable=True)

    def step() -> Tensor:
        loss, misfit = darcy.objective(z, readings, wells, sensors)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return misfit

    return step


def median_ms(call: Callable[[], object]) -> float:
    def timed() -> float:
        start, _, end = now(), call(), now()
        return end - start

    return 1e3 * statistics.median(timed() for _ in range(_REPLAYS))


def replay_darcy(bench: Bench) -> None:
    step, case = darcy_step(64, bench.device), "a training step of the Darcy example"
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(300):  # After these the field hardly changes, and so neither does the number of iterations.
            step()
        bench.record(case, "eager", forward_ms=median_ms(step))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        misfit = step()
    bench.record(case, "replayed", forward_ms=median_ms(graph.replay), error=misfit.item())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        median_ms(graph.replay)
    kernels = [event.device_time for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    bench.record(case, "its kernels alone", forward_ms=sum(kernels) / 1e3 / _REPLAYS, calls=len(kernels) / _REPLAYS)


def replay_direct(bench: Bench) -> None:
    A = tsolve.gallery.poisson((64, 64), torch.randn(64, 64, dtype=torch.float64).exp().to(bench.device))
    values, b = A.values.requires_grad_(), torch.randn(4096, dtype=A.dtype).to(bench.device)
    system = System.of("definite", [A.to_scipy()], [b.cpu().numpy()])

    def step() -> Tensor:
        x = tsolve.solve(A.with_values(values), b, method="direct")
        torch.autograd.grad(x, values, b)
        return x.detach()

    def replayed() -> Callable[[], Tensor]:
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x = step()
        return lambda: (graph.replay(), x)[1]

    def by_cudss() -> Callable[[], Tensor]:
        work = rivals.cudss(system)
        return lambda: work.backward(work.forward())

    entrants = {"replayed": replayed, "eager": lambda: step, "cuDSS": by_cudss}
    bench.race(
        "a direct solve and its gradient on 64²", entrants, error=lambda x: system.worst_residual(x.cpu().numpy())
    )


def run(bench: Bench) -> None:
    A = tsolve.gallery.poisson((8, 8), torch.randn(8, 8, dtype=torch.float64).exp().to(bench.device))
    b, weights = torch.randn(2, 64, dtype=A.dtype).to(bench.device)
    entrants = {
        "torch.linalg.solve": partial(differentiated, torch.linalg.solve, A.to_dense(), b, weights),
        "tsolve": partial(
            differentiated, lambda values, b: tsolve.solve(A.with_values(values), b), A.values, b, weights
        ),
    }
    bench.race("64 unknowns", entrants)
    if bench.device == "cuda":
        replay_direct(bench)
    if bench.device == "cuda" and bench.wants("Darcy"):
        replay_darcy(bench)
