"""Determinization by the subset construction (Rabin and Scott), over ranges of symbols.

Input: an `Nfa` and its start states.

Output: a `Dfa`, not necessarily minimal, and the subset of NFA states that each of its states
represents. Products and differences of DFAs are built by determinizing their disjoint union.

Invariant: after reading a text, the DFA is in the state whose subset is the normal form of the set
of NFA states that the text reaches. The normal form is the epsilon closure in ascending order,
restricted to the states that have a label or read a symbol, and without the states that another
member subsumes (see `Nfa`). Subsets are interned, so equal subsets are one DFA state.

The state limit bounds the total size of the subsets as well as their number, so memory is
proportional to `max_states`.
"""

from dataclasses import dataclass

import numpy as np

from fsmcompile.automata.dfa import EDGE_WIDTH, HIGH, LOW, TARGET, Dfa, Int32Array
from fsmcompile.automata.interning import (
    FULL,
    InternTable,
    get_interned_sequences,
    intern_sequence,
    make_intern_table,
)
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.nfa import BEGIN, END, EPSILON, INNER_FAMILY, LABEL, OUTER_FAMILY, Nfa
from fsmcompile.work import charge_work, get_remaining_work
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel, kernel_helper

# The average subset size and out-degree for which the buffers have capacity.
_MEMBERS_PER_STATE = 6
_EDGES_PER_STATE = 6

_CALL_WORK = 130_000  # includes building the NFA's arrays, which the caller does
_STEP_WORK, _SUBSET_WORK, _EDGE_WORK = 7, 60, 30

NO_SINK = -1


@dataclass(frozen=True)
class SubsetDfa:
    """A determinized NFA. State s of `dfa` is the subset `members[offsets[s]:offsets[s + 1]]`."""

    dfa: Dfa
    offsets: Int32Array
    members: Int32Array


def determinize_nfa(
    nfa: Nfa,
    max_states: int,
    *,
    start_states: Int32Array | None = None,
    required_state_end: int | None = None,
    sink: int = NO_SINK,
    first_epsilon_symbol: int = EPSILON,
) -> SubsetDfa:
    """Run the subset construction. A subset's label is the maximum of its members' labels.

    Args:
        nfa: the automaton to determinize.
        max_states: the maximum number of DFA states.
        start_states: the initial NFA states. The default is state 0 alone.
        required_state_end: a transition is dropped unless it reaches an NFA state below this
            index. By default none is dropped.
        sink: an NFA state that accepts every suffix. A subset that contains it is reduced to it.
        first_epsilon_symbol: edges on this symbol or a higher one are epsilon edges.

    Raises:
        BudgetError: the DFA exceeds `max_states` or the work limit.
    """
    nfa_size = len(nfa.states)
    start_states = np.zeros(1, np.int32) if start_states is None else start_states
    required_state_end = nfa_size if required_state_end is None else required_state_end
    for capacity in generate_capacities(2 * nfa_size + 64, max_states):
        max_subsets = min(capacity, max_states)
        table = make_intern_table(max_subsets, _MEMBERS_PER_STATE * capacity)
        subset, cursors = np.empty(nfa_size, np.int32), np.empty(nfa_size, np.int32)
        is_member = np.zeros(nfa_size, np.int32)
        edge_offsets, labels = np.zeros(max_subsets + 1, np.int32), np.zeros(max_subsets, np.int32)
        edges = np.empty((_EDGES_PER_STATE * capacity, EDGE_WIDTH), np.int32)
        max_steps = get_remaining_work() // _STEP_WORK
        state_count, remaining_steps = _construct_subsets(
            nfa.states, nfa.edges, start_states, required_state_end, sink, first_epsilon_symbol,
            max_steps, table, subset, is_member, cursors, edge_offsets, edges, labels,
        )  # fmt: skip
        offsets, members = get_interned_sequences(table)
        edge_count = int(edge_offsets.max())
        output_work = _SUBSET_WORK * (len(offsets) - 1) + _EDGE_WORK * edge_count
        step_count = max_steps - remaining_steps + nfa_size
        charge_work(_CALL_WORK + _STEP_WORK * step_count + output_work)
        if state_count != FULL:
            dfa = Dfa(
                edge_offsets[: state_count + 1].copy(),
                edges[:edge_count].copy(),
                labels[:state_count].copy(),
            )
            return SubsetDfa(dfa, offsets, members)
    raise make_state_limit_error(max_states)


