"""Schemas for types that Pydantic validates in Python, such as IP networks.

These types have no dedicated kind of core schema, so they are identified by their `format`.
"""

from fsmcompile.schema import syntax
from fsmcompile.schema.pydantic import patterns
from fsmcompile.schema.pydantic.constraints import get_post_validation_bounds
from fsmcompile.schema.pydantic.core_schemas import CoreSchema, CoreSchemaGraph
from fsmcompile.schema.pydantic.scalars import (
    Schema,
    add_constraints,
    make_pattern_schema,
    make_unsupported_error,
    mark_subset,
)

# An address of this length cannot exceed the length limit of any of its parts.
_EMAIL = mark_subset(
    {"maxLength": 64}, "an e-mail address is plain ASCII, of at most 64 characters"
)
_NETWORK_DETAIL = "an IPv6 network ends in :: after whole groups"

# The constraints that replace each of Pydantic's formats.
_FORMATS: dict[str, Schema] = {
    "email": make_pattern_schema(patterns.EMAIL) | _EMAIL,
    "name-email": make_pattern_schema(patterns.NAME_EMAIL) | _EMAIL,
    "ipv4interface": make_pattern_schema(patterns.IPV4_INTERFACE),
    "ipv6interface": make_pattern_schema(patterns.IPV6_INTERFACE),
    "ipv4network": make_pattern_schema(patterns.IPV4_NETWORK),
    "ipv6network": mark_subset(make_pattern_schema(patterns.IPV6_NETWORK), _NETWORK_DETAIL),
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "ipvanyinterface": make_pattern_schema(
        f"(?:{patterns.IPV4_INTERFACE}|{patterns.IPV6_INTERFACE})"
    ),
    "ipvanynetwork": mark_subset(
        make_pattern_schema(f"(?:{patterns.IPV4_NETWORK}|{patterns.IPV6_NETWORK})"), _NETWORK_DETAIL
    ),
    "password": {},
    "path": {},
    **{
        f"uuid{version}": make_pattern_schema(syntax.make_uuid_regex(version))
        for version in range(1, 9)
    },
}


def replace_format(generated: Schema, schema: CoreSchema, graph: CoreSchemaGraph) -> None:
    """Replace a Pydantic-specific `format` in `generated` by constraints, in place.

    `schema` is the core schema from which `generated` was built.
    """
    name = generated.get("format")
    if name == "zoneinfo":
        raise make_unsupported_error(f"a {name} that must exist")
    if name in ("base64", "base64url"):
        constraints = _build_base64_schema(
            [*graph.iter_layers(schema)], url_safe=name == "base64url"
        )
    elif name in _FORMATS:
        constraints = _FORMATS[name]
    else:
        return
    del generated["format"]
    add_constraints(generated, constraints)


def _build_base64_schema(layers: list[CoreSchema], url_safe: bool) -> Schema:
    """Return the schema of Base64 text for the wrappers and the leaf in `layers`.

    Pydantic applies the decoded value's length bounds to the encoded text. That is too permissive
    for `min_length`, which is therefore scaled here.
    """
    *wrappers, leaf = (layer for layer in layers if layer["type"] != "none")
    bounds, is_text = [*map(get_post_validation_bounds, wrappers), leaf], leaf["type"] == "str"
    generated = make_pattern_schema(
        patterns.build_base64_pattern(url_safe=url_safe, ascii_only=is_text)
    )
    if min_length := max(layer_bounds.get("min_length", 0) for layer_bounds in bounds):
        generated["minLength"] = (min_length + 4) // 3 * 4
    if min_length > 1 or any("max_length" in layer_bounds for layer_bounds in bounds):
        generated = mark_subset(
            generated, "encoded values near a bound on their length are left out"
        )
    return mark_subset(generated, "encoded text is ASCII") if is_text else generated
