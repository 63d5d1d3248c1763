"""Postorder, strongly connected components and reachability, all without recursion."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)
Successors = Callable[[Node], Iterable[Node]]


def list_postorder(
    roots: Iterable[Node], successors: Successors[Node], seen: set[Node]
) -> list[Node]:
    """Return the nodes that are reachable from `roots`, in depth-first postorder.

    The search does not enter the nodes in `seen`, and adds the nodes that it visits to `seen`. Each
    node comes after its successors, except for those that it reaches by a back edge.
    """
    order: list[Node] = []
    path: list[Node] = []
    stack = [iter(roots)]
    while stack:
        for node in stack[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                stack.append(iter(successors(node)))
                break
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def _reverse_graph(nodes: Iterable[Node], successors: Successors[Node]) -> dict[Node, list[Node]]:
    predecessors: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for successor in successors(node):
            predecessors[successor].append(node)
    return predecessors


def find_cyclic_components(
    nodes: list[Node], successors: Successors[Node]
) -> dict[Node, list[Node]]:
    """Map each node on a cycle to its strongly connected component, by Kosaraju's algorithm."""
    predecessors = _reverse_graph(nodes, successors)
    components: dict[Node, list[Node]] = {}
    seen: set[Node] = set()
    for node in reversed(list_postorder(nodes, successors, set())):
        component = list_postorder([node], predecessors.__getitem__, seen)
        if len(component) > 1 or (component and node in predecessors[node]):
            components.update(dict.fromkeys(component, component))
    return components


def find_coreachable_nodes(
    targets: Iterable[Node], successors: Mapping[Node, Iterable[Node]]
) -> set[Node]:
    """Return the nodes from which one of `targets` is reachable, including `targets`."""
    predecessors = _reverse_graph(successors, successors.__getitem__)
    return set(list_postorder(targets, predecessors.__getitem__, set()))
