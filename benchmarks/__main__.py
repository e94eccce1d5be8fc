"""Time tsolve beside other libraries, and write a CSV file and plots."""

import argparse
import importlib
import itertools
import math
import os
import warnings
from pathlib import Path

import torch

from . import matrices, plots
from .harness import Bench
from .peaks import refuse_more_than_the_host_has
from .results import Results, describe_machine

USUAL = ["products", "batched", "solves", "triangular", "gradient", "layers"]
FURTHER = ["field", "multigrid", "eigen", "fits", "iterations", "steps", "shapes", "systems", "direct", "adapters"]
FURTHER += ["memory", "latency", "small", "huge", "from_jax"]
SUITES = {name: importlib.import_module(f"{__package__}.suites.{name}") for name in USUAL + FURTHER}


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:12}{str(suite.__doc__).splitlines()[0]}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=f"{__doc__}\n\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"by default the first {len(USUAL)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--matrix", default="wide", help="of products, solves and triangular: " + matrices.KINDS)
    add("--mirror", default=matrices.COLLECTION, metavar="URL", help="of the SuiteSparse Matrix Collection")
    add("--matrices", type=Path, metavar="FOLDER", help="Matrix Market files for gradient, shapes and direct")
    add("--only", nargs="+", default=[], metavar="WORD", help="run the cases whose heading has all these words")
    add("--without", nargs="+", default=[], metavar="WORD", help="leave out the libraries with one of these words")
    add("--seconds", type=float, default=1.0, help="to time each library in each case for, but at least one call")
    add("--calling-thread", action="store_true", help="run torch's backward passes there, and not on its GPU thread")
    add("--output", type=Path, metavar="FOLDER", help="a new folder for the results")
    return parser


def main(arguments: list[str] | None = None) -> None:
    args = (parser := _parser()).parse_args(arguments)
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}: choose from {', '.join(SUITES)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if not 0 <= args.seconds < math.inf:
        parser.error("--seconds must be finite and not negative")
    if args.matrices is not None and not args.matrices.is_dir():
        parser.error(f"{args.matrices} is not a folder")
    if args.output is not None and args.output.exists():
        parser.error(f"{args.output} exists, and results are never overwritten")
    try:
        name, problem = matrices.load(args.matrix, args.mirror, args.device)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

    # JAX would otherwise take most of the GPU for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.simplefilter("ignore")  # The peers warn that they did not converge, and torch that CSR is in beta.
    torch.autograd.set_multithreading_enabled(not args.calling_thread)
    refuse_more_than_the_host_has(args.device)
    numbered = (Path("benchmark-results", f"{args.device}-{number}") for number in itertools.count(1))
    folder = args.output or next(path for path in numbered if not path.exists())
    folder.mkdir(parents=True)
    results = Results(folder / "results.csv", machine := describe_machine(args.device))
    print(*machine.values(), sep=", ")
    for suite in args.suites or USUAL:
        torch.manual_seed(0)
        choices = args.matrices, args.only, args.without, args.seconds
        SUITES[suite].run(Bench(suite, args.device, name, problem, *choices, results))
    print("\nWrote", results.path, *plots.draw(results.path, folder), sep="\n  ")


if __name__ == "__main__":
    main()
