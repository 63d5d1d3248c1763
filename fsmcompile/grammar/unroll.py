"""Compiles recursive rules to one DFA over code points, by bounded fixed-point iteration.

Every rule starts as the empty language. A round rebuilds the rules, callees first, by inlining the
current language of each callee. A call that closes a cycle sees the previous round's language, so
round d allows d levels of recursion. Each round's languages are subsets of the grammar's, and they
are exact if a round changes nothing.
"""

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.grammar.calls import EMPTY_LANGUAGE, inline_calls, is_same_language
from fsmcompile.grammar.notation import ROOT
from fsmcompile.grammar.rules import RuleDfa, list_back_calls
from fsmcompile.options import Options
from fsmcompile.work import get_remaining_work, limit_attempt, set_depth_hint

# The later rounds and the table each cost about as much as a round, or more. So a round gets an
# equal share of the remaining work. The divisor is capped, since the languages may converge early.
_MAX_ROUND_DIVISOR = 6
# A depth is likely to fit if unrolling it took at most the available work divided by this.
_LIKELY_DIVISOR = 12


def unroll_recursion(bodies: dict[int, RuleDfa], options: Options) -> tuple[Dfa, set[int]]:
    """Return the minimal DFA of the root, and the rules that `options.depth` truncated.

    Raises:
        BudgetError: the DFA exceeds `max_states` or the work limit at that depth.
    """
    recursive = {call.rule for _, call in list_back_calls(bodies)}
    languages, initial_work = dict.fromkeys(bodies, EMPTY_LANGUAGE), get_remaining_work()
    growing: set[int] = set()
    set_depth_hint(0)
    for depth in range(options.depth + 1):
        previous = languages
        divisor = min(options.depth - depth + 2, _MAX_ROUND_DIVISOR)
        with limit_attempt(get_remaining_work() // divisor):
            languages = _run_round(bodies, previous, growing if depth else None, options.max_states)
        if initial_work - get_remaining_work() <= initial_work // _LIKELY_DIVISOR:
            set_depth_hint(depth)
        growing = {rule for rule in recursive if languages[rule] is not previous[rule]}
        if not growing:
            break
    return languages[ROOT], growing


def _run_round(
    bodies: dict[int, RuleDfa], previous: dict[int, Dfa], grown: set[int] | None, max_states: int
) -> dict[int, Dfa]:
    """Return `previous` with the rules that depend on `grown` rebuilt, or all if it is None.

    A rule whose language does not change keeps its `Dfa` object.
    """
    languages, changed, state_count = dict(previous), set(grown or ()), 0
    for rule, (body, calls) in bodies.items():
        if grown is None or any(call.rule in changed for call in calls):
            language = inline_calls(body, calls, languages, max_states)
            if not is_same_language(language, languages[rule]):
                languages[rule] = language
                changed.add(rule)
        state_count += len(languages[rule])
        if state_count > max_states:
            raise make_state_limit_error(max_states)
    return languages
