"""GBNF grammars, compared with the least fixed point of their equations."""

import random
from collections import Counter
from itertools import accumulate

import pytest

from fsmcompile import (
    BudgetError,
    CompileError,
    Options,
    compile_grammar,
    grammar_automaton,
    wrap,
)
from fsmcompile.grammar.brackets import generate_bracket_choices
from fsmcompile.grammar.gbnf import GbnfParser
from fsmcompile.grammar.pushdown import determinize_rules
from fsmcompile.grammar.rules import build_recursive_rules
from fsmcompile.inspection import BYTE_VOCABULARY
from fsmcompile.regex import Dialect, compile_pattern
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.tokens.lift import _find_split_bytes
from tests.oracles.languages import STATE_LIMIT, enumerate_texts, has_same_arrays
from tests.support.walks import accepts_bytes, accepts_tokens, sample_texts

JSON = r"""
root   ::= object
value  ::= object | array | string | number | ("true" | "false" | "null") ws
object ::=
  "{" ws (
    member ("," ws member)*
  )? "}" ws
member ::= string ":" ws value
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" (
    [^"\\\x7F\x00-\x1F] |
    "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}) # escapes
  )* "\"" ws
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9]+)? ws

# Nothing, a space, or a line break and its indentation.
ws ::= | " " | "\n" [ \t]{0,20}
"""
ARITHMETIC = """
root   ::= sum
sum    ::= sum [-+] term | term
term   ::= term [*/] factor | factor
factor ::= "-" factor | [0-9]+ | "(" sum ")"
"""
SQL = """
root   ::= select
select ::= "SELECT " list " FROM " table (" WHERE " test)?
list   ::= expr (", " expr)* | "*"
table  ::= name | "(" select ")"
test   ::= test " AND " test | "NOT " test | "(" test ")" | expr " = " expr
expr   ::= expr [-+] expr | "-" expr | name | [0-9]+ | name "(" list ")" | "(" (expr | select) ")"
name   ::= [a-zA-Z]+
"""
XML = """
root    ::= element
element ::= "<a>" content "</a>" | "<b>" content "</b>"
content ::= ([^<] | element)*
"""


def get_narrowing_details(table):
    return {narrowing.pointer: narrowing.detail for narrowing in table.metadata.source.narrowings}


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        (
            r'root ::= "a\n\x41\u00e9\U0001F600\"\\" [\]\-^] [^a-c-] .',
            r'(?s)a\nAé😀"\\[\]^-][^a-c-].',
        ),
        ('root ::= "ab"{2} "c"{1,} "d"{ 0 , 2 } ""* "#"+?', "ababc+d{0,2}#*"),
        ('root ::= a-b # one\r\n | c_1\r\na-b ::= "x"\nc_1 ::=', "x?"),
        ('root ::= root "," [0-9] | [0-9]', "[0-9](,[0-9])*"),
        ("root ::= ([ \t\n] root)?", "[ \t\n]*"),
        ('root ::= "a" odd | ""\nodd ::= "b" root', "(ab)*"),
        ('root ::= odd "a" | ""\nodd ::= root "b"', "(ba)*"),
        ('root ::= "a" root | root "b" | "c"', "a*cb*"),
        ('root ::= root "+" root | "n"', r"n(\+n)*"),
        # XGrammar's additions, and a dot that is not in a name.
        ('root ::= a.b{2, -1} a.a (= "c")\na.b ::= "x"\na[capture] ::= "y"', "(?s)xx+y.y"),
        (r'root ::= "\a\b\e\f\v\ud83d\ude00" [\0-\x1f]', r"\a\x08\x1b\f\v😀[\0-\x1f]"),
        (r'root ::= Regex("^a\\d.$", flags="i") Regex( "b" )', "(?s)[Aa][0-9].b"),
        ('root ::= Regex("[^a]", json_string=true)', r'[^a"\\\0-\x1f]'),
        ('root ::= Substring("a", "bc", "d")', "|a|abc|abcd|bc|bcd|d"),
        ('root ::= "a" | "b" endless\nendless ::= "(" endless ")"\nunused ::= "x"', "a"),
    ],
)
def test_a_regular_grammar_is_exact(grammar, regex):
    automaton = grammar_automaton(grammar, Options(max_depth=2))
    assert has_same_arrays(
        automaton.expression, compile_pattern(regex, Dialect.PYTHON, STATE_LIMIT).dfa
    )
    assert automaton.source.narrowings == ()


