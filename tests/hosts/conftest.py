"""SmolLM2's vocabulary, a nearly identical vocabulary, and the example's schema."""

import json
from pathlib import Path

import jsonschema
import pytest

from fsmruntime import Vocabulary

INVOICE = Path(__file__).parents[2] / "examples" / "invoice.json"


@pytest.fixture(scope="session")
def vocabulary(vocabulary_named):
    return vocabulary_named("smollm2")


@pytest.fixture(scope="session")
def impostor(vocabulary):
    """A vocabulary with the same size and tokens, in which two token ids are swapped."""
    tokens = list(vocabulary)
    tokens[1000], tokens[1001] = tokens[1001], tokens[1000]
    return Vocabulary(tokens, vocabulary.stop_tokens, special_tokens=vocabulary.special_tokens)


@pytest.fixture(scope="session")
def invoice_schema():
    return INVOICE.read_text()


@pytest.fixture(scope="session")
def check_invoice(invoice_schema):
    return lambda text: jsonschema.validate(json.loads(text), json.loads(invoice_schema))
