"""The mask fill on the CPU: copy a precomputed superset of the mask, then clear forbidden tokens.

The inputs are a packed table, a state and a token budget. The output is a bitmask with one bit for
each token. A text token is allowed if it leads to a state whose distance is less than the budget,
and the stop tokens are allowed if the state is accepting or absorbing. `core.layout` defines these
terms, and `core.transitions.is_class_allowed` is the plain definition, one class at a time.

Evaluating every class would be slow. But which tokens have a transition depends only on the node,
and the rest of the state usually forbids few of them. So `fill_mask` works in three phases:

1. **Set** the bit of every token that has a transition in the node's rows, mostly by copying
   precomputed masks (`bitmask_ops`). The mask is now a superset of the result. The next phases
   only clear bits, and skip a transition only if it is known to be allowed.
2. **Clear what the count or the budget forbids.** Two limits are precomputed for each node
   (`transition_groups`). If the budget exceeds MAX_TARGET_DISTANCE plus the reserved tokens, only
   the transitions that take the count above SAFE_COUNT are evaluated, and usually there are none.
   Under a smaller budget, all are evaluated. Entries that lead to an instruction are left for
   phase 3.
3. **Clear what the memory forbids.** Each node has a precomputed list of *checks*, one for each
   target that is an instruction or that has no unconditional distance bound
   (`guarded_transitions`). A check decides all transitions to its target together if it can, and
   otherwise evaluates them one by one.

A node with a fallback has two *layers* of rows, and the phases run once for each. The fallback's
layer comes first, so that the node's own sparse row overrides it. If the fallback has a lower index
and no dense row, the layers are disjoint, and the node's comes first. The stop tokens are set last.

For example, inside a string with 3 characters left, phase 1 copies the mask of the string's tokens
of at most 3 characters, and phase 2 clears the entries that exceed the limit. At the end of the key
`"a`, phase 3 executes the instruction that tests the memory bit of `a`. If that key was already
written, it clears all tokens that start with the closing quote.

**Scratch memory.** Instructions update the memory, so they are executed on a copy of the state.
`words` is the address of `_STATE_COPIES` equal slots, the first of which holds the input state. A
slot holds a state's words, one padding word, and a *memo* of the instruction sequence whose result
is in the next slot. Consecutive entries mostly have the same target, so it is executed only once.

Throughout, `table`, `words` and `bitmask` are addresses, and `reserved` is the reserved tokens.
"""

from typing import Final

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import DEAD
from fsmruntime.jit.decorators import extern_kernel, kernel_helper
from fsmruntime.jit.pointers import Pointer, as_int32_pointer, as_int64_pointer
from fsmruntime.kernels import guarded_transitions as checks
from fsmruntime.kernels.bitmask_ops import (
    copy_row_masks,
    cpu_transitions,
    get_group_range,
    get_max_copied_increment,
    load_step_field,
    set_class_bits,
    set_entry_bits,
    set_group_bits,
    set_sparse_row_bits,
)
from fsmruntime.kernels.transition_groups import get_row_index

# The input state, and the results of up to three consecutive instruction sequences.
_STATE_COPIES: Final = 4
# Fields of a memo: the node and the count at which the sequence started, and the resulting node and
# reserved tokens. A start node of DEAD marks an empty memo.
_MEMO_START, _MEMO_COUNT, _MEMO_NODE, _MEMO_RESERVED, _MEMO_SIZE = range(5)
# `safe_increment` is the greatest count increment that needs no evaluation. Both of these special
# values are below every increment. The second also evaluates entries that lead to an instruction.
_EVALUATE_ALL: Final = -1
_EVALUATE_WITH_INSTRUCTIONS: Final = -2

_load_element = cpu_transitions.load_element
_load_header = cpu_transitions.load_header
_load_node_field = cpu_transitions.load_node_field
_load_instruction_field = cpu_transitions.load_instruction_field


# Evaluating one transition.


