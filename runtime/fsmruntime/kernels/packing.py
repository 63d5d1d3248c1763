"""Packs a table's arrays into one buffer, with the indexes and masks that are derived from them.

Masks are never stored, so an artifact cannot hold a mask that disagrees with its transitions.
"""

from itertools import accumulate
from typing import Final

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, TableArrays
from fsmruntime.core.packed import PackedTable, pack_int16, split_shared_map_offset
from fsmruntime.core.sharing import MAX_LISTED_CLASS_SIZE, MAX_TABLE_BYTES, check_table_size
from fsmruntime.errors import ArtifactError
from fsmruntime.jit.buffers import generate_capacities
from fsmruntime.kernels.guarded_transitions import build_checks
from fsmruntime.kernels.indexes import find_longest_path_length, scatter_by_key, sort_by_slot
from fsmruntime.kernels.mask_builder import MaskBuilder
from fsmruntime.kernels.transition_groups import (
    GROUP_WIDTH,
    TARGET_LIMITS_WIDTH,
    build_transition_groups,
    compute_safe_limits,
)

# Of the sparse rows with more than _LARGE_ROW_TOKENS tokens, the _MAX_DELTAS most used get a delta.
_LARGE_ROW_TOKENS: Final = 64
_MAX_DELTAS: Final = 256


