"""The metadata of a wrapped table: the text that surrounds its body, and the body's source."""

import dataclasses
import json
from typing import Final, NamedTuple, Self

from fsmruntime.errors import ArtifactError
from fsmruntime.metadata import Source

WRAPPED: Final = "wrapped"


class Wrapping(NamedTuple):
    """The fields of the JSON object that is the text of a source of kind WRAPPED."""

    free_until: str | None
    prefix: str
    suffix: str
    body_kind: str
    body_text: str

    @classmethod
    def of(cls, source: Source) -> Self | None:
        """Return the wrapping that `source` records, or None if it is of another kind."""
        try:
            return cls(**json.loads(source.text)) if source.kind == WRAPPED else None
        except (ValueError, TypeError) as error:
            raise ArtifactError(f"the artifact's source is damaged: {error}") from error

    def wrap_source(self, body: Source, special_tokens: dict[str, int]) -> Source:
        """Return the wrapped table's source, with the options, narrowings and costs of `body`."""
        text = json.dumps(self._asdict())
        return dataclasses.replace(body, kind=WRAPPED, text=text, special_tokens=special_tokens)
