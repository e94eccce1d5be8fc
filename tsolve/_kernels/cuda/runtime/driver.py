"""The CUDA driver's library and a device's context."""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_void_p

_KERNEL_EXEC_TIMEOUT = 17


@functools.cache
def library() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    driver.cuMemsetD32Async.argtypes = [c_void_p, ctypes.c_uint, ctypes.c_size_t, c_void_p]
    driver.cuMemcpyDtoHAsync_v2.argtypes = [c_void_p, c_void_p, ctypes.c_size_t, c_void_p]
    driver.cuMemcpyHtoDAsync_v2.argtypes = [c_void_p, c_void_p, ctypes.c_size_t, c_void_p]
    driver.cuStreamSynchronize.argtypes = [c_void_p]
    driver.cuOccupancyMaxActiveBlocksPerMultiprocessor.argtypes = [c_void_p, c_void_p, c_int, ctypes.c_size_t]
    return driver


def check(result: int) -> None:
    if result:
        library().cuGetErrorName(result, byref(name := c_char_p()))
        raise RuntimeError(f"the CUDA driver reported {name.value.decode() if name.value else result}")


@functools.cache
def has_watchdog(device: int) -> bool:
    """Whether the system ends a kernel after some seconds, as it does on a card that drives a display."""
    check(library().cuDeviceGet(byref(ordinal := c_int()), device))
    check(library().cuDeviceGetAttribute(byref(is_set := c_int()), _KERNEL_EXEC_TIMEOUT, ordinal))
    return bool(is_set.value)


class _Context:
    """A device's primary context, which is torch's. A new thread has no current one, and any may have another."""

    def __init__(self, device: int) -> None:
        self._handle, ordinal = c_void_p(), c_int()
        check(library().cuDeviceGet(byref(ordinal), device))
        check(library().cuDevicePrimaryCtxRetain(byref(self._handle), ordinal))

    def adopt(self) -> None:
        """Make it current in a thread that has no context, and leave it so, as torch's first kernel there would."""
        check(library().cuCtxGetCurrent(byref(current := c_void_p())))
        if not current:
            check(library().cuCtxSetCurrent(self._handle))

    def __enter__(self) -> ctypes.CDLL:
        driver = library()
        check(driver.cuCtxPushCurrent_v2(self._handle))
        return driver

    def __exit__(self, *_: object) -> None:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


context_of = functools.cache(_Context)
