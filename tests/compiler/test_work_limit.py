"""One work limit covers every stage of a compile, and `max_depth` is reached or is an error."""

import json
import pickle
import re

import pytest

from fsmcompile import (
    BudgetError,
    Options,
    compile_choice,
    compile_grammar,
    compile_json_schema,
    compile_regex,
    compile_structural_tag,
    compile_tools,
    grammar_automaton,
    regex_automaton,
    schema_automaton,
    work,
    wrap,
)
from fsmcompile.automaton import BYTE_VOCABULARY
from fsmcompile.work import (
    WorkLimitError,
    WorkMeter,
    cache_with_work,
    charge_work,
    limit_attempt,
    use_meter,
)
from tests.support.walks import accepts_bytes

PALINDROMES = 'root ::= "a" root "a" | "b" root "b" | "c" root "c" | ""'
WORDS = [f"{number * 7919 % 100_003:x}" for number in range(20_000)]


@pytest.fixture
def low_limit(monkeypatch):
    """A limit of 200,000,000 units at the default max_states, so that compiles fail early."""
    monkeypatch.setattr(work, "_WORK_PER_STATE", 50)


def make_conditions(count):
    """Return a schema of `count` independent if/then rules, with all flags declared first."""
    flags, details = ([f"{name}{index}" for index in range(count)] for name in ("flag", "detail"))
    return {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in flags + details},
        "required": flags,
        "allOf": [
            {"if": {"properties": {flag: {"const": True}}}, "then": {"required": [detail]}}
            for flag, detail in zip(flags, details, strict=True)
        ],
    }


def make_tag(*elements):
    return {"type": "structural_tag", "format": {"type": "sequence", "elements": list(elements)}}


def measure_work(compile_source):
    with use_meter(meter := WorkMeter("", Options().max_states)):
        compile_source()
    return meter.used


def get_suggested_depth(compile_with_depth):
    with pytest.raises(BudgetError, match="at max_depth=16") as caught:
        compile_with_depth(None)
    return int(re.search(r"set max_depth=(\d+)", caught.value.remedy)[1])


def compile_many_tools(words, vocabulary):
    schemas = {word: {"type": "object", "properties": {word: {"const": word}}} for word in words}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    return compile_tools(tools, vocabulary, family="qwen_3_coder")


@pytest.mark.parametrize(
    ("compile_source", "source", "name", "remedy"),
    [
        (compile_json_schema, make_conditions(30), "schema", "fewer conditions"),
        (compile_json_schema, {"enum": [[word] for word in WORDS]}, "schema", "listed values"),
        (compile_regex, "(a|b)*a(a|b){18}", "regex", "counted repeats"),
        (compile_choice, [word * 9 for word in WORDS], "choice", "fewer strings"),
        (compile_grammar, 'root ::= [ab]* "a" [ab]{18}', "grammar", "remove rules"),
        (compile_grammar, "start: /[ab]*a[ab]{18}/", "grammar", "remove rules"),
        (compile_many_tools, WORDS[:2000], "structural tag", "simpler tools"),
    ],
    ids=["conditions", "enum", "regex", "choice", "gbnf", "lark", "tools"],
)
def test_limit_error_names_the_kind_of_source(low_limit, compile_source, source, name, remedy):
    with pytest.raises(BudgetError, match=f"the {name} exceeds the work limit.*{remedy}"):
        compile_source(source, BYTE_VOCABULARY)


def test_parts_of_a_tag_share_one_limit(low_limit):
    parts = [{"type": "regex", "pattern": f"[ab]*a[ab]{{12}}{word};"} for word in WORDS[:60]]
    assert compile_structural_tag(make_tag(parts[0]), BYTE_VOCABULARY).state_count > 1 << 12
    with pytest.raises(BudgetError, match=r"#/format/elements/\d+/pattern: .* work limit"):
        compile_structural_tag(make_tag(*parts), BYTE_VOCABULARY)


