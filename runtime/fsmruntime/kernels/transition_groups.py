"""Precomputes the limits within which phase 2 of the mask fill (see `masks`) skips a transition.

A *transition group* is all transitions of one row that have the same target. From the groups of its
two rows, each node gets the columns SAFE_COUNT and MAX_TARGET_DISTANCE, with this invariant. If
`count + increment <= SAFE_COUNT` and `MAX_TARGET_DISTANCE + reserved tokens < budget`, then a
transition is allowed unless the memory forbids it or it leads to an instruction. Those two cases
are covered by `guarded_transitions`.
"""

from typing import Final

from fsmruntime.core import layout
from fsmruntime.core.layout import Int32Array
from fsmruntime.jit.decorators import kernel_helper, typed_kernel
from fsmruntime.jit.pointers import Pointer, as_int32_pointer
from fsmruntime.kernels.bitmask_ops import cpu_transitions, get_group_range, load_step_field

# Columns of a transition group.
RELATIVE_TARGET: Final = 0  # a slot in a sparse row; the target minus the node in a dense row
ENTRIES_START: Final = 1  # the group's range in SLOT_ENTRIES, which is empty for a dense row
ENTRIES_END: Final = 2
MAX_RESET_COUNT: Final = 3  # NO_RESET if no transition resets the count
CONTINUES_RUN: Final = 4  # whether some transition does not reset the count
GROUP_WIDTH: Final = 5

# Columns of the scratch array that holds `_compute_target_limits` of each node.
_TARGET_MAX_COUNT, _TARGET_MAX_DISTANCE, TARGET_LIMITS_WIDTH = range(3)

_load_element = cpu_transitions.load_element
_load_header = cpu_transitions.load_header
_load_node_field = cpu_transitions.load_node_field
_load_entry_field = cpu_transitions.load_entry_field
_load_bound_field = cpu_transitions.load_bound_field


@kernel_helper
def get_node_pointer(table: int, node: int) -> Pointer:
    """Return a writable pointer to the columns of `node`."""
    return as_int32_pointer(
        table + 4 * (_load_header(table, layout.NODES_OFFSET) + node * layout.NODE_WIDTH)
    )


@kernel_helper
def get_row_index(table: int, node: int, is_dense: int) -> int:
    """Return the index of the node's dense or sparse row in MAX_INCREMENTS and `group_offsets`.

    Index 0 stands for a missing dense row. The dense rows follow it, and then the sparse rows.
    """
    first_sparse_index = (
        _load_header(table, layout.GROUP_STEPS_OFFSET)
        - _load_header(table, layout.DENSE_ROWS_OFFSET)
        >> 1
    ) + 1
    dense_row, sparse_row = (
        _load_node_field(table, node, layout.DENSE_ROW),
        _load_node_field(table, node, layout.SPARSE_ROW),
    )
    return int(1 + dense_row if is_dense else first_sparse_index + sparse_row)


@kernel_helper
def get_group_target(table: int, node: int, groups: Int32Array, group: int) -> int:
    """Return the node to which transition group `group` leads from `node`."""
    relative_target, is_dense = (
        groups[group, RELATIVE_TARGET],
        groups[group, ENTRIES_START] == groups[group, ENTRIES_END],
    )
    return int(
        node + relative_target
        if is_dense
        else cpu_transitions.get_successor(table, node, relative_target)
    )


@kernel_helper
def _append_group(
    groups: Int32Array, group: int, relative_target: int, start: int, continues_run: bool
) -> int:
    """Initialize `groups[group]` with no entries, and return the new number of groups."""
    groups[group, RELATIVE_TARGET], groups[group, ENTRIES_START], groups[group, ENTRIES_END] = (
        relative_target,
        start,
        start,
    )
    groups[group, MAX_RESET_COUNT], groups[group, CONTINUES_RUN] = layout.NO_RESET, continues_run
    return group + 1