@kernel_helper
def get_scratch_size(state_words: int) -> int:
    """Return the number of int64s that `fill_mask` needs at `words`, including the input state."""
    return _STATE_COPIES * (state_words + 1 + _MEMO_SIZE)


@kernel_helper
def _get_memo_address(table: int, words: int) -> int:
    return int(words + 8 * (_load_header(table, layout.STATE_WORDS) + 1))


@kernel_helper
def _execute_memoized(
    table: int, words: int, node: int, count: int, reserved: int
) -> tuple[int, int, int]:
    """Execute the instructions from `node` on, on a copy of `words` in the next scratch slot.

    Returns the address of that copy, the resulting node, and the resulting reserved tokens.
    """
    memo, copy = (
        as_int64_pointer(_get_memo_address(table, words)),
        _get_memo_address(table, words) + 8 * _MEMO_SIZE,
    )
    if memo[_MEMO_START] != node or memo[_MEMO_COUNT] != count:
        for index in range(_load_header(table, layout.STATE_WORDS) + 1):
            as_int64_pointer(copy)[index] = as_int64_pointer(words)[index]
        as_int64_pointer(_get_memo_address(table, copy))[_MEMO_START] = DEAD
        memo[_MEMO_START], memo[_MEMO_COUNT] = node, count
        memo[_MEMO_NODE], _, memo[_MEMO_RESERVED] = cpu_transitions.execute_instructions(
            table, copy, node, count, reserved
        )
    return copy, memo[_MEMO_NODE], memo[_MEMO_RESERVED]


@kernel_helper
def _fits_budget(table: int, words: int, node: int, count: int, reserved: int, budget: int) -> bool:
    """Return whether a state's distance is less than `budget`, which is false for a dead end.

    The unconditional bound decides most states, which avoids the call to `compute_distance`.
    """
    unconditional = _load_node_field(table, node, layout.DISTANCE) + reserved
    if unconditional < budget and count <= _load_node_field(table, node, layout.MAX_COUNT):
        return True
    start, end = cpu_transitions.load_range(table, layout.BOUND_STARTS_OFFSET, node)
    return bool(
        start < end
        and cpu_transitions.compute_distance(table, words, node, count, reserved, budget) < budget
    )


@kernel_helper
def _is_transition_allowed(
    table: int, words: int, node: int, count: int, reserved: int, budget: int, suffix_class: int
) -> bool:
    """Return whether a token may arrive at `node` with `count`, and continue with `suffix_class`.

    This equals `apply_token_class` followed by `_fits_budget`, except that `words` is not modified
    and the first two instruction sequences are memoized.
    """
    if _load_node_field(table, node, layout.INSTRUCTION):
        (words, node, reserved), count = _execute_memoized(table, words, node, count, reserved), 0
        if node == DEAD or suffix_class == checks.INFALLIBLE_SUFFIX:
            return node != DEAD
        if suffix_class:
            node, count, suffix_class = cpu_transitions.lookup_transition(
                table, node, 0, suffix_class
            )
        if _load_node_field(table, node, layout.INSTRUCTION):
            previous_words = words
            (words, node, reserved), count = (
                _execute_memoized(table, words, node, count, reserved),
                0,
            )
            if suffix_class:
                # The remaining suffix modifies the memoized copy, which invalidates its memo.
                as_int64_pointer(_get_memo_address(table, previous_words))[_MEMO_START] = DEAD
                node, count, reserved = cpu_transitions.apply_token_class(
                    table, words, node, 0, reserved, suffix_class
                )
    return _fits_budget(table, words, node, count, reserved, budget)


# Evaluating the transitions of a row one by one.


@kernel_helper
def _clear_entry_bits(table: int, start: int, end: int, bitmask: int) -> None:
    """Clear the tokens of all entries in `SLOT_ENTRIES[start:end]`."""
    for index in range(start, end):
        set_entry_bits(
            table, _load_element(table, layout.SLOT_TOKENS_OFFSET, index), False, bitmask
        )


