"""The manual's recipe for scikit-fem gives that library's own solution, and gradients."""

import re
from pathlib import Path

import pytest
import torch
from problems import assert_near

import tsolve

skfem = pytest.importorskip("skfem")


@pytest.fixture
def recipe():
    page = (Path(__file__).parents[2] / "docs" / "boundary-conditions.md").read_text("utf-8")
    exec(re.search(r"```python\n(import skfem.*?)```", page, re.DOTALL)[1], names := {})
    return names


def test_the_solution_is_scikit_fem_s(recipe):
    assert_near(recipe["u"], torch.tensor(recipe["reference"]), 1e-7)


def test_a_gradient_agrees_with_finite_differences_of_scikit_fem_s_solution(recipe):
    K, f, u, free, fixed = (recipe[name] for name in ("K", "f", "u", "free", "fixed"))
    direction, step = torch.randn_like(K.values), torch.zeros((), dtype=K.dtype, requires_grad=True)
    rows = K.with_values(K.values + step * direction)[free]
    tsolve.solve(rows[:, free], f[free] - rows[:, fixed] @ u[fixed]).sum().backward()

    def total(step):
        matrix = K.with_values(K.values + step * direction).to_scipy()
        return skfem.solve(*skfem.condense(matrix, f.numpy(), x=u.numpy(), D=fixed)).sum()

    assert step.grad.item() == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-5)
