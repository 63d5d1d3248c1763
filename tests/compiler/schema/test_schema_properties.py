"""Random schemas that mix every keyword, checked for soundness and completeness by jsonschema."""

import io
import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from fsmcompile import BoundsError, BudgetError, Options, UnsatisfiableError, UnsupportedError
from fsmcompile.sources import schema_automaton
from fsmruntime.table import load
from tests.oracles.validator import list_validation_errors
from tests.support.walks import accepts_bytes, check_steering_nearby, sample_texts

KEYS = st.sampled_from(["a", "b", "ab", "é"])
PATTERNS = st.sampled_from(["^a", "b$", "^[ab]*$", "^.$", "é|\\d", "^.{0,20}$"])
NUMBERS = st.sampled_from([-2, -0.5, 0, 1, 1.0, 1.5, 2, 3, 10, 0.1])
COUNTS = st.integers(0, 3)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | NUMBERS
    | KEYS
    | st.sampled_from(["", "ba1", '"\n', "2024-02-29", "1.2.3.4"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
PLAIN_KEYWORDS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "const": VALUES,
    "enum": st.lists(VALUES, min_size=1, max_size=4),
    "pattern": PATTERNS,
    "format": st.sampled_from(["date", "uuid", "ipv4"]),
    "multipleOf": st.sampled_from([0.1, 0.5, 1, 2, 3, 10]),
    "required": st.lists(KEYS, max_size=2, unique=True),
    "dependentRequired": st.dictionaries(KEYS, st.lists(KEYS, max_size=2, unique=True), max_size=2),
    "uniqueItems": st.booleans(),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **{
        f"{side}{suffix}": COUNTS
        for side in ("min", "max")
        for suffix in ("Length", "Items", "Properties", "Contains")
    },
}


def make_keyword_strategy(keywords):
    pairs = st.one_of([st.tuples(st.just(name), values) for name, values in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=4).map(dict)


def add_applicators(inner):
    single = "not if then else items contains additionalProperties propertyNames"
    several = st.lists(inner, min_size=1, max_size=3)
    applicators = make_keyword_strategy(
        dict.fromkeys([*single.split(), "unevaluatedProperties", "unevaluatedItems"], inner)
        | dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
        | dict.fromkeys(
            ["properties", "dependentSchemas"], st.dictionaries(KEYS, inner, max_size=3)
        )
        | {"patternProperties": st.dictionaries(PATTERNS, inner, max_size=2)}
    )
    return st.builds(dict.__or__, applicators, st.just({}) | make_keyword_strategy(PLAIN_KEYWORDS))


def add_references(value):
    """Replace each `ROOT_MARKER` inside an item or property of `value` by a root reference."""

    def replace_markers(value, is_member):
        if isinstance(value, list):
            return [replace_markers(child, is_member) for child in value]
        if value == ROOT_MARKER:
            return {"$ref": "#"} if is_member else True
        if not isinstance(value, dict):
            return value
        return {
            key: replace_markers(child, is_member or key in MEMBER_KEYWORDS)
            for key, child in value.items()
        }

    return replace_markers(value, False)


ROOT_MARKER = {"$comment": "the root"}
MEMBER_KEYWORDS = {
    "items",
    "prefixItems",
    "contains",
    "properties",
    "patternProperties",
    "additionalProperties",
}
LEAVES = st.booleans() | make_keyword_strategy(PLAIN_KEYWORDS) | st.just(ROOT_MARKER)
SCHEMAS = st.recursive(LEAVES, add_applicators, max_leaves=8).map(add_references)
OPTIONS = st.builds(
    Options,
    extra_properties=st.booleans(),
    property_order=st.sampled_from(["required", "declared", "any"]),
    max_whitespace=st.integers(0, 1),
    max_depth=st.just(1),
)
IRRELEVANT_NARROWINGS = {"whitespace", "digits", "depth", "recursion", "exponent"}
# A narrowing of one of these kinds can exclude only a text that contains the character.
AFFECTED_CHARACTERS = {
    "format": '"',
    "unique": "[",
    "repeats": "{",
    "sequence": "{",
    "precision": ".",
}
EXTENDED_SETTINGS = settings(max_examples=3 * settings().max_examples)


def test_random_outputs_are_valid(byte_vocabulary):
    counts = Counter()

    @EXTENDED_SETTINGS
    @given(SCHEMAS, OPTIONS, st.sampled_from([None, "array", "object"]))
    def check_outputs(schema, options, json_type):
        schema = {"type": json_type, "allOf": [schema]} if json_type else schema
        counts["schemas"] += 1
        try:
            table = schema_automaton(schema, options).table(byte_vocabulary)
        except (UnsatisfiableError, BoundsError, UnsupportedError, BudgetError):
            return
        table = load(io.BytesIO(table.to_bytes()))
        check_steering_nearby(table, 300)
        for text in sample_texts(table, byte_vocabulary, 6, slack=25):
            assert list_validation_errors(schema, text) == [], text
            counts["outputs"] += 1

    check_outputs()
    # Each schema that compiles has 6 outputs, so at least half of them must compile.
    assert counts["outputs"] >= 3 * counts["schemas"] > 0, f"too few outputs validated: {counts}"


def test_exactly_the_valid_instances_are_accepted(byte_vocabulary):
    counts = Counter()

    @EXTENDED_SETTINGS
    @given(SCHEMAS, st.lists(VALUES, min_size=12, max_size=12))
    def check_instances(schema, instances):
        counts["schemas"] += 1
        counts["required"] += count_required_instances(schema, instances, byte_vocabulary)

    check_instances()
    assert counts["required"] >= 4 * counts["schemas"], "too many valid instances were exempt"


def count_required_instances(schema, instances, vocabulary):
    """Check each of `instances`, and count the valid ones that no narrowing can exclude."""
    options = Options(extra_properties=True, property_order="any", max_whitespace=1)
    texts = [json.dumps(instance, ensure_ascii=False) for instance in instances]
    try:
        table = schema_automaton(schema, options).table(vocabulary)
    except UnsatisfiableError:
        assert all(list_validation_errors(schema, text) for text in texts)
        return 0
    except (BoundsError, UnsupportedError, BudgetError):
        return 0
    narrowing_kinds, required_count = (
        {narrowing.kind for narrowing in table.metadata.source.narrowings} - IRRELEVANT_NARROWINGS,
        0,
    )
    for text, instance in zip(texts, instances, strict=True):
        accepted, valid = accepts_bytes(table, text), not list_validation_errors(schema, text)
        is_exempt = any(AFFECTED_CHARACTERS.get(kind, "") in text for kind in narrowing_kinds)
        assert accepted <= valid, text
        if valid and not is_exempt and not has_integer_with_fraction(instance):
            assert accepted, text
            required_count += 1
    return required_count


def has_integer_with_fraction(value):
    if isinstance(value, list | dict):
        return any(
            map(has_integer_with_fraction, value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, float) and value.is_integer()