@kernel_helper
def _clear_forbidden_entries(
    table: int,
    words: int,
    node: int,
    count: int,
    reserved: int,
    budget: int,
    start: int,
    end: int,
    safe_increment: int,
    bitmask: int,
) -> None:
    """Evaluate each entry in `SLOT_ENTRIES[start:end]` whose increment exceeds `safe_increment`.

    An entry that reaches an instruction is skipped, unless `safe_increment` is
    _EVALUATE_WITH_INSTRUCTIONS.
    """
    for index in range(start, end):
        entry = _load_element(table, layout.SLOT_ENTRIES_OFFSET, index)
        if cpu_transitions.load_entry_field(table, entry, layout.COUNT_INCREMENT) <= safe_increment:
            continue
        target, next_count, suffix_class = cpu_transitions.apply_entry(table, node, count, entry)
        should_evaluate = safe_increment == _EVALUATE_WITH_INSTRUCTIONS or not _load_node_field(
            table, target, layout.INSTRUCTION
        )
        if should_evaluate and not _is_transition_allowed(
            table, words, target, next_count, reserved, budget, suffix_class
        ):
            _clear_entry_bits(table, index, index + 1, bitmask)


@kernel_helper
def _clear_forbidden_steps(
    table: int,
    words: int,
    node: int,
    count: int,
    reserved: int,
    budget: int,
    safe_increment: int,
    bitmask: int,
) -> None:
    """Evaluate each group of the node's dense row whose increment exceeds `safe_increment`.

    Groups that phase 1 left out, by copying a length-limited mask, are skipped.
    """
    row = _load_node_field(table, node, layout.DENSE_ROW)
    if row < 0:
        return
    max_increment = get_max_copied_increment(table, node, count)
    if max_increment <= safe_increment:
        return
    start, end, step_offset = get_group_range(table, row)
    for group in range(start, end):
        step = _load_element(table, layout.GROUP_STEPS_OFFSET, step_offset + group)
        if (
            step
            and safe_increment
            < load_step_field(table, step, layout.STEP_INCREMENT)
            <= max_increment
        ):
            target, next_count = cpu_transitions.apply_step(table, node, count, step)
            if not _fits_budget(table, words, target, next_count, reserved, budget):
                set_group_bits(table, group, False, bitmask)


# Evaluating a check. `check` points to a record that `guarded_transitions` describes.


@kernel_helper
def _load_as_int64(check: Pointer, index: int) -> int:
    return int(np.int64(check[index]))


@kernel_helper
def _clear_failing_terms(
    table: int, words: int, count: int, reserved: int, budget: int, check: Pointer, bitmask: int
) -> None:
    """Execute the instructions at the target of `check` once, for all of its entries.

    If they fail, clear every entry. Otherwise only an entry that has a term can still fail, so
    evaluate those. The budget must be nonbinding.
    """
    words, next_node, reserved = _execute_memoized(
        table, words, check[checks.TARGET], count, reserved
    )
    if next_node == DEAD:
        _clear_entry_bits(table, check[checks.ENTRIES_START], check[checks.ENTRIES_END], bitmask)
        return
    previous_term, is_allowed = (DEAD, -1, 0), False
    for term in range(checks.FIRST_TERM, check[checks.SIZE], checks.ENTRY_TERM_SIZE):
        node, count = (
            _load_as_int64(check, term + checks.TERM_NODE),
            _load_as_int64(check, term + checks.TERM_COUNT),
        )
        suffix_class = _load_as_int64(check, term + checks.TERM_SUFFIX)
        if (node, count, suffix_class) != previous_term:
            previous_term = node, count, suffix_class
            if node == checks.DYNAMIC_TARGET:
                node, count, suffix_class = (
                    cpu_transitions.lookup_transition(table, next_node, 0, suffix_class)
                    if suffix_class
                    else (next_node, 0, 0)
                )
            is_allowed = _is_transition_allowed(
                table, words, node, count, reserved, budget, suffix_class
            )
        if not is_allowed:
            set_entry_bits(table, check[term + checks.TERM_TOKENS], False, bitmask)


