"""`eigsh`: its pairs, its failures and its refusals. tests/autodiff/test_eigsh_derivatives.py has the derivatives."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
import torch

import tsolve
from tsolve import gallery

DOUBLE = torch.float64


def banded(n, dtype=DOUBLE, diagonal=0.0, size=1.0):
    """Dense and Hermitian."""
    band = size * torch.randn(n, n, dtype=dtype).triu(-3).tril()
    return band + band.mH + diagonal * torch.eye(n)


def sparse(A, device="cpu"):
    return tsolve.as_sparse(A.to(device).to_sparse())


def operator(A):
    return tsolve.LinearOperator(lambda x, values: A.with_values(values) @ x, A.shape, (A.values,), hermitian=True)


def free_grid(side):
    """A graph Laplacian, which is singular."""
    L = gallery.poisson((side, side), dtype=DOUBLE)
    return L - tsolve.diags(L @ torch.ones(side**2, dtype=DOUBLE))


def assert_pairs(pairs, A, k, M=None, which="smallest", sigma=None, tolerance=1e-8):
    values, X = pairs[0].cpu().double().numpy(), pairs[1].cpu().numpy()
    A, M = A.to_dense().cpu(), torch.eye(len(X)) if M is None else M.to_dense().cpu()
    A, M = (each.to(torch.promote_types(A.dtype, DOUBLE)).numpy() for each in (A, M))
    spectrum = scipy.linalg.eigvalsh(A, M)
    keys = {"smallest": spectrum, "largest": -spectrum}[which] if sigma is None else abs(spectrum - sigma)
    scale = abs(spectrum).max() or 1
    np.testing.assert_allclose(
        values, np.sort(spectrum[keys.argsort()[:k]]), rtol=tolerance, atol=1e-4 * tolerance * scale
    )
    np.testing.assert_allclose(X.conj().T @ M @ X, np.eye(k), atol=tolerance)
    assert (
        np.linalg.norm(A @ X - M @ X * values, axis=0).max() <= tolerance * scale * np.linalg.norm(M @ X, axis=0).max()
    )


WANTED = [{}, {"which": "largest"}, {"sigma": 0.3}]


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE, torch.complex64, torch.complex128])
@pytest.mark.parametrize("wanted", WANTED, ids=str)
@pytest.mark.parametrize(("n", "has_mass"), [(12, True), (300, False), (300, True)])
def test_the_pairs_are_those_of_the_dense_pencil(n, has_mass, wanted, dtype, device):
    A, M = sparse(banded(n, dtype), device), sparse(banded(n, dtype, 2, 0.2), device) if has_mass else None
    values, X, info = tsolve.eigsh_ex(A, 5, M=M, **wanted)
    assert (values.dtype, X.dtype, X.device.type) == (dtype.to_real(), dtype, device.type)
    assert info.converged.shape == (5,)
    assert info.converged.all()
    assert_pairs((values, X), A, 5, M, **wanted, tolerance=1e-8 if dtype.to_real() == DOUBLE else 1e-5)


@pytest.mark.parametrize("dtype", [DOUBLE, torch.complex128])
@pytest.mark.parametrize(("n", "wanted"), [(9, {}), (9, {"sigma": 0.3}), (120, {}), (120, {"which": "largest"})])
def test_operators(n, wanted, dtype, device):
    A, M = sparse(banded(n, dtype), device), sparse(banded(n, dtype, 2, 0.1), device)
    assert_pairs(tsolve.eigsh(operator(A), 3, M=operator(M), **wanted), A, 3, M, **wanted)


def test_an_operator_s_interior_pairs():
    A = sparse(banded(90, size=0.1) + torch.linspace(-3, 3, 90).diag())
    assert_pairs(tsolve.eigsh(operator(A), 2, sigma=0.3), A, 2, sigma=0.3)


def test_an_operator_s_sigma_may_not_be_an_eigenvalue():
    A = operator(tsolve.diags(torch.arange(6, dtype=DOUBLE)))
    with pytest.raises(tsolve.SolveError, match="if sigma is an eigenvalue"):
        tsolve.eigsh(A, 1, sigma=2)
    assert not tsolve.eigsh_ex(A, 1, sigma=2)[2].converged.any()


def test_it_runs_in_inference_mode():
    with torch.inference_mode():
        A = sparse(banded(200))
        assert_pairs(tsolve.eigsh(A, 3), A, 3)


def hard_matrices():
    L, small = gallery.poisson((20, 20), dtype=DOUBLE), gallery.poisson((5, 5), dtype=DOUBLE)
    identity = tsolve.eye(400, dtype=DOUBLE)
    return {
        "square grid": L,
        "singular": free_grid(20),
        "far from zero": L + identity * 1e4,
        "negative": L - identity * 1e4,
        "tiny": L * 1e-150,
        "huge": L * 1e150,
        "identity": identity,
        "zero": identity * 0,
        "twenty equal parts": tsolve.block_diag(*[small] * 20),
        "twelve free parts": tsolve.block_diag(*[free_grid(6)] * 12),
        "low rank": sparse((tall := torch.randn(400, 3, dtype=DOUBLE)) @ tall.T),
        "diagonal": tsolve.diags(torch.arange(400, dtype=DOUBLE)),
    }


@pytest.mark.parametrize("k", [1, 14, 30])
@pytest.mark.parametrize("which", ["smallest", "largest"])
@pytest.mark.parametrize("name", list(hard_matrices()))
def test_hard_spectra(name, which, k, device):
    A = hard_matrices()[name].to(device)
    assert_pairs(tsolve.eigsh(A, k, which=which), A, k, which=which)


@pytest.mark.parametrize("name", ["singular", "identity", "zero", "twelve free parts", "tiny"])
def test_hard_spectra_of_operators(name):
    A = hard_matrices()[name]
    assert_pairs(tsolve.eigsh(operator(A), 3), A, 3)


@pytest.mark.parametrize(
    ("name", "sigma", "k"), [("singular", 0, 6), ("diagonal", 7, 5), ("square grid", 4, 24), ("identity", 1, 3)]
)
def test_sigma_may_be_an_eigenvalue(name, sigma, k, device):
    A = hard_matrices()[name].to(device)
    assert_pairs(tsolve.eigsh(A, k, sigma=sigma), A, k, sigma=sigma)


@pytest.mark.parametrize("sign", [1, -1])
def test_k_may_cut_a_repeated_eigenvalue_on_either_side_of_sigma(sign):
    A = gallery.poisson((12, 12), dtype=DOUBLE)
    assert_pairs(tsolve.eigsh(A, 6, sigma=4 + 0.15 * sign), A, 6, sigma=4 + 0.15 * sign)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_nearest_to_sigma_wins_though_the_shift_had_to_move(sign):
    A = tsolve.diags(torch.arange(-150, 150, dtype=DOUBLE) + 1e-5 * sign * (torch.arange(300) != 150))
    assert_pairs(tsolve.eigsh(A, 4, sigma=0), A, 4, sigma=0)


@pytest.mark.parametrize("has_mass", [False, True])
def test_a_large_grid_has_the_known_pairs(has_mass, device):
    shape = 151, 123
    A = gallery.poisson(shape, dtype=DOUBLE, device=device)
    across, along = (2 - 2 * torch.cos(torch.arange(1, n + 1, dtype=DOUBLE) * torch.pi / (n + 1)) for n in shape)
    D = tsolve.diags(1 + has_mass * torch.rand(A.shape[0], dtype=DOUBLE, device=device))
    values, X = tsolve.eigsh(D @ A @ D, 7, M=D @ D if has_mass else None)
    torch.testing.assert_close(values.cpu(), (across[:, None] + along).flatten().sort().values[:7], rtol=1e-9, atol=0)
    torch.testing.assert_close((D @ X).mT @ (D @ X), torch.eye(7).to(X))
    torch.testing.assert_close(A @ (D @ X), D @ X * values, rtol=0, atol=1e-10)


def test_the_largest_beside_an_outlier():
    A = gallery.poisson((200,), dtype=DOUBLE) + tsolve.diags(1e6 * (torch.arange(200) == 0).double())
    assert_pairs(tsolve.eigsh(A, 3, which="largest"), A, 3, which="largest")


def test_a_free_body_has_three_rigid_motions_and_the_modes_of_the_dense_pencil(device):
    """A plane truss with a consistent mass matrix, in pascals and kilograms."""
    points = torch.rand(150, 2, dtype=DOUBLE)
    bars = torch.stack(
        (torch.arange(150).repeat_interleave(6), torch.cdist(points, points).argsort()[:, 1:7].flatten()), 1
    )
    along = torch.nn.functional.normalize(points[bars].diff(dim=1)[:, 0])
    strain, pattern = (
        torch.cat((-along, along), 1),
        tsolve.Pattern.from_elements((2 * bars[..., None] + torch.arange(2)).flatten(1), 300),
    )
    K = tsolve.SparseMatrix(pattern, (2e11 * strain[:, :, None] * strain[:, None]).flatten()).to(device)
    M = tsolve.SparseMatrix(
        pattern, (1300 * torch.kron(1 + torch.eye(2), torch.eye(2))).double().flatten().repeat(len(bars))
    ).to(device)
    values, X = tsolve.eigsh(K, 8, M=M)
    assert_pairs((values, X), K, 8, M)
    assert values[:3].abs().max() < 1e-9 * values[7]


@pytest.mark.parametrize("n", [1, 2, 40])
def test_all_pairs(n):
    A = sparse(banded(n))
    assert_pairs(tsolve.eigsh(A, n), A, n)


@pytest.mark.parametrize("side", [6, 20])
def test_a_penalty_of_1e30_holds_an_edge(side, device):
    L, is_held = free_grid(side), torch.arange(side**2) < side
    values, X = tsolve.eigsh((L + tsolve.diags(1e30 * is_held.double())).to(device), 4)
    assert_pairs((values, X[side:]), L.to_dense()[side:, side:], 4)


def assert_each_value(pairs, A, expected):
    """Each is right relative to its own size."""
    values, X = (each.cpu() for each in pairs)
    torch.testing.assert_close(values, expected, rtol=1e-8, atol=0)
    torch.testing.assert_close(X.mT @ X, torch.eye(len(values)).to(X))
    assert ((A @ X - X * values).abs() <= 1e-7 * (A.abs() @ X.abs() + values.abs())).all()


@pytest.mark.parametrize("penalty", [1e20, 1e30])
@pytest.mark.parametrize(
    ("side", "held", "k", "wanted", "chosen"),
    [
        (14, 14, 17, {"which": "largest"}, slice(-17, None)),
        (14, 14, 16, {"sigma": 1e31}, slice(-16, None)),
        (14, 130, 4, {}, slice(4)),
        (5, 5, 21, {}, slice(21)),
        (5, 16, 25, {}, slice(25)),
    ],
)
def test_the_wanted_pairs_may_lie_on_both_sides_of_a_huge_gap(side, held, k, wanted, chosen, penalty, device):
    L, penalties = free_grid(side).to_dense(), penalty * (1 + torch.arange(held, dtype=DOUBLE) // 4)
    A = L + torch.cat((penalties, torch.zeros(side**2 - held))).diag()
    spectrum = torch.cat((torch.linalg.eigvalsh(L[held:, held:]), penalties))
    assert_each_value(tsolve.eigsh(sparse(A, device), k, **wanted), A, spectrum[chosen])


def test_a_graded_matrix_has_every_eigenvalue_to_its_own_digits(device):
    L, units = gallery.poisson((5, 5), dtype=DOUBLE).to_dense(), torch.logspace(0, 10, 25, dtype=DOUBLE)
    # Jacobi's method, unlike eigh, finds the singular values of a graded factor to a small relative error.
    roots = scipy.linalg.lapack.dgejsv((torch.linalg.cholesky(L).mT * units).numpy(), joba=0)[0]
    A = units[:, None] * L * units
    assert_each_value(tsolve.eigsh(sparse(A, device), 22), A, torch.tensor(roots).square().sort().values[:22])


def with_spectrum(spectrum):
    Q = torch.block_diag(*torch.linalg.qr(torch.randn(len(spectrum) // 8, 8, 8, dtype=DOUBLE)).Q)
    return Q * spectrum[torch.randperm(len(spectrum))] @ Q.mT


@pytest.mark.parametrize(("size", "width", "start"), [(12, 1e-6, 1), (12, 1e-9, 0), (30, 1e-6, 0)])
def test_lobpcg_resolves_a_cluster_that_is_wider_than_its_block(size, width, start, device):
    spectrum = start + torch.cat((width * torch.rand(size, dtype=DOUBLE), torch.linspace(1, 10, 320 - size)))
    A = sparse(with_spectrum(spectrum), device)
    pairs = tsolve.eigsh(operator(A), 2)
    assert_pairs(pairs, A, 2)
    torch.testing.assert_close(pairs.eigenvalues.cpu(), spectrum.sort().values[:2], rtol=0, atol=1e-3 * width)


def test_an_operator_that_converges_too_slowly_is_told_the_remedy(device):
    A = (free_grid(12) + tsolve.diags(1e20 * (torch.arange(144) < 12).double())).to(device)
    with pytest.raises(tsolve.SolveError, match="Pass a stored matrix"):
        tsolve.eigsh(operator(A), 3, max_iterations=50)


def test_the_units_of_the_unknowns_do_not_matter(device):
    A, M, units = (
        banded(300, diagonal=3),
        banded(300, diagonal=2, size=0.2),
        10 ** (12 * torch.rand(300, 1).double() - 6),
    )
    values, X = tsolve.eigsh(sparse(units * A * units.T, device), 4, M=sparse(units * M * units.T, device))
    assert_pairs((values, X.cpu() * units), A, 4, M)


def test_a_guess_saves_steps_and_keeps_the_signs():
    coefficient = 1 + torch.rand(40, 40, dtype=DOUBLE)
    _, X, cold = tsolve.eigsh_ex(gallery.poisson((40, 40), coefficient), 10)
    _, Y, warm = tsolve.eigsh_ex(gallery.poisson((40, 40), coefficient + 1e-4), 10, x0=-1e200 * X)
    assert warm.converged.all()
    assert warm.iterations[0] < cold.iterations[0]
    torch.testing.assert_close(Y, -X, atol=1e-3, rtol=0)


@pytest.mark.parametrize("as_given", [lambda A: A, operator], ids=["stored", "operator"])
@pytest.mark.parametrize("k", [3, 5, 8, 11, 20])
@pytest.mark.parametrize("first", [0, 1])
def test_a_guess_of_exact_eigenvectors_misleads_nothing(first, k, as_given):
    A = tsolve.diags(torch.arange(1, 301, dtype=DOUBLE))
    assert_pairs(tsolve.eigsh(as_given(A), k, x0=torch.eye(300, dtype=DOUBLE)[:, first : first + k]), A, k)


@pytest.mark.parametrize("wanted", [{}, {"sigma": 100.3}], ids=str)
def test_a_wide_guess_of_other_eigenvectors_does_not_mislead_an_operator(wanted, device):
    A = tsolve.diags(torch.arange(1, 201, dtype=DOUBLE, device=device))
    x0 = torch.eye(200, dtype=DOUBLE, device=device)[:, 102:133]
    assert_pairs(tsolve.eigsh(operator(A), 1, x0=x0, **wanted), A, 1, **wanted)


@pytest.mark.parametrize("has_members", [False, True])
def test_a_batch(has_members, device):
    dense, M = (
        torch.stack([banded(20) for _ in range(6)]).view(2, 3, 20, 20),
        sparse(banded(20, diagonal=2, size=0.2), device),
    )
    if has_members:
        A = sparse(dense, device)
    else:
        pattern = sparse(dense[0, 0]).pattern
        A = tsolve.SparseMatrix(pattern, dense[..., pattern.rows, pattern.cols]).to(device)
    values, X, info = tsolve.eigsh_ex(A, 2, M=M)
    assert info.converged.shape == (2, 3, 2)
    for index in np.ndindex(2, 3):
        assert_pairs((values[index], X[index]), dense[index], 2, M)


def test_lobpcg_takes_over_where_the_factors_do_not_fit(monkeypatch):
    monkeypatch.setattr("tsolve._solvers.memory.available_memory", lambda: 2**26)
    coefficient = torch.ones(32, 32, 32, dtype=DOUBLE, requires_grad=True)
    values, X, info = tsolve.eigsh_ex(gallery.poisson(coefficient.shape, coefficient), 4)
    line = 2 - 2 * torch.cos(torch.arange(1, 3, dtype=DOUBLE) * torch.pi / 33)
    assert info.method == "lobpcg"
    torch.testing.assert_close(values, 2 * line[0] + line[[0, 1, 1, 1]], rtol=1e-10, atol=0)

    (gradient,) = torch.autograd.grad(X[:9000, 0].sum(), coefficient)
    direction = torch.rand_like(coefficient).cumsum(0)
    ends = [tsolve.eigsh(gallery.poisson((32,) * 3, 1 + h * direction), 1, x0=X[:, :1]) for h in (1e-4, -1e-4)]
    slope = (ends[0].eigenvectors - ends[1].eigenvectors)[:9000].sum() / 2e-4
    assert float((gradient * direction).sum()) == pytest.approx(float(slope), 1e-4)


def test_a_third_of_a_spectrum_of_over_a_thousand(device):
    A = gallery.poisson((33, 32), torch.rand(33, 32, dtype=DOUBLE) + 1).to(device)
    values = tsolve.eigsh(A, 350).eigenvalues
    torch.testing.assert_close(values, torch.linalg.eigvalsh(A.to_dense())[:350])


POSITIVE_DEFINITE = "apache1 shallow_water1 Dubcova1 bcsstk25 bcsstk38 ex15 s3rmt3m3 bcsstk15 1138_bus gr_30_30".split()  # noqa: SIM905


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:eigsh is short of rtol")
@pytest.mark.parametrize(
    ("name", "sigma"),
    [
        *((name, None) for name in [*POSITIVE_DEFINITE, "bcsstk16"]),
        ("bratu3d", 0.0),
        ("tuma2", 0.0),
        ("stokes64", 0.01),
    ],
)
def test_real_matrices_as_scipy(name, sigma, data, device):
    A = tsolve.io.read(data / "matrices" / f"{name}.mtx.gz", device=device)
    values = tsolve.eigsh(A, 10, sigma=sigma).eigenvalues.cpu().numpy()
    if name == "bcsstk16":  # It has 74 unit rows, and ARPACK can miss copies of their eigenvalue.
        expected = np.ones(10)
    else:
        shift = 5.7e9 if name == "shallow_water1" else sigma or 0  # From zero, ARPACK takes minutes on that one.
        expected = np.sort(scipy.sparse.linalg.eigsh(A.to_scipy("csr").tocsc(), 10, sigma=shift)[0])
    np.testing.assert_allclose(values, expected, rtol=1e-8, atol=1e-15 * float(A.values.abs().max()))


@pytest.mark.parametrize("as_given", [lambda A: A, operator], ids=["stored", "operator"])
def test_too_few_steps_are_an_error(as_given):
    A = as_given(gallery.poisson((30, 30), dtype=DOUBLE))
    with pytest.raises(tsolve.SolveError, match="max_iterations"):
        tsolve.eigsh(A, 4, max_iterations=2)
    assert (tsolve.eigsh_ex(A, 4, max_iterations=2)[2].status == 3).all()


def test_a_tolerance_beyond_the_dtype_gives_a_warning():
    with pytest.warns(tsolve.PrecisionWarning, match="about 1[1-6] digits"):
        tsolve.eigsh(gallery.poisson((30, 30), dtype=DOUBLE), 4, rtol=1e-17)


def test_a_system_that_is_not_finite_is_named():
    A = tsolve.diags(torch.tensor([[1.0, 2], [1, torch.nan]]))
    with pytest.raises(tsolve.SolveError, match="system 1: A, M or x0 holds NaN"):
        tsolve.eigsh(A, 1)
    assert tsolve.eigsh_ex(A, 1)[2].status.tolist() == [[0], [9]]


INDEFINITE = torch.tensor([[1.0, 2, 0], [2, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"A": sparse(INDEFINITE.triu())}, ValueError, "A must be Hermitian"),
        ({"A": sparse(INDEFINITE * 1j)}, ValueError, "A must be Hermitian"),
        ({"A": operator(sparse(INDEFINITE.triu()))}, ValueError, "A must be Hermitian"),
        ({"A": sparse(INDEFINITE[:2])}, ValueError, "square"),
        ({"M": sparse(INDEFINITE.triu())}, ValueError, "M must be Hermitian"),
        ({"M": sparse(INDEFINITE)}, ValueError, "M must be positive definite"),
        ({"M": operator(sparse(INDEFINITE))}, ValueError, "M must be positive definite"),
        ({"M": tsolve.diags(torch.tensor([1.0, 0, 1]))}, ValueError, "M must be positive definite"),
        ({"M": tsolve.eye(4)}, ValueError, "does not fit"),
        ({"M": tsolve.eye(3, dtype=DOUBLE)}, TypeError, "float64"),
        ({"k": 4}, ValueError, "at most 3"),
        ({"k": 0}, ValueError, "k must"),
        ({"k": 1.0}, TypeError, "k must"),
        ({"which": "LM"}, ValueError, "'smallest' or 'largest'"),
        ({"which": "largest", "sigma": 1}, ValueError, "does not go with"),
        ({"sigma": 1j}, TypeError, "real number"),
        ({"sigma": np.nan}, ValueError, "finite"),
        ({"x0": torch.ones(3)}, ValueError, r"x0 must have shape \(3, j\)"),
        ({"rtol": -1}, ValueError, "rtol"),
    ],
)
def test_bad_input(changes, error, words):
    with pytest.raises(error, match=words):
        tsolve.eigsh(**{"A": sparse(INDEFINITE), "k": 1} | changes)
