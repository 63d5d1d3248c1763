"""Converts a DFA over code points to a DFA over the bytes that encode them.

Each encoding is described by a *decoder*, a decision tree in which every byte narrows the interval
of code points that the current character can be. Every state of the input is walked through the
decoder. The input's states become *boundary states*, which lie between characters. The *inner
states*, within a character, are interned, so none is duplicated, and each can complete its
character. Surrogates have no encoding.

In the output, a boundary state is followed by the inner states that no later boundary state uses.
So all iterations of an unrolled repetition have the same layout.
"""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsmcompile.automata.dfa import (
    EDGE_WIDTH,
    FIRST_TOKEN,
    HIGH,
    LOW,
    MAX_CODE_POINT,
    TARGET,
    BoolArray,
    Dfa,
    Int32Array,
    find_edge,
)
from fsmcompile.automata.interning import (
    FULL,
    InternTable,
    get_interned_sequences,
    intern_sequence,
    make_intern_table,
)
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.work import charge_work
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.jit.decorators import kernel

# A named token is encoded as the three base-128 digits of its id, which are symbols above the
# bytes. The first digit has its own symbols, so that no token can begin within another's encoding.
FIRST_DIGIT, _LATER_DIGIT, SYMBOL_COUNT = 256, 384, 512
_DIGIT_BASE = 128

_EDGES_PER_STATE = 8
_CALL_WORK, _ELEMENT_WORK = 400_000, 55
_MAX_CHARACTER_BYTES = len(r"\ud83d\ude00")
_CODE_POINT_COUNT = MAX_CODE_POINT + 1
_SHORT_ESCAPES = dict(zip('"\\bfnrt', '"\\\b\f\n\r\t', strict=True))

# A `_DecoderBranch` as a record. `first_child` is the index of the first of its children.
_BRANCH_DTYPE = np.dtype(
    [(name, np.int32) for name in ("low", "high", "offset", "span", "first_child")], align=True
)
# The variables of `_encode_states` that are saved while it visits the children of a branch.
_FRAME_DTYPE = np.dtype(
    [(name, np.int32) for name in ("branch", "interval_start", "row_start", "low", "high")],
    align=True,
)
# The fields of the last pending edge, as offsets from the end of the pending edges.
_LAST_LOW, _LAST_HIGH, _LAST_TARGET = range(-EDGE_WIDTH, 0)


class Encoding(Enum):
    """How characters are encoded as bytes."""

    UTF8 = auto()
    """Strict UTF-8, and named tokens."""
    JSON = auto()
    """The content of a JSON string, as `json.dumps(ensure_ascii=False)` writes it."""
    JSON_ESCAPES = auto()
    """The content of a JSON string, with every escape that JSON allows."""


