"""Structural tags, tools and Lark grammars, through the commands and the cache."""

import json
from pathlib import Path

import pytest

from fsmcache import get_or_compile
from fsmcompile import compile_tools, reply_tag
from fsmcompile.inspection import BYTE_VOCABULARY
from fsmcompile.tools import FAMILIES
from fsmruntime import ArtifactFolder, Vocabulary
from tests.workflow.files import PERSON, write_file

TOOLS = {"tools": [{"name": "ping"}, {"name": "add", "inputSchema": PERSON}]}
ADD = '<tool_call>\n{"name": "add", "arguments": {"name": "Ann", "age": 3}}\n</tool_call>'
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
CONTENT = {"type": "json_schema", "json_schema": PERSON}
TAG = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<call>", "content": CONTENT, "end": "</call>"},
}
OLDER_TAG = {
    "type": "structural_tag",
    "structures": [{"begin": "<call>", "schema": PERSON, "end": "</call>"}],
    "triggers": ["<call>"],
}
CALL = '<call>{"name": "Ann", "age": 3}</call>'


@pytest.mark.parametrize(
    ("file", "source", "flags", "text", "kind"),
    [
        ("a.json", TAG, [], CALL, "structural_tag"),
        ("a.yaml", OLDER_TAG, [], f"So: {CALL}", "structural_tag"),
        ("a.json", {"response_format": TAG}, [], CALL, "structural_tag"),
        ("a.json", TOOLS, ["--family", "qwen_3"], f"So: {ADD}", "structural_tag"),
        ("a.lark", 'start: "<call>" NUMBER\nNUMBER: /[0-3]+/', [], "<call>3", "grammar"),
    ],
)
def test_every_command_reads_the_source(run, tokenizer, file, source, flags, text, kind):
    write_file(file, source)
    run("check", file, *flags)
    run("check", file, *flags, "-t", tokenizer)
    run("build", file, *flags, "-t", tokenizer)
    run("build", file, *flags, "-t", tokenizer, "--check")
    assert json.loads(run("inspect", file, *flags, "--json").stdout)["kind"] == kind
    for target in ([file, *flags], ["artifacts/a.npz", "-t", tokenizer]):
        run("match", *target, "--", text)
        run("match", *target, "--", text.replace("3", "x"), code=1)
        for output in json.loads(run("sample", *target, "--json", "--seed", "1", "-n", "2").stdout):
            run("match", *target, "--", output)


@pytest.mark.parametrize(
    ("source", "flags", "pointer"),
    [
        (TAG, [], "/format/content/json_schema"),
        (OLDER_TAG, [], "/structures/0/schema"),
        (TOOLS, [], "/tools/1/inputSchema"),
        *(
            (TOOLS, ["--family", family], "/tools/1/inputSchema")
            for family in ("qwen_3", "kimi", "harmony", "glm_4_7")
        ),
    ],
)
@pytest.mark.parametrize("fault", ['"maxlength": 8', '"maxLength": "8"'])
def test_a_finding_is_at_the_line_in_the_users_file(run, source, flags, pointer, fault):
    text = json.dumps(source, indent=2).replace('"maxLength": 8', fault)
    result = run("check", write_file("a.json", text), *flags, "--format", "json", code=1)
    [finding] = json.loads(result.stdout)
    assert finding["pointer"].lower() == f"{pointer}/properties/name/maxlength".lower()
    assert fault in text.splitlines()[finding["line"] - 1]


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ([], ["Hi.", ADD, PING, ADD + PING, f"<think>Hm.</think>\n\n{ADD}"]),
        (["--tool-choice", "none", "--reasoning", "disabled"], ["Hi."]),
        (["--tool-choice", "required", "--reasoning", "disabled"], [ADD, PING, ADD + PING]),
        (["--tool-choice", "ping"], [PING]),
        (["--no-parallel-calls", "--reasoning", "disabled"], ["Hi.", ADD, PING]),
        (["--reasoning", "enabled"], [f"Hm.</think>\n\n{ADD}"]),
    ],
)
def test_the_flags_shape_the_reply(run, flags, allowed):
    write_file("a.json", TOOLS)
    reasoning_reply = f"Hm.</think>\n\n{ADD}"
    for text in ["Hi.", ADD, PING, ADD + PING, reasoning_reply, f"<think>{reasoning_reply}"]:
        run("match", "a.json", "--family", "qwen_3", *flags, text, code=text not in allowed)


def test_a_project_builds_what_python_compiles(run, tokenizer):
    write_file("s/tools.json", TOOLS), write_file("s/person.json", PERSON)
    settings = 'family = "llama"\nper-source = { "s/tools.json" = { tool-choice = "required" } }'
    write_file("pyproject.toml", f'[tool.lmfe-compile]\nsources = ["s"]\n{settings}')
    run("build", "-t", tokenizer)
    vocabulary, artifacts = Vocabulary.from_tokenizer(tokenizer), ArtifactFolder("artifacts")
    expected = compile_tools(TOOLS, vocabulary, family="llama", tool_choice="required")
    assert artifacts["tools"].metadata.source == expected.metadata.source
    assert artifacts["person"].metadata.source.kind == "json_schema"
    assert (
        "source changed"
        in run("build", "-t", tokenizer, "--check", "--family", "kimi", code=1).stdout
    )


def test_a_reply_needs_a_known_family(run):
    write_file("a.json", TOOLS)
    assert "name the family" in run("check", "a.json", "--tool-choice", "none", code=1).stdout
    assert "did you mean qwen_3?" in run("check", "a.json", "--family", "qwen3", code=1).stdout
    write_file("pyproject.toml", '[tool.lmfe-compile]\nfamily = "qwen3"')
    assert ", ".join(FAMILIES) in run("check", "a.json", code=2).stderr


@pytest.mark.parametrize("file", ["a.json", "a.gbnf"])
def test_the_cache_distinguishes_special_token_ids(file):
    source = Path(write_file(file, TAG if file == "a.json" else 'root ::= "<call>"'))
    for token in (257, 258):
        vocabulary = Vocabulary(
            [*BYTE_VOCABULARY, None, None], [256], special_tokens={"<call>": token}
        )
        table = get_or_compile(source, vocabulary)
        assert token in table.allowed_tokens(table.start)


def test_the_cache_reads_a_tag_by_its_shape_or_its_kind():
    tag = reply_tag(TOOLS, family="llama")
    table = get_or_compile(tag, BYTE_VOCABULARY)
    assert table.metadata.source.kind == "structural_tag"
    assert (
        get_or_compile(json.dumps(tag), BYTE_VOCABULARY, kind="structural_tag").to_bytes()
        == table.to_bytes()
    )
