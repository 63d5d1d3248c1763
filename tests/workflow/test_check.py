"""The `check` command and the project configuration."""

import dataclasses
import json
from pathlib import Path
from typing import get_args

import pytest
from typer.testing import CliRunner

from fsmcli.app import app
from fsmcli.flags import SourceFlags
from fsmcompile import Options
from fsmcompile.inputs import Delimiters, Input, Origin
from fsmcompile.inspection import BYTE_VOCABULARY, Gate
from fsmruntime import Vocabulary
from fsmruntime.metadata import NARROWING_KINDS, NarrowingKind
from tests.compiler.test_work_limit import PALINDROMES, make_conditions
from tests.workflow.files import PERSON, write_file

FAULTY = '{"properties": {\n"a": {"type": "text"},\n"b": {"minimum": "1"},\n"c": {"maxlength": 1}}}'
OPEN = {"type": "object", "properties": {"a": {"type": "null"}}}


def check_finding_kinds(run, *arguments, code=1):
    findings = json.loads(run("check", "--format", "json", *arguments, code=code).stdout)
    return [finding["kind"] for finding in findings]


def test_every_problem_of_every_file_is_reported(run):
    write_file("good.json", PERSON), write_file("bad.json", FAULTY), write_file("worse.regex", "a(")
    findings = json.loads(run("check", ".", "--format", "json", code=1).stdout)
    assert [(finding["path"], finding["line"], finding["pointer"]) for finding in findings] == [
        ("bad.json", 2, "/properties/a/type"),
        ("bad.json", 3, "/properties/b/minimum"),
        ("bad.json", 4, "/properties/c/maxlength"),
        ("worse.regex", 1, None),
    ]


@pytest.mark.parametrize(
    ("schema", "flags", "expected"),
    [
        (PERSON, [], []),
        (PERSON, ["--max-digits", "5"], ["digits"]),
        (PERSON, ["--max-length", "2"], ["size"]),
        (PERSON, ["--max-length", "2", "--allow", "size"], []),
        ({}, ["--max-depth", "3"], ["depth"]),
        ({"type": "string", "format": "date"}, [], []),
        ({"type": "string", "format": "date-time"}, [], []),
    ],
)
def test_exact_fails_where_a_value_is_lost(run, schema, flags, expected):
    write_file("a.json", schema)
    assert check_finding_kinds(run, "a.json", *flags, code=0) == []
    assert check_finding_kinds(run, "a.json", "--exact", *flags, code=len(expected)) == expected


@pytest.mark.parametrize(
    ("schema", "kind"),
    [(OPEN, "closed"), ({}, "depth"), ({"type": "string", "format": "email"}, "format")],
)
def test_a_narrowing_of_rare_values_fails_only_if_it_is_denied(run, schema, kind):
    write_file("a.json", schema)
    assert check_finding_kinds(run, "a.json", code=0) == []
    assert check_finding_kinds(run, "a.json", "--exact", code=0) == [kind]
    assert check_finding_kinds(run, "a.json", "--deny", kind) == [kind]
    write_file("pyproject.toml", f'[tool.lmfe-compile]\ndeny = ["{kind}"]')
    assert check_finding_kinds(run, "a.json") == [kind]
    assert check_finding_kinds(run, "a.json", "--allow", kind, code=0) == []


def test_a_dialect_is_reported(run):
    write_file("a.json", {"type": "string", "nullable": True})
    assert "note[dialect]" in run("check", "a.json", "--exact").stdout
    assert run("check", "a.json", "--format", "github").stdout.startswith("::notice file=a.json,")


def test_a_vocabulary_that_lacks_a_byte_is_reported():
    incomplete_vocabulary = Vocabulary(
        [token if token != b"[" else None for token in BYTE_VOCABULARY], [256]
    )
    origin = Origin("a", "a", value={})
    for exact, severity in [(False, "warning"), (True, "error")]:
        [finding] = Gate(exact, ["depth"], vocabularies=[incomplete_vocabulary]).check(origin)
        assert (finding.kind, finding.severity) == ("vocabulary", severity)


