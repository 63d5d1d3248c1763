"""Inlines all calls of a fragment, which gives one flat byte automaton."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.fragments.fragment import (
    ACCEPTING,
    ACTION,
    CALL_SHIFT,
    COUNT_LIMIT,
    FALLBACK,
    HIGH,
    INSTRUCTION,
    KEEP_COUNTER,
    LEXEME_STATE,
    LOW,
    NO_STATE,
    PEEK,
    SEARCH_HINT,
    STATE_WIDTH,
    TARGET,
    Fragment,
    Lexeme,
    Procedure,
    count_copies,
    pack_rows,
)
from fsmcompile.fragments.instructions import Instruction
from fsmcompile.fragments.records import (
    Record,
    RecordArray,
    count_fields,
    make_record_type,
    view_as_records,
)
from fsmruntime.core.layout import DEAD, FINISHED, Int64Array
from fsmruntime.jit.decorators import kernel, kernel_helper

# A distinct fragment. Each `first_` field indexes an array that concatenates all fragments.
_FRAGMENT = make_record_type(
    np.int64,
    "first_state",
    "state_count",  # local states only
    "first_call",
    "call_count",
    "total_size",  # `Fragment.size`
    "first_lexeme_state",
    "bit_count",
    "first_instruction",
    "first_edge",
    "original_base",  # the first state of the first copy; 0 until that copy is written
)
_CALL = make_record_type(
    np.int64,
    "callee",
    "offset",  # of the callee's first state, within the caller
    "first_exit",  # the call's exits end where those of the next call start
)
# An element of the depth-first stack: a copy of a fragment whose calls are being inlined.
_OPEN_COPY = make_record_type(
    np.int64,
    "fragment",
    "base",  # the first state of the copy
    "next_call",  # the number of calls that have been inlined
    "first_port",  # `ports[first_port:port_end]` holds the target state of each port
    "port_end",
    "bit_offset",  # of the copy's memory
)
# A copy of a fragment that has been copied before.
_REPEAT = make_record_type(
    np.int32,
    "base",  # the first state of the copy
    "state_count",
    "original_base",  # the first state of the first copy
)

# Columns of `FlatAutomaton.instruction_copies`.
STATE = 0
INSTRUCTION_INDEX = 1  # in `FlatAutomaton.instructions`
COPY_BASE = 2  # the first state of the copy of the instruction's fragment
COPY_BIT_OFFSET = 3  # the first memory bit of that copy


class FlatAutomaton(NamedTuple):
    """An automaton without calls. Its first two states, DEAD and FINISHED, have no edges.

    Attributes:
        edge_offsets: [states + 1]; the index in `edges` of each state's first edge.
        edges: [edges, 4]; each target is a state or NO_STATE, and no action has the PEEK flag.
        states: [states, STATE_WIDTH]; LEXEME_STATE indexes the concatenated states of `lexemes`.
            INSTRUCTION is 0 everywhere.
        repeats: a `_REPEAT` record for each outermost repeated copy, in ascending order.
        instructions: the instructions of all distinct fragments.
        procedures: for each of `instructions`, the procedure that it calls if it is a stub.
        owner_bit_counts: for each of `instructions`, the `bit_count` of its fragment.
        instruction_copies: [copies, 4]; one row for each inlined copy of an instruction.
    """

    edge_offsets: Int32Array
    edges: Int32Array
    states: Int32Array
    repeats: RecordArray
    lexemes: tuple[Lexeme, ...]
    instructions: list[Instruction]
    procedures: list[Procedure | None]
    owner_bit_counts: list[int]
    instruction_copies: Int64Array


def flatten_fragment(root: Fragment) -> FlatAutomaton:
    """Inline all calls of `root`, which must have no ports. Offset 0 becomes state FINISHED + 1."""
    fragments = count_copies(root)
    fragment_indices = {fragment: index for index, fragment in enumerate(fragments)}
    lexemes = tuple(
        {fragment.lexeme: None for fragment in fragments if fragment.lexeme is not None}
    )
    lexeme_offsets = dict(zip(lexemes, accumulate(map(len, lexemes), initial=0), strict=False))

    fragment_fields: list[int] = []  # of `_FRAGMENT` records
    call_fields: list[int] = []  # of `_CALL` records
    exits: list[int] = []
    instructions: list[Instruction] = []
    procedures: list[Procedure | None] = []
    bit_counts: list[int] = []
    state_count = edge_count = call_count = 0
    for fragment in fragments:
        fragment_fields += (
            state_count, len(fragment.states), call_count, len(fragment.calls), fragment.size,
            0 if fragment.lexeme is None else lexeme_offsets[fragment.lexeme],
            fragment.bit_count, len(instructions), edge_count, 0,
        )  # fmt: skip
        instructions += fragment.instructions
        procedures += [fragment.procedure] * len(fragment.instructions)
        bit_counts += [fragment.bit_count] * len(fragment.instructions)
        state_count += len(fragment.states)
        edge_count += len(fragment.edges)
        call_count += len(fragment.calls)
        for call, offset in zip(fragment.calls, fragment.call_offsets, strict=True):
            call_fields += fragment_indices[call.fragment], offset, len(exits)
            exits += call.exits
    call_fields += 0, 0, len(exits)

    size = FINISHED + 1 + root.size
    edge_offsets = np.zeros(size + 1, np.int32)
    edges = np.empty((root.edge_count, 4), np.int32)
    states = np.zeros((size, STATE_WIDTH), np.int32)
    states[: FINISHED + 1, FALLBACK] = states[: FINISHED + 1, LEXEME_STATE] = NO_STATE
    instruction_copies = np.empty((root.instruction_count, 4), np.int64)
    repeats = np.empty(call_count + 1, _REPEAT)
    repeat_count = _copy_fragments(
        view_as_records(pack_rows(fragment_fields, count_fields(_FRAGMENT)), _FRAGMENT),
        view_as_records(pack_rows(call_fields, count_fields(_CALL)), _CALL),
        np.array(exits, np.int64),
        np.concatenate([fragment.edge_offsets for fragment in fragments]),
        np.concatenate([fragment.edges for fragment in fragments], dtype=np.int64),
        np.concatenate([fragment.states for fragment in fragments]),
        edge_offsets,
        edges,
        states,
        repeats,
        instruction_copies,
        np.zeros(len(exits) + 1, np.int64),
        np.zeros(len(fragments), _OPEN_COPY),
    )
    return FlatAutomaton(
        edge_offsets, edges, states, repeats[:repeat_count], lexemes,
        instructions, procedures, bit_counts, instruction_copies,
    )  # fmt: skip


@kernel_helper
def find_edge(edge_offsets: Int32Array, edges: Int32Array, state: int, symbol: int) -> int:
    """Return the index of the edge of `state` on `symbol`, or -1. The fallback is not searched."""
    for edge in range(edge_offsets[state], edge_offsets[state + 1]):
        if edges[edge, LOW] <= symbol <= edges[edge, HIGH]:
            return edge
    return -1


@kernel_helper
def _resolve_address(
    address: int, copy: Record, fragment: Record, calls: RecordArray, ports: Int64Array
) -> int:
    """Return the state that `address` refers to in `copy`, which is a copy of `fragment`."""
    if address == NO_STATE:
        return NO_STATE
    if address < 0:
        return int(ports[copy.first_port - 2 - address])
    call = address >> CALL_SHIFT
    offset = address - (call << CALL_SHIFT)
    return int(copy.base + offset + (calls[fragment.first_call + call - 1].offset if call else 0))


@kernel
def _copy_fragments(
    fragments: RecordArray,
    calls: RecordArray,
    exits: Int64Array,
    local_edge_offsets: Int32Array,
    local_edges: Int64Array,
    local_states: Int64Array,
    edge_offsets: Int32Array,
    edges: Int32Array,
    states: Int32Array,
    repeats: RecordArray,
    instruction_copies: Int64Array,
    ports: Int64Array,
    stack: RecordArray,
) -> int:
    """Inline fragment 0 depth first, and return the number of `repeats` written.

    The arguments up to `local_states` describe the distinct fragments. Those from `edge_offsets` to
    `instruction_copies` are the outputs, and `ports` and `stack` are zeroed scratch arrays.

    Invariant: a caller's local states are written before its callees, so the target of a port is
    complete by the time that a PEEK edge or a fallback reads it.
    """
    stack[0].base = FINISHED + 1
    depth, repeat_count, repeat_end, edge, instruction_count = 0, 0, 0, 0, 0
    while depth >= 0:
        copy = stack[depth]
        fragment = fragments[copy.fragment]
        if copy.next_call == 0:
            if fragment.original_base == 0:
                fragment.original_base = copy.base
            elif copy.base >= repeat_end:
                repeat_end = copy.base + fragment.total_size
                repeat = repeats[repeat_count]
                repeat.base, repeat.state_count = copy.base, fragment.total_size
                repeat.original_base = fragment.original_base
                repeat_count += 1
            for offset in range(fragment.state_count):
                local, state = fragment.first_state + offset, copy.base + offset
                states[state, COUNT_LIMIT] = local_states[local, COUNT_LIMIT]
                states[state, ACCEPTING] = local_states[local, ACCEPTING]
                states[state, SEARCH_HINT] = local_states[local, SEARCH_HINT]
                if local_states[local, INSTRUCTION]:
                    index = fragment.first_instruction + local_states[local, INSTRUCTION] - 1
                    instruction_copies[instruction_count, STATE] = state
                    instruction_copies[instruction_count, INSTRUCTION_INDEX] = index
                    instruction_copies[instruction_count, COPY_BASE] = copy.base
                    instruction_copies[instruction_count, COPY_BIT_OFFSET] = copy.bit_offset
                    instruction_count += 1
                fallback = local_states[local, FALLBACK]
                target = _resolve_address(fallback, copy, fragment, calls, ports)
                if fallback < NO_STATE:
                    target = max(target, DEAD)
                    states[state, ACCEPTING] |= states[target, ACCEPTING]
                states[state, FALLBACK] = target
                lexeme_state = local_states[local, LEXEME_STATE]
                if lexeme_state != NO_STATE:
                    lexeme_state += fragment.first_lexeme_state
                states[state, LEXEME_STATE] = lexeme_state
                # Each earlier fragment has one more edge offset than it has states.
                edge_start = fragment.first_edge + local_edge_offsets[local + copy.fragment]
                edge_end = fragment.first_edge + local_edge_offsets[local + copy.fragment + 1]
                for source in range(edge_start, edge_end):
                    address, action = local_edges[source, TARGET], local_edges[source, ACTION]
                    target = _resolve_address(address, copy, fragment, calls, ports)
                    if action & PEEK and target != NO_STATE:
                        states[state, ACCEPTING] |= states[target, ACCEPTING]
                        peeked = find_edge(edge_offsets, edges, target, local_edges[source, LOW])
                        target = NO_STATE if peeked < 0 else edges[peeked, TARGET]
                        action = 0 if peeked < 0 else edges[peeked, ACTION] & ~KEEP_COUNTER
                    edges[edge, LOW] = local_edges[source, LOW]
                    edges[edge, HIGH] = local_edges[source, HIGH]
                    edges[edge, TARGET] = target
                    edges[edge, ACTION] = action & ~PEEK
                    edge += 1
                edge_offsets[state + 1] = edge
        if copy.next_call == fragment.call_count:
            depth -= 1
            continue
        call = fragment.first_call + copy.next_call
        copy.next_call += 1
        depth += 1
        callee = stack[depth]
        callee.fragment, callee.base = calls[call].callee, copy.base + calls[call].offset
        callee.next_call, callee.bit_offset = 0, copy.bit_offset + fragment.bit_count
        callee.first_port = callee.port_end = copy.port_end
        for index in range(calls[call].first_exit, calls[call + 1].first_exit):
            ports[callee.port_end] = _resolve_address(exits[index], copy, fragment, calls, ports)
            callee.port_end += 1
    return repeat_count
