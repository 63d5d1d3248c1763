"""A text dump of a table's arrays, for debugging. `layout` defines the terms.

The format is meant for people, and may change in any release.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Final

import numpy as np

from fsmruntime.core import layout
from fsmruntime.core.layout import TableArrays

_MAX_EXAMPLES: Final = 4
_NODE_NAMES: Final = {layout.DEAD: " (dead)", layout.FINISHED: " (finished)"}
_CLASS_NAMES: Final = {layout.NEVER_TEXT: " (never text)", layout.STOP: " (stop)"}
_STATE_FIELDS: Final = ("node", "count", "reserved_tokens", "memory", "level")
# The columns that are printed, each with the default value at which it is omitted.
_NODE_FIELDS: Final = {"COUNT_LIMIT": 0}
_ENTRY_FIELDS: Final = {"COUNT_INCREMENT": 0, "RESET_COUNT": layout.NO_RESET, "SUFFIX_CLASS": 0}
_INSTRUCTION_FIELDS: Final = {
    "BIT_OFFSET": None,
    **dict.fromkeys(("STRIDE", "LEVEL_BIT_OFFSET", "READ_MASK", "BRANCH_BASE", "CLEAR_MASK"), 0),
    **dict.fromkeys(("ADDEND", "RESERVED_TOKENS_DELTA", "LEVEL_LIMIT"), 0),
}
_BOUND_FIELDS: Final = {
    "BOUND_DISTANCE": None,
    "BOUND_MAX_COUNT": None,
    **dict.fromkeys(("GUARD_START", "GUARD_END", "BOUND_LEVEL_BIT_OFFSET", "BOUND_MIN_COUNT"), 0),
    "BOUND_MAX_LEVEL": -1,
    "COUNT_PER_TOKEN": 1,
}


def format_table(arrays: TableArrays, start: int, format_token: Callable[[int], str]) -> str:
    """Return a listing of the token classes and the nodes of a table.

    `start` is the start node, and `format_token` gives the text that is printed for a token id.
    """
    widths = zip(_STATE_FIELDS, arrays.widths.tolist(), strict=True)
    lines = [f"start: node {start}", "bits: " + " ".join(f"{name}={bits}" for name, bits in widths)]
    lines += _format_classes(arrays, format_token)
    for node in range(len(arrays.nodes)):
        lines += _format_node(arrays, node)
    return "\n".join(lines)


def _format_classes(arrays: TableArrays, format_token: Callable[[int], str]) -> Iterator[str]:
    """Yield a line for each class, with its first few tokens. A suffix class may have none."""
    classes = arrays.token_class
    sizes = np.bincount(classes, minlength=arrays.partitions.shape[1])
    tokens_by_class = np.split(np.argsort(classes, kind="stable"), sizes.cumsum()[:-1])
    for token_class, tokens in enumerate(tokens_by_class):
        is_text = token_class not in _CLASS_NAMES
        examples = list(map(format_token if is_text else str, tokens[:_MAX_EXAMPLES].tolist()))
        if len(tokens) > _MAX_EXAMPLES:
            examples.append(f"and {len(tokens) - _MAX_EXAMPLES:,} more")
        name = _CLASS_NAMES.get(token_class, "")
        yield f"class {token_class}{name}: {' '.join(examples) or 'no tokens'}"


def _format_node(arrays: TableArrays, node: int) -> Iterator[str]:
    """Yield a heading for `node`, and an indented line for each of its bounds and transitions."""
    fields = arrays.nodes[node].tolist()
    heading = f"node {node}{_NODE_NAMES.get(node, '')}:{_format_fields(fields, _NODE_FIELDS)}"
    if fields[layout.FALLBACK]:
        heading += f" fallback={node + fields[layout.FALLBACK]}"
    yield heading

    if fields[layout.MAX_COUNT] >= 0:
        yield f"  bound distance={fields[layout.DISTANCE]} max_count={fields[layout.MAX_COUNT]}"
    bounds = arrays.distance_bounds[arrays.bound_offsets[node] : arrays.bound_offsets[node + 1]]
    for bound in bounds.tolist():
        yield f"  bound{_format_fields(bound, _BOUND_FIELDS)}"

    target_offsets = arrays.targets[fields[layout.FIRST_TARGET] :]
    if fields[layout.INSTRUCTION]:
        instruction = arrays.instructions[fields[layout.INSTRUCTION]].tolist()
        successors = (node + target_offsets[: instruction[layout.SUCCESSOR_COUNT]]).tolist()
        yield f"  instruction{_format_fields(instruction, _INSTRUCTION_FIELDS)} -> {successors}"
    row = fields[layout.SPARSE_ROW]
    for entry in arrays.entries[
        arrays.sparse_offsets[row] : arrays.sparse_offsets[row + 1]
    ].tolist():
        if entry[layout.SLOT] == layout.BLOCKED:
            yield f"  class {entry[layout.CLASS]} blocked"
        else:
            target = node + target_offsets[entry[layout.SLOT]]
            yield f"  class {entry[layout.CLASS]} -> {target}{_format_fields(entry, _ENTRY_FIELDS)}"
    if fields[layout.DENSE_ROW] >= 0:
        yield from _format_dense_row(arrays, node, fields[layout.DENSE_ROW])


def _format_dense_row(arrays: TableArrays, node: int, row: int) -> Iterator[str]:
    """Yield a line for each distinct step of dense row `row`, with the classes that take it."""
    groups = arrays.partitions[arrays.dense_rows[row, layout.ROW_PARTITION]]
    class_steps = arrays.group_steps[arrays.dense_rows[row, layout.ROW_START] + groups]
    for step in np.unique(class_steps[class_steps != 0]):
        classes = np.flatnonzero(class_steps == step).tolist()
        target = node + arrays.steps[step, layout.STEP_TARGET]
        increment = arrays.steps[step, layout.STEP_INCREMENT]
        yield f"  classes {classes} -> {target} count_increment={increment}"


def _format_fields(values: list[int], defaults: Mapping[str, int | None]) -> str:
    """Return " name=value" for each `layout` column in `defaults` that has another value."""
    return "".join(
        f" {name.removeprefix('BOUND_').lower()}={value}"
        for name, default in defaults.items()
        if (value := values[getattr(layout, name)]) != default
    )