def test_every_kind_of_narrowing_is_documented():
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    assert set(get_args(NarrowingKind)) == set(NARROWING_KINDS)
    assert [kind for kind in NARROWING_KINDS if f"`{kind}`" not in page] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--allow", "closd"], "did you mean closed?"),
        (["--deny", "Depth"], "did you mean depth?"),
        (["--allow", "all"], "the kinds are ambiguous, branches,"),
        (["--allow", "size", "--deny", "size"], "both allowed and denied"),
        (["--unenforced", "uniqueitems"], "did you mean uniqueItems?"),
    ],
)
def test_a_misspelt_flag_value_is_refused(run, flags, message):
    [line] = run("check", write_file("a.json", PERSON), *flags, code=2).stderr.splitlines()
    assert message in line


def test_an_internal_error_is_not_reported_as_a_finding(monkeypatch):
    monkeypatch.delattr(Input, "build_automaton")
    result = CliRunner().invoke(app, ["check", "--regex", "a"])
    assert result.exit_code == 2
    assert "AttributeError" in result.stderr and "internal error" in result.stderr


def test_an_annotation_names_only_a_file_of_the_repository(run, monkeypatch):
    output = run("check", "--regex", "a(", "--format", "github", code=1).stdout
    assert output.startswith("::error title=lmfe-compile invalid::--regex: ")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(Path.cwd().parent))
    output = run("check", write_file("a.re", "a("), "--format", "github", code=1).stdout
    assert output.startswith("::error file=work/a.re,")


@pytest.mark.parametrize(
    "schema", [{"type": "string", "format": "colour"}, {"$defs": {"a": PERSON}}]
)
def test_what_has_no_effect_is_only_a_warning(run, schema):
    write_file("a.json", schema)
    assert "warning[ignored]" in run("check", "a.json").stdout


def test_limits(run, tokenizer):
    write_file("a.json", PERSON)
    assert check_finding_kinds(run, "a.json", "--limit-states", "5") == ["limit"]
    assert check_finding_kinds(run, "a.json", "--max-states", "5") == ["budget"]
    assert check_finding_kinds(run, "a.json", "-t", tokenizer, "--limit-bytes", "1kB") == ["limit"]
    assert (
        check_finding_kinds(run, "a.json", "-t", tokenizer, "--limit-bytes", "1MiB", code=0) == []
    )


def test_token_tables_are_checked_for_a_tokenizer(run, tokenizer):
    assert check_finding_kinds(run, "--regex", "a", "--prefix", "<eos>", code=0) == []
    assert check_finding_kinds(run, "--regex", "a", "--prefix", "<eos>", "-t", tokenizer) == [
        "bounds"
    ]
    assert (
        check_finding_kinds(run, "--regex", ".*", "--suffix", "<call>", "-t", tokenizer, code=0)
        == []
    )


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["absent.json"],
        ["a.json", "--max-depth", "99"],
        ["a.json", "--limit-bytes", "1kB"],
        ["a.json", "-t", "."],
        ["a.json", "--config", "absent.toml"],
    ],
)
def test_a_usage_error_is_one_line(run, arguments):
    write_file("a.json", PERSON)
    result = run("check", *arguments, code=2)
    assert result.stdout == "" and result.stderr.splitlines()[-1].startswith("error: ")


@pytest.mark.parametrize("format", ["text", "github"])
def test_markup_and_control_characters_in_a_schema_are_escaped(run, format):
    key = "[red]:smile:\x1b[2J\n::error::\u202e100%"
    write_file("a,b.json", {"properties": {key: {"type": "text"}}})
    output = run("check", "a,b.json", "--format", format, code=1).stdout
    assert r"[red]:smile:\x1b[2J\n::error::\u202e100%" in output
    if format == "github":
        [line] = output.splitlines()
        assert line.startswith("::error file=a%2Cb.json,line=4,col=7,") and "100%25" in line


def test_standard_input_and_models_are_sources(run):
    run("check", "-", input=json.dumps(PERSON))
    run("check", "-", "--kind", "regex", input="a(\n", code=1)
    write_file(
        "shop.py", "import dataclasses\n@dataclasses.dataclass\nclass Order:\n    count: int\n"
    )
    write_file("broken_shop.py", "1 / 0")
    run("check", "shop:Order")
    assert "Absent" in run("check", "shop:Absent", code=1).stdout
    assert "ZeroDivisionError" in run("check", "broken_shop:Order", code=1).stdout
    write_file(
        "unset_shop.py", "class NotConfigured(Exception): ...\nraise NotConfigured('no key')"
    )
    assert "NotConfigured: no key" in run("check", "unset_shop:Order", code=1).stdout


