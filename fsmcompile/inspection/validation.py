"""Validate a value with the jsonschema library, which shares no code with the compiler."""

import re
import textwrap
from fractions import Fraction
from functools import reduce
from math import inf
from typing import Any, NamedTuple

from referencing.exceptions import Unresolvable

from fsmcompile.inputs import Input
from fsmcompile.schema.parse.dialects import Draft, get_draft
from fsmcompile.schema.parse.document import join_pointer
from fsmcompile.schema.parse.resources import get_specification

_MAX_REASON_LENGTH = 200


class ValidationFailure(NamedTuple):
    """A schema keyword that a value violates. `pointer` is a JSON pointer into the value."""

    pointer: str
    keyword: str
    reason: str


def find_validation_failures(source: Input, value: Any) -> list[ValidationFailure]:
    """Return the violations of the schema `source` by `value`.

    The list is empty if `value` is valid, or if jsonschema cannot process the schema or the value.
    """
    from jsonschema.exceptions import UnknownType, best_match
    from jsonschema.validators import Draft202012Validator, validator_for

    schema, uri = source.content.value, source.references.base_uri or "urn:schema"
    resource = get_specification(get_draft(schema, Draft.UNSTATED)).create_resource(schema)
    registry = source.references.make_registry().with_resource(uri, resource)
    validator_class = validator_for(schema, Draft202012Validator)
    validator = validator_class(
        {"$ref": uri}, registry=registry, format_checker=validator_class.FORMAT_CHECKER
    )
    try:
        errors = [
            best_match([error])
            for error in validator.iter_errors(value)
            if not _is_rounding_error(error)
        ]
    # The compiler supports ECMA-262 patterns and syntax of older drafts that jsonschema rejects.
    except (re.error, Unresolvable, UnknownType, AttributeError, TypeError, RecursionError):
        return []
    except OverflowError:  # `multipleOf` divided a number that exceeds the range of a float.
        return []
    return [
        ValidationFailure(
            reduce(join_pointer, error.absolute_path, ""),
            str(error.validator),
            textwrap.shorten(error.message, _MAX_REASON_LENGTH),
        )
        for error in errors
    ]


def _is_rounding_error(error: Any) -> bool:
    """Return whether `error` is a `multipleOf` failure that is only due to float rounding.

    jsonschema divides in binary floating point, so it reports that 19.99 is not a multiple of 0.01.
    """
    if error.validator != "multipleOf" or error.instance in (inf, -inf):
        return False
    return Fraction(str(error.instance)) % Fraction(str(error.validator_value)) == 0
