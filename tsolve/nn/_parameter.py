"""The public SparseParameter."""

import weakref
from typing import Any

import torch
from torch import nn

from .._sparse.matrix import SparseMatrix, as_sparse
from .._sparse.operands import is_dense
from .._sparse.pattern import Pattern
from ._resizing import resized

_KEYS = "values", "rows", "cols", "members", "shape"

_given_out: "weakref.WeakSet[SparseMatrix]" = weakref.WeakSet()
"""The matrices that share a module's values, and so must not see those of another pattern."""


class SparseParameter(nn.Module):
    """A sparse matrix whose values are trained. A module that holds one also moves and saves it.

    Its `state_dict` has the plain tensors `values`, `rows`, `cols` and `shape`, and `members` for a batch of different
    patterns. Loading one replaces the pattern along with the values. It may have other entries, but not another shape.

    Args:
        A: the first value, as anything that `as_sparse` takes. Its values are copied.

    Attributes:
        values: an ordinary dense parameter, in the order of the pattern's entries.
    """

    values: nn.Parameter

    def __init__(self, A: Any) -> None:
        super().__init__()
        A = as_sparse(A)
        self.values = nn.Parameter(A.values.detach().clone(memory_format=torch.contiguous_format))
        # The indices are not buffers, which averaging, `Module.type` and `to_empty` would overwrite.
        self._pattern = A.pattern

    @property
    def matrix(self) -> SparseMatrix:
        """The matrix with the current values, which it does not copy."""
        values, pattern = self.values, self._pattern
        # `torch.func.functional_call` replaces the values without moving the module, and sets the rest of a whole
        # state as plain attributes.
        if "rows" in (given := vars(self)):
            pattern = Pattern._recognised(given["rows"], given["cols"], given["shape"].tolist(), given.get("members"))
        matrix = SparseMatrix(pattern if pattern.device == values.device else pattern.to(values.device), values)
        if not torch.compiler.is_compiling():
            _given_out.add(matrix)
        return matrix

    def _move_pattern(self) -> None:
        if not self.values.is_meta:  # The meta device would lose the indices.
            self._pattern = self._pattern.to(self.values.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._move_pattern()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        pattern = self._pattern
        shape = torch.tensor(pattern.shape, device=pattern.device)
        indices = {"rows": pattern.rows, "cols": pattern.cols, "members": pattern.members, "shape": shape}
        destination.update({prefix + name: tensor for name, tensor in indices.items() if tensor is not None})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        """Nothing is changed unless the stored values fit the stored pattern."""
        stored, errors = {name: state[prefix + name] for name in _KEYS if prefix + name in state}, args[-1]
        if stored:
            try:
                pattern = self._stored_pattern(stored)
            except (TypeError, ValueError) as error:
                errors.append(f"the sparse matrix {prefix}values cannot be loaded: {error}.")
                return
            if not pattern._equals(self._pattern):  # An equal one stays, with its analysis.
                for matrix in [matrix for matrix in _given_out if matrix.values is self.values]:
                    matrix._values = self.values.detach().clone()
                self._pattern = pattern
            if stored["values"].shape != self.values.shape:
                self.values = resized(self.values, stored["values"].shape, metadata)
        indices = {prefix + name for name in _KEYS[1:]}
        super()._load_from_state_dict({k: v for k, v in state.items() if k not in indices}, prefix, metadata, *args)
        self._move_pattern()

    def _stored_pattern(self, stored: dict[str, Any]) -> Pattern:
        for name in ("values", "rows", "cols", "shape"):
            if not is_dense(stored.get(name)):
                raise ValueError(f"its {name} must be there too, as a dense tensor")
        values, rows, cols, shape = stored["values"], stored["rows"], stored["cols"], stored["shape"].tolist()
        pattern = Pattern(rows, cols, shape, stored.get("members")).to(self._pattern.device)
        if values.shape[-1:] != (pattern.nnz,):
            raise ValueError(f"its pattern has {pattern.nnz} entries, but the values have shape {tuple(values.shape)}")
        if (whole := (*values.shape[:-1], *pattern.shape)) != self._shape:
            raise ValueError(f"it has shape {whole}, but this one has shape {self._shape}")
        return pattern

    @property
    def _shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], *self._pattern.shape

    def extra_repr(self) -> str:
        return f"shape={self._shape}, nnz={self._pattern.nnz}"
