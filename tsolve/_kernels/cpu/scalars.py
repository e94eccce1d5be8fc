"""Arithmetic that reads the same for real and complex numbers of either precision."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from .team import Array, inline


def wide(value: Any) -> Any:
    """The value in double precision."""
    raise NotImplementedError("only for compiled code")


@overload(wide, strict=False)
def _wide(value: Any) -> Any:
    double = np.complex128 if isinstance(value, types.Complex) else np.float64
    return lambda value: double(value)


def from_parts(like: Array, real: float, imag: float) -> Any:
    """A double-precision number that is complex if the array is."""
    raise NotImplementedError("only for compiled code")


@overload(from_parts, strict=False)
def _from_parts(like: Any, real: Any, imag: Any) -> Any:
    if isinstance(like.dtype, types.Complex):
        return lambda like, real, imag: complex(real, imag)
    return lambda like, real, imag: real


def real_dot(a: Any, b: Any) -> float:
    """Re(conj(a) · b) in double precision."""
    raise NotImplementedError("only for compiled code")


@overload(real_dot, strict=False, jit_options={"fastmath": {"contract", "reassoc"}})
def _real_dot(a: Any, b: Any) -> Any:
    if isinstance(a, types.Complex):
        return lambda a, b: np.float64(a.real) * b.real + np.float64(a.imag) * b.imag
    return lambda a, b: np.float64(a) * b


def epsilon_of(array: Array) -> float:
    raise NotImplementedError("only for compiled code")


@overload(epsilon_of, strict=False)
def _epsilon_of(array: Any) -> Any:
    epsilon = float(np.finfo(array.dtype.name).eps)
    return lambda array: epsilon


@inline
def dot(a: Any, b: Any) -> Any:
    """conj(a) · b in double precision."""
    return wide(a).conjugate() * wide(b)
