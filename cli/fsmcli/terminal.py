"""Write to the terminal. Results go to standard output, and everything else to standard error.

Text from a source, a path or a model is printed literally: it is never interpreted as markup, and
its control characters are escaped.
"""

import logging
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

EXIT_FINDINGS, EXIT_CANNOT_RUN = 1, 2

ItemT = TypeVar("ItemT")
Span = str | tuple[str, str]  # text, or (text, rich style)


def escape_unprintable(text: str, exempt: str = "") -> str:
    """Return `text` with each unprintable character escaped, except for those in `exempt`."""
    return "".join(
        character if character.isprintable() or character in exempt else ascii(character)[1:-1]
        for character in text
    )


def print_line(*spans: Span, stderr: bool = False) -> None:
    _get_console(stderr).print(_assemble_text(*spans))


def print_stderr_line(*spans: Span) -> None:
    print_line(*spans, stderr=True)


def print_warning(message: str) -> None:
    print_stderr_line(("warning: ", "bold yellow"), message)


def exit_with_error(message: str) -> NoReturn:
    print_stderr_line(("error: ", "bold red"), message)
    raise SystemExit(EXIT_CANNOT_RUN)


def print_output(text: str) -> None:
    """Print the generated `text` in UTF-8, escaping unprintable characters only on a terminal."""
    if sys.stdout.isatty():
        text = escape_unprintable(text, exempt="\n\t")
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{text}\n".encode())
    sys.stdout.buffer.flush()


def print_table(
    rows: Iterable[Sequence[Span]], right_aligned: Container[int] = (), stderr: bool = False
) -> None:
    """Print `rows` in columns, without wrapping. `right_aligned` contains column indices."""
    from rich.table import Table

    grid, console = Table.grid(padding=(0, 2)), _get_console(stderr)
    for row in rows:
        grid.add_row(*map(_assemble_text, row))
    for index, column in enumerate(grid.columns):
        column.justify = "right" if index in right_aligned else "left"
    for segments in console.render_lines(
        grid, console.options.update_width(sys.maxsize), pad=False
    ):
        text = _assemble_text(*((segment.text, str(segment.style or "")) for segment in segments))
        text.rstrip()
        console.print(text)


def format_size(byte_count: int) -> str:
    from rich.filesize import decimal

    return decimal(byte_count)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def track_progress(items: Iterable[ItemT], total: int, label: str) -> Iterator[ItemT]:
    """Yield `items`, and show a progress bar if standard error is a terminal."""
    from rich import progress

    console = _get_console(stderr=True)
    is_hidden = not console.is_terminal
    yield from progress.track(
        items, label, total, console=console, transient=True, disable=is_hidden
    )


class WarningHandler(logging.Handler):
    """A logging handler that prints each record as a warning on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


def _assemble_text(*spans: Span) -> "Text":
    from rich.text import Text

    return Text.assemble(
        *(
            escape_unprintable(span)
            if isinstance(span, str)
            else (escape_unprintable(span[0]), span[1])
            for span in spans
        )
    )


@cache
def _get_console(stderr: bool) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, soft_wrap=True)
