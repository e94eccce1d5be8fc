"""The public surface. What is released stays, so only ever add to these tables."""

import importlib
import inspect
import pickle
import tomllib
from pathlib import Path

import pytest
import torch

import tsolve

OPTIONS = "method='auto', preconditioner='auto', rtol=None, atol=0.0, max_iterations=None"
WATCHING = "backend='torch', history=False, progress=False"
ROOT = "f, x0, params=(), *, jacobian=None, rtol=None, atol=0.0, max_iterations=None, linear=None"
EIGSH = "A, k, *, M=None, which='smallest', sigma=None, rtol=None, max_iterations=None, x0=None"
PLACE = "dtype=None, device=None"

# For each module, its functions and classes with their arguments. None stands for those that are pinned elsewhere.
MODULES = {
    "tsolve": {
        "AMG": "near_nullspace=None, block_size=1, coordinates=None",
        "BlockJacobi": "block_size",
        "GMRES": "restart=30",
        "LinearOperator": "matvec, shape, params=(), hermitian=False, rmatvec=None",
        "Pattern": "rows, cols, shape, members=None",
        "PrecisionWarning": None,
        "SolveError": "message, x=None, info=None",
        "Solver": f"A, *, {OPTIONS}, {WATCHING}, nullspace=None",
        "SparseMatrix": "pattern, values",
        "as_sparse": "A",
        "block": "blocks",
        "block_diag": "*matrices",
        "diags": "v, offset=0",
        "dirichlet": "A, b, fixed, values=0.0",
        "eigsh": EIGSH,
        "eigsh_ex": EIGSH,
        "eye": f"n, *, {PLACE}",
        "kron": "A, B",
        "logdet": "A",
        "slogdet": "A",
        "cholesky": "A",
        "lstsq": "A, b, *, damp=0.0, rtol=None, max_iterations=None",
        "matmul": "A, B, *, backend='torch'",
        "root": ROOT,
        "root_ex": ROOT,
        "sampled_matmul": "pattern, U, V",
        "solve": f"A, b, *, {OPTIONS}, x0=None, {WATCHING}, nullspace=None",
        "solve_ex": f"A, b, *, {OPTIONS}, x0=None, {WATCHING}, nullspace=None",
        "solve_triangular": "A, b, *, upper, unitriangular=False, backend='torch'",
        **dict.fromkeys(["backend", "compat", "distributed", "gallery", "io", "nn"]),
    },
    "tsolve.backend": {
        "Backend": "",
        "Matrix": "crow, cols, values, shape, kept=<factory>",
        "Task": "method, b, rtol, max_iterations, restart, preconditioner, report",
    },
    # test_compat.py compares their arguments with torchsparsegradutils'.
    "tsolve.compat": dict.fromkeys(
        [
            *("BICGSTABSettings", "CGInfo", "LinearCGSettings", "MINRESSettings", "bicgstab", "linear_cg", "minres"),
            *("sparse_block_diag", "sparse_block_diag_split", "sparse_generic_lstsq", "sparse_generic_solve"),
            *("sparse_mm", "sparse_solve_c4t", "sparse_solve_j4t", "sparse_triangular_solve"),
        ]
    ),
    "tsolve.distributed": {"ShardedMatrix": "local_rows, group=None", "split": "A, group=None, *, reorder=True"},
    "tsolve.gallery": {
        "convection_diffusion": f"shape, velocity, diffusion=1.0, *, {PLACE}",
        "elasticity": f"shape, young=1.0, poisson_ratio=0.3, *, {PLACE}",
        "helmholtz": f"shape, wavenumber, *, boundary='absorbing', {PLACE}",
        "poisson": f"shape, coefficient=None, *, {PLACE}",
    },
    "tsolve.io": {"read": f"path, *, {PLACE}", "write": "path, A, *, overwrite=False"},
    "tsolve.nn": {
        "SparseLinear": "in_features, out_features, bias=True, *, sparsity=None, structure='unstructured', "
        "save_memory=False, device=None, dtype=None",
        "SparseParameter": "A",
        "sparsify": "model, sparsity=None, structure='unstructured', *, where=None, prune=True, save_memory=False",
    },
}

