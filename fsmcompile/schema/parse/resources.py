"""Specifications that locate identifiers, anchors and subschemas for the `referencing` library.

The library's built-in specifications assume that a schema is valid against the metaschema of one
draft, and raise otherwise. These use `KEYWORDS`, and skip values that have an unexpected shape.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from referencing import Anchor, Resource, Specification

from fsmcompile.errors import CompileError
from fsmcompile.schema.parse.dialects import KEYWORDS, Draft, SubschemaLayout, get_draft

if TYPE_CHECKING:
    from referencing._core import Resolver

# mypy does not see the constructors that referencing generates.
_new_specification: Callable[..., Specification[Any]] = Specification
_new_anchor: Callable[..., Anchor[Any]] = Anchor

_SUBSCHEMA_LAYOUTS = {
    name: keyword.shape.subschema_layout for name, keyword in KEYWORDS.items()
} | {
    "definitions": SubschemaLayout.MAP,
    "$defs": SubschemaLayout.MAP,
    "contentSchema": SubschemaLayout.SCHEMAS,
}


@cache
def get_specification(draft: Draft) -> Specification[Any]:
    return _new_specification(
        name=draft.name,
        id_of=partial(get_resource_uri, draft),
        subresources_of=_iter_subschemas,
        anchors_in=partial(_iter_anchors, draft),
        maybe_in_subresource=_enter_subresource,
    )


def _get_id(draft: Draft, contents: Any) -> str:
    if not isinstance(contents, dict) or (draft <= Draft.D7 and "$ref" in contents):
        return ""
    uri = contents.get("id" if draft is Draft.D4 else "$id")
    return uri if isinstance(uri, str) else ""


def get_resource_uri(draft: Draft, contents: Any) -> str | None:
    """Return the URI of the resource that the subschema `contents` starts, or None."""
    return _get_id(draft, contents).partition("#")[0] or None


def wrap_root_reference(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a schema equivalent to `schema` in which keywords added to the root take effect."""
    if get_draft(schema, Draft.UNSTATED) > Draft.D7 or "$ref" not in schema:
        return schema
    # These drafts ignore the sibling keywords of `$ref`.
    non_keywords = {name: value for name, value in schema.items() if name not in KEYWORDS}
    return {**non_keywords, "allOf": [{"$ref": schema["$ref"]}]}


def make_resource(schema: dict[str, Any], uri: str) -> dict[str, Any]:
    """Return `schema` as an embeddable resource, with the id `uri` unless it declares an id."""
    keyword = "id" if get_draft(schema, Draft.UNSTATED) is Draft.D4 else "$id"
    declared_id = schema.get(keyword)
    if isinstance(declared_id, str) and declared_id.partition("#")[0]:
        uri = declared_id
    return {**wrap_root_reference(schema), keyword: uri, "$id": uri}


def register_identifiers(schema: dict[str, Any], resources: dict[str, Any], pointer: str) -> None:
    """Add each object in `schema` that has an `$id` to `resources`, keyed by that `$id`.

    Raises:
        CompileError: at `pointer`, if `resources` has a different schema with the same `$id`.
            References to that `$id` would be ambiguous.
    """

    def register_object(value: dict[str, Any]) -> dict[str, Any]:
        uri = value.get("$id")
        if isinstance(uri, str) and uri[:1] != "#" and resources.setdefault(uri, value) != value:
            cause = f"two different schemas have the $id {uri!r}"
            raise CompileError(cause, pointer=pointer, remedy="rename or remove one")
        return value

    json.loads(json.dumps(schema), object_hook=register_object)


def make_resource_union(schemas: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `anyOf` of `schemas`, which are keyed by pointer.

    Each branch is a separate resource, so its references keep their targets.
    """
    branches, resources = [], dict[str, Any]()
    for index, (pointer, schema) in enumerate(schemas.items()):
        if isinstance(schema, dict):
            register_identifiers(
                schema := make_resource(schema, f"branch-{index}"), resources, pointer
            )
        branches.append(schema)
    return {"anyOf": branches}


def _iter_anchors(draft: Draft, spec: Specification[Any], contents: Any) -> Iterator[Anchor[Any]]:
    """Yield the anchors of `contents`, treating dynamic anchors as static.

    The two kinds are equivalent for every reference that the parser resolves.
    """
    names = [_get_id(draft, contents).partition("#")[2]]
    if isinstance(contents, dict):
        names += contents.get("$anchor", ""), contents.get("$dynamicAnchor", "")
    for name in names:
        if name and isinstance(name, str):
            yield _new_anchor(name=name, resource=spec.create_resource(contents))


def _iter_subschemas(contents: Any) -> Iterator[Any]:
    for name, value in contents.items() if isinstance(contents, dict) else ():
        if _SUBSCHEMA_LAYOUTS.get(name) is SubschemaLayout.MAP and isinstance(value, dict):
            yield from (child for child in value.values() if isinstance(child, dict))
        elif _SUBSCHEMA_LAYOUTS.get(name) is SubschemaLayout.SCHEMAS:
            items = value if isinstance(value, list) else [value]
            yield from (child for child in items if isinstance(child, dict))


def _enter_subresource(
    segments: Sequence[int | str], resolver: "Resolver[Any]", subresource: Resource[Any]
) -> "Resolver[Any]":
    """Return the resolver at the path `segments`, which changes only if that is a subschema."""
    steps = iter(segments)
    for step in steps:
        layout = SubschemaLayout.SCHEMAS if isinstance(step, int) else _SUBSCHEMA_LAYOUTS.get(step)
        if layout is not SubschemaLayout.SCHEMAS and (
            layout is not SubschemaLayout.MAP or next(steps, None) is None
        ):
            return resolver
    return resolver.in_subresource(subresource)
