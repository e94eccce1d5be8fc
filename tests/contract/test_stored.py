"""Files that a release wrote must open whole in every later one. Never write these fixtures again: add new ones."""

import pickle
from pathlib import Path

import pytest
import torch

import tsolve

STORED = Path(__file__).parents[1] / "stored"


def test_a_matrix_from_0_1():
    A = torch.load(STORED / "matrix-0.1.pt", weights_only=True)
    assert (A.pattern.rows.tolist(), A.pattern.cols.tolist()) == ([1, 0, 0, 0], [1, 0, 1, 0])
    assert A.pattern.rows.dtype == torch.int32 and A.values.tolist() == [4, 1.5, 1, 0.5]
    assert tsolve.solve(A, torch.ones(2)).tolist() == pytest.approx([3 / 8, 1 / 4])


def test_a_batch_of_different_patterns():
    A = torch.load(STORED / "batch-0.2.pt", weights_only=True)
    assert A.shape == (2, 2, 3) and A.pattern.members.tolist() == [1, 0, 1, 1] and A.pattern.rows.dtype == torch.int32
    assert A.to_dense().tolist() == [[[0, 0, 2], [0, 0, 0]], [[0, 3, 0], [5, 0, 0]]]


def test_a_sparse_parameter_from_0_3():
    """The state is plain tensors, so it opens without tsolve's classes."""
    state = torch.load(STORED / "parameter-0.3.pt", weights_only=True)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    starts = {"one": torch.ones(2, 2), "batch": torch.ones(2, 2, 3).to_sparse()}
    model = torch.nn.ModuleDict({name: tsolve.nn.SparseParameter(A) for name, A in starts.items()})
    model.load_state_dict(state)
    one, batch = model["one"].matrix, model["batch"].matrix
    assert one.values.tolist() == [4, 1.5, 1, 0.5] and one.to_dense().tolist() == [[2, 1], [0, 4]]
    assert batch.to_dense().tolist() == [[[0, 0, 2], [0, 0, 0]], [[0, 3, 0], [5, 0, 0]]]
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


def test_a_whole_sparse_parameter_from_0_3():
    parameter = torch.load(STORED / "parameter-module-0.3.pt", weights_only=False)
    assert parameter.matrix.to_dense().tolist() == [[2, 1], [0, 4]] and parameter.matrix.requires_grad


def test_a_solver_and_an_info_from_0_1():
    solver, info = torch.load(STORED / "solver-0.1.pt", weights_only=False)
    assert (info.method, info.preconditioner, info.status.item(), info.adjoint.converged.item()) == (
        "gmres",
        None,
        0,
        True,
    )
    x, again = solver.solve_ex(torch.ones(2))
    assert x.tolist() == pytest.approx([3 / 8, 1 / 4]) and (again.method, again.preconditioner) == ("gmres", None)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        *{
            "_constructors": "block_diag diags eye",
            "_convert": "as_sparse",
            "_dirichlet": "dirichlet",
            "_lstsq": "lstsq",
            "_products": "matmul sampled_matmul",
            "_solve": "logdet solve solve_ex",
            "_triangular": "solve_triangular",
            "_compat.krylov": "bicgstab linear_cg minres",
            "_compat.libraries": "sparse_solve_c4t sparse_solve_j4t",
        }.items()
    ],
)
def test_a_public_function_that_an_earlier_release_stored(module, names):
    public = tsolve.compat if "compat" in module else tsolve
    for name in names.split():
        function = pickle.loads(f"ctsolve.{module}\n{name}\n.".encode())
        assert function is getattr(public, name)
        assert pickle.dumps(function, 0).startswith(f"c{public.__name__}\n".encode())
