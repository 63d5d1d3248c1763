"""The source of a request's constraint, and its canonical form.

Two sources have the same canonical digest only if they compile to the same language. The canonical
form of a schema ignores its envelope, whitespace, titles and descriptions, and the order of most
keywords. It preserves the order of `properties`, and of the keywords that can declare more
properties, because keys are generated in that order.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import msgspec

from fsmcache.keys import compute_digest
from fsmcompile import CompileError, inputs
from fsmcompile.inputs.content import read_content
from fsmcompile.schema.parse.dialects import KEYWORDS, SubschemaLayout
from fsmcompile.schema.parse.document import read_document
from fsmcompile.tags.formats import read_format

SourceKind = Literal["json_schema", "regex", "grammar", "structural_tag", "artifact", "reasoning"]

ANY_OBJECT_SCHEMA = '{"type": "object"}'

_DEFINITION_KEYWORDS = {"$defs", "definitions"}
# Keywords that can declare a key of the object that their schema describes.
_DECLARING_KEYWORDS = {
    *("properties", "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not"),
    *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("const", "enum", "discriminator"),
}
# Keywords under which an undeclared key is generated, or is validated by more than one subschema.
_OPEN_OBJECT_KEYWORDS = _DECLARING_KEYWORDS - {"properties", "$ref", "anyOf", "const", "enum"} | {
    *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties"),
    *("contains", "uniqueItems", "$id", "id"),
}
_SCALAR_TYPES = ("null", "boolean", "integer", "number", "string")


class RequestSource(NamedTuple):
    """The text of a request's constraint.

    Attributes:
        kind: one of the compiler's kinds, "artifact" if `text` is the name of a prebuilt artifact,
            or "reasoning" if it is the JSON of a `ReasoningMarkers`.
        is_compact: whether the request asked for JSON without whitespace.
    """

    kind: SourceKind
    text: str
    is_compact: bool = False

    @classmethod
    def from_choices(cls, choices: Sequence[str]) -> Self:
        """Return a regex source that matches exactly the strings in `choices`."""
        return cls("regex", "|".join(map(re.escape, choices)) if choices else r"[^\s\S]")

    def compute_canonical_digest(self) -> str:
        """Return the digest of the canonical form. Raise `CompileError` for malformed JSON."""
        kind: str = self.kind
        value: object = self.text.strip() if kind == "grammar" else self.text
        if kind in ("json_schema", "structural_tag"):
            document = read_document(self.text)[1]
            if not isinstance(document, dict | bool):
                raise CompileError(f"a {kind} must be an object")
            content = read_content(document, "", inputs.Kind(kind), inputs.Reply(), is_file=False)
            kind = content.kind
            if kind == "structural_tag":
                value = _canonicalize_tag(msgspec.to_builtins(read_format(content.value)))
            else:
                value = _canonicalize_schema(content.value)
        return compute_digest([kind, self.is_compact, value])

    def close_objects(self) -> Self:
        """Return this schema with `"additionalProperties": false` added, as a strict SDK sends it.

        The schema is returned unchanged unless the keyword only states what the compiler does
        anyway when `extra_properties` is off.
        """
        if self.kind != "json_schema":
            return self
        schema = json.loads(self.text)
        subschemas = list(_iter_subschemas(schema))
        if not all(map(_can_close_objects, subschemas)):
            return self
        for subschema in subschemas:
            if subschema.get("properties"):
                subschema.setdefault("additionalProperties", False)
        return self._replace(text=json.dumps(schema))


def _get_subschema_layout(keyword: str) -> SubschemaLayout:
    """Return how the value of `keyword` contains subschemas."""
    if keyword in _DEFINITION_KEYWORDS:
        return SubschemaLayout.MAP
    return KEYWORDS[keyword].shape.subschema_layout if keyword in KEYWORDS else SubschemaLayout.NONE


def _is_redundant_keyword(keyword: str, schema: dict[str, Any]) -> bool:
    """Return whether `keyword` has no effect in `schema`, and only some generators write it."""
    match keyword, schema[keyword], schema.get("enum"):
        case "title" | "description" | "$comment", str(), _:
            return True
        case "type", "string", list(values):
            return all(isinstance(value, str) for value in values)
    return keyword == "default" and schema[keyword] is None


def _canonicalize_schema(schema: Any) -> Any:
    """Return `schema`, or a list of schemas, with keywords sorted and redundant ones removed."""
    if isinstance(schema, list):
        return list(map(_canonicalize_schema, schema))
    if not isinstance(schema, dict):
        return schema
    canonical = {}
    # The sort is stable, so the declaring keywords stay in their original order.
    for keyword in sorted(schema, key=lambda name: "" if name in _DECLARING_KEYWORDS else name):
        value = schema[keyword]
        if _is_redundant_keyword(keyword, schema):
            continue
        if _get_subschema_layout(keyword) is SubschemaLayout.SCHEMAS:
            value = _canonicalize_schema(value)
        elif _get_subschema_layout(keyword) is SubschemaLayout.MAP and isinstance(value, dict):
            names = sorted(value) if keyword in _DEFINITION_KEYWORDS else value
            value = {name: _canonicalize_schema(value[name]) for name in names}
        canonical[keyword] = value
    return canonical


def _canonicalize_tag(tag: Any) -> Any:
    """Return the structural tag `tag` with each embedded schema in canonical form."""
    if isinstance(tag, list | tuple):
        return list(map(_canonicalize_tag, tag))
    if not isinstance(tag, dict):
        return tag
    return {
        key: (_canonicalize_schema if key == "json_schema" else _canonicalize_tag)(value)
        for key, value in tag.items()
    }


def _iter_subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield `schema` and its subschemas, in breadth-first order. Boolean schemas are skipped."""
    pending = [schema]
    for value in pending:
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            for keyword, child in value.items():
                layout = _get_subschema_layout(keyword)
                if layout is SubschemaLayout.SCHEMAS:
                    pending.append(child)
                elif layout is SubschemaLayout.MAP and isinstance(child, dict):
                    pending += child.values()


def _can_close_objects(schema: dict[str, Any]) -> bool:
    """Return whether one `properties` alone declares an object's keys, required ones included."""
    if (
        not _OPEN_OBJECT_KEYWORDS.isdisjoint(schema)
        or len(_DECLARING_KEYWORDS.intersection(schema)) > 1
    ):
        return False
    if "$ref" in schema or "anyOf" in schema:
        keywords = (
            name for name in schema if name in KEYWORDS and name not in _DEFINITION_KEYWORDS
        )
        types = [
            isinstance(branch, dict) and branch.get("type") for branch in schema.get("anyOf", ())
        ]
        return len(list(keywords)) == 1 and sum(name not in _SCALAR_TYPES for name in types) <= 1
    required = schema.get("required", [])
    return isinstance(required, list) and all(
        key in schema.get("properties", ()) for key in required
    )
