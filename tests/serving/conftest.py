"""The vocabulary and the tables of `cases`."""

import pytest

from fsmcompile import compile_json_schema
from fsmruntime import Vocabulary
from fsmserve.reasoning import compile_reasoning
from tests.serving.cases import MARKERS, SCHEMAS, SPECIAL, STOP, WORDS, make_served_table


@pytest.fixture(scope="session")
def vocabulary():
    tokens = [*(bytes([byte]) for byte in range(256)), *WORDS, *[None] * (len(SPECIAL) + 1)]
    return Vocabulary(tokens, [STOP], special_tokens=SPECIAL | {"</s>": STOP})


@pytest.fixture(scope="session")
def answers(vocabulary):
    return [make_served_table(compile_json_schema(schema, vocabulary)) for schema in SCHEMAS]


@pytest.fixture(scope="session")
def reasonings(vocabulary):
    return {
        name: make_served_table(compile_reasoning(markers.source.text, vocabulary))
        for name, markers in MARKERS.items()
    }