@typed_kernel("void(int64, int64, int32[::1], int32[:, ::1], int32[::1])")
def build_transition_groups(
    table: int,
    dense_row_count: int,
    group_offsets: Int32Array,
    groups: Int32Array,
    last_rows: Int32Array,
) -> None:
    """Fill `groups`, their CSR offsets `group_offsets`, and the MAX_INCREMENTS section.

    `last_rows` is zeroed scratch of twice the node count. For each target offset, it records the
    last dense row in which that offset occurred.
    """
    max_increments, end, node_count = (
        as_int32_pointer(table + 4 * _load_header(table, layout.MAX_INCREMENTS_OFFSET)),
        0,
        len(last_rows) >> 1,
    )
    for row in range(1, dense_row_count + 1):
        dense_start, dense_end, step_offset = get_group_range(table, row - 1)
        for dense_group in range(dense_start, dense_end):
            step = _load_element(table, layout.GROUP_STEPS_OFFSET, step_offset + dense_group)
            offset = load_step_field(table, step, layout.STEP_TARGET)
            # Validation allows a greater offset only in a row that no node uses.
            if step and -node_count < offset < node_count:
                max_increments[row] = max(
                    max_increments[row], load_step_field(table, step, layout.STEP_INCREMENT)
                )
                if last_rows[node_count + offset] != row:
                    last_rows[node_count + offset], end = (
                        row,
                        _append_group(groups, end, offset, 0, True),
                    )
        group_offsets[row + 1] = end
    for row in range(dense_row_count + 1, len(group_offsets) - 1):
        for index in range(
            *cpu_transitions.load_range(
                table, layout.SPARSE_STARTS_OFFSET, row - dense_row_count - 1
            )
        ):
            entry = _load_element(table, layout.SLOT_ENTRIES_OFFSET, index)
            slot = _load_entry_field(table, entry, layout.SLOT)
            if slot == layout.BLOCKED:
                continue
            if end == group_offsets[row] or groups[end - 1, RELATIVE_TARGET] != slot:
                end = _append_group(groups, end, slot, index, False)
            reset_count = _load_entry_field(table, entry, layout.RESET_COUNT)
            groups[end - 1, ENTRIES_END] = index + 1
            groups[end - 1, MAX_RESET_COUNT] = max(groups[end - 1, MAX_RESET_COUNT], reset_count)
            groups[end - 1, CONTINUES_RUN] |= reset_count == layout.NO_RESET
            max_increments[row] = max(
                max_increments[row], _load_entry_field(table, entry, layout.COUNT_INCREMENT)
            )
        group_offsets[row + 1] = end


@kernel_helper
def _compute_target_limits(table: int, node: int) -> tuple[int, int]:
    """Return the count up to which only the memory can forbid `node`, and its maximum distance."""
    if _load_node_field(table, node, layout.INSTRUCTION):
        return layout.MAX_RUN_LENGTH, 0
    if _load_node_field(table, node, layout.MAX_COUNT) >= 0:
        return _load_node_field(table, node, layout.MAX_COUNT), _load_node_field(
            table, node, layout.DISTANCE
        )
    max_count, max_distance = layout.MAX_RUN_LENGTH, 0
    for bound in range(*cpu_transitions.load_range(table, layout.BOUND_STARTS_OFFSET, node)):
        max_count = min(max_count, _load_bound_field(table, bound, layout.BOUND_MAX_COUNT))
        extra_tokens = -(
            -_load_bound_field(table, bound, layout.BOUND_MIN_COUNT)
            // _load_bound_field(table, bound, layout.COUNT_PER_TOKEN)
        )
        max_distance = max(
            max_distance, _load_bound_field(table, bound, layout.BOUND_DISTANCE) + extra_tokens
        )
    return max_count, min(max_distance, layout.UNREACHABLE)


@typed_kernel("void(int64, int32[::1], int32[:, ::1], int32[:, ::1])")
def compute_safe_limits(
    table: int, group_offsets: Int32Array, groups: Int32Array, limits: Int32Array
) -> None:
    """Fill the columns SAFE_COUNT and MAX_TARGET_DISTANCE of every node.

    `limits` is scratch of shape [nodes, TARGET_LIMITS_WIDTH].
    """
    for node in range(len(limits)):
        limits[node, _TARGET_MAX_COUNT], limits[node, _TARGET_MAX_DISTANCE] = (
            _compute_target_limits(table, node)
        )
    for node in range(len(limits)):
        safe_count, max_distance = _load_node_field(table, node, layout.COUNT_LIMIT), 0
        for is_dense in range(2):
            row = get_row_index(table, node, is_dense)
            for group in range(group_offsets[row], group_offsets[row + 1]):
                target = get_group_target(table, node, groups, group)
                if groups[group, MAX_RESET_COUNT] > limits[target, _TARGET_MAX_COUNT]:
                    safe_count = -1
                elif groups[group, CONTINUES_RUN]:
                    safe_count = min(safe_count, limits[target, _TARGET_MAX_COUNT])
                max_distance = max(max_distance, limits[target, _TARGET_MAX_DISTANCE])
        columns = get_node_pointer(table, node)
        columns[layout.SAFE_COUNT], columns[layout.MAX_TARGET_DISTANCE] = safe_count, max_distance
