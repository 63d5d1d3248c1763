"""Expressions over automata, built with the operators of `regex/combinators.py`.

A regular part is inlined and determinized, so it may overlap with the adjacent parts arbitrarily. A
part that needs the counter or the memory, such as a JSON value, is embedded as a whole fragment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fsmcompile.automata.dfa import Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.words import Word, build_search_dfa
from fsmcompile.fragments.fragment import Fragment
from fsmcompile.regex.combinators import Alternation, Concatenation, Repetition


@dataclass(frozen=True, eq=False)
class EmbeddedFragment:
    """A fragment that is complete in its accepting states and when it exits through port 0.

    Attributes:
        pointer: its location in errors and narrowings.
        is_trimmed: whether to omit its optional leading whitespace.
        regular_form: the same language as a regular part, used if its boundary is ambiguous.
    """

    fragment: Fragment
    pointer: str | None = None
    is_trimmed: bool = False
    regular_form: "BoundedDfa | None" = None


@dataclass(frozen=True, eq=False)
class BoundedDfa:
    """The texts of `dfa` that have at most `max_length` characters."""

    dfa: Dfa
    max_length: int


Expression = (
    Word
    | Dfa
    | BoundedDfa
    | EmbeddedFragment
    | Concatenation["Expression"]
    | Alternation["Expression"]
    | Repetition["Expression"]
)


def build_triggered_text(
    bodies: Mapping[Word, Expression], excludes: Sequence[Word], max_states: int
) -> Expression:
    """Return an expression for any text that ends at its first trigger, then that trigger's body.

    The keys of `bodies` are the triggers, and the text contains none of `excludes`. If several
    triggers end at the same position, the longest applies. A trigger overrides an equal exclusion.
    """
    triggers = sorted(bodies, key=len)
    excluded_words = [word for word in dict.fromkeys(excludes) if word not in bodies]
    search_dfa = build_search_dfa((*excluded_words, *triggers), max_states)
    return Alternation(
        [
            Concatenation(
                [
                    minimize_dfa(search_dfa.replace_labels(search_dfa.labels == label)),
                    bodies[trigger],
                ]
            )
            for label, trigger in enumerate(triggers, 2 + len(excluded_words))
        ]
    )
