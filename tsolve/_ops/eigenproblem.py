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
from .._solvers.eigen.choice import eigenpairs
from .._solvers.eigen.clusters import Clusters
from .._solvers.eigen.complement import BlockMap
from .._solvers.eigen.goal import Goal, Pairs
from .._solvers.eigen.pencil import Matrix, Pencil, is_hermitian
from .._solvers.info import Record
from .._solvers.request import CallSite
from .._sparse.errors import PrecisionWarning, SolveError
from .._sparse.matrix import SparseMatrix
from .solver import Solver

_REASONS = {
    Status.ITERATION_LIMIT: "it reached max_iterations",
    Status.STAGNATED: "the factors count more eigenvalues in that range than it finds",
    Status.BREAKDOWN: "rounding errors decide some of them. Ask for fewer, give a sigma among them, or raise rtol",
}
_NO_PRECONDITIONER = (
    ". An operator has no preconditioner, so it converges slowly where the wanted eigenvalues are close together "
    "beside the whole spectrum. Pass a stored matrix, or raise max_iterations, rtol or k"
)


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


def _report(status: Status, steps: int, residuals: Tensor) -> Tensor:
    return torch.stack((torch.full_like(residuals, status), torch.full_like(residuals, steps), residuals))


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
        self._runs: list[Clusters | None] = []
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
        """An empty x0 is no guess."""
        goal, like, (A, M) = self._goal, self._like, self.matrices(params)
        given = {"A": A} if M is None else {"A": A, "M": M}
        if not (x0.isfinite().all() and all((matrix @ probe(like, 0)).isfinite().all() for matrix in given.values())):
            return self._without_result(Status.NON_FINITE, "A, M or x0 holds NaN or Inf")
        for name, matrix in given.items():
            if not is_hermitian(matrix, like, self._precision):
                raise ValueError(f"{name} must be Hermitian, but is not. If that is rounding, pass its Hermitian part")
            if isinstance(matrix, LinearOperator) and not self._runs:
                self._fingerprints.append(Fingerprint(matrix._form, matrix.params, like))

        pencil = Pencil(_hermitian_part(A), None if M is None else _hermitian_part(M), like)
        try:
            pencil, pairs = eigenpairs(pencil, goal, x0 if x0.numel() else None, _iterative_inverse, self._record)
        except SolveError as error:
            return self._without_result(Status.BREAKDOWN, str(error))
        self._judge(pencil, pairs)
        self._runs.append(run := Clusters(pencil, pairs, goal, self._precision))
        self._fix_phases(run.vectors, x0)
        residuals = pairs.residuals[run.wanted].double()
        return self._packed(run.vectors, run.values.diag(), run.labels), _report(pairs.status, pairs.steps, residuals)

    def _packed(self, vectors: Tensor, block: Tensor, labels: Tensor) -> Tensor:
        return Unknowns(vectors, block, labels, labels.new_tensor(len(self._runs) - 1)).packed()

    def _without_result(self, status: Status, complaint: str) -> tuple[Tensor, Tensor]:
        self._runs.append(None)
        n, k, self.complaint = len(self._like), self._goal.k, complaint
        vectors, block = self._like.new_full((n + k, k), math.nan).split([n, k])
        labels = torch.arange(1, k + 1, device=block.device)
        return self._packed(vectors, block, labels), _report(status, 0, block[0].real.double())

    def _judge(self, pencil: Pencil, pairs: Pairs) -> None:
        if pairs.status > Status.ROUNDING_FLOOR:
            is_slow = pairs.status == Status.ITERATION_LIMIT and not pencil.has_entries and self._goal.target is None
            self.complaint = _REASONS[pairs.status] + _NO_PRECONDITIONER * is_slow
        elif pairs.status == Status.ROUNDING_FLOOR and self._raises:
            digits = int(-math.log10(max(pairs.error, torch.finfo(self._precision).eps)))
            message = f"rounding errors leave the eigenpairs with about {digits} digits"
            self.site.warn(f"eigsh is short of rtol={self._goal.rtol:g}: {message}.", PrecisionWarning)
        if pairs.is_unconfirmed:
            message = "the factors were too inaccurate to confirm that eigsh has missed no eigenvalue."
            self.site.warn(message, PrecisionWarning)

    def _fix_phases(self, X: Tensor, x0: Tensor) -> None:
        """Each vector points along its guess, or else along a fixed vector, so a small change of A flips no sign."""
        along = x0 if x0.shape == X.shape else probe(self._like, 0)[:, None]
        phases = torch.linalg.vecdot(X, along, dim=0).sgn()
        X *= phases.where(phases != 0, 1)

    def solve_linearised(self, b: Tensor, packed: Tensor, params: Sequence[Tensor], *, adjoint: bool) -> Tensor:
        if not self._runs:
            raise RuntimeError("an earlier backward pass has freed what eigsh needs. Give that one retain_graph=True")
        for fingerprint in self._fingerprints:
            fingerprint.verify()
        sizes = len(self._like), self._goal.k
        side, unknowns = Unknowns.of(b, *sizes), Unknowns.of(packed, *sizes)
        if (run := self._runs[int(unknowns.run)]) is None:
            return torch.full_like(b, math.nan)
        vectors, block, has_converged = run.solve(side.vectors, side.block)
        if not has_converged:
            self._failed_derivative()
        return Unknowns(vectors, block, 0 * side.clusters, 0 * side.run).packed()

    def _failed_derivative(self) -> None:
        message = "the solve for the derivative of the eigenvectors did not converge. Ask for more pairs"
        if self._raises:
            raise SolveError(message)
        self.site.warn(message, RuntimeWarning)

    def release(self) -> None:
        if len(self._runs) == 1:  # Under vmap, the other slices' backward passes may be yet to come.
            self._runs, self._fingerprints = [], []
