"""Parses GBNF, as llama.cpp and XGrammar read it.

A rule ends where the next `name ::=` begins, so line breaks may occur anywhere.
"""

import re

from fsmcompile.grammar.notation import ROOT, GrammarParser, GrammarRule, make_reference
from fsmcompile.regex.charset import complement_ranges, make_ranges, merge_ranges, subtract_ranges
from fsmcompile.regex.combinators import Repetition
from fsmcompile.regex.dialect import Dialect
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.regex.tree import (
    ANY,
    EMPTY,
    CharacterSet,
    Node,
    make_alternation,
    make_concatenation,
    replace_character_sets,
)

_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]++")
# XGrammar allows dots in a name, while llama.cpp reads a dot as any character.
_DOTTED_NAME = re.compile(rf"{_NAME.pattern}(?:\.{_NAME.pattern}){{0,15}}+")
_HEAD = re.compile(
    rf'({_DOTTED_NAME.pattern})(?=(?:\[(?:"[^"\n]*+"|[^]["\n])*+\])?{_SPACE.pattern}::=)'
)
_LINE_HEAD = re.compile(rf"(?m)^[ \t]*+{_HEAD.pattern}")
_MACRO = re.compile(r"(Regex|Substring|TagDispatch|Token|ExcludeToken|TokenTagDispatch)\(")
_ARGUMENTS = re.compile(r"[^)]+")
_COMMA = re.compile(rf"{_SPACE.pattern},?{_SPACE.pattern}")
_REGEX_OPTION = re.compile(r'flags\s*=\s*"([isu]*)"|json_string\s*=\s*(true|false)')
_ESCAPED_IN_JSON = make_ranges("\0\x1f", '"', "\\")


class GbnfParser(GrammarParser):
    """The parser for GBNF."""

    def __init__(self, source: str, tokens: TokenResolver) -> None:
        super().__init__(source, tokens)
        self.intern_symbol("root")
        self._defined = set(_LINE_HEAD.findall(source))

    def parse_rules(self) -> dict[int, GrammarRule]:
        self.consume_match(_SPACE)
        while self.peek_char():
            head = self.consume_match(_HEAD)
            if not head:
                is_unmatched = self.peek_char() == ")"
                cause = (
                    "this parenthesis closes no group" if is_unmatched else "expected `name ::=`"
                )
                raise self.make_error(cause, self.position)
            self.parse_attributes()
            self.consume_match(_SPACE)
            self.consume_text("::=")
            self.define_rule(head[1], head.start(), self.parse_alternatives(0))
        self.check_uses()
        if ROOT not in self.rules:
            raise self.make_error("the grammar has no rule named 'root'", 0)
        return self.rules

    def skip_to_item(self, depth: int) -> bool:
        self.consume_match(_SPACE)
        return self.peek_char() not in ("", ")") and not _HEAD.match(self.source, self.position)

    def parse_item(self, depth: int) -> Node:
        start = self.position
        if (macro := _MACRO.match(self.source, start)) and macro[1] not in self._defined:
            self.position = macro.end()
            return self._parse_macro(macro[1], start)
        if name := _DOTTED_NAME.match(self.source, start):
            rule_name = name[0] if name[0] in self._defined else name[0].partition(".")[0]
            self.position += len(rule_name)
            return make_reference(self.record_use(rule_name, start))
        if token := self.parse_token():
            return token
        match self.read_char():
            case '"':
                return self.build_literal_tree(self.parse_string(start), start)
            case "[":
                return self._parse_class(start)
            case ".":
                return ANY
            case "(" if self.consume_text("="):
                # XGrammar's lookahead assertion, which only speeds up its masks.
                self.parse_group(depth, start, ")")
                return EMPTY
            case "(":
                return self.parse_group(depth, start, ")")
            case char:
                raise self.make_error(f"unexpected {char!r}", start)

    def _parse_class(self, start: int) -> Node:
        negated = self.consume_text("^")
        members = []
        while not self.consume_text("]"):
            position = self.position
            low = high = self.parse_character("class", start)
            if not self.source.startswith("-]", self.position) and self.consume_text("-"):
                high = self.parse_character("class", start)
            if high < low:
                raise self.make_error(f"the range {low!r}-{high!r} runs backwards", position)
            members.append((ord(low), ord(high)))
        ranges = merge_ranges(members)
        return CharacterSet(complement_ranges(ranges) if negated else ranges)

    def _parse_macro(self, name: str, start: int) -> Node:
        """Parse the arguments of the XGrammar macro `name`, which begins at `start`."""
        self.consume_match(_SPACE)
        if name == "Regex":
            node = self._parse_regex_macro()
        elif name == "Substring":
            node = self._parse_substring_macro()
        elif name in ("Token", "ExcludeToken"):
            arguments = self.consume_match(_ARGUMENTS)
            node = self.build_token_set(
                self.parse_token_ids(arguments[0] if arguments else "", start),
                name != "Token",
                start,
            )
        else:
            raise self.make_unsupported_error(name, start, "write it as a structural tag")
        if not self.consume_text(")"):
            raise self.make_error(f"unexpected argument of {name}", self.position)
        return node

    def _parse_text_argument(self) -> str:
        start = self.position
        if not self.consume_text('"'):
            raise self.make_error("expected a string", start)
        text = self.parse_string(start)
        self.consume_match(_COMMA)
        return text

    def _parse_regex_macro(self) -> Node:
        start, source, flags = self.position + 1, self._parse_text_argument(), "s"
        in_json = False
        while option := self.consume_match(_REGEX_OPTION):
            flags, in_json = flags + (option[1] or ""), in_json or option[2] == "true"
            self.consume_match(_COMMA)
        tree = self.build_regex_tree(source, Dialect.ECMA, flags, start)
        if in_json:
            return replace_character_sets(
                tree,
                lambda characters: CharacterSet(
                    subtract_ranges(characters.ranges, _ESCAPED_IN_JSON)
                ),
            )
        return tree

    def _parse_substring_macro(self) -> Node:
        """Return the tree of any run of consecutive arguments.

        Each argument gets a rule, which optionally continues with the next argument's rule.
        """
        chunks = []
        while self.peek_char() == '"':
            start = self.position
            chunks.append(self.build_literal_tree(self._parse_text_argument(), start))
        runs: list[Node] = [EMPTY]
        for chunk in reversed(chunks):
            runs.append(
                self.define_anonymous_rule(make_concatenation([chunk, Repetition(runs[-1], 0, 1)]))
            )
        return make_alternation(runs)
