"""Test whether a table can generate a text, and if it cannot, find the position and the cause.

An option is reported as the cause only if the source, recompiled with that option relaxed, accepts
a longer prefix of the text. A violation of the schema is reported only if an independent validator
finds it.
"""

import json
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, NoReturn

from fsmcompile.automaton import BYTE_VOCABULARY
from fsmcompile.errors import CompileError
from fsmcompile.inputs import Delimiters, Input, Kind
from fsmcompile.inputs.json_text import compute_json_offsets, get_line_and_column
from fsmcompile.inspection.ranges import format_byte_ranges
from fsmcompile.inspection.subject import Subject
from fsmcompile.inspection.validation import ValidationFailure, find_validation_failures
from fsmcompile.options import RELAXED_VALUES, relax_options
from fsmruntime import DEAD, Vocabulary


@dataclass(frozen=True)
class Mismatch:
    """The position at which a table rejects a text, and the cause.

    Attributes:
        offset: the index of the first rejected character, or the length of an incomplete text.
        expected: a description of the bytes and special tokens that are allowed at `offset`.
        bound: the name of the option that causes the rejection, "tokenizer" if the vocabulary
            causes it, or None.
        violation: a description of how the text violates the source, or None if none was found.
    """

    offset: int
    line: int
    column: int
    expected: str
    bound: str | None
    violation: str | None


class _MatchFailure(NamedTuple):
    """The length of the longest accepted prefix, and the state after that prefix."""

    byte_count: int
    state: int


def match(subject: Subject, text: str) -> Mismatch | None:
    """Return None if `subject` can generate `text` as a complete output, or else the mismatch."""
    data = text.encode(errors="surrogatepass")
    failure = _feed_bytes(subject, data)
    if failure is None:
        return None
    offset = len(data[: failure.byte_count].decode(errors="ignore"))
    bound = violation = None
    if source := subject.source:
        bound, is_valid = _find_limiting_bound(subject, source, data, failure)
        if isinstance(body := _strip_delimiters(text, source.delimiters), str):
            violation = f"the text lacks {body}"
        elif source.kind is Kind.SCHEMA:
            violation = None if is_valid else _describe_violation(source, *body, offset)
        elif bound is None:
            violation = f"the text does not match the {source.kind.replace('_', ' ')}"
    expected = _describe_expected(subject, failure.state)
    return Mismatch(offset, *get_line_and_column(text, offset), expected, bound, violation)


def _feed_bytes(subject: Subject, data: bytes) -> _MatchFailure | None:
    """Advance the table over `data`, and return the failure, or None if `data` is accepted.

    Each step takes a matching special token, or else the shortest allowed token that is a prefix of
    the remaining bytes. The choice of tokenization does not affect the result.
    """
    table, vocabulary = subject.table, subject.vocabulary
    tokens = {text: token for token, text in enumerate(vocabulary) if text}
    special_tokens = {text.encode(): token for text, token in vocabulary.special_tokens.items()}
    special_tokens = {
        text: token for text, token in special_tokens.items() if token not in table.stop_tokens
    }
    max_token_length = max(map(len, tokens))
    offset, state = 0, table.start
    while offset < len(data):
        prefixes = (data[offset : offset + length] for length in range(1, max_token_length + 1))
        candidates = chain(
            (
                (text, token)
                for text, token in special_tokens.items()
                if data.startswith(text, offset)
            ),
            ((text, tokens[text]) for text in prefixes if text in tokens),
        )
        for text, token in candidates:
            if (next_state := table.advance(state, token)) != DEAD:
                offset, state = offset + len(text), next_state
                break
        else:
            return _MatchFailure(offset, state)
    return None if table.is_accepting(state) else _MatchFailure(offset, state)


