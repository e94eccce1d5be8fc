"""The derivatives of `eigsh`, against dense torch, and against finite differences at repeated eigenvalues."""

import gc
import weakref

import pytest
import torch
from modes import MODES, REAL_ONLY, N, assert_trees_close
from problems import assert_near
from torch.utils.checkpoint import checkpoint

import tsolve
from tsolve import gallery
from tsolve._solvers.direct.multifrontal import Multifrontal

DOUBLE = torch.float64


def dense_eigsh(A, M, chosen):
    weights, U = torch.linalg.eigh(M)
    root = U * weights.rsqrt() @ U.mH
    values, Y = torch.linalg.eigh(root @ A @ root)
    return values[chosen], root @ Y[:, chosen]


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_every_mode(mode, dtype, device):
    rows, cols = torch.cartesian_prod(*[torch.arange(N, device=device)] * 2).T
    pattern, steps = tsolve.Pattern(rows, cols, (N, N)), torch.arange(1, N + 1, device=device).diag()

    def pencil(theta, b):
        upper = (theta[:N, None] * theta[1:]).triu()
        return upper + upper.mH + steps.flip(0, 1), 0.1 * b @ b.mH + steps

    def result(values, X):
        return (X * values) @ X.mH

    def ours(theta, b):
        A, M = (tsolve.SparseMatrix(pattern, each.flatten()) for each in pencil(theta, b))
        return result(*tsolve.eigsh(A, 2, M=M, rtol=1e-12))

    def theirs(theta, b):
        return result(*dense_eigsh(*pencil(theta, b), slice(2)))

    theta, b = (0.5 * torch.randn(5, dtype=dtype)).to(device), torch.randn(N, 2, dtype=dtype).to(device)
    if mode is REAL_ONLY["reverse over forward"]:  # torch's eigh gives NaN in that mode.
        expected = torch.func.jacrev(torch.func.jacrev(theirs))(theta, b)
    else:
        expected = mode(theirs, theta, b)
    assert_trees_close(mode(ours, theta, b), expected)


def operator(A):
    return tsolve.LinearOperator(lambda x, values: A.with_values(values) @ x, A.shape, (A.values,))


@pytest.mark.parametrize(
    ("as_given", "wanted", "dtype"),
    [
        *(
            ("stored", wanted, dtype)
            for wanted in ("smallest", "largest", "interior")
            for dtype in (DOUBLE, torch.complex128)
        ),
        ("stored", "smallest", torch.float32),
        ("stored", "interior", torch.complex64),
        ("operator", "smallest", DOUBLE),
        pytest.param("operator", "interior", DOUBLE, marks=pytest.mark.exhaustive),
        ("operator", "largest", torch.complex128),
    ],
)
def test_gradients_and_hessian_products_on_a_mesh(as_given, wanted, dtype, device):
    L = gallery.poisson((15, 14), 1 + torch.rand(15, 14, dtype=DOUBLE)).to(device)
    wide = torch.promote_types(dtype, DOUBLE)
    noise, mass = (
        torch.rand(size, dtype=kind).to(device) for size, kind in ((L.pattern.nnz, dtype), (210, dtype.to_real()))
    )
    weights = torch.rand(210, 3, dtype=DOUBLE).to(device)
    directions = [torch.randn_like(each) for each in (noise, mass)]

    def derivatives(solver, dtype):
        inputs = noise.to(dtype).requires_grad_(), mass.to(dtype.to_real()).requires_grad_()
        half = L.with_values(L.values.to(dtype) / 2 + 0.05 * inputs[0])
        values, X = solver(half + half.mH, tsolve.diags(1 + inputs[1].to(dtype)))
        loss = (values.square() * weights[0]).sum() + (X.abs().square() * weights).sum()
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        seconds = torch.autograd.grad(
            gradients, inputs, [d.to(g.dtype) for d, g in zip(directions, gradients, strict=True)]
        )
        return values, *gradients, *seconds

    def ours(A, M):
        options = {"sigma": 2.5} if wanted == "interior" else {"which": wanted}
        return tsolve.eigsh(A if as_given == "stored" else operator(A), 3, M=M, **options)

    def theirs(A, M):
        root = M.values.real.rsqrt()[:, None]
        values, Y = torch.linalg.eigh(root * A.to_dense() * root.T)
        keys = {"smallest": values, "largest": -values, "interior": (values - 2.5).abs()}[wanted]
        chosen = keys.argsort()[:3].sort().values
        return values[chosen], root * Y[:, chosen]

    for actual, expected in zip(derivatives(ours, dtype), derivatives(theirs, wide), strict=True):
        assert (actual - expected).norm() <= (1e-6 if dtype == wide else 2e-3) * expected.norm()


