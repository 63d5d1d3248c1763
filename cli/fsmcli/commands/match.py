"""`lmfe-compile match`"""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fsmcli import terminal
from fsmcli.flags import Json, ProjectFlags, SourceFlags, Target, Tokenizer, decode_argument

if TYPE_CHECKING:
    from fsmcompile.inspection import Mismatch

_CONTEXT_LENGTH = 50  # characters shown on each side of a mismatch


def match_text(
    target: Target = None,
    text: Annotated[
        str | None, Argument(metavar="TEXT", help="By default, standard input is read.")
    ] = None,
    *,
    file: Annotated[
        Path | None,
        Option("--file", "-f", help="Read the text from this file, without its final newline."),
    ] = None,
    tokenizer: Tokenizer = None,
    as_json: Json = False,
    flags: SourceFlags,
    project_flags: ProjectFlags,
) -> None:
    """Test whether a text can be generated. If not, show the position and the cause."""
    from fsmcli.project import Project
    from fsmcompile import inspection

    if flags.regex is not None and text is None:
        target, text = None, target
    if text is not None and file:
        terminal.exit_with_error("give the text or --file, not both")
    if text is None and not file and target == "-":
        terminal.exit_with_error("standard input cannot supply both the source and the text")
    project = Project(project_flags)
    subject = project.make_subject(project.load_target(target, flags), tokenizer)
    text = _read_match_text(file) if text is None else decode_argument(text)

    mismatch = inspection.match(subject, text)
    if as_json:
        print(
            json.dumps({"matches": not mismatch} | (vars(mismatch) if mismatch else {}), indent=2)
        )
    elif mismatch:
        _print_mismatch(mismatch, text)
    else:
        terminal.print_line(("match: ", "bold green"), "this text can be generated")
    if mismatch:
        raise SystemExit(terminal.EXIT_FINDINGS)


def _read_match_text(file: Path | None) -> str:
    """Return the text of `file`, or of standard input if it is None, without the final newline.

    Other line endings are preserved, because a source can require or forbid a carriage return.
    """
    from fsmcompile import CompileError
    from fsmcompile.inputs.files import read_text

    try:
        return re.sub(r"\r?\n\Z", "", read_text(file or sys.stdin.buffer, newline=""))
    except CompileError as error:
        terminal.exit_with_error(f"{file or 'standard input'}: {error}")


def _print_mismatch(mismatch: "Mismatch", text: str) -> None:
    from rich.cells import cell_len

    offset, position = mismatch.offset, f"line {mismatch.line}, column {mismatch.column}"
    event = "the text ends too soon" if offset == len(text) else f"{text[offset]!r} is refused"
    terminal.print_line(("no match: ", "bold red"), f"{event} at {position}")
    before = terminal.escape_unprintable(text[:offset].rpartition("\n")[2][-_CONTEXT_LENGTH:])
    terminal.print_line("  ", before, (text[offset:].partition("\n")[0][:_CONTEXT_LENGTH], "red"))
    terminal.print_line("  ", " " * cell_len(before), ("^", "bold red"))
    terminal.print_line(("expected: ", "dim"), mismatch.expected)
    if mismatch.bound == "tokenizer":
        terminal.print_line(
            ("cause:    ", "dim"), "the tokenizer; its tokens cannot encode this text"
        )
    elif mismatch.bound:
        flag = "--" + mismatch.bound.replace("_", "-")
        terminal.print_line(("cause:    ", "dim"), f"a bound of the compiler; {flag} lifts it")
    if mismatch.violation:
        terminal.print_line(("cause:    ", "dim"), f"the source; {mismatch.violation}")
    if not mismatch.bound and not mismatch.violation:
        terminal.print_line(
            ("cause:    ", "dim"),
            "no violation was found. The cause may be the notation (such as an exponent, or an "
            "unnecessary escape in a constrained string), or a narrowing that `inspect` lists",
        )
