"""Compile a kernel in one piece, to shorten the wait for its first use.

Numba optimises every function and generates its machine code, and then does both again in each caller, into which it
links a copy. Here a function that only other functions call stays as it was lowered, and the kernel is optimised once.
Kernels use little of Python, so their types are found and their instructions written in shorter ways too.
"""

import functools
import gc
import sys
from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import IRLegalization, NativeLowering, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

from .numba_lowering import DirectLowering
from .numba_typing import MemoisedTyping


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """These passes only prune reference counts, which kernels do not have."""
        module.data_layout = self._codegen._data_layout


class _GraphKernelLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _SubroutineLibrary(_KernelLibrary):
    """It is only ever linked into another, so it has no machine code and no address."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Compiler(Compiler):
    def define_pipelines(self) -> list[Any]:
        """Kernels have no closures to inline, no array expressions to fuse, and no references to release."""
        self.state.typingctx = MemoisedTyping(self.state.typingctx)
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (DirectLowering if step is NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in (InlineClosureLikes, NopythonRewrites, IRLegalization)
        ]
        pipeline.finalize()
        return [pipeline]


class _SubroutineCompiler(_Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _SubroutineLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _KernelCompiler(_Compiler):
    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        _explain_the_wait()
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        # The compiler makes so many objects that the collector would walk through all of torch's many times.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class _GraphKernelCompiler(_KernelCompiler):
    library_class = _GraphKernelLibrary


KERNEL: dict[str, Any] = {
    "pipeline_class": _KernelCompiler,
    "_nrt": False,
    "no_cpython_wrapper": False,
    "no_cfunc_wrapper": True,
}
"""Numba's options for a function that Python calls. It has no reference counts, so it cannot allocate."""

GRAPH_KERNEL = KERNEL | {"pipeline_class": _GraphKernelCompiler}
"""Those for one whose loops are short and follow links, so that unrolling or vectorising them would gain nothing."""

SUBROUTINE = KERNEL | {"pipeline_class": _SubroutineCompiler, "no_cpython_wrapper": True}
"""Those for one that only compiled code calls."""


@functools.cache
def _explain_the_wait() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("tsolve is compiling CPU kernels. It does so once for each method and dtype.", file=sys.stderr)
