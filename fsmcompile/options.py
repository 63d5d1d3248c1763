"""Compiler options, which bound the generated language and the size of the automaton."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from fsmcompile.errors import CompileError
from fsmcompile.schema.parse.dialects import KEYWORDS, suggest_keyword
from fsmruntime.core.layout import MAX_RUN_LENGTH, MAX_STATES

DEFAULT_DEPTH = 16
MAX_DEPTH = 64
MAX_DIGITS = 200

PropertyOrder = Literal["required", "any", "declared"]
Whitespace = Literal["printed", "any"]

# The minimum and maximum of each numeric option.
_RANGES = {
    "max_whitespace": (0, MAX_RUN_LENGTH),
    "max_digits": (1, MAX_DIGITS),
    "max_depth": (0, MAX_DEPTH),
    "max_states": (1, MAX_STATES),
    "max_items": (0, MAX_STATES),
    "max_length": (0, MAX_RUN_LENGTH),
}
_NULLABLE_OPTIONS = ("max_depth", "max_items", "max_length")
# The most permissive value of each option that restricts the generated language.
RELAXED_VALUES: dict[str, Any] = {
    "max_depth": MAX_DEPTH,
    "max_whitespace": MAX_RUN_LENGTH,
    "whitespace": "any",
    "max_digits": MAX_DIGITS,
    "max_items": None,
    "max_length": None,
    "property_order": "any",
    "extra_properties": True,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Bounds on the generated language and on the size of the automaton.

    Attributes:
        whitespace: the whitespace between JSON tokens. "printed" allows what JSON serializers emit:
            nothing, a space, or a line break with indentation. "any" allows any whitespace.
        max_whitespace: the maximum number of consecutive whitespace characters between JSON tokens;
            0 gives compact JSON.
        max_digits: the maximum number of consecutive digits in a JSON number.
        max_depth: the maximum nesting depth of free-form values and of recursion. None means 16.
        max_states: the maximum number of states in the byte automaton.
        max_items: the maximum length of every array, except free-form arrays.
        max_length: the maximum length of every string value.
        property_order: with "required", a key must follow the required keys that are declared
            before it. "any" allows every order, and "declared" only the declaration order.
        extra_properties: whether to generate undeclared keys where `additionalProperties` is
            absent.
        nullable: whether to apply OpenAPI's `nullable`. None applies it if no draft is declared.
        unenforced: the keywords to ignore, rather than reject, where they cannot be enforced.
    """

    whitespace: Whitespace = "printed"
    max_whitespace: int = 64
    max_digits: int = 32
    max_depth: int | None = None
    max_states: int = 4_000_000
    max_items: int | None = None
    max_length: int | None = None
    property_order: PropertyOrder = "required"
    extra_properties: bool = False
    nullable: bool | None = None
    unenforced: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in _NULLABLE_OPTIONS:
                continue
            if type(value) is not int or not minimum <= value <= maximum:
                raise CompileError(
                    f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}"
                )
        for name, flag_type in (("extra_properties", bool), ("nullable", bool | None)):
            if not isinstance(getattr(self, name), flag_type):
                raise CompileError(f"{name} must be true or false, not {getattr(self, name)!r}")
        for name, literal_type in (("whitespace", Whitespace), ("property_order", PropertyOrder)):
            if (value := getattr(self, name)) not in get_args(literal_type):
                choices = ", ".join(f'"{choice}"' for choice in get_args(literal_type))
                raise CompileError(f"{name} must be one of {choices}, not {value!r}")
        keywords = self.unenforced
        if not isinstance(keywords, list | tuple | set | frozenset) or not all(
            isinstance(keyword, str) for keyword in keywords
        ):
            raise CompileError(f"unenforced must be a list of keywords, not {keywords!r}")
        for keyword in keywords:
            if keyword not in KEYWORDS:
                suggestion = suggest_keyword(keyword)
                cause = f"unenforced lists {keyword!r}, which is not a keyword"
                raise CompileError(cause, remedy=suggestion and f"did you mean {suggestion}?")
        object.__setattr__(self, "unenforced", tuple(sorted(set(keywords))))

    @property
    def depth(self) -> int:
        return DEFAULT_DEPTH if self.max_depth is None else self.max_depth


def relax_options(options: Options, *names: str) -> Options:
    """Return a copy of `options` in which each of `names` has its most permissive value."""
    return replace(options, **{name: RELAXED_VALUES[name] for name in names})
