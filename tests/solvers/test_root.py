"""`root`: its results, its failures and its refusals. tests/autodiff/test_root_derivatives.py has the modes."""

import gc
import weakref

import numpy as np
import pytest
import scipy.optimize
import torch

import tsolve
from tsolve import gallery

JACOBIANS = ["matrix-free", "pattern", "callable"]


def bratu(kind, device="cpu", dtype=torch.float64, shape=(9, 8)):
    """A x = c exp(x), as (f, jacobian, A)."""
    A = gallery.poisson(shape, dtype=torch.float64, device=device).to(dtype)
    A = A / A.diagonal().abs().max()

    def jacobian(x, c):
        return A - tsolve.diags(c * x.exp())

    return lambda x, c: A @ x - c * x.exp(), dict(zip(JACOBIANS, (None, A.pattern, jacobian), strict=True))[kind], A


def vector(*entries):
    return torch.tensor(entries, dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize("kind", JACOBIANS)
def test_the_root_and_its_gradient_are_those_of_dense_newton(kind, dtype, device):
    f, jacobian, A = bratu(kind, device, dtype)
    c = (0.015 * torch.rand(72, dtype=dtype)).to(device).requires_grad_()
    x, info = tsolve.root_ex(f, torch.zeros_like(c), (c,), jacobian=jacobian)
    wide = torch.promote_types(dtype, torch.float64)
    expected, dense = torch.zeros_like(c, dtype=wide), A.to_dense().to(wide)
    for _ in range(12):
        source = c * expected.exp()
        expected = expected - torch.linalg.solve(dense - source.diag(), dense @ expected - source)
    tolerance = 1e-8 if dtype == wide else 3e-5
    assert (x - expected).norm() <= tolerance * expected.norm()
    ours, theirs = (torch.autograd.grad(y.abs().square().sum(), c)[0] for y in (x, expected))
    assert (ours - theirs).norm() <= 10 * tolerance * theirs.norm()
    assert info.converged
    assert info.adjoint.converged
    assert len(info.history) == info.iterations + 1 <= 8
    assert float(info.residual) == pytest.approx(float((f(x, c).norm() / c.norm()).detach()), abs=tolerance)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_colouring_fills_an_unsymmetric_pattern_with_duplicates(index_dtype, device):
    n = 60
    rows, cols = (torch.cat((torch.randint(n, (200,)), torch.arange(n))).to(device) for _ in range(2))
    rows, cols, b = rows.repeat(2), cols.repeat(2), torch.randn(n, dtype=torch.float64).to(device)

    def f(x):
        return (4 * x - b).index_add(0, rows, 0.1 * (x[rows] + 2 * x[cols]).sin())

    x = tsolve.root(f, torch.zeros_like(b), jacobian=tsolve.Pattern(rows.to(index_dtype), cols.to(index_dtype), (n, n)))
    expected = scipy.optimize.fsolve(lambda x: f(b.new_tensor(x)).cpu().numpy(), np.zeros(n), xtol=1e-12)
    torch.testing.assert_close(x, b.new_tensor(expected), rtol=1e-9, atol=1e-10)


def test_the_reverse_passes_do_not_grow_with_the_mesh():
    def passes(side):
        (f, pattern, _), seen = bratu("pattern", shape=(side, side)), []

        def counting(x, c):
            value = f(x, c)
            if value.requires_grad:
                value.register_hook(seen.append)
            return value

        tsolve.root_ex(counting, vector(0).repeat(side**2), vector(1e-4), jacobian=pattern, max_iterations=1)
        return len(seen)

    assert 5 <= passes(12) == passes(40) <= 12


@pytest.mark.parametrize("kind", JACOBIANS[:2])
@pytest.mark.parametrize("unit", [1e-150, 1e-20, 1e20, 1e150])
def test_the_units_of_x_and_f_do_not_matter(kind, unit):
    f, jacobian, _ = bratu(kind)
    zero, c = vector(0).repeat(72), vector(0.01)
    x = tsolve.root(lambda x: f(x / unit, c) * unit**0.5, zero, jacobian=jacobian)
    torch.testing.assert_close(x / unit, tsolve.root(f, zero, c, jacobian=jacobian), rtol=1e-8, atol=0)


def test_a_penalty_does_not_hide_the_other_equations():
    f, pattern, _ = bratu("pattern")
    zero, c, is_fixed = vector(0).repeat(72), vector(0.01), torch.arange(72) < 8
    x = tsolve.root(lambda x: f(x, c) + 1e30 * is_fixed.double() * (3 * x - 0.1), zero, jacobian=pattern)
    expected = tsolve.root(lambda x: torch.where(is_fixed, 3 * x - 0.1, f(x, c)), zero)
    torch.testing.assert_close(x, expected, rtol=1e-8, atol=0)


def test_a_large_unknown_does_not_hide_a_small_one():
    diagonal = tsolve.eye(2).pattern
    x = tsolve.root(lambda x: torch.stack((x[0] - 1e12, x[1].exp() - 2)), vector(0, 9), jacobian=diagonal)
    torch.testing.assert_close(x, vector(1e12, np.log(2)), rtol=1e-8, atol=0)


@pytest.mark.parametrize(
    ("f", "start", "expected"),
    [
        pytest.param(lambda x: (x - 1).atan(), 50.0, 1.0, id="full steps diverge"),
        pytest.param(lambda x: x.log() - 1, 100.0, np.e, id="a full step leaves the domain"),
        pytest.param(lambda x: x.exp() - 2, 60.0, np.log(2), id="f(x0) is huge"),
        pytest.param(lambda x: x.exp() - 2, -25.0, np.log(2), id="a full step overflows"),
        pytest.param(lambda x: (x - 1).log(), 1 + 1e-10, 2.0, id="the start is beside a pole"),
        pytest.param(lambda x: (x - 1) ** 2, 3.0, 1.0, id="the root is double"),
        pytest.param(lambda x: x + x**3, 3.0, 0.0, id="the root is zero"),
        pytest.param(lambda x: x.mul_(2).sub_(1), 3.0, 0.5, id="f works in place"),
    ],
)
def test_hard_starts(f, start, expected):
    x0 = torch.full((2, 3), start, dtype=torch.float64)
    torch.testing.assert_close(tsolve.root(f, x0), torch.full_like(x0, expected), rtol=1e-8, atol=0)
    assert (x0 == start).all()


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-7), (torch.float32, 5e-7), (torch.float64, 1e-15)])
def test_a_small_step_on_a_steep_function_is_not_convergence(dtype, gap):
    start = torch.tensor(1 - gap, dtype=dtype)
    expected = scipy.optimize.brentq(lambda c: c - 1 + 0.1 * np.log(c / (1 - c)), 0.5, 0.9)
    assert float(tsolve.root(lambda c: c - start + 0.1 * (c / (1 - c)).log(), start)) == pytest.approx(expected, 1e-5)