@pytest.mark.parametrize("depth", [0, 1, 5, 64])
def test_other_recursion_is_bounded_and_reported(depth):
    table = compile_grammar(ARITHMETIC, BYTE_VOCABULARY, Options(max_depth=depth))
    assert get_narrowing_details(table) == {"sum": f"recursion is followed at most {depth} times"}
    assert accepts_bytes(table, "(1+2*" * depth + "--1" + "+2*3" * 50 + ")" * depth)
    assert not accepts_bytes(table, "(" * (depth + 1) + "1" + ")" * (depth + 1))


@pytest.mark.parametrize(
    ("grammar", "before", "opening", "inner", "closing", "invalid"),
    [
        (JSON, "", '{"a": 1.5e3,\n "b": ', '"\\u00e9"', "} ", ["[]", '{"a": [}', '{"a": 1,}']),
        (XML, "", "<a>x<b></b>", "", "</a>", ["<a></b>", "<a><b></a></b>", "<a>"]),
        (SQL, "SELECT * FROM t WHERE ", "(NOT ", "-AVG(a) = 1", ")", ["SELECT AVG(a FROM t"]),
        (SQL, "", "SELECT (a) FROM (", "SELECT a FROM t", ")", ["SELECT (a = 1) FROM t"]),
    ],
)
def test_brackets_nest_without_copying(
    vocabulary_named, tokenizer_named, grammar, before, opening, inner, closing, invalid
):
    table = compile_grammar(grammar, vocabulary_named("gpt2"))
    assert (
        grammar_automaton(grammar, Options(max_depth=64)).state_count
        == grammar_automaton(grammar).state_count
    )
    nested = [before + opening * depth + inner + closing * depth for depth in (1, 15, 20)]
    results = [
        accepts_tokens(table, tokenizer_named("gpt2").encode(text)) for text in (*nested, *invalid)
    ]
    assert results == [True, True] + [False] * (1 + len(invalid))


def test_keywords_use_no_depth_level_where_brackets_delimit_the_recursion():
    table = compile_grammar(SQL, BYTE_VOCABULARY, Options(max_depth=3))
    assert accepts_bytes(table, "SELECT a FROM (" * 3 + "SELECT a, b FROM t" + ")" * 3)


NAME = "\nname ::= [a-z_] [a-z0-9_]*"
STATEMENTS = 'root ::= (name "=" e ";" | "{" root "}")*\ne ::= name | "(" e ")"' + NAME
CONDITIONAL = 'root ::= t (" ? " root " : " root)?\nt ::= name | "(" root ")"' + NAME
COMMENTS = 'root ::= c (name | "(" root c ")")\nc ::= ("#" [a-z]* "\\n")*' + NAME


@pytest.mark.parametrize(
    ("grammar", "brackets"),
    [(JSON, "[]{}"), (SQL, "()"), (STATEMENTS, "()=;{}"), (CONDITIONAL, "()?:"), (COMMENTS, "()")],
    ids=["json", "sql", "statements", "conditional", "comments"],
)
def test_procedures_start_and_end_at_brackets(grammar, brackets):
    """Tokens are split after these bytes. A letter among them would split most tokens."""
    assert _find_split_bytes(grammar_automaton(grammar).link_fragments()) == set(brackets.encode())


