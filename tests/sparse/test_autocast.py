"""Under autocast, products have the dtype of dense torch's, and everything that solves works in float32."""

import contextlib
import operator

import pytest
import torch
from dense_twins import dense_twin
from problems import assert_near
from scattered import scattered

import tsolve
from tsolve import gallery

HALVES = [torch.bfloat16, torch.float16]
N = 12


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_products_follow_it(dtype, half, device):
    A, x = scattered((6, 6), (), dtype, device)[0].coalesce(), torch.randn(6, 6, dtype=dtype).to(device)
    leaves, outside, a = (A.values.requires_grad_(), x.requires_grad_()), A @ x, dense_twin(A)
    with torch.autocast(device.type, half):
        ours = A @ x, x @ A, A @ x[0], (A @ A).to_dense(), tsolve.sampled_matmul(A.pattern, x, x).to_dense()
        theirs = a @ x, x @ a, a @ x[0], a @ a, (x @ x) * (a != 0)
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, 2e-2)
    gradients = (torch.autograd.grad(sum(y.real.sum() for y in ys), leaves) for ys in (ours, theirs))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, 2e-2)
    assert torch.equal(A @ x, outside)


def test_half_meets_single_as_in_torch_but_only_under_autocast(device):
    (A, a), (B, _) = scattered((4, 4), (), torch.float32, device), scattered((4, 4), (), torch.bfloat16, device)
    B = B.coalesce()
    b, ones = B.to_dense(), torch.ones(4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        for operation in (operator.add, operator.mul, operator.matmul):
            assert_near(operation(B, A).to_dense(), operation(b, a), 2e-2)
        assert_near((A * b[0]).to_dense(), a * b[0])
        assert_near(A.sum(1), a.sum(1))
        assert (A @ ones).dtype == torch.bfloat16
        with pytest.raises(TypeError, match="precision"):
            B + A.double()
    with pytest.raises(TypeError, match="precision"):
        A + B


def operator_of(k):
    L = gallery.poisson((N,), dtype=torch.float32, device=k.device)
    return tsolve.LinearOperator(lambda x, k: L @ x + k.diag() @ x, (N, N), k, hermitian=True)


USES = {
    "poisson": lambda k: tsolve.solve(gallery.poisson((3, 4), k.view(3, 4)), k),
    "convection": lambda k: gallery.convection_diffusion((N,), [k], k).values,
    "helmholtz": lambda k: tsolve.solve(gallery.helmholtz((N,), k), k).real,
    "elasticity": lambda k: gallery.elasticity((3, 4), k.view(3, 4)).values,
    "sum": lambda k: tsolve.solve(gallery.poisson((N,), torch.ones_like(k)) + tsolve.diags(k), k, x0=k, method="cg"),
    "solve": lambda k: torch.linalg.solve(tsolve.diags(k), k.flip(0)),
    "Solver": lambda k: tsolve.Solver(tsolve.diags(k)).solve(k.flip(0)) + tsolve.Solver(tsolve.diags(k)).logdet(),
    "preconditioner": lambda k: tsolve.solve(operator_of(k), k, preconditioner=tsolve.Solver(tsolve.diags(k))),
    "triangular": lambda k: tsolve.solve_triangular(tsolve.diags(k), k.flip(0), upper=True),
    "lstsq": lambda k: tsolve.lstsq(tsolve.diags(k)[:, :5], k.flip(0), damp=k[0]),
    "logdet": lambda k: tsolve.logdet(tsolve.diags(k)) + tsolve.slogdet(tsolve.diags(k)).logabsdet,
    "cholesky": lambda k: tsolve.cholesky(gallery.poisson((3, 4), k.view(3, 4)))[0].values,
    "dirichlet": lambda k: tsolve.solve(*tsolve.dirichlet(gallery.poisson((N,), k), k, [0], k[:1])),
    "eigsh": lambda k: tsolve.eigsh(gallery.poisson((N,), k), 2, M=tsolve.diags(k)).eigenvectors.square(),
    "root": lambda k: tsolve.root(lambda x, k: gallery.poisson((N,), k) @ x + x**3 - k, k, k),
    "operator's solve": lambda k: tsolve.solve(operator_of(k), k),
    "operator's Solver": lambda k: tsolve.Solver(operator_of(k)).solve(k),
    "operator's lstsq": lambda k: tsolve.lstsq(operator_of(k), k),
    "operator's eigsh": lambda k: tsolve.eigsh(operator_of(k), 2).eigenvectors.square(),
}


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("name", USES)
def test_a_solve_is_what_it_would_be_in_float32(name, backward_inside, device):
    half = (1 + torch.rand(N)).to(device, torch.bfloat16).requires_grad_()
    single, autocast = half.detach().float().requires_grad_(), torch.autocast(device.type, torch.bfloat16)
    expected = USES[name](single)
    weights = torch.randn_like(expected)
    (gradient,) = torch.autograd.grad(expected, single, weights)
    # From float32, the gradient has all its digits too.
    for k, tolerance in ((half, 5e-2), (single, 1e-4)):
        with autocast:
            result = USES[name](k)
        with autocast if backward_inside else contextlib.nullcontext():
            assert_near(torch.autograd.grad(result, k, weights)[0], gradient.to(k.dtype), tolerance)
        assert_near(result, expected, 1e-4)


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_operators_product_is_its_matvec_with_autocast_off(dtype, backward_inside, device):
    """Its backward pass is torch's own, which on CUDA rounds a dense product if it is called under autocast."""
    k, autocast = (1 + torch.rand(N)).to(device, dtype).requires_grad_(), torch.autocast(device.type, torch.bfloat16)
    single, L = k.float(), gallery.poisson((N,), dtype=torch.float32, device=device)
    expected = L @ single + single.diag() @ single
    with autocast:
        result = operator_of(k) @ k
    assert_near(result, expected, 1e-6)
    weights = torch.randn_like(expected)
    with autocast if backward_inside else contextlib.nullcontext():
        gradients = [torch.autograd.grad(y, k, weights)[0] for y in (result, expected)]
    assert_near(*gradients, 1e-4 if dtype == torch.float32 else 5e-2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_network_feeds_a_solve(compiled, device):
    network, features = torch.nn.Linear(3, N).to(device), torch.randn(2, 3).to(device)

    def loss(solve, multiply, prepare):
        k = network(features).sigmoid() + 1
        A = prepare(gallery.poisson((N,), k))
        return multiply(A, solve(A, k)[..., None].square()).float().sum()

    def ours():
        return loss(tsolve.solve, tsolve.matmul, lambda A: A)

    torch.compiler.reset()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        losses = ours(), loss(lambda A, b: torch.linalg.solve(A, b.float()), torch.matmul, dense_twin)
    assert_near(*(torch.autograd.grad(each, network.weight)[0] for each in losses), 5e-2)
