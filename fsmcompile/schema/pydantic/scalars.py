"""Build JSON Schemas for Pydantic's numbers, times and strings from their core schemas.

Every instance of a result is valid against the core schema. If no JSON Schema is exact, the result
is more restrictive. It is then marked as a subset, unless it only excludes alternative notations of
a value.
"""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter

from fsmcompile.errors import UnsupportedError
from fsmcompile.schema import syntax
from fsmcompile.schema.parse.dialects import SUBSET_KEYWORD
from fsmcompile.schema.pydantic import patterns
from fsmcompile.schema.pydantic.core_schemas import CoreSchema

Schema = dict[str, Any]

BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
EXACT_INTEGERS = 2**53
_MAX_FINITE = 1e308
# Decimal digits that survive a round trip through binary64, as every JSON number must.
_EXACT_DIGITS = 15
# Pydantic reads a number with a fraction as a binary64, which prints in this many digits.
_PRINTED_DIGITS = 17
# Below this magnitude, rounding errors are within Pydantic's tolerance of 1e-9 for `multiple_of`.
_MAX_INEXACT_MULTIPLE = 4e6
# The maximum number of URL characters that normalization percent-encodes. Counting them takes
# automaton states.
_MAX_ENCODED_CHARACTERS = 64
# Marks a URL's core schema whose lengths are checked after normalization.
NORMALISED = "normalised"

ASCII = r"^[\x00-\x7f]*$"
_SPACE = r"[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
UNPADDED = rf"^(?!{_SPACE})(?![\s\S]*{_SPACE}$)"

# The lexical units on which regex dialects differ: an escape, a class up to its first closing
# bracket, a group's opening, and a repeat without a minimum.
_REGEX_UNIT = re.compile(
    r"\\[bx]\{|\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\(\?(?:<?!|[a-z]+)|\{,", re.DOTALL
)
# Units that ECMA-262 would misread: other dialects' escapes, nested classes, set operations.
_NOT_ECMA = re.compile(
    r"\\[<>]|\\b\{|\{,|\[\^?\]|(?:\[(?:\\.|[^\\])*?)?\\(?:[NU]|x\{)|\[(?:\\.|[^\\])*?(?:\[|&&|--|~~)"
)
# Units with which ECMA-262 matches more than Rust or Python does, outside printable ASCII.
_LOOSER_IN_ECMA = re.compile(
    r"\\[bBDW]|\[(?:\\.|[^\\])*\\[DW]|\[\^(?:\\.|[^\\])*\\[dw]|\(\?(?:<?!|[a-z]*m)"
)
_PRINTABLE = r"^[\t\n -~]*$"
_PORTABLE_WHITESPACE = r"^[^\x1c-\x1f\x85\ufeff]*$"
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


def make_unsupported_error(
    subject: str, remedy: str = "say what to generate with pydantic.WithJsonSchema"
) -> UnsupportedError:
    """Return the error for `subject`, a type or constraint that JSON Schema cannot express."""
    return UnsupportedError(f"{subject} cannot be stated in JSON Schema", remedy=remedy)


def make_pattern_schema(pattern: str) -> Schema:
    """Return the schema of the strings that `pattern` matches in full."""
    return {"type": "string", "pattern": f"^{pattern}$"}


def add_annotation(schema: Schema, keyword: str, detail: str) -> Schema:
    """Return a copy of `schema` with `detail` appended to the annotation `keyword`."""
    details = [*schema[keyword].split("; "), detail] if keyword in schema else [detail]
    return {**schema, keyword: "; ".join(dict.fromkeys(details))}


def mark_subset(schema: Schema, detail: str) -> Schema:
    """Return a copy of `schema` annotated with `detail`, which describes excluded valid values."""
    return add_annotation(schema, SUBSET_KEYWORD, detail)


def add_constraints(schema: Schema, constraints: Schema) -> None:
    """Add `constraints` to `schema` in place, under `allOf` so that no keyword is overwritten."""
    if constraints:
        schema["allOf"] = [*schema.get("allOf", ()), constraints]


def is_exact_in_binary(number: Any) -> bool:
    """Return whether `number` is an int, or its decimal text is exactly a binary64 value."""
    return isinstance(number, int) or Fraction(float(number)) == Fraction(str(number))


def _parse_bounds(core: CoreSchema, value_type: type) -> dict[str, Any]:
    """Return the bounds of `core`, converted to `value_type`."""
    return {
        key: TypeAdapter(value_type).validate_python(core[key]) for key in BOUNDS if key in core
    }


