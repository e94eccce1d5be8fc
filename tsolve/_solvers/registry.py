"""The methods and preconditioners that the options of `solve` can select. Nothing else knows them by name."""

from .direct.solver import Direct
from .external.function import UserMethod
from .krylov.bicgstab import BiCGSTAB
from .krylov.cg import CG
from .krylov.fgmres import FlexibleGMRES
from .krylov.gmres import RestartedGMRES
from .krylov.minres import MINRES
from .preconditioners.block_jacobi import BlockInverses
from .preconditioners.function import UserPreconditioner
from .preconditioners.incomplete import IncompleteCholesky, IncompleteLU
from .preconditioners.jacobi import Jacobi
from .preconditioners.multigrid.preconditioner import Multigrid
from .preconditioners.nested import NestedSolver
from .protocol import LinearSolver, Preconditioner

METHODS: tuple[LinearSolver, ...] = (
    CG(),
    BiCGSTAB(),
    MINRES(),
    RestartedGMRES(),
    FlexibleGMRES(),
    Direct(),
    UserMethod(),
)

PRECONDITIONERS: tuple[Preconditioner, ...] = (
    Jacobi(),
    IncompleteCholesky(),
    IncompleteLU(),
    Multigrid(),
    BlockInverses(),
    UserPreconditioner(),
    NestedSolver(),  # A subclass of Solver that can be called counts as a callable.
)

DEFAULT_PRECONDITIONER = Jacobi().configured(is_optional=True)
"""What `preconditioner="auto"` means for a stored matrix, until "auto" is advised otherwise."""
