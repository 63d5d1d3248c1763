"""Import sources from Python modules, and find the line that defines a source.

The search for a line inspects only modules that are already imported. If a definition is not found,
the search falls back from the field to its class, then to the source's name, and then to its
module.
"""

import ast
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import reduce
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args, get_origin

from fsmcompile.errors import CompileError
from fsmcompile.inputs.findings import SourcePosition

_MODEL_MARKERS = ("__pydantic_validator__", "__dataclass_fields__", "__required_keys__")
_MEMBER_POINTER = re.compile(r"(?:/\$defs/([^/]+))?(?:/properties/([^/]+))?")
_MISSING_MODULE_REMEDY = (
    "install it where lmfe-compile runs; a pre-commit hook runs in the project's environment only "
    "if its id ends in -system"
)


def import_object(name: str) -> object:
    """Import and return the object `name`, which has the form `module:attribute` or `module:`.

    Output that the module prints is redirected to standard error, to keep it out of the results.
    """
    try:
        with redirect_stdout(sys.stderr):
            return resolve_name(name)
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        cause = f"cannot import {name}: {type(error).__name__}: {error}"
        remedy = _MISSING_MODULE_REMEDY if isinstance(error, ModuleNotFoundError) else None
        raise CompileError(cause, remedy=remedy) from error


def list_model_names(module: str) -> list[str]:
    """Return the names of the Pydantic models, dataclasses and TypedDicts that `module` exports.

    These are the names in its `__all__` if it has one, and otherwise the public classes that the
    module itself defines.
    """
    members = vars(import_object(f"{module}:"))
    exported = members.get("__all__")
    return [
        name
        for name, member in members.items()
        if isinstance(member, type) and any(hasattr(member, marker) for marker in _MODEL_MARKERS)
        if (name in exported if exported else member.__module__ == module and name[0] != "_")
    ]


def find_definition_position(label: str, pointer: str | None) -> SourcePosition:
    """Return the position of the Python declaration that corresponds to a subschema.

    `label` is the `module:name` of a type, and `pointer` is a JSON pointer into that type's schema.
    """
    module, _, name = label.partition(":")
    pointer_match = _MEMBER_POINTER.match(pointer or "")
    assert pointer_match  # Every part of the pattern is optional.
    root = reduce(
        lambda parent, attribute: getattr(parent, attribute, None),
        name.split("."),
        sys.modules.get(module),
    )
    class_name, key = pointer_match.groups()
    # Pydantic prefixes a class name with its module if two classes have the same name.
    matching_classes = (
        cls
        for cls in _iter_field_classes(root)
        if cls.__name__ == (class_name or "").rpartition("__")[2]
    )
    owner = next(matching_classes, None) if class_name else root

    candidates = [(module, name)]
    if isinstance(owner, type):
        field = _get_field_name(owner, key)
        candidates[:0] = [
            *((base.__module__, f"{base.__qualname__}.{field}") for base in owner.__mro__ if field),
            (owner.__module__, owner.__qualname__),
        ]
    for module_name, qualified_name in candidates:
        if (file := _get_module_file(module_name)) and (
            node := _find_binding_statement(file, qualified_name)
        ):
            return SourcePosition(
                _get_display_path(file), node.lineno, node.col_offset + 1, pointer
            )
    return SourcePosition(_get_display_path(file) if file else label, pointer=pointer)


def find_failure_position(error: BaseException | None) -> SourcePosition | None:
    """Return the innermost position in user code in the traceback of `error`, or None."""
    frames = traceback.extract_tb(error.__traceback__ if error else None)
    lines = [(frame.filename, frame.lineno) for frame in frames]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    user_positions = [
        SourcePosition(_get_display_path(file), line) for file, line in lines if _is_user_file(file)
    ]
    return user_positions[-1] if user_positions else None


def _iter_field_classes(root: object) -> Iterator[type]:
    """Yield the classes that the type `root` and its field annotations refer to, at any depth."""
    pending, seen = [root], {id(root)}
    for annotation in pending:
        children = [get_origin(annotation), *get_args(annotation)]
        if isinstance(annotation, type):
            yield annotation
            fields = getattr(annotation, "__pydantic_fields__", {})
            children += (field.annotation for field in fields.values())
            for base in annotation.__mro__ if not fields else ():
                children += getattr(base, "__annotations__", {}).values()
        pending += (child for child in children if id(child) not in seen)
        seen.update(map(id, pending))


def _get_field_name(owner: type, key: str | None) -> str | None:
    """Return the name of the field of `owner` whose alias is the JSON key `key`, or else `key`."""
    fields = getattr(owner, "__pydantic_fields__", {})
    return next(
        (name for name, field in fields.items() if key and field.validation_alias == key), key
    )


def _find_binding_statement(file: str, qualified_name: str) -> ast.stmt | None:
    """Return the class definition or assignment in `file` that binds `qualified_name`, or None."""
    try:
        body = ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError):
        return None
    binding = None
    for name in qualified_name.split("."):
        binding = next(
            (statement for statement in reversed(body) if _get_bound_name(statement) == name), None
        )
        body = binding.body if isinstance(binding, ast.ClassDef) else []
    return binding


def _get_bound_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name
    return None


def _get_module_file(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__file__", None)


def _is_user_file(file: str) -> bool:
    """Return whether `file` is outside the standard library, site-packages and the compiler."""
    libraries = Path(os.__file__).parent, Path(__file__).parents[1]
    path = Path(file)
    is_library = "site-packages" in path.parts or any(map(path.is_relative_to, libraries))
    return path.is_file() and not is_library


def _get_display_path(file: str) -> str:
    return os.path.relpath(file) if _is_user_file(file) else file
