"""The operator's settings, which every server reads from the same environment variables."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Final, get_type_hints

from msgspec import Meta

from fsmcache.configuration import (
    OPTION_TYPES,
    Size,
    build_dataclass,
    parse_size,
    validate_settings,
)
from fsmcompile import CompileError, Options
from fsmcompile.inputs.files import read_text
from fsmruntime.decoding.token_limit import OnTokenLimit
from fsmserve.errors import SetupError

# "on", "off", or the path of a TOML file of settings.
SERVE_VARIABLE: Final = "LMFE_COMPILE_SERVE"
ARTIFACT_DIRECTORY_VARIABLE: Final = "LMFE_COMPILE_ARTIFACTS"

_SIZE_SETTINGS = ("source_size", "compile_memory", "table_memory")


@dataclass(frozen=True)
class ServerSettings:
    """The settings of one server.

    Attributes:
        artifacts: the directory or fsspec URL of the prebuilt artifacts.
        options: the compiler options for every source that the server compiles.
        prebuilt_only: whether to reject a source that has no prebuilt artifact.
        on_token_limit: the default for requests that do not override it.
        workers: the number of compiler processes.
        source_size: the maximum number of characters in a request's source.
        compile_seconds, compile_memory: the time limit, and the limit in bytes, of one compile.
        table_memory: the maximum total size of the loaded tables, in bytes.
    """

    artifacts: str | None = None
    options: Options = field(default_factory=Options)
    prebuilt_only: Annotated[bool, "true or false"] = False
    on_token_limit: Annotated[OnTokenLimit, '"truncate" or "complete"'] = "truncate"
    workers: Annotated[int, Meta(ge=1, le=64), "an integer from 1 to 64"] = 2
    source_size: int = 2_000_000
    compile_seconds: Annotated[float, Meta(ge=0.001, le=86400), "from 0.001 to 86400"] = 30
    compile_memory: int = 4_000_000_000
    table_memory: int = 500_000_000

    def __post_init__(self) -> None:
        if self.prebuilt_only and not self.artifacts:
            raise SetupError(
                f"set {ARTIFACT_DIRECTORY_VARIABLE} to a directory that `lmfe-compile build` wrote"
            )


def is_serving_enabled() -> bool:
    """Return whether the operator enabled this backend for all constrained requests."""
    return os.environ.get(SERVE_VARIABLE, "") not in ("", "off")


def read_settings() -> ServerSettings:
    """Return the settings that the environment specifies, or raise `SetupError`."""
    artifacts = os.environ.get(ARTIFACT_DIRECTORY_VARIABLE) or None
    serve_value = os.environ.get(SERVE_VARIABLE, "")
    if not is_serving_enabled() or serve_value == "on":
        return ServerSettings(artifacts)
    if not os.path.isfile(serve_value):
        raise SetupError(
            f"{SERVE_VARIABLE} must be on, off or a file of settings, not {serve_value!r}"
        )
    types = get_type_hints(ServerSettings, include_extras=True)
    del types["artifacts"], types["options"]
    types |= OPTION_TYPES | dict.fromkeys(_SIZE_SETTINGS, Annotated[Size, "a size"])
    try:
        values = validate_settings(tomllib.loads(read_text(Path(serve_value))), types)
    except (CompileError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{serve_value}: {error}") from None
    values |= {key: parse_size(values[key]) for key in _SIZE_SETTINGS if key in values}
    return build_dataclass(
        values | {"artifacts": artifacts, "options": build_dataclass(values, Options)},
        ServerSettings,
    )
