"""The `lmfe-compile` command: argument parsing and output.

These modules import the compiler inside functions, so that `--help` loads only the parser.
"""

from fsmcli.app import main

__all__ = ["main"]