@kernel_helper
def _crosses_count_threshold(table: int, words: int, count: int, check: Pointer) -> bool:
    """Return whether the entries of a READS_COUNT check may take different successors.

    They arrive with counts from `count` to `count` plus their maximum increment. Each count test is
    compared separately, because those two extremes can lead to the same node while a count between
    them leads to another. If the first instruction is not a count test, the result is true.
    """
    node, max_increment = _load_as_int64(check, checks.TARGET), check[checks.MAX_INCREMENT]
    while (
        _load_instruction_field(
            table, _load_node_field(table, node, layout.INSTRUCTION), layout.BIT_OFFSET
        )
        == layout.COUNT_OPERAND
    ):
        successor = cpu_transitions.evaluate_branch(table, words, node, count)[0]
        if (
            max_increment < 0
            or successor
            != cpu_transitions.evaluate_branch(table, words, node, count + max_increment)[0]
        ):
            return True
        node = successor
    return bool(node == check[checks.TARGET])


@kernel_helper
def _has_satisfied_term(table: int, words: int, check: Pointer) -> bool:
    """Return whether the memory satisfies one of the bound terms of `check`."""
    frame_offset, instruction = 0, check[checks.FRAME_INSTRUCTION]
    if instruction:
        level = cpu_transitions.read_level(
            table, words, _load_instruction_field(table, instruction, layout.LEVEL_BIT_OFFSET)
        )
        frame_offset = level * _load_instruction_field(table, instruction, layout.STRIDE)
    for term in range(checks.FIRST_TERM, check[checks.SIZE], checks.BOUND_TERM_SIZE):
        clear_bit, set_bit = check[term + checks.CLEAR_BIT], check[term + checks.SET_BIT]
        if set_bit != checks.NO_BIT and not _is_bit_set(table, words, set_bit, frame_offset):
            continue
        if clear_bit == checks.NO_BIT or not _is_bit_set(table, words, clear_bit, frame_offset):
            return True
    return False


@kernel_helper
def _is_bit_set(table: int, words: int, bit_offset: int, frame_offset: int) -> bool:
    bit_offset = (
        cpu_transitions.sanitize_bit_offset(table, bit_offset + frame_offset)
        if frame_offset
        else bit_offset
    )
    index, bit = divmod(np.uint32(bit_offset), np.uint32(layout.WORD_BITS))
    return bool(as_int64_pointer(words)[index] >> bit & 1)


# The three phases.


