"""Inference through a SparseLinear, beside dense torch and torch's own sparse weights.

    python -m benchmarks.layers

two-four      N = 13,824 and K = 2,560, with a row-major result (GPU only)
unstructured  4,096² in float32 at 90% sparsity, with a bias
break-even    the general kernels against dense, by sparsity and batch
"""

import io
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tsolve.nn import SparseLinear

from .harness import Work, median_seconds, race, start

# A GPU's quick calls are timed in trains, as a model's layers follow each other.
TRAIN = 20


def _in_a_train(function: Callable[..., Tensor], *arguments: Tensor, calls: int) -> Work:
    def work() -> Tensor:
        for _ in range(calls - 1):
            function(*arguments)
        return function(*arguments)

    return work


def two_of_four() -> None:
    for dtype in (torch.bfloat16, torch.int8):
        layer = SparseLinear(2560, 13_824, bias=False, structure="2:4", device="cuda", dtype=dtype)
        W = layer.weight
        for rows in (16_384, 65_536):
            x = (torch.randn(rows, 2560, device="cuda") * (20 if dtype == torch.int8 else 1)).to(dtype)
            peers: dict[str, Callable[[], Work]]
            if dtype == torch.int8:
                peers = {"torch._int_mm": partial(partial, torch._int_mm, x, W.T)}
            else:
                semi = torch.sparse.to_sparse_semi_structured(W)
                row_major = partial(lambda x, semi: linear(x, semi).contiguous(), x, semi)
                peers = {
                    "dense": partial(partial, linear, x, W),
                    "semi-structured, made row-major": partial(lambda f: f, row_major),
                }
            race(f"2:4, {dtype}, M = {rows:,}", {"tsolve": partial(partial, layer, x)} | peers, rounds=3)
            print(f"  path: {layer.path}")


def _stored_bytes(module: nn.Module) -> int:
    torch.save(module.state_dict(), file := io.BytesIO())
    return file.tell()


def unstructured(device: str) -> None:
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
        x, calls = torch.randn(rows, 4096, device=device), TRAIN if device == "cuda" else 1
        contenders = {"tsolve": layer, "dense": dense, "torch's CSR": csr}
        race(
            f"Batch of {rows:,}, {calls} calls",
            {n: partial(_in_a_train, f, x, calls=calls) for n, f in contenders.items()},
            rounds=3,
        )
        print(f"  path: {layer.path}")


def break_even(device: str) -> None:
    sparsities, calls = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99), TRAIN if device == "cuda" else 1
    print(f"\nDense time over sparse, 4,096²\n{'':24}" + "".join(f"{sparsity:8.0%}" for sparsity in sparsities))
    for dtype in (torch.float32, torch.bfloat16) if device == "cuda" else (torch.float32,):
        dense = nn.Linear(4096, 4096, device=device, dtype=dtype)
        layers = {"dense": dense} | {str(s): SparseLinear.from_dense(dense, s, save_memory=True) for s in sparsities}
        for rows in (1, 64, 1024):
            x = torch.randn(rows, 4096, device=device, dtype=dtype)
            contenders = {name: _in_a_train(layer, x, calls=calls) for name, layer in layers.items()}
            for work in contenders.values():
                work()
            reference, *times = median_seconds(contenders, rounds=1).values()
            print(f"{dtype!s:16}{rows:8,}" + "".join(f"{reference / time:8.2f}" for time in times), flush=True)


@torch.no_grad()
def main() -> None:
    args = start(__doc__, ["two-four", "unstructured", "break-even"])
    if "two-four" in args.parts and args.device == "cuda":
        two_of_four()
    if "unstructured" in args.parts:
        unstructured(args.device)
    if "break-even" in args.parts:
        break_even(args.device)


if __name__ == "__main__":
    main()
