"""Free text, prefixes and suffixes around every kind of body."""

import json
import re

import pytest

import fsmruntime
from fsmcompile import (
    BoundsError,
    CompileError,
    Options,
    UnsupportedError,
    Vocabulary,
    choice,
    free_text,
    grammar_automaton,
    regex_automaton,
    repeat,
    schema_automaton,
    sequence,
    wrap,
)
from fsmruntime import VocabularyError
from fsmruntime.wrapping import Wrapping
from tests.oracles.languages import enumerate_texts
from tests.support.walks import accepts_bytes, accepts_tokens, sample_texts

SPECIAL_TOKENS = {"<eos>": 256, "</t>": 257, "<call>": 258, "</call>": 259}
BYTES = [*(bytes([byte]) for byte in range(256)), *[None] * 4]
VOCABULARY = Vocabulary(BYTES, [256], special_tokens=SPECIAL_TOKENS)


def encode_parts(*parts):
    return [
        token for part in parts for token in (part.encode() if isinstance(part, str) else [part])
    ]


@pytest.mark.parametrize(
    ("regex", "free_until", "prefix", "suffix"),
    [
        ("a*", "aba", "", ""),
        ("a{0,2}", "bb", "", "ba"),
        ("(ab)*", "aab", "é", "é"),
        ("", "aé", "", "b"),
        ("a|ab", None, "b", "a"),
        (".*", None, "", "ab"),
        ("[ab]{0,20}", "é", "", "ab"),
    ],
)
def test_every_short_text_in_tokens_that_span_the_boundaries(regex, free_until, prefix, suffix):
    words = enumerate_texts("abé", 3)[1:]
    vocabulary = Vocabulary([*map(str.encode, words), None], [len(words)])
    wrapped = wrap(regex_automaton(regex), free_until=free_until, prefix=prefix, suffix=suffix)
    table = wrapped.table(vocabulary)
    for text in enumerate_texts("abé", 7):
        _, delimiter, remainder = text.partition(free_until) if free_until else ("", True, text)
        valid = bool(delimiter and re.fullmatch(f"{prefix}({regex}){suffix}", remainder))
        for size in (1, 3):
            tokens = [
                words.index(text[index : index + size]) for index in range(0, len(text), size)
            ]
            assert accepts_tokens(table, tokens) == valid, text


@pytest.mark.parametrize("suffix", ["", "</a>", "\n</a>", "]", "é"])
def test_a_number_ends_at_the_suffix(byte_vocabulary, suffix):
    body = schema_automaton({"type": ["integer", "array"], "maximum": 20}, Options(max_depth=1))
    table = wrap(body, prefix="=", suffix=suffix).table(byte_vocabulary)
    for value in ("2", "20", "-300", "[1]"):
        assert accepts_bytes(table, f"={value}{suffix}")
        assert accepts_bytes(table, f"={value}") == (not suffix)
    for value in ("", "-", "21", "2,", "[1"):
        assert accepts_bytes(table, f"={value}{suffix}") is False


def test_a_counted_body_keeps_its_bound(byte_vocabulary):
    body = regex_automaton("[a-z]{1,300}")
    table = wrap(body, free_until=":", suffix=";").table(byte_vocabulary)
    assert accepts_bytes(table, "x" * 400 + ":" + "y" * 300 + ";")
    assert not accepts_bytes(table, ":" + "y" * 301 + ";")


def test_wrappings_nest(byte_vocabulary):
    inner = wrap(grammar_automaton('root ::= "a"+'), prefix="(")
    table = wrap(wrap(inner, suffix=")"), prefix="[", suffix="]").table(byte_vocabulary)
    assert accepts_bytes(table, "[(aa)]")
    assert not any(accepts_bytes(table, text) for text in ("[(aa", "[(aa)", "[(aa]", "[()]"))


@pytest.mark.parametrize(("body", "suffix"), [({"type": "number"}, "."), ({"const": 1}, "2")])
def test_an_ambiguous_boundary_is_refused(body, suffix):
    with pytest.raises(UnsupportedError, match="ambiguous"):
        wrap(schema_automaton(body), suffix=suffix)


@pytest.mark.parametrize("arguments", [{"free_until": ""}, {"prefix": "\ud800"}])
def test_a_bad_literal_is_refused(arguments):
    with pytest.raises(CompileError):
        wrap(regex_automaton("a"), **arguments)


