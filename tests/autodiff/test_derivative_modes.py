"""Every way of differentiating agrees with dense torch, for every method."""

import pytest
import torch
from modes import MODES, assert_trees_close, twins
from problems import METHODS
from torch import func
from torch.autograd import gradcheck, gradgradcheck

pytestmark = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_to_second_order(method, dtype, device):
    ours, _, theta, b = twins(method, dtype, device)
    inputs = theta.requires_grad_(), b.requires_grad_()
    batched = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **batched)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **batched)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_agreement_with_dense_torch(method, mode, dtype, device):
    ours, theirs, theta, b = twins(method, dtype, device)
    assert_trees_close(mode(ours, theta, b), mode(theirs, theta, b))


def test_vmap_over_nothing(method, device):
    ours, _, theta, b = twins(method, torch.float64, device)
    assert func.vmap(ours, (None, 0))(theta, b.expand(0, -1, -1)).shape == (0, *b.shape)
