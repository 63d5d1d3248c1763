"""jsonschema as the oracle, with decimal `multipleOf` and ECMA-262 patterns."""

import json
from fractions import Fraction
from functools import cache
from types import SimpleNamespace
from unittest import mock

import regress
from jsonschema import Draft202012Validator, ValidationError, validators


@cache
def _compile_ecma_regex(pattern):
    try:
        return regress.Regex(pattern, "u")
    except regress.RegressError:
        return regress.Regex(pattern)


_ECMA = SimpleNamespace(search=lambda pattern, text: _compile_ecma_regex(pattern).find(text))


def _validate_multiple_of(validator, divisor, instance, schema):
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(divisor)):
        yield ValidationError(f"{instance} is not a multiple of {divisor}")


def _reject_constant(name):
    raise ValueError(f"{name} is not JSON")


def list_validation_errors(schema, text):
    """Return the messages of the errors that make `text` an invalid instance of `schema`."""
    draft = validators.validator_for(schema, default=Draft202012Validator)
    instance = json.loads(text, parse_constant=_reject_constant)
    with (
        mock.patch.dict(draft.VALIDATORS, multipleOf=_validate_multiple_of),
        mock.patch("jsonschema._keywords.re", _ECMA),
        mock.patch("jsonschema._utils.re", _ECMA),
    ):
        validator = draft(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        return [error.message for error in validator.iter_errors(instance)]
