"""The forward product of a 2:4 weight, on the sparse tensor cores.

cuSPARSELt takes as long to compress a weight as to multiply by it. But its form of a weight is the kept values in
row-major order, followed by their positions, and only the values change. That layout is not documented, so it is tested
when the weight is first compressed. Where the test fails, every call compresses anew.
"""

import functools
import itertools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._kernels.cuda.products import cusparselt
from .._kernels.cuda.products.cusparselt import ALIGNMENT, TILE, Choice, Plan, Refused
from .._kernels.cuda.runtime.launcher import Plans
from .._torch.shortcuts import current_device
from .._torch.untracked import untracked
from ._masks import two_of_four
from ._paths import MaskEntries, Mirror, narrowed

_DTYPES = torch.float16, torch.bfloat16, torch.int8


def suits(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype in _DTYPES and _are_available(device)


@functools.cache
def _are_available(device: torch.device) -> bool:
    """The answer is cached, so that each device warns once."""
    if (obstacle := cusparselt.obstacle(device)) is not None:
        warnings.warn(
            f"A 2:4 layer on {device} cannot use the sparse tensor cores: {obstacle}. It will take the dense or the "
            "sparse path, with the same results but no gain in speed.",
            stacklevel=1,
        )
    return obstacle is None


def _whole_tiles(size: int) -> int:
    return size + -size % TILE


def _starts_with(compressed: Tensor, values: Tensor) -> bool:
    return torch.equal(compressed[: values.nbytes], values.view(torch.uint8))


class TensorCores:
    """A weight that is compressed in one dtype, padded with zeros to sizes that the library takes."""

    name = "2:4 tensor cores"

    def __init__(self, entries: MaskEntries, dtype: torch.dtype) -> None:
        self._shape, self._padded = entries.shape, (_whole_tiles(entries.shape[0]), _whole_tiles(entries.shape[1]))
        self._plans = Plans[Plan]()
        with untracked(entries.bits.device), torch.cuda.device(entries.bits.device):
            self._bias = entries.bits.new_zeros(self._padded[0], dtype=dtype)
            mask = pad(entries.mask(), (0, self._padded[1] - self._shape[1], 0, self._padded[0] - self._shape[0]))
            slots = two_of_four(mask.byte())  # The entries, and zeros to make two of each four.
            own = torch.Generator(mask.device).manual_seed(0)
            marks = mask.new_empty(mask.numel() // 2, dtype=torch.int8).random_(1, 128, generator=own).to(dtype)
            self._dense: Tensor | None = marks.new_zeros(self._padded).masked_scatter_(slots, marks)
            self._compressed = self._plan(TILE, Choice(True, True, 0), False).compress(self._dense)

            if _starts_with(self._compressed, marks):
                self._dense, target, is_entry = None, self._compressed[: marks.nbytes].view(dtype), mask[slots]
            else:
                target, is_entry = self._dense.view(-1), mask.flatten()
            places = None if is_entry.all() else narrowed(is_entry.nonzero().squeeze(1), mask.numel())
            self._mirror = Mirror(target.zero_(), places)

    def _plan(self, rows: int, choice: Choice, has_bias: bool) -> Plan:
        if (plan := self._plans.get(key := (rows, choice, has_bias))) is None:
            bias = self._bias if has_bias else None
            plan = self._plans.keep(key, Plan(rows, *self._padded, self._bias, choice, bias))
        return plan

    def choices(self, rows: int) -> Iterator[Choice]:
        """All that the library has kernels for."""
        for weight_first, row_major in itertools.product((True, False), repeat=2):
            try:
                count = self._plan(_whole_tiles(rows), Choice(weight_first, row_major, 0), False).algorithms
            except Refused:
                continue
            yield from (Choice(weight_first, row_major, algorithm) for algorithm in range(count))

    def forward(self, choice: Choice, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.get_device() != current_device():
            with torch.cuda.device(x.device):
                return self.forward(choice, values, x, bias)
        (rows, inputs), outputs = x.shape, self._shape[0]
        if rows % TILE or inputs % TILE:
            x = pad(x, (0, -inputs % TILE, 0, -rows % TILE))
        elif x.data_ptr() % ALIGNMENT:
            x = x.clone()
        is_fused = bias is not None and choice.weight_first and x.dtype != torch.int8
        if bias is not None and is_fused:
            self._bias[:outputs] = bias

        plan = self._plan(len(x), choice, is_fused)
        self._mirror.refresh(values)
        y = plan(self._compressed if self._dense is None else plan.compress(self._dense), x)
        y = (y if y.shape == (rows, outputs) else y[:rows, :outputs]).contiguous()
        return y if bias is None or is_fused else y.add_(bias)
