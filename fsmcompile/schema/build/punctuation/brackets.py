"""Whitespace in JSON and other bracketed styles. The state's counter bounds its length.

By default, whitespace is what JSON serializers emit: nothing, one space, or one line break followed
by indentation. A line break never precedes a comma or a colon.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from fsmcompile.automata.words import Word
from fsmcompile.fragments.fragment import (
    INCREMENT_COUNTER,
    INSIDE_MEMBER,
    KEEP_COUNTER,
    NO_STATE,
    Edge,
    FragmentBuilder,
    Lexeme,
)
from fsmcompile.options import Options

_INDENTATION, _ALL_WHITESPACE = b"\t ", b"\t\n\r "
_SEPARATORS = b",:"
_EXIT_EDGES = [value for byte in b'{}[]:,"-0123456789tfn' for value in (byte, byte, NO_STATE, 0)]


def _make_whitespace_edges(whitespace: bytes, target: int) -> list[int]:
    """Return flattened edges to `target` that each read and count one byte of `whitespace`."""
    flat_edges: list[int] = []
    for byte in whitespace:
        flat_edges += byte, byte, target, KEEP_COUNTER | INCREMENT_COUNTER
    return flat_edges


@cache
def _build_whitespace_lexeme(whitespace: bytes, limit: int) -> Lexeme:
    edges = np.array(_make_whitespace_edges(whitespace, 0) + _EXIT_EDGES, np.int32).reshape(-1, 4)
    return Lexeme(np.array([0, len(edges)], np.int32), edges, limit)


class BracketBuilder(FragmentBuilder):
    """A fragment builder with whitespace states, which read optional whitespace before an edge."""

    def __init__(self, options: Options) -> None:
        self._limit, self._is_printed = options.max_whitespace, options.whitespace == "printed"
        self._loop_bytes = _INDENTATION if self._is_printed else _ALL_WHITESPACE
        super().__init__(
            _build_whitespace_lexeme(self._loop_bytes, self._limit) if self._limit else None
        )
        # For each whitespace state, the states inside its whitespace at which a JSON token may
        # start.
        self._inner_states: dict[int, list[int]] = {}
        self._hinted_states: set[int] = set()

    def add_whitespace_state(self, search_hint: int = 0) -> int:
        """Add and return a state from which optional whitespace is read."""
        state = self.add_state(self._limit, search_hint=search_hint)
        inner_hint = INSIDE_MEMBER if search_hint else 0
        if self._limit:
            is_printed = self._is_printed
            inner_state = (
                self.add_state(self._limit, search_hint=inner_hint)
                if is_printed
                else self._add_loop_state(inner_hint)
            )
            self._edges[state] += _make_whitespace_edges(
                b" " if is_printed else _ALL_WHITESPACE, inner_state
            )
            self._inner_states[state] = [inner_state]
            if search_hint:
                self._hinted_states.add(state)
        return state

    def add_initial_whitespace_state(self) -> int:
        """Add the whitespace state before the top-level value, which also allows a blank line."""
        state = self.add_whitespace_state()
        if self._limit and self._is_printed:
            indented, after_line_break = self._add_loop_state(), self.add_state(self._limit)
            self._add_line_break(state, after_line_break)
            self._add_line_break(after_line_break, indented)
            self._edges[after_line_break] += _make_whitespace_edges(_INDENTATION, indented)
            self._inner_states[state] += after_line_break, indented
        return state

    def add_delimiter(self, state: int, word: Word, target: int) -> None:
        """Add a path that reads `word` after the whitespace of `state`, and leads to `target`."""
        self.add_path(state, word, target)

    def add_prefixed_edges(self, state: int, word: Word, edges: Iterable[Edge]) -> None:
        """Add `edges` after the whitespace of `state`. `word` must be empty in these styles."""
        assert not word
        self.add_edges(state, edges)

    def _extend_edges(self, source: int, flat_edges: Sequence[int]) -> None:
        self._edges[source] += flat_edges
        if not flat_edges or (inner_states := self._inner_states.get(source)) is None:
            return
        if flat_edges[0] in _SEPARATORS:
            inner_states = inner_states[:1]
        elif self._is_printed and len(inner_states) == 1:
            search_hint = INSIDE_MEMBER if source in self._hinted_states else 0
            inner_states.append(self._add_loop_state(search_hint))
            self._add_line_break(source, inner_states[1], search_hint)
        for inner_state in inner_states:
            self._edges[inner_state] += flat_edges

    def _add_loop_state(self, search_hint: int = 0) -> int:
        state = self.add_state(self._limit, lexeme_state=0, search_hint=search_hint)
        self._edges[state] += _make_whitespace_edges(self._loop_bytes, state)
        return state

    def _add_line_break(self, source: int, target: int, search_hint: int = 0) -> None:
        after_carriage_return = self.add_state(self._limit, search_hint=search_hint)
        line_feed = _make_whitespace_edges(b"\n", target)
        self._edges[source] += line_feed + _make_whitespace_edges(b"\r", after_carriage_return)
        self._edges[after_carriage_return] += line_feed
