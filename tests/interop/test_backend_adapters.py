"""Finding a back end, what it refuses, and each library's habits."""

import copy
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import assert_near, poisson, random_like, sparse, suited_to
from routes import OFFERED, every_backend, every_route

import tsolve

ROOT = Path(__file__).parents[2]


def run_python(code, **variables):
    """In a process of its own, with none of JAX's settings in its environment."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    path = os.pathsep.join((str(ROOT), str(ROOT / "backends"), os.environ.get("PYTHONPATH", "")))
    done = subprocess.run(
        [sys.executable, "-c", f"import os, sys, torch, tsolve\n{code}"],
        env=environment | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_no_other_library_is_imported_until_it_is_asked_for():
    loaded = "print([m for m in ('cupy', 'jax', 'nvmath', 'tsolve_cupy', 'tsolve_jax') if m in sys.modules])"
    assert run_python(f"tsolve.solve(torch.eye(2), torch.ones(2), backend='scipy')\n{loaded}") == "[]"


@pytest.mark.parametrize("backend", ["cupy", "jax"])
def test_a_missing_library_gives_the_install_command(backend):
    code = f"""
sys.modules[{backend!r}] = None  # How Python is told that a module is absent.
try:
    tsolve.solve(torch.eye(2), torch.ones(2), backend={backend!r})
except ImportError as error:
    print(error)
"""
    assert f"pip install 'tsolve[{backend}]'" in run_python(code)


def test_sparse_solve_j4t_without_jax_gives_the_install_command():
    code = """
sys.modules["jax"] = None
from tsolve.compat import sparse_solve_j4t
try:
    sparse_solve_j4t(torch.eye(2).to_sparse(), torch.ones(2))
except ImportError as error:
    print(error)
"""
    assert "pip install 'tsolve[jax]'" in run_python(code)


@every_backend(without=["scipy", "cupy"])
def test_a_jax_solver_of_the_users_leaves_the_gpu_to_torch(backend, device):
    code = f"""
