"""Compare `reply_tag` with the tag that XGrammar builds for the same request."""

import itertools
import json

import pytest
import xgrammar
from xgrammar import builtin_structural_tag
from xgrammar.structural_tag import StructuralTag

from fsmcompile import CompileError, SchemaWarning, compile_tools, read_tools, reply_tag
from fsmcompile.inputs.selection import resolve_pointer
from fsmcompile.tags import structural_tag_automaton
from fsmcompile.tools import FAMILIES
from fsmcompile.tools.reply import map_reply_pointers


def make_tool(name, key):
    schema = {"type": "object", "properties": {key: {"type": "integer"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [make_tool("a", "x"), make_tool("b", "y")]
NAMED = {"type": "function", "function": {"name": "b"}}
REQUESTS = list(itertools.product(["enabled", "disabled", "auto"], [True, False]))
SEQUENTIAL = [family for family in FAMILIES if family != "harmony"]


def build_both_tags(family, choice, reasoning, parallel):
    actual = reply_tag(
        TOOLS, family=family, tool_choice=choice, reasoning=reasoning, parallel_calls=parallel
    )
    reference = builtin_structural_tag.get_model_structural_tag(
        family, TOOLS, choice, reasoning, parallel_tool_calls=parallel
    )
    return StructuralTag.from_json(json.dumps(actual)), reference


def normalize_format(part):
    """Flatten the format `part` to a list that does not depend on how literals are split."""
    match part:
        case {"type": "const_string", "value": text}:
            return list(text)
        case {"type": "sequence", "elements": elements}:
            return [item for element in elements for item in normalize_format(element)]
        case {"type": "tag", "begin": begin, "content": content, "end": end}:
            return [*begin, *normalize_format(content), *end]
        case {"tags": [tag], "separator": _, "at_least_one": True, "stop_after_first": True}:
            return normalize_format(tag)
    fields = part | {"excludes": sorted(part.get("excludes", []))}
    for key in fields.keys() & {"tags", "elements"}:
        fields[key] = [normalize_format(item) for item in part[key]]
    return [
        fields | {"content": normalize_format(part["content"])} if "content" in part else fields
    ]


def test_the_families_are_those_of_xgrammar():
    assert FAMILIES.keys() == builtin_structural_tag._structural_tag_registry.keys()


@pytest.mark.parametrize("family", SEQUENTIAL)
def test_a_reply_with_calls_means_what_xgrammars_does(family):
    for choice, request in itertools.product(["auto", "required", NAMED], REQUESTS):
        actual, reference = (
            tag.model_dump()["format"] for tag in build_both_tags(family, choice, *request)
        )
        assert normalize_format(actual) == normalize_format(reference), (choice, request)


def iter_verdicts(tag, texts):
    tokenizer = xgrammar.TokenizerInfo([])
    grammar = xgrammar.GrammarCompiler(tokenizer, max_threads=1).compile_structural_tag(tag)
    for text in texts:
        matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
        yield matcher.accept_string(text) and matcher.is_terminated()


@pytest.mark.parametrize("family", sorted(set(SEQUENTIAL) - {"kimi_k3"}))
def test_a_reply_without_calls_differs_only_in_that_it_cannot_start_one(family):
    layout = FAMILIES[family]
    for request in REQUESTS:
        actual, reference = (
            normalize_format(tag.model_dump()["format"])
            for tag in build_both_tags(family, "none", *request)
        )
        assert actual[:-1] == reference[:-1]
        markers = [] if family == "llama" else [layout.trigger]
        markers += ["<|tool_call_begin|>"] if family == "kimi" else []
        assert set(actual[-1]["excludes"]) == {*reference[-1]["excludes"], *markers}


def test_a_reply_in_blocks_without_calls_is_xgrammars():
    for request in REQUESTS:
        actual, reference = (
            tag.model_dump()["format"] for tag in build_both_tags("kimi_k3", "none", *request)
        )
        assert normalize_format(actual) == normalize_format(reference)


MESSAGES = {
    "think": "<|channel|>analysis<|message|>Hm.<|end|>",
    "text": "<|channel|>final<|message|>Yes.<|return|>",
    "a": '<|channel|>commentary to=functions.a<|constrain|>json<|message|>{"x": 1}<|call|>',
    "b": ' to=functions.b<|channel|>commentary <|constrain|>json<|message|>{"y": 1}<|call|>',
    "b2": ' to=functions.b<|channel|>commentary json<|message|>{"y": 1}<|call|>',
}


@pytest.mark.parametrize("choice", ["auto", "none", "required", NAMED], ids=str)
def test_harmony_differs_only_in_that_a_required_call_must_come_and_comes_last(choice):
    replies = [reply for length in range(4) for reply in itertools.product(MESSAGES, repeat=length)]
    texts = ["<|start|>assistant".join(MESSAGES[name] for name in reply) for reply in replies]
    for request in REQUESTS:
        actual, reference = (
            iter_verdicts(tag, texts) for tag in build_both_tags("harmony", choice, *request)
        )
        for reply, verdict, expected in zip(replies, actual, reference, strict=True):
            calls = list(itertools.dropwhile("think".__eq__, reply))
            if choice not in ("auto", "none"):
                expected &= bool(calls) and "think" not in calls
                expected &= choice == "required" or len(calls) == 1
            assert verdict == expected, (request, reply)


@pytest.mark.parametrize(
    ("settings", "aliases"),
    [
        ({"tool_choice": "auto"}, [None, {"type": "auto"}]),
        ({"tool_choice": "required"}, ["any", {"type": "any"}]),
        ({"tool_choice": "none"}, [{"type": "none"}]),
        ({"parallel_calls": False}, [{"type": "auto", "disable_parallel_tool_use": True}]),
        (
            {"tool_choice": "b"},
            [NAMED, {"type": "function", "name": "b"}, {"type": "tool", "name": "b"}],
        ),
        (
            {"tools": TOOLS[1:], "tool_choice": "required"},
            [
                {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
                {"type": "allowed_tools", "mode": "required", "tools": [{"name": "b"}]},
            ],
        ),
    ],
)
def test_each_apis_tool_choice_is_equivalent(settings, aliases):
    expected = reply_tag(**{"tools": TOOLS, "family": "qwen_3"} | settings)
    for alias in aliases:
        assert reply_tag(TOOLS, family="qwen_3", tool_choice=alias) == expected


def test_arguments_are_always_an_object_of_the_tools_schema():
    tools = [{"name": "ping"}, {"name": "p", "parameters": {"required": ["x"]}, "strict": False}]
    tags = reply_tag(tools, family="llama")["format"]["tags"]
    assert [tag["content"]["json_schema"] for tag in tags] == [
        {"type": "object", "additionalProperties": False},
        {"type": "object", "required": ["x"]},
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_schema_of_a_tag_is_traced_to_its_tool(family):
    tag = reply_tag(TOOLS, family=family)
    pointers = map_reply_pointers(tag, read_tools(TOOLS), family)
    assert len(pointers) == json.dumps(tag).count('"json_schema": ')
    assert all(
        resolve_pointer(tag, pointer) == resolve_pointer(TOOLS, source)
        for pointer, source in pointers.items()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "qwen3"}, "did you mean qwen_3"),
        ({"tool_choice": "requierd"}, "did you mean required"),
        ({"tool_choice": {"type": "web_search"}}, "is not a tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "no tool to call"),
        ({"reasoning": "high"}, "reasoning must be"),
        ({"tools": [{"name": 'a"b'}]}, "#/0/name"),
    ],
)
def test_a_bad_request_is_rejected(settings, message):
    with pytest.raises(CompileError, match=message):
        reply_tag(**{"tools": TOOLS, "family": "qwen_3"} | settings)


def test_a_compile_error_points_into_the_tools(byte_vocabulary):
    tools = [*TOOLS, {"name": "c", "inputSchema": {"properties": {"z": {"minimum": "1"}}}}]
    with pytest.raises(CompileError) as caught:
        compile_tools(tools, byte_vocabulary, family="kimi")
    assert caught.value.pointer == "/2/inputSchema/properties/z/minimum"
    with pytest.warns(SchemaWarning, match="minProperties"):
        compile_tools(
            {"name": "c", "parameters": {"minproperties": 1}}, byte_vocabulary, family="llama"
        )


@pytest.mark.parametrize("family", ["llama", "qwen_3", "qwen_3_coder", "kimi", "harmony"])
def test_other_tools_reuse_the_lexeme_of_the_free_text(family):
    """The vocabulary is walked once for each lexeme object."""
    others = [
        make_tool("get_the_weather_in_a_city", "z"),
        make_tool("now", "zone"),
        make_tool("note", "n"),
    ]
    one, other = (
        structural_tag_automaton(reply_tag(tools, family=family)) for tools in (TOOLS, others)
    )
    assert one.fragment.lexeme is other.fragment.lexeme is not None
