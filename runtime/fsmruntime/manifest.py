"""A directory of artifacts, and the manifest that lists them.

The artifact `name` is the file `name.npz`. Only names in the manifest can be loaded, and none of
them contains a path separator, so a name from a request cannot escape the directory. A table is
loaded only if its file has the checksum in the manifest.

A build lists its new entries as "pending" before it replaces their files. A pending entry takes
effect once its file exists, so the manifest matches the directory wherever a build is interrupted.
"""

import dataclasses
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from fsmruntime.artifacts.storage import Location, Storage
from fsmruntime.errors import ArtifactError
from fsmruntime.metadata import Narrowing, compute_source_digest
from fsmruntime.table import Table, load

MANIFEST_FILE_NAME = "lmfe-manifest.json"
ARTIFACT_NAME = re.compile(r"[^/\\:\x00-\x1f]+")
_HEADER = {"format": "lmfe-compile manifest", "version": 1}


@dataclass(frozen=True)
class ManifestEntry:
    """The manifest's record of one artifact.

    Attributes:
        key: a digest of all inputs of the build.
        sha256: the digest of the file.
        source_sha256: the digest of `metadata.source.text` in UTF-8; compact JSON for a schema.
        fingerprint: the vocabulary's fingerprint.
        inputs: a short digest of each input in `key`, with which a build reports what changed.
    """

    key: str
    sha256: str
    kind: str
    source_sha256: str
    tokenizer: str
    fingerprint: str
    states: int
    size: int
    min_tokens: int
    narrowings: tuple[Narrowing, ...]
    inputs: dict[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def from_table(cls, table: Table, data: bytes, key: str, inputs: dict[str, str]) -> Self:
        """Return the entry for `table`, whose serialized artifact is `data`."""
        metadata, source = table.metadata, table.metadata.source
        return cls(
            key=key,
            sha256=hashlib.sha256(data).hexdigest(),
            kind=source.kind,
            source_sha256=compute_source_digest(source.text),
            tokenizer=metadata.vocabulary_name,
            fingerprint=metadata.fingerprint,
            states=table.state_count,
            size=len(data),
            min_tokens=table.min_tokens,
            narrowings=source.narrowings,
            inputs=inputs,
        )

    def matches_file(self, data: bytes | None) -> bool:
        """Return whether `data` has this entry's checksum. None stands for a missing file."""
        return data is not None and hashlib.sha256(data).hexdigest() == self.sha256


def dump_manifest(
    entries: Mapping[str, ManifestEntry], pending: Mapping[str, ManifestEntry] | None = None
) -> bytes:
    """Return the manifest of `entries` and `pending` entries. Equal entries give equal bytes."""
    sections = {"artifacts": entries} | ({"pending": pending} if pending else {})
    fields = {
        section_name: {name: dataclasses.asdict(section[name]) for name in sorted(section)}
        for section_name, section in sections.items()
    }
    return json.dumps(_HEADER | fields, indent=2).encode() + b"\n"


def read_manifest(storage: Storage) -> dict[str, ManifestEntry]:
    """Return the entries in `storage` by name, including pending ones whose file was written."""
    data = storage.read_file(MANIFEST_FILE_NAME)
    if data is None:
        raise ArtifactError(
            f"{storage.location} has no {MANIFEST_FILE_NAME}; run `lmfe-compile build`"
        )
    try:
        fields = json.loads(data)
        if {name: fields[name] for name in _HEADER} != _HEADER:
            raise ValueError("it has another format or version")
        entries, pending = (
            {name: _parse_entry(name, entry) for name, entry in section.items()}
            for section in (fields["artifacts"], fields.get("pending", {}))
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ArtifactError(f"the manifest of {storage.location} is unusable: {error}") from error
    completed = {
        name: entry
        for name, entry in pending.items()
        if entry.matches_file(storage.read_file(f"{name}.npz"))
    }
    return entries | completed


def _parse_entry(name: str, fields: dict[str, Any]) -> ManifestEntry:
    if not ARTIFACT_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of an artifact")
    narrowings = tuple(Narrowing(**narrowing) for narrowing in fields.pop("narrowings"))
    return ManifestEntry(**fields, narrowings=narrowings)


class ArtifactFolder(Mapping[str, Table]):
    """The tables that `lmfe-compile build` wrote to a directory or an fsspec URL, by name.

    The constructor reads the manifest, and each table is loaded on first use. `stop_tokens` is as
    for `load`. A file that does not match the manifest as it was read raises `ArtifactError`.

    Attributes:
        entries: the manifest's entries, by name.
    """

    def __init__(self, location: Location, *, stop_tokens: Iterable[int] = ()) -> None:
        self._storage = Storage(location)
        self._stop_tokens = tuple(stop_tokens)
        self._tables: dict[str, Table] = {}
        self.entries: Mapping[str, ManifestEntry] = read_manifest(self._storage)

    def __getitem__(self, name: str) -> Table:
        if name not in self._tables:
            entry = self.entries[name]
            table = read_artifact(self._storage, f"{name}.npz", self._stop_tokens, entry)
            self._tables.setdefault(name, table)
        return self._tables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def read_artifact(
    storage: Storage,
    file_name: str,
    stop_tokens: Iterable[int] = (),
    entry: ManifestEntry | None = None,
) -> Table:
    """Load the artifact `file_name` from `storage`. If `entry` is given, verify its checksum."""
    data = storage.read_file(file_name)
    if data is None:
        raise ArtifactError(f"there is no {file_name} in {storage.location}")
    if entry is not None and not entry.matches_file(data):
        raise ArtifactError(
            f"{file_name} in {storage.location} is not the file that the manifest lists; open the "
            "directory again if it has been rebuilt since, or else build it again"
        )
    try:
        return load(io.BytesIO(data), stop_tokens=stop_tokens)
    except ArtifactError as error:
        raise ArtifactError(f"{file_name}: {error}") from error
