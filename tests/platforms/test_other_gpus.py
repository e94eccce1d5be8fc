"""What the host decides for GPUs that are not at hand. Stand-ins answer for torch's device queries and the driver."""

import ctypes
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from problems import assert_near

import tsolve
from tsolve import _kernels
from tsolve._kernels import cuda, portable
from tsolve._kernels.cuda import krylov
from tsolve._kernels.cuda.products import cusparselt
from tsolve._kernels.cuda.runtime import architectures, chains, driver
from tsolve._kernels.cuda.triangular import schedule
from tsolve._kernels.interface import GIVEN, RESULT, Recurrence
from tsolve._kernels.multifrontal.portable.factors import PortableFactors
from tsolve._kernels.sweeps import Substitution
from tsolve._solvers import registry
from tsolve._solvers.direct import placing
from tsolve._solvers.protocol import Workload
from tsolve._sparse.indices.triangle import triangle_of
from tsolve.nn import _tensor_cores as tensor_cores
from tsolve.nn import _weight as weight

GPU = torch.device("cuda", 0)

NVRTC_12_6 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
NVRTC_12_8 = [*NVRTC_12_6, 100, 101, 120]
NVRTC_13_0 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]


@pytest.fixture
def pretend(monkeypatch):
    """Returns a function that sets the machine up. Loading NVRTC fails unless its architectures are given."""
    caches = _kernels.kernels_for, _kernels.has_own_kernels, _kernels._is_supported, architectures._known
    caches += driver.has_watchdog, tensor_cores._are_available

    def machine(capability, nvrtc=None, *, hip=None, cusparselt=801):
        compiler = nvrtc and SimpleNamespace(nvrtcGetSupportedArchs=lambda: (0, nvrtc))
        monkeypatch.setattr(architectures, "load_nvrtc", lambda: compiler or pytest.fail("NVRTC was loaded"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.backends.cusparselt, "version", lambda: cusparselt)

    for cache in caches:
        cache.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield machine
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("capability", "nvrtc", "architecture"),
    [
        ((7, 0), NVRTC_12_6, "sm_70"),
        ((7, 5), None, "sm_75"),
        ((8, 6), None, "sm_86"),
        ((9, 0), None, "sm_90"),
        ((10, 3), NVRTC_12_8, "sm_100"),
        ((12, 0), NVRTC_12_6, "compute_90"),
        ((12, 0), NVRTC_12_8, "sm_120"),
        ((12, 1), NVRTC_12_8, "sm_120"),
        ((12, 1), NVRTC_13_0, "sm_121"),
        ((13, 0), NVRTC_13_0, "compute_121"),
    ],
)
def test_a_card_gets_the_nearest_architecture_that_runs_on_it(capability, nvrtc, architecture, pretend):
    pretend(capability, nvrtc)
    assert _kernels.kernels_for(GPU) is cuda and placing.kernels_on(GPU) is not PortableFactors
    assert architectures.architecture_for(capability) == architecture


@pytest.mark.parametrize(("capability", "nvrtc"), [((5, 2), None), ((6, 1), None), ((7, 0), NVRTC_13_0)])
def test_old_cards_take_the_portable_path_with_one_warning(capability, nvrtc, pretend):
    pretend(capability, nvrtc)
    with pytest.warns(UserWarning, match="this GPU has {}.{}. It will use torch op".format(*capability)) as caught:
        for device in (GPU, GPU, torch.device("cuda", 1)):
            assert _kernels.kernels_for(device) is portable and placing.kernels_on(device) is PortableFactors
    assert len(caught) == 1


def test_rocm_takes_the_portable_path_whatever_capability_it_reports(pretend):
    pretend((9, 0), hip="6.4")
    assert _kernels.kernels_for(GPU) is portable and placing.kernels_on(GPU) is PortableFactors


@pytest.mark.parametrize("on_cpu", [True, False])
def test_auto_is_offered_incomplete_factors_only_on_the_cpu(on_cpu):
    workload = Workload(rows=10**6, entries=5 * 10**6, systems=1, columns=1, is_complex=False, on_cpu=on_cpu)
    offered = {
        each.name
        for each in registry.PRECONDITIONERS
        if each.name in ("ic0", "ilu0")
        for method in registry.METHODS
        if each.first_advice(None, workload, method) or each.second_advice(None, workload, method)
    }
    assert offered == ({"ilu0"} if on_cpu else set())


def test_the_portable_path_says_that_it_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    on_gpu = SimpleNamespace(device=GPU)
    with pytest.raises(RuntimeError, match="CUDA graph: on this GPU it solves in torch operations"):
        portable.pack(None, on_gpu, test_symmetry=False)
    with pytest.raises(RuntimeError, match="CUDA graph: on this GPU it solves in torch operations"):
        portable.substitute(None, on_gpu, on_gpu)


