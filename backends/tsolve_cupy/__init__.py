"""tsolve's back end on CuPy and cuSPARSE."""

import importlib.util

if importlib.util.find_spec("cupy") is None:
    raise ModuleNotFoundError("CuPy is not installed: run pip install 'tsolve[cupy]'", name="cupy")

from .solvers import CuPy

__all__ = ["backend"]

backend = CuPy()
