"""Builds the recognizers of JSON numbers.

A number whose value is constrained is generated in plain decimal notation or, if it only has bounds
or an enum, also as `d.ddde±dd`. A literal is true only if it is true both for the exact decimal and
for the result of `json.loads`, which is an exact integer if the text has no fraction, and otherwise
the nearest binary64.

Each literal is lowered to a formula over DFAs on the number's text. The product of those DFAs is
labelled with outcomes and minimized.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.errors import BudgetError
from fsmcompile.fragments.fragment import (
    FALLBACK,
    INCREMENT_COUNTER,
    KEEP_COUNTER,
    NO_STATE,
    Fragment,
    PortMap,
    encode_port,
    make_default_states,
)
from fsmcompile.schema.build import numerals
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.queries import (
    Outcome,
    QueryIndex,
    Recognizer,
    TypedQuery,
    compute_outcome,
)
from fsmcompile.schema.build.strings import build_classifier_dfa
from fsmcompile.schema.logic.formula import (
    FALSE,
    TRUE,
    Formula,
    InSet,
    Literal,
    evaluate_formula,
    make_conjunction,
    make_disjunction,
    rewrite_formula,
)
from fsmcompile.schema.logic.literals import (
    INTEGRAL,
    Matches,
    MultipleOf,
    NoFraction,
    NumberBound,
    make_number_bound,
    to_decimal_fraction,
)
from fsmcompile.schema.syntax import convert_to_magnitude_test
from fsmcompile.work import cache_with_work, charge_work
from fsmruntime.metadata import NarrowingKind

_EXACT_INTEGER_LIMIT = 1 << 53
# Up to this many excluded values become two strict bounds each, which does not limit precision.
_MAX_EXCLUDED_VALUES = 8
_VALUE_WORK = 50_000
_MAX_MAGNITUDE = Fraction(10**308)  # exceeds every number generated with an exponent
_NARROWINGS: dict[NarrowingKind, tuple[str, str | None]] = {
    "digits": ("numbers have at most {} digits in a row", "max_digits"),
    "magnitude": ("a number here needs more than {} digits in a row", "max_digits"),
    "exponent": ("a number under multipleOf is written without an exponent", None),
    "precision": ("a number with a fraction has at most 15 significant digits", None),
}


def build_number_recognizer(
    context: BuildContext, queries: Sequence[TypedQuery]
) -> Recognizer | None:
    """Build the recognizer of numbers for `queries`; return None if no number satisfies one."""
    options = context.options
    try:
        recognizer, kinds = _build_recognizer(
            tuple(queries), options.max_digits, options.max_states
        )
    except BudgetError as error:
        raise error.attach_pointer(context.pointer) from None
    for kind in kinds:
        detail, option = _NARROWINGS[kind]
        context.record_narrowing(kind, detail.format(options.max_digits), option)
    return recognizer


@cache_with_work(maxsize=256)
def _build_recognizer(
    queries: tuple[TypedQuery, ...], max_digits: int, max_states: int
) -> tuple[Recognizer | None, list[NarrowingKind]]:
    """Return the recognizer, or None, and the kinds of narrowing that apply to it."""
    literals = {
        literal: None
        for query in queries
        for formula in (query.required, *query.observed)
        for literal in formula.literals
    }
    value_count = sum(
        len(literal.values) if isinstance(literal, InSet) else 1 for literal in literals
    )
    charge_work(_VALUE_WORK * value_count)
    lowered = {literal: _lower_literal(literal, max_digits) for literal in literals}
    grammar = (
        numerals.build_decimal_dfa() if literals else numerals.build_finite_number_dfa(max_digits)
    )
    allows_exponents = any(
        evaluate_formula(query.required, lambda literal: literal is not NoFraction(True))
        for query in queries
    )
    if literals and allows_exponents:
        lowered = {
            literal: _add_scientific_notation(literal, formula)
            for literal, formula in lowered.items()
        }
        grammar = numerals.build_decimal_or_scientific_dfa()
    patterns = (
        literal.dfa
        for formula in lowered.values()
        for literal in formula.literals
        if isinstance(literal, Matches)
    )
    dfas = tuple(dict.fromkeys([grammar, *patterns]))
    product_dfa, classes = build_classifier_dfa(dfas, max_states)

    lower = partial(rewrite_formula, replace=lowered.__getitem__)
    lowered_queries = {
        query: query._replace(
            required=lower(query.required), observed=tuple(map(lower, query.observed))
        )
        for query in queries
    }
    query_index = QueryIndex(
        queries,
        lambda literal: [
            match.dfa for match in lowered[literal].literals if isinstance(match, Matches)
        ],
    )
    ports = PortMap[Outcome](())
    labels = [0]
    for dfa_indices in classes:
        accepting = {dfas[index] for index in dfa_indices}
        candidates = [
            lowered_queries[query]
            for query in query_index.find_candidates(accepting)
            if grammar in accepting
        ]
        labels.append(
            NO_STATE - ports[compute_outcome(candidates, partial(_evaluate_match, accepting))]
        )
    dfa = minimize_dfa(product_dfa.replace_labels(np.array(labels)[product_dfa.labels]))

    is_satisfiable = _can_accept_within_digits(dfa, max_digits)
    applies: dict[NarrowingKind, bool] = {
        "digits": (
            (dfa.edges[:, 2] == dfa.compute_edge_sources()) & (dfa.edges[:, 1] > ord("0"))
        ).any(),
        "magnitude": (bool(ports.keys) and not is_satisfiable)
        or any(_is_too_long(literal, max_digits) for literal in literals),
        "exponent": is_satisfiable
        and allows_exponents
        and any(
            isinstance(literal, MultipleOf) and literal is not INTEGRAL for literal in literals
        ),
        "precision": is_satisfiable and numerals.build_round_trip_dfa() in dfas,
    }
    recognizer = (
        Recognizer(_build_number_fragment(dfa, max_digits), ports.keys) if is_satisfiable else None
    )
    return recognizer, [kind for kind in applies if applies[kind]]


def _can_accept_within_digits(dfa: Dfa, max_digits: int) -> bool:
    """Return whether `dfa` accepts a text with at most `max_digits` consecutive digits."""
    shortest_run, pending = {0: 0}, [0]
    for state in pending:
        if dfa.labels[state]:
            return True
        edges = dfa.edges[dfa.edge_offsets[state] : dfa.edge_offsets[state + 1]]
        for low, _, target in edges.tolist():
            run = shortest_run[state] + 1 if ord("0") <= low <= ord("9") else 0
            if run < shortest_run.get(target, max_digits + 1):
                shortest_run[target] = run
                pending.append(target)
    return False


def _evaluate_match(accepting: set[Dfa], literal: Literal) -> bool:
    assert isinstance(literal, Matches)
    return (literal.dfa in accepting) == literal.expected


def _build_number_fragment(dfa: Dfa, max_digits: int) -> Fragment:
    """Convert `dfa` to a fragment that limits each run of digits to `max_digits`.

    A number has no terminator, so each accepting state falls back on the state behind its port.
    """
    is_digit = (dfa.edges[:, 0] >= ord("0")) & (dfa.edges[:, 0] <= ord("9"))
    actions = np.where(is_digit, KEEP_COUNTER | INCREMENT_COUNTER, 0).astype(np.int32)
    states = make_default_states(len(dfa), max_digits)
    states[:, FALLBACK] = encode_port(-1) - dfa.labels
    return Fragment(dfa.edge_offsets, np.column_stack((dfa.edges, actions)), states)


def _is_within_digits(number: Fraction, max_digits: int) -> bool:
    scale: int = 10**max_digits
    return abs(number) < scale and scale % number.denominator == 0


def _is_too_long(literal: Literal, max_digits: int) -> bool:
    if isinstance(literal, InSet):
        return not all(
            _is_within_digits(to_decimal_fraction(value), max_digits) for value in literal.values
        )
    return isinstance(literal, NumberBound) and not _is_within_digits(literal.exact, max_digits)


def _lower_literal(literal: Formula, max_digits: int) -> Formula:
    """Return `literal` as a formula of `Matches` literals on texts in plain decimal notation."""
    is_integer = Matches(numerals.build_integer_dfa(), True)
    if isinstance(literal, NoFraction):
        return is_integer if literal.expected else is_integer.negation
    if isinstance(literal, NumberBound):
        min_integer, min_fractional = _compute_thresholds(literal, max_digits)
        make_test = partial(_make_threshold_test, literal.sign, max_digits)
        if abs(literal.parsed) < _EXACT_INTEGER_LIMIT:
            return make_test(min_fractional)
        margin = min_fractional - literal.exact
        is_certain = margin > 0 or (margin == 0 and not literal.strict)
        fractional = make_conjunction(
            [is_integer.negation, make_test(min_fractional if is_certain else min_integer)]
        )
        return make_disjunction(
            [make_conjunction([is_integer, make_test(min_integer)]), fractional]
        )

    round_trips = Matches(numerals.build_round_trip_dfa(), True)
    if isinstance(literal, MultipleOf):
        multiple = Matches(numerals.build_multiples_dfa(literal.divisor), literal.expected)
        # An integer is still an integer after rounding.
        return multiple if literal is INTEGRAL else make_conjunction([multiple, round_trips])
    assert isinstance(literal, InSet)
    if not literal.expected and len(literal.values) <= _MAX_EXCLUDED_VALUES:
        return make_conjunction(
            make_disjunction(
                _lower_literal(make_number_bound(sign, value, True), max_digits) for sign in (1, -1)
            )
            for value in sorted(literal.values)
        )
    values = {
        to_decimal_fraction(number): number
        for number in literal.values
        if _is_within_digits(to_decimal_fraction(number), max_digits)
    }
    integers = frozenset(number for number in values if number.denominator == 1)
    decimals = frozenset(
        number for number in values if float(number) == values[number] or not literal.expected
    )
    scientific = frozenset(
        number for number in literal.values if literal.expected and "e" in repr(number)
    )
    in_set = Matches(
        numerals.build_number_set_dfa(integers, decimals, scientific), literal.expected
    )
    return in_set if literal.expected else make_conjunction([in_set, round_trips])


def _add_scientific_notation(literal: Formula, as_decimal: Formula) -> Formula:
    """Extend `as_decimal` to the texts with an exponent for which `literal` is certainly true."""
    if isinstance(literal, NoFraction) or (isinstance(literal, InSet) and literal.expected):
        return as_decimal
    scientific: Formula = FALSE
    if isinstance(literal, NumberBound):
        scientific = _make_magnitude_test(
            numerals.build_scientific_above_dfa, literal.sign, _find_min_passing_float(literal)
        )
    elif isinstance(literal, InSet) and len(literal.values) <= _MAX_EXCLUDED_VALUES:
        scientific = make_conjunction(
            make_disjunction(
                _add_scientific_notation(make_number_bound(sign, value, True), FALSE)
                for sign in (1, -1)
            )
            for value in sorted(literal.values)
        )
    is_decimal = Matches(numerals.build_decimal_dfa(), True)
    return make_disjunction(
        [
            make_conjunction([is_decimal, as_decimal]),
            make_conjunction([is_decimal.negation, scientific]),
        ]
    )


def _find_min_passing_float(literal: NumberBound) -> Fraction:
    """Return the smallest binary64 that certainly satisfies `literal`, as its printed decimal."""
    bound = max(-_MAX_MAGNITUDE, min(max(literal.parsed, literal.exact), _MAX_MAGNITUDE))
    nearest = math.nextafter(float(bound), -math.inf)
    while (
        bound > -_MAX_MAGNITUDE
        and nearest < _MAX_MAGNITUDE
        and not all(
            value > minimum if literal.strict else value >= minimum
            for value, minimum in (
                (nearest, literal.parsed),
                (to_decimal_fraction(nearest), literal.exact),
            )
        )
    ):
        nearest = math.nextafter(nearest, math.inf)
    return to_decimal_fraction(nearest)


def _compute_thresholds(literal: NumberBound, max_digits: int) -> tuple[Fraction, Fraction]:
    """Return the smallest integer and the smallest decimal that certainly satisfy `literal`."""
    magnitude_limit, strict = Fraction(10**max_digits), literal.strict
    parsed = max(-magnitude_limit, min(literal.parsed, magnitude_limit))
    higher = max(parsed, min(literal.exact, magnitude_limit))
    nearest = float(parsed)
    if nearest < parsed or (strict and nearest == parsed):
        nearest = math.nextafter(nearest, math.inf)
    min_integer = math.floor(higher) + 1 if strict else math.ceil(higher)
    return Fraction(min_integer), to_decimal_fraction(nearest)


def _make_threshold_test(sign: int, max_digits: int, threshold: Fraction) -> Formula:
    """Return the formula `sign * number >= threshold` for numbers within `max_digits`."""
    scale = 10**max_digits
    if abs(threshold) >= scale:
        return TRUE if threshold < 0 else FALSE
    if 0 < threshold * scale <= 1:
        return _make_magnitude_test(numerals.build_decimal_above_dfa, -sign, Fraction(0)).negation
    return _make_magnitude_test(
        numerals.build_decimal_above_dfa, sign, Fraction(math.ceil(threshold * scale), scale)
    )


def _make_magnitude_test(
    build_above_dfa: Callable[[str, Fraction, bool], Dfa], sign: int, threshold: Fraction
) -> Formula:
    """Return the formula `sign * number >= threshold`, in the notation of `build_above_dfa`."""
    sign_text, strict, expected = convert_to_magnitude_test(sign, threshold, strict=False)
    return Matches(build_above_dfa(sign_text, abs(threshold), strict), expected)
