"""Contexts and requests while a graph is traced. `_torch/compile.py` explains the mechanism.

Each run of the graph makes them afresh. The backward graph gets the same handles, so the adjoint solve finds the
forward solve's set-up and its `info`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.augmented import AugmentedForm
from .._operators.damped import Layout
from .._operators.matrix_free import LinearOperator
from .._operators.stored import StoredForm
from .._operators.traced import TracedMatrixFree
from .._solvers.options import Options, is_users_own
from .._solvers.request import REPORT, Context, Request
from .._sparse.matrix import SparseMatrix
from .._sparse.operands import Fold
from .._torch.compile import Expression, Output, StandIn, attribute, behind, function, later, like, make, now


def prefers_eager(A: Any, options: Options) -> bool:
    """A function of the user's may be a new closure on every call, and each would be compiled for anew."""
    from .._torch.dynamo import may_break_graph

    calls_back = isinstance(A, LinearOperator) or is_users_own(options.method) or is_users_own(options.preconditioner)
    return calls_back and may_break_graph()


def later_form(A: SparseMatrix | LinearOperator) -> Expression:
    if isinstance(A, LinearOperator):
        return A._later_form()
    return later(StoredForm, A.pattern._later, A.pattern._index_dtype)


def context(
    A: SparseMatrix | LinearOperator,
    form: Expression,
    solver: Callable[..., Any],
    options: Options,
    reusable: bool,
    settings: Sequence[Any],
) -> Tensor:
    """A graph may reuse the memory of the params, so they are not guarded."""
    params = A.params if isinstance(A, LinearOperator) else (A.values,)
    return make(later(Context, form, function(solver), options.later(), reusable, False, *settings), *params)


class TracedRequest(StandIn):
    def __init__(self, handle: Tensor, form: Any, report_rows: int | None) -> None:
        super().__init__(behind(handle))
        self.form, self._report_rows = form, report_rows

    def solve(
        self, role: str, adjoint: bool, varies_params: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        arguments, x = (role, adjoint, varies_params, b, x0, params), like(b, *b.shape)
        if self._report_rows is None:
            return self._record("solve", arguments, x)[0], None
        report = Output((b.shape[0], self._report_rows, b.shape[2]), torch.float64, b.device)
        return tuple(self._record("solve", arguments, x, report))  # type: ignore[return-value]

    def release(self) -> None:
        """The graph drops the handle when it has no more use for it."""


def request(
    A: SparseMatrix | LinearOperator,
    context: Tensor,
    fold: Fold,
    on_failure: str,
    members: int,
    b: Tensor,
    params: Sequence[Tensor],
    layout: Layout | None = None,
) -> tuple[Expression, Tensor | None]:
    """The stand-in, and the handle of the request's Record if it keeps a report. A layout makes the form augmented."""
    shapes = later(Fold, fold.matrix_batch, fold.batch, fold.columns)
    handle = make(later(Request, behind(context), shapes, on_failure), b, *params)
    if isinstance(A, LinearOperator):
        form = now(TracedMatrixFree, later(attribute, behind(handle), "form" if layout is None else "form.inner"))
    else:
        form = now(StoredForm, A.pattern._stand_in())
    form = form if layout is None else now(AugmentedForm, form, now(Layout, *layout))
    if on_failure != REPORT:
        return now(TracedRequest, handle, form, None), None
    return now(TracedRequest, handle, form, 3 * members), make(later(attribute, behind(handle), "record"))
