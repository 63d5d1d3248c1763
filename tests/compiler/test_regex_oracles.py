"""Regexes, compared with `re`, regress and interegular on every short text."""

import random
import re
from itertools import product

import interegular
import pytest
import regress

from fsmcompile.errors import CompileError
from fsmcompile.regex import Dialect, compile_pattern, convert_fsm
from tests.oracles.languages import STATE_LIMIT, enumerate_texts, has_same_arrays

TEXTS = enumerate_texts("ab\n", 4) + enumerate_texts("aB -", 2)
CHARACTERS = ["a", "b", "[ab]", "[^a]", ".", r"\n", r"\w", r"\W"]
ANCHORS = ["^", "$", r"\b", r"\B"]
REPEATS = ["*", "+", "?", "*?", "{2}", "{2,}", "{0,2}", "{1,3}", "{2,4}?"]


def make_random_regex(rng, depth, leaves, groups, loop_ends=("",)):
    def make_operand():
        return make_random_regex(rng, depth - 1, leaves, groups, loop_ends)

    kind = rng.randrange(6) if depth else 0
    if kind == 0:
        return rng.choice(leaves)
    if kind == 1:
        return f"{make_operand()}|{make_operand()}"
    if kind == 2:
        return f"(?:(?:{make_operand()}){rng.choice(loop_ends)}){rng.choice(REPEATS)}"
    if kind == 3:
        return f"{rng.choice(groups)}{make_operand()})"
    return make_operand() + make_operand()


def compile_oracle(source, dialect):
    """Return the reference engine's match function, or None if it rejects the regex `source`."""
    try:
        if dialect is Dialect.PYTHON:
            return re.compile(source, re.ASCII).fullmatch
        return regress.Regex(source, "u").find
    except (re.error, regress.RegressError):
        return None


def assert_agree_with_oracle(sources, dialect, samples=TEXTS, *, min_compared=None):
    """Assert that each regex in `sources` matches the same `samples` as in the reference engine.

    A regex that the engine rejects is skipped. At least `min_compared` must remain; by default all.
    """
    compared_count = 0
    for source in sources:
        if matches := compile_oracle(source, dialect):
            pattern = compile_pattern(source, dialect, STATE_LIMIT)
            max_length = pattern.max_length
            actual = [
                text
                for text in samples
                if pattern.dfa.match_text(text) and (max_length is None or len(text) <= max_length)
            ]
            assert actual == [text for text in samples if matches(text) is not None], source
            compared_count += 1
    assert compared_count >= (len(sources) if min_compared is None else min_compared) > 0


@pytest.mark.parametrize("dialect", Dialect)
def test_every_small_regex(dialect):
    pieces = ["", "a", "b?", ".*", "|", "^", "$", r"\b", "(?=a)", "(?<!a)", "(?:a|b$){1,3}"]
    sources = ["".join(parts) for parts in product(pieces, repeat=3)]
    assert_agree_with_oracle(sources, dialect)


@pytest.mark.parametrize("dialect", Dialect)
def test_random_regexes(dialect):
    rng = random.Random(0)
    groups = ["(", "(?=", "(?!", "(?<=", "(?<!", "(?m:", "(?s:", "(?i:"]
    # regress never returns from some nested loops whose bodies can be empty.
    loop_ends = CHARACTERS if dialect is Dialect.ECMA else [""]
    sources = []
    for _ in range(1200):
        source = make_random_regex(rng, 4, CHARACTERS + ANCHORS, groups, loop_ends)
        sources.append(rng.choice(["{}", "^(?:{})$", "(?:{}).*"]).format(source))
    # `re` rejects a lookbehind of variable length.
    assert_agree_with_oracle(sources, dialect, min_compared=1000)


def test_nested_counted_repeats():
    rng = random.Random(1)
    samples = enumerate_texts("ab", 8)
    for _ in range(200):
        source = rng.choice(["a", "[ab]", "ab?"])
        for _ in range(3):
            before, after = rng.choices(["", "", "a", "b", "b|"], k=2)
            min_count = rng.randint(0, 2)
            source = f"(?:{before}{source}{after}){{{min_count},{min_count + rng.randint(1, 2)}}}"
        assert_agree_with_oracle([f"^{source}$"], Dialect.PYTHON, rng.sample(samples, 60))


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize(
    "source",
    [
        "^a{2,20}$",
        "^b(?:aa){0,16}b$",
        "^[ab]{0,20}(?<!aaa)$",
        "^(?=.{3,20}$)b?a{1,20}b?$",
        "^(?=.{3,20}$)b?a{1,19}b?$",
        "^(?!.{3,20}$)a*$",
        "^(?=a{3,20})a*$",
    ],
)
def test_bounds_on_length_are_exact(source, dialect):
    ends = enumerate_texts("b\n", 1)
    samples = [
        prefix + "a" * count + suffix for count in range(36) for prefix in ends for suffix in ends
    ]
    assert_agree_with_oracle([source], dialect, samples)


def test_the_comparison_fails_if_the_oracle_rejects_every_regex():
    with pytest.raises(AssertionError):
        assert_agree_with_oracle(["(?<=a*)b"], Dialect.PYTHON)


def test_possessive_repeats():
    for repeat, suffix in product(["*", "+", "?", "{1,2}", "{2}"], ["a", "b", "[ab]*", "a?b"]):
        assert_agree_with_oracle([f"a{repeat}+{suffix}"], Dialect.PYTHON)


def test_interegular_gives_the_same_automata():
    rng = random.Random(2)
    for _ in range(150):
        source = make_random_regex(rng, 3, CHARACTERS, ["("])
        expected = convert_fsm(interegular.parse_pattern(source).to_fsm())
        actual = compile_pattern(source, Dialect.PYTHON, STATE_LIMIT).dfa
        assert has_same_arrays(actual, expected), source


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dialect", Dialect)
def test_any_source_is_compiled_as_the_oracle_reads_it_or_refused(dialect):
    rng = random.Random(3)
    pieces = [*"ab-,01^$.*+?|()[]{}\\", "(?", "(?:", "{1,", r"\d", r"\x", r"\u", r"\c", "<", "="]
    samples = enumerate_texts("a1-{]", 2)
    compiled_sources = []
    for _ in range(4000):
        source = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        try:
            compile_pattern(source, dialect, STATE_LIMIT)
        except CompileError as error:
            assert type(error) is not CompileError or not compile_oracle(source, dialect), source
        else:
            compiled_sources.append(source)
    assert_agree_with_oracle(compiled_sources, dialect, samples, min_compared=500)
