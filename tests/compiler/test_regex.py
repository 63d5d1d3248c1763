"""Regex syntax, feature by feature, and the regexes that are refused."""

import random
import re

import interegular
import pytest

from fsmcompile import compile_fsm
from fsmcompile.errors import BudgetError, CompileError, UnsupportedError
from fsmcompile.regex import Dialect, build_choice_dfa, compile_pattern, convert_fsm
from fsmcompile.regex.scanner import MAX_NESTING, MAX_SOURCE_LENGTH
from tests.oracles.languages import STATE_LIMIT, enumerate_texts, has_same_arrays
from tests.support.walks import accepts_bytes

PYTHON, ECMA = Dialect.PYTHON, Dialect.ECMA


def compile_source(source, dialect=PYTHON):
    return compile_pattern(source, dialect, STATE_LIMIT)


@pytest.mark.parametrize(
    ("dialect", "source", "accepted", "rejected"),
    [
        (PYTHON, "[^à-ö0-9]+", ["abc", "À", "山"], ["é", "a1", ""]),
        (PYTHON, "[\0-\u024f]{1,6}", ["\0", "é\n"], ["\u0250", ""]),
        (PYTHON, "(go|gone|goal)(nk)??", ["go", "gone", "gonenk"], ["gon"]),
        (PYTHON, "SKIP!|(?!SKIP)[A-Z!]+", ["SKIP!", "SKI", "ASKIP"], ["SKIP", "SKIP!!"]),
        (PYTHON, r"\x41\u00e9\U0001F600\101\0\a\N{DIGIT ONE}", ["Aé😀A\0\a1"], []),
        (PYTHON, r"[]a][^]][\b][a-]", ["]a\b-"], ["a]\ba"]),
        (PYTHON, "a{,2}b{}c{x}", ["b{}c{x}", "aab{}c{x}"], ["aaab{}c{x}"]),
        (PYTHON, "(?x) a + [ ] \\  # one\n b (?#two)", ["aa  b"], ["a b"]),
        (PYTHON, r"(?P<year>\d)(?u:\d(?a:\d))", ["1३1"], ["३11", "11३"]),
        (PYTHON, "(?i)a(?-i:b)[^c]", ["Abd"], ["aBd", "abC"]),
        (PYTHON, r"\p{Lu}\P{L}\p{Cyrillic}\pN\p{^Emoji}", ["É-ж५x"], ["é-ж५x", "É-ж५😀"]),
        (PYTHON, r"a*+[ab](?>cd|ef)", ["aabcd"], ["aacd"]),
        (PYTHON, r"\w+(?<!ing|ed)", ["sin"], ["sing", "red"]),
        (ECMA, "tea|^milk", ["steam", "milky"], ["soy milk", ""]),
        (ECMA, r"^\d$", ["1"], ["1\n", "३"]),
        (ECMA, r"^\s.$", ["\ufeff😀", "\xa0x"], ["\x1cx", " \r", " \u2028"]),
        (ECMA, r"^[\w-.]+\-\/\_\e$", ["a-.-/_e"], [",-/_e"]),
        (ECMA, "^{a{,2}]}$", ["{a{,2}]}"], ["{aa]}"]),
        (ECMA, r"^\u{1F600}\ud83d\ude00\cJ\xZ\u1$", ["😀😀\nxZu1"], []),
        (ECMA, "^(?:[]|[^])$", ["\n"], ["", "ab"]),
        (ECMA, r"^(?<a>x)(?P<b>y)(?i)z$", ["xyZ"], ["Xyz"]),
        (ECMA, r"^\p{Script=Han}\p{gc=Nd}\p{Letter}\p{White_Space}", ["山1é "], ["a1é "]),
        (ECMA, r"\Aa\z", ["a"], ["Aaz"]),
        (ECMA, r"^.*\bok\b.*$", ["ok", "is ok."], ["joke", "okay"]),
    ],
)
def test_syntax(dialect, source, accepted, rejected):
    dfa = compile_source(source, dialect).dfa
    assert [text for text in accepted + rejected if dfa.match_text(text)] == accepted


@pytest.mark.parametrize("source", [r"(?u)\w", r"(?u)\s", r"(?u)[^\D5]", r"(?iu)[^a-zǅ]", r"\S"])
def test_classes_agree_with_re_on_two_planes(source):
    all_characters = "".join(map(chr, range(0x20000)))
    expected = set(re.findall(source, all_characters, 0 if "u" in source else re.ASCII))
    ranges = compile_source(source).dfa.edges.tolist()
    assert {char for low, high, _ in ranges for char in all_characters[low : high + 1]} == expected


def test_case_variants_agree_with_re():
    cased = "".join(char for char in map(chr, range(0x20000)) if char.lower() != char.upper())
    for char in cased:
        ranges = compile_source(f"(?iu){char}").dfa.edges.tolist()
        actual = [chr(code) for low, high, _ in ranges for code in range(low, high + 1)]
        assert actual == re.findall(f"(?i){char}", cased)


