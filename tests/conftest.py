import gc
import inspect
import os
from pathlib import Path

import pytest
import scipy.sparse.linalg
import torch
from hypothesis import HealthCheck, settings
from processes import Processes

from tsolve._kernels import cpu, cuda
from tsolve._kernels.cuda.direct.factors import DeviceFactors
from tsolve._kernels.multifrontal.host.factors import HostFactors

# The first example of a test may have to compile a kernel, so there is no deadline.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # A thread that spins while it waits takes a core from another worker. Workers and their children inherit these.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def pytest_collection_finish():
    # The libraries and the collected tests stay to the end, so no later collection of garbage need walk through them.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["fused", "unfused"])
def both_kinds_of_steps(request, monkeypatch):
    """The fused passes and the compiled LSMR, and then the torch operations that other devices run instead."""
    for kernels in (cpu, cuda) if request.param == "unfused" else ():
        monkeypatch.setattr(kernels, "FUSED_PASSES", None)
        monkeypatch.setattr(kernels, "LSMR", None)


@pytest.fixture(autouse=True)
def compiles_or_skips(monkeypatch):
    """On a torch that cannot trace tsolve, a test is skipped at the point where it calls torch.compile."""
    if torch.__version__ < "2.11.dev0":
        monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.skip("torch.compile needs torch 2.11"))


@pytest.fixture(scope="session")
def data():
    """The folder of public data files, which holds matrices/ and matrix-market/."""
    if "TSOLVE_DATA" not in os.environ:
        pytest.skip("set TSOLVE_DATA to a folder that holds matrices/ and matrix-market/")
    return Path(os.environ["TSOLVE_DATA"])


@pytest.fixture
def factorisations(monkeypatch):
    """The column ordering of each call of SuperLU."""
    calls, splu = [], scipy.sparse.linalg.splu

    def recording(matrix, **options):
        calls.append(options.get("permc_spec", "COLAMD"))
        return splu(matrix, **options)

    monkeypatch.setattr(scipy.sparse.linalg, "splu", recording)
    return calls


@pytest.fixture
def factored(monkeypatch):
    """The number of copies of the pattern in each of tsolve's own numeric factorisations."""
    calls = []
    for kind in (HostFactors, DeviceFactors):

        def recording(self, copies, *rest, factor=kind.factor):
            calls.append(len(copies))
            factor(self, copies, *rest)

        monkeypatch.setattr(kind, "factor", recording)
    return calls


@pytest.fixture(scope="session")
def process_pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(
    params=[
        *(pytest.param(("gloo", ranks), id=f"gloo{ranks}") for ranks in (1, 2, 3, 4)),
        *(pytest.param(("nccl", ranks), id=f"nccl{ranks}", marks=pytest.mark.cuda) for ranks in (1, 2)),
    ]
)
def group(request, process_pools):
    """A test that asks for this runs on every rank of a group of real processes, and gets that group."""
    backend, ranks = request.param
    kind = backend, 4 if backend == "gloo" else ranks
    if kind not in process_pools or not process_pools[kind].is_alive:
        process_pools[kind] = Processes(*kind)
    return process_pools[kind], ranks


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    processes, ranks = arguments.pop("group")
    processes.run(pyfuncitem.obj, ranks, arguments)
    return True
