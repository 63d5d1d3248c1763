"""Linking: combines a fragment and its procedures into one flat byte automaton.

The input is a root fragment without ports, and the output is a `LinkedAutomaton`. The steps are
those of a static linker, preceded by inlining:

1. Specialize each procedure for the ports after which its callers cannot continue (`pruning`).
2. Inline all fragment calls in each *unit*, that is, the root or a procedure body (`flatten`).
3. Allocate each unit's frame in the state's memory (`frames`).
4. Relocate the instructions: make their bit offsets and obligation numbers absolute.
5. Replace each stub by a call sequence, which stores the index of the call site, and each port of
   a procedure by a return sequence, which branches on that index.
6. Verify that no instruction can write outside its field (`field_bounds`).

Invariant: fields that can be in use at the same time occupy disjoint bits, and every field has an
offset that depends only on the recursion level. So a state has a fixed size, and needs no stack.
"""

from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Final

import numpy as np

from fsmcompile.automata.dfa import Int32Array
from fsmcompile.fragments import instructions as roles
from fsmcompile.fragments.field_bounds import check_field_bounds
from fsmcompile.fragments.flatten import (
    COPY_BASE,
    COPY_BIT_OFFSET,
    INSTRUCTION_INDEX,
    STATE,
    FlatAutomaton,
    flatten_fragment,
)
from fsmcompile.fragments.fragment import (
    COUNT_LIMIT,
    INSTRUCTION,
    NO_STATE,
    TARGET,
    Fragment,
    FragmentBuilder,
    FragmentCall,
    Lexeme,
    Procedure,
    count_ports,
    find_procedures,
    make_default_states,
    pack_rows,
)
from fsmcompile.fragments.frames import CallSite, Frame, allocate_frames, count_index_bits
from fsmcompile.fragments.instructions import Instruction
from fsmcompile.fragments.pruning import prune_dead_ports
from fsmcompile.fragments.records import RecordArray
from fsmruntime.core import layout
from fsmruntime.core.layout import FINISHED, Int64Array

# In `LinkedAutomaton.next_reading_state`: the next state depends on the memory or the count.
DYNAMIC_TARGET: Final = -2


@dataclass(frozen=True, eq=False)
class LinkedAutomaton:
    """A `FlatAutomaton` without stubs, whose INSTRUCTION column indexes `instructions`.

    Edge 0 of a call instruction is its successor. Its other edges are never taken, and exist for
    the distance search: edge 1 leads to the procedure's start, and each later edge to a state at
    which the caller continues after a return.

    Attributes:
        instructions: [instructions, fields of `Instruction`]; row 0 is a no-op.
        next_reading_state: [states]; the state that reads the next byte. For a state without an
            instruction, that is the state itself. Otherwise it is the state that is reached if
            the instructions succeed, NO_STATE, or DYNAMIC_TARGET.
        continuation_states: all states that a DYNAMIC_TARGET can resolve to.
        memory_bits: the size of a state's memory.
        level_bits: the width of a recursion's level counter.
    """

    edge_offsets: Int32Array
    edges: Int32Array
    states: Int32Array
    repeats: RecordArray
    lexemes: tuple[Lexeme, ...]
    start: int
    instructions: Int64Array
    next_reading_state: Int32Array
    continuation_states: Int32Array
    memory_bits: int
    level_bits: int


