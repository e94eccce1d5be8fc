"""The private interfaces of torch that tsolve cannot do without, under the names that the rest of the package uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

outside_transforms = torch._C._DisableFuncTorch
"""A context in which the transforms of torch.func, such as grad and vmap, see no operation."""

outside_dispatch_modes = _disable_current_modes
"""A context in which no TorchDispatchMode sees an operation."""

is_transforming = torch._C._are_functorch_transforms_active
is_wrapped = _functorch.is_functorch_wrapped_tensor
is_vmapped = _functorch.is_batchedtensor
unwrapped = _functorch.get_unwrapped


def bare(tensor: Tensor) -> Tensor:
    """Without the wrappers of torch.func: valid at every level of a transform, and under vmap the whole batch."""
    while is_wrapped(tensor):
        tensor = unwrapped(tensor)
    return tensor


def is_mapped(tensor: Tensor) -> bool:
    """Whether vmap maps over it, beneath any other transforms."""
    while is_wrapped(tensor) and not is_vmapped(tensor):
        tensor = unwrapped(tensor)
    return is_vmapped(tensor)


def version(tensor: Tensor) -> int:
    """How often it was modified in place. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version


def coo_indices(matrix: Tensor) -> Tensor:
    """The public accessors refuse a COO tensor that is not coalesced."""
    return matrix._indices()


def coo_values(matrix: Tensor) -> Tensor:
    return matrix._values()


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def assume(condition: bool) -> None:
    """Tell torch.compile a fact about a size that is known only when the graph runs."""
    torch._check(condition)


def openmp_library() -> str:
    """The path of a shared library that has loaded torch's OpenMP runtime."""
    return str(torch._C.__file__)


@contextmanager
def as_if_eager() -> Iterator[None]:
    """A custom operator's body runs with the upper layers of torch's dispatcher switched off. Without them autograd
    records nothing, and a lazy conjugation is silently ignored. This switches them back on."""
    with ExitStack() as guards:
        for key in ("Conjugate", "Negative", "ZeroTensor"):
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, key), False))
        with torch.inference_mode(False), torch.no_grad():
            yield
