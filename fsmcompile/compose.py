"""Sequence, choice and repetition of automata, and free text around them.

A part is an `Automaton` or a string, which matches literally. Where a string contains the name of
one of a vocabulary's special tokens, both that token and its text match.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from fsmcompile.automata.dfa import FIRST_TOKEN
from fsmcompile.automata.words import Word, build_excluding_dfa, convert_to_word
from fsmcompile.automaton import Automaton, build_automaton, make_source
from fsmcompile.composition.assembly import assemble_fragment
from fsmcompile.composition.expression import Expression, build_triggered_text
from fsmcompile.errors import CompileError
from fsmcompile.options import Options
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition
from fsmcompile.regex.tokens import convert_literal_to_word
from fsmcompile.work import charge_work
from fsmruntime.metadata import Source
from fsmruntime.wrapping import Wrapping

Part = Automaton | str

MAX_MARKER_LENGTH = 256


def sequence(*parts: Part) -> Automaton:
    """Return an automaton that matches each of `parts` in order."""
    return _build_composition(
        Concatenation([*map(_convert_to_expression, parts)]), parts, sequence=_describe_parts(parts)
    )


def choice(*parts: Part) -> Automaton:
    """Return an automaton that matches any one of `parts`."""
    return _build_composition(
        Alternation([*map(_convert_to_expression, parts)]), parts, choice=_describe_parts(parts)
    )


def repeat(part: Part, least: int = 0, most: int | None = None) -> Automaton:
    """Return an automaton that matches `part` from `least` to `most` times; None is unbounded."""
    if least < 0 or (most is not None and most < least):
        raise CompileError(f"repeat needs 0 <= least <= most; got least={least}, most={most}")
    expression = Repetition(_convert_to_expression(part), least, most)
    return _build_composition(
        expression, [part], repeat=_describe_parts([part]), least=least, most=most
    )


def free_text(
    until: Mapping[str, Part] = MappingProxyType({}), *, excludes: Sequence[str] = ()
) -> Automaton:
    """Return an automaton for any text that ends with a key of `until`, then that key's part.

    The text ends at the first occurrence of any key, and contains none of `excludes`. If `until` is
    empty, the automaton matches the text alone.
    """
    if isinstance(excludes, str):
        raise CompileError(f"excludes must be a list of strings, not the string {excludes!r}")
    parts, excluded_words = (
        [*until, *until.values()],
        [_parse_marker(text, "an exclusion") for text in excludes],
    )
    bodies = {
        _parse_marker(key, "a trigger"): _convert_to_expression(part) for key, part in until.items()
    }
    descriptions = dict(zip(until, _describe_parts(until.values()), strict=True))

    def build_with_options(options: Options) -> Automaton:
        max_states = options.max_states
        expression = (
            build_triggered_text(bodies, excluded_words, max_states)
            if until
            else build_excluding_dfa(excluded_words, max_states)
        )
        return _build_composition(expression, parts, until=descriptions, excludes=list(excludes))

    return replace(
        build_automaton("composition", build_with_options, _get_options(parts)), rebuild=None
    )


def wrap(
    automaton: Automaton,
    *,
    free_until: str | None = None,
    prefix: str = "",
    suffix: str = "",
    special_tokens: Mapping[str, int] = MappingProxyType({}),
) -> Automaton:
    """Return an automaton for free text, then `prefix`, `automaton` and `suffix`.

    The free text runs up to and including the first occurrence of `free_until`, and is omitted if
    that is None. In `free_until`, `prefix` and `suffix`, a name in `special_tokens` matches only
    that token, and not its text.
    """
    if not isinstance(automaton, Automaton):
        raise _make_type_error(automaton)
    if free_until is None and not prefix and not suffix:
        return automaton
    delimiters = free_until, prefix, suffix, dict(special_tokens)

    def build_wrapped(_: Options) -> Automaton:
        charge_work(automaton.work)
        return _wrap_body(automaton, *delimiters)

    wrapped = build_automaton(automaton.source.kind, build_wrapped, _get_options([automaton]))
    rebuild = automaton.rebuild and partial(_rebuild_wrapped, automaton.rebuild, delimiters)
    return replace(wrapped, rebuild=rebuild)


def _rebuild_wrapped(
    rebuild: Callable[[Options], Automaton],
    delimiters: tuple[str | None, str, str, Mapping[str, int]],
    options: Options,
) -> Automaton:
    return _wrap_body(rebuild(options), *delimiters)


def _wrap_body(
    automaton: Automaton,
    free_until: str | None,
    prefix: str,
    suffix: str,
    special_tokens: Mapping[str, int],
) -> Automaton:
    source, used_tokens = automaton.source, dict(automaton.source.special_tokens)

    def resolve_name(name: str) -> Word:
        _add_tokens(used_tokens, {name: special_tokens[name]})
        return (FIRST_TOKEN + used_tokens[name],)

    prefix_word, suffix_word = (
        convert_literal_to_word(text, special_tokens, resolve_name) for text in (prefix, suffix)
    )
    expression: Expression = Concatenation([prefix_word, automaton.expression, suffix_word])
    if free_until is not None:
        _parse_marker(free_until, "free_until")
        trigger = convert_literal_to_word(free_until, special_tokens, resolve_name)
        # The free text may not contain a special token's name as text, so that splitting the
        # decoded output at the delimiter finds the same boundary.
        token_names = {FIRST_TOKEN + token_id: name for name, token_id in used_tokens.items()}
        text_forms = [
            trigger[:index] + convert_to_word(token_names[symbol])
            for index, symbol in enumerate(trigger)
            if symbol in token_names
        ]
        max_states = _get_options([automaton]).max_states
        expression = build_triggered_text({trigger: expression}, text_forms[:1], max_states)
    wrapping = Wrapping(free_until, prefix, suffix, source.kind, source.text)
    return _assemble_automaton(
        expression, wrapping.wrap_source(source, used_tokens), automaton.markers
    )


def _parse_marker(text: str, role: str) -> Word:
    """Return the word of a trigger or exclusion. `role` names `text` in the error message."""
    if not 0 < len(text) <= MAX_MARKER_LENGTH:
        raise CompileError(f"{role} must have 1 to {MAX_MARKER_LENGTH} characters, not {len(text)}")
    return convert_to_word(text)


def _convert_to_expression(part: Part) -> Expression:
    if not isinstance(part, Automaton | str):
        raise _make_type_error(part)
    return convert_to_word(part) if isinstance(part, str) else part.expression


def _make_type_error(value: object) -> TypeError:
    return TypeError(f"expected an Automaton, as from schema_automaton, not {type(value).__name__}")


def _describe_parts(parts: Iterable[Part]) -> list[object]:
    return [
        part if isinstance(part, str) else {part.source.kind: part.source.text} for part in parts
    ]


def _get_options(parts: Sequence[Part]) -> Options:
    """Return the options of the first automaton in `parts`, or the defaults."""
    return Options(**next((part.source.options for part in parts if not isinstance(part, str)), {}))


def _add_tokens(used_tokens: dict[str, int], tokens: Mapping[str, int]) -> None:
    """Add `tokens` to `used_tokens`. Raises `CompileError` if a name has two ids."""
    for name, token in tokens.items():
        if used_tokens.setdefault(name, token) != token:
            raise CompileError(
                f"the parts use two ids for the token {name!r}: {used_tokens[name]} and {token}"
            )


def _build_composition(
    expression: Expression, parts: Sequence[Part], **description: object
) -> Automaton:
    """Return the automaton of `expression`. `description` is stored as its source text."""
    sources = [part.source for part in parts if isinstance(part, Automaton)]
    narrowings = dict.fromkeys(narrowing for source in sources for narrowing in source.narrowings)
    source = make_source("composition", json.dumps(description), _get_options(parts), narrowings)
    for part_source in sources:
        _add_tokens(source.special_tokens, part_source.special_tokens)
    markers = ({part} if isinstance(part, str) else part.markers for part in parts)
    assemble = partial(_assemble_automaton, expression, source, frozenset().union(*markers))
    automaton = build_automaton("composition", lambda _: assemble(), _get_options(parts))
    return replace(automaton, rebuild=None)


def _assemble_automaton(
    expression: Expression, source: Source, markers: frozenset[str]
) -> Automaton:
    fragment, narrowings = assemble_fragment(expression, Options(**source.options))
    source = replace(source, narrowings=tuple(dict.fromkeys([*source.narrowings, *narrowings])))
    return Automaton(fragment, source, expression, markers)
