"""One tile of a small matrix product, summed in vector registers.

Most fronts have a few dozen rows. BLAS would spend longer on packing them than on the arithmetic, and the compiler does
not vectorise loops that short, so the vector instructions are spelled out. LLVM maps them to those of any processor.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A tile has this many bytes in a column, and this many sums. That makes eight AVX2 registers, which is enough to hide
# the latency of a multiply-add. A complex column takes two sums, for the two parts of its factors.
_BYTES, _SUMS = 64, 4

_FUSED = ("contract",)


class _Vectors:
    """The instructions on one column of a tile, in which a complex number is two lanes."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        real = getattr(dtype, "underlying_float", dtype)
        self.builder, self.real, self.bits = builder, context.get_value_type(real), real.bitwidth
        self.parts, self.lanes = dtype.bitwidth // real.bitwidth, 8 * _BYTES // real.bitwidth
        self.kind = ir.VectorType(self.real, self.lanes)
        self.zero = ir.Constant(self.kind, [0.0] * self.lanes)

    def shuffled(self, vector: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, self.lanes)(lanes))

    def broadcast(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        return self.shuffled(self.builder.insert_element(empty, scalar, cgutils.int32_t(0)), [0] * self.lanes)

    def mask_of(self, rows: Any) -> Any:
        numbers = ir.VectorType(cgutils.int32_t, self.lanes)([lane // self.parts for lane in range(self.lanes)])
        return self.builder.icmp_signed("<", numbers, self.broadcast(self.builder.trunc(rows, cgutils.int32_t)))

    def part(self, address: Any, number: int) -> Any:
        parts = self.builder.bitcast(address, self.real.as_pointer())
        return self.broadcast(self.builder.load(self.builder.gep(parts, [cgutils.int32_t(number)])))

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        return self.builder.fadd(total, self.builder.fmul(a, b, flags=_FUSED), flags=_FUSED)

    def joined(self, sums: list[Any]) -> Any:
        """Σ a Re b + i Σ a Im b."""
        if self.parts == 1:
            return sums[0]
        swapped = self.shuffled(sums[1], [lane ^ 1 for lane in range(self.lanes)])
        return self.add_product(sums[0], swapped, ir.Constant(self.kind, [-1.0, 1.0] * (self.lanes // 2)))

    def _masked(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.masked.{name}.v{self.lanes}f{self.bits}.p0"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def load(self, address: Any, mask: Any) -> Any:
        address = self.builder.bitcast(address, self.kind.as_pointer())
        if mask is None:
            return self.builder.load(address, align=1)
        return self._masked("load", self.kind, address, cgutils.int32_t(1), mask, self.zero)

    def store(self, vector: Any, address: Any, mask: Any) -> None:
        address = self.builder.bitcast(address, self.kind.as_pointer())
        if mask is None:
            self.builder.store(vector, address, align=1)
        else:
            self._masked("store", ir.VoidType(), vector, address, cgutils.int32_t(1), mask)


@intrinsic
def tile_shape(typing_context: Any, array: Any) -> Any:
    shape = 8 * _BYTES // array.dtype.bitwidth, _SUMS // (1 + isinstance(array.dtype, types.Complex))
    pair = types.UniTuple(types.int64, 2)
    return pair(array), lambda context, builder, *_: context.get_constant_generic(builder, pair, shape)


@intrinsic
def multiply_tile(
    typing_context: Any, corner: Any, shape: Any, sign: Any, a: Any, b: Any, keep: Any, c: Any, strides: Any
) -> Any:
    """As `multiply`, for the tile of c with that first row and column. b has a stride for terms and for columns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        (row, column), (m, n, k), (a_stride, along, across, c_stride) = (
            cgutils.unpack_tuple(builder, values[place]) for place in (0, 1, 7)
        )
        a_start, b_start, c_start = (
            context.make_array(signature.args[place])(context, builder, values[place]).data for place in (3, 4, 6)
        )
        vectors, index = _Vectors(context, builder, c.dtype), row.type
        factor = vectors.broadcast(builder.fptrunc(values[2], vectors.real))
        is_kept = builder.fcmp_ordered("!=", values[5], values[5].type(0))
        columns = [builder.add(column, index(j)) for j in range(_SUMS // vectors.parts)]
        are_inside = [builder.icmp_signed("<", j, n) for j in columns]
        # A column past the end repeats the first, and is not stored.
        of_b = [
            builder.gep(b_start, [builder.mul(builder.select(is_inside, j, column), across)])
            for j, is_inside in zip(columns, are_inside, strict=True)
        ]

        def tile(mask: Any) -> None:
            sums = [[cgutils.alloca_once_value(builder, vectors.zero) for _ in range(vectors.parts)] for _ in columns]
            with cgutils.for_range(builder, k) as loop:
                of_a = vectors.load(builder.gep(a_start, [builder.add(row, builder.mul(loop.index, a_stride))]), mask)
                for start, totals in zip(of_b, sums, strict=True):
                    for number, total in enumerate(totals):
                        part = vectors.part(builder.gep(start, [builder.mul(loop.index, along)]), number)
                        builder.store(vectors.add_product(builder.load(total), of_a, part), total)
            for j, is_inside, totals in zip(columns, are_inside, sums, strict=True):
                with builder.if_then(is_inside):
                    target = builder.gep(c_start, [builder.add(row, builder.mul(j, c_stride))])
                    old = builder.select(is_kept, vectors.load(target, mask), vectors.zero)
                    found = vectors.joined([builder.load(total) for total in totals])
                    vectors.store(vectors.add_product(old, factor, found), target, mask)

        rows = builder.sub(m, row)
        with builder.if_else(builder.icmp_signed(">=", rows, index(vectors.lanes // vectors.parts))) as (whole, cut):
            with whole:
                tile(None)
            with cut:
                tile(vectors.mask_of(rows))

    pair, triple, four = (types.UniTuple(types.int64, count) for count in (2, 3, 4))
    return types.void(pair, triple, types.float64, a, b, types.float64, c, four), generate
