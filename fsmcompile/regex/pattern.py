"""Compiles a regex to its minimal DFA.

Two rewrites of the syntax tree come first, and neither changes the language. Anchors at the ends of
the regex are removed, and a long counted repetition is replaced by a bound on the total length.
"""

from dataclasses import dataclass

from fsmcompile.automata.dfa import Dfa
from fsmcompile.errors import UnsupportedError
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.dialect import END_ANCHORS, START_ANCHORS, Dialect
from fsmcompile.regex.lookaround import compile_tree
from fsmcompile.regex.parse import parse_regex
from fsmcompile.regex.tree import (
    ANY_TEXT,
    TEXT_END,
    TEXT_START,
    Lookaround,
    Node,
    get_fixed_length,
    list_branches,
    list_items,
    list_nodes,
    make_alternation,
    make_concatenation,
    measure_length,
)
from fsmcompile.work import cache_with_work

# A repetition with fewer optional copies than this is unrolled.
_MIN_LIFTED_COPIES = 16
_FRONT, _BACK = 0, -1


@dataclass(frozen=True)
class Pattern:
    """The texts that `dfa` accepts and that have at most `max_length` code points."""

    dfa: Dfa
    max_length: int | None


@cache_with_work(maxsize=1024)
def compile_pattern(source: str, dialect: Dialect, max_states: int) -> Pattern:
    """Return the minimal DFA, with labels 0 and 1, and the length bound of the regex `source`.

    Raises:
        CompileError: the regex is malformed.
        UnsupportedError: it is not regular, or depends on the order of backtracking.
        BudgetError: it is too long, is nested too deeply, or needs more than `max_states` states.
    """
    is_search = dialect is Dialect.ECMA
    anchored, unanchored = _split_by_anchor(parse_regex(source, dialect), _FRONT, is_search)
    if unanchored:
        anchored.append(make_concatenation([ANY_TEXT, make_alternation(unanchored)]))
    full_branches, prefix_branches = _split_by_anchor(make_alternation(anchored), _BACK, is_search)
    if prefix_branches:
        return Pattern(
            compile_tree(
                make_alternation(full_branches), max_states, make_alternation(prefix_branches)
            ),
            None,
        )
    tree, lookahead_bound = _lift_lookahead(make_alternation(full_branches))
    tree, repetition_bound = _lift_bound(tree)
    max_length = min(
        (bound for bound in (lookahead_bound, repetition_bound) if bound is not None), default=None
    )
    return Pattern(compile_tree(tree, max_states), max_length)


def parse_embedded_regex(source: str, dialect: Dialect, flags: str) -> Node:
    """Return the tree of a regex that matches part of a text, without its outer anchors."""
    tree = parse_regex(source, dialect, flags)
    for side in (_FRONT, _BACK):
        tree = make_alternation(_split_by_anchor(tree, side, is_search=False)[0])
    if any(isinstance(node, Lookaround) for node in list_nodes(tree)):
        raise UnsupportedError(
            "a lookaround, \\b or inner anchor is not supported in a grammar, "
            "since it can depend on the text outside its regex"
        )
    return tree


def _split_by_anchor(node: Node, side: int, is_search: bool) -> tuple[list[Node], list[Node]]:
    """Return the alternatives of `node` that are anchored at `side` of the text, and the others.

    Without `is_search`, all are anchored. Anchored alternatives are returned without the anchor.
    The others lose the optional copies of a repetition on that side, since the text that a search
    skips subsumes them.
    """
    anchored: list[Node] = []
    unanchored: list[Node] = []
    anchor, anchors = (TEXT_START, START_ANCHORS) if side == _FRONT else (TEXT_END, END_ANCHORS)
    direction = -1 if side == _FRONT else 1  # puts the item at `side` last
    for branch in list_branches(node):
        items = list_items(branch)[::direction]
        is_anchored = not is_search
        while items:
            last = items[-1]
            if last is anchor or (is_anchored and last in anchors):
                is_anchored = True
            elif is_anchored or not isinstance(last, Repetition):
                break
            elif last.min_count:
                items[-1] = Repetition(last.item, last.min_count, last.min_count)
                break
            items.pop()
        (anchored if is_anchored else unanchored).append(make_concatenation(items[::direction]))
    return anchored, unanchored


def _lift_bound(tree: Node) -> tuple[Node, int | None]:
    """Replace the maximum count of a long repetition by a maximum length of the whole text.

    This applies if the repetition alone determines the length. Returns the new tree and the maximum
    length, or `tree` and None.
    """
    items = list_items(tree)
    long_repetitions = [
        (index, item, item.max_count)
        for index, item in enumerate(items)
        if isinstance(item, Repetition)
        and item.max_count
        and item.max_count - item.min_count >= _MIN_LIFTED_COPIES
    ]
    if len(long_repetitions) != 1:
        return tree, None
    index, repetition, max_count = long_repetitions[0]
    item_length, other_length = (
        get_fixed_length(repetition.item),
        get_fixed_length(make_concatenation(items[:index] + items[index + 1 :])),
    )
    if not item_length or other_length is None:
        return tree, None
    items[index] = Repetition(repetition.item, repetition.min_count, None)
    return make_concatenation(items), other_length + item_length * max_count


def _lift_lookahead(tree: Node) -> tuple[Node, int | None]:
    """Apply `_lift_bound` to a leading lookahead that bounds the length, as `(?=.{1,255}$)` does.

    Every repetition that cannot exceed its maximum count within that length loses its maximum too.
    """
    items = list_items(tree)
    for index, lookaround in enumerate(items):
        if not isinstance(lookaround, Lookaround):
            break
        lookahead_items = list_items(lookaround.item)
        if lookaround.behind or lookaround.negated or lookahead_items[-1:] != [TEXT_END]:
            continue
        body, max_length = _lift_bound(make_concatenation(lookahead_items[:-1]))
        if max_length is not None:
            items[index] = Lookaround(
                make_concatenation([body, TEXT_END]), behind=False, negated=False
            )
            return make_concatenation(
                _remove_redundant_bound(item, max_length) for item in items
            ), max_length
    return tree, None


def _remove_redundant_bound(item: Node, max_length: int) -> Node:
    """Return `item` without its maximum count if `max_length` already implies that count."""
    if (
        isinstance(item, Repetition)
        and item.max_count
        and (item.max_count + 1) * measure_length(item.item)[0] > max_length
    ):
        return Repetition(item.item, item.min_count, None)
    return item
