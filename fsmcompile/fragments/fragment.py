"""Fragments: byte automata that share components, as in a recursive state machine.

A fragment has local states and *calls* to other fragments. Its exits are numbered *ports*, which
each call connects to addresses in the caller. Calls are inlined only by `link_fragment`, so the
size of an automaton is known before anything is copied. A *procedure* is a fragment that is never
inlined: its callers contain a stub, and its return address is stored in the state's memory.

A fragment may own some bits of that memory, and its callees use the bits after them. The bits are
all 0 both when the fragment is entered and when it is left.

A *run* is a sequence of bytes whose length the state's *count* measures, such as the body of a
string. An edge's *action* is its effect on the count. Action 0 ends the run and resets the count.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate
from operator import attrgetter, iadd
from typing import Final, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fsmcompile.automata.dfa import Dfa, Int32Array
from fsmcompile.automata.encoding import FIRST_DIGIT
from fsmcompile.automata.graph import list_postorder
from fsmcompile.fragments.instructions import STUB, Instruction
from fsmcompile.work import charge_work
from fsmruntime.core.layout import MAX_RUN_LENGTH, Int64Array

# Columns of an edge, which reads the symbols from LOW to HIGH inclusive.
LOW: Final = 0
HIGH: Final = 1
TARGET: Final = 2
ACTION: Final = 3

# Flags of an action.
KEEP_COUNTER: Final = 1  # continue the current run instead of resetting the count
INCREMENT_COUNTER: Final = 2  # add 1 to the count, after any reset
PEEK: Final = 4  # on a one-byte edge to a port: the port's target state reads the byte instead
# With INCREMENT_COUNTER: a token adds at most 1, regardless of how many such edges it takes.
ONCE_PER_TOKEN: Final = 8

# Columns of a state.
COUNT_LIMIT: Final = 0  # the maximum count of the state's run
ACCEPTING: Final = 1
# The address of a state whose edges apply to the bytes for which this state has no edge. That state
# has no fallback itself. If it is a later state, it shares this state's run. If it is a port, this
# state is in a number and the fallback reads what follows the number: it starts a new run, and
# reads neither digits nor any byte that this state reads.
FALLBACK: Final = 2
LEXEME_STATE: Final = 3  # the corresponding state of the fragment's lexeme, or NO_STATE
# 1 + the index of the state's instruction, or 0. An instruction's edges are its successors.
INSTRUCTION: Final = 4
SEARCH_HINT: Final = 5  # for the distance search: 0, INSIDE_MEMBER, or MEMBER_BOUNDARY + n
STATE_WIDTH: Final = 6

# The state is between a member boundary and the instruction that releases an obligation, so its
# distance may be that of a path that releases one.
INSIDE_MEMBER: Final = 1
# A *member boundary* is a state between the members of an array or object, with a count of 0. The
# hint MEMBER_BOUNDARY + n guarantees two properties. While an obligation is open, some path from
# the state releases one and returns to the state. And at most n of the bits that guard the members
# are set.
MEMBER_BOUNDARY: Final = 2
UNLIMITED_SET_BITS: Final = 1 << 30  # the n that makes no guarantee about the bits

# An *address* is a local state, NO_STATE, a port (see `encode_port`), or a state inside a call.
# The last is `((call index + 1) << CALL_SHIFT) + offset`.
NO_STATE: Final = -1
CALL_SHIFT: Final = 32

Edge = tuple[int, int, int, int]
Key = TypeVar("Key")


def encode_port(number: int) -> int:
    """Return the address of port `number`. The function is its own inverse."""
    return -2 - number


class PortMap(Generic[Key]):
    """Assigns a port address to each key on first lookup. `no_state_key` maps to NO_STATE."""

    def __init__(self, no_state_key: Key) -> None:
        self._addresses = {no_state_key: NO_STATE}

    def __getitem__(self, key: Key) -> int:
        return self._addresses.setdefault(key, encode_port(len(self._addresses) - 1))

    @property
    def keys(self) -> list[Key]:
        """The key of each port, in port order."""
        return list(self._addresses)[1:]


def has_token_id_edges(edges: NDArray[np.integer]) -> bool:
    """Return whether any of `edges` reads a digit of a token id."""
    return bool(edges[:, HIGH].max(initial=0) >= FIRST_DIGIT)


def pack_rows(values: list[int], width: int) -> Int64Array:
    """Return `values` as an array with `width` columns, three times faster than `np.array`."""
    packed = bytearray(struct.pack(f"{len(values)}q", *values))
    return np.ndarray((len(values) // width, width), np.int64, packed)


def make_default_states(state_count: int, count_limit: int) -> Int64Array:
    """Return `state_count` non-accepting states with no fallback, lexeme state or instruction."""
    states = np.zeros((state_count, STATE_WIDTH), np.int64)
    states[:, COUNT_LIMIT] = count_limit
    states[:, FALLBACK] = states[:, LEXEME_STATE] = NO_STATE
    return states


@dataclass(frozen=True, eq=False)
class Lexeme:
    """States whose KEEP_COUNTER edges are the same in every copy, such as a string's body.

    The vocabulary is walked once per lexeme. A copy may add edges without KEEP_COUNTER, but only
    on bytes for which the lexeme has such an edge too.
    """

    edge_offsets: Int32Array  # [states + 1]
    edges: Int32Array  # [edges, 4]
    count_limit: int = MAX_RUN_LENGTH  # an upper bound on the COUNT_LIMIT of every copy
    markers: str | None = None  # if set, only special tokens whose text occurs in it are read

    @classmethod
    def from_dfa(cls, dfa: Dfa, actions: Int32Array, exits: Sequence[tuple[int, int]]) -> "Lexeme":
        """Convert `dfa` to a lexeme in which edge i has the action `actions[i]`.

        For each (byte, action) in `exits`, every state with a label n > 0 gets an edge to port
        n - 1.
        """
        labelled = np.flatnonzero(dfa.labels)
        exit_edges = np.empty((len(labelled), len(exits), 4), np.int32)
        exit_edges[:] = np.array([(byte, byte, 0, action) for byte, action in exits]).reshape(-1, 4)
        exit_edges[:, :, TARGET] = encode_port(-1) - dfa.labels[labelled, None]
        insertion_indices = np.repeat(dfa.edge_offsets[labelled + 1], len(exits))
        dfa_edges = np.column_stack((dfa.edges, actions))
        edges = np.insert(dfa_edges, insertion_indices, exit_edges.reshape(-1, 4), 0)
        edge_offsets = dfa.edge_offsets.copy()
        edge_offsets[1:] += np.cumsum(dfa.labels != 0, dtype=np.int32) * len(exits)
        return cls(edge_offsets, edges.astype(np.int32, copy=False))

    def __len__(self) -> int:
        return len(self.edge_offsets) - 1

    def to_fragment(
        self, count_limit: int, accepting: NDArray[np.bool_] | bool = False
    ) -> "Fragment":
        """Return a fragment that consists of this lexeme, with `count_limit` on every run."""
        states = make_default_states(len(self), count_limit)
        states[:, ACCEPTING] = accepting
        states[:, LEXEME_STATE] = np.arange(len(self))
        return Fragment(self.edge_offsets, self.edges, states, self)


class FragmentCall(NamedTuple):
    """One use of `fragment`, which linking replaces by a copy."""

    fragment: "Fragment"
    exits: tuple[int, ...]  # the caller's address for each of the fragment's ports


@dataclass(eq=False)
class Procedure:
    """A fragment that is called through a stub, and never inlined.

    Attributes:
        max_depth: the maximum number of levels of a recursion through the procedure.
        always_deeper: whether every call within that recursion increments the level. Otherwise
            only the calls that close a cycle do.
    """

    max_depth: int
    always_deeper: bool = False
    body: "Fragment" = field(init=False)

    def make_stub(self, port_count: int) -> "Fragment":
        """Return a fragment that calls the procedure and exposes its first `port_count` ports."""
        builder = FragmentBuilder()
        start = builder.add_instruction(
            Instruction(role=STUB), *map(encode_port, range(port_count))
        )
        return replace(builder.build_fragment(start), procedure=self)


@dataclass(eq=False)
class Fragment:
    """An immutable component of an automaton.

    A state's *offset* is its index after inlining: the local states come first, and then the states
    of each call in order.

    Attributes:
        edge_offsets: [local states + 1]; the index in `edges` of each state's first edge.
        edges: [edges, 4]; the symbol ranges of a state are disjoint, and targets are addresses.
        states: [local states, STATE_WIDTH].
        start: the offset of the start state. The constructor takes an address.
        bit_count: the number of memory bits that the fragment owns.
        procedure: the procedure that the fragment calls, if it is a stub.
        is_callable: whether it may become a procedure: it is entered only at its start, and is
            left only by reading a closing quote or bracket.
        call_offsets: the offset of the first state of each call.
        size: the number of states after inlining. `edge_count`, `instruction_count` and
            `total_bit_count` include the calls too.
        max_stub_ports: the maximum number of ports of any stub after inlining.
        callees: the distinct fragments of `calls`.
        callees_with_stubs: the callees that contain a stub.
    """

    edge_offsets: Int32Array
    edges: NDArray[np.integer]
    states: Int64Array
    lexeme: Lexeme | None = None
    calls: Sequence[FragmentCall] = ()
    start: int = 0
    instructions: Sequence[Instruction] = ()
    bit_count: int = 0
    procedure: Procedure | None = None
    is_callable: bool = False

    def __post_init__(self) -> None:
        self.call_offsets: list[int] = []
        self.size, self.edge_count = len(self.states), len(self.edges)
        self.instruction_count, callee_bit_count = len(self.instructions), 0
        self.max_stub_ports = len(self.edges) if self.procedure else 0
        self.callees: dict[Fragment, None] = {}
        self.callees_with_stubs: dict[Fragment, None] = {}
        for callee, _ in self.calls:
            self.callees[callee] = None
            self.call_offsets.append(self.size)
            self.size += callee.size
            self.edge_count += callee.edge_count
            if callee.instruction_count:
                self.instruction_count += callee.instruction_count
                callee_bit_count = max(callee_bit_count, callee.total_bit_count)
            if callee.max_stub_ports:
                self.max_stub_ports = max(self.max_stub_ports, callee.max_stub_ports)
                self.callees_with_stubs[callee] = None
        self.total_bit_count: int = self.bit_count + callee_bit_count
        self.start = self.to_offset(self.start)

    def to_offset(self, address: int) -> int:
        """Convert the `address` of a local state, or of a state inside a call, to its offset."""
        call, offset = divmod(address, 1 << CALL_SHIFT)
        return offset + self.call_offsets[call - 1] if call else offset

    def to_address(self, offset: int) -> int:
        """Convert a state's `offset` to its address."""
        call = bisect_right(self.call_offsets, offset)
        return (call << CALL_SHIFT) + offset - self.call_offsets[call - 1] if call else offset

    def get_edges(self, offset: int) -> list[Edge]:
        """Return the edges of the state at `offset` and of its fallback, without KEEP_COUNTER.

        Each target is an offset or a port. The state must not be an instruction or in a number.
        """
        call, state = divmod(self.to_address(offset), 1 << CALL_SHIFT)
        if call:
            (callee, exits), base = self.calls[call - 1], call << CALL_SHIFT
            edges = relocate_edges(callee.get_edges(state), base, exits)
        else:
            edges = self.edges[self.edge_offsets[state] : self.edge_offsets[state + 1]].tolist()
        edges = [
            (low, high, self.to_offset(target) if target >= 0 else target, action & ~KEEP_COUNTER)
            for low, high, target, action in edges
        ]
        if not call and (fallback := int(self.states[state, FALLBACK])) != NO_STATE:
            return overlay_edges(self.get_edges(self.to_offset(fallback)), edges)
        return edges

    @cached_property
    def start_edges(self) -> list[Edge]:
        """The edges of the start state, except those on whitespace."""
        return [edge for edge in self.get_edges(self.start) if edge[LOW] > ord(" ")]


