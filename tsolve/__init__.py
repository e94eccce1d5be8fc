"""Differentiable sparse linear algebra for PyTorch: right, or it says so."""

import sys as _sys

from torch.serialization import add_safe_globals as _add_safe_globals

from . import backend, compat, distributed, gallery, io, nn
from ._operators.matrix_free import LinearOperator
from ._ops.cholesky import cholesky
from ._ops.eigsh import eigsh, eigsh_ex
from ._ops.logdet import logdet, slogdet
from ._ops.lstsq import lstsq
from ._ops.matmul import matmul, sampled_matmul
from ._ops.root import root, root_ex
from ._ops.solve import solve, solve_ex
from ._ops.solver import Solver
from ._ops.torch_functions import register_torch_functions as _register_torch_functions
from ._ops.triangular import solve_triangular
from ._solvers import info as _info
from ._solvers.krylov.gmres import GMRES
from ._solvers.preconditioners.block_jacobi import BlockJacobi
from ._solvers.preconditioners.multigrid.options import AMG
from ._sparse.constructors import block, block_diag, diags, eye, kron
from ._sparse.dirichlet import dirichlet
from ._sparse.errors import PrecisionWarning, SolveError
from ._sparse.matrix import SparseMatrix, as_sparse
from ._sparse.pattern import Pattern
from ._torch.fork import register_fork_handlers as _register_fork_handlers

__version__ = "0.3.0"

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
    "block",
    "block_diag",
    "cholesky",
    "compat",
    "diags",
    "dirichlet",
    "distributed",
    "eigsh",
    "eigsh_ex",
    "eye",
    "gallery",
    "io",
    "kron",
    "logdet",
    "lstsq",
    "matmul",
    "nn",
    "root",
    "root_ex",
    "sampled_matmul",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
]

# Stored files and tracebacks then name the public place, which stays when private modules move.
for _public in map(globals().get, __all__):
    if callable(_public):
        _public.__module__ = __name__

# Earlier releases stored the public functions under the names of these private modules.
for _name in ("_constructors", "_convert", "_dirichlet", "_lstsq", "_products", "_solve", "_triangular"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
for _name in ("_compat", "_compat.krylov", "_compat.libraries"):
    _sys.modules[f"{__name__}.{_name}"] = compat

# Release 0.1 stored an Info under this module name, so that name must always lead to the class.
_info.Info.__module__ = "tsolve._driver.info"
_sys.modules[_info.Info.__module__] = _info

# Both are loaded through constructors that check their arguments, so `weights_only=True` may admit them.
_add_safe_globals([Pattern, SparseMatrix])

_register_torch_functions()
_register_fork_handlers()
