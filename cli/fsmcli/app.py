"""Assemble the commands into the Typer application.

The exit code is 0 on success, 1 if a source or a text has findings, and 2 if the command could not
run.
"""

import functools
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from fsmcli import terminal
from fsmcli.commands import build, cache, check, generate, inspect, match, sample, warm
from fsmcli.flags import expand_flag_groups


def _wrap_command(function: Callable[..., None]) -> Callable[..., None]:
    """Expand the flag groups of `function`, and report its exceptions with exit code 2."""

    @functools.wraps(function)
    def run_command(**arguments: Any) -> None:
        from fsmcompile import CompileError, SchemaWarning
        from fsmruntime import FsmError

        try:
            # The commands report a misspelt keyword themselves, with its file and line.
            with warnings.catch_warnings(action="ignore", category=SchemaWarning):
                function(**arguments)
        except (CompileError, FsmError) as error:
            terminal.exit_with_error(str(error))
        except BrokenPipeError:  # The reader closed standard output. Typer handles this.
            raise
        except Exception:  # Python would exit with 1, which is the exit code for findings.
            traceback.print_exc()
            terminal.exit_with_error("the command stopped on the internal error above")

    return expand_flag_groups(run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("lmfe-compile", version("lmfe-compile"))
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Compile JSON Schemas, regexes and grammars to token tables for constrained decoding."""


def _make_command_group(
    commands: Mapping[str, Callable[..., None]], **settings: Any
) -> typer.Typer:
    """Return a Typer group of `commands`, which maps each command-line name to its function."""
    group = typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        **settings,
    )
    for name, function in commands.items():
        group.command(name)(_wrap_command(function))
    return group


app = _make_command_group(
    {
        "build": build.build_artifacts,
        "check": check.check_sources,
        "inspect": inspect.inspect_targets,
        "match": match.match_text,
        "sample": sample.sample_outputs,
        "generate": generate.generate_output,
        "warm": warm.warm_kernels,
    },
    callback=_handle_global_options,
)
app.add_typer(
    _make_command_group(
        {"info": cache.print_cache_info, "prune": cache.prune_cache, "clear": cache.clear_cache}
    ),
    name="cache",
    help=cache.__doc__,
)


def main() -> None:
    # transformers would otherwise warn that torch is missing, which only `generate` needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # The encoding of standard output may be unable to represent some characters of a source.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for package in ("fsmcache", "fsmruntime"):
        logging.getLogger(package).addHandler(terminal.WarningHandler())
    app(prog_name="lmfe-compile")
