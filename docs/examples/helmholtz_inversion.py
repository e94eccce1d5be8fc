"""Image a body by the waves that it scatters.

Eight sources on a ring sound in turn, and receivers on that ring record the amplitude and phase of u, which obeys
−∇²u − k²u = source. We adjust the wavenumber k until the simulated recordings match the measured ones. The matrix is
complex and indefinite, so it is factored: once a step, for all eight sources and their eight adjoint solves.

    python docs/examples/helmholtz_inversion.py
"""

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from torch import Tensor

import tsolve
from tsolve import gallery

SOURCES, RECEIVERS = 8, 96
WAVENUMBER = 0.6  # Of the background: about ten cells a wavelength.
NOISE = 0.02  # Relative to the scattered waves.
SMOOTHNESS = 2.0  # The weight of the penalty on the total variation.


def body(size: int) -> Tensor:
    """The true contrast k/k₀ − 1: a slow disc with a fast hole, and a slow bar."""
    along = torch.linspace(-1, 1, size, dtype=torch.float64)
    y, x = torch.meshgrid(along, along, indexing="ij")
    disc, hole = torch.hypot(x + 0.2, y - 0.2) < 0.33, torch.hypot(x + 0.25, y - 0.25) < 0.14
    bar = ((x - y - 0.7).abs() < 0.12) & ((x + y).abs() < 0.5)
    return 0.05 * (disc | bar).double() - 0.1 * hole.double()


def ring(count: int, size: int) -> Tensor:
    """The numbers of evenly spread cells on a circle."""
    angles = 2 * torch.pi * torch.arange(count) / count
    y, x = ((size - 1) / 2 * (1 + 0.9 * torch.stack((angles.sin(), angles.cos())))).round().long()
    return y * size + x


def simulate(contrast: Tensor, sources: Tensor) -> Tensor:
    """The wave of each source, as a column."""
    A = gallery.helmholtz(contrast.shape, WAVENUMBER * (1 + contrast))
    b = torch.nn.functional.one_hot(sources, contrast.numel()).mT.to(A.dtype)
    return tsolve.solve(A, b, method="direct")


def total_variation(field: Tensor) -> Tensor:
    """Rounded off at zero. It favours sharp edges, which eight directions alone would leave blurred and streaked."""
    down, across = field.diff(dim=0)[:, 1:], field.diff(dim=1)[1:]
    return (down.square() + across.square() + 1e-6).sqrt().mean()


def invert(truth: Tensor, sources: Tensor, receivers: Tensor, steps: int) -> tuple[Tensor, list[float]]:
    """Measure the truth, then fit the recordings. Returns the recovered contrast and the misfit at each step."""
    recordings = simulate(truth, sources)[receivers]
    scattered = recordings - simulate(torch.zeros_like(truth), sources)[receivers]
    recordings += NOISE * scattered.abs().square().mean().sqrt() * torch.randn_like(recordings)

    contrast = torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.Adam([contrast], lr=0.004, betas=(0.93, 0.96))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    misfits = []
    for step in range(1, steps + 1):
        misfit = (simulate(contrast, sources)[receivers] - recordings).norm() / scattered.norm()

        optimiser.zero_grad()
        (misfit.square() + SMOOTHNESS * total_variation(contrast)).backward()  # The adjoint solves reuse the factors.
        optimiser.step()
        schedule.step()

        misfits.append(misfit.item())
        if step in (1, steps) or step % 20 == 0:
            error = (contrast - truth).norm() / truth.norm()
            print(f"step {step:4d}/{steps}   misfit {misfits[-1]:6.1%}   error in contrast {error:6.1%}", flush=True)
    return contrast.detach(), misfits


def draw(truth: Tensor, recovered: Tensor, sources: Tensor, receivers: Tensor, misfits: list[float]) -> Figure:
    figure = Figure(figsize=(13, 3.5), dpi=130, layout="constrained")
    waves, left, middle, right = figure.subplots(1, 4)
    size, wave = len(truth), simulate(truth, sources[:1]).real.reshape(truth.shape)
    waves.imshow(wave.numpy(), origin="lower", cmap="PuOr", vmin=-0.08, vmax=0.08)
    waves.set(title="The wave of one source", xticks=[], yticks=[])
    for panel, field, title in (left, truth, "True contrast"), (middle, recovered, "Recovered from recordings"):
        image = panel.imshow(field.numpy(), origin="lower", cmap="RdBu_r", vmin=-0.07, vmax=0.07)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=middle, label="k/k₀ − 1", shrink=0.8)
    left.scatter(receivers % size, receivers // size, s=4, color="0.2", label="receivers")
    left.scatter(sources % size, sources // size, s=90, marker="*", color="white", edgecolor="black", label="sources")
    left.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)

    right.semilogy(range(1, len(misfits) + 1), misfits, color="teal", linewidth=2, label="misfit")
    right.axhline(NOISE, color="0.4", linestyle="--", label="noise")
    right.set(title="Relative misfit", xlabel="step")
    right.spines[["top", "right"]].set_visible(False)
    right.legend(frameon=False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "helmholtz_inversion.png")
    parser.add_argument("--size", type=at_least(16), default=96, help="cells along each side")
    parser.add_argument("--steps", type=at_least(1), default=200, help="steps of gradient descent")
    args = parser.parse_args()

    torch.manual_seed(0)
    truth, sources, receivers = body(args.size), ring(SOURCES, args.size), ring(RECEIVERS, args.size)
    recovered, misfits = invert(*(t.to(args.device) for t in (truth, sources, receivers)), args.steps)
    save(draw(truth, recovered.cpu(), sources, receivers, misfits), args.output)


if __name__ == "__main__":
    main()
