"""Drafts for speculative decoding, predicted from a table and the prompt without a draft model.

A draft is a concatenation of predicted byte strings, each of which the table must allow:

- text that the table forces, such as the remainder of a key;
- punctuation and whitespace, in the style of the output so far;
- the next key in the source's order, or the enum value that the prompt mentions;
- the remainder of a value that the model has begun to copy from the prompt.

Each prediction has a heuristic probability. The draft ends when the product of the probabilities
is too small to justify a longer forward pass. The model's tokenizer then encodes the text.
"""

import re
from codecs import getincrementaldecoder
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from fsmruntime.core.layout import DEAD, FINISHED
from fsmruntime.decoding.json_format import JsonFormatTracker
from fsmruntime.decoding.lookahead import Encode, check_draft
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary

# The heuristic probabilities of predictions.
_CERTAIN, _LIKELY, _EVEN, _UNLIKELY = 1.0, 0.9, 0.5, 0.25

_MAX_ENUMERATED_BYTES: Final = 24  # A state that allows more bytes than this is in free text.
_SHORT_VALUE_BYTES: Final = 24  # A longer string that is not in the prompt is treated as prose.
_REPEAT_MATCH_BYTES: Final = 16  # The match length after which prose is predicted to repeat.
_MAX_PROMPT_MATCHES: Final = 64  # The number of occurrences of a prefix tried in the prompt.
_KEY_SEARCH_BYTES: Final = 256  # The length of the output's suffix searched for the last key.
_BYTES_PER_TOKEN: Final = 6  # The number of bytes predicted for each token of `max_tokens`.

_KEY: Final = re.compile(rb'"([^"]*)"\s*:')
_WORD_SUFFIX: Final = re.compile(rb"(?:[\w\x80-\xff]|[-.:@/_'](?=\w))+")
_NUMBER_SUFFIX: Final = re.compile(rb"(?:\d|\.(?=\d))+")
_NEXT_WORD: Final = re.compile(rb" [\w\x80-\xff]+")

# A continuation and its probability.
Prediction = tuple[bytes, float]


class _DraftState(NamedTuple):
    """An output prefix `text`, with the table state and the JSON format after it."""

    state: int
    tracker: JsonFormatTracker
    text: bytes


