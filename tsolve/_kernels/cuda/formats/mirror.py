"""The host's side of mirror.cu."""

from collections.abc import Callable

from torch import Tensor

from ..products.entries import aligned, bundle_for
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, kernel


def scatter_of_changes(last: Tensor, places: Tensor, target: Tensor) -> Callable[[Tensor], None]:
    """The caller keeps the three tensors alive."""
    bundle = bundle_for(last.dtype, len(last))
    function = kernel(Program("mirror", last.dtype, places.dtype, bundle=bundle), "scatter_changes", last.device)
    launch = FlatLaunch(function, 1, len(last) // bundle, len(last), last, places, target)

    def scatter(values: Tensor) -> None:
        values = aligned(values, bundle)
        launch(values.data_ptr())

    return scatter
