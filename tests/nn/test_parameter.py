"""A SparseParameter trains, moves and is stored with the module that holds it."""

import copy
import io

import pytest
import torch
from dense_twins import dense_twin, matrices
from hypothesis import given
from modes import assert_trees_close
from problems import suited_to
from scattered import scattered

import tsolve
from tsolve.nn import SparseParameter


class Model(torch.nn.Module):
    def __init__(self, A):
        super().__init__()
        self.A = SparseParameter(A)

    def forward(self, b):
        return tsolve.solve(self.A.matrix, b, rtol=1e-13)


def stored(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_trains_as_a_dense_model_does_and_leaves_its_source_alone(device):
    A = suited_to("auto", 6, device=device)
    model, values, before = Model(A), A.values.clone().requires_grad_(), A.values.clone()
    b, optimiser = before[:6], torch.optim.Adam([*model.parameters(), values], lr=0.05)
    for _ in range(3):
        optimiser.zero_grad()
        (model(b).square().sum() + torch.linalg.solve(dense_twin(A.with_values(values)), b).square().sum()).backward()
        optimiser.step()
    torch.testing.assert_close(model.A.matrix.values, values)
    assert torch.equal(A.values, before) and not torch.allclose(values, before) and model.A.matrix.pattern is A.pattern


def test_it_follows_the_module(device):
    A, a = scattered((2, 4, 5), index_dtype=torch.int32)
    parameter = SparseParameter(A).to(device).type(torch.float32).to(device)
    assert parameter.matrix.pattern.device.type == device.type and parameter.matrix.pattern.rows.dtype == torch.int32
    torch.testing.assert_close(parameter.matrix.to_dense(), a.to(device, torch.float32))
    assert repr(parameter) == f"SparseParameter(shape=(2, 4, 5), nnz={A.nnz})"
    twin = copy.deepcopy(parameter).to("meta").to_empty(device=device)
    twin.values.data.copy_(parameter.values)
    assert torch.equal(twin.matrix.to_dense(), parameter.matrix.to_dense())


@pytest.mark.parametrize("assign", [False, True])
@given(matrices(), matrices())
def test_a_state_brings_its_own_pattern(assign, A, B):
    source = SparseParameter(A)
    other = SparseParameter(scattered(A.shape, (), A.dtype)[0] if B.nnz % 2 else A.mT.coalesce().mT)
    held = other.values
    other.load_state_dict(stored(source), assign=assign)
    assert_trees_close(dense_twin(other.matrix), dense_twin(A))
    assert torch.equal(other.values, A.values) and (assign or other.values is held)


def test_training_goes_on_after_a_state_with_more_entries(device):
    model, larger = Model(tsolve.eye(6, dtype=torch.float64, device=device)), suited_to("auto", 6)
    b = larger.values[:6].to(device)
    (earlier := model(b).sum()).backward()
    model.load_state_dict(stored(Model(larger)))
    (later := model(b).sum()).backward()
    expected = torch.linalg.solve(dense_twin(model.A.matrix), b).sum()
    assert later != earlier
    assert_trees_close(model.A.values.grad, torch.autograd.grad(expected, model.A.values)[0])


def test_an_equal_pattern_stays_with_its_analysis():
    parameter = SparseParameter(A := scattered((4, 4))[0])
    parameter.load_state_dict(stored(parameter))
    assert parameter.matrix.pattern is A.pattern


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": None, "cols": None, "shape": None}, "its rows must be there too"),
        ({"values": None}, "its values must be there too"),
        ({"values": torch.ones(3)}, "its pattern has 2 entries, but the values have shape"),
        ({"values": torch.ones(3, 2)}, r"it has shape \(3, 2, 2\), but this one has shape \(2, 2\)"),
        ({"shape": torch.tensor([2, 3])}, r"it has shape \(2, 3\)"),
        ({"cols": torch.tensor([0, 2])}, r"cols\[1\] is 2, which is out of range"),
        ({"rows": torch.ones(2)}, "rows must be int32 or int64"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    parameter = SparseParameter(tsolve.eye(2))
    state = SparseParameter(torch.tensor([[0, 2.0], [3, 0]])).state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        parameter.load_state_dict({name: tensor for name, tensor in state.items() if tensor is not None}, strict=False)
    assert parameter.matrix.to_dense().tolist() == [[1, 0], [0, 1]]


def test_missing_and_unexpected_keys_are_reported():
    model = Model(tsolve.eye(2))
    assert model.load_state_dict({"A.mask": torch.ones(2)}, strict=False) == (["A.values"], ["A.mask"])


def test_torch_func_and_torch_compile(device):
    model = Model(A := suited_to("auto", 6, device=device))
    b, values = A.values[:6], (2 * A.values).requires_grad_()
    expected = torch.autograd.grad(torch.linalg.solve(dense_twin(A.with_values(values)), b).sum(), values)[0]
    gradients = torch.func.grad(lambda given: torch.func.functional_call(model, given, b).sum())({"A.values": values})
    assert_trees_close(gradients["A.values"], expected)
    torch.compiler.reset()
    model.A.values.data.mul_(2)
    torch.compile(model, fullgraph=True, backend="aot_eager")(b).sum().backward()
    assert_trees_close(model.A.values.grad, expected)


def reversed_entries(A):
    pattern = A.pattern
    return tsolve.SparseMatrix.from_coo(pattern.rows.flip(0), pattern.cols.flip(0), A.values.flip(0), A.shape)


@pytest.mark.parametrize("other", [reversed_entries, tsolve.SparseMatrix.tril, lambda A: A @ A])
def test_a_solver_never_pairs_its_pattern_with_the_values_of_another(other, device):
    dense = torch.tensor([[4.0, 1, 0], [2, 5, 1], [0, 3, 6]], dtype=torch.float64, device=device)
    module, b = SparseParameter(dense), dense[0]
    solver = tsolve.Solver(module.matrix)
    solver.solve(b)
    module.load_state_dict(SparseParameter(loaded := other(tsolve.as_sparse(dense))).state_dict())
    torch.testing.assert_close(solver.solve(b), torch.linalg.solve(dense, b))
    torch.testing.assert_close(module.matrix.to_dense(), loaded.to_dense())


def test_a_functional_call_takes_the_pattern_of_a_whole_state(device):
    class Dense(SparseParameter):
        def forward(self):
            return self.matrix.to_dense()

    A = tsolve.as_sparse(torch.rand(3, 3, device=device).tril())
    module = Dense(A)
    assert torch.equal(torch.func.functional_call(module, Dense(A.T).state_dict(), ()), A.to_dense().T)
    assert torch.equal(module(), A.to_dense())
