"""Lark grammars, compared with Lark's Earley parser."""

import random
import re

import lark
import pytest

from fsmcompile import (
    BudgetError,
    CompileError,
    Options,
    UnsupportedError,
    compile_grammar,
    grammar_automaton,
)
from fsmcompile.grammar.terminals import COMMON_TERMINALS
from fsmcompile.inspection import BYTE_VOCABULARY
from tests.oracles.languages import enumerate_texts
from tests.support.walks import accepts_bytes, sample_texts

JSON = r"""
?start: value
?value: object
      | array
      | ESCAPED_STRING -> string
      | SIGNED_NUMBER  -> number
      | "true" | "false" | "null"

array  : "[" [value ("," value)*] "]"
object : "{" [pair ("," pair)*] "}"
pair   : ESCAPED_STRING ":" value

%import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
%ignore WS
"""
SELECT = """
    ?start: query
    ?query: "SELECT " columns " FROM " name
    ?columns: name ("," name)*
    ?name: /[a-zA-Z_][a-zA-Z0-9_]*/
"""
SQL = r"""
// Keywords in any case, and comments anywhere.
start: select ";"?
select: "select"i ("*" | sum ("," sum)*) "from"i source ["where"i test]
source: NAME | "(" select ")"
test.2: test "and"i comparison | comparison
!comparison: sum ("=" | "<" | ">") sum
?sum: sum "+" atom -> add
    # Each alternative may have a line of its own.
    | atom
?atom: NUMBER | QUOTED | NAME | NAME "(" sum ")" | "(" sum ")"
NAME.1: "`" WORD "`"
QUOTED: /'.*?'/
%import common.INT -> NUMBER
%import common.WORD
%import common.WS
%import common.SQL_COMMENT
%ignore WS
%ignore SQL_COMMENT
"""


def make_oracle(grammar, lexer="dynamic_complete"):
    parser = lark.Lark(grammar, lexer=lexer, maybe_placeholders=False)

    def can_parse(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    return can_parse


def assert_agrees(grammar, samples, lexer="dynamic_complete"):
    table, can_parse = compile_grammar(grammar, BYTE_VOCABULARY), make_oracle(grammar, lexer)
    expected = list(filter(can_parse, samples))
    assert [text for text in samples if accepts_bytes(table, text)] == expected
    assert 0 < len(expected) < len(samples)
    return table, can_parse


@pytest.mark.parametrize(
    ("grammar", "samples"),
    [
        (JSON, [' {"a" : [1, -2.5e3, {"b\\"": null}] } ', "[1,]", '"a"b"', "[" * 16 + "]" * 16]),
        (SELECT, ["SELECT a,b_1 FROM t", "SELECT a, b FROM t", "SELECT 1 FROM t"]),
        (
            SQL,
            [
                "SELECT `f`(1 + `a`), 'x' -- (why\nFrom (select * from `t`) WHERE 1<2 and 2=2;--",
                "select * -- from `t`",
                "select 'a'b' from `t`",
                "select (1 from `t`",
            ],
        ),
    ],
    ids=["json", "select", "sql"],
)
def test_typical_grammars(grammar, samples):
    table, can_parse = assert_agrees(grammar, samples)
    assert [
        text for text in sample_texts(table, BYTE_VOCABULARY, 30, slack=30) if not can_parse(text)
    ] == []


@pytest.mark.parametrize(
    ("grammar", "alphabet"),
    [
        ('start: "a"~2 "b" ~ 1..2 ["c"]', "abc"),
        ('start: "a".."c" "aÉ"i', "acdAéÉ"),
        (r'start: /a.\//is /b c/x "\x41\n"?', "A\n/bc"),
        ('start: A _B\nA: _B+ "a" | "c"\n_B: "b"', "abc"),
        ('start: | "a" start \\\n "b"', "ab"),
        ('start: "a" "b"*\r\n%ignore " "\r\n%ignore "--"\r\n', "ab -"),
        ('start: ("a" NL)+\nNL: "\\n"\n%ignore /#[^\\n]*/', "a#\n"),
        ('start: "(" start* ")"\n%ignore /#[^\\n]*/ | "\\n"', "()#\n"),
    ],
)
def test_every_short_text(grammar, alphabet):
    assert_agrees(grammar, enumerate_texts(alphabet, 5))


INNER_LAZY = ["/c?(a.*?a|b.*?b)/", "/(a.*?b)+/", "/(a.*?b)*c/", "/c(a.*?)?b/", "/(a.+?|b)c/"]


@pytest.mark.parametrize(
    "terminal",
    ["/a.*?b/", "/a.+?b+/", "/a.{1,2}?b|b.*?c/", '"a" /.*?/ "b" /.*?/ "cc"', *INNER_LAZY],
)
def test_a_lazy_repeat_stops_at_the_first_match(terminal):
    assert_agrees(f"start: T\nT: {terminal}", enumerate_texts("abc", 6), lexer="dynamic")


@pytest.mark.parametrize("name", COMMON_TERMINALS)
def test_common_terminals(name):
    grammar = f"start: {name}\n%import common.{name}"
    seeds = sample_texts(compile_grammar(grammar, BYTE_VOCABULARY), BYTE_VOCABULARY, 20, slack=5)
    rng, samples = random.Random(0), {"", *seeds}
    for seed in seeds * 15:
        index = rng.randint(0, len(seed))
        samples.add(
            seed[:index]
            + rng.choice('09aeFgZ_+-.\\"*/# \t\r\n')
            + seed[index + rng.randint(0, 1) :]
        )
    assert_agrees(grammar, sorted(samples), lexer="dynamic")


def test_random_grammars():
    rng, samples = random.Random(0), enumerate_texts("ab( ", 4)

    def make_item(depth):
        atom = rng.choice(['"a"', '"b("', "/[ab]/", "A", "x", "y", *["(", "["] * depth])
        if atom in "([":
            return f'{atom}"((" | {make_item(0)} "a"' + (")+" if atom == "(" else "]")
        return atom + rng.choice(["", "", "", "?", "*", "+", "~1..2"])

    for _ in range(12):
        rules = [
            f'{name}: "(" {make_item(1)} "b" | "b" {make_item(0)} "a" | "a"'
            for name in ("start", "x", "y")
        ]
        grammar = "\n".join([*rules, 'A: "a" "b"?', rng.choice(["", '%ignore " "'])])
        try:
            table = compile_grammar(grammar, BYTE_VOCABULARY, Options(max_states=20_000))
        except BudgetError as error:
            depth = int(re.match(r"set max_depth=(\d+)", error.remedy)[1])
            table = compile_grammar(
                grammar, BYTE_VOCABULARY, Options(max_depth=depth, max_states=20_000)
            )
        can_parse = make_oracle(grammar)
        assert [text for text in samples if accepts_bytes(table, text) != can_parse(text)] == [], (
            grammar
        )


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('// a ::= b\nstart: "::="', "::="),
        ('# start: "a"\nroot\n::= "a: b"', "a: b"),
        ("%ignore \" \"\nroot: 'a' my-rule{2}\nmy-rule[capture]: /^b$/", "a bb"),
        (r'start: "\ud83d\ude00" /\w/u', "😀é"),
    ],
)
def test_the_first_definition_determines_the_notation(grammar, text):
    table = compile_grammar(grammar, BYTE_VOCABULARY)
    assert [accepts_bytes(table, sample) for sample in (text, text[:-1])] == [True, False]


