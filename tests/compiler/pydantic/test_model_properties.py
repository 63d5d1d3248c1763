"""Pydantic accepts whatever the table of a randomly generated model allows."""

import enum
import json
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import make_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, ConfigDict, Field, TypeAdapter
from pydantic_core import SchemaError
from typing_extensions import TypeAliasType, TypedDict

from fsmcompile import Options, compile_json_schema
from fsmcompile.errors import CompileError
from tests.support.walks import accepts_bytes, sample_texts

NAMES = ["a", "b", "c"]
KEYS = [*NAMES, "d"]
VALUES = [None, True, 0, 1, 2.5, "", "1", "é", [], [1, True], ["x"], {}, {"a": "x"}]
Level = enum.IntEnum("Level", {"LOW": 0, "HIGH": 1})
Color = enum.Enum("Color", {"RED": "red", "ONE": "1"})

NUMBERS = [int, float, Decimal, Level, Literal[1, True, 2], bool]
TEXTS = [str, bytes, Literal["a", "1", "abc"], Color, Path, pydantic.SecretStr, pydantic.HttpUrl]
OTHERS = [None, Any, pydantic.JsonValue, date, datetime, timedelta, IPv4Address]
KEY_TYPES = [str, int, float, bool, Level, bool | Level, Literal["a", "b"], date]
NUMBER_BOUNDS = [
    *({relation: bound} for relation in ("gt", "le") for bound in (0, 1, 0.1, 2**53, -(2**60))),
    *({"multiple_of": step} for step in (3, 0.5, 0.1)),
    {"max_digits": 3},
    {"max_digits": 4, "decimal_places": 2},
    {"allow_inf_nan": False},
]
LENGTHS = [{"min_length": 1}, {"min_length": 2}, {"max_length": 1}, {"max_length": 3}]
SETTINGS = [
    {"extra": "allow"},
    {"extra": "forbid"},
    {"validate_by_name": True},
    {"validate_by_name": True, "validate_by_alias": False},
    {"validate_default": True},
    {"strict": True},
    {"frozen": True},
    {"use_enum_values": True},
    {"str_strip_whitespace": True},
    {"str_min_length": 1},
    {"str_max_length": 2},
    {"allow_inf_nan": False},
]


def generate_union(rng, depth):
    union = Union[tuple(generate_type(rng, depth) for _ in range(rng.randint(2, 3)))]  # noqa: UP007
    return Annotated[union, Field(union_mode="left_to_right")] if rng.random() < 0.2 else union


def generate_type(rng, depth):
    def generate_inner():
        return generate_type(rng, depth - 1)

    def maybe_add_bound(kind, bounds):
        return Annotated[kind, Field(**rng.choice(bounds))] if rng.random() < 0.5 else kind

    factories = [
        lambda: maybe_add_bound(rng.choice(NUMBERS), NUMBER_BOUNDS),
        lambda: maybe_add_bound(rng.choice(TEXTS), LENGTHS),
        lambda: rng.choice(NUMBERS + TEXTS + OTHERS),
    ]
    nested = [
        lambda: maybe_add_bound(
            rng.choice([list, deque, set, frozenset])[generate_inner()], LENGTHS
        ),
        lambda: maybe_add_bound(tuple[generate_inner(), rng.choice([..., int])], LENGTHS),
        lambda: maybe_add_bound(
            dict[maybe_add_bound(rng.choice(KEY_TYPES), NUMBER_BOUNDS), generate_inner()], LENGTHS
        ),
        lambda: maybe_add_bound(
            generate_union(rng, depth - 1), rng.choice([NUMBER_BOUNDS, LENGTHS])
        ),
        lambda: set[generate_union(rng, depth - 1)],
        lambda: generate_class(rng, depth - 1),
        lambda: generate_tagged_union(rng, depth - 1),
        lambda: maybe_add_bound(Sequence[generate_inner()] | None, LENGTHS),
        lambda: tuple[(TypeAliasType("Shared", generate_inner()),) * 2],
        lambda: pydantic.RootModel[generate_inner()],
        lambda: NamedTuple("Row", [("a", generate_inner())]),
    ]
    return rng.choice(factories + nested * (depth > 0))()


def generate_field(rng, depth):
    paths = [*KEYS, AliasPath(rng.choice(KEYS), rng.choice([0, 1, -1, "a"]))]
    aliases = [None, None, rng.choice(KEYS), AliasChoices(*rng.sample(paths, 2))]
    default = {"default": rng.choice(VALUES)} if rng.random() < 0.5 else {}
    field = Field(validation_alias=rng.choice(aliases), **default)
    return Annotated[generate_type(rng, depth), field]


def generate_tagged_union(rng, depth):
    field = Field(alias=rng.choice([None, "c"]))
    one, other = (generate_class(rng, depth, d=Annotated[Literal[tag], field]) for tag in ("", "1"))
    return Annotated[one | other, Field(discriminator="d")]


def generate_class(rng, depth, **fields):
    fields |= {name: generate_field(rng, depth) for name in NAMES[: rng.randint(0, 3)]}
    config = ConfigDict()
    for setting in rng.sample(SETTINGS, rng.randint(0, 3)):
        config |= setting
    kind = rng.choice(["model", "model", "dataclass", "typed dict"])
    if kind == "model":
        return pydantic.create_model("Model", __config__=config, **fields)
    frozen = config.pop("frozen", False)
    if kind == "dataclass":
        return pydantic.with_config(config)(make_dataclass("Data", fields.items(), frozen=frozen))
    return pydantic.with_config(config)(TypedDict("Typed", fields))


def generate_adapter(rng):
    """Return a random type that Pydantic can build, and its adapter."""
    while True:
        try:
            kind = rng.choice([generate_class, generate_type])(rng, rng.randint(1, 2))
            return kind, TypeAdapter(kind)
        except (RuntimeError, TypeError, SchemaError):
            continue


def sample_outputs(table, vocabulary):
    """Return random outputs, and their accepted edits, since sampling rarely hits a given key."""
    texts = sample_texts(table, vocabulary, 12, slack=30)
    objects = [value for value in map(json.loads, texts[:2]) if isinstance(value, dict)]
    edits = [{**document, key: value} for document in objects for key in KEYS for value in VALUES]
    serialized = (
        json.dumps(document, separators=(",", ":"), ensure_ascii=False) for document in edits
    )
    return texts + [text for text in serialized if accepts_bytes(table, text)]


def find_rejected_outputs(seed, vocabulary):
    """Return the outputs that Pydantic rejects for `seed`'s type; None if it does not compile."""
    kind, adapter = generate_adapter(random.Random(seed))
    options = Options(max_whitespace=0, max_depth=2, extra_properties=seed % 4 == 0)
    try:
        table = compile_json_schema(kind, vocabulary, options)
    except CompileError:
        return None
    rejected = []
    for text in sample_outputs(table, vocabulary):
        try:
            adapter.validate_json(text)
        except (ValueError, TypeError) as error:
            rejected.append((text, str(error)))
    return rejected


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_pydantic_accepts_the_outputs_of_random_models(byte_vocabulary, first_seed):
    results = {
        seed: find_rejected_outputs(seed, byte_vocabulary)
        for seed in range(first_seed, first_seed + 50)
    }
    assert {seed: rejected[0] for seed, rejected in results.items() if rejected} == {}
    assert sum(rejected is not None for rejected in results.values()) >= 25
