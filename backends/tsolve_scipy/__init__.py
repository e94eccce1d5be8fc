"""tsolve's back end on SciPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import linalg
from torch import Tensor

from tsolve._solvers.direct import superlu
from tsolve.backend import Matrix, Task

from .interface import SciPyInterface
from .stopping import BestIterate, Finished

__all__ = ["backend"]


class SciPy(SciPyInterface):
    methods = ("cg", "cgs", "bicgstab", "minres", "gmres", "direct")
    xp, linalg, minres_tolerance = np, linalg, "rtol"

    def from_torch(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def to_torch(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def load(self, A: Matrix) -> Any:
        matrix = scipy.sparse.csr_array((A.values.numpy(), A.cols.numpy(), A.crow.numpy()), shape=A.shape)
        matrix.has_canonical_format = True
        return matrix

    def factor(self, A: Matrix) -> Callable[[Tensor, bool], Tensor] | None:
        return superlu.factor(A)

    def substitute(self, T: Any, b: Tensor, *, upper: bool) -> Tensor:
        """SciPy first divides each column by its pivot. That is a slow sparse product, and in single precision an
        entry can underflow there, unnoticed. So it is done here, in double precision."""
        side = b.to(torch.promote_types(b.dtype, torch.float64)).numpy()
        pivots = T.data[T.indptr[:-1] if upper else T.indptr[1:] - 1].astype(side.dtype)
        with self.working_on(b.device):
            unit = scipy.sparse.csr_array((T.data / pivots[T.indices], T.indices.copy(), T.indptr.copy()), T.shape)
            y = linalg.spsolve_triangular(unit, side, lower=not upper, overwrite_A=True, unit_diagonal=True)
            return torch.from_numpy(y / pivots[:, None])

    def cgs(self, A: Any, b: Any, M: Any, task: Task) -> Any:
        """SciPy's CGS replaces its residual by b − A x in every step. Near the rounding floor that breaks the
        recurrence, and it diverges. So the best iterate is kept, which that last product shows at no cost."""
        best, product = BestIterate(), b

        def multiply(x: Any) -> Any:
            nonlocal product
            return (product := A @ x)

        def after_step(x: Any) -> None:
            task.report(x)
            best.check(x, float(np.linalg.norm(b - product)))

        try:
            options = {"rtol": task.rtol, "maxiter": task.max_iterations, "M": M, "callback": after_step}
            x, _ = linalg.cgs(self.operator(multiply, b), b, **options)
        except Finished:
            return best.x
        return x if best.x is None else best.x

    def gmres(self, A: Any, b: Any, M: Any, task: Task) -> Any:
        # With this kind of callback, maxiter counts steps. With any other it counts cycles.
        counting = {"callback": lambda _: task.report(), "callback_type": "legacy", "maxiter": task.max_iterations}
        return linalg.gmres(A, b, rtol=task.rtol, restart=task.restart, M=M, **counting)[0]


backend = SciPy()
