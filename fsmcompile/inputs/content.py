"""Detect the kind of a JSON or YAML document from its structure, and extract the value to compile.

JSON Schema ignores unknown keys, so nearly any object is a valid schema that allows any JSON. A
file is therefore treated as a schema only if it passes the heuristic in `_is_schema`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from fsmcompile.errors import CompileError
from fsmcompile.inputs.selection import (
    EMBEDDED_POINTER,
    has_outer_references,
    parse_pointer,
    resolve_pointer,
    select_schema,
)
from fsmcompile.schema.parse.dialects import (
    KEYWORDS,
    SubschemaLayout,
    parse_draft_uri,
    suggest_keyword,
)
from fsmcompile.schema.parse.document import join_pointer
from fsmcompile.schema.parse.envelopes import unwrap_envelope
from fsmcompile.tools.call import map_call_pointers, tools_schema
from fsmcompile.tools.definitions import has_tools, read_tools
from fsmcompile.tools.reply import ReasoningMode, map_reply_pointers, reply_tag

# Keys whose value is an object that maps names to schemas.
_SCHEMA_MAP_KEYS = ("$defs", "definitions", "schemas", "properties")
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "definitions", "deprecated"),
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
}
# Keywords that identify an object as a schema. The other keywords are too common as keys in data.
_STRUCTURAL_KEYWORDS = {"type", "$ref", "enum", "const", "allOf", "anyOf", "oneOf", "properties"}


class Kind(StrEnum):
    """The kind of a source. An artifact stores the value as `source.kind`."""

    SCHEMA = "json_schema"
    TAG = "structural_tag"
    REGEX = "regex"
    GRAMMAR = "grammar"

    @property
    def is_json(self) -> bool:
        return self in (Kind.SCHEMA, Kind.TAG)


@dataclass(frozen=True)
class Reply:
    """The arguments of `fsmcompile.reply_tag`. If `family` is None, tools compile to one call."""

    family: str | None = None
    tool_choice: object = "auto"
    reasoning: ReasoningMode | bool = "auto"
    parallel_calls: bool = True


@dataclass(frozen=True)
class Content:
    """The value to compile, and its location in the document that it was read from.

    Attributes:
        value: a schema, a structural tag, or the text of a regex or a grammar.
        pointer: the JSON pointer of the document subtree that `value` was derived from.
        pointer_map: for each subtree of `value` that was copied from the document, maps its pointer
            in `value` to its pointer in the document.
    """

    kind: Kind
    value: Any
    pointer: str = ""
    pointer_map: Mapping[str, str] = field(default_factory=lambda: {"": ""})

    def to_document_pointer(self, pointer: str) -> str:
        """Convert `pointer`, a JSON pointer into `value`, to a pointer into the document."""
        if pointer and not pointer.startswith("/"):  # a rule name, or a reference to another file
            return pointer
        prefix = pointer
        while prefix and prefix not in self.pointer_map:
            prefix = prefix.rpartition("/")[0]
        return (
            self.pointer_map[prefix] + pointer[len(prefix) :]
            if prefix in self.pointer_map
            else self.pointer
        )


def read_content(document: Any, pointer: str, kind: Kind, reply: Reply, is_file: bool) -> Content:
    """Return the content to compile for the value at `pointer` in `document`.

    Args:
        kind: the declared kind. `Kind.SCHEMA` accepts a schema, an API envelope around a schema, a
            list of tools or a structural tag.
        reply: the reply settings, which are used if the value is a list of tools.
        is_file: whether to reject a value that is not recognizable as a schema.

    Raises:
        CompileError: if the value cannot be compiled. The error's pointer refers to `document`.
    """
    value = resolve_pointer(document, pointer)
    if not kind.is_json:
        if not isinstance(value, str):
            raise CompileError(
                f"a {kind} must be text, not {type(value).__name__}", pointer=pointer
            )
        return Content(kind, value, pointer, {})
    if kind is Kind.SCHEMA and has_tools(value):
        try:
            return make_tools_content(value, reply, pointer)
        except CompileError as error:
            raise error.map_pointers(lambda tool_pointer: pointer + tool_pointer) from None

    if envelope := unwrap_envelope(value):
        pointer, value = pointer + envelope[0], envelope[1]
    if kind is Kind.TAG or (isinstance(value, dict) and value.get("type") == Kind.TAG):
        return Content(Kind.TAG, value, pointer, {"": pointer})
    is_known_schema = envelope or any(
        key in _SCHEMA_MAP_KEYS for key in parse_pointer(pointer)[-2:-1]
    )
    if is_file and not is_known_schema and not _is_schema(value):
        raise _make_not_a_schema_error(value, pointer)
    is_subtree = pointer and isinstance(document, dict)
    if is_subtree and (_is_schema(document) or has_outer_references(value, document)):
        pointer_map = {"": pointer, EMBEDDED_POINTER: ""}
        return Content(Kind.SCHEMA, select_schema(document, pointer), pointer, pointer_map)
    return Content(Kind.SCHEMA, value, pointer, {"": pointer})


def find_openapi_schemas(document: Any) -> str | None:
    """Return the pointer to the named schemas of an OpenAPI `document`, or None if it has none."""
    match document:
        case {"openapi": _, "components": {"schemas": dict(schemas)}} if schemas:
            return "/components/schemas"
        case {"swagger": _, "definitions": dict(schemas)} if schemas:
            return "/definitions"
    return None


def has_constraints(schema: Any) -> bool:
    """Return whether a keyword of `schema`, at any depth, can reject a value or is malformed."""
    if not isinstance(schema, dict):
        return schema is not True
    for name, value in schema.items():
        if name not in KEYWORDS or name in ("format", "nullable", "discriminator"):
            continue
        layout = KEYWORDS[name].shape.subschema_layout
        if layout is SubschemaLayout.MAP and isinstance(value, dict):
            is_constraining = bool(value) and (
                name == "properties" or any(map(has_constraints, value.values()))
            )
        elif layout is SubschemaLayout.SCHEMAS and name != "not":
            is_constraining = any(
                map(has_constraints, value if isinstance(value, list) else [value])
            )
        else:
            is_unset = value is None or value is False or value == []
            is_unset |= name == "required" and value is True  # It constrains the parent object.
            is_constraining = name in ("const", "enum", "type") or not is_unset
        if is_constraining:
            return True
    if isinstance(schema.get("format"), str):
        from fsmcompile.schema.logic.formats import FORMATS  # Deferred: this loads the compiler.

        return schema["format"] in FORMATS
    return False


def _is_schema(value: Any) -> bool:
    """Return whether `value` is recognizable as a JSON Schema, as opposed to other JSON data."""
    if not isinstance(value, dict):
        return isinstance(value, bool)
    if has_tools(value) or unwrap_envelope(value):
        return False
    if not value or parse_draft_uri(value.get("$schema")):
        return True
    unknown_keys = value.keys() - KEYWORDS.keys() - _ANNOTATIONS
    if any(not key.startswith(("$", "x-")) for key in unknown_keys):
        return has_constraints({key: value[key] for key in _STRUCTURAL_KEYWORDS & value.keys()})
    definitions = value.get("$defs", value.get("definitions"))
    return has_constraints(value) or (
        isinstance(definitions, dict) and any(map(_is_schema, definitions.values()))
    )


def _make_not_a_schema_error(value: Any, pointer: str) -> CompileError:
    """Return the error for the unrecognized `value` at `pointer`, with the most specific remedy."""
    remedy = 'if it is a schema, add a "type" or a "$schema" keyword'
    keys = value if isinstance(value, dict) else ()
    if nested_pointer := next(_find_nested_sources(value, pointer), None):
        remedy = f"to compile a part of it, end the source in a pointer such as #{nested_pointer}"
    elif misspelt_keys := [key for key in keys if key not in KEYWORDS and suggest_keyword(key)]:
        remedy = f"did you mean {suggest_keyword(misspelt_keys[0])} for {misspelt_keys[0]}?"
    cause = "this is not a schema, a list of tools or a structural tag"
    return CompileError(cause, pointer=pointer, remedy=remedy)


def _find_nested_sources(value: Any, pointer: str) -> Iterator[str]:
    """Yield the pointers of the compilable values nested in `value`, in breadth-first order.

    `pointer` is the pointer of `value` itself. An example is the `response_format` of a request
    body.
    """
    pending = [(pointer, value)]
    for parent_pointer, parent in pending:
        for key, child in parent.items() if isinstance(parent, dict) else ():
            is_source = isinstance(child, dict) and (
                unwrap_envelope(child) or child.get("type") == "object"
            )
            if is_source or (key == "tools" and isinstance(child, list)):
                yield join_pointer(parent_pointer, key)
            pending.append((join_pointer(parent_pointer, key), child))


def make_tools_content(value: object, reply: Reply, pointer: str = "") -> Content:
    """Return the content for the list of tools `value`, which is at `pointer` in its document.

    The content is the structural tag of a complete reply if `reply.family` is set, and otherwise
    the schema of a single tool call.
    """
    tools = read_tools(value)
    if reply.family is not None:
        kind, tag_or_schema = Kind.TAG, reply_tag(tools, **vars(reply))
        tool_pointers = map_reply_pointers(tag_or_schema, tools, reply.family)
    elif reply == Reply():
        kind, tag_or_schema, tool_pointers = (
            Kind.SCHEMA,
            tools_schema(tools),
            map_call_pointers(tools),
        )
    else:
        cause = "tool_choice, reasoning and parallel_calls apply only to a complete reply"
        raise CompileError(cause, remedy="name the family of the model that writes it")
    return Content(
        kind,
        tag_or_schema,
        pointer,
        {
            value_pointer: pointer + tool_pointer
            for value_pointer, tool_pointer in tool_pointers.items()
        },
    )
