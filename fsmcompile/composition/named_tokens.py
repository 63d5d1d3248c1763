"""Resolves the ambiguity where a skeleton could read one token both by its id and as text."""

from collections.abc import Callable

import numpy as np

from fsmcompile.automata.builder import NfaBuilder
from fsmcompile.automata.dfa import FIRST_TOKEN, MAX_TOKENS, Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.product import subtract_dfa
from fsmcompile.automata.words import Word, build_word_dfa

# A state with more named tokens than this matches nearly any token, and is not changed.
_MAX_NAMED_TOKENS = 64


def prefer_named_tokens(dfa: Dfa, get_token_text: Callable[[int], Word], max_states: int) -> Dfa:
    """Return `dfa` without the texts that contain a token's text where it could be a named token.

    Returns `dfa` itself if there are none. `get_token_text` returns the text that a token id may
    also be read as, which may be empty.
    """
    low, high, _ = dfa.edges.T
    is_named = (low >= FIRST_TOKEN) & (high < FIRST_TOKEN + MAX_TOKENS)
    sources = dfa.compute_edge_sources()
    named_counts = np.bincount(sources, (high - low + 1) * is_named, len(dfa))
    conflicts = [
        (int(sources[edge]), word)
        for edge in np.flatnonzero(is_named & (named_counts[sources] <= _MAX_NAMED_TOKENS))
        for symbol in range(low[edge], high[edge] + 1)
        if (word := get_token_text(symbol - FIRST_TOKEN))
        and _can_read_word(dfa, sources[edge], word)
    ]
    if not conflicts:
        return dfa
    builder = NfaBuilder(max_states)
    builder.add_epsilon_edges(0, dfa_start := builder.add_dfa(dfa, accepting=False))
    any_suffix = builder.add_dfa(Dfa.from_lists([[(0, high.max(), 0)]], [1]), accepting=True)
    for state, word in conflicts:
        builder.add_epsilon_edges(
            dfa_start + state, word_start := builder.add_dfa(build_word_dfa(word), accepting=False)
        )
        builder.add_epsilon_edges(word_start + len(word), any_suffix)
    return minimize_dfa(subtract_dfa(dfa, builder.build_minimal_dfa(), max_states))


def _can_read_word(dfa: Dfa, state: int, word: Word) -> bool:
    for symbol in word:
        edges = dfa.list_edges(state)
        if not (targets := [target for low, high, target in edges if low <= symbol <= high]):
            return False
        [state] = targets
    return True
