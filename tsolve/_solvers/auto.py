"""The choice behind "auto". docs/solving.md has it as a table, and the gradient benchmark measures it.

How many steps a Krylov method needs cannot be told beforehand, but what a factorisation costs can. So a method gets
about the time that the factors would take, and then gives way to them. Whichever of the two was the right choice, that
takes at most about twice as long. Times are in nanoseconds, and need only be right to within a small factor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._kernels.portable import widen
from .._kernels.probes import probe
from .._operators.ranks import ALONE
from .._operators.stored import Operator, StoredOperator
from .._sparse.indices import derived
from .._sparse.indices.positions import scipy_graph
from .._sparse.indices.structure import Structure
from .direct.solver import available_memory, cost_of_factoring
from .krylov.monitor import dot
from .memory import fits_on_gpu
from .options import AMG, Options, Preconditioner
from .plan import Attempt, Plan, default_iteration_limit, plain_preconditioner

_DIRECT = Attempt("direct")

# A first attempt gets at least this long, since nobody waits for it.
_MOMENT = 15e6

# A step, counted in plain products.
_PRODUCTS = {"cg": 1, "minres": 1.3, "bicgstab": 2, "gmres": 4}
_SLOWDOWN = {"amg": 16, "ilu0": 4}

# Multigrid repays its set-up from this many unknowns. On a GPU that is mostly the host's time, so the work counts.
_ROWS_FOR_MULTIGRID, _GPU_WORK_FOR_MULTIGRID = 10_000, 500_000

# With a larger skew part, convection outweighs diffusion on the coarse levels.
_MOST_SKEW = 0.1

# In steps of CG: its set-up on a known pattern, and a usual solve. Then the steps after which it has failed.
_MULTIGRID_SET_UP, _MULTIGRID_SOLVE, _MULTIGRID_TRIAL = 8, 13, {"cg": 100, "bicgstab": 30}

# On the CPU, factors may beat it on a flat mesh or with this many columns. Up to this size it is cheap to find out.
_MANY_COLUMNS, _CHEAP_TO_ANALYSE = 8, 2**23

_MULTIGRID_NUMBERS_FOR_AN_ENTRY, _MULTIGRID_VECTORS, _BYTES_TO_ANALYSE_AN_ENTRY = 24, 10, 100
_SHARE_OF_MEMORY = 0.8


@dataclass(frozen=True)
class _Costs:
    """Of all systems and columns together."""

    structure: Structure
    systems: int
    columns: int
    is_complex: bool

    @property
    def rows(self) -> int:
        return self.structure.shape[0] // self.structure.members

    @property
    def entries(self) -> int:
        return self.structure.by_rows.sorting.csr.cols.shape[0] // self.structure.members

    @property
    def on_cpu(self) -> bool:
        return self.structure.rows.device.type == "cpu"

    @property
    def work(self) -> int:
        """Of a product and its vector updates."""
        return self.systems * self.columns * (self.entries + 4 * self.rows) * (1 + self.is_complex)

    def step(self, method: str, preconditioner: Preconditioner) -> float:
        threads = max(1, min(torch.get_num_threads(), self.work // 12_000)) ** 0.75
        product = 0.5 * self.work / threads if self.on_cpu else 3000 + self.work / 200
        name = "amg" if isinstance(preconditioner, AMG) else preconditioner if isinstance(preconditioner, str) else ""
        return product * _PRODUCTS[method] * _SLOWDOWN.get(name, 1)

    def least_for_factors(self) -> float:
        """If there were no fill."""
        return self.systems * (5e5 + 300 * self.rows + 30 * self.entries)

    def of_factors(self, *, cholesky: bool) -> float:
        """Infinite if they would not fit in memory."""
        room = _SHARE_OF_MEMORY * available_memory()
        if _BYTES_TO_ANALYSE_AN_ENTRY * self.structure.entries > room:
            return math.inf
        cost = cost_of_factoring(self.structure, cholesky=cholesky, is_complex=self.is_complex)
        further_columns = (self.columns - 1) * cost.bytes / 16
        return self.systems * (cost.work + further_columns) if self.systems * cost.bytes <= room else math.inf

    def has_room_for_multigrid(self) -> bool:
        numbers = _MULTIGRID_NUMBERS_FOR_AN_ENTRY * self.entries + _MULTIGRID_VECTORS * self.columns * self.rows
        needed, device = 8 * (1 + self.is_complex) * self.systems * numbers, self.structure.rows.device
        if device.type != "cuda":
            return needed <= _SHARE_OF_MEMORY * available_memory()
        return fits_on_gpu(needed / _SHARE_OF_MEMORY, device)

    def prefers_factors_to_multigrid(self, *, cholesky: bool) -> bool:
        if not self.on_cpu or self.entries > _CHEAP_TO_ANALYSE:
            return False
        if self.columns < _MANY_COLUMNS and not derived.once(_is_flat, self.structure):
            return False
        steps = _MULTIGRID_SET_UP / self.columns + 2 * _MULTIGRID_SOLVE  # The factors serve the adjoint too.
        return self.of_factors(cholesky=cholesky) < steps * self.step("cg", "amg")

    def attempt(self, method: str, preconditioner: Preconditioner, time: float) -> Attempt:
        """For that long, or to the iteration limit if that comes first."""
        steps = time / self.step(method, preconditioner)
        return Attempt(method, preconditioner, math.ceil(min(steps, default_iteration_limit(self.rows))))


def _is_flat(structure: Structure) -> bool:
    """A mesh in 2D is about √n edges across, and one in 3D far fewer."""
    from scipy.sparse.csgraph import dijkstra

    graph = scipy_graph(structure)
    distances = dijkstra(graph, indices=int(np.diff(graph.indptr).argmax()), unweighted=True)
    return bool(distances[np.isfinite(distances)].max() >= 0.5 * math.sqrt(len(distances)))


def _suited_methods(operator: Operator, declared_hermitian: bool) -> list[str]:
    """The fastest that may work first, and the most robust last."""
    if not isinstance(operator, StoredOperator):
        return ["cg", "minres"] if declared_hermitian else ["bicgstab", "gmres"]
    survey, n = operator.survey, operator.n
    fields = survey.broken_rows, operator.is_hermitian, survey.positive_pivots, survey.negative_pivots
    usable = [member for broken, *member in zip(*(field.tolist() for field in fields), strict=True) if not broken]
    if not all(hermitian for hermitian, _, _ in usable):
        return ["bicgstab", "gmres"]
    return ["cg", "minres"] if all(n in signs for _, *signs in usable) else ["minres"]


def _among(offered: Sequence[str], methods: list[str]) -> list[str]:
    """GMRES takes any matrix, so it stands in for a method that a back end lacks."""
    found = dict.fromkeys(method if method in offered else "gmres" for method in methods)
    return [method for method in found if method in offered]


def _skew_share(operator: StoredOperator) -> float:
    """‖A − Aᴴ‖ / ‖A‖, as one vector sees them."""
    pivots = operator.packed.pivots
    x = probe(pivots, 0).expand_as(pivots)[:, None]
    plain, adjoint = widen(operator(x)), widen(operator.adjoint_product(x))
    skew = plain - (adjoint if operator.scale is None else adjoint * operator.scale[:, None, None])
    skew_squares, squares = operator.ranks.total(torch.stack([dot(skew, skew), dot(plain, plain)])).real
    return float((skew_squares / squares).sqrt().nan_to_num(0).max())


def _multigrid_for(operator: StoredOperator, costs: _Costs) -> Preconditioner:
    """For a large matrix most of whose rows sum to zero, as where something diffuses. If their other entries have the
    diagonal's weight and no more, it is one such field. If they form blocks, it is several."""
    ranks, structure = operator.ranks, operator.structure

    def share(rows: Tensor) -> float:
        return int(ranks.count(int(rows.count_nonzero()))) / (costs.systems * operator.n)

    is_large = costs.rows >= _ROWS_FOR_MULTIGRID and (costs.on_cpu or costs.work >= _GPU_WORK_FOR_MULTIGRID)
    if not ranks.anywhere(is_large) or ranks.anywhere(structure.members > 1 or structure.rows.dtype != torch.int32):
        return None
    pivots = operator.packed.pivots[:, None]
    ones, sizes = torch.ones_like(pivots), pivots.abs()
    if share(operator(ones).abs() < 0.05 * sizes) < 0.6 or ranks.anywhere(not costs.has_room_for_multigrid()):
        return None
    if not operator.is_hermitian.all() and _skew_share(operator) > _MOST_SKEW:
        return None
    if ranks.anywhere((block := structure.by_rows.profile.block) > 1):
        return AMG(block_size=block) if ranks is ALONE else None  # A rank's rows need not end with a node.
    return "amg" if share(operator.magnitudes(ones) < 3 * sizes) >= 0.9 else None


