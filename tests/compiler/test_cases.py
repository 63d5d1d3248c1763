"""Bugs that users reported in other engines, and inputs that are large or must be rejected.

The cases are model-labelled, and each label was checked with jsonschema, `re` or a peer.
"""

import json
import lzma
import re
from pathlib import Path

import pytest

from fsmcompile import CompileError, compile_grammar, compile_json_schema, compile_regex
from tests.oracles.validator import list_validation_errors
from tests.support.walks import accepts_tokens, sample_texts

CASE_DIRECTORY = Path(__file__).parents[1] / "cases"
LINES = (
    (CASE_DIRECTORY / "reported.jsonl").read_bytes()
    + (CASE_DIRECTORY / "answers.jsonl").read_bytes()
    + (CASE_DIRECTORY / "repeated_keys.jsonl").read_bytes()
    + lzma.decompress((CASE_DIRECTORY / "heavy.jsonl.xz").read_bytes())
)
CASES = {case["id"]: case for case in map(json.loads, LINES.splitlines())}
EXPECTED_ERRORS = {
    "exponential-dfa": "states.*max_states",
    "backreference": "column 10.*backreference",
    "ref-cycle-no-base": "recursion.*no base case",
    "remote-ref": "nothing is fetched",
    "deep-schema-10000": "nested more than 256",
}


def substitute_special_tokens(text):
    """Replace the special token placeholders in `text` by Llama 3's reserved tokens."""
    return re.sub(r"<\|special_(\d)\|>", r"<|reserved_special_token_\1|>", text)


def compile_case(case, vocabulary):
    if "grammar" in case:
        return compile_grammar(substitute_special_tokens(case["grammar"]), vocabulary)
    if "regex" in case:
        return compile_regex(case["regex"], vocabulary)
    return compile_json_schema(case["schema"], vocabulary)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].get("expect") != "refuse"])
def test_case(name, vocabulary_named, tokenizer_named):
    case, vocabulary, tokenizer = CASES[name], vocabulary_named("llama3"), tokenizer_named("llama3")
    table = compile_case(case, vocabulary)
    for text in case["accept"] + case["reject"]:
        tokens = tokenizer.encode(substitute_special_tokens(text), add_special_tokens=False)
        assert accepts_tokens(table, tokens) == (text in case["accept"]), text
    for text in sample_texts(table, vocabulary, 3, slack=15):
        if "regex" in case:
            assert re.fullmatch(case["regex"], text, re.ASCII)
        elif "schema" in case and case.get("kind") != "schema dialect":
            # jsonschema does not support the vendor dialects.
            assert list_validation_errors(case["schema"], text) == []


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].get("expect") == "refuse"])
def test_refusal(name, byte_vocabulary):
    with pytest.raises(CompileError, match=EXPECTED_ERRORS[name]):
        compile_case(CASES[name], byte_vocabulary)


@pytest.mark.parametrize("indent", [2, 4, "\t"])
def test_an_indented_top_level_array_of_one_tool_call(indent, vocabulary_named, tokenizer_named):
    scalar = {"anyOf": [{"type": name} for name in ("string", "number", "boolean")]}
    call = {
        "type": "object",
        "properties": {
            "tool_name": {"type": "string"},
            "parameters": {"type": "object", "additionalProperties": scalar},
        },
        "additionalProperties": {},
    }
    schema = {"type": "array", "items": call, "minItems": 1, "maxItems": 1}
    table = compile_json_schema(schema, vocabulary_named("llama3"))
    calls = [
        {"tool_name": "add", "parameters": {"a": 1.5, "b": "x", "exact": True}},
        {"tool_name": "now", "parameters": {}, "note": {"by": [{"id": 1}]}},
        {"tool_name": "add", "parameters": {"a": None}},
    ]
    texts = [
        json.dumps(value, indent=indent)
        for value in ([calls[0]], [calls[1]], [calls[2]], calls[:2])
    ]
    tokens = tokenizer_named("llama3")(texts, add_special_tokens=False).input_ids
    assert [accepts_tokens(table, token_ids) for token_ids in tokens] == [True, True, False, False]
