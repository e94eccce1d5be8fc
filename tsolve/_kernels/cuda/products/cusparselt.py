"""y = x Wᵀ on the sparse tensor cores, by the cuSPARSELt that torch has loaded.

torch's own call makes a new plan each time, and always puts the sparse operand first. So this goes to the library.
"""

import ctypes
import functools
import sys
import weakref
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._torch.shortcuts import current_stream

# The releases whose functions, enumerations and structs are known to be those below.
_VERSIONS = range(800, 1000)

_TYPES = {torch.float16: 2, torch.bfloat16: 14, torch.int8: 3, torch.int32: 10}
_COLUMN_MAJOR, _ROW_MAJOR, _PLAIN, _TRANSPOSED = 1, 2, 0, 1
_IN_INT32, _IN_FLOAT32 = 0, 2
_ALGORITHM, _ALGORITHM_COUNT, _BIAS_POINTER = 0, 1, 8
_NOT_SUPPORTED = 10

# How many of the library's algorithms may be tried. On an H100, release 0.8 lists up to 52 for float16. A row-major
# plan takes 0.25 s, and on a small product one of them ends in an illegal instruction, which no process survives.
_TRUSTED_ALGORITHMS = {torch.float16: 1, torch.bfloat16: 28, torch.int8: 28}

ALIGNMENT = 16
"""In bytes, of every operand."""

TILE = 64
"""Sizes that are multiples of this suit every dtype."""

_ONE, _ZERO = c_float(1), c_float(0)


class Refused(RuntimeError):
    """The library has no kernel for this combination."""


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcusparseLt.so.0")
    library.cusparseLtGetErrorString.restype = c_char_p
    return library


def obstacle(device: torch.device) -> str | None:
    """Why the library cannot be used there, if it cannot."""
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need an NVIDIA GPU of compute capability 8.0 or later"
    if sys.platform != "linux":
        return "tsolve calls cuSPARSELt only on Linux"
    if (version := torch.backends.cusparselt.version()) not in _VERSIONS:
        found = f"{version // 1000}.{version // 100 % 10}" if version else "none"
        return f"they need cuSPARSELt 0.8 or 0.9, as in the CUDA 13 builds of torch, and this torch has {found}"
    return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cusparseLt{name}")(*arguments):
        error = Refused if status == _NOT_SUPPORTED else RuntimeError
        raise error(f"cuSPARSELt's {name} reported: {_library().cusparseLtGetErrorString(status).decode()}")


def _opaque() -> Any:
    """Room for any of the library's structs, aligned as they need."""
    return (ctypes.c_longdouble * 1024)()


@functools.cache
def _handle(device: torch.device) -> Any:
    with torch.cuda.device(device):
        _call("Init", handle := _opaque())
    return handle


def _destroy(parts: list[tuple[str, Any]]) -> None:
    for kind, part in reversed(parts):
        _call(f"{kind}Destroy", part)


class Choice(NamedTuple):
    weight_first: bool
    """Whether the library forms W xᵀ, and not x Wᵀ."""
    row_major: bool
    """Whether it writes y by rows. If not, y is transposed afterwards."""
    algorithm: int


class Plan:
    """For x of `rows` × `inputs` and W of `outputs` × `inputs`, both by rows."""

    def __init__(self, rows: int, outputs: int, inputs: int, like: Tensor, choice: Choice, bias: Tensor | None) -> None:
        """The plan keeps the address of `bias`, which needs the weight to come first."""
        self.choice, self._bias, self._shape = choice, bias, (rows, outputs)
        self._dtype = torch.int32 if like.dtype == torch.int8 else like.dtype
        self._handle = _handle(like.device)
        self._parts: list[tuple[str, Any]] = []
        weakref.finalize(self, _destroy, self._parts).atexit = False

        weight = self._matrix("Structured", outputs, inputs, like.dtype, _ROW_MAJOR)
        x = self._matrix("Dense", rows, inputs, like.dtype, _ROW_MAJOR)
        shape, operands = ((outputs, rows), (weight, x)) if choice.weight_first else ((rows, outputs), (x, weight))
        order = _COLUMN_MAJOR if choice.weight_first == choice.row_major else _ROW_MAJOR
        y = self._matrix("Dense", *shape, self._dtype, order)
        self._product, accumulator = _opaque(), _IN_INT32 if like.dtype == torch.int8 else _IN_FLOAT32
        _call("MatmulDescriptorInit", self._handle, self._product, _PLAIN, _TRANSPOSED, *operands, y, y, accumulator)
        if bias is not None:
            address = byref(c_void_p(bias.data_ptr()))
            _call("MatmulDescSetAttribute", self._handle, self._product, _BIAS_POINTER, address, c_size_t(8))

        selection = self._make("MatmulAlgSelection", "MatmulAlgSelectionInit", self._product, 0)
        count, size = c_int(), c_size_t()
        _call("MatmulAlgGetAttribute", self._handle, selection, _ALGORITHM_COUNT, byref(count), c_size_t(4))
        _call("MatmulAlgSetAttribute", self._handle, selection, _ALGORITHM, byref(c_int(choice.algorithm)), c_size_t(4))
        self._plan = self._make("MatmulPlan", "MatmulPlanInit", self._product, selection)
        _call("MatmulGetWorkspace", self._handle, self._plan, byref(size))
        self.algorithms, self._workspace = min(count.value, _TRUSTED_ALGORITHMS[like.dtype]), size.value

    def _make(self, kind: str, initialiser: str, *arguments: Any) -> Any:
        _call(initialiser, self._handle, part := _opaque(), *arguments)
        self._parts.append((kind, part))
        return part

    def _matrix(self, kind: str, height: int, width: int, dtype: torch.dtype, order: int) -> Any:
        sizes = map(c_int64, (height, width, width if order == _ROW_MAJOR else height))
        half_are_zeros = [0] * (kind == "Structured")
        return self._make(
            "MatDescriptor", f"{kind}DescriptorInit", *sizes, ALIGNMENT, _TYPES[dtype], order, *half_are_zeros
        )

    def compress(self, weight: Tensor) -> Tensor:
        """The library's own form of a dense weight that is 2:4."""
        sizes = c_size_t(), c_size_t()
        _call("SpMMACompressedSize", self._handle, self._plan, *map(byref, sizes))
        compressed, buffer = (weight.new_empty(size.value, dtype=torch.uint8) for size in sizes)
        addresses = (c_void_p(tensor.data_ptr()) for tensor in (weight, compressed, buffer))
        _call("SpMMACompress", self._handle, self._plan, *addresses, _stream_of(weight))
        return compressed

    def __call__(self, compressed: Tensor, x: Tensor) -> Tensor:
        """On the current device, which must be the tensors'."""
        y = x.new_empty(self._shape if self.choice.row_major else self._shape[::-1], dtype=self._dtype)
        workspace = x.new_empty(self._workspace, dtype=torch.uint8) if self._workspace else None
        first, second = (compressed, x) if self.choice.weight_first else (x, compressed)
        a, b, d, spare = (c_void_p(None if t is None else t.data_ptr()) for t in (first, second, y, workspace))
        _call("Matmul", self._handle, self._plan, byref(_ONE), a, b, byref(_ZERO), d, d, spare, byref(_stream_of(x)), 1)
        return y if self.choice.row_major else y.mT


def _stream_of(tensor: Tensor) -> c_void_p:
    return c_void_p(current_stream(tensor.get_device()))
