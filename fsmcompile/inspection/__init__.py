"""Inspect a source or a table: check it, match a text against it, sample it or render it."""

from fsmcompile.automaton import BYTE_VOCABULARY
from fsmcompile.inspection.dot import render_dot
from fsmcompile.inspection.gate import Gate
from fsmcompile.inspection.matching import Mismatch, match
from fsmcompile.inspection.sampling import sample
from fsmcompile.inspection.subject import Subject

__all__ = ["BYTE_VOCABULARY", "Gate", "Mismatch", "Subject", "match", "render_dot", "sample"]
