"""Tracks the nesting and whitespace style of partial JSON, to predict its next whitespace.

The tracker does not decide validity, so it need not be exact: a misprediction only wastes a draft.
"""

from typing import Final, NamedTuple

_WHITESPACE: Final = b" \t\r\n"
_CLOSING_BRACKETS: Final = {b"{": b"}", b"[": b"]"}


class OpenContainer(NamedTuple):
    """An open object or array, and the whitespace that followed its opening bracket."""

    bracket: bytes
    whitespace: bytes


class JsonFormatTracker(NamedTuple):
    """The lexical state and the formatting style of a JSON prefix.

    The default style is that of `json.dumps(indent=2)`.

    Attributes:
        containers: the open containers, outermost first. Text outside all of them is not JSON.
        last_punctuation: the last bracket, comma, colon or opening quote.
        scalar_text: the text of the open string, or of the number or literal after
            `last_punctuation`.
        whitespace: the trailing whitespace of the text, outside strings.
        in_string: whether a string is open.
        is_key: whether the open string, or the string that has just closed, is a key.
        indent: the indentation of one level, or None if the outermost container is on one line.
        separator_whitespace: the whitespace after a colon, or after a comma within a line.
        inline_brackets: the opening brackets whose most recent container was on one line.
    """

    containers: tuple[OpenContainer, ...] = ()
    last_punctuation: bytes = b""
    scalar_text: bytes = b""
    whitespace: bytes = b""
    in_string: bool = False
    is_key: bool = False
    indent: bytes | None = b"  "
    separator_whitespace: bytes = b" "
    inline_brackets: frozenset[bytes] = frozenset()

    def consume_byte(self, byte: bytes) -> "JsonFormatTracker":
        """Return the tracker after the single byte `byte`."""
        if self.in_string:
            backslash_count = len(self.scalar_text) - len(self.scalar_text.rstrip(b"\\"))
            if byte == b'"' and backslash_count % 2 == 0:
                return self._replace(in_string=False, scalar_text=b"")
            return self._replace(scalar_text=self.scalar_text + byte)
        if byte in _WHITESPACE:
            return self._replace(whitespace=self.whitespace + byte)
        updated = self._record_whitespace()
        if byte == b'"':
            is_key = self.last_punctuation in (b"{", b",") and self.containers[-1].bracket == b"{"
            return updated._replace(
                last_punctuation=byte, scalar_text=b"", in_string=True, is_key=is_key
            )
        if byte not in b"{[]},:":
            return updated._replace(scalar_text=self.scalar_text + byte)
        containers = updated.containers
        if byte in b"{[":
            containers += (OpenContainer(byte, b""),)
        elif byte in b"]}":
            containers = containers[:-1]
        return updated._replace(
            containers=containers, last_punctuation=byte, scalar_text=b"", is_key=False
        )

    def _record_whitespace(self) -> "JsonFormatTracker":
        """Return the tracker with `whitespace` cleared, and the style updated from it."""
        whitespace, updated = self.whitespace, self._replace(whitespace=b"")
        if self.scalar_text or self.last_punctuation not in (b"{", b"[", b":"):
            return updated
        if self.last_punctuation == b":":
            return updated._replace(separator_whitespace=whitespace)
        updated = updated._replace(
            containers=(*self.containers[:-1], OpenContainer(self.last_punctuation, whitespace))
        )
        if len(self.containers) == 1:
            return updated._replace(
                indent=whitespace.lstrip(b"\r\n") if b"\n" in whitespace else None
            )
        return updated._replace(
            inline_brackets=self.inline_brackets - {self.last_punctuation}
            if b"\n" in whitespace
            else self.inline_brackets | {self.last_punctuation}
        )

    @property
    def expects_value(self) -> bool:
        """Whether a key or a value comes next, rather than the punctuation after one."""
        return self.last_punctuation in b"{[,:" and not self.scalar_text

    def predict_whitespace(self) -> bytes:
        """Return the remaining whitespace that is expected before the next key or value."""
        opening_whitespace = self.containers[-1].whitespace
        if self.last_punctuation == b":":
            expected = self.separator_whitespace
        elif self.last_punctuation == b",":
            expected = (
                opening_whitespace if b"\n" in opening_whitespace else self.separator_whitespace
            )
        elif self.indent is None or self.last_punctuation in self.inline_brackets:
            expected = b""
        else:
            expected = b"\n" + self.indent * len(self.containers)
        return self._get_remaining_whitespace(expected)

    def predict_closing(self) -> bytes:
        """Return the remaining expected whitespace, followed by the innermost closing bracket."""
        bracket, opening = self.containers[-1]
        expected = opening.removesuffix(self.indent or b"") if b"\n" in opening else opening
        return self._get_remaining_whitespace(expected) + _CLOSING_BRACKETS[bracket]

    def _get_remaining_whitespace(self, expected: bytes) -> bytes:
        """Return the part of the `expected` whitespace that has not been generated yet."""
        if expected.startswith(self.whitespace):
            return expected[len(self.whitespace) :]
        # Indentation has an even width, and a tokenizer puts its last space in the next token.
        return b" " if b"\n" in self.whitespace and self.whitespace.count(b" ") % 2 else b""
