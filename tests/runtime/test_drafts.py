"""The drafter, replayed against known answers."""

import json
import random
import re
from functools import partial

import pytest

from fsmcompile import compile_json_schema, compile_regex, schema_automaton, wrap
from fsmruntime import Drafter, Matcher, Vocabulary, VocabularyError
from tests.support.samples import SAMPLES

PERSON = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string"},
        "year_of_birth": {"type": "integer"},
        "home": {"properties": {"city": {"type": "string"}}, "type": "object"},
        "role": {"enum": ["administrator", "guest"]},
    },
}
PROMPT = "Inês Carvalho, born in 1988, is a guest from Rio Maior."
ANSWER = {
    "full_name": "Inês Carvalho",
    "year_of_birth": 1988,
    "home": {"city": "Rio Maior"},
    "role": "guest",
}


@pytest.fixture(params=["smollm2", "mistral"])
def vocabulary_and_encode(request, tokenizer_named, vocabulary_named):
    tokenizer = tokenizer_named(request.param)
    return vocabulary_named(request.param), partial(tokenizer.encode, add_special_tokens=False)


def count_passes(drafter, tokens):
    """Return the numbers of forward passes and rejected tokens to generate `tokens` and stop."""
    position = pass_count = rejected_count = 0
    while position <= len(tokens):
        draft, accepted_count = drafter.propose(tokens[:position]), 0
        while (
            accepted_count < len(draft)
            and draft[: accepted_count + 1] == tokens[position : position + accepted_count + 1]
        ):
            accepted_count += 1
        position += accepted_count + 1
        pass_count += 1
        rejected_count += len(draft) - accepted_count
    return pass_count, rejected_count


@pytest.mark.parametrize(
    "layout",
    [{"indent": 2}, {"indent": 4}, {"indent": "\t"}, {}, {"separators": (",", ":")}],
    ids=str,
)
def test_an_answer_takes_few_passes_in_any_layout(vocabulary_and_encode, layout):
    vocabulary, encode = vocabulary_and_encode
    drafter = Drafter(compile_json_schema(PERSON, vocabulary), vocabulary, encode, encode(PROMPT))
    tokens = encode(json.dumps(ANSWER, ensure_ascii=False, **layout))
    assert count_passes(drafter, tokens)[0] <= len(tokens) / 3


def test_prose_gets_no_drafts_and_the_value_after_it_does(vocabulary_and_encode):
    vocabulary, encode = vocabulary_and_encode
    table = wrap(schema_automaton(PERSON), free_until="</think>").table(vocabulary)
    prose = encode('Well, {braces and "quotes [like these] are only text, as is this: </think>')
    drafter = Drafter(table, vocabulary, encode)
    assert not any(drafter.propose(prose[:end]) for end in range(len(prose) - 1))
    assert vocabulary.decode(drafter.propose(prose)) == b'{\n  "full_name": "'


def test_the_forced_text_of_a_regex_is_drafted(vocabulary_and_encode):
    vocabulary, encode = vocabulary_and_encode
    drafter = Drafter(compile_regex("The answer is [0-9]+", vocabulary), vocabulary, encode)
    assert vocabulary.decode(drafter.propose([])) == b"The answer is "


@pytest.mark.parametrize("text", ['{"a', '["', "{", "[1"])
def test_a_text_may_end_with_json_left_open(vocabulary_and_encode, text):
    vocabulary, encode = vocabulary_and_encode
    drafter = Drafter(compile_regex(re.escape(text), vocabulary), vocabulary, encode)
    assert vocabulary.decode(drafter.propose([])) == text.encode()


def test_a_tokenizer_may_have_more_tokens_than_the_vocabulary(vocabulary_and_encode):
    full_vocabulary, encode = vocabulary_and_encode
    vocabulary = Vocabulary(list(full_vocabulary)[:1000], full_vocabulary.stop_tokens)
    drafter = Drafter(compile_regex("information", vocabulary), vocabulary, encode)
    assert drafter.propose([]) == []


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.request)
def test_a_draft_is_allowed_wherever_a_random_output_goes(vocabulary_and_encode, sample):
    vocabulary, encode = vocabulary_and_encode
    table, rng = compile_json_schema(sample.schema, vocabulary), random.Random(0)
    drafter = Drafter(table, vocabulary, encode, encode(sample.request), max_tokens=5)
    drafted_count = 0
    for _ in range(3):  # One drafter serves several outputs.
        matcher, tokens = Matcher(table, table.min_tokens + 25), []
        while not matcher.is_finished:
            draft, fork = drafter.propose(tokens, matcher.tokens_left), matcher.fork()
            assert len(draft) <= 5 and all(map(fork.accept, draft))
            drafted_count += len(draft)
            tokens.append(
                draft[0]
                if draft and rng.random() < 0.7
                else int(rng.choice(matcher.allowed_tokens()))
            )
            assert matcher.accept(tokens[-1])
        assert drafter.propose(tokens) == []
    assert drafted_count


def test_bad_input(vocabulary_and_encode, byte_vocabulary):
    vocabulary, encode = vocabulary_and_encode
    table = compile_json_schema(PERSON, vocabulary)
    drafter = Drafter(table, vocabulary, encode, [-100, 10**6])
    assert drafter.propose(encode("oops")) == drafter.propose([10**6]) == []
    with pytest.raises(VocabularyError):
        Drafter(table, byte_vocabulary, encode)