def _limit_magnitude(schema: Schema, limit: float) -> Schema:
    """Return the number schema `schema`, restricted to magnitudes below `limit`."""
    if all(schema.get(key, -limit) <= -limit for key in ("minimum", "exclusiveMinimum")):
        schema = {**schema, "exclusiveMinimum": -limit}
    if all(schema.get(key, limit) >= limit for key in ("maximum", "exclusiveMaximum")):
        schema = {**schema, "exclusiveMaximum": limit}
    return schema


def _round_bound_inward(relation: str, bound: Any) -> float:
    """Return the float nearest to `bound` that satisfies `relation`, even if `bound` is rounded."""
    nearest = float(bound)
    if relation.endswith("e") and nearest == bound:
        return nearest
    return math.nextafter(nearest, math.inf if relation.startswith("g") else -math.inf)


def build_float_schema(core: CoreSchema, *, finite: bool) -> Schema:
    """Return the schema of numbers that satisfy `core` after rounding, in Pydantic's arithmetic.

    If `finite` is true, numbers that would overflow to infinity are excluded.
    """
    schema: Schema = {"type": "number"}
    for key in BOUNDS:
        if key not in core or math.isinf(bound := core[key]):
            continue
        if abs(bound) < EXACT_INTEGERS and float(bound) == bound:
            schema[BOUNDS[key]] = bound if isinstance(bound, int) else float(bound)
        else:  # Pydantic rounds an integer too, whereas JSON Schema compares it exactly.
            keyword, rounded = BOUNDS[f"{key[0]}e"], _round_bound_inward(key, bound)
            select_tighter = max if key.startswith("g") else min
            schema[keyword] = select_tighter(rounded, schema.get(keyword, rounded))
    if "multiple_of" not in core:
        return _limit_magnitude(schema, _MAX_FINITE) if finite else schema
    step = schema["multipleOf"] = core["multiple_of"]
    limit = (
        EXACT_INTEGERS / step.as_integer_ratio()[1]
        if is_exact_in_binary(step)
        else _MAX_INEXACT_MULTIPLE
    )
    return _limit_multiples(schema, limit)


def _limit_multiples(schema: Schema, limit: float) -> Schema:
    limited = _limit_magnitude(schema, limit)
    return schema if limited == schema else mark_subset(limited, f"a multiple is below {limit:g}")


def _list_digit_splits(core: CoreSchema) -> list[tuple[int | None, int | None]]:
    """Return the (integer digits, fraction digits) maxima that `core` allows; None is no limit."""
    max_digits, fraction_digits = (
        core.get("max_digits"),
        0 if core["type"] == "int" else core.get("decimal_places"),
    )
    if max_digits is None:
        return [(None, fraction_digits)]
    fraction_counts = (
        range(max_digits + 1) if fraction_digits is None else [min(fraction_digits, max_digits)]
    )
    return [(max_digits - fraction_count, fraction_count) for fraction_count in fraction_counts]


def _list_number_splits(core: CoreSchema) -> list[tuple[int | None, int | None]]:
    """Return the digit splits for a JSON number, for which each split takes many states."""
    if "max_digits" not in core or "decimal_places" in core:
        return _list_digit_splits(core)
    if (max_digits := core["max_digits"]) >= _PRINTED_DIGITS:
        return [(max_digits, max_digits)]
    return _list_digit_splits({**core, "max_digits": min(max_digits, _EXACT_DIGITS)})


def build_number_string_schema(core: CoreSchema, *, finite: bool = False) -> Schema:
    """Return the schema of an int, float or decimal in a string, without an exponent."""
    if "multiple_of" in core:
        raise make_unsupported_error("multiple_of on the keys of a dict")
    declared_bounds = {key: Decimal(str(core[key])) for key in BOUNDS if key in core}
    bounds = {key: Fraction(bound) for key, bound in declared_bounds.items() if bound.is_finite()}
    is_rounded = core["type"] == "float" and bool(declared_bounds or finite)
    splits = _list_digit_splits({**core, "max_digits": _EXACT_DIGITS} if is_rounded else core)
    digits = syntax.make_alternation(patterns.build_decimal_pattern(*split) for split in splits)
    string = make_pattern_schema(patterns.build_number_bounds(bounds) + digits)
    return (
        mark_subset(string, f"a key has at most {_EXACT_DIGITS} digits") if is_rounded else string
    )


