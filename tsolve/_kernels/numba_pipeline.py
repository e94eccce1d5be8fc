"""Compile a kernel in one piece, which about halves the wait for its first use.

Numba optimises every function and generates its machine code, and then does both again in each caller, into which it
links a copy. Here a function that only other functions call stays as it was lowered, and the kernel is optimised once.
"""

import functools
import gc
import sys
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """These passes only prune reference counts, which kernels do not have."""
        module.data_layout = self._codegen._data_layout


class _SubroutineLibrary(_KernelLibrary):
    """It is only ever linked into another, so it has no machine code and no address."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _SubroutineCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _SubroutineLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        _explain_the_wait()
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        # The compiler makes so many objects that the collector would walk through all of torch's many times.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


KERNEL: dict[str, Any] = {"pipeline_class": _KernelCompiler, "no_cpython_wrapper": False, "no_cfunc_wrapper": True}
"""Numba's options for a function that Python calls."""

SUBROUTINE = KERNEL | {"pipeline_class": _SubroutineCompiler, "no_cpython_wrapper": True}
"""Those for one that only compiled code calls."""


@functools.cache
def _explain_the_wait() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("tsolve is compiling CPU kernels. It does so once for each method and dtype.", file=sys.stderr)
