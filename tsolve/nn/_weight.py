"""Run each of a layer's products by the path (sparse, dense or tensor cores) that is fastest for its shape."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._kernels import plain
from .._torch.shortcuts import current_stream, is_deterministic
from .._torch.untracked import untracked
from ._paths import DensePath, MaskEntries, SparsePath
from ._search import Trials, fastest

SPARSE, DENSE, _CORES = "sparse", "dense", "tensor cores"

# More rows than this do not change which path is fastest.
_ROWS_THAT_MATTER = {"cpu": 256, "cuda": 65_536}

# cuSPARSELt has about a hundred configurations. A trial on this many rows rules out most of them.
_ROWS_IN_A_SAMPLE = 8192

# With a larger share of entries than this and more rows than that, the general kernels are not worth a trial.
_TOO_DENSE, _FEW_ROWS = 0.3, 64

_MAX_CLASSES = 4096

_fastest_ways: dict[Hashable, Hashable] = {}
"""For each class of shape, the way that was fastest: SPARSE, DENSE, or a choice of cuSPARSELt's. Layers share them."""


class Weight:
    """A sparse weight's mask and paths, without its values. A WeightCache keeps it until the mask changes."""

    def __init__(self, bits: Tensor, inputs: int, *, is_two_of_four: bool, save_memory: bool) -> None:
        with untracked(bits.device):
            self.bits = bits.clone()
        self.shape, self._is_two_of_four, self._save_memory = (len(bits), inputs), is_two_of_four, save_memory
        self.entries = MaskEntries(self.bits, inputs)
        self.count = int(self.entries.mask().sum())
        self.last_path: str | None = None
        self._routes: dict[Hashable, tuple[str, Callable[..., Tensor]]] = {}
        self._paths: dict[tuple[Hashable, torch.dtype], Any] = {}
        # A path's copy of the weight is refreshed and then read, and nothing may come in between.
        self._lock, self._streams = threading.RLock(), _Streams(bits.device) if bits.is_cuda else None

    def forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        """x Wᵀ + bias, for (rows, inputs)."""
        if not (x.shape[0] and self.count):
            y = x.new_zeros(x.shape[0], self.shape[0], dtype=torch.int32 if x.dtype == torch.int8 else x.dtype)
            return y if bias is None else y.add_(bias.detach())
        return self._run("forward", x, (plain(values), plain(x), None if bias is None else plain(bias)))

    def input_gradient(self, values: Tensor, y: Tensor) -> Tensor:
        """y W."""
        if not (y.shape[0] and self.count):
            return y.new_zeros(y.shape[0], self.shape[1])
        return self._run("input_gradient", y, (plain(values), plain(y)))

    def weight_gradient(self, y: Tensor, x: Tensor) -> Tensor:
        """yᵀ conj(x), at the entries."""
        if not (y.shape[0] and self.count):
            return y.new_zeros(self.count)
        return self._run("weight_gradient", y, (plain(y), plain(x)))

    def bound_forward(self, values: Tensor, x: Tensor, bias: Tensor | None) -> Callable[..., Tensor]:
        """`forward` for ordinary operands like these, with any leading dimensions, and with nothing left to look up."""
        flat, result = (x.numel() // self.shape[1], self.shape[1]), (*x.shape[:-1], self.shape[0])
        name, function = self._routed("forward", x.view(flat), (values, x.view(flat), bias))
        is_flat, lock, streams = x.ndim == 2, self._lock, self._streams

        def forward(values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            with lock:
                if streams is not None:
                    streams.take_over()
                self.last_path = name
                return function(values, x, bias) if is_flat else function(values, x.view(flat), bias).view(result)

        return forward

    def _run(self, product: str, rows: Tensor, operands: tuple[Tensor | None, ...]) -> Tensor:
        with self._lock:
            name, function = self._routed(product, rows, operands)
            if product == "forward":
                self.last_path = name
            return function(*operands)

    def _routed(self, product: str, rows: Tensor, operands: tuple[Any, ...]) -> tuple[str, Callable[..., Tensor]]:
        size = (rows.shape[0] - 1).bit_length()
        key = product, rows.dtype, size, operands[-1] is None, is_deterministic()
        with self._lock:
            if self._streams is not None:
                self._streams.take_over()
            return self._routes.get(key) or self._routes.setdefault(key, self._route(key, operands))

    def _route(self, key: Any, operands: tuple[Any, ...]) -> tuple[str, Callable[..., Tensor]]:
        product, dtype, size, _, is_deterministic = key
        device, in_use = self.bits.device, set(self._paths)
        rows = min(1 << size, _ROWS_THAT_MATTER.get(device.type, 256))
        density = round(32 * (self.count / (self.shape[0] * self.shape[1])) ** 0.5)
        kind = *key[:2], rows, *key[3:], device, self.shape, density, self._is_two_of_four, self._save_memory
        if (way := _fastest_ways.get(kind)) is None:
            ways = self._ways(product, dtype, rows)
            way = next(ways) if is_deterministic else self._search(product, dtype, ways, operands, rows)
            if len(_fastest_ways) >= _MAX_CLASSES:
                _fastest_ways.clear()
            way = _fastest_ways.setdefault(kind, way)
        owner, function = (_path_name(way), dtype), self._function(way, dtype, product)
        # Free what only the slower paths needed.
        self._paths = {name: kept for name, kept in self._paths.items() if name in in_use or name == owner}
        names = {name for name, _ in self._paths}
        self.entries.keep_only(places=DENSE in names, structure=SPARSE in names)
        return self._paths[owner].name, function

    def _ways(self, product: str, dtype: torch.dtype, rows: int) -> Iterator[Hashable]:
        """The first is the one to take if timing is ruled out."""
        may_have_cores = product == "forward" and self._is_two_of_four and self.bits.is_cuda
        has_cores = may_have_cores and _cores().suits(dtype, self.bits.device)
        may_be_dense = not self._save_memory and (dtype != torch.int8 or DensePath.takes_int8(self.entries))
        is_too_dense = rows > _FEW_ROWS and self.count > _TOO_DENSE * self.shape[0] * self.shape[1]
        if has_cores:
            yield from self._path(_CORES, dtype).choices(rows)
        elif not (may_be_dense and is_too_dense):
            yield SPARSE
        if may_be_dense:
            yield DENSE

    def _search(
        self, product: str, dtype: torch.dtype, ways: Iterator[Hashable], operands: tuple[Any, ...], rows: int
    ) -> Hashable:
        def trials(ways: list[Hashable], rows: int) -> Trials[Hashable]:
            sample = [t[:rows] if t is not None and t.ndim == 2 else t for t in operands]
            found = {way: functools.partial(self._function(way, dtype, product), *sample) for way in ways}
            for trial in found.values():
                trial()
            return found

        if len(left := list(ways)) == 1:
            return left[0]
        in_full = functools.partial(trials, rows=rows)
        return fastest(trials(left, min(rows, _ROWS_IN_A_SAMPLE)), in_full, self.bits.device)

    def _function(self, way: Hashable, dtype: torch.dtype, product: str) -> Callable[..., Tensor]:
        function = getattr(self._path(_path_name(way), dtype), product)
        return function if way in (SPARSE, DENSE) else functools.partial(function, way)

    def _path(self, name: Hashable, dtype: torch.dtype) -> Any:
        if (name, dtype) not in self._paths:
            make = SparsePath if name == SPARSE else DensePath if name == DENSE else _cores().TensorCores
            self._paths[name, dtype] = make(self.entries, dtype)
        return self._paths[name, dtype]


def _path_name(way: Hashable) -> Hashable:
    """All of cuSPARSELt's choices share one path."""
    return way if way in (SPARSE, DENSE) else _CORES


def _cores() -> Any:
    """Imported on first use, since it loads the CUDA launcher."""
    from . import _tensor_cores as tensor_cores

    return tensor_cores


class _Streams:
    """Makes a new stream wait for the previous one, since all streams share the paths' copies of a weight."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, torch.cuda.current_stream(device)
        self._index, self._raw = device.index, self._last.cuda_stream

    def take_over(self) -> None:
        if current_stream(self._index) != self._raw and not torch.cuda.is_current_stream_capturing():
            self._last.synchronize()
            self._last = torch.cuda.current_stream(self._device)
            self._raw = self._last.cuda_stream
