"""Patterns and products under torch.compile. Imported only while tracing, since it loads Dynamo.

An autograd Function with a forward-mode rule does not compile, and a custom operator has no forward mode. So
Dynamo is told not to look inside the functions here. AOTAutograd then runs the ordinary Functions and their
rules on a stand-in, whose methods record operators that find the real object again by its handle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._torch.handles import handle_for, resolve
from .._torch.internals import bare, outside_transforms
from . import products
from . import resample as linear
from .backend_products import entries_for
from .backends import NATIVE
from .indices import derived, notations, recent, symbolic
from .indices.resampling import Resampling
from .indices.structure import Structure
from .indices.validation import check_range


def fake_handle(*_: object) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def structure_behind(handle: Tensor, transposed: bool) -> Structure:
    return resolve(handle).transposed() if transposed else resolve(handle)


@torch.library.custom_op("tsolve::structure", mutates_args=())
def structure(notation: str, indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    return handle_for(recent.recognise(getattr(notations, notation), indices, sizes))


@torch.library.custom_op("tsolve::derive", mutates_args=())
def derive(operation: str, handles: Sequence[Tensor], transposed: Sequence[bool], settings: Sequence[int]) -> Tensor:
    operands = list(map(structure_behind, handles, transposed))
    return handle_for(derived.structure(getattr(symbolic, operation), operands, settings))


@torch.library.custom_op("tsolve::entries", mutates_args=())
def _entries(handle: Tensor) -> Tensor:
    """Empty, but with a row for each entry. The graph learns that size as it runs, so it serves any pattern."""
    return torch.empty(resolve(handle).entries, 0, device="cpu")


@torch.library.custom_op("tsolve::in_range", mutates_args=())
def in_range(name: str, indices: Tensor, size: int) -> Tensor:
    """A copy, so that whatever uses the indices comes after their check."""
    check_range(name, indices, size)
    return indices.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("tsolve::indices", mutates_args=())
def indices(handle: Tensor, entries: int, device: torch.device) -> Tensor:
    return torch.stack((resolve(handle).rows, resolve(handle).cols)).long()


@torch.library.custom_op("tsolve::product", mutates_args=())
def _product(handle: Tensor, transposed: bool, height: int, values: Tensor, x: Tensor, backend: str) -> Tensor:
    return entries_for(structure_behind(handle, transposed), backend).product(values, x)


@torch.library.custom_op("tsolve::sampled_product", mutates_args=())
def _sampled_product(handle: Tensor, transposed: bool, entries: int, u: Tensor, v: Tensor) -> Tensor:
    return structure_behind(handle, transposed).sampled_product(u, v)


@torch.library.custom_op("tsolve::sampled_sparse_product", mutates_args=())
def _sampled_sparse_product(
    handles: Sequence[Tensor], transposed: Sequence[bool], entries: int, u: Tensor, v: Tensor, backend: str
) -> Tensor:
    at: list[Any] = [entries_for(structure, backend) for structure in map(structure_behind, handles, transposed)]
    return at[0].sampled_sparse_product(at[1], u, at[2], v)


@torch.library.custom_op("tsolve::resample", mutates_args=())
def _resample(handles: Sequence[Tensor], transposed: Sequence[bool], entries: int, values: Tensor) -> Tensor:
    return Resampling(*map(structure_behind, handles, transposed)).apply(values)


structure.register_fake(fake_handle)
_entries.register_fake(lambda _: torch.empty(torch.library.get_ctx().new_dynamic_size(), 0, device="cpu"))
in_range.register_fake(lambda _, indices, size: indices.new_empty(indices.shape))
_sampled_sparse_product.register_fake(lambda _, __, entries, u, v, backend: u.new_empty(u.shape[0], entries))
_resample.register_fake(lambda _, __, entries, values: values.new_empty(values.shape[0], entries))
derive.register_fake(fake_handle)
indices.register_fake(lambda _, entries, device: torch.empty(2, entries, dtype=torch.int64, device=device))
_product.register_fake(lambda _, __, height, values, x, backend: x.new_empty(x.shape[0], height, x.shape[2]))
_sampled_product.register_fake(lambda _, __, entries, u, v: u.new_empty(u.shape[0], entries))


@dataclass(frozen=True)
class TracedStructure:
    handle: Tensor
    is_transposed: bool
    height: int
    width: int
    entries: int
    backend: str = NATIVE

    def transposed(self) -> "TracedStructure":
        return replace(self, is_transposed=not self.is_transposed, height=self.width, width=self.height)

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        return _product(bare(self.handle), self.is_transposed, self.height, values, x, self.backend)

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> None:
        """A graph records the two apart, so that it can drop either."""

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        return _sampled_product(bare(self.handle), self.is_transposed, self.entries, u, v)

    def sampled_sparse_product(
        self, u: "TracedStructure", u_values: Tensor, v: "TracedStructure", v_values: Tensor
    ) -> Tensor:
        return _sampled_sparse_product(*_references(self, u, v), self.entries, u_values, v_values, self.backend)


@dataclass(frozen=True)
class _TracedResampling:
    target: TracedStructure
    source: TracedStructure

    def adjoint(self) -> "_TracedResampling":
        return _TracedResampling(self.source, self.target)

    def apply(self, values: Tensor) -> Tensor:
        return _resample(*_references(self.target, self.source), self.target.entries, values)


def _references(*structures: TracedStructure) -> tuple[list[Tensor], list[bool]]:
    return [bare(s.handle) for s in structures], [s.is_transposed for s in structures]


Description = tuple[Tensor, bool, int, int, int]
"""The fields of a TracedStructure, which Dynamo can pass where it cannot pass the object."""


@torch.compiler.allow_in_graph
def entries(handle: Tensor) -> Tensor:
    """Unwrapped, since torch 2.11 cannot find a size that the graph learns inside a wrapper of `torch.func.grad`."""
    with outside_transforms():
        return _entries(bare(handle))


@torch.compiler.allow_in_graph
def product(pattern: Description, values: Tensor, x: Tensor, backend: str) -> Tensor:
    return products.product(TracedStructure(*pattern, backend), values, x)


@torch.compiler.allow_in_graph
def sampled_product(pattern: Description, u: Tensor, v: Tensor) -> Tensor:
    return products.sampled_product(TracedStructure(*pattern), u, v)


@torch.compiler.allow_in_graph
def sampled_sparse_product(patterns: tuple[Description, ...], u: Tensor, v: Tensor, backend: str) -> Tensor:
    return products.sampled_sparse_product(products.Factors(*(TracedStructure(*p, backend) for p in patterns)), u, v)


@torch.compiler.allow_in_graph
def resample(target: Description, source: Description, values: Tensor) -> Tensor:
    return linear.resample(_TracedResampling(TracedStructure(*target), TracedStructure(*source)), values)
