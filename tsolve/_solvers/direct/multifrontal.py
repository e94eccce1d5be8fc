"""The multifrontal factors of a batch, on its own device if they fit there."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._kernels import moduli_of, resolved
from ..._kernels.interface import Counts, Mask, Reals
from ..._kernels.multifrontal.layout import Kind
from ..._kernels.portable.residuals import unit_of, widen
from ..._kernels.probes import probe
from ..._kernels.readback import Reader
from ..._sparse.indices.members import stacked, unstacked
from ..._sparse.indices.structure import Structure
from .. import memory
from .placing import HOST, Variant, bytes_to_factor, itemsize_for, kernels_on, place_to_factor
from .worker import interruptibly

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis

T = TypeVar("T")

# Fewer multiply-adds take a moment, so Ctrl-C need not be heard meanwhile.
_QUICK = 2e9

# If factors are in single precision or have replaced pivots, passes through them go on until the error that this causes
# is below the first figure. Factors that leave more than the second of it in each pass are of no use.
LARGEST_ERROR, _SLOWEST_CONTRACTION = 1e-8, 0.03

_NAMES = {Kind.GENERAL: "LU", Kind.SYMMETRIC: "LDLᵀ", Kind.HERMITIAN: "LDLᴴ", Kind.DEFINITE: "Cholesky"}


def scales_for(structure: Structure, values: Tensor, kind: Kind, norms: Tensor | None = None) -> Tensor:
    """(copies, 2, n) powers of two that give the rows and columns norms near 1, so that pivots can be compared."""
    if (in_one_pass := structure.by_rows.kernels.SCALE_ROWS) is not None:
        scales = values.new_empty(len(values), 2, structure.shape[0], dtype=torch.float64)
        for side, orientation in enumerate((structure.by_rows, structure.by_cols)[: kind.sides]):
            profile = (structure.by_rows if side == 0 or structure.is_symmetric else orientation).profile
            in_one_pass(profile, *orientation.distinct(values), side if kind.sides == 2 else None, scales)
        return scales
    moduli, shape = functools.cache(lambda: moduli_of(values)), (len(values), structure.shape[0], 1)
    norms = structure.product(moduli(), moduli().new_ones(shape)) if norms is None else norms.reshape(shape)
    rows = unit_of(norms if kind is Kind.GENERAL else norms.sqrt())
    columns = unit_of(structure.transposed().product(moduli(), rows)) if kind is Kind.GENERAL else rows
    return torch.stack((rows, columns), 1).squeeze(-1)


def _where(systems: Mask, x: Tensor, other: Tensor | int) -> Tensor:
    return x if systems.all() else x.where(torch.from_numpy(systems[:, None, None]).to(x.device), other)


class Multifrontal:
    """A batch of different patterns counts as one matrix. Each copy of the values is factored when first needed."""

    def __init__(
        self,
        analysis: "Analysis",
        kind: Kind,
        structure: Structure,
        values: Tensor,
        *,
        row_norms: Tensor | None = None,
        variant: Variant = Variant.USUAL,
        place: torch.device | None = None,
    ) -> None:
        """`row_norms` and `place` spare it their computation."""
        values, self.analysis, self.kind, self._members = widen(values), analysis, kind, structure.members
        self.structure, self.given, is_single = structure, values, variant is Variant.SINGLE
        self.variant, self._itemsize = variant, itemsize_for(values, variant)
        sizes, systems = (analysis, kind, len(values), self._itemsize), len(values) * structure.members
        may_choose = is_single or variant is Variant.USUAL
        self.device = place or (place_to_factor(*sizes, values.device) if may_choose else HOST)
        if self.device == HOST:
            purpose = f"the {_NAMES[kind]} factors of {'A' if systems == 1 else f'these {systems} systems'}"
            purpose = f"even in single precision, {purpose}" if is_single else purpose
            remedy = f"{'Split the batch, or solve' if systems > 1 else 'Solve'} with a Krylov method, which needs none"
            memory.require_memory(bytes_to_factor(*sizes, HOST), purpose, remedy)
        self.scales = scales_for(structure, values, kind, row_norms).to(self.device)
        self._values = structure.by_rows.gather(values).to(self.device)
        self._factors: Any = None
        self._is_factored, self._lock = np.zeros(len(values), bool), threading.Lock()
        self._passes = np.full(systems, -1)
        """What each system needs, once that is known."""
        self.passes_made, self.are_inexact = 0, False

    @property
    def nbytes(self) -> int:
        return int(self._is_factored.sum()) * self.kind.sides * self.analysis.entries * self._itemsize

    def _run(self, work: Callable[[np.ndarray], T]) -> T:
        """work(is_cancelled), which is a flag that the kernels can read."""
        is_cancelled = np.zeros(1, bool)
        if self.device != HOST or len(self._values) * self.analysis.multiply_adds < _QUICK:
            return work(is_cancelled)
        from ..._kernels.multifrontal.host.blas_threads import one_blas_thread

        try:
            with one_blas_thread():  # This thread may hold a limit of the user's, which only it can change.
                return interruptibly(lambda _: work(is_cancelled))
        finally:
            is_cancelled[0] = True

    def _factored(self, wanted: Mask) -> Any:
        with self._lock:
            if len(missing := np.flatnonzero(wanted & ~self._is_factored)):
                # After Ctrl-C, a thread may still be writing to the factors, so they are kept only on success.
                factors, was_factored = self._factors, self._is_factored
                self._factors, self._is_factored = None, np.zeros_like(wanted)
                kernels = kernels_on(self.device, self.variant)
                factors = factors or kernels(self.analysis, self.kind, self._values, self.scales)
                self._run(lambda is_cancelled: factors.factor(missing, is_cancelled))
                self._factors, self._is_factored = factors, was_factored | wanted
            return self._factors

    def _copies_of(self, systems: Mask) -> Mask:
        return np.asarray(systems.reshape(-1, self._members).any(1))

    def solve(self, b: Tensor, wanted: Mask, *, adjoint: bool, **options: Any) -> Tensor:
        """For (systems, columns, n) vectors in double precision. `wanted` marks the systems whose x matters. Any
        options go to the device's kernels."""
        copies, members = self._copies_of(wanted), self._members
        is_conjugated = adjoint and not self.kind.is_hermitian
        whole = b.to(self.device)
        if members > 1:
            whole = whole.unflatten(0, (-1, members)).transpose(1, 2).flatten(2)
        side, transposed = resolved(whole.conj() if is_conjugated else whole), adjoint and self.kind is Kind.GENERAL
        self.passes_made += 1
        solve = functools.partial(
            self._factored(copies).solve, np.flatnonzero(copies), transposed=transposed, **options
        )
        if self.variant is Variant.SINGLE:  # The scaled b must be within its range.
            unit = unit_of((side.abs() * self.scales[:, int(transposed), None]).amax(-1, keepdim=True))
            x = solve(side * unit).div_(unit)
        else:
            x = solve(side)
        x = x.conj() if is_conjugated else x
        if members > 1:
            x = x.unflatten(2, (members, -1)).transpose(1, 2).reshape(b.shape)
        return resolved(x).to(b.device)

    def refined_solve(self, b: Tensor, wanted: Mask, *, adjoint: bool) -> tuple[Tensor, Mask]:
        """x, and the systems whose factors are of use. For the others x is zero.

        Replacing a pivot changes A by very little, so the residual is small even if A is so ill-conditioned that x is
        all wrong. The residual test cannot be left to find that out.
        """
        x, passes = self.solve(b, wanted, adjoint=adjoint), self._passes_for(wanted)
        for done in range(1, passes.max()):
            again, r = passes > done, b - self.product(x, adjoint=adjoint)
            x = _where(again, x + self.solve(r, again, adjoint=adjoint), x)
        return _where(~wanted | (passes > 0), x, 0), passes > 0

    def product(self, x: Tensor, *, adjoint: bool) -> Tensor:
        A, values = (self.structure.transposed(), self.given.conj()) if adjoint else (self.structure, self.given)
        whole = stacked(x.mT, len(values), self._members)
        return unstacked(A.product(values, whole), len(x), x.shape[2]).mT

    def has_replaced_pivots(self, wanted: Mask) -> Mask:
        """For each system, whether its copy of the values has."""
        least = self.least_pivots(wanted).cpu().numpy()
        return wanted & (least < self.kind.zero_pivot).repeat(self._members)

    def start(self) -> None:
        """Factor every copy. A GPU does that while the host goes on."""
        self._factored(np.ones_like(self._is_factored))

    def least_pivots(self, wanted: Mask) -> Tensor:
        """The modulus, for each copy of the values. It means something for the copies of the wanted systems."""
        return self._factored(self._copies_of(wanted)).pivots.abs().amin(1)

    @property
    def most_passes(self) -> int:
        """That any system is known to need. It is zero if only factors that are of no use have been checked."""
        return int(self._passes.max()) if self._passes.max() >= 0 else 1

    def check_later(self, reader: Reader) -> Callable[[], bool]:
        """A function that tells, after the reader's next read, whether one pass solves every system."""

        def note(least: Reals) -> None:
            if not (least < self.kind.zero_pivot).any():
                self._passes = np.ones_like(self._passes)

        if (self._passes < 0).any():
            reader.on_next_read(self.least_pivots(np.ones(len(self._passes), bool)), note)
        return lambda: bool((self._passes == 1).all())

    def forward_errors(self, wanted: Mask) -> Reals:
        """Of one pass, in a solve with a known answer and in the scaled units."""
        return self._size_of(self._left_by_a_pass(self._known_answer(), wanted)).cpu().numpy()

    def backward_errors(self, wanted: Mask) -> Reals:
        """The same with a random b, since wrong factors may be exact on the range of a singular A."""
        rows = self._scales_of(0)
        x = self.solve(b := (probe(rows, 0) / rows).to(self.given.dtype), wanted, adjoint=False)
        return ((b - self.product(x, adjoint=False)).abs() * rows).amax((1, 2)).div_(self._size_of(x)).cpu().numpy()

    def contraction(self, wanted: Mask) -> Tensor:
        """The share of the error that a pass leaves. The known answer has only 1 / √n of its size along an eigenvector
        that the factors miss, but the error of the first pass is mostly that one. So it takes two."""
        first = self._left_by_a_pass(self._known_answer(), wanted)
        before, after = self._size_of(first), self._size_of(self._left_by_a_pass(first, wanted))
        return torch.maximum(before, after / (before + (before == 0)))

    def _scales_of(self, side: int) -> Tensor:
        return self.scales[:, side].reshape(len(self._passes), 1, -1).to(self.given.device)

    def _known_answer(self) -> Tensor:
        return ((units := self._scales_of(1)) * probe(units, 0)).to(self.given.dtype)

    def _left_by_a_pass(self, x: Tensor, wanted: Mask) -> Tensor:
        return x - self.solve(self.product(x, adjoint=False), wanted, adjoint=False)

    def _size_of(self, x: Tensor) -> Tensor:
        return (x.abs() / self._scales_of(1)).amax((1, 2))

    def _passes_for(self, wanted: Mask) -> Counts:
        """One if the factors are exact. Otherwise it depends on the error that each pass leaves."""
        if (is_new := wanted & (self._passes < 0)).any():
            passes = np.ones_like(self._passes)
            if (is_inexact := is_new if self.variant is Variant.SINGLE else self.has_replaced_pivots(is_new)).any():
                left, self.are_inexact = self.contraction(is_inexact).cpu().numpy(), True
                is_slow = is_inexact & (left > LARGEST_ERROR) & (left <= _SLOWEST_CONTRACTION)
                passes[is_slow] = np.ceil(np.log(LARGEST_ERROR) / np.log(left[is_slow]))
                passes[is_inexact & ~(left <= _SLOWEST_CONTRACTION)] = 0
            self._passes = np.where(is_new, passes, self._passes)
        return self._passes * wanted

    @property
    def numbers(self) -> Any:
        """The device's own factors, of all copies."""
        return self._factored(np.ones_like(self._is_factored))

    def pivots(self) -> Tensor:
        """D for each system, by the rows of the scaled matrix."""
        pivots, rows = self.numbers.pivots, self.numbers.orders[0]
        return torch.empty_like(pivots).index_copy_(1, rows, pivots).view(len(pivots) * self._members, -1)

    def transposed_inverse(self) -> Tensor:
        """A⁻ᵀ at the distinct entries, in row-major order. If the device has no room for that, the host factors A."""
        needed = self._itemsize * self.numbers.entries_to_invert(self.analysis, len(self._values))
        if self.device == HOST:
            memory.require_memory(needed, "the selected inverse of A", "Only derivatives need it")
        elif not (memory.is_negligible(needed) or memory.fits(needed, self.device)):
            on_host = Multifrontal(self.analysis, self.kind, self.structure, self.given, variant=Variant.ON_HOST)
            return on_host.transposed_inverse()
        return self._run(self.numbers.transposed_inverse).to(self.given.device)
