"""The disk cache of kernels' machine code. If it is unusable, kernels are compiled again.

numba's own cache raises if no directory is writable or a file is damaged. It also checks only the
kernel's source file for changes, although the code includes callees and constants from other files.
"""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from sys import modules
from typing import Any

from numba.core.caching import FunctionCache

_NumbaCache: Any = FunctionCache
_IMPORT = re.compile(rb"^from (fsm\w+)([\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class _KernelCache(_NumbaCache):  # type: ignore[misc]
    """A numba function cache that treats every failure as a miss."""

    def load_overload(self, *arguments: object) -> object:
        try:
            return super().load_overload(*arguments)
        except Exception:  # Unpickling a damaged file can raise anything.
            self._delete_index()
            return None

    def save_overload(self, *arguments: object) -> None:
        try:
            super().save_overload(*arguments)
        except Exception:  # The index is written first, so it may now refer to stale code.
            self._delete_index()

    def _delete_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def attach_cache(dispatcher: Any) -> Any:
    """Give the numba `dispatcher` a disk cache if some directory is writable, and return it."""
    with suppress(RuntimeError, OSError):
        kernel_cache = _KernelCache(dispatcher.py_func)
        kernel_cache._cache_file._source_stamp = _compute_source_stamp(
            Path(dispatcher.py_func.__code__.co_filename)
        )
        dispatcher._cache = kernel_cache
    return dispatcher


def has_cache(dispatcher: Any) -> bool:
    """Return whether `attach_cache` has given `dispatcher` a cache."""
    return isinstance(getattr(dispatcher, "_cache", None), _KernelCache)


@cache
def _compute_source_stamp(module: Path) -> list[bytes]:
    """Return the digests of `module` and of the project's modules that it imports, transitively."""
    paths = [module]
    for path in paths:
        _, imports = _scan_module(path)
        paths += [imported for imported in imports if imported not in paths]
    return [digest for digest, _ in map(_scan_module, paths)]


@cache
def _scan_module(module: Path) -> tuple[bytes, list[Path]]:
    """Return the digest of `module`, and the paths of the project's modules that it imports."""
    source, imports = module.read_bytes(), list[Path]()
    for package, submodule, names in _IMPORT.findall(source):
        parent = Path(modules[package.decode()].__path__[0], *submodule.decode().split("."))
        candidates = [parent, *(parent / name for name in re.findall(r"\w+", names.decode()))]
        imports += filter(Path.is_file, (candidate.with_suffix(".py") for candidate in candidates))
    return hashlib.sha256(source).digest(), list(dict.fromkeys(imports))
