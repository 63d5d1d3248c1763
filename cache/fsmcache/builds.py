"""Incremental builds of a directory of artifacts.

An artifact is current if its manifest entry has the key of its inputs and the checksum of its
file. If a source fails to compile, its previous artifact is left unchanged.
"""

import io
import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fsmcache.keys import compute_table_key
from fsmcache.store import Cache
from fsmcache.tables import load_cached_table
from fsmcache.workers import BuildTask, compile_all
from fsmcache.writer import ArtifactDirectoryWriter
from fsmcompile import CompileError
from fsmcompile.inputs import Finding, Input, Origin
from fsmcompile.inputs.severity import find_build_warnings
from fsmruntime import Vocabulary
from fsmruntime.artifacts.storage import Location
from fsmruntime.manifest import ARTIFACT_NAME, ManifestEntry
from fsmruntime.table import load
from fsmruntime.tokenizer import split_revision

_MAX_FILE_NAME_BYTES = 255

_logger = logging.getLogger("fsmcache")

Status = Literal["built", "cached", "current", "stale", "removed", "failed"]


@dataclass(frozen=True)
class Outcome:
    """The result of a build for one artifact.

    Attributes:
        status: "cached" means that the artifact was written from the cache, without compiling.
            "stale" is reported by a dry run for an artifact that a real build would change.
        entry: the manifest entry, or None if the artifact is stale, removed or failed.
        findings: the errors of a failed source, or the warnings of a successful one.
        seconds: the compile time.
        reason: why the artifact is stale.
    """

    name: str
    status: Status
    entry: ManifestEntry | None = None
    findings: Sequence[Finding] = ()
    seconds: float = 0.0
    reason: str | None = None


ProgressCallback = Callable[[Iterator[Outcome], int], Iterable[Outcome]]


def build(
    origins: Sequence[Origin],
    vocabulary: Vocabulary,
    output: Location,
    *,
    cache: Cache | None = None,
    jobs: int | None = None,
    prune: bool = False,
    dry_run: bool = False,
    progress: ProgressCallback = lambda outcomes, total: outcomes,
) -> list[Outcome]:
    """Write `<name>.npz` for each origin, and the manifest, to a directory or an fsspec URL.

    Args:
        jobs: the number of workers of joblib's active backend, or -1 for all of them. By default,
            workers are started only after the build has run for a few seconds.
        prune: remove the manifest's artifacts that are not among `origins`. Nothing is removed if
            an origin cannot be read.
        dry_run: report the stale artifacts, and neither compile nor write anything.
        progress: called with an iterator over the outcomes of the stale artifacts and with their
            number, if there are any. It must yield the same outcomes.

    Raises:
        CompileError: two origins have the same name.
        ArtifactError: the manifest is damaged, and `output` has artifacts of other sources.
        StorageError: `output` cannot be written.
    """
    check_names(origins)
    names = {origin.name for origin in origins}
    writer, outcomes = ArtifactDirectoryWriter(output, names), []
    stale_tasks: dict[str, BuildTask] = {}
    stale_reasons: dict[str, str] = {}
    for origin in origins:
        try:
            source = origin.read()
        except CompileError as error:
            outcomes.append(
                Outcome(origin.name, "failed", findings=origin.make_error_findings(error))
            )
            continue
        key = compute_table_key(source, vocabulary)
        if reason := writer.get_stale_reason(origin.name, key):
            stale_tasks[origin.name], stale_reasons[origin.name] = BuildTask(source, key), reason
        else:
            outcomes.append(
                _make_success_outcome(origin.name, "current", writer.entries[origin.name], source)
            )
    # An unreadable file may be an OpenAPI document, which could be the source of any artifact.
    can_prune = prune and not any(outcome.status == "failed" for outcome in outcomes)
    orphans = writer.entries.keys() - names if can_prune else set()

    if dry_run:
        stale_reasons |= dict.fromkeys(orphans, "no source makes it, so --prune would remove it")
        outcomes += (
            Outcome(name, "stale", reason=reason) for name, reason in stale_reasons.items()
        )
    else:
        outcomes += (Outcome(name, "removed") for name in orphans)
        # Remove orphans first. On a case-insensitive file system, an orphan may have the same file
        # as the artifact of a renamed source.
        writer.commit_changes(orphans)
        try:
            if stale_tasks:
                written = _write_stale_artifacts(
                    stale_tasks, vocabulary, writer, cache or Cache(), jobs
                )
                outcomes += progress(written, len(stale_tasks))
        finally:
            writer.commit_changes()
        mismatched_names = [
            name
            for name, entry in writer.entries.items()
            if entry.fingerprint != vocabulary.fingerprint
        ]
        if mismatched_names:
            _logger.warning(
                "%s also holds artifacts for other tokens: %s", output, ", ".join(mismatched_names)
            )
    return sorted(outcomes, key=lambda outcome: outcome.name)


