import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "darcy_inversion.py"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example as a script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *flags])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_recovers_the_field_and_saves_a_picture(run, device):
    printed = run("--size=20", "--steps=80", f"--device={device}")
    errors = [float(error) for error in re.findall(r"error in log k +([\d.]+)%", printed)]
    assert errors[0] == 100
    assert errors[-1] < min(errors[1], 30)
    assert imread("darcy_inversion.png")[..., :3].std() > 0.1


def test_it_leaves_existing_files_alone_and_says_where_the_picture_went(run):
    taken = [Path("field.png"), Path("field-2.png")]
    for path in taken:
        path.write_text("precious")
    printed = run("--size=12", "--steps=1", "--output=field.png")
    assert all(path.read_text() == "precious" for path in taken)
    assert str(Path("field-3.png").resolve(strict=True)) in printed


@pytest.mark.parametrize("flag", ["--size=3", "--steps=0", "--output=missing/field.png", "--output=field"])
def test_it_refuses_a_bad_flag_before_any_work(run, flag, capsys):
    with pytest.raises(SystemExit):
        run(flag)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert re.search(f"error: .*{flag.partition('=')[0]}", captured.err)
