"""Build the driver's System from the public objects, and show a user's method those objects again."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._operators.linear_operator import LinearOperator
from .._operators.matrix_free import MatrixFree
from .._solvers.numerics import Form
from .._solvers.options import Options
from .._solvers.system import System
from .._sparse.indices.structure import Structure
from .._sparse.matrix import SparseMatrix
from .._sparse.pattern import Pattern


def make_system(form: Form, options: Options, index_dtype: torch.dtype, *, reusable: bool, guarded: bool) -> System:
    if callable(options.method):
        options = dataclasses.replace(options, method=_on_public_objects(options.method, index_dtype))
    return System(form, options, reusable=reusable, guarded=guarded)


def _on_public_objects(method: Callable[..., Tensor], index_dtype: torch.dtype) -> Callable[..., Tensor]:
    def call(form: Form, params: Sequence[Tensor], adjoint: bool, b: Tensor) -> Tensor:
        if isinstance(form, MatrixFree):
            apply = form.bind(params, b.new_empty(form.shape[0]), adjoint=adjoint)
            return method(LinearOperator(lambda x: apply(x[None, None])[0, 0], form.shape, (), form.hermitian), b)
        assert isinstance(form, Structure)
        A = SparseMatrix(Pattern._around(form, index_dtype), params[0].clone())
        return method(A.mH if adjoint else A, b)

    return call
