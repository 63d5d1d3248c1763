"""An index of the operator's prebuilt artifacts, which follows changes to their manifest."""

import threading
import time
from dataclasses import replace
from typing import NamedTuple, cast, get_args

import numpy as np

from fsmruntime import ArtifactError, FsmError, Table, Vocabulary, VocabularyError
from fsmruntime.artifacts.storage import Storage
from fsmruntime.core.layout import (
    ADDEND,
    BIT_OFFSET,
    CLEAR_MASK,
    LEVEL_LIMIT,
    NEVER_TEXT,
    READ_MASK,
    RESERVED_TOKENS_DELTA,
    STOP,
    STRIDE,
)
from fsmruntime.core.sharing import SharedClassMap
from fsmruntime.manifest import MANIFEST_FILE_NAME, ManifestEntry, read_artifact, read_manifest
from fsmserve.metrics import logger
from fsmserve.sources import RequestSource, SourceKind

_REFRESH_INTERVAL_SECONDS = 1.0


class PrebuiltArtifact(NamedTuple):
    name: str
    entry: ManifestEntry


class PrebuiltIndex:
    """Maps the canonical digest of a request's source to a prebuilt artifact.

    The constructor validates every artifact, and raises the first error. An invalid artifact that
    is added later is logged and left out of the index.

    Args:
        location: the directory or fsspec URL of the artifacts.
        vocabulary: the tokenizer's vocabulary, for which the artifacts must be built.
        model_vocabulary: `vocabulary` without the tokens for which the model has no logits.
    """

    def __init__(self, location: str, vocabulary: Vocabulary, model_vocabulary: Vocabulary) -> None:
        self._storage, self._vocabulary, self._model_vocabulary = (
            Storage(location),
            vocabulary,
            model_vocabulary,
        )
        self._lock = threading.Lock()
        self._manifest: bytes | None = None
        self._source_digests: dict[str, list[str]] = {}  # of each valid file, by checksum
        self._artifacts: dict[str, PrebuiltArtifact] = {}  # by canonical digest
        self._last_refresh_time = time.monotonic()
        local_path = self._storage.local_path
        if local_path and local_path.is_dir() and not (local_path / MANIFEST_FILE_NAME).exists():
            logger.warning("%s has no artifacts yet", location)
        elif errors := self._rebuild_index(self._storage.read_file(MANIFEST_FILE_NAME)):
            raise errors[0]

    @property
    def is_fresh(self) -> bool:
        """Whether the manifest was read less than `_REFRESH_INTERVAL_SECONDS` ago."""
        return time.monotonic() - self._last_refresh_time < _REFRESH_INTERVAL_SECONDS

    def find_artifact(self, digest: str) -> PrebuiltArtifact | None:
        return self._artifacts.get(digest)

    def refresh_manifest(self) -> None:
        """Read the manifest again. If it is unreadable, keep the previous index."""
        self._last_refresh_time = time.monotonic()
        with self._lock:
            try:
                manifest = self._storage.read_file(MANIFEST_FILE_NAME)
                errors = [] if manifest == self._manifest else self._rebuild_index(manifest)
            except FsmError as error:
                errors = [error]
        for artifact_error in errors:
            logger.warning("%s", artifact_error)

    def load_table(self, artifact: PrebuiltArtifact) -> Table:
        """Load `artifact`, with the model's stop tokens and only the tokens that have logits."""
        name, entry = artifact
        # Check this before loading: in another vocabulary, one of the stop tokens may be text.
        if entry.fingerprint != self._vocabulary.fingerprint:
            raise VocabularyError(
                f"{name}: built for other tokens than those of "
                f"{self._vocabulary.name or 'this model'}; build it again with that tokenizer"
            )
        table = read_artifact(
            self._storage, f"{name}.npz", self._model_vocabulary.stop_tokens, entry
        )
        table.check_vocabulary(self._vocabulary)
        if has_unguarded_key_bit(table):
            raise ArtifactError(
                f"{name}: built by an earlier release, in which a repeated key can make the "
                "output invalid; build it again with `lmfe-compile build`"
            )
        return _truncate_table(table, self._model_vocabulary, name)

    def _rebuild_index(self, manifest: bytes | None) -> list[FsmError]:
        """Index the directory, and return the errors of the artifacts that were left out."""
        self._manifest = manifest
        artifacts: dict[str, PrebuiltArtifact] = {}
        source_digests: dict[str, list[str]] = {}
        errors = []
        for name, entry in sorted(read_manifest(self._storage).items()):
            artifact = PrebuiltArtifact(name, entry)
            try:
                digests = self._source_digests.get(entry.sha256)
                digests = digests or _compute_source_digests(self.load_table(artifact))
            except FsmError as error:
                errors.append(error)
                continue
            source_digests[entry.sha256] = digests
            name_digest = RequestSource("artifact", name).compute_canonical_digest()
            for digest in name_digest, *digests[:1]:
                artifacts.setdefault(digest, artifact)
        # An artifact's own source takes precedence over the variants that another one serves.
        for artifact in list(artifacts.values()):
            for digest in source_digests[artifact.entry.sha256][1:]:
                artifacts.setdefault(digest, artifact)
        self._artifacts, self._source_digests = artifacts, source_digests
        logger.info("%d prebuilt artifacts in %s", len(source_digests), self._storage.location)
        return errors


