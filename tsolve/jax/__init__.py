"""Sparse solves and products for JAX, on tsolve's own kernels.

_functions.py     the public functions, which check the arguments and broadcast them
_primitives.py    three JAX primitives, with their rules for derivatives and for vmap
_evaluation.py    what each primitive computes, on torch tensors
_contexts.py      how a derivative finds the factors or the preconditioner of its forward solve
_exchange.py      how JAX's memory gets to torch, with jit and without
"""

import tsolve_jax as _  # noqa: F401 (if JAX is missing, this says how to install it)

from ._functions import matmul, solve, solve_ex

__all__ = ["matmul", "solve", "solve_ex"]

for _public in (matmul, solve, solve_ex):
    _public.__module__ = __name__