@kernel_helper
def _clear_forbidden_tokens(
    table: int, words: int, node: int, count: int, reserved: int, budget: int, bitmask: int
) -> None:
    """Run phases 2 and 3 for the rows of `node` itself, without those of its fallback."""
    # Phase 2. A row is skipped if even its maximum increment is safe.
    safe_increment = max(_load_node_field(table, node, layout.SAFE_COUNT) - count, _EVALUATE_ALL)
    if _load_node_field(table, node, layout.MAX_TARGET_DISTANCE) + reserved >= budget:
        safe_increment = _EVALUATE_ALL
    if safe_increment < _load_element(
        table, layout.MAX_INCREMENTS_OFFSET, get_row_index(table, node, True)
    ):
        _clear_forbidden_steps(table, words, node, count, reserved, budget, safe_increment, bitmask)
    if safe_increment < _load_element(
        table, layout.MAX_INCREMENTS_OFFSET, get_row_index(table, node, False)
    ):
        row = _load_node_field(table, node, layout.SPARSE_ROW)
        row_start, row_end = cpu_transitions.load_range(table, layout.SPARSE_STARTS_OFFSET, row)
        _clear_forbidden_entries(
            table, words, node, count, reserved, budget, row_start, row_end, safe_increment, bitmask
        )

    # Phase 3.
    address = table + 4 * (
        _load_header(table, layout.CHECKS_OFFSET)
        + _load_node_field(table, node, layout.FIRST_CHECK)
    )
    while as_int32_pointer(address)[checks.TARGET] != checks.END_OF_CHECKS:
        check = as_int32_pointer(address)
        kind, start, end = (
            check[checks.KIND],
            check[checks.ENTRIES_START],
            check[checks.ENTRIES_END],
        )
        address += 4 * check[checks.SIZE]
        if kind <= checks.SOME_BOUNDS:
            # The target is an ordinary node. Nothing is left to do if phase 2 evaluated every
            # transition, or if a term shows that one of the target's distance bounds applies.
            if safe_increment == _EVALUATE_ALL or _has_satisfied_term(table, words, check):
                continue
            if kind == checks.ALL_BOUNDS or not _fits_budget(
                table, words, check[checks.TARGET], 0, reserved, budget
            ):
                _clear_entry_bits(table, start, end, bitmask)
                if start == end:  # The transitions to the target are steps of the dense row.
                    _clear_forbidden_steps(
                        table, words, node, count, reserved, budget, _EVALUATE_ALL, bitmask
                    )
        elif budget < _load_header(table, layout.NONBINDING_BUDGET) or (
            kind == checks.READS_COUNT and _crosses_count_threshold(table, words, count, check)
        ):
            # The target is an instruction. Its terms assume a nonbinding budget and one outcome
            # for all entries, which does not hold here, so evaluate each entry in full.
            _clear_forbidden_entries(
                table,
                words,
                node,
                count,
                reserved,
                budget,
                start,
                end,
                _EVALUATE_WITH_INSTRUCTIONS,
                bitmask,
            )
        elif kind != checks.INFALLIBLE or check[checks.SIZE] > checks.FIRST_TERM:
            # The target is an instruction, and either it or one of its entries' suffixes can fail.
            _clear_failing_terms(table, words, count, reserved, budget, check, bitmask)


@extern_kernel("void(int64, int64, int64, int64, int64)")
def fill_mask(table: int, words: int, bitmask: int, bitmask_size: int, budget: int) -> None:
    """Write the mask of the state in `words` into the `bitmask_size` int32s at `bitmask`.

    `bitmask_size` must be at least BITMASK_WORDS, and any further words are zeroed. A `budget`
    below the state's distance is raised to that distance, so the mask is never empty.
    """
    node, count, reserved, distance = cpu_transitions.decode_state(
        table, words, 0, cpu_transitions.clamp_budget(budget, 2)
    )
    budget = cpu_transitions.clamp_budget(budget, distance)
    can_stop = distance <= 1 or node == DEAD
    as_int64_pointer(_get_memo_address(table, words))[_MEMO_START] = DEAD

    # A layer is a node and its count. Without a fallback, only the first layer is used.
    fallback_offset = _load_node_field(table, node, layout.FALLBACK)
    first_layer, second_layer = (
        (node + fallback_offset, count if fallback_offset >= 0 else 0),
        (node, count),
    )
    # A fallback with a lower index has no class in common with the node, so the order is free. Only
    # the first layer is copied from precomputed masks, so put the node first: its row has a
    # number's digits, which are many tokens. The second layer cannot have a dense row.
    if (
        fallback_offset < 0
        and _load_node_field(table, node + fallback_offset, layout.DENSE_ROW) < 0
    ):
        first_layer, second_layer = second_layer, first_layer
    for layer in range(2 if fallback_offset else 1):
        node, count = second_layer if layer else first_layer
        # Phase 1. The first layer overwrites the bitmask, and the second updates it.
        if layer:
            set_sparse_row_bits(table, node, bitmask)
        else:
            copy_row_masks(table, node, count, bitmask)
        _clear_forbidden_tokens(table, words, node, count, reserved, budget, bitmask)
    if can_stop:
        set_class_bits(table, layout.STOP, True, bitmask)
    for index in range(_load_header(table, layout.BITMASK_WORDS), bitmask_size):
        as_int32_pointer(bitmask)[index] = 0
