"""A SparseLinear is the masked dense layer, on every path."""

import copy
import gc
import threading
import weakref

import modes
import pytest
import torch
from problems import assert_near
from torch import func, nn

from tsolve.nn import SparseLinear
from tsolve.nn import _tensor_cores as tensor_cores
from tsolve.nn import _weight as weight
from tsolve.nn._paths import MaskEntries

STRUCTURES = ["unstructured", "2:4", (2, 3)]
every_structure = pytest.mark.parametrize("structure", STRUCTURES, ids=str)
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5}


@pytest.fixture(params=["sparse", "dense"])
def path(request, monkeypatch):
    """Every product takes this path, whichever is faster."""
    monkeypatch.setattr(weight, "_fastest_ways", {})
    monkeypatch.setattr(weight.Weight, "_ways", lambda *_: iter([request.param]))
    return request.param


def layer_for(inputs, outputs, structure, device, dtype=torch.float32, **options):
    sparsity = None if structure == "2:4" else 0.7
    return SparseLinear(inputs, outputs, sparsity=sparsity, structure=structure, device=device, dtype=dtype, **options)


def kept(layer):
    """From the documented format alone."""
    columns = torch.arange(layer.in_features, device=layer.mask.device)
    return (layer.mask[:, columns // 8] >> columns % 8) % 2 == 1


def masked_dense(layer, x, values, bias):
    """In double precision."""
    dtype = torch.promote_types(values.dtype, torch.float64)
    W = torch.zeros(kept(layer).shape, dtype=dtype, device=x.device).index_put(
        kept(layer).nonzero().unbind(1), values.to(dtype)
    )
    return x.to(dtype) @ W.T + (0 if bias is None else bias.to(dtype))


def check(layer, x):
    inputs = [x.requires_grad_(), *layer.parameters()]
    y, expected = layer(x), masked_dense(layer, x, layer.values, layer.bias)
    assert y.is_contiguous() and y.dtype == x.dtype
    with torch.no_grad():
        unrecorded = layer(x)
        assert torch.equal(layer(x), unrecorded)  # By the shortcut that the first call left.
    assert unrecorded.is_contiguous() and not unrecorded.requires_grad
    y_bar = torch.randn_like(y)
    found = y, unrecorded, *torch.autograd.grad(y, inputs, y_bar)
    wanted = expected, expected, *torch.autograd.grad(expected, inputs, y_bar.to(expected.dtype))
    for one, other in zip(found, wanted, strict=True):
        assert_near(one.to(other.dtype), other, TOLERANCE.get(x.dtype, 1e-12))


@every_structure
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex128])
def test_outputs_and_gradients(structure, dtype, path, device):
    for inputs, outputs, bias in [(37, 19, True), (64, 128, False), (1, 5, True), (7, 1, False)]:
        layer = layer_for(inputs, outputs, structure, device, dtype, bias=bias)
        for leading in [(), (1,), (3,), (2, 70), (0,), (2, 1, 3)]:
            check(layer, torch.randn(*leading, inputs, dtype=dtype, device=device))
        check(layer, torch.randn(inputs, 9, dtype=dtype, device=device).T)
        assert layer.path == (path if layer.values.numel() else None)


