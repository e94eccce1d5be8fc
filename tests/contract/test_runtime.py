"""Threads, streams, forks, Ctrl-C, memory and imports."""

import ctypes
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from problems import METHODS, poisson, random_like, relative_residual, sparse, suited_to

import tsolve
from tsolve._kernels.cuda.runtime import driver
from tsolve._solvers.direct.factors import Factors
from tsolve._torch import handles

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")


def start_python(code, **environment):
    environment = {**os.environ, "PYTHONPATH": str(Path(tsolve.__file__).parents[1]), **environment}
    command = [sys.executable, "-c", "import torch, tsolve\n" + textwrap.dedent(code)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run_python(code, **environment):
    with start_python(code, **environment) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0
    return output.strip()


def solution_and_gradient(A, b, method):
    values = A.values.detach().requires_grad_()
    x = tsolve.solve(A.with_values(values), b, method=method)
    return torch.cat((x.detach(), torch.autograd.grad(x, values, b)[0]))


@pytest.mark.parametrize("method", METHODS)
def test_python_threads_get_the_bits_of_a_lone_solve(method, device, two_threads):
    source = sparse(poisson(80, shift=1.0), device=device)
    # A pattern of its own, so that the threads also race to analyse it.
    A = tsolve.SparseMatrix(tsolve.Pattern(source.pattern.rows, source.pattern.cols, source.shape), source.values)
    sides = list(random_like(A, 8, A.shape[0]))
    with ThreadPoolExecutor(4, initializer=torch.get_num_threads) as pool:
        results = list(pool.map(lambda b: solution_and_gradient(A, b, method), sides))
    assert all(
        torch.equal(result, solution_and_gradient(A, b, method)) for result, b in zip(results, sides, strict=True)
    )


@pytest.mark.cuda
def test_a_thread_s_first_product_leaves_it_a_context():
    A = sparse(poisson(20), device="cuda")
    x = random_like(A, 400, 3)
    expected, _ = A @ x, [A @ x for _ in range(3)]
    del _  # Then the allocator has their memory to give, and makes no call that would bind the thread to a context.

    def has_context():
        driver.library().cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
        return bool(current)

    with ThreadPoolExecutor(1) as pool:
        before, y, after = pool.submit(lambda: (has_context(), A @ x, has_context())).result()
    assert not before and after and torch.equal(y, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_side_streams(method):
    A = sparse(poisson(150, shift=1.0), device="cuda")
    b = random_like(A, A.shape[0])
    expected = solution_and_gradient(A, b, method), A @ b
    torch.cuda.synchronize()

    def on_own_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would find these still zero.
            values, late_b = torch.zeros_like(A.values), torch.zeros_like(b)
            torch.cuda._sleep(50_000_000)
            late = A.with_values(values.copy_(A.values))
            product = late @ late_b.copy_(b)
            return torch.equal(solution_and_gradient(late, late_b, method), expected[0]) and torch.equal(
                product, expected[1]
            )

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(on_own_stream, range(6)))


class Solutions(torch.utils.data.Dataset):
    def __init__(self):
        self.A = sparse(poisson(80, shift=1.0))
        self.kept = tsolve.Solver(self.A, method="direct")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        b = torch.randn(self.A.shape[0], dtype=self.A.dtype)
        return self.A, b, tsolve.solve(self.A, b), tsolve.solve(self.A, b, method="direct"), self.kept.solve(b)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_data_loader_workers_forked_after_a_threaded_solve(two_threads):
    dataset = Solutions()
    dataset[0]
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=120)
    residuals = [relative_residual(A, x, b) for A, b, *solutions in loader for x in solutions]
    assert len(residuals) == 12 and max(residuals) <= 1e-8


@linux_only
@pytest.mark.parametrize(
    "endless",
    ['method="cg", rtol=0, max_iterations=10**9', 'method="gmres", rtol=0, max_iterations=10**9', 'method="direct"'],
    ids=["compiled", "torch", "direct"],
)
def test_ctrl_c_stops_a_solve_that_would_not_end(endless, device):
    code = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        A = tsolve.gallery.poisson((70, 70, 70), device="{device}")
        b = torch.ones(70**3, dtype=A.dtype, device=A.device)
        tsolve.solve(A, b, method="cg", rtol=0, max_iterations=1)
        try:
            threading.Timer(0.5, os.kill, (os.getpid(), {int(signal.SIGINT)})).start()
            tsolve.solve(A, b, {endless})
        except KeyboardInterrupt:
            exec("")  # If the signal came during an import's exec, CPython counts it as unhandled until the next exec.
            print("interrupted", bool(tsolve.solve_ex(A, b, method="cg", rtol=1e-2)[1].converged))
    """
    assert run_python(code) == "interrupted True"


@pytest.mark.parametrize("method", ["auto", pytest.param("direct", marks=pytest.mark.exhaustive)])
def test_a_thousand_steps_on_fresh_matrices_leak_nothing(method, device):
    """In a process of its own: in this one, a table of the interpreter's that other tests have filled may move."""
    code = f"""
        import sys
        sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
        import test_runtime
        test_runtime.check_for_leaks({method!r}, torch.device("{device}"))
        print("no leak")
    """
    assert run_python(code) == "no leak"


