"""The results of `generate`.

A result is computed by replaying the output's tokens through its table. So it describes the
returned text, regardless of the search method and of any stopping criterion.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

from fsmruntime.core.layout import DEAD
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary
from fsmruntime.wrapping import Wrapping


@dataclass(frozen=True)
class Step:
    """One generated token, and the model's unconstrained choice at the same position.

    Attributes:
        token: the token that was generated.
        first_choice: the token with the highest score before masking.
        overridden: whether the mask forbade `first_choice`.
        allowed_probability: the model's total probability of the tokens that the mask allowed.
    """

    token: int
    first_choice: int
    overridden: bool
    allowed_probability: float


@dataclass(frozen=True)
class Generation:
    """One generated output.

    Attributes:
        text: the tokens' bytes, joined and decoded. It includes the text of each special token that
            the table reads, such as a delimiter.
        tokens: the generated tokens, without the stop token and padding.
        complete: whether the output was not truncated, and the table, if any, accepts its text.
        closed_early: whether `on_token_limit="complete"` changed the output, which is then valid
            but differs from what the model would have generated without the limit.
        dead: whether `tokens` contains a forbidden token, as when there are more beams than valid
            outputs.
        trace: with `trace=True`, a step for each token and one for the stop token.
        reasoning: the free text before the table's delimiter, such as `</think>`, if it has one.
        answer: the text without the reasoning and the delimiters.
    """

    text: str
    tokens: tuple[int, ...]
    complete: bool
    closed_early: bool
    dead: bool
    trace: tuple[Step, ...] = ()
    reasoning: str = ""
    answer: str = ""
    parse: InitVar[Callable[[str], Any]] = str

    def __post_init__(self, parse: Callable[[str], Any]) -> None:
        vars(self)["_parse"] = parse

    @cached_property
    def value(self) -> Any:
        """The answer as an instance of the Python type, as parsed JSON, or else as text.

        Raises:
            ValueError: the output is not complete, or a validator of the Python type rejects it.
        """
        if not self.complete:
            raise ValueError(
                f"the output was cut short, so it has no value: {self.text!r}; if it reached "
                'max_new_tokens, increase that limit or pass on_token_limit="complete"'
            )
        return vars(self)["_parse"](self.answer)


class OutputEnding(NamedTuple):
    """How an output ended, which cannot be derived from its tokens.

    Attributes:
        is_cut_off: whether a limit ended the output before a stop token. The text may still be
            valid, as the first digits of a number are.
        closed_early: see `Generation`.
    """

    is_cut_off: bool
    closed_early: bool


def build_generation(
    tokens: tuple[int, ...],
    ending: OutputEnding,
    table: Table | None,
    vocabulary: Vocabulary,
    trace: tuple[Step, ...],
    python_type: object | None,
) -> Generation:
    """Return the `Generation` of `tokens`, which exclude the stop token.

    `python_type`, unless it is None, is the type as which `Generation.value` parses the answer.
    """
    text = decode_tokens(tokens, table, vocabulary)
    if table is None:
        return Generation(text, tokens, not ending.is_cut_off, False, False, trace, answer=text)
    state = reduce(table.advance, tokens, table.start)
    reasoning, answer, kind = _split_reasoning(text, table)
    parse: Callable[[str], Any] = json.loads if kind == "json_schema" else str
    if python_type is not None:
        parse = partial(_parse_as_type, python_type)
    status_flags = (
        table.is_accepting(state) and not ending.is_cut_off,
        ending.closed_early,
        state == DEAD,
    )
    return Generation(text, tokens, *status_flags, trace, reasoning, answer, parse)


def decode_tokens(tokens: Sequence[int], table: Table | None, vocabulary: Vocabulary) -> str:
    """Return the text of `tokens`, including that of the special tokens that `table` reads."""
    special_tokens = table.metadata.source.special_tokens if table else {}
    marker_bytes = {token: marker.encode() for marker, token in special_tokens.items()}
    pieces = (
        marker_bytes.get(token) or vocabulary[token] for token in tokens if token < len(vocabulary)
    )
    return b"".join(pieces).decode(errors="replace")


def _split_reasoning(text: str, table: Table) -> tuple[str, str, str]:
    """Return the free text in `text`, its innermost body, and the source kind of that body."""
    reasoning, source = "", table.metadata.source
    while wrapping := Wrapping.of(source):
        if wrapping.free_until is not None:
            free_text, _, text = text.partition(wrapping.free_until)
            reasoning += free_text
        text = text.removeprefix(wrapping.prefix).removesuffix(wrapping.suffix)
        source = replace(source, kind=wrapping.body_kind, text=wrapping.body_text)
    return reasoning, text, source.kind


def _parse_as_type(python_type: Any, text: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(python_type).validate_json(text)
