"""Structural tags: the format of a complete reply, as vLLM and SGLang specify it."""

from fsmcompile.tags.build import structural_tag_automaton

__all__ = ["structural_tag_automaton"]
