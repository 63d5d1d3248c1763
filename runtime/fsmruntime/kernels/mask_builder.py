"""Assigns an index to each precomputed bitmask of a table, and builds those that are not cached.

Near the end of a length-limited string, most tokens are too long. So the dense row of such a string
gets `_LENGTH_MASK_COUNT` additional *length-limited masks*. Mask n allows only the tokens whose
count increment is at most n, and is used when n characters remain.
"""

from typing import Final, NamedTuple

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, Int64Array, TableArrays
from fsmruntime.core.sharing import SharedMask, check_table_size, intern_masks
from fsmruntime.kernels.bitmask_ops import (
    COMPARE_BLOCK_WORDS,
    MAX_DELTA_SIZE,
    REQUEST_WIDTH,
    precompute_deltas,
    precompute_masks,
)

_MAX_REFERENCE_MASKS: Final = 16
_LENGTH_MASK_COUNT: Final = 16
_MAX_UNION_MASKS: Final = 256


class _MaskRequest(NamedTuple):
    """A mask that `precompute_masks` must build, in the order of that kernel's columns."""

    mask_index: int
    dense_row: int
    max_increment: int


class MaskBuilder:
    """The precomputed masks of one table. The constructor numbers them; `build_masks` fills them.

    Attributes:
        class_masks: the CLASS_MASKS section.
        dense_masks: the DENSE_MASKS section.
        nbytes: an upper bound on the size of the masks and the shared class map.
    """

    def __init__(
        self,
        arrays: TableArrays,
        large_classes: Int64Array,
        group_counts: Int32Array,
        is_shared_partition: list[bool],
    ) -> None:
        """Assign the mask indices.

        Args:
            arrays: the table.
            large_classes: the override classes that need a mask.
            group_counts: the number of groups in each partition.
            is_shared_partition: for each partition, whether its groups are unions of shared
                classes. Only the masks of such a partition can be cached in the shared class map.
        """
        self._arrays, shared_map = arrays, arrays.shared_map
        # The masks from index 1 on. None stands for one that is not built yet.
        self._masks: list[SharedMask | None] = [*shared_map.masks, *[None] * len(large_classes)]
        self.class_masks = np.zeros(arrays.partitions.shape[1], np.int32)
        self.class_masks[np.concatenate((shared_map.large_classes, large_classes))] = range(
            1, 1 + len(self._masks)
        )
        self._requests: list[_MaskRequest] = []
        self._cache_keys: dict[int, tuple[bytes, bytes]] = {}  # by mask index, for `union_masks`
        self._partition_keys = [
            groups[: len(shared_map.class_sizes)].tobytes() if is_shared else None
            for groups, is_shared in zip(arrays.partitions, is_shared_partition, strict=True)
        ]
        self.dense_masks = self._assign_dense_masks(group_counts.tolist())
        bitmask_words = -(-len(shared_map.classes) // 32)
        self.nbytes = shared_map.buffer.nbytes + 4 * bitmask_words * self.address_count
        check_table_size(self.nbytes)

    @property
    def address_count(self) -> int:
        """The length of ADDRESSES: the token lists, the masks, the references and 2 for scratch."""
        return 1 + len(self._masks) + _MAX_REFERENCE_MASKS + 2

    def _assign_dense_masks(self, group_counts: list[int]) -> Int32Array:
        """Return the DENSE_MASKS section. Rows that allow the same groups share one mask."""
        arrays, length_limited_rows = self._arrays, self._find_length_limited_rows(group_counts)
        has_step = (arrays.group_steps != 0).tobytes()
        mask_indices: dict[tuple[int, bytes], int] = {}
        section: list[int] = []
        for row, (partition, start) in enumerate(arrays.dense_rows.tolist()):
            end = start + group_counts[partition]
            key = partition, has_step[start:end]
            if row in length_limited_rows:
                section += 1 + len(self._masks), _LENGTH_MASK_COUNT
                steps = arrays.group_steps[start:end]
                groups_by_length = (steps != 0) & (
                    arrays.steps[steps, layout.STEP_INCREMENT]
                    <= np.arange(_LENGTH_MASK_COUNT)[:, None]
                )
                for max_increment, allowed_groups in enumerate(groups_by_length):
                    self._add_mask(row, max_increment, partition, allowed_groups.tobytes())
                self._add_mask(row, layout.MAX_RUN_LENGTH, *key)
            else:
                if key not in mask_indices:
                    mask_indices[key] = self._add_mask(row, layout.MAX_RUN_LENGTH, *key)
                section += mask_indices[key], 0
        return np.array(section, np.int32)

    def _find_length_limited_rows(self, group_counts: list[int]) -> list[int]:
        """Return the dense rows that get length-limited masks, at most one for each partition.

        The partition must be shared, cover most tokens, be used by a node with a count limit, and
        have an increment above `_LENGTH_MASK_COUNT`. Its row with the most steps is chosen.
        """
        arrays, class_sizes, rows = self._arrays, self._arrays.shared_map.class_sizes, []
        row_partitions = arrays.dense_rows[:, layout.ROW_PARTITION]
        counting_rows = arrays.nodes[:, layout.DENSE_ROW][arrays.nodes[:, layout.COUNT_LIMIT] > 0]
        for partition in sorted(set(row_partitions[counting_rows[counting_rows >= 0]].tolist())):
            group_count, groups = (
                group_counts[partition],
                arrays.partitions[partition, : len(class_sizes)],
            )
            if (
                self._partition_keys[partition]
                and 2 * (class_sizes @ (groups != 0)) > class_sizes.sum()
            ):
                candidates = np.flatnonzero(row_partitions == partition)
                row_starts = arrays.dense_rows[candidates, layout.ROW_START, None]
                steps = arrays.group_steps[row_starts + np.arange(group_count)]
                if arrays.steps[steps, layout.STEP_INCREMENT].max(initial=0) > _LENGTH_MASK_COUNT:
                    rows.append(int(candidates[np.count_nonzero(steps, axis=1).argmax()]))
        return rows

    def _add_mask(self, row: int, max_increment: int, partition: int, allowed_groups: bytes) -> int:
        """Return a new mask index for the steps of `row` up to `max_increment`.

        `allowed_groups` has a flag for each group of `partition`, set if it has such a step.
        """
        index, partition_key, cached_mask = (
            1 + len(self._masks),
            self._partition_keys[partition],
            None,
        )
        if partition_key:
            cached_mask = self._arrays.shared_map.union_masks.get((partition_key, allowed_groups))
        if partition_key and not cached_mask:
            self._cache_keys[index] = partition_key, allowed_groups
        if not cached_mask:
            self._requests.append(_MaskRequest(index, row, max_increment))
        self._masks.append(cached_mask)
        return index

    def build_masks(
        self, buffer: Int32Array, delta_nodes: Int32Array
    ) -> tuple[list[SharedMask], Int32Array]:
        """Build the missing masks, and fill ADDRESSES and ROW_DELTAS in the packed `buffer`.

        `delta_nodes` has one node for each sparse row to delta-encode. Returns the masks other than
        those of the shared class map, and the DELTAS section.
        """
        shared_map, table, first_reference = (
            self._arrays.shared_map,
            buffer.ctypes.data,
            1 + len(self._masks),
        )
        missing = [index for index, mask in enumerate(self._masks, 1) if mask is None]
        missing += range(first_reference, self.address_count)
        mask_buffers = np.zeros(
            (len(missing), buffer[layout.BITMASK_WORDS] + COMPARE_BLOCK_WORDS), np.int32
        )
        addresses = buffer[
            buffer[layout.ADDRESSES_OFFSET] : buffer[layout.CLASS_LISTS_OFFSET]
        ].view(np.int64)
        addresses[:first_reference] = [
            shared_map.token_lists_address,
            *(mask.address if mask else 0 for mask in self._masks),
        ]
        addresses[missing] = mask_buffers.ctypes.data + mask_buffers.strides[0] * np.arange(
            len(missing)
        )

        precompute_masks(
            table,
            self._arrays.class_overrides,
            np.array(self._requests, np.int32).reshape(-1, REQUEST_WIDTH),
        )
        deltas = np.empty(len(delta_nodes) * MAX_DELTA_SIZE, np.int32)
        first_unused, deltas_size = precompute_deltas(
            table, delta_nodes, first_reference, first_reference + _MAX_REFERENCE_MASKS, deltas
        )

        # Replace the temporary buffers by interned masks.
        used = missing[: first_unused - self.address_count]
        new_masks = dict(
            zip(used, intern_masks(mask_buffers[: len(used), :-COMPARE_BLOCK_WORDS]), strict=True)
        )
        addresses[used], addresses[first_unused:] = [mask.address for mask in new_masks.values()], 0
        if len(shared_map.union_masks) < _MAX_UNION_MASKS:
            shared_map.union_masks.update(
                (key, new_masks[index]) for index, key in self._cache_keys.items()
            )
        return [*filter(None, self._masks[len(shared_map.masks) :]), *new_masks.values()], deltas[
            :deltas_size
        ]
