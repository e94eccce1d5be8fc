"""Find the stiffest cantilever that fills 40% of a rectangle, by the SIMP method.

Each element has a density ρ between 0 and 1, and a stiffness that rises as ρ³ from 1e-9 to 1, so that grey is a poor
use of material. We minimise the compliance fᵀu, where K(ρ) u = f. Autograd supplies the sensitivities, through the
solve and the filter. Despite the contrast, `solve` verifies every forward and adjoint solve, and raises if one fails.

    python docs/examples/topology_optimisation.py
"""

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from torch import Tensor

import tsolve
from tsolve import gallery

VOLUME, VOID = 0.4, 1e-9  # The share of material, and the stiffness of none.
RADIUS, MOVE = 1.8, 0.2  # The filter's radius in elements, and the most that a step changes a density.


def filtered(design: Tensor) -> Tensor:
    """The densities: a local mean of the design, which rules out checkerboards."""
    offsets = torch.arange(-int(RADIUS), int(RADIUS) + 1).to(design)
    cone = (RADIUS - torch.hypot(offsets[:, None], offsets)).clamp(min=0)
    both = torch.stack((design, torch.ones_like(design)))
    total, weight = torch.nn.functional.conv2d(both[:, None], cone[None, None], padding="same")[:, 0]
    return total / weight


def compliance(design: Tensor) -> tuple[Tensor, float]:
    """Clamped on the left, and pulled down at the middle of the right side. Also the solve's relative residual."""
    length, height = design.shape
    K = gallery.elasticity(design.shape, VOID + (1 - VOID) * filtered(design) ** 3)
    f = design.new_zeros(length, height + 1, 2)
    f[-1, height // 2, 1] = -1
    u = tsolve.solve(K, f := f.flatten())
    return f @ u, (f - K @ u).norm().item()


def updated(design: Tensor, gradient: Tensor) -> Tensor:
    """The optimality criterion: move material to where it gains most, at the price that keeps the volume."""
    gain = (gradient / gradient.min()).clamp(min=0)
    low, high = 1e-12, 1e3
    while high > 1.0001 * low:
        price = (low * high) ** 0.5
        proposal = (design * (gain / price).sqrt()).clamp(design - MOVE, design + MOVE).clamp(0, 1)
        low, high = (price, high) if filtered(proposal).mean() > VOLUME else (low, price)
    return proposal


def optimise(design: Tensor, steps: int) -> tuple[Tensor, list[float]]:
    """Returns the densities, and the compliance at each step."""
    history, worst = [], 0.0
    for step in range(1, steps + 1):
        loss, residual = compliance(design.requires_grad_())
        (gradient,) = torch.autograd.grad(loss, design)  # The adjoint solve.
        design, worst = updated(design.detach(), gradient), max(worst, residual)
        history.append(loss.item())
        if step in (1, steps) or step % 10 == 0:
            print(f"step {step:3d}/{steps}   compliance {history[-1]:8.2f}   worst residual {worst:.1e}", flush=True)
    return filtered(design), history


def draw(density: Tensor, history: list[float]) -> Figure:
    figure = Figure(figsize=(13, 3.4), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2.4, 1))
    length, height = density.shape
    left.imshow(density.T.numpy(), origin="lower", cmap="Greys", vmin=0, vmax=1, extent=(0, length, 0, height))
    left.axvspan(-0.02 * length, 0, facecolor="white", edgecolor="0.4", hatch="////")
    left.arrow(length, height // 2, 0, -0.3 * height, width=0.015 * height, color="crimson")
    left.set(title=f"Density, with {VOLUME:.0%} of the material", xlim=(-0.02 * length, 1.03 * length))
    left.set_axis_off()

    right.plot(range(1, len(history) + 1), history, color="teal", linewidth=2)
    right.set(title="Compliance", xlabel="step", ylim=(0, None))
    right.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "topology_optimisation.png")
    parser.add_argument("--length", type=at_least(2), default=120, help="elements along the beam")
    parser.add_argument("--height", type=at_least(2), default=40, help="elements across it")
    parser.add_argument("--steps", type=at_least(1), default=60, help="updates of the design")
    args = parser.parse_args()

    design = torch.full((args.length, args.height), VOLUME, dtype=torch.float64, device=args.device)
    density, history = optimise(design, args.steps)
    save(draw(density.cpu(), history), args.output)


if __name__ == "__main__":
    main()