@pytest.mark.parametrize("structure", ["unstructured", "2:4", (2, 2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("outputs", [70, 128], ids=["by tiles", "by rows"])
def test_one_row_gets_its_bias(structure, dtype, outputs, path, device):
    """On a GPU that takes kernels of their own, which must not be given a bias of another size."""
    layer = layer_for(600, outputs, structure, device, dtype)
    check(layer, x := torch.randn(1, 600, dtype=dtype, device=device))
    if (path, device.type) == ("sparse", "cuda"):
        assert layer._cache._kept[2]._paths[path, dtype]._with_bias is not None
    layer.bias = nn.Parameter(layer.bias[:69])
    with torch.no_grad(), pytest.raises(RuntimeError, match="size"):
        layer(x)


@every_structure
@pytest.mark.parametrize("save_memory", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_path_that_the_search_finds(structure, save_memory, dtype, device):
    layer = layer_for(200, 72, structure, device, dtype, save_memory=save_memory)
    assert layer.path is None
    for rows in (1, 130):
        check(layer, torch.randn(rows, 200, dtype=dtype, device=device))
        assert layer.path in ("sparse", "2:4 tensor cores", *["dense"] * (not save_memory)) and layer.path in repr(
            layer
        )
    assert not save_memory or all(name != "dense" for name, _ in layer._cache._kept[2]._paths)


def test_a_search_is_made_once_for_a_class_of_shape_and_keeps_only_the_winner(device, monkeypatch):
    searches = []
    monkeypatch.setattr(weight, "_fastest_ways", {})
    monkeypatch.setattr(weight, "fastest", lambda trials, *_: searches.append(list(trials)) or "sparse")
    layers = [SparseLinear(50, 40, device=device) for _ in range(2)]
    with torch.no_grad():
        for layer, rows in zip(layers * 2, (9, 12, 16, 17), strict=True):
            layer(torch.randn(rows, 50, device=device))
    assert searches == [["sparse", "dense"]] * 2
    assert list(layers[0]._cache._kept[2]._paths) == [("sparse", torch.float32)]


def test_deterministic_mode_times_nothing(device, monkeypatch):
    monkeypatch.delattr(weight, "fastest")
    torch.use_deterministic_algorithms(True)
    try:
        layer = SparseLinear(51, 40, device=device)
        layer(torch.randn(5, 51, device=device)).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert layer.path == "sparse"


@pytest.fixture
def on_tensor_cores(monkeypatch):
    """Returns a function that makes the forward product take one side and order."""
    if not tensor_cores.suits(torch.float16, torch.device("cuda", 0)):
        pytest.skip("needs sparse tensor cores")

    def take(weight_first, row_major):
        monkeypatch.setattr(weight, "_fastest_ways", {})
        ways = {"forward": tensor_cores.Choice(weight_first, row_major, 0)}
        monkeypatch.setattr(weight.Weight, "_ways", lambda _, product, *__: iter([ways.get(product, "dense")]))

    return take


def integer_layer(inputs, outputs, structure, device, **options):
    layer = layer_for(inputs, outputs, structure, device, torch.int8, **options)
    layer.bias.data.random_(-1000, 1000)
    return layer


def check_integers(layer, rows):
    x = torch.randint(-128, 128, (rows, layer.in_features), dtype=torch.int8, device=layer.mask.device)
    y = layer(x)
    assert y.dtype == torch.int32 and y.is_contiguous()
    assert torch.equal(y.double(), masked_dense(layer, x, layer.values, layer.bias))


@every_structure
def test_int8_sums_are_exact(structure, device):
    for inputs, outputs, rows in [(4096, 24, 5), (37, 19, 70), (64, 64, 1)]:
        check_integers(integer_layer(inputs, outputs, structure, device), rows)


@pytest.mark.cuda
def test_int8_on_the_dense_path(path):
    for rows in (1, 40, 64):
        check_integers(layer := integer_layer(72, 24, "unstructured", "cuda"), rows)
        assert layer.path == path


@pytest.mark.cuda
@pytest.mark.parametrize("weight_first", [True, False])
@pytest.mark.parametrize("row_major", [True, False])
@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(256, 128, 64), (37, 19, 5), (130, 64, 129)])
def test_tensor_cores(weight_first, row_major, inputs, outputs, rows, on_tensor_cores):
    on_tensor_cores(weight_first, row_major)
    for dtype in (torch.float16, torch.bfloat16):
        layer = layer_for(inputs, outputs, "2:4", "cuda", dtype)
        for _ in range(2):
            check(layer, torch.randn(rows * inputs + 1, dtype=dtype, device="cuda")[1:].view(rows, inputs))
            layer.values.data.normal_()[::3] = 0
            layer.bias.data.normal_()
        assert layer.path == "2:4 tensor cores"
    check_integers(layer := integer_layer(inputs, outputs, "2:4", "cuda"), rows)
    assert layer.path == "2:4 tensor cores"


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    ("inputs", "outputs", "rows"), [(130, 64, 64), (64, 64, 1), (200, 72, 130), (320, 192, 64), (768, 3072, 1000)]
)
def test_every_choice_that_the_search_may_make(inputs, outputs, rows, dtype, on_tensor_cores):
    layer = layer_for(inputs, outputs, "2:4", "cuda", dtype).requires_grad_(False)
    cores = tensor_cores.TensorCores(MaskEntries(layer.mask, inputs), dtype)
    x = torch.randn(rows, inputs, device="cuda")
    x, choices = (20 * x).to(dtype), list(cores.choices(rows))
    assert len(choices) == 4 if dtype == torch.float16 else len(choices) > 4
    for bias in (None, layer.bias):
        expected = masked_dense(layer, x, layer.values, bias)
        for choice in choices:
            assert_near(cores.forward(choice, layer.values, x, bias).double(), expected, TOLERANCE.get(dtype, 0))


@pytest.mark.cuda
def test_plans_may_be_dropped_while_their_kernels_are_queued(on_tensor_cores):
    on_tensor_cores(True, True)
    layer, x = layer_for(64, 64, "2:4", "cuda", torch.bfloat16), torch.randn(64 * 300, 64, device="cuda").bfloat16()
    with torch.no_grad():
        expected, results = layer(x), []
        for rows in range(64, len(x), 64):
            torch.cuda._sleep(2_000_000)
            results.append(layer(x[:rows])[-1])
    assert_near(torch.stack(results), expected[63:-1:64], 4e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("layout_is_known", [True, False])
def test_tensor_cores_with_fewer_than_two_of_four(layout_is_known, on_tensor_cores, monkeypatch):
    on_tensor_cores(True, True)
    if not layout_is_known:
        monkeypatch.setattr(tensor_cores, "_starts_with", lambda *_: False)
    dense = nn.Linear(128, 64, device="cuda", dtype=torch.float16)
    dense.weight.data = SparseLinear.from_dense(dense, structure="2:4").weight.data * (
        torch.rand(64, 128, device="cuda") < 0.6
    )
    layer = SparseLinear.from_dense(dense, structure="2:4", prune=False)
    for _ in range(2):
        check(layer, torch.randn(64, 128, dtype=torch.float16, device="cuda"))
        layer.values.data.mul_(-2)
    assert (layer._cache._kept[2]._paths["tensor cores", torch.float16]._dense is None) == layout_is_known


@every_structure
def test_adam_trains_it_as_it_does_the_masked_layer_and_pruned_weights_stay_zero(structure, path, device):
    layer = layer_for(21, 10, structure, device, torch.float64)
    dense, mask = nn.Linear(21, 10, device=device, dtype=torch.float64), kept(layer)
    dense.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    dense.weight.register_hook(lambda gradient: gradient * mask)
    x, target = (torch.randn(50, size, dtype=torch.float64, device=device) for size in (21, 10))
    for model in (layer, dense):
        optimiser = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(10):
            optimiser.zero_grad()
            (model(x) - target).relu_().square().mean().backward()
            optimiser.step()
    assert_near(layer.weight, dense.weight, 1e-9)
    assert not layer.weight[~mask].any()


def test_no_edit_is_missed(path, device):
    layer, other = (layer_for(40, 24, "unstructured", device, bias=False) for _ in range(2))
    x = torch.randn(6, 40, device=device)
    edits = [
        lambda: None,
        lambda: layer.values.data.mul_(2),
        lambda: layer.values.data[5:6].fill_(3),
        lambda: setattr(layer.values, "data", layer.values.data.flip(0)),
        lambda: layer.mask.copy_(other.mask),
        lambda: layer.load_state_dict(SparseLinear(40, 24, False, sparsity=0.3).state_dict()),
    ]
    for edit in edits:
        edit()
        with torch.no_grad():
            assert_near(layer(x).double(), masked_dense(layer, x, layer.values, None))
    y = layer(x.requires_grad_())
    y.relu_()
    layer.values.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(("mode", "dtype"), modes.MODES)
def test_every_mode_of_differentiation(mode, dtype, path, device):
    layer = SparseLinear(2, 5, sparsity=0.5, device=device, dtype=dtype)

    def ours(theta, x):
        return func.functional_call(layer, {"values": theta * theta, "bias": theta}, x)

    def theirs(theta, x):
        placement = nn.functional.one_hot(kept(layer).flatten().nonzero()[:, 0], 10).to(dtype)
        return x @ (theta * theta @ placement).view(5, 2).T + theta

    theta, x = torch.randn(5, dtype=dtype, device=device), torch.randn(4, 2, dtype=dtype, device=device)
    modes.assert_trees_close(mode(ours, theta, x), mode(theirs, theta, x))


@every_structure
def test_autocast(structure, device):
    layer, x = layer_for(64, 64, structure, device), torch.randn(3, 64, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    expected = masked_dense(layer, x, layer.values, layer.bias)
    with torch.no_grad():
        assert layer(x).dtype == torch.float32
        with torch.autocast(device.type, torch.bfloat16):
            assert y.dtype == layer(x).dtype == torch.bfloat16
        assert layer(x).dtype == torch.float32
    assert_near(y.double(), expected, 3e-2)
    assert_near(*(torch.autograd.grad(z.sum(), layer.values)[0] for z in (y, expected)), 3e-2)


@pytest.mark.parametrize("structure", ["unstructured", "2:4"])
def test_a_full_graph(structure, device):
    torch.compiler.reset()
    model = nn.Sequential(
        layer_for(20, 12, structure, device), nn.ReLU(), layer_for(12, 7, structure, device, bias=False)
    )
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if structure == "2:4" else "aot_eager")
    for rows in (4, 9):
        x = torch.randn(2, rows, 20, device=device, requires_grad=True)
        found, expected = (
            (y := f(x), *torch.autograd.grad(y.square().sum(), (x, *model.parameters()))) for f in (compiled, model)
        )
        torch.testing.assert_close(found, expected)
        model[0].values.data.mul_(2)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_near(compiled(x), model(x), 3e-2)


def test_moving_copying_and_inference_mode(path, device):
    layer, x = layer_for(30, 20, "unstructured", "cpu"), torch.randn(4, 30)
    with torch.inference_mode():
        expected = layer(x)
    check(layer, x.clone())
    moved = copy.deepcopy(layer).to(device, torch.float64)
    assert moved.mask.dtype == torch.uint8 and moved.path is None and layer.values.dtype == torch.float32
    assert_near(moved(x.to(device, torch.float64)).cpu().float(), expected, 1e-5)
    with torch.inference_mode():
        assert_near(copy.deepcopy(layer)(x), expected)


def test_threads_and_streams_with_values_of_their_own(path, device):
    layer, x = layer_for(300, 200, "unstructured", device, bias=False), torch.randn(8, 300, device=device)
    weight_of, results = layer._cache.weight_for(layer.mask), {}
    expected = masked_dense(layer, x, layer.values.detach(), None)
    expected.sum().item()

    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            values = factor * layer.values.detach()
            results[factor] = torch.stack([weight_of.forward(values, x, None) for _ in range(30)]).cpu()

    threads = [threading.Thread(target=work, args=(factor,)) for factor in (1, 2, 3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for factor in (1, 2, 3):
        assert_near(results[factor].double(), factor * expected.cpu().expand(30, -1, -1), 1e-5)


def test_its_copies_die_with_it(path, device):
    layer = layer_for(30, 20, "unstructured", device)
    layer(torch.randn(3, 30, device=device)).sum().backward()
    watched = weakref.ref(layer._cache._kept[2])
    gc.disable()
    try:
        del layer
        assert watched() is None
    finally:
        gc.enable()


def test_bad_input_is_refused():
    layer = SparseLinear(6, 4)
    for error, message, x in [
        (ValueError, r"shape \(3, 5\), but the layer has 6", torch.ones(3, 5)),
        (ValueError, r"shape \(\)", torch.ones(())),
        (TypeError, "torch.float64 but the layer is torch.float32", torch.ones(6).double()),
        (TypeError, "dense torch tensor, got torch.sparse_coo", torch.ones(2, 6).to_sparse()),
        (TypeError, "dense torch tensor, got list", [1.0] * 6),
        (ValueError, "on meta but the layer is on cpu", torch.ones(6, device="meta")),
    ]:
        with pytest.raises(error, match=message):
            layer(x)
    with pytest.raises(ValueError, match="its mask keeps 2"):
        func.functional_call(layer, {"values": torch.ones(3)}, torch.ones(6))


@pytest.mark.parametrize("origin", ["constructed", "copied", "assigned"])
def test_an_edit_of_a_mask_made_in_inference_mode_is_seen(origin, device):
    with torch.inference_mode():
        layer, other = (layer_for(40, 24, "unstructured", device) for _ in range(2))
        if origin == "copied":
            layer = copy.deepcopy(layer)
        elif origin == "assigned":
            layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
        layer(x := torch.randn(6, 40, device=device))
        layer.mask.copy_(other.mask)
        assert_near(layer(x).double(), masked_dense(layer, x, layer.values, layer.bias), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_of_every_tensor_spares_the_mask(dtype, device):
    layer = layer_for(40, 24, "unstructured", device)
    before = layer.mask.clone()
    torch.testing.assert_close(layer.type(dtype).mask, before)
    check(layer, torch.randn(6, 40, dtype=dtype, device=device))


def test_tensors_swapped_through_data_as_offloading_does(device):
    layer, other = (layer_for(40, 24, "unstructured", "cpu") for _ in range(2))
    check(layer, torch.randn(6, 40))
    memory = weakref.ref(layer.mask.untyped_storage())
    layer.mask.data = other.mask
    assert memory() is not None  # Or the next mask could take its address, and pass for it.
    for tensor in (layer.values, layer.bias, layer.mask):
        tensor.data = tensor.data.to(device)
    check(layer, torch.randn(6, 40, device=device))


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.trace)")
def test_what_cannot_run_says_why(path):
    layer, x = SparseLinear(6, 4), torch.ones(2, 6)
    with pytest.raises(TypeError, match="got a nested one"):
        layer(torch.nested.nested_tensor([x, x[:1]]))
    with pytest.raises(RuntimeError, match=r"Use torch\.compile"):
        torch.jit.trace(layer, x)
    with pytest.raises(TypeError, match=r"must be torch\.float32, got torch\.float64"):
        func.functional_call(layer, {"bias": torch.ones(4).double()}, x)
    with pytest.raises(TypeError, match="16 bits or more"):
        layer.to(torch.float8_e4m3fn)(x.to(torch.float8_e4m3fn))
    with pytest.raises(ValueError, match="assign=True"):
        layer.to("meta")(x.to("meta"))
    layer.load_state_dict(SparseLinear(6, 4, sparsity=0.5).state_dict(), assign=True)
    check(layer, x)


def test_per_sample_gradients_of_an_empty_batch(device):
    layer = layer_for(6, 4, "unstructured", device)

    def loss(values, x):
        return func.functional_call(layer, {"values": values}, x).square().sum()

    values, x = layer.values.detach(), torch.ones(0, 6, device=device)
    for axis, operand in ((None, values), (0, values.expand(0, -1))):
        gradients = func.vmap(func.grad(loss, (0, 1)), (axis, 0))(operand, x)
        assert [gradient.shape for gradient in gradients] == [(0, len(values)), (0, 6)]
