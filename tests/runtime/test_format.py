"""A saved artifact keeps its masks, and the reader in the docs agrees with ours.

The files in `formats/` never change. Each `.json` lists states of its artifact, with a digest
of each one's mask and successors as they were when the format was released.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

import fsmruntime
from fsmcompile import compile_json_schema
from fsmruntime.artifacts.npz import FORMAT_VERSION
from tests.test_docs import ROOT, run_page

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
BUDGETS = {1: (1, 4, 1000), 2: (1, 4, 12, 20, 1000)}


def compute_digest(masks, successors):
    return hashlib.sha256(json.dumps([masks, successors]).encode()).hexdigest()[:16]


def compute_behaviour(table, state, budgets):
    masks = [table.allowed_tokens(state, budget).tolist() for budget in budgets]
    return masks, [table.advance(state, token) for token in range(table.vocabulary_size)]


@pytest.fixture(scope="module", params=range(1, FORMAT_VERSION + 1))
def saved(request):
    """Return a format's saved table, its record, and the budgets of that record's masks."""
    path = FORMATS_DIRECTORY / f"format-{request.param}.npz"
    assert json.loads(bytes(np.load(path)["metadata"]))["version"] == request.param
    record = json.loads(path.with_suffix(".json").read_bytes())
    return fsmruntime.load(path), record, BUDGETS[request.param]


def test_an_artifact_keeps_its_masks(saved):
    table, record, budgets = saved
    digests = {
        state: compute_digest(*compute_behaviour(table, int(state), budgets))
        for state in record["states"]
    }
    assert digests == record["states"]


def test_an_artifact_keeps_its_metadata(saved):
    table, record, _ = saved
    source = table.metadata.source
    assert [table.start, table.metadata.fingerprint, source.kind] == record["identity"]
    assert [str(narrowing) for narrowing in source.narrowings] == record["narrowings"]
    assert source.special_tokens == record["special_tokens"]


def test_the_current_format_is_written_as_it_was_frozen(tmp_path):
    path = FORMATS_DIRECTORY / f"format-{FORMAT_VERSION}.npz"
    fsmruntime.load(path).save(tmp_path / "again.npz")
    frozen, written = (
        {name: (array.dtype, array.tolist()) for name, array in np.load(file).items()}
        for file in (path, tmp_path / "again.npz")
    )
    assert written == frozen


def make_documented_reader(table, directory):
    table.save(directory / "table.npz")
    return run_page(ROOT / "docs" / "format.md")["Reader"](directory / "table.npz")


def assert_agrees(reader, table, state, budgets):
    def join_words(state):
        return sum((state >> 64 * word) % 2**64 << 49 * word for word in range(table.state_words))

    (masks, successors), reader_state = compute_behaviour(table, state, budgets), join_words(state)
    actual = [reader.apply_token(reader_state, token) for token in range(table.vocabulary_size)]
    assert actual == [*map(join_words, successors)]
    assert [reader.compute_mask(reader_state, budget) for budget in budgets] == masks
    return successors


def test_the_documented_reader_agrees_on_a_saved_artifact(saved, tmp_path):
    table, record, budgets = saved
    reader, rng = make_documented_reader(table, tmp_path), random.Random(0)
    assert reader.start == table.start
    for state in map(int, record["states"]):
        assert_agrees(reader, table, state, [rng.choice(budgets)])


def test_the_documented_reader_agrees_on_the_memory(tmp_path):
    properties = {
        "a": {"type": "array", "items": {"$ref": "#"}, "minItems": 2, "maxItems": 30},
        "b": {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
        "c": {"type": "string", "minLength": 20, "maxLength": 24},
        "d": {},
    }
    schema = {"type": "object", "properties": properties, "required": ["b"]}
    texts = [*'{}[]",:123abcd ', '":', '","', "]}", "}]}", '{"b":[', '],"a":[', "aaaaa", ""]
    vocabulary = fsmruntime.Vocabulary([text.encode() for text in texts], [len(texts) - 1])
    table = compile_json_schema(schema, vocabulary)
    reader, rng = make_documented_reader(table, tmp_path), random.Random(0)
    state = table.start
    for _ in range(3000):
        budget = table.distance(state) + rng.randrange(-1, 4)
        successors = assert_agrees(reader, table, state, [budget])
        state = rng.choice(
            [successor for successor in successors if successor > fsmruntime.FINISHED]
            or [table.start]
        )
