"""The kernels that advance states. Each program takes every `num_programs`-th row."""

import triton.language as tl

from fsmruntime.torch import request_layout
from fsmruntime.torch.triton import scratch
from fsmruntime.torch.triton.bindings import Value, kernel, scalar


@kernel
def advance_states(
    buffer: Value,
    directory: Value,
    program_scratch: Value,
    states: Value,
    state_stride: tl.int64,
    word_count: tl.int32,
    word_stride: tl.int64,
    tokens: Value,
    token_stride: tl.int64,
    next_states: Value,
    row_count: tl.int32,
    constants_hash: tl.constexpr,
) -> None:
    """Write each row's state after its token to the contiguous `next_states`."""
    row = tl.program_id(0).to(tl.int64)
    words = program_scratch + row * scratch.PROGRAM_WORDS
    while row < row_count:
        state, token = states + row * state_stride, tl.load(tokens + row * token_stride)
        head = tl.load(state)
        table = scalar.find_table(buffer, directory, head)
        scalar.load_state(table, words, head, state, word_stride, word_count)
        head = scalar.advance_state(table, words, head, token)
        scalar.store_state(table, words, head, next_states + row * word_count, word_count)
        row += tl.num_programs(0)


@kernel
def advance_requests(
    buffer: Value,
    directory: Value,
    program_scratch: Value,
    records: Value,
    cursors: Value,
    history: Value,
    lengths: Value,
    history_stride: tl.int64,
    request_indices: Value,
    request_count: tl.int32,
    constants_hash: tl.constexpr,
) -> None:
    """Advance the cursor of each of `request_indices` to the end of its history."""
    batch_index = tl.program_id(0)
    words = program_scratch + batch_index * scratch.PROGRAM_WORDS
    while batch_index < request_count:
        request_index = tl.load(request_indices + batch_index)
        scalar.read_history(
            buffer,
            directory,
            records + request_index * request_layout.RECORD_WIDTH,
            cursors + request_index * request_layout.CURSOR_WIDTH,
            words,
            history + request_index * history_stride,
            tl.load(lengths + request_index),
        )
        batch_index += tl.num_programs(0)