def check_for_leaks(method, device):
    source = suited_to("auto", 30, device=device)
    rows, cols, b = source.pattern.rows, source.pattern.cols, random_like(source, 30)

    def steps(count):
        for _ in range(count):
            order = torch.randperm(len(rows)).to(device)
            solution_and_gradient(
                tsolve.SparseMatrix.from_coo(rows[order], cols[order], source.values[order], (30, 30)), b, method
            )
        factors = sum(type(thing) is Factors for thing in gc.get_objects())
        held = len(handles._cells), factors, torch.cuda.memory_allocated() if device.type == "cuda" else 0
        gc.collect()  # Which also empties the interpreter's free lists.
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names that C code has looked up.
        return *held, tracemalloc.get_traced_memory()[0]

    steps(10)
    gc.disable()  # No tensor may wait for the cycle collector, which knows nothing of a GPU's memory.
    tracemalloc.start()
    try:
        before, after = steps(20), steps(1000)
    finally:
        tracemalloc.stop()
        gc.enable()
    assert after[:3] == before[:3] and after[3] - before[3] < 40_000, (before, after)


def test_a_process_that_ends_holding_factors_exits_cleanly():
    code = """
        solver = tsolve.Solver(tsolve.gallery.poisson((9, 9)), method="direct")
        print(len(solver.solve(torch.ones(81, dtype=torch.float64))))
    """
    assert run_python(code) == "81"


@linux_only
def test_factors_freed_by_another_thread_are_really_freed():
    code = """
        import concurrent.futures, resource
        A = tsolve.gallery.poisson((60, 60))
        b = torch.ones(3600, dtype=A.dtype, requires_grad=True)
        with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
            def peak_after(steps):
                for _ in range(steps):
                    elsewhere.submit(tsolve.solve(A, b, method="direct").sum().backward).result()
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(-peak_after(30) + peak_after(150))
    """
    assert int(run_python(code)) < 60_000, "150 sets of these factors take 200,000 kB"


def test_the_graph_keeps_no_set_up_after_backward():
    A = suited_to("auto", 10)
    x = tsolve.solve(A, random_like(A, 10).requires_grad_(), method="direct")
    context = x.grad_fn.request.context
    assert context._setup is not None
    x.sum().backward()
    assert context._setup is None


def test_freshly_compiled_and_cached_kernels_give_the_same_bits(tmp_path):
    code = """
        torch.manual_seed(0)
        A = tsolve.gallery.poisson((90, 90), 1 + torch.rand(90, 90, dtype=torch.float64))
        print(tsolve.solve(A, torch.randn(8100, dtype=A.dtype), method="cg").view(torch.int64).sum().item())
    """
    first = run_python(code, NUMBA_CACHE_DIR=str(tmp_path))
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb[ic]")}
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) == first
    assert stored and stored == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb[ic]")}


# All kernels are cached alike, and this one is among the quickest to compile.
PRODUCT = """
    U = torch.tensor([[1, 0], [0, 2], [3, 4]], dtype=torch.{})
    print(tsolve.sampled_matmul(tsolve.Pattern([0, 1, 2], [0, 2, 2], (3, 3)), U, U.T).values.tolist())
"""


def test_processes_that_start_at_once_share_the_cache(tmp_path):
    codes, cache = [PRODUCT.format(dtype) for dtype in ("float32", "float64", "float64")], str(tmp_path)
    processes = [start_python(code, NUMBA_CACHE_DIR=cache) for code in codes]
    assert [process.communicate(timeout=300)[0].strip() for process in processes] == ["[1.0, 8.0, 25.0]"] * 3
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb*")}
    assert run_python("".join(codes), NUMBA_CACHE_DIR=cache).count("[1.0, 8.0, 25.0]") == 3
    assert len(stored) == 2 and stored == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb*")}

    for path in stored:
        path.write_bytes(path.read_bytes()[:100])
    assert run_python(codes[0], NUMBA_CACHE_DIR=cache) == "[1.0, 8.0, 25.0]"


@pytest.mark.parametrize("has_a_home", [True, False])
def test_an_install_that_cannot_be_written_to(has_a_home, tmp_path):
    """A file in the place of a folder stops root as well, which permissions would not."""
    package = shutil.copytree(Path(tsolve.__file__).parent, tmp_path / "tsolve", ignore=lambda *_: ["__pycache__"])
    for folder in [path.parent for path in package.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    home = tmp_path / "home"
    home.mkdir() if has_a_home else home.touch()
    places = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "NUMBA_CACHE_DIR": "", "PYTHONSAFEPATH": "1"}
    code = "\n    import sys; sys.stderr = sys.stdout" + PRODUCT.format("float32")
    output = run_python(code, PYTHONPATH=str(tmp_path), **places)
    assert output.endswith("[1.0, 8.0, 25.0]")
    assert output.count("Set NUMBA_CACHE_DIR") == (not has_a_home)
    assert bool(list(tmp_path.rglob("*.nbc"))) == has_a_home


@linux_only
def test_a_terminal_is_told_once_what_the_first_wait_is_for(tmp_path):
    code = "\n    import os, sys; screen, terminal = os.openpty(); sys.stderr = open(terminal, 'w', 1)"
    code += PRODUCT.format("float32") + PRODUCT.format("float64")
    code += "\n    print('end', file=sys.stderr); print(list(iter(open(screen).readline, 'end\\n')))"
    first, later = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert (first.count("compiling CPU kernels"), later.count("compiling")) == (1, 0)


def test_only_what_is_needed_is_imported(device):
    code = f"""
        import sys
        def loaded(*names): return [name for name in names if name in sys.modules]
        print(loaded("numba", "scipy", "cuda.bindings.nvrtc", "torch._dynamo"))
        A = tsolve.gallery.poisson((9, 9), device="{device}")
        tsolve.solve(A, A.values.requires_grad_()[:81]).sum().backward()
        print(loaded("cupy", "jax", "torch._dynamo", "sympy"))
    """
    assert run_python(code).split() == ["[]", "[]"]


def test_the_public_surface_is_what_is_documented():
    names = vars(tsolve).keys() - {"jax"}  # That module is an attribute only once a program has imported it.
    assert sorted(name for name in names if not name.startswith("_")) == sorted(tsolve.__all__)
