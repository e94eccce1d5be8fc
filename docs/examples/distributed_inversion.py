"""Find where a tissue absorbs light, with the grid shared out among several processes.

Light from a few lamps spreads by diffusion, −∇²u + c u = source, and sensors read u. We adjust the absorption c until
the simulated readings match the measured ones. Each rank holds one strip of everything: the matrix, the light, the
unknown field and the optimiser's state.

    torchrun --standalone --nproc-per-node 2 docs/examples/distributed_inversion.py
"""

import argparse
import os

import torch

# An optimiser would import this later, and it would then hold on to the process group. Gloo's threads would outlive
# `destroy_process_group`, and could abort the process as it exits.
import torch._dynamo
import torch.distributed as dist
from torch import Tensor

import tsolve
from tsolve.distributed import ShardedMatrix

BACKGROUND, SMOOTHING = 100.0, 1e-3


def own_laplacian(cells: Tensor, size: int) -> tsolve.SparseMatrix:
    """The rows of −∇² for these cells, with their diagonal entries first. Rows count from 0, and columns are global."""
    x, y, rows = cells % size, cells // size, torch.arange(len(cells), device=cells.device)
    stencil = [(0, x >= 0), (-1, x > 0), (1, x < size - 1), (-size, y > 0), (size, y < size - 1)]
    rows, cols = (
        torch.cat(parts) for parts in zip(*((rows[on], cells[on] + step) for step, on in stencil), strict=True)
    )
    values = torch.where(cols == cells[rows], 4.0, -1.0).double()
    return tsolve.SparseMatrix(tsolve.Pattern(rows, cols, (len(cells), size * size)), values)


def bump(cells: Tensor, size: int, x: float, y: float, width: float) -> Tensor:
    across, down = (cells % size + 0.5) / size - x, (cells // size + 0.5) / size - y
    return torch.exp(-(across**2 + down**2) / width**2).double()


def simulate(laplacian: ShardedMatrix, log_c: Tensor, lamps: Tensor) -> Tensor:
    absorption = BACKGROUND / laplacian.shape[0] * log_c.exp()
    values = laplacian.values + torch.nn.functional.pad(absorption, (0, len(laplacian.values) - len(log_c)))
    return tsolve.solve(laplacian.with_values(values), lamps, preconditioner="amg")  # The halo plan is kept.


def total(term: Tensor) -> float:
    dist.all_reduce(term := term.detach().clone())
    return float(term)


def invert(size: int, steps: int, device: str) -> None:
    cells = torch.arange(size * size, device=device).tensor_split(dist.get_world_size())[dist.get_rank()]
    laplacian = ShardedMatrix(own_laplacian(cells, size))
    truth = bump(cells, size, 0.35, 0.4, 0.15) - bump(cells, size, 0.68, 0.62, 0.12)
    lamps = torch.stack([bump(cells, size, x, y, 0.1) for x in (0.2, 0.8) for y in (0.2, 0.8)], 1)
    sensors = (cells % size % 4 == 2) & (cells // size % 4 == 2)
    readings = simulate(laplacian, truth, lamps)[sensors]

    log_c = torch.zeros_like(truth, requires_grad=True)
    optimiser = torch.optim.Adam([log_c], lr=0.05)
    for step in range(1, steps + 1):
        # The loss is the sum of the ranks' own terms. Each differentiates its own, and gets its part of the gradient.
        misfit = (simulate(laplacian, log_c, lamps)[sensors] / readings).log().square().sum()
        roughness = log_c @ (laplacian @ log_c)
        optimiser.zero_grad()
        (misfit + SMOOTHING * roughness).backward()
        optimiser.step()
        if step in (1, steps) or step % 20 == 0:
            error = (total((log_c - truth).square().sum()) / total(truth.square().sum())) ** 0.5
            report = f"step {step:4d}/{steps}   misfit {total(misfit):9.3e}   error in log c {error:6.1%}"
            if dist.get_rank() == 0:
                print(report, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--steps", type=int, default=80, help="steps of gradient descent")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if args.size < 4 or args.steps < 1 or "RANK" not in os.environ:
        parser.error("start it with torchrun, a --size of 4 or more, and at least one step")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    invert(args.size, args.steps, args.device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
