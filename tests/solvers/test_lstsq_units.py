"""lstsq on rows and columns of very different sizes, against the unscaled problem or exact arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
import torch
from problems import DTYPES, assert_near, default_rtol, random_like
from rectangular import dense_lstsq, full_rank, shapes, with_gradients

import tsolve
from tsolve import SolveError, lstsq

precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def double(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def by_normal_equations(A, b):
    return dense_lstsq(double(A), double(b))


def units(like, *shape):
    """Over 24 orders of magnitude, or 12 in single precision."""
    decades = 12 if double(like).dtype == like.dtype else 6
    return (10 ** (decades * (2 * torch.rand(shape, dtype=torch.float64) - 1))).to(like.real)


def as_operator(A):
    return tsolve.LinearOperator(lambda x, M: M @ x, A.shape, (A,))


def assert_all_near(actual, expected, factor=10):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs.to(ours), factor * default_rtol(ours.dtype))


def exact_pseudoinverse(A):
    """Of a real matrix with independent columns, by the normal equations in fractions."""
    system = A.T @ np.hstack((A, np.eye(len(A), dtype=object)))
    for k, row in enumerate(system):
        row /= row[k]
        system -= np.outer(system[:, k] * (np.arange(len(system)) != k), row)
    return system[:, len(system) :]


def fractions(tensor):
    return np.frompyfunc(Fraction, 1, 1)(tensor.double().cpu().numpy())


def rounded(array):
    return torch.from_numpy(array.astype(float))


def exact_with_gradients(A, b, weights, damp):
    """x, and the gradients of weights · x for A and b."""
    A, b, weights, (height, width) = fractions(A), fractions(b), fractions(weights), A.shape
    M = A if height >= width else A.T
    inverse = exact_pseudoinverse(np.vstack((M, Fraction(damp) * np.eye(M.shape[1], dtype=object))))
    gram, inverse = inverse @ inverse.T, inverse[:, : len(M)]
    if height >= width:
        x, for_b = inverse @ b, weights @ inverse
        from_residual = np.outer(b - A @ x, gram @ weights)
    else:
        x, for_b = b @ inverse, inverse @ weights
        from_residual = np.outer(gram @ b, weights - for_b @ A)
    return map(rounded, (x, from_residual - np.outer(for_b, x), for_b))


def test_a_large_feature_does_not_drop_the_intercept(device):
    t = torch.linspace(0, 1, 20, device=device)
    x = lstsq(torch.stack((torch.ones_like(t), 1e7 * t), 1), 5 + 2 * t)
    torch.testing.assert_close(x, t.new_tensor([5, 2e-7]), rtol=1e-5, atol=0)


def test_columns_over_eight_orders_of_magnitude(device):
    A = full_rank(400, 60, device=device)
    b, sizes = random_like(A, 400), torch.logspace(-4, 4, 60, dtype=A.dtype, device=device)
    assert_all_near(
        with_gradients(lambda A, b: lstsq(A * sizes, b) * sizes, A, b), with_gradients(by_normal_equations, A, b), 1
    )


@shapes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["batch", "members", "operator"])
def test_the_units_of_the_short_side_do_not_matter(shape, dtype, kind, device):
    """They are those of x for a tall matrix, and those of b for a wide one."""
    batch = () if kind == "operator" else (3,)
    A = full_rank(*batch, *shape, dtype=dtype, device=device)
    b, sizes, is_tall = random_like(A, *batch, shape[0], 2), units(A, *batch, 6, 1), shape[0] > shape[1]
    if batch:
        sizes[0] = 1
    stored = tsolve.as_sparse(A.to_sparse() if kind == "members" else A)

    def ours(values, b):
        A = stored.with_values(values * stored_sizes)
        A = as_operator(A.to_dense()) if kind == "operator" else A
        return lstsq(A, b) * sizes if is_tall else lstsq(A, b * sizes)

    def theirs(values, b):
        return by_normal_equations(stored.with_values(values).to_dense(), b)

    # The size of each stored entry is the gradient of a weighted sum.
    _, pullback = torch.func.vjp(lambda values: stored.with_values(values).to_dense(), stored.values.real)
    (stored_sizes,) = pullback((sizes.mT if is_tall else sizes).expand(A.shape))
    assert_all_near(with_gradients(ours, stored.values, b), with_gradients(theirs, stored.values, b))


@pytest.mark.parametrize("seed", range(48))
def test_any_scaling_against_exact_arithmetic(seed, device):
    torch.manual_seed(seed)
    shape, dtype = [(9, 4), (4, 9), (4, 4)][seed % 3], [torch.float32, torch.float64][seed // 3 % 2]
    B, damp = full_rank(*shape, dtype=dtype, device=device), 0.125 * (seed >= 24)
    rows, cols = units(B, shape[0]), units(B, shape[1])
    penalties = rows.max() ** (torch.arange(shape[0], device=device) % 3 == 0)
    scalings = (rows, cols**0), (rows**0, cols), (rows.sqrt(), cols.sqrt()), (penalties, cols**0)
    rows, cols = scalings[seed // 6 % 4]
    sizes = rows[:, None] * cols
    A, b, weights = B * sizes, rows * random_like(B, shape[0]), cols * random_like(B, shape[1])

    x = lstsq(A.requires_grad_(), b.requires_grad_(), damp=damp)
    actual = x.detach(), *torch.autograd.grad(x, (A, b), weights)
    expected = exact_with_gradients(A.detach(), b.detach(), weights, damp)
    for ours, theirs, unit in zip(actual, expected, (cols, sizes * (B != 0), rows), strict=True):
        assert_near(unit * ours, unit * theirs.to(ours), 10 * default_rtol(dtype))


@shapes
def test_forward_mode_and_second_order(shape, device):
    A = full_rank(*shape, device=device) + 0.01
    b, sizes, direction = random_like(A, shape[0]), units(A, 6), random_like(A, *shape)

    def ours(A):
        return lstsq(A * sizes, b) * sizes if shape[0] > shape[1] else lstsq(A * sizes[:, None], b * sizes)

    def derivatives(function):
        gradient = torch.func.grad(lambda A: function(A).square().sum())
        return [torch.func.jvp(f, (A,), (direction,))[1] for f in (function, gradient)]

    assert_all_near(derivatives(ours), derivatives(lambda A: by_normal_equations(A, b)))


@precisions
@pytest.mark.parametrize("wide", [False, True])
def test_dependent_columns_get_the_solution_that_is_shortest_in_the_users_units(dtype, wide, device):
    # The first feature appears again in other units.
    F = full_rank(9, 4, dtype=dtype, device=device)
    sizes = F.new_tensor([1, 2.0**-16, 2.0**16, 1, 2.0**10])
    G = torch.eye(4, dtype=dtype, device=device)[:, [0, 1, 2, 3, 0]] * sizes
    inverse = rounded(exact_pseudoinverse(fractions(G.T)).T @ exact_pseudoinverse(fractions(F))).to(F)
    A, inverse = ((F @ G).T, inverse.T) if wide else (F @ G, inverse)
    of_b, of_x = (sizes, 1) if wide else (1, sizes)
    b = random_like(A, len(A))
    assert_all_near(
        with_gradients(lambda b: of_x * lstsq(A, of_b * b), b),
        with_gradients(lambda b: of_x * (inverse @ (of_b * b)), b),
    )
    with pytest.raises(SolveError, match="rank-deficient"):
        lstsq(A.requires_grad_(), b).sum().backward()


def test_a_column_that_is_the_rounded_sum_of_two_others(device):
    F, G = full_rank(8, 30, 10), torch.eye(10, 11, dtype=torch.float64)
    G[:2, 10], G[0, 0] = 1, 2**20
    b = random_like(F, 8, 30, 1)
    expected = rounded(exact_pseudoinverse(fractions(G.T)).T) @ torch.linalg.pinv(F) @ b
    assert_all_near([lstsq((F @ G).to(device, torch.float32), b.to(device, torch.float32))], [expected])


@precisions
def test_a_large_regression_with_redundant_indicators(dtype, device):
    height, groups = 20_000, 240
    indicators = torch.eye(groups)[torch.arange(height) % groups]
    X = torch.cat((torch.ones(height, 1), indicators, torch.randn(height, 2)), 1).double()
    b, sizes = X @ random_like(X, groups + 3) + random_like(X, height), X.new_ones(groups + 3)
    sizes[-2:] = X.new_tensor([1e-7, 1e7])
    x = lstsq((X * sizes).to(dtype).to_sparse().to(device), b.to(device, dtype))
    assert_all_near([x.cpu() * sizes.to(dtype)], [torch.linalg.pinv(X.T @ X, rtol=1e-10) @ (b @ X)], 1)


@precisions
def test_a_light_row_that_alone_fixes_the_mean(dtype, device):
    steps = torch.eye(12, dtype=dtype, device=device).diff(dim=0)
    A, x = torch.cat((steps, 2 * steps, steps.new_full((1, 12), 2.0**-40))), torch.arange(12).to(steps)
    assert_all_near([lstsq(A, A @ x)], [x], 1)


def test_the_gradient_for_heavy_rows(device):
    A = full_rank(60, 20, device=device) + 0.01
    b, weights = random_like(A, 60), A.new_ones(60)
    weights[:5] = 1e6

    def by_constraints(A, b):
        """The limit of infinite weights, from which these differ by 1e-12."""
        C, B = A[:5], A[5:]
        K = torch.cat((torch.cat((B.T @ B, C.T), 1), torch.nn.functional.pad(C, (0, 5))))
        return torch.linalg.solve(K, torch.cat((b[5:] @ B, b[:5])))[:20]

    ours = with_gradients(lambda A, b: lstsq(weights[:, None] * A, weights * b), A, b)
    assert_all_near(ours, with_gradients(by_constraints, A, b))


def test_the_gradient_for_heavy_rows_in_a_large_batch(device):
    A = full_rank(200, 4, 4, device=device) + 0.01
    b, weights = random_like(A, 200, 4, 1), A.new_tensor([[1], [1e6], [1e6], [1e6]])
    ours = with_gradients(lambda A, b: lstsq(weights * A, weights * b), A, b)
    assert_all_near(ours, with_gradients(torch.linalg.solve, A, b))


def test_a_large_b_in_an_empty_row_does_not_loosen_the_tolerance(device):
    A = full_rank(60, 20, device=device)
    b = random_like(A, 60)
    A[-1], b[-1] = 0, 1e20
    assert_all_near([lstsq(A, b)], [by_normal_equations(A[:-1], b[:-1])], 1)


@precisions
def test_an_operators_rounding_errors_are_not_taken_for_small_columns(dtype, device):
    kernels = torch.tensor([[3, 1, 0.5] + [0] * 37, [1, -2, 0.3] + [0] * 37], dtype=dtype, device=device)

    def convolve(x):
        """The last ten elements of x have no effect."""
        return torch.fft.irfft(torch.fft.rfft(x, 40) * torch.fft.rfft(kernels))[:, :20].flatten()

    A = torch.from_numpy(np.vstack([scipy.linalg.circulant(kernel)[:20, :30] for kernel in kernels.tolist()]))
    b = random_like(kernels, 40)
    x = lstsq(tsolve.LinearOperator(convolve, (40, 30)), b)
    assert_all_near([x], [torch.linalg.pinv(A) @ b.double().cpu()])
