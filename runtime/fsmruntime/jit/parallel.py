"""Compiles kernels into the disk cache in subprocesses, while this process compiles others."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from numba.core import event

from fsmruntime.jit.cache import has_cache

# The subprocess is short-lived, so it skips garbage collection and interpreter shutdown. It sets
# `sys.path` before any other import, because the initial path starts with the working directory.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
import gc, os, pkgutil
gc.disable()
pkgutil.resolve_name(sys.argv[1])()
os._exit(0)
"""
_NULL_STREAMS: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


class _BackgroundCompileLauncher(event.Listener):
    """Starts the subprocesses at the first cache miss of a kernel."""

    def __init__(self, jobs: Sequence[str], processes: ExitStack) -> None:
        self._jobs, self._processes = list(jobs), processes

    def on_start(self, compile_event: Any) -> None:
        # In a frozen or embedding application, `sys.executable` is that application.
        is_python = os.path.basename(sys.executable or "").startswith("python")
        # numba also reports the application's own functions, which other threads may be compiling.
        if not (is_python and has_cache(compile_event.data["dispatcher"])):
            return
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            command = [sys.executable, "-c", _PROGRAM, job, *map(str, sys.path)]
            with suppress(OSError):
                self._processes.enter_context(subprocess.Popen(command, **_NULL_STREAMS))

    def on_end(self, compile_event: Any) -> None:
        pass


@contextmanager
def compile_in_background(*jobs: str) -> Iterator[None]:
    """If the block compiles any kernel, run `jobs` in subprocesses, and wait for them at its end.

    A job is a "module:function" that compiles kernels into the cache, and has its own subprocess.
    If that fails, its kernels are compiled on first use.
    """
    install_listener: Any = event.install_listener
    with (
        ExitStack() as processes,
        install_listener("numba:compile", _BackgroundCompileLauncher(jobs, processes)),
    ):
        yield
