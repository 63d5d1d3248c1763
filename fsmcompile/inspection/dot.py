"""Render a small automaton in Graphviz's DOT language. Text from the source is always escaped."""

from fsmcompile.errors import BudgetError
from fsmcompile.inspection.ranges import format_byte_ranges
from fsmruntime import DEAD, Table
from fsmruntime.core.layout import COUNT_BIT_OFFSET, COUNT_MASK, NODE_MASK

MAX_RENDERED_NODES = 300
_MAX_VISITS_PER_NODE = 16  # the number of distinct memory values that are explored at one node
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def render_dot(table: Table) -> str:
    """Return the DOT graph of `table`, which must be compiled for the byte vocabulary.

    The graph is found by breadth-first search over states. A length-limited repetition appears as a
    loop, and an edge that depends on the state's memory appears as an ordinary edge.
    """
    node_mask, count_bit_offset, count_mask = table.packed.buffer[
        [NODE_MASK, COUNT_BIT_OFFSET, COUNT_MASK]
    ].tolist()
    edges: dict[int, dict[int, set[int]]] = {table.start: {}}
    visited_memories, accepting, pending = {table.start: {table.start}}, set(), [table.start]
    for state in pending:
        if len(edges) > MAX_RENDERED_NODES:
            raise BudgetError(
                f"the automaton has more than {MAX_RENDERED_NODES} states, too many to render",
                remedy="render a part of the source, or set max_whitespace to 0",
            )
        if table.is_accepting(state):
            accepting.add(state & node_mask)
        for byte, next_state in enumerate(
            table.integers(table.advance_batch([state] * 256, range(256)))
        ):
            if next_state != DEAD:
                node, memory = (
                    next_state & node_mask,
                    next_state & ~(count_mask << count_bit_offset),
                )
                edges[state & node_mask].setdefault(node, set()).add(byte)
                edges.setdefault(node, {})
                if (
                    memory not in (seen := visited_memories.setdefault(node, set()))
                    and len(seen) < _MAX_VISITS_PER_NODE
                ):
                    seen.add(memory)
                    pending.append(next_state)

    lines = ["digraph {", "  rankdir=LR", "  node [shape=circle]", "  start [shape=point]"]
    lines.append("  start -> 0")
    node_indices = {node: index for index, node in enumerate(edges)}
    for node, index in node_indices.items():
        if node in accepting:
            lines.append(f"  {index} [shape=doublecircle]")
        for target, symbols in edges[node].items():
            label = format_byte_ranges(symbols).translate(_ESCAPES)
            lines.append(f'  {index} -> {node_indices[target]} [label="{label}"]')
    return "\n".join([*lines, "}", ""])
