import functools
import itertools
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import tsolve
from tsolve import gallery
from tsolve._sparse.indices import structure

SHAPES = [(1,), (7,), (4, 5), (1, 3), (3, 1), (2, 3, 4), (2, 1, 2)]

# Every problem, with all its coefficients made from one field of values between 1 and 2.
PROBLEMS = {
    "poisson": gallery.poisson,
    "convection_diffusion": lambda shape, c, **options: gallery.convection_diffusion(
        shape, [(c - 1.5) * (axis + 1) for axis in range(len(shape))], c, **options
    ),
    "helmholtz": gallery.helmholtz,
    "elasticity": lambda shape, c, **options: gallery.elasticity(shape, c, c / 5, **options),
}


@pytest.fixture(params=PROBLEMS)
def problem(request):
    return PROBLEMS[request.param]


def field(*shape, **options):
    return 1 + torch.rand(shape, **{"dtype": torch.float64, **options})


def coordinates(*axes):
    return torch.meshgrid(*(axis.double() for axis in axes), indexing="ij")


def kronecker_sum(shape, diagonals):
    """The sum over the axes of the tridiagonal matrix (below, on, above) along each."""
    lines = [
        scipy.sparse.diags_array(d, offsets=(-1, 0, 1), shape=(n, n)) for n, d in zip(shape, diagonals, strict=True)
    ]
    return torch.from_numpy(functools.reduce(scipy.sparse.kronsum, reversed(lines)).toarray())


def observed_order(error, coarse):
    return math.log2(error(coarse) / error(2 * coarse))


def manufactured_error(n, axes, matrix, velocity=None):
    """The largest error in the solution of −∇·(κ∇u) + v·∇u = f on the unit cube, with f from a known u."""
    h = 1 / (n + 1)
    x = torch.stack(coordinates(*[torch.arange(1, n + 1)] * axes), dim=-1).mul(h).requires_grad_()

    def gradient(scalar):
        return torch.autograd.grad(scalar.sum(), x, create_graph=True)[0]

    u, kappa = torch.sin(torch.pi * x).prod(-1) * (1 + x[..., 0]), torch.exp(x[..., 0] - 2 * x[..., -1] ** 2)
    v = torch.zeros_like(x) if velocity is None else velocity(x)
    slope = gradient(u)
    f = (v * slope).sum(-1) - sum(gradient(kappa * slope[..., axis])[..., axis] for axis in range(axes))
    with torch.no_grad():
        return (tsolve.solve(matrix(u.shape, kappa, h * v), h**2 * f.flatten()) - u.flatten()).abs().max().item()


# Poisson


@pytest.mark.parametrize("shape", SHAPES)
def test_poisson_is_the_kronecker_sum_of_second_differences(shape, device):
    A = gallery.poisson(shape, device=device)
    assert torch.equal(A.to_dense().cpu(), kronecker_sum(shape, [(-1.0, 2.0, -1.0)] * len(shape)))


@pytest.mark.parametrize("shape", SHAPES)
def test_poisson_has_the_known_eigenvalues(shape):
    modes = coordinates(*(torch.arange(1, n + 1) for n in shape))
    known = sum(2 - 2 * torch.cos(torch.pi * m / (n + 1)) for m, n in zip(modes, shape, strict=True))
    assert_close(torch.linalg.eigvalsh(gallery.poisson(shape).to_dense()), known.flatten().sort().values)


def test_poisson_takes_harmonic_means_on_faces():
    A = gallery.poisson((3,), torch.tensor([1.0, 3.0, 6.0]))
    assert_close(A.to_dense(), torch.tensor([[2.5, -1.5, 0], [-1.5, 5.5, -4], [0, -4, 10]]))


@pytest.mark.parametrize(("axes", "coarse"), [(1, 256), (2, 64), (3, 32)])
def test_poisson_converges_to_second_order(axes, coarse):
    def error(cells):
        return manufactured_error(cells - 1, axes, lambda shape, kappa, _: gallery.poisson(shape, kappa))

    assert observed_order(error, coarse) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_poisson_and_its_gradient_survive_extreme_scales(scale):
    kappa = field(3, 4, dtype=torch.float32)

    def total(kappa):
        return gallery.poisson((3, 4), kappa).values.abs().sum()

    assert_close(total(scale * kappa) / scale, total(kappa))
    assert_close(torch.func.grad(total)(scale * kappa), torch.func.grad(total)(kappa))


