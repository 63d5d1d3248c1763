"""Compile regexes, JSON Schemas and grammars to token tables."""

from importlib import import_module
from typing import TYPE_CHECKING

from fsmcompile.errors import (
    BoundsError,
    BudgetError,
    CompileError,
    SchemaWarning,
    UnsatisfiableError,
    UnsupportedError,
)
from fsmcompile.options import Options
from fsmruntime import Vocabulary

if TYPE_CHECKING:
    from fsmcompile.automaton import Automaton
    from fsmcompile.compose import choice, free_text, repeat, sequence, wrap
    from fsmcompile.sources import (
        choice_automaton,
        fsm_automaton,
        grammar_automaton,
        regex_automaton,
        schema_automaton,
    )
    from fsmcompile.tables import (
        compile_choice,
        compile_fsm,
        compile_grammar,
        compile_json_schema,
        compile_regex,
        compile_structural_tag,
        compile_tools,
    )
    from fsmcompile.tags import structural_tag_automaton
    from fsmcompile.tools import read_tools, reply_tag, tools_schema
    from fsmcompile.warming import warm_up
else:

    def __getattr__(name: str) -> object:
        """Import the compiler lazily, because it loads numba, which a cache hit may not need."""
        modules = (
            ("automaton", "compose", "sources", "tables", "tools", "warming")
            if name in __all__
            else ()
        )
        for module in modules:
            if name in (names := vars(import_module(f"fsmcompile.{module}"))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module 'fsmcompile' has no attribute {name!r}")


__all__ = [
    "Automaton",
    "BoundsError",
    "BudgetError",
    "CompileError",
    "Options",
    "SchemaWarning",
    "UnsatisfiableError",
    "UnsupportedError",
    "Vocabulary",
    "choice",
    "choice_automaton",
    "compile_choice",
    "compile_fsm",
    "compile_grammar",
    "compile_json_schema",
    "compile_regex",
    "compile_structural_tag",
    "compile_tools",
    "free_text",
    "fsm_automaton",
    "grammar_automaton",
    "read_tools",
    "regex_automaton",
    "repeat",
    "reply_tag",
    "schema_automaton",
    "sequence",
    "structural_tag_automaton",
    "tools_schema",
    "warm_up",
    "wrap",
]
