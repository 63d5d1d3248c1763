"""Writes a document with shuffled keys, as a model that ignores the schema's order would."""

import json
from functools import partial, reduce

from fsmcompile import CompileError, Options, compile_json_schema
from fsmruntime import DEAD


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {key: shuffle_keys(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list) else value


def feed_text(table, state, text):
    return reduce(table.advance, text.encode(errors="surrogatepass"), state)


def write_document(table, state, value):
    """Return the state after `value`, which is DEAD if a key had to be omitted."""
    serialize = partial(json.dumps, ensure_ascii=False)
    if isinstance(value, list):
        state = feed_text(table, state, "[")
        for index, item in enumerate(value):
            state = write_document(table, feed_text(table, state, ", " * bool(index)), item)
        return feed_text(table, state, "]")
    if not isinstance(value, dict):
        return feed_text(table, state, serialize(value))
    state, remaining_keys = feed_text(table, state, "{"), list(value)
    while remaining_keys:
        comma = ", " * (len(remaining_keys) < len(value))
        candidates = (
            (key, feed_text(table, state, f"{comma}{serialize(key)}: ")) for key in remaining_keys
        )
        key, state = next((pair for pair in candidates if pair[1] != DEAD), (None, DEAD))
        if state == DEAD:
            return DEAD
        remaining_keys.remove(key)
        state = write_document(table, state, value[key])
    return feed_text(table, state, "}")


def compile_schema(schema, vocabulary, **options):
    try:
        return compile_json_schema(schema, vocabulary, Options(**options))
    except CompileError:
        return None
