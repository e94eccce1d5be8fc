"""Fit a Gaussian Markov random field to noisy readings by its exact likelihood, and fill in the gaps.

The field u has the sparse precision Q = τ²(κ²I + L)², where L is the grid's Laplacian. That is a Matérn field whose
correlation fades over about √8/κ cells. Some cells are read, with noise of size σ. The likelihood of the readings needs
two log-determinants and a solve, and we climb its gradient to learn κ, τ and σ.

    python docs/examples/gaussian_field.py
"""

import math
import statistics
import time

import torch
from command_line import at_least, parser_for, save
from matplotlib.figure import Figure
from torch import Tensor

import tsolve
from tsolve import SparseMatrix, gallery

NAMES, TRUTH, FIRST_GUESS = ("κ", "τ", "σ"), (0.15, 1.5, 0.3), (1.0, 0.5, 1.0)
SHARE_READ = 0.4


def root_of_precision(L: SparseMatrix, kappa: Tensor, tau: Tensor) -> SparseMatrix:
    """τ(κ²I + L), whose square is Q."""
    return tau * (L + kappa**2 * tsolve.eye(L.shape[0], dtype=L.dtype, device=L.device))


def posterior_precision(Q: SparseMatrix, is_read: Tensor, sigma: Tensor) -> SparseMatrix:
    return Q + tsolve.diags(is_read / sigma**2)


def negative_log_likelihood(parameters: Tensor, L: SparseMatrix, is_read: Tensor, readings: Tensor) -> Tensor:
    """Of the readings, with the field integrated out. `readings` is zero where `is_read` is false."""
    kappa, tau, sigma = parameters
    root = root_of_precision(L, kappa, tau)
    Q = root @ root
    posterior = tsolve.Solver(posterior_precision(Q, is_read, sigma), method="direct")
    pull = readings / sigma**2
    misfit = pull @ (readings - posterior.solve(pull))  # This solve and the next line share one factorisation.
    volume = posterior.logdet() - tsolve.logdet(Q) + is_read.sum() * (2 * math.pi * sigma**2).log()
    return (misfit + volume) / 2


def survey(L: SparseMatrix, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A true field, which cells are read, and the readings. A round patch has none."""
    kappa, tau, sigma = L.values.new_tensor(TRUTH)
    white, noise = torch.randn(2, size**2, dtype=L.dtype).to(L.device)
    field = tsolve.solve(root_of_precision(L, kappa, tau), white)
    y, x = torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij")
    is_read = ((torch.rand(size, size) < SHARE_READ) & (torch.hypot(x - 0.65, y - 0.6) > 0.15)).flatten().to(L.device)
    return field, is_read, is_read * (field + sigma * noise)


def fit(L: SparseMatrix, is_read: Tensor, readings: Tensor, steps: int) -> Tensor:
    """The parameters after each step."""
    logs = L.values.new_tensor(FIRST_GUESS).log().requires_grad_()
    optimiser = torch.optim.Adam([logs], lr=0.2, betas=(0.7, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    path, seconds = [logs.detach().exp()], []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        loss = negative_log_likelihood(logs.exp(), L, is_read, readings)
        optimiser.zero_grad()
        loss.backward()  # Two selected inversions and the adjoint solve, all from the forward pass's factors.
        optimiser.step()
        schedule.step()
        path.append(logs.detach().exp())
        seconds.append(time.perf_counter() - start)
        if step in (1, steps) or step % 10 == 0:
            print(f"step {step:3d}/{steps}   loss {loss.item():9.2f}   {in_words(path[-1].tolist())}", flush=True)
    print(f"The truth is {in_words(TRUTH)}. A step took {statistics.median(seconds):.3f} s.")
    return torch.stack(path)


def in_words(parameters: list[float] | tuple[float, ...]) -> str:
    return "   ".join(f"{name} {value:.3f}" for name, value in zip(NAMES, parameters, strict=True))


def predict(parameters: Tensor, L: SparseMatrix, is_read: Tensor, readings: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's mean and standard deviation, given the readings."""
    kappa, tau, sigma = parameters
    root, nudge = root_of_precision(L, kappa, tau), torch.zeros_like(readings, requires_grad=True)
    posterior = tsolve.Solver(posterior_precision(root @ root, is_read, sigma) + tsolve.diags(nudge), method="direct")
    # The variances are the inverse's diagonal, which is the log-determinant's gradient for the diagonal.
    (variances,) = torch.autograd.grad(posterior.logdet(), nudge)
    return posterior.solve(readings / sigma**2).detach(), variances.sqrt()


def draw(field: Tensor, readings: Tensor, mean: Tensor, deviation: Tensor, path: Tensor) -> Figure:
    """`readings` is NaN where there is none."""
    figure = Figure(figsize=(13, 7.6), dpi=110, layout="constrained")  # Drawn by Agg: no display is needed.
    top, bottom = figure.subfigures(2, 1, hspace=0.04)
    uncertainty, curves = bottom.subplots(1, 2, width_ratios=(1, 2))
    size, reach = math.isqrt(len(field)), float(field.abs().max())
    maps = {"True field": field, "Readings": readings, "Predicted field": mean}
    for panel, (title, values) in zip(top.subplots(1, 3), maps.items(), strict=True):
        image = panel.imshow(values.view(size, size).numpy(), origin="lower", cmap="RdBu_r", vmin=-reach, vmax=reach)
        panel.set(title=title, xticks=[], yticks=[], facecolor="0.6")
    top.colorbar(image, ax=panel, shrink=0.9)
    image = uncertainty.imshow(deviation.view(size, size).numpy(), origin="lower", cmap="magma", vmin=0)
    uncertainty.set(title="Standard deviation of the prediction", xticks=[], yticks=[])
    bottom.colorbar(image, ax=uncertainty, shrink=0.9)

    for name, truth, values, colour in zip(
        NAMES, TRUTH, path.T.numpy(), ("teal", "darkorange", "slateblue"), strict=True
    ):
        curves.semilogy(values, color=colour, linewidth=2, label=name)
        curves.axhline(truth, color=colour, linestyle="--", linewidth=1)
    curves.set(title="Parameters, with the truth dashed", xlabel="step", yticks=[0.1, 0.2, 0.5, 1, 2])
    curves.yaxis.set_major_formatter("{x:g}")
    curves.minorticks_off()
    curves.spines[["top", "right"]].set_visible(False)
    curves.legend(frameon=False)
    return figure


def main() -> None:
    parser = parser_for(__doc__, "gaussian_field.png")
    parser.add_argument("--size", type=at_least(4), default=100, help="cells along each side")
    parser.add_argument("--steps", type=at_least(1), default=60, help="steps of gradient descent")
    args = parser.parse_args()

    torch.manual_seed(0)
    print("The first run on a machine also compiles the kernels, which takes about 20 s.", flush=True)
    L = gallery.poisson((args.size, args.size), dtype=torch.float64, device=args.device)
    field, is_read, readings = survey(L, args.size)
    print(f"{len(field)} cells, {int(is_read.sum())} of them read")
    path = fit(L, is_read, readings, args.steps)
    mean, deviation = predict(path[-1], L, is_read, readings)
    covered = ((field - mean).abs() < 1.96 * deviation).double().mean()
    print(f"The 95% intervals hold the true field in {covered:.1%} of the cells.")

    maps = field, readings.where(is_read, torch.nan), mean, deviation
    save(draw(*(t.cpu() for t in (*maps, path))), args.output)


if __name__ == "__main__":
    main()
