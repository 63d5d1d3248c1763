"""numba's compiler pipeline, without the work that kernels over integers do not need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import numba.extending
from numba import types
from numba.core import compiler, compiler_machinery, ir

from fsmruntime.garbage_collection import disable_gc
from fsmruntime.jit.linking import HelperLibrary, KernelLibrary

_numba: Any = compiler
_machinery: Any = compiler_machinery
_extending: Any = numba.extending

# Kernels have no closures, no array expressions, and no references to release.
_SKIPPED_PASSES: Final = ("inline_closure_likes", "nopython_rewrites", "ir_legalization")


def _make_min_max_intrinsic(comparison: str) -> Any:
    """Return an intrinsic for the `min` ("<") or the `max` (">") of two integers."""

    def type_call(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            compare = builder.icmp_signed if result_type.signed else builder.icmp_unsigned
            return builder.select(compare(comparison, *arguments), *arguments)

        result_type = typing_context.unify_types(left, right, types.int8)
        return result_type(result_type, result_type), generate_code

    return _extending.intrinsic(type_call)


def _type_int_call(_: Any, value: Any) -> Any:
    """Define `int(value)` as the identity on integers, and as a cast to int64 otherwise."""
    result_type = value if isinstance(value, types.Integer) else types.int64
    return result_type(result_type), lambda context, builder, signature, arguments: arguments[0]


_BUILTINS: Final = {
    "min": _make_min_max_intrinsic("<"),
    "max": _make_min_max_intrinsic(">"),
    "int": _extending.intrinsic(_type_int_call),
}


@_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _IntegerBuiltins(_machinery.FunctionPass):  # type: ignore[misc]
    """A pass that replaces `min`, `max` and `int` by intrinsics.

    numba compiles its own versions again for each combination of integer types.
    """

    _name = "fsmruntime_integer_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if isinstance(operand := assignment.value, ir.Global) and operand.name in _BUILTINS:
                    operand.value = _BUILTINS[operand.name]
        return True


_signatures: Final[dict[object, Any]] = {}


@contextmanager
def _memoize_call_types() -> Iterator[None]:
    """Memoize numba's resolution of call signatures within the block.

    Otherwise numba tries dozens of templates for every `+` and every subscript. It holds its global
    lock while it compiles, so the patch affects no other code.
    """
    function_type: Any = types.Function
    resolve = types.functions.BaseFunction.get_call_type

    def get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if key not in _signatures:
            _signatures[key] = resolve(function, context, arguments, keywords)
        return _signatures[key]

    original, function_type.get_call_type = function_type.get_call_type, get_call_type
    try:
        yield
    finally:
        function_type.get_call_type = original


def _call_with_large_frame(function: Callable[[Any], Any], argument: Any) -> Any:
    """Call `function` from a frame so large that CPython maps a stack chunk for thousands more.

    Otherwise CPython maps and unmaps a 16 kB chunk whenever numba's recursion crosses the end of
    the last chunk, which takes a sixth of the compile time.
    """
    return function(argument)


_call_with_large_frame.__code__ = _call_with_large_frame.__code__.replace(co_stacksize=1 << 16)


class KernelCompiler(_numba.Compiler):  # type: ignore[misc]
    """The pipeline for functions that get machine code of their own."""

    library_class = KernelLibrary

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [
            (compiler_pass, description)
            for compiler_pass, description in pipeline.passes
            if compiler_pass.name() not in _SKIPPED_PASSES
        ]
        first_pass, _ = pipeline.passes[0]
        pipeline.add_pass_after(_IntegerBuiltins, first_pass)
        pipeline.finalize()
        return [pipeline]

    @disable_gc()
    def compile_extra(self, function: Any) -> Any:
        library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        with _memoize_call_types():
            return _call_with_large_frame(super().compile_extra, function)


class HelperCompiler(KernelCompiler):
    """The pipeline for functions that are only linked into kernels."""

    library_class = HelperLibrary
