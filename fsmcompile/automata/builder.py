"""Builds an NFA from DFAs that are connected by epsilon edges."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fsmcompile.automata.determinize import determinize_nfa
from fsmcompile.automata.dfa import EDGE_WIDTH, TARGET, Dfa, Int32Array
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.nfa import EPSILON, Nfa
from fsmcompile.work import charge_work

_PART_WORK, _EDGE_WORK = 30_000, 40


class NfaBuilder:
    """An NFA under construction. State 0 is its start state, and belongs to no added DFA."""

    def __init__(self, max_states: int) -> None:
        self.max_states = max_states
        self._state_count = 1
        self._labels: list[Int32Array] = [np.zeros(1, np.int32)]
        self._sources: list[Int32Array] = []
        self._edges: list[Int32Array] = []

    def add_dfa(self, dfa: Dfa, *, accepting: bool, omitted_edges: Sequence[int] = ()) -> int:
        """Add a copy of `dfa`, and return the offset that is added to its state indices.

        The copy keeps its labels if `accepting`, and has label 0 everywhere otherwise. The edges
        whose indices are in `omitted_edges` are not copied.
        """
        offset = self._state_count
        self._state_count += len(dfa)
        if offset > self.max_states:
            raise make_state_limit_error(self.max_states)
        charge_work(_PART_WORK + _EDGE_WORK * len(dfa.edges))
        is_copied = np.ones(len(dfa.edges), np.bool_)
        is_copied[list(omitted_edges)] = False
        edges = dfa.edges[is_copied]
        edges[:, TARGET] += offset
        self._sources.append(dfa.compute_edge_sources()[is_copied] + offset)
        self._edges.append(edges)
        self._labels.append(dfa.labels if accepting else np.zeros_like(dfa.labels))
        return offset

    def add_epsilon_edges(self, sources: ArrayLike, target: int) -> None:
        """Add an epsilon edge from each of `sources` to `target`. The sources must exist."""
        self._sources.append(np.array(sources, np.int32, ndmin=1))
        shape = len(self._sources[-1]), EDGE_WIDTH
        self._edges.append(np.full(shape, (EPSILON, EPSILON, target), np.int32))

    def build_minimal_dfa(self) -> Dfa:
        """Determinize and minimize the NFA."""
        arrays = (np.concatenate(parts) for parts in (self._sources, self._edges, self._labels))
        nfa, _ = Nfa.from_disjoint_union([Dfa.from_edges(*arrays)])
        return minimize_dfa(determinize_nfa(nfa, self.max_states).dfa)
