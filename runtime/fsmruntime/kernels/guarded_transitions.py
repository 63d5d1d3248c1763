"""Precomputes the checks of phase 3 of the mask fill (see `masks`).

A *check* is a variable-length record for one transition group whose outcome can depend on the
memory: its target is an instruction, or an ordinary node without an unconditional distance bound.
The record has a fixed header, followed by *terms* that spare the mask fill most of the evaluation:

- An ordinary target has *bound terms*. Each is the guard of one distance bound, reduced to at most
  one memory bit that must be 0 and one that must be 1. If a term is satisfied, the target is live.
- An instruction has *entry terms*, one for each entry that can still fail after the instructions
  succeed, under a nonbinding budget. The term holds the transition of the entry's suffix.
"""

from typing import Final

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import DEAD, Int32Array
from fsmruntime.jit.decorators import kernel_helper, typed_kernel
from fsmruntime.jit.pointers import Pointer, as_int32_pointer, get_address
from fsmruntime.kernels import transition_groups
from fsmruntime.kernels.bitmask_ops import cpu_transitions

# The header of a check.
TARGET: Final = 0  # END_OF_CHECKS after a node's last check
KIND: Final = 1
ENTRIES_START: Final = 2  # the group's range in SLOT_ENTRIES, which is empty for a dense row
ENTRIES_END: Final = 3
SIZE: Final = 4  # the number of int32s in the check, including its terms
# The next field has one meaning for an ordinary target, and another for READS_COUNT.
FRAME_INSTRUCTION: Final = 5  # an instruction with the terms' stride and level; 0 for no stride
MAX_INCREMENT: Final = 5  # of the group's entries; -1 if one of them resets the count
FIRST_TERM: Final = 6
END_OF_CHECKS: Final = -1

# The kinds of check. The first two have an ordinary target, and the others an instruction.
ALL_BOUNDS: Final = 0  # every distance bound has a term, so the target is dead if none is satisfied
SOME_BOUNDS: Final = 1  # the target may be live although no term is satisfied
INFALLIBLE: Final = 2  # the instructions always succeed
MAY_FAIL: Final = 3  # their outcome depends on the memory
READS_COUNT: Final = 4  # their outcome depends on the count too

# Fields of a bound term: the bit offsets, at level 0, of the bits that must be 0 and 1.
CLEAR_BIT, SET_BIT, BOUND_TERM_SIZE = range(3)
NO_BIT: Final = -1

# Fields of an entry term: the entry's element of SLOT_TOKENS, and the node, count and remaining
# suffix class after the first transition of its suffix.
TERM_TOKENS, TERM_NODE, TERM_COUNT, TERM_SUFFIX, ENTRY_TERM_SIZE = range(5)
# As TERM_NODE: the transition is not precomputed, and TERM_SUFFIX is the entry's whole suffix.
DYNAMIC_TARGET: Final = -1
# As TERM_SUFFIX: the token is allowed whenever the instructions at TERM_NODE succeed.
INFALLIBLE_SUFFIX: Final = -1

_MAX_BOUND_TERMS: Final = 256

_load_element = cpu_transitions.load_element
_load_node_field = cpu_transitions.load_node_field
_load_entry_field = cpu_transitions.load_entry_field
_load_instruction_field = cpu_transitions.load_instruction_field
_load_bound_field = cpu_transitions.load_bound_field
_get_successor = cpu_transitions.get_successor


@kernel_helper
def _analyze_instructions(table: int, node: int) -> tuple[int, int]:
    """Return the ordinary node that the instructions from `node` reach on success, and their kind.

    That node is DYNAMIC_TARGET if it depends on the state.
    """
    kind = INFALLIBLE
    while _load_node_field(table, node, layout.INSTRUCTION):
        instruction = _load_node_field(table, node, layout.INSTRUCTION)
        successor_count = _load_instruction_field(table, instruction, layout.SUCCESSOR_COUNT)
        if _load_instruction_field(table, instruction, layout.BIT_OFFSET) == layout.COUNT_OPERAND:
            return DYNAMIC_TARGET, READS_COUNT
        first, last = (
            _get_successor(table, node, 0),
            _get_successor(table, node, successor_count - 1),
        )
        if successor_count > 2 or (successor_count == 2 and first != DEAD and last != DEAD):
            return DYNAMIC_TARGET, MAY_FAIL
        if successor_count > 1 or _load_instruction_field(table, instruction, layout.LEVEL_LIMIT):
            kind = MAY_FAIL
        node = first if first != DEAD else last
    return node, kind


