"""Eigenpairs as the root of an equation, for the rules of `implicit.py`.

Single eigenvectors have no derivative where eigenvalues meet, but the subspace of such a cluster has. So the unknowns
are X and a matrix Λ with a block for each cluster, and the equations are A X = M X Λ and, within each cluster,
(M X)₀ᴴ X = I. The factor marked 0 is held at its present value. The Jacobian of these is Hermitian.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Status
from .._kernels.probes import probe
from .._operators.matrix_free import Fingerprint, LinearOperator
from .._solvers.call_site import CallSite
from .._solvers.eigen.choice import eigenpairs
from .._solvers.eigen.complement import BlockMap
from .._solvers.eigen.goal import Goal, Pairs
from .._solvers.eigen.pencil import Matrix, Pencil, is_hermitian
from .._solvers.info import Record
from .._sparse.errors import PrecisionWarning, SolveError
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import is_single
from .solver import Solver

_REASONS = {
    Status.ITERATION_LIMIT: "it reached max_iterations",
    Status.STAGNATED: "the factors count more eigenvalues in that range than it finds",
    Status.BREAKDOWN: "rounding errors decide some of them. Ask for fewer, give a sigma among them, or raise rtol",
    Status.NON_FINITE: "A, M or x0 holds NaN or Inf",
}


class Unknowns(NamedTuple):
    """The last two are constants. They travel with the others so that vmap gives each slice its own."""

    vectors: Tensor
    block: Tensor
    """Λ."""
    clusters: Tensor
    """A number for each pair's cluster. It is negative if the cluster has members that were not asked for."""
    run: Tensor

    def packed(self) -> Tensor:
        return torch.cat([part.reshape(-1).to(self.vectors.dtype) for part in self])

    @staticmethod
    def of(packed: Tensor, n: int, k: int) -> "Unknowns":
        vectors, block, clusters, run = packed.split([n * k, k * k, k, 1])
        return Unknowns(vectors.reshape(n, k), block.reshape(k, k), clusters.detach().real, run.detach().real)

    @property
    def in_one_cluster(self) -> Tensor:
        return self.clusters[:, None] == self.clusters


class _Run(NamedTuple):
    pairs: Pairs
    wanted: slice
    clusters: Tensor
    """For all the pairs."""
    is_endless: Tensor
    """For the wanted ones, whether their cluster goes on beyond the pairs."""


def params_of(A: Matrix | None) -> tuple[Tensor, ...]:
    return () if A is None else A.params if isinstance(A, LinearOperator) else (A.values,)


def _with_params(A: Matrix, params: Sequence[Tensor], sign: int = 1) -> Matrix:
    if isinstance(A, SparseMatrix):
        return A.with_values(params[0] if sign == 1 else -params[0])
    return LinearOperator(lambda x, *params: sign * A._matvec(x.clone(), *params), A.shape, params, hermitian=True)


def _hermitian_part(A: Matrix) -> Matrix:
    return (A + A.mH) * 0.5 if isinstance(A, SparseMatrix) else A


def hermitian_product(A: Matrix, X: Tensor) -> Tensor:
    """So the gradient for A's entries is Hermitian, as in `torch.linalg.eigh`."""
    return (A @ X + A.mH @ X) / 2 if isinstance(A, SparseMatrix) else A @ X


def _iterative_inverse(K: Matrix, rtol: float, raises: bool) -> BlockMap:
    solver = Solver(K, rtol=rtol)

    def apply(B: Tensor) -> Tensor:
        X, info = solver.solve_ex(B)
        if raises and (info.status > Status.ROUNDING_FLOOR).any():
            raise SolveError(f"a solve with A − σM failed, as it does if sigma is an eigenvalue: {info}")
        return X if raises else X.where(info.status <= Status.STAGNATED, B)

    return apply


