"""Compiles the source of a grammar to a DFA or a fragment."""

import numpy as np

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.encoding import Encoding
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.nfa import FIRST_MARKER, MARKER_STEP
from fsmcompile.fragments.fragment import (
    ACTION,
    CALL_SHIFT,
    NO_STATE,
    TARGET,
    Fragment,
    FragmentCall,
    Lexeme,
    Procedure,
    count_total_states,
    encode_port,
)
from fsmcompile.fragments.text import build_text_lexeme, merge_lexemes
from fsmcompile.grammar.brackets import Brackets, generate_bracket_choices, is_bracketed
from fsmcompile.grammar.gbnf import GbnfParser
from fsmcompile.grammar.lark import LarkParser, is_lark
from fsmcompile.grammar.notation import ROOT
from fsmcompile.grammar.procedures import (
    ACCEPT_LABEL,
    FIRST_CALL_LABEL,
    FIRST_RETURN_LABEL,
    ProcedureDfa,
    has_unusable_calls,
)
from fsmcompile.grammar.pushdown import Subset, TooAmbiguousError, determinize_rules
from fsmcompile.grammar.rules import (
    RuleDfa,
    build_recursive_rules,
    find_finishing_states,
    list_back_calls,
)
from fsmcompile.grammar.unroll import unroll_recursion
from fsmcompile.options import Options
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.work import set_depth_hint
from fsmruntime.garbage_collection import disable_gc
from fsmruntime.metadata import Narrowing


@disable_gc()
def build_grammar_fragment(
    source: str, options: Options, tokens: TokenResolver
) -> tuple[Fragment | Dfa, list[Narrowing]]:
    """Compile the GBNF or Lark grammar `source`, and return it with its narrowings.

    The result is a minimal DFA, or a fragment if the grammar needs procedures. The narrowings for
    recursion come first.

    Raises:
        CompileError: the grammar is malformed.
        BudgetError: it exceeds `max_states` or the work limit at `options.depth`.
    """
    parser = (LarkParser if is_lark(source) else GbnfParser)(source, tokens)
    grammar = parser.parse_rules()
    bodies = build_recursive_rules(grammar, options.max_states)
    bounded_rules = {call.rule for _, call in list_back_calls(bodies)}
    if not bounded_rules:
        return bodies[ROOT].dfa, parser.narrowings
    set_depth_hint(options.depth // 2)
    attempts = (
        _try_build_procedures(bodies, brackets, options)
        for brackets in generate_bracket_choices(bodies)
    )
    result: Fragment | Dfa | None = next(
        (fragment for fragment in attempts if fragment is not None), None
    )
    if result is None:
        result, bounded_rules = unroll_recursion(bodies, options)
    detail = f"recursion is followed at most {options.depth} times"
    recursion_narrowings = [
        Narrowing("recursion", grammar[rule].name, detail, "max_depth")
        for rule in sorted(bounded_rules)
    ]
    return result, recursion_narrowings + parser.narrowings


def _try_build_procedures(
    bodies: dict[int, RuleDfa], brackets: Brackets, options: Options
) -> Fragment | None:
    """Return the root fragment, or None if `brackets` cannot turn the recursion into procedures."""
    # The outermost brackets use no level of depth, unless the rule always recurses inside them.
    max_level = options.depth - all(
        is_bracketed(bodies[rule], call)
        and find_finishing_states(bodies[rule], bodies.keys() - {call.rule}).isdisjoint(
            {call.source, *brackets.entries[rule]}
        )
        for rule, call in list_back_calls(bodies)
    )
    try:
        dfas = determinize_rules(bodies, brackets, options.depth) if max_level >= 0 else []
    except (TooAmbiguousError, RecursionError):
        return None
    if len(dfas) < 2 or has_unusable_calls(dfas):
        return None
    procedures = [Procedure(max_level, always_deeper=True) for _ in dfas]
    stubs = [
        procedure.make_stub(len(dfa.ports)) for procedure, dfa in zip(procedures, dfas, strict=True)
    ]
    fragments = [_build_procedure_fragment(dfa, stubs, options.max_states) for dfa in dfas]
    for procedure, fragment in zip(procedures, merge_lexemes(fragments), strict=True):
        procedure.body = fragment
    if count_total_states(procedures[0].body) > options.max_states:
        raise make_state_limit_error(options.max_states)
    return procedures[0].body


def _build_procedure_fragment(
    procedure: ProcedureDfa[Subset], stubs: list[Fragment], max_states: int
) -> Fragment:
    """Encode `procedure` as a byte fragment; `stubs[n]` is the fragment that calls procedure n.

    An edge to a call state or a return state is redirected to that call or port.
    """
    dfa = minimize_dfa(procedure.build_dfa())
    lexeme, is_boundary = build_text_lexeme(
        dfa.replace_labels(np.ones(len(dfa))), Encoding.UTF8, False, max_states
    )
    byte_states = np.flatnonzero(is_boundary)
    addresses, labels = np.arange(len(lexeme)), np.zeros(len(lexeme), np.int32)
    labels[byte_states] = dfa.labels
    is_return = (labels > ACCEPT_LABEL) & (labels % 2 == 1)
    addresses[is_return] = encode_port(0) - (labels[is_return] - FIRST_RETURN_LABEL) // 2
    call_states = np.flatnonzero((dfa.labels > ACCEPT_LABEL) & (dfa.labels % 2 == 0))
    addresses[byte_states[call_states]] = np.arange(1, len(call_states) + 1) << CALL_SHIFT

    calls = []
    for state in call_states.tolist():
        stub = stubs[(dfa.labels[state] - FIRST_CALL_LABEL) // 2]
        exits = [NO_STATE] * len(stub.edges)
        for marker, _, target in dfa.list_edges(state):
            exits[(marker - FIRST_MARKER) // MARKER_STEP] = int(addresses[byte_states[target]])
        calls.append(FragmentCall(stub, tuple(exits)))

    lexeme_edges, edges = lexeme.edges.copy(), lexeme.edges.astype(np.int64)
    leaves_lexeme = labels[lexeme_edges[:, TARGET]] > ACCEPT_LABEL
    edges[:, TARGET], edges[leaves_lexeme, ACTION] = addresses[lexeme_edges[:, TARGET]], 0
    lexeme_edges[leaves_lexeme, TARGET:] = NO_STATE, 0
    lexeme = Lexeme(lexeme.edge_offsets, lexeme_edges)
    return Fragment(
        lexeme.edge_offsets,
        edges,
        lexeme.to_fragment(0, labels == ACCEPT_LABEL).states,
        lexeme,
        calls,
    )
