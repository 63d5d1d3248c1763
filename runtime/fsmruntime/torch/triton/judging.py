"""The kernels that decide which token classes each row allows, and write its verdict row.

A row's classes are divided among `part_count` programs. Each decodes the state once, and then takes
its classes a block at a time. Most classes have no transition at the node, or one that only reads
the state, so their lanes share one copy of it. Only a lane that runs an instruction gets its own.
"""

import triton.language as tl

from fsmruntime.core import layout
from fsmruntime.torch import arena, request_layout
from fsmruntime.torch.triton import scratch
from fsmruntime.torch.triton.bindings import Value, block, device_function, kernel, scalar


@device_function
def _replicate_state(words: Value, copy_size: Value, copy_count: Value) -> None:
    """Follow the state at `words`, which takes `copy_size` words, with `copy_count` copies."""
    first, end = copy_size, copy_size * (copy_count + 1)
    tl.debug_barrier()
    while first < end:
        index = first + tl.arange(0, scratch.WARP_SIZE)
        tl.store(words + index, tl.load(words + index % copy_size), index < end)
        first += scratch.WARP_SIZE
    tl.debug_barrier()


@device_function
def _judge_transitions(
    table: Value,
    words: Value,
    target: Value,
    count: Value,
    reserved_tokens: Value,
    suffix_class: Value,
    budget: Value,
) -> Value:
    """Return whether each lane's result of `lookup_transition` leads to a state within `budget`.

    `words` is not changed. If the lanes need more copies of it than fit the program's scratch, they
    run in several passes.
    """
    copy_size = tl.load(table + layout.STATE_WORDS) + 1
    max_copies = scratch.PROGRAM_WORDS // copy_size - 1
    writes = (block.load_node_field(table, target, layout.INSTRUCTION) != 0) | (suffix_class != 0)
    is_pending, is_allowed = target != layout.DEAD, target < 0
    while block.is_any_lane_active(is_pending):
        copy_index = tl.where(is_pending & writes, tl.cumsum((is_pending & writes).to(tl.int32)), 0)
        is_active = is_pending & (copy_index <= max_copies)
        copy_index = tl.where(is_active, copy_index, 0)
        _replicate_state(words, copy_size, tl.max(copy_index, 0))
        lane_words = words + copy_index * copy_size
        node = tl.where(is_active, target, layout.DEAD)
        node, next_count, next_reserved_tokens = block.execute_instructions(
            table, lane_words, node, count, reserved_tokens
        )
        node, next_count, next_reserved_tokens = block.apply_token_class(
            table,
            lane_words,
            node,
            next_count,
            next_reserved_tokens,
            tl.where(node != layout.DEAD, suffix_class, 0),
        )
        distance = block.compute_distance(
            table, lane_words, node, next_count, next_reserved_tokens, budget
        )
        is_allowed |= distance < budget
        is_pending ^= is_active
    return is_allowed


@device_function
def _judge_part(
    buffer: Value,
    directory: Value,
    words: Value,
    head: Value,
    budget: Value,
    verdict_row: Value,
    part: Value,
    part_count: Value,
    block_size: tl.constexpr,
) -> None:
    """Write every `part_count`-th block of `verdict_row`, for the state in `head` and `words`."""
    if head == arena.UNCONSTRAINED:
        tl.store(verdict_row, scratch.NO_TABLE, part == 0)
    else:
        table_offset = scalar.get_table_offset(directory, head)
        tl.store(verdict_row, table_offset // layout.ALIGNMENT_ELEMENTS, part == 0)
        table, lanes = buffer + table_offset, tl.arange(0, block_size)
        decoded_state = scalar.decode_for_mask(table, words, 0 * part, budget)
        node, count, reserved_tokens, can_stop, usable_budget = decoded_state
        zeros = tl.full((block_size,), 0, tl.int32)
        class_count, first = tl.load(table + layout.MAPPED_CLASS_COUNT), part * block_size
        text_class_end = tl.where(node > layout.FINISHED, class_count, 0)
        stop_class = tl.where(can_stop, layout.STOP, -1)
        while first < class_count:
            token_class = first + lanes
            is_text = (token_class > layout.STOP) & (token_class < text_class_end)
            text_class = tl.where(is_text, token_class, layout.NEVER_TEXT)
            target, next_count, suffix_class = block.lookup_transition(
                table, zeros + node, zeros + count, text_class
            )
            target = tl.where(is_text, target, layout.DEAD)
            is_allowed = token_class == stop_class
            if block.is_any_lane_active(target != layout.DEAD):
                is_allowed |= _judge_transitions(
                    table,
                    words,
                    target,
                    next_count,
                    zeros + reserved_tokens,
                    suffix_class,
                    usable_budget,
                )
            bits = tl.reshape(is_allowed.to(tl.int32) << lanes % 32, (block_size // 32, 32))
            index = first // 32 + tl.arange(0, block_size // 32)
            pointers = verdict_row + scratch.VERDICTS_OFFSET + index
            tl.store(pointers, tl.sum(bits, 1), 32 * index < class_count)
            first += part_count * block_size


@kernel
def judge_states(
    buffer: Value,
    directory: Value,
    program_scratch: Value,
    states: Value,
    state_stride: tl.int64,
    word_count: tl.int32,
    word_stride: tl.int64,
    budgets: Value,
    budget_stride: tl.int64,
    verdicts: Value,
    verdict_stride: tl.int64,
    row_count: tl.int32,
    part_count: tl.int32,
    block_size: tl.constexpr,
    constants_hash: tl.constexpr,
) -> None:
    """Write the verdict row of each of `states`."""
    words = program_scratch + tl.program_id(0) * scratch.PROGRAM_WORDS
    row, part = tl.program_id(0) // part_count, tl.program_id(0) % part_count
    while row < row_count:
        state, budget = states + row * state_stride, tl.load(budgets + row * budget_stride)
        head = tl.load(state)
        table = scalar.find_table(buffer, directory, head)
        scalar.load_state(table, words, head, state, word_stride, word_count)
        verdict_row = verdicts + row * verdict_stride
        _judge_part(
            buffer, directory, words, head, budget, verdict_row, part, part_count, block_size
        )
        row += tl.num_programs(0) // part_count


@kernel
def judge_requests(
    buffer: Value,
    directory: Value,
    program_scratch: Value,
    records: Value,
    cursors: Value,
    row_request_indices: Value,
    row_offsets: Value,
    row_token_indices: Value,
    tokens: Value,
    verdicts: Value,
    verdict_stride: tl.int64,
    row_count: tl.int32,
    part_count: tl.int32,
    block_size: tl.constexpr,
    constants_hash: tl.constexpr,
) -> None:
    """Write the verdict row of each row of a step. The states after drafts are not stored."""
    words = program_scratch + tl.program_id(0) * scratch.PROGRAM_WORDS
    row, part = tl.program_id(0) // part_count, tl.program_id(0) % part_count
    while row < row_count:
        request_index = tl.load(row_request_indices + row)
        head, budget = scalar.read_drafts(
            buffer,
            directory,
            records + request_index * request_layout.RECORD_WIDTH,
            cursors + request_index * request_layout.CURSOR_WIDTH,
            words,
            tokens,
            row_token_indices,
            row,
            tl.load(row_offsets + row),
        )
        verdict_row = verdicts + row * verdict_stride
        _judge_part(
            buffer, directory, words, head, budget, verdict_row, part, part_count, block_size
        )
        row += tl.num_programs(0) // part_count
