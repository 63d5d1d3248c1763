"""Parse a document into a graph of subschemas, validating keywords and resolving references.

Only subschemas that are reachable from the root are parsed. Nothing is fetched: other documents
come from the caller's registry.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from referencing import Registry
from referencing.exceptions import InvalidAnchor, NoSuchAnchor, PointerToNowhere, Unresolvable

from fsmcompile.automata.graph import list_postorder
from fsmcompile.errors import CompileError, UnsupportedError
from fsmcompile.schema.parse.dialects import (
    ANNOTATION_KINDS,
    KEYWORDS,
    OBSOLETE_KEYWORDS,
    Draft,
    SubschemaLayout,
    get_draft,
    parse_draft_uri,
    suggest_keyword,
)
from fsmcompile.schema.parse.document import (
    MAX_NESTING,
    index_object_pointers,
    join_pointer,
    make_nesting_error,
)
from fsmcompile.schema.parse.resources import get_resource_uri, get_specification
from fsmcompile.schema.parse.vendors import standardize_schema
from fsmcompile.schema.report import Report
from fsmcompile.work import charge_work
from fsmruntime.metadata import NarrowingKind

_UNKNOWN_KEY_WORK = 5000
_SUBSCHEMA_WORK = 30_000  # work units to parse and translate one subschema

if TYPE_CHECKING:
    from referencing._core import Resolver

_OLD_DRAFT = re.compile(r"json-schema\.org/draft-0[0-3]/")


@dataclass(eq=False, slots=True)
class Subschema:
    """A node of the schema graph.

    Attributes:
        keywords: the active keywords in document order, with each nested schema or reference
            replaced by a `Subschema`. The schema `false` is represented as an empty `enum`.
        closes_cycle: whether it has a back edge, that is, a reference to itself or to an ancestor.
        recursive: whether a cycle is reachable from it.
    """

    pointer: str
    draft: Draft
    keywords: dict[str, Any] = field(default_factory=dict)
    children: list["Subschema"] = field(default_factory=list)
    closes_cycle: bool = False
    recursive: bool = False


class _ResolutionScope(NamedTuple):
    resolver: "Resolver[Any]"
    is_root: bool  # whether "#" is the root of the document


def read_subschemas(
    document: Any, registry: Registry[Any], base_uri: str, report: Report
) -> list[Subschema]:
    """Return the subschemas of `document` in depth-first postorder, so the root is last."""
    parser = _SubschemaParser(document, report)
    ordered = list_postorder(
        [parser.create_root(registry, base_uri)], parser.expand_subschema, set()
    )
    visited: set[Subschema] = set()
    for subschema in ordered:
        subschema.closes_cycle = not visited.issuperset(subschema.children)
        subschema.recursive = subschema.closes_cycle or any(
            child.recursive for child in subschema.children
        )
        visited.add(subschema)
    return ordered


class _SubschemaParser:
    def __init__(self, document: Any, report: Report) -> None:
        self._unread: dict[Subschema, tuple[Any, _ResolutionScope]] = {}
        self._document = document
        self._report = report
        self._by_identity: dict[int, tuple[Subschema, Any]] = {}
        self._by_reference: dict[tuple[int, str], tuple[Subschema, _ResolutionScope]] = {}

    def create_root(self, registry: Registry[Any], base_uri: str) -> Subschema:
        draft = get_draft(self._document, Draft.UNSTATED)
        if isinstance(self._document, dict) and _OLD_DRAFT.search(
            str(self._document.get("$schema"))
        ):
            cause = "drafts before 4 are not supported"
            raise UnsupportedError(cause, pointer="/$schema", remedy="rewrite it for a later draft")
        resource = get_specification(draft).create_resource(self._document)
        _check_uri(resource.id() or "", "")
        root_uri = urljoin(base_uri, resource.id() or "")
        registry = registry.with_resources([(base_uri, resource), (root_uri, resource)])
        return self._intern_subschema(
            self._document, "", draft, _ResolutionScope(registry.resolver(root_uri), True)
        )

    def _intern_subschema(
        self, contents: Any, pointer: str, draft: Draft, scope: _ResolutionScope
    ) -> Subschema:
        """Return the node for `contents`, creating an unexpanded node if there is none."""
        if entry := self._by_identity.get(id(contents)):
            return entry[0]
        subschema = Subschema(pointer, get_draft(contents, draft))
        self._unread[subschema] = contents, scope
        if isinstance(contents, dict):
            self._by_identity[id(contents)] = subschema, contents
        return subschema

    def expand_subschema(self, subschema: Subschema) -> list[Subschema]:
        """Parse the keywords of `subschema`, and return its children."""
        contents, scope = self._unread.pop(subschema)
        charge_work(_SUBSCHEMA_WORK)
        if subschema.pointer.count("/") > MAX_NESTING:
            raise make_nesting_error()
        if isinstance(contents, dict):
            if subschema.draft is Draft.UNSTATED:
                contents = standardize_schema(contents, subschema.pointer, self._report)
            for name, value in contents.items():
                if self._is_keyword_active(subschema, contents, name):
                    self._read_keyword(subschema, name, value, scope)
        elif contents is False:
            subschema.keywords["enum"] = []
        elif contents is not True:
            cause = f"a schema must be an object, true or false, not {_abbreviate_value(contents)}"
            self._report.record_error(CompileError(cause, pointer=subschema.pointer))
        return subschema.children

    def _is_keyword_active(self, subschema: Subschema, contents: dict[str, Any], name: str) -> bool:
        """Return whether the key `name` is an enforced keyword; if not, record any narrowing."""
        keyword, draft = KEYWORDS.get(name), subschema.draft
        kind: NarrowingKind
        if keyword is None:
            charge_work(_UNKNOWN_KEY_WORK)
            if name in OBSOLETE_KEYWORDS:
                kind, detail = "ignored", f"{name} belongs to draft 3, and is not enforced"
            elif name in ANNOTATION_KINDS:
                kind, detail = ANNOTATION_KINDS[name], str(contents[name])
            elif name == "$schema" and parse_draft_uri(contents[name]) is None:
                kind, detail = "ignored", "$schema names none of the drafts from 4 to 2020-12"
            elif suggestion := suggest_keyword(name):
                kind, detail = "misspelt", f"{name} is not a keyword; did you mean {suggestion}?"
            else:
                return False
        elif not keyword.is_in_draft(draft):
            kind, detail = "ignored", f"{name} is not a keyword of the draft that $schema names"
        elif draft <= Draft.D7 and "$ref" in contents and name != "$ref":
            kind, detail = "ignored", f"the draft that $schema names ignores {name} beside $ref"
        else:
            return True
        self._report.record_narrowing(kind, join_pointer(subschema.pointer, name), detail)
        return False

    def _read_keyword(
        self, parent: Subschema, name: str, value: Any, scope: _ResolutionScope
    ) -> None:
        shape, pointer = KEYWORDS[name].shape, f"{parent.pointer}/{name}"
        if not shape.is_valid(value):
            cause = f"{name} must be {shape.expected}, not {_abbreviate_value(value)}"
            self._report.record_error(CompileError(cause, pointer=pointer))
            return
        if shape.subschema_layout is SubschemaLayout.REFERENCE:
            try:
                value = self._get_reference_target(parent, name, value, scope)
            except CompileError as error:
                self._report.record_error(error.replace(pointer=pointer))
                return
            parent.children.append(value)
        elif shape.subschema_layout is SubschemaLayout.MAP:
            value = {
                key: member
                if isinstance(member, list)
                else self._add_child(parent, member, join_pointer(pointer, key), scope)
                for key, member in value.items()
            }
        elif shape.subschema_layout is SubschemaLayout.SCHEMAS and isinstance(value, list):
            value = [
                self._add_child(parent, item, f"{pointer}/{index}", scope)
                for index, item in enumerate(value)
            ]
        elif shape.subschema_layout is SubschemaLayout.SCHEMAS:
            value = self._add_child(parent, value, pointer, scope)
        parent.keywords[name] = value

    def _add_child(
        self, parent: Subschema, contents: Any, pointer: str, scope: _ResolutionScope
    ) -> Subschema:
        if uri := get_resource_uri(parent.draft, contents):
            _check_uri(uri, pointer)
            resource = get_specification(parent.draft).create_resource(contents)
            scope = _ResolutionScope(scope.resolver.in_subresource(resource), False)
        parent.children.append(self._intern_subschema(contents, pointer, parent.draft, scope))
        return parent.children[-1]

    def _get_reference_target(
        self, parent: Subschema, name: str, reference: str, scope: _ResolutionScope
    ) -> Subschema:
        if name != "$ref" and not (scope.is_root and reference.startswith("#")):
            raise UnsupportedError(
                f"{name} is only resolved within the root resource", remedy="use $ref"
            )
        key = id(scope), reference
        if key not in self._by_reference:
            self._by_reference[key] = self._resolve_reference(parent.draft, reference, scope), scope
        return self._by_reference[key][0]

    def _resolve_reference(
        self, draft: Draft, reference: str, scope: _ResolutionScope
    ) -> Subschema:
        try:
            resolved = scope.resolver.lookup(reference)
            resource = resolved.resolver.lookup("#").contents
        except (
            PointerToNowhere,
            NoSuchAnchor,
            InvalidAnchor,
            AttributeError,
            TypeError,
            ValueError,
        ):
            raise CompileError(f"the reference {reference!r} points at nothing") from None
        except Unresolvable as error:
            if isinstance(cause := error.__cause__ and error.__cause__.__cause__, CompileError):
                raise CompileError(f"cannot read {reference!r}: {cause}") from None
            raise CompileError(
                f"the reference {reference!r} is to another document, and nothing is fetched",
                remedy="supply that document as a file or in a registry",
            ) from None
        is_root = resource is self._document
        if is_root and reference.startswith("#/"):
            pointer = unquote(reference[1:])
        else:
            pointer = self._pointers.get(id(resolved.contents), reference)
        target_scope = (
            scope if is_root and scope.is_root else _ResolutionScope(resolved.resolver, is_root)
        )
        return self._intern_subschema(
            resolved.contents, pointer, get_draft(resource, draft), target_scope
        )

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return index_object_pointers(self._document)


def _check_uri(uri: str, pointer: str) -> None:
    try:
        urlsplit(uri)
    except ValueError as error:
        raise CompileError(f"the id {uri!r} is not a URI: {error}", pointer=pointer) from None


def _abbreviate_value(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
