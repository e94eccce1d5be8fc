"""The two matrices of A x = λ M x, stored or matrix-free, and how well a pair satisfies them."""

import copy
import functools

import torch
from torch import Tensor

from ..._kernels.probes import probe
from ..._operators.functions import rounding_allowance
from ..._operators.matrix_free import LinearOperator
from ..._sparse.constructors import diags
from ..._sparse.matrix import SparseMatrix

Matrix = SparseMatrix | LinearOperator

NOT_DEFINITE = "M must be positive definite, but is not"


def column_norms(X: Tensor) -> Tensor:
    """Also where the squares would overflow or underflow."""
    largest = X.abs().amax(0)
    return largest * torch.linalg.vector_norm(X / largest.where(largest > 0, 1), dim=0)


def unit_columns(X: Tensor) -> Tensor:
    norms = column_norms(X)
    return X / norms.where(norms > 0, 1)


def new_block(like: Tensor, *shape: int) -> Tensor:
    """On the host it has huge pages, since the first touch of small ones takes as long as filling them."""
    if not like.is_cpu:
        return like.new_empty(shape or like.shape)
    from ..._kernels.cpu.memory import new_result

    return new_result(like, shape or like.shape)


def _squared(X: Tensor) -> Tensor:
    moduli = X.abs() if X.is_complex() else X
    return torch.square(moduli, out=new_block(moduli))


def magnitudes(A: Matrix, X: Tensor) -> Tensor:
    """|A||X|. Without entries, random signs on X stop the cancellation in A X almost as well."""
    if isinstance(A, SparseMatrix):
        return A.with_values(A.values.abs()) @ X.abs()
    return torch.stack([(A @ (X * probe(X.mT, seed)[:, None])).abs() for seed in range(2)]).mean(0)


def is_hermitian(A: Matrix, like: Tensor, precision: torch.dtype) -> bool:
    """Up to the rounding of that precision. `like` is like a vector."""
    u, v, allowed = probe(like, 0), probe(like, 1), rounding_allowance(precision)
    if isinstance(A, SparseMatrix):
        sizes = magnitudes(A, u) + magnitudes(A.mH, u)
        return not ((A @ u - A.mH @ u).abs() > allowed * sizes).any()
    terms = torch.stack((u.conj() * (A @ v), -(A @ u).conj() * v), 1)
    return not terms.sum().abs() > allowed * column_norms(terms).sum()


class Pencil:
    def __init__(self, A: Matrix, M: Matrix | None, like: Tensor) -> None:
        """M is None for the identity. `like` is like a vector."""
        self.A, self.M, self.like, self.n = A, M, like, like.shape[0]
        self.has_entries = not isinstance(A, LinearOperator) and not isinstance(M, LinearOperator)
        self.eps = torch.finfo(like.dtype).eps
        self._generator = torch.Generator(like.device).manual_seed(0)

    def mass(self, X: Tensor) -> Tensor:
        return X if self.M is None else self.M @ X

    def mass_norms(self, X: Tensor) -> Tensor:
        return torch.mul(X.conj(), self.mass(X), out=new_block(X)).sum(0).real.abs().sqrt()

    def shifted(self, shift: float) -> Matrix:
        """A − σM."""
        A, M = self.A, diags(torch.ones_like(self.like)) if self.M is None else self.M
        if isinstance(A, SparseMatrix) and isinstance(M, SparseMatrix):
            return A - M * shift
        return LinearOperator(lambda x: A @ x - shift * self.mass(x), (self.n, self.n), hermitian=True)

    def random(self, columns: int) -> Tensor:
        return self.mixtures(self.n, columns).mul_(self._units)

    def mixtures(self, rows: int, columns: int) -> Tensor:
        """From a generator of its own, so that results repeat and the user's random streams are not disturbed."""
        return self.like.new_empty(rows, columns).uniform_(-1, 1, generator=self._generator)

    @functools.cached_property
    def _row_sizes(self) -> tuple[Tensor, Tensor]:
        """Of A and M, taken so that they scale like the diagonal when the unknowns change their units."""
        u = self._units
        return magnitudes(self.A, u) / u.real, u.real if self.M is None else magnitudes(self.M, u) / u.real

    @functools.cached_property
    def _units(self) -> Tensor:
        """A column with the natural size of each unknown, as M's diagonal shows it."""
        diagonal = self.M.diagonal() if isinstance(self.M, SparseMatrix) else torch.ones_like(self.like)
        return diagonal.real.rsqrt().to(self.like.dtype)[:, None]

    @functools.cached_property
    def _scales(self) -> list[float]:
        """The least, the median and the largest size of A's nonzero rows, relative to M's."""
        ratios = torch.div(*self._row_sizes)
        positive = ratios.where(ratios > 0, torch.nan)
        median = positive.nanmedian().nan_to_num(1.0)
        return torch.stack((positive.fmin(median).min(), median, ratios.max())).tolist()

    @functools.cached_property
    def scale(self) -> float:
        """About the largest eigenvalue that a typical row gives, whatever a few penalties add."""
        return self._scales[1]

    @property
    def least_scale(self) -> float:
        return self._scales[0]

    @property
    def largest_scale(self) -> float:
        return self._scales[2]

    def at_scale(self, scale: float) -> "Pencil":
        """The same matrices, for eigenvalues of that size."""
        other = copy.copy(self)
        vars(other).pop("weights", None)
        other.scale = scale
        return other

    @functools.cached_property
    def weights(self) -> Tensor:
        """For the rows of a residual, so that their units do not matter."""
        return self.weights_at(0)

    def weights_at(self, shift: float) -> Tensor:
        """For the rows of A − σM."""
        of_A, of_M = self._row_sizes
        return (of_A + max(self.scale, abs(shift)) * of_M).rsqrt()

    def rounding_of(self, values: Tensor, X: Tensor) -> Tensor:
        """A bound on |x|ᵀ(|A| + |λ||M|)|x|: how far each eigenvalue moves for a relative change of 1 in the entries."""
        of_A, of_M = torch.cat(self._row_sizes, 1).mT @ _squared(X)
        return of_A + values.abs() * of_M

    def backward_errors(self, values: Tensor, X: Tensor) -> Tensor:
        """Each pair's residual, relative to its terms. A null vector may have none, so λ counts as a little above 0."""
        scale = max(self.scale, float(values.abs().min()))
        rows = torch.cat((self._row_sizes[0] / scale, self._row_sizes[1]), 1)
        weights = rows.sum(1, keepdim=True).rsqrt()
        residual = (self.A @ X).addcmul_(self.mass(X), values, value=-1).mul_(weights / scale)
        of_A, of_M = ((rows * weights).square().mT @ _squared(X)).sqrt()
        sizes = (values.abs() + 1e-6 * values.abs().max()) / scale + self.eps**0.5
        return _squared(residual).sum(0).sqrt() / (of_A + sizes * of_M)
