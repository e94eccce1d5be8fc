"""CUDA C++ to machine code by NVRTC, with a cache on disk. It needs no GPU, toolkit or host compiler."""

import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from ... import interface
from ...multifrontal import layout
from .architectures import Capability, architecture_for, load_nvrtc

_FOLDER = Path(__file__).parents[1]

_C_TYPES = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "int64",
}

MAX_THREADS, FLAT_THREADS, SINGLE_BLOCK_THREADS = 1024, 256, 512

# The bytes that one column of a sum over a team may take.
MAX_SUM_BYTES = 48

# The blocks of a resident loop all poll each other's sums. Several copies spread the readers, who delay the writers.
MAX_RESIDENT_BLOCKS, COPIES_OF_SUMS = 256, 4

# Entries that a lane waits on together in substitution.
ENTRIES_AT_ONCE = 4

# In a front: the sides of a tile, and the pivots whose update of the later ones is one product.
LARGE_TILE, SMALL_TILE, SMALL_TILE_THREADS, UPDATED_TOGETHER = 64, 32, 64, 256

# The pivots that one block solves for, and the most rows under those that it takes too.
SOLVED_TOGETHER, TALL_FRONT = 128, 256

_STATE = "TOLERANCE", "BUDGET", "ITERATIONS", "STATUS", "ESTIMATE", "FIRST_SQUARES", "CARRIED", "STATE_WIDTH"
_NORMS = "LEAST_NORM", "UNIT", "WEIGHTED_B_NORM", "R_UNIT", "ALL_NORMS", "EVEN_SPREAD", "SUSPECT_GROWTH"
_OF_REFINEMENT = *_NORMS, "RESIDUAL", "FLOOR_IN_EPSILONS", "DEEPEST_AIM_IN_EPSILONS", "PATIENCE", "MANY_STEPS"
_OF_PIVOTS = "PIVOT_BLOCK", "PIVOT_THRESHOLD", "ZERO_PIVOT", "ZERO_PIVOT_IF_DEFINITE", "PERTURBED_PIVOT"
_OF_LOOPS = "STAGNATION", "ABSENT", "GIVEN", "RESULT", "SUMS_WIDTH", "MOST_PASSES", "SHORTEST_VECTOR"
_OF_SCALING = "LARGEST_NORM", "LARGEST_SKEW", "BALANCE_TOLERANCE", "MOST_SWEEPS", "PROGRESS_OF_A_SWEEP"
_CONSTANTS = (
    {name: getattr(interface, name) for name in (*_STATE, "MAX_EXPONENT", "UNIT_PIVOT", *_OF_LOOPS, *_OF_REFINEMENT)}
    | {name: getattr(interface, name) for name in _OF_SCALING}
    | {member.name: int(member) for member in (*interface.Status, *interface.Pass)}
    | {"MAX_SUM_BYTES": MAX_SUM_BYTES, "FLAT_THREADS": FLAT_THREADS, "ENTRIES_AT_ONCE": ENTRIES_AT_ONCE}
    | {"SINGLE_BLOCK_THREADS": SINGLE_BLOCK_THREADS}
    | {name: getattr(layout, name) for name in _OF_PIVOTS}
    | {"LARGE_TILE": LARGE_TILE, "SMALL_TILE": SMALL_TILE, "SMALL_TILE_THREADS": SMALL_TILE_THREADS}
    | {"UPDATED_TOGETHER": UPDATED_TOGETHER, "SOLVED_TOGETHER": SOLVED_TOGETHER, "TALL_FRONT": TALL_FRONT}
    | {"MAX_RESIDENT_BLOCKS": MAX_RESIDENT_BLOCKS, "COPIES_OF_SUMS": COPIES_OF_SUMS}
)

_DIGEST_BYTES = hashlib.sha256().digest_size


class Program(NamedTuple):
    """A source file with the choices that it is compiled for. Each is a macro there, in capitals."""

    source: str
    stored: torch.dtype
    index_type: torch.dtype
    offset: torch.dtype = torch.int32
    balanced: bool = False
    """Whether the storage is load-balanced CSR, and not sliced ELL."""
    block: int = 1
    column_block: int = 1
    group: int = 8
    """The lanes that share a row, or in a resident loop the rows that a thread processes at once."""
    jacobi: bool = False
    sweeps: bool = False
    scratch: torch.dtype | None = None
    """Of the sweeps' vectors and matrices, if it is not `stored`."""
    streaming: bool = False
    resident: bool = False
    """Whether a Krylov loop keeps its vectors in shared memory ("on the chip")."""
    held: int = 0
    """How much of a row stays in registers: pairs of entries in a resident loop, entries in single_block.cu."""
    one_block: bool = False
    threads: int = MAX_THREADS
    blocks_at_once: int = 1
    """On one multiprocessor. The compiler limits the registers to make it so."""

    def definitions(self) -> list[str]:
        choices = {name.upper(): value for name, value in self._asdict().items() if name != "source"}
        choices["SCRATCH"] = self.scratch or self.stored
        macros = {name: _C_TYPES[v] if isinstance(v, torch.dtype) else int(v) for name, v in choices.items()}
        return [f"-D{name}={value}" for name, value in (macros | _CONSTANTS).items()]


def cache_folder() -> Path:
    if chosen := os.environ.get("TSOLVE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tsolve"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    """A source includes a header by its file name alone, whatever folder it is in."""
    return {path.name.encode(): path.read_bytes() for path in sorted(_FOLDER.glob("*/*.cuh"))}


def machine_code(program: Program, capability: Capability) -> bytes:
    """Or PTX, for a card that is much newer than NVRTC. The driver loads both in the same way."""
    source = next(_FOLDER.glob(f"*/{program.source}.cu")).read_bytes()
    architecture = architecture_for(capability)
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", *program.definitions()]
    key = repr((source, _headers(), options, torch.version.cuda)).encode()
    path = cache_folder() / f"{program.source}-{hashlib.sha256(key).hexdigest()[:32]}.cubin"
    if (cached := _load(path)) is not None:
        return cached
    code = _compile(program.source, source, options, "CUBIN" if architecture.startswith("sm") else "PTX")
    _store(path, code)
    return code


def _compile(name: str, source: bytes, options: list[str], output: str) -> bytes:
    nvrtc, headers = load_nvrtc(), _headers()
    _, unit = nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), len(headers), [*headers.values()], [*headers])
    try:
        (result,) = nvrtc.nvrtcCompileProgram(unit, len(options), [option.encode() for option in options])
        if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(unit)[1])
            nvrtc.nvrtcGetProgramLog(unit, log)
            raise RuntimeError(f"NVRTC could not compile {name}.cu ({result.name}):\n{log.decode(errors='replace')}")
        code = bytearray(getattr(nvrtc, f"nvrtcGet{output}Size")(unit)[1])
        getattr(nvrtc, f"nvrtcGet{output}")(unit, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _load(path: Path) -> bytes | None:
    """The driver would crash on a damaged file, so each ends with its own checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[:-_DIGEST_BYTES]
    return code if hashlib.sha256(code).digest() == stored[-_DIGEST_BYTES:] else None


def _store(path: Path, code: bytes) -> None:
    """Written beside its place and then renamed, so that processes which start together never see half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(code + hashlib.sha256(code).digest())
        os.replace(file.name, path)
    except OSError as error:
        warnings.warn(
            f"tsolve cannot keep compiled kernels in {path.parent} ({error.strerror}), so each process will compile "
            "them again. Set TSOLVE_CACHE_DIR to a folder that it can write to.",
            stacklevel=1,
        )
