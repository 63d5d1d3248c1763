"""Build an object schema from the paths at which Pydantic looks up each field.

Pydantic reads a field from the first of its lookup paths that exists in the object. A field is
generated under one key, but its other paths are still looked up. The value at each of those must
therefore be absent, or valid for the field.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fsmcompile.schema.pydantic.core_schemas import CoreSchema, CoreSchemaGraph
from fsmcompile.schema.pydantic.scalars import Schema, make_unsupported_error

LookupPath = Sequence[str | int]


class ModelField(NamedTuple):
    """A field of a model, dataclass or TypedDict. `schema` is False for a skipped field."""

    paths: list[LookupPath]
    schema: Schema | bool
    required: bool


def get_alias_paths(alias: Any) -> list[LookupPath]:
    """Return the paths of `alias`: a str, `AliasPath` or `AliasChoices` in core schema form."""
    if isinstance(alias, str):
        return [[alias]]
    return alias if isinstance(alias[0], list) else [alias]


def get_field_paths(name: str, field: CoreSchema, config: CoreSchema) -> list[LookupPath]:
    """Return the paths at which Pydantic looks up the field `name`, in lookup order."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    return [*get_alias_paths(alias), *([[name]] if config.get("validate_by_name") else [])]


def get_generated_key(paths: list[LookupPath]) -> str:
    """Return the key under which a field is generated: the first of `paths` with one segment."""
    for path in paths:
        if len(path) == 1:
            return str(path[0])
    raise make_unsupported_error(
        f"the alias path {list(paths[0])}", remedy="set validate_by_name=True"
    )


def build_object_schema(fields: Sequence[ModelField], *, checks_extras: bool) -> Schema:
    """Return the schema of objects in which each of `fields` is valid, or optional and absent.

    If a field is read from an earlier path, Pydantic treats its generated key as an extra key.
    `checks_extras` is true if the class forbids or validates extra keys.
    """
    properties: dict[str, Schema | bool] = {}
    for paths, schema, _ in fields:
        if schema is not False:
            key = get_generated_key(paths)
            properties[key] = {"allOf": [properties[key], schema]} if key in properties else schema

    generated_keys, conditions = set(properties), []
    for paths, schema, required in fields:
        field_key = None if schema is False else get_generated_key(paths)
        is_fallback = False
        for path in paths:
            if path == [field_key]:
                is_fallback = True
            elif path[0] not in generated_keys:
                properties[str(path[0])] = False
            elif not is_fallback:
                conditions.append(_constrain_path(path, False if checks_extras else schema))
            elif not required:
                conditions.append(
                    {"anyOf": [{"required": [field_key]}, _constrain_path(path, schema)]}
                )

    required_keys = dict.fromkeys(
        get_generated_key(field.paths) for field in fields if field.required
    )
    keywords = {"required": list(required_keys), "allOf": conditions}
    nonempty_keywords = {keyword: value for keyword, value in keywords.items() if value}
    return {"type": "object", "properties": properties, **nonempty_keywords}


def _constrain_path(path: LookupPath, schema: Schema | bool) -> Schema | bool:
    """Return a schema that requires the value at `path`, if it exists, to satisfy `schema`."""
    for step in reversed(path):
        if isinstance(step, str):
            schema = {"properties": {step: schema}}
        else:
            schema = {"items": schema} if step < 0 else {"prefixItems": [*[True] * step, schema]}
    return schema


def evaluate_default(core: CoreSchema, graph: CoreSchemaGraph) -> list[object]:
    """Return `[default]` for a field of type `core`, or [] if the default is unknown or fails.

    This calls the default factory and, if `validate_default` is set, the field's validators.
    """
    if core["type"] != "default" or core.get("default_factory_takes_data"):
        return []
    # A default is validated as part of a JSON document, which differs from validating it alone.
    field = {"type": "typed-dict-field", "schema": core, "required": False}
    container = {"type": "typed-dict", "fields": {"field": field}, "config": graph.get_config()}
    try:
        return list(graph.build_validator(container).validate_json("{}").values())
    except Exception:  # User code may raise anything, because the other fields are missing.
        return []


def has_invalid_default(core: CoreSchema, graph: CoreSchemaGraph) -> bool:
    """Return whether Pydantic validates the default of `core`, and may reject it."""
    is_checked = core.get("validate_default", graph.get_config().get("validate_default"))
    return bool(core["type"] == "default" and is_checked and not evaluate_default(core, graph))