def _patience(n: int) -> int:
    """A second-order problem in 2D takes about 4√n steps."""
    return max(1000, 16 * math.isqrt(n))


def automatic_plan(
    operator: Operator, options: Options, offered: Sequence[str], tasks: Sequence[int], *, declared_hermitian: bool
) -> Plan:
    suited, plain = _suited_methods(operator, declared_hermitian), plain_preconditioner(operator, options)
    methods, may_factor = _among(offered, suited), isinstance(operator, StoredOperator) and "direct" in offered
    if not methods and (options.asks_to_iterate or not may_factor):
        choices = ", ".join(map(repr, offered))
        raise ValueError(
            f"method='auto' finds none of backend={options.backend!r} suited to this: name one of {choices}"
        )
    if not methods:
        return Plan(_DIRECT)
    first, *others = (Attempt(method, plain) for method in methods)
    if options.is_fixed_budget:
        return Plan(first)
    if not (isinstance(operator, StoredOperator) and may_factor):
        return Plan(first, lambda _: others)

    costs = _Costs(operator.structure, tasks[0], tasks[1], operator.values.is_complex())
    is_free = options.is_native and options.preconditioner == "auto" and plain == "jacobi" and suited[0] != "minres"
    if operator.ranks is not ALONE:  # There are no factors, and a step takes another time on each rank.
        if is_free and _multigrid_for(operator, costs):
            return Plan(Attempt(first.method, "amg", _patience(operator.n)), lambda _: [first, *others])
        return Plan(first, lambda _: others)
    # Krylov methods seldom converge on a nonsymmetric matrix with zeros on its diagonal.
    is_unpromising = suited[0] == "bicgstab" and operator.survey.zero_pivots.any() and not options.asks_to_iterate
    if is_unpromising and costs.of_factors(cholesky=False) < math.inf:
        return Plan(_DIRECT)
    multigrid = _multigrid_for(operator, costs) if is_free else None
    return _iterate_or_factor(methods, plain, multigrid, costs, options, may_use_ilu=is_free and costs.on_cpu)