def on_a_square(loss, k, side, device="cpu", dtype=DOUBLE):
    """Its second and third eigenvalues are equal, until the coefficient or the mass changes."""

    def function(fields):
        return loss(*tsolve.eigsh(gallery.poisson((side, side), fields[0]), k, M=tsolve.diags(fields[1].flatten())))

    return function, torch.ones(2, side, side, dtype=dtype, device=device)


def of_the_subspace(values, X):
    weights = torch.arange(len(X), device=X.device).cos()[:, None]
    return values[1:].sum() + (weights * X[:, 1:] ** 2).sum() + ((X[:, 1:] @ X[3, 1:]) ** 4).sum()


@pytest.mark.parametrize("side", [4, 14])
def test_a_loss_on_the_subspace_of_a_repeated_eigenvalue(side, device):
    f, x = on_a_square(of_the_subspace, 3, side, device)
    v, gradient, h = torch.randn_like(x), torch.func.grad(f), 1e-4
    slope = (f(x + h * v) - f(x - h * v)) / (2 * h)
    assert_near((gradient(x) * v).sum(), slope, 1e-5)
    assert_near(torch.autograd.functional.vhp(f, x, v)[1], (gradient(x + h * v) - gradient(x - h * v)) / (2 * h), 1e-4)
    with pytest.warns(RuntimeWarning, match="some eigenvalues are repeated"):
        assert_near(torch.func.jvp(f, (x,), (v,))[1], slope, 1e-5)
    assert_near(gradient(x.float()).double(), gradient(x), 1e-4)


def test_a_symmetric_function_of_repeated_eigenvalues_has_a_gradient_and_its_hessian_is_refused():
    f, x = on_a_square(lambda values, _: values.square().sum(), 3, 5)
    v = torch.randn_like(x)
    assert_near((torch.func.grad(f)(x) * v).sum(), (f(x + 1e-5 * v) - f(x - 1e-5 * v)) / 2e-5, 1e-6)
    with pytest.raises(RuntimeError, match="tells apart"):
        torch.autograd.functional.vhp(f, x, v)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize(
    ("loss", "k", "words"),
    [
        (lambda values, X: values[1], 3, "tells apart"),
        (lambda values, X: X[:20, 1].square().sum(), 3, "tells apart"),
        (lambda values, X: 300 * values[0] + values[1], 3, "tells apart"),
        (lambda values, X: values.sum(), 2, "only some pairs"),
        (lambda values, X: X[:20].square().sum(), 2, "only some pairs"),
    ],
)
def test_a_loss_without_a_derivative_raises(loss, k, words, dtype):
    f, x = on_a_square(loss, k, 14, dtype=dtype)
    with pytest.raises(RuntimeError, match=words):
        f(x.requires_grad_()).backward()


@pytest.mark.filterwarnings("ignore:some eigenvalues are repeated")
@pytest.mark.parametrize("hessian", [torch.func.hessian, lambda f: torch.func.jacrev(torch.func.jacfwd(f))])
def test_a_mixed_mode_checks_the_loss_as_reverse_mode_does(hessian, device):
    def on_a_plane(loss):
        f, x = on_a_square(loss, 3, 4, device)
        directions = torch.randn(*x.shape, 2, dtype=DOUBLE).to(device)
        return lambda t: f(x + directions @ t)

    f, zero = on_a_plane(of_the_subspace), torch.zeros(2, dtype=DOUBLE, device=device)
    step, gradient = zero.new_tensor([1e-4, 0]), torch.func.grad(f)
    assert_near(hessian(f)(zero)[0], (gradient(step) - gradient(-step)) / 2e-4, 1e-4)
    for loss in (lambda values, _: values.square().sum(), lambda values, _: values[1]):
        with pytest.raises(RuntimeError, match="tells apart"):
            hessian(on_a_plane(loss))(zero)


def test_forward_mode_gives_nan_for_just_the_pairs_of_a_cluster_that_k_cuts(device):
    f, x = on_a_square(lambda values, X: torch.cat((values[None], X)), 2, 5, device)
    v = torch.randn_like(x)
    with pytest.warns(RuntimeWarning, match="k takes only some pairs"):
        tangents = torch.func.jvp(f, (x,), (v,))[1]
    assert_near(tangents[:, 0], (f(x + 1e-5 * v) - f(x - 1e-5 * v))[:, 0] / 2e-5, 1e-6)
    assert tangents[:, 1].isnan().all()


@pytest.mark.parametrize(("held", "k", "which"), [(3, 6, "largest"), (96, 3, "smallest")])
def test_the_gradient_beside_a_penalty_is_that_of_the_free_unknowns(held, k, which, device):
    L = gallery.poisson((12, 12), 1 + torch.rand(12, 12, dtype=DOUBLE)).to(device)
    extra, penalty, weights = torch.rand(3, 144, dtype=DOUBLE).to(device)
    penalty = 1e30 * penalty * (torch.arange(144, device=device) < held)

    def gradient(values, X):
        return torch.autograd.grad(values.square().sum() + (weights[held:] @ X.square()).sum(), extra)[0]

    values, X = tsolve.eigsh(L + tsolve.diags(extra.requires_grad_() + penalty), k, which=which)
    free_values, Y = torch.linalg.eigh((L.to_dense() + extra.diag())[held:, held:])
    chosen = slice(3) if which == "smallest" else slice(-3, None)
    assert_near(gradient(values[:3], X[held:, :3]), gradient(free_values[chosen], Y[:, chosen]), 1e-7)