class Eigenproblem:
    """One pencil of the user's. Its params are A's and then M's. The largest eigenvalues are the smallest of −A."""

    def __init__(
        self,
        A: Matrix,
        M: Matrix | None,
        goal: Goal,
        sign: int,
        like: Tensor,
        precision: torch.dtype,
        record: Record,
        *,
        raises: bool,
    ) -> None:
        """`like` is like a vector, and `precision` is that of the user's numbers."""
        # Without their graphs, which would form a cycle with the result's.
        self._A = _with_params(A, [param.detach() for param in params_of(A)])
        self._M = None if M is None else _with_params(M, [param.detach() for param in params_of(M)])
        self._goal, self._sign, self._like, self._precision, self._record = goal, sign, like, precision, record
        self._runs: list[_Run | None] = []
        self._fingerprints: list[Fingerprint] = []
        self._raises, self.complaint, self.site = raises, "", CallSite()

    def matrices(self, params: Sequence[Tensor]) -> tuple[Matrix, Matrix | None]:
        count = len(params_of(self._A))
        M = None if self._M is None else _with_params(self._M, params[count:])
        return _with_params(self._A, params[:count], self._sign), M

    def residual(self, packed: Tensor, *params: Tensor) -> Tensor:
        (A, M), unknowns = self.matrices(params), Unknowns.of(packed, len(self._like), self._goal.k)
        X, block, is_inside = unknowns.vectors, unknowns.block, unknowns.in_one_cluster
        MX = X if M is None else hermitian_product(M, X)
        balance = hermitian_product(A, X) - MX @ (block * is_inside)
        normalisation = torch.where(is_inside, -MX.detach().mH @ X, block)
        return unknowns._replace(vectors=balance, block=normalisation).packed()

    def solve(self, x0: Tensor, params: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """An empty x0 is no guess. The report has each pair's status, steps and residual."""
        goal, like, (A, M) = self._goal, self._like, self.matrices(params)
        given = {"A": A} if M is None else {"A": A, "M": M}
        if not (x0.isfinite().all() and all((matrix @ probe(like, 0)).isfinite().all() for matrix in given.values())):
            return self._not_finite()
        for name, matrix in given.items():
            if not is_hermitian(matrix, like, self._precision):
                raise ValueError(f"{name} must be Hermitian, but is not. If that is rounding, pass its Hermitian part")
            if isinstance(matrix, LinearOperator) and not self._runs:
                self._fingerprints.append(Fingerprint(matrix._form, matrix.params, like))

        pencil = Pencil(_hermitian_part(A), None if M is None else _hermitian_part(M), like)
        pairs = eigenpairs(pencil, goal, x0 if x0.numel() else None, _iterative_inverse, self._record)
        self._judge(pairs)
        self._runs.append(run := self._run_of(pencil, pairs))
        self._fix_phases(pairs.vectors[:, run.wanted], x0)
        own = run.clusters[run.wanted]
        members = (run.clusters[:, None] == own).sum(0)
        is_cut = run.is_endless | (members > (own[:, None] == own).sum(0))
        values, index = pairs.values[run.wanted], own.new_tensor(len(self._runs) - 1)
        unknowns = Unknowns(pairs.vectors[:, run.wanted], values.diag(), torch.where(is_cut, -own, own), index)
        residuals = pairs.residuals[run.wanted].double()
        report = torch.stack(
            (torch.full_like(residuals, pairs.status), torch.full_like(residuals, pairs.steps), residuals)
        )
        return unknowns.packed(), report

    def _not_finite(self) -> tuple[Tensor, Tensor]:
        n, k, self.complaint = len(self._like), self._goal.k, _REASONS[Status.NON_FINITE]
        self._runs.append(None)
        nothing = self._like.new_full((n + k, k), math.nan)
        labels = torch.arange(1, k + 1, device=nothing.device)
        report = nothing.new_tensor([[Status.NON_FINITE], [0], [math.nan]], dtype=torch.float64).repeat(1, k)
        return Unknowns(nothing[:n], nothing[n:], labels, labels.new_tensor(len(self._runs) - 1)).packed(), report

    def _judge(self, pairs: Pairs) -> None:
        if pairs.status > Status.ROUNDING_FLOOR:
            self.complaint = _REASONS[pairs.status]
        elif pairs.status == Status.ROUNDING_FLOOR and self._raises:
            digits = int(-math.log10(max(pairs.error, torch.finfo(self._precision).eps)))
            message = f"rounding errors leave the eigenpairs with about {digits} digits"
            self.site.warn(f"eigsh is short of rtol={self._goal.rtol:g}: {message}.", PrecisionWarning)
        if pairs.is_unconfirmed:
            message = "the factors were too inaccurate to confirm that eigsh has missed no eigenvalue."
            self.site.warn(message, PrecisionWarning)

    def _run_of(self, pencil: Pencil, pairs: Pairs) -> _Run:
        """Eigenvalues are in one cluster if rounding the user's numbers could have made their difference."""
        values, X, (k, target, *_) = pairs.values, pairs.vectors, self._goal
        first = 0 if target is None else int((values - target).abs().unfold(0, k, 1).sum(1).argmin())
        rounding, largest = pencil.rounding_of(values, X), torch.cat((values, pairs.beyond)).abs().max()
        margins = 32 * torch.finfo(torch.float64).eps * rounding + 1e-9 * values.abs() + pencil.eps * pencil.scale
        if is_single(self._precision):  # Its rounding could move the lowest eigenvalues of a fine mesh anywhere.
            margins += (torch.finfo(self._precision).eps * rounding).clamp(max=1e-3 * largest)
        is_apart = values.diff() > margins[1:] + margins[:-1]
        clusters = torch.cat((is_apart.new_ones(1), is_apart)).cumsum(0)
        goes_on = ((values[:, None] - pairs.beyond).abs() <= 2 * margins[:, None]).any(1)
        wanted = slice(first, first + k)
        return _Run(pairs, wanted, clusters, torch.isin(clusters[wanted], clusters[goes_on]))

    def _fix_phases(self, X: Tensor, x0: Tensor) -> None:
        """Each vector points along its guess, or else along a fixed vector, so a small change of A flips no sign."""
        along = x0 if x0.shape == X.shape else probe(self._like, 0)[:, None]
        phases = torch.linalg.vecdot(X, along, dim=0).sgn()
        X *= phases.where(phases != 0, 1)

    def solve_linearised(self, b: Tensor, packed: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        """Along the known eigenvectors the solution is explicit. The rest needs a solve, unless that side is zero."""
        if not self._runs:
            raise RuntimeError("an earlier backward pass has freed what eigsh needs. Give that one retain_graph=True")
        for fingerprint in self._fingerprints:
            fingerprint.verify()
        sizes = len(self._like), self._goal.k
        side, unknowns = Unknowns.of(b, *sizes), Unknowns.of(packed, *sizes)
        if (run := self._runs[int(unknowns.run)]) is None:
            return torch.full_like(b, math.nan)
        pairs, wanted = run.pairs, run.wanted
        gaps = pairs.values[:, None] - pairs.values[wanted]
        is_inside = run.clusters[:, None] == run.clusters[wanted]
        along = pairs.vectors.mH @ side.vectors
        weights = (along / gaps.where(~is_inside, 1)) * ~is_inside
        weights[wanted] -= side.block * is_inside[wanted]
        block = torch.where(is_inside[wanted], (gaps * weights - along)[wanted], side.block)
        vectors, rest = pairs.vectors @ weights, side.vectors * ~run.is_endless
        if len(pairs.values) < len(self._like) and rest.any():
            rtol = max(min(self._goal.rtol, 1e-5) / 10, 10 * torch.finfo(b.dtype).eps)
            outside, has_converged = pairs.solve_outside(pairs, pairs.values[wanted], rest, rtol)
            if not has_converged:
                self._failed_derivative()
            vectors += outside
        return Unknowns(vectors, block, 0 * side.clusters, 0 * side.run).packed()

    def _failed_derivative(self) -> None:
        message = "the solve for the derivative of the eigenvectors did not converge. Ask for more pairs"
        if self._raises:
            raise SolveError(message)
        self.site.warn(message, RuntimeWarning)

    def release(self) -> None:
        if len(self._runs) == 1:  # Under vmap, the other slices' backward passes may be yet to come.
            self._runs, self._fingerprints = [], []
