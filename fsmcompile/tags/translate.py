"""Translate the format tree of a structural tag to a composition `Expression`.

Arguments in a markup style, and text of bounded length, can only be compiled if the text after them
is known. Each format is therefore translated together with its *terminators*: the literal strings,
one of which follows it. `terminators` is None if no literal follows. At the end of the output, the
only terminator is the empty word.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fsmcompile.automata.words import Word, build_excluding_dfa
from fsmcompile.composition.expression import Expression, build_triggered_text
from fsmcompile.errors import CompileError
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition
from fsmcompile.tags import formats
from fsmcompile.tags.formats import Format, JsonSchema, SingleToken, Tag, Token
from fsmcompile.tags.leaves import (
    LeafCompiler,
    TagScope,
    Terminators,
    append_terminators,
    locate_errors,
)

_NO_LIMIT = 1 << 31  # XGrammar treats a `max` of at least this value as unbounded.


class LocatedFormat(NamedTuple):
    """A format and its JSON pointer in the tag."""

    format: Format
    pointer: str


def translate_format(root: Format, leaves: LeafCompiler) -> Expression:
    """Return the expression for the format `root`, whose leaf formats `leaves` compiles."""
    return _FormatTranslator(leaves).translate_terminated(
        LocatedFormat(root, "/format"), TagScope(), ((),)
    )


def _locate_formats(nodes: Iterable[Format], pointer: str) -> list[LocatedFormat]:
    return [LocatedFormat(node, f"{pointer}/{index}") for index, node in enumerate(nodes)]


def _get_sequence_merge_key(elements: list[Format]) -> tuple[str, ...]:
    """Return a key that is equal for sequences that differ only in their single schema.

    The key is empty unless `elements` has exactly one schema, and otherwise only literals and
    regexes.
    """
    text_types = formats.ConstString | formats.RegexFormat
    if [
        isinstance(element, JsonSchema)
        for element in elements
        if not isinstance(element, text_types)
    ] != [True]:
        return ()
    return tuple(repr(element) if isinstance(element, text_types) else "" for element in elements)


class _FormatTranslator:
    def __init__(self, leaves: LeafCompiler) -> None:
        self._leaves = leaves
        self._max_states = leaves.options.max_states

    def translate_terminated(
        self, located: LocatedFormat, scope: TagScope, terminators: Terminators = None
    ) -> Expression:
        """Return the expression for `located`, followed by one of `terminators`."""
        node, pointer = located
        with locate_errors(pointer):
            match node:
                case (
                    formats.OrFormat()
                    | formats.Tag()
                    | formats.JsonSchema()
                    | formats.SequenceFormat()
                ):
                    return self._translate_alternatives([located], scope, terminators)
                case formats.OptionalFormat(content):
                    present = self.translate_terminated(
                        LocatedFormat(content, f"{pointer}/content"), scope, terminators
                    )
                    return Alternation([present, append_terminators((), terminators)])
                case formats.AnyText() | formats.AnyTokens():
                    return self._leaves.compile_free_text(node, pointer, scope, terminators)
            return append_terminators(
                self._translate_unterminated(node, pointer, scope), terminators
            )

    def _translate_unterminated(self, node: Format, pointer: str, scope: TagScope) -> Expression:
        leaves = self._leaves
        match node:
            case formats.ConstString(value):
                return leaves.compile_literal(value)
            case formats.SingleToken():
                return leaves.compile_literal(node)
            case formats.ExcludeToken(excluded):
                return leaves.compile_any_token(excluded, pointer, scope)
            case formats.RegexFormat() | formats.GrammarFormat():
                return leaves.compile_language(node, pointer)
            case formats.StarFormat(content):
                return self._translate_repeat(content, 0, -1, pointer, scope)
            case formats.PlusFormat(content):
                return self._translate_repeat(content, 1, -1, pointer, scope)
            case formats.RepeatFormat(min_count, max_count, content):
                return self._translate_repeat(content, min_count, max_count, pointer, scope)
            case formats.TagsWithSeparator(tags, separator, at_least_one, stop_after_first):
                tag = self._translate_alternatives(
                    _locate_formats(tags, f"{pointer}/tags"), scope, None
                )
                later_tags = Repetition(Concatenation([leaves.compile_literal(separator), tag]))
                nonempty = tag if stop_after_first else Concatenation([tag, later_tags])
                return nonempty if at_least_one else Repetition(nonempty, 0, 1)
            case formats.TriggeredTags() | formats.TokenTriggeredTags():
                return self._translate_triggered_tags(node, pointer, scope)
        assert isinstance(node, formats.Dispatch | formats.TokenDispatch)
        return self._translate_dispatch(node, pointer, scope)

    def _translate_sequences(
        self, group: list[list[LocatedFormat]], scope: TagScope, terminators: Terminators
    ) -> Expression:
        """Translate the sequences in `group`, which have the same merge key, as one sequence.

        Elements are processed in reverse, so a literal becomes the terminator of its predecessor.
        """
        items: list[Expression] = []
        for choices in reversed(list(zip(*group, strict=True))):
            (node, pointer), literal = choices[0], ""
            if isinstance(node, formats.ConstString):
                literal = node.value
            else:
                if isinstance(node, Tag) and isinstance(node.begin, str):
                    literal, node = node.begin, Tag("", node.content, node.end)
                alternatives = (
                    choices if isinstance(node, JsonSchema) else [LocatedFormat(node, pointer)]
                )
                items.append(self._translate_alternatives(alternatives, scope, terminators))
                terminators = None
            if literal:
                with locate_errors(pointer):
                    terminators = tuple(
                        self._leaves.compile_literal(literal) + suffix
                        for suffix in terminators or [()]
                    )
        return Concatenation([append_terminators((), terminators), *reversed(items)])

    def _translate_alternatives(
        self, choices: Sequence[LocatedFormat], scope: TagScope, terminators: Terminators
    ) -> Expression:
        """Return the union of `choices`, followed by one of `terminators`.

        Choices that differ in only one component are factored, so their schemas can be merged.
        """
        items: list[Expression] = []
        tags: dict[object, list[tuple[Tag, str]]] = {}
        sequences: dict[object, list[list[LocatedFormat]]] = {}
        schemas: dict[object, list[tuple[JsonSchema, str]]] = {}
        for node, pointer in (pending := list(choices)):
            match node:
                case formats.OrFormat(elements):
                    pending += _locate_formats(elements, f"{pointer}/elements")
                case formats.Tag(begin, _, end):
                    tags.setdefault(repr((begin, end)), []).append((node, pointer))
                case formats.SequenceFormat(elements):
                    located = _locate_formats(elements, f"{pointer}/elements")
                    sequences.setdefault(_get_sequence_merge_key(elements) or pointer, []).append(
                        located
                    )
                case formats.JsonSchema():
                    settings = node.style, node.any_order, node.max_whitespace_cnt, node.excludes
                    schemas.setdefault(settings, []).append((node, pointer))
                case _:
                    items.append(
                        self.translate_terminated(LocatedFormat(node, pointer), scope, terminators)
                    )
        items += (self._translate_tags(group, scope, terminators) for group in tags.values())
        items += (
            self._translate_sequences(group, scope, terminators) for group in sequences.values()
        )
        items += (
            self._leaves.compile_schemas(group, scope, terminators) for group in schemas.values()
        )
        return Alternation(items)

    def _translate_tags(
        self, group: list[tuple[Tag, str]], scope: TagScope, terminators: Terminators
    ) -> Expression:
        """Translate the tags in `group`, which have the same `begin` and `end`, as one tag."""
        (tag, pointer), leaves = group[0], self._leaves
        contents = [
            LocatedFormat(node.content, f"{node_pointer}/content") for node, node_pointer in group
        ]
        ends = tag.end if isinstance(tag.end, tuple) else (tag.end,)
        with locate_errors(f"{pointer}/begin"):
            begin = leaves.compile_literal(tag.begin)
        with locate_errors(f"{pointer}/end"):
            end_words, inner_scope = (
                tuple(map(leaves.compile_literal, ends)),
                leaves.enter_tag(scope, ends),
            )
        if not any(end_words):
            return Concatenation(
                [begin, self._translate_alternatives(contents, inner_scope, terminators)]
            )
        if all(end_words):
            content = self._translate_alternatives(contents, inner_scope, end_words)
        else:
            content = append_terminators(
                self._translate_alternatives(contents, inner_scope, None), end_words
            )
        return append_terminators(Concatenation([begin, content]), terminators)

    def _translate_repeat(
        self, node: Format, min_count: int, max_count: int, pointer: str, scope: TagScope
    ) -> Expression:
        """Return `min_count` to `max_count` repetitions of `node`; -1 means no maximum."""
        if 0 <= max_count < min_count:
            raise CompileError(f"min is {min_count}, which is more than max ({max_count})")
        item = self.translate_terminated(LocatedFormat(node, f"{pointer}/content"), scope)
        if 0 <= max_count < _NO_LIMIT:
            return Repetition(item, min_count, max_count)
        if not isinstance(node, formats.ExcludeToken):
            return Repetition(item, min_count)
        tail = self.translate_terminated(
            LocatedFormat(formats.AnyTokens(node.exclude_tokens), pointer), scope
        )
        return Concatenation([Repetition(item, min_count, min_count), tail])

    def _translate_triggered_tags(
        self,
        node: formats.TriggeredTags | formats.TokenTriggeredTags,
        pointer: str,
        scope: TagScope,
    ) -> Expression:
        triggers: Sequence[Token]
        is_text = isinstance(node, formats.TriggeredTags)
        triggers = node.triggers if isinstance(node, formats.TriggeredTags) else node.trigger_tokens
        tags_by_trigger: dict[Word, list[LocatedFormat]] = {
            self._compile_trigger(trigger, is_text): [] for trigger in triggers
        }
        for index, tag in enumerate(node.tags):
            with locate_errors(f"{pointer}/tags/{index}/begin"):
                begin = self._leaves.compile_literal(tag.begin)
                matching = [word for word in tags_by_trigger if begin[: len(word)] == word]
                if len(matching) != 1:
                    raise CompileError(
                        f"begin must start with exactly one trigger, but matches {len(matching)}"
                    )
            begin_suffix = tag.begin[len(matching[0]) :] if isinstance(tag.begin, str) else ""
            located = LocatedFormat(
                Tag(begin_suffix, tag.content, tag.end), f"{pointer}/tags/{index}"
            )
            tags_by_trigger[matching[0]].append(located)
        bodies = {
            word: self._translate_alternatives(tags, scope, None)
            for word, tags in tags_by_trigger.items()
        }
        first_tag = Alternation([Concatenation([word, body]) for word, body in bodies.items()])
        if node.at_least_one and node.stop_after_first:
            return first_tag
        excludes = [*self._leaves.get_excluded_words(node, pointer), *scope.ends]
        text = self._build_triggered_text(bodies, excludes, loops=not node.stop_after_first)
        return Concatenation([first_tag, text]) if node.at_least_one else text

    def _translate_dispatch(
        self, node: formats.Dispatch | formats.TokenDispatch, pointer: str, scope: TagScope
    ) -> Expression:
        rules: dict[Word, list[LocatedFormat]] = {}
        for index, (trigger, body) in enumerate(node.rules):
            word = self._compile_trigger(trigger, isinstance(node, formats.Dispatch))
            rules.setdefault(word, []).append(LocatedFormat(body, f"{pointer}/rules/{index}/1"))
        bodies = {
            word: self._translate_alternatives(located, scope, None)
            for word, located in rules.items()
        }
        return self._build_triggered_text(
            bodies, self._leaves.get_excluded_words(node, pointer), node.loop
        )

    def _compile_trigger(self, trigger: Token, is_text: bool) -> Word:
        return self._leaves.compile_literal(
            trigger if is_text and isinstance(trigger, str) else SingleToken(trigger)
        )

    def _build_triggered_text(
        self, bodies: dict[Word, Expression], excludes: list[Word], loops: bool
    ) -> Expression:
        """Return free text without `excludes`, in which each trigger in `bodies` starts its body.

        If `loops` is true, free text resumes after a body. Otherwise the first body ends the text.
        """
        untriggered = build_excluding_dfa([*bodies, *excludes], self._max_states)
        triggered = build_triggered_text(bodies, excludes, self._max_states)
        return (
            Concatenation([Repetition(triggered), untriggered])
            if loops
            else Alternation([triggered, untriggered])
        )
