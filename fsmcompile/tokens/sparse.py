"""Computes each state's sparse row by a token walk.

The row of a wide state has only the tokens that leave its lexeme, because its dense row has the
others. A row refers to a target by its *slot*, an index into the state's list of targets, so states
that read the same tokens into different targets share one row. A state in a repeated copy of a
fragment reuses the row of its original state without a walk, unless that walk left the fragment.
"""

from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import BoolArray, Int32Array
from fsmcompile.automata.interning import (
    FULL,
    InternTable,
    get_interned_sequences,
    intern_sequence,
    make_intern_table,
)
from fsmcompile.fragments.fragment import FALLBACK, INSTRUCTION, LEXEME_STATE, NO_STATE, TARGET
from fsmcompile.fragments.link import LinkedAutomaton
from fsmcompile.fragments.records import (
    RecordArray,
    count_fields,
    make_record_type,
    view_as_records,
)
from fsmcompile.tokens.dense import DenseRows
from fsmcompile.tokens.lexemes import EXIT_INCREMENT, EXIT_ROOT, EXIT_STATE
from fsmcompile.tokens.scratch import get_scratch_array
from fsmcompile.tokens.token_index import TokenIndex
from fsmcompile.tokens.walk import (
    ALL_EDGES,
    EXITS_ONLY,
    OVERRIDING,
    SKIP_FALLBACK,
    TOKEN_TRANSITION,
    SuffixTable,
    WalkBuffers,
    WalkGraph,
    allocate_walk_buffers,
    charge_walks,
    get_max_steps,
    walk_tokens,
)
from fsmcompile.work import make_limit_error
from fsmruntime.core.layout import BLOCKED, DEAD, FIRST_TARGET, SPARSE_ROW
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel

_UNLIMITED_NODES = 1 << 62
_MAX_ELEMENTS = 1 << 27
_TRANSITION_WIDTH = count_fields(TOKEN_TRANSITION)
# A suffix is checked across this many dynamic targets. A false positive only costs time.
_VIABILITY_ROUNDS = 3

_STATE_SCRATCH = make_record_type(
    np.int32,
    "min_dependency",  # the `state_range` of the state's walk, relative to the state
    "max_dependency",
    "last_source",  # the last state whose row had this state as a target
    "slot",  # this state's slot in that row
)


class SparseRows(NamedTuple):
    """The distinct sparse rows, over token ranges. `transitions` is a scratch array."""

    transitions: RecordArray  # of TOKEN_TRANSITION, whose `target` is a slot or BLOCKED
    row_offsets: Int32Array  # [rows + 1]; the index of each row's first transition
    targets: Int32Array  # the target in each slot of each state, relative to that state


