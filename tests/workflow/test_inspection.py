"""`inspect`, `match`, `sample` and `generate`."""

import json
import re
import shutil

import jsonschema
import pytest

from fsmcompile import Vocabulary
from fsmcompile.inputs import Delimiters, Kind, Origin
from fsmcompile.inspection import Subject, match
from tests.support.real_tokenizers import HUB_NAMES
from tests.workflow.files import PERSON, save_tokenizer, write_file

ANN = '{"name": "Ann", "age": 7}'
CHAIN = {"type": "object", "properties": {"next": {"$ref": "#"}}}
OPEN = {"type": "object", "properties": {"a": {"multipleOf": 0.01}}}


@pytest.fixture
def artifact(run, tokenizer):
    run("build", write_file("person.json", PERSON), "-t", tokenizer)
    return "artifacts/person.npz"


@pytest.mark.parametrize(
    ("schema", "text", "offset", "bound", "violation"),
    [
        (PERSON, '{"name": "Annabellé K"}', 18, None, "at #/name"),
        (PERSON, '{"name": "é", "age": "7"}', 21, None, "at #/age"),
        (PERSON, '{"name": "Ann"', 14, None, "not JSON"),
        (PERSON, '{"age": 7, "name": "Ann"}', 2, "property_order", None),
        (PERSON, "{\n" + " " * 70 + ANN[1:], 65, "max_whitespace", None),
        (PERSON, "{  " + ANN[1:], 2, "whitespace", None),
        (PERSON, ANN.replace("7", "7" * 40), 55, "max_digits", None),
        (OPEN, '{"a": 19.99, "b": 1}', 11, "extra_properties", None),
        ({"type": "array"}, "[" * 20 + "]" * 20, 17, "max_depth", None),
        (CHAIN, '{"next": ' * 20 + "{}" + "}" * 20, 145, "max_depth", None),
        (PERSON, ANN + " ", 25, None, None),
        (OPEN, '{"a": NaN}', 6, None, "JSON has no NaN"),
        (OPEN, '{"a": 1e999}', 7, None, None),
        ({"multipleOf": 0.5}, "9" * 400, 32, "max_digits", None),
    ],
)
def test_match_distinguishes_the_schema_from_a_bound(run, schema, text, offset, bound, violation):
    mismatch = json.loads(run("match", write_file("a.json", schema), text, "--json", code=1).stdout)
    assert (mismatch["offset"], mismatch["bound"]) == (offset, bound)
    assert violation in mismatch["violation"] if violation else mismatch["violation"] is None


def test_match_shows_the_position_and_what_was_expected(run):
    assert run("match", "--regex", "[a-f]+[0-2]?", "ab\x1b", code=1).stdout.splitlines() == [
        r"no match: '\x1b' is refused at line 1, column 3",
        r"  ab\x1b",
        "    ^",
        "expected: 0 1 2 a-f or the end",
        "cause:    the source; the text does not match the regex",
    ]


def test_match_reads_artifacts_files_and_standard_input(run, artifact, tokenizer):
    run("match", artifact, ANN)
    run("match", artifact, "-t", tokenizer, input=f"{ANN}\n")
    run("match", "person.json", "--file", write_file("ann.txt", f"{ANN}\r\n".encode("utf-16")))
    run("match", artifact, ANN, "--max-depth", "1", code=2)
    run("match", write_file("damaged.npz", "PK"), ANN, code=2)
    assert "bad.json:2" in run("match", write_file("bad.json", {"type": 1}), ANN, code=2).stderr


def test_match_keeps_the_line_ends_within_a_text(run):
    run("match", "--regex", r"a\r\nb", input=b"a\r\nb\r\n")
    run("match", "--regex", r"a\nb", input=b"a\r\nb", code=1)
    assert "absent.txt" in run("match", "--regex", "a", "-f", "absent.txt", code=2).stderr


@pytest.mark.parametrize(
    ("text", "part"), [("(1)", "delimiter ':'"), (":1)", "prefix '('"), (":(1", "suffix ')'")]
)
def test_match_names_the_part_of_a_wrapper_that_is_missing(run, text, part):
    delimiters = "--free-until", ":", "--prefix", "(", "--suffix", ")"
    result = run("match", write_file("a.json", {"const": 1}), text, *delimiters, code=1)
    assert f"the text lacks the {part}" in result.stdout


@pytest.mark.parametrize(("text", "bound"), [("<s>ab", "tokenizer"), ("<s>ac", None)])
def test_match_distinguishes_the_source_from_the_tokenizer(text, bound):
    vocabulary = Vocabulary([b"a", None, None], [1], special_tokens={"<s>": 2})
    source = Origin("a", "a", Kind.REGEX, "[ab]+", delimiters=Delimiters(prefix="<s>")).read()
    mismatch = match(Subject.of_source(source, vocabulary), text)
    assert (mismatch.offset, mismatch.bound, mismatch.violation is None) == (4, bound, bool(bound))


def test_an_artifact_is_never_mistaken_for_part_of_its_source(run, tokenizer):
    write_file("b.json", {"const": 1})
    run("build", write_file("a.json", {"$ref": "b.json"}), "-t", tokenizer)
    assert "tokenizer" in run("match", "artifacts/a.npz", "1", code=2).stderr
    run("match", "artifacts/a.npz", "1", "-t", tokenizer)


