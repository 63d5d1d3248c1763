"""Kernels that write the bits of classes and of whole rows, regardless of a state's memory.

They are phase 1 of the mask fill (see `masks`), and they precompute the masks that it copies.
`table` and `bitmask` are addresses. Importing this module compiles the kernels.

Each dense row has a precomputed mask. A large sparse row is delta-encoded instead: its *delta*
names a similar *reference mask*, and lists the words in which the row's mask differs from that one.
"""

from typing import Final

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array
from fsmruntime.core.transitions import bind_backend
from fsmruntime.jit.decorators import kernel_helper, typed_kernel
from fsmruntime.jit.pointers import as_int32_pointer, as_int64_pointer, as_pointer, get_address

# The header of a delta: the mask index of its reference, or 0 for an empty mask, and the number of
# differing words. A record for each of those words follows: its index, and the bits to XOR into it.
_DELTA_REFERENCE, _DELTA_WORD_COUNT, _DELTA_HEADER_SIZE = range(3)
_WORD_INDEX, _WORD_XOR, _WORD_RECORD_SIZE = range(3)
MAX_DELTA_WORDS: Final = 95
# `_write_delta_words` may write one record beyond the end of a delta.
MAX_DELTA_SIZE: Final = _DELTA_HEADER_SIZE + _WORD_RECORD_SIZE * (MAX_DELTA_WORDS + 1)
# Masks are compared in blocks of this many words, so a mask under construction has as much padding.
COMPARE_BLOCK_WORDS: Final = 32
# Columns of a request to `precompute_masks`: the index of the mask to build, its dense row, and the
# maximum increment of the steps that it includes.
_REQUEST_MASK, _REQUEST_ROW, _REQUEST_MAX_INCREMENT, REQUEST_WIDTH = range(4)

_INT16_SECTION_BITS: Final = sum(1 << section for section in layout.INT16_SECTIONS)


@kernel_helper
def _load_value(table: int, index: int) -> int:
    return int(np.int64(as_int32_pointer(table)[index]))


@kernel_helper
def _load_word(words: int, index: int) -> int:
    return int(as_int64_pointer(words)[index])


@kernel_helper
def _flip_word(words: int, index: int, bits: int) -> None:
    as_int64_pointer(words)[index] ^= bits


@kernel_helper
def _load_element(table: int, section: int, index: int) -> int:
    """Return element `index` of `section`, which may hold int16s.

    `section` is a constant wherever this is inlined, so the test is removed for int32 sections.
    """
    address = table + 4 * _load_value(table, section)
    if _INT16_SECTION_BITS >> section & 1 and _load_value(table, layout.USES_INT16):
        return int(np.int64(as_pointer(address, np.int16)[index]))
    return _load_value(address, index)


# The functions of `core.transitions`, compiled by numba.
cpu_transitions = bind_backend(
    kernel_helper,
    {
        "load_value": _load_value,
        "load_element": _load_element,
        "load_word": _load_word,
        "flip_word": _flip_word,
    },
)
_load_header, _load_node_field = cpu_transitions.load_header, cpu_transitions.load_node_field


@kernel_helper
def load_step_field(table: int, step: int, column: int) -> int:
    return _load_element(table, layout.STEPS_OFFSET, step * layout.STEP_WIDTH + column)


@kernel_helper
def _load_address(table: int, index: int) -> int:
    """Return the address of mask `index`, or of the shared token lists if `index` is 0."""
    return int(as_int64_pointer(table + 4 * _load_header(table, layout.ADDRESSES_OFFSET))[index])


@kernel_helper
def set_class_bits(table: int, token_class: int, is_allowed: bool, bitmask: int) -> None:
    """Set the bit of each token of `token_class` to `is_allowed`.

    A shared class includes the tokens that have an override. A small class has a token list, and a
    large class has a mask.
    """
    fill_value, bits = np.int32(-1 if is_allowed else 0), as_int32_pointer(bitmask)
    is_shared = token_class < _load_header(table, layout.SHARED_CLASS_COUNT)
    token_lists = as_int32_pointer(
        _load_address(table, 0)
        if is_shared
        else table + 4 * _load_header(table, layout.CLASS_LISTS_OFFSET)
    )
    start, end = token_lists[token_class], token_lists[token_class + 1]
    for index in range(start, end):
        token = token_lists[index]
        bit = np.int32(1 << (token & 31))
        bits[token >> 5] = bits[token >> 5] & ~bit | fill_value & bit
    mask_index = _load_element(table, layout.CLASS_MASKS_OFFSET, token_class) if start == end else 0
    if mask_index:
        class_mask = as_int32_pointer(_load_address(table, mask_index))
        for word in range(_load_header(table, layout.BITMASK_WORDS)):
            bits[word] = bits[word] & ~class_mask[word] | fill_value & class_mask[word]


