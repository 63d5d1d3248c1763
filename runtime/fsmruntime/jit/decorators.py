"""The decorators that compile kernels with numba.

No kernel allocates memory: its caller passes every buffer that it writes. So kernels need no
reference counting, which makes them faster both to compile and to call.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from numba import types
from numba.core import event, sigutils

from fsmruntime.jit.cache import attach_cache
from fsmruntime.jit.compiler import HelperCompiler, KernelCompiler

Function = TypeVar("Function", bound=Callable[..., object])

_njit: Callable[..., Any] = partial(
    numba.njit, no_cfunc_wrapper=True, _nrt=False, pipeline_class=KernelCompiler
)
_called_by_address: list[object] = []  # Keeps these dispatchers, and so their machine code, alive.


class _CompileLogger(event.Listener):
    """Logs one warning when the first kernel is compiled instead of being read from the cache."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        module = compile_event.data["dispatcher"].py_func.__module__ or ""
        if not self.has_logged and module.startswith(("fsmruntime.", "fsmcompile.")):
            self.has_logged = True
            logger = logging.getLogger("fsmruntime")
            logger.warning("compiling kernels for this machine, once; it takes some seconds")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompileLogger())  # type: ignore[no-untyped-call]


def kernel(function: Function) -> Function:
    """Compile `function` on first use, and cache its machine code on disk."""
    return cast(Function, attach_cache(_njit(function)))


def kernel_helper(function: Function) -> Function:
    """Compile `function` for calls from kernels only.

    To shorten compilation, it gets no Python wrapper, and it takes all integers as int64. numba
    would otherwise compile it again for each integer width and each constant argument.
    """
    options = {"no_cpython_wrapper": True, "error_model": "numpy", "pipeline_class": HelperCompiler}
    dispatcher = _njit(function, **options)
    get_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: get_template(
        tuple(map(_widen_type, arguments)), keywords
    )
    return cast(Function, dispatcher)


def _widen_type(argument_type: Any) -> Any:
    """Return int64 for any integer type, and the plain boolean type for a boolean literal."""
    if isinstance(argument_type, types.Integer):
        return types.int64
    return types.boolean if isinstance(argument_type, types.Boolean) else argument_type


def typed_kernel(signature: str, **options: bool) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function now for `signature`, with numba's `options`.

    Other argument types raise `TypeError`, so no call can start the compiler.
    """

    def compile_function(function: Function) -> Function:
        dispatcher = attach_cache(_njit(function, **options))
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(Function, dispatcher)

    return compile_function


def compile_c_kernel(signature: str, function: Callable[..., object]) -> int:
    """Compile `function` immediately with the C calling convention, and return its address."""
    dispatcher: Any = typed_kernel(signature, no_cpython_wrapper=True, no_cfunc_wrapper=False)(
        function
    )
    _called_by_address.append(dispatcher)
    [overload] = dispatcher.overloads.values()
    return int(overload.library.get_pointer_to_function(overload.fndesc.llvm_cfunc_wrapper_name))


def declare_c_function(name: str, signature: str) -> Callable[..., int]:
    """Return the symbol `name` of this process, for kernels to call. Pointers are int64s."""
    external_function: Any = types.ExternalFunction
    parse_signature: Any = sigutils._parse_signature_string
    return cast(Callable[..., int], external_function(name, parse_signature(signature)))


def extern_kernel(signature: str) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function immediately, for kernels to call by symbol.

    Unlike a `kernel_helper`, it is not recompiled into each caller, which suits large functions.
    """

    def compile_function(function: Function) -> Function:
        name = f"{function.__module__}.{function.__name__}"
        llvmlite.binding.add_symbol(name, compile_c_kernel(signature, function))
        return cast(Function, declare_c_function(name, signature))

    return compile_function
