"""OpenAPI's `discriminator`: a required key, the tag, whose value selects a branch of a union."""

from collections.abc import Iterator
from typing import Any

from fsmcompile.automata.graph import list_postorder
from fsmcompile.schema.logic.constants import make_enum_constraint
from fsmcompile.schema.logic.constraint import OBJECT, TYPES, Constraint, ExplicitConstraint
from fsmcompile.schema.logic.formula import TRUE
from fsmcompile.schema.logic.literals import make_property_test
from fsmcompile.schema.parse.subschemas import Subschema

_BASE_KEYWORDS = ("$ref", "allOf")
_BRANCH_KEYWORDS = (*_BASE_KEYWORDS, "anyOf", "oneOf")


def get_tag_key(discriminator: Any) -> str | None:
    """Return the key that `discriminator` names, or None. In Swagger 2 it is a plain string."""
    key = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    return key if isinstance(key, str) else None


def make_tag_constraints(union: Subschema, branches: list[Subschema]) -> list[Constraint] | None:
    """Return a constraint on the tag for each of `branches`; None if `union` has no discriminator.

    A branch that declares its tags with `enum` or `const` keeps those that do not select another
    branch. Any other branch is selected by its keys in `mapping`, or else by the name of its
    definition.
    """
    discriminator = union.keywords.get("discriminator") or _find_inherited_discriminator(branches)
    if (key := get_tag_key(discriminator)) is None:
        return None
    mapping = discriminator.get("mapping") if isinstance(discriminator, dict) else None
    tags_by_definition: dict[str, list[str]] = {}
    for tag, target in mapping.items() if isinstance(mapping, dict) else ():
        if isinstance(target, str):
            tags_by_definition.setdefault(_get_definition_name(target), []).append(tag)
    tags_by_branch = [
        tags_by_definition.get(
            name := _get_definition_name(branch.keywords["$ref"].pointer), [name]
        )
        if "$ref" in branch.keywords
        else []
        for branch in branches
    ]
    assigned_tags = {tag for branch_tags in tags_by_branch for tag in branch_tags}
    constraints: list[Constraint] = []
    for branch, branch_tags in zip(branches, tags_by_branch, strict=True):
        declared_tags = _collect_declared_tags(branch, key)
        if declared_tags:
            assigned_declared_tags = [
                tag for tag in declared_tags if isinstance(tag, str) and tag in assigned_tags
            ]
            tag_constraint = ~make_enum_constraint(
                [tag for tag in assigned_declared_tags if tag not in branch_tags]
                if branch_tags
                else []
            )
        else:
            tag_constraint = (
                make_enum_constraint(branch_tags)
                if branch_tags
                else ~make_enum_constraint(sorted(assigned_tags))
            )
        constraints.append(
            ExplicitConstraint(
                tuple(
                    make_property_test(key, tag_constraint) if json_type == OBJECT else TRUE
                    for json_type in TYPES
                )
            )
        )
    return constraints


def _get_definition_name(reference: str) -> str:
    return reference.rpartition("/")[2]


def _find_inherited_discriminator(branches: list[Subschema]) -> Any:
    """Return the discriminator of a base that all `branches` extend and that is not a union."""
    common_bases = None
    for branch in branches:
        bases = {
            base
            for base in _collect_applied_subschemas(branch, _BASE_KEYWORDS)
            if base.keywords.keys() & {"discriminator", "anyOf", "oneOf"} == {"discriminator"}
        }
        common_bases = bases if common_bases is None else common_bases & bases
        if not common_bases:
            return None
    return (
        min(common_bases, key=lambda base: base.pointer).keywords["discriminator"]
        if common_bases
        else None
    )


def _collect_declared_tags(branch: Subschema, key: str) -> list[Any]:
    """Return the `enum` and `const` values that `branch` declares for the property `key`."""
    tags = []
    for subschema in _collect_applied_subschemas(branch, _BRANCH_KEYWORDS):
        if property_schema := subschema.keywords.get("properties", {}).get(key):
            for tag_schema in _collect_applied_subschemas(property_schema, _BRANCH_KEYWORDS):
                tags += tag_schema.keywords.get("enum", [])
                tags += [tag_schema.keywords["const"]] if "const" in tag_schema.keywords else []
    return tags


def _collect_applied_subschemas(schema: Subschema, keywords: tuple[str, ...]) -> list[Subschema]:
    """Return `schema` and the subschemas that it applies to the same value through `keywords`."""

    def iter_children(parent: Subschema) -> Iterator[Subschema]:
        for name in keywords:
            value = parent.keywords.get(name, [])
            yield from value if isinstance(value, list) else [value]

    return list_postorder([schema], iter_children, set())