@kernel_helper
def get_group_range(table: int, row: int) -> tuple[int, int, int]:
    """Return the start and end of the groups of dense row `row`, and the offset of their steps.

    Groups are numbered across all partitions. Group g has the step `GROUP_STEPS[offset + g]`.
    """
    row_index = row * layout.DENSE_ROW_WIDTH
    partition = _load_element(table, layout.DENSE_ROWS_OFFSET, row_index + layout.ROW_PARTITION)
    start, end = cpu_transitions.load_range(table, layout.PARTITION_STARTS_OFFSET, partition)
    return (
        start,
        end,
        _load_element(table, layout.DENSE_ROWS_OFFSET, row_index + layout.ROW_START) - start,
    )


@kernel_helper
def set_group_bits(table: int, group: int, is_allowed: bool, bitmask: int) -> None:
    """Set the bit of each token of a dense row's `group` to `is_allowed`."""
    for index in range(*cpu_transitions.load_range(table, layout.GROUP_STARTS_OFFSET, group)):
        set_class_bits(
            table, _load_element(table, layout.GROUP_CLASSES_OFFSET, index), is_allowed, bitmask
        )


@kernel_helper
def set_entry_bits(table: int, tokens: int, is_allowed: bool, bitmask: int) -> None:
    """Set an entry's bits to `is_allowed`. `tokens` is its only token, or else ~class."""
    if tokens < 0:
        set_class_bits(table, ~tokens, is_allowed, bitmask)
    else:
        bit, bits = np.int32(1 << (tokens & 31)), as_int32_pointer(bitmask)
        bits[tokens >> 5] = bits[tokens >> 5] & ~bit | (bit if is_allowed else 0)


@kernel_helper
def set_sparse_row_bits(table: int, node: int, bitmask: int) -> None:
    """Set the bits of the entries in the sparse row of `node`, and clear those that are BLOCKED."""
    row = _load_node_field(table, node, layout.SPARSE_ROW)
    for index in range(*cpu_transitions.load_range(table, layout.SPARSE_STARTS_OFFSET, row)):
        slot = cpu_transitions.load_entry_field(
            table, _load_element(table, layout.SLOT_ENTRIES_OFFSET, index), layout.SLOT
        )
        set_entry_bits(
            table,
            _load_element(table, layout.SLOT_TOKENS_OFFSET, index),
            slot != layout.BLOCKED,
            bitmask,
        )


@kernel_helper
def _zero_mask(table: int, bitmask: int) -> None:
    for word in range(_load_header(table, layout.BITMASK_WORDS)):
        as_int32_pointer(bitmask)[word] = 0


@kernel_helper
def _load_dense_mask_field(table: int, row: int, column: int) -> int:
    return _load_element(table, layout.DENSE_MASKS_OFFSET, row * layout.DENSE_MASKS_WIDTH + column)


@kernel_helper
def get_max_copied_increment(table: int, node: int, count: int) -> int:
    """Return the maximum increment of the dense steps that `copy_row_masks` sets.

    That is the remaining length of the run if the dense row of `node` has a length-limited mask for
    it, and MAX_RUN_LENGTH otherwise.
    """
    remaining_length = max(_load_node_field(table, node, layout.COUNT_LIMIT) - count, 0)
    row = _load_node_field(table, node, layout.DENSE_ROW)
    length_mask_count = _load_dense_mask_field(table, row, layout.LENGTH_MASK_COUNT)
    return int(remaining_length if remaining_length < length_mask_count else layout.MAX_RUN_LENGTH)


@kernel_helper
def copy_row_masks(table: int, node: int, count: int, bitmask: int) -> None:
    """Overwrite `bitmask` with the tokens of the dense row and the sparse row of `node`.

    Steps whose increment exceeds `get_max_copied_increment` are left out. The two rows have no
    token in common, so their union is `dense mask ^ reference mask ^ delta words`. A sparse row
    without a delta is set entry by entry.
    """
    row, bits = _load_node_field(table, node, layout.DENSE_ROW), as_int32_pointer(bitmask)
    delta_index = _load_element(
        table, layout.ROW_DELTAS_OFFSET, _load_node_field(table, node, layout.SPARSE_ROW)
    )
    delta = as_int32_pointer(table + 4 * (_load_header(table, layout.DELTAS_OFFSET) + delta_index))
    dense_index = 0
    if row >= 0:
        dense_index = _load_dense_mask_field(table, row, layout.FIRST_MASK) + min(
            get_max_copied_increment(table, node, count),
            _load_dense_mask_field(table, row, layout.LENGTH_MASK_COUNT),
        )
    reference_index = int(delta[_DELTA_REFERENCE]) if delta_index >= 0 else 0
    source = as_int32_pointer(_load_address(table, dense_index if dense_index else reference_index))
    reference = as_int32_pointer(_load_address(table, reference_index))
    word_count = _load_header(table, layout.BITMASK_WORDS)
    if dense_index and reference_index:
        for word in range(word_count):
            bits[word] = source[word] ^ reference[word]
    elif dense_index or reference_index:
        for word in range(word_count):
            bits[word] = source[word]
    else:
        _zero_mask(table, bitmask)
    if delta_index < 0:
        set_sparse_row_bits(table, node, bitmask)
    else:
        delta_size = _DELTA_HEADER_SIZE + _WORD_RECORD_SIZE * delta[_DELTA_WORD_COUNT]
        for record in range(_DELTA_HEADER_SIZE, delta_size, _WORD_RECORD_SIZE):
            bits[delta[record + _WORD_INDEX]] ^= delta[record + _WORD_XOR]


