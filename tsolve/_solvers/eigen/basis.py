"""Bases that are orthonormal in the inner product of M. Their small matrices are kept on the host."""

import torch
from torch import Tensor

from .dense import eigh
from .pencil import NOT_DEFINITE, Pencil, new_block

_MOST_PASSES = 8

# In units of rounding.
_ORTHONORMAL = 64

# For such shapes the CPU's own kernels are faster than BLAS.
_TALL, _NARROW = 2**14, 32


def _is_tall(X: Tensor, Y: Tensor) -> bool:
    is_real_on_cpu = X.is_cpu and X.dtype == torch.float64
    return is_real_on_cpu and len(X) >= _TALL and Y.shape[1] <= _NARROW and X.mT.is_contiguous()


def inner_products(X: Tensor, Y: Tensor) -> Tensor:
    """Xᴴ Y."""
    if _is_tall(X, Y):
        from ..._kernels.cpu import tall

        return tall.inner_products(X.mT, Y.mT.contiguous())
    return (Y.mH @ X).mH  # In this order BLAS is fastest for a narrow Y, and X needs no conjugated copy.


def combined(X: Tensor, coefficients: Tensor) -> Tensor:
    """X times the coefficients, with each column contiguous."""
    return torch.mm(coefficients.to(X.device).mT, X.mT, out=new_block(X, coefficients.shape[1], len(X))).mT


def _subtract_product(W: Tensor, X: Tensor, coefficients: Tensor) -> None:
    if _is_tall(X, W) and W.mT.is_contiguous():
        from ..._kernels.cpu import tall

        tall.subtract_product(W.mT, coefficients.mT, X.mT)
    elif W.shape[1] == 1:  # On CUDA, addmm_ takes a single row for a bias, and cuBLASLt may then refuse it.
        W[:, 0].addmv_(X, coefficients[:, 0], alpha=-1)
    else:
        W.mT.addmm_(coefficients.mT, X.mT, alpha=-1)


def _renewed(pencil: Pencil, W: Tensor, R: Tensor, is_lost: Tensor) -> tuple[Tensor, Tensor]:
    fresh = pencil.random(W.shape[1])
    return torch.where(is_lost.to(W.device), fresh / pencil.mass_norms(fresh), W), R * ~is_lost[:, None]


def orthonormalised(pencil: Pencil, W: Tensor, V: Tensor, first: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Q, H and R with W = V H + Q R, where Q is orthonormal and orthogonal to V. Where W lacks rank, Q is random.

    Block Gram-Schmidt alternates with normalising by the eigenvectors of the Gram matrix (Stathopoulos and Wu, 2002),
    until a pass has removed little. The first pass skips V's columns before `first`, along which W is only rounding.
    W is overwritten.
    """
    H = torch.zeros(V.shape[1], W.shape[1], dtype=W.dtype, device="cpu")
    R = identity = torch.eye(W.shape[1], dtype=W.dtype, device="cpu")
    for done in range(_MOST_PASSES):
        if (part := V[:, (start := 0 if done else first) :]).shape[1]:
            coefficients = inner_products(part, pencil.mass(W))
            _subtract_product(W, part, coefficients)
            H[start:] += coefficients.cpu() @ R
        gram = inner_products(W, pencil.mass(W)).cpu()
        if done and (gram - identity).abs().max() <= _ORTHONORMAL * pencil.eps:
            return W, H, R
        squares = gram.diagonal().real
        if (squares < 0).any():
            raise ValueError(NOT_DEFINITE)
        # Two passes bring out any real direction. What vanishes later is rounding that cannot leave an invariant space.
        negligible = (0, pencil.eps**2, _ORTHONORMAL * pencil.eps)[min(done, 2)]
        if (is_lost := squares <= negligible).any():
            W, R = _renewed(pencil, W, R, is_lost)
            continue
        norms = squares.sqrt()
        spectrum, U = eigh(gram / norms / norms[:, None])
        if spectrum[0] < -(pencil.eps**0.5):
            raise ValueError(NOT_DEFINITE)
        roots = spectrum.clamp(min=pencil.eps).sqrt()
        W, R = combined(W, U / roots / norms[:, None]), (roots[:, None] * U.mH * norms) @ R
        if done and spectrum[0] * squares.min() > 0.25:
            return W, H, R
        if done > 1 and (is_lost := spectrum <= negligible).any():
            W, R = _renewed(pencil, W, R, is_lost)
    raise ValueError(f"{NOT_DEFINITE} to working precision")


def whole_space(pencil: Pencil) -> Tensor:
    identity = torch.eye(pencil.n, dtype=pencil.like.dtype, device=pencil.like.device)
    return orthonormalised(pencil, identity, identity[:, :0])[0]


def rayleigh_ritz(pencil: Pencil, X: Tensor) -> tuple[Tensor, Tensor]:
    """The best pairs in the span of a nearly orthonormal X, in ascending order."""
    mass, stiffness = torch.stack((X.mH @ pencil.mass(X), X.mH @ (pencil.A @ X))).cpu()
    squares, U = eigh(mass)
    normaliser = U * squares.clamp(min=pencil.eps).rsqrt()
    values, vectors = eigh(normaliser.mH @ stiffness @ normaliser)
    return values.to(X.device), torch.mm(X, (normaliser @ vectors).to(X.device), out=new_block(X))