def link_fragment(root: Fragment) -> LinkedAutomaton:
    """Link `root`, which must have no ports, with all procedures that it calls.

    Raises:
        FieldOverflowError: an instruction can write outside its field.
    """
    procedures = find_procedures(root)
    if any(body.max_stub_ports > 1 for body in (root, *(callee.body for callee in procedures))):
        procedures = find_procedures(root := prune_dead_ports(root))
    bodies = [root, *(procedure.body for procedure in procedures)]
    # Each port of a procedure leads to a placeholder state. Each stub is a placeholder too.
    builder = FragmentBuilder()
    ports: list[tuple[int, ...]] = [()]
    for body in bodies[1:]:
        ports.append(tuple(builder.add_state() for _ in range(count_ports(body))))
    program = builder.build_fragment(0)
    calls = list(map(FragmentCall, bodies, ports))
    program = Fragment(program.edge_offsets, program.edges, program.states, calls=calls)
    flat = flatten_fragment(program)
    bases = [FINISHED + 1 + offset for offset in program.call_offsets]
    starts = [base + body.start for base, body in zip(bases, bodies, strict=True)]

    copies = flat.instruction_copies
    instructions = _pack_instructions(flat.instructions).take(copies[:, INSTRUCTION_INDEX], axis=0)
    units = np.searchsorted(bases, copies[:, STATE], "right") - 1
    is_stub = instructions[:, roles.ROLE] == roles.STUB
    owner_bits = np.array(flat.owner_bit_counts, np.int64).take(copies[:, INSTRUCTION_INDEX])
    available_bits = owner_bits - instructions[:, layout.BIT_OFFSET]
    level_bits = max((procedure.max_depth for procedure in procedures), default=0).bit_length()
    sites = _find_call_sites(flat, is_stub, units, procedures)
    frames = allocate_frames(procedures, sites, level_bits)
    instructions = _relocate_instructions(
        instructions[~is_stub], copies[~is_stub], units[~is_stub], frames
    )

    linker = _CallLinker(flat, (1 << level_bits) - 1)
    for frame, start, placeholders in zip(frames, starts, ports, strict=True):
        linker.connect_unit(frame, start, [FINISHED + 1 + offset for offset in placeholders])
    edge_offsets, edges, states = linker.build_arrays()
    instruction_states = np.concatenate(
        (copies[~is_stub, STATE], np.arange(len(flat.states), len(states)))
    )
    states[instruction_states, INSTRUCTION] = np.arange(1, len(instruction_states) + 1)
    added = _pack_instructions(linker.instructions)
    no_op = np.zeros((1, instructions.shape[1]), np.int64)
    instructions = np.concatenate((no_op, instructions, added))
    memory_bits = max(
        frame.body_bit_offset + frame.stride * frame.max_depth + body.total_bit_count
        for frame, body in zip(frames, bodies, strict=True)
    )
    if len(instruction_states):
        first_edges = edge_offsets[instruction_states]
        check_field_bounds(
            instructions[1:],
            np.concatenate((available_bits[~is_stub], memory_bits - added[:, layout.BIT_OFFSET])),
            edges[first_edges, TARGET],
            edges[first_edges + instructions[1:, layout.SUCCESSOR_COUNT] - 1, TARGET],
        )
    next_reading_state, continuation_states = _find_next_reading_states(
        edge_offsets, edges, instruction_states, instructions[1:]
    )
    start = int(linker.resolved_states[starts[0]])
    return LinkedAutomaton(
        edge_offsets, edges, states, flat.repeats, flat.lexemes, start,
        instructions, next_reading_state, continuation_states, memory_bits, level_bits,
    )  # fmt: skip


def _pack_instructions(instructions: list[Instruction]) -> Int64Array:
    return pack_rows([*chain.from_iterable(instructions)], len(Instruction._fields))


def _find_call_sites(
    flat: FlatAutomaton, is_stub: np.ndarray, units: Int64Array, procedures: list[Procedure]
) -> list[CallSite]:
    """Return the site of each stub. `is_stub` and `units` parallel `flat.instruction_copies`."""
    unit_numbers: dict[Procedure | None, int] = {
        procedure: unit for unit, procedure in enumerate(procedures, 1)
    }
    stubs = zip(flat.instruction_copies[is_stub].tolist(), units[is_stub].tolist(), strict=True)
    return [
        CallSite(state, caller, unit_numbers[flat.procedures[index]], bit_offset)
        for (state, index, _, bit_offset), caller in stubs
    ]


def _relocate_instructions(
    instructions: Int64Array, copies: Int64Array, units: Int64Array, frames: list[Frame]
) -> Int64Array:
    """Make the bit offsets and obligation numbers of `instructions` absolute, and return them.

    `copies` has each instruction's row of `instruction_copies`, and `units` its index in `frames`.
    """
    frame_fields = np.array(
        [
            (frame.body_bit_offset, frame.stride, frame.level_bit_offset, frame.max_depth + 1)
            for frame in frames
        ]
    )
    (
        bit_offsets,
        instructions[:, layout.STRIDE],
        instructions[:, layout.LEVEL_BIT_OFFSET],
        instructions[:, roles.MAX_OPEN_COUNT],
    ) = frame_fields[units].T
    bit_offsets += copies[:, COPY_BIT_OFFSET]
    # An instruction that accesses no bit is not relocated: its offset could be beyond the memory.
    accessed = instructions[:, layout.READ_MASK] | instructions[:, layout.CLEAR_MASK]
    is_fixed = (instructions[:, layout.BIT_OFFSET] == layout.COUNT_OPERAND) | (accessed == 0)
    instructions[:, layout.BIT_OFFSET] += np.where(is_fixed, 0, bit_offsets)
    instructions[is_fixed, layout.STRIDE] = 0
    instructions[:, roles.RESERVATION_BIT] += bit_offsets
    instructions[:, roles.FIRST_OBLIGATION] += copies[:, COPY_BASE]
    instructions[:, roles.RELEASES] += np.where(
        instructions[:, roles.RELEASES] == roles.NO_OBLIGATION, 0, copies[:, COPY_BASE]
    )
    return instructions


