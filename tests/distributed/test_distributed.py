"""Distributed solves and products against dense torch and the single-process ones."""

import math
from unittest import mock

import pytest
import scipy.sparse as sp
import torch
import torch.distributed as dist
from problems import KRYLOV, dense, dominant, poisson, random_like, saddle_point, sparse, suited_to
from sharding import assert_part, assert_same_on_all, device_of, is_last, on_three_ranks, shard
from torch.autograd import forward_ad

import tsolve
from tsolve import gallery


def assert_solves(A, group, blocks, reference, tolerance=1e-6, columns=(), multiple=1, **options):
    """The solution and both gradients, against those of reference(A, b)."""
    A = A.with_values(A.values.detach().requires_grad_())
    b, x_bar = random_like(A, A.shape[-1], *columns).requires_grad_(), random_like(A, A.shape[-1], *columns)
    expected = reference(A, b)
    expected.backward(x_bar)
    S, own, entries = shard(A, group, blocks, multiple)
    own_b = b.detach()[own].requires_grad_()
    x, info = tsolve.solve_ex(S, own_b, **options)
    x.backward(x_bar[own])
    assert info.converged.all() and info.adjoint.converged.all()
    assert_part(x, expected, own, tolerance)
    assert_part(own_b.grad, b.grad, own, tolerance)
    assert_part(S.values.grad, A.values.grad, entries, tolerance)
    assert_same_on_all((repr(info), repr(info.adjoint), info.residual.tolist()), group)
    return info


def by_dense_lu(A, b):
    return torch.linalg.solve(A.to_dense(), b)


def by_factors(A, b):
    return tsolve.solve(A, b, method="direct")