@pytest.mark.parametrize(
    ("dialect", "source", "states", "max_length"),
    [
        (PYTHON, ".{0,2000}", 1, 2000),
        (PYTHON, r"[\w ]{1,500}", 2, 500),
        (PYTHON, r"x(ab){0,100}y", 4, 202),
        (PYTHON, "a{0,3}", 4, None),
        (PYTHON, "a{0,20}b?", 22, None),
        (ECMA, "^[a-z][a-z0-9-]{0,62}$", 2, 63),
        (ECMA, "^(?!-)(?=.{1,255}$)[a-z-]{1,300}$", 2, 255),
        (ECMA, "^a{1,500}", 2, None),
    ],
)
def test_a_long_repeat_becomes_a_bound_on_length(dialect, source, states, max_length):
    pattern = compile_source(source, dialect)
    assert (len(pattern.dfa), pattern.max_length) == (states, max_length)


@pytest.mark.parametrize(
    "source",
    [
        "^.{1,64}@.{1,255}$",
        r"^(\w+\s?){1,200}$",
        r"^(?=.{1,253}$)(.{1,63}\.){1,127}[a-z]+$",
        "(){999999999999}",
    ],
)
def test_ambiguous_counted_repeats_do_not_explode(source):
    assert len(compile_source(source, ECMA).dfa) < 5000


def test_a_search_for_any_of_many_words():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=7)) for _ in range(2000)]
    dfa = compile_source("|".join(words), ECMA).dfa
    assert all(dfa.match_text(f"ab{word}z") and not dfa.match_text(word[1:]) for word in words)


def test_equal_sources_share_an_automaton():
    assert compile_source("a+b").dfa is compile_source("a+b").dfa


@pytest.mark.parametrize(
    ("source", "column"),
    [
        ("a(b", 2),
        ("ab)", 3),
        ("a[bc", 2),
        ("[az-a]", 3),
        (r"[\d-z]", 2),
        ("a|*", 3),
        ("a**", 3),
        ("a{3,2}", 2),
        ("ab\\", 3),
        (r"a\q", 2),
        (r"a\x4", 2),
        (r"\U00110000", 1),
        (r"\777", 1),
        (r"a\p{Nonesuch}", 2),
        (r"\N{NONESUCH}", 1),
        ("a(?z)", 2),
        ("(?<1>a)", 1),
    ],
)
def test_a_malformed_regex_is_refused_at_its_column(source, column):
    with pytest.raises(CompileError) as caught:
        compile_source(source)
    assert (type(caught.value), caught.value.column) == (CompileError, column)


@pytest.mark.parametrize(
    ("dialect", "source", "cause"),
    [
        (PYTHON, r"([a-z]+)=\1", "backreference"),
        (PYTHON, "(?P<x>a)(?P=x)", "backreference"),
        (ECMA, r"(?<x>a)\k<x>", "backreference"),
        (PYTHON, "(a)?(?(1)b|c)", "conditional"),
        (PYTHON, "a(?R)?b", "recursion"),
        (PYTHON, "(?>a|ab)c", "atomic"),
        (PYTHON, "(a|ab)++c", "possessive"),
    ],
)
def test_non_regular_and_backtracking_features_are_refused(dialect, source, cause):
    with pytest.raises(UnsupportedError, match=cause):
        compile_source(source, dialect)


@pytest.mark.parametrize(
    "source",
    ["(a|b)*a(a|b){40}", "((a{1000}){1000}){1000}", "((a{1,100}){1,100}){1,9}", "a{100001}"],
)
def test_a_state_explosion_is_refused(source):
    with pytest.raises(BudgetError, match="max_states"):
        compile_pattern(source, PYTHON, 100_000)


@pytest.mark.parametrize("opener", ["(", "(?=", "(?:b|"])
def test_nesting_is_limited(opener):
    assert compile_source(opener * MAX_NESTING + "a" + ")?" * MAX_NESTING).dfa.match_text("")
    with pytest.raises(BudgetError, match="nest"):
        compile_source(opener * (MAX_NESTING + 1))


@pytest.mark.parametrize(
    "source",
    ["a" * (MAX_SOURCE_LENGTH + 1), f"a{{{'9' * 5000}}}", "(?=a)" * 1001, r"\pL" * 5000],
    ids=len,
)
def test_size_is_limited(source):
    with pytest.raises(BudgetError):
        compile_source(source)


def test_choice_is_the_minimal_automaton_of_its_strings():
    rng = random.Random(0)
    for _ in range(100):
        strings = rng.choices(enumerate_texts("a.😀", 3), k=rng.randint(1, 90))
        assert has_same_arrays(
            build_choice_dfa(strings), compile_source("|".join(map(re.escape, strings))).dfa
        )
    assert not build_choice_dfa([]).labels.any()


def test_an_fsm_keeps_its_anything_else():
    dfa = convert_fsm(interegular.parse_pattern("[^ab]b.").to_fsm())
    assert has_same_arrays(dfa, compile_source("[^ab]b.").dfa)


def test_an_fsm_compiles_to_a_table(byte_vocabulary):
    table = compile_fsm(interegular.parse_pattern("[^ab]b+").to_fsm(), byte_vocabulary)
    assert [text for text in ("éb", "cbb", "ab", "c") if accepts_bytes(table, text)] == [
        "éb",
        "cbb",
    ]
