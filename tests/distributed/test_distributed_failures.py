"""What goes wrong on one rank raises on all, and leaves the group fit for the next call."""

import os
import pickle
import signal
import time

import pytest
import scipy.sparse as sp
import torch
import torch.distributed as dist
from problems import KRYLOV, dominant, graph_laplacian, poisson, random_like, sparse, tridiagonal
from processes import Processes
from sharding import assert_part, assert_same_on_all, device_of, is_last, local_rows, on_three_ranks, rows_of, shard

import tsolve
from tsolve.distributed import ShardedMatrix, split


def system(group, matrix=None, blocks="uneven"):
    A = sparse(poisson(6) if matrix is None else matrix, device=device_of(group))
    S, own, _ = shard(A, group, blocks)
    return S, random_like(A, A.shape[0])[own]


def assert_still_works(group):
    S, b = system(group)
    assert_part(S @ tsolve.solve(S, b), b, ...)


def test_bad_input_on_one_rank_raises_on_all(group):
    S, b = system(group)
    rows = local_rows(sparse(poisson(6), device=S.device), S.own_rows)[0]
    half_nan = torch.where(b > 0, torch.nan, b)

    def here(bad, good):
        return bad if is_last(group) else good

    for error, words, call in [
        (TypeError, "str", lambda: ShardedMatrix(here("A", rows), group)),
        (ValueError, "share one pattern", lambda: ShardedMatrix(here(batch_of_patterns(rows), rows), group)),
        (ValueError, "entries", lambda: S.with_values(here(S.values[1:], S.values))),
        (TypeError, "dense torch tensor", lambda: tsolve.solve(S, here([1.0], b))),
        (ValueError, "rows of A that this rank holds", lambda: tsolve.solve(S, here(b[1:], b))),
        (ValueError, "rows of A that this rank holds", lambda: S @ here(b[1:], b)),
        (ValueError, "x0 of shape", lambda: tsolve.solve(S, b, x0=here(b[1:], b))),
        (TypeError, "precision", lambda: tsolve.solve(S, here(b.float(), b))),
        (ValueError, "unknown method", lambda: tsolve.solve(S, b, method=here("cgg", "cg"))),
        (ValueError, "does not fit", lambda: tsolve.solve(S, b, preconditioner=tsolve.AMG(here(b[1:], b)))),
        (ValueError, "non-finite", lambda: tsolve.solve(S, b, preconditioner=tsolve.AMG(here(half_nan, b)))),
    ]:
        with pytest.raises(error, match=words) as raised:
            call()
        assert is_last(group) or str(raised.value).startswith(f"rank {dist.get_world_size(group) - 1}: ")
    assert_still_works(group)


def batch_of_patterns(A):
    pattern = tsolve.Pattern(A.pattern.rows, A.pattern.cols, (2, *A.shape), A.pattern.rows % 2)
    return tsolve.SparseMatrix(pattern, A.values)


def test_ranks_that_disagree_are_told_so(group):
    if dist.get_world_size(group) == 1:
        return assert_still_works(group)
    (S, b), (other, other_b) = system(group), system(group, poisson(6) + sp.eye_array(36, k=3))

    def here(odd, usual):
        return odd if is_last(group) else usual

    def backward_on_one_rank():
        x = tsolve.solve(S, b.clone().requires_grad_())
        return x.sum().backward() if is_last(group) else tsolve.solve(S, b)

    def product_backward_on_one_rank(values, x):
        y = S.with_values(values) @ x
        return y.sum().backward() if is_last(group) else S @ b

    for words, call in [
        ("method .* cg on rank 0 and minres on", lambda: tsolve.solve(S, b, method=here("minres", "cg"))),
        ("rtol", lambda: tsolve.solve(S, b, rtol=here(1e-3, 1e-4))),
        ("the number of columns", lambda: tsolve.solve(S, b[:, None].repeat(1, here(2, 3)))),
        ("the dtype of b", lambda: tsolve.solve(S, here(b + 0j, b))),
        ("the dtype of the values", lambda: S.with_values(here(S.values.float(), S.values)) @ here(b.float(), b)),
        ("requires_grad of b", lambda: tsolve.solve(S, b.clone().requires_grad_(is_last(group)))),
        ("whether x0", lambda: tsolve.solve(S, b, x0=here(b, None))),
        ("the matrix", lambda: tsolve.solve(here(other, S), here(other_b, b))),
        ("the call", lambda: S @ b if is_last(group) else tsolve.solve(S, b)),
        ("the call", backward_on_one_rank),
        ("the call", lambda: product_backward_on_one_rank(S.values, b.clone().requires_grad_())),
        ("the call", lambda: product_backward_on_one_rank(S.values.clone().requires_grad_(), b)),
        ("systems and columns", lambda: torch.vmap(S.__matmul__)(b.expand(here(2, 3), -1))),
        ("systems and columns", lambda: torch.func.jacrev(S.__matmul__)(b)),
        ("the number of columns", lambda: ShardedMatrix(torch.ones(1, here(5, 4), device=S.device), group)),
    ]:
        with pytest.raises(ValueError, match=words) as raised:
            call()
        assert "must be the same on all ranks" in str(raised.value)
        assert_same_on_all(str(raised.value), group)
    assert_still_works(group)