def encode_dfa(dfa: Dfa, encoding: Encoding, max_states: int) -> tuple[Dfa, BoolArray]:
    """Return the byte DFA of `dfa` in `encoding`, and whether each state is a boundary state.

    The boundary states are the states of `dfa`, in order and with their labels. Inner states have
    label 0.
    """
    decoder = _build_decoder(encoding)
    boundary_rows = np.empty(len(dfa), np.int32)
    stack = np.empty(_MAX_CHARACTER_BYTES, _FRAME_DTYPE)
    pending = np.empty(_MAX_CHARACTER_BYTES * 256 * EDGE_WIDTH, np.int32)
    for capacity in generate_capacities(len(dfa) + len(dfa.edges) + 64, max_states):
        max_items = EDGE_WIDTH * _EDGES_PER_STATE * capacity
        table = make_intern_table(min(capacity, max_states), max_items)
        is_complete = _encode_states(
            dfa.edge_offsets, dfa.edges, decoder, stack, pending, table, boundary_rows
        )
        offsets, items = get_interned_sequences(table)
        charge_work(_CALL_WORK + _ELEMENT_WORK * len(items))
        if is_complete:
            break
    else:
        raise make_state_limit_error(max_states)

    # The table holds the states and their edges in reverse order.
    state_count = len(offsets) - 1
    boundaries = state_count - 1 - boundary_rows
    edges = items.reshape(-1, EDGE_WIDTH)[::-1].copy()
    targets = edges[:, TARGET]
    targets[:] = np.concatenate((boundaries, np.arange(state_count, dtype=np.int32)))[targets]
    labels, is_boundary = np.zeros(state_count, np.int32), np.zeros(state_count, np.bool_)
    labels[boundaries], is_boundary[boundaries] = dfa.labels, True
    return Dfa((offsets[-1] - offsets[::-1]) // EDGE_WIDTH, edges, labels), is_boundary


class _DecoderBranch(NamedTuple):
    """The bytes `low` to `high`, each of which narrows the character to `span` code points.

    The interval of byte `low` starts `offset` code points after the start of the parent's interval,
    and those of the other bytes follow consecutively. `children` read the next byte; the last byte
    of a character has none.
    """

    low: int
    high: int
    offset: int
    span: int
    children: tuple["_DecoderBranch", ...] = ()


def _make_byte_branch(
    char: str, offset: int, span: int, *children: _DecoderBranch
) -> _DecoderBranch:
    return _DecoderBranch(ord(char), ord(char), offset, span, children)


def _make_continuation_branches(
    byte_count: int, low: int = 0x80, high: int = 0xBF
) -> tuple[_DecoderBranch, ...]:
    """Return the branches of `byte_count` UTF-8 continuation bytes, the first in `low`..`high`."""
    if byte_count == 0:
        return ()
    span = 64 ** (byte_count - 1)
    children = _make_continuation_branches(byte_count - 1)
    return (_DecoderBranch(low, high, (low - 0x80) * span, span, children),)


def _make_multibyte_branches() -> list[_DecoderBranch]:
    """Return the branches of the well-formed UTF-8 sequences above ASCII."""
    return [
        _DecoderBranch(0xC2, 0xDF, 0x80, 0x40, _make_continuation_branches(1)),
        _DecoderBranch(0xE0, 0xE0, 0, 0x1000, _make_continuation_branches(2, low=0xA0)),
        _DecoderBranch(0xE1, 0xEC, 0x1000, 0x1000, _make_continuation_branches(2)),
        _DecoderBranch(0xED, 0xED, 0xD000, 0x1000, _make_continuation_branches(2, high=0x9F)),
        _DecoderBranch(0xEE, 0xEF, 0xE000, 0x1000, _make_continuation_branches(2)),
        _DecoderBranch(0xF0, 0xF0, 0, 0x40000, _make_continuation_branches(3, low=0x90)),
        _DecoderBranch(0xF1, 0xF3, 0x40000, 0x40000, _make_continuation_branches(3)),
        _DecoderBranch(0xF4, 0xF4, 0x100000, 0x40000, _make_continuation_branches(3, high=0x8F)),
    ]


def _make_hex_branches(
    min_value: int, max_value: int, offset: int, span: int, *children: _DecoderBranch
) -> list[_DecoderBranch]:
    """Return the branches of one hexadecimal digit, in either case, with a value in the range."""
    branches = []
    for zero_byte, low, high in (
        (ord("0"), 0, 9),
        (ord("A") - 10, 10, 15),
        (ord("a") - 10, 10, 15),
    ):
        low, high = max(low, min_value), min(high, max_value)
        if low <= high:
            start = offset + (low - min_value) * span
            branches.append(
                _DecoderBranch(zero_byte + low, zero_byte + high, start, span, children)
            )
    return branches


def _make_unicode_escape_branches() -> list[_DecoderBranch]:
    """Return the branches after `\\u`: four digits, or a surrogate pair."""
    two_digits = _make_hex_branches(0, 15, 0, 0x10, *_make_hex_branches(0, 15, 0, 1))
    three_digits = _make_hex_branches(0, 15, 0, 0x100, *two_digits)
    low_digits = _make_hex_branches(
        0xD, 0xD, 0, 0x400, *_make_hex_branches(0xC, 0xF, 0, 0x100, *two_digits)
    )
    low_surrogate = _make_byte_branch("\\", 0, 0x400, _make_byte_branch("u", 0, 0x400, *low_digits))
    high_digits = _make_hex_branches(
        0, 15, 0, 0x4000, *_make_hex_branches(0, 15, 0, 0x400, low_surrogate)
    )
    after_d = _make_hex_branches(0, 7, 0xD000, 0x100, *two_digits)
    after_d += _make_hex_branches(8, 0xB, 0x10000, 0x40000, *high_digits)
    return [
        *_make_hex_branches(0, 0xC, 0, 0x1000, *three_digits),
        *_make_hex_branches(0xD, 0xD, 0, _CODE_POINT_COUNT, *after_d),
        *_make_hex_branches(0xE, 0xF, 0xE000, 0x1000, *three_digits),
    ]


def _make_control_escape_branches() -> list[_DecoderBranch]:
    """Return the branches after `\\u` for the control characters that have no short escape."""
    third_digits = []
    for base in (0, 0x10):
        values = [value for value in range(16) if chr(base + value) not in _SHORT_ESCAPES.values()]
        fourth_digits = [_make_byte_branch(f"{value:x}", value, 1) for value in values]
        third_digits.append(_make_byte_branch(f"{base >> 4}", base, 0x10, *fourth_digits))
    return [_make_byte_branch("0", 0, 0x20, _make_byte_branch("0", 0, 0x20, *third_digits))]


def _make_token_branch() -> _DecoderBranch:
    last = _DecoderBranch(_LATER_DIGIT, SYMBOL_COUNT - 1, 0, 1)
    middle = last._replace(span=_DIGIT_BASE, children=(last,))
    return _DecoderBranch(FIRST_DIGIT, _LATER_DIGIT - 1, FIRST_TOKEN, _DIGIT_BASE**2, (middle,))


def encode_token_ids(tokens: Int32Array) -> Int32Array:
    """Return the three digit symbols of each id in `tokens`, as an array of shape [tokens, 3]."""
    digits = tokens[:, None] // (_DIGIT_BASE**2, _DIGIT_BASE, 1) % _DIGIT_BASE
    return np.array(digits + np.array((FIRST_DIGIT, _LATER_DIGIT, _LATER_DIGIT)), np.int32)


def _make_character_branches(encoding: Encoding) -> list[_DecoderBranch]:
    """Return the branches on the first byte of a character in `encoding`."""
    if encoding is Encoding.UTF8:
        return [_DecoderBranch(0, 0x7F, 0, 1), *_make_multibyte_branches(), _make_token_branch()]
    escapes = [_make_byte_branch(letter, ord(char), 1) for letter, char in _SHORT_ESCAPES.items()]
    if encoding is Encoding.JSON:
        escapes.append(_make_byte_branch("u", 0, 0x20, *_make_control_escape_branches()))
    else:
        escapes += [
            _make_byte_branch("/", ord("/"), 1),
            _make_byte_branch("u", 0, _CODE_POINT_COUNT, *_make_unicode_escape_branches()),
        ]
    escape_span = max(escape.offset + escape.span for escape in escapes)
    unescaped = [
        _DecoderBranch(low, high, low, 1)
        for low, high in ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7F))
    ]
    return [
        *unescaped,
        _make_byte_branch("\\", 0, escape_span, *escapes),
        *_make_multibyte_branches(),
    ]


