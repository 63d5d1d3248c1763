"""Resolve a command's arguments against the project's configuration.

A flag overrides a per-source setting, which overrides a project-wide setting.
"""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fsmcache import Cache, get_vocabulary
from fsmcache.configuration import build_dataclass, parse_size
from fsmcli import terminal
from fsmcli.config import load_config
from fsmcli.findings import fail_with_findings, print_findings
from fsmcli.flags import ProjectFlags, SourceFlags
from fsmcompile import CompileError, Options
from fsmcompile.inputs import Delimiters, Input, Kind, Origin, Reply, find_origins
from fsmcompile.inputs.files import Document
from fsmcompile.inputs.severity import Policy, find_build_warnings
from fsmruntime import ArtifactFolder, Table, Vocabulary
from fsmruntime.artifacts.storage import Storage
from fsmruntime.manifest import MANIFEST_FILE_NAME, read_artifact

if TYPE_CHECKING:
    from fsmcompile.inspection import Subject


class Project:
    """A project's configuration and cache, from which commands load sources and vocabularies."""

    def __init__(self, flags: ProjectFlags) -> None:
        self.config = load_config(flags.config)
        self.sources = [self.config.resolve_path_or_name(source) for source in self.config.sources]
        self._cache_dir = flags.cache_dir

    @cached_property
    def cache(self) -> Cache:
        configured = self.config.cache_dir and self.config.resolve_path(self.config.cache_dir)
        return Cache(self._cache_dir or configured, parse_size(self.config.cache_size))

    def resolve_tokenizers(self, names: Sequence[str] | None) -> list[str]:
        """Return the tokenizer `names`, or else the configured tokenizers, without duplicates."""
        return list(
            dict.fromkeys(names or map(self.config.resolve_path_or_name, self.config.tokenizers))
        )

    def load_vocabulary(
        self, tokenizer: str, stop_tokens: Sequence[int] | None = None
    ) -> Vocabulary:
        """Load the vocabulary of `tokenizer`, and add `stop_tokens` or the configured stop tokens.

        Raises:
            CompileError: if a stop token is a text token. Every host would reject such an artifact.
        """
        extra_stop_tokens = stop_tokens or self.config.stop_tokens
        vocabulary = get_vocabulary(tokenizer, cache=self.cache)
        for token in extra_stop_tokens:
            if 0 <= token < len(vocabulary) and (text := vocabulary[token]):
                raise CompileError(f"stop token {token} is the text {text!r} in {tokenizer}")
        return (
            get_vocabulary(tokenizer, stop_tokens=extra_stop_tokens, cache=self.cache)
            if extra_stop_tokens
            else vocabulary
        )

    def make_policy(
        self, exact: bool | None, allow: Sequence[str] | None, deny: Sequence[str] | None
    ) -> Policy:
        """Return the policy of the flags `exact`, `allow` and `deny`, or else the configured one.

        A kind in `allow` is removed from the configured deny list, and a kind in `deny` from the
        configured allow list.
        """
        allowed = allow or [kind for kind in self.config.allow if kind not in (deny or ())]
        denied = deny or [kind for kind in self.config.deny if kind not in (allow or ())]
        return Policy(self.config.exact if exact is None else exact, allowed, denied)

    def resolve_origins(self, sources: Sequence[str] | None, flags: SourceFlags) -> list[Origin]:
        """Return the distinct origins of `sources`, or else of the project, with their settings."""
        if is_whole_project := not sources and flags.regex is None:
            sources = self.sources
        kind = Kind(flags.kind) if flags.kind else None
        if any(":" in source for source in sources or ()):
            # Make `module:Model` importable even if the project is not installed.
            roots = Path.cwd(), self.config.root.absolute()
            sys.path += (str(root / subdirectory) for root in roots for subdirectory in ("", "src"))
        all_origins = (origin for source in sources or () for origin in find_origins(source, kind))
        origins = list(
            {
                (os.path.abspath(origin.label), origin.pointer): origin for origin in all_origins
            }.values()
        )
        if flags.regex is not None:
            origins.append(Origin("regex", "--regex", Kind.REGEX, flags.regex))
        if not origins:
            raise CompileError(
                "no source is given", remedy="name one, or list sources in [tool.lmfe-compile]"
            )
        if flags.name is not None and len(origins) > 1:
            raise CompileError(f"--name needs one source, not {len(origins)}")
        for pattern in self.config.per_source if is_whole_project else ():
            if not any(self._is_pattern_match(origin, pattern) for origin in origins):
                terminal.print_warning(f"no source matches {pattern!r} in per-source")
        return [self._apply_settings(origin, flags) for origin in origins]

    def _is_pattern_match(self, origin: Origin, pattern: str) -> bool:
        """Return whether `origin`, or the file that contains it, matches the glob `pattern`."""
        is_file = isinstance(origin.value, Path | Document)
        label = os.path.relpath(origin.label, self.config.root) if is_file else origin.label
        label, pattern = label.replace(os.sep, "/"), pattern.removeprefix("./")
        return fnmatchcase(label, pattern) or fnmatchcase(f"{label}#{origin.pointer}", pattern)

    def _apply_settings(self, origin: Origin, flags: SourceFlags) -> Origin:
        """Return `origin` with the project's settings, per-source settings and `flags` applied."""
        settings = dict(self.config.defaults)
        for pattern, overrides in self.config.per_source.items():
            if self._is_pattern_match(origin, pattern):
                settings |= overrides
        settings |= {key: value for key, value in vars(flags).items() if value is not None}
        return dataclasses.replace(
            origin,
            name=settings.get("name", origin.name),
            options=build_dataclass(settings, Options),
            delimiters=build_dataclass(settings, Delimiters),
            reply=build_dataclass(settings, Reply),
        )

    def load_targets(self, target: str | None, flags: SourceFlags) -> Mapping[str, Table | Input]:
        """Load the artifacts of `target`, keyed by name, or its sources, keyed by label."""
        if target is None or not (is_artifact(target) or is_artifact_directory(target)):
            origins = self.resolve_origins([target] if target else None, flags)
            return {str(origin): _read_or_fail(origin) for origin in origins}
        if flags != SourceFlags():
            raise CompileError("an artifact is already compiled, so no option applies to it")
        if not is_artifact(target):
            return ArtifactFolder(target)
        directory, file = os.path.split(target)
        return {file: read_artifact(Storage(directory or "."), file)}

    def load_target(self, target: str | None, flags: SourceFlags) -> Table | Input:
        """Load the artifact or source `target`. Raise CompileError unless there is exactly one."""
        targets = self.load_targets(target, flags)
        if len(targets) != 1:
            raise CompileError(f"this command takes one source, not {len(targets)}")
        return next(iter(targets.values()))

    def make_subject(self, target: Table | Input, tokenizer: str | None) -> "Subject":
        """Return the subject for `target` and `tokenizer`. A source's warnings are printed."""
        from fsmcompile.inspection import BYTE_VOCABULARY, Subject

        vocabulary = self.load_vocabulary(tokenizer) if tokenizer else None
        if isinstance(target, Table):
            return Subject.from_artifact(target, vocabulary)
        try:
            subject = Subject.of_source(target, vocabulary or BYTE_VOCABULARY)
        except CompileError as error:
            fail_with_findings(target.make_error_findings(error))
        warnings = find_build_warnings(target, subject.table.metadata.source.narrowings)
        print_findings(
            (warning for warning in warnings if warning.kind not in self.config.allow), stderr=True
        )
        return subject


def is_artifact(path: str) -> bool:
    return path.lower().endswith(".npz")


def is_artifact_directory(path: str) -> bool:
    return ("://" in path or os.path.isdir(path)) and MANIFEST_FILE_NAME in Storage(
        path
    ).list_file_sizes()


def _read_or_fail(origin: Origin) -> Input:
    try:
        return origin.read()
    except CompileError as error:
        fail_with_findings(origin.make_error_findings(error))
