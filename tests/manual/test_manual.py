"""The code in the README and the manual runs, and prints what its comments say."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from sharding import device_of

import tsolve
from tsolve import gallery

ROOT = Path(__file__).parents[2]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page)]


def taken_for_granted():
    """The names that a page's fragments use without making them."""
    A, K = gallery.poisson((4, 4)), gallery.elasticity((2, 2, 2))
    b, f = torch.ones(16, dtype=A.dtype), torch.ones(K.shape[0], dtype=K.dtype)
    entries = {"rows": A.pattern.rows, "cols": A.pattern.cols, "values": A.values, "members": A.pattern.rows % 2}
    sides = {"b": b, "x": b, "guess": b, "kappa": b, "f": f, "points": torch.rand(5, 2)}
    sides["nodes"] = torch.rand(len(f) // 3, 3)
    return (
        {"torch": torch, "tsolve": tsolve, "A": A, "Q": A, "L": A.tril(), "K": K, "m": 16, "n": 16, "batch": (2,)}
        | entries
        | sides
    )


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "distributed"], ids=lambda page: page.stem)
def test_a_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tsolve.io.write("bcsstk16.mtx.gz", gallery.poisson((2,)))
    names = {} if blocks_of(page)[0].startswith("import") else taken_for_granted()
    for block in blocks_of(page):
        exec(block, names)
        printed, promised = (
            capsys.readouterr().out.splitlines(),
            re.findall(r"^print\(.*\)  # (.*)", block, re.MULTILINE),
        )
        assert not promised or printed == promised


@pytest.mark.parametrize("group", [("gloo", 4)], indirect=True)
def test_the_distributed_page(group):
    names = {"torch": torch}
    for block in blocks_of(ROOT / "docs" / "distributed.md"):
        exec(block.replace("dist.init_process_group", "# The pool has done this: "), names)
    whole = gallery.poisson((40, 40), device=device_of(group))
    expected = torch.linalg.solve(whole.to_dense(), torch.ones(1600, dtype=whole.dtype))
    torch.testing.assert_close(names["x"], expected[names["unknowns"]])
    assert len(names["x"]) == 1600 // dist.get_world_size() and names["values"].grad.isfinite().all()


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: tsolve\.(\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(tsolve.__all__)
