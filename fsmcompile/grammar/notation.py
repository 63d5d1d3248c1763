"""The parsing that all grammar notations share: rules, alternatives, groups and repetitions.

Each rule is identified by a marker symbol, and a reference to the rule reads that symbol.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fsmcompile.automata.nfa import FIRST_MARKER, MARKER_STEP
from fsmcompile.errors import BudgetError, CompileError, UnsupportedError
from fsmcompile.grammar.tokens import TokenSetBuilder, TokenSetMember
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.dialect import Dialect
from fsmcompile.regex.parse import MAX_RANGES
from fsmcompile.regex.pattern import parse_embedded_regex
from fsmcompile.regex.scanner import REPEATS, SourceScanner
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.regex.tree import (
    CharacterSet,
    Node,
    list_nodes,
    make_alternation,
    make_concatenation,
    make_word_tree,
)
from fsmruntime.metadata import Narrowing

ROOT = FIRST_MARKER

# XGrammar writes a missing maximum as -1.
_COUNTS = re.compile(r"\{\s*+(?!\})([0-9]*+)\s*+(?:,\s*+(?:-1|(?=[0-9}]))([0-9]*)\s*)?\}")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONTROLS = dict(zip("0abtnvfre", "\0\a\b\t\n\v\f\r\x1b", strict=True))
_PLAIN = re.compile(r"""[^"'\\]+""")
_TOKEN = re.compile(r"(!?)(?:<\[(\^?)([^]<>]*+)\]>|(<[^<>\n]++>))")
_IDS = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_ATTRIBUTE = re.compile(r'\s*+(\w++)\s*+(?:=\s*+(?:"(?:\\.|[^"\\])*+"|[^],]*+)\s*+)?(?:,|(?=\]))')


@dataclass(frozen=True)
class GrammarRule:
    """A rule's name and right-hand side. The body has references or lookarounds, never both."""

    name: str
    body: Node


def make_reference(symbol: int) -> CharacterSet:
    """Return the tree of a reference to the rule `symbol`."""
    return CharacterSet(((symbol, symbol),))


