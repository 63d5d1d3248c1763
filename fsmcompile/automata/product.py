"""Products of DFAs, built by the subset construction on their disjoint union."""

from collections.abc import Sequence
from itertools import pairwise

from fsmcompile.automata.determinize import determinize_nfa
from fsmcompile.automata.dfa import MAX_CODE_POINT, Dfa
from fsmcompile.automata.minimize import minimize_dfa
from fsmcompile.automata.nfa import LABEL, Nfa
from fsmcompile.work import charge_work

_STATE_WORK = 400

# A component that has an edge on every code point, which makes the product complete.
_COMPLETE_DFA = Dfa.from_lists([[(0, MAX_CODE_POINT, 0)]], [0])


def build_product_dfa(dfas: Sequence[Dfa], max_states: int) -> tuple[Dfa, list[tuple[int, ...]]]:
    """Return a DFA that determines which of `dfas` accept a text, and the match sets that occur.

    A match set lists the indices of the `dfas` that accept. A state's label is 1 plus the index of
    its match set. Every state has an edge on every code point.
    """
    nfa, start_states = Nfa.from_disjoint_union([*dfas, _COMPLETE_DFA])
    subsets = determinize_nfa(nfa, max_states, start_states=start_states)
    charge_work(_STATE_WORK * len(subsets.dfa))
    accepting = nfa.states[subsets.members, LABEL].nonzero()[0]
    dfa_indices = (start_states.searchsorted(subsets.members[accepting], side="right") - 1).tolist()
    match_set_labels: dict[tuple[int, ...], int] = {}
    labels = [
        match_set_labels.setdefault(tuple(dfa_indices[begin:end]), len(match_set_labels) + 1)
        for begin, end in pairwise(accepting.searchsorted(subsets.offsets).tolist())
    ]
    return subsets.dfa.replace_labels(labels), list(match_set_labels)


def intersect_dfas(dfa: Dfa, other: Dfa, max_states: int) -> Dfa:
    """Return the minimal DFA of the texts that `dfa` and `other` accept, with `dfa`'s labels."""
    reject_label = int(dfa.labels.max()) + 1
    nfa, start_states = Nfa.from_disjoint_union(
        [other.replace_labels((other.labels == 0) * reject_label), dfa]
    )
    product = determinize_nfa(
        nfa, max_states, start_states=start_states, required_state_end=len(other)
    ).dfa
    return minimize_dfa(product.replace_labels(product.labels % reject_label))


def subtract_dfa(dfa: Dfa, excluded: Dfa, max_states: int) -> Dfa:
    """Return a DFA, with labels 0 and 1, of the texts that `dfa` accepts and `excluded` does not.

    `excluded` may have EPSILON edges. It is determinized only along the texts that `dfa` can read.
    """
    nfa, start_states = Nfa.from_disjoint_union([dfa, excluded])
    labels = nfa.states[:, LABEL]
    labels[:] = labels != 0
    labels[len(dfa) :] *= 2
    product = determinize_nfa(
        nfa, max_states, start_states=start_states, required_state_end=len(dfa)
    ).dfa
    return product.replace_labels(product.labels == 1)
