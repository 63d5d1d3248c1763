"""Translates a syntax tree to an NFA, by Thompson's construction.

The NFA of a subexpression is a *block* of consecutive states. It is entered at its first state, and
exits to the state after its last. Targets are offsets, so blocks are concatenated and repeated by
copying memory. Each copy is counted against `max_states` before it is made. A lookaround becomes an
edge on a symbol that the caller assigns.
"""

from array import array
from collections.abc import Callable

import numpy as np

from fsmcompile.automata.determinize import NO_SINK
from fsmcompile.automata.dfa import EDGE_WIDTH, TARGET, Int32Array
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.nfa import (
    BEGIN,
    COLUMN_COUNT,
    END,
    EPSILON,
    INNER_FAMILY,
    OUTER_FAMILY,
    Nfa,
)
from fsmcompile.regex.charset import ALL_CODE_POINTS, Ranges
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition
from fsmcompile.regex.tree import CharacterSet, Lookaround, Node, fold_tree
from fsmcompile.work import charge_work

# The rows of `Nfa.states`, as raw memory.
Block = bytes

_STATE_BYTES = 4 * COLUMN_COUNT
# An NFA has states with only epsilon edges, so it may exceed `max_states` by this many states.
_EXTRA_NFA_STATES = 1 << 16
_CALL_WORK = 20_000


def build_nfa(
    full_tree: Node,
    prefix_tree: Node | None,
    get_marker: Callable[[Lookaround], int],
    max_states: int,
) -> tuple[Nfa, int]:
    """Return the NFA of the texts that match `full_tree` or start with `prefix_tree`.

    Also returns its sink, the state that reads the text after `prefix_tree`, or NO_SINK.
    `get_marker` returns the symbol of a lookaround.
    """
    charge_work(_CALL_WORK)
    builder = _ThompsonBuilder(get_marker, max_states)
    blocks = [fold_tree(full_tree, builder.build_block), builder.make_state([], label=1)]
    if prefix_tree is not None:
        fork = builder.make_fork(1, 1 + _count_states(*blocks))
        sink = builder.make_state([*ALL_CODE_POINTS[0], 0], label=1)
        blocks = [fork, *blocks, fold_tree(prefix_tree, builder.build_block), sink]
    states = _view_states(bytearray().join(blocks))
    edges = np.array(builder.edges, np.int32).reshape(-1, EDGE_WIDTH)
    return Nfa(states, edges), NO_SINK if prefix_tree is None else len(states) - 1


def _count_states(*blocks: Block) -> int:
    return sum(map(len, blocks)) // _STATE_BYTES


def _view_states(block: Block | bytearray) -> Int32Array:
    return np.frombuffer(block, np.int32).reshape(-1, COLUMN_COUNT)


class _ThompsonBuilder:
    """Builds blocks, and owns the edge array that they share."""

    def __init__(self, get_marker: Callable[[Lookaround], int], max_states: int) -> None:
        self.edges = array("i")
        self._get_marker = get_marker
        self._max_states = max_states
        self._state_count = 0
        self._character_blocks: dict[Ranges, Block] = {}

    def build_block(self, node: Node, parts: list[Block]) -> Block:
        """Return the block of `node`; `parts` are the blocks of its children."""
        match node:
            case CharacterSet():
                return self._build_character_set(node.ranges)
            case Concatenation():
                return b"".join(parts)
            case Alternation():
                return self._build_alternation(parts)
            case Repetition():
                return self._build_repetition(parts[0], node.min_count, node.max_count)
            case Lookaround():
                symbol = self._get_marker(node)
                return self._build_character_set(((symbol, symbol),))

    def make_state(self, edge_fields: list[int], label: int = 0) -> Block:
        """Return a block of one state. `edge_fields` lists the fields of its edges, flattened."""
        begin = len(self.edges) // EDGE_WIDTH
        self.edges.extend(edge_fields)
        return array("i", (begin, len(self.edges) // EDGE_WIDTH, label, 0, 0)).tobytes()

    def make_fork(self, *offsets: int) -> Block:
        """Return a block of one state that has an epsilon edge to each of `offsets`."""
        self._charge_states(1)
        return self.make_state(
            [field for offset in offsets for field in (EPSILON, EPSILON, offset)]
        )

    def _charge_states(self, state_count: int) -> None:
        self._state_count += state_count
        if self._state_count > self._max_states + _EXTRA_NFA_STATES:
            raise make_state_limit_error(self._max_states)

    def _build_character_set(self, ranges: Ranges) -> Block:
        self._charge_states(1)
        if ranges not in self._character_blocks:
            self._character_blocks[ranges] = self.make_state(
                [field for span in ranges for field in (*span, 1)]
            )
        return self._character_blocks[ranges]

    def _build_alternation(self, parts: list[Block]) -> Block:
        total_size = _count_states(*parts) + len(parts)
        blocks, entry_offsets, position = [], [], 1
        for part in parts:
            entry_offsets.append(position)
            position += _count_states(part) + 1
            blocks += [
                part,
                self.make_fork(total_size - position + 1) if position <= total_size else b"",
            ]
        return b"".join([self.make_fork(*entry_offsets), *blocks])

    def _build_repetition(self, body: Block, min_count: int, max_count: int | None) -> Block:
        size = _count_states(body)
        if size == 0 or max_count == 0:
            return b""
        self._charge_states(size * max((min_count if max_count is None else max_count) - 1, 0))
        if max_count is None:
            loop = body * max(min_count, 1) + self.make_fork(-size, 1)
            return loop if min_count else self.make_fork(1, size + 2) + loop
        if min_count == max_count:
            return body * min_count
        # From the last required copy on, each may be the final one.
        copy_count = max_count - max(min_count - 1, 0)
        tail = self._build_optional_copies(body, copy_count) if copy_count > 1 else body
        return (
            body * (min_count - 1) + tail
            if min_count
            else self.make_fork(1, _count_states(tail) + 1) + tail
        )

    def _build_optional_copies(self, body: Block, copy_count: int) -> Block:
        """Return the block of 1 to `copy_count` matches of `body`.

        Each state of `body` and its later copies form a family (see `Nfa`).
        """
        self._charge_states(copy_count)
        stride = _count_states(body) + 1
        starts = np.arange(copy_count, dtype=np.int32) * stride
        states = np.zeros((copy_count, stride, COLUMN_COUNT), np.int32)
        states[:, :-1] = _view_states(body)
        family = OUTER_FAMILY if states[0, :, INNER_FAMILY].any() else INNER_FAMILY
        states[:, :, family] = starts[:, None]

        # After each copy comes a fork, to the next copy and to the end.
        forks = np.full((copy_count, 2, EDGE_WIDTH), EPSILON, np.int32)
        forks[:, 0, TARGET], forks[:, 1, TARGET] = 1, starts[::-1] + 1
        states[:, -1, BEGIN] = len(self.edges) // EDGE_WIDTH + 2 * np.arange(copy_count)
        states[:, -1, END] = states[:, -1, BEGIN] + 2
        self.edges.frombytes(forks.tobytes())
        return states.tobytes()
