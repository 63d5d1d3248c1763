"""Validation of the settings in a TOML table. An unknown key is an error."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec

from fsmcompile import CompileError, Options

DataclassT = TypeVar("DataclassT")

# `Options` validates its own values, so any type is accepted here.
OPTION_TYPES = {field.name: Any for field in dataclasses.fields(Options)}
_SIZE_PATTERN = r"(?i)^([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?\Z"
Size = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(pattern=_SIZE_PATTERN)]


def parse_size(size: str | int) -> int:
    """Return the number of bytes in `size`, an integer or a string like "500kB" or "2GiB"."""
    match = re.match(_SIZE_PATTERN, str(size))
    if match is None:
        raise CompileError(f"{size!r} is not a size", remedy="write one like 500kB or 2GB")
    exponent = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** exponent)


def build_dataclass(settings: Mapping[str, Any], dataclass_type: type[DataclassT]) -> DataclassT:
    """Return an instance of `dataclass_type` from those `settings` that name its fields."""
    field_names = get_type_hints(dataclass_type)
    return dataclass_type(**{key: value for key, value in settings.items() if key in field_names})


def validate_settings(table: object, types: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `table` and return its values, with each hyphen in a key replaced by an underscore.

    `types` maps each allowed key to an `Annotated` type. The last annotation describes the type
    in error messages, as in "workers must be an integer from 1 to 64".
    """
    if not isinstance(table, dict):
        raise CompileError(f"expected a table of settings, not {table!r}")
    values = {}
    for name, value in table.items():
        key = name.replace("-", "_")
        if key not in types:
            similar_keys = difflib.get_close_matches(key, types, n=1)
            remedy = f"did you mean {similar_keys[0].replace('_', '-')}?" if similar_keys else None
            raise CompileError(f"{name} is not a setting", remedy=remedy)
        try:
            values[key] = msgspec.convert(value, types[key])
        except msgspec.ValidationError:
            expected = types[key].__metadata__[-1]
            raise CompileError(f"{name} must be {expected}, not {value!r}") from None
    build_dataclass(values, Options)
    return values
