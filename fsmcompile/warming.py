"""Load kernels and fill caches in advance, so that a process's first compile is not slower."""

from contextlib import suppress

from fsmcompile.automaton import BYTE_VOCABULARY
from fsmcompile.errors import BoundsError
from fsmcompile.sources import schema_automaton
from fsmcompile.tables import compile_json_schema
from fsmcompile.tokens.lift import lift_automaton
from fsmruntime import Vocabulary, artifacts

# This schema contains the lexemes that most schemas share, and compiling it runs every kernel.
_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "maxLength": 80},
        "code": {"type": "string", "pattern": "^a$", "not": {"const": "b"}},
        "number": {"type": "number"},
        "integer": {"type": "integer"},
        "anything": {},
    },
}


def warm_up(vocabulary: Vocabulary | None = None) -> None:
    """Load the kernels, compiling them first if they are not in numba's cache.

    If `vocabulary` is given, also precompute the data that all of its tables share.
    """
    with suppress(BoundsError):  # The vocabulary may lack tokens for JSON.
        compile_json_schema(_SCHEMA, vocabulary or BYTE_VOCABULARY)
    artifacts.prepare_loading()


def warm_up_lifting() -> None:
    """Load only the kernels that link fragments and lift them to tokens."""
    lift_automaton(
        schema_automaton({"type": "null"}).link_fragments(), BYTE_VOCABULARY, frozenset()
    )