def relocate_edges(edges: Iterable[Edge], base: int, exits: Sequence[int]) -> list[Edge]:
    """Translate a callee's `edges` to the caller's addresses.

    `base` is the address of the call, and `exits` has the caller's address for each port.
    """
    return [
        (low, high, base + target, action)
        if target >= 0
        else (low, high, target if target == NO_STATE else exits[encode_port(target)], action)
        for low, high, target, action in edges
    ]


def index_edges_by_symbol(edges: Iterable[Edge]) -> dict[int, tuple[int, int]]:
    """Map each symbol that `edges` read to its target and action."""
    return {
        symbol: (target, action)
        for low, high, target, action in edges
        for symbol in range(low, high + 1)
    }


def overlay_edges(defaults: Iterable[Edge], overrides: Iterable[Edge]) -> list[Edge]:
    """Return the edges of `overrides`, and those of `defaults` for all other symbols."""
    edges: list[Edge] = []
    for symbol, transition in sorted(
        (index_edges_by_symbol(defaults) | index_edges_by_symbol(overrides)).items()
    ):
        extends_last = edges and edges[-1][HIGH:] == (symbol - 1, *transition)
        edges.append((edges.pop()[LOW] if extends_last else symbol, symbol, *transition))
    return edges


_FRAGMENT_WORK, _PART_WORK = 60_000, 3000


