"""Convert the nonstandard syntax of OpenAPI, tool APIs and their SDKs, if no draft is declared.

Each of these constructs is invalid in every draft, and has one unambiguous meaning.
"""

from typing import Any

from fsmcompile.schema.parse.dialects import KEYWORDS, TYPE_NAMES
from fsmcompile.schema.report import Report

_TYPE_ALIASES = {name: name for name in TYPE_NAMES} | {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
    "none": "null",
    "nonetype": "null",
}
# SDKs serialize an unset keyword as null. For these keywords, null may be the intended value.
_NULL_IS_NOT_ABSENT = ("const", "type")


def standardize_schema(schema: dict[str, Any], pointer: str, report: Report) -> dict[str, Any]:
    """Return a copy of `schema` in standard syntax. Its subschemas are not converted.

    Each conversion is recorded in `report`, relative to `pointer`.
    """
    standard = dict(schema)

    def record_conversion(name: str, detail: str) -> None:
        report.record_narrowing("dialect", f"{pointer}/{name}", detail)

    for name, value in schema.items():
        if value is None and name in KEYWORDS and name not in _NULL_IS_NOT_ABSENT:
            record_conversion(name, f"{name} is null, and is read as absent")
            del standard[name]
    if isinstance(flag := standard.get("required"), bool):
        record_conversion(
            "required", f"the property is read as {'required' if flag else 'optional'}"
        )
        del standard["required"]
    if required_names := _find_required_properties(schema.get("properties")):
        declared_names = standard.get("required", [])
        standard["required"] = (
            declared_names + required_names if isinstance(declared_names, list) else declared_names
        )
    if (declared_type := schema.get("type")) is not None and not KEYWORDS["type"].shape.is_valid(
        declared_type
    ):
        if str(declared_type).lower() == "any":
            record_conversion("type", f"the type {declared_type!r} is read as every type")
            del standard["type"]
        elif names := _normalize_type_names(
            declared_type if isinstance(declared_type, list) else [declared_type]
        ):
            record_conversion("type", f"the type {declared_type!r} is read as {' or '.join(names)}")
            standard["type"] = names
    return standard


def _find_required_properties(properties: Any) -> list[str]:
    """Return the keys of `properties` whose schema has `"required": true`."""
    members = properties.items() if isinstance(properties, dict) else ()
    return [
        key
        for key, schema in members
        if isinstance(schema, dict) and schema.get("required") is True
    ]


def _normalize_type_names(aliases: list[Any]) -> list[str] | None:
    """Return the standard type name for each of `aliases`, or None if any is unknown."""
    names = [str(name).lower() for name in aliases]
    return [_TYPE_ALIASES[name] for name in names] if _TYPE_ALIASES.keys() >= set(names) else None
