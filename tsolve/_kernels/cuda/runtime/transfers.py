"""Small tables to and from the device. `wait` is the only place where tsolve's own kernels make the host wait."""

import itertools
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._torch.internals import outside_transforms
from ...._torch.shortcuts import current_stream
from ...interface import Reals
from .driver import check, context_of
from .graphs import is_capturing, keep_for_replay, outside_capture


class _Staging(threading.local):
    """Each thread's pinned memory. A copy into other memory would make the host wait once for each table."""

    doubles, address = np.empty(0), 0

    def reserve(self, size: int) -> tuple[Reals, int]:
        """That many doubles and their address, which kernels can use too. They serve until the thread's next wait."""
        if size > len(self.doubles):
            with outside_transforms():
                memory = torch.empty(max(512, size), dtype=torch.float64, device="cpu", pin_memory=True)
                self.doubles, self.address = memory.numpy(), memory.data_ptr()
        return self.doubles[:size], self.address


staging = _Staging()


def wait(device: int) -> None:
    with context_of(device) as driver:
        check(driver.cuStreamSynchronize(current_stream(device)))


def read(*tables: Tensor) -> list[Reals]:
    sizes = [table.numel() * table.is_cuda for table in tables]
    if not any(sizes):
        return [table.cpu().numpy() for table in tables]
    device, (doubles, address) = max([table.get_device() for table in tables]), staging.reserve(sum(sizes))
    parts = list(zip(tables, sizes, itertools.accumulate(sizes, initial=0), strict=False))
    try:
        with context_of(device) as driver:
            copy, stream = driver.cuMemcpyDtoHAsync_v2, current_stream(device)
            for table, size, start in parts:
                if size:
                    check(copy(address + 8 * start, table.data_ptr(), 8 * size, stream))
    finally:  # Even after Ctrl-C, the copies must be done before the pinned memory is used again.
        wait(device)
    doubles = doubles.copy()
    return [doubles[at : at + size].reshape(table.shape) if size else table.numpy() for table, size, at in parts]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """The driver stages pageable memory before it returns, so the array may be dropped at once."""
    if not is_capturing(device):
        result = torch.empty_like(source := torch.from_numpy(array).contiguous(), device=device)
        with context_of(device.index) as driver:  # Torch's own copy takes the host twice as long.
            check(
                driver.cuMemcpyHtoDAsync_v2(
                    result.data_ptr(), source.data_ptr(), array.nbytes, current_stream(device.index)
                )
            )
        return result
    with outside_capture(device):
        constant = torch.from_numpy(array).to(device)
    keep_for_replay(constant)
    return constant
