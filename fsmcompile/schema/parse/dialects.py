"""The drafts of JSON Schema: the keywords of each, and the valid values of each keyword."""

from collections.abc import Callable
from difflib import get_close_matches
from enum import Enum, IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from fsmruntime.metadata import NarrowingKind


class Draft(IntEnum):
    D4 = 4
    D6 = 6
    D7 = 7
    D2019 = 2019
    D2020 = 2020
    UNSTATED = 9999  # 2020-12, plus the unambiguous syntax of older drafts and OpenAPI


_DRAFTS_BY_URI = {
    "json-schema.org/draft-04/schema": Draft.D4,
    "json-schema.org/draft-06/schema": Draft.D6,
    "json-schema.org/draft-07/schema": Draft.D7,
    "json-schema.org/draft/2019-09/schema": Draft.D2019,
    "json-schema.org/draft/2020-12/schema": Draft.D2020,
}


def parse_draft_uri(uri: Any) -> Draft | None:
    """Return the draft that the `$schema` value `uri` identifies, or None if it is unknown."""
    return _DRAFTS_BY_URI.get(uri.partition("://")[2].rstrip("#")) if isinstance(uri, str) else None


def get_draft(schema: Any, inherited: Draft) -> Draft:
    """Return the draft that `schema` declares, or `inherited` if it declares no known draft."""
    return (isinstance(schema, dict) and parse_draft_uri(schema.get("$schema"))) or inherited


# Annotations in schemas generated from Python types. They describe the valid values that the schema
# excludes, and the Python validators that it does not enforce. Each is reported as a narrowing of
# the kind given here.
SUBSET_KEYWORD = "x-lmfe-subset"
VALIDATOR_KEYWORD = "x-lmfe-validator"
ANNOTATION_KINDS: dict[str, NarrowingKind] = {
    SUBSET_KEYWORD: "subset",
    VALIDATOR_KEYWORD: "validator",
}

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return value in TYPE_NAMES or (
        isinstance(value, list) and all(name in TYPE_NAMES for name in value)
    )


class SubschemaLayout(Enum):
    """Where a keyword's value contains subschemas."""

    NONE = 0
    SCHEMAS = 1  # the value is a subschema or a list of subschemas
    MAP = 2  # the value maps names to subschemas, or to lists of property names
    REFERENCE = 3


class ValueShape(NamedTuple):
    """The valid values of a keyword. `expected` describes them in error messages."""

    expected: str
    is_valid: Callable[[Any], bool]
    subschema_layout: SubschemaLayout = SubschemaLayout.NONE


_ANY = ValueShape("anything", lambda value: True)
_BOOLEAN = ValueShape("true or false", lambda value: isinstance(value, bool))
_STRING = ValueShape("a string", lambda value: isinstance(value, str))
_LIST = ValueShape("an array", lambda value: isinstance(value, list))
_STRING_LIST = ValueShape("an array of strings", _is_string_list)
_NUMBER = ValueShape("a number", _is_number)
_EXCLUSIVE = ValueShape("a number", lambda value: isinstance(value, int | float))
_POSITIVE = ValueShape("a number above 0", lambda value: _is_number(value) and value > 0)
_COUNT = ValueShape(
    "an integer, 0 or more", lambda value: _is_number(value) and 0 <= value == int(value)
)
_TYPE = ValueShape(f"one or a list of {', '.join(TYPE_NAMES)}", _is_type)
_REFERENCE = _STRING._replace(subschema_layout=SubschemaLayout.REFERENCE)
_SCHEMA = ValueShape(
    "a schema", lambda value: isinstance(value, dict | bool), SubschemaLayout.SCHEMAS
)
_SCHEMAS = ValueShape("an array of schemas", _LIST.is_valid, SubschemaLayout.SCHEMAS)
_ITEMS = ValueShape(
    "a schema", lambda value: isinstance(value, dict | bool | list), SubschemaLayout.SCHEMAS
)


def _make_map_shape(expected: str, *shapes: ValueShape) -> ValueShape:
    """Return the shape of an object whose values each have one of `shapes`."""

    def is_valid(value: Any) -> bool:
        return isinstance(value, dict) and all(
            any(shape.is_valid(member) for shape in shapes) for member in value.values()
        )

    return ValueShape(f"an object whose values are {expected}", is_valid, SubschemaLayout.MAP)


