"""Kernels that validate an artifact's indices. Each assumes only what its docstring states."""

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array, Int64Array
from fsmruntime.jit.decorators import typed_kernel

# Columns of the scratch array that holds the range of each dense row's target offsets.
_MIN_OFFSET, _MAX_OFFSET, OFFSET_RANGE_WIDTH = range(3)


@typed_kernel("boolean(int32[:], int64, int64)")
def are_in_range(values: Int32Array, minimum: int, maximum: int) -> bool:
    """Return whether all `values` are between `minimum` and `maximum`, inclusive."""
    is_outside = False
    for value in values:
        is_outside |= (value < minimum) | (value > maximum)
    return not is_outside


@typed_kernel("boolean(int32[:, :], int32[:], int32[:], int32[:, :], int32[:], int32[:])")
def are_slot_targets_valid(
    nodes: Int32Array,
    targets: Int32Array,
    sparse_offsets: Int32Array,
    entries: Int32Array,
    successor_counts: Int32Array,
    slot_counts: Int32Array,
) -> bool:
    """Return whether every slot and every successor of every node has a target that is a node.

    `sparse_offsets` and the indices in `nodes` must be in range. `successor_counts` is a column of
    the instructions. `slot_counts` is zeroed scratch with one element for each sparse row.
    """
    for row in range(len(slot_counts)):
        for entry in range(sparse_offsets[row], sparse_offsets[row + 1]):
            slot_counts[row] = max(slot_counts[row], entries[entry, layout.SLOT] + 1)
    for node in range(len(nodes)):
        start = nodes[node, layout.FIRST_TARGET]
        end = start + max(
            slot_counts[nodes[node, layout.SPARSE_ROW]],
            successor_counts[nodes[node, layout.INSTRUCTION]],
        )
        if end > len(targets):
            return False
        for slot in range(start, end):
            if not 0 <= node + targets[slot] < len(nodes):
                return False
    return True


@typed_kernel("boolean(int32[:], int64[:], int32[:], int32[:], int32[:, :])")
def are_step_targets_valid(
    node_rows: Int32Array,
    row_offsets: Int64Array,
    group_steps: Int32Array,
    step_targets: Int32Array,
    offset_ranges: Int32Array,
) -> bool:
    """Return whether every step of every node's dense row leads to a node.

    `node_rows` holds each node's dense row, and `row_offsets` the rows' CSR offsets into
    `group_steps`. All three must be in range. `offset_ranges` is zeroed scratch of shape
    [dense rows, OFFSET_RANGE_WIDTH].
    """
    for row in range(len(offset_ranges)):
        for group in range(row_offsets[row], row_offsets[row + 1]):
            offset = step_targets[group_steps[group]]
            offset_ranges[row, _MIN_OFFSET] = min(offset_ranges[row, _MIN_OFFSET], offset)
            offset_ranges[row, _MAX_OFFSET] = max(offset_ranges[row, _MAX_OFFSET], offset)
    for node in range(len(node_rows)):
        row = node_rows[node]
        if row >= 0 and (
            node + offset_ranges[row, _MIN_OFFSET] < 0
            or node + offset_ranges[row, _MAX_OFFSET] >= len(node_rows)
        ):
            return False
    return True
