"""Resolve a source argument, such as a path or `module:Model`, to `Origin` objects, and read them.

Resolving and reading are separate steps, so one unreadable file produces one finding and does not
stop the other files from being read.
"""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, Self
from urllib.parse import unquote

from fsmcompile.errors import CompileError
from fsmcompile.inputs.content import Content, Kind, Reply, find_openapi_schemas, read_content
from fsmcompile.inputs.definitions import (
    find_definition_position,
    find_failure_position,
    import_object,
    list_model_names,
)
from fsmcompile.inputs.files import YAML_SUFFIXES, Document, read_text
from fsmcompile.inputs.findings import Finding, SourcePosition
from fsmcompile.inputs.input import Delimiters, Input
from fsmcompile.inputs.references import References
from fsmcompile.inputs.selection import parse_pointer, resolve_pointer
from fsmcompile.options import Options
from fsmcompile.schema.parse.document import join_pointer, read_document
from fsmcompile.schema.pydantic.models import build_model_schema
from fsmcompile.tools.definitions import has_tools
from fsmruntime.manifest import MANIFEST_FILE_NAME

_KIND_BY_SUFFIX = {
    **dict.fromkeys((".json", *YAML_SUFFIXES), Kind.SCHEMA),
    **dict.fromkeys((".regex", ".re"), Kind.REGEX),
    **dict.fromkeys((".gbnf", ".lark"), Kind.GRAMMAR),
}
_DOTTED_NAME = r"(?!\d)\w+(\.(?!\d)\w+)*"
_MODEL = re.compile(f"{_DOTTED_NAME}:{_DOTTED_NAME}")
_MODULE = re.compile(rf"{_DOTTED_NAME}:\*")
_OPENAPI = re.compile("openapi|swagger")
_VERBOSE_FLAG = re.compile(r"\(\?[a-z]*x[a-z]*\)")
_STANDARD_INPUT = "-"


