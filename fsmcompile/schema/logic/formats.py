"""The string formats of JSON Schema and OpenAPI, each approximated by two DFAs.

The inner DFA is an under-approximation: it accepts only strings that both the specification and
common validators accept. The outer DFA is an over-approximation: it accepts every string that the
specification accepts, and the usual invalid strings that those validators accept. Both are copied
at each use, so they omit rare forms that would need many states.
"""

from dataclasses import dataclass

from fsmcompile.automata.dfa import Dfa
from fsmcompile.regex import Dialect
from fsmcompile.regex.lookaround import compile_tree
from fsmcompile.regex.parse import parse_regex
from fsmcompile.schema import syntax
from fsmcompile.schema.syntax import (
    DATE,
    HEX,
    HOUR_AND_MINUTE,
    IPV4,
    IPV6_GROUP,
    make_ipv6_groups_regex,
)
from fsmcompile.work import cache_with_work

_MAX_STATES = 100_000


@dataclass(frozen=True)
class StringFormat:
    """The approximations of one format. In its regexes, `.` matches any character.

    Attributes:
        inner_regex: every match that does not exceed `max_length` is valid.
        outer_regex: every string that does not match is invalid. None if `inner_regex` is exact.
        note: how `inner_regex` is stricter than the specification, if it is.
        max_length: the maximum length of a valid string, in code points.
    """

    inner_regex: str
    outer_regex: str | None = None
    note: str | None = None
    max_length: int | None = None

    @property
    def inner_dfa(self) -> Dfa:
        return _compile_format_regex(self.inner_regex)

    @property
    def outer_dfa(self) -> Dfa:
        return _compile_format_regex(self.outer_regex or self.inner_regex)


@cache_with_work(maxsize=None)
def _compile_format_regex(regex: str) -> Dfa:
    return compile_tree(parse_regex(regex, Dialect.PYTHON, "s"), _MAX_STATES)


_ALNUM = "[A-Za-z0-9]"
_NON_ASCII = r"\x80-\U0010ffff"
# Validators whose regex ends with `$` accept a trailing newline.
_LAX_END = r"\n?"

# RFC 3339.
_ANY_DATE = f"(?:{DATE}|0000-(?:{syntax.MONTH_AND_DAY}|02-29))"
_AFTER_SECOND = rf"(?:\.\d+)?(?:[Zz]|[+-]{HOUR_AND_MINUTE})"
_TIME = f"{syntax.TIME}{_AFTER_SECOND}"
_ANY_TIME = rf"{HOUR_AND_MINUTE}:(?:[0-5]\d|60){_AFTER_SECOND}{_LAX_END}"


def _make_duration_units_regex(large: str, middle: str, small: str) -> str:
    """Return a regex for 1 to 3 consecutive duration units whose values fit a `timedelta`."""
    first, second, third = rf"\d{{1,6}}{large}", rf"\d{{1,6}}{middle}", rf"\d{{1,8}}{small}"
    return f"(?:{first}|(?:{first})?{second}(?:{third})?|{third})"


_DURATION_TIME = f"T{_make_duration_units_regex('H', 'M', 'S')}"
_DURATION_DATE = _make_duration_units_regex("Y", "M", "D")
_DURATION = rf"P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|\d{{1,6}}W)"

# RFC 1123. Hyphens at the third and fourth positions indicate Punycode, which a DFA cannot check.
_LABEL = f"(?![^.]{{2}}--){_ALNUM}(?:[A-Za-z0-9-]{{0,61}}{_ALNUM})?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ANY_HOSTNAME = f"[A-Za-z0-9.{_NON_ASCII}-]+{_LAX_END}"


def _make_mailbox_regex(letters: str) -> str:
    """Return a regex for an RFC 5321 address whose local part may also contain `letters`."""
    label = f"{_ALNUM}+(?:-+{_ALNUM}+)*"
    return rf"{syntax.make_local_part_regex(letters)}@{label}(?:\.{label})*"


def _make_ipv6_regex() -> str:
    """Return a regex for RFC 4291, in which an IPv4 address may replace the last two groups."""
    prefixes = [
        f"{make_ipv6_groups_regex(before)}::(?:{IPV6_GROUP}:){{0,{5 - before}}}"
        for before in range(6)
    ]
    return f"{syntax.IPV6}|(?:(?:{IPV6_GROUP}:){{6}}|{'|'.join(prefixes)}){IPV4}"


# RFC 3986 and RFC 3987.
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*:"
_PERCENT = f"%{HEX}{HEX}"
_IRI_LETTERS = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_SHORT_IPV6 = rf"\[{make_ipv6_groups_regex(3)}::{make_ipv6_groups_regex(3)}\]"


