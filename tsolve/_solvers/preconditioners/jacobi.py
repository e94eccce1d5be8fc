"""Division by the diagonal."""

from torch import Tensor

from ..._kernels.interface import Packed


class Jacobi:
    def __init__(self, matrix: Packed, *, positive: bool) -> None:
        """CG and MINRES need a positive definite preconditioner, so for them it is the diagonal's modulus."""
        self.inverse_pivots = (matrix.pivots.abs() if positive else matrix.pivots).reciprocal()

    def __call__(self, r: Tensor) -> Tensor:
        return self.inverse_pivots[:, None] * r
