"""Automata that match or search for words: fixed symbol sequences, such as a tool call's tags."""

from collections.abc import Sequence

import numpy as np

from fsmcompile.automata.builder import NfaBuilder
from fsmcompile.automata.dfa import MAX_CODE_POINT, Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.product import intersect_dfas
from fsmcompile.errors import CompileError
from fsmcompile.work import cache_with_work, charge_work

Word = tuple[int, ...]  # of code points and named tokens, or of bytes

_SYMBOL_WORK = 1000

ANY_TEXT = Dfa.from_lists([[(0, MAX_CODE_POINT, 0)]], [1])


def convert_to_word(text: str) -> Word:
    """Return the code points of `text`. Raises `CompileError` if one is a surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CompileError(f"{text!r} contains a lone surrogate") from None
    return tuple(map(ord, text))


def build_word_dfa(word: Word, label: int = 1) -> Dfa:
    """Return the DFA that accepts only `word`, with `label`."""
    charge_work(_SYMBOL_WORK * len(word))
    rows = [[(symbol, symbol, state)] for state, symbol in enumerate(word, 1)]
    return Dfa.from_lists([*rows, []], [0] * len(word) + [label])


def append_words(
    dfa: Dfa, words: Sequence[Word], max_states: int, accept_without_word: bool = False
) -> Dfa:
    """Return the minimal DFA of a text of `dfa` followed by one of `words`.

    A text that ends with `words[n]` has label n + 2, or the maximum if several words apply. With
    `accept_without_word`, a text of `dfa` alone has label 1.
    """
    builder = NfaBuilder(max_states)
    dfa_start = builder.add_dfa(dfa, accepting=accept_without_word)
    builder.add_epsilon_edges(0, dfa_start)
    for label, word in enumerate(words, 2):
        word_start = builder.add_dfa(build_word_dfa(word, label), accepting=True)
        builder.add_epsilon_edges(dfa_start + np.flatnonzero(dfa.labels), word_start)
    return builder.build_minimal_dfa()


def truncate_at_label(dfa: Dfa, label: int) -> Dfa:
    """Return `dfa`, minimized, without the edges that leave states labelled `label` or higher."""
    sources = dfa.compute_edge_sources()
    is_retained = dfa.labels[sources] < label
    return minimize_dfa(Dfa.from_edges(sources[is_retained], dfa.edges[is_retained], dfa.labels))


@cache_with_work(maxsize=256)
def build_search_dfa(words: tuple[Word, ...], max_states: int) -> Dfa:
    """Return a DFA that reads any text up to the end of the first occurrence of one of `words`.

    A text that ends with `words[n]` has label n + 2, and a text with no occurrence has label 1.
    """
    return truncate_at_label(append_words(ANY_TEXT, words, max_states, accept_without_word=True), 2)


def build_excluding_dfa(words: Sequence[Word], max_states: int) -> Dfa:
    """Return the minimal DFA of the texts that contain none of `words`."""
    search_dfa = build_search_dfa(tuple(dict.fromkeys(words)), max_states)
    return minimize_dfa(search_dfa.replace_labels(search_dfa.labels == 1))


def exclude_words(dfa: Dfa, words: Sequence[Word], max_states: int) -> Dfa:
    """Return `dfa`, with its labels, restricted to the texts that contain none of `words`."""
    return intersect_dfas(dfa, build_excluding_dfa(words, max_states), max_states) if words else dfa
