"""Check a source against a narrowing policy and size limits, and report every violation."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fsmcompile.errors import CompileError, SchemaWarning
from fsmcompile.inputs import Finding, Input, Origin
from fsmcompile.inputs.severity import Policy
from fsmruntime import Vocabulary


@dataclass(frozen=True)
class Gate(Policy):
    """A source checker: a narrowing policy combined with size limits.

    Attributes:
        limit_states: the maximum number of states of the automaton.
        limit_bytes: the maximum size of the artifact for each of `vocabularies`.
        vocabularies: the vocabularies for which the source must compile.
    """

    limit_states: int | None = None
    limit_bytes: int | None = None
    vocabularies: Sequence[Vocabulary] = ()

    def check(self, origin: Origin) -> list[Finding]:
        """Read and compile `origin`, and return its distinct findings sorted by file and line."""
        try:
            source = origin.read()
        except CompileError as error:
            return origin.make_error_findings(error)
        try:
            # Each SchemaWarning is also reported as a finding.
            with warnings.catch_warnings(action="ignore", category=SchemaWarning):
                findings = list(self._iter_findings(source))
        except CompileError as error:
            findings = [
                finding
                for finding in source.make_error_findings(error)
                if finding.kind not in self.allowed
            ]
        return sorted(
            dict.fromkeys(findings),
            key=lambda finding: (finding.position.path, finding.position.line or 0),
        )

    def _iter_findings(self, source: Input) -> Iterator[Finding]:
        # Pass a vocabulary, because a marker can be ambiguous unless it is a special token.
        automaton = source.build_automaton(self.vocabularies[0] if self.vocabularies else None)
        root_position = source.get_position(None)
        yield from self.make_findings(source, automaton.source.narrowings)

        largest_parts = [
            (pointer, state_count) for pointer, state_count in automaton.source.costs if pointer
        ][:3]
        costs = [
            f"#{source.get_position(pointer).pointer} ({state_count:,})"
            for pointer, state_count in largest_parts
        ]
        remedy = f"simplify the source; the largest parts are {', '.join(costs)}" if costs else None
        if self.limit_states is not None and automaton.state_count > self.limit_states:
            cause = (
                f"the automaton has {automaton.state_count:,} states; "
                f"the limit is {self.limit_states:,}"
            )
            yield Finding(root_position, "limit", cause, remedy)
        for vocabulary in self.vocabularies:
            try:
                table = source.compile_table(vocabulary)
            except CompileError as error:
                yield from source.make_error_findings(error)
                continue
            yield from self.make_findings(source, table.metadata.source.narrowings)
            if self.limit_bytes is not None and (size := len(table.to_bytes())) > self.limit_bytes:
                cause = f"the artifact for {vocabulary.name} has {size:,} bytes"
                yield Finding(
                    root_position, "limit", f"{cause}; the limit is {self.limit_bytes:,}", remedy
                )
