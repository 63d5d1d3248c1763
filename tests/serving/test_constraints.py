"""Reasoning and answers on the host, checked by parsing their text."""

import io
import json

import jsonschema
import numpy as np
import pytest

from fsmcompile import compile_json_schema, compile_regex
from fsmruntime import load
from fsmruntime.serving import RequestConstraint, StagedMatcher
from fsmserve.reasoning import exclude_marker_tokens
from tests.serving.cases import (
    MARKERS,
    SCHEMAS,
    SPECIAL,
    STOP,
    choose_token,
    get_allowed_tokens,
    get_token_id,
    make_constraint,
    make_served_table,
)


@pytest.mark.parametrize("name", MARKERS)
def test_a_parser_finds_a_whole_answer_after_the_reasoning(vocabulary, answers, reasonings, name):
    special_bytes = {token: text.encode() for text, token in SPECIAL.items()}
    rng, markers = np.random.default_rng(0), MARKERS[name]

    def decode_tokens(tokens):
        return b"".join(special_bytes.get(token) or vocabulary[token] for token in tokens).decode()

    for number in range(120):
        constraint = make_constraint(answers[number % 4], reasonings[name], number % 23, number % 7)
        matcher, output = StagedMatcher(constraint), []
        while not matcher.is_finished:
            output.append(choose_token(rng, get_allowed_tokens(matcher)))
            assert matcher.accept(output[-1])
            if rng.random() < 0.1:
                matcher.rollback(count := int(rng.integers(min(len(output), 3) + 1)))
                del output[len(output) - count :]
        assert len(output) <= constraint.budget and output.index(STOP) == len(output) - 1
        reasoning, _, answer = decode_tokens(output).partition(decode_tokens(markers.end))
        jsonschema.validate(json.loads(answer), SCHEMAS[number % 4])
        assert reasoning.startswith(decode_tokens(markers.start))
        if len(markers.end) == 1:  # A parser that searches for the token id agrees.
            end = output.index(markers.end[0])
            assert decode_tokens(output[end + 1 :]) == answer and end < constraint.reasoning_budget
            assert not {*markers.forbidden} & {*output[:end]}


@pytest.mark.parametrize(
    ("thought", "value", "expected"),
    [("a", "b", []), ("a" * 7, "b", ["reasoning"]), ("a" * 7, "b" * 9, ["reasoning", "answer"])],
)
def test_the_stages_that_the_budget_closed_are_reported(
    answers, reasonings, thought, value, expected
):
    answer = [
        get_token_id('{"'),
        *b"a",
        get_token_id('":'),
        *b'"',
        *value.encode(),
        get_token_id('"}'),
        STOP,
    ]
    matcher = StagedMatcher(RequestConstraint(answers[0], 24, reasonings["added"], 9))
    assert all(
        map(
            matcher.accept,
            [get_token_id("<think>"), *thought.encode(), get_token_id("</think>"), *answer],
        )
    )
    assert matcher.is_finished and matcher.find_changed_stages() == expected


def test_reasoning_that_the_clients_thinking_budget_closed_is_not_closed_early(answers, reasonings):
    matcher = StagedMatcher(RequestConstraint(answers[3], 90, reasonings["added"], 5, 5))
    assert all(
        map(
            matcher.accept,
            [get_token_id("<think>"), *b"abc", get_token_id("</think>"), *b"true", STOP],
        )
    )
    assert matcher.find_changed_stages() == []


@pytest.mark.parametrize(
    ("preferred", "temperature", "expected"),
    [("]", 0, []), (",", 0, ["answer"]), ("]", 0.1, []), ("]", 1, ["answer"])],
)
def test_scores_show_whether_a_restricted_mask_changed_the_output(
    answers, preferred, temperature, expected
):
    matcher = StagedMatcher(RequestConstraint(answers[1], 7))
    for next_token in [*b"[1,2]", STOP]:
        scores = np.zeros(STOP + 1, np.float32)
        scores[ord(preferred) if next_token == ord("]") else next_token] = 4
        matcher.record_scores(matcher.cursor, scores, temperature)
        assert matcher.accept(next_token)
    assert matcher.find_changed_stages() == expected


def test_a_choice_that_the_budget_forced_long_before_the_end_is_found(vocabulary):
    matcher = StagedMatcher(
        RequestConstraint(make_served_table(compile_regex("x{200}|y{50}", vocabulary)), 100)
    )
    assert all(map(matcher.accept, [*b"y" * 50, STOP]))
    assert matcher.find_changed_stages() == ["answer"]


def test_an_answer_contains_a_marker_only_if_its_source_asks_for_it(vocabulary):
    markers = MARKERS["added"]
    for schema, remaining_markers in [
        ({"type": "string"}, []),
        ({"const": "<call>"}, [get_token_id("<call>")]),
    ]:
        original_table = compile_json_schema(schema, vocabulary)
        table = load(io.BytesIO(exclude_marker_tokens(original_table, markers).to_bytes()))
        before, after = (
            set(candidate.allowed_tokens(candidate.advance(candidate.start, ord('"'))))
            for candidate in (original_table, table)
        )
        assert after == before - {*markers.single_token_markers} | {*remaining_markers}


def test_a_marker_that_the_prompt_left_open_is_not_asked_for_again(vocabulary):
    markers = MARKERS["added"]
    [start], [end] = markers.start, markers.end
    assert markers.adjust_for_prompt([start, 1, end, 1, start, 10], vocabulary).start == ()
    for prompt in [], [1], [start, 1, end, 1]:
        assert markers.adjust_for_prompt(prompt, vocabulary) == markers
