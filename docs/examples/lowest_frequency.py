"""Raise the lowest natural frequency of a cantilever that carries a mass at its tip, with 40% of the material.

The frequency is the root of the smallest eigenvalue of K(ρ) u = ω² M(ρ) u. Autograd supplies its sensitivity to each
density, at the price of no further solve. The filter and the update are those of topology_optimisation.py.

    python docs/examples/lowest_frequency.py
"""

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from topology_optimisation import VOLUME, filtered, updated
from torch import Tensor

import tsolve
from tsolve import gallery

VOID = 1e-6  # The stiffness of no material.
PAYLOAD = 0.5  # The mass at the tip, relative to the structure's.


def matrices(design: Tensor) -> tuple[tsolve.SparseMatrix, tsolve.SparseMatrix]:
    """K, and a lumped M in which each node has a quarter of the mass of its elements."""
    density = filtered(design)
    # As ρ³, the stiffness of thin material vanishes faster than its mass, and it would vibrate by itself.
    mass = torch.where(density > 0.1, density, 1e5 * density**6) + VOID**2
    at_nodes = torch.nn.functional.avg_pool2d(torch.nn.functional.pad(mass, (1, 1, 0, 1))[None], 2, stride=1)[0]
    payload = torch.zeros_like(at_nodes)
    payload[-1, design.shape[1] // 2] = PAYLOAD * VOLUME * design.numel()
    K = gallery.elasticity(design.shape, VOID + (1 - VOID) * density**3)
    return K, tsolve.diags((at_nodes + payload).flatten().repeat_interleave(2))


def lowest_mode(design: Tensor, guess: Tensor | None = None) -> tuple[Tensor, Tensor]:
    K, M = matrices(design)
    (square,), mode = tsolve.eigsh(K, 1, M=M, x0=guess)
    return square.sqrt(), mode


def optimise(design: Tensor, steps: int) -> tuple[Tensor, Tensor, list[float]]:
    """Returns the densities, the mode, and the frequency at each step."""
    history, mode = [], None
    for step in range(1, steps + 1):
        frequency, mode = lowest_mode(design.requires_grad_(), mode)
        (gradient,) = torch.autograd.grad(-frequency, design)
        design = updated(design.detach(), gradient).lerp(design.detach(), 0.5)
        history.append(frequency.item())
        if step in (1, steps) or step % 10 == 0:
            print(f"step {step:3d}/{steps}   frequency {history[-1]:.3e}", flush=True)
    return filtered(design), mode.detach(), history


def draw(density: Tensor, mode: Tensor, history: list[float]) -> Figure:
    figure = Figure(figsize=(13, 3.8), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2.4, 1))
    length, height = density.shape
    motion = torch.nn.functional.pad(mode.view(length, height + 1, 2), (0, 0, 0, 0, 1, 0))
    points = torch.cartesian_prod(torch.arange(length + 1), torch.arange(height + 1)).view_as(motion)
    x, y = (points - 0.25 * height * motion / motion[-1, height // 2, 1]).movedim(-1, 0).numpy()
    left.pcolormesh(x, y, density.numpy(), cmap="Greys", vmin=0, vmax=1)
    left.axvspan(-0.02 * length, 0, facecolor="white", edgecolor="0.4", hatch="////")
    left.plot(x[-1, height // 2], y[-1, height // 2], "o", color="crimson", markersize=16)
    left.set(title="The design in its lowest mode", aspect="equal")
    left.set_axis_off()

    right.plot(range(1, len(history) + 1), [each / history[0] for each in history], color="teal", linewidth=2)
    right.set(title="Lowest frequency, relative to the first", xlabel="step")
    right.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "lowest_frequency.png")
    parser.add_argument("--length", type=at_least(2), default=120, help="elements along the beam")
    parser.add_argument("--height", type=at_least(2), default=40, help="elements across it")
    parser.add_argument("--steps", type=at_least(1), default=100, help="updates of the design")
    args = parser.parse_args()

    design = torch.full((args.length, args.height), VOLUME, dtype=torch.float64, device=args.device)
    density, mode, history = optimise(design, args.steps)
    save(draw(density.cpu(), mode.cpu(), history), args.output)


if __name__ == "__main__":
    main()
