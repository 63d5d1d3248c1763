"""Traverse Pydantic's core schemas, and validate values against them.

A core schema is the dict from which pydantic-core builds a validator; parameters named `core` are
core schemas. A leaf is a core schema that is neither a wrapper nor a union.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, to_jsonable_python

CoreSchema = Mapping[str, Any]

CLASS_KINDS = ("model", "dataclass", "typed-dict")
ENUMERATION_KEYS = {"literal": "expected", "enum": "members"}
# For each kind of wrapper, the keys of the wrapped schemas that validate JSON input.
WRAPPED_SCHEMA_KEYS = {
    **dict.fromkeys(("function-before", "function-after", "function-wrap"), ("schema",)),
    **dict.fromkeys(("custom-error", "default"), ("schema",)),
    "json-or-python": ("json_schema",),
    "lax-or-strict": ("lax_schema", "strict_schema"),
}
# The suffixes of the keys whose values contain nested schemas.
_NESTED_KEY_SUFFIXES = ("schema", "choices", "fields", "steps")


def is_pydantic_function(function: object) -> bool:
    module = getattr(getattr(function, "func", function), "__module__", None)
    return str(module).startswith("pydantic.")


def get_builtin_validator(core: CoreSchema) -> Any:
    """Return the Python function that `core` calls if Pydantic defines it, or else None."""
    function = core.get("function")
    return function["function"] if function and is_pydantic_function(function["function"]) else None


def get_builtin_validator_name(core: CoreSchema) -> str:
    return getattr(get_builtin_validator(core), "__qualname__", "")


def is_decoder(core: CoreSchema) -> bool:
    """Return whether `core` is the step that decodes an encoded type, such as Base64."""
    return get_builtin_validator_name(core).startswith("Encoded")


def get_kind(core: CoreSchema) -> str:
    """Return `core["type"]`, or a more specific name for types that it would misclassify."""
    name = get_builtin_validator_name(core)
    if core.get("root_model"):
        return "root-model"
    if name == "NameEmail._validate":
        return "name-email"
    if name.endswith(".path_validator"):
        return "path"
    return "address" if name and core["type"] == "function-plain" else str(core["type"])


def copy_without_ref(core: CoreSchema) -> dict[str, Any]:
    """Return a shallow copy of `core` without its `ref`, so changes do not affect references."""
    return {key: value for key, value in core.items() if key != "ref"}


def get_choices(core: CoreSchema) -> list[CoreSchema]:
    """Return the choices of the tagged or untagged union `core`."""
    choices = core["choices"]
    choices = choices.values() if isinstance(choices, dict) else choices
    return [choice[0] if isinstance(choice, tuple) else choice for choice in choices]


def is_class(core: CoreSchema) -> bool:
    """Return whether `core` is a model, a dataclass or a TypedDict, ignoring validator wrappers."""
    while core["type"].startswith("function-") and "schema" in core:
        core = core["schema"]
    return core["type"] in CLASS_KINDS


def get_class_fields(core: CoreSchema) -> dict[str, CoreSchema]:
    """Return the fields of a model, dataclass or TypedDict by name, or {} for a root model."""
    while "schema" in core:
        if core.get("root_model"):
            return {}
        core = core["schema"]
    fields = core["fields"]
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def get_enumerated_values(core: CoreSchema) -> list[object]:
    """Return the JSON values of an enum, a literal, a bool or None, or [] for any other type."""
    if core["type"] in ENUMERATION_KEYS:
        values = core[ENUMERATION_KEYS[core["type"]]]
        return [to_jsonable_python(value, serialize_unknown=True) for value in values]
    values_by_type: dict[str, list[object]] = {"bool": [True, False], "none": [None]}
    return values_by_type.get(core["type"], [])


def walk_schemas(
    root: CoreSchema,
    get_children: Callable[[CoreSchema], Iterable[CoreSchema]],
    seen: dict[int, CoreSchema],
) -> Iterator[CoreSchema]:
    """Yield the schemas reachable from `root` in preorder.

    Schemas whose `id()` is in `seen` are skipped, and the others are added to it.
    """
    stack = [root]
    while stack:
        if id(core := stack.pop()) not in seen:
            seen[id(core)] = core
            yield core
            stack += reversed([*get_children(core)])


def _collect_schemas(value: object) -> list[CoreSchema]:
    """Return `[value]` if it is a schema, or else the schemas nested in its lists and dicts."""
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return [value]
    parts = [*value.values()] if isinstance(value, dict) else value
    return (
        [schema for part in parts for schema in _collect_schemas(part)]
        if isinstance(parts, list | tuple)
        else []
    )


class CoreSchemaGraph:
    """The core schemas of one Python type, with the definitions that their references target.

    Attributes:
        definitions: the shared schemas, keyed by `ref`.
        get_config: returns the core config that is active at the time of the call.
    """

    def __init__(self, get_config: Callable[[], Any]) -> None:
        self.definitions: dict[str, CoreSchema] = {}
        self.get_config = get_config

    def resolve_reference(self, core: CoreSchema) -> CoreSchema:
        while "schema_ref" in core:
            core = self.definitions[core["schema_ref"]]
        return core

    def iter_layers(self, core: CoreSchema) -> Iterator[CoreSchema]:
        """Yield `core` and all its nested wrappers and union choices, including the leaves."""
        return walk_schemas(
            self.resolve_reference(core),
            lambda layer: map(self.resolve_reference, get_inner_schemas(layer)),
            {},
        )

    def get_leaves(self, core: CoreSchema) -> list[CoreSchema]:
        """Return the leaf schemas that may parse a value for `core`."""
        return [layer for layer in self.iter_layers(core) if not get_inner_schemas(layer)]

    def iter_descendants(
        self, core: CoreSchema, seen: dict[int, CoreSchema]
    ) -> Iterator[CoreSchema]:
        """Yield `core` and every nested schema. See `walk_schemas` for `seen`."""
        return walk_schemas(core, self._iter_children, seen)

    def _iter_children(self, core: CoreSchema) -> Iterator[CoreSchema]:
        if (target := self.definitions.get(core.get("schema_ref", ""))) is not None:
            yield target
        yield from _collect_schemas(
            [value for key, value in core.items() if key.endswith(_NESTED_KEY_SUFFIXES)]
        )

    def build_validator(self, core: CoreSchema) -> SchemaValidator:
        """Return a validator for `core`, with the definitions that it references."""
        refs = {
            schema["schema_ref"]
            for schema in self.iter_descendants(core, {})
            if "schema_ref" in schema
        }
        definitions = [self.definitions[ref] for ref in refs]
        root = {
            "type": "definitions",
            "schema": copy_without_ref(core),
            "definitions": definitions,
        }
        return SchemaValidator(root, self.get_config())

    def parse_values(self, core: CoreSchema, values: Iterable[object]) -> list[tuple[Any, Any]]:
        """Return a (JSON value, Python value) pair for each of `values` that `core` accepts."""
        validator, accepted = self.build_validator(core), []
        for value in values:
            try:
                accepted.append((value, validator.validate_json(json.dumps(value))))
            except ValidationError:
                continue
        return accepted


def get_inner_schemas(core: CoreSchema) -> list[CoreSchema]:
    """Return the schema that the wrapper `core` wraps, a union's choices, or [] for a leaf."""
    kind = get_kind(core)
    if kind in ("union", "tagged-union"):
        return get_choices(core)
    if kind == "nullable":
        return [core["schema"], {"type": "none"}]
    if kind == "chain":
        return [core["steps"][0]]
    if kind == "missing-sentinel":
        return [core["schema"]] if "schema" in core else []
    return [core[key] for key in WRAPPED_SCHEMA_KEYS.get(kind, ())[:1]]
