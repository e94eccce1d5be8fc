"""Find the stiffest cantilever that fills 15% of a box, by the SIMP method in three dimensions.

It is topology_optimisation.py with one more axis. The factors of such a mesh would soon outgrow the memory, so the
solve gets the nodes' coordinates, and uses multigrid. On a GPU the mesh has a million unknowns.

    python docs/examples/topology_optimisation_3d.py
"""

import time

import numpy as np
import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from torch import Tensor

import tsolve
from tsolve import gallery

VOLUME, VOID, MOVE = 0.15, 1e-6, 0.2  # The share of material, the stiffness of none, and the most that a step changes.


def filtered(design: Tensor) -> Tensor:
    """The densities: a local mean of the design, which rules out checkerboards."""
    for axis, size in enumerate(design.shape):
        places = torch.arange(size, device=design.device)
        behind, ahead = (design.index_select(axis, (places + step).clamp(0, size - 1)) for step in (-1, 1))
        design = (behind + 2 * design + ahead) / 4
    return design


def compliance(design: Tensor) -> Tensor:
    """Clamped at one end, and pulled down along the lower edge of the other."""
    length, width, height = design.shape
    K = gallery.elasticity(design.shape, VOID + (1 - VOID) * filtered(design) ** 3)
    nodes = torch.cartesian_prod(torch.arange(1, length + 1), torch.arange(width + 1), torch.arange(height + 1))
    f = design.new_zeros(length, width + 1, height + 1, 3)
    f[-1, :, 0, 2] = -1 / (width + 1)
    multigrid = tsolve.AMG(coordinates=nodes.to(f))
    return f.flatten() @ tsolve.solve(K, f.flatten(), preconditioner=multigrid, rtol=1e-6)


def updated(design: Tensor, gradient: Tensor) -> Tensor:
    """The optimality criterion: move material to where it gains most, at the price that keeps the volume."""
    gain = (gradient / gradient.min()).clamp(min=0)
    low, high = 1e-12, 1e3
    while high > 1.0001 * low:
        price = (low * high) ** 0.5
        proposal = (design * (gain / price).sqrt()).clamp(design - MOVE, design + MOVE).clamp(0, 1)
        low, high = (price, high) if proposal.mean() > VOLUME else (low, price)
    return proposal


def optimise(design: Tensor, steps: int) -> tuple[Tensor, list[float]]:
    """Returns the densities, and the compliance at each step."""
    history, start = [], time.perf_counter()
    for step in range(1, steps + 1):
        loss = compliance(design.requires_grad_())
        (gradient,) = torch.autograd.grad(loss, design)  # The adjoint solve.
        design = updated(design.detach(), gradient)
        history.append(loss.item())
        if step in (1, steps) or step % 10 == 0:
            seconds = time.perf_counter() - start
            print(f"step {step:3d}/{steps}   compliance {history[-1]:8.3f}   {seconds:.1f} s so far", flush=True)
    return filtered(design), history


def outer_faces(is_solid: np.ndarray) -> np.ndarray:
    """The four corners of each face between a solid cell and an empty one."""
    faces, unit = [], np.eye(3)
    for axis in range(3):
        corners = np.argwhere(np.diff(is_solid, axis=axis, prepend=False, append=False))
        u, v = unit[axis - 1], unit[axis - 2]
        faces.append(corners[:, None] + np.array([0 * u, u, u + v, v]))
    return np.concatenate(faces)


def draw(density: Tensor, history: list[float]) -> Figure:
    figure = Figure(figsize=(12, 4.6), dpi=130, layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=(2, 1))
    left, right = figure.add_subplot(grid[0], projection="3d"), figure.add_subplot(grid[1])
    faces = outer_faces(density.numpy() > 0.4)
    normals = np.ptp(faces, axis=1).argmin(1)
    shades = np.array([[0.42, 0.52, 0.58], [0.27, 0.38, 0.45], [0.76, 0.83, 0.86]])[normals]
    left.add_collection3d(Poly3DCollection(faces, facecolors=shades, edgecolors=shades, linewidths=0.2, clip_on=False))
    length, width, height = density.shape
    left.set(xlim=(0, length), ylim=(0, width), zlim=(0, height))
    left.set_box_aspect(density.shape, zoom=1.2)
    left.view_init(22, -58)
    left.set_axis_off()
    figure.suptitle(f"{3 * length * (width + 1) * (height + 1):,} unknowns, with {VOLUME:.0%} of the material")

    right.semilogy(range(1, len(history) + 1), history, color="teal", linewidth=2)
    right.set(title="Compliance", xlabel="step")
    right.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "topology_optimisation_3d.png")
    parser.add_argument("--height", type=at_least(2), help="elements across the beam: 55 on a GPU, and else 16")
    parser.add_argument("--steps", type=at_least(1), default=60, help="updates of the design")
    args = parser.parse_args()

    height = args.height or (16 if torch.device(args.device).type == "cpu" else 55)
    design = torch.full((2 * height, height, height), VOLUME, dtype=torch.float64, device=args.device)
    density, history = optimise(design, args.steps)
    save(draw(density.cpu(), history), args.output)


if __name__ == "__main__":
    main()
