"""Shares a lexeme among compositions that differ only in fixed text and embedded parts.

Walking the vocabulary through free text dominates the compile time of a small structural tag, and
a server sees the same free text around many different tools. The walk is cached for each `Lexeme`
object, so equal lexemes are interned.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Dfa
from fsmcompile.automata.minimize import build_reverse_graph
from fsmcompile.fragments.fragment import (
    ACTION,
    HIGH,
    KEEP_COUNTER,
    LEXEME_STATE,
    LOW,
    NO_STATE,
    TARGET,
    Fragment,
    FragmentCall,
    Lexeme,
)

# A state is in free text if more than this many symbols lead to one of its successors.
_MAX_FIXED_TEXT_SYMBOLS = 10


def extract_reusable_lexeme(fragment: Fragment) -> Fragment:
    """Return `fragment`, a single lexeme, with that lexeme reduced to its reusable states.

    These are the states that can reach free text. They are renumbered to come first, in order.
    """
    state_count, is_reusable = len(fragment.states), _find_states_reaching_free_text(fragment)
    order, reusable_count = np.argsort(~is_reusable, kind="stable"), int(is_reusable.sum())
    new_indices = order.argsort()

    edges, degrees = fragment.edges.copy(), np.diff(fragment.edge_offsets)
    is_internal = (edges[:, TARGET] >= 0) & (edges[:, TARGET] < state_count)
    edges[is_internal, TARGET] = new_indices[edges[is_internal, TARGET]]
    edges[is_internal & (edges[:, TARGET] >= reusable_count), ACTION] = 0
    edges = edges[new_indices.repeat(degrees).argsort(kind="stable")]
    edge_offsets = np.append(0, degrees[order].cumsum()).astype(np.int32)
    states = fragment.states[order]
    states[:, LEXEME_STATE] = np.where(is_reusable[order], np.arange(state_count), NO_STATE)

    lexeme_edges = edges[: edge_offsets[reusable_count]].copy()
    lexeme_edges[lexeme_edges[:, ACTION] & KEEP_COUNTER == 0, TARGET] = NO_STATE
    lexeme = _intern_lexeme(
        edge_offsets[: reusable_count + 1].tobytes(), lexeme_edges.astype(np.int32).tobytes()
    )
    return replace(
        fragment,
        edge_offsets=edge_offsets,
        edges=edges,
        states=states,
        lexeme=lexeme if reusable_count else None,
        calls=[
            FragmentCall(callee, (*new_indices[list(exits)].tolist(),))
            for callee, exits in fragment.calls
        ],
        start=int(new_indices[fragment.start]),
    )


def _find_states_reaching_free_text(fragment: Fragment) -> BoolArray:
    state_count, is_text = len(fragment.states), fragment.edges[:, ACTION] & KEEP_COUNTER != 0
    sources = np.arange(state_count).repeat(np.diff(fragment.edge_offsets))[is_text]
    edges = fragment.edges[is_text, :ACTION].astype(np.int32)
    pairs, edge_pairs = np.unique(sources * state_count + edges[:, TARGET], return_inverse=True)
    is_free = np.zeros(state_count, np.int32)
    symbol_counts = np.bincount(edge_pairs, edges[:, HIGH] - edges[:, LOW] + 1)
    is_free[pairs[symbol_counts > _MAX_FIXED_TEXT_SYMBOLS] // state_count] = 1
    return build_reverse_graph(Dfa.from_edges(sources.astype(np.int32), edges, is_free)).is_live


@lru_cache(maxsize=64)
def _intern_lexeme(edge_offsets: bytes, edges: bytes) -> Lexeme:
    # Copy the buffers, since numba would recompile the kernels for read-only arrays.
    arrays = (np.frombuffer(buffer, np.int32).copy() for buffer in (edge_offsets, edges))
    return Lexeme(next(arrays), next(arrays).reshape(-1, 4))
