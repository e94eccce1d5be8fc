"""What the kernels of every device take and return.

A *system* is one matrix of a batch, and a *task* is one right-hand side of one system. Products take dense operands as
(systems, n, columns), or those of one system as (n, columns) or (n,). The solvers' kernels keep each task's vector
contiguous, as (systems, columns, n). They leave their scalar results in float64 *tables* on the device, and only `read`
waits for those.

A batch with different patterns is one block-diagonal matrix to products and substitution. To the solver's kernels
each of its members is a system, so that a row of values serves that many systems in turn.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .blocks import Lumping, ProductPattern, Relaxation
from .indexing import Csr
from .profile import Profile

Reals = NDArray[np.float64]
Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Triangle(NamedTuple):
    """What substitution needs of one triangle of a square pattern.

    Row i depends on the unknowns cols[begins[i]:ends[i]], the nearest to the diagonal last. Their coefficients are
    the values at the same part of `sources`, and its diagonal entry is the value at pivots[i].
    """

    begins: Tensor
    ends: Tensor
    cols: Tensor
    sources: Tensor
    pivots: Tensor
    upper: bool


# In place of a diagonal entry's position: it counts as one, or as zero.
UNIT_PIVOT, MISSING_PIVOT = -1, -2


class Statistics(NamedTuple):
    """The rows of the table that `pack` fills, with one number for each system."""

    filled_rows: Reals
    """The number of rows with a nonzero entry."""
    exponents: Reals
    """The sum over those rows of the binary exponent of the row's 1-norm."""
    broken_rows: Reals
    """The number of rows with a NaN or an Inf."""
    asymmetric_rows: Reals
    """The number of rows that differ from their conjugated column by more than rounding. Zero if not tested."""
    positive_diagonal: Reals
    negative_diagonal: Reals
    zero_diagonal: Reals
    """The number of rows whose diagonal entry is such."""
    spread: Reals
    """The largest 1-norm of a row over the smallest modulus on the diagonal. Where that is zero, the row's smallest
    nonzero entry stands in for it. Empty and broken rows do not count."""


# Assembly in floating point leaves a symmetric matrix asymmetric by a few epsilons of each row's 1-norm.
ASYMMETRY_IN_EPSILONS = 64


class Packed(NamedTuple):
    """A batch of square matrices, stored for many products."""

    layout: Any
    """What `arrange` returned."""
    values: Tensor
    diagonal: Tensor
    """A zero is replaced by its row's 1-norm, or by 1 if that is zero too."""
    scale: Tensor | None = None
    """For each system, the power of two (in float64) by which `values` exceed the user's."""


class Scaling(NamedTuple):
    """Solvers work on R A C, where R and C are diagonal. Their entries are (systems, n) powers of two, in float64."""

    rows: Tensor
    columns: Tensor
    spread: Tensor
    """For each system, the factor by which the units of its equations, and those of its unknowns, may differ from
    these."""


# Up to this spread, no row hides another. That of a Laplacian is 2.
EVEN_SPREAD = 64


# A unit diagonal is enough if it leaves no norm over 2⁵, and each row's within a factor of 2 of its column's. That is
# so for the usual definite matrix, which thus needs no iteration.
LARGEST_NORM, LARGEST_SKEW = 5, 1

# Equilibration ends when the base-2 logarithm of every norm is within the tolerance. A sweep counts as progress if it
# leaves less than that share of the imbalance.
BALANCE_TOLERANCE, MOST_SWEEPS, PROGRESS_OF_A_SWEEP = 0.1, 150, 0.8

Balance = Callable[[Sequence[Any], Sequence[Tensor], Tensor, Tensor], Tensor]
"""balance(layouts, moduli, logs, is_active) makes all the sweeps of equilibration, given A's rows and its columns."""

Equilibrate = Callable[[Sequence[Any], Sequence[Tensor], Tensor, Tensor], Scaling | None]
"""equilibrate(layouts, moduli, diagonal, zeros_on_diagonal) takes the steps before and after those too. It returns None
for a pattern that does not suit it."""

ScaleRows = Callable[[Profile, Tensor, Tensor | None, int | None, Tensor], None]
"""scale_rows(profile, values, order, side, scales) fills one side of the scales for a factorisation, or else both."""