def test_the_end_of_an_opening_tag_is_among_the_first_choice_of_entries():
    """After `<`, a closing tag may follow as well, so no procedure can start there."""
    source = "root ::= " + " | ".join(f'"<{name}>" ([^<] | root)* "</{name}>"' for name in "abc")
    bodies = build_recursive_rules(GbnfParser(source, TokenResolver(None)).parse_rules(), 1000)
    procedures = determinize_rules(bodies, next(generate_bracket_choices(bodies)), depth=16)
    assert sum(len(procedure.labels) for procedure in procedures) < 100


def test_a_grammar_with_procedures_can_be_wrapped():
    table = wrap(grammar_automaton(ARITHMETIC), prefix="=", suffix=";").table(BYTE_VOCABULARY)
    assert [accepts_bytes(table, text) for text in ("=((1)+2);", "=3;", "=(1;", "=(1)")] == [
        1,
        1,
        0,
        0,
    ]


PALINDROMES = 'root ::= "a" root "a" | "b" root "b" | "c" root "c" | ""'


def test_unbracketed_recursion_is_unrolled_to_max_depth():
    table = compile_grammar(PALINDROMES, BYTE_VOCABULARY, Options(max_states=5000, max_depth=7))
    assert get_narrowing_details(table) == {"root": "recursion is followed at most 7 times"}
    assert [accepts_bytes(table, text) for text in ("abccba", "abcba", "abab")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("max_depth", [None, 8, 16])
def test_a_depth_is_never_lowered(max_depth):
    with pytest.raises(BudgetError, match="set max_depth=7, which fits"):
        grammar_automaton(PALINDROMES, Options(max_states=5000, max_depth=max_depth))


def test_a_grammar_that_cannot_fit_is_refused():
    doubling = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40))
    with pytest.raises(BudgetError, match="max_states"):
        grammar_automaton(f'root ::= r0\n{doubling}r40 ::= "a"', Options(max_states=10_000))


def test_a_long_cycle_of_rules():
    rules = "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(1500))
    automaton = grammar_automaton(f'root ::= r0\n{rules}r1500 ::= r0 | ""')
    assert (len(automaton.expression), automaton.source.narrowings) == (1501, ())


def derive_texts(rules, max_length):
    """Return the texts of rule A that have at most `max_length` characters.

    `rules` maps each name to its alternatives, as strings in which uppercase letters name rules.
    """
    languages = {name: set() for name in rules}
    while True:
        size = sum(map(len, languages.values()))
        for name, branches in rules.items():
            for branch in branches:
                texts = {""}
                for symbol in branch:
                    suffixes = languages.get(symbol, {symbol})
                    texts = {
                        prefix + suffix
                        for prefix in texts
                        for suffix in suffixes
                        if len(prefix + suffix) <= max_length
                    }
                languages[name] |= texts
        if size == sum(map(len, languages.values())):
            return languages["A"]


def format_gbnf(rules):
    def format_branch(branch):
        return " ".join(symbol if symbol in rules else f'"{symbol}"' for symbol in branch)

    lines = (f"{name} ::= {' | '.join(map(format_branch, rules[name]))}" for name in rules)
    return "\n".join(["root ::= A", *lines])


def test_random_grammars():
    rng, samples = random.Random(0), enumerate_texts("ab", 6)
    kinds = Counter()
    for _ in range(200):
        rules = {
            name: ["".join(rng.choices("aabbABC", k=rng.randint(0, 3))) for _ in range(3)]
            for name in "ABC"
        }
        expected = derive_texts(rules, 6)
        try:
            table = compile_grammar(
                format_gbnf(rules), BYTE_VOCABULARY, Options(max_depth=2, max_states=20_000)
            )
        except BudgetError:
            continue
        except CompileError:
            assert not expected, rules
            continue
        actual = {text for text in samples if accepts_bytes(table, text)}
        assert actual <= expected, rules
        assert get_narrowing_details(table) or actual == expected, rules
        kinds[bool(get_narrowing_details(table))] += 1
    assert min(kinds[True], kinds[False]) > 30


