"""Token terminals, and special tokens in strings, in both notations."""

import pytest

from fsmcompile import CompileError, Vocabulary, compile_grammar, grammar_automaton
from tests.support.walks import accepts_tokens

OPEN, CLOSE, THINK, DONE, AB, STOP = range(256, 262)
VOCABULARY = Vocabulary(
    [*(bytes([byte]) for byte in range(256)), None, None, b"<think>", b"</think>", b"ab", None],
    [STOP],
    special_tokens={"<|open|>": OPEN, "<|close|>": CLOSE, "<|stop|>": STOP},
)


def encode_parts(*parts):
    """Return the token ids of `parts`. An int is an id, and a string has one token per byte."""
    return [
        token for part in parts for token in ([part] if isinstance(part, int) else part.encode())
    ]


@pytest.mark.parametrize("head", ["root ::=", "start:"])
@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        (
            "<|open|> <think> <[260]>",
            [(OPEN, THINK, AB)],
            [(OPEN, "<think>", AB), (OPEN, THINK, "ab")],
        ),
        (
            '"a<|open|>b" "<think>"',
            [("a", OPEN, "b", THINK), ("a", OPEN, "b<think>")],
            [("a<|open|>b", THINK)],
        ),
        ('"<|" "open|>"', [("<|open|>",)], [(OPEN,)]),
        ("<[97, 256-257]>", [("a",), (OPEN,), (CLOSE,)], [("b",), (THINK,)]),
        ("!<think>", [("a",), (AB,), (DONE,)], [(THINK,), (OPEN,), ("ab",), ()]),
        ("<[^97-98]> <[*]>", [(AB, "a"), ("c", THINK)], [("a", "a"), ("c",)]),
        ("(!<|close|>)* <|close|>", [(CLOSE,), ("é😀", THINK, CLOSE)], [("a",), (CLOSE, CLOSE)]),
        (
            "!</think>+ </think>",
            [("é</", THINK, DONE)],
            [(DONE,), ("a", DONE, DONE), ("a</think>",)],
        ),
        ('"a" !<|stop|>*', [("a",), ("a", "b")], [("a", OPEN)]),
        ('"a" <|stop|>', [("a",)], [()]),
    ],
)
def test_tokens(head, body, valid, invalid):
    table = compile_grammar(f"{head} {body}", VOCABULARY)
    assert [
        parts for parts in valid + invalid if accepts_tokens(table, encode_parts(*parts))
    ] == valid


def test_the_macros_of_xgrammar():
    table = compile_grammar("root ::= Token(256, 257) ExcludeToken(258)* Token(258)", VOCABULARY)
    replies = [(CLOSE, "x", THINK), (OPEN, THINK), (OPEN, THINK, THINK), (THINK,)]
    assert [accepts_tokens(table, encode_parts(*parts)) for parts in replies] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= <|open|> (root | "a")* "<|close|>"',
        'start: <|open|> (start | "a")* CLOSE\nCLOSE: "<|close|>"\n%ignore " "\n%ignore /#[^\\n]*/',
    ],
)
def test_tokens_as_brackets(grammar):
    table = compile_grammar(grammar, VOCABULARY)
    assert table.metadata.source.special_tokens == {"<|open|>": OPEN, "<|close|>": CLOSE}
    nested = [[OPEN] * 16 + encode_parts("a") + [CLOSE] * count for count in (15, 16, 17)]
    assert [accepts_tokens(table, tokens) for tokens in nested] == [False, True, False]


def test_a_negation_is_reported():
    source = grammar_automaton("root ::= a\na ::= !<think>*", vocabulary=VOCABULARY).source
    assert [(narrowing.kind, narrowing.pointer) for narrowing in source.narrowings] == [
        ("marker", "a")
    ]


def test_without_a_vocabulary_a_token_is_its_text():
    table = grammar_automaton("root ::= !<|close|>* <|close|>").table(VOCABULARY)
    replies = [("a<|close|>",), ("a", CLOSE), ("<|close|><|close|>",)]
    assert [accepts_tokens(table, encode_parts(*parts)) for parts in replies] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("source", "column", "cause"),
    [
        ('root ::= "a" <thing>', 14, "'<thing>' is not one token"),
        ("root ::= <[262]>", 10, "outside the vocabulary"),
        ("start: !<[1-262]>", 8, "outside the vocabulary"),
        ("start: <[2-1]>", 8, "backwards"),
        ("start: <[a]>", 8, "expected the ids"),
        ("root ::= <think", 10, "unexpected"),
        ("A: !<think>\nstart: A", 4, "in a terminal"),
    ],
)
def test_an_invalid_token_is_refused_at_its_position(source, column, cause):
    with pytest.raises(CompileError, match=cause) as caught:
        compile_grammar(source, VOCABULARY)
    assert (caught.value.line, caught.value.column) == (1, column)