def test_a_module_cannot_end_the_check_or_write_into_its_result(run):
    write_file("chatty_shop.py", "print('Loading')\nraise SystemExit(0)")
    assert check_finding_kinds(run, "chatty_shop:Order") == ["invalid"]
    assert "name its module" in run("check", "chatty_shop.py:Order", code=2).stderr


def test_a_pattern_that_matches_no_source_is_reported(run):
    write_file("schemas/a.json", PERSON)
    patterns = 'per-source = { "schemas" = { max-depth = 1 }, "schemas/*" = { max-depth = 2 } }'
    write_file("pyproject.toml", f'[tool.lmfe-compile]\nsources = ["schemas"]\n{patterns}')
    assert run("check").stderr.count("warning: no source matches 'schemas") == 1
    assert "warning" not in run("check", "schemas/a.json").stderr


def test_every_option_is_a_flag():
    fields = {field.name for group in (Options, Delimiters) for field in dataclasses.fields(group)}
    assert fields <= {field.name for field in dataclasses.fields(SourceFlags)}


def test_flags_override_source_settings_which_override_project_settings(run, monkeypatch):
    write_file("schemas/a.json", PERSON), write_file("schemas/b.json", PERSON)
    write_file(
        "pyproject.toml",
        '[tool.lmfe-compile]\nsources = ["schemas"]\nexact = true\nmax-digits = 3\n'
        '[tool.lmfe-compile.per-source]\n"schemas/b.*" = { max_digits = 30 }',
    )
    monkeypatch.chdir("schemas")
    assert run("check", code=1).stdout.startswith("a.json:")
    run("check", "b.json")
    run("check", "--no-exact")
    assert check_finding_kinds(run, "--max-digits", "4") == ["digits", "digits"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max-whitspace = 1", "did you mean max-whitespace"),
        ('sources = "schemas"', "must be a list"),
        ("max-depth = true", "must be an integer"),
        ('cache-size = "big"', "must be a size"),
        ('allow = ["closd"]', "pyproject.toml: 'closd' is not a kind of narrowing"),
        ('unenforced = ["uniqueitems"]', "did you mean uniqueItems"),
        ("per-source = { a = 1 }", "table"),
        ("sources = [", "pyproject.toml"),
    ],
)
def test_a_bad_setting_is_named(run, setting, message):
    write_file("pyproject.toml", f"[tool.lmfe-compile]\n{setting}")
    assert message in run("check", "--regex", "a", code=2).stderr


UNION = {
    "type": "object",
    "anyOf": [
        {"properties": {key: {"type": "null"} for key in keys}} for keys in ("abc", "def", "ghi")
    ],
}


@pytest.mark.parametrize(
    ("schema", "flags", "kind"),
    [
        (OPEN, ["--extra-properties", "--max-states", "100"], "closed"),
        (make_conditions(6), ["--property-order", "any"], "sequence"),
        (UNION, ["--extra-properties", "--max-states", "600"], "branches"),
    ],
)
def test_check_and_build_warn_of_a_fallback(run, tokenizer, schema, flags, kind):
    write_file("a.json", schema)
    assert kind in check_finding_kinds(run, "a.json", *flags, code=0)
    assert kind in check_finding_kinds(run, "a.json", "--exact", *flags, code=1)
    for _ in ("built", "current"):
        assert f"warning[{kind}]" in run("build", "a.json", "-t", str(tokenizer), *flags).stderr


def test_check_fails_a_grammar_that_does_not_fit_its_depth(run):
    write_file("a.gbnf", PALINDROMES)
    result = run("check", "a.gbnf", "--max-states", "5000", code=1)
    assert "set max_depth=7" in result.stdout
    assert (
        check_finding_kinds(run, "a.gbnf", "--max-states", "5000", "--max-depth", "7", code=0) == []
    )


def test_a_schema_over_the_state_limit_is_a_budget_finding(run):
    write_file("a.json", UNION)
    assert check_finding_kinds(run, "a.json", "--max-states", "20") == ["budget"]
