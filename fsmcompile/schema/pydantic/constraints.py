"""Bounds that Pydantic checks in Python, after it has validated a value.

If a bound follows a union or a validator, Pydantic wraps the type in a function that checks the
bound, and emits a JSON Schema keyword that may not apply to the value's type. That function raises
`TypeError` for a type that it does not support, such as `None` for a length, so such types are
excluded.
"""

import math
from collections.abc import Container
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import permutations, product
from typing import Any

from pydantic_core import core_schema

from fsmcompile.schema.pydantic.checks import (
    MAPPING_KINDS,
    SEQUENCE_KINDS,
    SET_KINDS,
    PostValidationCheck,
    can_overlap,
)
from fsmcompile.schema.pydantic.core_schemas import (
    CoreSchema,
    CoreSchemaGraph,
    get_builtin_validator,
    get_builtin_validator_name,
    get_choices,
    get_enumerated_values,
    get_kind,
)
from fsmcompile.schema.pydantic.scalars import (
    BOUNDS,
    EXACT_INTEGERS,
    NORMALISED,
    is_exact_in_binary,
    make_unsupported_error,
)

LENGTH_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems")
_LENGTH_BOUNDS = {"min_length", "max_length"}
_DIGIT_BOUNDS = {"max_digits", "decimal_places"}
_NUMERIC_BOUNDS = {*BOUNDS, *_DIGIT_BOUNDS, "multiple_of", "allow_inf_nan"}

_URL_KINDS = ("url", "multi-host-url")
_SIZED_KINDS = {
    "str",
    "bytes",
    "function-plain",
    *_URL_KINDS,
    *SEQUENCE_KINDS,
    *SET_KINDS,
    *MAPPING_KINDS,
} - {"named-tuple"}
_NUMBER_KINDS = {"int", "float", "decimal", "fraction"}


def get_post_validation_bounds(core: CoreSchema) -> dict[str, Any]:
    """Return the bounds that `core` checks by name, or {} if it is not such a wrapper."""
    if get_builtin_validator_name(core) == "forbid_inf_nan_check":
        return {"allow_inf_nan": False}
    keywords = getattr(get_builtin_validator(core), "keywords", {})
    return {
        key: bound for key, bound in keywords.items() if key in _LENGTH_BOUNDS | _NUMERIC_BOUNDS
    }


def push_down_bounds(core: CoreSchema, graph: CoreSchemaGraph) -> CoreSchema:
    """Return `core` with its post-validation bounds applied to its leaf types."""
    if not (bounds := get_post_validation_bounds(core)):
        return core
    metadata = core.get("metadata", {})
    original_updates = metadata.get("pydantic_js_updates", {}).items()
    updates = {
        key: value
        for key, value in original_updates
        if key not in (*LENGTH_KEYWORDS, *_NUMERIC_BOUNDS)
    }
    restricted = _BoundsCheck(core, graph).restrict_schema(core["schema"])
    return {
        **core,
        "schema": restricted or core_schema.invalid_schema(metadata={"bounds": [*bounds]}),
        "metadata": {**metadata, "pydantic_js_updates": updates},
    }


def check_unions(
    root: CoreSchema, graph: CoreSchemaGraph, non_raising: dict[int, CoreSchema]
) -> None:
    """Reject a union in `root` if one choice may raise `TypeError` on JSON for another choice.

    Pydantic tries the next choice only after a validation error. `non_raising` contains, by `id()`,
    the schemas that earlier calls have checked, and is updated.
    """
    unions = [get_choices(layer) for layer in graph.iter_layers(root) if layer["type"] == "union"]
    for choice, other_choice in (pair for union in unions for pair in permutations(union, 2)):
        if id(other_choice) in non_raising:
            continue
        if any(
            can_overlap(*leaf_pair, lax=True)
            for leaf_pair in product(graph.get_leaves(choice), graph.get_leaves(other_choice))
        ):
            for core in graph.iter_descendants(other_choice, non_raising):
                if not get_post_validation_bounds(core):
                    continue
                if (check := _BoundsCheck(core, graph)).can_raise(core):
                    subject = f"{check.subject} a type that cannot take it, inside a union,"
                    raise make_unsupported_error(subject, check.remedy)


