"""Read `[tool.lmfe-compile]` from a pyproject.toml. An unknown key is an error."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from fsmcache.configuration import OPTION_TYPES, Size, validate_settings
from fsmcache.store import DEFAULT_MAX_BYTES
from fsmcompile import CompileError
from fsmcompile.inputs import Delimiters
from fsmcompile.inputs.files import read_text
from fsmcompile.inputs.origins import split_pointer
from fsmcompile.inputs.severity import Policy
from fsmcompile.tools import FAMILIES
from fsmcompile.tools.reply import ReasoningMode

# The type of a setting, annotated with its description for error messages.
_Text = Annotated[str, "text"]
_Texts = Annotated[tuple[str, ...], "a list of texts"]


@dataclass(frozen=True)
class Config:
    """A project's configuration. Fields other than `root` and `defaults` are TOML keys.

    Attributes:
        root: the directory that the configured paths are relative to.
        defaults: the source settings that apply to every source.
        per_source: maps a glob pattern to the settings that override `defaults` for matching
            sources.
    """

    root: Path = Path()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    per_source: Annotated[dict[str, dict[str, Any]], "a table of tables"] = field(
        default_factory=dict
    )
    sources: _Texts = ()
    tokenizers: _Texts = ()
    stop_tokens: Annotated[tuple[int, ...], "a list of integers"] = ()
    output: _Text = ""
    cache_dir: _Text = ""
    cache_size: Annotated[Size, "a size"] = DEFAULT_MAX_BYTES
    exact: Annotated[bool, "true or false"] = False
    allow: _Texts = ()
    deny: _Texts = ()
    limit_states: Annotated[int | None, "an integer"] = None
    limit_bytes: Annotated[Size | None, "a size"] = None

    def resolve_path(self, text: str) -> str:
        """Convert the configured path `text` to one relative to the working directory.

        A URL or an absolute path is returned unchanged, except that `~` is expanded.
        """
        if "://" in text or os.path.isabs(text := os.path.expanduser(text)):
            return text
        return os.path.relpath(self.root / text)

    def resolve_path_or_name(self, text: str) -> str:
        """Resolve `text` as a path with an optional pointer. If no file exists, return `text`."""
        name = split_pointer(text)[0] if not os.path.exists(self.resolve_path(text)) else text
        path = self.resolve_path(name)
        return path + text.removeprefix(name) if os.path.exists(path) else text


_SOURCE_TYPES = {
    **OPTION_TYPES,
    **{delimiter.name: _Text for delimiter in dataclasses.fields(Delimiters)},
    "family": Annotated[Literal[*FAMILIES], f"one of {', '.join(FAMILIES)}"],
    "tool_choice": Annotated[str | dict[str, Any], "text or a table"],
    "reasoning": Annotated[ReasoningMode | bool, '"auto", "enabled" or "disabled"'],
    "parallel_calls": Annotated[bool, "true or false"],
}
_PROJECT_TYPES = {
    key: hint
    for key, hint in get_type_hints(Config, include_extras=True).items()
    if key not in ("root", "defaults")
}


def load_config(path: Path | None) -> Config:
    """Load the configuration in `path`, or else in the nearest pyproject.toml that has one."""
    ancestor_files = (
        directory / "pyproject.toml" for directory in (Path.cwd(), *Path.cwd().parents)
    )
    for candidate in [path] if path else filter(os.path.isfile, ancestor_files):
        try:
            match tomllib.loads(read_text(candidate)):
                case {"tool": {"lmfe-compile": table}}:
                    values = _validate_settings(table, _PROJECT_TYPES | _SOURCE_TYPES)
                    for pattern, overrides in values.get("per_source", {}).items():
                        values["per_source"][pattern] = _validate_settings(overrides, _SOURCE_TYPES)
                    defaults = {key: values.pop(key) for key in _SOURCE_TYPES if key in values}
                    return Config(candidate.parent, defaults, **values)
        except (CompileError, tomllib.TOMLDecodeError) as error:
            raise CompileError(f"{os.path.relpath(candidate)}: {error}") from None
    if path:
        raise CompileError(f"{path} has no [tool.lmfe-compile] table")
    return Config()


def _validate_settings(table: object, types: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in `table`, after checking their `types` and their narrowing kinds."""
    values = validate_settings(table, types)
    Policy(allowed=values.get("allow", ()), denied=values.get("deny", ()))
    return values