@cache
def _build_decoder(encoding: Encoding) -> NDArray[Any]:
    """Return the decoder of `encoding` as an array of `_BRANCH_DTYPE`.

    Sibling branches are consecutive, in descending byte order, and end with a record whose `span`
    is 0. The branches on the first byte start at index 0, so a `first_child` of 0 means none.
    """
    records: list[tuple[int, ...]] = []
    start_indices: dict[tuple[_DecoderBranch, ...], int] = {(): 0}

    def add_siblings(siblings: tuple[_DecoderBranch, ...]) -> int:
        if siblings not in start_indices:
            start = start_indices[siblings] = len(records)
            records.extend([(0, 0, 0, 0, 0)] * (len(siblings) + 1))
            for index, branch in enumerate(sorted(siblings, reverse=True), start):
                first_child = add_siblings(branch.children)
                records[index] = branch.low, branch.high, branch.offset, branch.span, first_child
        return start_indices[siblings]

    add_siblings(tuple(_make_character_branches(encoding)))
    return np.array(records, _BRANCH_DTYPE)


@kernel
def _encode_states(
    edge_offsets: Int32Array,
    edges: Int32Array,
    decoder: NDArray[Any],
    stack: NDArray[Any],
    pending: Int32Array,
    table: InternTable,
    boundary_rows: Int32Array,
) -> bool:
    """Write the edges of each byte state to `table` as one row, in reverse order.

    Each input state is walked depth-first through `decoder`, from the highest byte down.
    `pending[:pending_size]` holds the edges of the unfinished byte states; those of the deepest
    start at `row_start`. An edge's target is an input state, or the bitwise complement of an inner
    state's row index. `boundary_rows` receives the row index of each input state.

    Returns False if `table` is full.
    """
    for state in range(len(boundary_rows) - 1, -1, -1):
        depth = branch = interval_start = row_start = pending_size = 0
        high = decoder[0].high
        while True:
            min_byte, span = decoder[branch].low, decoder[branch].span
            if span == 0:  # The deepest byte state is complete: resume its parent.
                row = (
                    intern_sequence(table, pending[row_start:pending_size], depth > 0)
                    if pending_size > row_start or not depth
                    else 0
                )
                if row == FULL:
                    return False
                if depth == 0:
                    boundary_rows[state] = row
                    break
                target, has_edge, pending_size = ~row, pending_size > row_start, row_start
                depth -= 1
                frame = stack[depth]
                branch, interval_start = frame.branch, frame.interval_start
                row_start, low, high = frame.row_start, frame.low, frame.high
            elif high < min_byte:
                branch += 1
                high = decoder[branch].high
                continue
            else:
                # Byte `high` selects `span` code points from `code_point` on. Extend the range down
                # to `low` while the intervals lie within one input edge, or between two.
                code_point = interval_start + decoder[branch].offset + (high - min_byte) * span
                edge = find_edge(edge_offsets, edges, np.int32(state), np.int32(code_point))
                has_edge = edge < edge_offsets[state + 1] and edges[edge, LOW] < code_point + span
                if not has_edge:
                    run_start = edges[edge - 1, HIGH] + 1 if edge > edge_offsets[state] else 0
                else:
                    is_covered = edges[edge, HIGH] >= code_point + span - 1
                    run_start = edges[edge, LOW] if is_covered else code_point
                low = max(min_byte, high - max(code_point - run_start, 0) // span)
                if has_edge and decoder[branch].first_child:
                    frame = stack[depth]
                    frame.branch, frame.interval_start = branch, interval_start
                    frame.row_start, frame.low, frame.high = row_start, low, high
                    depth += 1
                    branch = decoder[branch].first_child
                    interval_start, row_start, high = code_point, pending_size, decoder[branch].high
                    continue
                target = edges[edge, TARGET] if has_edge else 0
            if has_edge:  # Extend the last pending edge downwards if possible, or add one.
                if (
                    pending_size == row_start
                    or pending[pending_size + _LAST_TARGET] != target
                    or pending[pending_size + _LAST_LOW] != high + 1
                ):
                    pending_size += EDGE_WIDTH
                    pending[pending_size + _LAST_HIGH] = high
                    pending[pending_size + _LAST_TARGET] = target
                pending[pending_size + _LAST_LOW] = low
            high = low - 1
    return True
