"""Move the vertices of a closed surface until its Laplacian has the spectrum of another.

The eigenvalues are those of the cotangent matrix, with the vertices' areas as the mass. That matrix is singular, since
constants are in its null space, and both matrices depend on the vertices.

    python docs/examples/surface_spectrum.py
"""

import math

import torch
from command_line import at_least, parser_for, save
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull
from torch import Tensor

import tsolve

PAIRS = 20
SMOOTHING = 0.08  # The square of the length below which the vertices move together.


def sphere(count: int) -> tuple[Tensor, Tensor]:
    """Vertices on a Fibonacci spiral, and their triangles."""
    steps = torch.arange(count, dtype=torch.float64)
    z, angle = 1 - (2 * steps + 1) / count, math.pi * (3 - math.sqrt(5)) * steps
    radius = (1 - z**2).sqrt()
    points = torch.stack((radius * angle.cos(), radius * angle.sin(), z), 1)
    return points, torch.from_numpy(ConvexHull(points.numpy()).simplices).long()


def peanut(points: Tensor) -> Tensor:
    z = points[:, 2:]
    return torch.cat((points[:, :2] * points.new_tensor([1, 0.85]) * (0.55 + 0.8 * z**2 + 0.15 * z), 1.5 * z), 1)


class Surface:
    def __init__(self, triangles: Tensor) -> None:
        self.triangles, self._modes = triangles, None
        self.pattern = tsolve.Pattern.from_elements(triangles, int(triangles.max()) + 1)

    def matrices(self, points: Tensor) -> tuple[tsolve.SparseMatrix, tsolve.SparseMatrix]:
        """A triangle adds eᵢ · eⱼ / (4 area) for the edges opposite its corners i and j, and a third of its area."""
        corners = points[self.triangles]
        edges = corners.roll(1, 1) - corners.roll(-1, 1)
        areas = torch.linalg.cross(edges[:, 0], edges[:, 1]).norm(dim=1) / 2
        stiffness = tsolve.SparseMatrix(self.pattern, (edges @ edges.mT / (4 * areas[:, None, None])).flatten())
        mass = points.new_zeros(len(points)).index_add(0, self.triangles.flatten(), areas.repeat_interleave(3) / 3)
        return stiffness, tsolve.diags(mass)

    def spectrum(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Without the constant. It starts from the last call's vectors."""
        stiffness, mass = self.matrices(points)
        values, modes = tsolve.eigsh(stiffness, PAIRS + 1, M=mass, x0=self._modes)
        self._modes = modes.detach()
        return values[1:], self._modes[:, 1:]


def match(surface: Surface, start: Tensor, target: Tensor, steps: int) -> Tensor:
    stiffness, mass = surface.matrices(start)
    smoother, push = tsolve.Solver(mass + SMOOTHING * stiffness), torch.zeros_like(start, requires_grad=True)

    def moved() -> Tensor:
        return start + smoother.solve(mass @ smoother.solve(mass @ push))

    optimiser = torch.optim.SGD([push], lr=0.25 * len(start), momentum=0.9)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        (loss := (surface.spectrum(moved())[0] / target).log().square().mean()).backward()
        optimiser.step()
        if step in (1, steps) or step % 25 == 0:
            print(f"step {step:3d}/{steps}   error in the eigenvalues {loss.sqrt():6.2%}", flush=True)
    return moved().detach()


def draw(surface: Surface, shapes: dict[str, Tensor]) -> Figure:
    """Each shape is coloured by its second mode."""
    figure, triangles = Figure(figsize=(13, 4), dpi=110, layout="constrained"), surface.triangles.cpu()
    chart = figure.add_subplot(1, 4, 4)
    for place, ((title, points), style) in enumerate(zip(shapes.items(), ("s:", "o", "-"), strict=True), 1):
        values, modes = (each.cpu() for each in surface.spectrum(points))
        chart.plot(range(1, PAIRS + 1), values.numpy(), style, label=title, fillstyle="none")
        panel, shade = figure.add_subplot(1, 4, place, projection="3d"), modes[triangles, 1].mean(1)
        mesh = panel.plot_trisurf(*points.T.cpu().numpy(), triangles=triangles.numpy(), edgecolor="0.3", linewidth=0.1)
        mesh.set_facecolor(colormaps["BrBG"]((0.5 + 0.4 * shade / shade.abs().max()).numpy()))
        panel.set(title=title, xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1), box_aspect=(1, 1, 1))
        panel.view_init(elev=10)
        panel.set_axis_off()
    chart.set(title="Eigenvalues", xticks=range(5, PAIRS + 1, 5))
    chart.spines[["top", "right"]].set_visible(False)
    chart.legend(frameon=False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "surface_spectrum.png")
    parser.add_argument("--vertices", type=at_least(2 * PAIRS), default=2000, help="of the mesh")
    parser.add_argument("--steps", type=at_least(1), default=250, help="of gradient descent")
    args = parser.parse_args()

    points, triangles = (each.to(args.device) for each in sphere(args.vertices))
    surface, start, target = Surface(triangles), points * points.new_tensor([0.9, 0.8, 1.2]), peanut(points)
    result = match(surface, start, surface.spectrum(target)[0], args.steps)
    save(draw(surface, {"Start": start, "Target": target, "Result": result}), args.output)


if __name__ == "__main__":
    main()