@kernel_helper
def _is_suffix_infallible(table: int, node: int, suffix_class: int) -> bool:
    """Return whether `suffix_class` always ends live once the instructions at `node` succeed."""
    node, count = _analyze_instructions(table, node)[0], 0
    while suffix_class and node > DEAD:
        node, count, suffix_class = cpu_transitions.lookup_transition(
            table, node, count, suffix_class
        )
        if _load_node_field(table, node, layout.INSTRUCTION):
            (node, kind), count = _analyze_instructions(table, node), 0
            if kind != INFALLIBLE:
                return False
    return bool(node > DEAD and count <= _load_node_field(table, node, layout.MAX_COUNT))


@kernel_helper
def _is_suffix_infallible_at_any_count(table: int, node: int, suffix_class: int) -> bool:
    """Return whether `_is_suffix_infallible` holds after each outcome of count tests at `node`."""
    instruction = _load_node_field(table, node, layout.INSTRUCTION)
    while _load_instruction_field(table, instruction, layout.BIT_OFFSET) == layout.COUNT_OPERAND:
        low_successor = _get_successor(table, node, 0)
        node = _get_successor(
            table, node, _load_instruction_field(table, instruction, layout.SUCCESSOR_COUNT) - 1
        )
        instruction = _load_node_field(table, node, layout.INSTRUCTION)
        if low_successor != DEAD and not _is_suffix_infallible(table, low_successor, suffix_class):
            return False
    return bool(node == DEAD or _is_suffix_infallible(table, node, suffix_class))


@kernel_helper
def _add_entry_terms(table: int, next_node: int, check: Pointer) -> None:
    """Add the entry terms of `check`, whose instructions lead to `next_node` on success.

    Terms are insertion-sorted by node and suffix, so the mask fill evaluates equal ones only once.
    """
    for index in range(check[ENTRIES_START], check[ENTRIES_END]):
        entry = _load_element(table, layout.SLOT_ENTRIES_OFFSET, index)
        node, count, suffix_class = (
            DYNAMIC_TARGET,
            0,
            _load_entry_field(table, entry, layout.SUFFIX_CLASS),
        )
        if check[KIND] == READS_COUNT and check[MAX_INCREMENT] >= 0:
            continues_run = _load_entry_field(table, entry, layout.RESET_COUNT) == layout.NO_RESET
            increment = _load_entry_field(table, entry, layout.COUNT_INCREMENT)
            check[MAX_INCREMENT] = max(check[MAX_INCREMENT], increment) if continues_run else -1
        if _is_suffix_infallible_at_any_count(table, check[TARGET], suffix_class):
            continue
        if next_node != DYNAMIC_TARGET and suffix_class:
            node, count, suffix_class = cpu_transitions.lookup_transition(
                table, next_node, 0, suffix_class
            )
            if _load_node_field(table, node, layout.INSTRUCTION) and _is_suffix_infallible(
                table, node, suffix_class
            ):
                suffix_class = INFALLIBLE_SUFFIX
        term = np.int64(check[SIZE])
        while term > FIRST_TERM and (
            check[term - ENTRY_TERM_SIZE + TERM_NODE],
            check[term - ENTRY_TERM_SIZE + TERM_SUFFIX],
        ) > (node, suffix_class):
            for field in range(term, term + ENTRY_TERM_SIZE):
                check[field] = check[field - ENTRY_TERM_SIZE]
            term -= ENTRY_TERM_SIZE
        check[term + TERM_TOKENS] = _load_element(table, layout.SLOT_TOKENS_OFFSET, index)
        check[term + TERM_NODE], check[term + TERM_COUNT] = node, count
        check[term + TERM_SUFFIX] = suffix_class
        check[SIZE] += ENTRY_TERM_SIZE


