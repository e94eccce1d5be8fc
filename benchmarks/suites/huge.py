"""Check that indices past 2³¹ work. It needs a GPU with 80 GB."""

import torch
from torch.testing import assert_close

import tsolve

from ..harness import Bench


def many_entries(n: int = 2**21, width: int = 1025) -> None:
    """A dominant band. The rows that are checked lie wholly past entry 2³¹."""
    points, steps = (torch.arange(size, dtype=torch.int32, device="cuda") for size in (n, width))
    firsts = (points - width // 2).clamp(0, n - width)
    pattern = tsolve.Pattern(points[:, None].expand(n, width).flatten(), (firsts[:, None] + steps).flatten(), (n, n))
    values, x = torch.rand(n, width, device="cuda"), torch.randn(n, 32, device="cuda")
    values[points, points - firsts] = 2.0 * width
    A, last = tsolve.SparseMatrix(pattern, values.view(-1).requires_grad_()), slice(n - 1000, n)
    cols = firsts[last, None] + steps

    def last_rows_times(x: torch.Tensor) -> torch.Tensor:
        return torch.einsum("ij,ijk->ik", values[last].double(), x[cols].double()).float()

    for columns in (1, 3, 32):
        y = A @ x[:, :columns]
        assert_close(y[last], last_rows_times(x[:, :columns]), rtol=1e-4, atol=1e-2)
        expected = x[cols, :columns].sum(-1)
        assert_close(torch.autograd.grad(y.sum(), A.values)[0].view(n, width)[last], expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(last_rows_times(tsolve.solve(A, x[:, :1], method="bicgstab")), x[last, :1], rtol=0, atol=1e-3)
    print(f"{A}: products, their gradients for the values, and a solve are right")


def many_columns(n: int = 2**31 + 1000) -> None:
    rows, cols = torch.tensor([[0, 1, 1], [n - 1, 2**31, 7]], device="cuda")
    A = tsolve.SparseMatrix.from_coo(rows, cols, torch.tensor([2.0, 3, 5], device="cuda"), (2, n))
    x = torch.randn(n, device="cuda", requires_grad=True)
    y = A @ x
    assert_close(y, torch.stack((2 * x[-1], 3 * x[2**31] + 5 * x[7])))
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert gradient[cols].tolist() == [2, 3, 5] and gradient.abs().sum() == 10
    print(f"{A}: the product and the one with its transpose are right")


def run(bench: Bench) -> None:
    if bench.device != "cuda":
        return print("\nThe huge suite needs a GPU")
    many_entries()
    torch.cuda.empty_cache()
    many_columns()
