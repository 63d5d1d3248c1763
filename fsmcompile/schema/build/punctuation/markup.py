"""Whitespace and tags in a markup style.

The tags that may follow a whitespace state share prefixes, and some begin with whitespace. They are
therefore collected for each state, and determinized together with its whitespace in
`build_fragment`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.encoding import Encoding, encode_dfa
from fsmcompile.automata.words import Word, append_words, convert_to_word
from fsmcompile.errors import UnsupportedError
from fsmcompile.fragments.fragment import (
    ACCEPTING,
    COUNT_LIMIT,
    INCREMENT_COUNTER,
    INSIDE_MEMBER,
    KEEP_COUNTER,
    STATE_WIDTH,
    Edge,
    Fragment,
    FragmentBuilder,
    relocate_edges,
)
from fsmcompile.options import Options
from fsmcompile.regex import Dialect, compile_pattern
from fsmcompile.work import cache_with_work

_WHITESPACE_PATTERNS = {"printed": r"( |\r?\n[ \t]*)?", "any": r"[ \t\r\n]*"}
_WHITESPACE_BYTES = frozenset(b" \t\r\n")


@dataclass
class _TagContinuation:
    """What follows whitespace and a tag: a `target` state, or else `edges` to read."""

    target: int | None = None
    edges: list[Edge] = field(default_factory=list)
    accepts: bool = False


class MarkupBuilder(FragmentBuilder):
    """The counterpart of `BracketBuilder`. It allows whitespace only if `is_spaced`."""

    def __init__(self, options: Options, is_spaced: bool) -> None:
        super().__init__()
        self._options = options
        self._pattern = (
            _WHITESPACE_PATTERNS[options.whitespace] if is_spaced and options.max_whitespace else ""
        )
        self._continuations: dict[int, dict[Word, _TagContinuation]] = {}
        self._consumed_prefixes: dict[int, str] = {}
        self._patterns: dict[int, str] = {}

    def add_whitespace_state(
        self, search_hint: int = 0, prefix: str = "", is_spaced: bool = True
    ) -> int:
        """Add a state before whitespace and a tag. `prefix` is the part of the tag already read."""
        state = self.add_state()
        self.set_search_hint(state, search_hint)
        self._continuations[state], self._consumed_prefixes[state] = {}, prefix
        self._patterns[state] = self._pattern if is_spaced and not prefix else ""
        return state

    def add_delimiter(self, state: int, word: Word, target: int) -> None:
        """Add the tag `word` from `state` to `target`. An empty `word` is the end of the output."""
        if word:
            self._get_continuation(state, word).target = target
        else:
            self._get_continuation(state, word).accepts = True

    def add_prefixed_edges(self, state: int, word: Word, edges: Iterable[Edge]) -> None:
        self._get_continuation(state, word).edges += edges

    def splice_fragment(self, source: int, fragment: Fragment, exits: Iterable[int]) -> None:
        base = self.add_call(fragment, exits := tuple(exits))
        self.add_prefixed_edges(
            source, (), relocate_edges(fragment.get_edges(fragment.start), base, exits)
        )

    def _get_continuation(self, state: int, word: Word) -> _TagContinuation:
        prefix = self._consumed_prefixes[state]
        assert word[: len(prefix)] == convert_to_word(prefix)
        return self._continuations[state].setdefault(word[len(prefix) :], _TagContinuation())

    def build_fragment(self, start: int) -> Fragment:
        for state, continuations in self._continuations.items():
            whitespace_counts = (
                sum(symbol <= ord(" ") for symbol in word) for word in continuations
            )
            limit = max([self._options.max_whitespace, *whitespace_counts])
            dfa = _build_tag_dfa(
                self._patterns[state], tuple(continuations), self._options.max_states
            )
            self._add_tag_states(
                state, dfa, [_TagContinuation(), _TagContinuation(), *continuations.values()], limit
            )
        return super().build_fragment(start)

    def _add_tag_states(
        self, start: int, dfa: Dfa, by_label: list[_TagContinuation], limit: int
    ) -> None:
        """Copy `dfa` into the fragment, beginning at the whitespace state `start`.

        `start` is a separate copy of the DFA's initial state, so its counter is always 0.
        """
        edge_offsets, edges = dfa.edge_offsets.tolist(), dfa.edges.tolist()
        continuations = [by_label[label] for label in dfa.labels.tolist()]
        entered = sorted(
            {successor for _, _, successor in edges if continuations[successor].target is None}
        )
        addresses = {state: self.add_state() for state in entered}
        for state, address in [(0, start), *addresses.items()]:
            self._states[address * STATE_WIDTH + COUNT_LIMIT] = limit
            self._states[address * STATE_WIDTH + ACCEPTING] = continuations[state].accepts
            if address != start:
                self.set_search_hint(address, INSIDE_MEMBER)
            self.add_edges(address, continuations[state].edges)
            for low, high, successor in edges[edge_offsets[state] : edge_offsets[state + 1]]:
                if (target := continuations[successor].target) is None:
                    action = KEEP_COUNTER | INCREMENT_COUNTER if low in _WHITESPACE_BYTES else 0
                    self.add_edges(address, [(low, high, addresses[successor], action)])
                elif edge_offsets[successor] == edge_offsets[successor + 1]:
                    self.add_edges(address, [(low, high, target, 0)])
                else:
                    raise UnsupportedError(
                        "the end of the arguments is ambiguous: the text after them may also "
                        "begin another argument",
                        remedy="end the arguments with a closing tag",
                    )


@cache_with_work(maxsize=256)
def _build_tag_dfa(pattern: str, words: tuple[Word, ...], max_states: int) -> Dfa:
    whitespace_dfa = compile_pattern(pattern, Dialect.PYTHON, max_states).dfa
    return encode_dfa(append_words(whitespace_dfa, words, max_states), Encoding.UTF8, max_states)[0]