@kernel_helper
def _try_write_bound_term(table: int, bound: int, check: Pointer) -> bool:
    """Write the term of `bound` at the end of `check`, and return whether that bound has one.

    It has one if it has no maximum level, and its guard tests only for one clear bit and one set
    bit at most, in the same frame as the other terms.
    """
    term, node = check[SIZE], _load_bound_field(table, bound, layout.GUARD_START)
    check[term + CLEAR_BIT] = check[term + SET_BIT] = NO_BIT
    while node != _load_bound_field(table, bound, layout.GUARD_END):
        instruction = _load_node_field(table, node, layout.INSTRUCTION)
        check[FRAME_INSTRUCTION] = (
            check[FRAME_INSTRUCTION] if check[FRAME_INSTRUCTION] else instruction
        )
        # The bit's required value is both the successor index and the field of the term.
        bit_value = SET_BIT if instruction and _get_successor(table, node, 0) == DEAD else CLEAR_BIT
        for column, expected in (
            (layout.READ_MASK, 1),
            (layout.BRANCH_BASE, 0),
            (layout.SUCCESSOR_COUNT, 2),
            (layout.LEVEL_LIMIT, 0),
        ):
            if _load_instruction_field(table, instruction, column) != expected:
                return False
        for column in (layout.STRIDE, layout.LEVEL_BIT_OFFSET):
            expected = _load_instruction_field(table, check[FRAME_INSTRUCTION], column)
            if _load_instruction_field(table, instruction, column) != expected:
                return False
        bit_offset = _load_instruction_field(table, instruction, layout.BIT_OFFSET)
        other_successor = _get_successor(table, node, 1 - bit_value)
        if check[term + bit_value] != NO_BIT or bit_offset < 0 or other_successor != DEAD:
            return False
        check[term + bit_value], node = bit_offset, _get_successor(table, node, bit_value)
    return bool(_load_bound_field(table, bound, layout.BOUND_MAX_LEVEL) < 0)


@kernel_helper
def _append_check(
    table: int, target: int, start: int, end: int, output: int, capacity: int, size: int
) -> int:
    """Append a check for `SLOT_ENTRIES[start:end]`, unless `target` is live with any memory.

    `output` is the address of `capacity` int32s, of which `size` are in use. Returns the new size.
    If the check might not fit, nothing is written and the result is an upper bound on that size.
    """
    is_instruction = _load_node_field(table, target, layout.INSTRUCTION) != 0
    if not is_instruction and _load_node_field(table, target, layout.MAX_COUNT) >= 0:
        return size
    bounds_start, bounds_end = cpu_transitions.load_range(table, layout.BOUND_STARTS_OFFSET, target)
    bound_count = min(bounds_end - bounds_start, _MAX_BOUND_TERMS)
    max_size = FIRST_TERM + (
        ENTRY_TERM_SIZE * (end - start) if is_instruction else BOUND_TERM_SIZE * bound_count
    )
    if size + max_size >= capacity:
        return int(size + max_size)
    check = as_int32_pointer(output + 4 * size)
    check[TARGET], check[ENTRIES_START], check[ENTRIES_END] = target, start, end
    check[SIZE], check[FRAME_INSTRUCTION] = FIRST_TERM, 0
    if is_instruction:
        next_node, check[KIND] = _analyze_instructions(table, target)
        _add_entry_terms(table, next_node, check)
        return int(size + check[SIZE])
    check[KIND] = ALL_BOUNDS if bounds_start + bound_count == bounds_end else SOME_BOUNDS
    for bound in range(bounds_start, bounds_start + bound_count):
        if _try_write_bound_term(table, bound, check):
            check[SIZE] += BOUND_TERM_SIZE
        else:
            check[KIND] = SOME_BOUNDS
    check[FRAME_INSTRUCTION] = (
        check[FRAME_INSTRUCTION]
        if _load_instruction_field(table, check[FRAME_INSTRUCTION], layout.STRIDE)
        else 0
    )
    return int(size + check[SIZE])


@typed_kernel("int64(int64, int32[::1], int32[:, ::1], int32[::1])")
def build_checks(
    table: int, group_offsets: Int32Array, groups: Int32Array, output: Int32Array
) -> int:
    """Write the CHECKS section into `output`, and fill the column FIRST_CHECK of every node.

    `groups` and `group_offsets` are from `build_transition_groups`. Returns the section's size. If
    that is not less than `len(output)`, the caller must retry with a longer `output`.
    """
    address, size, output[0] = get_address(output), 1, END_OF_CHECKS
    for node in range(cpu_transitions.load_header(table, layout.NODE_COUNT)):
        first_check = size
        for is_dense in range(2):
            row = transition_groups.get_row_index(table, node, is_dense)
            for group in range(group_offsets[row], group_offsets[row + 1]):
                target = transition_groups.get_group_target(table, node, groups, group)
                start, end = (
                    groups[group, transition_groups.ENTRIES_START],
                    groups[group, transition_groups.ENTRIES_END],
                )
                size = _append_check(table, target, start, end, address, len(output), size)
        transition_groups.get_node_pointer(table, node)[layout.FIRST_CHECK] = (
            first_check if size > first_check else 0
        )
        if size > first_check:
            output[min(size, len(output) - 1)], size = END_OF_CHECKS, size + 1
    return size
