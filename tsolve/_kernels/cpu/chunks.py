"""Take the columns of a dense operand in chunks whose sums stay in registers."""

from collections.abc import Callable
from typing import Any

from .simd import chunks
from .team import Array, inline_in_order


def in_chunks(visit: Callable[..., None]) -> Callable[..., None]:
    """Turn visit(zero, column, *arguments), which works on as many columns as `zero` is wide, into
    visit_all(like, first_column, end, arguments)."""
    compiled = inline_in_order(visit)

    def while_they_fit(zero: Any, width: int, first: int, column: int, end: int, arguments: tuple[Any, ...]) -> int:
        """The last chunk may overlap columns that are already done, if that saves two narrower chunks."""
        while end - first >= width and 2 * (end - column) > width:
            compiled(zero, min(column, end - width), *arguments)
            column = min(column + width, end)
        return column

    def visit_all(like: Array, first: int, end: int, arguments: tuple[Any, ...]) -> None:
        zeros, widths = chunks(like)
        column = of_one_width(zeros[0], widths[0], first, first, end, arguments)
        column = of_one_width(zeros[1], widths[1], first, column, end, arguments)
        column = of_one_width(zeros[2], widths[2], first, column, end, arguments)
        column = of_one_width(zeros[3], widths[3], first, column, end, arguments)
        of_one_width(zeros[4], widths[4], first, column, end, arguments)

    of_one_width = inline_in_order(while_they_fit)
    return inline_in_order(visit_all)
