"""Writing to a directory of artifacts, whose manifest must describe its files at all times.

A file is replaced only under the directory's lock, and only after the manifest lists its new entry
as pending.
"""

from collections.abc import Collection

from fsmcache.keys import TableKey
from fsmruntime import ArtifactError, Table
from fsmruntime.artifacts.storage import Location, Storage
from fsmruntime.manifest import MANIFEST_FILE_NAME, ManifestEntry, dump_manifest, read_manifest

# Each commit writes the whole manifest, so artifacts are buffered up to this many bytes.
_BATCH_BYTES = 64_000_000


class ArtifactDirectoryWriter:
    """Writes artifacts and their manifest entries in batches.

    Attributes:
        entries: the manifest entries by name, as last read or written.
    """

    def __init__(self, location: Location, rebuilt_names: Collection[str]) -> None:
        """Read the manifest at `location`.

        An unreadable manifest is discarded if all of the directory's artifacts are in
        `rebuilt_names`. Otherwise `ArtifactError` is raised.
        """
        self._storage = Storage(location)
        self._pending: dict[str, tuple[ManifestEntry, bytes]] = {}
        self._pending_bytes = 0
        self.entries: dict[str, ManifestEntry] = {}
        try:
            self.entries = read_manifest(self._storage)
        except ArtifactError as error:
            file_sizes = self._storage.list_file_sizes()
            other_artifacts = [
                name
                for name in file_sizes
                if name.endswith(".npz") and name[:-4] not in rebuilt_names
            ]
            if MANIFEST_FILE_NAME in file_sizes and other_artifacts:
                raise ArtifactError(
                    f"{error}; a new manifest would omit {min(other_artifacts)}, so restore "
                    "the manifest, or build every source of the directory at once"
                ) from error

    def get_stale_reason(self, name: str, key: TableKey) -> str | None:
        """Return why the artifact `name` must be rebuilt, or None if it is current for `key`."""
        entry = self.entries.get(name)
        if entry is None:
            return "the manifest does not list it"
        if entry.key != key.digest:
            return key.describe_changes(entry.inputs)
        data = self._storage.read_file(f"{name}.npz")
        if entry.matches_file(data):
            return None
        return "its file is missing" if data is None else "its file is damaged, or was replaced"

    def add_artifact(self, name: str, key: TableKey, table: Table, data: bytes) -> ManifestEntry:
        """Queue `data`, the artifact of `table`, for the next commit, and return its entry."""
        entry = ManifestEntry.from_table(table, data, key.digest, key.parts)
        self._pending[name] = entry, data
        self._pending_bytes += len(data)
        if self._pending_bytes > _BATCH_BYTES:
            self.commit_changes()
        return entry

    def commit_changes(self, orphans: Collection[str] = ()) -> None:
        """Write the queued artifacts, and remove the artifacts named in `orphans`.

        The manifest is read again and merged, because another process may have changed it.
        """
        pending, self._pending, self._pending_bytes = self._pending, {}, 0
        if not pending and not orphans and self._is_manifest_current():
            return
        new_entries = {name: entry for name, (entry, _) in pending.items()}
        with self._storage.hold_lock():
            if pending:
                self._storage.write_file(
                    MANIFEST_FILE_NAME,
                    dump_manifest(self._read_manifest_or_empty(), pending=new_entries),
                )
            for name, (_, data) in pending.items():
                self._storage.write_file(f"{name}.npz", data)
            # Without a lock, as at a URL, a late read loses the fewest concurrent updates.
            entries = self._read_manifest_or_empty() | new_entries
            self.entries = {name: entry for name, entry in entries.items() if name not in orphans}
            self._storage.write_file(MANIFEST_FILE_NAME, dump_manifest(self.entries))
            for name in orphans:
                self._storage.remove_file(f"{name}.npz")
        self._storage.remove_stale_files()

    def _is_manifest_current(self) -> bool:
        """Return whether the manifest is exactly `entries`, with no leftover pending entry."""
        if not self.entries:
            return True
        return self._storage.read_file(MANIFEST_FILE_NAME) == dump_manifest(self.entries)

    def _read_manifest_or_empty(self) -> dict[str, ManifestEntry]:
        try:
            return read_manifest(self._storage)
        except ArtifactError:
            return {}
