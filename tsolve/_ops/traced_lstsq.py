"""`lstsq` under torch.compile. It adds only its kind of request to the operators of `_traced_solve.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._operators.augmented import Layout
from .._operators.linear_operator import LinearOperator
from .._operators.matrix_free import MatrixFree
from .._solvers.least_squares.solver import LeastSquaresRequest, lsmr_options
from .._solvers.options import Options
from .._sparse.fold import Fold
from .._sparse.matrix import SparseMatrix
from .._sparse.traced import Description, TracedStructure, fake_handle, structure_behind
from .._torch.dynamo import function_for, key_for
from .._torch.handles import handle_for
from .._torch.internals import bare
from . import lstsq_rule as primitive
from .traced_solve import TracedMatrixFree, TracedRequest, identity_of


@torch.library.custom_op("tsolve::least_squares", mutates_args=())
def _request(
    pattern: Tensor | None,
    transposed: bool,
    height: int,
    width: int,
    members: int,
    is_damped: bool,
    keys: Sequence[int],
    hermitian: bool,
    matrix_batch: Sequence[int],
    batch: Sequence[int],
    columns: int | None,
    rtol: float | None,
    max_iterations: int | None,
    strict: bool,
    whole: bool,
    identity: Sequence[Tensor],
) -> Tensor:
    """`identity` is not read. It keeps the compiler from merging the requests of different operands."""
    matvec, rmatvec = map(function_for, keys)
    form = (
        MatrixFree(matvec, rmatvec, hermitian, (height, width))
        if pattern is None
        else structure_behind(pattern, transposed)
    )
    layout, fold = Layout(height, width, members, is_damped), Fold(matrix_batch, batch, columns)
    return handle_for(
        LeastSquaresRequest(form, layout, fold, lsmr_options(rtol, max_iterations), strict=strict, whole=whole)
    )


_request.register_fake(fake_handle)


@torch.compiler.allow_in_graph
def _run(
    pattern: Description | None,
    layout: tuple[Any, ...],
    settings: tuple[Any, ...],
    b: Tensor,
    params: tuple[Tensor, ...],
) -> Tensor:
    reference = (None, False) if pattern is None else (bare(pattern[0]), pattern[1])
    whole = primitive.may_be_differentiated(params)
    handle = bare(_request(*reference, *layout, *settings, whole, identity_of(b, *params)))
    form = TracedMatrixFree(handle) if pattern is None else TracedStructure(*pattern)
    return primitive.lstsq(TracedRequest(handle, form, 0), Layout(*layout), b, params)


def lstsq(
    A: SparseMatrix | LinearOperator,
    layout: Layout,
    fold: Fold,
    options: Options,
    strict: bool,
    b: Tensor,
    params: Sequence[Tensor],
) -> Tensor:
    if isinstance(A, LinearOperator):
        pattern, functions = None, ([key_for(A._matvec), key_for(A._rmatvec)], A._hermitian)
    else:
        pattern, functions = A.pattern._description, ([0, 0], False)
    settings = *functions, fold.matrix_batch, fold.batch, fold.columns, options.rtol, options.max_iterations, strict
    return _run(pattern, (*layout,), settings, b, tuple(params))
