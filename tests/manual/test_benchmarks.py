"""The benchmark command: what it records, and where it gets its matrices. Nothing here depends on a speed."""

import csv
import functools
import http.server
import socket
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from matplotlib.image import imread
from problems import assert_near, poisson
from scipy.sparse.linalg import splu

from benchmarks import field, matrices, timing
from benchmarks.harness import Bench, Pass, Unsupported
from benchmarks.results import Results
from benchmarks.suites.field import ours


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_mean_and_deviation_leave_out_an_outlier():
    assert timing.summary([3, 1, 2, 100, 4, 5]) == pytest.approx((3.5, 3, 2.5**0.5))


def test_a_race_records_failures_errors_and_memory(tmp_path, device):
    def raises(error):
        raise error

    results, ones = Results(tmp_path / "results.csv", {"hardware": "this"}), torch.ones(4, device=device)
    times = Bench("suite", device.type, "", None, None, [], ["unwanted"], 0.01, results).race(
        "case",
        {
            "first": lambda: Pass(lambda: ones, lambda _: None),
            "wrong and large": lambda: lambda: 1.5 * torch.ones(25_000_000, device=device)[:4],
            "huge": lambda: lambda: torch.empty(2**55, device=device),
            "missing": lambda: __import__("no_such_library"),
            "lacking": lambda: raises(Unsupported("no")),
            "broken backward": lambda: Pass(lambda: ones, lambda _: raises(KeyError("k"))),
            "unwanted": lambda: lambda: ones,
        },
    )
    first, large, *failed = rows_of(results.path)
    assert list(times) == ["first", "wrong and large"] and first["hardware"] == "this"
    assert first["backward_ms"] and not large["backward_ms"] and (first["error"], large["error"]) == ("0", "0.5")
    assert float(first["peak_mb"]) < 10 and 95 < float(large["peak_mb"]) < 115
    statuses = ["out of memory", "not installed: no_such_library", "unsupported: no", "error: KeyError: 'k'"]
    assert [row["status"] for row in failed] == statuses


def command(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=root, capture_output=True, text=True)


def test_every_library_solves_the_users_matrix(tmp_path):
    scipy.io.mmwrite(file := tmp_path / "mine.mtx", poisson(8))
    options = f"--matrix={file}", "--device=cpu", "--seconds=0", f"--output={tmp_path / 'out'}"
    run = command("products", "solves", "triangular", *options, "--only", "COO", "int64", "float64")
    assert run.returncode == 0, run.stderr
    rows = [row for row in rows_of(tmp_path / "out" / "results.csv") if not row["status"].startswith("unsupported")]
    assert {row["status"] for row in rows} == {"ok"} and len(rows) == 25
    assert all(float(row["error"]) < 1e-5 and "mine" in row["case"] and "torch" in row["versions"] for row in rows)
    assert imread(tmp_path / "out" / "solves.png")[..., :3].std() > 0.05
    again = command("products", *options)
    assert again.returncode == 2 and "never overwritten" in again.stderr


@pytest.mark.exhaustive
def test_the_gradient_from_jax_is_that_from_torch(tmp_path):
    run = command("from_jax", "--device=cpu", "--seconds=0", f"--output={tmp_path / 'out'}", "--only", "small")
    assert run.returncode == 0, run.stderr
    rows = rows_of(tmp_path / "out" / "results.csv")
    assert [(row["library"], row["status"]) for row in rows] == [("from torch", "ok"), ("from JAX", "ok")]
    assert float(rows[1]["error"]) < 1e-6


@pytest.mark.parametrize("name", field.SYSTEMS)
def test_each_system_from_the_field_is_of_its_kind_and_is_solved(name, device):
    system = field.SYSTEMS[name](np.random.default_rng(1), 0.01)
    A = system.member(0)
    assert (abs(A - A.T).max() <= 1e-12 * abs(A).max()) == (system.kind != "general")
    expected = np.stack([splu(system.member(number).tocsc()).solve(b) for number, b in enumerate(system.b)])
    for options in ({}, {"method": "direct"}):
        x = ours(system, device, **options).forward()
        assert_near(x.detach().cpu(), torch.from_numpy(expected), 1e-5)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback with the collection's layout. Yields its address and the paths that it was asked for."""
    monkeypatch.setenv("TSOLVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (group := tmp_path / "served" / "Group").mkdir(parents=True)
    scipy.io.mmwrite(tmp_path / "grid.mtx", poisson(30))
    for name in ("grid", "misnamed"):
        with tarfile.open(group / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "grid.mtx", "grid/grid.mtx")
    with tarfile.open(group / "cut.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "grid.mtx", "cut/cut.mtx")
    (group / "cut.tar.gz").write_bytes((group / "cut.tar.gz").read_bytes()[:2000])
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=group.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_named_matrix_is_downloaded_once(mirror):
    for _ in range(2):
        name, problem = matrices.load("Group/grid", mirror[0], "cpu")
        assert name == "Group/grid" and (problem.matrix().to_scipy() != poisson(30)).nnz == 0
    assert mirror[1] == ["/Group/grid.tar.gz"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Group/absent", "the collection has no matrix Group/absent"),
        ("Group/cut", "not a whole archive"),
        ("Group/misnamed", "not a whole archive with misnamed.mtx"),
        ("folder/absent.mtx", "there is no file"),
        ("../absent", "there is no file"),
    ],
)
def test_a_failed_download_leaves_nothing_in_the_cache(name, words, mirror, tmp_path):
    with pytest.raises(OSError, match=words):
        matrices.load(name, mirror[0], "cpu")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_offline_it_says_what_to_do(mirror):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = command("--matrix=Rothberg/cfd2", f"--mirror=http://127.0.0.1:{deaf.getsockname()[1]}", "--device=cpu")
    assert run.returncode == 1 and "If this machine is offline" in run.stderr and "Traceback" not in run.stderr