@dataclass(frozen=True)
class Origin:
    """A reference to a source that has not been read yet.

    Attributes:
        name: the name of the source's artifact.
        label: the name of the source in messages. If `value` is None, the label also locates the
            source: it is "-" for standard input, or `module:Model`.
        value: the source itself: a `Path`, a text, a schema, a structural tag, tools or a type.
        pointer: the JSON pointer of the subtree to compile, or "" for the entire source.
        reply: the format of the model's reply, which is used if the source is a list of tools.
    """

    name: str
    label: str
    kind: Kind = Kind.SCHEMA
    value: object = None
    options: Options = field(default_factory=Options)
    delimiters: Delimiters = field(default_factory=Delimiters)
    pointer: str = ""
    reply: Reply = field(default_factory=Reply)

    @classmethod
    def of_file(cls, path: Path, kind: Kind | None = None) -> Self:
        """Return the origin of the file `path`. If `kind` is None, the suffix determines it.

        `path` may end in a JSON pointer, as in `api.yaml#/components/schemas/Pet`.
        """
        file, pointer = split_pointer(str(path))
        path = Path(file)
        kind = kind or _KIND_BY_SUFFIX.get(path.suffix.lower())
        if kind is None:
            raise CompileError(
                f"cannot infer the kind of {file} from its suffix",
                remedy=f"specify its kind, or use one of the suffixes {', '.join(_KIND_BY_SUFFIX)}",
            )
        return cls(path.stem, str(path), kind, path).with_pointer(pointer)

    def with_pointer(self, pointer: str) -> Self:
        """Return the origin of the subtree at `pointer`, named after the pointer's last key."""
        return replace(self, name=[self.name, *parse_pointer(pointer)][-1], pointer=pointer)

    def __str__(self) -> str:
        return f"{self.label}#{self.pointer}" if self.pointer else self.label

    @property
    def _is_imported(self) -> bool:
        return self.value is None and _MODEL.fullmatch(self.label) is not None

    def read(self) -> Input:
        """Read and parse the source and the files that it references, or raise CompileError."""
        document, value, is_model = self._load_document()
        if not self.kind.is_json and not self.pointer:
            if not isinstance(value, str):
                raise CompileError(f"a {self.kind} must be text, not {type(value).__name__}")
            if document.file:
                value = _extract_regex(value) if self.kind is Kind.REGEX else value.rstrip()
            content = Content(self.kind, value)
        else:
            is_file = not is_model and (document.file is not None or self._is_imported)
            try:
                content = read_content(value, self.pointer, self.kind, self.reply, is_file)
            except CompileError as error:
                first_error, *other_errors = (
                    _add_error_position(problem, document) for problem in (error, *error.others)
                )
                raise first_error.replace(others=other_errors) from None
        references = References()
        if content.kind is Kind.SCHEMA and document.file:  # Only a file can reference files.
            references = References.from_schema(content.value, document.file, bool(content.pointer))
        settings = self.options, self.delimiters
        return Input(content, document, *settings, references, is_model, self._is_imported)

    def _load_document(self) -> tuple[Document, Any, bool]:
        """Return the document, its value, and whether the value is the schema of a Python type."""
        value = import_object(self.label) if self._is_imported else self.value
        if isinstance(value, Path):
            value = Document(self.label, read_text(value), value)
        elif value is None and self.label == _STANDARD_INPUT:
            value = Document(self.label, read_text(sys.stdin.buffer), Path(_STANDARD_INPUT))
        elif isinstance(value, str):
            value = Document(self.label, value)
        is_json = self.kind.is_json or bool(self.pointer)
        if isinstance(value, Document):
            return value, value.value if is_json else value.text, False
        document = Document(self.label, "")
        if not is_json or has_tools(value):  # Tools may be classes, which are not JSON.
            return document, value, False
        is_model = not isinstance(value, dict | bool | int | float | bytes | None)
        return (
            document,
            read_document(build_model_schema(value) if is_model else value)[1],
            is_model,
        )

    def make_error_findings(self, error: CompileError) -> list[Finding]:
        """Return the findings for `error`, which `read` raised."""
        return [
            Finding.from_error(problem, self._get_error_position(problem))
            for problem in (error, *error.others)
        ]

    def _get_error_position(self, error: CompileError) -> SourcePosition:
        if not self._is_imported:
            return SourcePosition(self.label, error.line, error.column, error.pointer)
        return find_failure_position(error.__cause__) or find_definition_position(
            self.label, error.pointer
        )


def split_pointer(source: str) -> tuple[str, str]:
    """Split `source` at its last "#" into a name and a JSON pointer.

    A `source` that is an existing path is not split, because a file name can contain "#".
    """
    if "#" not in source or os.path.exists(source):
        return source, ""
    name, _, fragment = source.rpartition("#")
    return name, unquote(fragment)


def find_origins(source: str, kind: Kind | None = None) -> list[Origin]:
    """Return the origins of all sources that the argument `source` denotes.

    `source` is a file, a directory, `module:Model`, `module:*`, or "-" for standard input. A
    directory is searched recursively, skipping names that start with "." or "_". A single source
    may end in a JSON pointer, and a pointer that ends in `/*` selects each member of an object. An
    OpenAPI document expands to its named schemas. `kind` overrides the kind of a single source.
    """
    name, pointer = split_pointer(source)
    origins = _resolve_source_name(name, kind)
    if not pointer:
        return [expanded for origin in origins for expanded in _expand_openapi_schemas(origin)]
    if os.path.isdir(name) or _MODULE.fullmatch(name):
        raise CompileError(f"a pointer can follow only one source, but {name} denotes several")
    if not pointer.endswith("/*"):
        return [origins[0].with_pointer(pointer)]
    try:
        return _expand_members(origins[0], pointer.removesuffix("/*"))
    except CompileError as error:
        raise CompileError(f"{name}: {error}") from None


