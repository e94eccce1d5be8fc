"""Find the stiff and the soft spots of a rubber block from how it deforms under a large load.

The block is a compressible neo-Hookean solid in plane strain, on linear triangles. Its equilibrium is a nonlinear
equation, which `root` solves and differentiates. Autograd fills the tangent stiffness on the mesh's pattern.

    python docs/examples/hyperelastic_identification.py
"""

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from torch import Tensor

import tsolve

LAME_RATIO = 3.0  # λ / μ, which is Poisson's ratio 0.375.
TRACTION = (1.0, 0.15)  # On the right edge, in units of the background's shear modulus μ.
NOISE = 0.002  # On each displacement, in units of the block's side.
SMOOTHING = 8e-3  # The weight of the roughness of log μ.


class Block:
    """The unit square in size × size cells of two triangles each, clamped on its left edge."""

    def __init__(self, size: int, device: torch.device | str) -> None:
        ticks = torch.linspace(0, 1, size + 1, dtype=torch.float64, device=device)
        self.points = torch.cartesian_prod(ticks, ticks)
        nodes = torch.arange(len(self.points), device=device).view(size + 1, size + 1)
        a, b, c, d = nodes[:-1, :-1], nodes[1:, :-1], nodes[1:, 1:], nodes[:-1, 1:]
        self.triangles = torch.stack((a, b, c, a, c, d), -1).view(-1, 3)
        unknowns = torch.stack((2 * self.triangles, 2 * self.triangles + 1), -1).flatten(1)
        self.pattern = tsolve.Pattern.from_elements(unknowns, self.points.numel())

        # The shape functions are the barycentric coordinates, and inverting [1, x, y] at the corners gives them.
        corners = torch.nn.functional.pad(self.points[self.triangles], (1, 0), value=1.0)
        self.slopes, self.area = corners.inverse()[:, 1:].mT, 0.5 / size**2
        self.is_free = self.points[:, :1] > 0
        self.load = torch.zeros_like(self.points)
        for ends in nodes[-1, :-1], nodes[-1, 1:]:
            self.load[ends] += self.points.new_tensor(TRACTION) / (2 * size)

    def imbalance(self, u: Tensor, modulus: Tensor) -> Tensor:
        """The internal forces less the load, and at a clamped node its displacement."""
        F = torch.eye(2, dtype=u.dtype, device=u.device) + (u * self.is_free)[self.triangles].mT @ self.slopes
        cofactor = F.flip(1, 2) * F.new_tensor([[1, -1], [-1, 1]])
        volume = (F * cofactor).sum((1, 2), keepdim=True) / 2
        # P = μ (F − F⁻ᵀ) + λ log(det F) F⁻ᵀ. It is NaN in a triangle turned inside out, so Newton steps back from that.
        stress = F + (LAME_RATIO * volume.log() - 1) * cofactor / volume
        forces = self.area * modulus.repeat_interleave(2)[:, None, None] * self.slopes @ stress.mT
        total = (-self.load).index_add(0, self.triangles.flatten(), forces.flatten(0, 1))
        return torch.where(self.is_free, total, u)

    def displacement(self, log_modulus: Tensor, guess: Tensor) -> Tensor:
        return tsolve.root(self.imbalance, guess, (log_modulus.exp(),), jacobian=self.pattern)


def two_spots(size: int) -> Tensor:
    """log μ in each cell."""
    centres = (torch.arange(size, dtype=torch.float64) + 0.5) / size
    x, y = torch.meshgrid(centres, centres, indexing="ij")
    stiff, soft = (torch.sigmoid(40 * (0.16 - torch.hypot(x - a, y - b))) for a, b in ((0.35, 0.65), (0.68, 0.32)))
    return stiff - 0.8 * soft


def identify(block: Block, measured: Tensor, size: int, steps: int) -> Tensor:
    log_modulus, latest = measured.new_zeros(size, size, requires_grad=True), torch.zeros_like(measured)
    optimiser = torch.optim.LBFGS([log_modulus], max_iter=steps, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        nonlocal latest
        optimiser.zero_grad()
        latest = block.displacement(log_modulus, latest)
        misfit = (latest - measured).square().mean()
        roughness = sum(log_modulus.diff(dim=axis).square().sum() for axis in (0, 1))
        (value := misfit / NOISE**2 + SMOOTHING * roughness).backward()
        print(f"misfit {misfit.sqrt() / NOISE:7.2f} times the noise", flush=True)
        return value

    optimiser.step(loss)
    return log_modulus.detach()


def draw(deformed: Tensor, truth: Tensor, recovered: Tensor) -> Figure:
    figure = Figure(figsize=(13, 4.2), dpi=110, layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1.4, 1, 1))
    colours = {"cmap": "BrBG", "vmin": -1.1, "vmax": 1.1}
    x, y = deformed.view(len(truth) + 1, -1, 2).movedim(-1, 0).numpy()
    left.pcolormesh(x, y, truth.numpy(), edgecolor="0.6", linewidth=0.1, **colours)
    left.plot([0, 1, 1, 0, 0], [0, 0, 1, 1, 0], "--", color="0.3", linewidth=1)
    left.set(title="The block under load", aspect="equal")
    left.axis("off")
    for panel, field, title in (middle, truth, "True shear modulus"), (right, recovered, "From noisy displacements"):
        image = panel.imshow(field.T.numpy(), origin="lower", **colours)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=right, label="log μ", shrink=0.9)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "hyperelastic_identification.png")
    parser.add_argument("--size", type=at_least(4), default=48, help="cells along each side")
    parser.add_argument("--steps", type=at_least(1), default=50, help="the most steps of L-BFGS")
    args = parser.parse_args()

    torch.manual_seed(0)
    block, truth = Block(args.size, args.device), two_spots(args.size).to(args.device)
    exact = block.displacement(truth, torch.zeros_like(block.points))
    recovered = identify(block, exact + NOISE * torch.randn_like(exact), args.size, args.steps)
    print(f"error in log μ {(recovered - truth).norm() / truth.norm():.1%}")
    save(draw((block.points + exact).cpu(), truth.cpu(), recovered.cpu()), args.output)


if __name__ == "__main__":
    main()