@on_three_ranks
def test_what_needs_the_whole_matrix_is_refused(group):
    S, b = system(group)
    for error, words, call in [
        (ValueError, "whole matrix", lambda: tsolve.solve(S, b, method="direct")),
        (ValueError, "whole matrix", lambda: tsolve.solve(S, b, method=lambda A, b: b)),
        (ValueError, "built-in", lambda: tsolve.solve(S, b, preconditioner=lambda r: r)),
        (ValueError, "one process", lambda: tsolve.solve(S, b, backend="scipy")),
        (ValueError, "one process", lambda: tsolve.matmul(S, b, backend="scipy")),
        (TypeError, "whole matrix", lambda: tsolve.logdet(S)),
        (TypeError, "ShardedMatrix", lambda: tsolve.lstsq(S, b)),
        (TypeError, "ShardedMatrix", lambda: tsolve.solve_triangular(S, b, upper=True)),
        (TypeError, "dense torch tensor", lambda: S @ S),
        (TypeError, "running processes", lambda: pickle.dumps(S)),
        (ValueError, "must be square", lambda: ShardedMatrix(torch.ones(2, 9, device=S.device), group)),
        (ValueError, "must be square", lambda: split(torch.ones(2, 9, device=S.device), group)),
        (ValueError, "detach", lambda: split(torch.eye(2, device=S.device, requires_grad=True), group)),
        (TypeError, "ProcessGroup", lambda: ShardedMatrix(torch.eye(2), "world")),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedMatrix(torch.eye(2))


def with_entry(matrix, row, col, value):
    matrix = sp.lil_array(matrix)
    matrix[row, col] = value
    return matrix


def without_row(matrix, row):
    return with_entry(matrix, row, slice(None), 0)


@pytest.mark.parametrize(
    ("matrix", "options", "words"),
    [
        (with_entry(poisson(6), 34, 33, torch.nan), {}, "non-finite value .* row 34, column 33"),
        (with_entry(poisson(6), 34, 0, torch.inf), {"preconditioner": "amg"}, "non-finite value .* row 34, column 0"),
        (without_row(poisson(6), 33), {}, "singular: row 33 is empty"),
        (graph_laplacian(5, weighted=True), {"method": "cg"}, "singular"),
        (with_entry(poisson(6), 35, 0, 30), {"method": "cg", "max_iterations": 40}, "not symmetric"),
        (with_entry(poisson(6), 35, 35, -4), {"method": "cg"}, "not positive definite"),
        *((tridiagonal(60), {"method": method, "max_iterations": 3}, "iteration limit") for method in KRYLOV),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_numerical_failure_has_one_verdict(matrix, options, words, group):
    S, b = system(group, matrix, "one empty")
    with pytest.raises(tsolve.SolveError, match=words) as raised:
        tsolve.solve(S, b + 1, **options)
    assert "direct" not in str(raised.value) and raised.value.x.shape == b.shape
    assert_same_on_all(str(raised.value), group)
    info = tsolve.solve_ex(S, b + 1, **options)[1]
    assert info.status == raised.value.info.status and not info.converged


def test_a_nan_on_one_rank_fails_its_column_on_all(group):
    S, b = system(group, dominant(36, hermitian=False))
    b = torch.stack([b, b], 1)
    spoilt = b.clone()
    if is_last(group):
        spoilt[-1, 1] = torch.nan
    x, info = tsolve.solve_ex(S, spoilt)
    assert info.converged.tolist() == [True, False] and x[:, 0].isfinite().all() and x[:, 1].isnan().all()
    with pytest.raises(tsolve.SolveError, match=r"column 1: x0 has a non-finite value .* row 35"):
        tsolve.solve(S, b, x0=spoilt)
    with pytest.raises(tsolve.SolveError, match=r"adjoint solve failed .* gradient has a non-finite value .* row 35"):
        tsolve.solve(S, b.requires_grad_()).backward(spoilt)
    assert_still_works(group)


@on_three_ranks
def test_the_rounding_floor_warns_on_every_rank(group):
    A = sparse(tridiagonal(120), torch.float32, device_of(group))
    S, own, _ = shard(A, group)
    with pytest.warns(tsolve.PrecisionWarning):
        tsolve.solve(S, random_like(A, 120)[own], rtol=1e-9)


def lose_a_rank_in_the_middle_of_a_solve(group, signal_number):
    A = sparse(tridiagonal(3000))
    S, b = ShardedMatrix(local_rows(A, own := rows_of(3000, group))[0], group), random_like(A, 3000)[own]
    reduce, calls = dist.all_reduce, iter(range(60))

    def until_the_end(*args, **kwargs):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal_number)
        return reduce(*args, **kwargs)

    if dist.get_rank(group) == 1:
        dist.all_reduce = until_the_end
    start = time.monotonic()
    with pytest.raises(RuntimeError) as raised:
        tsolve.solve(S, b)
    assert not isinstance(raised.value, tsolve.SolveError)
    return time.monotonic() - start


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_lost_rank_gives_the_others_an_error(signal_number):
    tsolve.solve(sparse(tridiagonal(9)), torch.ones(9, dtype=torch.float64))  # So that no rank has to compile.
    processes, timeout = Processes("gloo", 3, timeout=8), 8
    try:
        waits = processes.run(lose_a_rank_in_the_middle_of_a_solve, 3, {"signal_number": signal_number}, lost=[1])
    finally:
        processes.close()
    assert len(waits) == 2 and max(waits) < 5 * timeout  # Far below the three minutes of the default group.
