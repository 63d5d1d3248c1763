"""The transition function of a token table, written once for numba, Triton and torch.

`layout` defines the terms. The code is in SIMD style: each value has one element per *lane*, and is
an integer on the CPU, a block in Triton, or a tensor in torch. So the code never branches on one
lane. It selects between values, skips work only if no lane is active, and keeps the indices of
inactive lanes in bounds. It never updates a value in place, as `+=` would do to a tensor.
`bind_backend` supplies a backend's primitives.

`table` is a packed table. `words` is a lane's private copy of a state, followed by a padding word.
Instructions update the memory in `words` in place, while the node, the count and the reserved
tokens are passed as values. `zero` is 0 in every lane, and gives an index the shape of the lanes.
"""

from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from fsmruntime.core import layout

Lanes: TypeAlias = Any


def bind_backend(
    decorator: Callable[[Any], Any], primitives: Mapping[str, object], *extensions: ModuleType
) -> Any:
    """Return a copy of this module for one backend, with `decorator` applied to each function.

    `extensions` are further modules in the same style. A name in a later module replaces the same
    name in an earlier one, and a name in `primitives` replaces both.
    """
    module = ModuleType(__name__)
    scope = vars(module)
    for namespace in (globals(), *map(vars, extensions)):
        for name, value in namespace.items():
            if not isinstance(value, FunctionType):
                scope.setdefault(name, value)
            elif (
                value.__globals__ is namespace
                and value is not bind_backend
                and name not in primitives
            ):
                scope[name] = decorator(FunctionType(value.__code__, scope))
    scope.update(primitives)
    return module


# The primitives. These default versions are for a single lane and Python sequences.


def load_value(table: Lanes, index: Lanes) -> Lanes:
    return table[index]


def load_header(table: Lanes, index: Lanes) -> Lanes:
    """Return header field `index`, which must be the same in every lane."""
    return load_value(table, index)


def load_word(words: Lanes, index: Lanes) -> Lanes:
    return words[index]


def flip_word(words: Lanes, index: Lanes, bits: Lanes) -> None:
    words[index] ^= bits


def select_value(condition: Lanes, if_true: Lanes, if_false: Lanes) -> Lanes:
    return if_true if condition else if_false


def as_int32(values: Lanes) -> Lanes:
    """Cast `values`. In Triton, state words are int64 and table elements are int32.

    The other backends compute only in int64, so their casts do nothing.
    """
    return values


def as_int64(values: Lanes) -> Lanes:
    return values


def is_any_lane_active(active_lanes: Lanes) -> Lanes:
    """Return false only if `active_lanes` is false in every lane."""
    return active_lanes


def should_continue_loop(
    table: Lanes, active_lanes: Lanes, iteration: Lanes, limit_field: Lanes
) -> Lanes:
    """Return whether a loop needs another iteration.

    `active_lanes` is true for each unfinished lane. Header field `limit_field` holds the loop's
    maximum iteration count. A backend that cannot read `active_lanes` without synchronizing
    compares `iteration` with that maximum instead.
    """
    return is_any_lane_active(active_lanes)


def get_bound_block(table: Lanes, first_bound: Lanes) -> Lanes:
    """Return the distance bounds to evaluate in one iteration, and how many they are."""
    return first_bound, 1


def reduce_min(distances: Lanes) -> Lanes:
    """Return the minimum of `distances` over a block from `get_bound_block`."""
    return distances


# Reading the packed table.


def load_element(table: Lanes, section: Lanes, index: Lanes) -> Lanes:
    """Return element `index` of the section whose offset is in header field `section`."""
    return load_value(table, load_header(table, section) + index)


def load_range(table: Lanes, section: Lanes, index: Lanes) -> Lanes:
    """Return the start and the end of list `index`, given a `section` of CSR offsets."""
    return load_element(table, section, index), load_element(table, section, index + 1)


def load_node_field(table: Lanes, node: Lanes, column: Lanes) -> Lanes:
    return load_element(table, layout.NODES_OFFSET, node * layout.NODE_WIDTH + column)


def load_entry_field(table: Lanes, entry: Lanes, column: Lanes) -> Lanes:
    return load_element(table, layout.ENTRIES_OFFSET, entry * layout.ENTRY_WIDTH + column)


