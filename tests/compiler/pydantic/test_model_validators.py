"""The artifact names each of the user's functions that may reject an output."""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from annotated_types import Predicate
from pydantic import AfterValidator, BaseModel, Field, Tag, field_validator, model_validator
from pydantic.experimental.pipeline import validate_as

from fsmcompile import compile_json_schema


def check_even(value):
    return value


class Address(BaseModel):
    city: str

    @model_validator(mode="before")
    @classmethod
    def clean_input(cls, data):
        return data


class Order(BaseModel):
    home: Address
    work: Address
    total: int = Field(0, alias="Total")
    _seen: bool = False

    @field_validator("total", "work")
    @classmethod
    def check_value(cls, value):
        return value

    @model_validator(mode="after")
    def check_total(self):
        return self


class Hooked(BaseModel):
    def __init__(self, **data):
        super().__init__(**data)

    def model_post_init(self, context):
        pass


@dataclasses.dataclass
class Span:
    start: int

    def __post_init__(self):
        pass


class Plain(BaseModel, use_enum_values=True):
    level: enum.Enum("Level", ["LOW"])
    url: pydantic.HttpUrl
    secret: pydantic.SecretStr
    path: Path
    address: IPv4Address
    data: pydantic.Base64Bytes
    amount: int | float = Field(gt=0)
    items: Sequence[pydantic.JsonValue]
    counts: defaultdict[str, int]
    _seen: bool = False


def get_reported_validators(kind, vocabulary):
    """Return the function names in the `validator` narrowings of `kind`, keyed by pointer."""
    names_by_pointer = {}
    for narrowing in compile_json_schema(kind, vocabulary).metadata.source.narrowings:
        if narrowing.kind == "validator":
            assert narrowing.option is None
            names = [detail.split()[3] for detail in narrowing.detail.split("; ")]
            names_by_pointer[narrowing.pointer.removesuffix("/x-lmfe-validator")] = names
    return names_by_pointer


def test_validators_are_reported_at_their_field_or_model(byte_vocabulary):
    assert get_reported_validators(Order, byte_vocabulary) == {
        "": ["Order.check_total"],
        "/$defs/Address": ["Address.clean_input"],
        "/properties/work": ["Order.check_value"],
        "/properties/Total": ["Order.check_value"],
    }


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            Annotated[int, AfterValidator(abs), AfterValidator(partial(check_even))],
            ["abs", "check_even"],
        ),
        (Annotated[int, pydantic.PlainValidator(check_even)], ["check_even"]),
        (Annotated[int, AfterValidator(check_even), Field(gt=0)], ["check_even"]),
        (
            Annotated[int, AfterValidator(check_even), pydantic.WithJsonSchema({"const": 2})],
            ["check_even"],
        ),
        (Annotated[int, Predicate(check_even)], ["check_even"]),
        (Annotated[int, validate_as(int).transform(check_even)], ["check_even"]),
        (
            Annotated[
                Annotated[int, Tag("a")] | Annotated[str, Tag("b")],
                pydantic.Discriminator(check_even),
            ],
            ["check_even"],
        ),
        (Hooked, ["Hooked.__init__", "Hooked.model_post_init"]),
        (Span, ["Span.__post_init__"]),
    ],
)
def test_each_kind_of_user_function_is_reported(byte_vocabulary, kind, names):
    assert get_reported_validators(kind, byte_vocabulary) == {"": names}


def test_a_v1_validator_is_reported(byte_vocabulary):
    with pytest.warns(pydantic.PydanticDeprecatedSince20):
        check = pydantic.validator("a")(lambda cls, value: value)
    kind = pydantic.create_model("Old", __validators__={"check": check}, a=int)
    assert get_reported_validators(kind, byte_vocabulary) == {"/properties/a": ["<lambda>"]}


def test_builtin_validators_are_not_reported(byte_vocabulary):
    assert get_reported_validators(Plain, byte_vocabulary) == {}
