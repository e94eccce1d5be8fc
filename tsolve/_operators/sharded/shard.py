"""One rank's rows of a square pattern, as the derivative rules and the solvers see them.

The entries fall into two parts. The *block* is those in the rank's own columns: a square pattern like any other, which
the tuned kernels multiply while the halo is under way. The *coupling* is the few others, from the rows on the block's
rim to the ghosts.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._kernels import plain
from ..._kernels.interface import Counts
from ..._sparse.indices.structure import Structure
from ..._torch.untracked import untracked
from .group import Group
from .halo import Halo


class Part(NamedTuple):
    structure: Structure
    entries: Tensor
    """Where its entries are among those that the user gave."""

    def values_from(self, values: Tensor) -> Tensor:
        return self.structure.by_rows.take(plain(values), self.entries)


class Shard(NamedTuple):
    """Vectors are this rank's rows of them, as (systems, n, columns). Every product is a collective call."""

    block: Part
    coupling: Part
    rim: Tensor
    halo: Halo
    first_row: int
    n: int
    """The rows of all ranks."""
    is_transposed: bool = False

    @classmethod
    def from_rows(cls, rows: Structure, starts: Counts, group: Group) -> "Shard":
        first, end = (int(start) for start in starts[group.rank : group.rank + 2])
        with untracked(rows.rows.device):
            with group.together():
                is_own = (rows.cols >= first) & (rows.cols < end)
                inside, outside = (mask.nonzero().squeeze(1).to(rows.cols.dtype) for mask in (is_own, ~is_own))
                own = rows.rows.index_select(0, inside), rows.cols.index_select(0, inside).sub_(first)
                block = Part(Structure.from_coordinates(*own, (end - first, end - first)), inside)
                rim, from_rim = rows.rows[outside].long().unique(return_inverse=True)
                ghosts, to_ghost = rows.cols[outside].long().unique(return_inverse=True)
                coupling = Part(Structure.from_coordinates(from_rim, to_ghost, (len(rim), len(ghosts))), outside)
            return cls(block, coupling, rim, Halo(group, starts, ghosts), first, int(starts[-1]))

    @property
    def ranks(self) -> Group:
        return self.halo.group

    @property
    def height(self) -> int:
        return self.block.structure.shape[0]

    @property
    def entries(self) -> int:
        return len(self.block.entries) + len(self.coupling.entries)

    def transposed(self) -> "Shard":
        return self._replace(is_transposed=not self.is_transposed)

    def meet(self, call: str, vectors: Tensor) -> None:
        """Autograd and vmap come to a primitive without passing an entry point's checks."""
        with self.ranks.together() as terms:
            terms.update({"the call": call, "the number of systems and columns": (len(vectors), vectors.shape[2])})

    def product(self, values: Tensor, x: Tensor) -> Tensor:
        self.meet("an adjoint product" if self.is_transposed else "a plain product", x)
        block = self.block.structure.transposed() if self.is_transposed else self.block.structure
        inside, outside = self.block.values_from(values), self.coupling.values_from(values)
        return self.around(lambda x: block.product(inside, x), outside, plain(x))

    def around(self, times_block: Callable[[Tensor], Tensor], coupling_values: Tensor, x: Tensor) -> Tensor:
        """The product, given that of the block. That must return a new tensor, and runs while the halo travels."""
        coupling = self.coupling.structure
        if self.is_transposed:
            add_terms = self.halo.give_back(coupling.transposed().product(coupling_values, x[:, self.rim]))
            add_terms(y := times_block(x))
        else:
            ghosts, y = self.halo.fetch(x), times_block(x)
            y[:, self.rim] += coupling.product(coupling_values, ghosts())
        return y

    def sampled_product(self, u: Tensor, v: Tensor) -> Tensor:
        """u vᴴ at this rank's entries. Theirs are the rows of v in a transpose, and the halo is that of u."""
        self.meet("the gradient of the values", u)
        u, v = (plain(v.conj()), plain(u.conj())) if self.is_transposed else (plain(u), plain(v))
        ghosts, inside = self.halo.fetch(v), self.block.structure.sampled_product(u, v)
        outside = self.coupling.structure.sampled_product(u[:, self.rim], ghosts())
        values = u.new_zeros(len(u), self.entries)
        for system, *parts in zip(values, inside, outside, strict=True):  # Only in one dimension is this a plain loop.
            system.index_add_(0, self.block.entries, parts[0]).index_add_(0, self.coupling.entries, parts[1])
        return values

    def both_gradients(self, values: Tensor, x: Tensor, y_bar: Tensor) -> None:
        """Each has an exchange of its own."""

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry in the whole matrix as the user gave it."""
        rows, cols = self.rim.new_empty(2, self.entries)
        (block, inside), (coupling, outside) = self.block, self.coupling
        rows[inside], cols[inside] = block.rows.long(), block.cols.long() + self.first_row
        rows[outside], cols[outside] = self.rim[coupling.rows], self.halo.ghosts[coupling.cols]
        return rows + self.first_row, cols