class FragmentBuilder:
    """Collects a fragment's states, edges and calls. The user sets `bit_count`."""

    def __init__(self, lexeme: Lexeme | None = None) -> None:
        self.bit_count = 0
        self._lexeme = lexeme
        self._instructions: list[Instruction] = []
        self._states: list[int] = []
        self._edges: list[list[int]] = []
        self._calls: dict[FragmentCall, int] = {}

    def add_state(
        self,
        count_limit: int = 0,
        lexeme_state: int = NO_STATE,
        accepting: bool = False,
        search_hint: int = 0,
    ) -> int:
        """Add a state without edges, and return its address."""
        self._states += count_limit, accepting, NO_STATE, lexeme_state, 0, search_hint
        self._edges.append([])
        return len(self._edges) - 1

    def set_search_hint(self, state: int, search_hint: int) -> None:
        self._states[state * STATE_WIDTH + SEARCH_HINT] = search_hint

    def add_instruction(self, instruction: Instruction, *successors: int) -> int:
        """Add a state that executes `instruction`, and return its address.

        A successor of NO_STATE means that the instruction fails on that branch.
        """
        self._instructions.append(instruction)
        self._states += MAX_RUN_LENGTH, 0, NO_STATE, NO_STATE, len(self._instructions), 0
        self._edges.append([value for target in successors for value in (0, 0, target, 0)])
        return len(self._edges) - 1

    def add_edge(self, source: int, byte: int, target: int) -> None:
        self._extend_edges(source, (byte, byte, target, 0))

    def add_edges(self, source: int, edges: Iterable[Edge], base: int = 0) -> None:
        """Add `edges` to `source`. Their targets are relative to the address `base`."""
        values: list[int] = []
        for low, high, target, action in edges:
            values += low, high, base + target, action
        self._extend_edges(source, values)

    def _extend_edges(self, source: int, values: Sequence[int]) -> None:
        self._edges[source] += values

    def add_path(self, source: int, symbols: Sequence[int], target: int) -> None:
        """Add a chain of states that reads `symbols` from `source` to `target`."""
        for symbol in symbols[:-1]:
            self.add_edge(source, symbol, source := self.add_state())
        self.add_edge(source, symbols[-1], target)

    def add_prefix(self, symbols: Sequence[int], target: int) -> int:
        """Return the address of a state from which `symbols` lead to `target`."""
        if symbols:
            self.add_path(source := self.add_state(), symbols, target)
        return source if symbols else target

    def add_call(self, fragment: Fragment, exits: Iterable[int]) -> int:
        """Call `fragment`, and return the address of the callee's state at offset 0.

        `exits` has the target of each port. Calls with equal arguments share one copy.
        """
        address = (len(self._calls) + 1) << CALL_SHIFT
        return self._calls.setdefault(FragmentCall(fragment, tuple(exits)), address)

    def enter_fragment(self, fragment: Fragment, exits: Iterable[int]) -> int:
        """Call `fragment` as `add_call` does, and return the address of its start state."""
        return self.add_call(fragment, exits) + fragment.start

    def splice_fragment(self, source: int, fragment: Fragment, exits: Iterable[int]) -> None:
        """Call `fragment` as `add_call` does, and copy its `start_edges` to `source`."""
        self.add_edges(source, fragment.start_edges, self.add_call(fragment, exits))

    def build_fragment(self, start: int) -> Fragment:
        """Return the finished fragment, whose start state has the address `start`."""
        offsets = np.array(
            [*accumulate([len(values) >> 2 for values in self._edges], initial=0)], np.int32
        )
        edges = pack_rows(reduce(iadd, self._edges, list[int]()), 4)
        states = pack_rows(self._states, STATE_WIDTH)
        calls = list(self._calls)
        part_count = len(states) + len(edges) // 8 + sum(1 + len(call.exits) // 8 for call in calls)
        charge_work(_FRAGMENT_WORK + _PART_WORK * part_count)
        return Fragment(
            offsets, edges, states, self._lexeme, calls, start, self._instructions, self.bit_count
        )


