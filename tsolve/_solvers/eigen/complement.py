"""The solves behind an eigenvector's derivative: (A − λⱼM) zⱼ = bⱼ, in the complement of all the vectors found.

The eigenvalues that remain there are all farther from the shift than λⱼ, which makes both forms below definite.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .goal import Pairs
from .inverse import Inverse
from .pencil import Pencil, column_norms

BlockMap = Callable[[Tensor], Tensor]


def _inner(X: Tensor, Y: Tensor) -> Tensor:
    return torch.linalg.vecdot(X, Y, dim=0).real


def _conjugate_gradients(
    apply: Callable[[Tensor, Tensor], Tensor], precondition: BlockMap, weigh: BlockMap, B: Tensor, rtol: float
) -> tuple[Tensor, bool]:
    """Flexible CG on each column, in the inner product of `weigh`. apply(P, columns) is told which ones still run."""
    sizes, Z = column_norms(B), torch.zeros_like(B)
    running = sizes.nonzero()[:, 0]
    R = B[:, running] / sizes[running]
    P = precondition(R)
    goals = rtol**2 * _inner(R, weigh(R))
    for _ in range(max(1000, 10 * len(B))):
        if not len(running):
            return Z * sizes, True
        image = apply(P, running)
        curvature = _inner(P, weighed := weigh(image))
        if not (curvature > 0).all():
            break
        lengths = _inner(P, weigh(R)) / curvature
        Z.index_add_(1, running, P * lengths)
        R = R - image * lengths
        if not (goes_on := _inner(R, weigh(R)) > goals).all():
            R, P, weighed = R[:, goes_on], P[:, goes_on], weighed[:, goes_on]
            running, goals, curvature = running[goes_on], goals[goes_on], curvature[goes_on]
        search = precondition(R)
        P = search - P * (_inner(search, weighed) / curvature)
    return Z * sizes, False


def _projectors(pencil: Pencil, X: Tensor) -> tuple[BlockMap, BlockMap]:
    """On the complement, for vectors and for residuals."""
    MX = pencil.mass(X)
    return lambda Z: Z - X @ (MX.mH @ Z), lambda R: R - MX @ (X.mH @ R)


def with_inverse(
    pencil: Pencil, inverse: Inverse, pairs: Pairs, values: Tensor, B: Tensor, rtol: float
) -> tuple[Tensor, bool]:
    """With K = A − σM it is (I − (λⱼ − σ) K⁻¹M) z = K⁻¹b, whose eigenvalues are (λ − λⱼ) / (λ − σ)."""
    of_vectors, of_residuals = _projectors(pencil, pairs.vectors)

    def apply(P: Tensor, columns: Tensor) -> Tensor:
        return P - of_vectors(inverse.apply(pencil.mass(P))) * (values[columns] - inverse.shift)

    side = of_vectors(inverse.apply(of_residuals(of_residuals(B))))
    return _conjugate_gradients(apply, lambda R: R, pencil.mass, side, rtol)


def with_preconditioner(
    pencil: Pencil, precondition: BlockMap, pairs: Pairs, values: Tensor, B: Tensor, rtol: float
) -> tuple[Tensor, bool]:
    """For the smallest pairs."""
    of_vectors, of_residuals = _projectors(pencil, pairs.vectors)

    def apply(P: Tensor, columns: Tensor) -> Tensor:
        return of_residuals(pencil.A @ P - pencil.mass(P) * values[columns])

    def search(R: Tensor) -> Tensor:
        return of_vectors(precondition(R)) if R.numel() else R

    return _conjugate_gradients(apply, search, lambda R: R, of_residuals(of_residuals(B)), rtol)