def build_decimal_schema(core: CoreSchema) -> Schema:
    """Return the schema of a decimal: a number, or a string as Pydantic serializes it.

    With `multiple_of`, only numbers with few enough digits to be exact are allowed.
    """
    number: Schema = {"type": "number"}
    for key, bound in _parse_bounds(core, Decimal).items():
        # A bound that binary64 rounds may move outwards, but by less than one step.
        is_exact = Decimal(str(float(bound))) == bound
        number[BOUNDS[key if is_exact else f"{key[0]}t"]] = float(bound)

    numbers = []
    for integer_digits, fraction_digits in _list_number_splits(core):
        branch = _limit_magnitude(
            number, _MAX_FINITE if integer_digits is None else 10**integer_digits
        )
        if fraction_digits is not None:
            branch = {**branch, "multipleOf": float(f"1e-{fraction_digits}")}
        numbers.append({**branch, "not": {"const": 0}} if integer_digits == 0 else branch)
    if "multiple_of" not in core:
        return {"anyOf": [*numbers, build_number_string_schema(core)]}

    step = Decimal(str(core["multiple_of"]))
    limit = 10 ** (_EXACT_DIGITS + min(0, int(step.as_tuple().exponent)))
    return _limit_multiples({"anyOf": numbers, "multipleOf": float(step)}, limit)


def build_temporal_schema(core: CoreSchema) -> Schema:
    """Return the schema of a date, time or datetime. With bounds, it has only whole seconds."""
    if "now_op" in core:
        raise make_unsupported_error(f"a {core['type']} in the {core['now_op']}")
    if core["type"] == "date":
        days = {key: bound.isoformat() for key, bound in _parse_bounds(core, date).items()}
        return make_pattern_schema(patterns.build_timestamp_bounds(days) + syntax.DATE)

    value_type, text = {
        "time": (time, syntax.TIME),
        "datetime": (datetime, f"{syntax.DATE}T{syntax.TIME}"),
    }[core["type"]]
    zones = {None: f"{patterns.ZONE}?", "aware": patterns.ZONE, "naive": ""}
    awareness, bounds = core.get("tz_constraint"), _parse_bounds(core, value_type)
    if awareness not in zones:
        raise make_unsupported_error(f"a {core['type']} with a fixed offset")
    if not bounds:
        return make_pattern_schema(text + patterns.MICROSECONDS + zones[awareness])

    # Pydantic compares instants if both operands have a time zone, and local times otherwise.
    detail = f"a bounded {core['type']} has whole seconds"
    if awareness == "naive" or not any(bound.tzinfo for bound in bounds.values()):
        bounds_by_zone = {zones[awareness]: bounds}
    elif value_type is datetime:
        bounds_by_zone = _convert_bounds(bounds)
        detail += ", and within a day of a bound, its zone is UTC or that of a bound"
    elif any(bound.utcoffset() for bound in bounds.values()):
        raise make_unsupported_error("a time whose bound is not in UTC")
    else:
        bounds_by_zone = {"Z": bounds}
        detail += ", and UTC"
    alternatives = []
    for zone, local_bounds in bounds_by_zone.items():
        iso_bounds = {
            key: bound.replace(tzinfo=None).isoformat() for key, bound in local_bounds.items()
        }
        alternatives.append(patterns.build_timestamp_bounds(iso_bounds) + text + zone)
    return mark_subset(make_pattern_schema(syntax.make_alternation(alternatives)), detail)


def _convert_bounds(bounds: dict[str, datetime]) -> dict[str, dict[str, datetime]]:
    """Return a map from time zone regexes to `bounds` in the local time of those zones.

    The result is exact for UTC and for the zones of `bounds`. A UTC offset is less than a day, so a
    local time that is at least a day inside the UTC bounds is valid in every zone.
    """

    def convert_to_zone(zone: timezone, margin: timedelta = timedelta()) -> dict[str, datetime]:
        return {
            key: bound.astimezone(zone) + (margin if key.startswith("g") else -margin)
            if bound.tzinfo
            else bound
            for key, bound in bounds.items()
        }

    bounds_by_zone = {"Z": convert_to_zone(UTC)}
    with suppress(OverflowError):  # A bound within a day of `datetime.min` or `datetime.max`.
        for offset in map(datetime.utcoffset, bounds.values()):
            if offset is not None and not offset % timedelta(minutes=1):
                offset_text = time(tzinfo=timezone(offset)).isoformat().removeprefix("00:00:00")
                bounds_by_zone[syntax.escape_literal(offset_text)] = convert_to_zone(
                    timezone(offset)
                )
        bounds_by_zone[patterns.ZONE] = convert_to_zone(UTC, timedelta(days=1))
    return bounds_by_zone


