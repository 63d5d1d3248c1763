"""Cached vocabularies, so that a repeated command imports no tokenizer library.

The key is a digest of the tokenizer's local files: those in its directory, or those in the
downloaded snapshot of a Hub name. A cache lookup makes no network request.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from os import PathLike
from pathlib import Path

import numpy as np

from fsmcache.keys import compute_versioned_key
from fsmcache.store import Cache
from fsmruntime import Vocabulary
from fsmruntime.tokenizer import split_revision

_TOKENIZER_SUFFIXES = {".json", ".model", ".spm", ".tiktoken", ".txt"}


def get_vocabulary(
    tokenizer: str | PathLike[str], *, stop_tokens: Iterable[int] = (), cache: Cache | None = None
) -> Vocabulary:
    """Return `Vocabulary.from_tokenizer` of a Hub name or a directory, through the cache.

    A directory's vocabulary is named after its last component, so artifacts hold no absolute path.
    """
    cache, location, stop_ids = cache or Cache(), os.fspath(tokenizer), sorted(set(stop_tokens))
    name = os.path.basename(os.path.abspath(location)) if os.path.isdir(location) else location
    digests_before = _hash_tokenizer_files(location)
    serialized = (
        cache.get("vocabulary", compute_versioned_key(name, stop_ids, digests_before))
        if digests_before
        else None
    )
    if serialized is None:
        serialized = serialize_vocabulary(
            Vocabulary.from_tokenizer(location, stop_tokens=stop_ids), name
        )
        # Loading a Hub name may download more files. If an existing file changed meanwhile, it is
        # unknown which version was read, so the result is not cached.
        digests_after = _hash_tokenizer_files(location)
        if digests_after and digests_before.items() <= digests_after.items():
            cache.put(
                "vocabulary", compute_versioned_key(name, stop_ids, digests_after), serialized
            )
    return deserialize_vocabulary(serialized)


def serialize_vocabulary(vocabulary: Vocabulary, name: str) -> bytes:
    """Return `vocabulary` as bytes, with its name replaced by `name`."""
    fields = [vocabulary.stop_tokens, dict(vocabulary.special_tokens), name]
    buffer = io.BytesIO()
    np.save(buffer, vocabulary.offsets)
    np.save(buffer, vocabulary.data)
    return buffer.getvalue() + json.dumps(fields).encode()


@lru_cache(maxsize=4)
def deserialize_vocabulary(serialized: bytes) -> Vocabulary:
    """Return the vocabulary that `serialize_vocabulary` encoded.

    Equal bytes give the same object, so the compiler's per-vocabulary caches are reused.
    """
    buffer = io.BytesIO(serialized)
    offsets, data = np.load(buffer).tolist(), np.load(buffer).tobytes()
    stop_tokens, special_tokens, name = json.load(buffer)
    tokens = [data[start:end] for start, end in pairwise(offsets)]
    return Vocabulary(tokens, stop_tokens, special_tokens=special_tokens, name=name)


def _hash_tokenizer_files(location: str) -> dict[str, str]:
    """Return the digests of a tokenizer's files by name, or {} if they cannot be read locally."""
    directory = (
        Path(location)
        if os.path.isdir(location)
        else _find_snapshot_directory(*split_revision(location))
    )
    try:
        return {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in (sorted(directory.iterdir()) if directory else ())
            if _TOKENIZER_SUFFIXES.intersection(path.suffixes) and path.is_file()
        }
    except OSError:
        return {}


def _find_snapshot_directory(name: str, revision: str | None) -> Path | None:
    """Return the downloaded snapshot of the Hub repository `name`, or None if there is none."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    for file_name in ("tokenizer_config.json", "config.json", "tokenizer.json"):
        try:
            path = try_to_load_from_cache(name, file_name, revision=revision)
        except HFValidationError:
            return None
        if isinstance(path, str):
            return Path(path).parent
    return None
