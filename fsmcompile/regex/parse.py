"""Parses a regex into a syntax tree.

Open groups are on an explicit stack, so parsing does not recurse. Flags are applied while the
source is read, and do not appear in the tree.
"""

import re
from dataclasses import dataclass, field

from fsmcompile.errors import BudgetError, UnsupportedError
from fsmcompile.regex.atoms import get_literal_ranges, parse_class, parse_escape
from fsmcompile.regex.charset import Ranges
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.dialect import Dialect, RegexMode
from fsmcompile.regex.scanner import REPEATS, SourceScanner
from fsmcompile.regex.tree import (
    TEXT_END,
    TEXT_START,
    CharacterSet,
    Lookaround,
    Node,
    get_fixed_length,
    make_alternation,
    make_concatenation,
)

# Each lookaround costs a pass over the automaton, and a short class can expand to many ranges.
MAX_LOOKAROUNDS = 1000
MAX_RANGES = 2_000_000

_COUNTS = {
    Dialect.PYTHON: re.compile(r"(?!\})([0-9]*)(?:,([0-9]*))?\}"),
    Dialect.ECMA: re.compile(r"([0-9]+)(?:,([0-9]*))?\}"),
}
_OPENER = re.compile(r"[:>]|<?[=!]")
_NAME = re.compile(r"P?<(?![0-9])[\w$]+>")
_FLAGS = re.compile(r"(?!\))([aimsux]*)(?:-([imsx]+))?([:)])")
_COMMENT = re.compile(r"\?#[^)]*\)")
_LINE_REMAINDER = re.compile(r".*")
_NOT_REGULAR = re.compile(r"(P=)|(\()|R|[+-]?[0-9]|&|P>")
_BACKREFERENCES = {
    Dialect.PYTHON: re.compile(r"(?![0-7]{3})[1-9]"),
    Dialect.ECMA: re.compile(r"[1-9]|k<"),
}
_TEXT_ANCHORS = {"A": TEXT_START, "Z": TEXT_END, "z": TEXT_END}


def parse_regex(source: str, dialect: Dialect, flags: str = "") -> Node:
    """Return the syntax tree of the regex `source`, with the flag letters in `flags` enabled."""
    return _RegexParser(source, RegexMode(dialect, frozenset(flags))).parse_source()


@dataclass
class _OpenGroup:
    """A group whose `)` has not been read.

    Attributes:
        kind: the text after `(?` for a lookaround or an atomic group, and ":" otherwise.
        branches: the completed alternatives.
        items: the items of the current alternative.
        is_repeatable: whether a quantifier may follow the last item.
    """

    start: int
    mode: RegexMode
    kind: str = ":"
    branches: list[Node] = field(default_factory=list)
    items: list[Node] = field(default_factory=list)
    is_repeatable: bool = False

    def add_item(self, item: Node, *, repeatable: bool = True) -> None:
        self.items.append(item)
        self.is_repeatable = repeatable

    def end_branch(self) -> None:
        self.branches.append(make_concatenation(self.items))
        self.items, self.is_repeatable = [], False


