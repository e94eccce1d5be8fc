"""How much memory this process can still take, on the host and on a GPU."""

from collections.abc import Iterator
from pathlib import Path

import torch

# For each version of Linux's control groups: the folder, the files of the limit and of the usage, and the field of
# memory.stat that counts the cache which the kernel would drop first.
_UNIFIED = "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"
_LEGACY = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"

# Less than this is not worth the time that asking takes.
_NEGLIGIBLE = 2**26

SHARE = 0.8
"""Of the free memory, that "auto" may plan to use."""

# Of the memory that would be free without them, that the states which wait for a backward pass may take.
_SHARE_OF_WAITING_STATES = 0.5


def _lines(path: Path) -> list[str]:
    """None if this system lacks the file or hides it."""
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _number(path: Path, label: str = "") -> int | None:
    """The first word after a label that starts a line, unless that is a word for "no limit"."""
    words = next((line[len(label) :].split() for line in _lines(path) if line.startswith(label)), None)
    return int(words[0]) if words and words[0].isdigit() else None


def _room_in_groups(root: Path) -> Iterator[int]:
    """The limits of all enclosing groups apply. A container sees its own group as the outermost."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, cache_field = _LEGACY if controllers else _UNIFIED
        group = Path(name.lstrip("/"))
        for folder in (root / mount / enclosing for enclosing in (group, *group.parents)):
            if (limit := _number(folder / limit_file)) is not None:
                yield limit - (_number(folder / usage_file) or 0) + (_number(folder / "memory.stat", cache_field) or 0)


def available_memory(root: Path = Path("/")) -> int:
    """In bytes, without swapping, and within the limits of control groups and `ulimit -v`."""
    import psutil

    room, process = [psutil.virtual_memory().available, *_room_in_groups(root)], psutil.Process()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        room.append(limit - process.memory_info().vms)
    return max(0, min(room))


def require_memory(needed: int, purpose: str, remedy: str) -> None:
    """Linux grants any allocation, and kills the process when the pages are touched. So ask first."""
    if needed > _NEGLIGIBLE and needed > (available := available_memory()):
        raise MemoryError(
            f"{purpose} would take {needed / 1e9:,.2f} GB of the host's memory, and {available / 1e9:,.2f} GB are "
            f"available. {remedy}."
        )


def fits(needed: float, device: torch.device) -> bool:
    """On a GPU, what torch's allocator holds unused counts too, but its account takes longer to draw up."""
    if device.type != "cuda":
        return needed <= available_memory()
    free = torch.cuda.mem_get_info(device)[0]
    return needed <= free or needed <= free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def is_negligible(size: int) -> bool:
    return size <= _NEGLIGIBLE


def beyond_budget(held: int, device: torch.device) -> float:
    """By how many bytes the waiting states exceed their budget. On a GPU they may be in either memory."""
    if is_negligible(held):
        return 0
    free = available_memory()
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = min(free, torch.cuda.mem_get_info(device)[0] + unused)
    return held - _SHARE_OF_WAITING_STATES * (held + free)
