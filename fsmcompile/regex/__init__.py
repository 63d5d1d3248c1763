"""Regular languages over code points: parse, translate, determinize, minimize."""

from fsmcompile.regex.dialect import Dialect
from fsmcompile.regex.pattern import Pattern, compile_pattern
from fsmcompile.regex.sources import Fsm, build_choice_dfa, convert_fsm

__all__ = ["Dialect", "Fsm", "Pattern", "build_choice_dfa", "compile_pattern", "convert_fsm"]