def test_a_simple_pair_has_a_gradient_beside_a_cluster_that_k_cuts():
    f, x = on_a_square(lambda values, X: values[0] + X[:20, 0].sum(), 2, 14)
    assert torch.autograd.gradcheck(f, x.requires_grad_(), fast_mode=True)


def test_a_second_derivative_at_a_nearly_repeated_eigenvalue_gives_a_warning():
    f, x = on_a_square(of_the_subspace, 3, 6)
    x += 1e-6 * torch.rand_like(x)
    assert_near(torch.func.grad(f)(x), torch.func.grad(f)(torch.ones_like(x)), 1e-4)
    with pytest.warns(tsolve.PrecisionWarning, match="nearly equal"):
        torch.autograd.functional.vhp(f, x, x)


def test_the_lowest_eigenvalue_of_a_fine_mesh_has_a_gradient_in_single_precision():
    extra = torch.zeros(6000, requires_grad=True)
    tsolve.eigsh(gallery.poisson((6000,), dtype=torch.float32) + tsolve.diags(extra), 2).eigenvalues[0].backward()
    assert_near(extra.grad, (torch.arange(1, 6001) * torch.pi / 6001).sin() ** 2 * 2 / 6001, 1e-5)


def test_the_phase_of_a_complex_vector_has_no_derivative():
    diagonal = torch.tensor([1, 2 + 0j], requires_grad=True)
    with pytest.raises(RuntimeError, match="phase"):
        tsolve.eigsh(tsolve.diags(diagonal), 1).eigenvectors.imag.sum().backward()


def test_a_loss_on_eigenvalues_needs_no_solve():
    A, products = gallery.poisson((9, 8), dtype=DOUBLE), []
    extra = torch.zeros(72, dtype=DOUBLE, requires_grad=True)
    shifted = tsolve.LinearOperator(lambda x, extra: products.append(1) or A @ x + extra * x, A.shape, (extra,))
    values, X = tsolve.eigsh(shifted, 2)
    products.clear()
    values.sum().backward()
    assert len(products) <= 3
    torch.testing.assert_close(extra.grad, X.detach().square().sum(1))


@pytest.mark.parametrize(
    "wrapped",
    [
        pytest.param(lambda f: lambda x: checkpoint(f, x, use_reentrant=False), id="checkpoint"),
        pytest.param(lambda f: torch.compile(f, backend="aot_eager"), id="compile"),
        pytest.param(torch.autocast("cpu"), id="autocast"),
    ],
)
def test_under_a_wrapper(wrapped):
    A, extra = gallery.poisson((14, 13), dtype=torch.float32), torch.rand(182, requires_grad=True)

    def loss(extra):
        values, X = tsolve.eigsh(A + tsolve.diags(extra), 2)
        return values[0] + X[:50].square().sum()

    values, X = torch.linalg.eigh(A.to_dense().double() + extra.diag())
    expected = torch.autograd.grad(values[0] + X[:50, :2].square().sum(), extra)[0]
    assert_near(torch.autograd.grad(wrapped(loss)(extra), extra)[0], expected, 1e-4)


def test_a_batch_has_the_gradients_of_its_systems():
    coefficients = (1 + torch.rand(2, 4, 3, dtype=DOUBLE)).requires_grad_()
    assert torch.autograd.gradcheck(lambda c: tsolve.eigsh(gallery.poisson((4, 3), c), 2), coefficients, fast_mode=True)


def test_forward_mode_over_vmap(device):
    def f(coefficient):
        return tsolve.eigsh(gallery.poisson((4, 3), coefficient), 2).eigenvectors.square()

    x, v = 1 + torch.rand(2, 2, 4, 3, dtype=DOUBLE).to(device)
    slopes = (f(x + 1e-5 * v) - f(x - 1e-5 * v)) / 2e-5
    assert_near(torch.func.jvp(torch.func.vmap(f), (x,), (v,))[1], slopes, 1e-6)


def test_the_backward_pass_frees_the_factors(monkeypatch):
    made, make = [], Multifrontal.__init__
    monkeypatch.setattr(
        Multifrontal, "__init__", lambda self, *rest: made.append(weakref.ref(self)) or make(self, *rest)
    )
    f, x = on_a_square(of_the_subspace, 3, 14)
    gc.disable()
    try:
        loss = f(x.requires_grad_())
        assert sum(factors() is not None for factors in made) == 1
        loss.backward()
        assert not any(factors() for factors in made)
    finally:
        gc.enable()
