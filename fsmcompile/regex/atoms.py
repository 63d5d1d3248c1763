"""Parses the parts of a regex that match one character: escapes and character classes.

Where the ECMA-262 grammar for the `u` flag rejects the source, the lenient grammar of its Annex B
applies.
"""

import re
import unicodedata

from fsmcompile.regex.charset import Ranges, complement_ranges, merge_ranges
from fsmcompile.regex.dialect import RegexMode
from fsmcompile.regex.scanner import SourceScanner
from fsmcompile.regex.unicode import get_unicode_property

_CONTROLS = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_OCTAL = re.compile(r"[0-3][0-7]{0,2}|[4-7][0-7]?")
_PYTHON_OCTAL = re.compile(r"[0-7]{1,3}")
_BRACED = re.compile(r"\{([^{}]+)\}")
_BRACED_HEX = re.compile(r"\{(?=([0-9A-Fa-f]+)\})")
_PROPERTY = re.compile(r"\{(\^?)([^{}]+)\}|([CLMNPSZ])")
_LETTER = re.compile(r"[A-Za-z]")
_HEX_AHEAD = {"x": re.compile(r"(?=[0-9A-Fa-f]{2})"), "u": re.compile(r"(?=[0-9A-Fa-f]{4})")}
_RANGE_DASH = re.compile(r"-(?=[^\]])")


def get_literal_ranges(code_point: int, mode: RegexMode) -> Ranges:
    """Return the characters that a literal with `code_point` matches in `mode`."""
    return mode.add_case_variants(((code_point, code_point),))


def parse_escape(scanner: SourceScanner, mode: RegexMode) -> int | Ranges:
    """Parse the text after a backslash.

    Returns a code point, or a set that already includes its case variants.
    """
    start = scanner.position - 1
    if octal := scanner.consume_match(_OCTAL if mode.is_ecma else _PYTHON_OCTAL):
        if int(octal[0], 8) > 0o377:
            raise scanner.make_error("an octal escape cannot exceed \\377", start)
        return int(octal[0], 8)
    letter = scanner.read_char()
    if not letter:
        raise scanner.make_error("the regex ends in a backslash", start)
    if letter in "dDsSwW":
        return mode.get_shorthand_ranges(letter)
    if letter in _CONTROLS:
        return _CONTROLS[letter]
    if letter in "pP" and (property_match := scanner.consume_match(_PROPERTY)):
        name = property_match[2] or property_match[3]
        ranges = get_unicode_property(name)
        if ranges is None:
            raise scanner.make_error(f"unknown Unicode property {name!r}", start)
        return mode.add_case_variants(
            complement_ranges(ranges) if (letter == "P") != bool(property_match[1]) else ranges
        )
    return (_parse_ecma_escape if mode.is_ecma else _parse_python_escape)(scanner, letter, start)


def _parse_python_escape(scanner: SourceScanner, letter: str, start: int) -> int:
    """Return the code point of the Python escape at `start`, which has been read up to `letter`."""
    if letter in "xuU":
        return scanner.read_code_point({"x": 2, "u": 4, "U": 8}[letter], start)
    if letter == "a":
        return 7
    if letter == "N" and (name := scanner.consume_match(_BRACED)):
        try:
            return ord(unicodedata.lookup(name[1]))
        except (KeyError, TypeError, UnicodeError):
            raise scanner.make_error(f"unknown character name {name[1]!r}", start) from None
    if letter.isascii() and letter.isalnum():
        raise scanner.make_error(f"unknown escape \\{letter}", start)
    return ord(letter)


def _parse_ecma_escape(scanner: SourceScanner, letter: str, start: int) -> int:
    """Return the code point of the ECMA escape at `start`, which has been read up to `letter`."""
    if letter == "u" and (braced := scanner.consume_match(_BRACED_HEX)):
        code_point = scanner.read_code_point(len(braced[1]), start)
        scanner.consume_text("}")
        return code_point
    if letter in _HEX_AHEAD and scanner.consume_match(_HEX_AHEAD[letter]):
        return scanner.join_surrogate_pair(
            scanner.read_code_point(2 if letter == "x" else 4, start)
        )
    if letter == "c":
        if control := scanner.consume_match(_LETTER):
            return ord(control[0]) % 32
        raise scanner.make_error("\\c must be followed by a letter", start)
    return ord(letter)


def parse_class(scanner: SourceScanner, mode: RegexMode) -> Ranges:
    """Parse a character class after its opening `[`, and return its characters."""
    start = scanner.position - 1
    negated = scanner.consume_text("^")
    literal_ranges: list[tuple[int, int]] = []
    set_ranges: list[tuple[int, int]] = []  # of escapes such as \d, with their case variants
    # In Python a class is never empty: a leading `]` is a member.
    while not ((mode.is_ecma or literal_ranges or set_ranges) and scanner.consume_text("]")):
        position = scanner.position
        members = [_parse_class_member(scanner, mode, start)]
        if scanner.consume_match(_RANGE_DASH):
            low, high = members[0], _parse_class_member(scanner, mode, start)
            if isinstance(low, int) and isinstance(high, int):
                if high < low:
                    raise scanner.make_error(
                        f"the range {chr(low)!r}-{chr(high)!r} runs backwards", position
                    )
                literal_ranges.append((low, high))
                continue
            if not mode.is_ecma:
                raise scanner.make_error("both ends of a range must be single characters", position)
            members += [ord("-"), high]
        for member in members:
            if isinstance(member, int):
                literal_ranges.append((member, member))
            else:
                set_ranges += member
    ranges = mode.add_case_variants(merge_ranges(literal_ranges))
    ranges = merge_ranges([*ranges, *set_ranges]) if set_ranges else ranges
    return complement_ranges(ranges) if negated else ranges


def _parse_class_member(scanner: SourceScanner, mode: RegexMode, start: int) -> int | Ranges:
    """Parse one character or escape of the class that opens at `start`."""
    char = scanner.read_char()
    if not char:
        raise scanner.make_error("this class is never closed", start)
    return parse_escape(scanner, mode) if char == "\\" else ord(char)