def _make_uri_format(*, international: bool, relative: bool) -> StringFormat:
    """Return the format of a URI (an IRI if `international`), or of a reference if `relative`."""

    def make_atom(extra: str) -> str:
        return rf"(?:[\w.~!$&'()*+,;={extra}{_IRI_LETTERS if international else ''}-]|{_PERCENT})"

    host = f"{make_atom('')}*" if international else f"(?:{make_atom('')}*|{_SHORT_IPV6})"
    path = f"(?:/{make_atom(':@/')}*)?"
    rooted = rf"//(?:{make_atom(':')}*@)?{host}(?::\d*)?{path}|/(?:{make_atom(':@')}+{path})?"
    start = f"{_SCHEME}(?:{rooted}|{make_atom(':@')}+{path})?"
    if relative:
        start = f"(?:{start}|{rooted}|{make_atom('@')}+{path})?"
    inner = rf"{start}(?:\?{make_atom(':@/?')}*)?(?:#{make_atom(':@/?')}*)?"
    alphabet = rf"[\w.~!$&'()*+,;=:@/?#%\[\]{_NON_ASCII if international else ''}-]"
    outer = f"{'' if relative else _SCHEME}{alphabet}*{_LAX_END}"
    if international:
        return StringFormat(inner, outer, "no bracketed host, private use or character past U+FFFF")
    return StringFormat(inner, outer, "a bracketed host has `::`, and up to three groups each side")


# RFC 6570.
_VARIABLE = rf"\w(?:\w|{_PERCENT})*(?:\.\w+)*(?:\*|:[1-9]\d{{0,2}})?"
_URI_TEMPLATE = (
    rf"(?:[!#$&(-;=?-\[\]_a-z~{_IRI_LETTERS}]|{_PERCENT}"
    rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
)

# RFC 6901.
_POINTER = "(?:/(?:[^~]|~[01])*)?"


def _make_regex_syntax_regex(depth: int) -> str:
    """Return a regex for regexes valid in ECMA-262 and Python, with up to `depth` nested groups."""
    escaped = r"\\[dDsSwWfnrtv\\/^$.|?*+()\[\]{}]"
    span = "[a-z]-z|a-[a-z]|[A-Z]-Z|A-[A-Z]|[0-9]-9|0-[0-9]"
    member = rf"(?:[^\\\[\]^-]|{escaped}|\\-|{span})"
    atom = rf"[^\\^$.|?*+()\[\]{{}}]|\.|{escaped}|\[\^?-?{member}+-?\]"
    if depth:
        atom += rf"|\((?:\?:)?{_make_regex_syntax_regex(depth - 1)}\)"
    ordered = "|".join(f"{digit},[{digit}-9]" for digit in range(5))
    counts = rf"\{{(?:\d{{1,3}},?|\d,[1-9]\d\d?|{ordered})\}}"
    return rf"(?:(?:{atom})(?:(?:[?*+]|{counts})\??)?|[$^|]|\\[bB])*"


FORMATS = {
    "date": StringFormat(DATE, _ANY_DATE, "no year 0000"),
    "time": StringFormat(_TIME, _ANY_TIME, "no leap second"),
    "date-time": StringFormat(
        f"{DATE}[Tt]{_TIME}", f"{_ANY_DATE}[Tt]{_ANY_TIME}", "no year 0000 or leap second"
    ),
    "duration": StringFormat(
        _DURATION, "[+-]?[Pp].+", "capitals only; up to 6 digits a unit, or 8 for days and seconds"
    ),
    "email": StringFormat(
        _make_mailbox_regex(""), ".*@.*", "no quoted local part or address literal"
    ),
    "idn-email": StringFormat(
        _make_mailbox_regex(_IRI_LETTERS),
        ".*@.*",
        "no quoted local part or address literal; ASCII domain; no character past U+FFFF",
    ),
    "hostname": StringFormat(
        _HOSTNAME, _ANY_HOSTNAME, "no label with `--` in third and fourth place", 253
    ),
    "idn-hostname": StringFormat(_HOSTNAME, _ANY_HOSTNAME, "ASCII only, without Punycode", 253),
    "ipv4": StringFormat(IPV4),
    "ipv6": StringFormat(_make_ipv6_regex()),
    "uri": _make_uri_format(international=False, relative=False),
    "uri-reference": _make_uri_format(international=False, relative=True),
    "iri": _make_uri_format(international=True, relative=False),
    "iri-reference": _make_uri_format(international=True, relative=True),
    "uri-template": StringFormat(
        _URI_TEMPLATE, ".*", "common variable names, prefixes below 1000, no character past U+FFFF"
    ),
    "uuid": StringFormat(syntax.make_uuid_regex()),
    "json-pointer": StringFormat(_POINTER),
    "relative-json-pointer": StringFormat(
        f"(?:0|[1-9]+0?)(?:#|{_POINTER})",
        rf"[\d{_NON_ASCII}]+(?:[+-]\d+)?(?:#|{_POINTER})",
        "no index adjustment, and a zero only as the prefix's last digit",
    ),
    "regex": StringFormat(
        _make_regex_syntax_regex(2), ".*", "common syntax only, with groups nested at most two deep"
    ),
    "byte": StringFormat("(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}(?:==|[A-Za-z0-9+/]=))?"),
}
