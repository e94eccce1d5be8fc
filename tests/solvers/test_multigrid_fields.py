"""Whether "auto" recognises elasticity without coordinates, in the forms that assembly codes leave it in."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from problems import assert_near, nodes_of, random_like, sparse

import tsolve
from tsolve._solvers.preconditioners.multigrid import preconditioner

SHAPE = 16, 15, 14


@pytest.fixture(autouse=True)
def small_problems_count(monkeypatch):
    monkeypatch.setattr(preconditioner, "_LEAST_WORK_FOR_FIELDS", 0)


@functools.cache
def stiffness():
    """In pascals. Each face y = 0 and z = 0 is a plane of symmetry, on which one displacement is held."""
    K, points = 2e11 * tsolve.gallery.elasticity(SHAPE).to_scipy(), nodes_of(SHAPE).numpy()
    return sp.csr_array((K + K.T) / 2), (points == 0).ravel()


def without_zeros(K):
    return sp.csr_array(K.multiply(abs(K) > 1e-10 * K.max()))


def in_order(K, order):
    return K[order][:, order]


def with_unit_rows(K, is_held):
    return sp.csr_array(
        sp.diags_array(1.0 * ~is_held) @ K @ sp.diags_array(1.0 * ~is_held) + sp.diags_array(1.0 * is_held)
    )


def with_unit_rows_in_the_pattern(K, is_held):
    A = tsolve.as_sparse(K)
    return tsolve.dirichlet(A, A.diagonal(), torch.from_numpy(is_held.nonzero()[0]))[0].to_scipy()


def shuffled(K, is_held):
    order = (3 * np.random.default_rng(0).permutation(len(is_held) // 3)[:, None] + np.arange(3)).ravel()
    return in_order(K, order[~is_held[order]])


FORMS = {
    "whole": lambda K, is_held: K,
    "without zeros": lambda K, is_held: without_zeros(K),
    "by field": lambda K, is_held: in_order(K, np.arange(len(is_held)).reshape(-1, 3).T.ravel()),
    "deleted": lambda K, is_held: in_order(K, ~is_held),
    "deleted, without zeros": lambda K, is_held: in_order(without_zeros(K), ~is_held),
    "deleted, at random": shuffled,
    "unit rows": with_unit_rows,
    "unit rows, without zeros": lambda K, is_held: with_unit_rows(without_zeros(K), is_held),
    "unit rows in the pattern": with_unit_rows_in_the_pattern,
    "penalty": lambda K, is_held: K + sp.diags_array(1e30 * is_held),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_takes_about_the_steps_that_naming_the_blocks_would(form, device):
    A = sparse(FORMS[form](*stiffness()), device=device)
    expected = random_like(A, A.shape[0]) * (A.diagonal() < 1e20)
    x, info = tsolve.solve_ex(A, A @ expected, rtol=1e-10)
    assert (info.method, info.preconditioner, info.fallbacks) == ("cg", "amg", ())
    assert info.iterations <= 40
    assert_near(x, expected, 1e-6)


@pytest.mark.parametrize("stencil", ["7 points", "27 points"])
def test_one_field_is_not_taken_for_several(stencil, device):
    """On 7 points nothing diffuses along the last axis, so every third unknown by itself is a null vector too."""
    line = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(45, 45))
    box = functools.reduce(sp.kron, [sp.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(30, 30))] * 3)
    matrix = (
        sp.kronsum(sp.kronsum(1e-6 * line, line), line) if stencil == "7 points" else 27 * sp.eye_array(30**3) - box
    )
    A = sparse(matrix, device=device)
    b = random_like(A, A.shape[0])
    found, scalar = (tsolve.solve_ex(A, b, preconditioner=name)[1] for name in ("auto", "amg"))
    assert found.preconditioner == "amg" and found.iterations == scalar.iterations


def test_a_flat_mesh_is_left_to_jacobi_and_the_factors(device):
    A = tsolve.gallery.elasticity((400, 100), device=device)
    info = tsolve.solve_ex(A, random_like(A, A.shape[0]))[1]
    assert info.converged and "amg" not in str((info.preconditioner, info.fallbacks))
