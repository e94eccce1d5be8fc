"""The host's side of products.cu and wide_products.cu: how many lanes share a row, and its columns.

A small product's time is mostly the host's, so each choice is made once for a dtype and a shape, and kept as a function
that only allocates and launches.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...indexing import as_systems, product_shape
from ...interface import BiasedProduct, BothGradients, Product
from ...profile import Profile
from ..formats.balanced_csr import BalancedCsr, longest_whole_row
from ..runtime.launcher import WARP, FlatLaunch, Plans, in_use, kernel, lane_bits
from .entries import aligned, column_block_for
from .merged_rows import MERGED_ROWS, Unions, merge_rows

# The entries of a row that one lane should have, so that it keeps several loads in flight.
_ENTRIES_PER_LANE = 8

# Rows are even if padding them would add no more than this.
_EVEN = 1.3

# Columns are many if they give this many lanes a column block each.
_SMALLEST_GROUP = 8

# The kernels count columns in 32 bits, and step a strip past the last.
_MOST_COLUMNS = 2**31 - 512

# Each kernel's source, and the blocks at once that it runs fastest with. More would spill registers.
_KERNELS = {
    "times_vector_by_tiles": ("products", 5),
    "times_vector": ("products", 5),
    "times_vector_by_tiles_plus_bias": ("products", 5),
    "times_vector_plus_bias": ("products", 5),
    "times_few_columns": ("products", 4),
    "join_pieces": ("products", 5),
    "times_many_columns": ("wide_products", 4),
    "both_gradients": ("wide_products", 4),
    "sample_rows": ("wide_products", 2),
}
_ON_MERGED_ROWS = {"times_many_columns": ("merged_rows", 3), "both_gradients": ("merged_rows", 2)}

# Four rows at once take many registers. That pays only in these dtypes, from this many columns.
_COLUMNS_FOR_MERGED_ROWS = {
    "times_many_columns": {torch.float32: 0, torch.float64: 64, torch.complex64: 64},
    "both_gradients": {torch.float32: 128},
}


def suits_blocks(profile: Profile) -> bool:
    return profile.block > 1 and profile.longest_row <= longest_whole_row(profile)


class Multiplier:
    """A pattern prepared for products with any number of columns. It is cached for the life of the pattern."""

    def __init__(self, profile: Profile) -> None:
        self._profile, self._rows = profile, BalancedCsr(profile)
        self._block = profile.block if suits_blocks(profile) else 1
        self._plans = Plans[Any]()

    def product(self, dtype: torch.dtype, shape: torch.Size) -> Product:
        return self._planned(Multiplier._plan_product, dtype, shape)

    def biased_product(self, dtype: torch.dtype, shape: torch.Size) -> BiasedProduct | None:
        if self._rows.pieces:
            return None
        launch = self._launch_for_vector(dtype, shape, "_plus_bias")
        result, note_stream = (1, self._profile.height), self._stream_noter()

        def multiply(values: Tensor, x: Tensor, bias: Tensor) -> Tensor:
            y = x.new_empty(result)
            note_stream(launch(values.data_ptr(), 0, x.data_ptr(), y.data_ptr(), 0, bias.data_ptr()), None)
            return y

        return multiply

    def both_gradients(self, dtype: torch.dtype, shape: torch.Size) -> BothGradients | None:
        return self._planned(Multiplier._plan_gradients, dtype, shape)

    def sample(self, u: Tensor, v: Tensor) -> Tensor:
        return self._planned(Multiplier._plan_sample, v.dtype, v.shape)(u, v)

    def _planned(self, plan: Callable[..., Any], dtype: torch.dtype, shape: torch.Size) -> Any:
        try:
            return self._plans[plan, dtype, shape]
        except KeyError:
            pass
        return self._plans.keep((plan, dtype, shape), plan(self, dtype, shape))

    def _plan_product(self, dtype: torch.dtype, shape: torch.Size) -> Product:
        (systems, _, columns), width = as_systems(shape), column_block_for(dtype, as_systems(shape)[2])
        if columns >= _SMALLEST_GROUP * width:
            strips = -(-columns // (width << lane_bits(columns // width)))
            return self._by_groups("times_many_columns", dtype, shape, systems * strips, self._block)
        if columns == 1:
            return self._with_result(self._launch_for_vector(dtype, shape), dtype, shape)
        return self._with_result(self._launch_by_rows("times_few_columns", dtype, shape), dtype, shape)

    @cached_property
    def _unions(self) -> Unions | None:
        return merge_rows(self._profile)

    def _by_groups(
        self, name: str, dtype: torch.dtype, shape: torch.Size, runs: int, block: int
    ) -> Callable[..., Tensor]:
        width = column_block_for(dtype, columns := as_systems(shape)[2])
        may_merge = block == 1 and columns >= _COLUMNS_FOR_MERGED_ROWS[name].get(dtype, math.inf)
        unions = self._unions if may_merge else None
        block, group = MERGED_ROWS if unions else block, 1 << lane_bits(columns // width)
        threads = (self._rows.pieces + -(-self._profile.height // block)) * group
        job = name, dtype, shape, runs, threads
        launch = self._launch(*job, unions=unions, block=block, column_block=width, group=group)
        return self._with_result(launch, dtype, shape, *(unions.arrays if unions else ()))

    def _launch_for_vector(self, dtype: torch.dtype, shape: torch.Size, suffix: str = "") -> FlatLaunch:
        profile, rows = self._profile, self._rows
        if self._block == 1 and (rows.pieces or profile.sliced_entries > _EVEN * profile.entries):
            name, systems = f"times_vector_by_tiles{suffix}", as_systems(shape)[0]
            return self._launch(name, dtype, shape, systems, rows.tiles * WARP, block=1, column_block=1)
        return self._launch_by_rows(f"times_vector{suffix}", dtype, shape)

    def _launch_by_rows(self, name: str, dtype: torch.dtype, shape: torch.Size) -> FlatLaunch:
        profile, (systems, _, columns) = self._profile, as_systems(shape)
        # Between the mean row and the longest, which would otherwise hold its warp up.
        length = math.sqrt(profile.mean_row * min(profile.longest_row, longest_whole_row(profile)))
        across = lane_bits(columns // (width := column_block_for(dtype, columns)))
        lanes = across + lane_bits(length / _ENTRIES_PER_LANE, WARP >> across)
        threads = (self._rows.pieces + profile.height // self._block) << lanes if columns else 0
        bits = lanes, across
        return self._launch(name, dtype, shape, systems, threads, bits, block=self._block, column_block=width)

    def _plan_gradients(self, dtype: torch.dtype, shape: torch.Size) -> BothGradients | None:
        (systems, _, columns), width = as_systems(shape), column_block_for(dtype, as_systems(shape)[2])
        group = 1 << lane_bits(columns // width)
        # The strips' dot products add up in the result, which half precision would round each time.
        if columns < _SMALLEST_GROUP * width or (dtype.itemsize == 2 and columns > group * width):
            return None
        multiply = self._by_groups("both_gradients", dtype, shape, systems, 1)

        def gradients(values: Tensor, order: Tensor | None, y_bar: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            x, values_bar = aligned(x, width), torch.empty_like(values)
            return values_bar, multiply(values, order, y_bar, x.data_ptr(), values_bar.data_ptr())

        return gradients

    def _plan_sample(self, dtype: torch.dtype, shape: torch.Size) -> Callable[[Tensor, Tensor], Tensor]:
        (systems, _, columns), result_shape = as_systems(shape), (*shape[:-2], self._profile.entries)
        width, note_stream = column_block_for(dtype, columns), self._stream_noter()
        while width > 1 and width * _SMALLEST_GROUP > columns:
            width //= 2
        threads = (self._rows.pieces + self._profile.height) * _SMALLEST_GROUP
        launch = self._launch("sample_rows", dtype, shape, systems, threads, column_block=width)

        def sample(u: Tensor, v: Tensor) -> Tensor:
            u, v, result = aligned(u, width), aligned(v, width), u.new_empty(result_shape)
            note_stream(launch(u.data_ptr(), v.data_ptr(), result.data_ptr()), None)
            return result

        return sample

    def _with_result(
        self, launch: FlatLaunch, dtype: torch.dtype, shape: torch.Size, *arrays: Tensor
    ) -> Callable[..., Tensor]:
        """Allocate y, launch on the Operands and any further addresses, and join the pieces of rows that were split."""
        rows, (systems, _, columns), note_stream = self._rows, as_systems(shape), self._stream_noter(*arrays)
        result, scratch = product_shape(shape, self._profile.height), systems * rows.pieces * columns
        join = self._launch("join_pieces", dtype, shape, systems, rows.splits * columns * WARP) if scratch else None
        accumulator, width = torch.promote_types(dtype, torch.float32), column_block_for(dtype, columns)

        def multiply(values: Tensor, order: Tensor | None, x: Tensor, *further: int) -> Tensor:
            x, y = x if width == 1 else aligned(x, width), x.new_empty(result)
            operands = values.data_ptr(), 0 if order is None else order.data_ptr(), x.data_ptr(), y.data_ptr()
            if join is None:
                note_stream(launch(*operands, 0, *further), order)
            else:
                of_piece = x.new_empty(scratch, dtype=accumulator)
                note_stream(launch(*operands, of_piece.data_ptr(), *further), order)
                join(*operands, of_piece.data_ptr())
            return y

        return multiply

    def _launch(
        self,
        name: str,
        dtype: torch.dtype,
        shape: torch.Size,
        systems: int,
        threads: int,
        bits: tuple[int, int] = (0, 0),
        unions: Unions | None = None,
        **choices: Any,
    ) -> FlatLaunch:
        if (columns := as_systems(shape)[2]) > _MOST_COLUMNS:
            raise ValueError(f"a product on CUDA takes at most {_MOST_COLUMNS:,} columns, got {columns:,}: split them")
        rows, whole = self._rows, longest_whole_row(self._profile)
        source, at_once = (_ON_MERGED_ROWS if unions else _KERNELS)[name]
        program = rows.program._replace(source=source, stored=dtype, blocks_at_once=at_once, **choices)
        struct = self._profile.height, *as_systems(shape)[1:], rows.piece_tiles.data_ptr(), whole, *bits
        structs = (rows.struct, struct, unions.struct) if unions else (rows.struct, struct)
        return FlatLaunch(kernel(program, name, rows.piece_tiles.device), systems, threads, *structs)

    def _stream_noter(self, *further: Tensor) -> Callable[[int | None, Tensor | None], None]:
        """It also keeps the arrays alive for as long as a plan that has their addresses."""
        arrays, known = (*self._rows.arrays, self._rows.piece_tiles, *further), set()

        def note_stream(stream: int | None, order: Tensor | None) -> None:
            if (stream, order is None) not in known or (stream and torch.cuda.is_current_stream_capturing()):
                in_use(*arrays, *([] if order is None else [order]))
                known.add((stream, order is None))

        return note_stream