def load_instruction_field(table: Lanes, instruction: Lanes, column: Lanes) -> Lanes:
    return load_element(
        table, layout.INSTRUCTIONS_OFFSET, instruction * layout.INSTRUCTION_WIDTH + column
    )


def load_bound_field(table: Lanes, bound: Lanes, column: Lanes) -> Lanes:
    return load_element(table, layout.BOUNDS_OFFSET, bound * layout.BOUND_WIDTH + column)


def get_shared_map_offset(table: Lanes) -> Lanes:
    """Return the index of the shared class map, relative to the start of `table`."""
    return load_header(table, layout.SHARED_MAP_LOW) + (
        as_int64(load_header(table, layout.SHARED_MAP_HIGH)) << layout.LOW_BITS
    )


def lookup_shared_class(table: Lanes, token: Lanes) -> Lanes:
    """Return the class of `token` in the shared class map, or NEVER_TEXT if it is out of range."""
    is_in_range = (token >= 0) & (token < load_header(table, layout.TOKEN_COUNT))
    map_offset, bits = get_shared_map_offset(table), load_header(table, layout.SHARED_CLASS_BITS)
    bit_offset = select_value(is_in_range, token, 0) * bits
    shifted = load_value(table, map_offset + (bit_offset >> 5)) >> (bit_offset & 31)
    return select_value(is_in_range, shifted ^ (shifted >> bits << bits), layout.NEVER_TEXT)


def lookup_token_class(table: Lanes, token: Lanes) -> Lanes:
    """Return the class of `token`: its override, by binary search, or else its shared class."""
    shared_class, low_bits = lookup_shared_class(table, token), token & layout.BUCKET_MASK
    bucket = select_value(shared_class != layout.NEVER_TEXT, token, 0) >> layout.BUCKET_BITS
    index, end = load_range(table, layout.BUCKET_STARTS_OFFSET, bucket)
    span, iteration = end - index, 0
    while should_continue_loop(table, span > 1, iteration, layout.MAX_SEARCH_PROBES):
        probe = index + (span >> 1)
        index = select_value(
            load_element(table, layout.OVERRIDES_OFFSET, probe) >> layout.CLASS_BITS <= low_bits,
            probe,
            index,
        )
        span = span - (span >> 1)
        iteration += 1
    override = load_element(table, layout.OVERRIDES_OFFSET, index)
    has_override = (
        (index < end)
        & (override >> layout.CLASS_BITS == low_bits)
        & (shared_class != layout.NEVER_TEXT)
    )
    return select_value(has_override, override & layout.MAX_CLASS, shared_class)


# Reading and writing a state.


def read_window(words: Lanes, bit_offset: Lanes) -> Lanes:
    """Return the WINDOW_BITS bits of the state that start at `bit_offset`."""
    index, shift = bit_offset // layout.WORD_BITS, bit_offset % layout.WORD_BITS
    return (
        load_word(words, index) >> shift | load_word(words, index + 1) << layout.WORD_BITS - shift
    ) & layout.WINDOW_MASK


def flip_window_bits(words: Lanes, bit_offset: Lanes, bits: Lanes) -> None:
    """XOR `bits` into the window that starts at `bit_offset`."""
    index, shift = bit_offset // layout.WORD_BITS, bit_offset % layout.WORD_BITS
    flip_word(words, index, bits << shift & layout.WORD_MASK)
    flip_word(words, index + 1, bits >> layout.WORD_BITS - shift)


def sanitize_bit_offset(table: Lanes, bit_offset: Lanes) -> Lanes:
    """Return `bit_offset`, or 0 if it is beyond the state, which only an invalid level causes."""
    return as_int32(
        select_value(
            bit_offset < load_header(table, layout.STATE_WORDS) * layout.WORD_BITS, bit_offset, 0
        )
    )


def read_level(table: Lanes, words: Lanes, bit_offset: Lanes) -> Lanes:
    """Return the recursion level that is stored at `bit_offset`."""
    return read_window(words, bit_offset) & load_header(table, layout.LEVEL_MASK)