def _iterate_or_factor(
    methods: list[str],
    plain: Preconditioner,
    multigrid: Preconditioner,
    costs: _Costs,
    options: Options,
    *,
    may_use_ilu: bool,
) -> Plan:
    method, is_definite = methods[0], methods[0] == "cg" and options.is_native
    if multigrid == "amg":
        first = Attempt(method, multigrid, _MULTIGRID_TRIAL[method])
        if not options.asks_to_iterate and costs.prefers_factors_to_multigrid(cholesky=is_definite):
            return Plan(_DIRECT)
    else:
        first = costs.attempt(method, plain, max(_MOMENT, costs.least_for_factors()))
    patient = _patience(costs.rows)
    if multigrid != "amg" and (options.asks_to_iterate or not options.is_native):  # Their cost is not known.
        first = first._replace(trial=max(first.trial or 0, patient))

    def decide(ran_out: bool) -> list[Attempt]:
        strong = (multigrid or plain) if method == "cg" else "ilu0" if may_use_ilu and method == "bicgstab" else plain
        again, robust = Attempt(method, strong), Attempt(methods[-1], plain if method == "cg" else strong)
        # A method that failed in another way would do so again, unless its preconditioner was to blame.
        second = again if ran_out or (method != "cg" and strong != first.preconditioner) else robust
        factors = costs.of_factors(cholesky=is_definite and ran_out)
        if factors == math.inf:
            return [second] if second == robust else [second, robust]
        spent = (first.trial or 0) * costs.step(method, first.preconditioner)
        if factors / 2 < (1.5 * spent if ran_out else _MOMENT):
            return [_DIRECT]
        return [costs.attempt(second.method, second.preconditioner, factors / 2), _DIRECT]

    # Factors blow up the rounding errors that b has in a null space, where a plain iteration leaves them alone.
    return Plan(first, decide, Attempt(method, plain, patient) if (first.trial or 0) < patient else None)
