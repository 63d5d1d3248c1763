"""Pydantic accepts every instance of the schema that is generated for a type."""

import dataclasses
import enum
import ipaddress
import json
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from jsonschema import Draft202012Validator
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import TypeAliasType, TypedDict

from fsmcompile import Options, compile_json_schema
from fsmcompile.errors import CompileError, UnsupportedError
from fsmcompile.schema.pydantic.models import build_model_schema
from tests.support.walks import sample_texts


def constrain_type(kind, **constraints):
    return Annotated[kind, Field(**constraints)]


def make_configured_model(kind, **config):
    return pydantic.create_model("Configured", __config__=ConfigDict(**config), value=(kind, ...))


def make_frozen_model(kind, default=...):
    return pydantic.create_model("Frozen", __config__={"frozen": True}, value=(kind, default))


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Shape(enum.Enum):
    ROUND = "round"
    SIDES = 4
    POINT = (0, 0)


class Cat(BaseModel):
    kind: Literal["cat"] = Field("cat", alias="Kind")
    level: Level = Level.LOW


class Box(BaseModel):
    kind: Literal["box"] = Field("box", alias="Kind")
    inside: Annotated["Cat | Box", Field(discriminator="kind")] | None = None


class Stock(BaseModel):
    counts: dict[Level, bool]
    level: Level


@pydantic.with_config(extra="forbid")
@dataclasses.dataclass
class Line:
    sku: constrain_type(str, validation_alias=pydantic.AliasChoices("SKU", "code"), max_length=4)
    total: int = dataclasses.field(init=False, default=0)


class Visit(TypedDict, total=False):
    day: date


class Point(NamedTuple):
    x: bool
    y: Level


class Nested(BaseModel):
    name: str = Field(validation_alias=pydantic.AliasPath("names", 0))


Network = TypeAliasType("Network", ipaddress.IPv4Network)
Checked = TypeAliasType("Checked", Annotated[int, AfterValidator(int), Field(gt=3, lt=9)])
Anything = TypeAliasType("Anything", pydantic.JsonValue)
Tagged = make_configured_model(Literal["b"])
Fresh = TypeAliasType("Fresh", pydantic.NewPath)
NOON = datetime(2024, 2, 29, 12, tzinfo=timezone(timedelta(hours=2)))
UUID4 = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"

