"""tsolve's back end on JAX."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError("JAX is not installed: run pip install 'tsolve[jax]'", name="jax")

from .solvers import Jax

__all__ = ["backend"]

backend = Jax()
