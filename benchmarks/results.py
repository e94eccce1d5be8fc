"""The CSV file: a row for each library in each case, with the machine that it ran on."""

import csv
import math
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ["tsolve", "torch", "numba", "scipy", "cupy-cuda13x", "jax"]
PACKAGES += ["torchsparsegradutils", "torch-sla", "pyamg", "petsc4py"]

TIMES = [f"{phase}{statistic}_ms" for phase in ("forward", "backward") for statistic in ("", "_mean", "_deviation")]
COLUMNS = ["suite", "case", "layout", "index", "dtype", "library", "status", "first_call_ms", *TIMES]
COLUMNS += ["calls", "divided_by", "peak_mb", "error", "remark", "hardware", "threads", "versions"]


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else []
    return names[0] if names else platform.processor() or platform.machine()


def describe_machine(device: str) -> dict[str, str]:
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()}
    versions = {"Python": platform.python_version()}
    versions |= {name: installed[name] for name in PACKAGES if name in installed}
    return {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads": f"{torch.get_num_threads()} threads",
        "versions": "; ".join(f"{name} {version}" for name, version in versions.items()),
    }


class Results:
    """Each row is written at once, so a run that is cut short keeps what it has measured."""

    def __init__(self, path: Path, machine: dict[str, str]) -> None:
        self.path, self._machine = path, machine
        with path.open("x", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerow(COLUMNS)

    def add(self, **row: object) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, float)}
        row |= {name: "" if math.isnan(value) else f"{value:.4g}" for name, value in numbers.items()}
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row | self._machine)
