"""A file's encoding does not affect its artifact, and an error in a file reports its line."""

import errno
import json
import os
from pathlib import Path

import pytest

from fsmcompile import CompileError
from fsmcompile.inputs import Origin, find_origins
from fsmcompile.inspection import BYTE_VOCABULARY, Gate
from tests.support.walks import accepts_bytes
from tests.workflow.files import PERSON, write_file

CLEAN = {
    "a.json": '{\n  "enum": ["café", 1]\n}',
    "a.yaml": "enum:\n  - café\n  - 1",
    "a.regex": r"café \d+",
    "a.gbnf": 'root ::= "café" digit\ndigit ::= [0-9]',
    "a.lark": 'start: "café" DIGIT // one\n  | "thé"\n%import common.DIGIT',
}
ENCODERS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "powershell": lambda text: f"\ufeff{text}\n".replace("\n", "\r\n").encode("utf-16-le"),
    "blank lines": lambda text: f"{text}\n  \n\n".encode(),
}


def compile_file(path):
    return Origin.of_file(Path(path)).read().compile_table(BYTE_VOCABULARY)


def check_file(path, text=None):
    origin = Origin.of_file(Path(path if text is None else write_file(path, text)))
    return Gate().check(origin)


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ENCODERS)
def test_encoding_and_line_endings_do_not_affect_the_artifact(name, encoding):
    saved = write_file(f"saved/{name}", ENCODERS[encoding](CLEAN[name]))
    assert compile_file(saved).to_bytes() == compile_file(write_file(name, CLEAN[name])).to_bytes()


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("a.json", '{\n  // a note\n  "type": "string"\n}', 2, "no comments"),
        ("a.json", '{\n  "type": "string" /* a note */\n}', 2, "no comments"),
        ("a.json", '{\n  "type": "string",\n\n}', 2, "trailing comma"),
        ("a.json", '{\n  "enum": [1,\n 2,]}', 3, "trailing comma"),
        ("a.json", "{\n  'type': 'string'\n}", 2, "quotes"),
        ("a.json", '{"items": [{},\n{"type": "null",\n"\\u0074ype": "null"}]}', 3, "on line 2"),
        ("a.json", '{\n"maximum":\nNaN}', 2, "not a finite number"),
        ("a.json", '{\n"maximum": ' + "9" * 5000 + "}", 2, "too many digits"),
        ("a.json", '{"type": "string",\n"maxlength": 3}', 2, "did you mean maxLength"),
        ("a.json", '{"properties": {"a/b~":\n{"type":\n"text"}}}', 2, "type must be"),
        ("a.json", '{\n"const": "café"}'.encode("cp1252"), 2, "not UTF-8"),
        ("a.json", "", 1, "not JSON"),
        ("a.yaml", "type: string\ntype: number", 2, "on line 1"),
        ("a.yaml", "type: string\nmaxlength: 3", 2, "did you mean maxLength"),
        ("a.yaml", "properties:\n\ta: {}", 2, "not YAML"),
        ("a.yaml", "type: string\n---\ntype: number", 2, "single document"),
        ("a.yaml", "\nconst: !!python/name:os.sep x", 2, "no meaning in JSON"),
        ("a.yaml", "\nitems: &self\n  items: *self", 2, "use $ref"),
        ("a.yaml", "\nmaximum: .inf", 2, "not a finite number"),
        ("a.yaml", "\nmaximum: 0x" + "f" * 5000, 2, "too many digits"),
        ("a.yaml", "\nmaximum: " + "0" * 5000, 2, "too many digits"),
        ("a.yaml", '\nconst: "\\U00110000"', 2, "names no character"),
        ("a.yaml", '\nconst: "\\UFFFFFFFF"', 2, "names no character"),
        ("a.yaml", "\nconst: \x01", 2, "not YAML"),
        ("a.yaml", "# nothing", 1, "no schema"),
        ("a.regex", "(?x) a\n b{2,1}", 2, ""),
        ("a.regex", "a+ \n", 1, "ends in whitespace"),
        ("a.regex", "a+\nb+\n", 2, "more than one line"),
        ("a.regex", "\n", 1, "no regex"),
        ("a.gbnf", 'root ::= a\na ::= "x', 2, ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_reports_its_line(name, text, line, message):
    [finding] = check_file(name, text)
    assert (finding.position.path, finding.position.line) == (name, line)
    assert message in f"{finding.cause} {finding.remedy}"


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_deep_nesting_is_refused(name):
    [finding] = check_file(name, '{"items":' * 3000 + "{}" + "}" * 3000)
    assert "deep" in finding.cause


def test_alias_expansion_is_limited():
    levels = [
        f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)
    ]
    [finding] = check_file("a.yaml", "\n".join(["a0: &a0 x", *levels]))
    assert "expands" in finding.cause


