"""Specializes procedures so that none leads to a *dead port*, after which its caller is stuck.

An inlined fragment needs no such step, because its dead ports are visible in the edges of its
copy. A procedure is shared by its callers, so it gets one variant for each set of dead ports.
"""

from dataclasses import replace

from fsmcompile.automata.graph import find_coreachable_nodes
from fsmcompile.fragments.fragment import (
    ACCEPTING,
    CALL_SHIFT,
    FALLBACK,
    NO_STATE,
    TARGET,
    Fragment,
    FragmentCall,
    Procedure,
    encode_port,
)

PortSet = frozenset[int]


def prune_dead_ports(root: Fragment) -> Fragment:
    """Return a version of `root` in which every exit of a stub is NO_STATE or live.

    An address is live if it can reach an accepting state or a port that is not dead.
    """
    pruner = _Pruner()
    pruned = pruner.prune_fragment(root, frozenset())
    for variant, original, dead_ports in pruner.worklist:
        variant.body = pruner.prune_fragment(original.body, dead_ports)
    return pruned


class _Pruner:
    """Memoizes the variants of fragments and procedures.

    Attributes:
        worklist: each procedure variant, its original and its dead ports. The user sets the
            variant's body, which can append further variants.
    """

    def __init__(self) -> None:
        self.worklist: list[tuple[Procedure, Procedure, PortSet]] = []
        self._variants: dict[tuple[Procedure, PortSet], Procedure] = {}
        self._fragments: dict[tuple[Fragment, PortSet], Fragment] = {}

    def prune_fragment(self, fragment: Fragment, dead_ports: PortSet) -> Fragment:
        """Return the variant of `fragment` for a caller that is stuck after `dead_ports`."""
        if not fragment.max_stub_ports:
            return fragment
        if fragment.max_stub_ports < 2:
            dead_ports = frozenset()
        if (fragment, dead_ports) not in self._fragments:
            self._fragments[fragment, dead_ports] = self._rebuild_fragment(fragment, dead_ports)
        return self._fragments[fragment, dead_ports]

    def _rebuild_fragment(self, fragment: Fragment, dead_ports: PortSet) -> Fragment:
        if original := fragment.procedure:
            if (original, dead_ports) not in self._variants:
                variant = Procedure(original.max_depth, original.always_deeper)
                self._variants[original, dead_ports] = variant
                self.worklist.append((variant, original, dead_ports))
            return replace(fragment, procedure=self._variants[original, dead_ports])
        live_nodes = _find_live_nodes(fragment, dead_ports) if dead_ports else None
        calls = []
        for callee, exits in fragment.calls:
            if live_nodes is not None:
                exits = tuple(
                    address if _get_graph_node(address) in live_nodes else NO_STATE
                    for address in exits
                )
            dead_exits = frozenset(
                port for port, address in enumerate(exits) if address == NO_STATE
            )
            calls.append(FragmentCall(self.prune_fragment(callee, dead_exits), exits))
        return replace(fragment, calls=calls)


def _get_graph_node(address: int) -> int:
    """Return the node for `address` in a graph in which each call is a single node."""
    return address if address < 1 << CALL_SHIFT else address >> CALL_SHIFT << CALL_SHIFT


def _find_live_nodes(fragment: Fragment, dead_ports: PortSet) -> set[int]:
    """Return the live graph nodes of `fragment`, assuming that a call can reach all its exits."""
    edge_offsets, targets = fragment.edge_offsets.tolist(), fragment.edges[:, TARGET].tolist()
    successors = {
        state: [
            *map(_get_graph_node, targets[edge_offsets[state] : edge_offsets[state + 1]]),
            _get_graph_node(fallback),
        ]
        for state, fallback in enumerate(fragment.states[:, FALLBACK].tolist())
    }
    for number, call in enumerate(fragment.calls, 1):
        successors[number << CALL_SHIFT] = list(map(_get_graph_node, call.exits))
    live_ports = {
        address
        for addresses in successors.values()
        for address in addresses
        if address < NO_STATE and encode_port(address) not in dead_ports
    }
    return find_coreachable_nodes(
        [*live_ports, *fragment.states[:, ACCEPTING].nonzero()[0].tolist()], successors
    )
