"""DFAs over the text of numbers.

`build_decimal_dfa`, `build_decimal_or_scientific_dfa` and `build_finite_number_dfa` define syntax.
The other DFAs are predicates, which are correct only on texts in plain decimal notation or, where
their documentation says so, in scientific notation.
"""

from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import product
from typing import TypeVar

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.worklist import build_dfa
from fsmcompile.errors import BudgetError
from fsmcompile.regex import Dialect, compile_pattern
from fsmcompile.schema.syntax import (
    make_alternation,
    make_magnitude_above_regex,
    split_decimal_digits,
)
from fsmcompile.work import cache_with_work
from fsmruntime.core.layout import MAX_STATES

StateT = TypeVar("StateT", bound=Hashable)

MAX_REMAINDERS = 100_000
_DECIMAL = r"-?(0|[1-9]\d*)(\.\d+)?"
_DECIMAL_CHARACTERS = "-.0123456789"
_ALL_CHARACTERS = f"{_DECIMAL_CHARACTERS}+Ee"
_MAX_EXPONENT = 308
_ROUND_TRIP_DIGITS = 15


def _compile_regex(source: str) -> Dfa:
    return compile_pattern(source, Dialect.PYTHON, MAX_STATES).dfa


def build_decimal_dfa() -> Dfa:
    return _compile_regex(_DECIMAL)


def build_decimal_or_scientific_dfa() -> Dfa:
    """Return a DFA for plain decimals, and for finite numbers in normalized scientific notation."""
    exponent = r"-\d{1,3}|\+?(\d\d?|[0-2]\d\d|30[0-7])"
    return _compile_regex(rf"{_DECIMAL}|-?[1-9](\.\d+)?[eE]({exponent})")


def build_integer_dfa() -> Dfa:
    return _compile_regex(r"-?\d+")


@cache_with_work(maxsize=None)
def build_finite_number_dfa(max_digits: int) -> Dfa:
    """Return a DFA for JSON numbers whose exponent cannot overflow `max_digits` digits."""
    exponents = "|".join(map(str, range(_MAX_EXPONENT - max_digits + 1)))
    return _compile_regex(rf"{_DECIMAL}([eE](-\d+|\+?0*({exponents})))?")


def _build_character_dfa(
    start: StateT,
    get_successor: Callable[[StateT, str], StateT | None],
    is_accepting: Callable[[StateT], bool],
    alphabet: str = _DECIMAL_CHARACTERS,
) -> Dfa:
    """Return the minimal DFA of the transition function `get_successor` over `alphabet`."""

    def iter_edges(state: StateT) -> Iterator[tuple[int, int, StateT]]:
        for character in alphabet:
            if (target := get_successor(state, character)) is not None:
                yield ord(character), ord(character), target

    return minimize_dfa(build_dfa(start, iter_edges, is_accepting, MAX_STATES))


@cache_with_work(maxsize=None)
def build_round_trip_dfa() -> Dfa:
    """Return a DFA for integers and for decimals with at most 15 significant digits.

    These numbers round-trip through `json.loads`.
    """

    def get_successor(state: tuple[bool, int], character: str) -> tuple[bool, int] | None:
        has_point, digit_count = state
        if character in "-.":
            return (character == ".", digit_count) if digit_count <= _ROUND_TRIP_DIGITS else None
        if has_point and digit_count >= _ROUND_TRIP_DIGITS:
            return state if character == "0" else None
        return has_point, min(digit_count + bool(digit_count or character != "0"), 16)

    return _build_character_dfa((False, 0), get_successor, lambda state: True)


@cache_with_work(maxsize=256)
def build_decimal_above_dfa(sign_text: str, bound: Fraction, strict: bool) -> Dfa:
    """Return a DFA for decimals with `sign_text` and magnitude > `bound` (>= unless `strict`)."""
    return _compile_regex(f"{sign_text}{make_magnitude_above_regex(bound, strict)}[0-9.]*")


@cache_with_work(maxsize=256)
def build_scientific_above_dfa(sign_text: str, bound: Fraction, strict: bool) -> Dfa:
    """Return the equivalent of `build_decimal_above_dfa` for scientific notation.

    Either the exponent is greater than that of `bound`, or it is equal and the mantissa decides.
    """
    if not bound:
        return _compile_regex(f"{sign_text}[1-9].*")
    power = Decimal(".".join(split_decimal_digits(bound))).adjusted()
    mantissa = make_magnitude_above_regex(bound / Fraction(10) ** power, strict)
    greater, equal = _make_min_exponent_regex(power + 1), _make_min_exponent_regex(power)
    return _compile_regex(f"{sign_text}([0-9.]+[eE]{greater}|{mantissa}[0-9.]*[eE]{equal})")