def pack_table(arrays: TableArrays) -> PackedTable:
    """Return the packed form of `arrays`, whose indices must all be in bounds."""
    shared_map, class_count = arrays.shared_map, arrays.partitions.shape[1]
    token_count, shared_class_count = len(shared_map.classes), len(shared_map.class_sizes)

    tokens, classes = np.ascontiguousarray(arrays.class_overrides.T)
    bucket_count = (token_count >> layout.BUCKET_BITS) + 1
    bucket_offsets = _compute_offsets(
        np.bincount(tokens >> layout.BUCKET_BITS, minlength=bucket_count)
    )
    class_sizes = np.bincount(classes, minlength=class_count)
    large_classes = np.flatnonzero(class_sizes > MAX_LISTED_CLASS_SIZE)
    class_offsets, members = _build_inverted_index(
        classes, np.where(class_sizes > MAX_LISTED_CLASS_SIZE, 0, class_sizes)
    )
    class_lists = np.concatenate((class_offsets + (class_count + 1), tokens.take(members)))
    # For each class, its only token, or else ~class.
    class_tokens = ~np.arange(class_count, dtype=np.int32)
    class_tokens[class_sizes == 1] = class_lists[class_lists[:class_count][class_sizes == 1]]
    class_sizes[:shared_class_count] = shared_map.class_sizes

    group_counts = arrays.partitions.max(axis=1) + np.int32(1)
    partition_offsets = _compute_offsets(group_counts)
    is_listed = _find_listed_classes(arrays)
    is_shared_partition = [not flags.any() for flags in is_listed[:, shared_class_count:]]
    mask_builder = MaskBuilder(arrays, large_classes, group_counts, is_shared_partition)

    nodes = np.empty((len(arrays.nodes), layout.NODE_WIDTH), np.int32)
    nodes[:, : layout.NODE_COLUMNS] = arrays.nodes
    slot_entries = np.empty(len(arrays.entries), np.int32)
    slot_cursors = np.zeros(len(arrays.targets) + 1, np.int32)
    sort_by_slot(arrays.sparse_offsets, arrays.entries, slot_cursors, slot_entries)
    group_offsets, group_classes = _build_group_classes(arrays, is_listed, partition_offsets)
    # By header field, in the order of those fields. Kernels fill the constant sections later.
    sections = {
        layout.BUCKET_STARTS_OFFSET: bucket_offsets,
        layout.OVERRIDES_OFFSET: (tokens & layout.BUCKET_MASK) << layout.CLASS_BITS | classes,
        layout.NODES_OFFSET: nodes,
        layout.TARGETS_OFFSET: arrays.targets,
        layout.SPARSE_STARTS_OFFSET: arrays.sparse_offsets,
        layout.ENTRIES_OFFSET: arrays.entries,
        layout.PARTITIONS_OFFSET: arrays.partitions,
        layout.DENSE_ROWS_OFFSET: arrays.dense_rows,
        layout.GROUP_STEPS_OFFSET: arrays.group_steps,
        layout.STEPS_OFFSET: arrays.steps,
        layout.INSTRUCTIONS_OFFSET: arrays.instructions,
        layout.BOUND_STARTS_OFFSET: arrays.bound_offsets,
        layout.BOUNDS_OFFSET: arrays.distance_bounds,
        layout.WIDTHS_OFFSET: arrays.widths,
        layout.ADDRESSES_OFFSET: np.zeros(2 * mask_builder.address_count, np.int32),
        layout.CLASS_LISTS_OFFSET: class_lists,
        layout.CLASS_MASKS_OFFSET: mask_builder.class_masks,
        layout.PARTITION_STARTS_OFFSET: partition_offsets,
        layout.GROUP_STARTS_OFFSET: group_offsets,
        layout.GROUP_CLASSES_OFFSET: group_classes,
        layout.DENSE_MASKS_OFFSET: mask_builder.dense_masks,
        layout.SLOT_ENTRIES_OFFSET: slot_entries,
        layout.SLOT_TOKENS_OFFSET: class_tokens.take(
            arrays.entries[:, layout.CLASS].take(slot_entries)
        ),
        layout.MAX_INCREMENTS_OFFSET: np.zeros(
            len(arrays.dense_rows) + len(arrays.sparse_offsets), np.int32
        ),
        layout.ROW_DELTAS_OFFSET: np.full(len(arrays.sparse_offsets) - 1, -1, np.int32),
    }
    uses_int16 = max(_get_max_magnitude(arrays), mask_builder.address_count) < 1 << 15
    for field in layout.INT16_SECTIONS if uses_int16 else ():
        sections[field] = pack_int16(sections[field])
    offsets = list(
        accumulate((section.size for section in sections.values()), initial=layout.HEADER_SIZE)
    )
    check_table_size(4 * offsets[-1] + mask_builder.nbytes)
    header = {
        layout.TOKEN_COUNT: token_count,
        layout.BITMASK_WORDS: -(-token_count // 32),
        layout.NODE_COUNT: len(nodes),
        layout.CLASS_COUNT: class_count,
        layout.SHARED_CLASS_COUNT: shared_class_count,
        layout.SHARED_CLASS_BITS: 8 * shared_map.classes.itemsize,
        **_compute_state_fields(arrays),
        **_compute_loop_limits(arrays),
        **dict(zip((*sections, layout.DELTAS_OFFSET), offsets, strict=True)),
        layout.USES_INT16: uses_int16,
    }
    header_values = [header.get(field, 0) for field in range(layout.HEADER_SIZE)]
    buffer = np.concatenate((header_values, *sections.values()), axis=None, dtype=np.int32)

    # The last two sections are computed by kernels that read all the others.
    masks, deltas = mask_builder.build_masks(buffer, _select_delta_nodes(arrays, class_sizes))
    checks = _build_check_section(buffer, arrays)
    buffer[layout.CHECKS_OFFSET] = len(buffer) + len(deltas)
    check_table_size(4 * (len(buffer) + len(deltas) + len(checks)) + mask_builder.nbytes)
    buffer = np.concatenate((buffer, deltas, checks))
    map_offset = (shared_map.buffer.ctypes.data - buffer.ctypes.data) // 4
    buffer[layout.SHARED_MAP_LOW : layout.SHARED_MAP_HIGH + 1] = split_shared_map_offset(map_offset)
    return PackedTable(buffer, shared_map, masks)


def _get_max_magnitude(arrays: TableArrays) -> int:
    """Return a bound on the absolute values in the INT16_SECTIONS, other than mask indices."""
    indexed_arrays = (
        arrays.class_overrides,
        arrays.entries,
        arrays.steps,
        arrays.distance_bounds,
        arrays.partitions.T,
    )
    target_extremes = int(arrays.targets.max(initial=0)), -int(arrays.targets.min(initial=0))
    return max(*map(len, indexed_arrays), *target_extremes, int(arrays.entries.max(initial=0)))


def _find_listed_classes(arrays: TableArrays) -> np.ndarray:
    """Return [partitions, classes]: whether GROUP_CLASSES must list the class.

    An override class is not listed if it is in the same group as its tokens' shared class, because
    the bits of that shared class include it.
    """
    tokens, classes = arrays.class_overrides.T
    shared_classes = np.arange(arrays.partitions.shape[1])
    shared_classes[classes] = arrays.shared_map.classes.take(tokens)
    is_listed: np.ndarray = arrays.partitions != arrays.partitions.take(shared_classes, axis=1)
    is_listed[:, : len(arrays.shared_map.class_sizes)] = True
    return is_listed


def _build_group_classes(
    arrays: TableArrays, is_listed: np.ndarray, partition_offsets: Int32Array
) -> tuple[Int32Array, Int32Array]:
    """Return the sections GROUP_STARTS and GROUP_CLASSES."""
    partitions, classes = np.nonzero(is_listed)
    groups = arrays.partitions[partitions, classes] + partition_offsets.take(partitions)
    offsets, members = _build_inverted_index(
        groups, np.bincount(groups, minlength=partition_offsets[-1])
    )
    return offsets, classes.take(members).astype(np.int32)


def _build_check_section(buffer: Int32Array, arrays: TableArrays) -> Int32Array:
    """Return the CHECKS section. Also fill MAX_INCREMENTS and the derived columns in `buffer`."""
    table, dense_row_count = buffer.ctypes.data, len(arrays.dense_rows)
    group_offsets = np.zeros(dense_row_count + len(arrays.sparse_offsets) + 1, np.int32)
    groups = np.empty((len(arrays.entries) + len(arrays.group_steps), GROUP_WIDTH), np.int32)
    scratch = np.zeros((len(arrays.nodes), TARGET_LIMITS_WIDTH), np.int32)
    build_transition_groups(table, dense_row_count, group_offsets, groups, scratch.reshape(-1))
    compute_safe_limits(table, group_offsets, groups, scratch)
    size = 16 * len(arrays.nodes) + (1 << 15)  # An estimate, until the kernel reports the size.
    for capacity in generate_capacities(size, MAX_TABLE_BYTES // 4):
        if capacity > size:
            checks = np.empty(capacity, np.int32)
            size = build_checks(table, group_offsets, groups, checks)
            if size < capacity:
                return checks[:size]
    raise ArtifactError(f"the table's checks need {4 * size:,} bytes, over the limit of 2 GiB")


def _compute_state_fields(arrays: TableArrays) -> dict[int, int]:
    """Return the header fields that describe a state's bit fields, and NONBINDING_BUDGET."""
    node_bits, count_bits, reserved_bits, memory_bits, level_bits = arrays.widths.tolist()
    state_bits = node_bits + count_bits + reserved_bits + memory_bits
    max_reserved = (1 << reserved_bits) - 1
    max_unconditional = arrays.nodes[:, layout.DISTANCE].max(
        initial=0, where=arrays.nodes[:, layout.MAX_COUNT] >= 0
    )
    max_conditional = (
        arrays.distance_bounds[:, [layout.BOUND_DISTANCE, layout.BOUND_MIN_COUNT]].sum(axis=1).max()
    )
    max_distance = int(max(max_unconditional, max_conditional)) + max_reserved
    return {
        layout.STATE_WORDS: -(-state_bits // layout.WORD_BITS),
        layout.FIRST_WORD_BITS: min(state_bits, layout.WORD_BITS),
        layout.NODE_MASK: (1 << node_bits) - 1,
        layout.COUNT_BIT_OFFSET: node_bits,
        layout.COUNT_MASK: (1 << count_bits) - 1,
        layout.RESERVED_TOKENS_BIT_OFFSET: node_bits + count_bits if reserved_bits else 0,
        layout.RESERVED_TOKENS_MASK: max_reserved,
        layout.LEVEL_MASK: (1 << level_bits) - 1,
        layout.NONBINDING_BUDGET: min(max_distance + 3, layout.NO_BUDGET),
    }


def _compute_loop_limits(arrays: TableArrays) -> dict[int, int]:
    """Return the header fields that bound the loops in `core.transitions`.

    Raises `ArtifactError` if the suffixes or the instructions form a cycle, so every loop ends.
    """
    max_row_length = int(np.diff(arrays.sparse_offsets).max())
    max_lookups, max_chain = 1, 0
    if len(arrays.instructions) > 1:
        suffix_entries = np.flatnonzero(arrays.entries[:, layout.SUFFIX_CLASS])
        classes, suffixes = (
            arrays.entries[:, column].take(suffix_entries)
            for column in (layout.CLASS, layout.SUFFIX_CLASS)
        )
        max_lookups += find_longest_path_length(
            classes, suffixes, np.zeros(arrays.partitions.shape[1], np.int32)
        )
        sources = np.flatnonzero(arrays.nodes[:, layout.INSTRUCTION]).astype(np.int32)
        successor_counts = arrays.instructions[
            arrays.nodes[sources, layout.INSTRUCTION], layout.SUCCESSOR_COUNT
        ]
        slot_offsets = (
            arrays.nodes[sources, layout.FIRST_TARGET] - _compute_offsets(successor_counts)[:-1]
        )
        slots = np.arange(successor_counts.sum()) + slot_offsets.repeat(successor_counts)
        sources = sources.repeat(successor_counts)
        targets = sources + arrays.targets.take(slots)
        max_chain = find_longest_path_length(
            sources, targets, np.zeros(len(arrays.nodes), np.int32)
        )
        if min(max_lookups - 1, max_chain) < 0:
            subject = "instructions" if max_chain < 0 else "suffix classes"
            raise ArtifactError(f"the artifact is damaged: its {subject} form a cycle")
    return {
        layout.MAX_SEARCH_PROBES: max(max_row_length.bit_length(), layout.BUCKET_BITS),
        layout.MAX_LOOKUPS_PER_TOKEN: max_lookups,
        layout.MAX_INSTRUCTION_CHAIN: max_chain,
        layout.MAX_BOUNDS_PER_NODE: int(np.diff(arrays.bound_offsets).max()),
    }


def _compute_offsets(sizes: np.ndarray) -> Int32Array:
    """Return the CSR offsets of lists that have the lengths `sizes`."""
    offsets = np.zeros(len(sizes) + 1, np.int32)
    sizes.cumsum(out=offsets[1:])
    return offsets


def _build_inverted_index(keys: Int32Array, sizes: np.ndarray) -> tuple[Int32Array, Int32Array]:
    """Return the CSR offsets and the members of each key's list of indices into `keys`.

    `sizes` holds the number of occurrences of each key, or 0 to omit that key.
    """
    offsets = _compute_offsets(sizes)
    members = np.empty(offsets[-1], np.int32)
    scatter_by_key(keys, np.where(sizes > 0, offsets[:-1], np.int32(-1)), members)
    return offsets, members


def _select_delta_nodes(arrays: TableArrays, class_sizes: np.ndarray) -> Int32Array:
    """Return one node for each large sparse row in a mask's first layer, most used row first."""
    fallback_offsets = arrays.nodes[:, layout.FALLBACK]
    first_layers = np.arange(len(fallback_offsets), dtype=np.int32) + np.maximum(
        fallback_offsets, 0
    )
    rows = arrays.nodes[:, layout.SPARSE_ROW].take(first_layers)
    use_counts = np.bincount(rows, minlength=len(arrays.sparse_offsets) - 1)
    row_nodes = np.empty(len(use_counts), np.int32)
    row_nodes[rows] = first_layers
    entry_sizes = class_sizes.take(arrays.entries[:, layout.CLASS])
    row_sizes = np.diff(_compute_offsets(entry_sizes).take(arrays.sparse_offsets))
    large_rows = np.flatnonzero((row_sizes > _LARGE_ROW_TOKENS) & (use_counts > 0))
    return row_nodes.take(
        large_rows[np.argsort(-use_counts[large_rows], kind="stable")[:_MAX_DELTAS]]
    )
