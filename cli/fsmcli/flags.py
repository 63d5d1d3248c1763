"""The flags that several commands share.

The value of an omitted flag is None, so that the project's configuration can supply it.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

Sources = Annotated[
    list[str] | None,
    Argument(
        metavar="SOURCE",
        help="Files (.json, .yaml, .regex, .gbnf, .lark), directories, module:Model, module:*, "
        "or - for standard input. A source may end in a JSON pointer: "
        "api.yaml#/components/schemas/Pet.",
    ),
]
Target = Annotated[
    str | None, Argument(metavar="SOURCE", help="One source, as for build, or an .npz artifact.")
]
Tokenizers = Annotated[
    list[str] | None,
    Option(
        "--tokenizer",
        "-t",
        metavar="NAME",
        help="A Hub name[@revision] or a directory. May be repeated.",
    ),
]
Tokenizer = Annotated[
    str | None,
    Option("--tokenizer", "-t", metavar="NAME", help="Use this tokenizer's tokens, not bytes."),
]
Format = Annotated[Literal["text", "json", "github"], Option(help="How to print findings.")]
Allow = Annotated[
    list[str] | None,
    Option(metavar="KIND", help="Never report this kind of narrowing. May be repeated."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _make_number_option(help: str) -> Any:
    return Option(metavar="N", help=help)


def decode_argument(argument: str) -> str:
    """Return the text `argument`, with bytes that the locale could not decode read as UTF-8."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _make_text_option(help: str, metavar: str = "TEXT") -> Any:
    return Option(metavar=metavar, help=help, parser=decode_argument)


@dataclass(frozen=True)
class ProjectFlags:
    """The flags that select the configuration file and the cache."""

    config: Annotated[
        Path | None, Option(help="A pyproject.toml to use instead of the nearest one.")
    ] = None
    cache_dir: Annotated[
        str | None, Option(metavar="DIR", help="The cache's directory or fsspec URL.")
    ] = None


@dataclass(frozen=True)
class SourceFlags:
    """The flags for reading sources, and one for each field of `Options`, `Delimiters`, `Reply`."""

    regex: Annotated[
        str | None, _make_text_option('A regex as a source, named "regex".', "PATTERN")
    ] = None
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The artifact's name, if there is one source.")
    ] = None
    kind: Annotated[
        Literal["json_schema", "structural_tag", "regex", "grammar"] | None,
        Option(help="The kind of standard input, or of files regardless of their suffix."),
    ] = None
    whitespace: Annotated[
        Literal["printed", "any"] | None,
        Option(
            help="The whitespace between JSON tokens: what JSON printers write, or any sequence. "
            "[default: printed]"
        ),
    ] = None
    max_whitespace: Annotated[
        int | None,
        _make_number_option(
            "Maximum consecutive whitespace between JSON tokens; 0 is compact. [default: 64]"
        ),
    ] = None
    max_digits: Annotated[
        int | None, _make_number_option("Maximum consecutive digits in a number. [default: 32]")
    ] = None
    max_depth: Annotated[
        int | None,
        _make_number_option(
            "Maximum depth of free-form values and of recursion, up to 64. [default: 16]"
        ),
    ] = None
    max_states: Annotated[
        int | None, _make_number_option("Maximum number of automaton states. [default: 4000000]")
    ] = None
    max_items: Annotated[
        int | None, _make_number_option("Maximum length of every array, in items.")
    ] = None
    max_length: Annotated[int | None, _make_number_option("Maximum length of every string.")] = None
    property_order: Annotated[
        Literal["required", "any", "declared"] | None,
        Option(
            help="Which earlier declared keys must precede a key: the required ones, none (any), "
            "or all (declared). [default: required]"
        ),
    ] = None
    extra_properties: Annotated[
        bool | None, Option(help="Generate undeclared keys unless a schema forbids them.")
    ] = None
    nullable: Annotated[
        bool | None, Option(help="Read OpenAPI's nullable keyword. [default: if no $schema]")
    ] = None
    unenforced: Annotated[
        list[str] | None,
        Option(
            metavar="KEYWORD",
            help="Ignore this keyword where it cannot be enforced. May be repeated.",
        ),
    ] = None
    free_until: Annotated[
        str | None, _make_text_option("Allow any text first, up to a delimiter such as </think>.")
    ] = None
    prefix: Annotated[
        str | None, _make_text_option("Text or special tokens that precede the value.")
    ] = None
    suffix: Annotated[
        str | None, _make_text_option("Text or special tokens that follow the value.")
    ] = None
    family: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Compile tools to a complete reply of this model family, such as qwen_3.",
        ),
    ] = None
    tool_choice: Annotated[
        str | None, _make_text_option("auto, required, none or the name of a tool. [default: auto]")
    ] = None
    reasoning: Annotated[
        Literal["auto", "enabled", "disabled"] | None,
        Option(help="Whether the reply starts with reasoning. [default: auto]"),
    ] = None
    parallel_calls: Annotated[
        bool | None, Option(help="Whether the reply may contain several calls. [default: yes]")
    ] = None


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees each dataclass parameter as one option per field."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(group := parameter.annotation) and callable(group):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call_with_groups(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(
                *(arguments.pop(field.name) for field in dataclasses.fields(group))
            )
        command(**arguments)

    keyword_parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters
    ]
    vars(call_with_groups)["__signature__"] = inspect.Signature(keyword_parameters)
    call_with_groups.__annotations__ = {
        parameter.name: parameter.annotation for parameter in keyword_parameters
    }
    return call_with_groups