class GrammarParser(SourceScanner, ABC):
    """Parses a grammar into `rules`. A subclass defines its items, and where a rule ends."""

    def __init__(self, source: str, tokens: TokenResolver) -> None:
        super().__init__(source)
        self.narrowings: list[Narrowing] = []
        self._tokens, self._token_sets = tokens, TokenSetBuilder(tokens)
        self._negations: dict[Node, Sequence[TokenSetMember]] = {}
        self.rules: dict[int, GrammarRule] = {}
        self.symbols: dict[Hashable, int] = {}
        self._first_uses: dict[str, int] = {}
        self._range_count = 0

    @abstractmethod
    def parse_rules(self) -> dict[int, GrammarRule]:
        """Parse the source, and return its rules by symbol. The start rule is ROOT."""

    @abstractmethod
    def skip_to_item(self, depth: int) -> bool:
        """Skip whitespace and comments. Return False if the rule or the group ends there."""

    @abstractmethod
    def parse_item(self, depth: int) -> Node:
        """Parse a literal, a reference or a group that is nested in `depth` groups."""

    def make_error(
        self, cause: str, position: int, error_type: type[CompileError] = CompileError
    ) -> CompileError:
        line = self.source.count("\n", 0, position) + 1
        return error_type(cause, line=line, column=position - self.source.rfind("\n", 0, position))

    def make_unsupported_error(
        self, feature: str, position: int, remedy: str | None = None
    ) -> CompileError:
        error = self.make_error(f"{feature} is not supported", position, UnsupportedError)
        return error.replace(remedy=remedy)

    @contextmanager
    def locate_errors(self, start: int) -> Iterator[None]:
        """Relocate each `CompileError` of the block, counting its column from `start`."""
        try:
            yield
        except CompileError as error:
            located = self.make_error(error.cause, start + (error.column or 1) - 1, type(error))
            raise located.replace(remedy=error.remedy) from None

    def intern_symbol(self, key: Hashable) -> int:
        """Return the symbol of the rule with the name or other `key`. The first symbol is ROOT."""
        return self.symbols.setdefault(key, FIRST_MARKER + MARKER_STEP * len(self.symbols))

    def record_use(self, name: str, start: int) -> int:
        """Record a reference to `name` at `start` for `check_uses`, and return its symbol."""
        self._first_uses.setdefault(name, start)
        return self.intern_symbol(name)

    def define_rule(self, name: str, start: int, body: Node) -> None:
        if self._negations:
            detail = "a negated token reads only text, and a run of them never shows that token"
            self.narrowings.append(Narrowing("marker", name, detail))
            self._negations.clear()
        if (symbol := self.intern_symbol(name)) in self.rules:
            raise self.make_error(f"the rule {name!r} is defined twice", start)
        self.rules[symbol] = GrammarRule(name, body)

    def define_anonymous_rule(self, body: Node) -> Node:
        """Define a rule for `body`, and return a reference. Its lookarounds see only its text."""
        self.rules[self.intern_symbol(body)] = GrammarRule("", body)
        return make_reference(self.intern_symbol(body))

    def check_uses(self) -> None:
        """Raise `CompileError` at the first reference to a rule that is not defined."""
        for name, position in self._first_uses.items():
            if self.symbols[name] not in self.rules:
                raise self.make_error(f"the rule {name!r} is not defined", position)

    def parse_attributes(self) -> None:
        """Parse the optional `[...]` after a rule's name. Captures are accepted and ignored."""
        start = self.position
        if self.consume_text("["):
            while attribute := self.consume_match(_ATTRIBUTE):
                if attribute[1] not in ("capture", "stop_capture"):
                    raise self.make_unsupported_error(
                        f"the attribute {attribute[1]}", attribute.start(1)
                    )
            if not self.consume_text("]"):
                raise self.make_error("these attributes are malformed", start)

    def parse_alternatives(self, depth: int) -> Node:
        branches: list[list[Node]] = [[]]
        while self.skip_to_item(depth):
            start, items = self.position, branches[-1]
            if self.consume_text("|"):
                branches.append([])
            elif bounds := self.parse_bounds():
                if not items:
                    raise self.make_error("there is nothing here to repeat", start)
                items[-1] = self._make_repetition(items[-1], *bounds)
            else:
                items.append(self.parse_item(depth))
        return make_alternation([make_concatenation(branch) for branch in branches])

    def _make_repetition(self, item: Node, min_count: int, max_count: int | None) -> Node:
        is_run = item in self._negations and min_count <= 1 and max_count is None
        if is_run and (
            text := self._token_sets.build_excluding_text(self._negations[item], min_count)
        ):
            return self.define_anonymous_rule(text)
        return Repetition(item, min_count, max_count)

    def parse_bounds(self) -> tuple[int, int | None] | None:
        """Parse a quantifier if one comes next, and return its minimum and maximum count."""
        if self.peek_char() in REPEATS:
            return REPEATS[self.read_char()]
        counts = self.consume_match(_COUNTS)
        return self.convert_bounds(counts[1], counts[2], counts.start()) if counts else None

    def parse_group(self, depth: int, start: int, terminator: str) -> Node:
        """Parse the group that opens at `start`, up to and including `terminator`."""
        self.check_nesting(depth + 1, start)
        node = self.parse_alternatives(depth + 1)
        if not self.consume_text(terminator):
            raise self.make_error("this group is never closed", start)
        return node

    def parse_string(self, start: int) -> str:
        """Parse the string whose opening quote, at `start`, has been consumed."""
        pieces = []
        while not self.consume_text(self.source[start]):
            plain = self.consume_match(_PLAIN)
            pieces.append(plain[0] if plain else self.parse_character("string", start))
        return "".join(pieces)

    def parse_character(self, construct: str, start: int) -> str:
        """Parse one character or escape of the string or class that opens at `start`.

        `construct` is "string" or "class", for error messages.
        """
        position = self.position
        is_escaped = self.consume_text("\\")
        char = self.read_char()
        if not char:
            raise self.make_error(f"this {construct} is never closed", start)
        if not is_escaped or not char.isalnum():
            return char
        if char in _HEX_DIGITS:
            return chr(self.join_surrogate_pair(self.read_code_point(_HEX_DIGITS[char], position)))
        if char not in _CONTROLS:
            raise self.make_error(f"unknown escape \\{char}", position)
        return _CONTROLS[char]

    def build_literal_tree(self, text: str, start: int) -> Node:
        """Return the tree of the string `text`, in which a special token's name is that token."""
        with self.locate_errors(start):
            return make_word_tree(self._tokens.resolve_literal(text))

    def parse_token(self) -> Node | None:
        """Parse a token terminal if one comes next, and return its tree."""
        if not (terminal := self.consume_match(_TOKEN)):
            return None
        is_any = terminal[3] == "*"
        members = (
            [terminal[4]]
            if terminal[4]
            else []
            if is_any
            else self.parse_token_ids(terminal[3], terminal.start())
        )
        return self.build_token_set(
            members, bool(terminal[1]) ^ bool(terminal[2]) ^ is_any, terminal.start()
        )

    def parse_token_ids(self, text: str, start: int) -> list[TokenSetMember]:
        """Return the token ids and id ranges in `text`, a list such as `1, 5-9`."""
        members: list[TokenSetMember] = []
        for part in text.split(","):
            if not (ids := _IDS.fullmatch(part)):
                raise self.make_error(
                    f"expected the ids of tokens, such as `1, 5-9`, not {part!r}", start
                )
            members.append((int(ids[1]), int(ids[2])) if ids[2] else int(ids[1]))
        return members

    def build_token_set(self, members: Sequence[TokenSetMember], negated: bool, start: int) -> Node:
        """Return the tree of one token in `members`, or of one outside them if `negated`."""
        with self.locate_errors(start):
            if not negated:
                return self._token_sets.build_set(members)
            tree = self._token_sets.build_complement(members)
        self._negations[tree] = members
        return self._charge_ranges(tree, start)

    def is_negation(self, node: Node) -> bool:
        return node in self._negations

    def build_regex_tree(self, source: str, dialect: Dialect, flags: str, start: int) -> Node:
        """Return the tree of the regex `source`, which begins at `start` in the grammar."""
        with self.locate_errors(start):
            tree = parse_embedded_regex(source, dialect, flags)
        return self._charge_ranges(tree, start)

    def _charge_ranges(self, tree: Node, start: int) -> Node:
        """Count the character ranges of `tree` against MAX_RANGES, and return `tree`."""
        self._range_count += sum(
            len(node.ranges) for node in list_nodes(tree) if isinstance(node, CharacterSet)
        )
        if self._range_count > MAX_RANGES:
            raise self.make_error(
                f"the character classes contain more than {MAX_RANGES:,} ranges", start, BudgetError
            )
        return tree