def test_yaml_has_the_scalars_of_json():
    text = (
        "base: &b {x: 1, y: 2}\nenum: [no, on, 1e3, 010, 2024-01-01, '1', ~, {<<: *b, y: 3, 4: 5}]"
    )
    value = Origin.of_file(Path(write_file("a.yml", text))).read().content.value["enum"]
    expected = ["no", "on", 1000.0, 10, "2024-01-01", "1", None, {"x": 1, "y": 3, "4": 5}]
    assert json.dumps(value) == json.dumps(expected)


@pytest.mark.parametrize(
    "identity", [{}, {"$id": "https://example.com/v1/a.json"}, {"$id": "urn:a"}]
)
def test_references_lead_to_neighbouring_files(identity):
    write_file("schemas/a.json", identity | {"$ref": "parts/b c.yaml#/$defs/b"})
    write_file("schemas/parts/b c.yaml", "$defs:\n  b: {$ref: '../c.json'}")
    write_file("schemas/c.json", {"const": 7})
    assert accepts_bytes(compile_file("schemas/a.json"), "7")


def test_a_reference_is_relative_to_the_nearest_identifier():
    write_file("a.json", {"allOf": [{"$id": "parts/inner.json", "$ref": "b.json"}]})
    write_file("parts/b.json", {"const": 7}), write_file("b.json", {"const": 8})
    assert accepts_bytes(compile_file("a.json"), "7")


def test_a_problem_in_a_referenced_file_is_reported_in_that_file():
    write_file("b.json", '{"$defs": {"b": {"$ref": "#/$defs/c"},\n"c": {\n"maxlength": 3}}}')
    [finding] = check_file("a.json", {"$ref": "b.json#/$defs/b"})
    assert finding.position == ("b.json", 3, 1, "/$defs/c/maxlength")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.json", "there is no file absent.json"),
        ("broken.json", "broken.json, line 2"),
        ("urn:example:b", "nothing is fetched"),
    ],
)
def test_an_unusable_reference_is_explained(reference, message):
    write_file("broken.json", "{\n,}")
    [finding] = check_file("a.json", {"$ref": reference})
    assert finding.position.line == 2 and message in finding.cause


def test_a_problem_of_a_tool_is_reported_at_its_list_entry():
    parameters = {"properties": {"city": {"maxlength": 3}}}
    tools = [
        {"name": "a"},
        {"type": "function", "function": {"name": "b", "parameters": parameters}},
    ]
    [finding] = check_file("tools.json", tools)
    assert finding.position.pointer == "/1/function/parameters/properties/city/maxlength"
    assert "maxlength" in Path("tools.json").read_text().splitlines()[finding.position.line - 1]


def test_every_faulty_tool_is_reported():
    findings = check_file("tools.json", [{"name": "a"}, {"name": "a"}, {"title": "b"}])
    assert [finding.position.pointer for finding in findings] == ["/1/name", "/2"]


def test_a_directory_that_cannot_be_listed_is_an_error(monkeypatch):
    write_file("schemas/a.json", PERSON), write_file("schemas/locked/b.json", PERSON)

    def scan_directory(path, scandir=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    with pytest.raises(CompileError, match="locked: Permission denied"):
        find_origins("schemas")


def test_a_directory_yields_its_sources_in_order():
    for name in ["b.json", "deep/a.YAML", "_shared.json", ".hidden/c.json", "notes.txt"]:
        write_file(f"schemas/{name}", PERSON)
    assert [origin.name for origin in find_origins("schemas")] == ["b", "a"]


@pytest.mark.parametrize("source", ["absent.json", "notes.txt", "empty"])
def test_what_names_no_source_is_refused(source):
    write_file("notes.txt", "")
    Path("empty").mkdir()
    with pytest.raises(CompileError, match=source):
        find_origins(source)
