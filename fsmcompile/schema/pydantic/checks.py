"""Push a post-validation check down to the leaf types of a core schema.

Pydantic applies such a check to the validated Python value. Examples are a bound after a union or a
validator, and the hashing of a set's items. The result therefore depends on which choice of a union
parsed the JSON. If two choices accept the same JSON, and the check could distinguish their values,
the type is rejected with `UnsupportedError`.
"""

from abc import ABC, abstractmethod
from itertools import permutations, product

from pydantic_core.core_schema import literal_schema

from fsmcompile.schema.pydantic.core_schemas import (
    CLASS_KINDS,
    ENUMERATION_KEYS,
    WRAPPED_SCHEMA_KEYS,
    CoreSchema,
    CoreSchemaGraph,
    copy_without_ref,
    get_choices,
    get_enumerated_values,
    get_kind,
    is_decoder,
)
from fsmcompile.schema.pydantic.scalars import make_unsupported_error

SEQUENCE_KINDS = ("list", "deque", "tuple", "named-tuple")
SET_KINDS = ("set", "frozenset")
MAPPING_KINDS = ("dict", "frozendict", "ordered-dict", "counter")
_TEMPORAL_KINDS = ("date", "time", "datetime", "timedelta")
_SCALAR_JSON_TYPES = {"string", "number", "boolean"}
_ALL_JSON_TYPES = {*_SCALAR_JSON_TYPES, "null", "array", "object"}
# The JSON types that each kind accepts in strict mode. All other kinds accept strings.
_JSON_TYPES_BY_KIND = {
    **{kind: {"array"} for kind in (*SEQUENCE_KINDS, *SET_KINDS, "generator")},
    **{kind: {"object"} for kind in (*MAPPING_KINDS, *CLASS_KINDS)},
    **{kind: {"number"} for kind in ("int", "float")},
    **{kind: {"number", "string"} for kind in ("decimal", "fraction", "complex")},
    **dict.fromkeys(("any", "function-plain", "root-model"), _ALL_JSON_TYPES),
    "named-tuple": {"array", "object"},
    **{kind: {*_SCALAR_JSON_TYPES, "null"} for kind in ENUMERATION_KEYS},
    "bool": {"boolean"},
    "none": {"null"},
}
# Kinds that a smart-mode union may prefer to an earlier choice, as a more exact match. It may also
# prefer a nested union.
_PREFERRED_KINDS = {*_JSON_TYPES_BY_KIND} - {"decimal", "fraction", "complex"}
# The types to which `Any` parses JSON.
_ANY_CHOICES = [{"type": kind} for kind in ("str", "float", "bool", "none", "list", "dict")]


def can_overlap(intended: CoreSchema, competitor: CoreSchema, *, lax: bool) -> bool:
    """Return whether `competitor` may accept JSON for `intended`, with coercion if `lax`."""
    generated_types, accepted_types = (
        _JSON_TYPES_BY_KIND.get(get_kind(core), {"string"}) for core in (intended, competitor)
    )
    if lax and accepted_types & _SCALAR_JSON_TYPES and competitor["type"] not in ("str", "bytes"):
        accepted_types = accepted_types | _SCALAR_JSON_TYPES
    return bool(generated_types & accepted_types)


