import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from tsolve import gallery

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "gaussian_field.py"


def test_the_likelihood_its_gradient_and_the_prediction_are_those_of_the_dense_gaussian(device):
    example, L = runpy.run_path(str(EXAMPLE)), gallery.poisson((9, 9), device=device)
    _, is_read, readings = example["survey"](L, 9)
    kappa, tau, sigma = parameters = L.values.new_tensor([0.4, 1.2, 0.5]).requires_grad_()
    identity = torch.eye(81, dtype=L.dtype, device=device)
    prior = torch.linalg.matrix_power(tau * (kappa**2 * identity + L.to_dense()), -2)
    of_readings, y = (prior + sigma**2 * identity)[is_read][:, is_read], readings[is_read]

    ours = example["negative_log_likelihood"](parameters, L, is_read, readings)
    theirs = -torch.distributions.MultivariateNormal(0 * y, of_readings).log_prob(y)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, parameters)) for loss in (ours, theirs)))

    gain = prior[:, is_read] @ of_readings.inverse()
    expected = gain @ y, (prior - gain @ prior[is_read]).diagonal().sqrt()
    torch.testing.assert_close(example["predict"](parameters.detach(), L, is_read, readings), expected)


def test_it_learns_the_parameters_and_saves_a_picture(device, tmp_path, monkeypatch, capsys):
    picture = tmp_path / "field.png"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--size=50", f"--device={device}", f"--output={picture}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    *_, learnt, truth = re.findall(r"κ ([\d.]+) +τ ([\d.]+) +σ (\d+\.\d+)", capsys.readouterr().out)
    assert list(map(float, learnt)) == pytest.approx(list(map(float, truth)), rel=0.3)
    assert imread(picture)[..., :3].std() > 0.1
