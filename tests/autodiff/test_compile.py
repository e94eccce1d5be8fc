"""torch.compile(fullgraph=True)."""

import gc
import weakref

import pytest
import torch
from modes import assert_trees_close, twins
from problems import METHODS, assert_near, dense, graph_laplacian, random_like, sparse, suited_to

import tsolve


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def with_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return output, torch.autograd.grad(output, inputs, output.detach().cos())


@pytest.mark.parametrize("method", [*METHODS, tsolve.GMRES(restart=2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_each_method(method, dtype, device):
    ours, theirs, theta, b = twins(method, dtype, device)
    ours = compiled(ours)
    for inputs in [(theta, b), (-theta, 2 * b)]:
        assert_trees_close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_inductor_with_two_solves_and_products(dtype, device):
    A = suited_to("auto", 9, dtype, device)

    def ours(values, b):
        M = A.with_values(values * 2)
        x = tsolve.solve(M, b, method="direct") + tsolve.solve(A.with_values(values * 3).mT, b, method="direct")
        return tsolve.sampled_matmul(A.pattern, tsolve.matmul(M, x), tsolve.matmul(x.T, M)).values

    def theirs(values, b):
        M = dense(A.pattern, values)
        x = torch.linalg.solve(2 * M, b) + torch.linalg.solve(3 * M.T, b)
        return ((2 * M @ x) @ (x.T @ (2 * M)))[A.pattern.rows, A.pattern.cols]

    inputs = A.values, random_like(A, 9, 2)
    assert_trees_close(with_gradients(compiled(ours, "inductor"), *inputs), with_gradients(theirs, *inputs))


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_function_serves_many_patterns_and_tolerances(dynamic, device):
    solve = compiled(lambda A, b, rtol: tsolve.solve(A, b, rtol=rtol), dynamic=dynamic)
    for seed, (n, rtol) in enumerate([(7, 1e-10), (7, 1e-10), (9, 1e-10), (12, 1e-11), (15, 1e-11)]):
        A = suited_to("auto", n, device=device, seed=seed)
        b = random_like(A, n)
        assert_near(solve(A, b, rtol), torch.linalg.solve(A.to_dense(), b), 1e-9)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_pattern_built_inside_the_graph(compressed, device):
    def ours(first, cols, values, b):
        build = tsolve.SparseMatrix.from_csr if compressed else tsolve.SparseMatrix.from_coo
        A = build(first, cols, values, (2, 2))
        return tsolve.solve(A, b), A

    first = torch.tensor([0, 2, 3] if compressed else [0, 0, 1], device=device)
    values, b = torch.tensor([2.0, 1, 4], device=device, requires_grad=True), torch.ones(2, device=device)
    ours = compiled(ours)
    x, A = ours(first, torch.tensor([0, 1, 1], device=device), values, b)
    x.sum().backward()
    assert values.grad.tolist() == pytest.approx([-3 / 16, -1 / 8, -1 / 32])
    assert A.to_dense().tolist() == [[2, 1], [0, 4]]
    assert ours(first, torch.tensor([1, 0, 1], device=device), values, b)[0].tolist() == pytest.approx([1 / 2, 1 / 4])
    with pytest.raises(ValueError, match="out of range"):
        ours(first, torch.tensor([0, 1, 2], device=device), values, b)


def test_info_errors_and_warnings_survive(device):
    A = suited_to("cg", 16, device=device)
    b = random_like(A, 16, 2).requires_grad_()
    x, info = compiled(lambda b: tsolve.solve_ex(A, b, x0=torch.ones_like(b)))(b)
    assert info.converged.tolist() == [True, True] and info.method == "cg" and info.adjoint is None
    x.sum().backward()
    assert info.adjoint.converged.all()
    singular = sparse(graph_laplacian(4, True), device=device)
    with pytest.raises(tsolve.SolveError, match=r"column 0.*singular"):
        compiled(lambda b: tsolve.solve(singular, b))(b)
    with pytest.warns(tsolve.PrecisionWarning):
        compiled(lambda b: tsolve.solve(A, b, rtol=1e-30))(b)


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_a_solver(where, device):
    A = suited_to("auto", 8, device=device)
    values, b, outside = A.values.requires_grad_(), random_like(A, 8), tsolve.Solver(A, method="direct")

    @compiled
    def twice(b):
        solver = outside if where == "outside" else tsolve.Solver(A, method="direct")
        return solver.solve(solver.solve(b))

    for _ in range(2):
        inverse = torch.linalg.inv(dense(A.pattern, values))
        actual, expected = twice(b), inverse @ inverse @ b
        assert_trees_close(actual, expected)
        assert_trees_close(torch.autograd.grad(actual.sum(), values), torch.autograd.grad(expected.sum(), values))
        values.data.mul_(2)


def test_a_linear_operator_and_callables(device):
    def shifted_by(shift):
        return lambda x, d: (d + shift) * x + x.roll(1)

    def halve(r):
        return r / 2

    @compiled
    def ours(matvec, d, b):
        return tsolve.solve(tsolve.LinearOperator(matvec, (5, 5), (d,)), b, preconditioner=halve, rtol=1e-13)

    d, b = torch.rand(2, 5, dtype=torch.float64).to(device)
    for shift in (3.0, 7.0):  # Two closures of one function must not share a graph.
        matvec = shifted_by(shift)

        def theirs(d, b, shift=shift):
            return torch.linalg.solve((d + shift).diag() + torch.eye(5, device=device).roll(1, 0), b)

        assert_trees_close(with_gradients(lambda *x, m=matvec: ours(m, *x), d, b), with_gradients(theirs, d, b))


def test_two_preconditioners_from_one_factory_are_told_apart(device):
    A = suited_to("cg", 12, device=device)
    b = random_like(A, 12)

    def times(matrix):
        return lambda r: matrix @ r

    steps = compiled(lambda M: tsolve.solve_ex(A, b, preconditioner=M)[1].iterations)
    assert steps(times(torch.linalg.inv(A.to_dense()))) == 1
    assert steps(times(torch.eye(12, dtype=A.dtype, device=device))) > 5


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda theta, b: f(theta, b).square().sum()),
        lambda f: lambda theta, b: torch.func.vmap(f, (0, None))(torch.stack((theta, -theta)), b),
        lambda f: lambda theta, b: torch.func.jvp(f, (theta, b), (theta, b))[1],
    ],
    ids=["grad", "vmap", "jvp"],
)
def test_transforms_inside_the_graph(transform, device):
    ours, theirs, theta, b = twins("auto", torch.float64, device)
    assert_trees_close(compiled(transform(ours))(theta, b), transform(theirs)(theta, b))


class Model(torch.nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.diagonal = style, torch.nn.Parameter(torch.rand(4, dtype=torch.float64) + 3)

    def matvec(self, x, diagonal):
        return diagonal * x + x.roll(1)

    def forward(self, b):
        A, scale = tsolve.LinearOperator(self.matvec, (4, 4), (self.diagonal,)), self.diagonal.detach() * 2
        return tsolve.solve(A, b.sin(), preconditioner=(lambda r: r / scale) if self.style == "closure" else None)


@pytest.mark.parametrize(("style", "fullgraph"), [("method", True), ("method", False), ("closure", False)])
def test_a_module_with_functions_of_its_own(style, fullgraph):
    model, b = Model(style), torch.randn(4, dtype=torch.float64)
    function = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        actual, expected = (torch.autograd.grad(f(b).sum(), model.diagonal) for f in (function, model))
        assert_trees_close(actual, expected)
        model.diagonal.data += 1
    alive = weakref.ref(model)
    del model, function
    torch.compiler.reset()
    gc.collect()
    assert alive() is None


def test_a_closure_made_inside_a_full_graph_is_refused_with_the_remedy():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="defined outside the compiled function"):
        compiled(Model("closure"))(torch.ones(4, dtype=torch.float64))
