"""Read sources from files, directories and importable models, and report problems by line.

Reading a source loads no numba kernel, so a build in which nothing has changed is fast.
"""

from fsmcompile.inputs.content import Kind, Reply
from fsmcompile.inputs.findings import Finding
from fsmcompile.inputs.input import Delimiters, Input
from fsmcompile.inputs.origins import Origin, find_origins

__all__ = ["Delimiters", "Finding", "Input", "Kind", "Origin", "Reply", "find_origins"]