@pytest.mark.parametrize(
    ("machine", "platform", "reason"),
    [
        ({"capability": (9, 0), "cusparselt": 701}, "linux", r"cuSPARSELt 0\.8 or 0\.9.* this torch has 0\.7"),
        ({"capability": (8, 6), "cusparselt": None}, "linux", "this torch has none"),
        ({"capability": (7, 5)}, "linux", r"compute capability 8\.0"),
        ({"capability": (9, 4), "hip": "6.4"}, "linux", "NVIDIA GPU"),
        ({"capability": (8, 9)}, "win32", "only on Linux"),
    ],
)
def test_a_two_of_four_layer_warns_once_if_it_cannot_use_the_tensor_cores(
    machine, platform, reason, pretend, monkeypatch
):
    pretend(**machine)
    monkeypatch.setattr(cusparselt, "sys", SimpleNamespace(platform=platform))
    mask = tsolve.nn.SparseLinear(64, 64, structure="2:4").mask
    kept = weight.Weight(mask, 64, is_two_of_four=True, save_memory=False)
    kept.bits = SimpleNamespace(is_cuda=True, device=GPU)
    assert list(kept._ways("forward", torch.float32, 1)) == ["sparse", "dense"]  # No card has cores for this dtype.
    with pytest.warns(UserWarning, match=f"cannot use the sparse tensor cores: .*{reason}") as caught:
        for dtype in (torch.float16, torch.bfloat16):
            assert list(kept._ways("forward", dtype, 1)) == ["sparse", "dense"]
    assert len(caught) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="cuSPARSELt is called only on Linux")
def test_the_tensor_cores_serve_with_the_library_of_cuda_13(pretend):
    pretend((9, 0), cusparselt=800)
    assert tensor_cores.suits(torch.bfloat16, GPU)


@pytest.fixture(scope="module")
def factors_of_a_million():
    """The sweeps of ILU(0) on a 1000 × 1000 grid, where a row's level is the sum of its coordinates."""
    rows = torch.arange(10**6, dtype=torch.int32)
    A = tsolve.gallery.poisson((1000, 1000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "_levels", lambda *_: rows // 1000 + rows % 1000)
        lower = schedule.Schedule(triangle_of(A.pattern._structure.by_rows.sorting.csr, None, upper=False, unit=True))
    sweeps = [Substitution(10**6, *vectors, lower, A.values[None]) for vectors in ((0, GIVEN), (RESULT, 0))]
    return cuda.arrange_sweeps(sweeps, 10**6, A.dtype, A.dtype)


def launches_of(method, steps, sweeps, monkeypatch, *, has_display, is_capturing=False):
    """The steps in each launch of a loop that is asked for that many, and "wait" where the host waits."""

    def attribute(answer, name, device):
        answer._obj.value = has_display and name == 17  # CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
        return 0

    events, library = [], SimpleNamespace(cuDeviceGet=lambda *_: 0, cuDeviceGetAttribute=attribute)
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(krylov, "is_capturing", lambda device: is_capturing)
    monkeypatch.setattr(krylov, "multiprocessors", lambda device: 28)
    monkeypatch.setattr(krylov.transfers, "wait", lambda device: events.append("wait"))
    layout = SimpleNamespace(
        teams=lambda *_, **__: SimpleNamespace(column_block=1, further_vectors=0, at_once=None),
        launch=lambda *arguments, **_: events.append(arguments[5][-1]),
    )
    r = torch.empty(1, 1, 10**6, dtype=torch.float64)
    krylov.prepare(method, SimpleNamespace(layout=layout, values=None), None, sweeps, r, None).advance(steps, None)
    return events


@pytest.mark.parametrize("method", [Recurrence("bicgstab"), Recurrence("gmres", restart=30)], ids=lambda m: m.name)
def test_no_launch_nears_the_watchdog_of_a_display(method, factors_of_a_million, pretend, monkeypatch):
    events = launches_of(method, 222, factors_of_a_million, monkeypatch, has_display=True)
    launches, seconds_for_a_step = events[::2], 2 * 2 * 1999 * 1e-6
    assert sum(launches) == 222 and set(events[1::2]) == {"wait"}
    assert 0.1 < max(launches) * seconds_for_a_step < 0.3
    assert not any(steps % (method.restart or 1) for steps in launches[:-1]), "GMRES takes whole cycles"


@pytest.mark.parametrize(("has_display", "is_capturing"), [(False, False), (True, True)])
def test_other_launches_stay_whole(has_display, is_capturing, factors_of_a_million, pretend, monkeypatch):
    machine = {"has_display": has_display, "is_capturing": is_capturing}
    assert launches_of(Recurrence("bicgstab"), 222, factors_of_a_million, monkeypatch, **machine) == [222]


@pytest.mark.parametrize("is_recent", [True, False])
def test_a_chain_becomes_a_graph_only_if_the_driver_can_make_one(is_recent, monkeypatch):
    events, library = [], SimpleNamespace(**({"cuGraphAddDependencies_v2": ctypes.c_void_p()} if is_recent else {}))
    kernel = SimpleNamespace(start=lambda *_: events.append("first"), start_early=lambda *_: events.append("second"))
    monkeypatch.setattr(chains, "library", lambda: library)
    monkeypatch.setattr(chains, "is_capturing", lambda device: False)
    monkeypatch.setattr(chains, "_graph_of", lambda *_: SimpleNamespace(launch=lambda: events.append("graph")))
    chain = chains.Chain(GPU)
    for _ in range(4):
        chain.launch("the same arguments", lambda: iter([(kernel, 1, 32, 0, 0)] * 2))
    assert events == (["first", "second"] * 2 + ["graph"] * 2 if is_recent else ["first", "second"] * 4)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["bicgstab", tsolve.GMRES(restart=4)], ids=str)
def test_a_loop_in_parts_gives_the_same_solution(method, monkeypatch):
    A = tsolve.gallery.poisson((40, 40), device="cuda")
    b, options = torch.ones(1600, dtype=A.dtype, device="cuda"), {"method": method, "preconditioner": "ilu0"}
    whole = tsolve.solve(A, b, **options)
    monkeypatch.setattr(krylov, "has_watchdog", lambda device: True)
    monkeypatch.setattr(krylov, "_LEVELS_PER_LAUNCH", 500)
    assert_near(tsolve.solve(A, b, **options), whole)
