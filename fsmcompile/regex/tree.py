"""The syntax tree of regexes and grammar rules.

A tree describes only a set of texts: it has no captures or flags. Nodes are immutable, may be
shared, and are compared by identity. The inner nodes are defined in `combinators.py`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from fsmcompile.regex.charset import ALL_CODE_POINTS, Ranges, merge_ranges
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition
from fsmcompile.work import charge_work

Result = TypeVar("Result")

# An alternation of this many words or more has their common prefixes factored out.
_MIN_FACTORED_WORDS = 16
_MAX_PREFIX_LENGTH = 8
_NODE_WORK = 1100


@dataclass(frozen=True, eq=False, slots=True)
class CharacterSet:
    """Matches one symbol in `ranges`."""

    ranges: Ranges


@dataclass(frozen=True, eq=False, slots=True)
class Lookaround:
    """Matches the empty text where `item` matches directly ahead, or directly `behind`.

    If `negated`, it matches where `item` does not.
    """

    item: "Node"
    behind: bool
    negated: bool


Node = CharacterSet | Concatenation["Node"] | Alternation["Node"] | Repetition["Node"] | Lookaround

EMPTY: Node = Concatenation(())
NOTHING = CharacterSet(())
ANY = CharacterSet(ALL_CODE_POINTS)
ANY_TEXT = Repetition(ANY, 0, None)
TEXT_START = Lookaround(ANY, behind=True, negated=True)
TEXT_END = Lookaround(ANY, behind=False, negated=True)


def make_concatenation(items: Iterable[Node]) -> Node:
    """Return the concatenation of `items`, with nested concatenations flattened."""
    flat: list[Node] = []
    for item in items:
        if isinstance(item, Concatenation):
            flat += item.items
        else:
            flat.append(item)
    return flat[0] if len(flat) == 1 else Concatenation(tuple(flat))


def make_word_tree(symbols: Iterable[int]) -> Node:
    """Return the tree that matches exactly `symbols`."""
    items = tuple(map(_make_symbol_node, symbols))
    return items[0] if len(items) == 1 else Concatenation(items)


@lru_cache(maxsize=4096)
def _make_symbol_node(symbol: int) -> CharacterSet:
    return CharacterSet(((symbol, symbol),))


def list_items(node: Node) -> list[Node]:
    """Return the operands of `node` if it is a concatenation, and `[node]` otherwise."""
    return list(node.items) if isinstance(node, Concatenation) else [node]


def list_branches(node: Node) -> list[Node]:
    """Return the operands of `node` and its nested alternations, or `[node]` if it is none."""
    branches: list[Node] = []
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, Alternation):
            stack += node.items
        else:
            branches.append(node)
    return branches


def make_alternation(items: Sequence[Node], max_prefix_length: int = _MAX_PREFIX_LENGTH) -> Node:
    """Return the alternation of `items`, with its character sets merged into one."""
    if len(items) == 1:
        return items[0]
    if len(items) >= _MIN_FACTORED_WORDS and max_prefix_length:
        items = _factor_prefixes(items, max_prefix_length - 1)
    branches: list[Node] = [item for item in items if not isinstance(item, CharacterSet)]
    ranges = merge_ranges(
        span for item in items if isinstance(item, CharacterSet) for span in item.ranges
    )
    if ranges or not branches:
        branches.append(CharacterSet(ranges))
    return branches[0] if len(branches) == 1 else Alternation(tuple(branches))


def _factor_prefixes(items: Sequence[Node], max_prefix_length: int) -> list[Node]:
    """Factor out common prefixes of the words in `items`, so that a search has smaller subsets."""
    others: list[Node] = []
    tails: dict[Ranges, list[Node]] = {}
    for item in items:
        match item:
            case Concatenation((CharacterSet(head), *tail)) if all(
                isinstance(part, CharacterSet) for part in tail
            ):
                tails.setdefault(head, []).append(make_concatenation(tail))
            case _:
                others.append(item)
    return others + [
        make_concatenation([CharacterSet(head), make_alternation(suffixes, max_prefix_length)])
        for head, suffixes in tails.items()
    ]


def _list_preorder(root: Node) -> list[tuple[Node, int]]:
    """Return each node with its child count, in preorder with the last child first."""
    order: list[tuple[Node, int]] = []
    stack = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, Concatenation | Alternation):
            stack += node.items
            order.append((node, len(node.items)))
        elif isinstance(node, Repetition):
            stack.append(node.item)
            order.append((node, 1))
        else:
            order.append((node, 0))
    charge_work(_NODE_WORK * len(order))
    return order


def list_nodes(root: Node) -> list[Node]:
    """Return every node of the tree `root`, except those inside lookarounds."""
    return [node for node, _ in _list_preorder(root)]


def fold_tree(root: Node, combine: Callable[[Node, list[Result]], Result]) -> Result:
    """Call `combine` on each node and its children's results, bottom-up and without recursion.

    A lookaround is a leaf. Returns the result of `root`.
    """
    results: list[Result] = []
    for node, arity in reversed(_list_preorder(root)):
        split = len(results) - arity
        results[split:] = [combine(node, results[split:])]
    return results[0]


def replace_character_sets(root: Node, replace: Callable[[CharacterSet], Node]) -> Node:
    """Return `root` with `replace` applied to each character set outside lookarounds."""

    def rebuild_node(node: Node, parts: list[Node]) -> Node:
        match node:
            case CharacterSet():
                return replace(node)
            case Concatenation():
                return make_concatenation(parts)
            case Alternation():
                return make_alternation(parts)
            case Repetition():
                return Repetition(parts[0], node.min_count, node.max_count, node.is_lazy)
            case Lookaround():
                return node

    return fold_tree(root, rebuild_node)


def measure_length(root: Node) -> tuple[int, bool]:
    """Return a lower bound on a match's length, and whether every match has exactly that length."""
    return fold_tree(root, _combine_lengths)


def get_fixed_length(root: Node) -> int | None:
    """Return the length that every match of `root` has, or None if it may vary."""
    min_length, is_fixed = measure_length(root)
    return min_length if is_fixed else None


def _combine_lengths(node: Node, parts: list[tuple[int, bool]]) -> tuple[int, bool]:
    match node:
        case CharacterSet():
            return 1, True
        case Lookaround():
            return 0, True
        case Concatenation():
            return sum(min_length for min_length, _ in parts), all(
                is_fixed for _, is_fixed in parts
            )
        case Alternation():
            min_length = min(parts)[0]
            return min_length, set(parts) == {(min_length, True)}
        case Repetition():
            min_length, is_fixed = parts[0]
            return min_length * node.min_count, is_fixed and node.min_count == node.max_count