def decode_state(table: Lanes, words: Lanes, zero: Lanes, distance_threshold: Lanes) -> Lanes:
    """Return the node, count, reserved tokens and distance of the state in `words`.

    The node is DEAD if `words` is not a live state. The distance is as for `compute_distance`.
    """
    first_word = load_word(words, zero)
    node = as_int32(first_word) & load_header(table, layout.NODE_MASK)
    is_in_range = first_word >> load_header(table, layout.FIRST_WORD_BITS) == 0
    node = select_value(
        is_in_range & (node < load_header(table, layout.NODE_COUNT)), node, layout.DEAD
    )
    count = as_int32(first_word >> load_header(table, layout.COUNT_BIT_OFFSET)) & load_header(
        table, layout.COUNT_MASK
    )
    reserved = as_int32(
        read_window(words, zero + load_header(table, layout.RESERVED_TOKENS_BIT_OFFSET))
    )
    reserved = select_value(
        node == layout.FINISHED, 0, reserved & load_header(table, layout.RESERVED_TOKENS_MASK)
    )
    # The state was found to be live when it was entered. So under a nonbinding budget, skip the
    # search of the node's distance bounds, and assume that one of them applies.
    nonbinding = load_header(table, layout.NONBINDING_BUDGET)
    threshold = select_value(
        distance_threshold < nonbinding,
        distance_threshold,
        as_int64(nonbinding) + layout.UNREACHABLE,
    )
    distance = compute_distance(table, words, node, count, reserved, threshold)
    if is_any_lane_active(distance >= layout.UNREACHABLE):
        first_bound, end = load_range(table, layout.BOUND_STARTS_OFFSET, node)
        is_assumed_live = (
            (distance >= layout.UNREACHABLE)
            & (distance_threshold >= nonbinding)
            & (first_bound < end)
        )
        distance = select_value(is_assumed_live, nonbinding - 1, distance)
    return select_value(distance < layout.UNREACHABLE, node, layout.DEAD), count, reserved, distance


def encode_state(table: Lanes, words: Lanes, node: Lanes, count: Lanes, reserved: Lanes) -> None:
    """Write `node`, `count` and the `reserved` tokens into `words`."""
    zero, count_offset = 0 * node, load_header(table, layout.COUNT_BIT_OFFSET)
    field_mask = (
        load_header(table, layout.NODE_MASK)
        | as_int64(load_header(table, layout.COUNT_MASK)) << count_offset
    )
    flip_word(
        words,
        zero,
        (load_word(words, zero) ^ (node | as_int64(count) << count_offset)) & field_mask,
    )
    bit_offset = zero + load_header(table, layout.RESERVED_TOKENS_BIT_OFFSET)
    flip_window_bits(
        words,
        bit_offset,
        (read_window(words, bit_offset) ^ reserved)
        & load_header(table, layout.RESERVED_TOKENS_MASK),
    )


# Instructions.


def select_successor(table: Lanes, words: Lanes, instruction: Lanes, count: Lanes) -> Lanes:
    """Return the successor index of `instruction`, the bit offset of its window, and that window.

    The successor index is -1 if the level has reached the instruction's LEVEL_LIMIT.
    """
    operand = load_instruction_field(table, instruction, layout.BIT_OFFSET)
    bit_offset = select_value(operand == layout.COUNT_OPERAND, 0, operand)
    stride = load_instruction_field(table, instruction, layout.STRIDE)
    level_limit = load_instruction_field(table, instruction, layout.LEVEL_LIMIT)
    is_too_deep = level_limit < 0
    if is_any_lane_active((stride | level_limit) != 0):
        level = read_level(
            table, words, load_instruction_field(table, instruction, layout.LEVEL_BIT_OFFSET)
        )
        bit_offset, is_too_deep = (
            sanitize_bit_offset(table, bit_offset + stride * level),
            (level_limit != 0) & (level >= level_limit),
        )
    window = read_window(words, bit_offset)
    field = as_int32(window) & load_instruction_field(table, instruction, layout.READ_MASK)
    value = select_value(operand == layout.COUNT_OPERAND, count, field)
    index = value - load_instruction_field(table, instruction, layout.BRANCH_BASE)
    max_index = load_instruction_field(table, instruction, layout.SUCCESSOR_COUNT) - 1
    index = select_value(index < max_index, index, max_index)
    return select_value(is_too_deep, -1, select_value(index < 0, 0, index)), bit_offset, window


def get_successor(table: Lanes, node: Lanes, index: Lanes) -> Lanes:
    """Return target `index` of `node`, where `index` is a slot or a successor index."""
    return node + load_element(
        table, layout.TARGETS_OFFSET, load_node_field(table, node, layout.FIRST_TARGET) + index
    )


