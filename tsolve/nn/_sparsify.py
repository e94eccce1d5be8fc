"""The public sparsify."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ._linear import SparseLinear
from ._masks import Structure, checked_sparsity, checked_structure

_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Line(NamedTuple):
    """What became of one linear layer."""

    name: str
    shape: tuple[int, int]
    skipped: str | None
    """The reason, if it was left dense."""
    sparsity: float
    error: float
    """The norm of what was pruned, relative to the weight's."""
    bytes_before: int
    bytes_after: int
    """In a state_dict."""

    def __str__(self) -> str:
        outcome = f"{self.sparsity:.1%} pruned, {self.error:.1%} of its norm"
        sizes = f"{self.bytes_before / 1e6:.2f} MB to {self.bytes_after / 1e6:.2f} MB"
        result = f"left dense: {self.skipped}" if self.skipped else f"{outcome}, {sizes}"
        return f"{self.name} ({self.shape[0]} × {self.shape[1]}): {result}"


class Report(list[Line]):
    def __str__(self) -> str:
        before, after = sum(line.bytes_before for line in self), sum(line.bytes_after for line in self)
        count = sum(line.skipped is None for line in self)
        total = f"{count} of {len(self)} linear layers converted, {before / 1e6:.2f} MB to {after / 1e6:.2f} MB"
        return "\n".join([*map(str, self), total])


def sparsify(
    model: nn.Module,
    sparsity: float | None = None,
    structure: Structure = "unstructured",
    *,
    where: Callable[[str, nn.Linear], bool] | None = None,
    prune: bool = True,
    save_memory: bool = False,
) -> Report:
    """Replace the model's linear layers, in place, as `SparseLinear.from_dense` does. If one is refused, none is.

    A layer is left dense if `where(name, layer)` is false for any of its names, or if replacing it would change more
    than its weights: it is of a subclass, has hooks, holds more than a weight and a bias, or shares a parameter with
    another module. Make the optimiser afterwards.

    Returns:
        A list with a line for each linear layer, which prints as a table.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise TypeError(
            "model must be a torch.nn.Module that contains layers. For one layer, use SparseLinear.from_dense"
        )
    checked_sparsity(sparsity, checked_structure(structure), prune=prune)
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    report, replacements = Report(), {}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        shape, size = (layer.out_features, layer.in_features), _bytes(layer)
        is_selected = where is None or all(where(alias, layer) for alias in names[layer])
        if reason := _obstacle(layer, owners) if is_selected else "not selected":
            report.append(Line(name, shape, reason, 0.0, 0.0, size, size))
            continue
        try:
            sparse = SparseLinear.from_dense(layer, sparsity, structure, prune=prune, save_memory=save_memory)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        replacements[layer] = sparse
        report.append(Line(name, shape, None, sparse.sparsity, _error(layer, sparse), size, _bytes(sparse)))

    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child])
    return report


def _obstacle(layer: nn.Linear, owners: Counter[int]) -> str | None:
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}"
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks"
    if extras := sorted({*layer._parameters, *layer._buffers, *layer._modules} - {"weight", "bias"}):
        return f"it also holds {', '.join(extras)}"
    return "it shares a parameter" if any(owners[id(parameter)] > 1 for parameter in layer.parameters()) else None


def _bytes(layer: nn.Module) -> int:
    tensors = *layer.parameters(), *layer.buffers()
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _error(dense: nn.Linear, sparse: SparseLinear) -> float:
    whole, kept = (float(t.detach().abs().double().square().sum()) for t in (dense.weight, sparse.values))
    return (max(0.0, whole - kept) / whole) ** 0.5 if whole else 0.0
