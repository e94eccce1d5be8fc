"""A[key]. Each entry of the result is the matrix at some position, so the values and their derivatives are those of
`resample.py`. `keys.py` reads the key, and `indices/subscripts.py` finds the positions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.compile import eagerly, later
from . import keys
from .algebra import Stored, coalesce, spread, values_at
from .indices import subscripts
from .pattern import Pattern


def index(a: Stored, key: Any) -> Stored | Tensor:
    """A matrix if the result's last two dimensions do not come from the batch, and otherwise a dense tensor."""
    if torch.compiler.is_compiling():
        from .._torch.dynamo import may_break_graph

        if may_break_graph():  # It would break further in, where Dynamo compiles each small function by itself.
            return eagerly(index, a, key)
    shape = a.shape()
    terms = keys.read(key, shape, a.values.device)
    last_terms = keys.layout(terms, shape).last_terms
    is_matrix = len(last_terms) >= 2 and min(last_terms[-2:]) >= _terms_for(len(shape) - 2, terms)

    # Dimensions that only the values have are indexed there, unless the key mixes them with those of the pattern.
    cut = _terms_for(a.values.ndim - 1, terms)
    of_values = [at < cut for at in last_terms]
    is_shared = _any_advanced(terms[:cut]) and _any_advanced(terms[cut:])
    if is_shared or of_values != sorted(of_values, reverse=True):
        a = spread(a, shape[:-2])
    elif cut:
        a, terms = Stored(a.pattern, a.values[(*terms[:cut], ...)]), terms[cut:]
    return _submatrix(a, terms) if is_matrix else _elements(a, terms)


def _terms_for(axes: int, terms: Sequence[keys.Term]) -> int:
    """How many of the terms it takes to index the first axes."""
    return [0, *[at + 1 for at, term in enumerate(terms) if keys.has_axis(term)]][axes]


def _any_advanced(terms: Sequence[keys.Term]) -> bool:
    return any(keys.is_advanced(term) for term in terms)


def _subscript(pattern: Pattern, terms: Sequence[keys.Term]) -> tuple[Any, tuple[int, ...]]:
    """The Subscript, or the expression that makes it when a compiled graph runs, and the result's shape."""
    source = *pattern._batch, *pattern._shape
    shape, axes, _ = keys.layout(terms, source)
    if torch.compiler.is_compiling():
        return later(subscripts.Subscript, source, shape, axes), shape
    return subscripts.Subscript(source, shape, axes), shape


def _submatrix(a: Stored, terms: Sequence[keys.Term]) -> Stored:
    added = len(terms) - len(a.pattern.shape)
    if all(term is None if at < added else keys.is_whole(term) for at, term in enumerate(terms)):
        return Stored(a.pattern, a.values[(..., *terms[:added], slice(None))])
    subscript, shape = _subscript(a.pattern, terms)
    pattern = Pattern._derived(subscripts.selected, [a.pattern], shape, [subscript])
    origins = Pattern._derived(subscripts.origins, [pattern], a.pattern.shape, [subscript], pattern.nnz)
    return Stored(pattern, values_at(origins, a))


def _elements(a: Stored, terms: Sequence[keys.Term]) -> Tensor:
    # If the positions were just those of the entries, `values_at` would leave duplicates as they are.
    a = coalesce(a)
    subscript, shape = _subscript(a.pattern, terms)
    origins = Pattern._derived(subscripts.every_origin, [a.pattern], a.pattern.shape, [subscript], math.prod(shape))
    values = values_at(origins, a)
    return (values.clone() if values is a.values else values).reshape((*values.shape[:-1], *shape))
