"""Solves under torch.compile, in the way that `_autograd/traced.py` describes. Imported only while tracing.

The system and the request are made afresh on each run of the graph, by operators that return handles. The
backward graph gets the same handles, so the adjoint solve finds the forward solve's factors and its `info`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._operators import forms
from .._operators.linear_operator import LinearOperator
from .._operators.matrix_free import MatrixFree
from .._solvers.options import AMG, GMRES, BlockJacobi, Options, Preconditioner
from .._solvers.request import Request
from .._solvers.triangular import Substitution
from .._sparse.fold import Fold
from .._sparse.pattern import Pattern
from .._sparse.traced import Description, TracedStructure, fake_handle, structure_behind
from .._torch.dynamo import function_for, key_for
from .._torch.handles import handle_for, resolve
from .._torch.internals import as_if_eager, bare, outside_transforms
from . import solve_rule as solve
from .systems import make_system


@torch.library.custom_op("tsolve::system", mutates_args=())
def _system(
    pattern: Tensor | None,
    near_nullspace: Tensor | None,
    transposed: bool,
    index_dtype: torch.dtype,
    size: int,
    hermitian: bool,
    keys: Sequence[int],
    method: str,
    restart: int | None,
    preconditioner: str | None,
    block_size: int | None,
    rtol: float | None,
    atol: float,
    max_iterations: int | None,
    backend: str,
    history: bool,
    progress: bool,
    reusable: bool,
    identity: Sequence[Tensor],
) -> Tensor:
    """`identity` is not read. It keeps the compiler from merging the systems of different matrices."""
    matvec, rmatvec, user_method, user_preconditioner = map(function_for, keys)
    chosen = user_method or (method if restart is None else GMRES(restart))
    built_in: Preconditioner = preconditioner
    if block_size is not None:
        built_in = AMG(near_nullspace, block_size) if preconditioner == "amg" else BlockJacobi(block_size)
    options = Options(chosen, user_preconditioner or built_in, rtol, atol, max_iterations, backend, history, progress)
    if pattern is not None:
        return handle_for(
            make_system(structure_behind(pattern, transposed), options, index_dtype, reusable=reusable, guarded=False)
        )
    assert matvec is not None
    form = MatrixFree(matvec, rmatvec, hermitian, (size, size))
    return handle_for(make_system(form, options, index_dtype, reusable=reusable, guarded=False))


@torch.library.custom_op("tsolve::request", mutates_args=())
def _request(
    system: Tensor,
    matrix_batch: Sequence[int],
    batch: Sequence[int],
    columns: int | None,
    strict: bool,
    identity: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    request = Request(resolve(system), Fold(matrix_batch, batch, columns), strict=strict)
    return handle_for(request), handle_for(request.record)


@torch.library.custom_op("tsolve::substitution", mutates_args=())
def _substitution(
    pattern: Tensor,
    transposed: bool,
    matrix_batch: Sequence[int],
    batch: Sequence[int],
    columns: int | None,
    upper: bool,
    unit: bool,
    backend: str,
) -> Tensor:
    fold = Fold(matrix_batch, batch, columns)
    return handle_for(
        Substitution(structure_behind(pattern, transposed), fold, upper=upper, unit=unit, backend=backend)
    )


@torch.library.custom_op("tsolve::solve", mutates_args=())
def _solve(
    request: Tensor, report_rows: int, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    with as_if_eager():
        return resolve(request).solve(role, adjoint, b, x0, params)


@torch.library.custom_op("tsolve::pullback", mutates_args=())
def _pullback(request: Tensor, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> list[Tensor]:
    with as_if_eager():
        gradients = forms.pullback(resolve(request).form, [p.detach() for p in params], wanted, y.detach(), x.detach())
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients if gradient is not None]


_system.register_fake(fake_handle)
_substitution.register_fake(fake_handle)
_request.register_fake(lambda *_: (fake_handle(), fake_handle()))
_pullback.register_fake(
    lambda _, params, wanted, y, x: [p.new_empty(p.shape) for p, w in zip(params, wanted, strict=True) if w]
)


@_solve.register_fake
def _(request: Tensor, report_rows: int, role: str, adjoint: bool, b: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return b.new_empty(b.shape), torch.empty(b.shape[0], report_rows, b.shape[2], dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class TracedRequest:
    handle: Tensor
    form: Any
    report_rows: int

    def solve(
        self, role: str, adjoint: bool, b: Tensor, x0: Tensor | None, params: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        return _solve(self.handle, self.report_rows, role, adjoint, b, x0, list(params))

    def release(self) -> None:
        """The graph drops the handle when it has no more use for it."""


@dataclass(frozen=True)
class TracedMatrixFree(forms.Opaque):
    request: Tensor

    def pullback(self, params: Sequence[Tensor], wanted: Sequence[bool], y: Tensor, x: Tensor) -> Sequence[Tensor]:
        return _pullback(self.request, list(params), list(wanted), y, x)


def identity_of(*tensors: Tensor) -> list[Tensor]:
    with outside_transforms():
        return [bare(tensor).detach() for tensor in tensors]


@torch.compiler.allow_in_graph
def _make_system(
    pattern: Tensor | None, nullspace: Tensor | None, settings: tuple[Any, ...], params: tuple[Tensor, ...]
) -> Tensor:
    tensors = None if pattern is None else bare(pattern), None if nullspace is None else identity_of(nullspace)[0]
    return bare(_system(*tensors, *settings, identity_of(*params)))


def system_handle(
    form: Pattern | LinearOperator, params: Sequence[Tensor], options: Options, *, reusable: bool
) -> Tensor:
    method, preconditioner = options.method, options.preconditioner
    if isinstance(form, Pattern):
        handle, kind, functions = form._handle, (form._is_transposed, form._index_dtype, 0, False), [0, 0]
    else:
        handle, kind = None, (False, torch.int64, form.shape[0], form._hermitian)
        functions = [key_for(form._matvec), key_for(form._rmatvec)]
    settings = (
        *kind,
        [*functions, key_for(method), key_for(preconditioner)],
        method if isinstance(method, str) else "",
        method.restart if isinstance(method, GMRES) else None,
        "amg" if isinstance(preconditioner, AMG) else preconditioner if isinstance(preconditioner, str) else None,
        preconditioner.block_size if isinstance(preconditioner, (AMG, BlockJacobi)) else None,
        options.rtol,
        options.atol,
        options.max_iterations,
        options.backend,
        options.history,
        options.progress,
        reusable,
    )
    nullspace = preconditioner.near_nullspace if isinstance(preconditioner, AMG) else None
    return _make_system(handle, nullspace, settings, tuple(params))


@torch.compiler.allow_in_graph
def run(
    system: Tensor,
    pattern: Description | None,
    members: int | None,
    shapes: tuple[Sequence[int], Sequence[int], int | None],
    strict: bool,
    b: Tensor,
    x0: Tensor | None,
    params: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """x, its report, and the handle of its record."""
    request, record = map(bare, _request(bare(system), *shapes, strict, identity_of(b, *params)))
    form = TracedMatrixFree(request) if pattern is None else TracedStructure(*pattern)
    return *solve.solve(TracedRequest(request, form, 3 if members is None else 3 * members), b, x0, params), record


@torch.compiler.allow_in_graph
def substitute(
    pattern: Description,
    shapes: tuple[Sequence[int], Sequence[int], int | None],
    upper: bool,
    unit: bool,
    backend: str,
    b: Tensor,
    values: Tensor,
) -> Tensor:
    handle = bare(_substitution(bare(pattern[0]), pattern[1], *shapes, upper, unit, backend))
    return solve.solve(TracedRequest(handle, TracedStructure(*pattern), 0), b, None, (values,))[0]