def find_sparse_rows(
    linked: LinkedAutomaton, index: TokenIndex, dense: DenseRows, nodes: Int32Array
) -> SparseRows:
    """Return the rows of `linked`, and fill the SPARSE_ROW and FIRST_TARGET columns of `nodes`."""
    graph = WalkGraph(linked.edge_offsets, linked.edges, linked.states, linked.next_reading_state)
    buffers, suffix_trie = allocate_walk_buffers(index, dense.exit_trie), index.suffix_trie
    is_viable = np.ones(len(index.spans), np.bool_)
    suffixes = SuffixTable(suffix_trie.tokens, index.spans, index.suffix_ids, is_viable)
    _find_viable_suffixes(
        graph, linked.continuation_states, suffix_trie.nodes, suffixes, buffers,
        np.zeros(len(suffix_trie.tokens), np.bool_), get_max_steps(),
    )  # fmt: skip
    charge_walks(buffers)
    estimate = min(400_000 + 16 * len(nodes), _MAX_ELEMENTS)
    for capacity in generate_capacities(estimate, _MAX_ELEMENTS):
        slots, offsets, _ = make_intern_table(min(len(nodes), capacity // 32), 0)
        table = slots, offsets, get_scratch_array("rows", capacity)
        targets = get_scratch_array("targets", capacity)
        target_count = _walk_states(
            graph, linked.repeats, SuffixTable(dense.tokens, *suffixes[1:]),
            index.trie.nodes, dense.exit_trie, dense.dense_row, dense.exit_offsets, dense.exits,
            buffers, buffers.transitions.view(np.int32),
            np.zeros(len(nodes), _STATE_SCRATCH), table, targets, nodes, get_max_steps(),
        )  # fmt: skip
        charge_walks(buffers)
        if target_count != FULL:
            offsets, values = get_interned_sequences(table)
            return SparseRows(
                view_as_records(values, TOKEN_TRANSITION),
                offsets // _TRANSITION_WIDTH,
                targets[:target_count].copy(),
            )
    raise make_limit_error(
        f"needs a table of more than {_MAX_ELEMENTS // _TRANSITION_WIDTH:,} entries"
    )


@kernel
def _find_viable_suffixes(
    graph: WalkGraph,
    continuation_states: Int32Array,
    trie: Int32Array,
    suffixes: SuffixTable,
    buffers: WalkBuffers,
    is_readable: BoolArray,
    max_steps: int,
) -> None:
    """Clear `suffixes.is_viable` for the suffixes that none of `continuation_states` can read.

    `trie` is the suffix trie, and `is_readable` a zeroed scratch array for its tokens.
    """
    for _ in range(_VIABILITY_ROUNDS):
        for state in continuation_states:
            if buffers.step_count[0] > max_steps:
                return
            count = walk_tokens(
                graph, trie, suffixes, buffers, 0, state, 0, ALL_EDGES, 0, _UNLIMITED_NODES
            )
            for index in range(count):
                transition = buffers.transitions[index]
                for position in range(transition.start, transition.end):
                    is_readable[position] = True
        for position in range(len(is_readable)):
            suffixes.is_viable[suffixes.tokens[position]] = is_readable[position]
            is_readable[position] = False


@kernel
def _walk_states(
    graph: WalkGraph,
    repeats: RecordArray,
    suffixes: SuffixTable,
    trie: Int32Array,
    exit_trie: Int32Array,
    dense_row: Int32Array,
    exit_offsets: Int32Array,
    exits: Int32Array,
    buffers: WalkBuffers,
    transition_values: Int32Array,
    scratch: RecordArray,
    table: InternTable,
    targets: Int32Array,
    nodes: Int32Array,
    max_steps: int,
) -> int:
    """Intern each state's row in `table`, and return the number of `targets` written.

    Return FULL if a buffer is full or the walks exceed `max_steps`. `transition_values` is a flat
    view of `buffers.transitions`, and `scratch` has a zeroed `_STATE_SCRATCH` for each state.
    """
    edge_offsets, edges, states, _ = graph
    target_count, repeat_index = 0, 0
    transitions, state_range = buffers.transitions, buffers.state_range
    for state in range(len(states)):
        if (
            repeat_index < len(repeats)
            and state == repeats[repeat_index].base + repeats[repeat_index].state_count
        ):
            repeat_index += 1
        if states[state, INSTRUCTION]:  # It keeps row 0, the empty row of DEAD.
            if target_count + edge_offsets[state + 1] - edge_offsets[state] > len(targets):
                return FULL
            nodes[state, FIRST_TARGET] = target_count
            for edge in range(edge_offsets[state], edge_offsets[state + 1]):
                targets[target_count] = max(edges[edge, TARGET], DEAD) - state
                target_count += 1
            continue
        if repeat_index < len(repeats) and state >= repeats[repeat_index].base:
            repeat = repeats[repeat_index]
            offset = state - repeat.base
            original = repeat.original_base + offset
            low, high = scratch[original].min_dependency, scratch[original].max_dependency
            if offset + low >= 0 and offset + high < repeat.state_count:
                scratch[state].min_dependency, scratch[state].max_dependency = low, high
                nodes[state, SPARSE_ROW] = nodes[original, SPARSE_ROW]
                nodes[state, FIRST_TARGET] = nodes[original, FIRST_TARGET]
                continue

        state_range[0] = state_range[1] = state
        lexeme_state = states[state, LEXEME_STATE]
        mode = OVERRIDING if states[state, FALLBACK] > state else SKIP_FALLBACK
        mode = EXITS_ONLY if dense_row[lexeme_state] >= 0 else mode
        count = walk_tokens(graph, trie, suffixes, buffers, 0, state, 0, mode, 0, _UNLIMITED_NODES)
        if mode == EXITS_ONLY:
            for index in range(exit_offsets[lexeme_state], exit_offsets[lexeme_state + 1]):
                count = walk_tokens(
                    graph, exit_trie, suffixes, buffers, exits[index, EXIT_ROOT],
                    state + exits[index, EXIT_STATE], exits[index, EXIT_INCREMENT],
                    mode, count, _UNLIMITED_NODES,
                )  # fmt: skip
        scratch[state].min_dependency = state_range[0] - state
        scratch[state].max_dependency = state_range[1] - state

        if target_count + count > len(targets) or buffers.step_count[0] > max_steps:
            return FULL
        nodes[state, FIRST_TARGET] = target_count
        for index in range(count):
            target = transitions[index].target
            if target != NO_STATE and scratch[target].last_source != state:
                scratch[target].last_source = state
                scratch[target].slot = target_count - nodes[state, FIRST_TARGET]
                targets[target_count] = target - state
                target_count += 1
            transitions[index].target = BLOCKED if target == NO_STATE else scratch[target].slot
        row = transition_values[: count * _TRANSITION_WIDTH]
        nodes[state, SPARSE_ROW] = intern_sequence(table, row, True)
        if nodes[state, SPARSE_ROW] == FULL:
            return FULL
    return target_count