def test_recursion_is_reported_by_its_rule():
    narrowings = grammar_automaton(JSON).source.narrowings
    assert [(narrowing.kind, narrowing.pointer) for narrowing in narrowings] == [
        ("recursion", "value")
    ]


@pytest.mark.parametrize(
    ("source", "kind", "line", "column", "cause"),
    [
        ('start: "a"\n  | other', CompileError, 2, 5, "not defined"),
        ('first: "a"', CompileError, 1, 1, "no rule named 'start'"),
        ('start: "a"\nstart: "b"', CompileError, 2, 1, "twice"),
        ('start: "a"\n  "b"', CompileError, 2, 3, "expected `name:`"),
        ('start: ["a")', CompileError, 1, 8, "never closed"),
        ('start: "a")', CompileError, 1, 11, "unexpected"),
        ("start: /a", CompileError, 1, 8, "never closed"),
        ("\nstart: /ab[z-a]/", CompileError, 2, 12, "backwards"),
        ('start: "z".."a"', CompileError, 1, 8, "range"),
        ('start: "a"~3..2', CompileError, 1, 11, "minimum"),
        ('start: A\nA: "a" A?', CompileError, 2, 1, "recursive"),
        ("start: A\nA: start", CompileError, 2, 4, "cannot refer"),
        ("%import common.NUMBERS", CompileError, 1, 1, "no terminal 'NUMBERS'"),
        (f"start: /{'a.*?' * 21}/", BudgetError, 1, 8, "lazy repeats"),
        ("%import .secrets.KEY", UnsupportedError, 1, 1, "no file is read"),
        ("%declare INDENT", UnsupportedError, 1, 1, "%declare"),
        ("start: %json {}", UnsupportedError, 1, 8, "%json"),
        ('pair{x}: x x\nstart: pair{"a"}', UnsupportedError, 1, 1, "template"),
        ('start[capture="a", max_tokens=3]: "a"', UnsupportedError, 1, 20, "max_tokens"),
        ("start: A\nA: /a+/ & /aa/", UnsupportedError, 2, 9, "intersection"),
        (r"start: /(a)\1/", UnsupportedError, 1, 12, "backreference"),
        ("start: /a(?!b)/ /./", UnsupportedError, 1, 9, "lookaround"),
    ],
)
def test_an_error_has_its_type_and_position(source, kind, line, column, cause):
    with pytest.raises(CompileError, match=cause) as caught:
        grammar_automaton(source)
    assert (type(caught.value), caught.value.line, caught.value.column) == (kind, line, column)


def test_terminals_that_double_are_refused():
    doubling = "".join(f"T{n}: T{n + 1} T{n + 1}\n" for n in range(40))
    with pytest.raises(BudgetError, match="too large"):
        grammar_automaton(f'start: T0\n{doubling}T40: "a"')