FindPattern = Callable[[Csr, Csr, int], tuple[Tensor, Tensor]]
"""product_pattern(a, b, width) is the rows and columns of A B in row-major order, for int32 patterns."""


class Step(NamedTuple):
    """The iterate x + C · correction / unit, where None is zero. `unit` is the R_UNIT of the residual of x."""

    x: Tensor | None = None
    correction: Tensor | None = None
    unit: Tensor | None = None


class Residual(NamedTuple):
    """An iterate and its true residual. All but `x` are multiplied by the task's unit."""

    x: Tensor
    r: Tensor
    norms: Tensor
    """A (rows, systems, columns) table with the rows below."""


# The unit is the power of two that brings the mean magnitude of b to between 1/2 and 1. The product's norm is ‖|A||x|‖,
# of which rounding x alone leaves a fraction of an epsilon in the residual.
UNIT, B_NORM, R_NORM, PRODUCT_NORM = range(4)

# `equilibrated_residual` adds the same three norms with weighted rows. Its r is R (b − Ax) times R_UNIT, without the
# rows that it has dropped. REMAINDER is the norm of that relative to ‖R b‖.
WEIGHTED_B_NORM, WEIGHTED_R_NORM, WEIGHTED_PRODUCT_NORM, REMAINDER, R_UNIT, ALL_NORMS = range(4, 10)

# A method that needs more steps than this has met a matrix that is not well conditioned: see `Goal.is_met`.
MANY_STEPS = 128


class Status(IntEnum):
    """How a task ended. From 0 on these are the codes of `info.status`, which users store, so they never change."""

    RUNNING = -1
    CONVERGED = 0
    BUDGET_SPENT = 1
    ROUNDING_FLOOR = 2
    ITERATION_LIMIT = 3
    STAGNATED = 4
    BREAKDOWN = 5
    NOT_SYMMETRIC = 6
    NOT_POSITIVE_DEFINITE = 7
    SINGULAR = 8
    NON_FINITE = 9
    OUT_OF_RANGE = 10


# Plain integers, which NumPy compares several times faster than members of an enum.
RUNNING, FIRST_FAILURE = int(Status.RUNNING), int(Status.ITERATION_LIMIT)

# Every solver reports in a (systems, columns, width) table that starts with STATUS and ITERATIONS. A solver that checks
# its result adds the relative RESIDUAL.
STATUS, ITERATIONS, RESIDUAL = range(3)

# A compiled loop keeps its state in the rest of that table between launches. ESTIMATE and TOLERANCE are squares of
# residual norms, relative to FIRST_SQUARES, which is ‖r‖² at the start. The method's own scalars start at CARRIED.
# A residual that has grown by 1/ε is a breakdown, since no accuracy could be recovered from there.
ESTIMATE, TOLERANCE, BUDGET, FIRST_SQUARES, CARRIED = range(2, 7)
STATE_WIDTH = 16

# A GMRES cycle that leaves more than this share of the residual would be repeated to no effect.
STAGNATION = 1 - 1e-6

# The vectors of a sweep that are not in its scratch space.
ABSENT, GIVEN, RESULT = -1, -2, -3


class Sweeps(NamedTuple):
    """A preconditioner, as `arrange_sweeps` returns it."""

    table: Tensor
    scratch: int
    """The numbers that a task needs beside its residual and its result."""
    dtype: torch.dtype
    """Of those numbers."""
    work: int
    steps: tuple[Any, ...]
    """What the table was made from. It holds the addresses of their tensors."""


class Recurrence(NamedTuple):
    """A method, as its compiled loop needs it."""

    name: str
    shadow: Tensor | None = None
    """BiCGSTAB's, if it is not the residual."""
    restart: int = 0
    """GMRES's."""

    def work_vectors(self, sweeps: Sweeps | None) -> int:
        """For each task. With sweeps, CG stores its residual, and MINRES a second preconditioned vector."""
        more = sweeps is not None
        return {"cg": 3 + more, "bicgstab": 6, "minres": 6 + more, "gmres": self.restart + 3}[self.name]

    def projections(self, r: Tensor) -> Tensor:
        """For each task of GMRES: the columns of a triangle, then cosines, sines and a right-hand side."""
        shape = len(r) * r.shape[1], self.restart + 3, self.restart + 1
        return r.new_empty(shape, dtype=torch.promote_types(r.dtype, torch.float64))


