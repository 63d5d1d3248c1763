"""Parses Lark's notation, with the extensions of llguidance and XGrammar that can be enforced.

A terminal or an `%ignore` directive may come after its use. So in a rule, each literal and each
terminal is first parsed as a reference. After parsing, the reference is replaced by the ignored
text and the terminal's tree. Syntax that only affects Lark's parse tree is skipped.
"""

import re

from fsmcompile.automata.graph import list_postorder
from fsmcompile.errors import BudgetError
from fsmcompile.grammar import terminals
from fsmcompile.grammar.notation import ROOT, GrammarParser, GrammarRule, make_reference
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.dialect import Dialect
from fsmcompile.regex.scanner import MAX_SOURCE_LENGTH
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.regex.tree import CharacterSet, Node, list_nodes, make_concatenation
from fsmcompile.regex.unicode import expand_cases

_COMMENT = r"(?:#|//)[^\n]*+"
_NAME = re.compile(r"[A-Za-z_]\w*+(?:-\w++)*+", re.ASCII)
_SPACE = re.compile(rf"(?:\s|{_COMMENT})*+")
_INLINE_SPACE = re.compile(rf"(?:[^\S\n]|\\[^\S\n]*+\n|{_COMMENT})*+")
_NEXT_ALTERNATIVE = re.compile(rf"{_SPACE.pattern}(?=\|)")
_ALIAS = re.compile(rf"->[ \t]*+{_NAME.pattern}{_INLINE_SPACE.pattern}(?=[|)\]\n]|\Z)")
_HEAD = re.compile(rf"[?!]{{0,2}}({_NAME.pattern})")
_COLON = re.compile(r"[ \t]*+(?:\.[+-]?[0-9]++[ \t]*+)?:(?![:=])")
_DIRECTIVE = re.compile(r"%(\w+)[ \t]*")
_COMMON = re.compile(r"common(?:\.(\w++)(?:[ \t]*+->[ \t]*+(\w++))?|[ \t]*+\(([\w\s,]*+)\))")
_TILDE = re.compile(r"~[ \t]*+([0-9]++)(?:[ \t]*+\.\.[ \t]*+([0-9]++))?")
_RANGE = re.compile(r"""[ \t]*+\.\.[ \t]*+(["'])""")
_REGEX = re.compile(r"/((?:\\.|[^/\\])++)/([imslux]*+)", re.DOTALL)
_IGNORE_CASE = re.compile(r"i(?!\w)")
_FIRST_LINE = re.compile(
    rf"{_SPACE.pattern}(?:%|{_HEAD.pattern}(?:\[[^\n]*?\]|\{{[\w ,]*+\}})?{_COLON.pattern})"
)
_UNSUPPORTED = {
    "&": "an intersection of terminals (&)",
    "~": "a complement of a terminal (~)",
    "@": "a reference to another grammar (@)",
    "{": "a template",
}
# A terminal with more nodes than this is compiled once, and called.
_MAX_INLINED_NODES = 200
# Each lazy repetition becomes a lookahead over the remainder of its terminal.
_MAX_LAZY_REPEATS = 20
_MAX_EXPANDED_NODES = 3 * MAX_SOURCE_LENGTH


