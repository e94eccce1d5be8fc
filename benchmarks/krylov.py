"""The time of an iteration through `tsolve.solve`, beside the peers, at equal iteration counts.

python -m benchmarks.krylov --device cuda [--problems small wide] [--no-peers]

tsolve is given a known pattern and fresh values, so its time includes packing the values and checking the true
residual. The residual printed for every library is recomputed here.
"""

import argparse
import warnings
from typing import NamedTuple

import torch

import tsolve

from .harness import copy_bandwidth, describe_machine, median_seconds
from .krylov_peers import Solve, peers
from .problems import Problem, laplacian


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


def ours(problem: Problem, method: str, steps: int) -> Solve:
    pattern = tsolve.Pattern(problem.rows, problem.cols, problem.shape)
    options = {"method": method, "preconditioner": None, "rtol": 0, "max_iterations": steps}
    return lambda: tsolve.solve(tsolve.SparseMatrix(pattern, problem.values), problem.b, **options)


def bytes_per_cg_step(problem: Problem) -> int:
    """What tsolve's kernel must move: each value with a two-byte offset, and ten passes over a vector."""
    return problem.values.nbytes + 2 * len(problem.values) + 10 * problem.b.nbytes


def run(case: Case, device: str, bandwidth: float, *, with_peers: bool) -> None:
    problem = laplacian(case.problem, case.dtype, device)
    print(f"\n{case.method} on {case.problem}, {case.dtype}, {case.steps} steps, {len(problem.values):,} entries")
    contenders = {"tsolve": ours(problem, case.method, case.steps)}
    residuals = {"tsolve": problem.relative_residual(contenders["tsolve"]())}
    for name, prepare in peers(device, case.method).items() if with_peers else ():
        try:
            solve = prepare(problem, case.method, case.steps)
            residuals[name], contenders[name] = problem.relative_residual(solve()), solve
        except Exception as error:  # A peer that is missing or fails is a result too.
            print(f"  {name:22}{type(error).__name__}: {str(error).splitlines()[0][:90]}")

    times = median_seconds(contenders)
    for name, time in times.items():
        ratio = "" if name == "tsolve" else f"{time / times['tsolve']:7.2f} × tsolve's time"
        print(f"  {name:22}{time / case.steps * 1e6:9.1f} µs a step   residual {residuals[name]:.2e}{ratio}")
    if case.method == "cg":
        rate = bytes_per_cg_step(problem) * case.steps / times["tsolve"]
        print(f"  tsolve moves {rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of the copy bandwidth", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--problems", nargs="+", choices=["small", "wide", "1M", "16M"])
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # The peers warn that they did not converge.
    bandwidth = copy_bandwidth(args.device)
    print(f"{describe_machine(args.device)}\ncopy bandwidth {bandwidth / 1e9:,.0f} GB/s")
    for case in CASES[args.device]:
        if args.problems is None or case.problem in args.problems:
            run(case, args.device, bandwidth, with_peers=not args.no_peers)


if __name__ == "__main__":
    main()
