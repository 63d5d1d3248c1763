"""Compare each structural tag format with XGrammar on all short token sequences."""

import itertools
import json

import pytest

from fsmcompile import (
    BudgetError,
    CompileError,
    Options,
    UnsupportedError,
    Vocabulary,
    compile_structural_tag,
    sequence,
    structural_tag_automaton,
)
from tests.compiler.test_memory import an_object
from tests.oracles.peer import XGrammarOracle, tokenize_greedily
from tests.oracles.styles import format_arguments
from tests.support.walks import accepts_bytes, accepts_tokens, check_steering_nearby

TOKENS = ["<eos>", "a", "b", "1", "\n", "ab", "<s>", "<t>"]
VOCABULARY = Vocabulary([text.encode() for text in TOKENS], [0], special_tokens={"<s>": 6})
ANY, INT = {"type": "any_text"}, {"type": "integer"}


def make_format(kind, **fields):
    return {"type": kind, **fields}


def make_const(text):
    return make_format("const_string", value=text)


def make_token(name):
    return make_format("token", token=name)


def make_tag(begin, content, end):
    return make_format("tag", begin=begin, content=content, end=end)


def make_sequence(*elements):
    return make_format("sequence", elements=list(elements))


def make_or(*elements):
    return make_format("or", elements=list(elements))


def make_json_schema(schema, **fields):
    return make_format("json_schema", json_schema=schema, **fields)


def make_structural_tag(content):
    return make_format("structural_tag", format=content)


FLAGS = [
    {"at_least_one": one, "stop_after_first": stop}
    for one, stop in itertools.product([False, True], repeat=2)
]
TAGS = [make_tag("ab", make_const("1"), "b"), make_tag("a1", ANY, ["\n", "bb"])]
TOKEN_TAGS = [
    make_tag(make_token("<s>"), make_const("1"), "b"),
    make_tag(make_token("<t>"), make_format("any_tokens"), make_token("<s>")),
]
FORMATS = [
    make_const(""),
    ANY | {"excludes": ["ab", "11"]},
    ANY | {"max_chars": 3},
    make_sequence(ANY | {"max_chars": 2}, make_format("regex", pattern="1+")),
    make_tag("a", ANY | {"max_chars": 2}, "b1"),
    make_tag("", ANY, "aa"),
    make_tag("", ANY | {"max_chars": 2}, ["\n", "b11"]),
    make_sequence(ANY | {"max_chars": 1, "excludes": ["ab"]}, make_tag("ab", make_const("1"), "")),
    make_or(
        *(
            make_sequence(make_const("a"), make_json_schema({"const": number}), make_const("b"))
            for number in (1, 11)
        )
    ),
    make_tag("a", make_or(make_const("b"), make_const("")), ["", "1"]),
    make_format("regex", pattern="a.{0,20}b"),
    make_sequence(make_format("regex", pattern="[ab]{0,20}"), make_const("b1")),
    make_sequence(make_format("grammar", grammar='root ::= "a" root "b" | "1"'), make_const("\n")),
    make_format("grammar", grammar='start: "a"+ "b"?', syntax="lark"),
    make_tag("a", make_json_schema(INT | {"maximum": 11}), "b"),
    make_or(make_json_schema({"const": 1}), make_json_schema({"const": 11}), make_const("a")),
    make_or(
        make_tag("a", make_json_schema({"const": 1}), "b"),
        make_tag("a", make_json_schema({"const": 111}), "b"),
    ),
    make_format("optional", content=make_const("ab")),
    make_format("star", content=make_or(make_const("ab"), make_const("a"))),
    make_format("plus", content=make_sequence(make_json_schema({"const": 1}), make_const("b"))),
    make_format("repeat", min=2, max=3, content=make_or(make_const("a"), make_const("b1"))),
    make_format("repeat", min=2, max=-1, content=make_const("a")),
    *(
        make_format("triggered_tags", triggers=["a"], tags=TAGS, excludes=["11"], **flags)
        for flags in FLAGS
    ),
    make_tag("b", make_format("triggered_tags", triggers=["ab"], tags=TAGS[:1]), "\n"),
    *(make_format("tags_with_separator", tags=TAGS, separator="1", **flags) for flags in FLAGS),
    make_format(
        "dispatch",
        rules=[["a", make_const("1")], ["bb", make_json_schema({"const": 1})]],
        loop=False,
    ),
    make_format("dispatch", rules=[["ab", make_const("1")]], excludes=["\n"]),
    make_sequence(make_token("<s>"), make_token("ab"), make_token(1), make_token("<t>")),
    make_sequence(
        make_token("a"), make_format("exclude_token", exclude_tokens=["b", "<s>"]), make_const("b")
    ),
    make_tag(make_token(6), make_format("any_tokens", exclude_tokens=["<t>"]), make_token("<s>")),
    make_tag(make_token("a"), make_format("any_tokens", max_tokens=2), make_token("<s>")),
    make_sequence(
        make_format("plus", content=make_format("exclude_token", exclude_tokens=["<s>"])),
        make_token("<s>"),
    ),
    *(
        make_format("token_triggered_tags", trigger_tokens=[6, 7], tags=TOKEN_TAGS, **flags)
        for flags in FLAGS
    ),
    make_format("token_dispatch", rules=[["<s>", make_const("1")]], exclude_tokens=["<t>"]),
]