def test_special_tokens_are_read_as_tokens_and_never_as_text():
    table = wrap(
        regex_automaton(".*"),
        free_until="\n</t>!",
        prefix="<call>",
        suffix="</call>",
        special_tokens=SPECIAL_TOKENS,
    ).table(VOCABULARY)
    assert accepts_tokens(table, encode_parts("é\n</\n", 257, "!", 258, "<x", 259))
    assert not accepts_tokens(table, encode_parts("é", 257, "!", 258, "x", 259))
    assert not accepts_tokens(table, encode_parts("\n</t>\n", 257, "!", 258, "x", 259))
    assert not accepts_tokens(table, encode_parts(258, "\n", 257, "!", 258, "x", 259))
    assert not accepts_tokens(table, encode_parts("\n", 257, "!", 258, "x</call>"))


def test_a_number_ends_at_a_special_token():
    body = schema_automaton({"type": "integer"})
    table = wrap(body, suffix="</call>", special_tokens=SPECIAL_TOKENS).table(VOCABULARY)
    assert accepts_tokens(table, encode_parts("12", 259))
    assert not any(
        accepts_tokens(table, encode_parts(*parts)) for parts in (["12"], ["-", 259], ["1", 258])
    )


def test_the_artifact_records_the_wrapping_and_checks_its_special_tokens(tmp_path):
    inner = wrap(regex_automaton("a"), prefix="<call>", special_tokens=SPECIAL_TOKENS)
    wrapped = wrap(inner, free_until="</t>", special_tokens=SPECIAL_TOKENS)
    wrapped.table(VOCABULARY).save(tmp_path / "a.npz")
    table = fsmruntime.load(tmp_path / "a.npz")
    wrapping = Wrapping.of(table.metadata.source)
    assert wrapping.free_until == "</t>"
    assert table.metadata.source.special_tokens == {"<call>": 258, "</t>": 257}

    table.check_vocabulary(VOCABULARY)
    swapped = Vocabulary(
        BYTES, [256], special_tokens={**SPECIAL_TOKENS, "<call>": 259, "</call>": 258}
    )
    assert swapped.fingerprint == VOCABULARY.fingerprint
    with pytest.raises(VocabularyError, match="<call>"):
        table.check_vocabulary(swapped)
    with pytest.raises(VocabularyError, match="<call>"):
        wrapped.table(swapped)


def test_a_stop_token_may_only_come_last():
    table = wrap(regex_automaton("a"), suffix="b<eos>", special_tokens=SPECIAL_TOKENS).table(
        VOCABULARY
    )
    assert accepts_bytes(table, "ab")
    assert not accepts_bytes(table, "a")
    with pytest.raises(BoundsError, match="stop token"):
        wrap(regex_automaton("a"), prefix="<eos>", special_tokens=SPECIAL_TOKENS).table(VOCABULARY)


def test_random_outputs_in_a_real_vocabulary(vocabulary_named):
    vocabulary = vocabulary_named("smollm2")
    body = schema_automaton({"type": "number", "minimum": 3})
    table = wrap(body, free_until="</think>", prefix="<a>", suffix="</a>").table(vocabulary)
    for text in sample_texts(table, vocabulary, 20):
        answer = re.fullmatch("<a>(.*)</a>", text.partition("</think>")[2], re.DOTALL)
        assert json.loads(answer[1]) >= 3


def test_the_combinators_agree_with_re(byte_vocabulary):
    number, letters = (
        schema_automaton({"enum": [1, 11]}, Options(max_whitespace=0)),
        regex_automaton("[ab]{0,2}"),
    )
    call = free_text({"ab": sequence(number, "b"), "bb": letters}, excludes=["11"])
    untriggered = "(?:(?!ab|bb|11).)*"
    cases = {
        "(?:[ab]{0,2}|1a){2,3}": repeat(choice(letters, "1a"), 2, 3),
        "(?:(?:1|11)a)*b": sequence(repeat(sequence(number, "a")), "b"),
        f"{untriggered}(?:ab(?:1|11)b|bb[ab]{{0,2}})": call,
        untriggered: free_text(excludes=["ab", "bb", "11"]),
    }
    for regex, automaton in cases.items():
        table = automaton.table(byte_vocabulary)
        for text in enumerate_texts("ab1", 6):
            assert accepts_bytes(table, text) == bool(re.fullmatch(regex, text)), (regex, text)


def test_a_string_part_is_matched_as_a_special_token_too():
    table = sequence("<call>", regex_automaton("[a-z]+"), "</call>").table(VOCABULARY)
    assert accepts_tokens(table, encode_parts(258, "x", 259))
    assert accepts_tokens(table, encode_parts("<call>x", 259))
    assert not accepts_tokens(table, encode_parts(257, "x", 259))
