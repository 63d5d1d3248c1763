"""Published forms of sources: API envelopes, OpenAPI documents, subtrees of files and modules."""

import json
from pathlib import Path

import pytest

from fsmcache import get_or_compile
from fsmcompile import CompileError, compile_json_schema
from fsmcompile.inputs import find_origins
from fsmcompile.inspection import BYTE_VOCABULARY, Gate
from fsmruntime import ArtifactFolder
from tests.support.walks import accepts_bytes
from tests.workflow.files import PERSON, write_file

API = """\
openapi: 3.0.3
info: {title: Pets, version: "1"}
paths:
  /pets/{id}:
    get:
      responses:
        "200":
          schema: {type: array, items: {$ref: "#/components/schemas/Tag"}}
components:
  schemas:
    Pet:
      oneOf: [{$ref: "#/components/schemas/Cat"}, {$ref: "#/components/schemas/Dog"}]
      discriminator: {propertyName: kind}
    Cat:
      type: object
      properties:
        kind: {type: string}
        tag: {$ref: "#/components/schemas/Tag"}
        friend: {$ref: "#/components/schemas/Pet"}
    Dog: {type: object, properties: {kind: {type: string}}}
    Tag:
      type: string
      nullable: true
      maxLength: 2
    Anything: {description: Any value.}
"""
DRAFT = "http://json-schema.org/draft-0{}/schema#".format


def match_values(source, *values):
    [origin] = find_origins(source)
    table = origin.read().compile_table(BYTE_VOCABULARY)
    return [accepts_bytes(table, json.dumps(value)) for value in values]


def find_error_positions(source):
    return [finding.position for origin in find_origins(source) for finding in Gate().check(origin)]


CHAT = {"type": "json_schema", "json_schema": {"name": "p", "strict": True, "schema": PERSON}}
FLAT = {"type": "json_schema", "name": "p", "schema": PERSON}


@pytest.mark.parametrize(
    "envelope",
    [
        CHAT,
        CHAT["json_schema"],
        FLAT,
        {"response_format": CHAT},
        {"text": {"format": FLAT}},
        {"output_config": {"format": {"type": "json_schema", "schema": PERSON}}},
    ],
)
def test_an_envelope_compiles_to_its_schema(envelope):
    expected = compile_json_schema(PERSON, BYTE_VOCABULARY).to_bytes()
    assert compile_json_schema(envelope, BYTE_VOCABULARY).to_bytes() == expected
    assert (
        get_or_compile(Path(write_file("a.json", envelope)), BYTE_VOCABULARY).to_bytes() == expected
    )

    text = json.dumps(envelope, indent=2).replace("maxLength", "maxlength")
    [position] = find_error_positions(write_file("a.json", text))
    assert "maxlength" in text.splitlines()[position.line - 1]
    assert position.pointer.endswith("/schema/properties/name/maxlength")


def test_json_mode_is_any_object():
    assert match_values(write_file("a.json", {"type": "json_object"}), {"a": [1]}, 1) == [
        True,
        False,
    ]


def test_a_component_refers_to_other_parts_of_its_document():
    pet = write_file("api.yaml", API) + "#/components/schemas/Pet"
    cat = {"kind": "Cat", "tag": None, "friend": {"kind": "Dog"}}
    assert match_values(pet, cat, cat | {"tag": "abc"}, {"kind": "Cow"}) == [True, False, False]
    response = "api.yaml#/paths/~1pets~1%7Bid%7D/get/responses/200/schema"
    assert match_values(response, ["ab"], ["abc"]) == [True, False]
    assert accepts_bytes(get_or_compile(Path(pet), BYTE_VOCABULARY), json.dumps(cat))


