"""Show or shrink the cache of tables and vocabularies."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from fsmcli import terminal
from fsmcli.flags import ProjectFlags

if TYPE_CHECKING:
    from fsmcache import Cache, Usage


def print_cache_info(project_flags: ProjectFlags) -> None:
    """Print the cache's location, entry counts and size."""
    cache = _open_cache(project_flags)
    usage = cache.info()
    rows = {
        "location": cache.location,
        "tables": f"{usage.tables:,}",
        "vocabularies": f"{usage.vocabularies:,}",
        "size": f"{terminal.format_size(usage.size)} of {terminal.format_size(cache.max_bytes)}",
    }
    terminal.print_table([(name, "dim"), value] for name, value in rows.items())


def prune_cache(
    project_flags: ProjectFlags,
    max_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The size limit, such as 500MB. [default: the cache's limit]"),
    ] = None,
) -> None:
    """Remove the least recently used entries until the cache fits the size limit."""
    from fsmcache.configuration import parse_size

    _print_removed(
        _open_cache(project_flags).prune(None if max_size is None else parse_size(max_size))
    )


def clear_cache(project_flags: ProjectFlags) -> None:
    """Remove every entry."""
    _print_removed(_open_cache(project_flags).clear())


def _open_cache(flags: ProjectFlags) -> "Cache":
    from fsmcli.project import Project

    return Project(flags).cache


def _print_removed(removed: "Usage") -> None:
    files = terminal.format_count(removed.tables + removed.vocabularies, "file")
    terminal.print_stderr_line(f"Removed {files}, {terminal.format_size(removed.size)}.")