def build_duration_schema(core: CoreSchema) -> Schema:
    """Return the schema of an ISO 8601 duration. With bounds, it has only seconds (`PT90S`)."""
    if "multiple_of" in core:
        raise make_unsupported_error("multiple_of on a timedelta")
    bounds = _parse_bounds(core, timedelta)
    if not bounds:
        return make_pattern_schema(patterns.DURATION)
    seconds = {key: Fraction(bound // bound.resolution, 10**6) for key, bound in bounds.items()}
    text = f"{patterns.build_number_bounds(seconds, 'PT')}{patterns.build_decimal_pattern(9, 3)}S"
    return mark_subset(
        make_pattern_schema(text),
        "a bounded timedelta has whole milliseconds, and 9 digits of seconds",
    )


def build_url_schema(core: CoreSchema) -> Schema:
    """Return the schema of a URL.

    The length bounds of a URL type count the bytes of the input. Post-validation bounds, marked by
    `NORMALISED`, apply to the normalized URL.
    """
    if core.get("min_length", 0) > 1:
        raise make_unsupported_error("min_length on a URL")
    lengths, max_encoded = {}, None
    detail = "a URL has one host, in ASCII, that is neither IPv6 nor Punycode"
    if (max_length := core.get("max_length")) is not None:
        # The extra length per character: it has up to 4 bytes, or 12 once percent-encoded.
        growth = 3
        if core.get(NORMALISED):
            defaults = [core[key] for key in ("default_port", "default_path") if core.get(key)]
            growth, max_length = (
                11,
                max(0, max_length - 1 - sum(len(str(default)) + 1 for default in defaults)),
            )
        max_encoded = min(_MAX_ENCODED_CHARACTERS, max_length // 8 // growth)
        lengths["maxLength"] = max_length = max_length - max_encoded * growth
        detail += f", and at most {max_length} characters, {max_encoded} of them outside ASCII"
    pattern = patterns.build_url_pattern(core.get("allowed_schemes"), max_encoded)
    return mark_subset(make_pattern_schema(pattern) | lengths, detail)


def build_bytes_schema(core: CoreSchema, encoding: str) -> Schema:
    """Return the schema of bytes in `encoding`.

    With `max_length`, UTF-8 is restricted to ASCII. With a length bound, Base64 has no padding.
    """
    lengths = {
        keyword: core[key]
        for key, keyword in (("min_length", "minLength"), ("max_length", "maxLength"))
        if key in core
    }
    if encoding == "hex":
        return make_pattern_schema(patterns.HEXADECIMAL) | {
            key: 2 * length for key, length in lengths.items()
        }
    if encoding == "base64":
        text = patterns.build_base64_pattern(url_safe=True, padding="" if lengths else "=")
        return make_pattern_schema(text) | {
            key: (4 * length + 2) // 3 for key, length in lengths.items()
        }
    string: Schema = {"type": "string", **lengths}
    if "maxLength" in lengths:
        return mark_subset(string | {"pattern": ASCII}, "bytes with a greatest length are ASCII")
    return mark_subset(string, "min_length counts characters") if lengths else string


def convert_to_ecma_patterns(pattern: str | re.Pattern[str]) -> list[str]:
    r"""Return ECMA-262 regexes whose intersection is a subset of `pattern` in Rust or Python.

    In ECMA-262, `\d` and `\w` are ASCII, which is more restrictive unless they are negated. Where
    ECMA-262 could match more, a second regex excludes the characters on which the dialects differ.
    """
    if isinstance(pattern, re.Pattern):
        flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
        pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    units = _REGEX_UNIT.findall(pattern)
    if incompatible_unit := next(filter(_NOT_ECMA.match, units), None):
        raise make_unsupported_error(f"{incompatible_unit} in the pattern {pattern}")
    if any(map(_LOOSER_IN_ECMA.match, units)):
        return [pattern, _PRINTABLE]
    return [pattern, _PORTABLE_WHITESPACE] if re.search(r"\\[sS]", pattern) else [pattern]
