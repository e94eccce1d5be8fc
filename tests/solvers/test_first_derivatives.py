"""slogdet and cholesky have first derivatives in every mode, and refuse a second."""

import pytest
import test_cholesky
import test_slogdet
import torch
from modes import assert_trees_close
from test_logdet import FIRST_ORDER, SECOND_ORDER

TWINS = {"slogdet": test_slogdet.twins, "cholesky": test_cholesky.twins}


@pytest.mark.parametrize("operation", TWINS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("mode", FIRST_ORDER)
def test_first_derivatives_in_every_mode(mode, dtype, operation, device):
    ours, theirs, theta = TWINS[operation](dtype, device)
    assert_trees_close(FIRST_ORDER[mode](ours, theta), FIRST_ORDER[mode](theirs, theta))


@pytest.mark.parametrize("operation", TWINS)
@pytest.mark.parametrize("mode", SECOND_ORDER)
def test_second_derivatives_raise(mode, operation, device):
    ours, _, theta = TWINS[operation](torch.float64, device)
    with pytest.raises(NotImplementedError, match=f"{operation} has first derivatives only"):
        SECOND_ORDER[mode](ours, theta)
