"""The public SparseLinear."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._sparse.indices.validation import check_size
from .._sparse.operands import HALF_DTYPES, SOLVABLE_DTYPES, is_dense
from .._torch.autograd import is_recorded
from .._torch.compile import traced
from .._torch.handles import handle_for
from .._torch.internals import is_transforming
from .._torch.untracked import unwrap
from . import _derivatives as derivatives
from . import _masks as masks
from ._cache import WeightCache
from ._masks import Structure
from ._resizing import resized

_AUTOCAST_DTYPES = (torch.float32, *HALF_DTYPES)
_DTYPES = (*HALF_DTYPES, *SOLVABLE_DTYPES, torch.int8)


class SparseLinear(nn.Module):
    """`torch.nn.Linear` with most of its weights pruned. The pruned ones are not stored, so they stay zero.

    The constructor prunes a freshly initialised Linear, and `from_dense` one of yours.

    Args:
        sparsity: the share of the weights, or of the blocks, to prune. By default 0.9, and always 0.5 for "2:4".
        structure: "unstructured", "2:4" (two of each four along a row) or (block_rows, block_cols).
        save_memory: never keep or make a dense copy of the weight, even where that would be faster.
        dtype: floating point, complex, or int8 for inference, which takes int8 input and gives exact int32 sums.

    Attributes:
        values: the kept weights in row-major order, an ordinary dense parameter.
        mask: a buffer of (out_features, ⌈in_features / 8⌉) bytes. Column j is bit j % 8 of byte j // 8.
        bias, in_features, out_features: as Linear's.
    """

    values: nn.Parameter
    bias: nn.Parameter | None
    mask: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sparsity: float | None = None,
        structure: Structure = "unstructured",
        save_memory: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = check_size("in_features", in_features), check_size("out_features", out_features)
        if dtype == torch.int8:
            weight = torch.randint(-127, 128, sizes[::-1], dtype=dtype, device=device)
            offsets = torch.zeros(sizes[1], dtype=torch.int32, device=device) if bias else None
        else:
            dense = nn.Linear(*sizes, bias, device=device, dtype=dtype)
            weight, offsets = dense.weight, dense.bias
        self._set_up(weight, offsets, sparsity, structure, prune=True, save_memory=save_memory)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        sparsity: float | None = None,
        structure: Structure = "unstructured",
        *,
        prune: bool = True,
        save_memory: bool = False,
    ) -> "SparseLinear":
        """A pruned copy, which keeps the weights, or the blocks, of largest magnitude. `linear` is left as it is.

        With `prune=False` it keeps what is not zero, and refuses a weight that lacks the structure "2:4" if asked for.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        layer = cls.__new__(cls)
        layer._set_up(linear.weight, linear.bias, sparsity, structure, prune=prune, save_memory=save_memory)
        return layer.train(linear.training)

    def _set_up(
        self, weight: Tensor, bias: Tensor | None, sparsity: Any, structure: Any, *, prune: bool, save_memory: bool
    ) -> None:
        nn.Module.__init__(self)
        self._structure, self._save_memory = masks.checked_structure(structure), bool(save_memory)
        sparsity = masks.checked_sparsity(sparsity, self._structure, prune=prune)
        if isinstance(weight, nn.parameter.UninitializedParameter) or weight.is_meta:
            raise ValueError("the weight has no values yet, so it cannot be pruned")
        _check_dtypes(weight, bias)
        self.out_features, self.in_features = weight.shape
        mask = masks.choose(weight.detach(), sparsity, self._structure)
        if self._structure == "2:4":
            masks.check_two_of_four(mask)
        self.values = nn.Parameter(weight.detach()[mask], weight.requires_grad)
        own_bias = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", own_bias)
        self.register_buffer("mask", masks.packed(mask))
        self._start_afresh()

    def _start_afresh(self) -> None:
        is_two_of_four = self._structure == "2:4"
        self._cache = WeightCache(self.in_features, is_two_of_four=is_two_of_four, save_memory=self._save_memory)
        self._handle = handle_for(self._cache)
        self._keep_mask_ordinary()

    def _keep_mask_ordinary(self) -> None:
        """Restore a plain uint8 mask: `Module.type` casts it, and an inference tensor has no version counter."""
        if self.mask.dtype != torch.uint8 or self.mask.is_inference():
            with torch.inference_mode(False):
                self.mask = self.mask.real.to(torch.uint8, copy=True)

    @property
    def structure(self) -> Structure:
        """As it was given."""
        return self._structure

    @property
    def sparsity(self) -> float:
        """The share of the weights that are pruned."""
        return 1 - self.values.numel() / max(1, self.in_features * self.out_features)

    @property
    def path(self) -> str | None:
        """How the last forward product ran: "sparse", "dense" or "2:4 tensor cores". None before the first."""
        return self._cache.last_path

    @property
    def weight(self) -> Tensor:
        """A dense copy with gradients, for code that reads a Linear's weight. Editing it has no effect."""
        mask = masks.unpacked(self.mask, self.in_features)
        return self.values.new_zeros(mask.shape).masked_scatter(mask, self.values)

    def forward(self, x: Tensor) -> Tensor:
        """(*, in_features) to a contiguous (*, out_features)."""
        values: Tensor = self.values
        bias: Tensor | None = self.bias
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (y := self._cache.repeat(self.mask, values, x, bias)) is not None:
            return y
        if not is_dense(x):
            raise TypeError(f"the input must be a dense torch tensor, got {getattr(x, 'layout', type(x).__name__)}")
        if x.is_nested:
            raise TypeError("the input must be a dense torch tensor, got a nested one")
        if is_eager and torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot record a SparseLinear. Use torch.compile")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"the input has shape {tuple(x.shape)}, but the layer has {self.in_features} in_features")
        if x.device != values.device:
            raise ValueError(f"the input is on {x.device} but the layer is on {values.device}")
        if values.is_meta:
            raise ValueError("the layer is on the meta device. Load a state_dict into it with assign=True")
        if is_autocast := torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, values, bias = _cast(x, dtype), _cast(values, dtype), None if bias is None else _cast(bias, dtype)
        if x.dtype != values.dtype:
            raise TypeError(f"the input is {x.dtype} but the layer is {values.dtype}")
        _check_dtypes(values, bias)
        if is_eager and not is_autocast:
            self._cache.remember(self.mask, values, x, bias)
        y = self._on_rows(values, x.reshape(math.prod(x.shape[:-1]), self.in_features), bias)
        return y.view(*x.shape[:-1], self.out_features)

    def _on_rows(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return traced(derivatives.traced_linear, self._handle, self.mask, values, x, bias)
        if is_transforming():
            return derivatives.linear(self._cache.checked(unwrap(self.mask), values), values, x, bias)
        weight = self._cache.checked(self.mask, values)
        if is_recorded(values, x, bias):
            return derivatives.linear(weight, values, x, bias)
        return weight.forward(values, x, bias)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._cache.forget()  # Or its copies would stay behind on the old device, or in the old dtype.
        super()._apply(*args, **kwargs)
        self._keep_mask_ordinary()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """The stored layer may keep another number of weights. Nothing is changed unless they fit their mask."""
        values, bits, errors = state.get(f"{prefix}values"), state.get(f"{prefix}mask"), args[-1]
        if values is not None or bits is not None:
            try:
                self._check_stored(values, bits)
            except ValueError as error:
                errors.append(f"{prefix}values and {prefix}mask cannot be loaded: {error}.")
                return
            if values is not None and values.shape != self.values.shape:
                self.values = resized(self.values, (len(values),), metadata)
        self._cache.forget()
        super()._load_from_state_dict(state, prefix, metadata, *args)
        self._keep_mask_ordinary()

    def _check_stored(self, values: Any, bits: Any) -> None:
        if not (is_dense(values) and is_dense(bits)):
            raise ValueError("each needs the other, as a dense tensor")
        if bits.is_meta:
            raise ValueError("the mask is on the meta device, so it has no contents")
        if bits.dtype != torch.uint8 or bits.shape != self.mask.shape:
            raise ValueError(
                f"the mask must be uint8 of shape {tuple(self.mask.shape)}, got {bits.dtype} of {tuple(bits.shape)}"
            )
        if (values.dtype == torch.int8) != (self.values.dtype == torch.int8):
            raise ValueError(f"the values are {values.dtype} but the layer is {self.values.dtype}")
        mask = masks.unpacked(bits, self.in_features)
        if not torch.equal(masks.packed(mask), bits):
            raise ValueError(f"the mask keeps weights beyond the layer's {self.in_features} in_features")
        if values.shape != (count := int(mask.sum()),):
            raise ValueError(f"the mask keeps {count} weights, but the values have shape {tuple(values.shape)}")
        if self._structure == "2:4":
            masks.check_two_of_four(mask)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_cache", "_handle")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, structure={self._structure!r}, sparsity={self.sparsity:.3g}, path={self.path!r}"


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in _AUTOCAST_DTYPES else tensor


def _check_dtypes(weight: Tensor, bias: Tensor | None) -> None:
    if weight.dtype not in _DTYPES:
        raise TypeError(f"the weight must be floating point of 16 bits or more, complex or int8, got {weight.dtype}")
    expected = torch.int32 if weight.dtype == torch.int8 else weight.dtype
    if bias is not None and bias.dtype != expected:
        raise TypeError(f"the bias of a {weight.dtype} weight must be {expected}, got {bias.dtype}")