_SCHEMA_MAP = _make_map_shape("schemas", _SCHEMA)


class Keyword(NamedTuple):
    """A keyword's value shape, and the inclusive range of drafts that define the keyword."""

    shape: ValueShape
    first_draft: Draft = Draft.D4
    last_draft: Draft = Draft.D2020

    def is_in_draft(self, draft: Draft) -> bool:
        return self.first_draft <= draft <= self.last_draft or draft is Draft.UNSTATED


KEYWORDS = {
    "$ref": Keyword(_REFERENCE),
    "$dynamicRef": Keyword(_REFERENCE, Draft.D2020),
    "$recursiveRef": Keyword(_REFERENCE, Draft.D2019, Draft.D2019),
    "type": Keyword(_TYPE),
    "nullable": Keyword(_ANY),
    "discriminator": Keyword(_ANY, Draft.UNSTATED),
    "enum": Keyword(_LIST),
    "const": Keyword(_ANY, Draft.D6),
    "allOf": Keyword(_SCHEMAS),
    "anyOf": Keyword(_SCHEMAS),
    "oneOf": Keyword(_SCHEMAS),
    "not": Keyword(_SCHEMA),
    "if": Keyword(_SCHEMA, Draft.D7),
    "then": Keyword(_SCHEMA, Draft.D7),
    "else": Keyword(_SCHEMA, Draft.D7),
    "minimum": Keyword(_NUMBER),
    "maximum": Keyword(_NUMBER),
    "exclusiveMinimum": Keyword(_EXCLUSIVE),
    "exclusiveMaximum": Keyword(_EXCLUSIVE),
    "multipleOf": Keyword(_POSITIVE),
    "minLength": Keyword(_COUNT),
    "maxLength": Keyword(_COUNT),
    "pattern": Keyword(_STRING),
    "format": Keyword(_STRING),
    "items": Keyword(_ITEMS),
    "prefixItems": Keyword(_SCHEMAS, Draft.D2020),
    "additionalItems": Keyword(_SCHEMA, last_draft=Draft.D2019),
    "unevaluatedItems": Keyword(_SCHEMA, Draft.D2019),
    "contains": Keyword(_SCHEMA, Draft.D6),
    "minContains": Keyword(_COUNT, Draft.D2019),
    "maxContains": Keyword(_COUNT, Draft.D2019),
    "minItems": Keyword(_COUNT),
    "maxItems": Keyword(_COUNT),
    "uniqueItems": Keyword(_BOOLEAN),
    "properties": Keyword(_SCHEMA_MAP),
    "patternProperties": Keyword(_SCHEMA_MAP),
    "additionalProperties": Keyword(_SCHEMA),
    "unevaluatedProperties": Keyword(_SCHEMA, Draft.D2019),
    "propertyNames": Keyword(_SCHEMA, Draft.D6),
    "required": Keyword(_STRING_LIST),
    "minProperties": Keyword(_COUNT),
    "maxProperties": Keyword(_COUNT),
    "dependencies": Keyword(
        _make_map_shape("schemas or arrays of strings", _SCHEMA, _STRING_LIST), last_draft=Draft.D7
    ),
    "dependentRequired": Keyword(_make_map_shape("arrays of strings", _STRING_LIST), Draft.D2019),
    "dependentSchemas": Keyword(_SCHEMA_MAP, Draft.D2019),
}

# Constraints of draft 3 and before, which later drafts ignore.
OBSOLETE_KEYWORDS = ("divisibleBy", "disallow", "extends")

_KEYWORDS_BY_FOLDED_NAME = {name.lower().lstrip("$"): name for name in KEYWORDS}


@lru_cache(maxsize=4096)
def suggest_keyword(name: str) -> str | None:
    """Return the keyword of which `name` is probably a misspelling, or None."""
    folded = name.lower().replace("_", "").replace("-", "")
    matches = get_close_matches(folded, _KEYWORDS_BY_FOLDED_NAME, n=1, cutoff=0.88)
    return _KEYWORDS_BY_FOLDED_NAME[matches[0]] if matches and not name.startswith("_") else None
