"""Code libraries that avoid the LLVM work that numba would repeat for the same code.

numba optimizes each function alone, then twice together with its callees, and then generates its
machine code. Each caller links in that function's IR, and repeats all those steps. Only the last
optimization matters, and only a kernel's machine code is ever run.
"""

from types import SimpleNamespace
from typing import Any

import llvmlite.binding
from numba.core import codegen

_NumbaLibrary: Any = codegen.JITCodeLibrary
_llvm: Any = llvmlite.binding


class KernelLibrary(_NumbaLibrary):  # type: ignore[misc]
    """A kernel's code, which is optimized once, together with all of its callees."""

    def add_linking_library(self, library: Any) -> None:
        for callee in (library, *getattr(library, "callees", ())):
            super().add_linking_library(callee)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == _llvm.Linkage.linkonce_odr:
                function.linkage = "internal"
        options = _llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        builder = _llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class HelperLibrary(KernelLibrary):
    """A helper's IR, which gets no machine code. A kernel links it in, with all its `callees`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.callees: dict[Any, None] = {}

    def add_linking_library(self, library: Any) -> None:
        self.callees |= {library: None, **getattr(library, "callees", {})}

    def finalize(self) -> None:
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """A stub, because there is no machine code in which to set a Python environment."""
        return SimpleNamespace(set_env=lambda name, environment: None)
