"""The host's side of mirror.cu."""

from collections.abc import Callable

from torch import Tensor

from ..products.entries import aligned, column_block_for
from ..runtime.compiler import Program
from ..runtime.launcher import FlatLaunch, kernel


def scatter_of_changes(last: Tensor, places: Tensor, target: Tensor) -> Callable[[Tensor], None]:
    """The caller keeps the three tensors alive."""
    width = column_block_for(last.dtype, len(last))
    function = kernel(Program("mirror", last.dtype, places.dtype, column_block=width), "scatter_changes", last.device)
    launch = FlatLaunch(function, 1, len(last) // width, len(last), last, places, target)

    def scatter(values: Tensor) -> None:
        values = aligned(values, width)
        launch(values.data_ptr())

    return scatter
