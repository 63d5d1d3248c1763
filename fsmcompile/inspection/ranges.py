"""Format a set of bytes as readable ranges."""

from collections.abc import Iterable
from itertools import groupby

_BYTE_NAMES = {0x09: r"\t", 0x0A: r"\n", 0x0D: r"\r", 0x20: "space"}


def format_byte_ranges(values: Iterable[int]) -> str:
    r"""Format the distinct bytes `values` as ranges, for example `space " 0-9 \xc2-\xf4`."""
    parts = []
    for _, run in groupby(enumerate(sorted(values)), key=lambda pair: pair[1] - pair[0]):
        names = [_format_byte(value) for _, value in run]
        parts += [f"{names[0]}-{names[-1]}"] if len(names) > 3 else names
    return " ".join(parts)


def _format_byte(value: int) -> str:
    return _BYTE_NAMES.get(value) or (chr(value) if 0x20 < value < 0x7F else rf"\x{value:02x}")
