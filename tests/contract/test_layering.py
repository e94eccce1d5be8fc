"""Imports between the private packages point one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import tsolve

PACKAGE = Path(tsolve.__file__).parent

LAYERS = ["_autograd", "_driver", "_backends", "_methods", "_preconditioners", "_sharding", "_pattern", "_kernels"]


def imported_by(path):
    """The modules and packages directly under tsolve that a file imports."""
    place = path.relative_to(PACKAGE).parent.parts
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*place[: len(place) + 1 - node.level], *(node.module.split(".") if node.module else ()))
            yield from ((*base, alias.name)[0] for alias in node.names)


def graph():
    edges = {}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        edges.setdefault(own, set()).update(set(imported_by(path)) - {own})
    return edges


def test_a_layer_imports_only_those_below_it():
    edges = graph()
    assert "_kernels" in edges["_driver"]
    upward = {layer: edges[layer] - {*LAYERS[place:], "backend"} for place, layer in enumerate(LAYERS)}
    assert not any(upward.values()), upward


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(graph()).static_order())) > len(LAYERS)


def absolute_imports(folder):
    """Each file's imports of tsolve by name, which the graph above does not see."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from ((path.relative_to(folder), name) for name in names if name.split(".")[0] == "tsolve")


def test_only_compat_imports_tsolve_by_name_and_it_uses_only_the_public_names():
    found = {(path.parts[0], name) for path, name in absolute_imports(PACKAGE)}
    assert found == {("_compat", "tsolve"), ("compat.py", "tsolve")}
    assert not graph()["_compat"]


def test_the_protocol_imports_nothing_and_the_adapters_little_else():
    assert not graph()["backend"]
    names = {name for _, name in absolute_imports(Path(__file__).parents[2] / "backends")}
    assert {name for name in names if not name.startswith("tsolve.backend.")} == {"tsolve._solvers.direct.superlu"}
