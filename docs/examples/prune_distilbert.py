"""Prune DistilBERT's encoder, and compare it with the same weights kept in dense layers.

    pip install transformers
    python docs/examples/prune_distilbert.py --sparsity 0.9

Pruning without training loses accuracy, and the script shows how much. The model comes from the Hugging Face hub,
or from a folder that --model names.
"""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn

from tsolve.nn import SparseLinear, sparsify

SENTENCES = (
    "The capital of France is [MASK].",
    "Most entries of a sparse matrix are [MASK].",
    "She poured the coffee into a [MASK] and sat down by the window.",
    "Water freezes when the weather turns [MASK].",
)


def with_masked_dense_layers(original: nn.Module, pruned: nn.Module) -> nn.Module:
    masked = copy.deepcopy(original)
    for name, layer in pruned.named_modules():
        if isinstance(layer, SparseLinear):
            masked.get_submodule(name).weight.copy_(layer.weight)
    return masked


def megabytes(model: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def milliseconds(model: nn.Module, inputs: dict[str, Tensor]) -> float:
    times = []
    for _ in range(9):  # The first calls choose each layer's path, and the median leaves them out.
        start = time.perf_counter()
        model(**inputs).logits[0, 0, 0].item()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare(
    original: nn.Module, inputs: dict[str, Tensor], sparsity: float | None, structure: str, save_memory: bool
) -> None:
    pruned = copy.deepcopy(original)
    report = sparsify(pruned, sparsity, structure, where=lambda name, _: ".layer." in name, save_memory=save_memory)
    print(report)
    masked = with_masked_dense_layers(original, pruned)
    ours, theirs, unpruned = (
        model(**inputs).logits[inputs["attention_mask"] == 1].float() for model in (pruned, masked, original)
    )

    difference = (ours - theirs).norm() / theirs.norm()
    print(f"\nThe logits differ from the masked dense model's by {difference:.1e} of their norm.")
    for name, other in (("masked dense", theirs), ("unpruned", unpruned)):
        agreement = (ours.argmax(1) == other.argmax(1)).float().mean()
        print(f"The likeliest token is the {name} model's at {agreement:.0%} of the positions.")
    print(f"Stored: {megabytes(pruned):.0f} MB, against {megabytes(masked):.0f} MB.")
    tokens = inputs["input_ids"].numel()
    print(f"{tokens} tokens take {milliseconds(pruned, inputs):.1f} ms, against {milliseconds(masked, inputs):.1f} ms.")
    print(f"Paths: {', '.join(sorted({m.path for m in pruned.modules() if isinstance(m, SparseLinear) and m.path}))}.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the hub, or a folder")
    parser.add_argument("--sparsity", type=float, help="by default 0.9, and 0.5 for 2:4")
    parser.add_argument("--structure", choices=["unstructured", "2:4"], default="unstructured")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--save-memory", action="store_true", help="never take the dense path")
    args = parser.parse_args()

    from transformers import AutoModelForMaskedLM, AutoTokenizer

    model = AutoModelForMaskedLM.from_pretrained(args.model).to(args.device, getattr(torch, args.dtype)).eval()
    inputs = AutoTokenizer.from_pretrained(args.model)(list(SENTENCES), padding=True, return_tensors="pt").to(
        args.device
    )
    wanted = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    compare(model, wanted, args.sparsity, args.structure, args.save_memory)


if __name__ == "__main__":
    main()
