"""Memory accounting for loaded tables. A buffer that several tables share is counted once."""

import weakref
from collections import Counter, deque
from typing import NamedTuple

from fsmruntime.core.device_layout import build_shared_map_buffer, build_table_buffer
from fsmruntime.serving import ServedTable


class _TrackedBuffer(NamedTuple):
    """The size of a buffer, which is identified by `id` so that tracking does not keep it alive."""

    object_id: int
    host_bytes: int
    device_bytes: int


class MemoryTracker:
    """Counts the memory of each added table until the table is garbage-collected.

    The total is the larger of the host total and the device total. The running time of a method is
    independent of the number of tables. The class is not thread-safe.
    """

    def __init__(self) -> None:
        self._reference_counts = Counter[_TrackedBuffer]()
        self._host_bytes = self._device_bytes = 0
        # A finalizer can run on any thread and during any method, so it only appends to this queue.
        self._freed = deque[list[_TrackedBuffer]]()

    def compute_nbytes_with(self, served: ServedTable) -> int:
        """Return the total number of bytes that the tables would use if `served` were added."""
        while self._freed:
            self._update_reference_counts(self._freed.popleft(), -1)
        new_buffers = [
            buffer for buffer in _list_buffers(served) if buffer not in self._reference_counts
        ]
        return max(
            self._host_bytes + sum(buffer.host_bytes for buffer in new_buffers),
            self._device_bytes + sum(buffer.device_bytes for buffer in new_buffers),
        )

    def add_table(self, served: ServedTable) -> None:
        self._update_reference_counts(buffers := _list_buffers(served), 1)
        weakref.finalize(served, self._freed.append, buffers)

    def _update_reference_counts(self, buffers: list[_TrackedBuffer], delta: int) -> None:
        """Add `delta`, 1 or -1, to each buffer's reference count, and update the totals."""
        for buffer in buffers:
            old_count = self._reference_counts.pop(buffer, 0)
            if new_count := old_count + delta:
                self._reference_counts[buffer] = new_count
            if not (old_count and new_count):
                self._host_bytes += delta * buffer.host_bytes
                self._device_bytes += delta * buffer.device_bytes


def _list_buffers(served: ServedTable) -> list[_TrackedBuffer]:
    """Return a table's own buffer, its shared class map and its precomputed masks."""
    packed = served.table.packed
    shared_map = packed.shared_map
    unshared_bytes = packed.buffer.nbytes + len(served.artifact)
    return [
        _TrackedBuffer(id(served), unshared_bytes, build_table_buffer(packed).nbytes),
        _TrackedBuffer(
            id(shared_map),
            shared_map.buffer.nbytes + shared_map.token_lists.nbytes,
            build_shared_map_buffer(shared_map).nbytes,
        ),
        *(
            _TrackedBuffer(id(mask), len(mask.bits), 0)
            for mask in {*shared_map.masks, *packed.masks}
        ),
    ]
