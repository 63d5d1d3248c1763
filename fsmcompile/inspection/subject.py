"""`Subject`: a table together with the vocabulary and the source that inspection needs."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from fsmcompile.automaton import BYTE_VOCABULARY, Automaton, compile_to_table
from fsmcompile.errors import CompileError
from fsmcompile.inputs import Delimiters, Input, Kind, Origin
from fsmcompile.options import Options
from fsmruntime import Table, Vocabulary
from fsmruntime.wrapping import Wrapping


@dataclass(frozen=True)
class Subject:
    """A table to inspect.

    Attributes:
        vocabulary: the bytes of the table's tokens, which the table itself does not store.
        source: the input that `table` was compiled from, or None if it cannot be reconstructed.
    """

    table: Table
    vocabulary: Vocabulary
    source: Input | None

    @classmethod
    def of_source(cls, source: Input, vocabulary: Vocabulary = BYTE_VOCABULARY) -> Self:
        """Compile `source` for `vocabulary`. The default vocabulary has one token for each byte."""
        if vocabulary is BYTE_VOCABULARY:
            return cls(
                compile_to_table(partial(_build_without_tokenizer, source), BYTE_VOCABULARY),
                BYTE_VOCABULARY,
                source,
            )
        return cls(source.compile_table(vocabulary), vocabulary, source)

    @classmethod
    def from_artifact(cls, table: Table, vocabulary: Vocabulary | None = None) -> Self:
        """Return the subject for the loaded artifact `table`.

        An artifact does not store the bytes of its tokens. If `vocabulary` is None, the source that
        the artifact records is therefore recompiled for the byte vocabulary.
        """
        if vocabulary is not None:
            table.check_vocabulary(vocabulary)
        try:
            source = _read_recorded_source(table)
            rebuilt = cls.of_source(source, vocabulary or BYTE_VOCABULARY).table
        except (CompileError, ValueError, TypeError):  # The metadata can be invalid.
            pass
        else:
            if rebuilt.state_count == table.state_count:
                return (
                    cls(table, vocabulary, source)
                    if vocabulary
                    else cls(rebuilt, BYTE_VOCABULARY, source)
                )
        if vocabulary is None:
            raise CompileError(
                "the artifact cannot be rebuilt from the source in its metadata",
                remedy=f"give its source, or its tokenizer, {table.metadata.vocabulary_name}",
            )
        return cls(table, vocabulary, None)


def _build_without_tokenizer(source: Input) -> Automaton:
    """Build the automaton of `source`, treating the name of a special token as plain text."""
    automaton = source.build_automaton(None)
    if automaton.has_token_id_edges():
        cause = "the source names a token by its id, which is undefined without a tokenizer"
        raise CompileError(cause, remedy="give the tokenizer")
    return automaton


def _read_recorded_source(table: Table) -> Input:
    """Reconstruct the input of `table` from the source text and options in its metadata."""
    source = table.metadata.source
    kind, text, delimiters = source.kind, source.text, Delimiters()
    if wrapping := Wrapping.of(source):
        kind, text = wrapping.body_kind, wrapping.body_text
        delimiters = Delimiters(wrapping.free_until, wrapping.prefix, wrapping.suffix)
    return Origin(
        "artifact", "artifact", Kind(kind), text, Options(**source.options), delimiters
    ).read()
