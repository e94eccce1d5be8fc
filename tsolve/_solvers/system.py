"""A linear map and the options to solve it with, which keeps its numerics while the numbers stay the same."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._operators.matrix_free import MatrixFree
from .._operators.ranks import ALONE
from .._operators.sharded.shard import Shard
from .._sparse.indices.structure import Structure
from .numerics import Form, Numerics
from .options import Options


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.stride(), a.is_conj(), a.is_neg()) == (b.data_ptr(), b.stride(), b.is_conj(), b.is_neg())


def _copy(param: Tensor) -> Tensor:
    with torch.inference_mode(False):  # A later solve may want a gradient.
        return param.detach().clone()


class System:
    def __init__(self, form: Form, options: Options, *, reusable: bool, guarded: bool) -> None:
        """
        Args:
            reusable: whether it outlives one solve and that solve's derivatives, as a Solver's does.
            guarded: whether autograd sees to it that the params do not change in place. If not, the numerics
                are made from a copy, and each use compares the copy with the params.
        """
        self.form, self.options, self.reusable, self._guarded = form, options, reusable, guarded
        self._library = options.library(matrix_free=isinstance(form, MatrixFree))
        self.ranks = form.ranks if isinstance(form, Shard) else ALONE
        if self._library is not None and isinstance(form, Structure):
            self._library.workplace(form.rows.device)
        self._numerics: Numerics | None = None

    def numerics(self, params: Sequence[Tensor], systems: int) -> Numerics:
        kept = self._numerics
        is_stale = kept is None or not all(map(self._unchanged, kept.params, params))
        if (is_stale if self.ranks is ALONE else self.ranks.anywhere(is_stale)) or kept is None:
            self._numerics = kept = None  # Free the old before making the new.
            held = [param.detach() if self._guarded else _copy(param) for param in params]
            self._numerics = kept = Numerics(self.form, held, self.options, self._library, systems)
        return kept

    def release(self) -> None:
        """Free the numerics of a single solve. They would be made again if they were needed after all."""
        if not self.reusable:
            self._numerics = None

    def _unchanged(self, old: Tensor, new: Tensor) -> bool:
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        return (self._guarded and _same_memory(old, new)) or torch.equal(old, new)
