"""Nondeterministic automata, in a position-independent form that is copied without renumbering.

State 0 is the start state. Every reference to a state is an offset from the referring state, and a
state holds only the index range of its edges, so the copies of a repeated subexpression share them.
The edges of one state are disjoint and ascending. All nondeterminism is in the EPSILON edges, which
come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsmcompile.automata.dfa import FIRST_TOKEN, MAX_TOKENS, TARGET, Dfa, Int32Array

# A *marker* is a placeholder symbol that is neither a character nor a token, such as a reference to
# a grammar rule. Markers are two apart, so that minimization never merges one into a range.
MARKER_STEP = 2
FIRST_MARKER = FIRST_TOKEN + MAX_TOKENS + MARKER_STEP
EPSILON = 1 << 30

# The columns of `Nfa.states`.
BEGIN, END, LABEL, INNER_FAMILY, OUTER_FAMILY = range(5)
COLUMN_COUNT = 5


@dataclass(frozen=True, eq=False)
class Nfa:
    """A nondeterministic automaton with epsilon edges.

    A *family* is the copies of one state in the optional iterations of a counted repetition. An
    earlier member of a family subsumes a later one: it accepts every suffix that the later one
    does. So a set of states needs only the earliest member. A state can be in two families, for
    an inner and an outer repetition.

    Attributes:
        states: [states, COLUMN_COUNT]; a state has the edges `edges[BEGIN:END]` and a LABEL.
            INNER_FAMILY and OUTER_FAMILY are the distances back to the first state of its families.
        edges: [edges, EDGE_WIDTH]; as in `Dfa`, but TARGET is an offset from the source state.
    """

    states: Int32Array
    edges: Int32Array

    @classmethod
    def from_disjoint_union(cls, parts: Sequence[Dfa]) -> tuple["Nfa", Int32Array]:
        """Return the disjoint union of `parts`, and the start state of each part.

        The parts may have EPSILON edges.
        """
        sizes = np.array([len(part) for part in parts], np.int32)
        starts = sizes.cumsum(dtype=np.int32) - sizes
        degrees = np.concatenate([part.edge_offsets[1:] - part.edge_offsets[:-1] for part in parts])
        states = np.zeros((len(degrees), COLUMN_COUNT), np.int32)
        states[:, END] = degrees.cumsum()
        states[1:, BEGIN] = states[:-1, END]
        states[:, LABEL] = np.concatenate([part.labels for part in parts])
        edges = np.concatenate([part.edges for part in parts])
        edges[:, TARGET] -= (np.arange(len(states)) - starts.repeat(sizes)).repeat(degrees)
        return cls(states, edges), starts
