"""Compares memoryless tables with the slow reference, and checks the guarantees of all tables."""

from functools import partial

import numpy as np
import pytest

from fsmcompile import BoundsError, Options, Vocabulary, compile_json_schema, compile_regex
from fsmcompile.sources import regex_automaton, schema_automaton
from fsmruntime import DEAD, FINISHED
from tests.oracles.reference import compute_reference_transitions
from tests.support.walks import accepts_tokens, sample_texts

SMALL = Options(max_whitespace=2, max_digits=4, extra_properties=True, property_order="declared")
STRING = {"type": "string"}
SCHEMAS = {
    "keys": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 3}, "n": {"type": "integer"}},
        "additionalProperties": {"type": "boolean"},
    },
    "copies": {
        "type": "array",
        "items": {"anyOf": [{"type": "integer", "maximum": 12}, {"enum": ["a", "é"]}]},
        "maxItems": 2,
    },
    "pattern": {"type": "string", "pattern": "^[a-z]+@[a-z]{2,}$", "maxLength": 7},
    "excluded strings": {"type": "string", "maxLength": 4, "not": {"enum": ["the", "a\n"]}},
    "dead ports": {
        "type": "array",
        "oneOf": [{"items": {"type": "string", "pattern": "^a"}}, {"items": {"const": "ab"}}],
    },
    "checkpoints": {
        "type": "object",
        "properties": {f"{'abn'[n % 3]}{'e' * (n % 5)}{n}": {"const": True} for n in range(70)},
        "additionalProperties": False,
    },
    "contains with a number": {
        "type": "array",
        "items": {"type": "integer"},
        "contains": {"const": 11},
    },
    "contains with a string": {
        "type": "array",
        "items": {"type": "string", "maxLength": 3},
        "contains": {"pattern": "ab$"},
        "minContains": 2,
    },
    "number": {"type": "number", "minimum": -1.5},
}
REGEXES = {"words": r"[a-z]+( [a-z]{1,2})?é?", "counted": r"[^\n]{2,20}"}
SOURCES = {
    **{name: partial(schema_automaton, schema, SMALL) for name, schema in SCHEMAS.items()},
    **{name: partial(regex_automaton, regex) for name, regex in REGEXES.items()},
}


def check_against_reference(automaton, vocabulary):
    """Assert that the table and the reference agree on every token in every reachable state."""
    start, transitions, accepting = compute_reference_transitions(
        automaton.link_fragments(), vocabulary
    )
    if start not in transitions:
        with pytest.raises(BoundsError, match="cannot spell"):
            automaton.table(vocabulary)
        return
    table = automaton.table(vocabulary)
    tokens, stop_tokens = np.arange(len(vocabulary)), list(vocabulary.stop_tokens)
    states, pending = {start: table.start}, [start]
    for reference_state in pending:
        allowed = transitions[reference_state] != 0
        allowed[stop_tokens] = reference_state in accepting
        assert np.array_equal(
            table.allowed_tokens(states[reference_state]), np.flatnonzero(allowed)
        )
        assert table.is_accepting(states[reference_state]) == (reference_state in accepting)
        next_states = table.advance_batch(np.full(len(tokens), states[reference_state]), tokens)
        assert np.array_equal(next_states != DEAD, allowed)
        pairs = np.unique(transitions[reference_state].astype(np.int64) << 36 | next_states)
        for target, state in zip(*divmod(pairs[pairs >> 36 != 0], 1 << 36), strict=True):
            if target not in states:
                pending.append(target)
            assert states.setdefault(target, state) == state
        # At every count, some token leads to a state with a lower distance.
        budgeted_tokens = table.allowed_tokens(
            states[reference_state], table.distance(states[reference_state])
        )
        assert {table.distance(state) for state in set(next_states[budgeted_tokens])} <= {
            *range(table.distance(states[reference_state]))
        }
        assert len(budgeted_tokens)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (name, source)
        for name in ("gpt2", "smollm2", "mistral", "llama3", "t5")
        for source in SOURCES
        if source != "checkpoints" or name == "mistral"
    ],
)
def test_masks_equal_the_reference(vocabulary_named, name, source):
    check_against_reference(SOURCES[source](), vocabulary_named(name))


@pytest.mark.parametrize("seed", range(30))
def test_masks_equal_the_reference_for_random_vocabularies(seed):
    """Use tokens that span several JSON tokens, and omit some single-byte tokens."""
    rng = np.random.default_rng(seed)
    parts = [*'{}[]",: 1-.abne\\', "true", "name", '"', '"', "1", " ", "é", "@"]
    tokens = ["".join(rng.choice(parts, rng.integers(1, 6))).encode() for _ in range(1500)]
    tokens += [b"\xc3", b"\xa9", b'\xa9"']
    tokens = [token for token in tokens if len(token) > 1 or token[0] % 5 != seed % 7]
    vocabulary = Vocabulary([*tokens, None], [len(tokens)])
    for name, source in SOURCES.items():
        if name != "checkpoints" or seed < 3:
            check_against_reference(source(), vocabulary)
    if seed < 5:
        options = Options(whitespace="any", max_whitespace=2, max_digits=2)
        check_against_reference(schema_automaton(SCHEMAS["copies"], options), vocabulary)


