"""The CPU backend: the kernels of `Table` over an arena, with each bitmask applied to logits.

A step's tensors are passed by address and stride, since making numpy views of them would take
longer than masking a row. Logits are treated as integers of their own width, so one kernel serves
every float type and an allowed logit keeps its bits. Importing this module compiles the kernels
of `DeviceTables`.
"""

from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, Int64Array
from fsmruntime.core.transitions import bind_backend
from fsmruntime.jit.decorators import kernel, kernel_helper, typed_kernel
from fsmruntime.jit.pointers import (
    allocate_on_stack,
    as_int64_pointer,
    as_pointer,
    get_address,
)
from fsmruntime.kernels import bitmask_ops, lookup, masks
from fsmruntime.torch import stages
from fsmruntime.torch import states as device_states
from fsmruntime.torch.arena import UNCONSTRAINED, Arena
from fsmruntime.torch.backend import get_row_stride, get_word_layout
from fsmruntime.torch.cpu.logits import apply_bitmask
from fsmruntime.torch.request_layout import RequestArrays, StepLayout

# Plain tuples, since numba takes a microsecond to unbox a named one. Strides count elements.
ColumnLayout = tuple[int, int]  # the address and the row stride of one int64 for each row
StatesLayout = tuple[int, int, int, int]  # the address, row stride, word count and word stride
# The address, width, row stride, column stride, item size, and bits of minus infinity.
LogitsLayout = tuple[int, int, int, int, int, int]

# Minus infinity in each type, read as an integer of the same width.
_MINUS_INF: Final = {torch.float32: 0xFF80_0000, torch.float16: 0xFC00, torch.bfloat16: 0xFF80}


