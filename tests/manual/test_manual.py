"""The code in the README and the manual runs, and prints what its comments say."""

import importlib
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


# Other projects whose use a page shows, by the names under which they are imported.
CLIENTS = "jax", "lineax", "optimistix", "skfem", "torchfem"

CHECKED_BELOW = "distributed", "jax", "torch-fem"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """run(page) gives the names that the page has made. It skips a page whose client is not installed."""

    def run(page):
        imported = re.findall(r"^(?:import|from) (\w+)", "".join(blocks_of(page)), re.MULTILINE)
        for client in set(CLIENTS).intersection(imported):
            pytest.importorskip(client)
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
        return names

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem not in CHECKED_BELOW], ids=lambda page: page.stem)
def test_a_page(page, run):
    run(page)


@pytest.fixture
def jax():
    """The page turns on 64-bit types for the whole process."""
    jax = pytest.importorskip("jax")
    importlib.import_module("tsolve_jax.arrays").start()
    was_enabled = jax.config.jax_enable_x64
    yield jax
    jax.config.update("jax_enable_x64", was_enabled)


def test_the_jax_page_finds_the_root_and_gradient_of_a_dense_newton(jax, run):
    names = run(ROOT / "docs" / "jax.md")
    optx, lx, jnp = names["optx"], names["lx"], jax.numpy

    def dense_loss(source):
        newton, adjoint = optx.Newton(1e-10, 1e-10, linear_solver=lx.LU()), optx.ImplicitAdjoint(lx.LU())
        return jnp.sum(optx.root_find(names["residual"], newton, 0 * source, source, adjoint=adjoint).value ** 2)

    loss, gradient = jax.jit(jax.value_and_grad(dense_loss))(names["source"])
    assert abs(names["value"] - loss) <= 1e-8 * loss
    assert jnp.linalg.norm(names["gradient"] - gradient) <= 1e-7 * jnp.linalg.norm(gradient)


@pytest.fixture
def fem(monkeypatch):
    """The page replaces torch-fem's solver and torch's default dtype."""
    fem, dtype = pytest.importorskip("torchfem.sparse"), torch.get_default_dtype()
    monkeypatch.setattr(fem, "sparse_solve", fem.sparse_solve)
    yield fem
    torch.set_default_dtype(dtype)


def test_the_torch_fem_page_gives_the_gradient_of_the_built_in_solver(fem, run, monkeypatch):
    names, made = run(ROOT / "docs" / "torch-fem.md"), []

    def gradient(method):
        return torch.autograd.grad(names["compliance"](names["density"], method), names["density"])[0]

    class Counted(tsolve.Solver):
        def __init__(self, A, **options):
            super().__init__(A, **options)
            made.append(options["method"])

    monkeypatch.setattr(tsolve, "Solver", Counted)
    found = [names["density"].grad, *map(gradient, ["cg", "bicgstab", "direct"])]
    K, (first, second) = gallery.poisson((9, 9)).to_torch(), torch.randn(2, 81)
    for earlier in (first, 0 * first):  # Unlike the compliance's adjoint, this solution is no multiple of the last.
        x, *_ = fem.sparse_solve(K.t(), second, method="cg", M=fem.sparse_solve(K, earlier, method="cg")[1])
        torch.testing.assert_close(K @ x, second)
    fem.sparse_solve = names["builtin"]
    torch.testing.assert_close(found, [gradient("direct")] * 4, rtol=1e-6, atol=1e-9)
    assert made == ["cg", "bicgstab", "bicgstab", "direct", "direct", "cg", "cg"]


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