def test_an_openapi_document_expands_to_its_components(run, tokenizer):
    def run_build(*flags, code=0):
        result = run("build", "specs", "-t", tokenizer, "--format", "json", *flags, code=code)
        return {outcome["name"]: outcome["status"] for outcome in json.loads(result.stdout)}

    write_file("specs/api.yaml", API)
    assert run_build().keys() == {"Pet", "Cat", "Dog", "Tag", "Anything"}
    run("match", "artifacts/Cat.npz", '{"tag": "ab"}')
    run("match", "artifacts/Cat.npz", '{"tag": "abc"}', code=1)
    write_file("specs/api.yaml", API.replace("maxLength: 2", "maxLength: 3"))
    assert {name for name, status in run_build().items() if status == "built"} == {
        "Pet",
        "Cat",
        "Tag",
    }
    write_file("specs/api.yaml", API + "  - [")
    assert run_build("--prune", code=1) == {"api": "failed"}
    assert len(ArtifactFolder("artifacts")) == 5


def test_a_components_problem_is_reported_once_at_its_line(run):
    write_file("api.yaml", API.replace("maxLength: 2", "maxLength: two"))
    findings = json.loads(run("check", "api.yaml", "--format", "json", code=1).stdout)
    [finding] = [finding for finding in findings if finding["severity"] == "error"]
    assert (finding["line"], finding["pointer"]) == (24, "/components/schemas/Tag/maxLength")
    with pytest.raises(CompileError) as caught:
        get_or_compile(Path("api.yaml#/components/schemas/Pet"), BYTE_VOCABULARY)
    assert caught.value.pointer == finding["pointer"]
    assert (
        "$defs"
        not in run("inspect", write_file("api.yaml", API) + "#/components/schemas/Pet").stdout
    )


@pytest.mark.parametrize(
    "root",
    [
        {},
        {"$schema": DRAFT(4), "id": "https://example.com/s/a.json"},
        {"$schema": DRAFT(7)},
        {"$id": "https://example.com/s/a.json"},
    ],
)
def test_a_part_of_a_schema_keeps_the_meaning_of_its_references(root):
    write_file("s/_other.json", {"enum": [7]})
    part = {"anyOf": [{"$ref": "#"}, {"$ref": "#/definitions/b"}, {"$ref": "_other.json"}]}
    definitions = {"a": part, "b": {"type": "null"}, "c": {"$ref": "_other.json"}}
    write_file("s/a.json", root | {"type": "boolean", "definitions": definitions})
    assert match_values("s/a.json#/definitions/a", True, None, 7, 8) == [True, True, True, False]
    assert match_values("s/a.json#/definitions/c", True, 7) == [False, True]
    assert [origin.name for origin in find_origins("s/a.json#/definitions/*")] == ["a", "b", "c"]


def test_another_file_may_refer_back_to_the_document():
    write_file(
        "parts/tags.json",
        {"type": "array", "items": {"$ref": "../api.yaml#/components/schemas/Tag"}},
    )
    write_file("api.yaml", API + "    Tags: {$ref: parts/tags.json}")
    assert match_values("api.yaml#/components/schemas/Tags", ["ab"], ["abc"]) == [True, False]
    assert match_values("api.yaml#/paths/~1pets~1{id}/get/responses/200", ["ab"], [1]) == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("make_document", "pointer"),
    [
        (lambda schema: {"type": "json_schema", "schema": schema}, ""),
        (lambda schema: {"type": "json_schema", "schema": schema}, "#/schema"),
        (lambda schema: {"type": "function", "name": "f", "parameters": schema}, "#/parameters"),
    ],
)
def test_a_schema_in_an_envelope_or_a_tool_is_its_own_root(make_document, pointer):
    schema = {"anyOf": [{"$ref": "#a"}, {"type": "array", "items": {"$ref": "#"}}]}
    write_file("a.json", make_document(schema | {"$defs": {"a": {"$anchor": "a", "type": "null"}}}))
    assert match_values(f"a.json{pointer}", [None], [1]) == [True, False]


def test_a_part_is_read_in_its_documents_draft():
    part = {"type": "integer", "const": 1}
    write_file("a.json", {"$schema": DRAFT(4), "definitions": {"a": part}})
    assert match_values("a.json#/definitions/a", 2) == [True]