# Convection-diffusion


@pytest.mark.parametrize("shape", SHAPES)
def test_constant_convection_is_a_kronecker_sum_of_upwind_differences(shape, device):
    velocity = (3.0, -2.0, 0.0)[: len(shape)]
    lines = [(-3.5, 4.0, -0.5), (-0.5, 3.0, -2.5), (-0.5, 1.0, -0.5)][: len(shape)]
    for given in velocity, torch.tensor(velocity, dtype=torch.float64):
        A = gallery.convection_diffusion(shape, given, 0.5, device=device)
        assert_close(A.to_dense().cpu(), kronecker_sum(shape, lines))


def test_convection_diffusion_converges_to_first_order():
    def error(cells):
        return manufactured_error(
            cells - 1,
            2,
            lambda shape, kappa, v: gallery.convection_diffusion(shape, v, kappa),
            velocity=lambda x: 10 * torch.stack((x[..., 1] - 0.5, 0.5 - x[..., 0]), dim=-1),
        )

    assert observed_order(error, 32) == pytest.approx(1, abs=0.15)


def test_strong_convection_keeps_the_maximum_principle():
    A = gallery.convection_diffusion((5, 6), 100 * torch.randn(5, 6, 2, dtype=torch.float64))
    assert torch.linalg.inv(A.to_dense()).min() > -1e-14


def test_the_derivative_at_rest_is_the_central_difference():
    jacobian = torch.func.jacrev(lambda v: gallery.convection_diffusion((4,), (v,)).to_dense())
    assert_close(jacobian(torch.tensor(0.0, dtype=torch.float64)), kronecker_sum((4,), [(-0.5, 0.0, 0.5)]))


# Helmholtz


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("damping", [0, 0.1j])
def test_helmholtz_between_walls_is_a_shifted_laplacian(shape, damping):
    k = field(*shape) + damping
    laplacian = kronecker_sum(shape, [(-1.0, 2.0, -1.0)] * len(shape))
    assert_close(gallery.helmholtz(shape, k, boundary="dirichlet").to_dense(), laplacian - k.flatten().square().diag())


@pytest.mark.parametrize("shape", SHAPES)
def test_every_outer_face_absorbs(shape):
    lines = [gallery.helmholtz((n,), 0.5).to_dense().numpy() + 0.25 * np.eye(n) for n in shape]
    expected = functools.reduce(scipy.sparse.kronsum, reversed(lines))
    expected = scipy.sparse.csr_array(expected).toarray() - 0.25 * np.eye(math.prod(shape))
    assert_close(gallery.helmholtz(shape, 0.5).to_dense(), torch.from_numpy(expected))