@pytest.mark.parametrize(
    ("blocks", "dtype", "columns"),
    [
        ("even", torch.float64, ()),
        ("uneven", torch.float32, (2,)),
        ("one empty", torch.complex128, (3,)),
        ("uneven", torch.complex64, ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", [*KRYLOV, "auto"])
def test_solutions_and_gradients(method, blocks, dtype, columns, group):
    A = suited_to(method, 61, dtype, device_of(group))
    tolerance = 1e-4 if torch.finfo(dtype).bits == 32 else 1e-6
    assert_solves(A, group, blocks, by_dense_lu, tolerance, columns, method=method)


@pytest.mark.parametrize(
    ("name", "method", "preconditioner", "blocks"),
    [
        ("gr_30_30", "cg", None, "even"),
        ("bcsstk16", "cg", "ic0", "one empty"),
        ("Dubcova1", "minres", "jacobi", "uneven"),
        ("mhd1280b", "minres", "jacobi", "one empty"),
        ("sherman5", "bicgstab", "ilu0", "uneven"),
        ("sherman5", "gmres", "ilu0", "one empty"),
    ],
)
@pytest.mark.exhaustive
def test_real_matrices(name, method, preconditioner, blocks, data, group):
    A = tsolve.io.read(data / "matrices" / f"{name}.mtx.gz", device=device_of(group))
    assert_solves(A, group, blocks, by_factors, method=method, preconditioner=preconditioner, rtol=1e-10)


@pytest.mark.parametrize("preconditioner", [None, "jacobi"])
@pytest.mark.parametrize("method", KRYLOV)
@on_three_ranks
def test_the_iterates_are_those_of_one_process(method, preconditioner, group):
    A = suited_to(method, 90, device=device_of(group))
    options = {"method": method, "preconditioner": preconditioner, "rtol": 0, "max_iterations": 5}
    b, (S, own, _) = random_like(A, 90), shard(A, group)
    (x, info), (expected, whole) = tsolve.solve_ex(S, b[own], **options), tsolve.solve_ex(A, b, **options)
    assert_part(x, expected, own, 1e-12)
    assert info.iterations == 5 and math.isclose(info.residual, whole.residual, rel_tol=1e-8)


@pytest.mark.parametrize(
    ("method", "preconditioner"),
    [("cg", "amg"), ("minres", "ic0"), ("bicgstab", "amg"), ("gmres", "ilu0"), ("cg", tsolve.BlockJacobi(60))],
    ids=str,
)
@on_three_ranks
def test_local_preconditioners_save_steps(method, preconditioner, group):
    place = {"dtype": torch.float64, "device": device_of(group)}
    is_hermitian = method in ("cg", "minres")
    A = -gallery.poisson((20, 20), **place) if is_hermitian else gallery.convection_diffusion((20, 20), (3, 5), **place)
    info = assert_solves(A, group, "one empty", by_dense_lu, multiple=20, method=method, preconditioner=preconditioner)
    S, own, _ = shard(A, group, "one empty")
    plain = tsolve.solve_ex(S, random_like(A, 400)[own], method=method, preconditioner="jacobi")[1]
    assert max(info.iterations, info.adjoint.iterations) < 0.85 * plain.iterations


@on_three_ranks
def test_multigrid_takes_each_ranks_rows_of_a_near_nullspace(group):
    A = gallery.elasticity((9, 9), dtype=torch.float64, device=device_of(group))
    S, own, _ = shard(A, group, "one empty", multiple=2)
    b, shifts = random_like(A, A.shape[0]), torch.eye(2).to(A.values).repeat(A.shape[0] // 2, 1)
    x = tsolve.solve(S, b[own], preconditioner=tsolve.AMG(shifts[own], block_size=2))
    assert_part(x, by_dense_lu(A, b), own)


@on_three_ranks
def test_multigrid_is_renewed_on_all_ranks_when_one_ranks_values_change(group):
    place = {"dtype": torch.float64, "device": device_of(group)}
    S, own, entries = shard(gallery.poisson((40, 40), **place), group, "one empty")
    b, kappa = torch.randn(1600).to(**place), torch.ones(40, 40, **place)
    tsolve.solve(S, b[own], preconditioner="amg")
    kappa[25:] = (4 * torch.randn(15, 40)).exp()
    A = gallery.poisson((40, 40), kappa)
    x = tsolve.solve(S.with_values(A.values[entries]), b[own], preconditioner="amg")
    assert_part(x, by_factors(A, b), own)


def test_auto_decides_from_the_whole_matrix(group):
    lopsided = sp.lil_array(poisson(7))
    lopsided[48, 0] = 0.5  # Every diagonal block is still symmetric.
    for matrix, expected in [
        (poisson(7), ("cg", "jacobi")),
        (lopsided, ("bicgstab", "jacobi")),
        (saddle_point(), ("minres", None)),
    ]:
        info = assert_solves(sparse(matrix, device=device_of(group)), group, "uneven", by_dense_lu)
        assert (info.method, info.preconditioner, info.fallbacks) == (*expected, ())


@on_three_ranks
def test_auto_takes_multigrid_for_a_large_diffusion(group):
    side = 150 if device_of(group).type == "cpu" else 260
    A = gallery.poisson((side, side), dtype=torch.float64, device=device_of(group))
    info = assert_solves(A, group, "one empty", by_factors)
    assert info.preconditioner == "amg" and info.iterations < 100


def test_rows_whose_entries_are_all_on_other_ranks(group):
    reversal = sp.coo_array((1.0 + torch.rand(12).double().numpy(), (range(12), range(11, -1, -1))))
    for scale in (1.0, 1e-200):
        A = sparse(scale * reversal, device=device_of(group))
        S, own, _ = shard(A, group, "even")
        b = random_like(A, 12)
        assert_part(tsolve.solve(S, b[own], method="gmres", preconditioner="jacobi"), by_dense_lu(A, b), own)


def test_more_ranks_than_rows_and_nothing_to_solve(group):
    assert_solves(sparse([[2.0, 1], [0, 3]], device=device_of(group)), group, "even", by_dense_lu)
    for n, columns in [(0, 1), (5, 0)]:
        S, own, _ = shard(tsolve.eye(n, device=device_of(group)), group)
        b = random_like(S, n, columns)[own]
        assert tsolve.solve(S, b).shape == (S @ b).shape == b.shape


@pytest.mark.parametrize(("of_A", "of_b"), [(1e30, 1), (1e-30, 1), (1, 1e30), (1e-20, 1e-30)])
@on_three_ranks
def test_scale_does_not_matter(of_A, of_b, group):
    A = suited_to("cg", 40, torch.float32, device_of(group))
    b = random_like(A, 40) * (torch.arange(40, device=A.device) > 35)  # Zero on most ranks.
    S, own, _ = shard(of_A * A, group)
    assert_part(tsolve.solve(S, of_b * b[own]) * (of_A / of_b), by_dense_lu(A, b), own, 1e-4)


def test_batches_duplicates_and_guesses(group):
    A = suited_to("auto", 30, device=device_of(group))
    twice = tsolve.Pattern(A.pattern.rows.repeat(2).long(), A.pattern.cols.repeat(2).long(), A.shape)
    A = tsolve.SparseMatrix(twice, A.values.repeat(2) * (1 + 0.1 * torch.rand(2, twice.nnz).to(A.values)))
    S, own, _ = shard(A, group, "one empty")
    assert S.shape == A.shape and S.own_rows == own
    b = random_like(A, 3, 1, 30, 2)
    expected, part = by_dense_lu(A, b), (..., own, slice(None))
    assert_part(tsolve.solve(S, b[part]), expected, part)
    x, info = tsolve.solve_ex(S, b[part], x0=expected[part])
    assert torch.equal(x, expected[part]) and info.iterations.shape == (3, 2, 2) and not info.iterations.any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [(), (20,)], ids=str)
def test_products_and_their_gradients(columns, dtype, group):
    A = sparse(dominant(50, hermitian=False, complex_=dtype.is_complex), dtype, device_of(group))
    x, y_bar = random_like(A, 50, *columns).requires_grad_(), random_like(A, 50, *columns)
    expected = dense(A.pattern, A.values.requires_grad_()) @ x
    expected.backward(y_bar)
    S, own, entries = shard(A, group, "one empty")
    own_x, tolerance = x.detach()[own].requires_grad_(), 4 * torch.finfo(dtype).eps
    (y := tsolve.matmul(S, own_x)).backward(y_bar[own])
    assert_part(y, expected, own, tolerance)
    assert_part(own_x.grad, x.grad, own, tolerance)
    assert_part(S.values.grad, A.values.grad, entries, tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@on_three_ranks
def test_higher_and_forward_derivatives(dtype, group):
    A = suited_to("auto", 24, dtype, device_of(group))
    S, own, entries = shard(A, group, "one empty")
    b, b_dot, values_dot = random_like(A, 24), random_like(A, 24), random_like(A, A.pattern.nnz)

    def derivatives(solve, values, b, values_dot, b_dot):
        def loss(values, b):
            return solve(values, b).abs().pow(3).sum()

        leaves = values.clone().requires_grad_(), b.clone().requires_grad_()
        gradients = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
        twice_backward = torch.autograd.grad(gradients, leaves, (values_dot, b_dot))
        forward_over_backward = torch.func.jvp(torch.func.grad(loss, (0, 1)), (values, b), (values_dot, b_dot))[1]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(solve(forward_ad.make_dual(values, values_dot), b)).tangent
        mapped = torch.vmap(solve, (0, None), 1)(torch.stack([values, 2 * values]), b)
        return *twice_backward, *forward_over_backward, tangent, mapped

    def in_shards(values, b):
        return tsolve.solve(S.with_values(values), S.with_values(values.conj().square()) @ b, rtol=1e-12)

    def whole(values, b):
        return torch.linalg.solve(dense(A.pattern, values), dense(A.pattern, values.conj().square()) @ b)

    actual = derivatives(in_shards, S.values, b[own], values_dot[entries], b_dot[own])
    expected = derivatives(whole, A.values, b, values_dot, b_dot)
    for parts in zip(actual, expected, (entries, own, entries, own, own, own), strict=True):
        assert_part(*parts)


def test_a_solver_notices_values_that_changed_on_one_rank(group):
    A = suited_to("auto", 30, device=device_of(group))
    (S, own, _), b = shard(A, group), random_like(A, 30)
    solver = tsolve.Solver(S, preconditioner="ilu0")
    with torch.inference_mode():
        x = solver.solve(b[own])
    assert torch.equal(solver.solve(b[own]), x)
    if is_last(group):
        S.values.mul_(2)
    assert_part(solver.solve(b[own] * (1 + is_last(group))), by_dense_lu(A, b), own)


@on_three_ranks
def test_a_compiled_function_steps_out_of_its_graph(group):
    A = suited_to("auto", 20, device=device_of(group))
    (S, own, _), b = shard(A, group), random_like(A, 20)

    def function(values, b):
        return tsolve.solve(S.with_values(2 * values), S @ b.sin()) + 1

    assert_part(torch.compile(function, backend="aot_eager")(S.values, b[own]), b.sin() / 2 + 1, own)


@pytest.mark.parametrize("shape", [(5,), (31, 2)], ids=str)
def test_dtensors_come_back_as_dtensors(shape, group):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    A = suited_to("auto", shape[0], device=device_of(group))
    S, own, entries = tsolve.distributed.split(A, group, reorder=False)
    S.values.requires_grad_(), A.values.requires_grad_()
    mesh, whole_b = DeviceMesh.from_group(group or dist.group.WORLD, A.device.type), random_like(A, *shape)
    b = distribute_tensor(whole_b, mesh, [Shard(0)], src_data_rank=None).requires_grad_()
    x, expected = tsolve.solve(S, b, x0=b.detach()), by_dense_lu(A, whole_b.requires_grad_())
    assert x.placements == b.placements and x.shape == shape
    assert_part(x.full_tensor(), expected, ...)
    assert_part((S @ x).to_local(), whole_b, own)
    x.square().sum().backward(), expected.square().sum().backward()
    assert_part(b.grad.to_local(), whole_b.grad, own)
    assert_part(S.values.grad, A.values.grad, entries)
    with pytest.raises(ValueError, match=r"placements \[Shard\(0\)\]"):
        tsolve.solve(S, b.redistribute(placements=[Replicate()]))
    if dist.get_world_size(group) > 1:
        with pytest.raises(ValueError, match=r"rows of the DTensor b .* torch\.chunk"):
            tsolve.solve(shard(A, group, "one empty")[0], b)


def test_a_block_of_columns_is_not_taken_for_a_batch_of_vectors(group):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    mesh = DeviceMesh.from_group(group or dist.group.WORLD, device_of(group).type)
    # Two rows on every rank, or on all but the last. A whole b of two rows is a batch of vectors.
    for n in (max(3, 2 * mesh.size() - fewer) for fewer in (0, 1)):
        A = tsolve.diags(torch.arange(1.0, n + 1, dtype=torch.float64, device=device_of(group)))
        A = A.with_values(A.values * torch.tensor([[1], [2]], device=A.device))
        (S, own, _), b = tsolve.distributed.split(A, group, reorder=False), random_like(A, n, 2)
        x = tsolve.solve(S, distribute_tensor(b, mesh, [Shard(0)], src_data_rank=None))
        assert_part(x.full_tensor(), by_dense_lu(A, b), ...)
        assert_part(tsolve.solve(S, b.mT[:, own]), by_dense_lu(A, b.mT), (..., own))
    assert_part(tsolve.solve(S, b[own]), by_dense_lu(A, b), (..., own, slice(None)))


def test_split_shrinks_the_halo_of_a_shuffled_grid(group):
    shuffle = torch.randperm(900).numpy()
    A = sparse(poisson(30)[shuffle][:, shuffle], device=device_of(group))
    A = A.with_values(A.values * torch.tensor([[1], [2]], device=A.device))
    given = A if dist.get_rank(group) == 0 else None
    (S, rows, entries), b = tsolve.distributed.split(given, group), random_like(A, 900)
    assert torch.equal(S.values, A.values[:, entries])
    assert_part(tsolve.solve(S, b[rows], rtol=1e-9), by_factors(A, b), (..., rows))
    assert len(S._shard.halo.ghosts) <= 62
    unordered = tsolve.distributed.split(given, group, reorder=False).matrix
    assert len(unordered._shard.halo.ghosts) > 400 or dist.get_world_size(group) == 1


@pytest.mark.parametrize(
    ("method", "products", "reductions"), [("cg", 1, 2), ("minres", 1, 2), ("bicgstab", 2, 3), ("gmres", 1, 2)]
)
def test_a_step_sends_only_halos_and_merges_its_reductions(method, products, reductions, group):
    S, own, _ = shard(sparse(poisson(20), device=device_of(group)), group, "even", multiple=20)
    b, rank = random_like(S, 400)[own], dist.get_rank(group)

    def traffic(steps):
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as halos,
        ):
            tsolve.solve(S.with_values(2 * S.values), b, method=method, rtol=0, max_iterations=steps)
        messages = {(each.group_peer, each.tensor.numel()) for call in halos.call_args_list for each in call.args[0]}
        return torch.tensor([sums.call_count, halos.call_count]), messages

    (few, _), (many, messages) = traffic(8), traffic(16)
    neighbours = {rank - 1, rank + 1} & set(range(dist.get_world_size(group)))
    assert messages == {(peer, 20) for peer in neighbours}
    assert (many - few).tolist() == [8 * reductions, 8 * products * bool(neighbours)]


@on_three_ranks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("use", ["product", "solve", "Solver"])
def test_autocast_narrows_a_product_and_widens_a_solve(use, dtype, group):
    A = suited_to("bicgstab", 31, torch.float32, device_of(group))
    A, b = A.with_values(A.values.to(dtype).requires_grad_()), random_like(A, 31).to(dtype)
    whole = dense(A.pattern, A.values.double())
    expected = whole @ b.double() if use == "product" else torch.linalg.solve(whole, b.double())
    expected.sum().backward()
    S, own, entries = shard(A, group)
    uses = {"product": S.__matmul__, "solve": lambda b: tsolve.solve(S, b, x0=b)}
    with torch.autocast(b.device.type, torch.bfloat16):
        y = (uses.get(use) or tsolve.Solver(S).solve)(b[own])
    y.sum().backward()
    assert y.dtype == (torch.bfloat16 if use == "product" else torch.float32)
    assert_part(y.double(), expected, own, 2e-2 if use == "product" else 1e-4)
    assert_part(S.values.grad, A.values.grad, entries, 1e-4 if y.dtype == dtype == torch.float32 else 2e-2)
