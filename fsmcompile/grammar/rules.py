"""Compiles a grammar's rules to DFAs, and inlines each rule that reaches no recursion."""

from functools import cache
from typing import NamedTuple

from fsmcompile.automata.dfa import TARGET, Dfa
from fsmcompile.automata.graph import find_coreachable_nodes, find_cyclic_components, list_postorder
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.grammar.calls import EMPTY_LANGUAGE, RuleCall, inline_calls, list_calls
from fsmcompile.grammar.loops import convert_recursion_to_loops, list_reachable_rules
from fsmcompile.grammar.notation import ROOT, GrammarRule
from fsmcompile.regex.lookaround import compile_tree
from fsmcompile.work import charge_work

_BODY_WORK, _EDGE_WORK = 10_000, 300


class RuleDfa(NamedTuple):
    """The DFA of a rule's body, and the calls that remain in it."""

    dfa: Dfa
    calls: list[RuleCall]


def build_recursive_rules(grammar: dict[int, GrammarRule], max_states: int) -> dict[int, RuleDfa]:
    """Return the DFAs of the root and of the rules that reach a cycle, in postorder.

    All other rules are inlined. Every state of the result can reach the end of its rule.
    """
    rules = convert_recursion_to_loops(
        cache(lambda rule: compile_tree(grammar[rule].body, max_states)), max_states
    )
    bodies = _inline_nonrecursive_rules(
        {rule: rules(rule) for rule in list_reachable_rules(rules)}, max_states
    )
    if unproductive := bodies.keys() - _find_productive_rules(bodies):
        trimmed = {
            rule: inline_calls(
                dfa,
                [call for call in calls if call.rule in unproductive],
                dict.fromkeys(unproductive, EMPTY_LANGUAGE),
                max_states,
            )
            for rule, (dfa, calls) in bodies.items()
        }
        return _inline_nonrecursive_rules(
            {rule: trimmed[rule] for rule in list_reachable_rules(trimmed.__getitem__)}, max_states
        )
    return bodies


def list_back_calls(bodies: dict[int, RuleDfa]) -> list[tuple[int, RuleCall]]:
    """Return (caller, call) for each back edge of the call graph. `bodies` is in postorder."""
    order = {rule: index for index, rule in enumerate(bodies)}
    return [
        (rule, call)
        for rule in bodies
        for call in bodies[rule].calls
        if order[call.rule] >= order[rule]
    ]


def _inline_nonrecursive_rules(dfas: dict[int, Dfa], max_states: int) -> dict[int, RuleDfa]:
    calls = {rule: list_calls(dfa) for rule, dfa in dfas.items()}
    callees = {rule: [call.rule for call in calls[rule]] for rule in dfas}
    recursive = find_coreachable_nodes(
        find_cyclic_components(list(dfas), callees.__getitem__), callees
    )
    state_count = 0
    for rule in sorted(
        list_postorder([ROOT], callees.__getitem__, set()), key=recursive.__contains__
    ):
        if inlined_calls := [call for call in calls[rule] if call.rule not in recursive]:
            dfas[rule] = inline_calls(dfas[rule], inlined_calls, dfas, max_states)
        if (state_count := state_count + len(dfas[rule])) > max_states:
            raise make_state_limit_error(max_states)
    return {
        rule: RuleDfa(dfas[rule], list_calls(dfas[rule]))
        for rule in list_reachable_rules(dfas.__getitem__)
    }


def _find_productive_rules(bodies: dict[int, RuleDfa]) -> set[int]:
    """Return the rules that match at least one text."""
    productive = {rule for rule, body in bodies.items() if not body.calls}
    while new_rules := {
        rule
        for rule in bodies.keys() - productive
        if 0 in find_finishing_states(bodies[rule], productive)
    }:
        productive |= new_rules
    return productive


def find_finishing_states(body: RuleDfa, usable_rules: set[int], can_read: bool = True) -> set[int]:
    """Return the states of `body` that can reach an accepting state.

    A path may use calls of `usable_rules` and, if `can_read`, edges that read input.
    """
    charge_work(_BODY_WORK + _EDGE_WORK * len(body.dfa.edges))
    skipped = {call.edge for call in body.calls if call.rule not in usable_rules}
    edges = range(len(body.dfa.edges)) if can_read else [call.edge for call in body.calls]
    sources, targets = body.dfa.compute_edge_sources().tolist(), body.dfa.edges[:, TARGET].tolist()
    successors: dict[int, list[int]] = {}
    for edge in edges:
        if edge not in skipped:
            successors.setdefault(sources[edge], []).append(targets[edge])
    return find_coreachable_nodes(body.dfa.labels.nonzero()[0].tolist(), successors)
