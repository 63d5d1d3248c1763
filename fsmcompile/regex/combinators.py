"""The three regular operators: concatenation, alternation and repetition.

They are generic in their operands. The operands are syntax tree nodes in `regex/tree.py`, and
words, automata and fragments in `composition/expression.py`. Instances are compared by identity.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Operand_co = TypeVar("Operand_co", covariant=True)


@dataclass(frozen=True, eq=False, slots=True)
class Concatenation(Generic[Operand_co]):
    """Matches each of `items` in order."""

    items: Sequence[Operand_co]


@dataclass(frozen=True, eq=False, slots=True)
class Alternation(Generic[Operand_co]):
    """Matches any one of `items`."""

    items: Sequence[Operand_co]


@dataclass(frozen=True, eq=False, slots=True)
class Repetition(Generic[Operand_co]):
    """Matches `item` from `min_count` to `max_count` times; a `max_count` of None is unbounded.

    `is_lazy` does not change the language. Only `grammar/terminals.py` reads it.
    """

    item: Operand_co
    min_count: int = 0
    max_count: int | None = None
    is_lazy: bool = False
