"""docs/examples/solve_file.py"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tsolve
from tsolve.io import write

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "solve_file.py"
REPORT = re.compile(r"^(forward|adjoint): method \w.*, iterations \d+, residual (\S+), time [\d.]+ s$", re.MULTILINE)

MATRIX = torch.tensor([[4.0, 1.0, 0.0], [2.0, 5.0, 1.0], [0.0, 0.0, 3.0]], dtype=torch.float64)
SPARSE = tsolve.as_sparse(MATRIX)
SINGULAR = tsolve.as_sparse(torch.tensor([[1.0, -1.0], [-1.0, 1.0]]))

main = runpy.run_path(str(SCRIPT))["main"]


def saved(folder, *operands):
    paths = [str(folder / name) for name in ("A.mtx", "b.mtx")[: len(operands)]]
    for path, operand in zip(paths, operands, strict=True):
        write(path, operand)
    return paths


def assert_solved(output):
    reports = REPORT.findall(output)
    assert [name for name, _ in reports] == ["forward", "adjoint"]
    assert all(float(residual) <= 1e-8 for _, residual in reports)


@pytest.mark.parametrize(
    "operands",
    [
        [SPARSE],
        [MATRIX],
        [torch.tensor([[2.0]])],
        [MATRIX * 1j],
        [SPARSE, torch.ones(3) * 1j],
        [SPARSE, torch.ones(3, 2)],
        [SPARSE, torch.ones(3, 1).to_sparse()],
    ],
    ids=["sparse", "array", "one by one", "complex", "complex b", "two columns", "sparse b"],
)
def test_it_solves_forward_and_adjoint(tmp_path, capsys, device, operands):
    main([*saved(tmp_path, *operands), "--device", str(device)])
    assert_solved(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["1138_bus", "west0479", "qc324"])
def test_it_solves_matrices_of_the_collection(data, capsys, name):
    main([str(data / "matrices" / f"{name}.mtx.gz")])
    assert_solved(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("operands", "options", "cause"),
    [
        ([SINGULAR, torch.ones(2)], [], "singular"),
        ([tsolve.SparseMatrix.from_coo([0], [0], torch.ones(1), (10**12, 10**12))], [], "singular"),
        ([torch.ones(3, 2)], [], "must be square"),
        ([torch.ones(3)], [], "must be square"),
        ([SPARSE, torch.ones(2)], [], "does not fit"),
        ([SPARSE], ["no-such-file.mtx"], "No such file"),
        ([SPARSE], ["--device", "abacus"], "cannot use device 'abacus'"),
    ],
)
def test_a_failure_is_one_line(tmp_path, operands, options, cause):
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{cause}.*\Z"):
        main([*saved(tmp_path, *operands), *options])


def test_as_a_script_it_exits_without_a_traceback(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parents[2]))
    (tmp_path / "A.mtx").touch()
    run = subprocess.run([sys.executable, SCRIPT, "A.mtx"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "error: A.mtx: the file is empty\n")
