"""Builds the fragment for one value: the union over its types, and its style's delimiters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache

from fsmcompile.automata.words import convert_to_word
from fsmcompile.fragments.fragment import NO_STATE, Fragment, FragmentBuilder, PortMap, encode_port
from fsmcompile.fragments.outlining import MIN_OUTLINED_SIZE
from fsmcompile.schema.build.context import BuildContext
from fsmcompile.schema.build.punctuation.brackets import BracketBuilder
from fsmcompile.schema.build.punctuation.markup import MarkupBuilder
from fsmcompile.schema.build.queries import Outcome, Recognizer, ValueAlternatives
from fsmcompile.schema.build.raw import build_raw_string
from fsmcompile.schema.build.strings import build_string_recognizer
from fsmcompile.schema.logic.formula import find_required_set
from fsmcompile.work import cache_with_work


def build_bracketed_value(
    context: BuildContext, alternatives: ValueAlternatives, is_root: bool
) -> Recognizer | None:
    """Build a recognizer for optional whitespace and then a value, in a bracketed style.

    `is_root` is true for the top-level value. Return None if no value has an outcome.
    """
    builder, ports, style = BracketBuilder(context.options), PortMap[Outcome](()), context.style
    start = builder.add_initial_whitespace_state() if is_root else builder.add_whitespace_state()
    _add_scalars(builder, start, alternatives, ports.__getitem__)
    delimited = (
        [(style.quote, _build_string(context, alternatives))] if alternatives.strings else []
    )
    for json_type, container in alternatives.containers.items():
        delimited.append((style.get_opening_bracket(json_type), container))
    for opener, recognizer in delimited:
        if recognizer:
            exits = [ports[outcome] for outcome in recognizer.outcomes]
            builder.add_delimiter(
                start, convert_to_word(opener), builder.enter_fragment(recognizer.fragment, exits)
            )
    return Recognizer(builder.build_fragment(start), ports.keys) if ports.keys else None


def _add_scalars(
    builder: BracketBuilder | MarkupBuilder,
    state: int,
    alternatives: ValueAlternatives,
    get_exit: Callable[[Outcome], int],
) -> None:
    """Add the keywords and numbers of `alternatives` to the whitespace state `state`."""
    for keyword, outcome in alternatives.keywords.items():
        builder.add_delimiter(state, convert_to_word(keyword), get_exit(outcome))
    if number := alternatives.number:
        builder.splice_fragment(
            state, number.fragment, [get_exit(outcome) for outcome in number.outcomes]
        )


def _build_string(context: BuildContext, alternatives: ValueAlternatives) -> Recognizer | None:
    """Build the recognizer for the text that follows a string's opening quote.

    A trie may enter a string body at any state, so only a wrapper around it can be callable.
    """
    if context.style.is_raw:
        ports = PortMap[Outcome](())
        call = build_raw_string(
            context, alternatives._replace(keywords={}, number=None), ports.__getitem__
        )
        recognizer = call and Recognizer(
            call.fragment, [ports.keys[encode_port(address)] for address in call.exits]
        )
    else:
        recognizer = build_string_recognizer(context, alternatives.strings)
    if not recognizer or context.is_memoryless or recognizer.fragment.size <= MIN_OUTLINED_SIZE:
        return recognizer or None
    return recognizer._replace(
        fragment=_make_callable_wrapper(recognizer.fragment, len(recognizer.outcomes))
    )


@cache_with_work(maxsize=256)
def _make_callable_wrapper(fragment: Fragment, port_count: int) -> Fragment:
    builder = FragmentBuilder()
    start = builder.enter_fragment(fragment, map(encode_port, range(port_count)))
    return replace(builder.build_fragment(start), is_callable=True)


def build_markup_value(
    context: BuildContext, by_label: Mapping[str, ValueAlternatives]
) -> Recognizer | None:
    """Build a recognizer for a label, a value whose type has that label, and the closing tag."""
    style, ports = context.style, PortMap[Outcome](())
    builder = MarkupBuilder(context.options, is_spaced=not style.nests)

    @cache
    def add_tag_name(outcome: Outcome) -> int:
        name = style.name and style.name + style.key_close
        return builder.add_prefix(name.encode(), ports[outcome]) if outcome else NO_STATE

    @cache
    def add_closing_tag(outcome: Outcome) -> int:
        state = builder.add_whitespace_state()
        builder.add_delimiter(state, convert_to_word(style.value_close), add_tag_name(outcome))
        return state

    def add_value(alternatives: ValueAlternatives) -> int:
        get_exit = add_tag_name if style.nests else add_closing_tag
        containers = {
            style.get_opening_bracket(json_type): builder.enter_fragment(
                container.fragment, map(get_exit, container.outcomes)
            )
            for json_type, container in alternatives.containers.items()
        }
        if len(containers) < len(alternatives.containers):
            context.record_narrowing(
                "style", "in this style, what may be an object is never an array"
            )
        if alternatives.strings:
            _report_overlap(context, alternatives, containers)
            call = build_raw_string(context, alternatives, add_tag_name, list(containers.items()))
            return builder.enter_fragment(*call) if call else NO_STATE
        if "" in containers:
            return containers[""]
        state = builder.add_whitespace_state()
        _add_scalars(builder, state, alternatives, add_closing_tag)
        for bracket, target in containers.items():
            builder.add_delimiter(state, convert_to_word(bracket), target)
        return state

    starts = {
        label: add_value(alternatives)
        for label, alternatives in by_label.items()
        if any(alternatives)
    }
    if not ports.keys or set(starts.values()) == {NO_STATE}:
        return None
    if (start := starts.get("")) is None:
        start = builder.add_whitespace_state(is_spaced=False)
        for label, target in starts.items():
            builder.add_delimiter(start, convert_to_word(label), target)
    return Recognizer(builder.build_fragment(start), ports.keys)


def _report_overlap(
    context: BuildContext, alternatives: ValueAlternatives, brackets: Iterable[str]
) -> None:
    """Record a narrowing for each of `brackets` that could also begin a valid string."""
    for bracket in brackets:
        for query in alternatives.strings:
            set_test = find_required_set(query.required)
            if not set_test or any(text.startswith(bracket) for text in set_test.values):
                context.record_narrowing(
                    "ambiguous", f"a value that starts with {bracket} is not a string"
                )
