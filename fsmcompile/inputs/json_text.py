"""Map JSON pointers to offsets in JSON text, and diagnose common syntax errors."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.schema.parse.document import join_pointer, read_document

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]]|[^\s,:"{}\[\]]+')
_NUMBER = re.compile(r"NaN|-?Infinity|-?[0-9]+(\.[0-9]+|(\.[0-9]+)?[eE][-+]?[0-9]+)")


def parse_json(text: str) -> Any:
    """Return the value of the JSON `text`. A syntax error raises a CompileError with a line."""
    try:
        return read_document(text)[1]
    except BudgetError:
        raise
    except CompileError as error:
        if error.line is None:
            raise _find_invalid_value(text) or error from None
        raise _diagnose_syntax_error(text, error) or error from None


def compute_json_offsets(text: str) -> dict[str, int]:
    """Map the pointer of each value in the well-formed JSON `text` to its start offset.

    The offset of an object member is that of its key.
    """
    return {pointer: offset for pointer, offset, _ in _scan_values(text)}


def get_line_and_column(text: str, offset: int) -> tuple[int, int]:
    """Return the line and column of `offset` in `text`. Both start at 1."""
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


def make_syntax_error(
    text: str, offset: int, cause: str, remedy: str | None = None
) -> CompileError:
    """Return a CompileError with the line and column of `offset` in `text`."""
    line, column = get_line_and_column(text, offset)
    return CompileError(cause, line=line, column=column, remedy=remedy)


def make_duplicate_key_error(
    text: str, offset: int, first_offset: int, pointer: str
) -> CompileError:
    """Return the error for the key at `offset`, which repeats the key at `first_offset`."""
    cause = f"this key repeats the one on line {get_line_and_column(text, first_offset)[0]}"
    return make_syntax_error(text, offset, cause, "keep one of them").replace(pointer=pointer)


def _scan_values(text: str) -> Iterator[tuple[str, int, str]]:
    """Yield the pointer, offset and first token of each value in `text`, in document order."""
    tokens = _TOKEN.finditer(text)
    # The stack of open containers: (pointer, item count so far). The count is None for an object.
    containers: list[tuple[str, int | None]] = []
    for token in tokens:
        pointer, offset = "", token.start()
        if token[0] in "]}":
            containers.pop()
            continue
        if containers:
            parent, length = containers[-1]
            if length is None:
                pointer, token = join_pointer(parent, json.loads(token[0])), next(tokens)
            else:
                pointer, containers[-1] = join_pointer(parent, length), (parent, length + 1)
        yield pointer, offset, token[0]
        if token[0] in "[{":
            containers.append((pointer, 0 if token[0] == "[" else None))


def _find_invalid_value(text: str) -> CompileError | None:
    """Return the error for the first duplicate key or non-finite number in `text`, or None.

    `text` must be well-formed JSON up to that value.
    """
    offsets: dict[str, int] = {}
    for pointer, offset, token in _scan_values(text):
        if offsets.setdefault(pointer, offset) != offset:
            return make_duplicate_key_error(text, offset, offsets[pointer], pointer)
        if _NUMBER.fullmatch(token) and not math.isfinite(float(token)):
            return make_syntax_error(text, offset, f"{token} is not a finite number")
        if token.lstrip("-").isdigit() and math.isinf(float(token)):
            return make_syntax_error(text, offset, "this number has too many digits")
    return None


def _diagnose_syntax_error(text: str, error: CompileError) -> CompileError | None:
    """Return a more specific error if a comment, trailing comma or wrong quote caused `error`."""
    assert error.line is not None and error.column is not None
    offset = len(text) - len(text.split("\n", error.line - 1)[-1]) + error.column - 1
    before, after = text[:offset].rstrip(), text[offset:]
    if "string" in error.cause or "escape" in error.cause or "control" in error.cause:
        return None
    if after.startswith(("//", "/*", "#")):
        return make_syntax_error(
            text, offset, "JSON has no comments", 'use "$comment", or write YAML'
        )
    # Python 3.13 and later report the position of the comma; earlier versions report the bracket.
    comma_offset = offset if after.startswith(",") else len(before) - 1
    if re.match(r",\s*[]}]", text[comma_offset:]):
        return make_syntax_error(text, comma_offset, "JSON allows no trailing comma", "remove it")
    if after.startswith(("'", "\u201c", "\u201d", "\u2018")):
        return make_syntax_error(text, offset, f'JSON quotes strings with ", not {after[0]}')
    return None