class _CallLinker:
    """Generates the instructions of calls and returns, as states after those of `flat`.

    Attributes:
        instructions: the instruction of each added state.
        resolved_states: after `build_arrays`, the replacement of each placeholder, and the
            identity for other states. Index NO_STATE, the last element, maps to NO_STATE.
    """

    def __init__(self, flat: FlatAutomaton, level_mask: int) -> None:
        self.instructions: list[Instruction] = []
        self.resolved_states = np.zeros(0, np.int32)
        self._flat = flat
        self._level_mask = level_mask
        self._successors: list[list[int]] = []
        self._replacements: dict[int, int] = {}

    def connect_unit(self, frame: Frame, start: int, ports: list[int]) -> None:
        """Replace the stubs that call the unit at `start`, and the placeholders of its `ports`."""
        exits = {site: self._take_exits(site, len(ports)) for site, _ in frame.sites}
        if len(exits) == 1:
            [(site, targets)] = exits.items()
            self._replacements |= zip([site.state, *ports], [start, *targets], strict=True)
        if len(exits) <= 1:
            return
        index_fields = [(frame.select_sites(False), frame.bit_offset, frame.stride)]
        if frame.outer_bit_offset is not None:
            index_fields.insert(0, (frame.select_sites(True), frame.outer_bit_offset, 0))
        switches: list[list[int]] = [[] for _ in ports]  # for each port and index field
        for sites, bit_offset, stride in index_fields:
            mask = (1 << count_index_bits(sites)) - 1
            clear_index = Instruction(
                bit_offset, stride, frame.level_bit_offset, clear_mask=mask, role=roles.BOOKKEEPING
            )
            returns = []
            for index, (site, role) in enumerate(sites):
                call = self._add_call(
                    frame, clear_index._replace(addend=index), role, start, exits[site]
                )
                self._replacements[site.state] = call
                returns.append(
                    [self._add_return(frame, role, call, target) for target in exits[site]]
                )
            role = roles.BOOKKEEPING if index_fields[1:] else roles.RETURN
            switch = clear_index._replace(read_mask=mask, successor_count=len(sites), role=role)
            for port_switches, successors in zip(switches, zip(*returns, strict=True), strict=True):
                port_switches.append(self._add_instruction(switch, *successors))
        level_test = Instruction(
            frame.level_bit_offset, read_mask=self._level_mask, successor_count=2, role=roles.RETURN
        )
        for placeholder, port_switches in zip(ports, switches, strict=True):
            self._replacements[placeholder] = (
                self._add_instruction(level_test, *port_switches)
                if port_switches[1:]
                else port_switches[0]
            )

    def _take_exits(self, site: CallSite, port_count: int) -> list[int]:
        """Return the caller's continuation for each port, and disconnect the stub of `site`."""
        edge_offsets, edges = self._flat.edge_offsets, self._flat.edges
        targets = edges[edge_offsets[site.state] : edge_offsets[site.state + 1], TARGET]
        exits: list[int] = targets.tolist()
        targets[:], self._flat.states[site.state, COUNT_LIMIT] = NO_STATE, 0
        return (exits + [NO_STATE] * port_count)[:port_count]

    def _add_call(
        self, frame: Frame, store_index: Instruction, role: int, start: int, exits: list[int]
    ) -> int:
        """Add a call sequence that executes `store_index` and jumps to `start`.

        Return the sequence's first state. That state's number also identifies the obligation that
        the call opens, which is the output that follows the return.
        """
        call = store_index._replace(stride=0) if role == roles.CALL_OUT else store_index
        successor = start
        if role == roles.CALL_DEEPER:
            call = self._make_level_update(frame, 1)._replace(level_limit=frame.max_depth)
            # `level_limit=0` means no limit, so `max_depth=0` needs a failing successor instead.
            successor = self._add_instruction(store_index, start) if frame.max_depth else NO_STATE
        obligation = len(self._flat.states) + len(self._successors)
        max_open_count = frame.max_depth + 1 if store_index.stride else 1
        call = call._replace(
            role=role,
            first_obligation=obligation,
            obligation_count=1,
            reservation_bit=store_index.bit_offset,
            max_open_count=max_open_count,
        )
        return self._add_instruction(call, successor, start, *exits)

    def _add_return(self, frame: Frame, role: int, obligation: int, target: int) -> int:
        """Add a state that releases `obligation`, undoes a call of `role` and jumps to `target`."""
        if target == NO_STATE:
            return NO_STATE
        if role != roles.CALL_DEEPER:
            return self._add_instruction(
                Instruction(role=roles.BOOKKEEPING, releases=obligation), target
            )
        pop = self._make_level_update(frame, -1)._replace(successor_count=2, releases=obligation)
        return self._add_instruction(pop, NO_STATE, target)

    def _make_level_update(self, frame: Frame, addend: int) -> Instruction:
        """Return an instruction that adds `addend` to the level. The caller adds the bound."""
        offset, mask = frame.level_bit_offset, self._level_mask
        return Instruction(
            offset, level_bit_offset=offset, read_mask=mask, addend=addend, role=roles.BOOKKEEPING
        )

    def _add_instruction(self, instruction: Instruction, *successors: int) -> int:
        self.instructions.append(instruction)
        self._successors.append(list(successors))
        return len(self._flat.states) + len(self._successors) - 1

    def build_arrays(self) -> tuple[Int32Array, Int32Array, Int32Array]:
        """Return the edge offsets, edges and states of the automaton with the added states."""
        edge_offsets, edges, states = self._flat[:3]
        resolved = np.arange(len(states) + len(self._successors) + 1, dtype=np.int32)
        resolved[-1] = NO_STATE
        self.resolved_states = resolved
        if not self._replacements:
            return edge_offsets, edges, states
        placeholders = np.fromiter(self._replacements, np.int32)
        resolved[placeholders] = list(self._replacements.values())
        # A replacement can be another placeholder, so resolve the chains by pointer jumping.
        for _ in range(len(placeholders).bit_length()):
            resolved[placeholders] = resolved[resolved[placeholders]]
        offsets = np.fromiter(accumulate(map(len, self._successors), initial=len(edges)), np.int32)
        added_edges = np.zeros((offsets[-1] - offsets[0], 4), np.int32)
        added_edges[:, TARGET] = [target for targets in self._successors for target in targets]
        edges = np.concatenate((edges, added_edges))
        edges[:, TARGET] = resolved[edges[:, TARGET]]
        added_states = make_default_states(len(self._successors), layout.MAX_RUN_LENGTH)
        states = np.concatenate((states, added_states), dtype=np.int32)
        return np.append(edge_offsets, offsets[1:]), edges, states