# For each type: values that must be allowed, then values that Pydantic rejects.
CASES = {
    "decimal": (Decimal, [1.5, "-1.50", "0"], ["abc", "NaN", ""]),
    "money": (
        constrain_type(Decimal, max_digits=5, decimal_places=2, gt=0),
        [19.99, "999.99", 1],
        [1000, "1.001", 0.001, "0.00", "-1"],
    ),
    "digits": (constrain_type(Decimal, max_digits=2), [99, 9.9, "0.01", 0], [100, "9.99", 0.001]),
    "share": (constrain_type(Decimal, max_digits=2, decimal_places=2), [0.25, "0.0"], [0, "0", 1]),
    "fine bound": (
        constrain_type(Decimal, ge=Decimal("0.1" + "0" * 20 + "1")),
        [0.2],
        [0.1, "0.1"],
    ),
    "steps": (constrain_type(Decimal, multiple_of=Decimal("0.05")), [1.15], [1.16, "1.16"]),
    "float steps": (constrain_type(float, multiple_of=0.01), [19.99], [99999999.07]),
    "binary steps": (constrain_type(float, multiple_of=0.25), [99999999.75], [0.3]),
    "finite": (pydantic.FiniteFloat, [1.5], [10**309]),
    "long decimal": (
        constrain_type(Decimal, max_digits=18),
        [123456.789, "9" * 18],
        [10**18, 1e-19],
    ),
    "sixteen digits": (constrain_type(Decimal, max_digits=16), [123456.789, "9" * 16], [10**16]),
    "tiny decimal": (constrain_type(Decimal, gt=0, lt=1e-3), [1e-05], [0.0, 1e-3]),
    "above exact integers": (constrain_type(float, gt=2**53), [2**53 + 2, 1e16], [2**53 + 1]),
    "below exact integers": (constrain_type(float, lt=-(2**53)), [-(2**53) - 2], [-(2**53) - 1]),
    "float bound on a decimal": (constrain_type(Decimal | None | date, ge=0.1), ["0.2"], ["0.1"]),
    "fractional bound": (constrain_type(int | Literal["a"], gt=0.5), [1], [0, "a"]),
    "finite union": (
        constrain_type(int | float | date, allow_inf_nan=False),
        [1.5],
        ["2024-01-01"],
    ),
    "bounded bool": (constrain_type(bool | int, gt=0), [True, 1], [False, 0]),
    "one or true": (Literal[1] | Literal[True] | Literal[2], [1, True], [3]),
    "fraction": (Fraction, ["-1/3"], ["1/0", "a"]),
    "complex": (complex, ["1.5-2j", "2j"], ["a"]),
    "integer": (int, [-5, 10**20], [1.5]),
    "strict integer": (pydantic.StrictInt, [5], ["5"]),
    "bounded union": (constrain_type(int | float, gt=0, lt=9), [1, 0.5], [0, 9.5]),
    "after a validator": (tuple[Checked, Checked], [[4, 8]], [[4, 3]]),
    "looser bound after a validator": (
        Annotated[int, Field(gt=5), AfterValidator(int), Field(gt=0)],
        [6],
        [5],
    ),
    "bounded literal": (constrain_type(Literal[0, 5] | Level | str, gt=1), [5, 2], [0, 1, "a"]),
    "bounded days": (
        constrain_type(date | datetime, gt=date(2020, 1, 1)),
        ["2020-01-02"],
        ["2020-01-01", "2021-01-01T09:30:00"],
    ),
    "sized union": (
        constrain_type(str | list[bool] | dict[Level, bool] | int, min_length=1, max_length=1),
        ["a", [True], {"1": True}],
        ["", [], {}, [True] * 2, {"1": True, "2": True}, 5],
    ),
    "sized literal": (
        constrain_type(Literal["a", "abc"] | list[bool], max_length=2),
        ["a"],
        ["abc"],
    ),
    "sized anything": (constrain_type(Any, max_length=1), ["a", [1], {}], ["ab", [1, 2], 1, None]),
    "sized after a validator": (
        Annotated[
            tuple[bool, ...] | None, AfterValidator(lambda value: value), Field(max_length=1)
        ],
        [[True]],
        [[True] * 2, None],
    ),
    "sized set": (
        Annotated[set[Level], AfterValidator(set), Field(min_length=2)],
        [[1, 2]],
        [[1, 1], []],
    ),
    "sized pair": (constrain_type(tuple[bool, bool], min_length=1), [[True] * 2], [[True]]),
    "secret bytes": (constrain_type(pydantic.SecretBytes, max_length=2), ["ab"], ["éé"]),
    "digits of a union": (constrain_type(Decimal | bool, max_digits=2), ["99"], [100, True]),
    "sized sequence": (constrain_type(Sequence[bool], min_length=1), [[True]], [[]]),
    "sized defaultdict": (
        constrain_type(defaultdict[Level, bool], max_length=0),
        [{}],
        [{"1": True}],
    ),
    "sized url": (
        constrain_type(pydantic.HttpUrl, max_length=12),
        ["http://a.bc"],
        ["http://a.bcd"],
    ),
    "sized base64": (
        constrain_type(pydantic.Base64Str, min_length=4, max_length=30),
        ["YWJjZA=="],
        ["YWJj", "////////"],
    ),
    "base64 sized twice": (
        constrain_type(constrain_type(pydantic.Base64Bytes, min_length=7), min_length=1),
        ["YWJjZGVmZw=="],
        ["YWJjZA=="],
    ),
    "sized base64 or none": (
        constrain_type(pydantic.Base64Bytes | None, min_length=4),
        ["YWJjZA==", None],
        ["YWJj"],
    ),
    "byte size": (constrain_type(pydantic.ByteSize, gt=5), [6], ["1 apple", 5]),
    "hashable": (Hashable, ["a", 1], [{}, []]),
    "date": (date, ["2024-02-29", "2000-02-29"], ["0000-01-01", "1900-02-29", "2023-04-31"]),
    "time": (time, ["09:30:00", "09:30:00.25+01:00"], ["23:59:60Z"]),
    "afternoon": (constrain_type(time, gt=time(12, tzinfo=UTC)), ["12:00:01Z"], ["13:00:00+02:00"]),
    "datetime": (datetime, ["2024-01-01T09:30:00", "2024-01-01T09:30:00Z"], ["2024-01-01T"]),
    "naive": (pydantic.NaiveDatetime, ["2024-01-01T09:30:00"], ["2024-01-01T09:30:00Z"]),
    "aware": (pydantic.AwareDatetime, ["2024-01-01T09:30:00Z"], ["2024-01-01T09:30:00"]),
    "deadline": (
        constrain_type(datetime, le=NOON),
        ["2024-02-29T10:00:00Z"],
        ["2024-02-29T10:00:01Z"],
    ),
    "timedelta": (timedelta, ["P1DT2H", "-PT1.5S"], ["P", "P9999999999D"]),
    "timeout": (
        constrain_type(timedelta, gt=timedelta(seconds=-1.5), le=timedelta(minutes=1)),
        ["PT60S", "-PT1.499S"],
        ["PT60.001S", "-PT1.5S", "P1D"],
    ),
    "uuid": (UUID, [UUID4], ["a"]),
    "uuid4": (pydantic.UUID4, [UUID4], [UUID4.replace("-4", "-1"), UUID4.replace("-8", "-0")]),
    "url": (pydantic.AnyUrl, ["s3://a/b", "file:///é"], ["http://a.1", "http://xn--a.com"]),
    "http": (
        pydantic.HttpUrl,
        ["https://example.com:8080/a%20b?q=1#top", "http://10.0.0.1", "https://a.jp/東京?o'é#😀"],
        ["ftp://example.com", "http://a:65536", "http://a/" + "😀" * 520],
    ),
    "short url": (
        Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(max_length=12)],
        ["http://a.b/c"],
        ["http://a.b/cd", "http://a.b/é"],
    ),
    "long url": (
        Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(max_length=24)],
        ["http://a.b/c", "http://a.b/😀" + "c" * 9],
        ["http://a.b/😀" + "c" * 10],
    ),
    "encoded url": (
        constrain_type(pydantic.AnyUrl, max_length=100),
        ["http://a.b/😀" + "c" * 76],
        ["http://a.b/😀" + "c" * 78],
    ),
    "file url": (pydantic.FileUrl, ["file:///a/b"], ["http://a"]),
    "dsn": (pydantic.PostgresDsn, ["postgresql+asyncpg://u:p@db:5432/app"], ["postgres://"]),
    "address": (pydantic.IPvAnyAddress, ["10.0.0.1", "::1"], ["a", "010.0.0.1"]),
    "strict address": (
        make_configured_model(ipaddress.IPv4Address, strict=True, str_max_length=7),
        [{"value": "1.1.1.1"}],
        [{"value": "1.1.1.10"}],
    ),
    "interface": (pydantic.IPvAnyInterface, ["10.0.0.1/8", "fe80::1/64"], ["10.0.0.1/33"]),
    "network": (pydantic.IPvAnyNetwork, ["172.16.0.0/12", "2001:db8::/32"], ["1::/8"]),
    "named network": (tuple[Network, Network], [["0.0.0.0/0"] * 2], [["10.0.0.1/8"] * 2]),
    "path": (Path, ["a/b"], [1]),
    "secret": (constrain_type(pydantic.SecretStr, min_length=2, max_length=4), ["ab"], ["a"]),
    "bytes": (constrain_type(bytes, max_length=2), ["ab"], ["éé"]),
    "hex bytes": (
        make_configured_model(constrain_type(bytes, max_length=2), val_json_bytes="hex"),
        [{"value": "00ff"}],
        [{"value": "0"}, {"value": "000000"}],
    ),
    "base64 bytes": (
        make_configured_model(
            constrain_type(bytes, min_length=2, max_length=4), val_json_bytes="base64"
        ),
        [{"value": "YWI"}, {"value": "YWJjZA"}],
        [{"value": "YQ"}, {"value": "YWJjZGU"}],
    ),
    "base64": (pydantic.Base64UrlBytes, ["_w=="], ["a"]),
    "base64 text": (pydantic.Base64Str, ["aGk="], ["/w=="]),
    "search": (constrain_type(str, pattern=r"\d{2}"), ["a12b"], ["1"]),
    "negated class": (constrain_type(str, pattern=r"^[^\w]\D$"), ["-a"], ["éa", "-٣"]),
    "spaces": (constrain_type(str, pattern=r"^\S\s$"), ["é "], ["\x85 ", "a\ufeff"]),
    "stripped": (pydantic.constr(strip_whitespace=True, min_length=2), ["a b"], [" a", "a\x85"]),
    "pattern after a validator": (
        Annotated[str, AfterValidator(str), Field(pattern="^a+$")],
        ["aa"],
        ["b"],
    ),
    "enum": (Shape, ["round", 4], [[0, 0]]),
    "literal": (Literal["a", 1, None, Shape.ROUND], ["a", 1, None], ["round"]),
    "set": (constrain_type(set[int], min_length=1), [[1], [1, 1]], [[]]),
    "set of anything": (frozenset, [[1, "a"]], [[[1]]]),
    "set of a union": (set[int | list[int]], [[1]], [[[1]]]),
    "set of json": (set[pydantic.JsonValue], [[1, "a", None]], [[[]], [{}]]),
    "set of an alias": (set[tuple[Anything, Anything]], [[[1, "a"]]], [[[1, []]]]),
    "set of one tag": (
        set[constrain_type(make_frozen_model(Literal["a"]) | Tagged, discriminator="value")],
        [[{"value": "a"}]],
        [[{"value": "b"}], [{"value": "c"}]],
    ),
    "set of tuples": (set[tuple[Any, ...]], [[[1, "a"]]], [[[[]]]]),
    "set of models": (
        set[make_frozen_model(list[int] | None)],
        [[{"value": None}]],
        [[{"value": []}]],
    ),
    "unhashable default": (set[make_frozen_model(tuple[int, ...], [])], [[{"value": [1]}]], [[{}]]),
    "set of converted lists": (set[Annotated[list[int], AfterValidator(tuple)]], [[[1]]], [[1]]),
    "equal items": (constrain_type(set[Literal[1, True, 2]], min_length=2), [[2, 1]], [[1, True]]),
    "equal numbers": (constrain_type(set[bool | Level], min_length=2), [[True, 2]], [[1, True]]),
    "equal keys": (
        constrain_type(dict[bool | Level, None], min_length=2),
        [{"true": None, "2": None}],
        [{"true": None, "1": None}],
    ),
    "checked keys": (dict[Checked, None], [{"4": None}], [{"3": None}]),
    "float keys": (
        dict[constrain_type(float, gt=0.1), None],
        [{"0.11": None}],
        [{"0.1" + "0" * 20 + "1": None}],
    ),
    "pair": (constrain_type(set[Level], min_length=2), [[2, 1]], [[1, 1]]),
    "tuple": (tuple[Point, deque[bool]], [[[True, 1], []]], [[[True], []]]),
    "int keys": (
        dict[constrain_type(int, ge=-1), bool],
        [{"-1": True}],
        [{"a": True}, {"-2": True}],
    ),
    "enum keys": (Stock, [{"counts": {"1": True}, "level": 2}], [{"counts": {"3": True}}]),
    "mixed keys": (dict[Shape | bool | None, None], [{"round": None, "true": None}], [{"4": None}]),
    "uuid keys": (Counter[UUID], [{UUID4: 1}], [{"a": 1}]),
    "pattern keys": (dict[constrain_type(str, pattern="^a"), None], [{"ab": None}], [{"b": None}]),
    "tagged": (constrain_type(Cat | Box, discriminator="kind"), [{"Kind": "cat"}], [{"level": 1}]),
    "recursive": (Box, [{"inside": {"Kind": "box"}}], [{"inside": {"level": 1}}]),
    "dataclass": (Line, [{"SKU": "a"}], [{"sku": "a"}, {"SKU": "a", "total": 1}]),
    "typed dict": (Visit, [{}, {"day": "2024-01-01"}], [{"day": "0000-01-01"}]),
}


