"""Arithmetic that reads the same for real and complex numbers of either precision, and for SIMD packs of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from .simd import SimdPack, by_column, element, shaped_like
from .team import Array, inline


def _cast_to(result: Any) -> Callable[..., Any]:
    return lambda context, builder, signature, values: context.cast(builder, values[-1], signature.args[-1], result)


@intrinsic
def wide(typing_context: Any, value: Any) -> Any:
    """The value in double precision."""
    result = shaped_like(types.complex128 if isinstance(element(value), types.Complex) else types.float64, value)
    return result(value), _cast_to(result)


@intrinsic
def narrow(typing_context: Any, array: Any, value: Any) -> Any:
    """The value as an element of the array."""
    return array.dtype(array, value), _cast_to(array.dtype)


@intrinsic
def narrow_real(typing_context: Any, array: Any, value: Any) -> Any:
    """The value as the real part of an element of the array."""
    scalar = element(array.dtype)
    result = shaped_like(getattr(scalar, "underlying_float", scalar), array.dtype)
    return result(array, value), _cast_to(result)


def conjugate(value: Any) -> Any:
    raise NotImplementedError("only for compiled code")


def real_dot(a: Any, b: Any) -> Any:
    """Re(conj(a) · b) in double precision."""
    raise NotImplementedError("only for compiled code")


@overload(conjugate, strict=False)
def _conjugate(value: Any) -> Any:
    if not isinstance(element(value), types.Complex):
        return lambda value: value
    return None if isinstance(value, SimdPack) else lambda value: value.conjugate()


@overload(real_dot, strict=False, jit_options={"fastmath": {"contract", "reassoc"}})
def _real_dot(a: Any, b: Any) -> Any:
    if not isinstance(element(a), types.Complex):
        return lambda a, b: wide(a) * wide(b)
    return None if isinstance(a, SimdPack) else lambda a, b: np.float64(a.real) * b.real + np.float64(a.imag) * b.imag


by_column(conjugate)
by_column(real_dot)


def modulus(value: Any) -> float:
    """In double precision."""
    raise NotImplementedError("only for compiled code")


@overload(modulus, strict=False, jit_options={"forceinline": True})
def _modulus(value: Any) -> Any:
    def of_complex(value: Any) -> float:
        """`abs` guards against overflow and underflow, which makes it ten times as slow."""
        squares = wide(value).real ** 2 + wide(value).imag ** 2
        return math.sqrt(squares) if 1e-290 < squares < 1e290 or value == 0 else abs(wide(value))

    return of_complex if isinstance(value, types.Complex) else lambda value: abs(wide(value))


def epsilon_of(array: Array) -> float:
    raise NotImplementedError("only for compiled code")


@overload(epsilon_of, strict=False)
def _epsilon_of(array: Any) -> Any:
    epsilon = float(np.finfo(element(array.dtype).name).eps)
    return lambda array: epsilon


@inline
def dot(a: Any, b: Any) -> Any:
    """conj(a) · b in double precision."""
    return conjugate(wide(a)) * wide(b)


def quotient(a: Any, b: Any) -> Any:
    """a / b, or zero if b is. Numba's complex division would raise."""
    raise NotImplementedError("only for compiled code")


@overload(quotient, strict=False, jit_options={"error_model": "numpy"})
def _quotient(a: Any, b: Any) -> Any:
    return None if isinstance(a, SimdPack) or isinstance(b, SimdPack) else lambda a, b: a / b if b != 0 else b


by_column(quotient)
