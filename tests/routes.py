"""Every way through another library, as test parameters."""

import importlib.util

import pytest

OFFERED = {
    "cupy": ["cg", "cgs", "minres", "gmres", "direct"],
    "scipy": ["cg", "cgs", "bicgstab", "minres", "gmres", "direct"],
    "jax": ["cg", "bicgstab", "gmres"],
}
ITERATIVE = ["cg", "cgs", "bicgstab", "minres", "gmres"]
PLACES = [("scipy", "cpu"), ("jax", "cpu"), ("cupy", "cuda"), ("jax", "cuda")]
THROUGH_THE_HOST = [("scipy", "cuda")]
NATIVE = [("torch", "cpu"), ("torch", "cuda")]


def _case(backend, device, *rest):
    marks = [pytest.mark.cuda] if device == "cuda" else []
    if importlib.util.find_spec(backend) is None:
        marks.append(pytest.mark.skip(reason=f"needs {backend}"))
    return pytest.param(backend, device, *rest, marks=marks, id="-".join((backend, device, *rest)))


def every_backend(places=PLACES, *, without=()):
    cases = [_case(*place) for place in places if place[0] not in without]
    return pytest.mark.parametrize(("backend", "device"), cases)


def every_route(methods=None, places=PLACES, *, without=()):
    """Those of the methods that each back end has."""
    offered = OFFERED | {"torch": ["cg", "bicgstab", "minres", "gmres", "direct"]}
    cases = [
        _case(backend, device, method)
        for backend, device in places
        for method in (*offered[backend], "auto")
        if backend not in without and (methods is None or method in methods)
    ]
    return pytest.mark.parametrize(("backend", "device", "method"), cases)
