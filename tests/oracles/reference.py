"""A naive reference for the token table, which walks every token's bytes from every state.

`compute_reference_transitions` handles a byte automaton without memory, in any vocabulary.
`compute_live_byte_transitions` handles any small automaton, byte by byte. The `rules` module checks
larger ones.
"""

import numpy as np

from fsmcompile.automata.encoding import SYMBOL_COUNT
from fsmcompile.automata.graph import find_coreachable_nodes
from fsmcompile.fragments.fragment import (
    ACCEPTING,
    COUNT_LIMIT,
    FALLBACK,
    INCREMENT_COUNTER,
    INSTRUCTION,
    KEEP_COUNTER,
    NO_STATE,
    TARGET,
)
from fsmcompile.fragments.instructions import Instruction

_COUNT_RANGE = 1 << 10


def _build_byte_table(linked):
    """Return [states, symbols, 2]: the target and the action of each state and byte."""
    table = np.zeros((len(linked.states), SYMBOL_COUNT, 2), np.int64)
    for state in range(len(table)):
        for owner in (linked.states[state, FALLBACK], state):
            if owner == NO_STATE:
                continue
            for low, high, target, action in linked.edges[
                linked.edge_offsets[owner] : linked.edge_offsets[owner + 1]
            ]:
                table[state, low : high + 1] = (
                    max(target, 0),
                    action & ~KEEP_COUNTER if owner < state else action,
                )
    return table


def compute_reference_transitions(linked, vocabulary):
    """Return the start code, the transitions, and the accepting codes of the automaton `linked`.

    A code is a (state, count) as one integer. The transitions map each live code to an array of the
    code that each token leads to, or 0.
    """
    assert len(linked.instructions) == 1
    table, limits = _build_byte_table(linked), linked.states[:, COUNT_LIMIT]
    lengths = np.diff(vocabulary.offsets)
    start = linked.start * _COUNT_RANGE
    transitions, pending = {}, [start]
    for code in pending:
        tokens = np.flatnonzero(lengths)
        states, counts = np.full((2, len(tokens)), np.array(divmod(code, _COUNT_RANGE))[:, None])
        transitions[code] = np.zeros(len(vocabulary), np.int32)
        for position in range(lengths.max()):
            states, actions = table[
                states, vocabulary.data[vocabulary.offsets[tokens] + position]
            ].T
            counts = np.where(actions & KEEP_COUNTER, counts, 0) + (
                actions & INCREMENT_COUNTER != 0
            )
            alive = (states != 0) & (counts <= limits[states])
            ended = alive & (lengths[tokens] == position + 1)
            transitions[code][tokens[ended]] = states[ended] * _COUNT_RANGE + counts[ended]
            tokens, states, counts = (array[alive & ~ended] for array in (tokens, states, counts))
        pending += set(np.unique(transitions[code]).tolist()) - {0, *pending}

    accepting = {code for code in transitions if linked.states[code // _COUNT_RANGE, ACCEPTING]}
    targets = {code: set(np.unique(row).tolist()) for code, row in transitions.items()}
    live = set(accepting)
    while newly_live := {code for code in transitions if code not in live and targets[code] & live}:
        live |= newly_live
    return (
        start,
        {code: transitions[code] * np.isin(transitions[code], list(live)) for code in live},
        accepting,
    )


def _execute_instructions(linked, state, count, memory):
    """Run the instructions from `state` on, as docs/format.md describes them."""
    while index := linked.states[state, INSTRUCTION]:
        instruction = Instruction(*linked.instructions[index].tolist())
        level = (
            memory
            >> (instruction.bit_offset if instruction.level_limit else instruction.level_bit_offset)
            & (1 << linked.level_bits) - 1
        )
        if instruction.level_limit and level >= instruction.level_limit:
            return 0, 0, 0
        bit_offset = max(instruction.bit_offset, 0) + instruction.stride * level
        value = (
            count if instruction.bit_offset < 0 else memory >> bit_offset & instruction.read_mask
        )
        successor = min(max(value - instruction.base, 0), instruction.successor_count - 1)
        memory = (memory & ~(instruction.clear_mask << bit_offset)) + (
            instruction.addend << bit_offset
        )
        state = max(int(linked.edges[linked.edge_offsets[state] + successor, TARGET]), 0)
    return state, 0, memory


def compute_live_byte_transitions(linked, max_states):
    """Return the live successor of each live configuration, (state, count, memory), by byte.

    It visits every reachable configuration, and returns None if there are more than `max_states`.
    """
    table, limits = _build_byte_table(linked), linked.states[:, COUNT_LIMIT]
    transitions, pending = {}, [(linked.start, 0, 0)]
    for source in pending:
        if source in transitions:
            continue
        if len(transitions) == max_states:
            return None
        state, count, memory = source
        transitions[source], next_bytes = {}, np.flatnonzero(table[state, :256, 0])
        for byte, (target, action) in zip(
            next_bytes, table[state, next_bytes].tolist(), strict=True
        ):
            next_count = (count if action & KEEP_COUNTER else 0) + bool(action & INCREMENT_COUNTER)
            if linked.states[target, INSTRUCTION]:
                transitions[source][byte] = _execute_instructions(linked, target, count, memory)
            elif next_count <= limits[target]:
                transitions[source][byte] = target, next_count, memory
        pending += set(transitions[source].values())
    accepting = [source for source in transitions if linked.states[source[0], ACCEPTING]]
    live = find_coreachable_nodes(
        accepting, {source: set(row.values()) for source, row in transitions.items()}
    )
    return {
        source: {byte: target for byte, target in transitions[source].items() if target in live}
        for source in live
    }