def _resolve_source_name(source: str, kind: Kind | None) -> list[Origin]:
    """Return the origins for `source`, which is an argument without its JSON pointer."""
    if source == _STANDARD_INPUT:
        return [Origin("stdin", source, kind or Kind.SCHEMA)]
    if os.path.isdir(source):
        if origins := [Origin.of_file(path) for path in _list_source_files(source)]:
            return origins
        artifact_directories = ", ".join(
            sorted(
                str(manifest.parent) for manifest in Path(source).glob(f"*/{MANIFEST_FILE_NAME}")
            )
        )
        raise CompileError(
            f"the directory {source} contains no file that ends in {', '.join(_KIND_BY_SUFFIX)}",
            remedy=f"its artifacts are in {artifact_directories}" if artifact_directories else None,
        )
    if os.path.exists(source):
        return [Origin.of_file(Path(source), kind)]
    if ".py:" in source and os.path.isfile(source.rpartition(":")[0]):
        raise CompileError(f"{source} names a file", remedy="name its module: package.module:Model")
    if _MODEL.fullmatch(source):
        return [Origin(re.split("[:.]", source)[-1], source, kind or Kind.SCHEMA)]
    if _MODULE.fullmatch(source):
        if names := list_model_names(module := source.removesuffix(":*")):
            return [Origin(name, f"{module}:{name}") for name in names]
        raise CompileError(f"{module} defines no Pydantic model, dataclass or TypedDict")
    is_module = (
        re.fullmatch(_DOTTED_NAME, source) and Path(source).suffix.lower() not in _KIND_BY_SUFFIX
    )
    remedy = f"for the models of a module, write {source}:*" if is_module else None
    raise CompileError(f"there is no file or directory {source}", remedy=remedy)


def _expand_members(origin: Origin, pointer: str) -> list[Origin]:
    """Return an origin for each member of the object at `pointer`. They share one `Document`."""
    document, value, _ = origin.with_pointer(f"{pointer}/*")._load_document()
    members = resolve_pointer(value, pointer)
    if not isinstance(members, dict) or not members:
        raise CompileError("the value before /* must be an object with members", pointer=pointer)
    parent = replace(origin, value=document) if document.file else origin
    return [parent.with_pointer(join_pointer(pointer, key)) for key in members]


def _expand_openapi_schemas(origin: Origin) -> list[Origin]:
    """Return an origin for each schema if `origin` is a valid OpenAPI file, or else `[origin]`."""
    if origin.kind is Kind.SCHEMA and isinstance(path := origin.value, Path) and path.is_file():
        with suppress(CompileError):  # `Origin.read` raises the same error again later.
            document = Document(origin.label, read_text(path), path)
            if _OPENAPI.search(document.text) and (pointer := find_openapi_schemas(document.value)):
                return _expand_members(replace(origin, value=document), pointer)
    return [origin]


def _add_error_position(error: CompileError, document: Document) -> CompileError:
    _, line, column, _ = document.get_position(error.pointer or "")
    return error.replace(line=line, column=column)


def _extract_regex(text: str) -> str:
    """Return the regex in `text`, the contents of a regex file.

    Trailing blank lines are removed. Other trailing whitespace is ambiguous, so it is an error
    unless the regex has the verbose flag `(?x)`.
    """
    regex, *extra_lines = re.sub(r"\n\s*\Z", "", text).split("\n")
    if not regex and not extra_lines:
        raise CompileError("the file contains no regex", line=1)
    if _VERBOSE_FLAG.match(regex):
        return text.rstrip()
    if extra_lines:
        remedy = r"write a line break as \n, or start with (?x) for a multi-line regex"
        raise CompileError("the regex spans more than one line", line=2, remedy=remedy)
    if regex[-1].isspace():
        remedy = "remove it, or write it in brackets: [ ]"
        raise CompileError("the regex ends in whitespace", line=1, column=len(regex), remedy=remedy)
    return regex


def _list_source_files(directory: str) -> list[Path]:
    """Return the sorted paths of the source files under `directory`, at any depth."""

    def raise_listing_error(error: OSError) -> NoReturn:
        raise CompileError(f"cannot list the directory {error.filename}: {error.strerror}")

    paths: list[Path] = []
    for parent, subdirectories, files in os.walk(directory, onerror=raise_listing_error):
        subdirectories[:] = (name for name in subdirectories if name[0] not in "._")
        paths += (
            Path(parent, name)
            for name in files
            if name[0] not in "._" and name != MANIFEST_FILE_NAME
        )
    return sorted(path for path in paths if path.suffix.lower() in _KIND_BY_SUFFIX)