def make_schema_predicate(kind):
    """Return a predicate that validates a value against `kind`'s schema, in decimal arithmetic."""

    def convert_to_decimals(value):
        return json.loads(json.dumps(value), parse_float=Decimal)

    schema = build_model_schema(kind)
    Draft202012Validator.check_schema(schema)
    checker = Draft202012Validator.FORMAT_CHECKER
    validator = Draft202012Validator(convert_to_decimals(schema), format_checker=checker)

    def is_valid(value):
        with localcontext(prec=100):
            return validator.is_valid(convert_to_decimals(value))

    return is_valid


def is_valid_in_pydantic(adapter, value):
    try:
        adapter.validate_json(json.dumps(value))
    except (ValidationError, TypeError):  # A bound on an unsupported type raises TypeError.
        return False
    return True


def assert_same_verdicts(kind, values):
    is_valid, adapter = make_schema_predicate(kind), TypeAdapter(kind)
    assert [
        value for value in values if is_valid(value) != is_valid_in_pydantic(adapter, value)
    ] == []


@pytest.mark.parametrize("name", CASES)
def test_examples(name):
    kind, valid, invalid = CASES[name]
    assert list(filter(make_schema_predicate(kind), valid + invalid)) == valid
    assert_same_verdicts(kind, valid + invalid)


