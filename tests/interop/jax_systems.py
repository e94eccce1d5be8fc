"""Small systems for `tsolve.jax`, each with its dense twin in JAX."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tsolve
import tsolve.jax
from tsolve_jax import arrays


@pytest.fixture
def on_device(device):
    """JAX works on the test's device, in double precision. Optimising would take most of the time."""
    arrays.start()
    try:
        (chosen, *_) = jax.devices(device.type)
    except RuntimeError:
        pytest.skip("needs a JAX with CUDA")
    jax.config.update("jax_disable_most_optimizations", True)
    with jax.default_device(chosen), jax.enable_x64(True):
        yield chosen
    jax.config.update("jax_disable_most_optimizations", False)


def normal(*shape, dtype=np.float64, seed=1):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return jnp.asarray((real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype))


class System:
    """Unsorted entries with duplicates. A square one is diagonally dominant and has no symmetry."""

    def __init__(self, dtype=np.float64, shape=(6, 6), **options):
        random, diagonal = np.random.default_rng(0), np.arange(min(shape))
        rows, cols = (random.integers(size, size=10) for size in shape)
        self.rows, self.cols = np.r_[rows, diagonal, rows[:3]], np.r_[cols, diagonal, cols[:3]]
        self.pattern, self.options = tsolve.Pattern(self.rows, self.cols, shape), options
        self.values = normal(len(self.rows), dtype=dtype, seed=2).at[10:-3].add(8)
        self.b = normal(shape[1], dtype=dtype, seed=3)

    def dense(self, values):
        return (
            jnp.zeros((*values.shape[:-1], *self.pattern.shape), values.dtype).at[..., self.rows, self.cols].add(values)
        )

    def solve(self, values, b):
        return tsolve.jax.solve(self.pattern, values, b, **self.options)

    def solve_ex(self, values, b):
        return tsolve.jax.solve_ex(self.pattern, values, b, **self.options)[0]

    def matmul(self, values, x):
        return tsolve.jax.matmul(self.pattern, values, x)

    def dense_solve(self, values, b):
        return jnp.linalg.solve(self.dense(values), b)

    def dense_matmul(self, values, x):
        return jnp.matmul(self.dense(values), x, precision="highest")


def from_gallery(A):
    return A.pattern, jnp.asarray(A.values.numpy()), normal(A.shape[0])


def loss(x):
    """It tells the real part from the imaginary one, so a stray conjugate shows."""
    return jnp.sum(jnp.sin(x.real) + x.real * x.imag + x.imag**3)


def assert_same(actual, expected, tolerance=1e-7):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(found, jax.Array) and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert np.linalg.norm((found - wanted).ravel()) <= tolerance * np.linalg.norm(wanted.ravel())


@contextlib.contextmanager
def fails_in_a_program(words):
    """JAX's error has either type, according to whether the program has run before."""
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        yield