# For each class, its attributes, and its methods with their arguments.
CLASSES = {
    "AMG": ("block_size coordinates near_nullspace", {}),
    "BlockJacobi": ("block_size", {}),
    "GMRES": ("restart", {}),
    "LinearOperator": ("params shape", {}),
    "Pattern": ("cols device members nnz rows shape", {"from_elements": "dofs, n", "to": "device"}),
    "SolveError": ("info x", {}),
    "Solver": ("", {"logdet": "", "solve": "b, x0=None", "solve_ex": "b, x0=None"}),
    "SparseMatrix": (
        "T device dtype mH mT ndim nnz pattern requires_grad shape values",
        {
            **dict.fromkeys(["abs", "clone", "conj", "cpu", "detach", "double", "float"], ""),
            "cuda": "device=None, non_blocking=False",
            "sum": "dim=None, keepdim=False",
            "coalesce": "",
            "diagonal": "offset=0",
            "from_coo": "rows, cols, values, shape",
            "from_csr": "crow, cols, values, shape",
            "to": "*args, **kwargs",
            "to_cupy": "format='csr'",
            "to_dense": "",
            "to_jax": "format='bcsr'",
            "to_scipy": "format='csr'",
            "to_torch": "layout=torch.sparse_csr, blocksize=None",
            "tril": "diagonal=0",
            "triu": "diagonal=0",
            "with_values": "values",
        },
    ),
    "Info": ("adjoint backend converged fallbacks history iterations method preconditioner residual status", {}),
    "Backend": (
        "devices methods shows_iterates takes_functions",
        {
            "factor": "A",
            "iterate": "A, task",
            "load": "A",
            "multiply": "A, x",
            "multiply_sparse": "A, B",
            "substitute": "T, b, *, upper",
        },
    ),
    "ShardedMatrix": ("device dtype own_rows shape values", {"with_values": "values"}),
    "SparseLinear": (
        "bias in_features mask out_features path sparsity structure values weight",
        {"from_dense": "linear, sparsity=None, structure='unstructured', *, prune=True, save_memory=False"},
    ),
    "SparseParameter": ("matrix values", {}),
    "Line": ("bytes_after bytes_before error name shape skipped sparsity", {}),
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


@pytest.fixture(scope="module")
def examples():
    """An instance where one is cheap, since some attributes are only an instance's. Each with what it inherits."""
    A = tsolve.eye(2)
    return {
        "AMG": (tsolve.AMG(), object),
        "BlockJacobi": (tsolve.BlockJacobi(2), object),
        "GMRES": (tsolve.GMRES(), object),
        "LinearOperator": (tsolve.LinearOperator(torch.neg, (2, 2)), object),
        "Pattern": (A.pattern, object),
        "SolveError": (tsolve.SolveError("message"), Exception),
        "Solver": (tsolve.Solver(A), object),
        "SparseMatrix": (A, object),
        "Info": (tsolve.solve_ex(A, torch.ones(2))[1], object),
        "Backend": (tsolve.backend.Backend, object),
        "ShardedMatrix": (tsolve.distributed.ShardedMatrix, object),
        "SparseLinear": (tsolve.nn.SparseLinear(4, 4), torch.nn.Module()),
        "SparseParameter": (tsolve.nn.SparseParameter(A), torch.nn.Module()),
        "Line": (tsolve.nn.sparsify(torch.nn.Sequential(torch.nn.Linear(4, 4)))[0], tuple),
    }


@pytest.mark.parametrize("name", MODULES)
def test_a_module_offers_these_names_and_no_others(name):
    module, expected = importlib.import_module(name), MODULES[name]
    # tsolve.jax is an attribute only once a program has imported it.
    assert set(module.__all__) == public(dir(module)) - ({"jax"} if module is tsolve else set()) == set(expected)
    assert {
        key: text if text is None else arguments_of(getattr(module, key)) for key, text in expected.items()
    } == expected


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_offers_these_names_and_no_others(name, examples):
    (attributes, methods), (example, base) = CLASSES[name], examples[name]
    declared = vars(example).get("__annotations__", ()) if isinstance(example, type) else ()
    assert public([*dir(example), *declared]) - set(dir(base)) == {*attributes.split(), *methods}
    assert {method: arguments_of(getattr(example, method)) for method in methods} == methods


def test_the_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert tsolve.__version__ == project["version"]


def test_the_errors_are_caught_as_torch_s_and_python_s():
    assert issubclass(tsolve.SolveError, torch.linalg.LinAlgError)
    assert issubclass(tsolve.PrecisionWarning, RuntimeWarning)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("tsolve._driver.info", "Info"),
        ("tsolve.nn._sparsify", "Line"),
        ("tsolve.nn._sparsify", "Report"),
    ],
)
def test_a_result_s_class_stays_where_stored_files_look_for_it(module, name):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