@pytest.mark.parametrize("name", CASES)
def test_pydantic_accepts_random_outputs(byte_vocabulary, name):
    kind = CASES[name][0]
    table = compile_json_schema(kind, byte_vocabulary, Options(max_whitespace=1))
    adapter, rejected = TypeAdapter(kind), []
    for text in sample_texts(table, byte_vocabulary, 40, slack=60):
        try:
            adapter.validate_json(text)
        except ValidationError as error:
            rejected.append((text, error.errors()[0]["msg"]))
    assert rejected == []


@pytest.mark.parametrize("relation", ["gt", "ge", "lt", "le"])
@pytest.mark.parametrize("bound", ["0", "0.09", "-0.5", "9", "-10", "10.50", "1E+2"])
def test_bounds_on_decimal_strings_are_exact(relation, bound):
    integer_parts = ["0", "1", "9", "10", "11", "99", "100", "101", "1000"]
    fractions = ["", ".0", ".08", ".09", ".091", ".4", ".5", ".500", ".501", ".9"]
    texts = ["".join(parts) for parts in product(["", "-"], integer_parts, fractions)]
    texts = [text for text in texts if text not in ("-0", "-0.0")]
    assert_same_verdicts(constrain_type(Decimal, **{relation: Decimal(bound)}), texts)


