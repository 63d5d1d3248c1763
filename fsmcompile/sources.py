"""Compile each kind of source to an `Automaton`. No vocabulary is needed."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from referencing import Registry

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.encoding import Encoding
from fsmcompile.automaton import Automaton, build_automaton, make_source
from fsmcompile.composition.expression import BoundedDfa, EmbeddedFragment
from fsmcompile.errors import BoundsError, CompileError, UnsatisfiableError, warn_of_misspellings
from fsmcompile.fragments.text import build_text_lexeme
from fsmcompile.grammar import build_grammar_fragment
from fsmcompile.options import Options
from fsmcompile.regex import Dialect, Fsm, build_choice_dfa, compile_pattern, convert_fsm
from fsmcompile.regex.tokens import TokenResolver
from fsmcompile.schema.build.compile import compile_schema_fragment
from fsmcompile.schema.parse.dialects import KEYWORDS
from fsmcompile.schema.parse.document import read_document
from fsmcompile.schema.parse.envelopes import unwrap_envelope
from fsmcompile.schema.pydantic.models import build_model_schema
from fsmcompile.tools.definitions import has_tools
from fsmruntime.core.layout import MAX_RUN_LENGTH
from fsmruntime.metadata import Source
from fsmruntime.vocabulary import Vocabulary


def schema_automaton(
    schema: object,
    options: Options | None = None,
    *,
    registry: Registry[Any] | None = None,
    base_uri: str = "",
) -> Automaton:
    """Compile a JSON Schema: a dict, a bool, JSON text, or a type that Pydantic can validate.

    The schema may be in an API's `response_format`. A `$ref` to another document is resolved
    against `base_uri`, and looked up in `registry`.
    """
    if isinstance(schema, PathLike):
        raise CompileError(f"{schema} is a path, not a schema", remedy="pass the file's text")
    is_model = not isinstance(schema, dict | bool | str | list | int | float | bytes | None)
    schema = build_model_schema(schema) if is_model else schema
    registry = Registry() if registry is None else registry
    build = partial(_build_schema, schema, registry, base_uri)
    automaton = build_automaton("json_schema", build, options)
    warn_of_misspellings(automaton.source.narrowings)
    return automaton


def _build_schema(
    schema: object, registry: Registry[Any], base_uri: str, options: Options
) -> Automaton:
    text, document = read_document(schema)
    if envelope := unwrap_envelope(document):
        text, document = read_document(envelope[1])
    _check_is_schema(document)
    fragment, narrowings, costs = compile_schema_fragment(
        document, len(text), options, registry, base_uri
    )
    source = make_source("json_schema", text, options, narrowings, costs)
    return Automaton(fragment, source, EmbeddedFragment(fragment))


def _check_is_schema(document: object) -> None:
    """Reject OpenAPI documents and tool definitions, which as schemas would allow any JSON."""
    if not isinstance(document, dict) or not KEYWORDS.keys().isdisjoint(document):
        return
    if "openapi" in document or "swagger" in document:
        remedy = 'pass one of its schemas, as {"$ref": "#/components/schemas/Pet", **document}'
        raise CompileError("this is an OpenAPI document, not a schema", pointer="", remedy=remedy)
    if has_tools(document):
        remedy = "use compile_tools, or tools_schema"
        raise CompileError("this describes tools, and is not a schema", pointer="", remedy=remedy)


def regex_automaton(regex: str, options: Options | None = None) -> Automaton:
    """Compile a regex, with the meaning of `re.fullmatch` under `re.ASCII`."""
    if not isinstance(regex, str):
        raise CompileError(f"a regex must be a string, not {type(regex).__name__}")
    return build_automaton("regex", partial(_build_regex, regex), options)


def _build_regex(regex: str, options: Options) -> Automaton:
    pattern = compile_pattern(regex, Dialect.PYTHON, options.max_states)
    return _make_dfa_automaton(
        pattern.dfa, make_source("regex", regex, options), options, pattern.max_length
    )


def choice_automaton(strings: Iterable[str], options: Options | None = None) -> Automaton:
    """Compile a choice among literal strings."""
    choices = list(strings)
    if isinstance(strings, str) or not all(isinstance(choice, str) for choice in choices):
        raise CompileError("strings must be a list of strings")
    return build_automaton("choice", partial(_build_choice, choices), options)


def _build_choice(choices: list[str], options: Options) -> Automaton:
    return _make_dfa_automaton(
        build_choice_dfa(choices), make_source("choice", json.dumps(choices), options), options
    )


def fsm_automaton(fsm: Fsm, options: Options | None = None) -> Automaton:
    """Compile an interegular FSM."""
    return build_automaton("fsm", partial(_build_fsm, fsm), options)


def _build_fsm(fsm: Fsm, options: Options) -> Automaton:
    return _make_dfa_automaton(convert_fsm(fsm), make_source("fsm", "", options), options)


def grammar_automaton(
    grammar: str, options: Options | None = None, *, vocabulary: Vocabulary | None = None
) -> Automaton:
    """Compile a grammar in GBNF or Lark.

    Tokens that the grammar names are looked up in `vocabulary`. If `vocabulary` is None, each name
    is treated as literal text.
    """
    if not isinstance(grammar, str):
        raise CompileError(f"a grammar must be a string, not {type(grammar).__name__}")
    build = partial(_build_grammar, grammar, vocabulary)
    return build_automaton("grammar", build, options, vocabulary)


def _build_grammar(grammar: str, vocabulary: Vocabulary | None, options: Options) -> Automaton:
    resolver = TokenResolver(vocabulary)
    dfa_or_fragment, narrowings = build_grammar_fragment(grammar, options, resolver)
    source = replace(
        make_source("grammar", grammar, options, narrowings),
        special_tokens=resolver.used_special_tokens,
    )
    if isinstance(dfa_or_fragment, Dfa):
        return _make_dfa_automaton(dfa_or_fragment, source, options)
    return Automaton(dfa_or_fragment, source, EmbeddedFragment(dfa_or_fragment))


def _make_dfa_automaton(
    dfa: Dfa, source: Source, options: Options, max_length: int | None = None
) -> Automaton:
    """Encode the code point DFA `dfa` as UTF-8, limited to `max_length` characters if given."""
    if not dfa.labels.any():
        for bound in (narrowing for narrowing in source.narrowings if narrowing.option):
            cause = f"no text within the bounds matches: in {bound.pointer}, {bound.detail}"
            raise BoundsError(cause, remedy="give the rule a base case, or raise max_depth")
        raise UnsatisfiableError(f"no text matches the {source.kind}")
    has_counter = max_length is not None
    lexeme, accepting = build_text_lexeme(dfa, Encoding.UTF8, has_counter, options.max_states)
    fragment = lexeme.to_fragment(min(max_length or 0, MAX_RUN_LENGTH), accepting)
    if max_length is None:
        return Automaton(fragment, source, dfa)
    return Automaton(
        fragment, source, EmbeddedFragment(fragment, regular_form=BoundedDfa(dfa, max_length))
    )
