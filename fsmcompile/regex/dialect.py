"""The meaning of a regex's metacharacters in each dialect and under each set of flags."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from fsmcompile.regex.charset import Ranges, complement_ranges, make_ranges
from fsmcompile.regex.combinators import Alternation, Concatenation
from fsmcompile.regex.tree import ANY, TEXT_END, TEXT_START, CharacterSet, Lookaround, Node
from fsmcompile.regex.unicode import expand_cases, get_python_class


class Dialect(Enum):
    """A syntax, and a rule for how much of the text must match."""

    PYTHON = auto()
    """`re.fullmatch` with `re.ASCII`, unless the regex sets `(?u)`."""
    ECMA = auto()
    """JSON Schema's `pattern`: an ECMA-262 search, on code points."""


_ASCII_CLASSES = {
    "d": make_ranges("09"),
    "s": make_ranges("\t\r", " "),
    "w": make_ranges("09", "AZ", "_", "az"),
}
_ECMA_SPACE = make_ranges(
    "\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
)
_NON_NEWLINE = {
    Dialect.PYTHON: CharacterSet(complement_ranges(make_ranges("\n"))),
    Dialect.ECMA: CharacterSet(complement_ranges(make_ranges("\n", "\r", "\u2028\u2029"))),
}
_LINE_START = {
    dialect: Lookaround(chars, behind=True, negated=True) for dialect, chars in _NON_NEWLINE.items()
}
_LINE_END = {
    dialect: Lookaround(chars, behind=False, negated=True)
    for dialect, chars in _NON_NEWLINE.items()
}
# Python's `$` also matches before a newline that ends the text.
_LAST_LINE_END = Lookaround(
    Alternation((_NON_NEWLINE[Dialect.PYTHON], Concatenation((ANY, ANY)))),
    behind=False,
    negated=True,
)
_NOT_EMPTY = Alternation(tuple(Lookaround(ANY, behind, negated=False) for behind in (False, True)))

# The anchors that always match at the start of the text, and those that always match at its end.
START_ANCHORS = frozenset({TEXT_START, *_LINE_START.values()})
END_ANCHORS = frozenset({TEXT_END, _LAST_LINE_END, *_LINE_END.values()})


@dataclass(frozen=True)
class RegexMode:
    """A dialect, and the letters of the inline flags that are enabled."""

    dialect: Dialect
    flags: frozenset[str] = frozenset()

    @property
    def is_ecma(self) -> bool:
        return self.dialect is Dialect.ECMA

    def apply_flags(self, enabled: str, disabled: str) -> "RegexMode":
        """Return this mode after the flag group `(?enabled-disabled)`."""
        return RegexMode(
            self.dialect,
            self.flags.union(enabled).difference(disabled, "u" if "a" in enabled else ""),
        )

    def add_case_variants(self, ranges: Ranges) -> Ranges:
        """Return `ranges`, with its case variants if the `i` flag is enabled."""
        if "i" not in self.flags:
            return ranges
        ascii_only = not self.is_ecma and "u" not in self.flags
        return expand_cases(ranges, ascii_only=ascii_only, turkic=not self.is_ecma)

    def get_shorthand_ranges(self, letter: str) -> Ranges:
        r"""Return the set `\d`, `\s` or `\w` for `letter`, or its complement if uppercase."""
        name = letter.lower()
        if self.is_ecma:
            ranges = _ECMA_SPACE if name == "s" else self.add_case_variants(_ASCII_CLASSES[name])
        else:
            ranges = get_python_class(name) if "u" in self.flags else _ASCII_CLASSES[name]
        return ranges if letter == name else complement_ranges(ranges)

    def get_dot_node(self) -> Node:
        """Return the tree of `.`."""
        return ANY if "s" in self.flags else _NON_NEWLINE[self.dialect]

    def get_caret_node(self) -> Node:
        """Return the tree of `^`."""
        return _LINE_START[self.dialect] if "m" in self.flags else TEXT_START

    def get_dollar_node(self) -> Node:
        """Return the tree of `$`."""
        if "m" in self.flags:
            return _LINE_END[self.dialect]
        return TEXT_END if self.is_ecma else _LAST_LINE_END

    def build_word_boundary(self, negated: bool) -> Node:
        r"""Return the tree of `\b`, or of `\B` if `negated`."""
        node = _build_word_boundary(self.get_shorthand_ranges("w"), negated)
        # Before Python 3.14, `\B` does not match in an empty text.
        if negated and not self.is_ecma and not re.match(r"\B", ""):
            return Concatenation((node, _NOT_EMPTY))
        return node


@cache
def _make_word_lookarounds(word_characters: Ranges) -> dict[tuple[bool, bool], Lookaround]:
    """Return the four lookarounds on `word_characters`, keyed by (`behind`, `negated`)."""
    booleans = (False, True)
    return {
        (behind, negated): Lookaround(CharacterSet(word_characters), behind, negated)
        for behind in booleans
        for negated in booleans
    }


def _build_word_boundary(word_characters: Ranges, negated: bool) -> Node:
    lookarounds = _make_word_lookarounds(word_characters)
    return Alternation(
        tuple(
            Concatenation(
                (lookarounds[True, after_non_word], lookarounds[False, after_non_word == negated])
            )
            for after_non_word in (False, True)
        )
    )