@pytest.mark.parametrize("wavenumber", [20.0, 20 + 3j])
def test_a_point_source_radiates_the_outgoing_wave_to_second_order(wavenumber):
    def error(n):
        k, distance = wavenumber / n, (torch.arange(n, dtype=torch.float64) - n // 4).abs()
        u = tsolve.solve(gallery.helmholtz((n,), k), (distance == 0).double(), method="direct")
        return (u * 2 * k / 1j - torch.exp(1j * k * distance)).abs().max().item()

    assert observed_order(error, 100) == pytest.approx(2, abs=0.1)


def test_helmholtz_is_complex_only_when_it_must_be_or_is_asked_to_be():
    assert gallery.helmholtz((3,), 1).dtype == torch.complex128
    assert gallery.helmholtz((3,), torch.ones(3)).dtype == torch.complex64
    assert gallery.helmholtz((3,), 1, boundary="dirichlet").dtype == torch.float64
    assert gallery.helmholtz((3,), 1j, boundary="dirichlet").dtype == torch.complex128
    assert gallery.helmholtz((3,), 1, boundary="dirichlet", dtype=torch.complex64).dtype == torch.complex64


def test_numpy_scalars_count_as_numbers():
    A = gallery.helmholtz([np.int64(3)], np.complex64(1 + 0.5j))
    assert_close(A.values, gallery.helmholtz((3,), 1 + 0.5j).values)


def test_helmholtz_is_differentiable_in_a_complex_wavenumber():
    k = (field(2, 3) + 0.1j).requires_grad_()
    assert torch.autograd.gradcheck(lambda k: gallery.helmholtz((2, 3), k).values, k, check_forward_ad=True)


# Elasticity


def free_nodes(shape):
    """The positions of the nodes that carry unknowns, as (*nodes, axes)."""
    return torch.stack(coordinates(torch.arange(1, shape[0] + 1), *(torch.arange(n + 1) for n in shape[1:])), dim=-1)


def lame(young, nu):
    return young * nu / ((1 + nu) * (1 - 2 * nu)), young / (2 * (1 + nu))


def energy_by_quadrature(u, young, nu):
    """∫ σ : ε / 2 over the block, by Gauss's rule in each element, for displacements at every node."""
    axes, total = young.ndim, 0
    lam, mu = lame(young, nu)
    for point in itertools.product((0.5 - 12**-0.5, 0.5 + 12**-0.5), repeat=axes):
        columns = []
        for direction in range(axes):
            slope = u
            for axis, t in enumerate(point):
                low, high = (slope.narrow(axis, start, young.shape[axis]) for start in (0, 1))
                slope = high - low if axis == direction else low.lerp(high, t)
            columns.append(slope)
        gradient = torch.stack(columns, dim=-1)
        strain = (gradient + gradient.mT) / 2
        total += (lam / 2 * strain.diagonal(0, -2, -1).sum(-1) ** 2 + mu * strain.square().sum((-2, -1))).sum()
    return total / 2**axes


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if len(shape) > 1])
def test_stiffness_is_the_hessian_of_the_strain_energy(shape, device):
    young, nu, nodes = field(*shape), field(*shape) - 1.6, free_nodes(shape)

    def energy(free):
        return energy_by_quadrature(torch.cat((torch.zeros_like(nodes[:1]), free.view(nodes.shape))), young, nu)

    K = gallery.elasticity(shape, young.to(device), nu.to(device)).to_dense().cpu()
    assert_close(K, torch.autograd.functional.hessian(energy, nodes.flatten(), vectorize=True))
    assert torch.linalg.eigvalsh(K)[0] > 1e-6


@pytest.mark.parametrize("shape", [(4, 3), (3, 2, 2)])
def test_rigid_motions_meet_resistance_only_next_to_the_clamp(shape):
    x, spin = free_nodes(shape), torch.randn(len(shape), len(shape), dtype=torch.float64)
    u = torch.randn(len(shape), dtype=torch.float64) + x @ (spin - spin.mT)
    force = (gallery.elasticity(shape, field(*shape)) @ u.flatten()).view(x.shape)
    assert force[1:].abs().max() < 1e-13
    assert force[0].abs().max() > 1e-2


