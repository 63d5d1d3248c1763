"""Read a source file as text, and parse it as JSON or YAML.

The text does not depend on the file's encoding (UTF-8, UTF-16 or UTF-32), byte-order mark or line
endings.
"""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from fsmcompile.errors import BudgetError, CompileError
from fsmcompile.inputs.findings import SourcePosition
from fsmcompile.inputs.json_text import compute_json_offsets, get_line_and_column, parse_json
from fsmcompile.inputs.yaml_text import parse_yaml
from fsmcompile.schema.parse.document import MAX_CHARACTERS

YAML_SUFFIXES = (".yaml", ".yml")


def read_text(file: Path | IO[bytes], newline: str | None = None) -> str:
    """Return the decoded text of `file`. As in `open`, `newline=""` preserves the line endings."""
    try:
        with file.open("rb") if isinstance(file, Path) else file as stream:
            data = stream.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise CompileError(f"cannot read the file: {error.strerror}") from None
    if len(data) > MAX_CHARACTERS:
        raise BudgetError(f"the file is larger than {MAX_CHARACTERS >> 20} MiB")
    try:
        return io.TextIOWrapper(
            io.BytesIO(data), json.detect_encoding(data), newline=newline
        ).read()
    except UnicodeDecodeError as error:
        raise CompileError(
            f"the file is not {error.encoding.upper()} text",
            line=error.object.count(b"\n", 0, error.start) + 1,
            remedy="save it as UTF-8",
        ) from None


@dataclass(frozen=True)
class Document:
    """A JSON or YAML text, which is parsed on first use.

    Attributes:
        label: the name of the document in messages.
        file: the path that `text` was read from, if any. Its suffix selects YAML or JSON.
    """

    label: str
    text: str
    file: Path | None = None

    @property
    def is_yaml(self) -> bool:
        return self.file is not None and self.file.suffix.lower() in YAML_SUFFIXES

    @cached_property
    def value(self) -> Any:
        return self._parsed_yaml[0] if self.is_yaml else parse_json(self.text)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The offset in `text` of each value, or of its key if it has one, by JSON pointer."""
        return self._parsed_yaml[1] if self.is_yaml else compute_json_offsets(self.text)

    @cached_property
    def _parsed_yaml(self) -> tuple[Any, dict[str, int]]:
        return parse_yaml(self.text)

    def get_position(self, pointer: str) -> SourcePosition:
        """Return the position of the value at `pointer`, or of its nearest ancestor that exists."""
        if not self.text:
            return SourcePosition(self.label, pointer=pointer)
        ancestor = pointer
        while ancestor not in self.offsets:
            ancestor = ancestor.rpartition("/")[0]
        return SourcePosition(
            self.label, *get_line_and_column(self.text, self.offsets[ancestor]), pointer
        )
