"""Compares tables that keep keys, counts and calls in memory with the documented rules."""

import random

import numpy as np
import pytest

from fsmcompile import (
    BoundsError,
    CompileError,
    Options,
    Vocabulary,
    compile_json_schema,
    schema_automaton,
)
from fsmruntime import DEAD, FINISHED
from tests.oracles.reference import compute_live_byte_transitions
from tests.oracles.rules import ReferenceLanguage
from tests.oracles.validator import list_validation_errors
from tests.support.walks import check_steering, sample_texts

INT, TEXT, SELF = {"type": "integer"}, {"type": "string"}, {"$ref": "#"}
KEYS = ["a", "ab", "b", "name", "n", "é"]
ORDERS = ["required", "any", "declared"]


def an_object(required="", **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


def an_array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


SCHEMAS = {
    "optional keys": an_object(name=TEXT, n=INT, names={"enum": [True]}),
    "required among optional": an_object(
        "ab n z", a=INT, ab=TEXT, b=INT, n=INT, c=TEXT, z=INT, y=INT
    ),
    "open": an_object("b c d", a=INT, b=INT, c=TEXT, d=INT) | {"additionalProperties": INT},
    "objects in objects": an_object("o", a=INT, o=an_object("x y z", w=INT, x=INT, y=INT, z=INT)),
    "wide": an_object("k7 k40 k69", **{f"k{n}": {"enum": [True]} for n in range(70)}),
    "counted": an_array(an_object(a=INT, b=TEXT), minItems=3, maxItems=5),
    "counts in counts": an_array(an_array(INT, minItems=4), maxItems=3),
    "unique": an_array(
        {"enum": ["a", "ab", "b", None, True]}, uniqueItems=True, minItems=2, maxItems=4
    ),
    "long strings": an_array(TEXT | {"minLength": 18, "maxLength": 21}),
    "free-form": an_object("v", v=True, w=True),
    "tree": an_object("n", kids=an_array(SELF), n=INT, next=SELF),
    "expression": {"anyOf": [INT, an_object("op a b", op={"enum": ["+"]}, a=SELF, b=SELF)]},
    "pairs": {"anyOf": [{"enum": [None]}, an_array(SELF, minItems=3, maxItems=3)]},
}


def make_random_vocabulary(seed, missing_bytes=()):
    """Return a vocabulary whose tokens span several JSON tokens, and so several instructions."""
    rng = random.Random(seed)
    parts = [*'{}[]",: 1abn\n', '"', '"', "}", "]", ",", '":', "null", "name", "é"]
    tokens = ["".join(rng.choices(parts, k=rng.randint(2, 7))).encode() for _ in range(2500)]
    tokens += [bytes([byte]) for byte in range(256) if byte not in missing_bytes]
    return Vocabulary([*tokens, None], [len(tokens)])


def make_random_schema(rng, depth=0):
    kind = rng.random() * (1 if depth < 3 else 0.5) + (0.5 if not depth else 0)
    if kind < 0.5:
        return rng.choice(
            [
                INT,
                TEXT,
                True,
                {"enum": ["a", "ab", None]},
                SELF,
                {"anyOf": [{"enum": [None]}, SELF]},
            ]
        )
    if kind < 0.6 and depth:
        return SCHEMAS["unique"] | {"minItems": rng.randint(0, 3)}
    if kind < 0.75:
        bounds = {"minItems": rng.choice([0, 0, 1, 3])} | rng.choice([{}, {"maxItems": 4}])
        return an_array(make_random_schema(rng, depth + 1), **bounds)
    keys = rng.sample(KEYS, rng.randint(1, 5))
    required = " ".join(key for key in keys if rng.random() < 0.4)
    return an_object(required, **{key: make_random_schema(rng, depth + 1) for key in keys})


def check_against_the_rules(schema, options, vocabulary, step_count):
    """Compare the masks along a random walk that is biased towards structural tokens."""
    table = compile_json_schema(schema, vocabulary, options)
    rules = ReferenceLanguage(schema, options)
    rng, stop_tokens = np.random.default_rng(0), list(vocabulary.stop_tokens)
    state, reference_state, text = table.start, rules.start, b""
    for _ in range(step_count):
        transitions = rules.compute_next_states(reference_state, vocabulary)
        allowed = transitions != 0
        allowed[stop_tokens] = rules.is_accepting(reference_state)
        mismatches = np.setxor1d(table.allowed_tokens(state), np.flatnonzero(allowed))
        assert not len(mismatches), (
            schema,
            text,
            [(vocabulary[token], allowed[token]) for token in mismatches[:5]],
        )
        check_steering(table, state)
        if not transitions.any() or len(text) > 400:
            state, reference_state, text = table.start, rules.start, b""
            continue
        tokens = np.flatnonzero(transitions)
        structural = [token for token in tokens[:5000] if set(vocabulary[token]) & set(b'{}[]",:')]
        tokens = np.array(structural) if structural and rng.random() < 0.7 else tokens
        reference_state = rng.choice(np.unique(transitions[tokens]))
        token = rng.choice(tokens[transitions[tokens] == reference_state])
        state, text = table.advance(state, token), text + vocabulary[token]
        assert state not in (DEAD, FINISHED)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_masks_follow_the_rules(name, order):
    options = Options(property_order=order, max_depth=2, max_whitespace=3, max_digits=2)
    check_against_the_rules(SCHEMAS[name], options, make_random_vocabulary(len(name)), 120)


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama3"])
@pytest.mark.parametrize("name", ["open", "unique", "tree", "free-form"])
def test_masks_follow_the_rules_in_a_real_vocabulary(vocabulary_named, name, tokenizer):
    options = Options(max_depth=3, max_digits=2)
    check_against_the_rules(SCHEMAS[name], options, vocabulary_named(tokenizer), 40)


@pytest.mark.parametrize("seed", range(40))
def test_masks_follow_the_rules_for_random_schemas(seed):
    rng = random.Random(seed)
    options = Options(
        property_order=rng.choice(ORDERS),
        extra_properties=rng.random() < 0.3,
        max_depth=rng.randint(1, 3),
        max_whitespace=rng.randint(0, 3),
        max_digits=2,
    )
    while not ReferenceLanguage(schema := make_random_schema(rng), options)._list_alternatives(
        schema, (0, 0)
    ):
        pass
    check_against_the_rules(schema, options, make_random_vocabulary(seed), 80)


@pytest.mark.parametrize("seed", range(12))
def test_a_vocabulary_that_lacks_bytes_has_no_dead_end(seed):
    rng, compiled_count = random.Random(seed), 0
    vocabulary = make_random_vocabulary(seed, rng.sample(b'{[",: 1abn\xa9', 2))
    for schema in SCHEMAS.values():
        options = Options(property_order=rng.choice(ORDERS), max_depth=2, max_whitespace=2)
        try:
            table = compile_json_schema(schema, vocabulary, options)
        except BoundsError:
            continue
        compiled_count += 1
        for text in sample_texts(table, vocabulary, 5, seed, slack=rng.choice([0, 5, 40])):
            assert list_validation_errors(schema, text) == []
    assert compiled_count


def check_only_dead_ends_are_forbidden(seed, vocabulary):
    """Compare a random table with an exhaustive search. Return whether it ran and used memory."""
    rng = random.Random(seed)
    keywords = [{}, {"minProperties": 2}, {"dependentRequired": {"a": ["b"]}}, {"maxItems": 3}]
    branches = [make_random_schema(rng, 2) for _ in range(rng.randint(1, 3))]
    schema = {rng.choice(["anyOf", "oneOf", "allOf"]): branches, **rng.choice(keywords)}
    schema = an_object(rng.choice(["", "a"]), a=schema, b=make_random_schema(rng, 2))
    bounds = {"max_depth": 1, "max_whitespace": 0, "max_digits": 1, "max_length": 0}
    try:
        automaton = schema_automaton(schema, Options(property_order=rng.choice(ORDERS), **bounds))
        table, linked = automaton.table(vocabulary), automaton.link_fragments()
    except CompileError:
        return False
    has_disabled_call = len(table.metadata.source.narrowings) > len(automaton.source.narrowings)
    if has_disabled_call or not (transitions := compute_live_byte_transitions(linked, 4000)):
        return False
    states, pending = {(linked.start, 0, 0): (table.start, b"")}, [(linked.start, 0, 0)]
    for source in pending:
        state, text = states[source]
        assert set(table.allowed_tokens(state).tolist()) - {256} == set(transitions[source]), (
            schema,
            text,
        )
        for byte, target in transitions[source].items():
            if target not in states:
                states[target] = table.advance(state, byte), text + bytes([byte])
                pending.append(target)
    return len(linked.instructions) > 1


def test_the_distance_search_reports_every_narrowing(byte_vocabulary):
    assert (
        sum(check_only_dead_ends_are_forbidden(seed, byte_vocabulary) for seed in range(60)) >= 20
    )
