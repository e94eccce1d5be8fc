"""The CPU plays a device that has no kernels of its own, as with ROCm, and then one without doubles, as with MPS."""

import pytest
import torch
from problems import METHODS, assert_near, dense, poisson, random_like, sparse, suited_to
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tsolve
from tsolve import _kernels
from tsolve._kernels import portable
from tsolve._kernels.portable import devices
from tsolve._solvers.direct import factors, placing, precision
from tsolve._sparse.indices import recent


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """A pattern keeps its kernels, so none may be shared with other tests."""
    for module in (_kernels, factors, placing, precision):
        monkeypatch.setattr(module, "has_own_kernels", lambda device: False)
    monkeypatch.setattr(recent, "_recent", ())
    _kernels.kernels_for.cache_clear()
    yield
    _kernels.kernels_for.cache_clear()


def assert_as_dense(A, ours, theirs, tolerance=1e-6):
    """The result and its gradients, for the values and a vector."""
    inputs = A.values.requires_grad_(), random_like(A, A.shape[0]).requires_grad_()
    found, expected = ours(A, inputs[1]), theirs(dense(A.pattern, A.values), inputs[1])
    weights = torch.randn_like(expected)
    results = [(result, *torch.autograd.grad(result, inputs, weights)) for result in (found, expected)]
    for pair in zip(*results, strict=True):
        assert_near(*pair, tolerance)
    assert A.pattern._structure.by_rows.kernels is portable


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_each_method(method, dtype):
    assert_as_dense(suited_to(method, 30, dtype), lambda A, b: tsolve.solve(A, b, method=method), torch.linalg.solve)


@pytest.mark.parametrize("preconditioner", ["ic0", "ilu0", "amg", tsolve.BlockJacobi(4)], ids=str)
def test_each_preconditioner(preconditioner):
    options = {"method": "bicgstab", "preconditioner": preconditioner}
    assert_as_dense(sparse(poisson(8)), lambda A, b: tsolve.solve(A, b, **options), torch.linalg.solve)


def test_a_triangular_solve():
    assert_as_dense(
        suited_to("auto", 30),
        lambda A, b: tsolve.solve_triangular(A, b, upper=True),
        lambda A, b: torch.linalg.solve(A.triu(), b),
    )


class WithoutDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        dtypes = {tensor.dtype for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)}
        assert not dtypes & {torch.float64, torch.complex128}, f"{operation} made doubles"
        return result


@pytest.fixture
def as_mps(monkeypatch):
    """A matrix in single precision, on a device that has no other."""
    A = sparse(poisson(6), torch.float32)
    monkeypatch.setattr(devices, "_WITHOUT_DOUBLE_PRECISION", ("cpu",))
    with WithoutDoubles():
        yield A


SOLVERS = {
    "solve": tsolve.solve,
    "solve_ex": lambda A, b: tsolve.solve_ex(A, b, method="direct"),
    "Solver": lambda A, b: tsolve.Solver(A).solve(b),
    "null space": lambda A, b: tsolve.solve(A, b, nullspace="constant"),
    "back end": lambda A, b: tsolve.solve(A, b, backend="scipy"),
    "matrix-free": lambda A, b: tsolve.solve(tsolve.LinearOperator(lambda x: 2 * x, A.shape), b),
    "solve_triangular": lambda A, b: tsolve.solve_triangular(A, b, upper=False),
    "lstsq": tsolve.lstsq,
    "logdet": lambda A, b: tsolve.logdet(A),
    "slogdet": lambda A, b: tsolve.slogdet(A),
    "cholesky": lambda A, b: tsolve.cholesky(A),
    "eigsh": lambda A, b: tsolve.eigsh(A, 2),
    "root": lambda A, b: tsolve.root(lambda x: x * x - 2, b),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_without_doubles_a_solver_says_to_move_to_the_cpu(name, as_mps):
    with pytest.raises(TypeError, match=r"need double precision.*\.to\('cpu'\)"):
        SOLVERS[name](as_mps, torch.ones(36))


def test_without_doubles_products_and_layers_still_run(as_mps):
    assert_as_dense(as_mps, lambda A, b: (A @ A + A) @ b, lambda A, b: (A @ A + A) @ b, 1e-5)
    layer, x = tsolve.nn.SparseLinear(36, 8), torch.randn(3, 36)
    assert_near(layer(x), x @ layer.weight.T + layer.bias, 1e-5)


def test_mps_is_such_a_device():
    with pytest.raises(TypeError, match="'mps' device has none"):
        devices.require_double_precision(torch.device("mps"))