def evaluate_branch(table: Lanes, words: Lanes, node: Lanes, count: Lanes) -> Lanes:
    """Return the node that follows the instruction at `node`, its bit offset, and its window.

    The memory is not updated. An ordinary node is returned unchanged.
    """
    instruction = load_node_field(table, node, layout.INSTRUCTION)
    index, bit_offset, window = select_successor(table, words, instruction, count)
    target = select_value(index < 0, layout.DEAD, get_successor(table, node, index))
    return select_value(instruction != 0, target, node), bit_offset, window


def execute_instructions(
    table: Lanes, words: Lanes, node: Lanes, count: Lanes, reserved: Lanes
) -> Lanes:
    """Execute the instructions from `node` on, and return the new node, count and reserved tokens.

    The count is reset to 0 unless `node` is an ordinary node.
    """
    instruction = load_node_field(table, node, layout.INSTRUCTION)
    next_count, iteration = select_value(instruction != 0, 0, count), 0
    while should_continue_loop(table, instruction != 0, iteration, layout.MAX_INSTRUCTION_CHAIN):
        node, bit_offset, window = evaluate_branch(table, words, node, count)
        cleared = window ^ (window & load_instruction_field(table, instruction, layout.CLEAR_MASK))
        updated = cleared + load_instruction_field(table, instruction, layout.ADDEND)
        flip_window_bits(words, bit_offset, (window ^ updated) & layout.WINDOW_MASK)
        reserved = reserved + load_instruction_field(
            table, instruction, layout.RESERVED_TOKENS_DELTA
        )
        instruction = load_node_field(table, node, layout.INSTRUCTION)
        iteration += 1
    return node, next_count, reserved


# Distances.


def is_bound_applicable(table: Lanes, words: Lanes, bound: Lanes, count: Lanes) -> Lanes:
    """Return whether `count` and the memory in `words` meet the condition of a distance bound."""
    node, guard_end, iteration = (
        load_bound_field(table, bound, layout.GUARD_START),
        load_bound_field(table, bound, layout.GUARD_END),
        0,
    )
    is_count_valid = count <= load_bound_field(table, bound, layout.BOUND_MAX_COUNT)
    is_active = (node != guard_end) & is_count_valid
    while should_continue_loop(table, is_active, iteration, layout.MAX_INSTRUCTION_CHAIN):
        node = select_value(is_active, evaluate_branch(table, words, node, count)[0], node)
        is_active = (
            is_active
            & (node != guard_end)
            & (load_node_field(table, node, layout.INSTRUCTION) != 0)
        )
        iteration += 1
    is_applicable = (node == guard_end) & is_count_valid
    max_level = load_bound_field(table, bound, layout.BOUND_MAX_LEVEL)
    if is_any_lane_active(max_level >= 0):
        level = read_level(
            table, words, load_bound_field(table, bound, layout.BOUND_LEVEL_BIT_OFFSET)
        )
        is_applicable = is_applicable & ((max_level < 0) | (level <= max_level))
    return is_applicable


def compute_distance(
    table: Lanes, words: Lanes, node: Lanes, count: Lanes, reserved: Lanes, threshold: Lanes
) -> Lanes:
    """Return the distance of a state, or UNREACHABLE if no distance bound applies.

    The search stops at the first result below `threshold`. Such a result is only an upper bound on
    the distance, and any other result is exact.
    """
    unconditional = load_node_field(table, node, layout.DISTANCE) + reserved
    best = select_value(
        count <= load_node_field(table, node, layout.MAX_COUNT), unconditional, layout.UNREACHABLE
    )
    if is_any_lane_active(best >= threshold):
        start, end = load_range(table, layout.BOUND_STARTS_OFFSET, node)
        end, index = (
            select_value(count <= load_node_field(table, node, layout.COUNT_LIMIT), end, start),
            0,
        )
        is_active = (start < end) & (best >= threshold)
        while should_continue_loop(table, is_active, index, layout.MAX_BOUNDS_PER_NODE):
            bound_block, block_size = get_bound_block(table, start + index)
            bound = select_value(bound_block < end, bound_block, 0)
            distance = load_bound_field(table, bound, layout.BOUND_DISTANCE) + reserved
            missing_count = load_bound_field(table, bound, layout.BOUND_MIN_COUNT) - count
            if is_any_lane_active(missing_count > 0):
                extra_tokens = 1 + (missing_count - 1) // load_bound_field(
                    table, bound, layout.COUNT_PER_TOKEN
                )
                distance = distance + select_value(missing_count > 0, extra_tokens, 0)
            # Triton before 3.9 crashes on a loop variable that only the loop's condition reads.
            is_applicable = (
                is_active & (bound_block < end) & is_bound_applicable(table, words, bound, count)
            )
            distance = reduce_min(select_value(is_applicable, distance, layout.UNREACHABLE))
            best = select_value(distance < best, distance, best)
            index += block_size
            # Bounds are sorted by distance, so the next one tells whether any can improve `best`.
            next_distance = load_bound_field(
                table, select_value(start + index < end, start + index, 0), layout.BOUND_DISTANCE
            )
            is_active = (
                (start + index < end) & (best >= threshold) & (next_distance + reserved < best)
            )
    return best