from tsolve.compat import sparse_solve_j4t
from tsolve_jax import arrays
import jax
A = torch.eye(2, device={device!r})
sparse_solve_j4t(A.to_sparse(), A[0], lambda A, b: (b, None))
is_modest = all((d.memory_stats() or {{}}).get("pool_bytes", 0) < 2**30 for d in jax.devices())
print(arrays.start.cache_info().misses, is_modest)
"""
    assert run_python(code) == "1 True"


@every_backend()
def test_a_missing_method_lists_those_there_are(backend, device):
    A = sparse(poisson(3), device=device)
    listed = ", ".join(map(repr, OFFERED[backend]))
    for method in {"cgs", "bicgstab", "minres", "direct", "qmr"} - set(OFFERED[backend]):
        with pytest.raises(ValueError, match=f"'{backend}' has no method '{method}': choose from 'auto', {listed}$"):
            tsolve.Solver(A, method=method, backend=backend)
    with pytest.raises(ValueError, match=f"callable method.*'{backend}' would have no effect"):
        tsolve.Solver(A, method=lambda A, b: b, backend=backend)


@every_backend(without=["scipy", "cupy"])
def test_what_jax_lacks_is_refused_by_name(backend, device):
    A = sparse(poisson(3), device=device)
    b = random_like(A, 9)
    for call, message in [
        (lambda: tsolve.solve(A, b, preconditioner=lambda r: r, backend=backend), "no callable preconditioner"),
        (lambda: tsolve.solve(tsolve.LinearOperator(lambda x: x, (9, 9)), b, backend=backend), "no LinearOperator"),
        (lambda: tsolve.solve_triangular(A, b, upper=True, backend=backend), "no triangular solve.*'cg', 'bicgstab'"),
        (lambda: tsolve.matmul(A, A, backend=backend), "no sparse × sparse product"),
    ]:
        with pytest.raises(ValueError, match=f"backend='jax' .*{message}"):
            call()


@every_backend(without=["scipy", "jax"])
def test_cupy_refuses_tensors_on_the_cpu(backend, device):
    A, b = sparse(poisson(3)), torch.ones(9, dtype=torch.float64)
    for call in (tsolve.solve, tsolve.matmul, lambda *a, **k: tsolve.solve_triangular(*a, upper=True, **k)):
        with pytest.raises(ValueError, match="works on cuda tensors, but these are on cpu"):
            call(A, b, backend=backend)


@pytest.mark.parametrize("name", ["petsc", "", "os.path", "../x", None, 3])
def test_an_unknown_back_end_is_refused_everywhere(name):
    A, b = sparse(poisson(3)), torch.ones(9, dtype=torch.float64)
    A @ b
    for call in (tsolve.solve, tsolve.matmul, lambda *a, **k: tsolve.solve_triangular(*a, upper=True, **k)):
        with pytest.raises(ValueError if isinstance(name, str) else TypeError, match=r"unknown backend.*'scipy'"):
            call(A, b, backend=name)


def test_a_copy_of_a_solver_keeps_its_back_end():
    A = sparse(poisson(3))
    _, info = copy.deepcopy(tsolve.Solver(A, backend="scipy")).solve_ex(random_like(A, 9))
    assert copy.deepcopy(info).backend == "scipy"


@pytest.fixture
def documented_backend(tmp_path, monkeypatch):
    """The example in the manual, installed as a user would."""
    page = (ROOT / "docs" / "backends.md").read_text()
    (source,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class " in block)
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, edit=lambda source: source):
        (tmp_path / f"tsolve_{name}.py").write_text(edit(source))
        importlib.invalidate_caches()
        return name

    return install


def test_the_manuals_back_end_gets_checks_and_gradients(documented_backend):
    name, A = documented_backend("richardson"), suited_to("gmres", 20)
    b = random_like(A, 20, 2)
    options = {"method": "richardson", "backend": name}
    assert torch.autograd.gradcheck(
        lambda values, b: tsolve.solve(A.with_values(values), b, rtol=1e-13, **options),
        (A.values.clone().requires_grad_(), b.requires_grad_()),
        fast_mode=True,
    )
    assert_near(tsolve.matmul(A, b, backend=name), A.to_dense() @ b)
    with pytest.raises(tsolve.SolveError, match=r"after 2 iterations \(richardson with jacobi, on backend"):
        tsolve.solve(A, b, max_iterations=2, **options)
    with pytest.raises(ValueError, match="name one of 'richardson'"):
        tsolve.solve(A, b, backend=name)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ("-x", tsolve.SolveError, "relative residual is 1.00e"),
        ("x.float()", TypeError, "loses precision"),
        ("x[1:]", TypeError, r"must return a tensor of shape \(20,\)"),
    ],
)
def test_a_faulty_back_end_gives_no_wrong_answer(documented_backend, result, error, message):
    name = documented_backend(
        re.sub(r"\W", "_", result), lambda source: source.replace("return x\n", f"return {result}\n")
    )
    A = suited_to("gmres", 20)
    with pytest.raises(error, match=message):
        tsolve.solve(A, random_like(A, 20), method="richardson", backend=name)


@every_backend(without=["scipy", "cupy"])
def test_jax_keeps_its_settings_and_leaves_the_gpu_to_torch(backend, device):
    code = f"""
