"""Every CUDA source compiles, with NVRTC alone. None of this needs a GPU."""

from pathlib import Path

import pytest
import torch
from problems import DTYPES

pytest.importorskip("cuda.bindings", reason="install the cuda extra to compile the CUDA sources")

from tsolve._kernels.cuda.direct.factors import THREADS as FRONTAL
from tsolve._kernels.cuda.runtime import architectures, compiler

EVERY_SOURCE = sorted(path.stem for path in Path(compiler.__file__).parents[1].glob("*/*.cu"))
SOURCES = sorted({*EVERY_SOURCE} - {"single_block", "merged_rows", "equilibrate", "blocks", *FRONTAL})
WITH_COLUMN_BLOCKS = ["cg", "bicgstab", "minres", "products", "wide_products", "entries", "mirror"]
SMALL = compiler.Program("packing", torch.float32, torch.int32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TSOLVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("value", DTYPES)
def test_it_compiles(source, value):
    """Each storage gets a real and a complex dtype, of which one is in single precision."""
    width = 2 if source in WITH_COLUMN_BLOCKS and value.itemsize < 16 else 1
    narrow = compiler.Program(
        source, value, torch.int32, torch.int16, block=3, column_block=width, jacobi=True, streaming=True
    )
    index = torch.int32 if source == "preconditioners" else torch.int64
    wide = compiler.Program(source, value, index, index, balanced=True, one_block=True, threads=512)
    program, capability = (narrow, (9, 0)) if value in (torch.float32, torch.complex128) else (wide, (7, 5))
    assert compiler.machine_code(program, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", ["blocks", "preconditioners"])
@pytest.mark.parametrize(("value", "single"), [(torch.float64, torch.float32), (torch.complex128, torch.complex64)])
def test_multigrid_compiles_in_mixed_precision(source, value, single):
    program = compiler.Program(source, value, torch.int32, scratch=single)
    assert compiler.machine_code(program, (7, 5) if value.is_complex else (9, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", ["cg", "bicgstab", "minres", "gmres"])
@pytest.mark.parametrize("value", [torch.float32, torch.complex128])
@pytest.mark.exhaustive
def test_the_loops_compile_with_sweeps(source, value):
    program = compiler.Program(source, value, torch.int32, balanced=value.is_complex, sweeps=True)
    assert compiler.machine_code(program, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", ["cg_one_sum", "bicgstab", "minres"])
@pytest.mark.parametrize(("value", "held", "capability"), [(torch.float32, 4, (9, 0)), (torch.complex128, 0, (7, 5))])
def test_the_loops_compile_as_resident_ones(source, value, held, capability):
    program = compiler.Program(
        source, value, torch.int32, jacobi=not held, resident=True, held=held, group=2, threads=512
    )
    assert compiler.machine_code(program, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(("source", "threads"), [*FRONTAL.items(), ("frontal_factor", compiler.SMALL_TILE_THREADS)])
@pytest.mark.parametrize(
    ("value", "capability"), [(torch.float64, (9, 0)), (torch.complex128, (8, 0)), (torch.complex64, (7, 5))]
)
def test_the_direct_solver_compiles(source, threads, value, capability):
    program = compiler.Program(source, value, torch.int32, threads=threads)
    assert compiler.machine_code(program, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("value", DTYPES)
def test_the_single_block_solve_compiles(value):
    program = compiler.Program("single_block", value, torch.int64 if value.is_complex else torch.int32, group=2, held=8)
    assert compiler.machine_code(program, (7, 5)).startswith(b"\x7fELF")


@pytest.mark.parametrize("value", DTYPES)
def test_merged_rows_compile(value):
    index = torch.int64 if value.is_complex else torch.int32
    program = compiler.Program(
        "merged_rows", value, index, index, balanced=True, block=4, column_block=16 // value.itemsize
    )
    assert compiler.machine_code(program._replace(group=32), (9, 0)).startswith(b"\x7fELF")
    assert compiler.machine_code(program, (7, 5)).startswith(b"\x7fELF")


@pytest.mark.parametrize("source", ["products", "wide_products", "entries", "mirror"])
@pytest.mark.parametrize("value", [torch.float16, torch.bfloat16])
def test_it_compiles_for_half_precision(source, value):
    assert compiler.machine_code(compiler.Program(source, value, torch.int32, column_block=8), (7, 5)).startswith(
        b"\x7fELF"
    )


def test_the_sweeps_of_equilibration_compile():
    assert compiler.machine_code(compiler.Program("equilibrate", torch.float64, torch.int64), (7, 5)).startswith(
        b"\x7fELF"
    )


def test_the_mirror_compiles_for_int8():
    assert compiler.machine_code(compiler.Program("mirror", torch.int8, torch.int32, column_block=16), (8, 0))


def programs_in(value):
    """One for each source. Among them are a resident, a streamed and a preconditioned loop."""
    plain = compiler.Program("", value, torch.int32)
    special = {
        "equilibrate": {"stored": torch.float64},
        "single_block": {"group": 2, "held": 8},
        "merged_rows": {"balanced": True, "block": 4},
        "cg_one_sum": {"resident": True, "held": 2, "group": 2, "threads": 512},
        "cg": {"sweeps": True, "threads": 768},
        "bicgstab": {"streaming": True, "jacobi": True},
    } | {source: {"threads": threads} for source, threads in FRONTAL.items()}
    return {source: plain._replace(source=source, **special.get(source, {})) for source in EVERY_SOURCE}


@pytest.mark.parametrize("source", EVERY_SOURCE)
@pytest.mark.parametrize(
    ("capability", "value"),
    [((7, 5), torch.float32), ((8, 6), torch.float64), ((12, 0), torch.float64)],
    ids=["sm_75", "sm_86", "sm_120"],
)
def test_it_compiles_for_the_cards_of_workstations(source, capability, value):
    """Double precision has paths for the tensor cores, which differ from sm_80 on."""
    code = compiler.machine_code(programs_in(value)[source], capability)
    is_known = capability in architectures._known()  # sm_120 came with NVRTC 12.8.
    assert code.startswith(b"\x7fELF") if is_known else b".target sm_90" in code


def test_a_card_beyond_nvrtc_gets_ptx_as_the_driver_takes_it():
    code = compiler.machine_code(SMALL, (99, 0))
    assert b".target sm_%d%d" % max(architectures._known()) in code and b".entry pack(" in code
    assert code.index(b"\0") == len(code) - 1


def test_the_cache_is_used_and_a_damaged_file_is_replaced(empty_cache, monkeypatch):
    code = compiler.machine_code(SMALL, (9, 0))
    (stored,) = empty_cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:500])
    assert compiler.machine_code(SMALL, (9, 0)) == code
    monkeypatch.delattr(compiler, "_compile")
    assert compiler.machine_code(SMALL, (9, 0)) == code


def test_a_cached_file_with_a_page_of_zeros_is_replaced(empty_cache):
    code = compiler.machine_code(SMALL, (9, 0))
    (stored,) = empty_cache.iterdir()
    whole = stored.read_bytes()
    stored.write_bytes(whole[:4096] + bytes(4096) + whole[8192:])
    assert compiler.machine_code(SMALL, (9, 0)) == code and stored.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_warns(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="TSOLVE_CACHE_DIR"):
        assert compiler.machine_code(SMALL, (9, 0))


def test_a_compiler_error_carries_the_log():
    with pytest.raises(RuntimeError, match=r"could not compile packing.cu[\s\S]*arch"):
        compiler.machine_code(SMALL, (1, 0))
