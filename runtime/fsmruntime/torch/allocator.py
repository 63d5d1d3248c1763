"""A first-fit allocator of ranges in a buffer. It holds no memory itself."""

import sys
from bisect import bisect_left
from dataclasses import dataclass


@dataclass
class Allocation:
    offset: int
    size: int


class RangeAllocator:
    """Allocates from the unbounded range that starts at `offset`."""

    def __init__(self, offset: int = 0) -> None:
        self._free_ranges = [(offset, sys.maxsize)]  # start and end; ascending and not adjacent

    def allocate_range(self, size: int) -> Allocation:
        """Take `size` elements from the start of the first free range that has them."""
        index, start, end = next(
            (index, start, end)
            for index, (start, end) in enumerate(self._free_ranges)
            if end - start >= size
        )
        self._free_ranges[index : index + 1] = [(start + size, end)] if start + size < end else []
        return Allocation(start, size)

    def list_free_sizes(self, limit: int) -> list[int]:
        """Return the size of each free range below the offset `limit`."""
        return [min(end, limit) - start for start, end in self._free_ranges]

    def free_range(self, allocation: Allocation) -> None:
        """Merge `allocation` with the free ranges on either side."""
        start, end = allocation.offset, allocation.offset + allocation.size
        index = bisect_left(self._free_ranges, (start, end))
        if self._free_ranges[index][0] == end:
            end = self._free_ranges.pop(index)[1]
        if index and self._free_ranges[index - 1][1] == start:
            index -= 1
            start = self._free_ranges.pop(index)[0]
        self._free_ranges.insert(index, (start, end))