class PostValidationCheck(ABC):
    """A predicate that Pydantic applies to a validated value.

    Attributes:
        subject: the start of an error message, which names the check.
        remedy: the fix that the error suggests.
    """

    subject: str
    remedy: str

    def __init__(self, graph: CoreSchemaGraph) -> None:
        self.graph = graph

    @abstractmethod
    def is_satisfied_by(self, value: object) -> bool:
        """Return whether the Python object `value` passes the check."""

    @abstractmethod
    def restrict_leaf(self, core: CoreSchema) -> CoreSchema | None:
        """Implement `restrict_schema` for a `core` that is not a wrapper, union or enumeration."""

    @abstractmethod
    def is_preserved(self, intended: CoreSchema, competitor: CoreSchema) -> bool:
        """Return whether JSON that passes as `intended` also passes if parsed as `competitor`."""

    def restrict_schema(self, core: CoreSchema) -> CoreSchema | None:
        """Return `core` restricted to values that pass the check, or None if no schema remains."""
        core = copy_without_ref(self.graph.resolve_reference(core))
        kind = get_kind(core)
        if kind in WRAPPED_SCHEMA_KEYS:
            inner_schemas = {
                key: self.restrict_schema(core[key]) for key in WRAPPED_SCHEMA_KEYS[kind]
            }
            return {**core, **inner_schemas} if all(inner_schemas.values()) else None
        if kind == "chain":
            first_step = self.restrict_schema(core["steps"][0])
            return first_step and {**core, "steps": [first_step, *core["steps"][1:]]}
        if kind in ("any", "nullable", "union"):
            return self._restrict_union(core)
        if kind == "tagged-union":
            tagged = {tag: self.restrict_schema(choice) for tag, choice in core["choices"].items()}
            tagged = {tag: choice for tag, choice in tagged.items() if choice}
            return {**core, "choices": tagged} if tagged else None
        if kind in ENUMERATION_KEYS:
            values = list(filter(self.is_satisfied_by, core[ENUMERATION_KEYS[kind]]))
            return {**core, ENUMERATION_KEYS[kind]: values} if values else None
        if values := get_enumerated_values(core):
            passing = list(filter(self.is_satisfied_by, values))
            return core if passing == values else self.restrict_schema(literal_schema(passing))
        return self.restrict_leaf(core)

    def _restrict_union(self, core: CoreSchema) -> CoreSchema | None:
        """Restrict each choice of `core`, and raise if two choices conflict."""
        choices: list[CoreSchema] = [*_ANY_CHOICES]
        if core["type"] != "any":
            choices = get_choices(core) if "choices" in core else [core["schema"], {"type": "none"}]
        restricted = [self.restrict_schema(choice) for choice in choices]
        is_left_to_right = core.get("mode") == "left_to_right"
        for index, other_index in permutations(range(len(choices)), 2):
            if (choice := restricted[index]) is None:
                continue
            layers = [*self.graph.iter_layers(choices[other_index])]
            competitors = [
                *self.graph.get_leaves(choices[other_index]),
                *filter(is_decoder, layers),
            ]
            is_nested = any(layer["type"] == "union" for layer in layers)
            for intended, competitor in product(self.graph.get_leaves(choice), competitors):
                is_preferred = is_nested or get_kind(competitor) in _PREFERRED_KINDS
                may_be_selected = other_index < index or (is_preferred and not is_left_to_right)
                if may_be_selected and self._has_conflict(
                    intended, competitor, lax=is_left_to_right
                ):
                    pair = f"{get_kind(intended)} and {get_kind(competitor)}"
                    subject = f"{self.subject} a union of {pair}, which read the same JSON,"
                    raise make_unsupported_error(subject, self.remedy)
        remaining = list(filter(None, restricted))
        if not remaining:
            return None
        return {"type": "union", "choices": remaining, "metadata": core.get("metadata", {})}

    def _has_conflict(self, intended: CoreSchema, competitor: CoreSchema, lax: bool) -> bool:
        """Return whether `competitor` may accept JSON for `intended`, and then fail the check."""
        if values := get_enumerated_values(intended) or get_enumerated_values(competitor):
            shared_values = [
                value for value, _ in self._parse_as_choice(intended, values, lax=False)
            ]
            if lax and competitor["type"] != "literal" and not get_enumerated_values(intended):
                # In lax mode, a bool or an enum also coerces other inputs, such as "0".
                shared_values = values if can_overlap(intended, competitor, lax=True) else []
            return not all(
                self.is_satisfied_by(parsed)
                for _, parsed in self._parse_as_choice(competitor, shared_values, lax)
            )
        kinds = get_kind(intended), get_kind(competitor)
        if not lax and kinds[0] != kinds[1] and {*kinds} <= {*_TEMPORAL_KINDS}:
            return False
        return can_overlap(intended, competitor, lax=lax) and not self.is_preserved(
            intended, competitor
        )

    def _parse_as_choice(
        self, core: CoreSchema, values: list[object], lax: bool
    ) -> list[tuple[object, object]]:
        """Parse `values` as the union choice `core` does, in strict mode unless `lax`.

        A smart-mode union prefers a choice that needs no coercion.
        """
        is_unchanged = lax or core["type"] in ("literal", "any", "none", "function-plain")
        return self.graph.parse_values(core if is_unchanged else {**core, "strict": True}, values)
