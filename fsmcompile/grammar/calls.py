"""Lists and inlines the rule calls of a DFA. A *call* is an edge on the marker of a rule."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.builder import NfaBuilder
from fsmcompile.automata.dfa import HIGH, LOW, Dfa
from fsmcompile.automata.nfa import FIRST_MARKER
from fsmcompile.work import charge_work

_SCAN_WORK, _CALL_WORK = 15_000, 1200

EMPTY_LANGUAGE = Dfa.from_lists([[]], [0])


class RuleCall(NamedTuple):
    """The edge with index `edge`, which leads from `source` to `target` on a match of `rule`."""

    edge: int
    source: int
    rule: int
    target: int


def list_calls(dfa: Dfa) -> list[RuleCall]:
    """Return every call in `dfa`, in edge order."""
    call_edges = (dfa.edges[:, LOW] >= FIRST_MARKER).nonzero()[0]
    charge_work(_SCAN_WORK + _CALL_WORK * len(call_edges))
    fields = np.column_stack(
        (call_edges, dfa.compute_edge_sources()[call_edges], dfa.edges[call_edges, HIGH:])
    )
    return [RuleCall(*row) for row in fields.tolist()]


def inline_calls(
    body: Dfa, calls: list[RuleCall], languages: Mapping[int, Dfa], max_states: int
) -> Dfa:
    """Return `body` with each of `calls` replaced by a copy of `languages[call.rule]`.

    Calls of one rule that return to the same state share a copy. The result is minimized, unless
    `calls` is empty.
    """
    if not calls:
        return body
    builder = NfaBuilder(max_states)
    body_start = builder.add_dfa(body, accepting=True, omitted_edges=[call.edge for call in calls])
    builder.add_epsilon_edges(0, body_start)
    callers: dict[tuple[int, int], list[int]] = {}
    for call in calls:
        callers.setdefault((call.rule, call.target), []).append(body_start + call.source)
    for (rule, target), sources in callers.items():
        callee_start = builder.add_dfa(languages[rule], accepting=False)
        builder.add_epsilon_edges(sources, callee_start)
        builder.add_epsilon_edges(
            callee_start + languages[rule].labels.nonzero()[0], body_start + target
        )
    return builder.build_minimal_dfa()


def is_same_language(one: Dfa, other: Dfa) -> bool:
    """Return whether two minimal DFAs give every text the same label."""
    pairs = (
        (one.labels, other.labels),
        (one.edge_offsets, other.edge_offsets),
        (one.edges, other.edges),
    )
    return all(np.array_equal(*pair) for pair in pairs)