class Drafter:
    """Proposes drafts for the outputs of one prompt. A draft never changes what is generated.

    Args:
        encode: the tokenizer's encoding function. It must not add special tokens.
        prompt: the prompt's tokens, from which the model often copies values.
        max_tokens: the maximum length of a draft.
        min_chance: a draft ends before a token whose estimated acceptance probability is lower.
            Increase it if each additional token makes a forward pass much slower.

    Raises:
        VocabularyError: `table` was built for a different vocabulary.
    """

    def __init__(
        self,
        table: Table,
        vocabulary: Vocabulary,
        encode: Encode,
        prompt: Sequence[int] = (),
        *,
        max_tokens: int = 24,
        min_chance: float = 0.2,
    ) -> None:
        table.check_vocabulary(vocabulary)
        self._table, self._vocabulary, self._encode = table, vocabulary, encode
        self._max_tokens, self._min_chance = max_tokens, min_chance
        self._prompt = vocabulary.decode(token for token in prompt if 0 <= token < len(vocabulary))
        self._lower_prompt = self._prompt.lower()
        self._source = table.metadata.source.text.encode(errors="replace")
        # The ids of the single-byte tokens, and their bytes.
        self._byte_tokens = np.flatnonzero(np.diff(vocabulary.offsets) == 1)
        self._byte_values = vocabulary.data[vocabulary.offsets[self._byte_tokens]]
        self._token_by_byte = dict(
            zip(self._byte_values.tolist(), self._byte_tokens.tolist(), strict=True)
        )
        self._row = np.empty(max(table.bitmask_words, -(-len(vocabulary) // 32)), np.int32)
        self._empty_prefix = _DraftState(table.start, JsonFormatTracker(), b"")
        self._tokens, self._prefix = list[int](), self._empty_prefix  # from the last call
        self._draft: list[int] = []
        self._miss_count = 0  # Each consecutive rejected draft halves the next probability.

    def propose(self, tokens: Sequence[int], budget: int | None = None) -> list[int]:
        """Return tokens that are likely to follow the generated `tokens`, and that the masks allow.

        `budget` is the number of tokens that may still be generated, including the stop token.
        """
        if self._draft and len(tokens) > len(self._tokens):
            was_rejected = tokens[len(self._tokens)] != self._draft[0]
            self._miss_count = self._miss_count + 1 if was_rejected else 0
        elif self._miss_count:
            self._miss_count -= 1
        prefix = self._consume_tokens(list(tokens))
        if prefix.state <= FINISHED:
            return []
        start, draft_probability = prefix, _EVEN**self._miss_count
        while len(prefix.text) - len(start.text) < _BYTES_PER_TOKEN * self._max_tokens:
            allowed = (
                prediction
                for prediction in self._predict_continuations(prefix)
                if self._advance_bytes(prefix.state, prediction[0]) != DEAD
            )
            text, probability = next(allowed, (b"", 0))
            draft_probability *= probability
            if not text or draft_probability < self._min_chance:
                break
            prefix = self._append_text(prefix, text, self._advance_bytes(prefix.state, text))
        draft = self._tokenize_draft(prefix.text[len(start.text) :])[: self._max_tokens]
        self._draft = draft[: check_draft(self._table, start.state, draft, budget=budget)]
        return self._draft.copy()

    def _consume_tokens(self, tokens: list[int]) -> _DraftState:
        """Return the draft state after `tokens`, resuming from the last call if they extend it."""
        if tokens[: len(self._tokens)] != self._tokens:
            self._tokens, self._prefix = [], self._empty_prefix
        for token in tokens[len(self._tokens) :]:
            state = self._table.advance(self._prefix.state, token)
            text = self._vocabulary[token] if state > FINISHED else b""
            self._prefix = self._append_text(self._prefix, text, state)
        self._tokens = tokens
        return self._prefix

    def _append_text(self, prefix: _DraftState, text: bytes, state: int) -> _DraftState:
        """Return `prefix` extended by `text`, after which the table is in `state`.

        A bracket in free text does not open a container. Such a bracket is recognized because the
        table allows "~" after it, which JSON does not.
        """
        tracker = prefix.tracker
        for index in range(len(text)):
            byte = text[index : index + 1]
            if tracker.containers or (
                byte in b"{["
                and self._advance_bytes(prefix.state, text[: index + 1] + b"~") == DEAD
            ):
                tracker = tracker.consume_byte(byte)
        return _DraftState(state, tracker, prefix.text + text)

    def _advance_bytes(self, state: int, text: bytes) -> int:
        """Return the state after `text`, advancing from `state` by single-byte tokens."""
        for byte in text:
            state = self._table.advance(state, self._token_by_byte.get(byte, -1))
        return state

    def _compute_allowed_bytes(self, state: int) -> bytes:
        """Return the bytes that `state` allows, in ascending order.

        A backslash is omitted unless it is the only one, since an escape re-encodes a character.
        """
        self._table.fill_bitmask(state, self._row)
        is_allowed = self._row[self._byte_tokens >> 5] >> (self._byte_tokens & 31) & 1
        allowed_bytes = np.unique(self._byte_values[is_allowed != 0]).tobytes()
        return allowed_bytes.replace(b"\\", b"") or allowed_bytes

    def _find_forced_bytes(self, state: int) -> bytes:
        """Return the bytes that `state` forces, up to and including a quote."""
        text = b""
        while len(text) < _SHORT_VALUE_BYTES and not text.endswith(b'"'):
            allowed_bytes = self._compute_allowed_bytes(state)
            if len(allowed_bytes) != 1 or self._table.is_accepting(state):
                break
            text, state = text + allowed_bytes, self._advance_bytes(state, allowed_bytes)
        return text

    def _predict_continuations(self, prefix: _DraftState) -> Iterator[Prediction]:
        """Yield continuations of `prefix`, best first. The caller checks them against the table."""
        tracker, allowed_bytes = prefix.tracker, self._compute_allowed_bytes(prefix.state)
        if not allowed_bytes:  # The output has ended, even if a bracket or a quote is open.
            return
        if forced := self._find_forced_bytes(prefix.state):
            yield forced, _CERTAIN
        if not tracker.containers:
            if len(allowed_bytes) <= _MAX_ENUMERATED_BYTES:
                yield from ((b"{", _LIKELY), (b"[", _LIKELY))
            yield from self._predict_repetition(prefix.text)
        elif not tracker.in_string:
            yield from self._predict_outside_string(prefix)
        elif len(allowed_bytes) <= _MAX_ENUMERATED_BYTES:
            yield from self._predict_enumerated_string(prefix, allowed_bytes)
        else:
            yield from self._predict_free_string(tracker.scalar_text)
            yield from self._predict_repetition(prefix.text)

    def _predict_outside_string(self, prefix: _DraftState) -> Iterator[Prediction]:
        """Yield whitespace, punctuation, the start of a value, or the remainder of a number."""
        tracker = prefix.tracker
        if tracker.expects_value:
            if whitespace := tracker.predict_whitespace():
                yield whitespace, _CERTAIN
            yield from ((b'"', _CERTAIN), (b"{", _CERTAIN), (b"[", _CERTAIN), (b"true", _EVEN))
            return
        if digits := _NUMBER_SUFFIX.match(
            next(self._find_prompt_continuations(tracker.scalar_text), b"")
        ):
            yield digits[0], _LIKELY
        must_continue = self._advance_bytes(prefix.state, tracker.predict_closing()) == DEAD
        yield b":", _CERTAIN
        if not tracker.whitespace:
            yield b",", _LIKELY if must_continue else _EVEN
        yield tracker.predict_closing(), _LIKELY

    def _predict_enumerated_string(
        self, prefix: _DraftState, allowed_bytes: bytes
    ) -> Iterator[Prediction]:
        """Yield continuations of a key or a value for which the table allows few alternatives."""
        partial, candidates = prefix.tracker.scalar_text, [bytes([byte]) for byte in allowed_bytes]
        candidates = [
            text
            if text == b'"'
            else text + self._find_forced_bytes(self._advance_bytes(prefix.state, text))
            for text in candidates
        ]
        if prefix.tracker.is_key:
            previous_keys = _KEY.findall(prefix.text[-_KEY_SEARCH_BYTES:])
            start = self._source.find(b'"' + previous_keys[-1]) if previous_keys else 0
            yield (
                min(candidates, key=lambda text: self._rank_as_key(partial + text, start)),
                _LIKELY,
            )
            return
        for continuation in self._find_prompt_continuations(partial):
            if word_suffix := _WORD_SUFFIX.match(continuation):
                yield word_suffix[0], _LIKELY
        prompt_offsets = {
            text: self._lower_prompt.rfind((partial + text).rstrip(b'"').lower())
            for text in candidates
        }
        best = max(candidates, key=prompt_offsets.__getitem__)
        if partial or len(best) > 1:
            yield best, _UNLIKELY if prompt_offsets[best] < 0 else _LIKELY if partial else _EVEN

    def _rank_as_key(self, text: bytes, start: int) -> tuple[bool, int]:
        """Return a sort key: the offset of the key `text` in the source, searching from `start`.

        Keys are usually generated in the source's order. A key that is not found sorts last.
        """
        offset = self._source.find(b'"' + text.rstrip(b'"'), max(start, 0))
        return offset < 0, offset

    def _predict_free_string(self, partial: bytes) -> Iterator[Prediction]:
        """Yield a continuation of the free string `partial`, which often copies the prompt."""
        continuation = next(self._find_prompt_continuations(partial), None)
        if continuation is None:
            if 0 < len(partial) < _SHORT_VALUE_BYTES:
                yield b'"', _UNLIKELY
        elif word_suffix := _WORD_SUFFIX.match(continuation):
            yield word_suffix[0], _LIKELY
        elif not (next_word := _NEXT_WORD.match(continuation)):
            yield b'"', _LIKELY
        elif next_word[0].istitle() or len(partial) >= _SHORT_VALUE_BYTES:  # a name, or a quotation
            yield next_word[0], _LIKELY
        else:
            yield b'"', _EVEN

    def _find_prompt_continuations(self, partial: bytes) -> Iterator[bytes]:
        """Yield the text after each occurrence of `partial` at the start of a word of the prompt.

        Case-sensitive matches come before case-insensitive ones, and later before earlier ones.
        """
        for prompt, pattern in ((self._prompt, partial), (self._lower_prompt, partial.lower())):
            end = len(prompt)
            for _ in range(_MAX_PROMPT_MATCHES if partial else 0):
                if (offset := prompt.rfind(pattern, 0, end)) < 0:
                    break
                end = offset + len(partial) - 1
                if not prompt[offset - 1 : offset].isalnum():
                    yield self._prompt[end + 1 : end + 1 + _SHORT_VALUE_BYTES]

    def _predict_repetition(self, text: bytes) -> Iterator[Prediction]:
        """Yield the word that followed the previous occurrence of the suffix of `text`."""
        if len(text) >= _REPEAT_MATCH_BYTES:
            history = self._prompt + text
            offset = history.rfind(text[-_REPEAT_MATCH_BYTES:], 0, -1)
            if offset >= 0 and (
                next_word := re.match(rb'[^"\w]?\w*', history[offset + _REPEAT_MATCH_BYTES :])
            ):
                yield next_word[0], _EVEN

    def _tokenize_draft(self, text: bytes) -> list[int]:
        """Return the tokens of the complete characters of `text`, or [] if it cannot be encoded.

        Some tokenizers prepend a space to their input, so a NUL character is prepended here, and
        its tokens are dropped.
        """
        decoded = getincrementaldecoder("utf-8")("ignore").decode(text)
        tokens, byte_count = (
            list(self._encode("\0" + decoded)) if decoded else [],
            len(decoded.encode()),
        )
        if max(tokens, default=0) >= len(self._vocabulary):  # The model has no logit for it.
            return []
        suffix_lengths = np.cumsum([len(self._vocabulary[token]) for token in reversed(tokens)])
        return (
            tokens[len(tokens) - int(np.searchsorted(suffix_lengths, byte_count)) - 1 :]
            if byte_count in suffix_lengths
            else []
        )