def test_a_schema_within_other_data_is_its_own_root(run):
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}}}
    write_file("a.json", {"steps": [{"output": schema, "name": "[a-c]"}]})
    assert match_values("a.json#/steps/0/output", None, 1) == [True, False]
    run("match", "a.json#/steps/0/name", "b", "--kind", "regex")


@pytest.mark.parametrize(
    ("pointer", "message"),
    [
        ("/components/schemas/Pets", "did you mean Pet?"),
        ("components", "write #/components"),
        ("/info", "is not a schema"),
        ("/info/title", "is not a schema"),
    ],
)
def test_a_bad_pointer_is_a_finding(run, pointer, message):
    assert message in run("check", f"{write_file('api.yaml', API)}#{pointer}", code=1).stdout


def test_the_project_may_list_parts_and_configure_them(run, monkeypatch):
    write_file("specs/api.yaml", API), write_file("src/empty", "")
    write_file(
        "pyproject.toml",
        '[tool.lmfe-compile]\nsources = ["specs/api.yaml#/components/schemas/*"]\n'
        'per-source = { "specs/api.yaml" = { prefix = ">" }, "*/Tag" = { suffix = "<" } }',
    )
    monkeypatch.chdir("src")
    assert "Checked 5 sources" in run("check").stderr
    run("match", "../specs/api.yaml#/components/schemas/Tag", ">null<")


@pytest.mark.parametrize(
    "data",
    [
        {"name": "app", "version": "1.0.0", "dependencies": {}},
        {"name": "app", "type": "module"},
        {"$schema": "https://json.schemastore.org/tsconfig", "compilerOptions": {}},
        {"title": "Notes", "description": "Some."},
        {"items": [{"id": 1, "required": True}]},
        {"Type": "cat", "Name": "Tom"},
        {"name": "lint", "pattern": "x", "minimum": 1},
        {"format": "csv"},
        {"definitions": {"word": "its meaning"}},
        {"openapi": "3.1.0", "info": {}, "paths": {}},
        {"model": "m", "messages": [], "response_format": CHAT},
        {"tools": [{"name": "a"}], "tool_choice": "none"},
        [{"id": 1}],
        3,
    ],
    ids=str,
)
def test_what_is_not_a_schema_is_never_built(run, tokenizer, data):
    run("build", write_file("a.json", data), "-t", tokenizer, code=1)
    assert not Path("artifacts/a.npz").exists()


@pytest.mark.parametrize(
    "schema",
    [{}, True, {"$schema": DRAFT(7)}, {"format": "date"}, {"items": {"minimum": 1}, "title": "A"}],
)
def test_a_minimal_schema_is_recognized(run, schema):
    assert run("check", write_file("a.json", schema)).stdout == ""


def test_a_request_is_refused_with_the_pointer_to_its_schema(run):
    write_file("a.json", {"model": "m", "messages": [], "response_format": CHAT})
    assert "#/response_format\n" in run("check", "a.json", code=1).stdout
    run("match", "a.json#/response_format", '{"name": "Ann", "age": 3}')


MODELS = """\
import dataclasses
from typing_extensions import TypedDict
from pydantic import BaseModel
class Order(BaseModel):
    count: int
class _Base(BaseModel): ...
@dataclasses.dataclass
class Item:
    name: str
class Row(TypedDict):
    cell: bool
class Service: ...
TOOLS = [Order, Item]
"""


def test_a_module_expands_to_its_models(run, tokenizer):
    write_file("all_models.py", MODELS)
    run("build", "all_models:*", "-t", tokenizer)
    assert sorted(ArtifactFolder("artifacts")) == ["Item", "Order", "Row"]
    run("match", "all_models:TOOLS", '{"name": "Order", "arguments": {"count": 1}}')
    write_file("some_models.py", "from all_models import Item, Order\n__all__ = ['Order']")
    assert "Checked 1 source" in run("check", "some_models:*").stderr
    write_file("no_models.py", "from all_models import Item")
    assert "defines no" in run("check", "no_models:*", code=2).stderr
    assert "all_models:*" in run("check", "all_models", code=2).stderr