class _BoundsCheck(PostValidationCheck):
    remedy = "put the bound on each choice"

    def __init__(self, core: CoreSchema, graph: CoreSchemaGraph) -> None:
        super().__init__(graph)
        self._check, self._bounds = get_builtin_validator(core), get_post_validation_bounds(core)
        self.subject = f"{' and '.join(self._bounds)} on"

    def is_satisfied_by(self, value: object) -> bool:
        try:
            self._check(value)
        except (TypeError, ValueError):
            return False
        return True

    def can_raise(self, core: CoreSchema) -> bool:
        """Return whether the check raises `TypeError` for some value of `core`."""
        for leaf in self.graph.get_leaves(core):
            values = get_enumerated_values(leaf)
            if not values and not self._is_supported_kind(get_kind(leaf)):
                return True
            for _, value in self.graph.parse_values(leaf, values) if values else ():
                try:
                    self._check(value)
                except ValueError:
                    continue
                except TypeError:
                    return True
        return False

    def _is_supported_kind(self, kind: str) -> bool:
        return all(kind in _get_supported_kinds(key, bound) for key, bound in self._bounds.items())

    def restrict_leaf(self, core: CoreSchema) -> CoreSchema | None:
        kind, bounds = get_kind(core), self._bounds
        if not self._is_supported_kind(kind):
            return None
        if isinstance(step := bounds.get("multiple_of"), float):
            if not is_exact_in_binary(step):
                remedy = "put multiple_of on the float itself, before any validator"
                raise make_unsupported_error(
                    f"multiple_of={step} after a union or a validator", remedy
                )
            if kind == "int":  # The remainder is computed in floating point.
                bounds = {**bounds, "ge": -EXACT_INTEGERS, "le": EXACT_INTEGERS}
        if kind in _URL_KINDS:
            core = {**core, NORMALISED: True}
        bounds = {key: _convert_bound(kind, key, bound) for key, bound in bounds.items()}
        tightened = {
            key: _select_tighter_bound(key, core.get(key, bound), bound)
            for key, bound in bounds.items()
        }
        return {**core, **tightened}

    def is_preserved(self, intended: CoreSchema, competitor: CoreSchema) -> bool:
        kind, other_kind = get_kind(intended), get_kind(competitor)
        if competitor.get("strip_whitespace") and not intended.get("strip_whitespace"):
            return "min_length" not in self._bounds
        if kind == other_kind or other_kind == "function-plain":
            return True
        if other_kind == "any":
            other_kind = "str" if kind in ("decimal", "fraction") else kind
            is_temporal = kind in ("date", "time", "datetime", "timedelta")
            return not is_temporal and self._is_supported_kind(other_kind)
        if not self._is_supported_kind(other_kind):
            return False
        if other_kind in _NUMBER_KINDS:
            return {kind, other_kind} <= {"int", "float"} or all(
                map(is_exact_in_binary, self._bounds.values())
            )
        # A string or sequence has the length of its JSON value. A set can be shorter, bytes can be
        # longer, and a normalized URL can be either.
        if other_kind in SET_KINDS:
            return "min_length" not in self._bounds
        if other_kind == "bytes":
            return "max_length" not in self._bounds
        return other_kind not in _URL_KINDS


def _get_supported_kinds(name: str, bound: object) -> Container[str]:
    """Return the kinds whose values Python can test against the constraint `name`=`bound`."""
    if name in _LENGTH_BOUNDS:
        return _SIZED_KINDS
    if name in _DIGIT_BOUNDS:
        return ["decimal"]
    if name == "multiple_of" and not isinstance(bound, int | timedelta):
        return ["int", type(bound).__name__.lower()]
    for kind in (datetime, date, time, timedelta):  # datetime is a subclass of date: test it first.
        if isinstance(bound, kind):
            return [kind.__name__]
    return _NUMBER_KINDS


def _convert_bound(kind: str, name: str, bound: Any) -> Any:
    """Convert `bound`, of the constraint `name`, to the type `kind`. Python compares exactly."""
    if kind == "int" and name == "multiple_of":
        return bound.as_integer_ratio()[0]
    if kind == "int" and name in BOUNDS and math.isfinite(bound):
        return math.floor(bound) if name in ("gt", "le") else math.ceil(bound)
    return Decimal(bound) if kind == "decimal" and isinstance(bound, float) else bound


def _select_tighter_bound(name: str, first: Any, second: Any) -> Any:
    """Return the more restrictive of two values of the constraint `name`."""
    if name == "multiple_of" and first != second:
        raise make_unsupported_error(
            "a second multiple_of", remedy="give their least common multiple"
        )
    return max(first, second) if name in ("gt", "ge", "min_length") else min(first, second)