def has_unguarded_key_bit(table: Table) -> bool:
    """Return whether an instruction adds 1 to a key's bit without testing or clearing that bit.

    Earlier compilers emitted such instructions for unions of objects, and the sum can carry into
    the next field. Their other unguarded additions are safe: they change the reserved tokens, have
    a level limit, or write to an address at which no optional key's bit is tested. The test of a
    required key's bit changes the reserved tokens, so it is not counted as such a test.
    """
    columns = table.arrays.instructions.T
    adds_one = (columns[ADDEND] == 1) & (columns[RESERVED_TOKENS_DELTA] == 0)
    is_unguarded = adds_one & ~columns[[READ_MASK, CLEAR_MASK, LEVEL_LIMIT]].any(axis=0)
    tests_key = adds_one & (columns[READ_MASK] == 1)
    addresses = columns[STRIDE].astype(np.int64) << 32 | columns[BIT_OFFSET]
    return bool(np.isin(addresses[is_unguarded], addresses[tests_key]).any())


def _compute_source_digests(table: Table) -> list[str]:
    """Return the canonical digests of the sources that `table` serves, its own source first."""
    built_source = table.metadata.source
    if built_source.kind not in get_args(SourceKind):
        return []
    sources = [RequestSource(cast(SourceKind, built_source.kind), built_source.text)]
    if not built_source.options.get("extra_properties"):
        sources.append(sources[0].close_objects())
    if built_source.options.get("max_whitespace") == 0:
        sources += [source._replace(is_compact=True) for source in sources]
    return [source.compute_canonical_digest() for source in sources]


def _truncate_table(table: Table, model_vocabulary: Vocabulary, name: str) -> Table:
    """Return `table`, the artifact `name`, without the tokens that `model_vocabulary` lacks.

    The tokens of a class have the same transitions, so the table's distances remain valid if every
    class retains a token. Otherwise `VocabularyError` is raised.
    """
    token_count = len(model_vocabulary)
    if table.vocabulary_size <= token_count:
        return table
    arrays = table.arrays
    retained_classes, removed_classes = np.split(arrays.token_class, [token_count])
    is_required = ~np.isin(removed_classes, [NEVER_TEXT, STOP]) & ~np.isin(
        removed_classes, retained_classes
    )
    if required_indices := np.flatnonzero(is_required).tolist():
        raise VocabularyError(
            f"{name}: the table may need token {token_count + required_indices[0]}, and the "
            f"model has only {token_count:,} logits; let the server compile this source"
        )
    arrays = arrays._replace(
        shared_map=SharedClassMap.from_classes(arrays.shared_map.classes[:token_count]),
        class_overrides=arrays.class_overrides[arrays.class_overrides[:, 0] < token_count],
    )
    return Table(
        arrays, table.start, replace(table.metadata, fingerprint=model_vocabulary.fingerprint)
    )
