"""`tsolve.jax` gives what dense JAX gives, under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax_systems import System, assert_same, from_gallery, loss, normal, on_device  # noqa: F401

import tsolve
import tsolve.jax
from tsolve import gallery

pytestmark = pytest.mark.usefixtures("on_device")


def gradient(f):
    return jax.grad(lambda values, b: loss(f(values, b)), (0, 1))


def tangent(f):
    return lambda values, b: jax.jvp(f, (values, b), (jnp.cos(values), jnp.cos(b)))


def in_real_parts(f, values, b):
    """The loss as a function of one real vector, which `jax.hessian` needs."""

    def scalar(steps):
        return loss(f(values + jnp.cos(values) * steps[: len(values)], b + jnp.cos(b) * steps[len(values) :]))

    return scalar, jnp.zeros(len(values) + len(b), values.real.dtype)


def second(outer, inner):
    def transformation(f):
        def derivative(values, b):
            scalar, origin = in_real_parts(f, values, b)
            return outer(inner(scalar))(origin)

        return derivative

    return transformation


def several(array, axis=0):
    return jnp.stack([array, array + 0.3 * jnp.sin(array), 2 * array], axis)


def mapped(over_values, over_b):
    """Each is the axis to map over, or None."""

    def transformation(f):
        def call(values, b):
            values = values if over_values is None else several(values, over_values)
            return jax.vmap(f, (over_values, over_b))(values, b if over_b is None else several(b, over_b))

        return call

    return transformation


def scanned(f):
    return lambda values, b: lax.scan(lambda x, each: (f(each, x) + f(values, x),) * 2, b, several(values))[1]


def looped(f):
    def call(values, b):
        return lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, f(values, state[1])), (0, b))[1]

    return call


TRANSFORMATIONS = {
    "plain": lambda f: f,
    "grad": gradient,
    "jvp": tangent,
    "hessian": second(jax.jacfwd, jax.jacrev),
    "reverse over reverse": second(jax.jacrev, jax.jacrev),
    "reverse over forward": second(jax.jacrev, jax.jacfwd),
    "third derivative": lambda f: gradient(lambda values, b: tangent(gradient(f))(values, b)[1][0]),
    "grad of vmap over b": lambda f: gradient(mapped(None, 1)(f)),
    "grad of vmap over values": lambda f: gradient(mapped(1, None)(f)),
    "vmap of grad over both": lambda f: mapped(0, 1)(gradient(f)),
    "vmap of grad over b": lambda f: mapped(None, 0)(gradient(f)),
    "nested vmap": lambda f: gradient(mapped(None, 0)(mapped(0, None)(mapped(None, 0)(f)))),
    "grad of scan": lambda f: gradient(scanned(f)),
    "jvp of while_loop": lambda f: tangent(looped(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "linear_transpose": lambda f: lambda values, b: jax.linear_transpose(lambda b: f(values, b), b)(jnp.cos(b)),
}


SLOW_TO_COMPILE = "reverse over reverse", "reverse over forward", "third derivative", "checkpoint"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW_TO_COMPILE)) for name in TRANSFORMATIONS]
)
@pytest.mark.parametrize("dtype", [np.complex128, pytest.param(np.float64, marks=pytest.mark.exhaustive)])
def test_a_solve_and_a_product_under_jit(name, dtype):
    system, transformed = System(dtype, rtol=1e-12), TRANSFORMATIONS[name]
    pairs = (system.solve, system.matmul), (system.dense_solve, system.dense_matmul)
    ours, dense = (lambda v, b, pair=pair: pair[0](v, pair[1](jnp.sin(v), b)) for pair in pairs)
    assert_same(*(jax.jit(transformed(f))(system.values, system.b) for f in (ours, dense)))


@pytest.mark.parametrize("name", ["plain", "grad", "jvp", "vmap of grad over both"])
def test_without_jit(name):
    system, transformed = System(rtol=1e-12), TRANSFORMATIONS[name]
    expected = jax.jit(transformed(system.dense_solve))(system.values, system.b)
    for solve in (system.solve, system.solve_ex):
        assert_same(transformed(solve)(system.values, system.b), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_single_precision_without_x64(dtype):
    with jax.enable_x64(False):
        system = System(dtype)
        expected = jax.jit(gradient(system.dense_solve))(system.values, system.b)
        for ours in (gradient(system.solve), jax.jit(gradient(system.solve_ex))):
            assert_same(ours(system.values, system.b), expected, 1e-4)
        info = tsolve.jax.solve_ex(system.pattern, system.values, system.b)[1]
        assert [field.dtype for field in info] == [bool, np.int32, np.int32, np.float32]


def with_gradient(f):
    return lambda values, b: (f(values, b), gradient(f)(values, b))


@pytest.mark.parametrize(
    ("batch", "b_shape", "is_vector"),
    [((), (6, 1), False), ((), (6, 17), False), ((2,), (6,), True), ((2,), (2, 6), True), ((2, 1), (3, 6, 2), False)],
)
def test_columns_and_batches(batch, b_shape, is_vector):
    system = System(rtol=1e-12)
    values, b = system.values + 0.3 * normal(*batch, system.pattern.nnz), normal(*b_shape)

    def dense(values, b):
        return system.dense_solve(values, b[..., None])[..., 0] if is_vector else system.dense_solve(values, b)

    expected = jax.jit(with_gradient(dense))(values, b)
    assert_same(jax.jit(with_gradient(system.solve))(values, b), expected)
    x, info = tsolve.jax.solve_ex(system.pattern, values, b, rtol=1e-12)
    assert_same(x, expected[0])
    assert {field.shape for field in info} == {x.shape[:-1] if is_vector else (*x.shape[:-2], x.shape[-1])}


@pytest.mark.parametrize(("batch", "x_shape"), [((), (4,)), ((2,), (4,)), ((), (3, 4, 2)), ((2, 1), (3, 4, 9))])
def test_a_rectangular_product(batch, x_shape):
    system = System(shape=(7, 4))
    operands = normal(*batch, system.pattern.nnz, dtype=complex), normal(*x_shape, dtype=complex)
    assert_same(*(jax.jit(with_gradient(f))(*operands) for f in (system.matmul, system.dense_matmul)))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_product_in_half_precision(dtype):
    system = System()
    values, x = system.values.astype(dtype), system.b.astype(dtype)
    for y in (system.matmul(values, x), jax.jit(system.matmul)(values, x)):
        assert y.dtype == dtype
        assert_same(y.astype(float), system.dense_matmul(values.astype(float), x.astype(float)), 1e-2)


def test_a_batch_of_different_patterns():
    system = System()
    members = np.r_[np.zeros(19, int), np.ones(16, int)]
    rows, cols = np.r_[system.rows, system.cols[:16]], np.r_[system.cols, system.rows[:16]]
    pattern = tsolve.Pattern(jnp.asarray(rows), jnp.asarray(cols), (2, 6, 6), jnp.asarray(members))

    def ours(values, b):
        return tsolve.jax.solve_ex(pattern, values, tsolve.jax.matmul(pattern, values**2, b), rtol=1e-12)[0]

    def dense(values, b):
        A, B = (jnp.zeros((2, 6, 6)).at[members, rows, cols].add(each) for each in (values, values**2))
        return jnp.linalg.solve(A, B @ b)

    operands = jnp.r_[system.values, system.values[:16]] / 8, normal(6, 2)
    assert_same(*(jax.jit(with_gradient(mapped(None, 0)(mapped(0, None)(f))))(*operands) for f in (ours, dense)))


def test_dtypes_are_promoted_as_in_jax():
    system = System(rtol=1e-12)
    for b in (normal(6, dtype=complex), normal(6, dtype=np.float32)):
        assert_same(*(jax.jit(with_gradient(f))(system.values, b) for f in (system.solve, system.dense_solve)), 1e-6)
    assert_same(system.solve(np.asarray(system.values), [1, 2, 3, 4, 5, 6]), system.solve(system.values, jnp.r_[1.0:7]))


@pytest.mark.parametrize(("n", "batch", "columns"), [(0, (), 2), (6, (0,), 2), (6, (), 0)])
def test_nothing_to_solve(n, batch, columns):
    pattern, values, b = tsolve.eye(n).pattern, jnp.ones((*batch, n)), jnp.ones((*batch, n, columns))

    def f(values, b):
        return tsolve.jax.solve_ex(pattern, values, tsolve.jax.matmul(pattern, values, b))[0]

    for ours in (with_gradient(f), jax.jit(with_gradient(f))):
        assert_same(ours(values, b), (b, (0 * values, b)))


def solve_in_torch(A, b):
    return torch.linalg.solve(A.to_dense(), b)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "direct"},
        {"method": "cg", "preconditioner": "amg"},
        {"method": "minres", "preconditioner": None},
        {"method": tsolve.GMRES(restart=5), "preconditioner": "ilu0"},
        {"preconditioner": lambda r: r / 4},
        {"method": solve_in_torch},
        {"backend": "scipy"},
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def test_methods_and_preconditioners(options):
    pattern, values, b = from_gallery(A := gallery.poisson((5, 4)))
    ours = with_gradient(lambda values, b: tsolve.jax.solve(pattern, values, b, rtol=1e-11, **options))
    leaves = A.values.requires_grad_(), torch.tensor(np.asarray(b), requires_grad=True)
    x = solve_in_torch(A, leaves[1])
    expected = [tensor.detach().numpy() for tensor in (x, *torch.autograd.grad(x.sin().sum(), leaves))]
    assert_same(jax.jit(ours)(values, b), expected)


def test_the_tolerance_the_budget_and_the_guess_take_effect():
    pattern, values, b = from_gallery(gallery.poisson((12, 12)))

    def steps(x0=None, **options):
        return jax.jit(lambda x0: tsolve.jax.solve_ex(pattern, values, b, method="cg", x0=x0, **options)[1])(x0)

    rough, fine, budget = steps(rtol=1e-2), steps(rtol=1e-10), steps(rtol=0, max_iterations=3)
    assert fine.residual <= 1e-10 < 1e-4 < rough.residual <= 1e-2 and rough.iterations < fine.iterations
    assert (budget.status, budget.iterations, budget.converged) == (1, 3, False)
    x = tsolve.jax.solve(pattern, values, b, rtol=1e-12)
    by_guess = jax.vmap(lambda x0: steps(x0, rtol=1e-10).iterations)(jnp.stack([x, 0 * x]))
    assert by_guess.tolist() == [0, fine.iterations]
    assert not jax.grad(lambda x0: tsolve.jax.solve(pattern, values, b, x0=x0).sum())(x).any()


@pytest.mark.parametrize("kind", ["constant", "traced", "pair"])
def test_a_null_space(kind):
    """A ring's Laplacian. Its complex scaling D L E has the null vectors E⁻¹ 1 on the right and D⁻ᴴ 1 on the left."""
    i, j = np.arange(6), np.roll(np.arange(6), 1)
    rows, cols = np.r_[i, j, i, j], np.r_[i, j, j, i]
    pattern, D, E = tsolve.Pattern(rows, cols, (6, 6)), jnp.ones(6), jnp.ones(6)
    if kind == "pair":
        D, E = 3 + normal(2, 6, dtype=complex)

    def entries(weights):
        return D[rows] * jnp.r_[weights, weights, -weights, -weights] * E[cols]

    def ours(weights, b, right, left):
        nullspace = {"constant": "constant", "traced": right, "pair": (right, left)}[kind]
        return tsolve.jax.solve(pattern, entries(weights), b, nullspace=nullspace, rtol=1e-12)

    def dense(weights, b, *_):
        return jnp.linalg.pinv(jnp.zeros((6, 6), D.dtype).at[rows, cols].add(entries(weights)), rtol=1e-10) @ b

    operands = jnp.exp(normal(6)), normal(6, dtype=D.dtype), 1 / E, 1 / D.conj()
    both = (jax.value_and_grad(lambda *operands, f=f: loss(f(*operands)), (0, 1)) for f in (ours, dense))
    assert_same(*(jax.jit(f)(*operands) for f in both))


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_pattern_takes_numpy_and_jax_indices(convert, dtype):
    dofs = np.array([[0, 1], [2, 1]], dtype)
    given = convert(dofs)
    pattern, elements = tsolve.Pattern(given[0], given[1], (3, 3)), tsolve.Pattern.from_elements(given, 3)
    assert (pattern.rows.tolist(), pattern.cols.tolist()) == ([0, 1], [2, 1])
    assert pattern.rows.dtype == torch.from_numpy(dofs).dtype
    assert (elements.rows.tolist(), elements.cols.tolist()) == ([0, 0, 1, 1, 2, 2, 1, 1], [0, 1, 0, 1, 2, 1, 2, 1])