def test_tools_free_text_and_special_tokens_compose(run, tokenizer):
    write_file("tools.json", [{"name": "add", "parameters": PERSON}])
    delimiters = [
        "--free-until",
        "</think>",
        "--prefix",
        "<call>",
        "--suffix",
        "!",
        "-t",
        tokenizer,
    ]
    run("build", "tools.json", *delimiters)
    call = f'<call>{{"name": "add", "arguments": {ANN}}}!'
    target = "artifacts/tools.npz", "-t", tokenizer
    run("match", *target, f"Hm.</think>{call}")
    assert "expected: <call>" in run("match", *target, "Hm.</think>{", code=1).stdout
    wrong = call.replace("7", "true")
    assert "at #/arguments/age" in run("match", *target, f"</think>{wrong}", code=1).stdout
    [text] = json.loads(run("sample", *target, "-n", "1", "--json").stdout)
    assert re.fullmatch(r"(?s).*</think><call>\s*\{.*\}!", text)


def test_samples_are_valid_varied_and_seeded(run, artifact, tokenizer):
    for target in (["person.json"], [artifact], [artifact, "-t", tokenizer]):
        arguments = "sample", *target, "-n", "20", "--seed", "1", "--json"
        texts = json.loads(run(*arguments).stdout)
        assert len(set(texts)) == 20 and texts == json.loads(run(*arguments).stdout)
        for text in texts:
            jsonschema.validate(json.loads(text), PERSON)


def test_inspect_takes_a_directory_and_a_suffix_in_any_case(run, artifact):
    statistics = json.loads(run("inspect", artifact, "--json").stdout)
    assert json.loads(run("inspect", "artifacts", "--json").stdout) == {"person": statistics}
    assert "== person" in run("inspect", "artifacts").stdout
    assert json.loads(run("inspect", shutil.copy(artifact, "X.NPZ"), "--json").stdout) == statistics

    write_file("s/a.re", "a"), write_file("s/b.re", "bb")
    reports = json.loads(run("inspect", "s", "--json").stdout)
    assert {name: report["min_bytes"] for name, report in reports.items()} == {
        "s/a.re": 1,
        "s/b.re": 2,
    }
    assert "one source, not 2" in run("sample", "s", code=2).stderr


def test_a_misspelt_keyword_is_reported_once(run):
    result = run("sample", write_file("a.json", {"type": "string", "maxlength": 1}))
    assert result.stderr.count("maxLength") == 1


def test_a_token_id_needs_a_tokenizer(run, tokenizer):
    """With the byte vocabulary that replaces a tokenizer, token 1 would be misread as byte 1."""
    tag = {"type": "structural_tag", "format": {"type": "token", "token": 1}}
    for source in (
        write_file("tag.json", tag),
        write_file("far.gbnf", 'root ::= "(" root ")" | <[1000]>'),
    ):
        for command in ["sample", source], ["match", source, "\1"], ["inspect", source]:
            assert "give the tokenizer" in run(*command, code=2).stderr
    text = Vocabulary.from_tokenizer(tokenizer)[1].decode()
    assert json.loads(run("sample", "tag.json", "-n1", "--json", "-t", tokenizer).stdout) == [text]


def test_arguments_that_an_ascii_locale_cannot_decode_are_utf8(run):
    def decode_as_ascii(text):
        return text.encode().decode("ascii", "surrogateescape")

    run("match", write_file("one.regex", "."), decode_as_ascii("é"))
    run(
        "match",
        "--regex",
        decode_as_ascii("é{2}"),
        "--prefix",
        decode_as_ascii("«"),
        decode_as_ascii("«éé"),
    )
    run("match", "--regex", decode_as_ascii("é{2}"), decode_as_ascii("é"), code=1)


def test_inspect(run, artifact):
    statistics = json.loads(run("inspect", artifact, "--json").stdout)
    assert statistics["tokenizer"] == "tiny" and statistics["source"]["costs"][0][0] == ""
    assert "#/properties/name" in run("inspect", artifact).stdout
    assert json.loads(run("inspect", "--regex", "é|abc", "--json").stdout)["min_bytes"] == 2
    other = save_tokenizer("other", [("c", "d")])
    assert "built for tiny" in run("inspect", artifact, "-t", other, code=2).stderr


def test_a_dot_graph_escapes_the_sources_text(run):
    graph = run("inspect", "--regex", r'"\\&\n', "--dot").stdout
    assert re.findall(r"label=(.*)\]", graph) == [r'"\""', r'"\\"', '"&amp;"', r'"\\n"']
    assert "too many" in run("inspect", "--regex", "a{400}", "--dot", code=2).stderr


def test_generate_prints_the_output_and_traces_overrides(run, artifact):
    arguments = "--model", HUB_NAMES["smollm2"], "--prompt", "Say hello."
    result = run("generate", "--regex", "[0-9]{3}", "--trace", *arguments)
    assert re.fullmatch(r"[0-9]{3}\n", result.stdout)
    assert re.search(r"overrode [1-4] of 4", result.stderr)
    assert "built for tiny" in run("generate", artifact, *arguments, code=2).stderr
    run("generate", "--regex", "a", *arguments, "--prompt", "\udcff", code=2)
    run("generate", "--regex", "a", *arguments, "--temperature", "1e-45", code=2)


def test_generate_fails_at_the_token_limit_unless_it_may_close_the_output(run):
    arguments = "--model", HUB_NAMES["smollm2"], "--prompt", "Say hello.", "--max-tokens", "3"
    arguments += "--regex", "[a-zA-Z ]{6,}[0-9]"
    assert "--on-token-limit" in run("generate", *arguments, code=1).stderr
    result = run("generate", *arguments, "--on-token-limit", "complete")
    assert re.fullmatch(r"[a-zA-Z ]{6,}[0-9]\n", result.stdout) and "closed" in result.stderr
