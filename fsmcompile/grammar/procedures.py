"""The output of the pushdown construction: one DFA for the root and one for each procedure."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from fsmcompile.automata.dfa import EDGE_WIDTH, LOW, Dfa

Range = tuple[int, int]
Key = TypeVar("Key", bound=Hashable)

# A call state has an even label, and a return state has an odd label above ACCEPT_LABEL.
ACCEPT_LABEL, FIRST_CALL_LABEL, FIRST_RETURN_LABEL = 1, 2, 3


@dataclass(eq=False)
class ProcedureDfa(Generic[Key]):
    """The root or a procedure, as a DFA over code points that is under construction.

    A state with label FIRST_CALL_LABEL + 2 * n calls procedure n. When the callee returns through
    port p, the caller follows that state's edge on the pth marker. A state with label
    FIRST_RETURN_LABEL + 2 * p returns through port p.

    Attributes:
        index: the procedure's index; 0 is the root.
        states: the state of each key. The states within a forced prefix have no key.
        labels: the label of each state.
        ports: the key of each port's return state.
        successors: for each state with a key, the next states with a key.
    """

    index: int
    states: dict[Key, int] = field(default_factory=dict)
    labels: list[int] = field(default_factory=list)
    ports: list[Key] = field(default_factory=list)
    successors: dict[int, list[int]] = field(default_factory=dict)
    _edges: list[int] = field(default_factory=list)  # flattened (source, low, high, target)

    def add_path(self, source: int, ranges: list[Range], suffix: list[Range], target: int) -> None:
        """Connect `source` to `target` by one symbol in `ranges`, then one of each of `suffix`."""
        self.successors.setdefault(source, []).append(target)
        for state, (low, high) in enumerate(reversed(suffix), len(self.labels)):
            self._edges += state, low, high, target
            target = state
        self.labels += [0] * len(suffix)
        for low, high in ranges:
            self._edges += source, low, high, target

    def build_dfa(self) -> Dfa:
        records = np.array(self._edges, np.int32).reshape(-1, 1 + EDGE_WIDTH)
        sources, edges = records[:, 0], records[:, 1:]
        order = edges[:, LOW].argsort()
        return Dfa.from_edges(sources[order], edges[order], np.array(self.labels, np.int32))


def has_unusable_calls(procedures: list[ProcedureDfa[Key]]) -> bool:
    """Return whether a token table would have to forbid a call that some texts need.

    A table allows a call only if the caller can finish after every return of the callee, and the
    proof of that may not depend on the same call. This computes the states that can finish as a
    least fixed point, and looks for a call of which only some continuations can.
    """
    if all(len(procedure.ports) < 2 for procedure in procedures):
        return False
    dependents = defaultdict[tuple[int, int], list[tuple[int, int]]](list)
    unresolved_counts: dict[tuple[int, int], int] = {}  # by (procedure, state)
    continuations, finishing = [], []
    for procedure in procedures:
        for state in procedure.states.values():
            node, label = (procedure.index, state), procedure.labels[state]
            dependencies = [
                (procedure.index, target) for target in procedure.successors.get(state, ())
            ]
            unresolved_counts[node] = 1 - label % 2
            if label % 2:
                finishing.append(node)
            elif label and dependencies:
                continuations.append(dependencies)
                dependencies = [*dependencies, ((label - FIRST_CALL_LABEL) // 2, 0)]
                unresolved_counts[node] = len(dependencies)
            for dependency in dependencies:
                dependents[dependency].append(node)
    for node in finishing:
        for dependent in dependents[node]:
            unresolved_counts[dependent] -= 1
            if not unresolved_counts[dependent]:
                finishing.append(dependent)
    return any(len({unresolved_counts[node] > 0 for node in nodes}) > 1 for nodes in continuations)