def test_table_continues_the_work_of_its_automaton(monkeypatch):
    automaton = regex_automaton("[ab]*a[ab]{12}")
    total_work = automaton.work + measure_work(lambda: automaton.table(BYTE_VOCABULARY))
    monkeypatch.setattr(work, "_WORK_PER_STATE", total_work // Options().max_states + 1)
    assert automaton.table(BYTE_VOCABULARY).state_count > 1 << 12
    monkeypatch.setattr(work, "_WORK_PER_STATE", (total_work - 1) // Options().max_states)
    with pytest.raises(BudgetError, match="work limit"):
        automaton.table(BYTE_VOCABULARY)


def test_raising_max_states_raises_the_limit(low_limit):
    regex = "[ab]*a[ab]{16}"
    with pytest.raises(BudgetError, match="raise max_states"):
        compile_regex(regex, BYTE_VOCABULARY)
    assert accepts_bytes(
        compile_regex(regex, BYTE_VOCABULARY, Options(max_states=30_000_000)), "a" * 17
    )


def test_work_does_not_depend_on_earlier_compiles(vocabulary_named):
    properties = {
        "code": {"type": "string", "pattern": "^[k-q]{2,7}work[0-9]+$"},
        "amount": {"type": "number", "minimum": 17.25, "multipleOf": 0.35},
        "address": {"type": "string", "format": "ipv6"},
        "other": {},
    }
    schema, options = make_conditions(3), Options(max_depth=11, max_digits=23)
    schema["properties"] |= properties
    vocabulary = vocabulary_named("llama3")
    first, second = (
        measure_work(lambda: compile_json_schema(schema, vocabulary, options)) for _ in range(2)
    )
    assert first == second > 0


def test_cached_call_is_charged_once_per_compile_even_after_a_failed_attempt():
    calls = []

    @cache_with_work(maxsize=4)
    def compute_inner():
        calls.append("inner")
        charge_work(100)

    @cache_with_work(maxsize=4)
    def compute_outer():
        charge_work(10)
        compute_inner()
        charge_work(1000)

    def run_attempts():
        with pytest.raises(WorkLimitError), limit_attempt(500):
            compute_outer()
        compute_outer()
        compute_outer()
        compute_inner()

    assert [measure_work(run_attempts) for _ in range(2)] == [500 + 1010] * 2
    assert calls == ["inner"]


def test_unenforced_pattern_leaves_work_for_later_stages(low_limit):
    schema = {"type": "string", "pattern": "^[ab]*a[ab]{30}$"}
    table = compile_json_schema(schema, BYTE_VOCABULARY, Options(unenforced=["pattern"]))
    assert accepts_bytes(table, '"c"')
    with pytest.raises(BudgetError, match=r"#/pattern: .* work limit"):
        compile_json_schema(schema, BYTE_VOCABULARY)


def compile_palindromes(max_depth):
    return compile_grammar(PALINDROMES, BYTE_VOCABULARY, Options(max_depth=max_depth))


def compile_tagged_palindromes(max_depth):
    tag = make_tag({"type": "grammar", "grammar": PALINDROMES})
    return compile_structural_tag(tag, BYTE_VOCABULARY, Options(max_depth=max_depth))


@pytest.mark.parametrize("compile_with_depth", [compile_palindromes, compile_tagged_palindromes])
def test_suggested_depth_compiles(monkeypatch, compile_with_depth):
    monkeypatch.setattr(work, "_WORK_PER_STATE", 250)
    depth = get_suggested_depth(compile_with_depth)
    table = compile_with_depth(depth)
    assert depth > 3
    assert accepts_bytes(table, "a" * depth * 2)
    assert not accepts_bytes(table, "a" * (depth + 1) * 2)


@pytest.mark.parametrize("prefix", ["", "="])
def test_table_that_exceeds_the_limit_suggests_a_depth(monkeypatch, prefix):
    grammar = 'root ::= "a" root "a" | "b" root "b" | ""'

    def build_with_depth(max_depth):
        return wrap(grammar_automaton(grammar, Options(max_depth=max_depth)), prefix=prefix)

    automaton = build_with_depth(None)
    monkeypatch.setattr(work, "_WORK_PER_STATE", automaton.work // Options().max_states + 1)
    depth = get_suggested_depth(lambda _: automaton.table(BYTE_VOCABULARY))
    assert accepts_bytes(build_with_depth(depth).table(BYTE_VOCABULARY), prefix + "b" * depth * 2)


@pytest.mark.parametrize("is_tagged", [False, True])
@pytest.mark.parametrize("max_depth", [None, 40])
def test_recursive_schema_reaches_max_depth(is_tagged, max_depth):
    branches = [{"properties": {key: {"type": "null"}}} for key in WORDS[:12]]
    schema = {"type": "object", "properties": {"next": {"$ref": "#"}}, "oneOf": branches}
    schema["oneOf"] = [branch | {"required": list(branch["properties"])} for branch in branches]
    options = Options(max_depth=max_depth)
    if is_tagged:
        tag = make_tag({"type": "json_schema", "json_schema": schema})
        table = compile_structural_tag(tag, BYTE_VOCABULARY, options)
    else:
        table = compile_json_schema(schema, BYTE_VOCABULARY, options)
    value = {WORDS[0]: None}
    for _ in range(options.depth):
        value = {"next": value, WORDS[0]: None}
    assert accepts_bytes(table, json.dumps(value))


def test_wrapped_automaton_can_be_pickled():
    automaton = wrap(schema_automaton({"type": "null"}), prefix="=")
    assert accepts_bytes(pickle.loads(pickle.dumps(automaton)).table(BYTE_VOCABULARY), "=null")
