"""The examples at small sizes: their derivatives against finite differences, and a whole run of each."""

import re
import sys

import darcy_inversion
import darcy_newton
import helmholtz_inversion
import hyperelastic_identification
import lowest_frequency
import pytest
import surface_spectrum
import topology_optimisation
import topology_optimisation_3d
import torch
from matplotlib.image import imread
from problems import assert_near

from tsolve import gallery


def central_difference(function, x, direction, step):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def assert_gradient(function, x, step):
    direction = torch.randn_like(x)
    slope = (torch.func.grad(function)(x) * direction).sum()
    assert_near(slope, central_difference(function, x, direction, step), 1e-5)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, device):
    """Runs an example, checks that it saved a picture, and returns the numbers that it printed after some words."""

    def run(example, words, *flags):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", ["example", f"--output={picture}", f"--device={device}", *flags])
        example.main()
        assert imread(picture)[..., :3].std() > 0.1
        return [float(number) for number in re.findall(rf"{words} +([\d.e+-]+)", capsys.readouterr().out)]

    return run


def test_the_compliance_gradient_of_a_design_with_void(device):
    design = 0.2 + 0.8 * torch.rand(12, 8, dtype=torch.float64)
    design[3:9, 2:6] = 0
    design = design.to(device).requires_grad_()
    stiffness = 1e-9 + (1 - 1e-9) * topology_optimisation.filtered(design) ** 3
    assert stiffness.max() / stiffness.min() > 1e8
    loaded = (11 * 9 + 4) * 2 + 1
    expected = torch.linalg.inv(gallery.elasticity((12, 8), stiffness).to_dense())[loaded, loaded]
    actual, _ = topology_optimisation.compliance(design)
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(loss, design)[0] for loss in (actual, expected)))


def test_topology_optimisation_stiffens_the_beam(run):
    first, *_, last = run(topology_optimisation, "compliance", "--length=30", "--height=10", "--steps=20")
    assert last < 0.4 * first


def test_the_compliance_gradient_in_three_dimensions(device):
    design = 0.1 + 0.8 * torch.rand(8, 4, 4, dtype=torch.float64, device=device)
    assert_gradient(topology_optimisation_3d.compliance, design, 1e-4)


def test_topology_optimisation_stiffens_the_box(run):
    first, *_, last = run(topology_optimisation_3d, "compliance", "--height=6", "--steps=12")
    assert last < 0.4 * first


def test_the_helmholtz_gradient(device):
    sources, receivers = (helmholtz_inversion.ring(count, 16).to(device) for count in (8, 24))

    def loss(contrast):
        return (helmholtz_inversion.simulate(contrast, sources)[receivers] - 0.1j).abs().square().sum()

    assert_gradient(loss, helmholtz_inversion.body(16).to(device), 1e-6)


def test_the_helmholtz_inversion_finds_the_body(run):
    first, *_, last = run(helmholtz_inversion, "error in contrast", "--size=32", "--steps=60")
    assert last < 0.6 * first


def test_the_darcy_gradient_and_hessian_product(device):
    truth = darcy_inversion.buried_river(10).to(device)
    wells, sensors = (darcy_inversion.lattice(count, 10).to(device) for count in (2, 4))
    readings = darcy_inversion.measure(truth, wells, sensors)

    def loss(z):
        return darcy_inversion.objective(z, readings, wells, sensors)[0]

    def derivatives(z):
        return darcy_newton.derivatives(loss(z.requires_grad_()), z)

    z, v = 0.3 * torch.randn_like(truth), torch.randn_like(truth)
    assert_gradient(loss, z, 1e-3)
    expected = central_difference(lambda z: derivatives(z)[0], z, v, 1e-3)
    assert_near(derivatives(z)[1](v), expected, 1e-5)


def test_newtons_method_reduces_the_gradient(run):
    assert min(run(darcy_newton, "gradient", "--size=12", "--steps=8")) < 0.02


def test_the_hyperelastic_forces_are_the_energy_s_gradient_and_the_root_s_gradient_is_right(device):
    example = hyperelastic_identification
    block, log_modulus = example.Block(4, device), example.two_spots(4).to(device)

    def energy(u):
        F = (block.points + u)[block.triangles].mT @ block.slopes
        density = (F.square().sum((1, 2)) - 2) / 2 - F.logdet() + example.LAME_RATIO / 2 * F.logdet() ** 2
        return block.area * (log_modulus.exp().view(-1, 1) * density.view(-1, 2)).sum() - (block.load * u).sum()

    def displacement(log_modulus):
        return block.displacement(log_modulus, torch.zeros_like(block.points))

    assert (torch.func.grad(energy)(displacement(log_modulus)) * block.is_free).norm() < 1e-9 * block.load.norm()
    assert_gradient(lambda field: displacement(field).square().sum(), log_modulus, 1e-4)


def test_the_hyperelastic_identification_finds_the_spots(run):
    (error,) = run(hyperelastic_identification, "error in log μ", "--size=10", "--steps=20")
    assert error < 50


def test_the_lowest_frequency_and_its_gradient(device):
    design = (0.3 + 0.7 * torch.rand(12, 6, dtype=torch.float64)).to(device)
    K, M = lowest_frequency.matrices(design)
    root = M.values.rsqrt()
    expected = torch.linalg.eigvalsh(root[:, None] * K.to_dense() * root)[0].sqrt()
    assert_near(lowest_frequency.lowest_mode(design)[0], expected, 1e-9)
    assert_gradient(lambda design: lowest_frequency.lowest_mode(design)[0], design, 1e-4)


def test_the_design_raises_the_lowest_frequency(run):
    first, *_, last = run(lowest_frequency, "frequency", "--length=30", "--height=10", "--steps=20")
    assert last > 1.5 * first


def test_a_sphere_has_the_spectrum_of_its_harmonics_and_a_gradient_for_its_vertices(device):
    points, triangles = (each.to(device) for each in surface_spectrum.sphere(400))

    def spectrum(points):
        return surface_spectrum.Surface(triangles).spectrum(points)[0]

    assert_near(spectrum(points)[:15], points.new_tensor([2] * 3 + [6] * 5 + [12] * 7), 0.05)
    assert_gradient(lambda points: spectrum(points).log().sum(), surface_spectrum.peanut(points), 1e-6)


def test_the_surface_approaches_the_spectrum(run):
    first, *_, last = run(surface_spectrum, "error in the eigenvalues", "--vertices=150", "--steps=40")
    assert last < 0.4 * first
