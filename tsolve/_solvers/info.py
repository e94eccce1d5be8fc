"""The account of a solve that the user gets."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._kernels.interface import Status
from .._sparse.backends import NATIVE
from .._sparse.operands import Fold
from .._torch.handles import resolve


@dataclass
class Record:
    """The part of an Info that is not tensors. It is filled in as the solve and its adjoint run."""

    method: str = ""
    preconditioner: str | None = None
    fallbacks: tuple[str, ...] = ()
    adjoint: "Info | None" = None
    backend: str = NATIVE
    history: Tensor | None = None

    @property
    def title(self) -> str:
        return self.method if self.preconditioner is None else f"{self.method} with {self.preconditioner}"


class Info:
    """What happened in a solve.

    The tensors have one entry for each system and column, so their shape is x's without its n.

    Attributes:
        converged: whether the true residual met the tolerance.
        status: 0 if it did, and otherwise the reason, as docs/solving.md lists them.
        iterations: the steps of every method that was tried. A pass through the factors counts as one.
        residual: ‖b − Ax‖ / ‖b‖, recomputed from x, in float64.
        method, preconditioner, backend: what ran last.
        fallbacks: what `method="auto"` tried before that, each with the reason it was given up.
        history: with `history=True`, the relative residual before the first step and after each, in float64. It has x's
            shape with the steps in place of n, and NaN after a column's last. The last is the true residual, and those
            before it are the method's estimates.
        adjoint: the same for the backward solve once it has run, and None until then.
    """

    def __init__(self, report: Tensor, fold: Fold, record: Record | Tensor) -> None:
        """`report` holds status, iterations and residual as three rows of a folded solution."""
        report = fold.unfold(report)
        status, iterations, self.residual = report.unbind(-1 if fold.columns is None else -2)
        self.status, self.iterations, self.converged = status.long(), iterations.long(), status == 0
        self._record = record

    @property
    def method(self) -> str:
        return self._resolved().method

    @property
    def preconditioner(self) -> str | None:
        return self._resolved().preconditioner

    @property
    def backend(self) -> str:
        return self._resolved().backend

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return self._resolved().fallbacks

    @property
    def history(self) -> Tensor | None:
        return self._resolved().history

    @property
    def adjoint(self) -> "Info | None":
        return self._resolved().adjoint

    def _resolved(self) -> Record:
        return resolve(self._record) if isinstance(self._record, Tensor) else self._record

    def __getstate__(self) -> dict[str, Any]:
        """Only tensors and built-in types, so that a stored Info does not depend on private classes."""
        return {**vars(self), "_record": dict(vars(self._resolved()))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _record=Record(**state["_record"]))

    def __repr__(self) -> str:
        fields = [f"method={self.method!r}", f"preconditioner={self.preconditioner!r}"]
        if self.backend != NATIVE:
            fields.append(f"backend={self.backend!r}")
        tally = Counter(Status(code).name.lower() for code in self.status.flatten().tolist())
        if tally:
            outcomes = (name if len(tally) == 1 else f"{count} × {name}" for name, count in tally.items())
            bound = "=" if self.status.ndim == 0 else "≤"
            fields.append(f"status={' and '.join(outcomes)}")
            fields.append(f"iterations{bound}{int(self.iterations.max())}")
            fields.append(f"residual{bound}{float(self.residual.max()):.1e}")
        if self.fallbacks:
            fields.append(f"fallbacks={self.fallbacks!r}")
        return f"Info({', '.join(fields)})"
