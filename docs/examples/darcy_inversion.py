"""Recover the permeability of the ground from a few noisy pressure readings.

Water is pumped into one well after another, and sensors read the steady pressure p, which obeys Darcy's law
−∇·(k∇p) = source. We adjust the permeability k until the simulated readings match the measured ones. Each gradient
costs one more solve, however many cells k has.

    python docs/examples/darcy_inversion.py
"""

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from torch import Tensor

import tsolve
from tsolve import gallery

WELLS, SENSORS = 3, 10  # Along each side.
NOISE = 0.02  # Relative to each reading.


def buried_river(size: int) -> Tensor:
    """The true log k: a winding channel of gravel between two lenses of clay."""
    along = (torch.arange(size, dtype=torch.float64) + 0.5) / size
    y, x = torch.meshgrid(along, along, indexing="ij")
    channel = torch.exp(-(((y - 0.5 - 0.2 * torch.sin(2 * torch.pi * x)) / 0.09) ** 2))
    lenses = sum(torch.exp(-((x - a) ** 2 + (y - b) ** 2) / 0.12**2) for a, b in [(0.27, 0.3), (0.73, 0.72)])
    return 2 * channel - 2 * lenses


def lattice(count: int, size: int) -> Tensor:
    """The numbers of count × count evenly spread cells."""
    along = ((torch.arange(count) + 0.5) * size / count).long()
    return (along[:, None] * size + along).flatten()


def simulate(log_k: Tensor, wells: Tensor, sensors: Tensor) -> Tensor:
    """The pressure at each sensor for each well: one matrix, with a right-hand side for each well."""
    A = gallery.poisson(log_k.shape, log_k.exp())
    sources = torch.nn.functional.one_hot(wells, log_k.numel()).mT.to(log_k.dtype)
    return tsolve.solve(A, sources)[sensors]


def measure(truth: Tensor, wells: Tensor, sensors: Tensor) -> Tensor:
    readings = simulate(truth, wells, sensors)
    return readings * (1 + NOISE * torch.randn_like(readings))


def blurred(z: Tensor) -> Tensor:
    """Readings alone leave k undetermined. Our prior is that log k is blurred white noise z."""
    along = torch.linspace(0, 1, len(z), dtype=z.dtype, device=z.device)
    blur = torch.exp(-(((along[:, None] - along) / 0.07) ** 2))
    blur /= blur.norm(dim=1, keepdim=True)
    return blur @ z @ blur.mT


def objective(z: Tensor, readings: Tensor, wells: Tensor, sensors: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the relative misfit of the readings."""
    mismatch = (simulate(blurred(z), wells, sensors) / readings).log()
    return (mismatch / NOISE).square().sum() + z.square().sum(), mismatch.detach().square().mean().sqrt()


def invert(truth: Tensor, wells: Tensor, sensors: Tensor, steps: int) -> tuple[Tensor, list[float]]:
    """Measure the truth, then fit the readings. Returns the recovered log k and the misfit at each step."""
    readings, z = measure(truth, wells, sensors), torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.Adam([z], lr=3 / len(truth), betas=(0.85, 0.96))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    misfits = []
    for step in range(1, steps + 1):
        log_k = blurred(z.detach())
        loss, misfit = objective(z, readings, wells, sensors)

        optimiser.zero_grad()
        loss.backward()  # The adjoint solve.
        optimiser.step()
        schedule.step()

        misfits.append(misfit.item())
        if step in (1, steps) or step % 20 == 0:
            error = (log_k - truth).norm() / truth.norm()
            print(f"step {step:4d}/{steps}   misfit {misfit:6.1%}   error in log k {error:6.1%}", flush=True)
    return log_k, misfits


def draw(truth: Tensor, recovered: Tensor, wells: Tensor, sensors: Tensor, misfits: list[float]) -> Figure:
    figure = Figure(figsize=(13, 4.2), dpi=130, layout="constrained")  # Drawn by Agg: no display is needed.
    left, middle, right = figure.subplots(1, 3, width_ratios=(1, 1, 0.9))
    size = len(truth)
    for panel, field, title in (left, truth, "True permeability"), (middle, recovered, "Recovered from pressures"):
        image = panel.imshow(field.numpy(), origin="lower", cmap="BrBG", vmin=-2.2, vmax=2.2)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=middle, label="log k", shrink=0.9)
    left.scatter(sensors % size, sensors // size, s=5, color="0.2", label="sensors")
    left.scatter(wells % size, wells // size, s=70, marker="v", color="white", edgecolor="black", label="wells")
    left.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)

    right.semilogy(range(1, len(misfits) + 1), misfits, color="teal", linewidth=2, label="misfit")
    right.axhline(NOISE, color="0.4", linestyle="--", label="sensor noise")
    right.set(title="Relative misfit of the readings", xlabel="step")
    right.yaxis.set_major_formatter("{x:.0%}")
    right.set_yticks([0.02, 0.05, 0.1, 0.2, 0.5])
    right.minorticks_off()
    right.spines[["top", "right"]].set_visible(False)
    right.legend(frameon=False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "darcy_inversion.png")
    parser.add_argument("--size", type=at_least(SENSORS), default=64, help="cells along each side")
    parser.add_argument("--steps", type=at_least(1), default=160, help="steps of gradient descent")
    args = parser.parse_args()

    torch.manual_seed(0)
    truth, wells, sensors = buried_river(args.size), lattice(WELLS, args.size), lattice(SENSORS, args.size)
    print(f"{truth.numel()} unknowns, {len(wells)} wells, {len(sensors)} sensors with {NOISE:.0%} noise")
    print("The first solve on a machine also compiles the kernels, which takes about 10 s.", flush=True)
    recovered, misfits = invert(truth.to(args.device), wells.to(args.device), sensors.to(args.device), args.steps)
    save(draw(truth, recovered.cpu(), wells, sensors, misfits), args.output)


if __name__ == "__main__":
    main()