@pytest.mark.parametrize("shape", [(4, 3), (3, 2, 2)])
def test_patch_under_the_tractions_of_a_constant_stress_takes_its_linear_displacement(shape):
    axes, x = len(shape), free_nodes(shape)
    gradient = torch.zeros(axes, axes, dtype=torch.float64)
    gradient[:, 0] = torch.randn(axes)  # Nothing else leaves the clamped face in place.
    lam, mu = lame(2.0, 0.35)
    stress = lam * gradient.trace() * torch.eye(axes, dtype=torch.float64) + mu * (gradient + gradient.mT)

    load = torch.zeros_like(x)
    on_face = (x == torch.tensor(shape)).double() - (x == 0).double()  # The outward normal's components.
    for axis in range(axes):
        area = (1 - on_face.abs() / 2)[..., [other for other in range(axes) if other != axis]].prod(-1)
        load += (on_face[..., axis] * area)[..., None] * stress[axis]
    u = tsolve.solve(gallery.elasticity(shape, 2.0, 0.35), load.flatten(), rtol=1e-12)
    assert_close(u.view(x.shape), x @ gradient.mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_stiffness_is_symmetric_enough_for_conjugate_gradients(dtype, device):
    K = gallery.elasticity((3, 4, 5), field(3, 4, 5, dtype=dtype, device=device) ** 4)
    _, info = tsolve.solve_ex(K, torch.randn(K.shape[-1], dtype=dtype, device=device), rtol=1e-3)
    assert info.converged
    assert info.method == "cg"


def test_a_slender_cantilever_in_plane_stress_bends_as_beam_theory_says():
    length, depth, nu = 160, 8, 0.3
    load = torch.zeros(length, depth + 1, 2, dtype=torch.float64)
    load[-1, :, 1] = 1 / (depth + 1)
    K = gallery.elasticity((length, depth), (1 + 2 * nu) / (1 + nu) ** 2, nu / (1 + nu))
    tip = tsolve.solve(K, load.flatten(), method="direct", rtol=1e-6) @ load.flatten()
    assert tip.item() == pytest.approx(4 * (length / depth) ** 3, rel=0.01)


# What all of them share


@pytest.mark.parametrize("name", ["poisson", "helmholtz"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 4, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_symmetry_is_exact(name, shape, dtype, device):
    A = PROBLEMS[name](shape, field(*shape, dtype=dtype, device=device)).to_dense()
    assert torch.equal(A, A.mT)


@pytest.mark.parametrize("shape", [(4, 5), (1, 3), (3, 1), (2, 3, 4)])
def test_entries_are_distinct_and_in_row_major_order(problem, shape):
    pattern = problem(shape, 1.2).pattern
    assert ((pattern.rows * pattern.shape[1] + pattern.cols).diff() > 0).all()


def test_derivatives_of_first_and_second_order(problem, device):
    def values(c):
        return problem((2, 3), c).values

    c = field(2, 3, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(values, c, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(values, c, check_fwd_over_rev=True, fast_mode=True)


def test_torch_func_through_a_solve_agrees_with_dense_algebra(problem):
    def loss(c, solve):
        A = problem((3, 2), c)
        return solve(A, torch.ones(A.shape[-1], dtype=A.dtype)).abs().square().sum()

    sparse = functools.partial(loss, solve=functools.partial(tsolve.solve, rtol=1e-12))
    dense = functools.partial(loss, solve=lambda A, b: torch.linalg.inv(A.to_dense()) @ b)
    c = field(4, 3, 2)
    assert_close(torch.vmap(torch.func.grad(sparse))(c), torch.stack([torch.func.grad(dense)(one) for one in c]))
    assert_close(torch.func.jvp(sparse, (c[0],), (c[1],)), torch.func.jvp(dense, (c[0],), (c[1],)))


def test_a_problem_and_its_solve_compile_as_one_graph(problem):
    def loss(c):
        A = problem(c.shape, c)
        return tsolve.solve(A, torch.ones(A.shape[-1], dtype=A.dtype), rtol=1e-12).abs().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for c in field(3, 2, requires_grad=True), field(4, 5, requires_grad=True):
        assert_close(torch.autograd.grad(compiled(c), c), torch.autograd.grad(loss(c), c))


def test_a_compiled_graph_still_checks_the_coefficient():
    compiled = torch.compile(lambda c: gallery.poisson((3,), c).values, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="coefficient must lie"):
        compiled(-field(3))


def test_a_batch_of_coefficients_is_a_batch_of_matrices(problem, device):
    c = field(2, 3, 4, 5, device=device)
    one_by_one = torch.stack([problem((4, 5), one).values for one in c.flatten(0, 1)]).unflatten(0, (2, 3))
    assert_close(problem((4, 5), c).values, one_by_one)
    assert problem((4, 5), c[:0]).values.shape == one_by_one[:0].shape


def test_coefficients_broadcast_over_the_grid_and_each_other(problem):
    for c in field(), field(4, 1), field(3, 1, 1):
        assert_close(problem((4, 5), c).values, problem((4, 5), c * torch.ones(4, 5, dtype=torch.float64)).values)
    assert_close(problem((4, 5), 1.25).values, problem((4, 5), torch.tensor(1.25, dtype=torch.float64)).values)
    assert gallery.elasticity((4, 5), field(2, 1, 4, 5), field(3, 1, 1) / 5).shape == (2, 3, 48, 48)


def test_dtype_and_device_follow_the_coefficients_unless_given(problem, device):
    single = field(2, 3, dtype=torch.float32, device=device)
    double = problem((2, 3), 1.2).dtype
    assert double.to_real() == torch.float64
    assert problem((2, 3), single).dtype.to_real() == torch.float32
    assert problem((2, 3), single).device == single.device
    moved = problem((2, 3), single.cpu(), dtype=double, device=device)
    assert (moved.dtype, moved.device) == (double, single.device)


def test_a_second_call_on_a_grid_analyses_nothing(problem, monkeypatch):
    def train():
        A = problem((6, 3), field(6, 3, requires_grad=True))
        tsolve.solve(A, torch.ones(A.shape[-1], dtype=A.dtype)).abs().sum().backward()
        return A.pattern

    first = train()
    monkeypatch.setattr(structure, "sort_entries", lambda *_: pytest.fail("the pattern was analysed again"))
    assert train() is first


def test_only_a_few_patterns_are_kept():
    first = gallery.poisson((5,)).pattern
    for n in range(6, 14):
        gallery.poisson((n,))
    assert gallery.poisson((5,)).pattern is not first


@pytest.mark.parametrize("first_use", ["inference", "vmap of grad"])
def test_a_pattern_first_made_under_a_transform_serves_outside_it(problem, first_use):
    def total(c):
        return problem((3, 3), c).values.abs().sum()

    tsolve.gallery._grids._kept_layout.cache_clear()
    c = field(3, 3)
    if first_use == "inference":
        with torch.inference_mode():
            total(c)
    else:
        torch.vmap(torch.func.grad(total))(c[None])
    assert torch.autograd.gradcheck(total, c.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gallery.poisson(8), TypeError, "tuple of integers"),
        (lambda: gallery.poisson((8.0,)), TypeError, "tuple of integers"),
        (lambda: gallery.poisson(()), ValueError, "1 to 3 positive sizes"),
        (lambda: gallery.poisson((2, 0)), ValueError, "1 to 3 positive sizes"),
        (lambda: gallery.poisson((2, 2, 2, 2)), ValueError, "1 to 3 positive sizes"),
        (lambda: gallery.poisson((2, 3), torch.ones(6)), ValueError, r"grid's shape \(2, 3\), got shape \(6,\)"),
        (lambda: gallery.poisson((2, 3), torch.ones(3)), ValueError, "grid's shape"),
        (lambda: gallery.poisson((1, 3), torch.ones(2, 3)), ValueError, "grid's shape"),
        (lambda: gallery.poisson((2,), np.ones(2)), TypeError, "dense torch tensor, got ndarray"),
        (lambda: gallery.poisson((2,), torch.ones(2).to_sparse()), TypeError, "dense torch tensor"),
        (lambda: gallery.poisson((2,), torch.tensor([1, 2])), TypeError, "got torch.int64"),
        (lambda: gallery.poisson((2,), 1j), TypeError, "real number"),
        (lambda: gallery.poisson((2,), dtype=torch.float16), TypeError, "dtype must be"),
        (lambda: gallery.poisson((2,), 0), ValueError, "coefficient must .* got 0"),
        (lambda: gallery.poisson((2,), torch.tensor([1, math.nan])), ValueError, "got nan"),
        (lambda: torch.vmap(lambda c: gallery.poisson((2,), c).values)(-torch.ones(3, 2)), ValueError, "got -1"),
        (lambda: gallery.convection_diffusion((2,), 1.0), TypeError, "one component for each axis"),
        (lambda: gallery.convection_diffusion((3, 3), torch.ones(2, 3, 3)), ValueError, "one component for each axis"),
        (lambda: gallery.convection_diffusion((3, 3), (1, "up")), TypeError, r"velocity\[1\]"),
        (lambda: gallery.convection_diffusion((2,), (1,), -1), ValueError, "diffusion must"),
        (lambda: gallery.helmholtz((2,), 1, boundary="open"), ValueError, "boundary must be"),
        (lambda: gallery.helmholtz((2,), 1, dtype=torch.float64), TypeError, "needs a complex dtype"),
        (lambda: gallery.helmholtz((2,), 1j, boundary="dirichlet", dtype=torch.float64), TypeError, "complex dtype"),
        (lambda: gallery.elasticity((4,)), ValueError, "2 to 3 positive sizes"),
        (lambda: gallery.elasticity((2, 2), 0), ValueError, "young must"),
        (lambda: gallery.elasticity((2, 2), 1, 0.5), ValueError, "between -1 and 0.5"),
        (lambda: gallery.elasticity((2, 2), field(), torch.tensor(0.3)), TypeError, "differ in precision"),
        (lambda: gallery.elasticity((2, 2), field(), field(device="meta")), ValueError, "different devices"),
        (lambda: gallery.elasticity((2, 2), field(2, 2, 2), field(3, 2, 2) / 5), ValueError, "do not broadcast"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
