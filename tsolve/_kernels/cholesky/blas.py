"""SciPy's BLAS and LAPACK, on contiguous row-major matrices that start where an array does.

The routines' addresses are arguments, since Numba cannot cache a kernel that has them built in. Fortran sees each
matrix transposed, so sides, triangles and the order of products are swapped here.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from .compiling import Array, inline

Routines = tuple[int, ...]

_GEMM, _TRSM, _POTRF = range(3)

# NumPy's integers, because Numba would compile a function again for each literal that it is called with.
PLAIN, ADJOINT, _UPPER, _NOT_UNIT, FROM_LEFT, FROM_RIGHT = (np.uint8(ord(letter)) for letter in "NCUNRL")


@functools.cache
def routines_for(dtype: np.dtype[Any]) -> Routines:
    prefix, names = "z" if dtype.kind == "c" else "d", (("blas", "gemm"), ("blas", "trsm"), ("lapack", "potrf"))
    return tuple(get_cython_function_address(f"scipy.linalg.cython_{module}", prefix + name) for module, name in names)


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Pass everything by reference: integers as C's int, and reals in the dtype of the arrays. Returns what the last
    argument then holds if it is an integer, as LAPACK's status is."""
    dtype = next(kind.dtype for kind in arguments if isinstance(kind, types.Array))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(kind, types.Array):
                pointers.append(context.make_array(kind)(context, builder, value).data)
            else:
                passed = kind if kind == types.uint8 else types.intc if isinstance(kind, types.Integer) else dtype
                pointers.append(cgutils.alloca_once_value(builder, context.cast(builder, value, kind, passed)))
        routine = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(values[0], routine.as_pointer()), pointers)
        return builder.load(pointers[-1])

    return types.intc(address, arguments), generate


@inline
def multiply(
    blas: Routines,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: Array,
    of_a: Any,
    b: Array,
    of_b: Any,
    beta: float,
    c: Array,
) -> None:
    """c = α of_a(a) of_b(b) + β c, where c is m × n and the sums have k terms."""
    a_width, b_width = k if of_a == PLAIN else m, n if of_b == PLAIN else k
    _call(blas[_GEMM], (of_b, of_a, n, m, k, alpha, b, b_width, a, a_width, beta, c, n))


@inline
def divide(blas: Routines, m: int, n: int, b: Array, side: Any, lower: Array, of_lower: Any) -> None:
    """Multiply the m × n matrix b from one side by the inverse of of_lower(lower)."""
    _call(blas[_TRSM], (side, _UPPER, of_lower, _NOT_UNIT, n, m, 1.0, lower, m if side == FROM_LEFT else n, b, n))


@inline
def cholesky(blas: Routines, n: int, a: Array) -> bool:
    """Overwrite a's lower triangle with its factor, and say whether every pivot was positive."""
    return _call(blas[_POTRF], (_UPPER, n, a, n, 0)) == 0
