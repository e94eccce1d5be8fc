"""From the `preconditioner` option to a linear map. A built-in one is set up once, for A and Aᴴ together."""

import numpy as np
import torch
from torch import Tensor

from ..._operators.matrix_free import normalised, on_each_task, transpose_of
from ..._operators.stored import Operator, StoredOperator
from ..options import AMG, BlockJacobi, Preconditioner
from ..protocol import LinearMap
from .block_jacobi import BlockInverses
from .incomplete import IncompleteCholesky, IncompleteLU
from .jacobi import Jacobi
from .multigrid.hierarchy import Hierarchy
from .swept import Entries, SetUp, Swept, check_narrow

Named = tuple[LinearMap | None, str | None]


class Preconditioners:
    def __init__(self) -> None:
        self._maps: dict[tuple[object, bool, bool], Named] = {}
        self._set_ups: dict[tuple[Preconditioner, bool], tuple[SetUp, bool]] = {}
        """Each with whether it was made from Aᴴ."""

    def get(self, chosen: Preconditioner, operator: Operator, like: Tensor, *, adjoint: bool, hermitian: bool) -> Named:
        """The map and its name. `hermitian` says that the method needs it positive definite."""
        key = id(chosen) if callable(chosen) else chosen, adjoint, hermitian
        if (kept := self._maps.get(key)) is None:
            kept = self._maps[key] = self._make(chosen, operator, like, adjoint, hermitian)
        return kept

    def forget(self, *, adjoint: bool) -> None:
        """All that is cheap to make again."""
        self._maps = {key: kept for key, kept in self._maps.copy().items() if key[1] != adjoint}

    def _make(self, chosen: Preconditioner, operator: Operator, like: Tensor, adjoint: bool, hermitian: bool) -> Named:
        if callable(chosen):
            # Mᴴ suits Aᴴ as well as M suits A. Where autograd cannot give it, M itself is still a valid
            # preconditioner: the residual check makes a poor one slow, never wrong.
            transposed = transpose_of(chosen, like) if adjoint and not hermitian else None
            apply, _ = normalised(on_each_task(transposed or chosen, "preconditioner"), like)
            return apply, "callable" if transposed is None else "adjoint of callable"
        if chosen is None:
            return None, None
        assert isinstance(operator, StoredOperator)
        if chosen == "jacobi":
            return Jacobi(operator.packed, positive=hermitian), "jacobi"
        with operator.ranks.together():  # Each rank has one for its own diagonal block.
            if not operator.structure.shape[0]:
                return None, _kind_of(chosen).name
            if (key := (chosen, hermitian and isinstance(chosen, BlockJacobi))) not in self._set_ups:
                self._set_ups[key] = _set_up(chosen, operator, hermitian), adjoint
        set_up, is_of_adjoint = self._set_ups[key]
        return Swept(set_up, adjoint=not hermitian and adjoint != is_of_adjoint), set_up.name


def _kind_of(chosen: Preconditioner) -> type[SetUp]:
    if isinstance(chosen, BlockJacobi):
        return BlockInverses
    return IncompleteCholesky if chosen == "ic0" else IncompleteLU if chosen == "ilu0" else Hierarchy


def _set_up(chosen: Preconditioner, operator: StoredOperator, hermitian: bool) -> SetUp:
    A = Entries(check_narrow(operator.structure), _tamed(operator))
    if isinstance(chosen, BlockJacobi):
        return BlockInverses(A, int(chosen.block_size), positive=hermitian)
    if (kind := _kind_of(chosen)) is not Hierarchy:
        return kind(A)
    amg = chosen if isinstance(chosen, AMG) else AMG()
    nullspace = amg.near_nullspace
    if nullspace is not None:
        nullspace = nullspace.detach().to(A.values).resolve_conj().reshape(len(nullspace), -1)
        if not nullspace.isfinite().all():
            raise ValueError("near_nullspace has a non-finite value (NaN or Inf)")
        nullspace = nullspace.repeat(A.structure.members, 1)
    return Hierarchy(A, int(amg.block_size), nullspace)


def _tamed(operator: StoredOperator) -> Tensor:
    """A system with a mostly negative diagonal is negated, so that M is positive definite wherever A is definite. One
    that is not finite is never iterated on, and must only not disturb the others."""
    values, survey = operator.row_major(), operator.survey
    if np.count_nonzero(is_negative := survey.negative_pivots > survey.positive_pivots):
        values = values * operator.of_entries(torch.from_numpy(1.0 - 2 * is_negative).to(values))
    if np.count_nonzero(survey.broken_rows):
        values = values.where(operator.of_entries(torch.from_numpy(operator.is_finite).to(values.device)), 0)
    return values
