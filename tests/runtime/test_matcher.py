"""Matchers, drafts, forced text and blocklists agree with a table's masks."""

from functools import partial
from itertools import takewhile

import numpy as np
import pytest

from fsmcompile import (
    Options,
    compile_choice,
    compile_json_schema,
    compile_regex,
    regex_automaton,
    wrap,
)
from fsmruntime import (
    DEAD,
    Matcher,
    TokenBudgetError,
    TokenFilter,
    Vocabulary,
    VocabularyError,
    forced_text,
)

WORDS = [b"a", b"b", b"c", b"ab", b"bc", b"abc", b"\xc3", b"\xa9", b"\xa8", b"\xc3\xa9", b"\xa9c"]
A, B, C, AB, BC, ABC = range(6)
MARKER, STOP = len(WORDS), len(WORDS) + 1
VOCABULARY = Vocabulary([*WORDS, None, None], [STOP], special_tokens={"<m>": MARKER})


@pytest.fixture(scope="module")
def table():
    return compile_regex("a[ab]{2,6}(éc)+", VOCABULARY)


def enumerate_matchers(matcher, depth):
    """Yield `matcher` and its forks after up to `depth` more tokens, each with those tokens."""
    yield matcher, []
    for token in matcher.allowed_tokens().tolist() if depth else ():
        fork = matcher.fork()
        assert fork.accept(token)
        yield from (
            (descendant, [token, *suffix])
            for descendant, suffix in enumerate_matchers(fork, depth - 1)
        )


@pytest.mark.parametrize("slack", [0, 2, 100])
def test_every_interface_agrees_with_the_mask(table, slack):
    budget, width = table.min_tokens + slack, len(VOCABULARY) + 3
    token_filter = TokenFilter(table, VOCABULARY, width=width, budget=budget)
    for matcher, tokens in enumerate_matchers(Matcher(table, budget), 6):
        allowed = matcher.allowed_tokens().tolist()
        assert [token for token in range(-1, width) if matcher.fork().accept(token)] == allowed
        assert [token for token in range(-1, width) if matcher.check_draft([token])] == allowed
        assert [
            token for token in range(-1, width) if token_filter.ask_token(tokens, token)
        ] == allowed
        assert token_filter.get_blocklist(tokens) == sorted(set(range(width)) - set(allowed))
        assert matcher.is_finished or len(tokens) < budget


def test_rollback_and_fork():
    matcher = Matcher(compile_regex("abc?", VOCABULARY))
    assert matcher.accept(A) and not matcher.accept(C) and matcher.accept(B)
    fork = matcher.fork()
    assert matcher.accept(STOP) and matcher.is_finished
    assert fork.is_accepting and not fork.is_finished
    matcher.rollback(0)
    matcher.rollback(3)
    assert (matcher.state, matcher.position, fork.position) == (matcher.table.start, 0, 2)
    for count in (-1, 3):
        with pytest.raises(ValueError):
            fork.rollback(count)


def test_a_budget_is_checked_first_and_reported_afterwards():
    table = compile_regex("a+", VOCABULARY)
    for constructor in (Matcher, partial(TokenFilter, vocabulary=VOCABULARY)):
        with pytest.raises(TokenBudgetError):
            constructor(table, budget=1)
    for budget, closed_early in ((3, True), (4, False)):
        matcher = Matcher(table, budget)
        assert all(map(matcher.accept, [A, A, STOP]))
        assert matcher.closed_early() == closed_early


def test_a_draft_gets_a_mask_for_each_position(table):
    matcher, draft = Matcher(table, table.min_tokens + 1), [A, B, B, B, B]
    rows, row = np.empty((6, 1), np.int32), np.empty(1, np.int32)
    assert matcher.check_draft(draft, rows) == 3
    assert matcher.position == 0
    for position in range(4):
        matcher.fill_bitmask(row)
        assert row == rows[position]
        assert matcher.accept(draft[position]) == (position < 3)
    assert rows[4:].tolist() == [[1 << STOP]] * 2


@pytest.mark.parametrize(
    "choices",
    [["abcab"], ["abca", "abcb"], ["ab", "abc"], ["abéc", "abèc"], ["aécb", "aéca", "b"], [""]],
)
def test_forced_text_is_what_all_completions_share(choices):
    for matcher, tokens in enumerate_matchers(Matcher(compile_choice(choices, VOCABULARY)), 5):
        prefix = VOCABULARY.decode(tokens)
        suffixes = [
            choice.encode()[len(prefix) :]
            for choice in choices
            if choice.encode().startswith(prefix)
        ]
        columns = takewhile(lambda column: len(set(column)) == 1, zip(*suffixes, strict=False))
        common_prefix = b"" if matcher.is_finished else bytes(column[0] for column in columns)
        expected = common_prefix.decode(errors="replace").partition("\ufffd")[0]
        assert matcher.forced_text(VOCABULARY) == expected


def test_forced_text_ends_at_a_special_token_and_needs_the_right_vocabulary():
    wrapped = wrap(regex_automaton("ab"), suffix="<m>c", special_tokens=VOCABULARY.special_tokens)
    table = wrapped.table(VOCABULARY)
    assert forced_text(table, table.start, VOCABULARY) == "ab"
    assert forced_text(table, DEAD, VOCABULARY) == ""
    other = Vocabulary([*reversed(WORDS), None, None], [STOP])
    for function in (partial(forced_text, table, table.start), partial(TokenFilter, table)):
        with pytest.raises(VocabularyError):
            function(other)


def test_jumping_stops_at_a_token_that_does_not_fit():
    table = compile_regex("abc", VOCABULARY)
    assert Matcher(table).jump_forward(VOCABULARY, lambda _: [A, BC, STOP]) == [A, BC]
    assert Matcher(table).jump_forward(VOCABULARY, lambda _: [A, C, B]) == [A]
    assert Matcher(table, budget=2).jump_forward(VOCABULARY, lambda _: [A, BC]) == []


def test_jumping_keeps_the_tokenizers_own_split(tokenizer_named, vocabulary_named):
    vocabulary, encode = vocabulary_named("smollm2"), tokenizer_named("smollm2").encode
    schema = {"type": "object", "properties": {"first_name": {"type": "string"}}}
    schema["required"] = ["first_name"]
    matcher = Matcher(compile_json_schema(schema, vocabulary, Options(max_whitespace=0)))
    assert matcher.forced_text(vocabulary) == '{"first_name":"'
    jumped = matcher.jump_forward(vocabulary, encode)
    assert vocabulary.decode(jumped).startswith(b'{"first_name')
    for output in ('{"first_name":"Ada"}', '{"first_name":""}'):
        assert encode(output)[: len(jumped)] == jumped


def test_a_filter_does_not_depend_on_earlier_queries(table):
    token_filter = TokenFilter(table, VOCABULARY)
    first = token_filter.get_blocklist([A])
    assert token_filter.get_blocklist([C]) == list(range(STOP))
    assert token_filter.ask_token([C], STOP) and not token_filter.ask_token([C], A)
    assert token_filter.get_blocklist([A]) == first
    with pytest.raises(VocabularyError):
        TokenFilter(table, VOCABULARY, width=STOP)
