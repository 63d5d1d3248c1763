"""The schema of an artifact's `metadata` member, which msgspec validates.

Every field is required, and unknown fields are ignored.
"""

from sys import intern
from typing import Any, cast

import msgspec

from fsmruntime.metadata import Metadata, Narrowing, NarrowingKind, Source


class _StoredNarrowing(msgspec.Struct):
    kind: str  # A later release may write kinds that `NarrowingKind` lacks.
    pointer: str
    detail: str
    option: str | None


class _StoredSource(msgspec.Struct):
    kind: str
    text: str
    options: dict[str, Any]
    narrowings: list[_StoredNarrowing]
    costs: tuple[tuple[str, int], ...]
    special_tokens: dict[str, int]


class _StoredMetadata(msgspec.Struct):
    start: int
    source: _StoredSource
    fingerprint: str
    vocabulary_name: str


def decode_metadata(document: object) -> tuple[int, Metadata]:
    """Return the start state and the `Metadata` in the parsed JSON `document`.

    Strings that most tables have in common are interned.

    Raises:
        ValueError: a field is missing or has the wrong type. The message gives its JSON path.
    """
    try:
        stored = msgspec.convert(document, _StoredMetadata)
    except msgspec.ValidationError as error:
        raise ValueError(f"its metadata is invalid: {error}") from error
    source = Source(
        kind=intern(stored.source.kind),
        text=stored.source.text,
        options={intern(name): value for name, value in stored.source.options.items()},
        narrowings=tuple(map(_decode_narrowing, stored.source.narrowings)),
        costs=stored.source.costs,
        special_tokens={
            intern(text): token for text, token in stored.source.special_tokens.items()
        },
    )
    return stored.start, Metadata(source, stored.fingerprint, stored.vocabulary_name)


def _decode_narrowing(stored: _StoredNarrowing) -> Narrowing:
    kind = cast(NarrowingKind, intern(stored.kind))
    return Narrowing(kind, stored.pointer, intern(stored.detail), stored.option)
