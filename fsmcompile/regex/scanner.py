"""A cursor over the source text of a regex or grammar, which creates errors with positions."""

import re

from fsmcompile.automata.dfa import MAX_CODE_POINT
from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.work import charge_work

MAX_SOURCE_LENGTH = 1_000_000
MAX_NESTING = 100
_CHARACTER_WORK = 2000

REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_HEX = re.compile(r"[0-9A-Fa-f]+")
_LOW_SURROGATE = re.compile(r"\\u([Dd][C-Fc-f][0-9A-Fa-f]{2})")
# Far above any state limit, and short enough for `int` to convert.
_MAX_COUNT_DIGITS = 18


class SourceScanner:
    """Source text, and the index of the next character to read."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_LENGTH:
            raise BudgetError(
                f"the source is longer than {MAX_SOURCE_LENGTH:,} characters: "
                f"it has {len(source):,}"
            )
        charge_work(_CHARACTER_WORK * len(source))
        self.source = source
        self.position = 0

    def peek_char(self) -> str:
        """Return the next character without consuming it, or "" at the end."""
        return self.source[self.position : self.position + 1]

    def read_char(self) -> str:
        """Consume and return one character, or return "" at the end."""
        char = self.peek_char()
        self.position += len(char)
        return char

    def consume_text(self, text: str) -> bool:
        """Consume `text` if it comes next, and return whether it did."""
        is_next = self.source.startswith(text, self.position)
        if is_next:
            self.position += len(text)
        return is_next

    def consume_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume and return a match of `pattern` at the current position, or return None."""
        match = pattern.match(self.source, self.position)
        if match:
            self.position = match.end()
        return match

    def read_code_point(self, digit_count: int, start: int) -> int:
        """Consume `digit_count` hexadecimal digits of the escape at `start`; return their value."""
        text = self.source[self.position : self.position + digit_count]
        if len(text) < digit_count or not _HEX.fullmatch(text):
            raise self.make_error(f"this escape needs {digit_count} hexadecimal digits", start)
        if int(text, 16) > MAX_CODE_POINT:
            raise self.make_error(
                f"the escape value {text} exceeds the maximum code point, 10FFFF", start
            )
        self.position += digit_count
        return int(text, 16)

    def join_surrogate_pair(self, code_point: int) -> int:
        """Return `code_point`, combined with the next escape if the two are a surrogate pair."""
        if 0xD800 <= code_point < 0xDC00 and (low := self.consume_match(_LOW_SURROGATE)):
            return 0x10000 + (code_point - 0xD800 << 10) + int(low[1], 16) - 0xDC00
        return code_point

    def convert_bounds(
        self, min_text: str, max_text: str | None, start: int
    ) -> tuple[int, int | None]:
        """Return the minimum and maximum count of the quantifier `{min_text,max_text}` at `start`.

        `max_text` is None if there is no comma. An unbounded maximum is returned as None.
        """
        max_text = min_text if max_text is None else max_text
        if max(len(min_text), len(max_text)) > _MAX_COUNT_DIGITS:
            raise self.make_error(
                f"this repeat count is too large: it has more than {_MAX_COUNT_DIGITS} digits",
                start,
                BudgetError,
            )
        if max_text and int(max_text) < int(min_text or 0):
            raise self.make_error(
                f"the minimum count {min_text} exceeds the maximum count {max_text}", start
            )
        return int(min_text or 0), int(max_text) if max_text else None

    def check_nesting(self, depth: int, start: int) -> None:
        """Raise `BudgetError` for the group at `start` if `depth` exceeds MAX_NESTING."""
        if depth > MAX_NESTING:
            raise self.make_error(f"groups nest more than {MAX_NESTING} deep", start, BudgetError)

    def make_error(
        self, cause: str, position: int, error_type: type[CompileError] = CompileError
    ) -> CompileError:
        """Return an error of `error_type` with the message `cause`, located at `position`."""
        return error_type(cause, column=position + 1)
