"""What every library with the interface of `scipy.sparse.linalg` has in common. CuPy's adapter builds on it too."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsolve.backend import Backend, Matrix, Task

from .stopping import Finished, TrueResidual

# How MINRES says that rᴴ M r was negative.
_MINRES_BREAKDOWNS = ("indefinite preconditioner", "non-symmetric matrix")

# A preconditioner that enlarges b by less than this leaves MINRES's own tests harmless.
_MODEST_GAIN = 2.0**8


class SciPyInterface(Backend):
    takes_functions = True
    xp: ModuleType
    linalg: ModuleType
    minres_tolerance: str
    """The library's name for that option."""

    @abstractmethod
    def from_torch(self, tensor: Tensor) -> Any: ...

    @abstractmethod
    def to_torch(self, array: Any) -> Tensor: ...

    @abstractmethod
    def gmres(self, A: Any, b: Any, M: Any, task: Task) -> Any: ...

    def working_on(self, device: torch.device) -> AbstractContextManager[Any]:
        """A breakdown divides by zero. tsolve reports that in its own words."""
        return np.errstate(all="ignore")

    def multiply(self, A: Any, x: Tensor) -> Tensor:
        with self.working_on(x.device):
            return self.to_torch(A @ self.from_torch(x))

    def multiply_sparse(self, A: Any, B: Any) -> Matrix:
        with self.working_on(self.to_torch(A.data).device):
            C = A @ B
            return Matrix(self.to_torch(C.indptr), self.to_torch(C.indices), self.to_torch(C.data), C.shape)

    def substitute(self, T: Any, b: Tensor, *, upper: bool) -> Tensor:
        with self.working_on(b.device):
            return self.to_torch(self.linalg.spsolve_triangular(T, self.from_torch(b), lower=not upper))

    def iterate(self, A: Any, task: Task) -> Tensor | None:
        with self.working_on(task.b.device):
            b = self.from_torch(task.b)
            A, M = self._as_operator(A, b), self._as_operator(task.preconditioner, b)
            x = getattr(self, task.method)(A, b, M, task)
            return None if x is None else self.to_torch(x)

    def as_it_is(self, A: Any, b: Any, M: Any, task: Task) -> Any:
        solver = getattr(self.linalg, task.method)
        return solver(A, b, rtol=task.rtol, maxiter=task.max_iterations, M=M, callback=task.report)[0]

    cg = cgs = bicgstab = as_it_is

    def operator(self, matvec: Callable[[Any], Any], like: Any) -> Any:
        return self.linalg.LinearOperator((len(like), len(like)), matvec=matvec, dtype=like.dtype)

    def _as_operator(self, given: Any, like: Any) -> Any:
        if isinstance(given, Tensor):
            return self.operator(self.from_torch(given).__mul__, like)
        if callable(given):
            return self.operator(lambda x: self.from_torch(given(self.to_torch(x))), like)
        return given

    def minres(self, A: Any, b: Any, M: Any, task: Task) -> Any:
        """MINRES measures its residual against ‖A‖‖x‖, and so stops far too early. Here it is stopped from outside.

        It has no complex version in CuPy, nor in SciPy before 1.18. But a Hermitian map is symmetric on the real and
        imaginary parts, and the method's coefficients are real, so on those parts it takes the very same steps.

        Even with no tolerance it stops once ‖x‖ is about 1/ε, as it is from the first step if A has tiny pivots and
        is preconditioned. So M's gain is moved over to A, which makes x that much smaller and changes nothing else.
        """
        parts, gain = b.view(b.real.dtype), 1.0 if M is None else float(abs(M @ b).max())
        gain = 2.0 ** math.floor(math.log2(gain)) if _MODEST_GAIN < gain < math.inf else 1.0

        def joined(x: Any) -> Any:
            return x.astype(parts.dtype, copy=False).view(b.dtype)

        def times(factor: float, x: Any) -> Any:
            return x if factor == 1 else factor * x

        def on_parts(operator: Any, factor: float) -> Any:
            if operator is None or (b.dtype == parts.dtype and factor == 1):
                return operator
            return self.operator(lambda x: times(factor, operator @ joined(x)).view(parts.dtype), parts)

        stop = TrueResidual(lambda x: float(self.xp.linalg.norm(b - A @ x)), task.rtol)

        def after_step(x: Any) -> None:
            task.report(x := times(gain, joined(x)))
            stop.check(x)

        try:
            options = {"maxiter": task.max_iterations, "M": on_parts(M, 1 / gain), "callback": after_step}
            x, _ = self.linalg.minres(on_parts(A, gain), parts, **{self.minres_tolerance: 0.0}, **options)
            return times(gain, joined(x))
        except Finished as finished:
            return finished.x
        except ValueError as error:
            if str(error) not in _MINRES_BREAKDOWNS:
                raise
            return None