@typed_kernel("void(int64, int32[:, ::1], int32[:, ::1])")
def precompute_masks(table: int, class_overrides: Int32Array, requests: Int32Array) -> None:
    """Build the masks of the large override classes, and then the dense masks in `requests`.

    All those masks must be zeroed. `requests` is [masks, REQUEST_WIDTH].
    """
    for override in range(len(class_overrides)):
        token, token_class = (
            class_overrides[override, layout.OVERRIDE_TOKEN],
            class_overrides[override, layout.OVERRIDE_CLASS],
        )
        mask_index = _load_element(table, layout.CLASS_MASKS_OFFSET, token_class)
        if mask_index:
            as_int32_pointer(_load_address(table, mask_index))[token >> 5] |= np.int32(
                1 << (token & 31)
            )
    for request in range(len(requests)):
        start, end, step_offset = get_group_range(table, requests[request, _REQUEST_ROW])
        max_increment = requests[request, _REQUEST_MAX_INCREMENT]
        bitmask = _load_address(table, requests[request, _REQUEST_MASK])
        for group in range(start, end):
            step = _load_element(table, layout.GROUP_STEPS_OFFSET, step_offset + group)
            if step and load_step_field(table, step, layout.STEP_INCREMENT) <= max_increment:
                set_group_bits(table, group, True, bitmask)


@kernel_helper
def _count_differing_words(bitmask: int, reference: int, word_count: int) -> int:
    count = np.int32(0)
    for word in range(word_count):
        count = np.int32(
            count + (as_int32_pointer(bitmask)[word] != as_int32_pointer(reference)[word])
        )
    return int(count)


@kernel_helper
def _write_delta_words(bitmask: int, reference: int, word_count: int, output: int) -> None:
    """Write a record at address `output` for each word in which the two masks differ."""
    records, record = as_int32_pointer(output), 0
    for start in range(0, word_count, COMPARE_BLOCK_WORDS):
        if _count_differing_words(bitmask + 4 * start, reference + 4 * start, COMPARE_BLOCK_WORDS):
            for word in range(start, min(start + COMPARE_BLOCK_WORDS, word_count)):
                difference = as_int32_pointer(bitmask)[word] ^ as_int32_pointer(reference)[word]
                records[record + _WORD_INDEX], records[record + _WORD_XOR] = word, difference
                record += _WORD_RECORD_SIZE * (difference != 0)


@typed_kernel("UniTuple(int64, 2)(int64, int32[::1], int64, int64, int32[::1])")
def precompute_deltas(
    table: int, nodes: Int32Array, first_mask: int, scratch_mask: int, deltas: Int32Array
) -> tuple[int, int]:
    """Delta-encode the sparse row of each of `nodes` into `deltas`, and fill ROW_DELTAS.

    Each row is encoded against the nearest reference mask so far. If more than MAX_DELTA_WORDS
    words differ, the row's mask becomes a new reference, or the row gets no delta if no mask is
    free. The mask indices from `first_mask` up to `scratch_mask` are free for references, and mask
    `scratch_mask + 1` is empty.

    Returns the first mask index that is still free, and the number of int32s used in `deltas`.
    """
    free_mask, size, word_count = first_mask, 0, _load_header(table, layout.BITMASK_WORDS)
    for node in nodes:
        bitmask = _load_address(table, free_mask)
        _zero_mask(table, bitmask)
        set_sparse_row_bits(table, node, bitmask)
        nearest, min_difference = (
            0,
            _count_differing_words(bitmask, _load_address(table, scratch_mask + 1), word_count),
        )
        for index in range(first_mask, free_mask):
            difference = (
                _count_differing_words(bitmask, _load_address(table, index), word_count)
                if min_difference
                else 0
            )
            if difference < min_difference:
                nearest, min_difference = index, difference
        if min_difference > MAX_DELTA_WORDS:
            if free_mask == scratch_mask:
                continue
            nearest, min_difference, free_mask = free_mask, 0, free_mask + 1
        deltas[size + _DELTA_REFERENCE], deltas[size + _DELTA_WORD_COUNT] = nearest, min_difference
        if min_difference:
            reference = _load_address(table, nearest if nearest else scratch_mask + 1)
            _write_delta_words(
                bitmask,
                reference,
                word_count,
                get_address(deltas) + 4 * (size + _DELTA_HEADER_SIZE),
            )
        row = _load_node_field(table, node, layout.SPARSE_ROW)
        as_int32_pointer(table)[_load_header(table, layout.ROW_DELTAS_OFFSET) + row] = size
        size += _DELTA_HEADER_SIZE + _WORD_RECORD_SIZE * min_difference
    return free_mask, size
