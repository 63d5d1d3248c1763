"""Chooses the states of each rule at which a procedure starts, and those at which it returns.

A *delimiter* is a punctuation character or a named token. A *bracket* is a delimiter that opens or
closes a part of a rule that contains a call, such as the `(` and `)` of `"(" expr ")"`.

Every choice gives the same language, up to the depth limit. But a token is split wherever a
procedure starts or returns. That is cheap after a delimiter, and expensive after a letter, since
most tokens contain letters. Also, the earlier in a rule its procedure starts, the less of the rule
each caller has to copy.
"""

import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fsmcompile.automata.dfa import FIRST_TOKEN
from fsmcompile.automata.graph import find_coreachable_nodes, find_cyclic_components, list_postorder
from fsmcompile.automata.nfa import FIRST_MARKER
from fsmcompile.grammar.calls import RuleCall
from fsmcompile.grammar.rules import RuleDfa
from fsmcompile.work import charge_work

_GRAPH_WORK, _EDGE_WORK = 60_000, 2000
_PUNCTUATION = np.array([ord(char) for char in sorted(string.punctuation)])


class Brackets(NamedTuple):
    """The procedure boundaries of each rule, as sets of its states.

    Attributes:
        entries: the states at which a procedure starts.
        exits: the states at which it returns early, to avoid a return after a letter at the end of
            the rule.
    """

    entries: dict[int, set[int]]
    exits: dict[int, set[int]]


def is_bracketed(body: RuleDfa, call: RuleCall) -> bool:
    """Return whether the rule `body` reads input before `call`, and must read more after it."""
    return call.source != 0 and not body.dfa.labels[call.target]


def generate_bracket_choices(bodies: dict[int, RuleDfa]) -> Iterator[Brackets]:
    """Yield the choices of boundaries to try for the rules `bodies`, best first.

    In the first choice, a procedure starts after each opening bracket. It starts at another
    bracketed call only if a cycle of rules would otherwise contain no procedure. This choice and
    its early exits can need more copies than the limits allow, so the last choice starts a
    procedure at every bracketed call.
    """
    graphs = {rule: _RuleGraph(body) for rule, body in bodies.items()}
    entries = {rule: graph.find_entry_states() for rule, graph in graphs.items()}
    for rule, calls in _find_unbracketed_cycles(graphs, entries, {}).items():
        call_sites = graphs[rule].call_sites & {call.source for call in calls}
        entries[rule] |= call_sites | graphs[rule].find_delimiters_before(call_sites)
    exits = {rule: graph.find_exit_states() - entries[rule] for rule, graph in graphs.items()}
    for rule in _find_unbracketed_cycles(graphs, entries, exits):
        exits[rule].clear()
    yield Brackets(entries, exits)

    no_exits = {rule: set[int]() for rule in bodies}
    if exits != no_exits:
        yield Brackets(entries, no_exits)
    if (all_call_sites := {rule: graph.call_sites for rule, graph in graphs.items()}) != entries:
        yield Brackets(all_call_sites, no_exits)


def _find_unbracketed_cycles(
    graphs: dict[int, "_RuleGraph"], entries: dict[int, set[int]], exits: dict[int, set[int]]
) -> dict[int, list[RuleCall]]:
    """Return, by rule, the calls that lie on a cycle in which no procedure starts."""
    calls = {}
    for rule, graph in graphs.items():
        outside = graph.find_outside_states(entries[rule], exits.get(rule, ()))
        calls[rule] = [call for call in graph.calls if call.source in outside]
    components = find_cyclic_components(
        list(graphs), lambda rule: [call.rule for call in calls[rule]]
    )
    return {
        rule: [call for call in calls[rule] if components.get(call.rule) is component]
        for rule, component in components.items()
    }


