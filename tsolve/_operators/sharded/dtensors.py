"""Between a DTensor and this rank's rows of it."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .shard import Shard


def is_dtensor(operand: Any) -> bool:
    """If its module has not been imported, which takes a second, there cannot be one."""
    return isinstance(operand, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def own_rows(name: str, operand: Any, shard: Shard, axis: int) -> Tensor:
    """`axis` is that of the rows, counted from the end."""
    mesh, placement, axis = operand.device_mesh, operand.placements[0], operand.ndim + axis
    if mesh.ndim != 1 or not placement.is_shard(axis):
        raise ValueError(f"{name} must be a DTensor with placements [Shard({axis})], got {list(operand.placements)}")
    members = dist.get_process_group_ranks(shard.ranks.group or dist.group.WORLD)
    if mesh.mesh.tolist() != members:
        raise ValueError(f"{name} is on the ranks {mesh.mesh.tolist()}, but A is on {members}")
    local: Tensor = operand.to_local()
    if local.shape[axis] != shard.height:
        raise ValueError(
            f"this rank holds {local.shape[axis]} rows of the DTensor {name} and {shard.height} of A. Give each rank "
            f"the rows of A that torch.chunk would, or pass this rank's block of {name} as a plain tensor"
        )
    return local


def like(operand: Any, local: Tensor, shard: Shard, axis: int) -> Tensor:
    """This rank's rows of a result, as a DTensor on the operand's mesh."""
    from torch.distributed import tensor

    shape = list(local.shape)
    shape[axis] = shard.n
    whole, placements = torch.empty(shape, device="meta"), [tensor.Shard(local.ndim + axis)]
    return tensor.DTensor.from_local(local, operand.device_mesh, placements, shape=whole.shape, stride=whole.stride())
