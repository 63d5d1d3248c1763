"""A content-addressed store of bytes.

An entry is a file named `<key>.<kind>` that holds a checksum followed by the data. Entries are
written atomically, and a key always maps to the same data, so processes share a store without
locks. A damaged entry, or one that another process removes, is a cache miss. Files that are not
entries are never removed.
"""

import hashlib
import logging
import os
import re
from contextlib import suppress
from typing import Literal, NamedTuple

from platformdirs import user_cache_path

from fsmruntime.artifacts.storage import Location, Storage
from fsmruntime.errors import StorageError

EntryKind = Literal["table", "vocabulary"]

DEFAULT_MAX_BYTES = 2_000_000_000
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(table|vocabulary)")
_CHECKSUM_BYTES = 32
# The store is measured and pruned at least this often for every `max_bytes` written.
_PRUNES_PER_FILL = 16

_logger = logging.getLogger("fsmcache")


class Usage(NamedTuple):
    """The number of cache entries of each kind, and their total size in bytes."""

    tables: int
    vocabularies: int
    size: int


class Cache:
    """A persistent cache of compiled tables and vocabularies.

    Args:
        location: a directory or an fsspec URL. The default is `$LMFE_COMPILE_CACHE`, or else the
            user's cache directory.
        max_bytes: the size above which the least recently used entries are removed.
    """

    def __init__(
        self, location: Location | None = None, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> None:
        self._storage = Storage(
            location or os.environ.get("LMFE_COMPILE_CACHE") or user_cache_path("lmfe-compile")
        )
        self.location = self._storage.location
        self.max_bytes = max_bytes
        self._bytes_until_prune = 0
        self._has_warned = False

    def get(self, kind: EntryKind, key: str) -> bytes | None:
        """Return the data under `key`, or None if the entry is missing or damaged."""
        name = f"{key}.{kind}"
        try:
            entry = self._storage.read_file(name) or b""
        except StorageError as error:
            self._warn_once(error)
            return None
        checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(name, data):
            return None
        if self._storage.local_path:
            with suppress(OSError):  # A read-only cache can still be read.
                os.utime(self._storage.local_path / name)
        return data

    def put(self, kind: EntryKind, key: str, data: bytes) -> None:
        """Store `data` under `key`. If the store is full or unreachable, only log a warning."""
        name = f"{key}.{kind}"
        try:
            self._storage.write_file(name, _compute_checksum(name, data) + data)
            self._bytes_until_prune -= _CHECKSUM_BYTES + len(data)
            if self._bytes_until_prune < 0:
                self.prune()
        except StorageError as error:
            self._warn_once(error)

    def info(self) -> Usage:
        """Return the number and total size of the entries."""
        return _summarize_usage(self._list_entry_sizes())

    def prune(self, max_bytes: int | None = None) -> Usage:
        """Remove the least recently used entries until the cache fits in `max_bytes`.

        The default is the cache's own limit. Return the number and size of the removed entries.
        """
        limit = self.max_bytes if max_bytes is None else max_bytes
        entry_sizes, removed_sizes = self._list_entry_sizes(), {}
        total_size = sum(entry_sizes.values())
        names = list(entry_sizes)
        if (
            total_size > limit > 0
        ):  # Reading times is slow at a URL, so sort only if the order matters.
            names.sort(key=self._storage.get_modification_time)
        for name in names:
            if limit and total_size <= limit:
                break
            self._storage.remove_file(name)
            removed_sizes[name] = entry_sizes[name]
            total_size -= entry_sizes[name]
        self._storage.remove_stale_files()
        self._bytes_until_prune = min(
            self.max_bytes - total_size, self.max_bytes // _PRUNES_PER_FILL
        )
        return _summarize_usage(removed_sizes)

    def clear(self) -> Usage:
        """Remove all entries, and return their number and size."""
        return self.prune(0)

    def _list_entry_sizes(self) -> dict[str, int]:
        return {
            name: size
            for name, size in self._storage.list_file_sizes().items()
            if _ENTRY_NAME.fullmatch(name)
        }

    def _warn_once(self, error: StorageError) -> None:
        if not self._has_warned:
            _logger.warning("continuing without the cache: %s", error)
        self._has_warned = True


def _compute_checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _summarize_usage(entry_sizes: dict[str, int]) -> Usage:
    table_count = sum(name.endswith(".table") for name in entry_sizes)
    return Usage(table_count, len(entry_sizes) - table_count, sum(entry_sizes.values()))
