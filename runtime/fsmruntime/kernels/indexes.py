"""Kernels that derive a packed table's indexes from its arrays, which must be in bounds."""

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array
from fsmruntime.jit.decorators import typed_kernel


@typed_kernel("void(int32[::1], int32[::1], int32[::1])")
def scatter_by_key(keys: Int32Array, cursors: Int32Array, output: Int32Array) -> None:
    """Write each index of `keys` at its key's cursor in `output`, as in a counting sort.

    A key whose cursor is negative is skipped.
    """
    for index in range(len(keys)):
        key = np.uint64(keys[index])
        if cursors[key] >= 0:
            output[cursors[key]] = index
            cursors[key] += 1


@typed_kernel("int64(int32[::1], int32[::1], int32[::1])")
def find_longest_path_length(sources: Int32Array, targets: Int32Array, marks: Int32Array) -> int:
    """Return the number of edges on a graph's longest path, or -1 if the graph has a cycle.

    Each round removes the edges whose target has no outgoing edge. The edge list `sources` and
    `targets` is overwritten. `marks` is zeroed scratch with one element for each vertex.
    """
    edge_count, length = len(sources), 0
    while edge_count:
        length += 1
        for edge in range(edge_count):
            marks[sources[edge]] = length
        remaining_count = 0
        for edge in range(edge_count):
            sources[remaining_count], targets[remaining_count] = sources[edge], targets[edge]
            remaining_count += marks[targets[edge]] == length
        if remaining_count == edge_count:
            return -1
        edge_count = remaining_count
    return length


@typed_kernel("void(int32[::1], int32[:, ::1], int32[::1], int32[::1])")
def sort_by_slot(
    sparse_offsets: Int32Array, entries: Int32Array, cursors: Int32Array, output: Int32Array
) -> None:
    """Write each sparse row's entry indices into `output`, with those of one slot adjacent.

    This is a counting sort. `cursors` is zeroed scratch with one element for each slot, and a last
    one for BLOCKED. It first holds each slot's negated size, and then its next index in `output`.
    """
    for row in range(len(sparse_offsets) - 1):
        start, end = sparse_offsets[row], sparse_offsets[row + 1]
        for entry in range(start, end):
            cursors[entries[entry, layout.SLOT]] -= 1
        free_index = start
        for entry in range(start, end):
            slot = entries[entry, layout.SLOT]
            if cursors[slot] < 0:
                cursors[slot], free_index = free_index, free_index - cursors[slot]
            output[cursors[slot]] = entry
            cursors[slot] += 1
        for entry in range(start, end):
            cursors[entries[entry, layout.SLOT]] = 0
