"""Character sets that Unicode defines: properties, Python's classes, and case variants.

Each set is computed once, by scanning all code points with a regex engine. Python's classes and
case rules come from `re`, so they depend on the running interpreter. Properties come from `regex`.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache, lru_cache

import numpy as np

from fsmcompile.automata.dfa import MAX_CODE_POINT
from fsmcompile.regex.charset import Ranges, merge_ranges

_PROPERTY_NAME = re.compile(r"[\w &.-]+(?:=[\w &.-]+)?", re.ASCII)


def _join_all_code_points() -> str:
    codes = np.arange(MAX_CODE_POINT + 1, dtype="<u4")
    return codes.tobytes().decode("utf-32-le", "surrogatepass")


@cache
def get_python_class(letter: str) -> Ranges:
    r"""Return the set that `\d`, `\s` or `\w`, selected by `letter`, matches without `re.ASCII`."""
    runs = re.finditer(rf"\{letter}+", _join_all_code_points())
    return tuple((run.start(), run.end() - 1) for run in runs)


@lru_cache(maxsize=512)
def get_unicode_property(name: str) -> Ranges | None:
    r"""Return the set `\p{name}`, or None if there is no such property."""
    import regex

    if not _PROPERTY_NAME.fullmatch(name):
        return None
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _join_all_code_points())
    except regex.error:
        return None
    return tuple((run.start(), run.end() - 1) for run in runs)


@lru_cache(maxsize=512)
def expand_cases(ranges: Ranges, *, ascii_only: bool, turkic: bool) -> Ranges:
    """Return `ranges` with the case variants of its characters added.

    With `ascii_only`, only ASCII letters have variants. With `turkic`, the dotted and dotless I are
    variants of "i", as they are in `re`.
    """
    cased, variants = _build_case_variants(ascii_only, turkic)
    added = [
        (variant, variant)
        for low, high in ranges
        for code_point in cased[bisect_left(cased, low) : bisect_right(cased, high)]
        for variant in variants[code_point]
        if not low <= variant <= high
    ]
    return merge_ranges([*ranges, *added])


@cache
def _build_case_variants(ascii_only: bool, turkic: bool) -> tuple[list[int], dict[int, list[int]]]:
    """Return the sorted code points that have case variants, and the variants of each."""
    groups = defaultdict(list)
    # No character beyond the first two planes has a case.
    for char in map(chr, range(0x80 if ascii_only else 0x20000)):
        if char in "\u0130\u0131":
            groups["i" if turkic else char].append(ord(char))
        elif char.lower() != char or char.upper() != char:
            groups[char.casefold()].append(ord(char))
    variants = {
        code_point: group for group in groups.values() if len(group) > 1 for code_point in group
    }
    return sorted(variants), variants
