"""Differentiable sparse linear algebra for PyTorch: right, or it says so."""

import torch as _torch

from . import backend, compat, distributed, gallery, io, nn
from ._constructors import block_diag, diags, eye
from ._convert import as_sparse
from ._dirichlet import dirichlet
from ._driver.errors import PrecisionWarning, SolveError
from ._driver.options import AMG, GMRES, BlockJacobi
from ._lstsq import lstsq
from ._matrix import SparseMatrix
from ._operator import LinearOperator
from ._products import matmul, sampled_matmul
from ._solve import Solver, logdet, solve, solve_ex
from ._sparsity import Pattern
from ._triangular import solve_triangular

__all__ = [
    "AMG",
    "GMRES",
    "BlockJacobi",
    "LinearOperator",
    "Pattern",
    "PrecisionWarning",
    "SolveError",
    "Solver",
    "SparseMatrix",
    "as_sparse",
    "backend",
    "block_diag",
    "compat",
    "diags",
    "dirichlet",
    "distributed",
    "eye",
    "gallery",
    "io",
    "logdet",
    "lstsq",
    "matmul",
    "nn",
    "sampled_matmul",
    "solve",
    "solve_ex",
    "solve_triangular",
]

# Stored files and tracebacks then name the public place, which stays when private modules move.
for _public in (AMG, GMRES, BlockJacobi, LinearOperator, Pattern, PrecisionWarning, SolveError, Solver, SparseMatrix):
    _public.__module__ = __name__

# Both are loaded through constructors that check their arguments, so `weights_only=True` may admit them.
_torch.serialization.add_safe_globals([Pattern, SparseMatrix])