# Transitions.


def find_entry(table: Lanes, node: Lanes, token_class: Lanes) -> Lanes:
    """Return the entry for `token_class` in the sparse row of `node`, by binary search, or -1."""
    entry, end = load_range(
        table, layout.SPARSE_STARTS_OFFSET, load_node_field(table, node, layout.SPARSE_ROW)
    )
    span, iteration = end - entry, 0
    while should_continue_loop(table, span > 1, iteration, layout.MAX_SEARCH_PROBES):
        probe = entry + (span >> 1)
        entry = select_value(
            load_entry_field(table, probe, layout.CLASS) <= token_class, probe, entry
        )
        span = span - (span >> 1)
        iteration += 1
    return select_value(
        (entry < end) & (load_entry_field(table, entry, layout.CLASS) == token_class), entry, -1
    )


def apply_entry(table: Lanes, node: Lanes, count: Lanes, entry: Lanes) -> Lanes:
    """Return the target of `entry`, the count at that target, and the suffix class.

    The target is DEAD if `entry` is -1, is BLOCKED, or would exceed the COUNT_LIMIT of `node`.
    """
    slot, reset_count = (
        load_entry_field(table, entry, layout.SLOT),
        load_entry_field(table, entry, layout.RESET_COUNT),
    )
    count = count + load_entry_field(table, entry, layout.COUNT_INCREMENT)
    is_valid = (
        (entry >= 0)
        & (slot != layout.BLOCKED)
        & (count <= load_node_field(table, node, layout.COUNT_LIMIT))
    )
    target = select_value(
        is_valid, get_successor(table, node, select_value(is_valid, slot, 0)), layout.DEAD
    )
    suffix_class = select_value(is_valid, load_entry_field(table, entry, layout.SUFFIX_CLASS), 0)
    return target, select_value(reset_count == layout.NO_RESET, count, reset_count), suffix_class


def apply_step(table: Lanes, node: Lanes, count: Lanes, step: Lanes) -> Lanes:
    """Return the target of `step` and the count at that target. Step 0 leads to DEAD."""
    # A step's two columns are STEP_TARGET and STEP_INCREMENT.
    target = select_value(
        step != 0, node + load_element(table, layout.STEPS_OFFSET, 2 * step), layout.DEAD
    )
    return target, count + load_element(table, layout.STEPS_OFFSET, 2 * step + 1)


def lookup_transition(table: Lanes, node: Lanes, count: Lanes, token_class: Lanes) -> Lanes:
    """Return the target, count and suffix class of the transition from `node` on `token_class`.

    It searches the node's sparse row, and then the fallback's sparse and dense rows.
    """
    entry = find_entry(table, node, token_class)
    fallback_offset = select_value(entry < 0, load_node_field(table, node, layout.FALLBACK), 0)
    if is_any_lane_active(fallback_offset != 0):
        node, count = node + fallback_offset, select_value(fallback_offset < 0, 0, count)
        entry = find_entry(table, node, token_class)
    target, next_count, suffix_class = apply_entry(table, node, count, entry)
    row = select_value(entry < 0, load_node_field(table, node, layout.DENSE_ROW), -1)
    if is_any_lane_active(row >= 0):
        # A dense row's two columns are ROW_PARTITION and ROW_START.
        partition_start = load_element(table, layout.DENSE_ROWS_OFFSET, 2 * row) * load_header(
            table, layout.CLASS_COUNT
        )
        group = load_element(
            table,
            layout.PARTITIONS_OFFSET,
            select_value(row >= 0, partition_start + token_class, 0),
        )
        index = select_value(
            row >= 0, load_element(table, layout.DENSE_ROWS_OFFSET, 2 * row + 1) + group, 0
        )
        step = select_value(row >= 0, load_element(table, layout.GROUP_STEPS_OFFSET, index), 0)
        step_target, step_count = apply_step(table, node, count, step)
        target, next_count = (
            select_value(row >= 0, step_target, target),
            select_value(row >= 0, step_count, next_count),
        )
    return target, next_count, suffix_class