def test_a_vocabulary_that_cannot_spell_the_schema_is_named(vocabulary_named):
    with pytest.raises(BoundsError, match=r"flan-t5-small cannot spell.*\{"):
        compile_json_schema({"type": "object"}, vocabulary_named("t5"))


def test_every_tokenisation_of_a_valid_text_is_allowed(vocabulary_named):
    vocabulary = vocabulary_named("mistral")
    table = compile_json_schema(SCHEMAS["keys"], vocabulary)
    text = '{"name": "aé", "n": -12, "names": true}'.encode()
    ids_by_bytes = {}
    for token, token_bytes in enumerate(vocabulary):
        ids_by_bytes.setdefault(token_bytes, []).append(token)
    reached = [{table.start}] + [set() for _ in text]
    for begin in range(len(text)):
        for end in range(begin + 1, len(text) + 1):
            for token in ids_by_bytes.get(text[begin:end], ()):
                reached[end].update(table.advance(state, token) for state in reached[begin])
    assert all(len(states) == 1 and DEAD not in states for states in reached)
    assert table.is_accepting(*reached[-1])


def test_a_special_token_is_never_text(vocabulary_named):
    vocabulary = vocabulary_named("smollm2")
    table = compile_regex(".*", vocabulary)
    allowed = set(table.allowed_tokens(table.start).tolist())
    assert allowed & set(vocabulary.special_tokens.values()) == set(vocabulary.stop_tokens)


def test_finished_and_dead_rows_absorb_padding(vocabulary_named, tokenizer_named):
    vocabulary = vocabulary_named("gpt2")
    table = compile_regex(r"([+-]?((0|[1-9]+)([.][0-9]*)?)|([.][0-9]+))", vocabulary)
    [stop], [digit], [word] = vocabulary.stop_tokens, *map(tokenizer_named("gpt2").encode, "7a")
    finished = table.advance(table.advance(table.start, digit), stop)
    assert (finished, table.advance(table.start, word)) == (FINISHED, DEAD)
    for state in (FINISHED, DEAD):
        assert {table.advance(state, padding) for padding in (stop, word, digit, -1)} == {state}
        assert table.allowed_tokens(state).tolist() == [stop]
        assert table.is_accepting(state) == (state == FINISHED)


@pytest.mark.parametrize("name", ["mistral", "llama3"])
def test_a_token_means_the_same_at_the_start(vocabulary_named, name):
    vocabulary = vocabulary_named(name)
    table = compile_json_schema({"type": "object", "required": ["a"]}, vocabulary)
    ids = {token_bytes: token for token, token_bytes in enumerate(vocabulary)}
    for opening in ([b'{"'], [b' {"'], [b"{", b'"']):
        assert accepts_tokens(table, [ids[text] for text in (*opening, b"a", b'":', b"1", b"}")])
    assert table.advance(table.start, ids[b'"']) == DEAD


def test_a_mask_does_not_depend_on_earlier_calls(vocabulary_named):
    vocabulary = vocabulary_named("gpt2")
    used, fresh = (compile_json_schema(SCHEMAS["keys"], vocabulary) for _ in range(2))
    sample_texts(used, vocabulary, 5)
    assert used.to_bytes() == fresh.to_bytes()
    row, clean = np.full(used.bitmask_words, -1, np.int32), np.zeros(used.bitmask_words, np.int32)
    used.fill_bitmask(used.start, row)
    fresh.fill_bitmask(fresh.start, clean)
    assert np.array_equal(row, clean)


def test_a_long_bound_costs_no_states(vocabulary_named):
    vocabulary = vocabulary_named("gpt2")
    plain, bounded = (
        compile_json_schema(schema, vocabulary)
        for schema in (STRING, STRING | {"maxLength": 65535})
    )
    assert bounded.state_count == plain.state_count


def test_a_token_may_end_a_string_between_two_lengths_that_lead_to_one_node():
    bounded = STRING | {"minLength": 18, "maxLength": 21}
    branches = [{"prefixItems": [bounded, {"const": 1}]}, {"prefixItems": [STRING, {"const": 2}]}]
    lengths = [1, 20, 30]
    endings = [b"a" * length + b'",1' for length in lengths]
    vocabulary = Vocabulary([*(bytes([byte]) for byte in range(256)), *endings, None], [259])
    table = compile_json_schema({"type": "array", "anyOf": branches}, vocabulary)
    results = [accepts_tokens(table, [*b'["', token, *b"]"]) for token in range(256, 259)]
    assert results == [False, True, False]