# `unit` stays within 2^±1000, so that it and its reciprocal are normal doubles.
MAX_EXPONENT = 1000

# Scales within 2^±16 of 1 are left alone: no recurrence comes near the ends of float32's range on them.
MODERATE_EXPONENT = 16

# A backward error within this many epsilons counts as the rounding floor. Rounding x to its dtype leaves about a fifth
# of one, so a recurrence need never aim below a fiftieth.
FLOOR_IN_EPSILONS, DEEPEST_AIM_IN_EPSILONS = 4, 0.02

# Where an epsilon of ‖|A||x|‖ is over this share of ‖b‖, a small residual may be luck, so x is examined in any case.
SUSPECT_GROWTH = 0.1

# A residual's norm that is this far below b's may have been lost when its squares underflowed.
LEAST_NORM = 1e-150

# Refinement gives up after this many rounds in a row that fail to halve the residual.
PATIENCE = 3


Product = Callable[[Tensor, Tensor | None, Tensor], Tensor]
"""product(values, order, x) is A x, where values[..., order] is in row-major order."""

BiasedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]
"""biased_product(values, x, bias) is the one row (A x + bias)ᵀ, for values in row-major order."""

BothGradients = Callable[[Tensor, Tensor | None, Tensor, Tensor], tuple[Tensor, Tensor]]
"""both_gradients(values, order, ȳ, x) is those of y = A x for the values and for x. The order is that of Aᵀ."""


class Loop(NamedTuple):
    """A Krylov method under way on A x = r, from x = 0."""

    x: Tensor
    advance: Callable[[int, Mask | None], None]
    """advance(steps, finished) takes up to that many further steps, and updates each task's state. GMRES goes on to
    the end of its cycle. Tasks that are known to have finished may be left out of the launch."""
    projections: Tensor | None = None
    """GMRES's, of its last cycle."""
    at_once: int | None = None
    """If the tasks run in waves, how many share a launch. `advance` then lets Ctrl-C be heard every few waves."""


class SmallSolve(NamedTuple):
    """All of a solve with small real systems: pack the values, run one launch of a loop, and find the residual."""

    method: Recurrence
    dtype: torch.dtype
    state: Reals
    """The loop's first, whose shape gives the systems and columns."""
    steps: int
    jacobi: bool
    by_modulus: bool
    """Whether Jacobi divides by the diagonal's modulus."""
    test_symmetry: bool = False
    is_uneven: bool = False
    """If so, the residual is the equilibrated one, with R = C = 1 and the spread of the matrix."""


Execution = Callable[[Tensor, Tensor], tuple[Tensor, list[Reals]]]
"""From values in row-major order and b, to x in b's shape, with the statistics, the last state and the norms. The last
two have one dimension for all tasks."""


class Loops(NamedTuple):
    """A device's compiled Krylov loops."""

    prepare: Callable[[Recurrence, Packed, Tensor | None, Sweeps | None, Tensor, Tensor], Loop]
    """prepare(method, matrix, inverse_diagonal, sweeps, r, state), with at most one of the two preconditioners."""
    steps_per_launch: Callable[[Packed, int], int]
    """How many steps on that many tasks return within a fraction of a second."""
    plan: Callable[[Any, SmallSolve], Execution | None]
    """plan(layout, solve) makes every choice beforehand, which leaves the host the least to do for each call."""


class Pass(IntEnum):
    """The passes over a Krylov method's vectors that come between two products. `cpu/fused.py` says what each does."""

    COPY, INNER_PRODUCTS, CG_DIRECTION, CG_STEP = range(4)
    BICGSTAB_DIRECTION, BICGSTAB_FIRST_HALF, BICGSTAB_SECOND_HALF = range(4, 7)
    MINRES_START, MINRES_RECUR, MINRES_ORTHOGONALISE, MINRES_REFLECT = range(7, 11)


RunPasses = Callable[[Sequence[tuple[Pass, Sequence[Tensor]]]], None]
"""Runs up to MOST_PASSES in turn, each on its vectors. Those of a single task may have one dimension."""

PreparePasses = Callable[[Tensor, Tensor, Tensor], RunPasses]
"""prepare(state, sums, like), for one solve. `state` is as a compiled loop's, and `sums` is a (systems, columns,
SUMS_WIDTH) table of inner products over this process's rows."""

