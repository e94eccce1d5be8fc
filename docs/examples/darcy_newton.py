"""The inversion of darcy_inversion.py by Newton's method, which finds the minimum itself in about twenty steps.

Each step solves H d = −g by conjugate gradients, without forming the Hessian H. Its product with a vector is a second
backward pass through the gradient g, and costs two more solves.

    python docs/examples/darcy_newton.py
"""

from collections.abc import Callable
from functools import partial

import torch
from command_line import at_least, parser_for, save
from darcy_inversion import SENSORS, WELLS, blurred, buried_river, draw, lattice, measure, objective
from matplotlib.figure import Figure
from torch import Tensor

TOLERANCE = 1e-7  # On the gradient, relative to the first.


def derivatives(loss: Tensor, z: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The gradient, and the product with the Hessian."""
    (gradient,) = torch.autograd.grad(loss, z, create_graph=True)
    return gradient.detach(), lambda v: torch.autograd.grad(gradient, z, v, retain_graph=True)[0]


def newton_direction(gradient: Tensor, hessian: Callable[[Tensor], Tensor], rtol: float) -> tuple[Tensor, int]:
    """CG, which also counts its products. Far from the minimum H may be indefinite: it stops where that shows."""
    d, r, p, products = torch.zeros_like(gradient), -gradient, -gradient, 0
    while r.norm() > rtol * gradient.norm():
        Hp, squares, products = hessian(p), r.square().sum(), products + 1
        if (curvature := (p * Hp).sum()) <= 0:
            return (d if products > 1 else p / p.norm()), products
        d, r = d + squares / curvature * p, r - squares / curvature * Hp
        p = r + r.square().sum() / squares * p
    return d, products


def invert(truth: Tensor, wells: Tensor, sensors: Tensor, steps: int) -> tuple[Tensor, list[float], list[float]]:
    """Returns the recovered log k, and at each step the misfit and the gradient's norm."""
    evaluate = partial(objective, readings=measure(truth, wells, sensors), wells=wells, sensors=sensors)
    z, misfits, slopes, total = torch.zeros_like(truth), [], [], 0
    for step in range(steps + 1):
        loss, misfit = evaluate(z.requires_grad_())
        (gradient, hessian), z = derivatives(loss, z), z.detach()
        misfits.append(misfit.item())
        slopes.append(gradient.norm().item())
        left, error = slopes[-1] / slopes[0], (blurred(z) - truth).norm() / truth.norm()
        progress = f"gradient {left:.1e}   misfit {misfit:6.1%}   error in log k {error:6.1%}"
        print(f"step {step:2d}   Hessian products {total:4d}   {progress}", flush=True)
        if left < TOLERANCE or step == steps:
            break

        # A tolerance that shrinks with the gradient makes the convergence superlinear.
        d, products = newton_direction(gradient, hessian, rtol=min(0.3, left**0.25))
        d, total = d / blurred(d).abs().max().clamp(min=1), total + products  # At most a factor e in k.
        while evaluate(z + d)[0] > loss + 1e-4 * (gradient * d).sum():
            d = d / 2
        z = z + d
    return blurred(z), misfits, slopes


def show_slopes(figure: Figure, slopes: list[float]) -> Figure:
    """In place of the misfit."""
    panel = figure.axes[2]
    panel.clear()
    panel.semilogy([slope / slopes[0] for slope in slopes], "o-", color="teal", linewidth=2)
    panel.set(title="Norm of the gradient, relative to the first", xlabel="Newton step")
    panel.locator_params("x", integer=True)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "darcy_newton.png")
    parser.add_argument("--size", type=at_least(SENSORS), default=48, help="cells along each side")
    parser.add_argument("--steps", type=at_least(1), default=30, help="the most Newton steps")
    args = parser.parse_args()

    torch.manual_seed(0)
    truth, wells, sensors = buried_river(args.size), lattice(WELLS, args.size), lattice(SENSORS, args.size)
    recovered, misfits, slopes = invert(*(t.to(args.device) for t in (truth, wells, sensors)), args.steps)
    save(show_slopes(draw(truth, recovered.cpu(), wells, sensors, misfits), slopes), args.output)


if __name__ == "__main__":
    main()
