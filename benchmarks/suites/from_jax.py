"""A gradient from JAX, under jit, beside the same gradient from torch: to 1e-8 in float64, with default options.

Each is timed as one call, and the error is the distance between the two gradients. The values alternate between two
sets, as they change in a training loop. With equal ones, `tsolve.jax` would skip the set-up that torch repeats.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import tsolve

from ..harness import Bench, Pass
from ..problems import laplacian
from .gradient import Inversion

# A pattern learns from its first solves.
_CALLS_TO_SETTLE = 4


def _from_torch(case: Inversion, sets: Sequence[Tensor]) -> Pass:
    leaves = itertools.cycle([values.clone().requires_grad_() for values in sets])

    def gradient() -> Tensor:
        x = tsolve.solve(case.A.with_values(values := next(leaves)), case.b)
        return torch.autograd.grad(x @ case.weights, values)[0]

    return Pass(gradient, calls_to_settle=_CALLS_TO_SETTLE)


def _from_jax(case: Inversion, sets: Sequence[Tensor]) -> Pass:
    import jax

    from tsolve.jax import solve

    jax.config.update("jax_enable_x64", True)
    b, weights, *arrays = (jax.dlpack.from_dlpack(tensor.clone()) for tensor in (case.b, case.weights, *sets))
    gradient = jax.jit(jax.grad(lambda values, b, weights: solve(case.A.pattern, values, b) @ weights))
    values = itertools.cycle(arrays)
    return Pass(
        lambda: torch.from_dlpack(gradient(next(values), b, weights).block_until_ready()),
        calls_to_settle=_CALLS_TO_SETTLE,
    )


def run(bench: Bench) -> None:
    for name in ["small", "512²"] if bench.device == "cpu" else ["small", "wide", "1M"]:
        if not bench.wants(heading := f"a gradient from JAX on {name}"):
            continue
        problem, entrants = laplacian(name, torch.float64, bench.device), {}
        for library, prepare in (("from torch", _from_torch), ("from JAX", _from_jax)):
            # Each has a pattern of its own, or it would find the other's factors there.
            entrants[library] = partial(prepare, Inversion(problem.matrix()), [problem.values, 1.01 * problem.values])
        times = bench.race(heading, entrants)
        if len(times) == 2:
            print(f"  JAX costs {times['from JAX'] / times['from torch'] - 1:+.1%}")
