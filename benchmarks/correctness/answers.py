"""Counts a real model's correct values in forms of optional fields, with and without constraints.

    python -m benchmarks answers [--forms 24] [--engines ours-default llguidance xgrammar]

The prompt states five facts, and lists their keys in a different order than the schema. Decoding is
greedy. The opening brace is prefilled, so that an unconstrained reply also starts as JSON.
"""

import argparse
import json
import random

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.support.engines import ENGINES

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_TOKENS = 96

# Maps the sentence template of each form to the possible values of each key.
FORMS = {
    "{name} is {age} years old, lives in {city}, works as a {job} and has a pet {pet}.": {
        "name": ["Ines", "Tomas", "Mei", "Omar"],
        "age": [27, 34, 58, 61],
        "city": ["Lisbon", "Oslo", "Nairobi", "Denver"],
        "job": ["baker", "pilot", "nurse", "teacher"],
        "pet": ["parrot", "rabbit", "turtle", "cat"],
    },
    "{customer} ordered {quantity} of the item {item}, in the color {color}, sent by {carrier}.": {
        "customer": ["Acme", "Borealis", "Nimbus", "Helix"],
        "quantity": [3, 12, 40, 150],
        "item": ["lamp", "chair", "kettle", "helmet"],
        "color": ["green", "red", "white", "black"],
        "carrier": ["DHL", "UPS", "FedEx", "PostNL"],
    },
    "The {airline} flight from {origin} to {destination} leaves on {day} from gate {gate}.": {
        "airline": ["Finnair", "Qantas", "Iberia", "Delta"],
        "origin": ["Rome", "Tokyo", "Lima", "Cairo"],
        "destination": ["Paris", "Seoul", "Boston", "Accra"],
        "day": ["Monday", "Tuesday", "Friday", "Sunday"],
        "gate": [4, 17, 22, 36],
    },
}


def make_form(index):
    """Return the prompt, the schema and the expected values of form number `index`."""
    rng = random.Random(index)
    sentence, choices = list(FORMS.items())[index % len(FORMS)]
    facts = {key: rng.choice(values) for key, values in choices.items()}
    keys = ", ".join(rng.sample(list(facts), len(facts)))
    properties = {
        key: {"type": "integer" if isinstance(value, int) else "string"}
        for key, value in facts.items()
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    prompt = f"{sentence.format(**facts)}\nWrite this as a JSON object with the keys {keys}."
    return prompt, schema, facts


class TokenSelector:
    """Selects the token with the highest score among those that an engine allows."""

    def __init__(self, engine, row, schema):
        self.engine, self.row, self.compiled = engine, row, engine.compile(schema)

    def __call__(self, tokens, scores):
        run_step, _ = self.engine.start_sequence(self.compiled)
        for token in [*tokens, int(scores.argmax())]:  # A step fills the row, then advances.
            run_step(token)
        allowed = np.unpackbits(self.row.view(np.uint8), bitorder="little")[: len(scores)]
        return int(np.where(allowed, scores, -np.inf).argmax())


@torch.inference_mode()
def generate_replies(model, tokenizer, prompt, selectors):
    """Return the JSON value that each of `selectors` generates, as the rows of one batch."""
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    opening = tokenizer.encode("{")
    output = model(torch.tensor([ids + opening]), logits_to_keep=1)
    output.past_key_values.batch_repeat_interleave(len(selectors))
    rows, values = [list(opening) for _ in selectors], {}
    while len(values) < len(rows) and len(rows[0]) < MAX_TOKENS:
        scores = output.logits[:, -1].expand(len(rows), -1).numpy()
        for index, (tokens, select_token) in enumerate(zip(rows, selectors, strict=True)):
            tokens.append(tokens[-1] if index in values else select_token(tokens, scores[index]))
            if (value := parse_json_prefix(tokenizer.decode(tokens))) is not None:
                values.setdefault(index, value)
        output = model(torch.tensor(rows)[:, -1:], past_key_values=output.past_key_values)
    return [values.get(index, {}) for index in range(len(rows))]


def parse_json_prefix(text):
    try:
        return json.JSONDecoder().raw_decode(text)[0]
    except ValueError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--forms", type=int, default=24)
    default = ["ours-default", "llguidance", "xgrammar"]
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=default)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    row = np.empty(-(-len(tokenizer) // 32), np.int32)
    engines = [ENGINES[name](tokenizer, row) for name in arguments.engines]
    names = ["free", *arguments.engines]
    correct_values, correct_forms, total = np.zeros(len(names), int), np.zeros(len(names), int), 0
    for prompt, schema, facts in map(make_form, range(arguments.forms)):
        selectors = [lambda tokens, scores: int(scores.argmax())]
        selectors += [TokenSelector(engine, row, schema) for engine in engines]
        counts = [
            sum(str(reply.get(key)).lower() == str(value).lower() for key, value in facts.items())
            for reply in generate_replies(model, tokenizer, prompt, selectors)
        ]
        correct_values, correct_forms, total = (
            correct_values + counts,
            correct_forms + np.equal(counts, len(facts)),
            total + len(facts),
        )
    print(f"| Engine | Values right, of {total} | Forms all right, of {arguments.forms} |")
    print("|---|--:|--:|")
    for columns in zip(names, correct_values, correct_forms, strict=True):
        print("| {} | {} | {} |".format(*columns))


if __name__ == "__main__":
    main()
