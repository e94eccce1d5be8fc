"""The ranks of a process group. Every call of torch.distributed is here, and ends within the group's timeout."""

import builtins
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..._kernels import resolved
from ..._torch.internals import outside_transforms
from ..ranks import Ranks, Terms


def _account_of(error: Exception, rank: int) -> str:
    """The nearest built-in class, so that the same `except` clause catches it on every rank."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return f"{kind.__name__} rank {rank}: {error}"


class Group(Ranks):
    def __init__(self, group: "dist.ProcessGroup | None", device: object) -> None:
        """`device` is that of the matrix. It counts only if it is torch's, since the matrix is not yet checked."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group() first, and start the script with torchrun")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, or None for the world, got {group!r}")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if "cpu" in self._backends:
            self.device = torch.device("cpu")
            """Through which numbers on the host travel. It must not depend on anything that could be wrong."""
        else:
            self.device = device if isinstance(device, torch.device) and device.type == "cuda" else torch.device("cuda")

    def check_carries(self, device: torch.device) -> None:
        backend = self._backends.get(device.type)
        if backend is None or (backend == "gloo" and device.type != "cpu"):
            raise ValueError(
                f"the matrix is on {device}, which a group on {dist.get_backend(self.group)!r} cannot send: "
                "use 'gloo' for CPU tensors, 'nccl' for CUDA tensors, or 'cpu:gloo,cuda:nccl' for both"
            )

    def total(self, terms: Tensor) -> Tensor:
        terms = resolved(terms)
        dist.all_reduce(terms, group=self.group)
        return terms

    def count(self, numbers: ArrayLike) -> NDArray[Any]:
        terms = np.array(numbers, np.result_type(np.asarray(numbers), np.int64), order="C")
        with outside_transforms():
            return self.total(torch.from_numpy(terms).to(self.device)).cpu().numpy()

    def listed(self, own: ArrayLike) -> NDArray[Any]:
        """`gathered`, for numbers on the host."""
        table = np.zeros((self.size, *np.shape(own)), np.asarray(own).dtype)
        table[self.rank] = own
        return self.count(table)

    def first(self, text: str | None) -> str | None:
        own = np.frombuffer((text or "").encode(errors="replace"), np.uint8)
        lengths = self.listed(len(own))
        if not lengths.any():
            return None
        speaker = int(np.flatnonzero(lengths)[0])
        codes = self.count(own if self.rank == speaker else np.zeros(lengths[speaker], np.uint8))
        return codes.astype(np.uint8).tobytes().decode()

    @contextmanager
    def together(self) -> Iterator[Terms]:
        terms: Terms = {}
        try:
            yield terms
        except Exception as error:
            self.listed(-1)
            self.first(_account_of(error, self.rank))
            raise
        own = {name: str(value) for name, value in terms.items()}
        digests = self.listed(zlib.crc32(json.dumps(own).encode()))
        if (digests < 0).any():
            kind, message = str(self.first(None)).split(" ", 1)
            raise getattr(builtins, kind)(message)
        if (digests != digests[0]).any():
            raise ValueError(self._disagreement(own))

    def _disagreement(self, own: dict[str, str]) -> str | None:
        first = json.loads(str(self.first(json.dumps(own))))
        name = next((name for name in first | own if first.get(name) != own.get(name)), "")
        values = f"{first.get(name)} on rank 0 and {own.get(name)} on rank {self.rank}"
        return self.first(name and f"{name} must be the same on all ranks, but is {values}")

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start to send contiguous tensors to some ranks, and to fill others. Returns the call that waits for it."""
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=peer)
            for operation, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for request in requests:
                request.wait()

        return wait
