"""Many packed tables in one tensor, and the states that refer to them.

A *device state* is a table's own state, with the table's *slot* in the high bits of its first word.
So the states of slot 0 equal the table's. `DEAD` and `FINISHED` have no slot: they are the same two
numbers for every table.

The arena starts with the *sink*, a table that has only those two states. They are looked up there,
and so is any state whose slot is free. Every entry of the directory is therefore the offset of a
whole table, and no integer, however stale, makes a kernel read outside one. Each distinct shared
class map is in the arena once, for as long as a resident table uses it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsmruntime.core import layout
from fsmruntime.core.device_layout import build_shared_map_buffer, build_table_buffer
from fsmruntime.core.layout import Int32Array, Int64Array, TableArrays
from fsmruntime.core.packed import PackedTable, split_shared_map_offset
from fsmruntime.core.sharing import SharedClassMap, SharedMask
from fsmruntime.errors import FsmError
from fsmruntime.kernels.packing import pack_table
from fsmruntime.torch.allocator import Allocation, RangeAllocator

SLOT_SHIFT: Final = layout.WORD_BITS
MAX_TABLES: Final = (1 << 63 - SLOT_SHIFT) - 1

# The state of a row that follows no table. Its slot is the last, which is never handed out.
UNCONSTRAINED: Final = MAX_TABLES << SLOT_SHIFT

_MOVE_CHUNK_SIZE: Final = 1 << 20
_COMPACTION_SPARE_SHARE: Final = 1 / 16


class CapacityError(FsmError):
    """There is no space for another table until one is evicted."""


class _ArenaTable(NamedTuple):
    allocation: Allocation
    header: Int32Array  # the host's copy
    shared_map: SharedClassMap
    masks: list[SharedMask]  # keeps alive the host memory that the table points to


class Arena:
    """Device memory for packed tables. No method waits for the device.

    Args:
        capacity: the bytes to reserve. If it is None, `buffer` is replaced as it needs to grow.
        fills_bitmasks: whether to hold the tables as the CPU's kernels read them, and not in the
            form of `device_layout`.

    Attributes:
        buffer: int32[size]; the tables and their shared class maps.
        directory: int64[MAX_TABLES + 1]; the offset of each slot's table, or 0 for the sink.
        token_count: the greatest vocabulary size of any table that was ever added.
    """

    def __init__(self, device: torch.device, capacity: int | None, fills_bitmasks: bool) -> None:
        self._can_grow, self._fills_bitmasks = capacity is None, fills_bitmasks
        self.buffer = _create_zeros((capacity or 0) // 4, torch.int32, device)
        self.directory = _create_zeros(MAX_TABLES + 1, torch.int64, device)
        self.token_count = 0
        self._tables: dict[int, _ArenaTable] = {}  # by slot
        self._next_slot, self._has_had_table = 0, False
        self._write_sink(SharedClassMap.from_classes(np.array([layout.STOP])))

    @cached_property
    def numpy_arrays(self) -> tuple[Int32Array, Int64Array]:
        """Views of `buffer` and `directory`, which must be on the CPU."""
        return self.buffer.numpy(), self.directory.numpy()

    @cached_property
    def max_header(self) -> list[int]:
        """The maximum of each header field over the resident tables."""
        headers = [table.header for table in (self._sink, *self._tables.values())]
        return list(np.max(headers, axis=0).tolist())

    def reserve_tables(self, tables: Sequence[PackedTable]) -> None:
        """Unless the capacity is fixed, grow once to fit the first `tables` and their sink."""
        if self._can_grow and tables:
            buffers = chain(
                map(self._build_shared_map_buffer, {table.shared_map for table in tables}),
                map(self._build_table_buffer, (_pack_sink(tables[0].shared_map), *tables)),
            )
            self._grow_buffer(max(sum(map(_get_aligned_size, buffers)), len(self.buffer)))

    def add_table(self, packed: PackedTable) -> int:
        """Upload `packed` and return its slot. Slots are assigned round-robin, to delay reuse."""
        slots = chain(range(self._next_slot, MAX_TABLES), range(self._next_slot))
        slot = next((slot for slot in slots if slot not in self._tables), None)
        if slot is None:
            raise CapacityError(f"all {MAX_TABLES:,} slots hold a table; evict one")
        if not self._has_had_table:
            self._write_sink(packed.shared_map)
        self._tables[slot] = table = self._upload_table(packed)
        self.directory[slot].fill_(table.allocation.offset)
        self._next_slot, self._has_had_table = slot + 1, True
        return slot

    def make_room(self, packed: PackedTable, evict_idle_table: Callable[[], bool]) -> None:
        """Free a slot and a range for `packed`, as far as `evict_idle_table` returns True.

        Compaction takes time for every resident table. So tables are evicted first, until a range
        fits or until enough is free to put off the next compaction.
        """
        table_size = _get_aligned_size(self._build_table_buffer(packed))
        map_size = _get_aligned_size(self._build_shared_map_buffer(packed.shared_map))
        while len(self._tables) >= MAX_TABLES and evict_idle_table():
            pass
        while True:
            size = table_size + (0 if packed.shared_map in self._shared_maps else map_size)
            free_sizes = self._allocator.list_free_sizes(len(self.buffer))
            if max(free_sizes) >= size:
                return
            spare_size = sum(free_sizes) - size
            if spare_size >= _COMPACTION_SPARE_SHARE * len(self.buffer) or not evict_idle_table():
                break
        if spare_size >= 0:
            self._compact_buffer()

    def evict_table(self, slot: int) -> None:
        table = self._tables.pop(slot)
        self.directory[slot].zero_()
        self._allocator.free_range(table.allocation)
        self._map_user_counts[table.shared_map] -= 1
        if not self._map_user_counts[table.shared_map]:
            del self._map_user_counts[table.shared_map]
            self._allocator.free_range(self._shared_maps.pop(table.shared_map))
        vars(self).pop("max_header", None)

    def _compact_buffer(self) -> None:
        """Move all contents to the start of `buffer`. Slots and states stay valid."""
        tables = [self._sink, *self._tables.values()]
        allocations = [*self._shared_maps.values(), *(table.allocation for table in tables)]
        end = 0
        for allocation in sorted(allocations, key=lambda allocation: allocation.offset):
            if allocation.offset > end:
                self._move_range(allocation, end)
            end += allocation.size
        self._allocator = RangeAllocator(end)
        for table in tables:
            self._link_shared_map(table)
            self._write_buffer(table.header, table.allocation.offset)
        for slot, table in self._tables.items():
            self.directory[slot].fill_(table.allocation.offset)

    def _move_range(self, allocation: Allocation, offset: int) -> None:
        """Move `allocation` down to `offset`. The ranges may overlap, so chunks are cloned."""
        for start in range(0, allocation.size, _MOVE_CHUNK_SIZE):
            size = min(allocation.size - start, _MOVE_CHUNK_SIZE)
            chunk = self.buffer.narrow(0, allocation.offset + start, size).clone()
            self.buffer.narrow(0, offset + start, size).copy_(chunk)
        allocation.offset = offset

    def _write_sink(self, shared_map: SharedClassMap) -> None:
        """Empty the arena, and let the absorbing states allow the stop tokens of `shared_map`."""
        sink = _pack_sink(shared_map)
        buffers = self._build_table_buffer(sink), self._build_shared_map_buffer(shared_map)
        self._ensure_size(sum(map(_get_aligned_size, buffers)))
        self._allocator = RangeAllocator()
        self._shared_maps: dict[SharedClassMap, Allocation] = {}
        self._map_user_counts = Counter[SharedClassMap]()
        self._sink: _ArenaTable = self._upload_table(sink)

    def _build_table_buffer(self, packed: PackedTable) -> Int32Array:
        return packed.buffer.copy() if self._fills_bitmasks else build_table_buffer(packed)

    def _build_shared_map_buffer(self, shared_map: SharedClassMap) -> Int32Array:
        if self._fills_bitmasks:
            return shared_map.buffer.copy()
        return build_shared_map_buffer(shared_map)

    def _upload_table(self, packed: PackedTable) -> _ArenaTable:
        """Upload a table, and its shared map if that is new. Allocates nothing unless both fit."""
        table_buffer, shared_map = self._build_table_buffer(packed), packed.shared_map
        allocation = self._allocate_range(table_buffer)
        if shared_map not in self._shared_maps:
            map_buffer = self._build_shared_map_buffer(shared_map)
            try:
                self._shared_maps[shared_map] = self._allocate_range(map_buffer)
            except CapacityError:
                self._allocator.free_range(allocation)
                raise
            self._write_buffer(map_buffer, self._shared_maps[shared_map].offset)
        self._map_user_counts[shared_map] += 1
        header = table_buffer[: layout.HEADER_SIZE].copy()
        table = _ArenaTable(allocation, header, shared_map, packed.masks)
        self._link_shared_map(table)
        table_buffer[: layout.HEADER_SIZE] = header
        self._write_buffer(table_buffer, allocation.offset)
        self.token_count = max(self.token_count, len(shared_map.classes))
        vars(self).pop("max_header", None)
        return table

    def _link_shared_map(self, table: _ArenaTable) -> None:
        """Write the relative offset of the table's shared map to the host's copy of its header."""
        offset = self._shared_maps[table.shared_map].offset - table.allocation.offset
        low, high = split_shared_map_offset(offset)
        table.header[layout.SHARED_MAP_LOW], table.header[layout.SHARED_MAP_HIGH] = low, high

    def _allocate_range(self, contents: Int32Array) -> Allocation:
        allocation = self._allocator.allocate_range(_get_aligned_size(contents))
        try:
            self._ensure_size(allocation.offset + allocation.size)
        except CapacityError:
            self._allocator.free_range(allocation)
            raise
        return allocation

    def _grow_buffer(self, size: int) -> None:
        grown_buffer = _create_zeros(size, torch.int32, self.buffer.device)
        grown_buffer[: len(self.buffer)] = self.buffer
        self.buffer = grown_buffer
        vars(self).pop("numpy_arrays", None)

    def _ensure_size(self, required_size: int) -> None:
        size = len(self.buffer)
        if required_size > size:
            if not self._can_grow:
                raise CapacityError(
                    f"the tables would take {4 * required_size:,} bytes, fragmentation included, "
                    f"and the capacity is {4 * size:,}; evict a table or raise the capacity"
                )
            self._grow_buffer(max(required_size, size + size // 10))

    def _write_buffer(self, contents: Int32Array, offset: int) -> None:
        upload_array(contents, self.buffer[offset : offset + len(contents)])


def upload_array(array: NDArray[Any], destination: Tensor) -> None:
    """Copy `array` to `destination`. On CUDA it goes through pinned memory, without waiting."""
    source = torch.from_numpy(array)
    if destination.is_cuda:
        destination.copy_(source.pin_memory(), non_blocking=True)
    else:
        destination.copy_(source)


def _get_aligned_size(contents: Int32Array) -> int:
    return len(contents) + -len(contents) % layout.ALIGNMENT_ELEMENTS


def _create_zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that can be written both inside and outside inference mode."""
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device=device)


def _pack_sink(shared_map: SharedClassMap) -> PackedTable:
    def make_zeros(*shape: int) -> Int32Array:
        return np.zeros(shape, np.int32)

    nodes = make_zeros(layout.FINISHED + 1, layout.NODE_COLUMNS)
    nodes[layout.DEAD, layout.MAX_COUNT] = nodes[:, layout.DENSE_ROW] = -1
    arrays = TableArrays(
        shared_map=shared_map,
        class_overrides=make_zeros(0, 2),
        nodes=nodes,
        targets=make_zeros(0),
        sparse_offsets=make_zeros(2),
        entries=make_zeros(0, layout.ENTRY_WIDTH),
        partitions=make_zeros(1, len(shared_map.class_sizes)),
        dense_rows=make_zeros(0, 2),
        group_steps=make_zeros(0),
        steps=make_zeros(1, 2),
        instructions=make_zeros(1, layout.INSTRUCTION_WIDTH),
        bound_offsets=make_zeros(layout.FINISHED + 2),
        distance_bounds=make_zeros(1, layout.BOUND_WIDTH) + 1,
        widths=np.array([layout.MAX_STATES.bit_length(), 0, 0, 0, 0], np.int32),
    )
    return pack_table(arrays)