MOST_PASSES, SUMS_WIDTH = 4, 5

Recorder = Callable[[Callable[[], None], torch.device], Callable[[], None] | None]
"""record(work, device) runs `work` once, calls it again without running its kernels, and returns a function that
launches those. If they cannot be recorded it returns None, and `work` may have run in part."""


class DampedMatrix(NamedTuple):
    """M = [L; diag(damp)] or Mᴴ, in double precision, as a map from vectors of that `length`."""

    forward: tuple[Any, Tensor]
    backward: tuple[Any, Tensor]
    """L and Lᴴ for M, and the other way round for Mᴴ. Each is a layout, with its values in row-major order."""
    damp: Tensor
    """(systems, L's columns), or (systems, 0) if there is none."""
    length: int


class LsmrLoop(NamedTuple):
    x: Tensor
    advance: Callable[[int, Reals], None]
    """advance(steps, rule) takes up to that many further steps. Each task's row of `rule` is its `StoppingRule`."""


class Lsmr(NamedTuple):
    """A device's compiled LSMR."""

    arrange: Callable[[Profile, Profile], Sequence[Any]]
    """The layouts of a pattern and of its transpose."""
    start: Callable[[DampedMatrix, Tensor, Tensor], LsmrLoop]
    """start(M, b, table) starts on min ‖b − Mx‖. The loop keeps each task's row of the table up to date: the steps that
    it has left, the least and the greatest singular value that it has met, and whether it has stopped."""


# A shorter vector's squares underflow.
SHORTEST_VECTOR = 1e-150


