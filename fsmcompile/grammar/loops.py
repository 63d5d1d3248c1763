"""Rewrites left recursion and tail recursion as loops.

Both rewrites preserve every rule's language. Each takes a cycle of rules that call one another
always in first position, or always in last position. It builds the disjoint union of their DFAs,
in which those calls become epsilon edges. A call that can also occur in another position keeps its
edge as well, unless every suffix that can follow the call can also follow the epsilon edge.
"""

from collections.abc import Callable
from functools import cache

from fsmcompile.automata.builder import NfaBuilder
from fsmcompile.automata.dfa import TARGET, Dfa
from fsmcompile.automata.graph import find_cyclic_components, list_postorder
from fsmcompile.grammar.calls import RuleCall, is_same_language, list_calls
from fsmcompile.grammar.notation import ROOT

# Returns the DFA of a rule's symbol. DFAs are built on demand, as a rewrite makes many unreachable.
RuleLookup = Callable[[int], Dfa]

# The DFA of each rule in a cycle, and its calls that belong to the cycle.
_CycleRules = dict[int, tuple[Dfa, list[RuleCall]]]


def convert_recursion_to_loops(rules: RuleLookup, max_states: int) -> RuleLookup:
    """Return `rules` with left recursion and tail recursion replaced by loops."""
    rules = _rewrite_cycles(rules, _list_left_calls, _add_left_loop, max_states)
    return _rewrite_cycles(rules, _list_tail_calls, _add_tail_loop, max_states)


def list_reachable_rules(rules: RuleLookup) -> list[int]:
    """Return the rules that are reachable from the root, in postorder: callees first."""
    return list_postorder(
        [ROOT], lambda rule: [call.rule for call in list_calls(rules(rule))], set()
    )


def _rewrite_cycles(
    rules: RuleLookup,
    select_calls: Callable[[Dfa], list[RuleCall]],
    add_loop: Callable[[NfaBuilder, int, _CycleRules], None],
    max_states: int,
) -> RuleLookup:
    """Return `rules`, with `add_loop` applied to each cycle of the calls in `select_calls`."""
    selected = {rule: select_calls(rules(rule)) for rule in list_reachable_rules(rules)}
    components = find_cyclic_components(
        list(selected), lambda rule: [call.rule for call in selected[rule]]
    )

    @cache
    def rewrite_rule(rule: int) -> Dfa:
        if rule not in components:
            return rules(rule)
        members = set(components[rule])
        cycle = {
            member: (rules(member), [call for call in selected[member] if call.rule in members])
            for member in components[rule]
        }
        builder = NfaBuilder(max_states)
        add_loop(builder, rule, cycle)
        return builder.build_minimal_dfa()

    return rewrite_rule


def _list_left_calls(dfa: Dfa) -> list[RuleCall]:
    return [call for call in list_calls(dfa) if call.source == 0]


def _list_tail_calls(dfa: Dfa) -> list[RuleCall]:
    return [call for call in list_calls(dfa) if dfa.labels[call.target]]


def _add_left_loop(builder: NfaBuilder, rule: int, cycle: _CycleRules) -> None:
    """Add the NFA of `rule`, without the left recursion of `cycle`, to `builder`.

    It starts in any rule. When a rule finishes, it continues in every rule that begins with a call
    of that rule.
    """
    starts = {}
    for member, (dfa, left_calls) in cycle.items():
        reenters_start = (dfa.edges[:, TARGET] == 0).any()
        replaced_edges = [] if reenters_start else [call.edge for call in left_calls]
        starts[member] = builder.add_dfa(
            dfa, accepting=member == rule, omitted_edges=replaced_edges
        )
        builder.add_epsilon_edges(0, starts[member])
    for member, (_, left_calls) in cycle.items():
        for call in left_calls:
            finished = starts[call.rule] + cycle[call.rule][0].labels.nonzero()[0]
            builder.add_epsilon_edges(finished, starts[member] + call.target)


def _is_replaceable_tail_call(dfa: Dfa, call: RuleCall, rule: int, max_states: int) -> bool:
    """Return whether a jump can replace the tail call `call` in `dfa`, the DFA of `rule`.

    It can if nothing follows the call, or only text that the callee could also read.
    """
    if dfa.edge_offsets[call.target] == dfa.edge_offsets[call.target + 1]:
        return True
    if call.rule != rule:
        return False
    builder = NfaBuilder(max_states)
    start = builder.add_dfa(dfa, accepting=True)
    builder.add_epsilon_edges(0, start)
    builder.add_epsilon_edges(start + dfa.labels.nonzero()[0], start + call.target)
    return is_same_language(builder.build_minimal_dfa(), dfa)


def _add_tail_loop(builder: NfaBuilder, rule: int, cycle: _CycleRules) -> None:
    """Add the NFA of `rule`, without the tail recursion of `cycle`, to `builder`.

    It starts in `rule`, jumps to the callee at each tail call, and accepts in any rule.
    """
    starts = {}
    for member, (dfa, tail_calls) in cycle.items():
        replaced_calls = [
            call
            for call in tail_calls
            if _is_replaceable_tail_call(dfa, call, member, builder.max_states)
        ]
        starts[member] = builder.add_dfa(
            dfa, accepting=True, omitted_edges=[call.edge for call in replaced_calls]
        )
    builder.add_epsilon_edges(0, starts[rule])
    for member, (_, tail_calls) in cycle.items():
        for call in tail_calls:
            builder.add_epsilon_edges(starts[member] + call.source, starts[call.rule])