def is_lark(source: str) -> bool:
    """Return whether `source` starts, after any comments, with `name:` or a `%` directive."""
    return bool(_FIRST_LINE.match(source))


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class LarkParser(GrammarParser):
    """The parser for Lark."""

    def __init__(self, source: str, tokens: TokenResolver) -> None:
        super().__init__(source, tokens)
        self.intern_symbol(ROOT)
        self._in_terminal = False
        self._expanded_node_count = 0
        self._terminals: dict[int, int] = {}  # the source position of each, by symbol
        self._ignored: list[int] = []

    def parse_rules(self) -> dict[int, GrammarRule]:
        while self.consume_match(_SPACE) and self.peek_char():
            if directive := self.consume_match(_DIRECTIVE):
                self._parse_directive(directive[1], directive.start())
            else:
                self._parse_definition()
            self.consume_match(_INLINE_SPACE)
            if self.peek_char() not in ("", "\n"):
                raise self.make_error(f"unexpected {self.peek_char()!r}", self.position)
        self.check_uses()
        start = self.symbols.get("start") or self.symbols.get("root")
        if start is None:
            raise self.make_error("the grammar has no rule named 'start'", 0)
        return self._expand_terminals(start)

    def _parse_definition(self) -> None:
        start = self.position
        if head := self.consume_match(_HEAD):
            if self.peek_char() == "{":
                raise self.make_unsupported_error("a template", start)
            self.parse_attributes()
        if not head or not self.consume_match(_COLON):
            raise self.make_error("expected `name:`", start)
        self._in_terminal = _is_terminal(head[1])
        self.define_rule(head[1], start, self.parse_alternatives(0))
        if self._in_terminal:
            self._terminals[self.intern_symbol(head[1])] = start

    def _parse_directive(self, name: str, start: int) -> None:
        if name == "ignore":
            self._in_terminal = True
            self._ignored.append(self._define_unnamed_terminal(self.parse_alternatives(0), start))
        elif name != "import":
            raise self.make_unsupported_error(f"%{name}", start)
        elif common := self.consume_match(_COMMON):
            for imported in (common[1] or common[3]).replace(",", " ").split():
                if imported not in terminals.COMMON_TERMINALS:
                    raise self.make_error(f"common has no terminal {imported!r}", start)
                tree = self.build_regex_tree(
                    terminals.COMMON_TERMINALS[imported], Dialect.PYTHON, "", start
                )
                self.define_rule(common[2] or imported, start, tree)
                self._terminals[self.intern_symbol(common[2] or imported)] = start
        else:
            remedy = "no file is read, so copy its definitions into the grammar"
            raise self.make_unsupported_error("an %import from anywhere but common", start, remedy)

    def _define_unnamed_terminal(self, body: Node, start: int) -> int:
        """Define the terminal at `start`, and return its symbol. Equal sources share a symbol."""
        symbol = self.intern_symbol((self.source[start : self.position],))
        self.rules[symbol], self._terminals[symbol] = GrammarRule("", body), start
        return symbol

    def skip_to_item(self, depth: int) -> bool:
        space = _SPACE if depth else _INLINE_SPACE
        self.consume_match(space)
        if self.consume_match(_ALIAS):
            self.consume_match(space)
        self.consume_match(_NEXT_ALTERNATIVE)
        return self.peek_char() not in ("", ")", "]", "\n")

    def parse_bounds(self) -> tuple[int, int | None] | None:
        counts = self.consume_match(_TILDE)
        return (
            self.convert_bounds(counts[1], counts[2], counts.start())
            if counts
            else super().parse_bounds()
        )

    def parse_item(self, depth: int) -> Node:
        start = self.position
        if name := self.consume_match(_NAME):
            if self._in_terminal and not _is_terminal(name[0]):
                raise self.make_error(f"a terminal cannot refer to the rule {name[0]!r}", start)
            return make_reference(self.record_use(name[0], start))
        if self.consume_text("("):
            return self.parse_group(depth, start, ")")
        if self.consume_text("["):
            return Repetition(self.parse_group(depth, start, "]"), 0, 1)
        literal = self.parse_token() or self._parse_literal(start)
        if self.is_negation(literal):  # It also matches ignored text.
            if self._in_terminal:
                raise self.make_unsupported_error(
                    "a negated token in a terminal", start, "use a rule"
                )
            return literal
        return (
            literal
            if self._in_terminal
            else make_reference(self._define_unnamed_terminal(literal, start))
        )

    def _parse_literal(self, start: int) -> Node:
        if regex := self.consume_match(_REGEX):
            if "l" in regex[2]:
                raise self.make_unsupported_error("the flag l, which depends on the locale,", start)
            return self.build_regex_tree(regex[1], Dialect.PYTHON, regex[2], start + 1)
        if directive := self.consume_match(_DIRECTIVE):
            raise self.make_unsupported_error(f"%{directive[1]}", start)
        match self.read_char():
            case '"' | "'":
                return self._parse_string_literal(start)
            case "/":
                raise self.make_error("this regex is never closed", start)
            case char if char in _UNSUPPORTED:
                raise self.make_unsupported_error(_UNSUPPORTED[char], start)
            case char:
                raise self.make_error(f"unexpected {char!r}", start)

    def _parse_string_literal(self, start: int) -> Node:
        text = self.parse_string(start)
        if self.consume_match(_IGNORE_CASE):
            # An ASCII letter has only ASCII cases, so that "k"i is never the Kelvin sign.
            return make_concatenation(
                CharacterSet(
                    expand_cases(((ord(char), ord(char)),), ascii_only=char.isascii(), turkic=False)
                )
                for char in text
            )
        if not (dots := self.consume_match(_RANGE)):
            return self.build_literal_tree(text, start)
        last = self.parse_string(dots.start(1))
        if len(text) != 1 or len(last) != 1 or last < text:
            raise self.make_error(
                f"the range {text!r}..{last!r} must be from one character to a later one", start
            )
        return CharacterSet(((ord(text), ord(last)),))

    def _expand_terminals(self, start_symbol: int) -> dict[int, GrammarRule]:
        """Return the rules, with ignored text before each terminal and at the end of the input."""
        trees = self._build_terminal_trees()
        ignored = terminals.build_ignored_text([trees[symbol] for symbol in self._ignored])
        inlined = {}
        for symbol, tree in trees.items():
            body = terminals.prepend_ignored_text(ignored, tree)
            self.rules[symbol] = GrammarRule("", body)
            if self._count_nodes(
                body, symbol
            ) <= _MAX_INLINED_NODES and not terminals.has_lookaround(body):
                inlined[symbol] = body
        end = self.define_anonymous_rule(ignored) if self._ignored else ignored
        self.rules[ROOT] = GrammarRule("", make_concatenation([make_reference(start_symbol), end]))
        return {
            symbol: GrammarRule(rule.name, terminals.expand_references(rule.body, inlined))
            if rule.name
            else rule
            for symbol, rule in self.rules.items()
        }

    def _build_terminal_trees(self) -> dict[int, Node]:
        """Return the tree of each terminal, with its references to other terminals expanded."""
        references = {
            symbol: terminals.list_references(self.rules[symbol].body) for symbol in self._terminals
        }
        trees: dict[int, Node] = {}
        sizes: dict[int, int] = {}
        for symbol in list_postorder(references, references.__getitem__, set()):
            rule = self.rules[symbol]
            if not all(reference in trees for reference in references[symbol]):
                cause = f"the terminal {rule.name!r} is recursive, but only a rule may be"
                raise self.make_error(cause, self._terminals[symbol])
            self._charge_nodes(sum(sizes[reference] for reference in references[symbol]), symbol)
            trees[symbol] = terminals.expand_references(rule.body, trees)
            sizes[symbol] = self._count_nodes(trees[symbol], symbol)
            if terminals.count_lazy_repeats(trees[symbol]) > _MAX_LAZY_REPEATS:
                cause = f"this terminal has more than {_MAX_LAZY_REPEATS} lazy repeats"
                raise self.make_error(cause, self._terminals[symbol], BudgetError)
        return {symbol: terminals.rewrite_lazy_repeats(tree) for symbol, tree in trees.items()}

    def _count_nodes(self, tree: Node, symbol: int) -> int:
        self._charge_nodes(size := len(list_nodes(tree)), symbol)
        return size

    def _charge_nodes(self, node_count: int, symbol: int) -> None:
        """Count `node_count` nodes of terminal `symbol` against `_MAX_EXPANDED_NODES`.

        Terminals that refer to one another can double in size with each line.
        """
        self._expanded_node_count += node_count
        if self._expanded_node_count > _MAX_EXPANDED_NODES:
            cause = f"the expanded terminals are too large: over {_MAX_EXPANDED_NODES:,} nodes"
            raise self.make_error(cause, self._terminals[symbol], BudgetError)
