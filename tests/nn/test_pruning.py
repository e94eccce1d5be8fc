"""Which weights are kept, a model's conversion, and the state_dict."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tsolve.nn import SparseLinear, sparsify


def linear_with(weight, device="cpu"):
    weight = torch.as_tensor(weight, device=device)
    layer = nn.Linear(*weight.shape[::-1], bias=False, device=device)
    layer.weight = nn.Parameter(weight, requires_grad=weight.is_floating_point())
    return layer


@pytest.mark.parametrize("sparsity", [0, 0.37, 0.9, 1])
def test_the_smallest_weights_go_and_the_linear_is_untouched(sparsity, device):
    dense = nn.Linear(23, 17, device=device)
    before = dense.weight.detach().clone()
    layer = SparseLinear.from_dense(dense, sparsity)
    expected = before.flatten().index_fill(0, before.abs().flatten().argsort()[: round(sparsity * 391)], 0)
    assert torch.equal(layer.weight.flatten(), expected) and layer.sparsity == pytest.approx(sparsity, abs=0.002)
    layer.values.data.zero_(), layer.bias.data.zero_()
    assert torch.equal(dense.weight, before) and dense.bias.all()


def test_ties_go_to_the_earlier_and_the_count_is_exact(device):
    dense = linear_with(torch.ones(2, 4), device)
    assert SparseLinear.from_dense(dense, 0.625).weight.tolist() == [[1, 1, 1, 0], [0, 0, 0, 0]]
    assert SparseLinear.from_dense(dense, structure="2:4").weight.tolist() == [[1, 1, 0, 0]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_two_of_four_keeps_the_two_largest_of_each(dtype, device):
    weight = torch.randint(-128, 128, (50, 43)).to(dtype)
    padded = nn.functional.pad(weight.float(), (0, 1)).view(50, 11, 4)
    expected = padded.scatter(2, padded.abs().argsort(descending=True, stable=True)[..., 2:], 0).view(50, 44)[:, :43]
    assert torch.equal(
        SparseLinear.from_dense(linear_with(weight, device), structure="2:4").weight.cpu().float(), expected
    )


def test_whole_blocks_go_by_their_mean_magnitude(device):
    weight = [[1.0, 1, 9, 0, 3], [1, 1, 0, 0, 3], [0, 0, -2, 2, 0.5]]
    layer = SparseLinear.from_dense(linear_with(weight, device), 0.5, (2, 2))
    assert layer.weight.tolist() == [[0, 0, 9, 0, 3], [0, 0, 0, 0, 3], [0, 0, -2, 2, 0]] and len(layer.values) == 8


def test_without_pruning_the_nonzeros_are_kept_or_the_weight_is_refused_with_its_position(device):
    dense = linear_with([[1.0, 0, 0, 2, 0, 0, 0], [0, 0, 0, 0, 3, 4, 5]], device)
    assert SparseLinear.from_dense(dense, prune=False).values.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="not 2:4: row 1 has 3 entries in columns 4 to 6"):
        SparseLinear.from_dense(dense, structure="2:4", prune=False)
    dense.weight.data[1, 5] = 0
    assert SparseLinear.from_dense(dense, structure="2:4", prune=False).values.tolist() == [1, 2, 3, 5]


def test_a_frozen_layer_in_eval_mode_stays_so_and_draws_no_random_numbers():
    dense = nn.Linear(8, 8).requires_grad_(False).eval()
    state = torch.get_rng_state()
    layer = SparseLinear.from_dense(dense)
    assert not (layer.training or layer.values.requires_grad or layer.bias.requires_grad)
    assert torch.equal(state, torch.get_rng_state())


def test_malformed_options_are_refused():
    dense = nn.Linear(8, 8)
    for error, message, arguments in [
        (ValueError, "between 0 and 1, got 90", (dense, 90)),
        (TypeError, "sparsity must be a number", (dense, "0.9")),
        (ValueError, "sparsity=0.9 cannot take effect", (dense, 0.9, "2:4")),
        (ValueError, "structure must be", (dense, 0.9, "1:4")),
        (ValueError, "structure must be", (dense, 0.9, (0, 2))),
        (TypeError, "must be a torch.nn.Linear", (nn.Conv1d(1, 1, 1),)),
        (ValueError, r"non-finite value at \(0, 1\)", (linear_with([[1.0, torch.nan]]),)),
        (ValueError, "no values yet", (nn.Linear(2, 2, device="meta"),)),
        (ValueError, "no values yet", (nn.LazyLinear(2),)),
        (TypeError, "got torch.int64", (linear_with([[1, 2]]),)),
    ]:
        with pytest.raises(error, match=message):
            SparseLinear.from_dense(*arguments)
    with pytest.raises(ValueError, match="cannot take effect with prune=False"):
        SparseLinear.from_dense(dense, 0.5, prune=False)


def test_sparsify_converts_what_it_safely_can_and_says_why_not():
    twice, table, tied, hooked = nn.Linear(8, 8), nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    tied.weight = table.weight
    hooked.register_forward_hook(lambda *_: None)
    parts = {
        "a": twice,
        "b": nn.Sequential(twice),
        "table": table,
        "tied": tied,
        "hooked": hooked,
        "head": nn.Linear(8, 2),
    }
    model = nn.ModuleDict(parts | {"attention": nn.MultiheadAttention(8, 2)})
    report = sparsify(model, 0.75, where=lambda name, _: name != "head")
    assert {line.name: line.skipped for line in report} == {
        "a": None,
        "tied": "it shares a parameter",
        "hooked": "it has hooks",
        "head": "not selected",
        "attention.out_proj": "it is a NonDynamicallyQuantizableLinear",
    }
    assert isinstance(model.a, SparseLinear) and model.a is model.b[0] and model.tied is tied
    assert report[0].error == pytest.approx(((twice.weight - model.a.weight).norm() / twice.weight.norm()).item())
    assert (report[0].sparsity, report[0].bytes_before, report[0].bytes_after) == (0.75, 288, 104)
    assert "a (8 × 8): 75.0% pruned" in str(report) and "1 of 5 linear layers converted" in str(report)


def test_sparsify_changes_nothing_if_a_layer_is_refused():
    model = nn.Sequential(linear_with(torch.eye(4)), linear_with(torch.ones(4, 4)))
    with pytest.raises(ValueError, match=r"^1: the weight is not 2:4"):
        sparsify(model, structure="2:4", prune=False)
    assert all(type(layer) is nn.Linear for layer in model)
    with pytest.raises(TypeError, match="from_dense"):
        sparsify(model[0])


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_layer_whose_fast_path_reads_the_weights(training, device):
    ours, dense = (
        nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True, device=device).train(training) for _ in range(2)
    )
    dense.load_state_dict(ours.state_dict())
    sparsify(ours, structure="2:4")
    for name in ("linear1", "linear2"):
        getattr(dense, name).weight.data = getattr(ours, name).weight.detach()
    x = torch.randn(3, 5, 16, device=device)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(ours(x), dense(x))


def through_a_file(stored, **options):
    torch.save(stored, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options), file.tell()


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_plain_tensors_and_loads_into_any_layer_of_that_shape(assign, device):
    layer, x = SparseLinear(130, 64, structure="2:4", device=device).half(), torch.randn(64, 130).half()
    expected = layer(x.to(device)).cpu()
    state, size = through_a_file(layer.state_dict(), weights_only=True, map_location="cpu")
    assert list(state) == ["values", "bias", "mask"] and size < sum(t.nbytes for t in state.values()) + 2500
    other = SparseLinear(130, 64, sparsity=0.99).half()
    other(x)
    other.load_state_dict(state, assign=assign)
    torch.testing.assert_close(other(x), expected, atol=4e-3, rtol=0)
    torch.testing.assert_close(through_a_file(other, weights_only=False)[0](x), other(x))


def test_at_ninety_percent_it_stores_under_a_quarter_of_the_bytes():
    dense = nn.Linear(1024, 1024)
    assert through_a_file(SparseLinear.from_dense(dense).state_dict())[1] <= through_a_file(dense.state_dict())[1] / 4


def test_a_state_dict_that_does_not_fit_changes_nothing():
    layer, good = SparseLinear(6, 4, structure="2:4"), SparseLinear(6, 4, structure="2:4").state_dict()
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    for message, state in [
        ("not 2:4: row 0", SparseLinear(6, 4, sparsity=0).state_dict()),
        ("keeps 16 weights", good | {"values": torch.ones(3)}),
        ("beyond the layer's 6", good | {"mask": good["mask"] | 128}),
        ("must be uint8", good | {"mask": good["mask"].float()}),
        ("on the meta device", good | {"mask": good["mask"].to("meta")}),
        ("each needs the other", {"mask": good["mask"]}),
        ("the values are torch.int8", good | {"values": good["values"].char()}),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state, strict=False)
        torch.testing.assert_close(dict(layer.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize("structure", ["unstructured", "2:4"])
def test_a_stored_state_dict_loads(structure, device):
    state = torch.load(Path(__file__).parents[1] / "stored" / "layer-0.3.pt", weights_only=True, map_location=device)
    layer = SparseLinear(10, 2, structure=structure, device=device)
    layer.load_state_dict(state)
    assert layer.weight.tolist() == [[0, 1, 0, 2, 0, 0, 0, 0, 0, 3], [4, 0, 0, 0, 0, 5, 6, 0, 7, 0]]
    assert layer(torch.ones(10, device=device)).tolist() == [6.5, 21]


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_training_goes_on_after_loading_another_number_of_values(in_inference_mode, device):
    layer, other = (SparseLinear(16, 12, sparsity=sparsity, device=device) for sparsity in (0.6, 0.3))
    x, values = torch.randn(5, 16, device=device), layer.values
    earlier_loss = layer(x).sum()
    earlier_loss.backward()
    with torch.inference_mode(in_inference_mode):
        layer.load_state_dict(other.state_dict())
    for model in (layer, other):
        model(x).square().sum().backward()
    assert layer.values is values
    torch.testing.assert_close(values.grad, other.values.grad)


def test_assigning_a_state_dict_leaves_the_old_parameter_alone():
    layer, other = SparseLinear(16, 12), SparseLinear(16, 12, sparsity=0.3)
    old, before = layer.values, layer.values.detach().clone()
    layer.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(old, before) and torch.equal(layer.weight, other.weight) and layer.values.requires_grad


def test_sparsify_drops_no_state_and_heeds_where_under_every_name():
    scaled, hooked, twice = (nn.Linear(4, 4) for _ in range(3))
    scaled.register_buffer("scale", torch.ones(4))
    hooked.register_state_dict_post_hook(lambda *_: None)
    model = nn.ModuleDict({"scaled": scaled, "hooked": hooked, "body": twice, "head": twice})
    report = sparsify(model, where=lambda name, _: name != "head")
    assert [line.skipped for line in report] == ["it also holds scale", "it has hooks", "not selected"]
    assert list(model.values()) == [scaled, hooked, twice, twice]


def test_options_may_be_numpy_numbers():
    layer = SparseLinear(np.int64(8), 8, sparsity=np.float32(0.5), structure=(np.int64(2), np.int32(4)))
    assert layer.sparsity == 0.5 and repr(layer.structure) == "(2, 4)"