class Kernels(Protocol):
    """The module of one device. Tensors are contiguous and have no lazy conjugation. Products with dense operands
    also take half precision, which they accumulate in single."""

    LOOPS: Loops | None
    FUSED_PASSES: PreparePasses | None
    RECORD: Recorder | None
    LSMR: Lsmr | None
    BALANCE: Balance | None
    EQUILIBRATE: Equilibrate | None
    SCALE_ROWS: ScaleRows | None
    PRODUCT_PATTERN: FindPattern | None
    """Torch operations take the place of any that is None."""
    FINDS_OVERFLOW: bool
    """Whether a residual's norm is NaN for any x that is not finite, even where A has an empty column."""
    IS_ASYNCHRONOUS: bool
    """Whether `read` has to wait."""

    def new_result(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """As `like.new_empty`, in the memory that is quickest to fill."""

    def in_use(self, *tensors: Tensor) -> None:
        """Work that is queued now reads these tensors of a pattern's, which may be freed before it runs."""

    def is_capturing(self, device: torch.device) -> bool:
        """Whether launches are being recorded in a graph, and not run."""

    def keep_for_replay(self, owner: object) -> None:
        """A graph that is being captured uses this object's tensors, so the object must live as long as the graph."""

    def read(self, *tables: Tensor) -> list[Reals]:
        """Contiguous tables on the host, after one wait for them all. The arrays may alias them."""

    def upload(self, array: NDArray[Any], device: torch.device) -> Tensor:
        """A contiguous array on the device, without a wait. It may alias the array. In a graph it is a constant."""

    def invert(self, matrices: Tensor) -> Tensor:
        """The inverses of small dense matrices, without a wait. That of a singular one is not finite."""

    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        """values[..., indices]."""

    def sum_runs(self, values: Tensor, order: Tensor, runs: Tensor) -> Tensor:
        """Entry e of the result is the sum of values[:, order[runs[e]:runs[e + 1]]]."""

    def storage_name(self, profile: Profile) -> str:
        """How this device stores such a pattern, in the user's words."""

    def arrange_for_products(self, profile: Profile) -> Any:
        """The layout that `product` takes."""

    def product(self, layout: Any, dtype: torch.dtype, shape: torch.Size) -> Product:
        """The product with an x of this kind."""

    def biased_product(self, layout: Any, dtype: torch.dtype, shape: torch.Size) -> BiasedProduct | None:
        """For a vector of this kind, if there is a kernel for it, which spares the host a second launch."""

    def both_gradients(self, layout: Any, dtype: torch.dtype, shape: torch.Size) -> BothGradients | None:
        """From the layout of Aᵀ and the kind of ȳ, if one pass is faster here than two."""

    def sampled_product(self, rows: Tensor, cols: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at the given entries."""

    def sampled_rows(self, layout: Any, u: Tensor, v: Tensor) -> Tensor:
        """The same at a product layout's entries, in row-major order. Faster with many columns."""

    def sampled_sparse_product(
        self, rows: Tensor, cols: Tensor, u: Csr, u_values: Tensor, v: Csr, v_values: Tensor
    ) -> Tensor:
        """The same for sparse u and v."""

    def arrange(self, profile: Profile) -> Any:
        """The layout in which this device iterates on a square pattern."""

    def pack(self, layout: Any, values: Tensor, *, test_symmetry: bool) -> tuple[Packed, Tensor]:
        """Put values, given in row-major order, into a layout. The result may alias them. The table holds
        their `Statistics`."""

    def apply(self, matrix: Packed, x: Tensor) -> Tensor:
        """The packed matrix times each task's vector."""

    def magnitudes(self, matrix: Packed, x: Tensor) -> Tensor:
        """|A||x| for each task, in the precision of x, which may be higher than the matrix's."""

    def residual(self, matrix: Packed, b: Tensor, x: Tensor | None, correction: Tensor | None) -> Residual:
        """Move x (None is zero) by correction · scale / unit, and form b − A x in double precision.

        Without a correction, the result may alias x.
        """

    def equilibrated_residual(self, matrix: Packed, scaling: Scaling, b: Tensor, step: Step) -> Residual:
        """The same for a matrix whose large rows would hide its small ones. It has no `scale`.

        Row i is weighted by 1 / (|A||x| + |b|)ᵢ, which no scaling of rows or columns changes (Skeel, 1980). To resolve
        a solution that decays to nothing would take long, so the weight is at most Rᵢ · spread² / max |R b|. On an
        even system it is Rᵢ.

        An x that runs off along a null vector would hide its own rows. So where bᵢ is not zero, the weight is at least
        that of two scalings that do not depend on x: by R, and by the diagonal, each with b at most 1/4.

        Until the weighted residual is at its rounding floor, the rows that have reached theirs are dropped from r. No
        correction could reduce them, and they would hide the others from the next run.
        """

    def schedule(self, triangle: Triangle) -> Any:
        """The order in which this device solves for the rows."""

    def substitute(self, schedule: Any, values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The solution, and a (1, 1, 1) table with one status for all of it: NON_FINITE unless the solution and the
        diagonal are finite. The shapes are those of a product's operands."""

    def arrange_sweeps(self, sweeps: Sequence[Any], scratch: int, dtype: torch.dtype, outer: torch.dtype) -> Sweeps:
        """From the list that `sweeps.py` describes, for a scratch space of `dtype` and vectors of `outer`."""

    def run_sweeps(self, sweeps: Sweeps, r: Tensor, z: Tensor, scratch: Tensor) -> None:
        """z = M r for each task. `scratch` is (systems, columns, sweeps.scratch)."""

    def blocks_times(self, csr: Csr, values: Tensor, x: Tensor) -> Tensor:
        """A x, for square blocks as in `blocks.py`, and a vector of their dtype for each system."""

    def relaxation(
        self, csr: Csr, values: Tensor, diagonal: Tensor, shift: int, damping: float, lumping: Lumping | None
    ) -> Relaxation:
        """For square blocks, with that of row i's diagonal in column i + shift. `diagonal` has a number for each
        column."""

    def multiply_blocks(self, c: ProductPattern, a: Csr, a_values: Tensor, b: Csr, b_values: Tensor) -> Tensor:
        """The values of C = A B."""

    def tile_blocks(
        self, rows: Tensor, csr: Csr, values: Tensor, left: Tensor, right: Tensor, tile: int, dtype: torch.dtype
    ) -> Tensor:
        """diag(left) A diag(right) as the values of an `Update`, on the pattern that `blocks.tiled` gives. `rows` has
        each block's row."""

    def factor_incompletely(self, csr: Csr, diagonal: Tensor, lower: Any, values: Tensor) -> Tensor:
        """ILU(0): U, and L without its ones, in A's places. `diagonal` is where each row's pivot is, and `lower` is
        the schedule of that triangle. What follows a zero pivot is undefined."""