def _find_next_reading_states(
    edge_offsets: Int32Array, edges: Int32Array, states: Int64Array, instructions: Int64Array
) -> tuple[Int32Array, Int32Array]:
    """Return `next_reading_state` and `continuation_states` of `LinkedAutomaton`.

    `states[i]` is the state that executes `instructions[i]`.
    """
    # Two extra elements make the negative indices DYNAMIC_TARGET and NO_STATE map to themselves.
    next_states = np.arange(len(edge_offsets) + 1, dtype=np.int32)
    next_states[-2:] = DYNAMIC_TARGET, NO_STATE
    if not len(states):
        return next_states[:-2], next_states[:0]
    first = edges[edge_offsets[states], TARGET]
    second = np.where(
        instructions[:, layout.SUCCESSOR_COUNT] > 1,
        edges[:, TARGET].take(edge_offsets[states] + 1, mode="clip"),
        NO_STATE,
    )
    role = instructions[:, roles.ROLE]
    is_fork = (role == roles.LENGTH_TEST) & (first != NO_STATE) & (second != NO_STATE)
    on_success = np.where(first == NO_STATE, second, first)
    next_states[states] = np.where(is_fork | (role == roles.RETURN), DYNAMIC_TARGET, on_success)
    targets = next_states.take(states)
    while ((jumped := next_states.take(targets)) != targets).any():
        next_states[states] = targets = jumped
    is_pop = (role == roles.BOOKKEEPING) & (instructions[:, roles.RELEASES] != roles.NO_OBLIGATION)
    continuations = set(
        next_states.take(np.concatenate((on_success[is_fork | is_pop], second[is_fork]))).tolist()
    )
    return next_states[:-2], np.array(
        [state for state in continuations if state > FINISHED], np.int32
    )
