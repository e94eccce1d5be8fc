"""sparse_solve_c4t and sparse_solve_j4t, on the real SciPy, CuPy and JAX."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from migrated import (
    as_layout,
    assert_as_dense,
    assert_second_derivatives_as_dense,
    dense_matrix,
    layouts,
    quiet,
    residual,
    sides,
)
from problems import tridiagonal

from tsolve.compat import sparse_solve_c4t, sparse_solve_j4t

pytestmark = quiet
BENCHMARK_OPTIONS = {"tol": 1e-5, "atol": 1e-8, "maxiter": 1000}


@pytest.fixture
def library(device):
    """What sparse_solve_c4t uses on this device."""
    names = ("cupy", "cupyx.scipy.sparse") if device.type == "cuda" else ("numpy", "scipy.sparse")
    arrays, sparse = map(pytest.importorskip, names)
    return SimpleNamespace(arrays=arrays, sparse=sparse, linalg=pytest.importorskip(f"{names[1]}.linalg"))


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    pytest.importorskip("jax.scipy.sparse.linalg")
    was_x64 = module.config.jax_enable_x64
    yield module
    assert module.config.jax_enable_x64 == was_x64


def hard(device="cpu"):
    dense = torch.from_numpy(tridiagonal(60).toarray()).to(device)
    return dense.to_sparse_csr(), sides(dense)


@layouts
@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["cg", "cgs", "minres", "gmres", "spsolve"])
def test_the_c4t_calls_of_the_benchmarks(layout, index_dtype, dtype, name, device):
    dense = dense_matrix(hermitian=name in ("cg", "minres"), dtype=dtype, device=device)
    options = {} if name == "spsolve" else BENCHMARK_OPTIONS
    solve = partial(sparse_solve_c4t, solve=name, transpose_solve=name, **options)
    assert_as_dense(solve, as_layout(dense, layout, index_dtype), sides(dense))


@layouts
@pytest.mark.filterwarnings("ignore:CS[RC].* format is required")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_triangular_c4t_call_of_the_benchmarks(layout, dtype, library, device):
    def solve(A, B):
        return sparse_solve_c4t(
            A, B, solve=lambda A, b: library.linalg.spsolve_triangular(A, b, lower=True, unit_diagonal=False)
        )

    dense = dense_matrix(dtype=dtype, device=device).tril()
    assert_as_dense(solve, as_layout(dense, layout, torch.int32), sides(dense, 2))


@pytest.mark.parametrize(
    "names",
    [
        (None, None),
        ("gmres", None),
        (None, "gmres"),
        ("gmres", "spsolve"),
        ("plain", None),
        ("plain", "plain"),
        ("plain", "transposing"),
        ("plain", "cgs"),
        ("spsolve", "plain"),
        (None, "transposing"),
    ],
    ids=str,
)
def test_c4t_derivatives_on_a_complex_nonsymmetric_matrix(names, library, device):
    callables = {
        "plain": lambda A, b: library.arrays.linalg.solve(A.toarray(), b),
        "transposing": lambda A, b: (library.arrays.linalg.solve(A.toarray().T, b), 0),
    }
    dense = dense_matrix(dtype=torch.complex128, device=device)

    def solve(A, B):
        return sparse_solve_c4t(A, B, *(callables.get(name, name) for name in names))

    for columns in ((), (1,), (3,)):
        assert_as_dense(solve, dense.to_sparse_csr(), sides(dense, *columns))
    assert_second_derivatives_as_dense(solve, dense.to_sparse_csr(), sides(dense), 1e-3)


@layouts
def test_what_a_c4t_callable_is_given(layout, library, device):
    dense, calls = dense_matrix(device=device), []

    def solve(A, b, **kwargs):
        calls.append((type(A), type(b), kwargs))
        return library.linalg.gmres(A, b, atol=1e-12, **kwargs)

    x = sparse_solve_c4t(as_layout(dense, layout), b := sides(dense, 1), solve, maxiter=50)
    kind = library.sparse.coo_matrix if layout == torch.sparse_coo else library.sparse.csr_matrix
    assert calls == [(kind, library.arrays.ndarray, {"maxiter": 50})]
    assert x.shape == b.shape and residual(dense, x, b) <= 1e-5


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("name", ["cg", "cgs", "minres", "gmres"])
def test_c4t_tolerances(name, device):
    dense = dense_matrix(200, hermitian=True, device=device)
    A, b = dense.to_sparse_csr(), sides(dense)
    for option in ("tol", "rtol"):
        assert residual(dense, sparse_solve_c4t(A, b, name, **{option: 1e-12}), b) <= 1e-12
    assert not sparse_solve_c4t(A, b, name, atol=2 * float(b.norm())).any()


@pytest.mark.usefixtures("library")
def test_c4t_counts_maxiter_as_its_library_does(device):
    with pytest.warns(RuntimeWarning, match="did not converge.*iterations=5,") as caught:
        sparse_solve_c4t(*hard(device), "cg", maxiter=5)
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match=f"iterations={4 if device.type == 'cuda' else 8},"):
        sparse_solve_c4t(*hard(device), "gmres", maxiter=4, restart=2)


def test_c4t_takes_its_library_s_guess_and_preconditioner(library, device):
    dense = dense_matrix(hermitian=True, device=device)
    A, x = dense.to_sparse_csr(), sides(dense)
    assert torch.equal(sparse_solve_c4t(A, dense @ x, "cg", x0=library.arrays.from_dlpack(x), maxiter=0), x)

    inverse = library.sparse.csr_matrix(library.arrays.from_dlpack(dense.inverse().contiguous()))
    for M in (inverse, library.linalg.aslinearoperator(inverse)):
        assert_as_dense(partial(sparse_solve_c4t, solve="cg", M=M, maxiter=1), A, x)


@pytest.mark.usefixtures("library")
def test_spsolve_takes_the_options_that_it_shares_with_the_iterations(device):
    dense = dense_matrix(device=device)
    solve = partial(sparse_solve_c4t, solve="spsolve", **BENCHMARK_OPTIONS)
    assert_as_dense(solve, dense.to_sparse(), sides(dense), tolerance=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solve": "qmr"}, "unknown solver 'qmr'"),
        ({"solve": "cg", "transpose_solve": "lu"}, "unknown solver 'lu'"),
        ({"solve": "cg", "callback": print}, "^callback cannot"),
        ({"solve": "cg", "restart": 5}, "^restart cannot"),
        ({"solve": "minres", "shift": 1.0}, "^shift cannot"),
        ({"solve": "cg", "tol": 1e-3, "rtol": 1e-4}, "^rtol cannot"),
        ({"M": torch.eye(60).numpy()}, "takes no preconditioner"),
    ],
)
def test_c4t_refuses_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        sparse_solve_c4t(*hard(), **options)


@layouts
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["cg", "bicgstab"])
def test_the_j4t_calls_of_the_benchmarks(layout, index_dtype, dtype, name, jax, device):
    solver = getattr(jax.scipy.sparse.linalg, name)
    dense = dense_matrix(hermitian=name == "cg", dtype=dtype, device=device)
    solve = partial(sparse_solve_j4t, solve=solver, transpose_solve=solver, **BENCHMARK_OPTIONS)
    assert_as_dense(solve, as_layout(dense, layout, index_dtype), sides(dense))


@layouts
@pytest.mark.parametrize(
    "names",
    [
        (None, None),
        ("gmres", None),
        ("bicgstab", "gmres"),
        ("plain", None),
        ("plain", "transposing"),
        ("plain", "bicgstab"),
        (None, "plain"),
    ],
    ids=str,
)
def test_j4t_derivatives_keep_double_precision_on_a_complex_nonsymmetric_matrix(layout, names, jax, device):
    solvers = {
        None: None,
        "gmres": jax.scipy.sparse.linalg.gmres,
        "bicgstab": jax.scipy.sparse.linalg.bicgstab,
        "plain": lambda A, b, tol: (jax.numpy.linalg.solve(A.todense(), b), None),
        "transposing": lambda A, b, tol: (jax.numpy.linalg.solve(A.transpose().todense(), b), None),
    }
    dense = dense_matrix(dtype=torch.complex128, device=device)
    solve = partial(sparse_solve_j4t, solve=solvers[names[0]], transpose_solve=solvers[names[1]], tol=1e-12)
    for columns in ((), (3,)):
        assert_as_dense(solve, as_layout(dense, layout), sides(dense, *columns), tolerance=1e-10)
    assert_second_derivatives_as_dense(solve, as_layout(dense, layout), sides(dense), 1e-10)


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_a_j4t_callable_is_given(layout, dtype, jax, device):
    dense, calls = dense_matrix(dtype=dtype, device=device), []

    def solve(A, b, **kwargs):
        calls.append((type(A).__name__, f"torch.{A.dtype}", f"torch.{b.dtype}", kwargs))
        return jax.scipy.sparse.linalg.bicgstab(A, b, **kwargs)

    x = sparse_solve_j4t(as_layout(dense, layout), b := sides(dense), solve, tol=1e-6)
    assert calls == [("COO" if layout == torch.sparse_coo else "CSR", str(dtype), str(dtype), {"tol": 1e-6})]
    assert residual(dense, x, b) <= 1e-5


def test_j4t_takes_a_preconditioner_on_jax_s_arrays(jax, device):
    dense = dense_matrix(hermitian=True, device=device)
    inverse = dense.inverse().cpu().numpy()
    solve = partial(sparse_solve_j4t, solve=jax.scipy.sparse.linalg.cg, M=lambda r: inverse @ r, maxiter=1)
    assert_as_dense(solve, dense.to_sparse_csr(), sides(dense), tolerance=1e-10)


def test_j4t_warns_where_jax_says_nothing(jax, device):
    with pytest.warns(RuntimeWarning, match="did not converge.*iterations=5,"):
        sparse_solve_j4t(*hard(device), jax.scipy.sparse.linalg.cg, maxiter=5)
    with pytest.warns(RuntimeWarning, match="iterations=8,"):
        sparse_solve_j4t(*hard(device), jax.scipy.sparse.linalg.gmres, maxiter=4, restart=2)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_a_guess_may_be_a_list(kind, columns, jax, device):
    dense = dense_matrix(hermitian=True, device=device)
    A, x = dense.to_sparse_csr(), sides(dense, *columns)
    assert torch.equal(sparse_solve_c4t(A, dense @ x, "cg", x0=kind(x.tolist()), maxiter=0), x)
    assert torch.equal(sparse_solve_j4t(A, dense @ x, x0=kind(x.tolist()), maxiter=0), x)


@pytest.mark.parametrize("x0", [0.0, "zeros", ["a"] * 60, [[1.0], []], [1.0, 2.0]], ids=lambda x0: str(x0)[:12])
def test_a_malformed_guess_is_refused_by_name(x0):
    with pytest.raises((TypeError, ValueError), match=r"^x0 "):
        sparse_solve_c4t(*hard(), "cg", x0=x0)


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize(("tol", "error"), [(None, 1e-4), (1e-11, 1e-10)])
def test_two_named_solvers_do_not_warn_of_a_call_that_the_next_makes_up_for(tol, error, jax, device):
    dense, linalg = dense_matrix(hermitian=True, device=device), jax.scipy.sparse.linalg
    for solve in (
        partial(sparse_solve_c4t, solve="cg", transpose_solve="minres"),
        partial(sparse_solve_j4t, solve=linalg.cg, transpose_solve=linalg.bicgstab),
    ):
        assert_as_dense(partial(solve, tol=tol, maxiter=4), dense.to_sparse_csr(), sides(dense), tolerance=error)


@pytest.mark.usefixtures("library")
def test_two_named_solvers_warn_once_if_all_their_calls_miss_the_tolerance(device):
    dense = dense_matrix(hermitian=True, device=device)
    A = dense.to_sparse_csr()  # torch warns of the first CSR tensor in a process.
    with pytest.warns(RuntimeWarning, match="did not converge") as caught:
        x = sparse_solve_c4t(A, b := sides(dense), "cg", "minres", tol=1e-14, maxiter=2)
    assert len(caught) == 1 and 1e-14 < residual(dense, x, b) < 1e-5
