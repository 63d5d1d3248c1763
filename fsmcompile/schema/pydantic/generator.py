"""A subclass of Pydantic's JSON Schema generator that excludes what validation would reject.

Pydantic calls the method `<kind>_schema` for each kind of core schema.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from pydantic.json_schema import CoreRef, GenerateJsonSchema
from pydantic_core import PydanticOmit, core_schema

from fsmcompile.errors import UnsupportedError
from fsmcompile.schema import syntax
from fsmcompile.schema.pydantic import fields, patterns, scalars
from fsmcompile.schema.pydantic.constraints import (
    LENGTH_KEYWORDS,
    check_unions,
    get_post_validation_bounds,
    push_down_bounds,
)
from fsmcompile.schema.pydantic.core_schemas import (
    CLASS_KINDS,
    CoreSchema,
    CoreSchemaGraph,
    get_builtin_validator_name,
    get_choices,
    get_class_fields,
    get_enumerated_values,
    get_inner_schemas,
    is_class,
    is_decoder,
)
from fsmcompile.schema.pydantic.formats import replace_format
from fsmcompile.schema.pydantic.scalars import (
    Schema,
    add_constraints,
    make_pattern_schema,
    make_unsupported_error,
    mark_subset,
)
from fsmcompile.schema.pydantic.sets import find_duplicates, restrict_to_hashable
from fsmcompile.schema.pydantic.validators import annotate_validators

_HASHABLE = {"type": ["string", "number", "boolean", "null"]}
# Pydantic types that no pattern describes, keyed by the name of their validator.
_OPAQUE_TYPES = {
    "import_string": "ImportString",
    "PaymentCardNumber.validate": "PaymentCardNumber",
    "Color._validate": "Color",
    "pattern_bytes_validator": "a pattern of bytes",
}
# The config settings that restrict the values of the types used within a class.
_INHERITED_SETTINGS = (
    *("str_min_length", "str_max_length", "str_strip_whitespace"),
    *("allow_inf_nan", "val_json_bytes", "validate_default"),
)
# Kinds that Pydantic parses differently as dict keys than as values.
_QUOTED_KEY_KINDS = {"int", "float", "decimal", "bool", "literal", "enum"}


class _FieldError(UnsupportedError):
    """An `UnsupportedError` whose message already names its field."""


class SoundSchemaGenerator(GenerateJsonSchema):
    """A generator of validation schemas, all of whose instances Pydantic accepts."""

    # Neither warning affects which documents are valid.
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {
        "non-serializable-default",
        "skipped-discriminator",
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._graph = CoreSchemaGraph(lambda: self._config.core_config(title=None))
        self._names: list[str] = []
        self._configs: list[CoreSchema] = []
        self._variants: set[str] = set()
        self._non_raising: dict[int, CoreSchema] = {}

    @property
    def mode(self) -> Literal["validation"]:
        """Ignore `json_schema_mode_override`, which does not change what a model accepts."""
        return "validation"

    @contextmanager
    def _prefix_errors(self, name: str) -> Iterator[None]:
        """Prefix an `UnsupportedError` raised in the block with the type or field `name`."""
        self._names.append(name)
        try:
            yield
        except _FieldError:
            raise
        except UnsupportedError as error:
            raise _FieldError(f"{name}: {error.cause}", remedy=error.remedy) from None
        finally:
            self._names.pop()

    def definitions_schema(self, schema: Any) -> Schema:
        self._graph.definitions |= {core["ref"]: core for core in schema["definitions"]}
        self._configs += [
            layer.get("config", {}) for layer in self._graph.iter_layers(schema["schema"])
        ]
        return super().definitions_schema(schema)

    def definition_ref_schema(self, schema: Any) -> Schema:
        """Generate a reference that is valid under the config of every enclosing class.

        A shared type that is not a class inherits the config of one of those classes.
        """
        target = self._graph.definitions[schema["schema_ref"]]
        settings = [
            {key: config[key] for key in _INHERITED_SETTINGS if key in config}
            for config in self._configs
        ]
        if not any(settings) or is_class(target):
            return super().definition_ref_schema(schema)
        variants = {
            f"{target['ref']}{repr(config).encode().hex()}": config for config in settings if config
        }
        for ref, config in variants.items():
            if ref not in self._variants:
                self._variants.add(ref)
                with self._use_config(config):
                    self.generate_inner({**target, "ref": ref})
        refs = [self.get_cache_defs_ref_schema(CoreRef(ref))[1] for ref in variants]
        return {"allOf": refs}

    @contextmanager
    def _use_config(self, config: Any) -> Iterator[None]:
        """Activate the core config `config` for the block.

        The core config of a class already includes the settings that it inherits.
        """
        self._configs.append(config)
        with self._config_wrapper_stack.push(config):
            yield
        self._configs.pop()

    def generate_inner(self, schema: Any) -> Schema:
        if schema["type"] in CLASS_KINDS and "cls" in schema:
            name = schema["cls"].__name__
        elif "ref" in schema and not self._names:  # A shared type is generated outside any field.
            name = re.split(r"[:\[]", schema["ref"])[0].rpartition(".")[2]
        else:
            return self._generate_corrected(schema)
        with (
            self._prefix_errors(name),
            self._use_config(schema.get("config", self._config.config_dict)),
        ):
            return self._generate_corrected(schema)

    def _generate_corrected(self, schema: Any) -> Schema:
        """Generate Pydantic's JSON Schema for `schema`, and add the constraints that it omits."""
        if opaque_name := _OPAQUE_TYPES.get(get_builtin_validator_name(schema)):
            raise make_unsupported_error(opaque_name, remedy="declare a str or a Literal")
        if schema["type"] == "union" or get_post_validation_bounds(schema):
            check_unions(schema, self._graph, self._non_raising)
        lowered: Any = push_down_bounds(schema, self._graph)
        generated = super().generate_inner(lowered)
        is_reference = "ref" in schema and "$ref" in generated
        target = self.get_schema_from_definitions(generated["$ref"]) if is_reference else generated
        if target is not None:
            if not is_reference:  # It may be the user's own dict, which other fields share.
                target = generated = dict(generated)
            if target.get("format") == "password" and "lax_schema" in schema:
                add_constraints(target, self.generate_inner(schema["lax_schema"]))
            if (
                "lax_schema" in schema
                and get_builtin_validator_name(schema["lax_schema"])
                and self._config.strict
            ):
                # A strict IP address is first validated as a str, with the config for strings.
                add_constraints(target, self.str_schema(core_schema.str_schema()))
            replace_format(target, schema, self._graph)
            if lowered is not schema:
                # A user type with a custom JSON Schema ignores the bounds that were pushed down.
                updates = schema.get("metadata", {}).get("pydantic_js_updates", {})
                add_constraints(
                    target, {key: updates[key] for key in LENGTH_KEYWORDS if key in updates}
                )
            target |= annotate_validators(target, schema)
        return generated

    def _named_required_fields_schema(
        self, named_required_fields: Sequence[tuple[str, bool, Any]]
    ) -> Schema:
        members = []
        for name, required, field in named_required_fields:
            if field.get("init") is not False:
                with self._prefix_errors(".".join([*self._names[-1:], name])):
                    members.append(self._build_field(name, required, field))
        extras = self._configs[-1].get("extra_fields_behavior") if self._configs else None
        return fields.build_object_schema(members, checks_extras=extras in ("forbid", "allow"))

    def _build_field(self, name: str, required: bool, field: Any) -> fields.ModelField:
        paths = fields.get_field_paths(name, field, self._graph.get_config())
        required = required or fields.has_invalid_default(field["schema"], self._graph)
        try:
            generated = self.generate_inner(field)
        except PydanticOmit:
            if required:
                raise make_unsupported_error(
                    "a required field that is skipped", "give it a default"
                ) from None
            return fields.ModelField(paths, False, required)
        title = self.get_title_from_name(fields.get_generated_key(paths))
        if self.field_title_should_be_set(field):
            generated.setdefault("title", title)
        return fields.ModelField(paths, self.handle_ref_overrides(generated), required)

    def model_fields_schema(self, schema: Any) -> Schema:
        generated = super().model_fields_schema(schema)
        if "extras_keys_schema" in schema:
            keys = self._build_keys_schema(schema["extras_keys_schema"])
            generated["propertyNames"] = {"anyOf": [{"enum": [*generated["properties"]]}, keys]}
        return generated

    def _update_class_schema(self, json_schema: Schema, cls: type[Any], config: Any) -> None:
        """Forbid extra keys by default in a class without fields, which would be free-form."""
        super()._update_class_schema(json_schema, cls, config)
        if json_schema.get("properties") == {}:
            json_schema.setdefault("additionalProperties", False)

    def named_tuple_schema(self, schema: Any) -> Schema:
        generated = super().named_tuple_schema(schema)
        for count, field in enumerate(schema["fields"], 1):
            if fields.has_invalid_default(field["schema"], self._graph):
                generated["minItems"] = max(count, generated.get("minItems", 0))
        return generated

    def invalid_schema(self, schema: Any) -> Schema:
        raise make_unsupported_error(f"{' and '.join(schema['metadata']['bounds'])} on this type")

    def function_after_schema(self, schema: Any) -> Schema:
        """Generate a `ByteSize` only as a number, because Pydantic's pattern allows any unit."""
        if get_builtin_validator_name(schema) == "ByteSize._validate":
            return self.generate_inner(get_choices(schema["schema"])[-1])
        if get_builtin_validator_name(schema).startswith("PathType."):
            raise make_unsupported_error("a path that is checked on the disk")
        return super().function_after_schema(schema)

    def chain_schema(self, schema: Any) -> Schema:
        """Intersect the first step with the string constraints that Pydantic chains after it.

        After a validator, Pydantic represents those constraints as wrapped `str` schemas.
        """
        first_step, *later_steps = schema["steps"]
        steps = [
            first_step,
            *(step for step in later_steps if step.get("schema", {}).get("type") == "str"),
        ]
        if steps[1:] and any(map(is_decoder, self._graph.iter_layers(first_step))):
            raise make_unsupported_error("a pattern on decoded text")
        hashable = [_HASHABLE for step in later_steps if step.get("cls") is Hashable]
        return {"allOf": [*map(self.generate_inner, steps), *hashable]}

    def _is_finite(self, schema: CoreSchema) -> bool:
        return not schema.get("allow_inf_nan", self._config.allow_inf_nan)

    def float_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_float_schema(schema, finite=self._is_finite(schema))

    def decimal_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_decimal_schema(schema)

    def fraction_schema(self, schema: CoreSchema) -> Schema:
        if schema.keys() & scalars.BOUNDS:
            raise make_unsupported_error("a Fraction with bounds")
        return make_pattern_schema("-?(?:0|[1-9][0-9]*)(?:/[1-9][0-9]*)?")

    def complex_schema(self, schema: CoreSchema) -> Schema:
        part = patterns.build_decimal_pattern(None, None)
        return make_pattern_schema(f"-?{part}(?:j|[+-]{part}j)?")

    def date_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_temporal_schema(schema)

    time_schema = datetime_schema = date_schema

    def timedelta_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_duration_schema(schema)

    def uuid_schema(self, schema: CoreSchema) -> Schema:
        return make_pattern_schema(syntax.make_uuid_regex(schema.get("version")))

    def url_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_url_schema(schema)

    multi_host_url_schema = url_schema

    def bytes_schema(self, schema: CoreSchema) -> Schema:
        return scalars.build_bytes_schema(schema, self._config.val_json_bytes)

    def str_schema(self, schema: Any) -> Schema:
        generated = super().str_schema(schema)
        generated.pop("pattern", None)
        regexes = scalars.convert_to_ecma_patterns(schema["pattern"]) if "pattern" in schema else []
        if len(regexes) > 1:
            generated = mark_subset(
                generated, "characters on which regex dialects differ are left out"
            )
        is_stripped = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if is_stripped and (regexes or generated.get("minLength")):
            regexes.append(scalars.UNPADDED)
        if schema.get("ascii_only"):
            regexes.append(scalars.ASCII)
        if regexes:
            generated["pattern"] = regexes.pop(0)
        if regexes:
            generated["allOf"] = [{"pattern": pattern} for pattern in regexes]
        return generated

    def json_schema(self, schema: CoreSchema) -> Schema:
        raise make_unsupported_error("JSON inside a string")

    def is_subclass_schema(self, schema: CoreSchema) -> Schema:
        raise make_unsupported_error("a class")

    def literal_schema(self, schema: CoreSchema) -> Schema:
        values = get_enumerated_values(schema)
        if not (parsed_pairs := self._graph.parse_values(schema, values)):
            raise make_unsupported_error(f"{values}, which Pydantic cannot read from JSON,")
        return {"enum": [value for value, _ in parsed_pairs]}

    enum_schema = literal_schema

    def tuple_schema(self, schema: Any) -> Schema:
        """Enforce both the length bounds and the item count; Pydantic lets the bounds override."""
        items_only: Any = {
            key: value for key, value in schema.items() if not key.endswith("_length")
        }
        generated, bounds = super().tuple_schema(items_only), Schema()
        self.update_with_validations(bounds, schema, self.ValidationsMapping.array)
        add_constraints(generated, bounds)
        return generated

    def set_schema(self, schema: Any) -> Schema:
        """Generate hashable items, which must be unique only if `min_length` exceeds 1.

        Pydantic removes duplicates, so they matter only if too few items could remain.
        """
        item = schema.get("items_schema", core_schema.any_schema())
        check_unions(item, self._graph, self._non_raising)
        item = restrict_to_hashable(item, self._graph)
        hashable: Any = {**schema, "items_schema": item}
        generated = super().set_schema(hashable)
        if schema.get("min_length", 0) <= 1:
            del generated["uniqueItems"]
        elif duplicates := find_duplicates(self._parse_enumerated_values(item, as_keys=False)):
            add_constraints(generated["items"], {"not": {"enum": duplicates}})
        return generated

    frozenset_schema = set_schema

    def dict_schema(self, schema: Any) -> Schema:
        values_only: Any = {key: value for key, value in schema.items() if key != "keys_schema"}
        generated = super().dict_schema(values_only)
        key = schema.get("keys_schema", core_schema.any_schema())
        keys = self._build_keys_schema(key)
        if schema.get("min_length", 0) > 1 and (
            duplicates := find_duplicates(self._parse_enumerated_values(key, as_keys=True))
        ):
            add_constraints(keys, {"not": {"enum": duplicates}})
        return (
            generated if keys in ({}, {"type": "string"}) else generated | {"propertyNames": keys}
        )

    frozendict_schema = ordered_dict_schema = counter_schema = dict_schema

    def _parse_enumerated_values(self, core: CoreSchema, *, as_keys: bool) -> list[tuple[Any, Any]]:
        """Return (JSON value, Python value) pairs for the enumerated values of `core`'s leaves.

        An int leaf contributes 0 and 1, which equal the bools. If `as_keys` is true, the values are
        parsed as dict keys.
        """
        parsed_pairs = []
        for leaf in sorted(self._graph.get_leaves(core), key=lambda leaf: leaf["type"] != "int"):
            values = [0, 1] if leaf["type"] == "int" else get_enumerated_values(leaf)
            if as_keys:
                keys = [
                    str(value).lower() if isinstance(value, bool) else str(value)
                    for value in values
                ]
                parsed_dicts = self._graph.parse_values(
                    core_schema.dict_schema(leaf), [{key: 0} for key in keys]
                )
                parsed_pairs += [(*key, *parsed) for key, parsed in parsed_dicts]
            elif values:
                parsed_pairs += self._graph.parse_values(leaf, values)
        return parsed_pairs

    def _build_keys_schema(self, schema: CoreSchema) -> Schema:
        """Return the schema of the strings that Pydantic accepts as dict keys of type `schema`."""
        if not any(leaf["type"] in _QUOTED_KEY_KINDS for leaf in self._graph.get_leaves(schema)):
            return self.generate_inner(schema)
        schema = push_down_bounds(self._graph.resolve_reference(schema), self._graph)
        if schema["type"] in ("int", "float", "decimal"):
            return scalars.build_number_string_schema(schema, finite=self._is_finite(schema))
        if schema["type"] in _QUOTED_KEY_KINDS:
            return {"enum": [key for key, _ in self._parse_enumerated_values(schema, as_keys=True)]}
        if schema["type"] == "chain":
            return self.generate_inner(schema)
        keys = self.get_flattened_anyof(
            [self._build_keys_schema(inner) for inner in get_inner_schemas(schema)]
        )
        return annotate_validators(keys, schema)

    def get_flattened_anyof(self, schemas: list[Schema]) -> Schema:
        """Deduplicate branches by `repr`; Pydantic uses Python equality, where `True == 1`."""
        flat = (
            branch
            for schema in schemas
            for branch in (schema["anyOf"] if [*schema] == ["anyOf"] else [schema])
        )
        distinct = [*{repr(branch): branch for branch in flat}.values()]
        return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}

    def tagged_union_schema(self, schema: Any) -> Schema:
        """Require the tag, as Pydantic does even if it has a default. It makes choices disjoint."""
        if callable(schema["discriminator"]):
            return super().tagged_union_schema(schema)
        # Pydantic looks up the tag by field name and then by alias, regardless of the choices'
        # configs.
        paths = fields.get_alias_paths(schema["discriminator"])
        name = str(paths[0][0])
        tags = {
            fields.get_generated_key(fields.get_field_paths(name, field, leaf.get("config", {})))
            for leaf in self._graph.get_leaves(schema)
            if leaf["type"] in CLASS_KINDS and (field := get_class_fields(leaf).get(name))
        } or {fields.get_generated_key(paths[-1:])}
        if [*tags] not in paths:
            raise make_unsupported_error(
                f"the tag {name}, read from {sorted(tags)},", "give it one plain alias"
            )
        untagged: Any = {"type": "union", "choices": get_choices(schema)}
        generated: Schema = {"allOf": [self.union_schema(untagged)]}
        if earlier_paths := paths[: paths.index([*tags])]:
            generated["properties"] = {path[0]: False for path in earlier_paths}
        return {**generated, "required": [*tags]}
