"""Model problems on regular grids, differentiable in their coefficients.

The spacing is 1 and the unknowns are numbered in row-major order, so `x.reshape(shape)` puts a solution on the grid.

A coefficient is a number, a 0-dimensional tensor, or a tensor of shape (*batch, *shape) with one value a cell, in
which any size may be 1. Batch dimensions broadcast, and give a batch of matrices on one pattern. `dtype` and `device`
default to those of the tensors among the coefficients, and without any to float64 on torch's default device. Under
autocast, a coefficient in half precision counts as float32.

The patterns of the last few grids are kept, so a call in a training loop computes only values.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._sparse.matrix import SparseMatrix
from ._grids import Device, Grid, as_fields, as_grid, checked_between, stencil_matrix, window

__all__ = ["convection_diffusion", "elasticity", "helmholtz", "poisson"]


def __dir__() -> list[str]:
    """Without what this module only imports."""
    return __all__


def poisson(
    shape: Sequence[int],
    coefficient: float | Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> SparseMatrix:
    """−∇·(κ∇u) to second order, with u = 0 one step outside the grid. Exactly symmetric, and positive definite.

    With κ = 1 this is tridiag(−1, 2, −1) in 1D, and the five- and seven-point stencils in 2D and 3D.

    Args:
        shape: the number of cells along each of 1, 2 or 3 axes.
        coefficient: κ > 0, by default 1. A face takes the harmonic mean of its two cells, and a face on the rim the
            value of its one cell.
    """
    grid = as_grid(shape)
    (kappa,) = as_fields(grid, {"coefficient": 1.0 if coefficient is None else coefficient}, dtype, device)
    kappa = checked_between("coefficient", kappa, 0)
    return _star_matrix(grid, *_conductances(kappa, len(grid)))


def convection_diffusion(
    shape: Sequence[int],
    velocity: Sequence[float | Tensor] | Tensor,
    diffusion: float | Tensor = 1.0,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> SparseMatrix:
    """−∇·(κ∇u) + v·∇u by first-order upwinding, with u = 0 one step outside the grid. An M-matrix at any velocity.

    Args:
        shape: the number of cells along each of 1, 2 or 3 axes.
        velocity: v, as one coefficient for each axis, or as a tensor that holds them along its last dimension.
        diffusion: κ > 0, as in `poisson`.
    """
    grid = as_grid(shape)
    components = velocity.unbind(-1) if isinstance(velocity, Tensor) and velocity.ndim > 0 else velocity
    if not isinstance(components, (tuple, list)):
        raise TypeError(f"velocity must be a tuple or a tensor with one component for each axis, got {velocity!r}")
    if len(components) != len(grid):
        raise ValueError(f"velocity must have one component for each axis of the grid {grid}, got {len(components)}")
    named = {f"velocity[{axis}]": component for axis, component in enumerate(components)}
    kappa, *speeds = as_fields(grid, {"diffusion": diffusion, **named}, dtype, device)
    kappa = checked_between("diffusion", kappa, 0)

    behind, ahead = _conductances(kappa, len(grid))
    # These are max(±v, 0), written so that the derivative at v = 0 is the mean of the two one-sided ones.
    behind = [weight + (v.abs() + v) / 2 for weight, v in zip(behind, speeds, strict=True)]
    ahead = [weight + (v.abs() - v) / 2 for weight, v in zip(ahead, speeds, strict=True)]
    return _star_matrix(grid, behind, ahead)


def helmholtz(
    shape: Sequence[int],
    wavenumber: complex | Tensor,
    *,
    boundary: str = "absorbing",
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> SparseMatrix:
    """−∇²u − k²u to second order. Exactly symmetric, so not Hermitian when it is complex.

    The matrix is real if k is real and the boundary is "dirichlet", unless `dtype` is complex.

    Args:
        shape: the number of cells along each of 1, 2 or 3 axes.
        wavenumber: k in radians a cell, so 0.6 is about ten cells a wavelength. A positive imaginary part damps.
        boundary: "absorbing" for ∂u/∂n = iku on the outer faces of the grid, which lets a wave exp(ikr) leave, or
            "dirichlet" for u = 0 one step outside it.
    """
    grid = as_grid(shape)
    if boundary not in ("absorbing", "dirichlet"):
        raise ValueError(f'boundary must be "absorbing" or "dirichlet", got {boundary!r}')
    (k,) = as_fields(grid, {"wavenumber": wavenumber}, dtype, device, allow_complex=True)
    if dtype is not None and not dtype.is_complex and (k.is_complex() or boundary == "absorbing"):
        raise TypeError(f"an absorbing boundary or a complex wavenumber needs a complex dtype, got {dtype}")

    shift = -k * k
    if boundary == "absorbing":
        # On an outer face the condition reads g − u = ik (g + u) / 2, which gives the value g beyond it.
        shift = shift - _outer_faces(grid, k.device) * (2 + 1j * k) / (2 - 1j * k)
    ones = [torch.ones_like(shift)] * len(grid)
    return _star_matrix(grid, ones, ones, shift)


def elasticity(
    shape: Sequence[int],
    young: float | Tensor = 1.0,
    poisson_ratio: float | Tensor = 0.3,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> SparseMatrix:
    """The stiffness of a block of bilinear (plane strain) or trilinear elements, clamped on the face x₀ = 0 and free
    elsewhere. Symmetric to within rounding, and positive definite.

    The unknowns are the displacements of the nodes that are not clamped, with a node's components adjacent. For
    shape (a, b), `u.reshape(a, b + 1, 2)[i, j]` is the displacement at the point (i + 1, j), and for shape (a, b, c),
    `u.reshape(a, b + 1, c + 1, 3)[i, j, k]` is that at (i + 1, j, k).

    Args:
        shape: the number of elements along each of 2 or 3 axes.
        young: Young's modulus E > 0.
        poisson_ratio: ν, strictly between −1 and 1/2.
    """
    grid = as_grid(shape, min_axes=2)
    young, nu = as_fields(grid, {"young": young, "poisson_ratio": poisson_ratio}, dtype, device)
    young = checked_between("young", young, 0)
    nu = checked_between("poisson_ratio", nu, -1, 0.5)
    mu = young / (2 * (1 + nu))
    lam = 2 * mu * nu / (1 - 2 * nu)

    # A node's rows are linear in the λ and μ of the elements around it. Beyond the free faces those are void.
    axes, nodes = len(grid), (grid[0], *(size + 1 for size in grid[1:]))
    moduli = torch.nn.functional.pad(torch.stack((lam, mu), dim=-1), (0, 0) + (1, 1) * (axes - 1) + (0, 1))
    around = torch.cat([window(moduli, side, nodes) for side in itertools.product((0, 1), repeat=axes)], dim=-1)
    # In double precision, where neither autocast nor TF32 can shorten the product.
    weights = torch.tensordot(around.double(), _lame_stencils(axes).to(mu.device), dims=1).to(mu.dtype)
    return stencil_matrix(nodes, tuple(itertools.product((-1, 0, 1), repeat=axes)), weights)


def _conductances(kappa: Tensor, axes: int) -> tuple[list[Tensor], list[Tensor]]:
    """For each axis, κ on the face behind every cell and on the face ahead of it."""
    behind, ahead = [], []
    for dim in range(-axes, 0):
        size = kappa.shape[dim]
        a, b = kappa.narrow(dim, 0, size - 1), kappa.narrow(dim, 1, size - 1)
        inner = 2 * a * (b / (a + b))  # The product ab could leave the range of the dtype.
        behind.append(torch.cat((kappa.narrow(dim, 0, 1), inner), dim))
        ahead.append(torch.cat((inner, kappa.narrow(dim, size - 1, 1)), dim))
    return behind, ahead


def _outer_faces(grid: Grid, device: torch.device) -> Tensor:
    """How many of each cell's faces lie on the rim."""
    count = torch.zeros(grid, dtype=torch.int8, device=device)
    for axis, end in itertools.product(range(len(grid)), (0, -1)):
        count.select(axis, end).add_(1)
    return count


