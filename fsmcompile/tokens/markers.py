"""Finds the states at which an automaton can read a special token."""

from collections.abc import Sequence

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.automata.encoding import encode_token_ids
from fsmcompile.fragments.fragment import ACCEPTING, FALLBACK, HIGH, LOW, NO_STATE, TARGET
from fsmcompile.fragments.link import LinkedAutomaton


def find_states_reading(
    edge_offsets: Int32Array, edges: Int32Array, symbols: Sequence[int], is_goal: BoolArray
) -> BoolArray:
    """Return, for each state, whether `symbols` lead from it to a state with `is_goal`.

    Fallbacks are ignored.
    """
    sources, targets = np.arange(len(is_goal)).repeat(np.diff(edge_offsets)), edges[:, TARGET]
    for symbol in reversed(symbols):
        matches = (edges[:, LOW] <= symbol) & (symbol <= edges[:, HIGH]) & (targets >= 0)
        predecessors = sources[matches][is_goal[targets[matches]]]
        is_goal = np.bincount(predecessors, minlength=len(is_goal)) > 0
    return is_goal


def accept_before_stop_token(linked: LinkedAutomaton, stop_token: int) -> bool:
    """Mark as accepting each state from which the id of `stop_token` leads to an accepting state.

    Modify `linked` in place, and return whether there is such a state.
    """
    states, digits = linked.states, encode_token_ids(np.array([stop_token], np.int32))[0].tolist()
    completes = find_states_reading(
        linked.edge_offsets, linked.edges, digits, states[:, ACCEPTING] != 0
    )
    fallback = states[:, FALLBACK]
    is_number = (fallback != NO_STATE) & (fallback < np.arange(len(states)))
    states[:, ACCEPTING] |= completes | (is_number & completes[fallback])
    return bool(completes.any())
