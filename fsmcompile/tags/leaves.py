"""Compile the leaf formats of a structural tag, and collect the metadata for its `Source`.

A leaf format contains no other format. See `translate.py` for the definition of terminators.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from referencing import Registry

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.encoding import Encoding
from fsmcompile.automata.words import Word, build_excluding_dfa, convert_to_word
from fsmcompile.composition.expression import BoundedDfa, EmbeddedFragment, Expression
from fsmcompile.errors import CompileError, UnsupportedError
from fsmcompile.fragments.text import (
    build_terminated_lexeme,
    build_text_lexeme,
    count_terminator_characters,
    make_token_counting_lexeme,
)
from fsmcompile.options import Options
from fsmcompile.regex import Dialect
from fsmcompile.regex.combinators import Alternation, Concatenation
from fsmcompile.regex.parse import parse_regex
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.schema.build.compile import compile_schema_fragment
from fsmcompile.schema.build.punctuation.styles import STYLES, Style
from fsmcompile.schema.parse.resources import make_resource_union
from fsmcompile.sources import grammar_automaton, regex_automaton
from fsmcompile.tags import formats
from fsmcompile.tags.formats import Format, JsonSchema, SingleToken, Token
from fsmruntime.core.layout import MAX_RUN_LENGTH
from fsmruntime.metadata import Narrowing, NarrowingKind
from fsmruntime.vocabulary import Vocabulary

Terminators = tuple[Word, ...] | None

# A marker is the part of a tag's end string that a server's parser searches for: each bracketed
# substring or, if there is none, the whole string without leading JSON closing brackets.
_BRACKETED = re.compile(r"<[^<>]{2,}>|\[/?[A-Z_]{2,}\]")
_MIN_MARKER_LENGTH = 3
_DOTALL_FLAG = "(?s)"


class TagScope(NamedTuple):
    """The constraints that the enclosing tags impose on a format.

    Attributes:
        ends: the end strings of the innermost tag, which free text must not contain.
        end_tokens: the end token of the innermost tag, if it has one.
        markers: the end markers of all enclosing tags, which string values must not contain.
    """

    ends: tuple[Word, ...] = ()
    end_tokens: tuple[Token, ...] = ()
    markers: tuple[str, ...] = ()


def append_terminators(expression: Expression, terminators: Terminators) -> Expression:
    """Return `expression` followed by one of `terminators`, if there are any."""
    return Concatenation([expression, Alternation(terminators)]) if terminators else expression


@contextmanager
def locate_errors(pointer: str) -> Iterator[None]:
    """Attach `pointer` to a `CompileError` from the block, unless it already has a pointer."""
    try:
        yield
    except CompileError as error:
        raise error if error.pointer is not None else error.attach_pointer(pointer) from None


class LeafCompiler:
    """A compiler of leaf formats, which caches their expressions.

    Attributes:
        resolver: looks up the tokens that formats name.
        literals: the literal strings, in which a special token may match in place of its text.
        narrowings: the recorded narrowings, as an ordered set.
        costs: the state count of each schema, keyed by pointer.
    """

    def __init__(self, options: Options, vocabulary: Vocabulary | None) -> None:
        self.options = options
        self.resolver = TokenResolver(vocabulary)
        self.literals: set[str] = set()
        self.narrowings: dict[Narrowing, None] = {}
        self.costs: dict[str, int] = {}
        self._vocabulary = vocabulary
        self._compiled: dict[object, Expression] = {}

    def _record_narrowing(self, kind: NarrowingKind, pointer: str, detail: str) -> None:
        self.narrowings[Narrowing(kind, pointer, detail)] = None

    def compile_literal(self, literal: str | SingleToken) -> Word:
        if isinstance(literal, SingleToken):
            return self.resolver.resolve_word(literal.token)
        self.literals.add(literal)
        return convert_to_word(literal)

    def enter_tag(self, scope: TagScope, ends: Sequence[str | SingleToken]) -> TagScope:
        """Return the scope for the content of a tag in `scope` that ends with one of `ends`."""
        tokens = tuple(end.token for end in ends if isinstance(end, SingleToken))
        texts = [
            *(end for end in ends if isinstance(end, str)),
            *map(self.resolver.get_text, tokens),
        ]
        markers = list(scope.markers)
        for text in texts:
            stripped = text.lstrip("}] \t\r\n").rstrip()
            markers += _BRACKETED.findall(text) or [stripped] * (
                len(stripped) >= _MIN_MARKER_LENGTH
            )
        return TagScope(
            tuple(map(convert_to_word, filter(None, texts))), tokens, (*dict.fromkeys(markers),)
        )

    def get_excluded_words(self, node: Format, pointer: str) -> list[Word]:
        """Return the words that the free text of `node` must not contain.

        For a format that names tokens, these are the texts of its excluded and trigger tokens.
        """
        match node:
            case formats.AnyTokens():
                tokens = list(node.exclude_tokens)
            case formats.TokenTriggeredTags():
                tokens = [*node.exclude_tokens, *node.trigger_tokens]
            case formats.TokenDispatch():
                tokens = [*node.exclude_tokens, *(trigger for trigger, _ in node.rules)]
            case _:
                assert isinstance(node, formats.AnyText | formats.TriggeredTags | formats.Dispatch)
                return [convert_to_word(text) for text in node.excludes]
        self._record_narrowing(
            "marker", pointer, "the tokens are text, which spells none of those named"
        )
        texts = [self.resolver.get_text(token) for token in tokens]
        for token, text in zip(tokens, texts, strict=True):
            if not text and self._vocabulary and not self.resolver.is_special(token):
                raise UnsupportedError(
                    f"token {token} is a partial UTF-8 character, so free text cannot exclude it"
                )
        return [convert_to_word(text) for text in texts if text]

    def compile_any_token(self, excluded: Iterable[Token], pointer: str, scope: TagScope) -> Dfa:
        """Return a DFA for one token that is neither in `excluded` nor an end token of `scope`."""
        self._record_narrowing("marker", pointer, "the token is text, and holds whole characters")
        ranges = self.resolver.get_complement_ranges([*excluded, *scope.end_tokens])
        return Dfa.from_lists([[(*span, 1) for span in ranges], []], [0, 1])

    def compile_free_text(
        self,
        node: formats.AnyText | formats.AnyTokens,
        pointer: str,
        scope: TagScope,
        terminators: Terminators,
    ) -> Expression:
        """Return the free text of `node`, followed by one of `terminators`."""
        max_states = self.options.max_states
        excludes = [*self.get_excluded_words(node, pointer), *scope.ends]
        text_dfa = build_excluding_dfa(excludes, max_states)
        max_chars = node.max_chars if isinstance(node, formats.AnyText) else None
        if 0 in (max_chars, node.max_tokens):
            return append_terminators((), terminators)
        if max_chars and node.max_tokens:
            raise UnsupportedError("max_chars and max_tokens cannot both be enforced")
        if not (limit := max_chars or node.max_tokens):
            return append_terminators(text_dfa, terminators)

        # The counter also counts the terminator, so the minimum terminator cost is added to the
        # limit.
        get_cost = count_terminator_characters if max_chars else self.resolver.count_min_tokens
        costs = (
            {get_cost(terminator) for terminator in terminators}
            if terminators and all(terminators)
            else set()
        )
        if terminators and (len(costs) == 1 or (costs and not max_chars)):
            if not set(terminators) <= set(excludes):
                self._record_narrowing(
                    "marker", pointer, "the text ends where what follows it first occurs"
                )
            if len(costs) > 1:
                self._record_narrowing("marker", pointer, "the longer ends take some of max_tokens")
            lexeme = build_terminated_lexeme(text_dfa, terminators, bool(max_chars), max_states)
            lexeme = lexeme if max_chars else make_token_counting_lexeme(lexeme)
            return EmbeddedFragment(
                lexeme.to_fragment(min(limit + min(costs), MAX_RUN_LENGTH)), pointer
            )
        lexeme, accepting = build_text_lexeme(text_dfa, Encoding.UTF8, bool(max_chars), max_states)
        lexeme = lexeme if max_chars else make_token_counting_lexeme(lexeme)
        fragment = lexeme.to_fragment(min(limit, MAX_RUN_LENGTH), accepting)
        regular_form = BoundedDfa(text_dfa, max_chars) if max_chars else None
        return append_terminators(
            EmbeddedFragment(fragment, pointer, regular_form=regular_form), terminators
        )

    def compile_language(
        self, node: formats.RegexFormat | formats.GrammarFormat, pointer: str
    ) -> Expression:
        """Return the expression for the regex or grammar `node`."""
        if (key := repr(node)) in self._compiled:
            return self._compiled[key]
        if isinstance(node, formats.RegexFormat):
            with locate_errors(pointer := f"{pointer}/pattern"):
                parse_regex(node.pattern, Dialect.PYTHON)  # Report columns without the prefix.
                automaton = regex_automaton(_DOTALL_FLAG + node.pattern, self.options)
        else:
            with locate_errors(pointer := f"{pointer}/grammar"):
                automaton = grammar_automaton(
                    node.grammar, self.options, vocabulary=self._vocabulary
                )
        self.resolver.used_special_tokens |= automaton.source.special_tokens
        for narrowing in automaton.source.narrowings:
            detail = f"in {narrowing.pointer}, {narrowing.detail}"
            self.narrowings[replace(narrowing, pointer=pointer, detail=detail)] = None
        expression = automaton.expression
        if isinstance(expression, EmbeddedFragment):
            expression = replace(expression, pointer=pointer)
        return self._compiled.setdefault(key, expression)

    def compile_schemas(
        self, group: Sequence[tuple[JsonSchema, str]], scope: TagScope, terminators: Terminators
    ) -> Expression:
        """Return the union of the schemas in `group`, followed by one of `terminators`.

        `group` contains (format, pointer) pairs that differ only in `json_schema`.
        """
        settings, pointer = group[0]
        if (style := STYLES.get(settings.style)) is None:
            remedy = f"use one of {', '.join(STYLES)}"
            cause = f"unknown style {settings.style!r}"
            raise CompileError(cause, pointer=f"{pointer}/style", remedy=remedy)
        if style.is_markup and terminators is None:
            cause = f"arguments in the style {settings.style} must be followed by literal text"
            raise UnsupportedError(cause, pointer=pointer, remedy="put them in a tag with an end")
        self.literals.update(style.literals)
        if scope.markers:
            detail = f"no string shows {' or '.join(scope.markers)}, which would end its tag"
            self._record_narrowing("marker", "", detail)
        excludes = dict.fromkeys([*style.excludes, *settings.excludes, *scope.markers])
        style, options = style._replace(excludes=tuple(excludes)), self.options
        if settings.any_order:
            options = replace(options, property_order="any")
        if (max_whitespace := settings.max_whitespace_cnt) is not None:
            options = replace(options, max_whitespace=min(options.max_whitespace, max_whitespace))

        markup_terminators = terminators if style.is_markup and terminators else ()
        schemas = {f"{node_pointer}/json_schema": node.json_schema for node, node_pointer in group}
        text = json.dumps(list(schemas.values()))
        if (key := (text, style, options, markup_terminators)) not in self._compiled:
            self._compiled[key] = self._embed_schemas(
                schemas, len(text), options, style, markup_terminators
            )
        return (
            self._compiled[key]
            if markup_terminators
            else append_terminators(self._compiled[key], terminators)
        )

    def _embed_schemas(
        self,
        schemas: dict[str, formats.Schema],
        text_length: int,
        options: Options,
        style: Style,
        terminators: tuple[Word, ...],
    ) -> EmbeddedFragment:
        """Compile the union of `schemas`, which are keyed by pointer, to one fragment.

        `text_length` is the length of their JSON text.
        """
        pointers = list(schemas)

        def to_tag_pointer(pointer: str | None) -> str:
            branch_match = (
                re.match(r"/anyOf/(\d+)(.*)", pointer or "", re.DOTALL) if pointers[1:] else None
            )
            return (
                pointers[int(branch_match[1])] + branch_match[2]
                if branch_match
                else pointers[0] + (pointer or "")
            )

        document = make_resource_union(schemas) if pointers[1:] else schemas[pointers[0]]
        try:
            result = compile_schema_fragment(
                document, text_length, options, Registry(), "", style, terminators
            )
        except CompileError as error:
            raise error.map_pointers(to_tag_pointer) from None
        for narrowing in result.narrowings:
            pointer = "" if narrowing.kind == "whitespace" else to_tag_pointer(narrowing.pointer)
            self.narrowings[replace(narrowing, pointer=pointer)] = None
        self.costs[pointers[0]] = result.fragment.size
        return EmbeddedFragment(result.fragment, pointers[0], is_trimmed=not style.is_markup)
