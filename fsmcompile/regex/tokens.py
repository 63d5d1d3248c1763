"""Resolves token terminals: the parts of a grammar or structural tag that match a token by id."""

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from fsmcompile.automata.dfa import FIRST_TOKEN, MAX_TOKENS
from fsmcompile.automata.words import Word, convert_to_word
from fsmcompile.errors import CompileError
from fsmcompile.regex.charset import ALL_CODE_POINTS, Ranges, merge_ranges
from fsmruntime.vocabulary import Vocabulary

Token = int | str  # a token's id, or its text


class TokenResolver:
    """Looks up tokens in a vocabulary. Without a vocabulary, a token's text matches as plain text.

    Attributes:
        used_special_tokens: the id of each special token that has been resolved, by name.
    """

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self.used_special_tokens: dict[str, int] = {}
        self._vocabulary = vocabulary
        self._special_ids = vocabulary.special_tokens if vocabulary else {}
        self._special_names = {token: name for name, token in self._special_ids.items()}
        self._special_first_chars = {name[:1] for name in self._special_ids}

    def resolve_word(self, token: Token) -> Word:
        """Return the symbols that match exactly `token`."""
        if isinstance(token, str) and self._vocabulary is None:
            return convert_to_word(token)
        token_id = self.resolve_id(token)
        if token_id in self._special_names:
            self.used_special_tokens[self._special_names[token_id]] = token_id
        return (FIRST_TOKEN + token_id,)

    def get_text(self, token: Token) -> str:
        """Return the text of `token`, or "" if it is unknown or is not valid UTF-8."""
        if self._vocabulary is None:
            return token if isinstance(token, str) else ""
        token_id = self.resolve_id(token)
        return self._special_names.get(token_id) or _decode_or_empty(self._vocabulary[token_id])

    def count_min_tokens(self, word: Word) -> int:
        """Return the minimum number of tokens for `word`, not counting a final ASCII character."""
        text = "".join(chr(symbol) for symbol in word if symbol < FIRST_TOKEN)
        if self._vocabulary is None:
            return len(text)
        token_ids, counts = (
            ChainMap(_index_tokens_by_text(self._vocabulary), dict(self._special_ids)),
            [0],
        )
        for end in range(1, len(text) + 1):
            candidates = (counts[start] + 1 for start in range(end) if text[start:end] in token_ids)
            counts.append(min(candidates, default=counts[-1] + 2))
        return min(counts[-2:]) if text[-1:].isascii() else counts[-1]

    def is_special(self, token: Token) -> bool:
        """Return whether `token` is a special token, which has no text bytes."""
        return self._vocabulary is not None and not self._vocabulary[self.resolve_id(token)]

    def resolve_literal(self, text: str) -> Word:
        """Return the symbols of `text`, in which the name of a special token matches that token."""
        if self._special_first_chars.isdisjoint(text):
            return convert_to_word(text)
        return convert_literal_to_word(text, self._special_ids, self.resolve_word)

    def get_complement_ranges(self, tokens: Iterable[Token]) -> Ranges:
        """Return the symbols of all text tokens that are valid UTF-8, except `tokens`."""
        if self._vocabulary is None:
            return ALL_CODE_POINTS
        allowed = _find_decodable_tokens(self._vocabulary).difference(map(self.resolve_id, tokens))
        return merge_ranges((FIRST_TOKEN + token, FIRST_TOKEN + token) for token in allowed)

    def resolve_id(self, token: Token) -> int:
        """Return the id of `token`. Raises `CompileError` if it is not in the vocabulary."""
        vocabulary = self._vocabulary
        if isinstance(token, int):
            if not 0 <= token < (len(vocabulary) if vocabulary else MAX_TOKENS):
                raise CompileError(f"token {token} is outside the vocabulary")
            return token
        assert vocabulary is not None
        token_id = (
            self._special_ids if token in self._special_ids else _index_tokens_by_text(vocabulary)
        ).get(token)
        if token_id is None:
            cause = f"{token!r} is not one token of {vocabulary.name or 'the vocabulary'}"
            raise CompileError(cause, remedy="match it as text")
        return token_id


def convert_literal_to_word(
    text: str, token_names: Collection[str], resolve_name: Callable[[str], Word]
) -> Word:
    """Return the symbols of `text`, replacing each of `token_names` by `resolve_name(name)`."""
    present_names = sorted(
        (name for name in token_names if name and name in text), key=len, reverse=True
    )
    parts = re.split(f"({'|'.join(map(re.escape, present_names)) or '(?!)'})", text)
    return sum(
        (
            (resolve_name if index % 2 else convert_to_word)(part)
            for index, part in enumerate(parts)
        ),
        (),
    )


def _decode_or_empty(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return ""


@lru_cache(maxsize=2)
def _index_tokens_by_text(vocabulary: Vocabulary) -> dict[str, int]:
    """Map each token text to its highest id. A tokenizer's added tokens have the highest ids."""
    return {text: token for token, text in enumerate(map(_decode_or_empty, vocabulary)) if text}


@lru_cache(maxsize=2)
def _find_decodable_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    return frozenset(token for token, data in enumerate(vocabulary) if _decode_or_empty(data))
