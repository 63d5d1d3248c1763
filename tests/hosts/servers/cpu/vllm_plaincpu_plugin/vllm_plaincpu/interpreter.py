"""Makes Triton's interpreter about three times as fast for our kernels, with the same results."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up_interpreter():
    """Skip two kinds of work that have no effect.

    The interpreter patches `triton.language` again at each call of a device function, although the
    launch has patched it. It also computes overflow checks that only a debug build evaluates.
    """
    call_function = interpreter.InterpretedFunction.__call__

    def call_without_patching(function, *arguments, **keywords):
        if function.fn.__module__.startswith("fsmruntime."):
            return function.rewrite()(*arguments, **keywords)
        return call_function(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_without_patching
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