class CpuBackend:
    """A `RequestBackend`."""

    max_state_words = layout.MAX_WORDS

    def __init__(self, arena: Arena) -> None:
        self.arena = arena

    def reserve_rows(self, row_count: int, token_count: int) -> None:
        """Rows are masked one after another, so they need no memory of their own."""

    def advance_states(self, states: Tensor, tokens: Tensor) -> Tensor:
        next_states = torch.empty_like(states, memory_format=torch.contiguous_format)
        layouts = _get_states_layout(states), _get_column_layout(tokens)
        _advance_rows(*self.arena.numpy_arrays, *layouts, next_states.data_ptr(), len(next_states))
        return next_states

    def mask_logits(self, logits: Tensor, states: Tensor, budgets: Tensor) -> None:
        layouts = _get_states_layout(states), _get_column_layout(budgets)
        logits_layout, bitmask = _get_logits_layout(logits), self._create_bitmask(logits)
        _mask_rows(*self.arena.numpy_arrays, *layouts, logits_layout, logits.shape[0], bitmask)

    def mask_requests(self, logits: Tensor, arrays: RequestArrays, step: StepLayout) -> None:
        arguments: list[Any] = [*self.arena.numpy_arrays, *map(Tensor.numpy, (*arrays, *step))]
        arguments += _get_logits_layout(logits), logits.shape[0], self._create_bitmask(logits)
        _mask_requests(*arguments)

    def _create_bitmask(self, logits: Tensor) -> Int32Array:
        """Return an uninitialized bitmask that is as wide as `logits` and as any table."""
        return np.empty(-(-max(logits.shape[1], self.arena.token_count) // 32), np.int32)


def _get_logits_layout(logits: Tensor) -> LogitsLayout:
    dtype, (row_stride, stride) = logits.dtype, logits.stride()
    return logits.data_ptr(), logits.shape[1], row_stride, stride, dtype.itemsize, _MINUS_INF[dtype]


def _get_states_layout(states: Tensor) -> StatesLayout:
    return states.data_ptr(), states.stride(0), *get_word_layout(states)


def _get_column_layout(values: Tensor) -> ColumnLayout:
    return values.data_ptr(), get_row_stride(values)


@kernel_helper
def _load_row_value(column: ColumnLayout | StatesLayout, row: int) -> int:
    return int(as_int64_pointer(column[0])[row * column[1]])


@kernel_helper
def _offset_buffer(buffer: int, offset: int) -> int:
    return buffer + 4 * offset


_device = bind_backend(
    kernel_helper,
    {
        name: getattr(bitmask_ops.cpu_transitions, name)
        for name in ("load_value", "load_header", "load_word", "flip_word")
    }
    | {"apply_token": lookup.advance_in_place, "offset_buffer": _offset_buffer},
    device_states,
    stages,
)


@kernel_helper
def _load_row_state(
    buffer: Int32Array, directory: Int64Array, states: StatesLayout, row: int, words: int
) -> int:
    """Copy a row's state to `words` without its slot, and return the address of its table."""
    address, row_stride, word_count, word_stride = states
    head, source = _load_row_value(states, row), address + 8 * row * row_stride
    table: int = _device.find_table(get_address(buffer), get_address(directory), head)
    _device.load_state(table, words, head, source, word_stride, word_count)
    return table


@typed_kernel("void(int32[::1], int64[::1], UniTuple(int64, 4), UniTuple(int64, 2), int64, int64)")
def _advance_rows(
    buffer: Int32Array,
    directory: Int64Array,
    states: StatesLayout,
    tokens: ColumnLayout,
    next_states: int,
    row_count: int,
) -> None:
    _, _, word_count, _ = states
    words = allocate_on_stack(word_count + 1)
    for row in range(row_count):
        table = _load_row_state(buffer, directory, states, row, words)
        head = _device.advance_state(
            table, words, _load_row_value(states, row), _load_row_value(tokens, row)
        )
        _device.store_state(table, words, head, next_states + 8 * row * word_count, word_count)


@kernel_helper
def _mask_row(
    table: int, words: int, budget: int, logits: LogitsLayout, row: int, bitmask: Int32Array
) -> None:
    address, width, row_stride, stride, itemsize, fill_value = logits
    masks.fill_mask(table, words, get_address(bitmask), len(bitmask), budget)
    row_address = address + row * row_stride * itemsize
    if itemsize == 4:
        halves = bitmask.view(np.int16)
        apply_bitmask(as_pointer(row_address, np.int32), width, stride, halves, fill_value)
    else:
        apply_bitmask(as_pointer(row_address, np.int16), width, stride, bitmask, fill_value)


@typed_kernel(
    "void(int32[::1], int64[::1], UniTuple(int64, 4), UniTuple(int64, 2), UniTuple(int64, 6),"
    " int64, int32[::1])"
)
def _mask_rows(
    buffer: Int32Array,
    directory: Int64Array,
    states: StatesLayout,
    budgets: ColumnLayout,
    logits: LogitsLayout,
    row_count: int,
    bitmask: Int32Array,
) -> None:
    _, _, word_count, _ = states
    words = allocate_on_stack(masks.get_scratch_size(word_count))
    for row in range(row_count):
        if _load_row_value(states, row) != UNCONSTRAINED:
            table = _load_row_state(buffer, directory, states, row, words)
            _mask_row(table, words, _load_row_value(budgets, row), logits, row, bitmask)


@kernel
def _mask_requests(
    buffer: Int32Array,
    directory: Int64Array,
    records: Int64Array,
    cursors: Int64Array,
    history: Int32Array,
    lengths: Int32Array,
    request_indices: Int64Array,
    row_request_indices: Int64Array,
    row_offsets: Int32Array,
    row_token_indices: Int64Array,
    tokens: Int32Array,
    logits: LogitsLayout,
    row_count: int,
    bitmask: Int32Array,
) -> None:
    arena = get_address(buffer), get_address(directory)
    words = allocate_on_stack(masks.get_scratch_size(layout.MAX_DEVICE_WORDS))
    for index in request_indices:
        request = get_address(records[index]), get_address(cursors[index])
        _device.read_history(*arena, *request, words, get_address(history[index]), lengths[index])
    inputs = get_address(tokens), get_address(row_token_indices)
    for row in range(row_count):
        index = row_request_indices[row]
        request = get_address(records[index]), get_address(cursors[index])
        head, budget = _device.read_drafts(*arena, *request, words, *inputs, row, row_offsets[row])
        if head != UNCONSTRAINED:
            _mask_row(_device.find_table(*arena, head), words, budget, logits, row, bitmask)
