"""String formats, against jsonschema's format checker and Pydantic."""

import calendar
import datetime
import random
import uuid
from base64 import b64decode

import jsonschema
import pydantic
import pytest
import regress

from fsmcompile.automata.product import subtract_dfa
from fsmcompile.schema.logic.formats import FORMATS
from tests.oracles.languages import STATE_LIMIT, sample_text

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER

# Strings that are generated, and strings that are certainly invalid.
EXAMPLES = {
    "date": (["2000-02-29", "0001-12-31"], ["1900-02-29", "2031-06-31", "2031-1-01", "३000-01-01"]),
    "time": (["23:59:59.123456789Z", "00:00:00-23:59"], ["12:00:00", "24:00:00Z", "1:00:00Z"]),
    "date-time": (["2024-02-29t01:02:03z"], ["2024-02-29 01:02:03Z", "2023-02-29T01:02:03Z"]),
    "duration": (["P1Y2M3DT4H5M6S", "PT31536000S", "P2W", "P1M1D"], ["P", "1D", ""]),
    "email": (["a.b+c@example.com", "root@localhost"], ["example.com"]),
    "idn-email": (["josé@example.com"], ["josé"]),
    "hostname": (["a", "1-a.example", "a" * 63], ["", "a_b", "a b"]),
    "idn-hostname": (["example.org"], ["a/b"]),
    "ipv4": (["0.10.199.255"], ["256.0.0.0", "01.0.0.0", "1.2.3"]),
    "ipv6": (["::", "1:2:3:4:5:6:7::", "::ffff:1.2.3.4"], ["1::2::3", "1:2:3:4::5:6:7:8", "::1%a"]),
    "uri": (["https://u:p@a.b:80/c%20?d#e", "urn:a:b", "ftp://[::1]/"], ["/a", "a:b c", "a:é"]),
    "uri-reference": (["", "../a", "//a", "#b", "a:b"], ["a b", "\\"]),
    "iri": (["http://é.example/山?ü"], ["é"]),
    "iri-reference": (["é/山"], ["é 山"]),
    "uri-template": (["/a/{b}{?c,d*}{e:3}"], []),
    "uuid": (["123e4567-E89B-12d3-a456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
    "json-pointer": (["", "/", "/a~0/~1\n"], ["a", "/~", "/~2"]),
    "relative-json-pointer": (["0", "10#", "2/a"], ["", "/a", "0##"]),
    "regex": ([r"^([a-z0-9_-]+\.)*(?:x|(y))\d{2,4}$", ".*", "(a|)"], []),
    "byte": (["", "YQ==", "YWI=", "YWJj"], ["YQ", "YQ=", "Y Q=="]),
}
# The checkers of IRIs are Earley parsers, and slow.
SAMPLES = {"iri": 25, "iri-reference": 25}


def sample_format(name):
    rng, string_format = random.Random(0), FORMATS[name]
    texts = (sample_text(string_format.inner_dfa, rng) for _ in range(SAMPLES.get(name, 400)))
    return [text for text in texts if len(text) <= (string_format.max_length or len(text))]


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    string_format = FORMATS[name]
    valid, invalid = EXAMPLES[name]
    assert [text for text in valid if not string_format.inner_dfa.match_text(text)] == []
    assert [text for text in invalid if string_format.outer_dfa.match_text(text)] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_inner_is_a_subset_of_outer_and_any_difference_is_noted(name):
    string_format = FORMATS[name]
    assert not subtract_dfa(
        string_format.inner_dfa, string_format.outer_dfa, STATE_LIMIT
    ).labels.any()
    assert (string_format.note is None) == (string_format.inner_dfa is string_format.outer_dfa)
    assert len(string_format.inner_dfa) <= 160


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - {"byte"}))
def test_the_checker_lies_between_inner_and_outer(name):
    assert name in CHECKER.checkers
    rng, string_format = random.Random(1), FORMATS[name]
    for text in sample_format(name):
        assert CHECKER.conforms(text, name), text
        index = rng.randint(0, len(text))
        mutant = text[:index] + rng.choice(["", *"0a:.-/%@ é\n"]) + text[index + rng.randrange(2) :]
        # The UUID checker ignores extra characters.
        if name != "uuid" and not string_format.outer_dfa.match_text(mutant):
            assert not CHECKER.conforms(mutant, name), mutant


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("date", datetime.date),
        ("time", datetime.time),
        ("date-time", datetime.datetime),
        ("duration", datetime.timedelta),
        ("uuid", uuid.UUID),
    ],
)
def test_pydantic_accepts_what_is_generated(name, kind):
    adapter = pydantic.TypeAdapter(kind)
    longest = ["P999999Y999999M99999999DT999999H999999M99999999S"] if name == "duration" else []
    for text in sample_format(name) + longest:
        adapter.validate_json(f'"{text}"')


def test_generated_regexes_are_ecma_too():
    for text in sample_format("regex"):
        regress.Regex(text, "u")


def test_generated_bytes_decode():
    for text in sample_format("byte"):
        b64decode(text, validate=True)


def test_leap_years():
    date = FORMATS["date"].inner_dfa
    years = range(1, 10_000)
    assert [year for year in years if date.match_text(f"{year:04}-02-29")] == [
        *filter(calendar.isleap, years)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("date", "0000-01-01"),
        ("time", "23:59:60Z"),
        ("duration", "PT1H1S"),
        ("hostname", "xn--x"),
        ("hostname", "a" * 64),
        ("email", "a..b@c"),
    ],
)
def test_uncertain_strings_are_neither_generated_nor_ruled_out(name, text):
    string_format = FORMATS[name]
    assert not string_format.inner_dfa.match_text(text)
    assert string_format.outer_dfa.match_text(text)
