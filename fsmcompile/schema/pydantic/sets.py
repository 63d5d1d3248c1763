"""Python's requirements on set items and dict keys: they must be hashable and distinct."""

from collections.abc import Hashable, Iterable

from fsmcompile.schema.pydantic.checks import MAPPING_KINDS, PostValidationCheck
from fsmcompile.schema.pydantic.core_schemas import (
    CoreSchema,
    CoreSchemaGraph,
    get_class_fields,
    get_inner_schemas,
    get_kind,
    is_pydantic_function,
    walk_schemas,
)
from fsmcompile.schema.pydantic.fields import evaluate_default
from fsmcompile.schema.pydantic.scalars import make_unsupported_error
from fsmcompile.schema.pydantic.validators import iter_user_validators

_UNHASHABLE_KINDS = {"list", "deque", "set", "typed-dict", "name-email", *MAPPING_KINDS}


def restrict_to_hashable(core: CoreSchema, graph: CoreSchemaGraph) -> CoreSchema:
    """Return `core` restricted to hashable values, or raise `UnsupportedError` if it has none."""
    if restricted := _HashabilityCheck(graph).restrict_schema(core):
        return restricted
    leaf = graph.get_leaves(core)[0]
    name = leaf["cls"].__name__ if "cls" in leaf else get_kind(leaf)
    raise make_unsupported_error(
        f"a set of {name}, which is not hashable,", _HashabilityCheck.remedy
    )


def find_duplicates(parsed_pairs: Iterable[tuple[object, object]]) -> list[object]:
    """Return the JSON values whose Python value equals an earlier one, as `True` equals `1`.

    `parsed_pairs` contains (JSON value, Python value) pairs.
    """
    first_values: dict[object, object] = {}
    return [
        value
        for value, parsed in parsed_pairs
        if repr(first_values.setdefault(parsed, value)) != repr(value)
    ]


class _HashabilityCheck(PostValidationCheck):
    subject = "a set of"
    remedy = "declare a list"

    def __init__(self, graph: CoreSchemaGraph) -> None:
        super().__init__(graph)
        self._active_refs: list[str] = []

    def is_satisfied_by(self, value: object) -> bool:
        try:
            hash(value)
        except TypeError:
            return False
        return True

    def is_preserved(self, intended: CoreSchema, competitor: CoreSchema) -> bool:
        if competitor["type"] == "any":
            return not _get_hashed_parts(intended)
        return self._is_always_hashable(competitor)

    def restrict_schema(self, core: CoreSchema) -> CoreSchema | None:
        if self._is_always_hashable(core):
            return core
        name = self.graph.resolve_reference(core).get("ref", "")
        if name and name in self._active_refs:
            raise make_unsupported_error(
                "a set of a recursive type that is not always hashable", self.remedy
            )
        self._active_refs.append(name)
        restricted = super().restrict_schema(core)
        self._active_refs.pop()
        return restricted

    def restrict_leaf(self, core: CoreSchema) -> CoreSchema | None:
        if _is_never_hashable(core):
            return None
        if core["type"] == "tuple":
            items = [self.restrict_schema(item) for item in core["items_schema"]]
            return {**core, "items_schema": items} if all(items) else None
        if "schema" in core:
            restricted = self.restrict_schema(core["schema"])
            return restricted and {**core, "schema": restricted}
        fields = {
            name: self._restrict_field(field) for name, field in get_class_fields(core).items()
        }
        if not all(fields.values()):
            return None
        return {
            **core,
            "fields": fields if isinstance(core["fields"], dict) else [*fields.values()],
        }

    def _restrict_field(self, field: CoreSchema) -> CoreSchema | None:
        core = field["schema"]
        if self._has_unhashable_default(core):
            core = core["schema"]
        if restricted := self.restrict_schema(core):
            return {**field, "schema": restricted}
        return None

    def _has_unhashable_default(self, core: CoreSchema) -> bool:
        return not all(map(self.is_satisfied_by, evaluate_default(core, self.graph)))

    def _is_always_hashable(self, core: CoreSchema) -> bool:
        """Return whether every value of `core` is hashable.

        Values that user code creates or hashes are assumed to be hashable.
        """

        def get_children(parent: CoreSchema) -> Iterable[CoreSchema]:
            children = (
                []
                if _is_user_converted(parent)
                else _get_hashed_parts(parent) or get_inner_schemas(parent)
            )
            return map(self.graph.resolve_reference, children)

        return not any(
            schema["type"] == "any"
            or _is_never_hashable(schema)
            or self._has_unhashable_default(schema)
            for schema in walk_schemas(self.graph.resolve_reference(core), get_children, {})
        )


def _is_user_converted(core: CoreSchema) -> bool:
    """Return whether the validated value of `core` is the result of a user function."""
    returns_result = core["type"] in ("function-after", "function-wrap") and "ref" not in core
    return returns_result and core["function"]["function"] in iter_user_validators(core)


def _is_never_hashable(core: CoreSchema) -> bool:
    is_class = core["type"] in ("model", "dataclass")
    return get_kind(core) in _UNHASHABLE_KINDS or (
        is_class and not issubclass(core["cls"], Hashable)
    )


def _get_hashed_parts(core: CoreSchema) -> list[CoreSchema]:
    """Return the schemas of the values that the hash of a tuple or frozen class includes."""
    if core["type"] == "tuple":
        return list(core["items_schema"])
    if core["type"] in ("model", "dataclass"):
        # A generated `__hash__` hashes the fields. A user-defined one may use any data.
        code = getattr(core["cls"].__hash__, "__code__", None)
        is_generated = code and "<locals>.__hash__" in code.co_qualname
        return (
            [core["schema"]] if is_generated or is_pydantic_function(core["cls"].__hash__) else []
        )
    if core["type"] in ("model-fields", "dataclass-args", "named-tuple"):
        return [field["schema"] for field in get_class_fields(core).values()]
    return []
