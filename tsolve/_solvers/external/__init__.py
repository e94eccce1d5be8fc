"""Solvers that hand one system at a time to another library, or to a function of the user's."""

from ..._sparse.backends import Library
from ..protocol import Factorisation, LinearSolver
from .direct import LibraryDirect
from .krylov import LibraryKrylov


def methods_of(library: Library, native: dict[str, LinearSolver]) -> dict[str, LinearSolver]:
    """A method is taken to have the properties of the native one of the same name, if there is one."""
    return {
        name: LibraryDirect(library)
        if isinstance(native.get(name), Factorisation)
        else LibraryKrylov(library, name, native.get(name))
        for name in library.backend.methods
    }
