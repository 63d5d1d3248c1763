"""Read the local files that a schema references with `$ref`.

All files are read before compilation, so an input is self-contained: it has one cache key, and it
compiles on a machine that does not have the files. Nothing is fetched over the network. The
schema's URI, which is its `$id` if it has one, maps to the schema's file. Any other URI on the same
host maps to the file at the same relative path.
"""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urljoin, urlsplit

from referencing import Registry, Resource
from referencing.exceptions import NoSuchResource

from fsmcompile.errors import CompileError
from fsmcompile.inputs.files import Document, read_text
from fsmcompile.schema.parse.dialects import Draft, get_draft
from fsmcompile.schema.parse.resources import get_resource_uri, get_specification


@dataclass(frozen=True)
class References:
    """The documents that a schema references, directly or transitively.

    Attributes:
        base_uri: the URI of the schema's file.
        draft: the schema's draft. It also applies to a referenced file that declares no draft.
        documents: maps each URI, in order of discovery, to its document or to the error that
            reading it raised.
        targets: maps each `$ref` value to the document and the JSON pointer that it resolves to.
    """

    base_uri: str = ""
    draft: Draft = Draft.UNSTATED
    documents: dict[str, Document | CompileError] = field(default_factory=dict)
    targets: dict[str, tuple[Document, str]] = field(default_factory=dict)

    @classmethod
    def from_schema(cls, schema: Any, path: Path, is_subtree: bool) -> Self:
        """Read every file that `schema` references, directly or transitively.

        `schema` is the document in the file `path`, or a subtree of it if `is_subtree` is true.
        """
        # A subtree gets a distinct URI, so that a reference to the file resolves to its root.
        self = cls(
            Path(os.path.abspath(path)).as_uri() + ("?part" if is_subtree else ""),
            get_draft(schema, Draft.UNSTATED),
        )
        root_uri = _resolve_document_uri(self.base_uri, get_resource_uri(self.draft, schema) or "")
        pending = [(root_uri, schema)]
        for document_uri, value in pending:
            for base_uri, reference in _iter_references(value, document_uri, self.draft):
                uri = _resolve_document_uri(base_uri, reference)
                if uri in (root_uri, self.base_uri):
                    continue
                if uri not in self.documents and (
                    relative_path := _get_relative_path(uri, root_uri)
                ):
                    self.documents[uri] = document = _read_document(
                        os.path.normpath(path.parent / relative_path)
                    )
                    if isinstance(document, Document):
                        pending.append((uri, document.value))
                if isinstance(target := self.documents.get(uri), Document):
                    fragment = unquote(reference.partition("#")[2])
                    self.targets.setdefault(
                        reference, (target, fragment if "/" in fragment else "")
                    )
        return self

    def make_registry(self) -> Registry[Any]:
        """Return a `referencing` registry that retrieves resources only from `documents`."""
        return Registry(retrieve=self._retrieve_resource)  # type: ignore[call-arg]

    def _retrieve_resource(self, uri: str) -> Resource[Any]:
        document = self.documents.get(uri)
        if document is None:
            raise NoSuchResource(uri)
        if isinstance(document, CompileError):
            raise document
        return get_specification(get_draft(document.value, self.draft)).create_resource(
            document.value
        )


def _iter_references(schema: Any, uri: str, draft: Draft) -> Iterator[tuple[str, str]]:
    """Yield `(base URI, reference)` for each string under a `$ref` key in the document `schema`.

    `uri` is the document's URI, and `draft` its default draft. The result can include a `$ref` key
    that is data and not a keyword. That is harmless, because the compiler does not follow it.
    """
    draft, pending = get_draft(schema, draft), [(uri, schema)]
    for base_uri, value in pending:
        if isinstance(value, list):
            pending += ((base_uri, item) for item in value)
        elif isinstance(value, dict):
            if value is not schema:
                base_uri = _resolve_document_uri(base_uri, get_resource_uri(draft, value) or "")
            pending += ((base_uri, child) for child in value.values())
            if isinstance(reference := value.get("$ref"), str):
                yield uri if reference.startswith("#") else base_uri, reference


def _resolve_document_uri(base_uri: str, reference: str) -> str:
    """Resolve `reference` against `base_uri`, and return the result without its fragment.

    Return `base_uri` for a malformed reference, which the compiler reports later.
    """
    try:
        return (
            base_uri
            if reference.startswith("#")
            else urljoin(base_uri, reference).partition("#")[0]
        )
    except ValueError:
        return base_uri


def _get_relative_path(uri: str, root_uri: str) -> str | None:
    """Return the path of `uri` relative to the directory of `root_uri`, or None if it is remote."""
    parts, root = urlsplit(uri), urlsplit(root_uri)
    if not parts.scheme and not parts.netloc:  # The base was a URN, so `uri` is still relative.
        return unquote(parts.path)
    if parts[:2] != root[:2] or not parts.path.startswith("/"):
        return None
    return unquote(posixpath.relpath(parts.path, posixpath.dirname(root.path) or "/"))


def _read_document(path: str) -> Document | CompileError:
    """Return the schema document in the file `path`, or the error that makes it unusable."""
    if not os.path.isfile(path):
        return CompileError(f"there is no file {path}")
    try:
        document = Document(path, read_text(Path(path)), Path(path))
        if not isinstance(document.value, dict | bool):
            return CompileError(f"{path} does not hold a schema")
    except CompileError as error:
        return CompileError(f"{path}, {error}")
    return document
