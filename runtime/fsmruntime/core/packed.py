"""A table as the kernels read it: one int32 buffer that points to data shared with other tables."""

from collections.abc import Iterable
from typing import Final, NamedTuple

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, TableArrays
from fsmruntime.core.sharing import SharedClassMap, SharedMask

# Pads an int16 section to a whole number of int32s. It is lower than every value in such a section.
_PADDING: Final = -(1 << 15)


class PackedTable(NamedTuple):
    """A packed buffer, with the shared objects whose addresses it holds.

    The buffer is valid only while `shared_map` and `masks` are alive.

    Attributes:
        buffer: the header and the sections that `layout` describes. It locates `shared_map` by a
            relative offset, so a copy needs new header fields from `split_shared_map_offset`.
        shared_map: the shared class map.
        masks: the precomputed masks other than those of `shared_map`.
    """

    buffer: Int32Array
    shared_map: SharedClassMap
    masks: list[SharedMask]

    def unpack_arrays(self) -> TableArrays:
        """Return the arrays that were packed. Some of them are views of `buffer`."""
        get_section = self.get_section
        return TableArrays(
            shared_map=self.shared_map,
            class_overrides=self.get_class_overrides(),
            nodes=get_section(layout.NODES_OFFSET, layout.NODE_WIDTH)[:, : layout.NODE_COLUMNS],
            targets=get_section(layout.TARGETS_OFFSET),
            sparse_offsets=get_section(layout.SPARSE_STARTS_OFFSET),
            entries=get_section(layout.ENTRIES_OFFSET, layout.ENTRY_WIDTH),
            partitions=get_section(layout.PARTITIONS_OFFSET, self.buffer[layout.CLASS_COUNT]),
            dense_rows=get_section(layout.DENSE_ROWS_OFFSET, layout.DENSE_ROW_WIDTH),
            group_steps=get_section(layout.GROUP_STEPS_OFFSET),
            steps=get_section(layout.STEPS_OFFSET, layout.STEP_WIDTH),
            instructions=get_section(layout.INSTRUCTIONS_OFFSET, layout.INSTRUCTION_WIDTH),
            bound_offsets=get_section(layout.BOUND_STARTS_OFFSET),
            distance_bounds=get_section(layout.BOUNDS_OFFSET, layout.BOUND_WIDTH),
            widths=get_section(layout.WIDTHS_OFFSET),
        )

    def get_class_overrides(self) -> Int32Array:
        """Return `TableArrays.class_overrides`."""
        bucket_sizes = np.diff(self.get_section(layout.BUCKET_STARTS_OFFSET))
        overrides = self.get_section(layout.OVERRIDES_OFFSET)
        high_bits = (
            np.arange(len(bucket_sizes), dtype=np.int32).repeat(bucket_sizes) << layout.BUCKET_BITS
        )
        return np.column_stack(
            (high_bits | overrides >> layout.CLASS_BITS, overrides & layout.MAX_CLASS)
        )

    def get_section(self, offset_field: int, *row_shape: int) -> Int32Array:
        """Return the section at header field `offset_field`, as int32 rows of `row_shape`."""
        section = self.buffer[self.buffer[offset_field] : self.buffer[offset_field + 1]]
        if self.buffer[layout.USES_INT16] and offset_field in layout.INT16_SECTIONS:
            int16_values = section.view(np.int16)
            section = int16_values[int16_values != _PADDING].astype(np.int32)
        return section.reshape(-1, *row_shape)


def pack_int16(values: Int32Array) -> Int32Array:
    """Return `values` as int16s, padded to an even length and viewed as int32s."""
    int16_values = np.empty(values.size + values.size % 2, np.int16)
    int16_values[-1:], int16_values[: values.size] = _PADDING, values.ravel()
    return int16_values.view(np.int32)


def count_shared_bytes(tables: Iterable[PackedTable]) -> int:
    """Return the size of the distinct shared class maps and masks that `tables` refer to."""
    shared_maps, masks = set[SharedClassMap](), set[SharedMask]()
    for table in tables:
        shared_maps.add(table.shared_map)
        masks.update(table.shared_map.masks, table.masks)
    return sum(
        shared_map.buffer.nbytes + shared_map.token_lists.nbytes for shared_map in shared_maps
    ) + sum(len(mask.bits) for mask in masks)


def split_shared_map_offset(offset: int) -> tuple[int, int]:
    """Return SHARED_MAP_LOW and SHARED_MAP_HIGH for a map `offset` int32s after a table's start."""
    high, low = divmod(offset, 1 << layout.LOW_BITS)
    return low, high
