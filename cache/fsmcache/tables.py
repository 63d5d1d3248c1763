"""Compilation of tables through the cache."""

import io
from dataclasses import replace
from os import PathLike
from pathlib import Path

from fsmcache.keys import compute_table_key
from fsmcache.store import Cache
from fsmcache.vocabularies import get_vocabulary
from fsmcompile import CompileError, Options
from fsmcompile.errors import warn_of_misspellings
from fsmcompile.inputs import Delimiters, Kind, Origin
from fsmruntime import Table, Vocabulary
from fsmruntime.table import load


def get_or_compile(
    source: object,
    vocabulary: Vocabulary | str | PathLike[str],
    options: Options | None = None,
    *,
    kind: str | None = None,
    free_until: str | None = None,
    prefix: str = "",
    suffix: str = "",
    cache: Cache | None = None,
) -> Table:
    """Return the table for `source`, and compile it only if it is not in the cache.

    Args:
        source: anything that `compile_json_schema` accepts, a structural tag, tools, the text of a
            regex or a grammar, or the `Path` of a file, which may end in a JSON pointer. A string
            is never interpreted as a path, and only a file may refer to other files.
        vocabulary: a `Vocabulary`, or a tokenizer's Hub name or directory.
        kind: "json_schema", "structural_tag", "regex" or "grammar". By default, a file's suffix
            determines the kind. Any other source is read as JSON, and its structure determines
            whether it is a structural tag or a schema.
        free_until, prefix, suffix: as for `fsmcompile.wrap`.
    """
    cache, explicit_kind = cache or Cache(), Kind(kind) if kind else None
    if not isinstance(vocabulary, Vocabulary):
        vocabulary = get_vocabulary(vocabulary, cache=cache)
    if isinstance(source, PathLike):
        origin = Origin.of_file(Path(source), explicit_kind)
    else:
        origin = Origin("source", "source", explicit_kind or Kind.SCHEMA, source)
    delimiters = Delimiters(free_until, prefix, suffix)
    parsed_source = replace(origin, options=options or Options(), delimiters=delimiters).read()
    key = compute_table_key(parsed_source, vocabulary).digest
    if table := load_cached_table(key, vocabulary, cache):
        warn_of_misspellings(table.metadata.source.narrowings)  # A compile warns too.
        return table
    try:
        table = parsed_source.compile_table(vocabulary)
    except CompileError as error:
        if error.pointer is None:
            raise
        raise error.map_pointers(parsed_source.content.to_document_pointer) from None
    cache.put("table", key, table.to_bytes())
    return table


def load_cached_table(key: str, vocabulary: Vocabulary, cache: Cache) -> Table | None:
    """Return the table under `key`, or None on a cache miss.

    The table gets the name of `vocabulary`, as a newly compiled one would, even if the same tokens
    had another name when it was cached.
    """
    if not (data := cache.get("table", key)):
        return None
    table = load(io.BytesIO(data))
    table.metadata = replace(table.metadata, vocabulary_name=vocabulary.name)
    return table