def _star_matrix(grid: Grid, behind: list[Tensor], ahead: list[Tensor], shift: Tensor | float = 0) -> SparseMatrix:
    """(Au)ᵢ = shiftᵢ uᵢ + Σⱼ wᵢⱼ (uᵢ − uⱼ), over the neighbours j behind and ahead along each axis."""
    offsets = tuple(step for step in itertools.product((-1, 0, 1), repeat=len(grid)) if sum(map(abs, step)) <= 1)
    centre = functools.reduce(torch.add, behind + ahead) + shift
    weights = torch.stack([*(-w for w in behind), centre, *(-w for w in reversed(ahead))], dim=-1)
    return stencil_matrix(grid, offsets, weights[..., None, :, None])


def _lame_stencils(axes: int) -> Tensor:
    """What λ = 1, and what μ = 1, in one of the elements around a node adds to that node's rows.

    With Gᵃᵇ = ∫ ∂ₐφ ∂ᵦψ over the element, for the hat functions φ of the node and ψ of a neighbour, the block that
    couples the two is λ Gᵃᵇ + μ (Gᵇᵃ + δₐᵦ tr G). The result is (elements × 2, a, neighbours, b).
    """
    # Hat functions are products over the axes, so G is a Kronecker product of integrals along a line. These have a
    # row for the element behind the node and one for that ahead, and a column for each offset −1, 0, 1 of ψ.
    table = functools.partial(torch.tensor, dtype=torch.float64, device="cpu")
    on_a_line = {
        (False, False): table([[1, 2, 0], [0, 2, 1]]) / 6,  # ∫ φ ψ
        (False, True): table([[-1, 1, 0], [0, -1, 1]]) / 2,  # ∫ φ ψ′
        (True, False): table([[1, 1, 0], [0, -1, -1]]) / 2,  # ∫ φ′ ψ
        (True, True): table([[-1, 1, 0], [0, 1, -1]]),  # ∫ φ′ ψ′
    }
    G = torch.empty(2**axes, axes, 3**axes, axes, dtype=torch.float64, device="cpu")
    for a, b in itertools.product(range(axes), repeat=2):
        G[:, a, :, b] = functools.reduce(torch.kron, [on_a_line[axis == a, axis == b] for axis in range(axes)])
    trace = torch.einsum("ecnc,ab->eanb", G, torch.eye(axes, dtype=torch.float64, device="cpu"))
    return torch.stack((G, G.transpose(1, 3) + trace), dim=1).flatten(0, 1)
