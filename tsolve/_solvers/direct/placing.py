"""Where multifrontal factors are made, by which kernels, and how much memory that takes."""

from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._kernels import has_own_kernels
from ..._kernels.multifrontal.layout import Kind
from .. import memory

if TYPE_CHECKING:
    from ..._kernels.multifrontal.analysis import Analysis

HOST = torch.device("cpu")


class Variant(Enum):
    """The first two are made on the matrix's device if they fit there, and the others on the host."""

    USUAL = auto()
    SINGLE = auto()
    """In single precision. Vectors are in double precision in any case."""
    ON_HOST = auto()
    UNPERTURBED = auto()
    """With no pivot replaced."""


def kernels_on(device: torch.device, variant: Variant = Variant.USUAL) -> Any:
    """Imported on first use, since they load Numba."""
    if not has_own_kernels(device):
        from ..._kernels.multifrontal.portable.factors import PortableFactors

        return PortableFactors
    if device != HOST:
        from ..._kernels.cuda.direct import factors as cuda

        return cuda.SingleDeviceFactors if variant is Variant.SINGLE else cuda.DeviceFactors
    from ..._kernels.multifrontal.host import factors as host

    special = {Variant.SINGLE: host.SingleHostFactors, Variant.UNPERTURBED: host.UnperturbedHostFactors}
    return special.get(variant, host.HostFactors)


def itemsize_for(values: Tensor, variant: Variant = Variant.USUAL) -> int:
    return (4 if variant is Variant.SINGLE else 8) * (1 + values.is_complex())


def bytes_to_factor(analysis: "Analysis", kind: Kind, copies: int, itemsize: int, device: torch.device) -> int:
    """The peak, on that device."""
    working = kernels_on(device).working_entries(analysis, kind, copies)
    return itemsize * (copies * kind.sides * analysis.entries + working) + analysis.bytes_to_lay_out


def place_to_factor(analysis: "Analysis", kind: Kind, copies: int, itemsize: int, device: torch.device) -> torch.device:
    """The matrix's own, or else the host."""
    if device == HOST:
        return HOST
    needed = bytes_to_factor(analysis, kind, copies, itemsize, device)
    return device if memory.is_negligible(needed) or memory.fits(needed, device) else HOST