def check_names(origins: Sequence[Origin]) -> None:
    """Raise `CompileError` unless every origin has a valid and unique file name.

    Names must differ in more than case and Unicode normalization, which many file systems ignore.
    """
    origins_by_name: dict[str, Origin] = {}
    for origin in origins:
        if not ARTIFACT_NAME.fullmatch(origin.name):
            raise CompileError(f"{origin.name!r} is not a valid artifact name")
        if len(os.fsencode(f"{origin.name}.npz")) > _MAX_FILE_NAME_BYTES:
            cause = f"the file name {origin.name}.npz is longer than {_MAX_FILE_NAME_BYTES} bytes"
            raise CompileError(cause, remedy="rename its source")
        normalized_name = unicodedata.normalize("NFD", origin.name).casefold()
        if (other := origins_by_name.setdefault(normalized_name, origin)) is not origin:
            raise CompileError(
                f"{other} and {origin} would both be built as {origin.name}.npz",
                remedy="rename one, or build them into different directories",
            )


def assign_output_directories(
    root: str, vocabularies: Sequence[Vocabulary]
) -> dict[str, Vocabulary]:
    """Return the vocabularies by output directory.

    A single vocabulary uses `root`. Each of several uses a subdirectory named after its tokenizer.
    """
    if len(vocabularies) == 1:
        return {root: vocabularies[0]}
    directories: dict[str, Vocabulary] = {}
    for vocabulary in vocabularies:
        name, _ = split_revision(vocabulary.name)
        directory = f"{root.rstrip('/')}/{name.rpartition('/')[2]}"
        if directories.setdefault(directory, vocabulary) is not vocabulary:
            raise CompileError(
                f"two tokenizers would share the output directory {directory}",
                remedy="build them with separate commands",
            )
    return directories


def _write_stale_artifacts(
    stale: dict[str, BuildTask],
    vocabulary: Vocabulary,
    writer: ArtifactDirectoryWriter,
    cache: Cache,
    jobs: int | None,
) -> Iterator[Outcome]:
    """Add each artifact in `stale` to `writer`, from the cache if possible; yield its outcome."""
    uncached_tasks = {}
    for name, (source, key) in stale.items():
        if table := load_cached_table(key.digest, vocabulary, cache):
            entry = writer.add_artifact(name, key, table, table.to_bytes())
            yield _make_success_outcome(name, "cached", entry, source)
        else:
            uncached_tasks[name] = stale[name]
    for name, result, seconds in compile_all(uncached_tasks, vocabulary, jobs):
        source, key = stale[name]
        if isinstance(result, CompileError):
            yield Outcome(name, "failed", None, source.make_error_findings(result), seconds)
        else:
            cache.put("table", key.digest, result)
            entry = writer.add_artifact(name, key, load(io.BytesIO(result)), result)
            yield _make_success_outcome(name, "built", entry, source, seconds)


def _make_success_outcome(
    name: str, status: Status, entry: ManifestEntry, source: Input, seconds: float = 0
) -> Outcome:
    return Outcome(name, status, entry, find_build_warnings(source, entry.narrowings), seconds)
