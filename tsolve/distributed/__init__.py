"""Systems whose rows are spread over the processes of a torch.distributed group."""

from .._operators.sharded.matrix import ShardedMatrix
from ._split import split

__all__ = ["ShardedMatrix", "split"]

ShardedMatrix.__module__ = __name__
