"""The indices of the weights that a mask keeps."""

from functools import cached_property

import torch
from torch import Tensor

from .._sparse.indices.structure import Structure
from .._torch.untracked import untracked
from ._masks import unpacked


def narrowed(places: Tensor, size: int) -> Tensor:
    return places.int() if size < 2**31 else places


class MaskEntries:
    """A mask's indices in the forms that the paths need, each built on first use. It lives as long as its Weight."""

    def __init__(self, bits: Tensor, inputs: int) -> None:
        self.bits, self.shape = bits, (len(bits), inputs)

    def mask(self) -> Tensor:
        return unpacked(self.bits, self.shape[1])

    @cached_property
    def places(self) -> Tensor:
        """In the flattened dense weight."""
        with untracked(self.bits.device):
            return narrowed(self.mask().flatten().nonzero().squeeze(1), self.shape[0] * self.shape[1])

    @cached_property
    def structure(self) -> Structure:
        with untracked(self.bits.device):
            rows, cols = torch.nonzero(self.mask(), as_tuple=True)
            return Structure.from_coordinates(rows, cols, self.shape)

    def keep_only(self, *, places: bool, structure: bool) -> None:
        for name, is_needed in (("places", places), ("structure", structure)):
            if not is_needed:
                vars(self).pop(name, None)
