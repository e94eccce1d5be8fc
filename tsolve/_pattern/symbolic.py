"""Where the entries of a result are. Each operation takes its operands' structures and then its settings.

Values play no part, so an entry that cancels keeps its place.
"""

import math
from collections.abc import Callable

import torch

from .members import Coordinates, join, split
from .structure import Structure

Operation = Callable[..., Coordinates]


def broadcast(operand: Structure, *sizes: int) -> Coordinates:
    """`sizes` is the operand's batch, padded with ones, and then the result's whole shape."""
    rank = len(sizes) // 2 - 1
    own, batch, (height, width) = sizes[:rank], sizes[rank:-2], sizes[-2:]
    copied = [axis for axis in range(rank) if own[axis] == 1]
    places = torch.arange(math.prod(batch), device=operand.rows.device).view(batch)
    places = places.movedim(copied, list(range(len(copied))))
    places = places.reshape(math.prod(batch[axis] for axis in copied), math.prod(own))
    member, rows, cols = split(operand.rows, operand.cols, height, width)
    copies = len(places)
    return join(places[:, member].flatten(), rows.repeat(copies), cols.repeat(copies), math.prod(batch), height, width)
