"""A result's pattern is worked out once, is never stale, and is not kept for ever."""

import gc
import weakref

import pytest
import torch
from modes import assert_trees_close
from problems import poisson, random_like, sparse
from scattered import scattered
from watching import Operations

import tsolve
from tsolve._sparse.indices import derived
from tsolve._sparse.indices.structure import Structure


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def living_structures():
    return sum(type(thing) is Structure for thing in gc.get_objects())


def finite_elements(theta, step):
    dofs = torch.stack((torch.arange(8), torch.arange(1, 9)), 1).flip(0).to(theta.device)
    elements = theta * theta.new_tensor([1, -1, -1, 1]).repeat(8)
    A = tsolve.SparseMatrix(tsolve.Pattern.from_elements(dofs, 9), elements)
    return tsolve.dirichlet(A, theta.new_ones(9), [step], theta)


def matern(theta, step):
    L = sparse(poisson(3), device=theta.device)
    left = theta**2 * tsolve.eye(9, dtype=L.dtype, device=L.device) + L
    return left @ (tsolve.diags(theta.expand(9) ** 2) + L), theta.new_ones(9)


@pytest.mark.parametrize("assemble", [finite_elements, matern])
def test_only_the_first_step_of_a_loop_analyses_anything(assemble, device):
    theta, analysis, orientations = torch.tensor(2.0, dtype=torch.float64, device=device, requires_grad=True), [], []
    for step in range(3):
        with Operations() as operations:
            A, b = assemble(theta, step)
            tsolve.solve(A, b, method="cg").sum().backward()
        analysis.append(operations.analysis)
        orientations.append(weakref.ref(A.pattern._structure.by_rows))
        del A, b
        gc.collect(0)
    assert analysis[1:] == [[], []] and orientations[0]() is orientations[2]() is not None


def test_the_watcher_sees_a_first_analysis():
    with Operations() as operations:
        scattered((5, 5))[0].coalesce()
    assert "sort" in operations.analysis


@pytest.mark.parametrize("dropped", [0, 1])
def test_results_die_with_either_operand(dropped, no_collector):
    operands = [scattered((6, 6))[0] for _ in range(2)]
    operands[0].values.requires_grad_()
    results = [operands[0] + operands[1], operands[0] @ operands[1].mT, tsolve.block_diag(*operands)]
    sum(M.tril().diagonal().sum() for M in results).backward()
    references = [weakref.ref(M.pattern._structure.by_rows) for M in results]
    del results
    assert all(reference() is not None for reference in references)
    del operands[dropped]
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("loop", ["accumulate", "fresh terms", "powers", "offsets", "conditions"])
def test_no_loop_grows_without_bound(loop, no_collector):
    n = 150
    B, steps = scattered((n, n))[0].triu(n - 20), torch.arange(n)
    shift, full = tsolve.SparseMatrix(tsolve.Pattern(steps, steps.roll(1), (n, n)), B.values.new_ones(n)), B + B.mT
    advance = {
        "accumulate": lambda A, step: A + B,
        "fresh terms": lambda A, step: A + tsolve.SparseMatrix(tsolve.Pattern([step], [0], (n, n)), B.values[:1]),
        "powers": lambda A, step: A @ shift,
        "offsets": lambda A, step: tsolve.diags(full.diagonal(step)),
        "conditions": lambda A, step: tsolve.dirichlet(A, shift.values, [step])[0],
    }[loop]
    A, counts = shift, []
    for step in range(4 * derived._MAX_GENERATIONS):
        A = advance(A, step)
        if step % 33 == 0 and step > 33:  # As far from a cut in the chain of powers each time.
            counts.append((living_structures(), len(derived._records)))
    assert counts[1] <= counts[0]


def test_what_inference_mode_and_transforms_cached_serves_a_backward_pass(device):
    (A, _), (B, b) = scattered((5, 5), device=device), scattered((5, 5), device=device)

    def function(values):
        return ((A.with_values(values) + tsolve.eye(5, dtype=b.dtype, device=device)) @ B).values.square().sum()

    with torch.inference_mode():
        function(A.values)
    expected = torch.func.grad(function)(A.values)
    assert torch.equal(torch.autograd.grad(function(A.values.requires_grad_()), A.values)[0], expected)


def everything(A, B, dofs, fixed, c):
    n = A.shape[-1]
    elements = tsolve.SparseMatrix(tsolve.Pattern.from_elements(dofs, n), c.expand(8))
    M = tsolve.matmul(A - B.mH, B.tril(1)) / 50 + 9 * tsolve.eye(n, dtype=c.dtype, device=c.device) + elements
    M, b = tsolve.dirichlet(M + tsolve.diags(A.diagonal() * c), c.expand(n), fixed, c)
    return tsolve.matmul(M, b.unsqueeze(-1)), tsolve.block_diag(A + A, B.coalesce())


@pytest.mark.parametrize("batch", [(), (2,)])
def test_one_full_graph_serves_patterns_of_equal_size(batch, device):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for step in range(3):
        A, B = scattered((*batch, 5, 5), device=device)[0], scattered((5, 5), device=device)[0]
        leaves = A.values.requires_grad_(), B.values.requires_grad_(), random_like(A).requires_grad_()
        arguments = A, B, torch.randint(5, (2, 2)).to(device), torch.tensor([step, 4], device=device), leaves[2]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outcomes = [(y, M.to_dense()) for y, M in (compiled(*arguments), everything(*arguments))]
        gradients = [torch.autograd.grad(y.sum() + M.square().sum(), leaves) for y, M in outcomes]
        assert_trees_close((outcomes[0], gradients[0]), (outcomes[1], gradients[1]))
    with pytest.raises(ValueError, match=r"fixed\[1\] is 5"):
        compiled(*arguments[:3], arguments[3] + 1, leaves[2])


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_inductor_takes_sizes_that_are_known_only_as_it_runs(device):
    def function(A, B):
        return tsolve.matmul(A + B, B).values

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    for _ in range(2):
        A, B = (scattered((6, 6), (), torch.complex128, device)[0] for _ in range(2))
        leaves, outcomes = (A.values.requires_grad_(), B.values.requires_grad_()), (compiled(A, B), function(A, B))
        assert_trees_close(*((y, torch.autograd.grad(y, leaves, y.detach())) for y in outcomes))


@pytest.mark.parametrize(
    "transform",
    [torch.func.grad, lambda f: lambda v: torch.func.vmap(f)(torch.stack((v, -v)))],
    ids=["grad", "vmap"],
)
def test_transforms_and_a_solve_inside_the_graph(transform, device):
    A, _ = scattered((5, 5), device=device)

    def function(values):
        M = A.with_values(values)
        M = tsolve.matmul(M.mT, M) + tsolve.eye(5, dtype=A.dtype, device=device)
        return tsolve.solve(M, values[:5], rtol=1e-13).sum()

    torch.compiler.reset()
    compiled = torch.compile(transform(function), fullgraph=True, backend="aot_eager")
    assert_trees_close(compiled(A.values), transform(function)(A.values))


def test_what_dynamo_cannot_trace_runs_between_graphs(device):
    def function(A, B, c):
        return ((c * A) @ tsolve.as_sparse(B) / c + A).to_dense()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager")
    for _ in range(2):
        (A, a), (_, b) = scattered((4, 4), device=device), scattered((2, 4, 4), device=device)
        assert_trees_close(compiled(A, b.to_sparse(), random_like(A)), a @ b + a)