class _RegexParser(SourceScanner):
    def __init__(self, source: str, mode: RegexMode) -> None:
        super().__init__(source)
        self._groups = [_OpenGroup(0, mode)]
        self._lookaround_count = self._range_count = 0

    def parse_source(self) -> Node:
        while char := self.read_char():
            self._parse_element(char, self._groups[-1], self.position - 1)
        if len(self._groups) > 1:
            raise self.make_error("this group is never closed", self._groups[-1].start)
        return self._close_group()

    def _parse_element(self, char: str, group: _OpenGroup, start: int) -> None:
        """Add to `group` the element that begins with `char`, which was read at `start`."""
        mode = group.mode
        if char == "[":
            group.add_item(self._make_character_set(parse_class(self, mode), start))
        elif char == "\\":
            self._parse_escape(group, start)
        elif char in REPEATS:
            self._parse_repetition(group, *REPEATS[char], start)
        elif char == "{" and (counts := self.consume_match(_COUNTS[mode.dialect])):
            self._parse_repetition(group, *self.convert_bounds(counts[1], counts[2], start), start)
        elif char == "(":
            self._open_group(group, start)
        elif char == ")":
            if len(self._groups) == 1:
                raise self.make_error("this parenthesis closes no group", start)
            node = self._close_group()
            self._groups[-1].add_item(node)
        elif char == "|":
            group.end_branch()
        elif char == ".":
            group.add_item(mode.get_dot_node())
        elif char in "^$":
            group.add_item(
                mode.get_caret_node() if char == "^" else mode.get_dollar_node(),
                repeatable=mode.is_ecma,
            )
        elif "x" not in mode.flags or char not in "# \t\n\r\v\f":
            group.add_item(CharacterSet(get_literal_ranges(ord(char), mode)))
        elif char == "#":
            self.consume_match(_LINE_REMAINDER)

    def _parse_escape(self, group: _OpenGroup, start: int) -> None:
        mode, letter = group.mode, self.peek_char()
        if letter in _TEXT_ANCHORS:
            group.add_item(_TEXT_ANCHORS[self.read_char()], repeatable=False)
        elif letter in ("b", "B"):
            group.add_item(
                mode.build_word_boundary(negated=self.read_char() == "B"), repeatable=False
            )
        elif self.consume_match(_BACKREFERENCES[mode.dialect]):
            raise self.make_error(
                "a backreference is not supported, since it is not regular", start, UnsupportedError
            )
        else:
            escaped = parse_escape(self, mode)
            group.add_item(
                self._make_character_set(
                    get_literal_ranges(escaped, mode) if isinstance(escaped, int) else escaped,
                    start,
                )
            )

    def _parse_repetition(
        self, group: _OpenGroup, min_count: int, max_count: int | None, start: int
    ) -> None:
        """Apply the quantifier at `start` to the last item of `group`."""
        if not group.is_repeatable:
            raise self.make_error("there is nothing here to repeat", start)
        item = group.items.pop()
        is_lazy = self.consume_text("?")
        if not is_lazy and self.consume_text("+"):
            group.add_item(
                self._make_possessive(item, min_count, max_count, start), repeatable=False
            )
        else:
            group.add_item(Repetition(item, min_count, max_count, is_lazy), repeatable=False)

    def _make_possessive(
        self, item: Node, min_count: int, max_count: int | None, start: int
    ) -> Node:
        """Return a repetition that ends before `max_count` only where `item` does not match."""
        if min_count == max_count and get_fixed_length(item) is not None:
            return Repetition(item, min_count, max_count)
        if not isinstance(item, CharacterSet):
            cause = "a possessive repeat is supported only on a single character or class"
            raise self.make_error(cause, start, UnsupportedError)
        maximal_run = make_concatenation(
            [Repetition(item, min_count, max_count), self._make_lookaround(item, "!", start)]
        )
        return (
            maximal_run
            if max_count is None
            else make_alternation([maximal_run, Repetition(item, max_count, max_count)])
        )

    def _open_group(self, outer: _OpenGroup, start: int) -> None:
        """Parse the group prefix, flags or comment after the `(` at `start`."""
        if self.consume_match(_COMMENT):
            return
        group = _OpenGroup(start, outer.mode)
        if self.consume_text("?") and not self.consume_match(_NAME):
            if opener := self.consume_match(_OPENER):
                group.kind = opener[0]
            elif flags := self.consume_match(_FLAGS):
                group.mode = outer.mode.apply_flags(flags[1], flags[2] or "")
                if flags[3] == ")":
                    outer.mode, outer.is_repeatable = group.mode, False
                    return
            elif construct := self.consume_match(_NOT_REGULAR):
                feature = (
                    "a backreference"
                    if construct[1]
                    else "a conditional"
                    if construct[2]
                    else "recursion"
                )
                raise self.make_error(f"{feature} is not supported", start, UnsupportedError)
            else:
                raise self.make_error("unknown kind of group", start)
        self.check_nesting(len(self._groups), start)
        self._groups.append(group)

    def _close_group(self) -> Node:
        """Pop the innermost open group, and return its tree."""
        group = self._groups.pop()
        group.end_branch()
        node = make_alternation(group.branches)
        if group.kind == ">" and get_fixed_length(node) is None:
            cause = "an atomic group is supported only if its matches all have one length"
            raise self.make_error(cause, group.start, UnsupportedError)
        return (
            self._make_lookaround(node, group.kind, group.start) if group.kind[-1] in "=!" else node
        )

    def _make_lookaround(self, item: Node, kind: str, start: int) -> Lookaround:
        self._lookaround_count += 1
        if self._lookaround_count > MAX_LOOKAROUNDS:
            raise self.make_error(
                f"the regex has more than {MAX_LOOKAROUNDS:,} lookarounds", start, BudgetError
            )
        return Lookaround(item, behind=kind[0] == "<", negated=kind[-1] == "!")

    def _make_character_set(self, ranges: Ranges, start: int) -> CharacterSet:
        self._range_count += len(ranges)
        if self._range_count > MAX_RANGES:
            raise self.make_error(
                f"the character classes contain more than {MAX_RANGES:,} ranges", start, BudgetError
            )
        return CharacterSet(ranges)
