"""Imports between the private packages point one way, as docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

import tsolve

PACKAGE = Path(tsolve.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))

LAYERS = ["_ops", "_solvers", "_operators", "_interop", "_sparse", "_kernels", "_torch"]


def imported_by(path, *, at_the_top=False):
    """The files under tsolve that a file imports."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in tree.body if at_the_top else ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = (base / alias.name, base)
                files = (file for place in places for file in (place.with_suffix(".py"), place / "__init__.py"))
                yield next(file for file in files if file.is_file())


def folder_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_a_layer_imports_only_those_below_it():
    """But for SparseMatrix, whose operands and conversions may be other libraries' matrices."""
    upward = {
        (path.relative_to(PACKAGE).as_posix(), folder_of(other))
        for place, layer in enumerate(LAYERS)
        for path in (PACKAGE / layer).rglob("*.py")
        for other in imported_by(path)
        if folder_of(other) not in (*LAYERS[place:], "backend")
    }
    assert upward == {("_sparse/matrix.py", "_interop")}


def test_there_is_no_cycle():
    graph = {path: set(imported_by(path, at_the_top=True)) - {path} for path in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_private_module_lies_loose():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "backend.py"]


def test_only_one_folder_uses_what_is_private_in_torch():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._(version|is_zerotensor)\b")
    assert {folder_of(path) for path in SOURCES if private.search(path.read_text("utf-8"))} == {"_torch"}


def absolute_imports(folder):
    """Each file's imports of tsolve by name, which the graph above does not see."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from ((path.relative_to(folder), name) for name in names if name.split(".")[0] == "tsolve")


def test_only_compat_imports_tsolve_by_name_and_its_parts_use_only_the_public_names():
    assert {(path.parts[0], name) for path, name in absolute_imports(PACKAGE)} == {("compat", "tsolve")}
    parts = (PACKAGE / "compat").glob("_[a-z]*.py")
    assert {folder_of(other) for path in parts for other in imported_by(path)} == {"compat"}


def test_the_protocol_imports_nothing_and_the_adapters_little_else():
    assert not list(imported_by(PACKAGE / "backend.py"))
    names = {name for _, name in absolute_imports(Path(__file__).parents[2] / "backends")}
    assert {name for name in names if not name.startswith("tsolve.backend.")} == {"tsolve._solvers.direct.superlu"}