def test_random_bracketed_grammars():
    """Rules share their brackets, so only the end of a text may determine which rule matched."""
    rng = random.Random(0)
    samples = [text for text in enumerate_texts("()x", 7) if text.count("(") == text.count(")")]
    compiled_count = 0
    for _ in range(100):

        def make_branch():
            inner = "".join(rng.choices("xABC", k=rng.randint(0, 2)))
            return rng.choice(["x", f"({inner})", f"({inner})x", f"({inner}){rng.choice('ABC')}"])

        rules, depth = (
            {name: [make_branch() for _ in range(3)] for name in "ABC"},
            rng.randint(1, 3),
        )
        if not (expected := derive_texts(rules, 7)):
            continue
        table = compile_grammar(format_gbnf(rules), BYTE_VOCABULARY, Options(max_depth=depth))
        compiled_count += 1
        for text in samples:
            nesting = max(accumulate((char == "(") - (char == ")") for char in text), default=0)
            accepted = accepts_bytes(table, text)
            assert accepted == (text in expected) or (nesting > depth and not accepted), (
                rules,
                text,
            )
        for text in sample_texts(table, BYTE_VOCABULARY, 3, slack=5):
            assert text in derive_texts(rules, len(text)), (rules, text)
    assert compiled_count > 80


def test_random_grammars_whose_rules_continue_after_their_delimiters():
    """Procedures return early here. No text is long enough to reach the depth limit."""
    rng, samples, compiled_count = random.Random(0), enumerate_texts("?:x", 6), 0
    shapes = ["x", "xx", "?N:", "?N:x", "x?N:N", "?N:xN", "x?N::x", "?x:N:x", "?NN:x?x"]
    for _ in range(60):

        def make_branch():
            return "".join(
                rng.choice("ABC") if char == "N" else char for char in rng.choice(shapes)
            )

        rules = {name: ["x", make_branch(), make_branch()] for name in "ABC"}
        try:
            table = compile_grammar(
                format_gbnf(rules), BYTE_VOCABULARY, Options(max_depth=3, max_states=20_000)
            )
        except BudgetError:
            continue
        compiled_count += 1
        assert {text for text in samples if accepts_bytes(table, text)} == derive_texts(rules, 6), (
            rules
        )
        for text in sample_texts(table, BYTE_VOCABULARY, 3, slack=8):
            assert text in derive_texts(rules, len(text)), (rules, text)
    assert compiled_count > 50


@pytest.mark.parametrize(
    ("source", "line", "column", "cause"),
    [
        ('root ::= "a"\n  | other', 2, 5, "not defined"),
        ('start ::= "a"', 1, 1, "no rule named"),
        ('root ::= "a"\nroot ::= "b"', 2, 1, "twice"),
        ('\nroot = "a"', 2, 1, "::="),
        ('root ::= "a', 1, 10, "never closed"),
        ("root ::= [a-", 1, 10, "never closed"),
        ('root ::= ("a"\nb ::= "b"', 1, 10, "never closed"),
        ('root ::= "a")', 1, 13, "closes no group"),
        ("root ::= [z-a]", 1, 11, "backwards"),
        ("root ::= *", 1, 10, "nothing here"),
        ('root ::= "a"{2,1}', 1, 13, "minimum"),
        (r'root ::= "\d"', 1, 11, "unknown escape"),
        ("root ::= 'a'", 1, 10, "unexpected"),
        ('root[lazy] ::= "a"', 1, 6, "lazy is not supported"),
        ('root ::= Regex("a", flags="m")', 1, 21, "unexpected argument"),
        ('root ::= Regex("ab(")', 1, 19, "never closed"),
        ("root ::= TagDispatch()", 1, 10, "TagDispatch is not supported"),
        ("root ::= " + "(" * 101, 1, 110, "nest"),
    ],
)
def test_a_malformed_grammar_is_refused_at_its_position(source, line, column, cause):
    with pytest.raises(CompileError, match=cause) as caught:
        grammar_automaton(source)
    assert (caught.value.line, caught.value.column) == (line, column)
