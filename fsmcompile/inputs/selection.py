"""Convert the subtree of a document that a JSON pointer selects to a self-contained schema."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote, unquote, urljoin

from fsmcompile.errors import CompileError
from fsmcompile.schema.parse.document import join_pointer
from fsmcompile.schema.parse.resources import make_resource

# The pointer at which the result of `select_schema` embeds the original document.
EMBEDDED_POINTER = "/$defs/document"

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_IDENTIFIER_KEYWORDS = ("$id", "id", "$anchor", "$dynamicAnchor", "$dynamicRef", "$recursiveRef")


def parse_pointer(pointer: str) -> list[str]:
    """Return the unescaped keys of the JSON pointer `pointer`."""
    return [key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:]]


def resolve_pointer(document: Any, pointer: str) -> Any:
    """Return the value at `pointer` in `document`.

    Raises:
        CompileError: if there is no such value. The error has the longest prefix of `pointer` that
            exists.
    """
    if pointer and not pointer.startswith("/"):
        raise CompileError(f"#{pointer} is not a JSON pointer", remedy=f"write #/{pointer}")
    value, resolved_prefix = document, ""
    for key in parse_pointer(pointer):
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            suggestions = get_close_matches(key, value if isinstance(value, dict) else (), n=1)
            remedy = f"did you mean {suggestions[0]}?" if suggestions else None
            raise CompileError(f"there is no {key!r} here", pointer=resolved_prefix, remedy=remedy)
        resolved_prefix = join_pointer(resolved_prefix, key)
    return value


def has_outer_references(schema: Any, document: Any) -> bool:
    """Return whether a local `$ref` in `schema` resolves in `document` but not in `schema`."""
    references = _iter_local_references(schema)
    return any(
        _has_pointer(document, pointer) and not _has_pointer(schema, pointer)
        for pointer in references
    )


def select_schema(document: Any, pointer: str) -> dict[str, Any]:
    """Return a schema that is equivalent to the subschema at `pointer` in `document`.

    The result is a `$ref` into a copy of `document`, which is pruned to the reachable subtrees and
    embedded at `EMBEDDED_POINTER`. The copy is a separate schema resource, so its references
    resolve as they did in the original.
    """
    resource = make_resource(_prune_unreachable(document, pointer), "document")
    uri = resource["$id"].partition("#")[0]
    schema = {"$ref": f"{uri}#{quote(pointer, safe='/$~')}", "$defs": {"document": resource}}
    # References to other files are resolved relative to the root's URI.
    return schema | {"$id": urljoin(uri, "selection")} if uri.startswith("http") else schema


def _prune_unreachable(document: dict[str, Any], pointer: str) -> dict[str, Any]:
    """Return `document` without the subtrees that no chain of references from `pointer` reaches.

    An edit to a removed subtree then leaves the cache key unchanged. If a reference can resolve
    through an identifier or an anchor, the document is returned unpruned.
    """
    pointers, seen = [pointer], {pointer}
    for current_pointer in pointers:
        if not current_pointer.startswith("/"):  # the root, or an anchor
            return document
        if _has_pointer(document, current_pointer):
            subtree = resolve_pointer(document, current_pointer)
            if any(_has_identifier(descendant) for descendant in _iter_objects(subtree)):
                return document
            new_pointers = [
                target
                for target in dict.fromkeys(_iter_local_references(subtree))
                if target not in seen
            ]
            pointers += new_pointers
            seen.update(new_pointers)
    if _has_identifier(document):
        return document
    paths = [parse_pointer(target) for target in ("/$schema", *pointers)]
    pruned: dict[str, Any] = _prune_to_paths(document, paths)
    return pruned


def _prune_to_paths(value: Any, paths: list[list[str]]) -> Any:
    """Return `value` with only the object members on or below `paths`, which are lists of keys."""
    if not isinstance(value, dict) or [] in paths or _has_identifier(value):
        return value
    subpaths: dict[str, list[list[str]]] = {}
    for key, *subpath in paths:
        subpaths.setdefault(key, []).append(subpath)
    return {key: _prune_to_paths(value[key], subpaths[key]) for key in subpaths if key in value}


def _has_identifier(value: dict[str, Any]) -> bool:
    """Return whether `value` has an identifier, an anchor or a dynamic reference."""
    keywords = _IDENTIFIER_KEYWORDS if "$schema" in value else set(_IDENTIFIER_KEYWORDS) - {"id"}
    return any(isinstance(value.get(keyword), str) for keyword in keywords)


def _has_pointer(document: Any, pointer: str) -> bool:
    try:
        resolve_pointer(document, pointer)
    except CompileError:
        return False
    return True


def _iter_local_references(schema: Any) -> Iterator[str]:
    """Yield the decoded fragment of each `$ref` in `schema` that starts with "#"."""
    for value in _iter_objects(schema):
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            yield unquote(reference[1:])


def _iter_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield each JSON object in `value`, including `value` itself, in breadth-first order."""
    pending = [value]
    for node in pending:
        if isinstance(node, dict):
            yield node
        pending += (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        )