@pytest.mark.parametrize("content", FORMATS, ids=json.dumps)
def test_every_short_reply(content):
    table, oracle = (
        compile_structural_tag(make_structural_tag(content), VOCABULARY),
        XGrammarOracle(make_structural_tag(content), TOKENS),
    )
    check_steering_nearby(table, 50)
    # XGrammar treats a special token as text, so include one only if the tag names it.
    alphabet = range(1, 8) if "<s>" in table.metadata.source.special_tokens else range(1, 6)
    accepted = 0
    for length in range(5):
        for tokens in itertools.product(alphabet, repeat=length):
            accepted += (verdict := accepts_tokens(table, tokens))
            assert verdict == oracle.is_accepted(tokens), [TOKENS[token_id] for token_id in tokens]
    assert accepted


CALL = make_tag("<call>", make_json_schema(an_object("s", s={"type": "string"})), "\n</call>")
REPLY = make_structural_tag(
    make_format("triggered_tags", triggers=["<call>"], tags=[CALL], excludes=["<think>"])
)


@pytest.mark.parametrize("marker_kind", ["special", "added", "text"])
def test_a_marker_is_matched_in_every_tokenization(marker_kind):
    markers = ["<call>", "</call>", "<think>"] if marker_kind != "text" else []
    texts = ["<eos>", *map(chr, range(1, 127)), *markers]
    special = {marker: texts.index(marker) for marker in markers if marker_kind == "special"}
    vocabulary = Vocabulary([text.encode() for text in texts], [0], special_tokens=special)
    table = compile_structural_tag(REPLY, vocabulary)
    assert table.metadata.source.special_tokens.keys() == special.keys() - {"<think>"}
    call = '<call>{"s": "%s"}\n</call>'
    for text, valid in [
        ("so " + call % "a" + " and " + call % r"<\/call>", True),
        ("no call", True),
        (call % "</call>", False),
        ("<call>prose", False),
        ("<think>", False),
    ]:
        assert accepts_tokens(table, tokenize_greedily(text, texts)) == valid, text
        assert accepts_tokens(table, [texts.index(character) for character in text]) == valid, text


def test_a_marker_that_is_a_stop_token_ends_the_reply():
    vocabulary = Vocabulary(
        [*(bytes([byte]) for byte in range(256)), None], [256], special_tokens={"<|call|>": 256}
    )
    for end in ("<|call|>", make_token("<|call|>")):
        table = compile_structural_tag(
            make_structural_tag(make_tag("f", make_json_schema(INT), end)), vocabulary
        )
        assert accepts_bytes(table, "f12")
        assert not accepts_bytes(table, "f")
    long = make_tag("", make_format("regex", pattern=".{10,}"), ["<|call|>", ""])
    assert not accepts_bytes(compile_structural_tag(make_structural_tag(long), vocabulary), "ab")


