"""ECMA-262 regexes for the strings that Pydantic parses into other types.

Each matches only strings that Pydantic accepts, including at least the usual notation. They have no
anchors and no top-level alternation, so they can be concatenated. Bounds are expressed as
lookaheads, which must precede the text that they constrain.
"""

import string
from collections.abc import Mapping, Sequence
from fractions import Fraction

from fsmcompile.schema import syntax
from fsmcompile.schema.syntax import HEX, IPV4, IPV6_GROUP, OCTET, escape_literal, make_alternation

MICROSECONDS = r"(?:\.[0-9]{1,6})?"
ZONE = f"(?:Z|[+-]{syntax.HOUR_AND_MINUTE})"
# The digit counts are limited so that the sum of the components cannot overflow a timedelta.
DURATION = (
    "-?P(?=.)(?:[0-9]{1,4}Y)?(?:[0-9]{1,4}M)?(?:[0-9]{1,4}W)?(?:[0-9]{1,6}D)?"
    f"(?:T(?=.)(?:[0-9]{{1,5}}H)?(?:[0-9]{{1,6}}M)?(?:[0-9]{{1,9}}{MICROSECONDS}S)?)?"
)

# Addresses. A network's host bits are zero.
IPV4_INTERFACE = f"{IPV4}/{make_alternation(range(33))}"
IPV6_INTERFACE = f"{syntax.IPV6}/{make_alternation(range(129))}"


def _build_ipv4_network_pattern(prefix_length: int) -> str:
    prefix_bits = [min(8, max(0, prefix_length - start)) for start in range(0, 32, 8)]
    octets = [
        OCTET if bit_count == 8 else make_alternation(range(0, 256, 256 >> bit_count))
        for bit_count in prefix_bits
    ]
    return r"\.".join(octets) + f"/{prefix_length}"


IPV4_NETWORK = make_alternation(map(_build_ipv4_network_pattern, range(33)))
IPV6_NETWORK = make_alternation(
    ["::/0"]
    + [f"(?:{IPV6_GROUP}:){{{n}}}:/{make_alternation(range(16 * n, 129))}" for n in range(1, 8)]
)

# No DNS label has consecutive hyphens, so none is Punycode. The last label is never numeric.
_LABEL_END = "(?:-?[A-Za-z0-9])*"
_SUBDOMAIN = rf"(?:[A-Za-z0-9]{_LABEL_END}\.)"
_HOST = f"(?:{_SUBDOMAIN}*[A-Za-z]{_LABEL_END}|{IPV4})"
_PORT = "(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_URL_CHARACTER = f"(?:[A-Za-z0-9._~!$&()*+,;=:@/-]|%{HEX}{{2}})"
# The other characters that a URL may contain, which normalization may percent-encode.
_ENCODED = "['\xa0-\ud7ff\ue000-\ufdcf\ufdf0-\ufffd\U00010000-\U0001fffd\U00020000-\U0002fffd]"
EMAIL = (
    f"{syntax.make_local_part_regex()}@{_SUBDOMAIN}+"
    "(?!(?:arpa|invalid|local|localhost|onion|test)(?![a-z]))[a-z]{2,}"
)
NAME_EMAIL = make_alternation([EMAIL, rf"(?:{syntax.make_local_part_regex()}\.? )+<{EMAIL}>"])


def build_url_pattern(schemes: Sequence[str] | None, max_encoded: int | None) -> str:
    """Return a regex for URLs with one of `schemes`, or with any scheme if that is None.

    Normalization adds at most one slash, and percent-encodes at most `max_encoded` characters.
    """
    origins = ["file://(?=/)"] if schemes is None or "file" in schemes else []
    scheme = (
        "[a-z][a-z0-9+.-]*" if schemes is None else make_alternation(map(escape_literal, schemes))
    )
    origins.append(rf"(?!file:){scheme}://(?:[\w.-]+(?::[\w.-]+)?@)?{_HOST}(?::{_PORT})?")
    component = f"(?:{_URL_CHARACTER}|{_ENCODED}|[?])*"
    unencoded = f"[^{_ENCODED[1:]}*"
    count_lookahead = (
        ""
        if max_encoded is None
        else f"(?={unencoded}(?:{_ENCODED}{unencoded}){{0,{max_encoded}}}$)"
    )
    return f"{make_alternation(origins)}{count_lookahead}(?:[/?]{component})?(?:#{component})?"


HEXADECIMAL = f"(?:{HEX}{{2}})*"


def build_base64_pattern(*, url_safe: bool, ascii_only: bool = False, padding: str = "=") -> str:
    """Return a regex for canonical Base64 of any bytes, or of ASCII bytes if `ascii_only`."""
    alphabet = string.ascii_uppercase + string.ascii_lowercase + string.digits
    alphabet += "-_" if url_safe else "+/"

    def make_class(zero_bits: int) -> str:
        digits = "".join(
            character for value, character in enumerate(alphabet) if not value & zero_bits
        )
        return "[" + digits.replace("-", r"\-") + "]"

    # The positions of the high bits of three bytes within the first three Base64 digits.
    first, second, third = (0b100000, 0b001000, 0b000010) if ascii_only else (0, 0, 0)
    one_byte = make_class(first) + make_class(0b1111) + padding * 2
    two_bytes = make_class(first) + make_class(second) + make_class(0b11) + padding
    three_bytes = make_class(first) + make_class(second) + make_class(third) + make_class(0)
    return f"(?:{three_bytes})*(?:{one_byte}|{two_bytes})?"


def build_decimal_pattern(integer_digits: int | None, fraction_digits: int | None) -> str:
    """Return a regex for unsigned decimals.

    `integer_digits` and `fraction_digits` are the maximum digit counts before and after the point.
    None means no limit.
    """
    fraction = rf"\.[0-9]{{1,{fraction_digits or ''}}}"
    if integer_digits == 0:
        return f"0{fraction}"
    integer = f"(?:0|[1-9][0-9]{{0,{'' if integer_digits is None else integer_digits - 1}}})"
    return integer if fraction_digits == 0 else f"{integer}(?:{fraction})?"


def build_timestamp_bounds(bounds: Mapping[str, str]) -> str:
    """Return lookaheads that bound a date or a time in whole seconds.

    `bounds` maps "gt", "ge", "lt" or "le" to ISO 8601 text, which is compared lexicographically.
    """
    templates = {"gt": "(?={0})", "ge": "(?={0}|{1})", "lt": "(?!{0}|{1})", "le": "(?!{0})"}
    return "".join(
        templates[relation].format(
            make_alternation(syntax.list_greater_prefixes(bound)), escape_literal(bound)
        )
        for relation, bound in bounds.items()
    )


def build_number_bounds(bounds: Mapping[str, Fraction], prefix: str = "") -> str:
    """Return lookaheads for `bounds`, followed by a regex for an optional sign and `prefix`.

    `bounds` maps "gt", "ge", "lt" or "le" to a number. The caller must append the result of
    `build_decimal_pattern`.
    """
    lookaheads = ""
    for relation, bound in bounds.items():
        sign = 1 if relation.startswith("g") else -1
        minus, strict, expected = syntax.convert_to_magnitude_test(
            sign, sign * bound, relation.endswith("t")
        )
        test = minus + prefix + syntax.make_magnitude_above_regex(abs(bound), strict)
        lookaheads += f"(?={test})" if expected else f"(?!{test})"
    return f"{lookaheads}(?:-(?={prefix}[0.]*[1-9]))?{prefix}"
