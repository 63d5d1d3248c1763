"""Builds the recognizers of JSON strings, for both values and keys.

Each string in an `InSet` literal is evaluated individually and inserted in a trie. All other
strings are partitioned into equivalence classes, by the patterns that they match and the length
thresholds that they reach.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from json.encoder import encode_basestring
from typing import Any

import numpy as np

from fsmcompile.automata.dfa import MAX_CODE_POINT, Dfa
from fsmcompile.automata.encoding import Encoding
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.product import build_product_dfa, intersect_dfas
from fsmcompile.automata.words import Word, convert_to_word, exclude_words
from fsmcompile.fragments.fragment import (
    NO_STATE,
    Fragment,
    FragmentBuilder,
    FragmentCall,
    Lexeme,
    PortMap,
    encode_port,
)
from fsmcompile.fragments.instructions import make_length_test
from fsmcompile.fragments.name_tries import TrieFallback, TrieName, build_name_tries
from fsmcompile.fragments.text import (
    build_terminated_lexeme,
    build_text_lexeme,
    count_terminator_characters,
)
from fsmcompile.regex import Dialect, compile_pattern
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.punctuation.styles import TextSyntax
from fsmcompile.schema.build.queries import (
    Outcome,
    QueryIndex,
    Recognizer,
    TypedQuery,
    compute_outcome,
)
from fsmcompile.schema.logic.formula import (
    Formula,
    InSet,
    Literal,
    evaluate_formula,
    make_disjunction,
)
from fsmcompile.schema.logic.literals import Matches, MaxSize, MinSize, can_exceed_size
from fsmcompile.work import cache_with_work, charge_work
from fsmruntime.core.layout import MAX_RUN_LENGTH

Valuation = Callable[[Any], bool]

QUOTE = ord('"')
_BACKSLASH = ord("\\")


def make_string_valuation(text: str) -> Valuation:
    """Return a function that evaluates string literals on `text`."""

    def evaluate_literal(literal: Literal) -> bool:
        if isinstance(literal, InSet):
            return (text in literal.values) == literal.expected
        if isinstance(literal, Matches):
            return bool(literal.dfa.match_text(text)) == literal.expected
        if isinstance(literal, MaxSize):
            return len(text) <= literal.size
        assert isinstance(literal, MinSize)
        return len(text) >= literal.size

    return evaluate_literal


def _encode_text(context: BuildContext, text: str) -> bytes | None:
    """Return `text`, which follows an opening delimiter, as UTF-8; None if it is not allowed."""
    if any(map(text.__contains__, context.style.excludes)):
        return None
    try:
        return text.encode()
    except UnicodeEncodeError:
        context.record_narrowing(
            "surrogate", "a string with half of a surrogate pair is never written"
        )
        return None


def encode_key(context: BuildContext, key: str) -> bytes | None:
    """Return the bytes of `key` and its terminator, or None if the style cannot represent it."""
    if not context.style.is_raw:
        return _encode_text(context, encode_basestring(key)[1:])
    if (text := context.style.format_raw_key(key)) is None:
        context.record_narrowing("style", f"in this style, the key {key!r} cannot be written")
        return None
    return _encode_text(context, text)


class StringClasses:
    """The partition of strings into the classes that a set of formulas can distinguish.

    Attributes:
        names: the strings that are evaluated individually, sorted.
        valuations: for each class of the remaining strings, the valuation of the literals.
        counted_lengths: the ascending length thresholds that the counter tests instead of the DFA.
            Each class has one valuation for the strings below all thresholds, followed by one for
            each threshold.
    """

    def __init__(
        self,
        context: BuildContext,
        required: Formula,
        formulas: Iterable[Formula],
        names: Iterable[str] = (),
        max_unrolled: float = math.inf,
    ) -> None:
        """Partition strings by the literals of `formulas`.

        Only strings that satisfy `required` or are in `names` need to be recognized. Length
        thresholds up to `max_unrolled` are unrolled into the DFA.
        """
        literals = list({literal: None for formula in formulas for literal in formula.literals})
        value_sets = [literal.values for literal in literals if isinstance(literal, InSet)]
        self.names = sorted(frozenset(names).union(*value_sets))
        charge_work(
            _NAME_WORK * (len(self.names) + len(literals) + 6)
            + _NAME_CHARACTER_WORK * sum(map(len, self.names))
        )
        self.valuations: list[Valuation] = []
        self.counted_lengths: list[int] = []
        if not evaluate_formula(
            required, lambda literal: not (isinstance(literal, InSet) and literal.expected)
        ):
            return

        self._max_states = context.options.max_states
        max_length = _find_max_length(required, max(map(len, self.names), default=1))
        patterns = {literal.dfa: None for literal in literals if isinstance(literal, Matches)}
        lengths = {literal.size + 1 for literal in literals if isinstance(literal, MaxSize)}
        lengths.update(literal.size for literal in literals if isinstance(literal, MinSize))
        thresholds = [size for size in sorted(lengths) if not max_length or size <= max_length]
        unrolled = [size for size in thresholds if size <= max_unrolled]
        self.counted_lengths = [
            size for size in thresholds if max_unrolled < size <= MAX_RUN_LENGTH
        ]
        self._has_patterns = bool(patterns)
        self._limit = min(
            max_length or (MAX_RUN_LENGTH if thresholds != unrolled else 0), MAX_RUN_LENGTH
        )
        if self._limit == MAX_RUN_LENGTH != max_length:
            context.record_narrowing(
                "length", f"strings have at most {MAX_RUN_LENGTH:,} characters"
            )
        context.check_state_limit(
            _STATES_PER_CHARACTER * max(unrolled, default=0), "set max_length"
        )

        tests: list[Dfa | int] = [*patterns, *unrolled]
        dfas = (*patterns, *map(_build_min_length_dfa, unrolled))
        self._dfa, classes = build_classifier_dfa(dfas, self._max_states)
        self._encoding = Encoding.JSON if patterns or self.names else Encoding.JSON_ESCAPES
        self._reachable_labels = _find_labels_within_length(
            self._dfa, self._limit or len(self._dfa)
        )
        for dfa_indices in classes:
            test_results = {test: index in dfa_indices for index, test in enumerate(tests)}
            for reached_count in range(len(self.counted_lengths) + 1):
                length_results: dict[Dfa | int, bool] = dict.fromkeys(
                    self.counted_lengths[:reached_count], True
                )
                self.valuations.append(
                    partial(_evaluate_class_literal, {**test_results, **length_results})
                )

    def can_grow(self, index: int) -> bool:
        """Return whether each DFA state of class `index` loops on some one-byte character."""
        if not self._has_patterns:
            return True
        low, high, target = self._dfa.edges.T
        is_plain = (low <= ord("~")) & (high > QUOTE) & ((low != _BACKSLASH) | (high != low))
        looping = target[is_plain & (target == self._dfa.compute_edge_sources())]
        return bool(np.isin(np.flatnonzero(self._dfa.labels == index + 1), looping).all())

    def build_body(
        self,
        addresses: Sequence[int],
        syntax: TextSyntax,
        prefix_exits: Sequence[tuple[str, int]] = (),
    ) -> TrieFallback | None:
        """Return a call that reads a string's body and terminator, or None if it has no exit.

        A string of class n exits to `addresses[n]`, which may be `NO_STATE`. `prefix_exits` has
        (prefix, address) pairs: a raw string with that prefix jumps to the address directly after
        it.
        """
        ports = PortMap(NO_STATE)
        labels = [0]
        for label, address in enumerate(addresses, 1):
            labels.append(NO_STATE - ports[address] if label in self._reachable_labels else 0)
        prefix_labels = tuple(
            (convert_to_word(text), NO_STATE - ports[address]) for text, address in prefix_exits
        )
        if not ports.keys:
            return None
        limit, encoding = self._limit, None if syntax.is_raw else self._encoding
        if limit and syntax.is_raw:
            limit = min(
                limit + count_terminator_characters(convert_to_word(syntax.terminator)),
                MAX_RUN_LENGTH,
            )
        lexeme = _build_string_lexeme(
            self._dfa, (*labels,), encoding, syntax, prefix_labels, limit > 0, self._max_states
        )
        return TrieFallback(
            FragmentCall(_build_lexeme_fragment(lexeme, limit), tuple(ports.keys)), limit
        )


_STATES_PER_CHARACTER = 12  # a lower bound, for a position that allows any character
_NAME_WORK, _NAME_CHARACTER_WORK = 5000, 300
_MAX_UNROLLED_LENGTH = 16


def _find_max_length(required: Formula, min_result: int) -> int:
    """Return the smallest `MaxSize` >= `min_result` that `required` cannot exceed, or 0."""
    for size in sorted(
        {literal.size for literal in required.literals if isinstance(literal, MaxSize)}
    ):
        if size >= min_result and not can_exceed_size(required, size):
            return size
    return 0


def _evaluate_class_literal(test_results: dict[Dfa | int, bool], literal: Literal) -> bool:
    """Evaluate `literal` for one class. A length not in `test_results` exceeds the count limit."""
    if isinstance(literal, Matches):
        return test_results[literal.dfa] == literal.expected
    if isinstance(literal, MaxSize):
        return not test_results.get(literal.size + 1, False)
    if isinstance(literal, MinSize):
        return test_results.get(literal.size, False)
    assert isinstance(literal, InSet)
    return not literal.expected


@cache_with_work(maxsize=256)
def build_classifier_dfa(
    dfas: tuple[Dfa, ...], max_states: int
) -> tuple[Dfa, list[tuple[int, ...]]]:
    """Return the minimal product of `dfas`, and the indices of the accepting DFAs by label."""
    product_dfa, dfa_indices = build_product_dfa(dfas, max_states)
    return minimize_dfa(product_dfa), dfa_indices


@lru_cache(maxsize=256)
def _build_min_length_dfa(size: int) -> Dfa:
    edges = np.zeros((size + 1, 3), np.int32)
    edges[:, 1], edges[:, 2] = MAX_CODE_POINT, np.minimum(np.arange(size + 1) + 1, size)
    labels = np.zeros(size + 1, np.int32)
    labels[size] = 1
    return Dfa(np.arange(size + 2, dtype=np.int32), edges, labels)


@lru_cache(maxsize=256)
def _find_labels_within_length(dfa: Dfa, length: int) -> frozenset[int]:
    """Return the labels reachable within `length` characters. States must be in BFS order."""
    begin, end = 0, len(dfa) if length >= len(dfa) else 1
    for _ in range(length):
        if end == len(dfa):
            break
        targets = dfa.edges[dfa.edge_offsets[begin] : dfa.edge_offsets[end], 2]
        begin, end = end, int(targets.max(initial=end - 1)) + 1
    return frozenset(dfa.labels[:end].tolist())


@cache_with_work(maxsize=256)
def _build_string_lexeme(
    dfa: Dfa,
    labels: tuple[int, ...],
    encoding: Encoding | None,
    syntax: TextSyntax,
    prefix_labels: tuple[tuple[Word, int], ...],
    is_counted: bool,
    max_states: int,
) -> Lexeme:
    body_dfa = minimize_dfa(dfa.replace_labels(np.array(labels)[dfa.labels]))
    if encoding:
        lexeme, _ = build_text_lexeme(
            body_dfa, encoding, is_counted, max_states, [(QUOTE, 0)], syntax.excludes
        )
        return replace(lexeme, markers="")
    if syntax.pattern:
        allowed = compile_pattern(syntax.pattern, Dialect.PYTHON, max_states).dfa
        body_dfa = intersect_dfas(body_dfa, allowed, max_states)
    body_dfa = exclude_words(body_dfa, tuple(map(convert_to_word, syntax.excludes)), max_states)
    terminators, padding = (convert_to_word(syntax.terminator),), convert_to_word(syntax.padding)
    lexeme = build_terminated_lexeme(
        body_dfa, terminators, is_counted, max_states, padding, dict(prefix_labels)
    )
    return replace(lexeme, markers=syntax.terminator)


@lru_cache(maxsize=256)
def _build_lexeme_fragment(lexeme: Lexeme, limit: int) -> Fragment:
    return lexeme.to_fragment(limit)


def build_string_recognizer(
    context: BuildContext, queries: Sequence[TypedQuery]
) -> Recognizer | None:
    """Build the recognizer for the text after an opening quote, or return None if there is none.

    Each class has a row of outcomes, one for each interval between the counted lengths.
    """
    formulas = [formula for query in queries for formula in (query.required, *query.observed)]
    required = make_disjunction(query.required for query in queries)
    query_index = QueryIndex(queries, lambda literal: literal.values)
    unindexed = query_index.find_candidates(())
    for max_unrolled in (math.inf,) if context.is_memoryless else (_MAX_UNROLLED_LENGTH, math.inf):
        classes = StringClasses(context, required, formulas, (), max_unrolled)
        outcomes = [compute_outcome(unindexed, valuation) for valuation in classes.valuations]
        width = len(classes.counted_lengths) + 1
        outcome_rows = [
            tuple(outcomes[start : start + width]) for start in range(0, len(outcomes), width)
        ]
        if width == 1 or all(
            (set(row) <= {row[0], ()} and _are_empty_outcomes_last(row)) or classes.can_grow(index)
            for index, row in enumerate(outcome_rows)
        ):
            break

    ports = PortMap[tuple[Outcome, ...]](((),) * width)
    addresses = [ports[row] for row in outcome_rows]
    body = classes.build_body(addresses, context.style.string_syntax) if outcome_rows else None
    names: list[TrieName] = []
    for text in classes.names:
        candidates = query_index.find_candidates([text])
        context.charge_steps(len(candidates) // 16)
        address = ports[(compute_outcome(candidates, make_string_valuation(text)),) * width]
        encoded = _encode_text(context, encode_basestring(text)[1:])
        if encoded and (address != NO_STATE or body):
            names.append(TrieName(encoded, address, len(names) - 1))

    outcome_rows = ports.keys
    if names:
        used_addresses = {name.address for name in names}.union(body.call.exits if body else ())
        fragment, _ = build_name_tries(names, [len(names) - 1], body)
        outcome_rows = [
            row if encode_port(index) in used_addresses else ((),) * width
            for index, row in enumerate(outcome_rows)
        ]
    elif body:
        fragment, outcome_rows = (
            body.call.fragment,
            [outcome_rows[encode_port(address)] for address in body.call.exits],
        )
    else:
        return None
    if width == 1:
        return Recognizer(fragment, [outcome for [outcome] in outcome_rows])
    return _dispatch_by_length(fragment, outcome_rows, classes.counted_lengths)


def _are_empty_outcomes_last(outcomes: tuple[Outcome, ...]) -> bool:
    """Return whether only empty outcomes follow the first empty one in `outcomes`."""
    return sorted(outcomes, key=lambda outcome: not outcome) == list(outcomes)


def _dispatch_by_length(
    fragment: Fragment, outcome_rows: list[tuple[Outcome, ...]], thresholds: list[int]
) -> Recognizer:
    """Append length tests to `fragment` that select an outcome from `outcome_rows[n]` at port n."""
    builder, ports = FragmentBuilder(), PortMap[Outcome](())
    exits = []
    for row in outcome_rows:
        address = ports[row[-1]]
        for index in reversed(range(len(thresholds))):
            if row[index] != row[index + 1]:
                address = builder.add_instruction(
                    make_length_test(thresholds[index] - 1), ports[row[index]], address
                )
        exits.append(address)
    return Recognizer(builder.build_fragment(builder.enter_fragment(fragment, exits)), ports.keys)