@pytest.mark.parametrize("relation", ["gt", "ge", "lt", "le"])
def test_bounds_on_dates_and_times_are_exact(relation):
    days = [f"{y}-{m:02}-{d:02}" for y, m, d in product([1999, 2023, 2024], range(14), range(33))]
    assert_same_verdicts(constrain_type(date, **{relation: date(2023, 9, 19)}), days)
    times = [":".join(parts) for parts in product(["08", "09", "10", "59"], repeat=3)]
    for bound in (time(9, 9, 9), time(9, 9, 9, 500)):
        assert_same_verdicts(constrain_type(time, **{relation: bound}), times)


@pytest.mark.parametrize("relation", ["gt", "ge", "lt", "le"])
def test_a_bounded_datetime_keeps_its_zone(relation):
    def list_timestamps(days, zones):
        times = ["00:00:00", "09:59:59", "10:00:00", "10:00:01", "12:00:00", "23:59:59"]
        return [
            f"2024-{day}T{time_text}{zone}" for day, time_text, zone in product(days, times, zones)
        ]

    near_days, zones = ["02-28", "02-29", "03-01"], ["Z", "+02:00", "-05:30", "+23:59", "-23:59"]
    zoned = constrain_type(datetime, **{relation: NOON})
    assert_same_verdicts(zoned, list_timestamps(near_days, zones[:2]))
    assert_same_verdicts(zoned, list_timestamps(["02-27", "03-02"], zones))
    naive = constrain_type(datetime, **{relation: NOON.replace(tzinfo=None)})
    assert_same_verdicts(naive, list_timestamps(near_days, ["", *zones]))
    times = [
        time_text + zone for time_text, zone in product(["09:00:00", "11:00:00"], ["", *zones])
    ]
    assert_same_verdicts(constrain_type(time, **{relation: time(10)}), times)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (pydantic.FutureDate, "date in the future"),
        (pydantic.FilePath, "checked on the disk"),
        (pydantic.SocketPath, "checked on the disk"),
        (
            make_configured_model(list[pydantic.NewPath]),
            "^Configured.value: a path that is checked",
        ),
        (tuple[Fresh, Fresh], "^Fresh: a path"),
        (re.Pattern[bytes], "a pattern of bytes"),
        (constrain_type(Path, max_length=3), "max_length on this type"),
        (constrain_type(bytes | str, max_length=2), "str and bytes, which read the same JSON"),
        (constrain_type(set[bool] | list[bool], min_length=2), "list and set, which read the same"),
        (constrain_type(int | Decimal, max_digits=3), "put the bound on each choice"),
        (constrain_type(Cat | dict[str, str], max_length=1), "dict and model"),
        (constrain_type(pydantic.Base64Str | str, min_length=4), "which read the same JSON"),
        (constrain_type(int | str, gt=0) | date, "cannot take it, inside a union"),
        (constrain_type(int | float, multiple_of=0.1), "put multiple_of on the float itself"),
        (set[tuple[int, ...] | list[int]], "a set of a union of tuple and list"),
        (
            make_configured_model(set[make_frozen_model(list[int])]),
            "^Configured.value: a set of Frozen, which is not",
        ),
        (set[pydantic.RootModel[int] | float], "a set of a union of float and root-model"),
        (constrain_type(bytes | Path, max_length=1), "bytes and path"),
        (constrain_type(constrain_type(bool, max_digits=1) | str, max_length=3), "inside a union"),
        (
            constrain_type(constrain_type(bool | bytes, union_mode="left_to_right"), max_length=1),
            "bytes and bool",
        ),
        (set[Sequence[int]], "list, which is not hashable"),
        (ZoneInfo, "zoneinfo"),
        (pydantic.Json[int], "JSON inside a string"),
        (Literal[b"a"], "cannot read from JSON"),
        (type[int], "a class"),
        (Nested, "validate_by_name"),
        (constrain_type(Fraction, gt=0), "Fraction"),
        (constrain_type(pydantic.Base64Str | bool, pattern="a"), "pattern on decoded text"),
        (pydantic.ImportString, "ImportString"),
        (set[Cat], "Cat, which is not hashable"),
        (set[list[int]], "list, which is not hashable"),
        (constrain_type(pydantic.HttpUrl, min_length=20), "min_length on a URL"),
        (constrain_type(Cat | bool, max_length=1), "max_length on this type"),
        (make_configured_model(pydantic.json_schema.SkipJsonSchema[int]), "give it a default"),
    ],
)
def test_unsupported_types_report_the_cause(kind, message):
    with pytest.raises(UnsupportedError, match=message):
        build_model_schema(kind)