def _describe_expected(subject: Subject, state: int) -> str:
    """Describe the first bytes and the special tokens that the table allows in `state`."""
    table, vocabulary = subject.table, subject.vocabulary
    allowed = {token for token in table.allowed_tokens(state).tolist() if token < len(vocabulary)}
    allowed -= set(table.stop_tokens)
    choices = [
        format_byte_ranges({vocabulary[token][0] for token in allowed if vocabulary[token]}),
        *(text for text, token in vocabulary.special_tokens.items() if token in allowed),
        "the end" if table.is_accepting(state) else "",
    ]
    return " or ".join(filter(None, choices))


def _find_limiting_bound(
    subject: Subject, source: Input, data: bytes, failure: _MatchFailure
) -> tuple[str | None, bool]:
    """Find the option whose relaxation makes the table accept the longest prefix of `data`.

    Return the option's name, and whether relaxing it makes the table accept all of `data`. The name
    is "tokenizer" if a byte vocabulary gives the longest prefix, and None if no trial gets beyond
    `failure`.
    """
    narrowed_options = {narrowing.option for narrowing in subject.table.metadata.source.narrowings}
    trials = [
        (option, relax_options(source.options, option), subject.vocabulary)
        for option in RELAXED_VALUES
        if option in narrowed_options
    ]
    if subject.vocabulary is not BYTE_VOCABULARY:
        trials.insert(0, ("tokenizer", source.options, _make_byte_vocabulary(subject)))
    best_option, max_byte_count = None, failure.byte_count
    for option, options, vocabulary in trials:
        try:
            trial_failure = _feed_bytes(
                Subject.of_source(replace(source, options=options), vocabulary), data
            )
        except CompileError:
            continue
        if trial_failure is None:
            return option, True
        if trial_failure.byte_count > max_byte_count:
            best_option, max_byte_count = option, trial_failure.byte_count
    return best_option, False


def _make_byte_vocabulary(subject: Subject) -> Vocabulary:
    """Return a vocabulary of all single bytes and the special tokens that the table uses."""
    names = subject.table.metadata.source.special_tokens
    special_tokens = {name: token for token, name in enumerate(names, len(BYTE_VOCABULARY))}
    return Vocabulary(
        [*BYTE_VOCABULARY, *[None] * len(special_tokens)],
        BYTE_VOCABULARY.stop_tokens,
        special_tokens=special_tokens,
    )


def _describe_violation(source: Input, body_offset: int, body: str, offset: int) -> str | None:
    """Describe the schema violation in the JSON text `body` that is nearest to `offset`.

    `body_offset` is the start of `body` in the full text, and `offset` also refers to the full
    text. Return None if the validator finds no violation.
    """
    try:
        value = json.loads(body, parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        return f"the text is not JSON: {error}"
    preceding_pointers = [
        pointer
        for pointer, value_offset in compute_json_offsets(body).items()
        if body_offset + value_offset <= offset
    ]
    current_pointer = f"{preceding_pointers[-1] if preceding_pointers else ''}/"

    def get_proximity(failure: ValidationFailure) -> int:
        return len(failure.pointer) if current_pointer.startswith(f"{failure.pointer}/") else -1

    failure = max(find_validation_failures(source, value), key=get_proximity, default=None)
    return failure and f"at #{failure.pointer}, {failure.reason} ({failure.keyword})"


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _strip_delimiters(text: str, delimiters: Delimiters) -> tuple[int, str] | str:
    """Return the offset and text of the value between `delimiters`, or describe the missing one."""
    remainder = text
    if delimiters.free_until is not None:
        _, separator, remainder = text.partition(delimiters.free_until)
        if not separator:
            return f"the delimiter {delimiters.free_until!r}"
    if not remainder.startswith(delimiters.prefix):
        return f"the prefix {delimiters.prefix!r}"
    remainder = remainder.removeprefix(delimiters.prefix)
    if not remainder.endswith(delimiters.suffix):
        return f"the suffix {delimiters.suffix!r}"
    return len(text) - len(remainder), remainder.removesuffix(delimiters.suffix)
