"""Compile each kind of source to a token table in one call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from referencing import Registry

from fsmcompile import sources
from fsmcompile.automaton import compile_to_table
from fsmcompile.errors import CompileError
from fsmcompile.inputs.content import Reply, make_tools_content
from fsmcompile.options import Options
from fsmcompile.regex import Fsm
from fsmcompile.tags import structural_tag_automaton
from fsmcompile.tags.leaves import locate_errors
from fsmcompile.tools.reply import ReasoningMode
from fsmruntime import Table, Vocabulary


def compile_json_schema(
    schema: object,
    vocabulary: Vocabulary,
    options: Options | None = None,
    *,
    registry: Registry[Any] | None = None,
    base_uri: str = "",
) -> Table:
    """Compile a JSON Schema: a dict, a bool, JSON text, or a type that Pydantic can validate.

    A `$ref` to another document is resolved against `base_uri`, and looked up in `registry`.
    """
    make_automaton = partial(
        sources.schema_automaton, schema, options, registry=registry, base_uri=base_uri
    )
    return compile_to_table(make_automaton, vocabulary)


def compile_regex(regex: str, vocabulary: Vocabulary, options: Options | None = None) -> Table:
    """Compile a regex, with the meaning of `re.fullmatch` under `re.ASCII`."""
    return compile_to_table(partial(sources.regex_automaton, regex, options), vocabulary)


def compile_choice(
    strings: Iterable[str], vocabulary: Vocabulary, options: Options | None = None
) -> Table:
    """Compile a choice among literal strings."""
    return compile_to_table(partial(sources.choice_automaton, strings, options), vocabulary)


def compile_fsm(fsm: Fsm, vocabulary: Vocabulary, options: Options | None = None) -> Table:
    """Compile an interegular FSM."""
    return compile_to_table(partial(sources.fsm_automaton, fsm, options), vocabulary)


def compile_grammar(grammar: str, vocabulary: Vocabulary, options: Options | None = None) -> Table:
    """Compile a grammar in GBNF or Lark."""
    make_automaton = partial(sources.grammar_automaton, grammar, options, vocabulary=vocabulary)
    return compile_to_table(make_automaton, vocabulary)


def compile_structural_tag(
    tag: object, vocabulary: Vocabulary, options: Options | None = None
) -> Table:
    """Compile a structural tag: a dict or JSON text, in the current or the legacy format."""
    automaton = structural_tag_automaton(tag, options, vocabulary=vocabulary)
    with locate_errors(""):
        return automaton.table(vocabulary)


def compile_tools(
    tools: object,
    vocabulary: Vocabulary,
    options: Options | None = None,
    *,
    family: str,
    tool_choice: object = "auto",
    reasoning: ReasoningMode | bool = "auto",
    parallel_calls: bool = True,
) -> Table:
    """Compile a complete reply that may call `tools`. See `reply_tag` for the arguments.

    The `pointer` of a `CompileError` is relative to `tools`.
    """
    content = make_tools_content(tools, Reply(family, tool_choice, reasoning, parallel_calls))
    try:
        return compile_structural_tag(content.value, vocabulary, options)
    except CompileError as error:
        raise error.map_pointers(content.to_document_pointer) from None
