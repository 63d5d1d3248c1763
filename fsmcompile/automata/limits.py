"""The error for an automaton that exceeds the state limit."""

from fsmcompile.errors import BudgetError
from fsmcompile.work import make_limit_error


def make_state_limit_error(max_states: int) -> BudgetError:
    """Return the error for an automaton that needs more than `max_states` states."""
    return make_limit_error("needs too large an automaton", max_states)
