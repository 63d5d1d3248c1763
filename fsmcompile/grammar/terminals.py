"""The semantics of Lark's terminals: the `common` library, lazy repetitions and ignored text."""

from collections.abc import Mapping, Sequence

from fsmcompile.automata.nfa import FIRST_MARKER
from fsmcompile.regex.charset import make_ranges, merge_ranges
from fsmcompile.regex.combinators import Alternation, Repetition
from fsmcompile.regex.tree import (
    ANY,
    EMPTY,
    CharacterSet,
    Lookaround,
    Node,
    list_branches,
    list_items,
    list_nodes,
    make_alternation,
    make_concatenation,
    measure_length,
    replace_character_sets,
)

_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBER = f"(?:{_FLOAT}|{_INT})"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": _NUMBER}
# The regex of each terminal that `%import common` provides.
COMMON_TERMINALS = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{regex}" for name, regex in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}
_WHITESPACE = make_ranges("\t\r", " ")


def list_references(tree: Node) -> list[int]:
    """Return the symbols of the rules and terminals that `tree` refers to."""
    ranges = (
        span for node in list_nodes(tree) if isinstance(node, CharacterSet) for span in node.ranges
    )
    return [symbol for symbol, _ in ranges if symbol >= FIRST_MARKER]


def has_lookaround(tree: Node) -> bool:
    return any(isinstance(node, Lookaround) for node in list_nodes(tree))


def expand_references(tree: Node, bodies: Mapping[int, Node]) -> Node:
    """Return `tree` with each reference to a key of `bodies` replaced by its value."""

    def expand_set(characters: CharacterSet) -> Node:
        expansions = [bodies[low] for low, _ in characters.ranges if low in bodies]
        other_ranges = tuple(span for span in characters.ranges if span[0] not in bodies)
        return (
            make_alternation([*expansions, CharacterSet(other_ranges)])
            if expansions
            else characters
        )

    return replace_character_sets(tree, expand_set)


def rewrite_lazy_repeats(terminal: Node) -> Node:
    """Return `terminal` with each lazy repetition ending as soon as its continuation matches.

    For example, `".*?"` becomes `"((?!").)*"`, which cannot read past a quote.
    """
    return _rewrite_lazy_node(terminal, [])


def count_lazy_repeats(tree: Node) -> int:
    return sum(isinstance(node, Repetition) and node.is_lazy for node in list_nodes(tree))


def _rewrite_lazy_node(node: Node, continuation: list[Node]) -> Node:
    """Apply `rewrite_lazy_repeats` to `node`, a part of a terminal before `continuation`."""
    if not count_lazy_repeats(node):
        return node
    if isinstance(node, Alternation):
        return make_alternation(
            [_rewrite_lazy_node(branch, continuation) for branch in list_branches(node)]
        )
    if not isinstance(node, Repetition):
        items = list_items(node)
        return make_concatenation(
            _rewrite_lazy_node(part, items[index + 1 :] + continuation)
            if count_lazy_repeats(part)
            else part
            for index, part in enumerate(items)
        )
    # The continuation of the repeated item is any later copies, and then the outer continuation.
    later_copies: list[Node] = (
        []
        if node.max_count in (0, 1)
        else [Repetition(node.item, 0, node.max_count and node.max_count - 1)]
    )
    item = _rewrite_lazy_node(node.item, later_copies + continuation)
    if not node.is_lazy or not continuation:
        return Repetition(item, node.min_count, node.max_count)
    optional_count = None if node.max_count is None else node.max_count - node.min_count
    guard = Lookaround(make_concatenation(continuation), behind=False, negated=True)
    return make_concatenation(
        [
            Repetition(item, node.min_count, node.min_count),
            Repetition(make_concatenation([guard, item]), 0, optional_count),
        ]
    )


def build_ignored_text(terminals: Sequence[Node]) -> Node:
    """Return the tree of any number of the ignored `terminals`.

    A terminal that ends in an unbounded run of characters, such as a comment, must consume the
    whole run. Otherwise the next terminal could match inside it. A run of whitespace cannot contain
    a terminal, so it needs no lookahead.
    """
    branches = []
    for branch in (branch for terminal in terminals for branch in list_branches(terminal)):
        match list_items(branch)[-1:]:
            case [Repetition(CharacterSet(run) as characters, _, None)] if (
                merge_ranges([*run, *_WHITESPACE]) != _WHITESPACE
            ):
                branches.append(
                    make_concatenation([branch, Lookaround(characters, behind=False, negated=True)])
                )
            case _:
                branches.append(branch)
    return Repetition(make_alternation(branches), 0, None) if branches else EMPTY


def prepend_ignored_text(ignored: Node, terminal: Node) -> Node:
    """Return the tree of the `ignored` text followed by `terminal`."""
    if measure_length(terminal)[0] or not has_lookaround(ignored):
        return make_concatenation([ignored, terminal])
    # A comment may end only before a character that this terminal reads.
    return Repetition(
        make_concatenation([ignored, Lookaround(ANY, behind=False, negated=False), terminal]), 0, 1
    )
