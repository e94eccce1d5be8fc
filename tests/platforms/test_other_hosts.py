"""Windows and old releases of torch, as far as this machine can play them."""

import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from test_runtime import run_python
from torch import compile as real_compile
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import tsolve
from tsolve._torch import autograd

AS_WINDOWS = """
    import ctypes.util, mmap, os, psutil
    from tsolve._solvers import memory
    from tsolve._torch import internals

    del os.fork, os.register_at_fork, mmap.MADV_HUGEPAGE, psutil.Process.rlimit
    memory.available_memory.__defaults__ = (memory.Path("/a folder without proc and sys"),)
    internals.openmp_library = lambda: ctypes.util.find_library("m")  # It has none of OpenMP's entry points.
    torch.set_num_threads(2)

    from tsolve._kernels.cpu.openmp import available_threads
    A = tsolve.gallery.poisson((90, 90))
    b = torch.ones(8100, dtype=A.dtype)
    residuals = [(A @ tsolve.solve(A, b, method=method) - b).norm() / b.norm() for method in ("cg", "direct")]
    print(available_threads(), bool(max(residuals) <= 1e-8))

    scarce = psutil.virtual_memory()._replace(available=10**7)
    psutil.virtual_memory = lambda: scarce
    try:
        tsolve.solve(A.with_values(A.values.repeat(200, 1)), b, method="direct")
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="removes what only Linux has")
def test_as_on_windows_one_thread_solves_and_the_memory_guard_works():
    solved, refusal = run_python(AS_WINDOWS).splitlines()
    assert solved == "1 True" and "and 0.01 GB are available" in refusal


@pytest.fixture
def old_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, type(torch.__version__)("2.10.0+cu128")))
    monkeypatch.delitem(sys.modules, "tsolve._torch.dynamo", raising=False)
    monkeypatch.delattr(tsolve._torch, "dynamo", raising=False)
    torch.compiler.reset()


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("operation", [tsolve.solve, tsolve.matmul, tsolve.lstsq])
def test_an_old_torch_says_that_it_cannot_compile(operation, fullgraph, old_torch):
    A, b = tsolve.gallery.poisson((3, 3)), torch.ones(9, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"needs torch 2\.11 or later.*torch\.compiler\.disable"):
        real_compile(lambda b: operation(A, b), fullgraph=fullgraph, backend="aot_eager")(b)


def test_an_old_torch_compiles_around_a_solve(old_torch):
    A, b = tsolve.gallery.poisson((3, 3)), torch.rand(9, dtype=torch.float64, requires_grad=True)
    solve = torch.compiler.disable(lambda b: tsolve.solve(A, b, rtol=1e-12))
    found = real_compile(lambda b: solve(2 * b).sin().sum(), backend="aot_eager")(b)
    expected = torch.linalg.solve(A.to_dense(), 2 * b).sin().sum()
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, b)) for loss in (found, expected)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_an_old_torch_finds_both_passes_of_a_checkpoint(reentrant, monkeypatch):
    monkeypatch.setattr(autograd, "saved_tensors_hooks", None)
    found = []

    def step(x):
        found.append(autograd.is_checkpointed())
        return x.sin()

    checkpoint(step, step(torch.ones(2, requires_grad=True)), use_reentrant=reentrant).sum().backward()
    assert found == [False, not reentrant, not reentrant]
    checkpoint_sequential([step, step], 2, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert found[3:] == [not reentrant, False, not reentrant], "the last segment is not checkpointed"


@pytest.mark.parametrize(
    "installed",
    [
        {"torch": "2.6.0+cu124"},
        {"torch": "2.10.0+cu128", "cuda-bindings": "12.9.4"},
        {"torch": "2.11.0+cu130", "cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"},
    ],
    ids=lambda installed: installed["torch"],
)
def test_no_extra_makes_pip_replace_torch_or_what_it_pins(installed):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    wanted = [each for lines in lists for each in map(Requirement, lines) if each.name in installed]
    assert {each.name for each in wanted} == set(installed)
    assert all(installed[each.name] in each.specifier for each in wanted)