def count_copies(root: Fragment) -> dict[Fragment, int]:
    """Return how many times each fragment is inlined into `root`, with callers before callees."""
    copies = dict.fromkeys(reversed(list_postorder([root], attrgetter("callees"), set())), 0)
    copies[root] = 1
    for fragment, count in copies.items():
        for callee, _ in fragment.calls:
            copies[callee] += count
    return copies


def count_ports(fragment: Fragment) -> int:
    """Return 1 + the highest port number that an edge or a call of `fragment` leads to."""
    addresses = [int(fragment.edges[:, TARGET].min(initial=NO_STATE))]
    addresses += (min(call.exits, default=NO_STATE) for call in fragment.calls)
    return NO_STATE - min(addresses)


def find_procedures(root: Fragment) -> list[Procedure]:
    """Return all procedures that `root` can call, directly or transitively."""

    def get_successors(fragment: Fragment) -> Iterable[Fragment]:
        return [fragment.procedure.body] if fragment.procedure else fragment.callees_with_stubs

    fragments = reversed(list_postorder([root], get_successors, set()))
    return list({fragment.procedure: None for fragment in fragments if fragment.procedure})


def count_total_states(root: Fragment) -> int:
    """Return the number of states of `root` and of all its procedures, after inlining."""
    return root.size + sum(procedure.body.size for procedure in find_procedures(root))