def test_a_large_unknown_does_not_hide_an_equation_without_a_root():
    with pytest.raises(tsolve.SolveError):
        tsolve.root(lambda x: torch.stack((x[0] - 1e6, x[1] ** 2 + 1)), torch.tensor([0.0, 3.0]))


def test_cancellation_inside_f_gives_a_warning():
    with pytest.warns(tsolve.PrecisionWarning, match="about [345] digits"):
        x = tsolve.root(lambda x: x.exp() - 1 - 1e-3, torch.zeros(1))
    assert float(x) == pytest.approx(np.log1p(1e-3), 1e-3)


def test_contact_takes_few_steps_though_its_branches_differ_in_units():
    A = gallery.poisson((32, 32), dtype=torch.float64) * 33**2
    x, info = tsolve.root_ex(lambda x: (A @ x - 5).maximum(x - 0.2), vector(0).repeat(1024), jacobian=A.pattern)
    slack, gap = 5 - A @ x, 0.2 - x
    assert info.converged
    assert info.iterations <= 2 * 13  # Undamped steps take 13.
    assert min(slack.min(), gap.min(), -(slack * gap).abs().max()) > -1e-9
    assert 0 < (gap < 1e-9).sum() < 1024


def test_f_may_differentiate_an_energy():
    def forces(x, p):
        return torch.autograd.grad((x**4 / 4 - p * x).sum(), x, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(lambda p: tsolve.root(forces, vector(1, 1), p), vector(8, 27).requires_grad_())


def test_autocast_does_not_reach_f():
    A, b = torch.eye(3) + 0.1 * torch.rand(3, 3), torch.rand(3)
    with torch.autocast("cpu"):
        x = tsolve.root(lambda x: (A @ x[:, None])[:, 0] - b, b)
    torch.testing.assert_close(x, torch.linalg.solve(A, b))


def test_no_step_s_graph_waits_for_the_garbage_collector():
    inputs = []
    gc.disable()
    try:
        tsolve.root(lambda x: inputs.append(weakref.ref(x)) or x**3 - 2, vector(1, 2))
        assert not any(reference() is not None for reference in inputs)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", JACOBIANS)
def test_a_start_at_the_root_is_accepted(kind):
    (f, jacobian, _), c = bratu(kind), vector(0.01).repeat(72)
    first = tsolve.root(f, torch.zeros_like(c), c, jacobian=jacobian)
    second, info = tsolve.root_ex(f, first, c, jacobian=jacobian)
    assert info.converged
    assert info.iterations <= 4
    torch.testing.assert_close(second, first, rtol=1e-9, atol=0)


def test_atol_and_the_linear_options_take_effect():
    (f, pattern, _), c, used = bratu("pattern"), vector(0.01).repeat(72), []

    def method(A, b):
        used.append(A)
        return torch.linalg.solve(A.to_dense(), b)

    x, info = tsolve.root_ex(f, torch.zeros_like(c), c, jacobian=pattern, atol=1e-2, linear={"method": method})
    assert 1e-6 < f(x, c).norm() <= 1e-2
    assert len(used) == info.iterations == 1


def test_a_tolerance_beyond_the_dtype_gives_a_warning():
    f, pattern, _ = bratu("pattern", dtype=torch.float32)
    with pytest.warns(tsolve.PrecisionWarning, match=r"about [5-8] digits") as caught:
        tsolve.root(f, torch.zeros(72), torch.tensor(0.01), jacobian=pattern, rtol=1e-12)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("kind", JACOBIANS)
def test_past_the_fold_there_is_no_root(kind, device):
    f, jacobian, _ = bratu(kind, device)
    c = vector(0.1).repeat(72).to(device)
    with pytest.raises(tsolve.SolveError, match="found no root") as caught:
        tsolve.root(f, torch.zeros_like(c), c, jacobian=jacobian, max_iterations=15)
    x, info = caught.value.x, caught.value.info
    assert not info.converged
    assert float(info.history[-1]) == pytest.approx(float(f(x, c).norm() / c.norm()))


@pytest.mark.parametrize(
    ("f", "start", "statuses"),
    [(lambda x: x**2 + 1, 3, (3, 4)), (torch.exp, 0, (3,)), (torch.log, -1, (9,)), (lambda x: x**2 - 1, 0, (8,))],
)
def test_root_ex_reports_a_failure(f, start, statuses):
    assert tsolve.root_ex(f, vector(start), jacobian=tsolve.eye(1).pattern)[1].status in statuses


def test_a_singular_root_has_no_gradient():
    p, options = vector(0).requires_grad_(), {"jacobian": tsolve.eye(1).pattern}
    with pytest.raises(tsolve.SolveError):
        tsolve.root(lambda x, p: x**2 - p, vector(0), p, **options).sum().backward()
    x, info = tsolve.root_ex(lambda x, p: x**2 - p, vector(0), p, **options)
    with pytest.warns(RuntimeWarning, match="derivative of root failed"):
        x.sum().backward()
    assert not info.adjoint.converged


@pytest.mark.parametrize("value", [0, 1])
def test_a_function_that_changed_before_the_backward_pass_is_refused(value):
    p, total = vector(value).requires_grad_(), 0
    for load in (1, 2):
        total = total + tsolve.root(lambda x, p: x**3 - 2 - load * p, vector(1), p)  # noqa: B023
    with pytest.raises(RuntimeError, match="f has changed"):
        total.backward()


def test_it_runs_in_inference_mode():
    with torch.inference_mode():
        x = tsolve.root(lambda x, p: p * x * x - 1, vector(1, 1), vector(4, 9))
    torch.testing.assert_close(x, vector(1 / 2, 1 / 3))


def test_no_unknowns():
    assert tsolve.root(torch.sin, vector()).shape == (0,)


def coupled(x):
    return x + 0.1 * x.flip(0) ** 2 - 1


CAPTURED = vector(1).requires_grad_()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"f": 3}, TypeError, "f must be callable"),
        ({"f": lambda x: x[:1]}, ValueError, "f must return shape"),
        ({"f": lambda x: x.float()}, TypeError, "f returned torch.float32"),
        ({"f": lambda x: x - CAPTURED}, ValueError, "not among the params"),
        ({"f": lambda x: x.detach() - 1}, ValueError, "no dependence of f on x"),
        ({"f": lambda x: x * x.abs() - 1, "x0": vector(2, 3) + 1j}, ValueError, "not holomorphic"),
        ({"x0": torch.ones(2, dtype=torch.int64)}, TypeError, "x0"),
        ({"params": [1.0]}, TypeError, "params must be dense tensors"),
        ({"jacobian": "auto"}, TypeError, "jacobian must be None"),
        ({"jacobian": tsolve.eye(3).pattern}, ValueError, "x0 has 2 entries"),
        ({"jacobian": tsolve.eye(2).pattern}, ValueError, "outside the Pattern"),
        ({"jacobian": lambda x: tsolve.eye(2, dtype=x.dtype)}, ValueError, "differs from autograd's"),
        ({"jacobian": lambda x: tsolve.eye(3, dtype=x.dtype)}, ValueError, "jacobian must return shape"),
        ({"rtol": -1.0}, ValueError, "rtol"),
        ({"max_iterations": 1.5}, TypeError, "max_iterations"),
        ({"linear": {"atol": 1.0}}, ValueError, "linear takes no 'atol'"),
        ({"linear": {"method": "direct"}}, ValueError, "needs the matrix's entries.*unless jacobian="),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        tsolve.root(**{"f": coupled, "x0": vector(2, 3)} | changes)
