"""Inference through a pruned layer, beside dense torch and torch's own sparse weights."""

import io
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tsolve.nn import SparseLinear

from ..harness import Bench, Entrant, Pass, Work


def calls_in_a_train(device: str) -> int:
    """A GPU's quick calls are timed in trains, as a model's layers follow each other."""
    return 20 if device == "cuda" else 1


def in_a_train(call: Work, calls: int) -> Work:
    def work() -> Tensor:
        for _ in range(calls - 1):
            call()
        return call()

    return work


def _through(layer: Callable[[Tensor], Tensor], x: Tensor, calls: int = 1) -> Entrant:
    return lambda: Pass(in_a_train(partial(layer, x), calls), remark=lambda: getattr(layer, "path", ""))


def two_of_four(bench: Bench) -> None:
    for dtype in (torch.bfloat16, torch.int8):
        layer = SparseLinear(2560, 13_824, bias=False, structure="2:4", device="cuda", dtype=dtype)
        W = layer.weight
        if dtype == torch.int8:
            peers = {"torch._int_mm": lambda x, W=W: torch._int_mm(x, W.T)}
        else:
            semi = torch.sparse.to_sparse_semi_structured(W)
            peers = {"dense torch": lambda x, W=W: linear(x, W)}
            peers["semi-structured, made row-major"] = lambda x, semi=semi: linear(x, semi).contiguous()
        for rows in (16_384, 65_536):
            x = (torch.randn(rows, 2560, device="cuda") * (20 if dtype == torch.int8 else 1)).to(dtype)
            entrants = {name: _through(each, x) for name, each in ({"tsolve": layer} | peers).items()}
            bench.race(f"2:4 of 13,824 × 2,560, {str(dtype).removeprefix('torch.')}, {rows:,} rows", entrants)


def _stored_bytes(module: nn.Module) -> int:
    torch.save(module.state_dict(), file := io.BytesIO())
    return file.tell()


def unstructured(bench: Bench) -> None:
    device, calls = bench.device, calls_in_a_train(bench.device)
    dense = nn.Linear(4096, 4096, device=device)
    layer = SparseLinear.from_dense(dense, 0.9)
    dense.weight.copy_(layer.weight)
    W = dense.weight.to_sparse_csr()
    W = torch.sparse_csr_tensor(W.crow_indices().int(), W.col_indices().int(), W.values(), W.shape)
    print(f"\nThe state_dict has {_stored_bytes(layer) / _stored_bytes(dense):.1%} of the dense bytes.")

    def csr(x: Tensor) -> Tensor:
        if len(x) == 1:
            return torch.addmv(dense.bias, W, x[0])[None]
        return torch.addmm(dense.bias[:, None], W, x.T).T.contiguous()

    for rows in (1, 64, 4096):
        x, contenders = (
            torch.randn(rows, 4096, device=device),
            {"tsolve": layer, "dense torch": dense, "torch.sparse": csr},
        )
        entrants = {name: _through(each, x, calls) for name, each in contenders.items()}
        bench.race(f"90% of 4,096² pruned, float32, batch of {rows:,}", entrants, divided_by=calls)


def break_even(bench: Bench) -> None:
    """The general kernels, whatever the layer would choose. The error is that of pruning."""
    device, calls = bench.device, calls_in_a_train(bench.device)
    for name in ("float32", "bfloat16") if device == "cuda" else ("float32",):
        cases = {rows: f"break-even of 4,096², {name}, batch of {rows:,}" for rows in (1, 64, 1024)}
        if not any(map(bench.wants, cases.values())):
            continue
        layers = {"dense torch": (dense := nn.Linear(4096, 4096, device=device, dtype=getattr(torch, name)))}
        for sparsity in (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99):
            layers[f"tsolve, {sparsity:.0%}"] = SparseLinear.from_dense(dense, sparsity, save_memory=True)
        for rows, case in cases.items():
            x = torch.randn(rows, 4096, device=device, dtype=dense.weight.dtype)
            bench.race(case, {title: _through(layer, x, calls) for title, layer in layers.items()}, divided_by=calls)


@torch.no_grad()
def run(bench: Bench) -> None:
    if bench.device == "cuda":
        two_of_four(bench)
    unstructured(bench)
    break_even(bench)
