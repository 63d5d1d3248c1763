"""Grammars: parses GBNF or Lark, and compiles recursion to loops or procedure calls."""

from fsmcompile.grammar.build import build_grammar_fragment

__all__ = ["build_grammar_fragment"]
