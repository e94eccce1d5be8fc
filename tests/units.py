"""Well-conditioned systems in bad units, with their solutions and gradients from dense LU in the good ones."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from problems import dominant, graph_laplacian, poisson, sparse

import tsolve

KINDS = ["definite", "diffusion", "indefinite", "nonsymmetric", "complex", "hermitian", "saddle point"]
SIDES = ["rows", "columns", "symmetric", "both"]


def stokes(side, viscosity=1.0):
    """On a staggered grid with walls all round and the last pressure left out. Also the number of velocities."""
    inner, across = (sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)) for n in (side - 1, side))
    step, eye = sp.eye_array(side, side - 1) - sp.eye_array(side, side - 1, k=-1), sp.eye_array(side)
    K = sp.block_diag([sp.kronsum(inner, across), sp.kronsum(across, inner)])
    B = sp.hstack([sp.kron(eye, step), sp.kron(step, eye)]).tocsr()[:-1]
    matrix = sp.csr_array(sp.block_array([[viscosity * K, B.T], [B, None]]))
    matrix.eliminate_zeros()
    return matrix, K.shape[0]


def held_ramp(*, penalty=None, modulus=1.0):
    """A 12² grid whose first row of nodes is held at 1 and last at 0, by a penalty or else by unit rows: A, b and x."""
    ramp = np.repeat(np.linspace(1, 0, 12), 12)
    is_held, L = (ramp == 0) | (ramp == 1), modulus * graph_laplacian(12, weighted=False)
    A = sp.diags_array(1.0 * ~is_held) @ L + sp.diags_array(1.0 * is_held)
    if penalty is not None:
        A = L + sp.diags_array(float(penalty) * is_held)
    return sp.csr_array(A), (penalty or 1) * ramp * is_held, ramp


def floating_body(shape):
    """The stiffness of a block of elements that nothing holds, and its rigid motions."""
    axes, nodes = len(shape), math.prod(size + 1 for size in shape)
    young = torch.ones(shape[0] + 1, *shape[1:], dtype=torch.float64)
    young[0] = 1e-300  # The layer of elements at the gallery's clamp.
    points = torch.cartesian_prod(*(torch.arange(size + 1) for size in shape)).double()
    unit, pairs = torch.eye(axes, dtype=torch.float64), itertools.combinations(range(axes), 2)
    turns = [points[:, a, None] * unit[b] - points[:, b, None] * unit[a] for a, b in pairs]
    motions = torch.stack([motion.expand(nodes, axes).flatten() for motion in (*unit, *turns)], 1)
    return tsolve.gallery.elasticity(young.shape, young).to_scipy(), motions


def well_conditioned(kind, rng):
    n, seed = int(rng.integers(4, 60)), int(rng.integers(2**31))
    if kind == "diffusion":
        return poisson(int(rng.integers(2, 9)))
    if kind == "saddle point" and rng.random() < 0.5:
        return stokes(int(rng.integers(2, 5)))[0]
    is_hermitian, is_complex = kind not in ("nonsymmetric", "complex"), kind in ("complex", "hermitian")
    B = dominant(n, hermitian=is_hermitian, complex_=is_complex, per_row=int(rng.integers(1, 4)), seed=seed)
    if kind == "indefinite":
        B = B - 2 * sp.diags_array(B.diagonal() * (rng.random(n) < 0.5))
    if kind == "saddle point":
        constraints = 3 * dominant(n, hermitian=False, per_row=1, seed=seed + 1)[: n // 3]
        B = sp.block_array([[B, constraints.T], [constraints, None]])
    return sp.csr_array(B)


class Case(NamedTuple):
    """A = diag(rows) B diag(columns) and b = rows · c, so that x = y / columns. The loss is Re⟨weights, y⟩."""

    B: sp.coo_array
    rows: np.ndarray
    columns: np.ndarray
    c: np.ndarray
    weights: np.ndarray
    dtype: torch.dtype
    description: str

    @property
    def matrix(self):
        return sp.csr_array(sp.diags_array(self.rows) @ self.B @ sp.diags_array(self.columns))

    def errors(self, device="cpu", **options):
        """Of x, of the gradient for b and of that for the values, each relative to its largest element in B's units."""

        def tensor(array):
            return torch.from_numpy(array).to(device, self.dtype)

        A, b = sparse(self.matrix, self.dtype, device), tensor(self.rows * self.c).requires_grad_()
        values, i, j = A.values.requires_grad_(), A.pattern.rows.cpu().numpy(), A.pattern.cols.cpu().numpy()
        x = tsolve.solve(A, b, **options)
        gradients = torch.autograd.grad(x, (b, values), tensor(self.columns * self.weights))
        y, adjoint = np.linalg.solve(self.B.toarray(), self.c), np.linalg.solve(self.B.toarray().conj().T, self.weights)
        units, exact = (
            (self.columns, self.rows, self.rows[i] * self.columns[j]),
            (y, adjoint, -adjoint[i] * y[j].conj()),
        )
        found = (tensor.numpy(force=True) for tensor in (x, *gradients))
        return [
            abs(got * unit - want).max() / abs(want).max() for got, unit, want in zip(found, units, exact, strict=True)
        ]


def random_case(seed):
    rng = np.random.default_rng(seed)
    kind, sides, is_single = rng.choice(KINDS), rng.choice(SIDES), rng.random() < 0.5
    by_blocks, has_penalties, has_parts = rng.random(3) < (0.5, 0.3, 0.3)
    parts = [well_conditioned(kind, rng) for _ in range(rng.integers(2, 4) if has_parts else 1)]
    B, orders = sp.coo_array(sp.block_diag(parts)), 12 if is_single else 24
    n = B.shape[0]

    # A block is a field, such as the pressure, or a range of unknowns, such as a material.
    ranges = np.searchsorted(np.sort(rng.integers(n, size=2)), np.arange(n), side="right")
    blocks = 2 * ranges + (B.diagonal() == 0) if by_blocks else np.arange(n)
    rows, columns = (10 ** (orders * rng.uniform(-0.5, 0.5, blocks.max() + 1))[blocks] for _ in range(2))
    if sides == "symmetric":
        columns = rows
    elif sides != "both":
        rows, columns = (rows, np.ones(n)) if sides == "rows" else (np.ones(n), columns)

    if has_penalties:  # Such a row is a unit row with a little of the old one, times the penalty.
        is_held = (rng.random(n) < 0.15) & (B.diagonal() != 0) & (kind != "saddle point" or rng.random(n) < 0.2)
        largest = abs(sp.diags_array(rows) @ B @ sp.diags_array(columns)).max()
        penalties = np.where(is_held, 10 ** rng.uniform(2, orders) * np.maximum(1, largest / (rows * columns)), 1)
        held = sp.diags_array(is_held * np.sign(B.diagonal().real))
        penalised = sp.coo_array(sp.diags_array(1 / penalties) @ B + held)
        # A constraint on unknowns that are all held would make it singular.
        if has_penalties := np.linalg.cond(penalised.toarray()) < 1e4:
            B, rows = penalised, rows * penalties

    c, weights = rng.normal(size=(2, n)) + (1j * rng.normal(size=(2, n)) if B.dtype.kind == "c" else 0)
    dtypes = (torch.float32, torch.complex64) if is_single else (torch.float64, torch.complex128)
    flags = {"by blocks": by_blocks, "penalties": has_penalties, "parts": has_parts}
    description = ", ".join([kind, sides, *(name for name, flag in flags.items() if flag)])
    return Case(B, rows, columns, c, weights, dtypes[B.dtype.kind == "c"], description)
