"""Find the type of each kind of elementary operation once.

Numba tries all of an operator's overloads at each use, in each round of its type inference.
"""

import operator
from typing import Any

from numba import types

_ELEMENTARY = {*filter(callable, vars(operator).values()), min, max, bool, len, range, slice}

# The types of these operands say all that matters, whatever their values.
_PLAIN = types.Number, types.Boolean, types.NoneType, types.SliceType, types.Array, types.UniTuple

_signatures: dict[Any, Any] = {}


def _ignores_options(function: Any, signature: Any) -> bool:
    """Numba compiles some operations with their caller's options, and links the version that it typed last. Those must
    be typed at each use, or a kernel could get the `max` of a user's function whose `fastmath` rules out NaN."""
    picks_an_integer = function.typing_key in (min, max) and isinstance(signature.return_type, types.Integer)
    return picks_an_integer or function.get_impl_key(signature) is function.typing_key


class MemoisedTyping:
    """Stands in for Numba's typing context, which is shared with the user's own functions and stays as it is."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        is_elementary = isinstance(function, types.Function) and function.typing_key in _ELEMENTARY
        if keywords or not is_elementary or not all(isinstance(kind, _PLAIN) for kind in arguments):
            return self._context.resolve_function_type(function, arguments, keywords)
        arguments = tuple(map(types.unliteral, arguments))
        if (key := (function, arguments)) in _signatures:
            return _signatures[key]
        signature = self._context.resolve_function_type(function, arguments, keywords)
        if signature is not None and _ignores_options(function, signature):
            _signatures[key] = signature
        return signature

    def resolve_setitem(self, *arguments: Any) -> Any:
        return self.resolve_function_type(self.resolve_value_type(operator.setitem), arguments, {})
