"""Differential test against XGrammar: each engine must accept the other's random replies."""

import itertools
import re
from collections import Counter
from functools import reduce

import numpy as np
import pytest

from fsmcompile import Options, compile_structural_tag, reply_tag
from fsmcompile.schema.build.punctuation.styles import STYLES
from fsmcompile.tools import FAMILIES
from fsmruntime import DEAD
from tests.compiler.test_memory import an_array, an_object
from tests.oracles.peer import (
    XGrammarOracle,
    build_marker_vocabulary,
    iter_strings,
    tokenize_greedily,
)
from tests.support.walks import accepts_tokens, sample_tokens

CLOSED = {"additionalProperties": False}
WEATHER = CLOSED | an_object(
    "city",
    city={"type": "string"},
    unit={"enum": ["c", "f"]},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    tags=an_array({"type": "string"}, maxItems=3),
    at=CLOSED | an_object("x", x={"type": "number"}, ok={"type": "boolean"}),
)
TOOLS = [{"name": "get", "parameters": WEATHER}, {"name": "get_time"}]
# XGrammar allows keys only in declaration order, and allows any whitespace.
XGRAMMAR_OPTIONS = Options(property_order="declared", whitespace="any")


def accepts_prefix(table, tokens):
    return reduce(table.advance, tokens, table.start) != DEAD


def explain_rejection(table, tokens, texts, special):
    """Return the documented reason why `table` rejects `tokens`, or None if there is none."""
    states = itertools.accumulate(tokens, table.advance, initial=table.start)
    index = [*states].index(DEAD) - 1
    prefix, token = "".join(texts[token_id] for token_id in tokens[:index]), texts[tokens[index]]
    if token in special and token not in table.metadata.source.special_tokens:
        return "a special token is not text"
    if token in special and accepts_prefix(table, [*tokens[:index], *map(texts.index, token)]):
        return "a string must spell a special token out"
    for narrowing in table.metadata.source.narrowings:
        if match := re.match("no string shows (.*), which", narrowing.detail):
            prefixes = ((prefix + token[:length]) for length in range(1, len(token) + 1))
            if any(text.endswith(tuple(match[1].split(" or "))) for text in prefixes):
                return "marker"
        if "around a string" in narrowing.detail:
            if re.search(r"\s", token):
                return "whitespace"
            if any(
                terminator in (prefix + token)[-len(terminator + token) :]
                for terminator in VALUE_TERMINATORS
            ):
                return "a parameter's end within a nested string"
    return None


VALUE_TERMINATORS = [style.value_close for style in STYLES.values() if style.is_markup]


@pytest.mark.parametrize("family", FAMILIES)
def test_verdicts_agree_with_xgrammars(family):
    counts, rng = Counter(), np.random.default_rng(0)
    requests = itertools.product([True, False], ["auto", "required", "get"])
    kinds = ["special", "added", "text", "added", "text", "special"]
    for (reasoning, choice), marker_kind in zip(requests, kinds, strict=True):
        tag = reply_tag(TOOLS, family=family, tool_choice=choice, reasoning=reasoning)
        literals = {*iter_strings(tag)}
        literals.update(*(STYLES[name].literals for name in literals & STYLES.keys()))
        vocabulary, texts = build_marker_vocabulary(literals, marker_kind)
        table, oracle = (
            compile_structural_tag(tag, vocabulary, XGRAMMAR_OPTIONS),
            XGrammarOracle(tag, texts),
        )
        phrases = [text for text in sorted(literals | {*",]}"}) if not re.fullmatch(r"\w*", text)]
        phrases = [tokenize_greedily(phrase, texts) for phrase in phrases]
        for _ in range(6):
            our_tokens = sample_tokens(table, rng, 200)
            assert oracle.is_accepted(our_tokens), "".join(
                texts[token_id] for token_id in our_tokens
            )
            if (oracle_tokens := oracle.sample_tokens(rng, phrases)) is None:
                continue
            verdict = accepts_tokens(table, oracle_tokens) or explain_rejection(
                table, oracle_tokens, texts, vocabulary.special_tokens
            )
            assert verdict, "".join(texts[token_id] for token_id in oracle_tokens)
            counts[verdict] += 1
    assert counts[True] >= 8, counts
