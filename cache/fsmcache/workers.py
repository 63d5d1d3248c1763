"""Compilation of many sources: in this process for a short build, and with joblib for a long one.

A task is self-contained and its result is bytes, so a worker needs no file, cache or tokenizer.
"""

import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import fsmcompile
from fsmcache.keys import TableKey, compute_table_key
from fsmcache.vocabularies import deserialize_vocabulary, serialize_vocabulary
from fsmcompile import CompileError, SchemaWarning
from fsmcompile.inputs import Input
from fsmcompile.inputs.files import Document
from fsmruntime import Vocabulary

# The approximate time to start the workers. Most schemas compile in milliseconds.
_WORKER_STARTUP_SECONDS = 2.0


class BuildTask(NamedTuple):
    """A source to compile, and the cache key that the calling process computed for it."""

    source: Input
    key: TableKey


class BuildResult(NamedTuple):
    """The artifact or the error of the task `name`, and its compile time."""

    name: str
    result: bytes | CompileError
    seconds: float


def compile_all(
    tasks: Mapping[str, BuildTask], vocabulary: Vocabulary, jobs: int | None
) -> Iterator[BuildResult]:
    """Yield the result of each task, in any order. `jobs` is joblib's `n_jobs`."""
    if not tasks:
        return
    serialized, pending = serialize_vocabulary(vocabulary, vocabulary.name), deque(tasks.items())
    if jobs is None:
        # The first task loads the kernels, or compiles them for all workers, so it is not timed.
        yield _run_task(*pending.popleft(), serialized)
        deadline = time.perf_counter() + _WORKER_STARTUP_SECONDS
        while pending and (len(pending) == 1 or time.perf_counter() < deadline):
            yield _run_task(*pending.popleft(), serialized)
    if pending:
        from joblib import Parallel, delayed
        from joblib.parallel import get_active_backend

        supports_generator = get_active_backend()[0].supports_return_generator
        parallel = Parallel(
            jobs or -1, return_as="generator_unordered" if supports_generator else "list"
        )
        yield from parallel(
            delayed(_run_task)(name, _strip_document_text(task), serialized)
            for name, task in pending
        )


def _strip_document_text(task: BuildTask) -> BuildTask:
    """Return `task` without its file's text, which can be long and is only used in messages."""
    source = replace(task.source, document=Document(task.source.document.label, ""))
    return BuildTask(source, task.key)


@lru_cache(maxsize=1)
def _prepare_vocabulary(serialized_vocabulary: bytes) -> Vocabulary:
    """Deserialize and warm up a vocabulary once per process, outside any task's compile time."""
    vocabulary = deserialize_vocabulary(serialized_vocabulary)
    fsmcompile.warm_up(vocabulary)
    return vocabulary


def _run_task(name: str, task: BuildTask, serialized_vocabulary: bytes) -> BuildResult:
    vocabulary = _prepare_vocabulary(serialized_vocabulary)
    start_time = time.perf_counter()
    result: bytes | CompileError
    try:
        # The result is cached under the caller's key, so the worker must compute the same key.
        if (worker_key := compute_table_key(task.source, vocabulary)) != task.key:
            cause = f"on the worker, {worker_key.describe_changes(task.key.parts)}"
            raise CompileError(cause, remedy="install the same versions on every machine")
        # The caller reports these warnings as findings.
        with warnings.catch_warnings(action="ignore", category=SchemaWarning):
            result = task.source.compile_table(vocabulary).to_bytes()
    except CompileError as error:
        result = error
    return BuildResult(name, result, time.perf_counter() - start_time)