def _make_min_exponent_regex(min_exponent: int) -> str:
    if min_exponent > 0:
        return rf"\+?0*{make_magnitude_above_regex(Fraction(min_exponent), strict=False)}\d*"
    return rf"(\+?\d+|-0*{make_alternation(range(1 - min_exponent))})"


@cache_with_work(maxsize=64)
def build_multiples_dfa(divisor: Fraction) -> Dfa:
    """Return a DFA for the multiples of `divisor`, which tracks the remainder digit by digit."""
    integer_digits, fraction_digits = split_decimal_digits(divisor)
    scale = len(fraction_digits)
    significant = (integer_digits + fraction_digits).rstrip("0")
    # divisor == modulus * 10**zeros / 10**scale
    modulus, zeros = int(significant), len(integer_digits) + scale - len(significant)
    if modulus * (scale + zeros + 2) > MAX_REMAINDERS:
        raise BudgetError(
            f"multipleOf needs a DFA of more than {MAX_REMAINDERS:,} states to track the "
            f"remainders of a divisor with {len(significant):,} significant digits",
            remedy="use a divisor with fewer significant digits",
        )
    # The remainder, the count of trailing zeros, and the count of fraction digits (-1 before the
    # point).
    RemainderState = tuple[int, int, int]

    def get_successor(state: RemainderState, character: str) -> RemainderState | None:
        remainder, trailing_zeros, fraction_length = state
        if character in "-.":
            return (
                (remainder, trailing_zeros, 0 if character == "." else -1)
                if fraction_length < 0
                else None
            )
        if fraction_length == scale:
            return state if character == "0" else None
        fraction_length += fraction_length >= 0
        if character == "0" and trailing_zeros < zeros:
            return remainder, trailing_zeros + 1, fraction_length
        shift = 10 if character == "0" else 10 ** (trailing_zeros + 1)
        remainder = (remainder * shift + int(character)) % modulus
        return remainder, zeros if character == "0" else 0, fraction_length

    def is_accepting(state: RemainderState) -> bool:
        remainder, trailing_zeros, fraction_length = state
        return (
            trailing_zeros == zeros
            and remainder * 10 ** (scale - max(fraction_length, 0)) % modulus == 0
        )

    return _build_character_dfa((0, zeros, -1), get_successor, is_accepting)


@cache_with_work(maxsize=64)
def build_number_set_dfa(
    integers: frozenset[Fraction], decimals: frozenset[Fraction], scientific: frozenset[float]
) -> Dfa:
    """Return a DFA for a finite set of numbers.

    It accepts `integers` without a fraction, `decimals` with a fraction, and `scientific` with an
    exponent.
    """

    def format_numbers(numbers: frozenset[Fraction], has_point: bool) -> set[str]:
        return {
            sign + ".".join(split_decimal_digits(number)[: 2 if has_point else 1])
            for number in numbers
            for sign in ([""] if number > 0 else ["-"] if number else ["", "-"])
        }

    texts = format_numbers(integers, False) | format_numbers(decimals, True)
    for mantissa, _, exponent in (repr(number).partition("e") for number in scientific):
        mantissas = {mantissa, mantissa if "." in mantissa else f"{mantissa}.0"}
        exponents = {exponent, str(int(exponent))}
        texts.update(map("".join, product(mantissas, "eE", exponents)))
    prefixes = {text[:end] for text in texts for end in range(len(text) + 1)}

    # A state is a prefix of one of `texts`, or "padding" for trailing zeros after a fraction.
    def get_successor(text: str, character: str) -> str | None:
        if text + character in prefixes:
            return text + character
        return "padding" if character == "0" and is_padded(text) else None

    def is_padded(text: str) -> bool:
        return text == "padding" or (
            "." in text and "e" not in text.lower() and text.rstrip("0") in texts
        )

    return _build_character_dfa(
        "", get_successor, lambda text: text in texts or is_padded(text), _ALL_CHARACTERS
    )
