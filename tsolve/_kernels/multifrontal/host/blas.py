"""Products of column-major matrices, each of which starts where an array does and has a stride between its columns.

Large ones go to SciPy's BLAS. The routine's address is an argument, since Numba cannot cache a kernel that has it
built in.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from scipy.linalg.blas import find_best_blas_type

from ..compiling import inline, jit
from ..layout import Array
from .tile import multiply_tile, tile_shape

_PLAIN, _TRANSPOSED = (np.uint8(ord(letter)) for letter in "NT")

# Up to this many multiply-adds, a product is faster without BLAS.
_SMALL = 500_000

at = np.uint64
"""An unsigned index, which spares an access the test for a negative one and lets its loop be vectorised."""


@functools.cache
def gemm_for(dtype: np.dtype[Any]) -> int:
    return get_cython_function_address("scipy.linalg.cython_blas", f"{find_best_blas_type(dtype=dtype)[0]}gemm")


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Pass everything by reference: integers as C's int, and reals in the dtype of the arrays."""
    dtype = next(kind.dtype for kind in arguments if isinstance(kind, types.Array))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(kind, types.Array):
                pointers.append(context.make_array(kind)(context, builder, value).data)
            else:
                passed = kind if kind == types.uint8 else types.intc if isinstance(kind, types.Integer) else dtype
                pointers.append(cgutils.alloca_once_value(builder, context.cast(builder, value, kind, passed)))
        routine = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(values[0], routine.as_pointer()), pointers)

    return types.void(address, arguments), generate


@inline
def multiply_by_tiles(
    shape: tuple[int, int, int], sign: float, a: Array, b: Array, keep: float, c: Array, strides: tuple[int, ...]
) -> None:
    height, width = tile_shape(c)
    for row in range(0, shape[0], height):
        for column in range(0, shape[1], width):
            multiply_tile((row, column), shape, sign, a, b, keep, c, strides)


@jit
def multiply(
    gemm: int,
    shape: tuple[int, int, int],
    sign: float,
    a: Array,
    b: Array,
    is_transposed: bool,
    keep: float,
    c: Array,
    strides: tuple[int, int, int],
) -> None:
    """c = sign · a b + keep · c, with bᵀ for b if it `is_transposed`. `keep` is 0 or 1. c is m × n, and the sums have k
    terms, where (m, n, k) is the shape."""
    (m, n, k), (a_stride, b_stride, c_stride) = shape, strides
    if m > 1 and m * n * k > _SMALL:
        of_b = _TRANSPOSED if is_transposed else _PLAIN
        _call(gemm, (_PLAIN, of_b, m, n, k, sign, a, a_stride, b, b_stride, keep, c, c_stride))
        return
    along, across = (b_stride, np.int64(1)) if is_transposed else (np.int64(1), b_stride)
    if m == 1 and a_stride == c_stride == 1:  # A solve with one column, which reads each entry of b just once.
        for j in range(0 if keep else n):
            c[at(j)] = 0
        for term in range(k if is_transposed else 0):
            factor = c.dtype.type(sign * a[at(term)])
            for j in range(n):
                c[at(j)] += factor * b[at(term * b_stride + j)]
        for j in range(0 if is_transposed else n):
            total = c.dtype.type(0)
            for term in range(k):
                total += a[at(term)] * b[at(j * b_stride + term)]
            c[at(j)] += sign * total
        return
    multiply_by_tiles(shape, sign, a, b, keep, c, (a_stride, along, across, c_stride))
