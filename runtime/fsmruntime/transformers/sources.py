"""Compiles the schemas and Python types that `generate` accepts instead of a table.

The runtime does not depend on the compiler. It declares an entry point, which `fsmcache` provides,
and loads it only for a constraint that is not a table.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import entry_points
from os import PathLike
from typing import Any

from fsmruntime.errors import FsmError
from fsmruntime.table import Table
from fsmruntime.vocabulary import Vocabulary


def broadcast_to_prompts(tables: object, prompt_count: int) -> list[object]:
    """Return one table, source or None for each of `prompt_count` prompts."""
    is_list = isinstance(tables, Sequence) and not isinstance(tables, str | bytes)
    constraints = list(tables) if is_list else [tables]  # type: ignore[call-overload]
    if len(constraints) not in (1, prompt_count):
        raise ValueError(
            f"{len(constraints)} tables were given for {prompt_count} prompts; "
            "give a table, or one for each prompt"
        )
    return constraints * prompt_count if len(constraints) == 1 else constraints


def is_source(constraint: object) -> bool:
    """Return whether `constraint` must be compiled, that is, is neither a table nor None."""
    return not (constraint is None or isinstance(constraint, Table))


def get_python_type(constraint: object) -> object | None:
    """Return `constraint` if it is a Python type, and None for a table or a JSON Schema."""
    is_schema = isinstance(constraint, dict | bool | str | bytes | PathLike)
    return constraint if is_source(constraint) and not is_schema else None


def resolve_tables(
    constraints: Sequence[Any],
    free_until: Sequence[str | None],
    vocabulary: Vocabulary,
    options: object,
) -> list[Table | None]:
    """Return each prompt's table. Prompts with the same source and delimiter share a table."""
    tables: dict[tuple[int, str | None], Table | None] = {}
    for source, delimiter in zip(constraints, free_until, strict=True):
        if not is_source(source):
            tables[id(source), delimiter] = source
        elif (id(source), delimiter) not in tables:
            tables[id(source), delimiter] = _load_compiler()(
                source, vocabulary, options, free_until=delimiter
            )
    return [
        tables[id(source), delimiter]
        for source, delimiter in zip(constraints, free_until, strict=True)
    ]


@cache
def _load_compiler() -> Callable[..., Table]:
    for entry_point in entry_points(group="fsmruntime", name="compiler"):
        compiler: Callable[..., Table] = entry_point.load()
        return compiler
    raise FsmError("no compiler is installed; pass a table, or reinstall lmfe-compile")
