"""Which architecture to compile for, given a card's compute capability and the NVRTC that is installed."""

import functools
from typing import Any

Capability = tuple[int, int]

# The kernels use the memory model that came with Volta.
_OLDEST = 7, 0

# NVRTC 12 and 13 both know the cards from the first of these to the second. So for those, a process that finds all its
# kernels in the cache need not load the compiler.
_TURING, _HOPPER = (7, 5), (9, 0)


def load_nvrtc() -> Any:
    """The bindings call the NVRTC that torch has loaded, if there is one."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise ImportError(
            "tsolve's CUDA kernels need cuda-bindings and NVRTC. Install tsolve with its extra: pip install '.[cuda]'"
        ) from error
    return nvrtc


@functools.cache
def _known() -> list[Capability]:
    return [divmod(number, 10) for number in load_nvrtc().nvrtcGetSupportedArchs()[1]]


def is_too_old(capability: Capability) -> bool:
    return capability < _OLDEST or (capability < _TURING and capability not in _known())


def architecture_for(capability: Capability) -> str:
    """NVRTC's name for the card's own architecture, or for the nearest one whose code runs on it.

    Machine code ("sm") runs on later cards of the same major version. That of the first minor version is taken, since
    some of the others are for embedded chips only. PTX ("compute") runs on any later card, whose driver translates it.
    """
    major, minor = capability
    if capability <= _HOPPER or capability in _known():
        return f"sm_{major}{minor}"
    if (major, 0) in _known():
        return f"sm_{major}0"
    major, minor = max(known for known in _known() if known < capability)
    return f"compute_{major}{minor}"