@pytest.mark.parametrize("style", ["json", "qwen_xml", "gemma"])
def test_no_special_token_comes_within_a_string(style):
    texts = ["<eos>", *map(chr, range(1, 127)), "<s>"]
    vocabulary = Vocabulary([text.encode() for text in texts], [0], special_tokens={"<s>": 127})
    content = make_json_schema(an_object("a", a={"type": "string", "minLength": 3}), style=style)
    table = compile_structural_tag(
        make_structural_tag(make_tag("<s>", content, "</e>")), vocabulary
    )
    text = json.dumps({"a": "<s>"}) if style == "json" else format_arguments(style, {"a": "<s>"})
    assert accepts_tokens(table, [127, *map(texts.index, text + "</e>")])
    assert not accepts_tokens(table, [127, *tokenize_greedily(text + "</e>", texts)])


def test_max_tokens_excludes_the_terminator():
    terminator = ["\n", "1", "ab", "1", "1"]
    bounded = make_sequence(ANY | {"max_tokens": 3}, make_const("".join(terminator)))
    table = compile_structural_tag(make_structural_tag(bounded), VOCABULARY)
    for count in range(6):
        tokens = [TOKENS.index(text) for text in ["ab"] * count + terminator]
        assert accepts_tokens(table, tokens) == (count <= 3)


def test_bounded_reasoning_may_be_followed_by_free_text(byte_vocabulary):
    reasoning = make_format("optional", content=make_tag("<t>", ANY | {"max_tokens": 3}, "</t>"))
    table = compile_structural_tag(
        make_structural_tag(make_sequence(reasoning, ANY)), byte_vocabulary
    )
    assert all(accepts_bytes(table, text) for text in ("é", "<t> é</t>long text"))
    assert not accepts_bytes(table, "<t> long</t>")


def test_a_named_token_takes_precedence_over_matching_free_text():
    named = make_tag(make_token("<t>"), make_const("1"), "b")
    table = compile_structural_tag(
        make_structural_tag(make_sequence(make_format("optional", content=named), ANY)), VOCABULARY
    )
    assert accepts_tokens(table, [7, 3, 2, 1])
    assert accepts_tokens(table, [1, 7, 1])
    assert not accepts_tokens(table, [7, 1])


@pytest.mark.parametrize(
    "named", [make_token("1"), make_format("exclude_token", exclude_tokens=["a"])]
)
def test_a_named_token_that_could_continue_a_number_is_rejected(named):
    with pytest.raises(UnsupportedError, match="whether token 3 is a named token"):
        compile_structural_tag(
            make_structural_tag(make_sequence(make_json_schema(INT), named)), VOCABULARY
        )


def test_another_named_token_may_follow_a_number():
    table = compile_structural_tag(
        make_structural_tag(make_sequence(make_json_schema(INT), make_token("ab"))), VOCABULARY
    )
    assert accepts_tokens(table, [3, 3, 5])
    assert not accepts_tokens(table, [3, 1, 2])


def test_the_legacy_format(byte_vocabulary):
    structure = {"begin": "<f>", "schema": an_object("n", n=INT), "end": "</f>"}
    legacy_tag = make_format("structural_tag", structures=[structure], triggers=["<f"])
    for at_least_one in (False, True):
        text = json.dumps(legacy_tag | {"at_least_one": at_least_one})
        table = compile_structural_tag(text, byte_vocabulary)
        assert accepts_bytes(table, '<f>{"n": 1}</f> and <f>{"n":2}</f>')
        assert accepts_bytes(table, "prose") != at_least_one
        assert not accepts_bytes(table, "<f>{}</f>")
    assert "/structures/0/schema" in {
        narrowing.pointer for narrowing in table.metadata.source.narrowings
    }


