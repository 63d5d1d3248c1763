"""A pool of compiler processes, so that a compile uses neither the server's GIL nor its memory.

Each worker sets its own limits, and the operating system enforces them: SIGALRM terminates the
worker at its timeout, even in native code, and RLIMIT_AS bounds its memory. A worker that exits is
replaced. A worker also exits when the server closes its connection.
"""

import os
import queue
import resource
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import fsmcompile
from fsmcache.keys import compute_table_key
from fsmcache.store import Cache
from fsmcompile import BudgetError, CompileError, SchemaWarning
from fsmcompile.inputs import Kind, Origin
from fsmruntime import Vocabulary
from fsmserve.errors import RejectionReason, RequestRejectedError, SetupError
from fsmserve.reasoning import compile_reasoning
from fsmserve.settings import ServerSettings
from fsmserve.sources import RequestSource

_OUT_OF_MEMORY_STATUS = 3  # the exit status of a worker that ran out of memory
_MAX_REPORTED_ERRORS = 5


class WorkerResult(NamedTuple):
    """A compiled source.

    Attributes:
        seconds: the compile time, or None for a cached artifact or a reasoning table.
    """

    artifact: bytes
    seconds: float | None


class WorkerPool:
    """A fixed number of compiler processes, each of which serves one thread at a time."""

    def __init__(self, vocabulary: Vocabulary, settings: ServerSettings) -> None:
        self._workers = [_WorkerProcess(vocabulary, settings) for _ in range(settings.workers)]
        self._idle = queue.SimpleQueue[_WorkerProcess]()
        for worker in self._workers:
            self._idle.put(worker)

    def start_workers(self) -> None:
        """Start the workers one at a time, so that only the first has to compile the kernels."""
        for worker in self._workers:
            try:
                worker.ensure_ready()
            except (EOFError, OSError) as error:
                raise SetupError("a compiler process did not start; its error is above") from error

    def compile_source(self, source: RequestSource) -> WorkerResult:
        """Compile `source` on the next idle worker. Raise `RequestRejectedError` on failure."""
        worker = self._idle.get()
        try:
            return worker.compile_source(source)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill_process()


class _WorkerProcess:
    """The server's handle to one compiler process, which it restarts when necessary."""

    def __init__(self, vocabulary: Vocabulary, settings: ServerSettings) -> None:
        self._vocabulary, self._settings = vocabulary, settings
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False

    def ensure_ready(self) -> None:
        """Start the process if it is not running, and wait until it has initialized."""
        if self._process is None or self._process.poll() is not None:
            self._spawn_process()
        if not self._is_ready:
            self._connection.send((self._vocabulary, self._settings))
            self._is_ready = self._connection.recv()

    def compile_source(self, source: RequestSource) -> WorkerResult:
        try:
            self.ensure_ready()
            self._connection.send(source)
            result: WorkerResult | RequestRejectedError = self._connection.recv()
        except (EOFError, OSError):
            assert self._process is not None
            result = self._convert_exit_status(self._process.wait())
            self._spawn_process()
        if isinstance(result, RequestRejectedError):
            raise result
        return result

    def kill_process(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.kill()
            self._process.wait()

    def _spawn_process(self) -> None:
        """Replace the process with a new one.

        This uses `subprocess`, because `multiprocessing` would import the server's main module, and
        does not let a daemon process have children.
        """
        self.kill_process()
        self._connection, child_connection = Pipe()
        self._is_ready = False
        with child_connection:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    f"from {__name__} import run_worker; run_worker({child_connection.fileno()})",
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def _convert_exit_status(self, status: int) -> RequestRejectedError:
        """Return the error for a source whose worker exited with `status`."""
        if status == -signal.SIGALRM:
            limit = f"{self._settings.compile_seconds:g} seconds (compile-seconds)"
        elif status == _OUT_OF_MEMORY_STATUS:
            limit = f"{self._settings.compile_memory:,} bytes of memory (compile-memory)"
        else:
            return RequestRejectedError(
                "failure", f"the compiler failed, with exit status {status}"
            )
        message = f"compiling takes more than this server's limit of {limit}"
        return RequestRejectedError("limit", f"{message}; simplify the source, or have it prebuilt")


def run_worker(file_descriptor: int) -> None:
    """Run a worker: compile each source that arrives on the connection `file_descriptor`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", SchemaWarning)  # The registry logs it from the artifact.
    fsmcompile.warm_up()
    connection, cache = Connection(file_descriptor), Cache()
    try:
        vocabulary, settings = connection.recv()
        fsmcompile.warm_up(vocabulary)
        baseline_bytes = (
            int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        )
        resource.setrlimit(resource.RLIMIT_AS, (baseline_bytes + settings.compile_memory,) * 2)
        connection.send(True)
        while True:
            source = connection.recv()
            signal.setitimer(signal.ITIMER_REAL, settings.compile_seconds)
            try:
                result: object = _compile_source(source, vocabulary, settings, cache)
            except CompileError as error:
                result = convert_compile_error(error)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(result)
    except (EOFError, ConnectionError):
        pass  # The server has exited.
    except MemoryError:
        os._exit(_OUT_OF_MEMORY_STATUS)


def convert_compile_error(error: CompileError) -> RequestRejectedError:
    """Return a rejection with the first `_MAX_REPORTED_ERRORS` messages of `error`."""
    errors = [error, *error.others][:_MAX_REPORTED_ERRORS]
    reason: RejectionReason = "limit" if isinstance(error, BudgetError) else "source"
    return RequestRejectedError(reason, "\n".join(map(str, errors)))


def _compile_source(
    source: RequestSource, vocabulary: Vocabulary, settings: ServerSettings, cache: Cache
) -> WorkerResult:
    start_time = time.perf_counter()
    if source.kind == "reasoning":
        return WorkerResult(compile_reasoning(source.text, vocabulary).to_bytes(), None)
    options = replace(settings.options, max_whitespace=0) if source.is_compact else settings.options
    # A source that is passed as text cannot refer to files.
    parsed_source = Origin("request", "request", Kind(source.kind), source.text, options).read()
    key = compute_table_key(parsed_source, vocabulary).digest
    if artifact := cache.get("table", key):
        return WorkerResult(artifact, None)
    cache.put("table", key, artifact := parsed_source.compile_table(vocabulary).to_bytes())
    return WorkerResult(artifact, time.perf_counter() - start_time)
