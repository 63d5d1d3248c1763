"""The *skeleton* of an expression: a minimal DFA that reads one marker for each embedded part."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.limits import make_state_limit_error
from fsmcompile.automata.nfa import FIRST_MARKER, MARKER_STEP
from fsmcompile.automata.product import intersect_dfas
from fsmcompile.automata.words import Word
from fsmcompile.composition.expression import BoundedDfa, EmbeddedFragment, Expression
from fsmcompile.fragments.fragment import ACCEPTING, Fragment
from fsmcompile.grammar.calls import inline_calls, list_calls
from fsmcompile.regex import tree
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition
from fsmcompile.regex.lookaround import compile_tree


class Skeleton(NamedTuple):
    dfa: Dfa
    parts: dict[int, EmbeddedFragment]  # by marker; each marker represents at least one byte


def build_skeleton(
    expression: Expression,
    ambiguous: Container[EmbeddedFragment],
    stop_words: Mapping[Word, Word],
    max_states: int,
) -> Skeleton:
    """Return the skeleton of `expression`. The `ambiguous` parts are inlined in regular form.

    A word that ends with a key of `stop_words` may instead end with its value, a named token.
    """
    if _measure_expression(expression, {}) > max_states:
        raise make_state_limit_error(max_states)
    markers: dict[Dfa | EmbeddedFragment, int] = {}

    def make_marker_node(leaf: Dfa | EmbeddedFragment) -> tree.Node:
        marker = markers.setdefault(leaf, FIRST_MARKER + MARKER_STEP * len(markers))
        return tree.CharacterSet(((marker, marker),))

    def convert_to_tree(operand: Expression) -> tree.Node:
        match operand:
            case tuple():
                variants = [
                    operand[: -len(suffix)] + stop_words[suffix]
                    for suffix in stop_words
                    if operand[-len(suffix) :] == suffix
                ]
                return tree.make_alternation(
                    [tree.make_word_tree(word) for word in (operand, *variants)]
                )
            case Concatenation(items):
                return tree.make_concatenation(map(convert_to_tree, items))
            case Alternation(items):
                return tree.make_alternation([convert_to_tree(item) for item in items])
            case Repetition(item, min_count, max_count):
                return Repetition(convert_to_tree(item), min_count, max_count)
            case BoundedDfa(dfa, max_length):
                length_dfa = compile_tree(Repetition(tree.ANY, 0, max_length), max_states)
                return make_marker_node(intersect_dfas(dfa, length_dfa, max_states))
            case EmbeddedFragment(regular_form=BoundedDfa() as regular) if operand in ambiguous:
                return convert_to_tree(regular)
            case EmbeddedFragment(fragment) if _is_nullable(fragment):
                return Repetition(make_marker_node(operand), 0, 1)
        return make_marker_node(operand)

    marker_dfa = compile_tree(convert_to_tree(expression), max_states)
    regular = {marker: leaf for leaf, marker in markers.items() if isinstance(leaf, Dfa)}
    regular_calls = [call for call in list_calls(marker_dfa) if call.rule in regular]
    return Skeleton(
        inline_calls(marker_dfa, regular_calls, regular, max_states),
        {marker: leaf for leaf, marker in markers.items() if isinstance(leaf, EmbeddedFragment)},
    )


def _measure_expression(expression: Expression, sizes: dict[Expression, int]) -> int:
    """Return the number of symbols and parts in `expression`, counting every occurrence.

    `sizes` memoizes the results of shared subexpressions.
    """
    match expression:
        case tuple():
            return len(expression) + 1
        case Concatenation(items) | Alternation(items):
            if expression not in sizes:
                sizes[expression] = sum(_measure_expression(item, sizes) for item in items)
            return sizes[expression]
        case Repetition(item):
            return _measure_expression(item, sizes)
    return 1


def _is_nullable(fragment: Fragment) -> bool:
    return fragment.start < len(fragment.states) and bool(
        fragment.states[fragment.start, ACCEPTING]
    )
