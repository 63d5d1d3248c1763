"""Cache keys: digests of every input that determines the bytes of a cache entry.

An artifact stores the text of its source, so a key depends on the exact JSON value of the source.
The servers also match sources that only generate the same language. `fsmserve.sources` converts
those to a canonical form, and passes it to the same `compute_digest`.
"""

import dataclasses
import hashlib
import json
import re
import unicodedata
from functools import cache
from pathlib import Path

import fsmcompile
import fsmruntime
from fsmcompile.inputs import Input, Kind
from fsmruntime import Vocabulary

# Regex syntax that depends on the Unicode database: properties, character names and two flags.
_UNICODE_SYNTAX = re.compile(r"\\[pPN]|\(\?[a-z]*[iu]")
_PART_DIGITS = 16

# The parts of a table's key, with their descriptions in messages.
_PART_DESCRIPTIONS = {
    "source": "the source",
    "references": "a file that it refers to",
    "options": "the options",
    "tokenizer": "the tokenizer",
    "stop_tokens": "the stop tokens",
    "unicode": "the version of Unicode",
    "compiler": "the version of lmfe-compile",
}


@dataclasses.dataclass(frozen=True)
class TableKey:
    """The cache key of a table.

    Attributes:
        digest: the digest of all parts together.
        parts: a truncated digest of each part, by the names in `_PART_DESCRIPTIONS`.
    """

    digest: str
    parts: dict[str, str]

    def describe_changes(self, previous_parts: dict[str, str]) -> str:
        """Return a message that names the parts that differ from `previous_parts`.

        Manifests of the first release record no parts, so empty `previous_parts` mean that the
        compiler changed.
        """
        changes = [
            description
            for part, description in _PART_DESCRIPTIONS.items()
            if previous_parts and previous_parts.get(part) != self.parts[part]
        ]
        return f"{' and '.join(changes) or _PART_DESCRIPTIONS['compiler']} changed"


def compute_table_key(source: Input, vocabulary: Vocabulary) -> TableKey:
    """Return the key of `source` compiled for `vocabulary`. The vocabulary's name is ignored."""
    text, referenced_text = source.serialize_sources()
    # A vocabulary can have thousands of special tokens. Hash them only if the source can name them.
    special_tokens = dict(vocabulary.special_tokens) if source.may_name_special_tokens else {}
    has_grammar = source.kind is Kind.GRAMMAR or (source.kind is Kind.TAG and '"grammar"' in text)
    uses_unicode = has_grammar or _UNICODE_SYNTAX.search(text + referenced_text)
    values = {
        "source": text,
        "references": referenced_text,
        "options": [dataclasses.asdict(source.options), dataclasses.asdict(source.delimiters)],
        "tokenizer": [vocabulary.fingerprint, len(vocabulary), special_tokens],
        "stop_tokens": vocabulary.stop_tokens,
        "unicode": _get_unicode_version() if uses_unicode else None,
        "compiler": _compute_compiler_digest(),
    }
    digests = {part: compute_digest(value) for part, value in values.items()}
    return TableKey(
        compute_digest(digests), {part: digest[:_PART_DIGITS] for part, digest in digests.items()}
    )


def compute_versioned_key(*parts: object) -> str:
    """Return a digest of the JSON values `parts` and of the compiler's source code."""
    return compute_digest([_compute_compiler_digest(), *parts])


def compute_digest(value: object) -> str:
    """Return the SHA-256 of the JSON encoding of `value`. The order of object keys matters."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _get_unicode_version() -> tuple[str, str]:
    """Return Python's Unicode version and the version of `regex`, which has its own tables."""
    import regex

    return unicodedata.unidata_version, regex.__version__


@cache
def _compute_compiler_digest() -> str:
    """Return a digest of the compiler's code, since git installs can share a version number."""
    digest = hashlib.sha256()
    for package in (fsmcompile, fsmruntime):
        for path in sorted(Path(package.__path__[0]).rglob("*.py"), key=Path.as_posix):
            digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()