import jax
settings, environment = dict(jax.config.values), dict(os.environ)
A = tsolve.gallery.poisson((8, 8), dtype=torch.float64, device={device!r})
x, info = tsolve.solve_ex(A, A.diagonal(), rtol=1e-14, backend="jax")
changed = [name for name in settings if jax.config.values[name] != settings[name]]
is_modest = all((d.memory_stats() or {{}}).get("pool_bytes", 0) < 2**30 for d in jax.devices())
print(bool(info.converged), changed, "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ, jax.numpy.ones(1).dtype, is_modest)
"""
    strict = {"JAX_NUMPY_DTYPE_PROMOTION": "strict", "JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_DEBUG_NANS": "true"}
    assert run_python(code, **strict) == "True [] False float32 True"


@every_route(["cg", "bicgstab", "gmres"], without=["scipy", "cupy"])
def test_jax_compiles_once_for_a_shape(backend, device, method, caplog):
    def compilations(seed, **options):
        order = torch.randperm(41, generator=torch.Generator().manual_seed(seed))
        A = tsolve.as_sparse(suited_to(method, 41, device=device).to_dense()[order][:, order])
        b = random_like(A, 41, 1 + seed).requires_grad_()
        caplog.clear()
        with caplog.at_level("DEBUG", logger="jax"):
            tsolve.solve(A, b, method=method, backend=backend, **options).sum().backward()
        return sum("Compiling" in record.message for record in caplog.records)

    assert compilations(0) > 0
    assert compilations(1, rtol=1e-6, max_iterations=90) == 0


@every_route(["cg", "bicgstab"], without=["scipy", "cupy"])
def test_ctrl_c_ends_jaxs_loop(backend, device, method):
    """If the loop ran on, the second solve and the exit would wait for hours."""
    code = f"""
import faulthandler, signal, threading
A = tsolve.gallery.poisson((10**6,), dtype=torch.float64, device={device!r})
b, options = A.diagonal(), dict(method={method!r}, backend="jax", rtol=0)
tsolve.solve(A, b, max_iterations=2, **options)
faulthandler.dump_traceback_later(60, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    tsolve.solve(A, b, max_iterations=10**9, **options)
except KeyboardInterrupt:
    print(int(tsolve.solve_ex(A, b, max_iterations=2, **options)[1].iterations))
"""
    assert run_python(code) == "2"


@every_backend()
def test_a_library_works_on_torchs_own_memory(backend, device):
    A = sparse(poisson(30), device=device)
    csr = A.to_torch(torch.sparse_csr)
    given = tsolve.backend.Matrix(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), (900, 900))
    loaded = importlib.import_module(f"tsolve_{backend}").backend.load(given)
    address = {
        "scipy": lambda: (loaded.data.ctypes.data, loaded.indices.ctypes.data),
        "cupy": lambda: (loaded.data.data.ptr, loaded.indices.data.ptr),
        "jax": lambda: (loaded.csr.values.unsafe_buffer_pointer(), loaded.csr.cols.unsafe_buffer_pointer()),
    }[backend]()
    assert address == (given.values.data_ptr(), given.cols.data_ptr())


@every_backend([("cupy", "cuda"), ("jax", "cuda")])
@pytest.mark.parametrize("side", [30, 500], ids=["small", "on cuSPARSE"])
def test_work_is_ordered_on_a_side_stream(backend, device, side):
    A = sparse(poisson(side, shift=4.0), device=device)
    x = random_like(A, side**2, 2)
    operations = [
        lambda A, x, backend: tsolve.matmul(A, x, backend=backend),
        lambda A, x, backend: tsolve.matmul(A, x[:, 0], backend=backend),
        lambda A, x, backend: tsolve.solve(A, x, method="cg", backend=backend),
        lambda A, x, backend: tsolve.solve(A, x, method="gmres", backend=backend),
    ]
    for operation in operations:
        expected = operation(A, x, "torch")
        operation(A, x, backend)  # Compiling would outlast the delay.
        late_values, late_x = torch.zeros_like(A.values), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            found = operation(A.with_values(late_values.copy_(A.values)), late_x.copy_(x), backend)
            torch.cuda._sleep(200_000_000)
            found = found.clone()  # The library's own array dies here, long before the copy runs.
        operation(A, 3 * x, backend)
        torch.cuda.synchronize()
        assert_near(found, expected)
