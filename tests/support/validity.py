"""Samples a model under varied schemas and tight token budgets, and validates every output."""

import json

import jsonschema

from fsmcompile import Vocabulary, compile_json_schema
from fsmruntime.transformers import generate
from tests.support.samples import SAMPLES

BATCH_SIZE = 10


def find_validation_error(text, schema):
    """Why `text` is not valid, or None."""
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        return str(error)
    return None


def sample_outputs(model, tokenizer, count, samples=SAMPLES, **settings):
    """Yield each generation and what is wrong with it."""
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    tables = [compile_json_schema(sample.schema, vocabulary) for sample in samples]
    for batch, first in enumerate(range(0, count, BATCH_SIZE)):
        # Each batch mixes two neighbouring schemas, so that every schema meets tight budgets.
        rows = [(batch + row % 2) % len(samples) for row in range(min(BATCH_SIZE, count - first))]
        chats = [[{"role": "user", "content": f"{samples[n].request}, as JSON."}] for n in rows]
        budget = max(tables[n].min_tokens for n in rows) + 4 * (batch // len(samples) % 4)
        chosen = [tables[n] for n in rows]
        outputs = generate(
            model,
            tokenizer,
            chosen,
            chats,
            max_new_tokens=budget,
            on_token_limit="complete",
            **settings,
        )
        for n, output in zip(rows, outputs, strict=True):
            yield output, find_validation_error(output.text, samples[n].schema)
