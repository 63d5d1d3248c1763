"""Sets of symbols, as inclusive ranges that are ascending, disjoint and never adjacent."""

from collections.abc import Iterable

from fsmcompile.automata.dfa import MAX_CODE_POINT

Ranges = tuple[tuple[int, int], ...]

ALL_CODE_POINTS: Ranges = ((0, MAX_CODE_POINT),)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the union of `ranges`, which may overlap and come in any order."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if not merged or low > merged[-1][1] + 1:
            merged.append((low, high))
        elif high > merged[-1][1]:
            merged[-1] = (merged[-1][0], high)
    return tuple(merged)


def complement_ranges(ranges: Ranges, max_symbol: int = MAX_CODE_POINT) -> Ranges:
    """Return the symbols from 0 to `max_symbol` that are not in `ranges`."""
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), max_symbol]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def subtract_ranges(ranges: Ranges, excluded: Ranges) -> Ranges:
    """Return the symbols that are in `ranges` and not in `excluded`."""
    max_symbol = max((high for _, high in (*ranges, *excluded)), default=0)
    return complement_ranges(
        merge_ranges([*complement_ranges(ranges, max_symbol), *excluded]), max_symbol
    )


def make_ranges(*members: str) -> Ranges:
    """Return the set of `members`, each one character or the two ends of a range, as in "az"."""
    return merge_ranges((ord(member[0]), ord(member[-1])) for member in members)
