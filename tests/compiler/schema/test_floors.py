"""A seeded corpus of typical schemas, with lower bounds on the results."""

import json
import random
from collections import Counter

from tests.oracles.validator import list_validation_errors
from tests.support.shuffled_documents import compile_schema, feed_text, shuffle_keys, write_document

COUNT = 150
# Raise a floor when its result improves, and never lower one.
FLOORS = {"compiles": 141, "whole": 141, "accepted as shuffled": 141, "fits one word": 99}

# Schemas, each with a value that is valid and one that is not.
LEAVES = [
    ({"type": "string", "maxLength": 40}, "Zoë's café", 1),
    ({"type": "string", "minLength": 20}, "twenty characters or more", "short"),
    ({"type": "string", "format": "date-time"}, "2024-02-29T12:00:00Z", "2023-02-29T12:00:00Z"),
    ({"type": "string", "format": "email"}, "o'brien@example.com", "example.com"),
    ({"type": "string", "pattern": "^[A-Z]{2}-\\d+$"}, "AB-12", "AB12"),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 1e-05, 0),
    ({"type": "integer", "multipleOf": 5}, -15, 4),
    ({"type": ["boolean", "null"]}, None, 0),
    ({"enum": ["red", "green", 3]}, "green", "blue"),
    (
        {"type": "array", "items": {"enum": [*"abcdefghijkl"]}, "uniqueItems": True},
        [*"kb"],
        [*"bb"],
    ),
    ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ["x"], ["x", "x"]),
    ({"type": "object"}, {"a": [[{"b": [[1]]}]]}, []),
]
WEIGHTS = [10] * (len(LEAVES) - 2) + [1, 3]
KEYS = ["id", "name", "title", "body", "kind", "tags", "owner", "from", "to", "total", "note"]


def generate_example(rng, depth):
    """Return a schema, a valid value and an invalid value."""
    shape = rng.choice(["leaf"] * 5 + ["array", "union", "object"]) if depth else "object"
    if shape == "leaf" or depth > 2:
        return rng.choices(LEAVES, WEIGHTS)[0]
    if shape != "object":
        schema, valid, invalid = generate_example(rng, depth + 1)
        if shape == "union":
            return {"anyOf": [schema, {"const": "unknown"}]}, valid, invalid
        bounds = {"minItems": 1, "maxItems": rng.choice([2, 100])}
        return {"type": "array", "items": schema, **bounds}, [valid] * 2, [valid, invalid]
    members = {key: generate_example(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(1, 7))}
    required = [key for key in members if rng.random() < 0.4]
    properties = {key: member[0] for key, member in members.items()}
    valid = {
        key: member[1] for key, member in members.items() if key in required or rng.random() < 0.8
    }
    invalid_key = rng.choice(list(members))
    schema = {"type": "object", "properties": properties, "required": required}
    return schema, valid, valid | {invalid_key: members[invalid_key][2]}


def test_results_equal_their_floors(byte_vocabulary):
    results = Counter()
    for rng in map(random.Random, range(COUNT)):
        schema, valid, invalid = generate_example(rng, 0)
        valid = shuffle_keys(valid, rng)
        valid_text, invalid_text = (
            json.dumps(value, ensure_ascii=False) for value in (valid, invalid)
        )
        assert not list_validation_errors(schema, valid_text) and list_validation_errors(
            schema, invalid_text
        )
        if table := compile_schema(schema, byte_vocabulary):
            any_order_table = compile_schema(schema, byte_vocabulary, property_order="any")
            for variant in (table, any_order_table):
                assert not variant.is_accepting(feed_text(variant, variant.start, invalid_text)), (
                    invalid_text
                )
            results["compiles"] += 1
            results["whole"] += table.is_accepting(write_document(table, table.start, valid))
            results["accepted as shuffled"] += any_order_table.is_accepting(
                feed_text(any_order_table, any_order_table.start, valid_text)
            )
            results["fits one word"] += table.state_words == 1
    assert results == FLOORS
