"""Regexes for dates, addresses and numbers, with the same meaning in Python and in ECMA-262.

String formats, numeric bounds and Pydantic's types are all built from these. None has an anchor or
a top-level alternation, so they can be concatenated.
"""

import re
from collections.abc import Iterable
from fractions import Fraction

HEX = "[0-9a-fA-F]"


def make_alternation(options: Iterable[object]) -> str:
    """Return a regex that matches any of `options`, or matches nothing if `options` is empty."""
    return f"(?:{'|'.join(map(str, options)) or '(?!)'})"


def escape_literal(text: str) -> str:
    """Return a regex that matches `text`, which must be a number, a timestamp or a URL scheme."""
    return re.sub("[.+]", r"[\g<0>]", text)


# RFC 3339, without the year 0000 and leap seconds, which Python's types cannot represent.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP = "(?:0[48]|[2468][048]|[13579][26])"
MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
DATE = f"(?:{_YEAR}-{MONTH_AND_DAY}|(?:[0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = f"{HOUR_AND_MINUTE}:[0-5][0-9]"

OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"(?:{OCTET}\.){{3}}{OCTET}"
IPV6_GROUP = f"{HEX}{{1,4}}"


def make_ipv6_groups_regex(max_count: int) -> str:
    """Return a regex for 0 to `max_count` colon-separated groups of an IPv6 address."""
    return f"(?:{IPV6_GROUP}(?::{IPV6_GROUP}){{0,{max_count - 1}}})?" if max_count else ""


# RFC 4291, in hexadecimal only: eight groups, or at most seven around `::`.
IPV6 = make_alternation(
    [f"(?:{IPV6_GROUP}:){{7}}{IPV6_GROUP}"]
    + [
        f"{make_ipv6_groups_regex(before)}::{make_ipv6_groups_regex(7 - before)}"
        for before in range(8)
    ]
)


def make_local_part_regex(letters: str = "") -> str:
    """Return a regex for the local part of an RFC 5321 address, extended by the class `letters`."""
    atom = rf"[\w!#$%&'*+/=?^`{{|}}~{letters}-]+"
    return rf"{atom}(?:\.{atom})*"


def make_uuid_regex(version: int | None = None) -> str:
    """Return a regex for a hyphenated UUID. A `version` also requires the RFC's variant."""
    version_digit, variant = (version, "[89abAB]") if version else (HEX, HEX)
    return f"{HEX}{{8}}-{HEX}{{4}}-{version_digit}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


def split_decimal_digits(number: Fraction) -> tuple[str, str]:
    """Return the digits of `abs(number)`, a finite decimal, before and after the decimal point."""
    scale = 0
    while 10**scale % number.denominator:
        scale += 1
    text = str(abs(number.numerator) * 10**scale // number.denominator).rjust(scale + 1, "0")
    return text[: len(text) - scale], text[len(text) - scale :]


def list_greater_prefixes(text: str, width: int = 0) -> list[str]:
    """Return prefix regexes for the strings that first differ from `text` by a greater digit.

    A prefix that differs within the first `width` characters continues with digits up to `width`.
    """
    return [
        f"{escape_literal(text[:index])}[{int(digit) + 1}-9]"
        + (f"[0-9]{{{width - index - 1}}}" if index + 1 < width else "")
        for index, digit in enumerate(text)
        if digit in "012345678"
    ]


def make_magnitude_above_regex(bound: Fraction, strict: bool) -> str:
    """Return a prefix regex for the unsigned decimals > `bound`, or >= `bound` unless `strict`."""
    integer_part, fraction = split_decimal_digits(bound)
    text = f"{integer_part}.{fraction}"
    equal_prefix = f"{escape_literal(text)}0*[1-9]" if strict else escape_literal(text.rstrip("."))
    return make_alternation(
        [
            f"[1-9][0-9]{{{len(integer_part)}}}",
            *list_greater_prefixes(text, len(integer_part)),
            equal_prefix,
        ]
    )


def convert_to_magnitude_test(sign: int, bound: Fraction, strict: bool) -> tuple[str, bool, bool]:
    """Convert `sign * x > bound` (`>=` unless `strict`) to a test of the sign and magnitude of x.

    The test passes if x has a given sign and its magnitude is above `abs(bound)`, in the sense of
    `make_magnitude_above_regex`. Return the sign's text, whether the test is strict, and its
    expected result. For example, x >= -2 is true if and only if "x is negative and |x| > 2" is
    false.
    """
    if bound > 0 or (bound == 0 and strict):
        return "-" if sign < 0 else "", strict, True
    return "" if sign < 0 else "-", not strict, False
