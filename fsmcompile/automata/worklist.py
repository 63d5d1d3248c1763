"""Builds a small DFA from a transition function, with a breadth-first worklist."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.work import charge_work

_STATE_WORK, _EDGE_WORK = 4000, 700

State = TypeVar("State", bound=Hashable)


def build_dfa(
    start: State,
    get_edges: Callable[[State], Iterable[tuple[int, int, State]]],
    get_label: Callable[[State], int],
    max_states: int,
) -> Dfa:
    """Return the DFA of all states that are reachable from `start`.

    `get_edges` returns a state's edges as (lowest symbol, highest symbol, next state). Their ranges
    must be disjoint, and may come in any order. `get_label` returns a state's label.
    """
    state_indices = {start: 0}
    states = [start]
    rows = []
    for state in states:
        row = []
        for low, high, target in get_edges(state):
            target_index = state_indices.setdefault(target, len(states))
            if target_index == len(states):
                states.append(target)
            row.append((low, high, target_index))
        charge_work(_STATE_WORK + _EDGE_WORK * len(row))
        if len(states) > max_states:
            raise make_state_limit_error(max_states)
        rows.append(row)
    return Dfa.from_lists(rows, [get_label(state) for state in states])