def apply_token_class(
    table: Lanes, words: Lanes, node: Lanes, count: Lanes, reserved: Lanes, token_class: Lanes
) -> Lanes:
    """Return the node, count and reserved tokens after a token of `token_class`.

    Each iteration looks up one transition, executes the instructions at its target, and continues
    with its suffix class. A `token_class` of 0 changes nothing.
    """
    iteration = 0
    while should_continue_loop(table, token_class != 0, iteration, layout.MAX_LOOKUPS_PER_TOKEN):
        target, next_count, suffix_class = lookup_transition(table, node, count, token_class)
        node, count = (
            select_value(token_class != 0, target, node),
            select_value(token_class != 0, next_count, count),
        )
        node, count, reserved = execute_instructions(table, words, node, count, reserved)
        token_class = select_value((token_class != 0) & (node != layout.DEAD), suffix_class, 0)
        iteration += 1
    return node, count, reserved


def clamp_budget(budget: Lanes, min_budget: Lanes) -> Lanes:
    """Return `budget` clamped to the range from `min_budget` to NO_BUDGET.

    With a state's distance as `min_budget`, too small a budget allows the shortest completions.
    """
    budget = select_value(budget < min_budget, min_budget, budget)
    return as_int32(select_value(budget < layout.NO_BUDGET, budget, layout.NO_BUDGET))


def decode_for_mask(table: Lanes, words: Lanes, zero: Lanes, budget: Lanes) -> Lanes:
    """Return a state's node, count and reserved tokens, whether it can stop, and its budget.

    That is `budget` after `clamp_budget`.
    """
    node, count, reserved, distance = decode_state(table, words, zero, clamp_budget(budget, 2))
    return (
        node,
        count,
        reserved,
        (distance <= 1) | (node == layout.DEAD),
        clamp_budget(budget, distance),
    )


def is_class_allowed(table: Lanes, words: Lanes, token_class: Lanes, budget: Lanes) -> Lanes:
    """Return whether `token_class` is in the mask of the state in `words`, which it overwrites.

    This is the definition of a mask. `kernels.masks` computes the same result faster on the CPU.
    """
    node, count, reserved, can_stop, budget = decode_for_mask(table, words, 0 * token_class, budget)
    is_text = (token_class > layout.STOP) & (node > layout.FINISHED)
    node, count, reserved = apply_token_class(
        table, words, node, count, reserved, select_value(is_text, token_class, 0)
    )
    fits_budget = compute_distance(table, words, node, count, reserved, budget) < budget
    return (is_text & fits_budget) | ((token_class == layout.STOP) & can_stop)


def apply_token(table: Lanes, words: Lanes, token: Lanes) -> Lanes:
    """Advance the state in `words` by `token`, and return the new node.

    If that node is DEAD or FINISHED, it is the entire new state, and `words` must be ignored.
    """
    token_class = lookup_token_class(table, token)
    threshold = select_value(token_class == layout.STOP, 2, layout.NO_BUDGET)
    source, count, reserved, distance = decode_state(table, words, 0 * token_class, threshold)
    is_text = (token_class > layout.STOP) & (source > layout.FINISHED)
    node, count, reserved = apply_token_class(
        table, words, source, count, reserved, select_value(is_text, token_class, 0)
    )
    encode_state(table, words, node, count, reserved)
    is_live = is_text & (
        compute_distance(table, words, node, count, reserved, layout.NO_BUDGET) < layout.NO_BUDGET
    )
    is_finished = (source == layout.FINISHED) | ((token_class == layout.STOP) & (distance == 1))
    return select_value(is_live, node, select_value(is_finished, layout.FINISHED, layout.DEAD))
