"""Reasoning markers, and the table that constrains a model's reasoning before its answer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

import fsmcompile
from fsmruntime import Table, Vocabulary
from fsmruntime.core.layout import NEVER_TEXT, STOP
from fsmruntime.core.sharing import SharedClassMap
from fsmruntime.wrapping import WRAPPED
from fsmserve.sources import RequestSource


class ReasoningMarkers(NamedTuple):
    """The token sequences by which a server's parser separates reasoning from the answer.

    Attributes:
        start: the marker that the output must begin with, or () if there is none.
        end: the marker that ends the reasoning.
        forbidden: other tokens at which the parser would end the reasoning, such as the start of
            a tool call. The reasoning may not contain them.
    """

    start: tuple[int, ...]
    end: tuple[int, ...]
    forbidden: tuple[int, ...] = ()

    def is_reasoning_open(self, prompt: Sequence[int]) -> bool:
        """Return whether the last marker in `prompt` is the start marker."""
        tokens = np.asarray(prompt, np.int64)
        return _find_last_index(self.start, tokens) > _find_last_index(self.end, tokens)

    def adjust_for_prompt(self, prompt: Sequence[int], vocabulary: Vocabulary) -> Self:
        """Return the markers for the output after `prompt`, without `start` if the prompt has it.

        A start marker of several text tokens is always dropped. It has many tokenizations, so the
        prompt may contain it even if this token sequence does not occur.
        """
        is_text = len(self.start) > 1 and vocabulary[self.start[0]]
        return self._replace(start=()) if is_text or self.is_reasoning_open(prompt) else self

    @property
    def single_token_markers(self) -> list[int]:
        """The token ids of the markers that consist of one token."""
        markers = self.start, self.end
        return [*self.forbidden, *(marker[0] for marker in markers if len(marker) == 1)]

    @property
    def source(self) -> RequestSource:
        return RequestSource("reasoning", json.dumps(self))


def encode_marker(text: str | None, tokenizer: Any, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Return the tokens of the marker `text`, or () if there is no marker.

    Special tokens are looked up by name, because Mistral's tokenizers never encode text as one.
    """
    if text and text in vocabulary.special_tokens:
        return (vocabulary.special_tokens[text],)
    return tuple(tokenizer.encode(text, add_special_tokens=False)) if text else ()


def compile_reasoning(text: str, vocabulary: Vocabulary) -> Table:
    """Compile the reasoning table for `text`, the JSON in `ReasoningMarkers.source`.

    A single-token marker is treated as a special token, even if it is text to the tokenizer. Some
    parsers search for its id and others for its text, and both then find the same position.
    """
    markers = ReasoningMarkers(*map(tuple, json.loads(text)))
    special_names = {token: name for name, token in vocabulary.special_tokens.items()}

    def decode_tokens(tokens: Sequence[int]) -> str:
        return b"".join(
            vocabulary[token] or special_names[token].encode() for token in tokens
        ).decode()

    special_tokens = {
        **vocabulary.special_tokens,
        **{decode_tokens([token]): token for token in markers.single_token_markers},
    }
    free_text = fsmcompile.wrap(
        fsmcompile.choice_automaton([""]),
        free_until=decode_tokens(markers.end),
        special_tokens=special_tokens,
    )
    automaton = fsmcompile.wrap(
        free_text, prefix=decode_tokens(markers.start), special_tokens=special_tokens
    )
    table = automaton.table(
        Vocabulary(list(vocabulary), vocabulary.stop_tokens, special_tokens=special_tokens)
    )
    table.metadata = replace(table.metadata, fingerprint=vocabulary.fingerprint)
    return table


def exclude_marker_tokens(table: Table, markers: ReasoningMarkers) -> Table:
    """Return the answer's `table` without the marker tokens that it allows as ordinary text.

    A parser would split the answer at a marker, even inside a JSON string. A marker is removed only
    if its class has other tokens. Those have the same transitions, so distances remain valid.
    """
    arrays, candidates = table.arrays, markers.single_token_markers
    classes = arrays.token_class
    candidates = [token for token in candidates if token < len(classes) and classes[token] > STOP]
    other_classes = np.delete(classes, candidates)
    tokens = [token for token in candidates if classes[token] in other_classes]
    # A wrapped table may include its own reasoning, with these markers.
    if not tokens or table.metadata.source.kind == WRAPPED:
        return table
    shared_classes = arrays.shared_map.classes.copy()
    shared_classes[tokens] = NEVER_TEXT
    overrides = arrays.class_overrides[~np.isin(arrays.class_overrides[:, 0], tokens)]
    arrays = arrays._replace(
        shared_map=SharedClassMap.from_classes(shared_classes), class_overrides=overrides
    )
    return Table(arrays, table.start, table.metadata)


def _find_last_index(marker: Sequence[int], tokens: np.ndarray) -> int:
    """Return the index of the last occurrence of `marker` in `tokens`, or -1."""
    if not 0 < len(marker) <= len(tokens):
        return -1
    windows = np.lib.stride_tricks.sliding_window_view(tokens, len(marker))
    return int(np.flatnonzero((windows == marker).all(1)).max(initial=-1))