@pytest.mark.parametrize("pattern", ["[[:alpha:]]", "[a-z&&b]", "[^]a]", r"\x{41}", r"[a\x{41}]"])
def test_a_pattern_that_ecma_would_misread_is_rejected(pattern):
    with pytest.raises(UnsupportedError, match="in the pattern"):
        build_model_schema(constrain_type(str, pattern=pattern))


@pytest.mark.parametrize(
    ("name", "is_subset"),
    [
        *product(["http", "deadline", "timeout", "network", "bytes", "base64 text"], [True]),
        *product(["steps", "float steps", "negated class"], [True]),
        *product(["money", "datetime", "uuid4", "search", "sized union", "base64"], [False]),
    ],
)
def test_a_schema_that_excludes_valid_values_is_reported(byte_vocabulary, name, is_subset):
    narrowings = compile_json_schema(CASES[name][0], byte_vocabulary).metadata.source.narrowings
    assert any(narrowing.kind == "subset" for narrowing in narrowings) == is_subset


def test_a_custom_schema_makes_a_type_supported():
    custom_schema = {"type": "string", "pattern": "^2999-01-01$"}
    assert (
        build_model_schema(Annotated[pydantic.FutureDate, pydantic.WithJsonSchema(custom_schema)])
        == custom_schema
    )


@pytest.mark.parametrize("kind", [pydantic.EmailStr, pydantic.NameEmail])
def test_email_addresses(byte_vocabulary, kind):
    pytest.importorskip("email_validator")
    valid = ["o'brien@example.com", "a.b+c=d@x-y.co.uk"]
    assert all(map(make_schema_predicate(kind), valid))
    assert_same_verdicts(kind, [*valid, "a..b@example.com", "a@b", "a@b.test", "a(b@c.de"])
    table, adapter = compile_json_schema(kind, byte_vocabulary), TypeAdapter(kind)
    texts = sample_texts(table, byte_vocabulary, 60, slack=60)
    assert all(is_valid_in_pydantic(adapter, json.loads(text)) for text in texts)


@pytest.mark.parametrize("kind", [re.Match, list["Undefined"]])  # noqa: F821
def test_a_type_without_a_schema(kind):
    with pytest.raises(CompileError, match="has no JSON Schema"):
        build_model_schema(kind)


def test_without_pydantic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(CompileError, match=r"Line needs Pydantic; install lmfe-compile\[pydantic"):
        build_model_schema(Line)
