"""Fourteen kinds of system as applications make them. `scale` multiplies the unknowns, of which 1 suits a GPU."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from numpy.random import Generator
from scipy.fft import irfftn, rfftn
from scipy.spatial import KDTree

from tsolve import gallery


class System(NamedTuple):
    """A batch of matrices on one CSR pattern."""

    pattern: sp.csr_array
    values: np.ndarray
    """(members, entries)."""
    b: np.ndarray
    """(members, n, columns)."""
    kind: str
    """For a library that must be told, it is "definite", "symmetric" (complex ones too) or "general"."""
    points: np.ndarray | None = None
    """The coordinates of the nodes, if the unknowns are their displacements."""

    @classmethod
    def of(cls, kind: str, matrices: Sequence[sp.sparray], sides: Sequence[np.ndarray]) -> "System":
        members = [sp.csr_array(matrix).sorted_indices() for matrix in matrices]
        values, n = np.stack([member.data for member in members]), members[0].shape[0]
        return cls(members[0], values, np.stack([side.reshape(n, -1) for side in sides]).astype(values.dtype), kind)

    def member(self, number: int) -> sp.csr_array:
        return sp.csr_array((self.values[number], self.pattern.indices, self.pattern.indptr), self.pattern.shape)

    def worst_residual(self, x: np.ndarray) -> float:
        x = x.reshape(self.b.shape)
        misses = np.stack([self.member(number) @ x[number] for number in range(len(x))]) - self.b
        return float((np.linalg.norm(misses, axis=1) / np.linalg.norm(self.b, axis=1)).max())


def _grid(unknowns: float, proportions: Sequence[int]) -> tuple[int, ...]:
    unit = (unknowns / math.prod(proportions)) ** (1 / len(proportions))
    return tuple(max(3, round(unit * each)) for each in proportions)


def _random_field(rng: Generator, shape: Sequence[int], length: float) -> np.ndarray:
    """Gaussian, with unit variance and that correlation length in cells."""
    frequencies = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    squares = sum(axis**2 for axis in np.ix_(*frequencies))
    field = irfftn(rfftn(rng.normal(size=shape)) * np.exp(-2 * (np.pi * length) ** 2 * squares), shape)
    return (field - field.mean()) / field.std()


def _point_sources(rng: Generator, n: int, count: int) -> np.ndarray:
    return np.arange(n)[:, None] == rng.integers(n, size=count)


def _tetrahedra(
    rng: Generator, shape: Sequence[int], components: int, moduli: np.ndarray
) -> tuple[sp.csr_array, np.ndarray]:
    """Linear elements for diffusion or for elasticity, on a distorted grid of nodes with six to each cell. One face is
    held, and the other nodes are numbered at random. Their coordinates come with the matrix."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    points = np.indices(shape).reshape(3, -1).T + rng.uniform(-0.15, 0.15, (numbers.size, 3))
    paths = np.array([np.cumsum([0, *steps]) for steps in itertools.permutations(np.array(numbers.strides) // 8)])
    nodes = (numbers[:-1, :-1, :-1].reshape(-1, 1, 1) + paths).reshape(-1, 4)
    corners = np.concatenate((np.ones((len(nodes), 4, 1)), points[nodes]), 2)
    slopes, weights = np.linalg.inv(corners)[:, 1:], abs(np.linalg.det(corners)) / 6 * moduli.ravel()[nodes[:, 0]]

    def derivative(component: int, axis: int) -> sp.csr_array:
        """In each element, times the root of its weight."""
        places = np.repeat(np.arange(len(nodes)), 4), components * nodes.ravel() + component
        entries = slopes[:, axis] * np.sqrt(weights[:, None])
        return sp.csr_array((entries.ravel(), places), (len(nodes), components * numbers.size))

    D = [[derivative(component, axis) for axis in range(3)] for component in range(components)]
    strains = D[0]
    if components == 3:  # With both of Lamé's constants at 1.
        shears = [D[i][j] + D[j][i] for i, j in itertools.combinations(range(3), 2)]
        strains = [D[0][0] + D[1][1] + D[2][2], *(2**0.5 * D[i][i] for i in range(3)), *shears]
    stacked = sp.vstack(strains, "csr")
    order = rng.permutation(numbers[1:].ravel())
    free = (components * order[:, None] + np.arange(components)).ravel()
    stiffness = sp.csr_array(stacked.T @ stacked)[free][:, free]
    return (stiffness + stiffness.T) / 2, points[order]


def heat(rng: Generator, scale: float) -> System:
    """Tetrahedra, with a conductivity that spans four orders of magnitude."""
    shape = _grid(255_000 * scale, (1, 1, 1))
    A, _ = _tetrahedra(rng, shape, 1, np.exp(1.5 * _random_field(rng, shape, 4)))
    return System.of("definite", [A], [np.ones(A.shape[0])])


def beam(rng: Generator, scale: float) -> System:
    """A cantilever of tetrahedra under its own weight."""
    shape = _grid(62_000 * scale, (5, 1, 1))
    A, points = _tetrahedra(rng, shape, 3, np.ones(shape))
    return System.of("definite", [A], [np.arange(A.shape[0]) % 3 == 2])._replace(points=points)


def nodes_of(shape: Sequence[int]) -> np.ndarray:
    """The coordinates that go with `gallery.elasticity`."""
    return np.indices([size + 1 for size in shape], float)[:, 1:].reshape(len(shape), -1).T.copy()


def _optimised(rng: Generator, shape: Sequence[int]) -> System:
    """A topology optimisation near its end: two flanges and a wavy truss, in a void that is a million times softer."""
    along, *_, up = np.indices(shape) / shape[-1]
    phase = along + 0.03 * _random_field(rng, shape, shape[-1] / 6)
    distance = np.minimum(abs(up - abs(2 * phase % 2 - 1)), np.minimum(up, 1 - up))
    density = 1 / (1 + np.exp(np.minimum(50, 100 * (distance - 0.12))))
    A = gallery.elasticity(shape, torch.from_numpy(1e-6 + density**3)).to_scipy()
    load = np.zeros((shape[0], *(size + 1 for size in shape[1:]), len(shape)))
    load[-1, ..., 0, -1] = 1
    return System.of("definite", [(A + A.T) / 2], [load])._replace(points=nodes_of(shape))


def simp2d(rng: Generator, scale: float) -> System:
    return _optimised(rng, _grid(120_000 * scale, (3, 1)))


def simp3d(rng: Generator, scale: float) -> System:
    return _optimised(rng, _grid(66_000 * scale, (3, 1, 1)))


def plate(rng: Generator, scale: float) -> System:
    """A plate on a soft bed, which is also the precision of a Matérn field."""
    shape = _grid(250_000 * scale, (1, 1))
    root = gallery.poisson(shape).to_scipy() + sp.diags_array(np.exp(_random_field(rng, shape, 20) - 6).ravel())
    return System.of("definite", [root @ root], [rng.normal(size=shape)])


def pose_jacobians(rng: Generator, count: int) -> Callable[[], sp.sparray]:
    """For a robot's path, which has a loop closure wherever it passes an earlier pose. Each call draws new weights."""
    path = rng.normal(size=(count, 2)).cumsum(0)
    closures = np.stack((np.arange(count), KDTree(path).query(path, [4])[1][:, 0]), 1)
    edges = np.concatenate((np.arange(count - 1)[:, None] + [0, 1], closures))
    # The error of an edge is the second pose's motion, less the first's as it is seen from there.
    blocks = np.tile(np.eye(6), (len(edges), 2, 1, 1)) * np.array([-1, 1])[:, None, None]
    levers = np.pad(np.diff(path[edges], axis=1), ((0, 0), (0, 0), (0, 1)))
    blocks[:, 0, :3, 3:] = np.cross(np.eye(3), levers)

    def jacobian() -> sp.sparray:
        weighted = (rng.normal(size=(len(edges), 1, 6, 6)) @ blocks).reshape(-1, 6, 6)
        return sp.bsr_array((weighted, edges.ravel(), 2 * np.arange(len(edges) + 1)), (6 * len(edges), 6 * count))

    return jacobian


def poses(rng: Generator, scale: float) -> System:
    """16 sets of normal equations for one pose graph."""
    count = max(8, round(5000 * scale))
    jacobian = pose_jacobians(rng, count)
    matrices = [(J.T @ J).tocsr() + 1e-4 * sp.eye_array(6 * count) for J in (jacobian() for _ in range(16))]
    return System.of("definite", matrices, rng.normal(size=(16, 6 * count)))


def _depth_in_layer(positions: np.ndarray, size: int, thickness: int) -> np.ndarray:
    return np.maximum(0, abs(positions - (size - 1) / 2) - (size - 1) / 2 + thickness) / thickness


def _medium(rng: Generator, shape: Sequence[int]) -> sp.csr_array:
    """Helmholtz's equation at 12 cells a wavelength, inside a layer that damps."""
    damping = sum(np.ix_(*(_depth_in_layer(np.arange(size), size, 8) ** 2 for size in shape)))
    wavenumber = (0.5 + 0.05 * _random_field(rng, shape, 6)) * np.sqrt(1 + 1j * damping)
    return gallery.helmholtz(shape, torch.from_numpy(wavenumber), boundary="dirichlet").to_scipy()


def wave2d(rng: Generator, scale: float) -> System:
    A = _medium(rng, _grid(262_000 * scale, (1, 1)))
    return System.of("symmetric", [A], [_point_sources(rng, A.shape[0], 16)])


def wave3d(rng: Generator, scale: float) -> System:
    A = _medium(rng, _grid(111_000 * scale, (1, 1, 1)))
    return System.of("symmetric", [A], [_point_sources(rng, A.shape[0], 4)])


def waves(rng: Generator, scale: float) -> System:
    """A training batch of media on one small grid."""
    count = math.ceil(64 * scale)
    return System.of("symmetric", [_medium(rng, (64, 64)) for _ in range(count)], _point_sources(rng, 4096, count).T)


def _difference(cells: int) -> sp.sparray:
    """From the cells to all their faces."""
    return sp.eye_array(cells + 1, cells) - sp.eye_array(cells + 1, cells, k=-1)


def photonics(rng: Generator, scale: float) -> System:
    """A design in silicon and air, at one frequency, inside a perfectly matched layer."""
    size, _ = shape = _grid(160_000 * scale, (1, 1))
    at_cells, at_faces = (
        sp.diags_array(1 / (1 + 8j * _depth_in_layer(positions, size, 20) ** 3))
        for positions in (np.arange(size), np.arange(size + 1) - 0.5)
    )
    line = at_cells @ _difference(size).T @ at_faces @ _difference(size)
    is_inside = (abs(np.indices(shape) / size - 0.5) < 0.25).all(0)
    permittivity = np.where(is_inside & (_random_field(rng, shape, 5) > 0), 12, 1)
    A = sp.kronsum(line, line) - sp.diags_array(0.0256 * permittivity.ravel())
    return System.of("general", [A], [np.arange(size * size) == size * (size // 5) + size // 2])


def _eddies(rng: Generator, shape: Sequence[int], speed: float) -> np.ndarray:
    """A velocity without divergence, with its components first."""
    down, across = np.gradient(_random_field(rng, shape, shape[0] / 8))
    return np.stack((across, -down)) * speed / np.hypot(down, across).max()


def _flow(rng: Generator, scale: float, peclet: float, kind: str) -> System:
    """On a staggered grid with walls all round, and one pressure left out."""
    size, _ = shape = _grid(65_500 * scale, (1, 1))
    wind, inner, same = _eddies(rng, shape, peclet), _difference(size).tocsr()[1:-1], sp.eye_array(size)

    def momentum(rows: int, cols: int) -> sp.sparray:
        central = [(sp.eye_array(n, k=1) - sp.eye_array(n, k=-1)) / 2 for n in (rows, cols)]
        slopes = sp.kron(central[0], sp.eye_array(cols)), sp.kron(sp.eye_array(rows), central[1])
        carried = sum(sp.diags_array(v[:rows, :cols].ravel()) @ slope for v, slope in zip(wind, slopes, strict=True))
        return gallery.poisson((rows, cols)).to_scipy() + carried

    gradient = sp.vstack((sp.kron(inner, same), sp.kron(same, inner)), "csr")[:, :-1]
    viscous = sp.block_diag((momentum(size - 1, size), momentum(size, size - 1)))
    A = sp.block_array([[viscous, gradient], [gradient.T, None]], format="csr")
    A.eliminate_zeros()
    force = _random_field(rng, (2, size, size), 8).ravel()[: gradient.shape[0]]
    return System.of(kind, [A], [np.pad(force, (0, gradient.shape[1]))])


def stokes(rng: Generator, scale: float) -> System:
    return _flow(rng, scale, 0, "symmetric")


def oseen(rng: Generator, scale: float) -> System:
    """A step of Navier-Stokes, with central differences at a cell Péclet number of 4."""
    return _flow(rng, scale, 4, "general")


def transport(rng: Generator, scale: float) -> System:
    """Upwind convection in eddies, at a cell Péclet number of 100."""
    shape = _grid(360_000 * scale, (1, 1))
    A = gallery.convection_diffusion(shape, tuple(torch.from_numpy(_eddies(rng, shape, 100)))).to_scipy()
    return System.of("general", [A], [np.ones(shape)])


def control(rng: Generator, scale: float) -> System:
    """KKT systems of a controller with 12 states, 4 inputs and 50 steps, late in an interior-point run."""
    count, steps = math.ceil(256 * scale), 50

    def kkt() -> sp.sparray:
        dynamics = np.eye(12, 16) + rng.normal(size=(12, 16)) * np.repeat([0.05, 1], [12, 4])
        now, before = (sp.block_diag([sp.coo_array(block)] * steps, "csr") for block in (np.eye(12, 16), dynamics))
        constraints = now - sp.eye_array(12 * steps, k=-12) @ before
        barriers = sp.diags_array(1 + np.exp(rng.uniform(-14, 9, 16 * steps)))
        return sp.block_array([[barriers, constraints.T], [constraints, None]])

    return System.of("symmetric", [kkt() for _ in range(count)], rng.normal(size=(count, 28 * steps)))


_MESHES = heat, beam, simp2d, simp3d, plate
_OTHERS = poses, wave2d, wave3d, waves, photonics, stokes, oseen, transport, control
SYSTEMS: dict[str, Callable[[Generator, float], System]] = {make.__name__: make for make in (*_MESHES, *_OTHERS)}
