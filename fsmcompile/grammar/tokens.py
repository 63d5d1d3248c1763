"""The semantics of a grammar's token terminals: `<think>`, `<[1000]>`, and their negations."""

from collections.abc import Sequence
from functools import cached_property

from fsmcompile.automata.dfa import FIRST_TOKEN
from fsmcompile.errors import CompileError
from fsmcompile.regex.charset import ALL_CODE_POINTS, Ranges, merge_ranges, subtract_ranges
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.tokens import Token, TokenResolver
from fsmcompile.regex.tree import (
    ANY,
    CharacterSet,
    Lookaround,
    Node,
    make_alternation,
    make_concatenation,
    make_word_tree,
)

# One token, or the first and the last of a range of ids.
TokenSetMember = Token | tuple[int, int]


class TokenSetBuilder:
    """Builds the syntax trees of sets of tokens."""

    def __init__(self, resolver: TokenResolver) -> None:
        self._resolver = resolver

    def build_set(self, members: Sequence[TokenSetMember]) -> Node:
        """Return the tree that matches one of `members`."""
        return make_alternation(
            [
                CharacterSet((self._get_symbol_range(member),))
                if isinstance(member, tuple)
                else make_word_tree(self._resolver.resolve_word(member))
                for member in members
            ]
        )

    def build_complement(self, members: Sequence[TokenSetMember]) -> CharacterSet:
        """Return the tree that matches one text token that is not in `members`."""
        if self._text_tokens is ALL_CODE_POINTS:  # There is no vocabulary.
            return CharacterSet(ALL_CODE_POINTS)
        return CharacterSet(
            subtract_ranges(self._text_tokens, merge_ranges(map(self._get_symbol_range, members)))
        )

    def build_excluding_text(
        self, members: Sequence[TokenSetMember], min_length: int
    ) -> Node | None:
        """Return the tree of `min_length` or more characters that contain no member's text.

        This replaces a repetition of `build_complement`, which could not split a character across
        two tokens. Returns None if one of `members` is a range or has no text.
        """
        texts = []
        for member in members:
            if isinstance(member, tuple) or not (text := self._resolver.get_text(member)):
                return None
            if not self._resolver.is_special(member):
                texts.append(make_word_tree(map(ord, text)))
        character = (
            make_concatenation(
                [Lookaround(make_alternation(texts), behind=False, negated=True), ANY]
            )
            if texts
            else ANY
        )
        return Repetition(character, min_length, None)

    @cached_property
    def _text_tokens(self) -> Ranges:
        return self._resolver.get_complement_ranges(())

    def _get_symbol_range(self, member: TokenSetMember) -> tuple[int, int]:
        ends = member if isinstance(member, tuple) else (member, member)
        first, last = map(self._resolver.resolve_id, ends)
        if last < first:
            raise CompileError(f"the token range {first}-{last} runs backwards")
        return FIRST_TOKEN + first, FIRST_TOKEN + last
