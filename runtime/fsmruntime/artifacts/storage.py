"""Files in a local directory, or under any URL that fsspec supports.

Writes are atomic. On a local disk, a temporary file is written and then renamed. An object store
replaces an object atomically by itself. `Storage` reports every failure as a `StorageError`.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

from fsmruntime.errors import StorageError

Location = str | PathLike[str]

_TEMPORARY_FILE_NAME = re.compile(r"\..+\.[0-9a-f]{16}\.tmp")
_STALE_FILE_SECONDS = 600


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file in the directory of `path`, and then rename it to `path`."""
    # File systems limit the length of a name in bytes, and a character may take four.
    temporary_path = path.with_name(f".{path.name[:25]}.{os.urandom(8).hex()}.tmp")
    try:
        temporary_path.write_bytes(data)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    # Windows cannot lock a directory, but there the lock file is removed on release.
    if sys.platform == "win32":
        from filelock import FileLock

        with FileLock(directory / ".lock"):
            yield
    else:
        import fcntl

        descriptor = os.open(directory, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


class Storage:
    """The files of one directory, which the first write creates.

    Attributes:
        location: the path or URL that was passed to the constructor.
        local_path: the directory's absolute path, or None if it is not on a local file system.
    """

    def __init__(self, location: Location) -> None:
        from fsspec import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        self.location = os.fspath(location)
        self.local_path: Path | None = None
        with self._translate_errors("open", ""):
            if "://" in self.location:
                self._filesystem, self._root = url_to_fs(self.location, use_listings_cache=False)
            else:
                self._filesystem = LocalFileSystem()
                self._root = os.path.abspath(os.path.expanduser(self.location))
        if isinstance(self._filesystem, LocalFileSystem):
            self.local_path = Path(self._root)

    def read_file(self, name: str) -> bytes | None:
        """Return the contents of the file `name`, or None if it does not exist."""
        with self._translate_errors("read", name), suppress(FileNotFoundError):
            return bytes(self._filesystem.cat_file(self._get_path(name)))
        return None

    def write_file(self, name: str, data: bytes) -> None:
        """Replace the file `name` by `data`, atomically."""
        with self._translate_errors("write", name):
            if self.local_path is None:
                self._filesystem.pipe_file(self._get_path(name), data)
            else:
                self.local_path.mkdir(parents=True, exist_ok=True)
                write_atomically(self.local_path / name, data)

    def remove_file(self, name: str) -> None:
        """Remove the file `name` if it exists."""
        with self._translate_errors("remove", name), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._get_path(name))

    def list_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each file in the directory, by name."""
        with self._translate_errors("list", ""), suppress(FileNotFoundError):
            listing = self._filesystem.ls(self._root, detail=True)
            return {file["name"].rpartition("/")[2]: file["size"] for file in listing}
        return {}

    def get_modification_time(self, name: str) -> float:
        """Return the POSIX time at which the file `name` last changed, or 0 if it is missing."""
        with self._translate_errors("read", name), suppress(FileNotFoundError):
            return float(self._filesystem.modified(self._get_path(name)).timestamp())
        return 0

    def remove_stale_files(self) -> None:
        """Remove the temporary files of writers that were killed."""
        for name in filter(
            _TEMPORARY_FILE_NAME.fullmatch, self.list_file_sizes() if self.local_path else ()
        ):
            if 0 < self.get_modification_time(name) < time.time() - _STALE_FILE_SECONDS:
                self.remove_file(name)

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the directory, under whichever path others reach it.

        The lock is released when its process ends, and leaves no file among the artifacts. For a
        remote URL, this does nothing.
        """
        with ExitStack() as stack:
            if self.local_path is not None:
                with self._translate_errors("write", ""):
                    self.local_path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(_lock_directory(self.local_path))
            yield

    def _get_path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    @contextmanager
    def _translate_errors(self, operation: str, name: str) -> Iterator[None]:
        """Raise a failure of `operation` on the file `name` as a `StorageError`."""
        try:
            yield
        except Exception as error:
            # Each remote file system raises its own client's errors, which share no base class.
            if self.local_path is not None and not isinstance(error, OSError):
                raise
            reason = getattr(error, "strerror", None) or error
            path = os.path.join(self.location, name) if name else self.location
            raise StorageError(f"cannot {operation} {path}: {reason}") from error