@kernel_helper
def _compute_closure(
    states: Int32Array,
    edges: Int32Array,
    sink: int,
    first_epsilon_symbol: int,
    subset: Int32Array,
    is_member: Int32Array,
    initial_size: np.int64,
) -> tuple[int, int]:
    """Replace `subset[:initial_size]` by the normal form of its epsilon closure.

    `states` and `edges` are the NFA's. On entry `is_member` flags exactly the initial states, and
    on return it is all zero. Returns the new size and the number of states that were visited.
    """
    visited_count, head = int(initial_size), 0
    while head < visited_count:
        state = subset[head]
        head += 1
        edge = states[state, END] - 1
        while edge >= states[state, BEGIN] and edges[edge, LOW] >= first_epsilon_symbol:
            target = state + edges[edge, TARGET]
            if not is_member[target]:
                is_member[target], subset[visited_count] = 1, target
                visited_count += 1
            edge -= 1

    has_sink = sink != NO_SINK and is_member[sink] != 0
    size = has_families = 0
    for index in range(visited_count):
        state = subset[index]
        is_member[state] = 0
        reads_symbol = (
            states[state, BEGIN] < states[state, END]
            and edges[states[state, BEGIN], LOW] < first_epsilon_symbol
        )
        if (reads_symbol or states[state, LABEL] != 0) and (not has_sink or state == sink):
            subset[size] = state
            size += 1
            has_families |= states[state, INNER_FAMILY] | states[state, OUTER_FAMILY]

    # Shell sort: subsets are nearly sorted already, and numba's sort is slow to compile.
    stride = size
    while stride > 1:
        stride = stride // 3 if stride > 15 else 1
        for index in range(stride, size):
            state, position = subset[index], index
            while position >= stride and subset[position - stride] > state:
                subset[position] = subset[position - stride]
                position -= stride
            subset[position] = state

    # Keep only the lowest state of each family. `is_member` now flags the families' first states.
    for family in range(INNER_FAMILY, OUTER_FAMILY + 1 if has_families else 0):
        candidate_count, size = size, 0
        for index in range(candidate_count):
            state = subset[index]
            if not is_member[state - states[state, family]]:
                is_member[state - states[state, family]], subset[size] = 1, state
                size += 1
        for index in range(size):
            is_member[subset[index] - states[subset[index], family]] = 0
    return size, visited_count


@kernel
def _construct_subsets(
    states: Int32Array,
    edges: Int32Array,
    start_states: Int32Array,
    required_state_end: int,
    sink: int,
    first_epsilon_symbol: int,
    remaining_steps: int,
    table: InternTable,
    subset: Int32Array,
    is_member: Int32Array,
    cursors: Int32Array,
    dfa_edge_offsets: Int32Array,
    dfa_edges: Int32Array,
    dfa_labels: Int32Array,
) -> tuple[int, int]:
    """Intern the reachable subsets in `table`, and write their DFA to the `dfa_*` arrays.

    `table` is also the worklist: the subsets from index `current` on are not yet expanded. A subset
    is expanded by sweeping the symbols upwards, with one cursor into each member's edges. All
    symbols from `low` up to `next_low` have the same successor. `subset`, `is_member` and `cursors`
    are scratch arrays with one element for each NFA state; `is_member` must be all zero.

    Returns the number of DFA states, or FULL if a buffer or `remaining_steps` is exhausted, and
    the new value of `remaining_steps`.
    """
    slots, offsets, members = table
    for index in range(len(start_states)):
        is_member[start_states[index]], subset[index] = 1, start_states[index]
    size, visited_count = _compute_closure(
        states, edges, sink, first_epsilon_symbol, subset, is_member, np.int64(len(start_states))
    )
    if intern_sequence(table, subset[:size], True) == FULL:
        return FULL, remaining_steps

    current = edge_count = 0
    while current < slots[-1]:
        member_offset, member_count = offsets[current], offsets[current + 1] - offsets[current]
        for index in range(member_count):
            state = members[member_offset + index]
            cursors[index] = states[state, BEGIN]
            dfa_labels[current] = max(dfa_labels[current], states[state, LABEL])
        low = 0
        while low < first_epsilon_symbol:
            target_count, next_low, has_required_state = np.int64(0), first_epsilon_symbol, False
            for index in range(member_count):
                state, edge = members[member_offset + index], cursors[index]
                if edge < states[state, END] and edges[edge, HIGH] < low:
                    edge = cursors[index] = edge + 1
                if edge == states[state, END]:
                    continue
                if edges[edge, LOW] > low:
                    next_low = min(next_low, edges[edge, LOW])
                    continue
                next_low = min(next_low, edges[edge, HIGH] + 1)
                target = state + edges[edge, TARGET]
                has_required_state |= target < required_state_end
                if not is_member[target]:
                    is_member[target], subset[target_count] = 1, target
                    target_count += 1
            remaining_steps -= member_count
            if target_count:
                size, visited_count = _compute_closure(
                    states, edges, sink, first_epsilon_symbol, subset, is_member, target_count
                )
                remaining_steps -= visited_count + size
            if has_required_state:
                target = intern_sequence(table, subset[:size], True)
                if target == FULL or edge_count == len(dfa_edges):
                    return FULL, remaining_steps
                dfa_edges[edge_count, LOW], dfa_edges[edge_count, HIGH] = low, next_low - 1
                dfa_edges[edge_count, TARGET] = target
                edge_count += 1
            if remaining_steps < 0:
                return FULL, remaining_steps
            low = next_low
        current += 1
        dfa_edge_offsets[current] = edge_count
    return current, remaining_steps