def test_a_schemas_settings(byte_vocabulary):
    schema = an_object("a b", a={"type": "string"}, b=INT)
    content = make_json_schema(schema, any_order=True, max_whitespace_cnt=0, excludes=["no"])
    table = compile_structural_tag(make_structural_tag(content), byte_vocabulary, Options())
    assert accepts_bytes(table, '{"b":1,"a":"on"}')
    assert not any(accepts_bytes(table, text) for text in ('{"a":"", "b":1}', '{"a":"no","b":1}'))


def test_a_value_may_begin_within_free_text(byte_vocabulary):
    table = compile_structural_tag(
        make_structural_tag(make_sequence(ANY, make_json_schema(an_object(n=INT)))), byte_vocabulary
    )
    assert accepts_bytes(table, 'Here it is: {"n": 1}')
    assert not accepts_bytes(table, 'Here {it} is: {"n": 1}')
    [narrowing] = [entry for entry in table.metadata.source.narrowings if entry.kind == "ambiguous"]
    assert narrowing.pointer == "/format/elements/1/json_schema"


UNIQUE = {"uniqueItems": True}
NESTED = ANY
for _ in range(40):
    NESTED = make_format("tags_with_separator", tags=[make_tag("a", NESTED, "b")], separator="1")
XML = make_json_schema(an_object(n=INT), style="qwen_xml")


@pytest.mark.parametrize(
    ("document", "error", "pointer"),
    [
        ({"type": "object"}, CompileError, "/type"),
        (make_structural_tag(make_format("text")), CompileError, "/format/type"),
        (
            make_structural_tag(make_sequence(ANY, ANY | {"max_bytes": 1})),
            CompileError,
            "/format/elements/1",
        ),
        (make_structural_tag(make_json_schema(True, style="toml")), CompileError, "/format/style"),
        (
            make_structural_tag(make_json_schema(UNIQUE)),
            UnsupportedError,
            "/format/json_schema/uniqueItems",
        ),
        (
            make_structural_tag(make_or(make_json_schema(INT), make_json_schema(UNIQUE))),
            UnsupportedError,
            "/format/elements/1/json_schema/uniqueItems",
        ),
        (
            {"structures": [{"begin": "a", "schema": UNIQUE, "end": "b"}], "triggers": ["a"]},
            UnsupportedError,
            "/structures/0/schema/uniqueItems",
        ),
        (
            make_structural_tag(make_format("regex", pattern=r"(a)\1")),
            UnsupportedError,
            "/format/pattern",
        ),
        (
            make_structural_tag(make_format("grammar", grammar="root ::= x")),
            CompileError,
            "/format/grammar",
        ),
        (
            make_structural_tag(make_format("triggered_tags", triggers=["b"], tags=TAGS)),
            CompileError,
            "/format/tags/0/begin",
        ),
        (
            make_structural_tag(make_tag("a", ANY, make_token("<none>"))),
            CompileError,
            "/format/end",
        ),
        (
            make_structural_tag(make_sequence(make_json_schema(INT), make_const("1"))),
            UnsupportedError,
            "/format/elements/0/json_schema",
        ),
        (
            make_structural_tag(make_or(make_json_schema(True), make_const("{a"))),
            UnsupportedError,
            "/format/elements/0/json_schema",
        ),
        (make_structural_tag(make_sequence(XML, ANY)), UnsupportedError, "/format/elements/0"),
        (
            make_structural_tag(make_tag("", XML, "<")),
            UnsupportedError,
            "/format/content/json_schema",
        ),
        (make_structural_tag(NESTED), BudgetError, "/format"),
        (
            make_structural_tag(make_format("repeat", min=2, max=1, content=ANY)),
            CompileError,
            "/format",
        ),
        (
            make_structural_tag(make_format("repeat", min=0, max=1 << 30, content=make_const("a"))),
            BudgetError,
            "/format",
        ),
    ],
)
def test_an_error_has_its_pointer(document, error, pointer):
    with pytest.raises(error) as caught:
        structural_tag_automaton(document, vocabulary=VOCABULARY)
    assert caught.value.pointer == pointer


def test_nothing_follows_arguments_that_have_no_closing_tag():
    with pytest.raises(UnsupportedError, match="no closing tag"):
        sequence(structural_tag_automaton(make_structural_tag(XML)), "!")
