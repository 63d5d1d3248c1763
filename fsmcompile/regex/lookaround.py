"""Compiles a syntax tree to its minimal DFA, eliminating lookarounds by automaton difference.

Each lookaround is first read as a marker symbol, so that the DFA accepts texts annotated with the
assertions that a match relies on. A second automaton accepts the lookaround's *violations*: the
annotated texts in which it is asserted and false. Subtracting the violations and erasing the
markers leaves the language of the tree. Anchors and word boundaries are lookarounds too.

The violations are compiled recursively from the tree `any text, marker, item, any text`, or its
mirror image for a lookbehind. Markers are numbered in order of occurrence, so the markers of nested
lookarounds are higher than the enclosing one, which must remain when they are erased.
"""

import numpy as np

from fsmcompile.automata.determinize import determinize_nfa
from fsmcompile.automata.dfa import EDGE_WIDTH, MAX_CODE_POINT, TARGET, Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.nfa import EPSILON, FIRST_MARKER, MARKER_STEP, Nfa
from fsmcompile.automata.product import subtract_dfa
from fsmcompile.regex.translate import build_nfa
from fsmcompile.regex.tree import (
    ANY_TEXT,
    NOTHING,
    CharacterSet,
    Lookaround,
    Node,
    make_concatenation,
)


def compile_tree(full_tree: Node, max_states: int, prefix_tree: Node | None = None) -> Dfa:
    """Return the minimal DFA of the texts that match `full_tree` or start with `prefix_tree`."""
    return _resolve_lookarounds(full_tree, prefix_tree, FIRST_MARKER, max_states)


def _resolve_lookarounds(
    full_tree: Node, prefix_tree: Node | None, first_marker: int, max_states: int
) -> Dfa:
    """Implement `compile_tree` for trees that may read any symbol below `first_marker`."""
    markers: dict[Lookaround, int] = {}

    def get_marker(lookaround: Lookaround) -> int:
        return markers.setdefault(lookaround, first_marker + MARKER_STEP * len(markers))

    nfa, sink = build_nfa(full_tree, prefix_tree, get_marker, max_states)
    dfa = minimize_dfa(determinize_nfa(nfa, max_states, sink=sink).dfa)
    # In reverse order, so that the marker being erased is always the highest that remains.
    for lookaround, marker in reversed(markers.items()):
        valid = minimize_dfa(
            subtract_dfa(dfa, _build_violations(lookaround, marker, max_states), max_states)
        )
        erased = determinize_nfa(
            Nfa.from_disjoint_union([valid])[0], max_states, first_epsilon_symbol=marker
        )
        dfa = minimize_dfa(erased.dfa)
    return dfa


def _build_violations(lookaround: Lookaround, marker: int, max_states: int) -> Dfa:
    """Return an automaton of the annotated texts in which `lookaround` is false at a `marker`.

    The result has EPSILON edges.
    """
    marker_node = CharacterSet(((marker, marker),))
    items = (
        [ANY_TEXT, lookaround.item, marker_node]
        if lookaround.behind
        else [ANY_TEXT, marker_node, lookaround.item]
    )
    violations = _resolve_lookarounds(
        NOTHING, make_concatenation(items), marker + MARKER_STEP, max_states
    )
    if not lookaround.negated:
        any_position = Dfa.from_lists(
            [[(0, MAX_CODE_POINT, 0), (marker, marker, 1)], [(0, MAX_CODE_POINT, 1)]], [0, 1]
        )
        violations = minimize_dfa(subtract_dfa(any_position, violations, max_states))

    # That DFA checks one occurrence of the marker. Each state gets a companion state, entered by an
    # epsilon edge, that skips any other marker and returns to it.
    states = np.arange(len(violations), dtype=np.int32)
    skip_states = states + len(violations)
    epsilon_edges, skip_edges = np.empty((2, len(violations), EDGE_WIDTH), np.int32)
    epsilon_edges[:, :TARGET], epsilon_edges[:, TARGET] = EPSILON, skip_states
    skip_edges[:, :TARGET], skip_edges[:, TARGET] = (FIRST_MARKER, marker), states
    return Dfa.from_edges(
        np.concatenate((violations.compute_edge_sources(), states, skip_states)),
        np.concatenate((violations.edges, epsilon_edges, skip_edges)),
        np.concatenate((violations.labels, np.zeros_like(states))),
    )