class _RuleGraph:
    """The state graph of one rule, with its edges classified as delimiters, calls or other text.

    Attributes:
        calls: the rule's calls.
        call_sites: the source states of its bracketed calls.
    """

    def __init__(self, body: RuleDfa) -> None:
        dfa, self.calls = body
        charge_work(_GRAPH_WORK + _EDGE_WORK * len(dfa.edges))
        self.call_sites = {call.source for call in body.calls if is_bracketed(body, call)}
        self._accepting = set(dfa.labels.nonzero()[0].tolist())
        low, high, targets = dfa.edges.T
        punctuation_counts = _PUNCTUATION.searchsorted(
            high, side="right"
        ) - _PUNCTUATION.searchsorted(low)
        is_call, sources = low >= FIRST_MARKER, dfa.compute_edge_sources()
        is_delimiter = ((low >= FIRST_TOKEN) & ~is_call) | (punctuation_counts == high - low + 1)

        self._successors: dict[int, list[int]] = {}
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._successors.setdefault(source, []).append(target)
        # Successors by edges that are not calls. An accepting state has none.
        self._text_successors: list[list[int]] = [[] for _ in dfa.labels]
        is_text_edge = ~is_call & (dfa.labels[sources] == 0)
        for source, target in zip(
            sources[is_text_edge].tolist(), targets[is_text_edge].tolist(), strict=True
        ):
            self._text_successors[source].append(target)
        self._after_delimiter = set(targets[is_delimiter].tolist())
        # States are numbered breadth-first, so `sources < targets` omits the edges that loop back.
        self._after_text = set(targets[~is_delimiter & ~is_call & (sources < targets)].tolist())
        self._non_delimiter_edges: list[list[int]] = np.column_stack((sources, targets))[
            ~is_delimiter
        ].tolist()

        # A procedure returns at the first accepting state, so these paths stop there.
        self._non_accepting_successors = {
            state: successors
            for state, successors in self._successors.items()
            if state not in self._accepting
        }
        final_sources = {
            state for state, target in self._non_delimiter_edges if target in self._accepting
        }
        # The states from which the rule can end with a symbol that is not a delimiter.
        self._unclosed_states = find_coreachable_nodes(
            final_sources - self._accepting, self._non_accepting_successors
        )

    def find_outside_states(self, entries: set[int], exits: Iterable[int] = ()) -> set[int]:
        """Return the states that the rule can be in outside a procedure with these boundaries."""
        starts = [0, *self._accepting, *exits]
        return set(
            list_postorder(starts, lambda state: self._successors.get(state, ()), set(entries))
        )

    def find_entry_states(self) -> set[int]:
        """Return the states just after an opening bracket.

        The `_` in a name is no bracket, since letters lead to the same state. Nor is the `#` of a
        comment, since the rule returns to its previous state when the comment ends.
        """
        inside = (
            find_coreachable_nodes(self.call_sites, self._non_accepting_successors)
            - self._unclosed_states
            - {0, *self._accepting}
        )
        entries = inside & self._after_delimiter
        while True:
            outside = self.find_outside_states(entries)
            next_states = {
                target for state in outside for target in self._successors.get(state, ())
            }
            rejected = {target for state, target in self._non_delimiter_edges if state in outside}
            # A later delimiter, such as the `>` of a tag, starts the procedure if the first cannot.
            rejected |= self._after_text - next_states
            reached = list_postorder(entries, self._text_successors.__getitem__, set[int]())
            for state in outside.intersection(reached):
                rejected |= set(self._text_successors[state]) - self.call_sites
            if entries.isdisjoint(rejected):
                return entries
            entries -= rejected

    def find_delimiters_before(self, call_sites: set[int]) -> set[int]:
        """Return the states after a delimiter whose only edge leads to one of `call_sites`.

        That edge typically reads a space.
        """
        candidates = self._after_delimiter - self._after_text - {0, *self._accepting}
        return {
            state
            for state in candidates
            if len(successors := self._successors[state]) == 1 and successors[0] in call_sites
        }

    def find_exit_states(self) -> set[int]:
        """Return the states that only delimiters lead to, and that can end without a delimiter."""
        after_non_delimiter = {target for _, target in self._non_delimiter_edges}
        return (self._unclosed_states & self._after_delimiter) - after_non_delimiter
