"""DFAs for regular languages that are specified as data: strings, or an interegular FSM."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from fsmcompile.automata.dfa import Dfa, Int32Array
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.worklist import build_dfa
from fsmcompile.errors import UnsupportedError
from fsmcompile.regex.charset import complement_ranges, merge_ranges
from fsmcompile.work import charge_work

_STRING_WORK, _CHARACTER_WORK = 1500, 400


def build_choice_dfa(strings: Iterable[str]) -> Dfa:
    """Return the minimal DFA, with labels 0 and 1, that accepts exactly `strings`."""
    distinct = set(strings)
    charge_work(_STRING_WORK * len(distinct) + _CHARACTER_WORK * sum(map(len, distinct)))
    sorted_strings = sorted(distinct)
    # Build a trie. Each string adds the states after its common prefix with the previous string.
    parents: list[int] = []
    suffixes, accepting, path, previous = [], [], [0], ""
    for string in sorted_strings:
        prefix_length = 0
        while prefix_length < len(previous) and previous[prefix_length] == string[prefix_length]:
            prefix_length += 1
        first_new_state = len(parents) + 1
        path[prefix_length + 1 :] = range(
            first_new_state, first_new_state + len(string) - prefix_length
        )
        parents += path[prefix_length:-1]
        suffixes.append(string[prefix_length:])
        accepting.append(path[-1])
        previous = string
    symbols = np.frombuffer("".join(suffixes).encode("utf-32-le", "surrogatepass"), np.int32)
    edges: Int32Array = np.column_stack(
        (symbols, symbols, np.arange(1, len(symbols) + 1, dtype=np.int32))
    )
    labels = np.zeros(len(edges) + 1, np.int32)
    labels[accepting] = 1
    return minimize_dfa(Dfa.from_edges(np.array(parents, np.int32), edges, labels))


class Fsm(Protocol):
    """The attributes of `interegular.FSM` that define its language."""

    @property
    def alphabet(self) -> Mapping[Any, Any]: ...
    @property
    def initial(self) -> Hashable: ...
    @property
    def finals(self) -> frozenset[Any]: ...
    @property
    def map(self) -> Mapping[Any, Mapping[Any, Hashable]]: ...


def convert_fsm(fsm: Fsm) -> Dfa:
    """Return the minimal DFA, with labels 0 and 1, of the interegular FSM `fsm`."""
    character_keys = {
        symbol: key for symbol, key in fsm.alphabet.items() if isinstance(symbol, str)
    }
    key_spans: dict[Hashable, list[tuple[int, int]]] = {}
    for symbol, key in character_keys.items():
        if len(symbol) != 1:
            raise UnsupportedError(f"the FSM's symbol {symbol!r} is not a single character")
        key_spans.setdefault(key, []).append((ord(symbol), ord(symbol)))
    for symbol, key in fsm.alphabet.items():
        if not isinstance(symbol, str):  # interegular's `anything_else`.
            key_spans.setdefault(key, []).extend(
                complement_ranges(merge_ranges((ord(char), ord(char)) for char in character_keys))
            )
    ranges = {key: merge_ranges(spans) for key, spans in key_spans.items()}

    def get_edges(state: Hashable) -> Iterator[tuple[int, int, Hashable]]:
        for key, target in fsm.map.get(state, {}).items():
            for low, high in ranges.get(key, ()):
                yield low, high, target

    max_states = 1 + sum(map(len, fsm.map.values()))
    return minimize_dfa(
        build_dfa(fsm.initial, get_edges, lambda state: int(state in fsm.finals), max_states)
    )
