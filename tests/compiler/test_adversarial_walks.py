"""A seeded sample of the adversarial walks. `benchmarks.adversarial` runs many more."""

import json
from collections import Counter

import pytest

from tests.adversarial.trials import run_trial

WALK_COUNT = 7


@pytest.mark.parametrize(
    ("kind", "source_count"), [("schema", 40), ("tag", 20), ("grammar", 15), ("regex", 10)]
)
def test_walks_give_valid_outputs_within_their_budgets(kind, source_count):
    outputs = [text for seed in range(source_count) for text in run_trial(kind, seed, WALK_COUNT)]
    assert len(outputs) >= 0.6 * source_count * WALK_COUNT, "too many sources were refused"


def test_walks_repeat_keys_and_close_several_brackets():
    counts = Counter()

    def count_repeated_keys(members):
        counts["repeated keys"] += len(members) > len(dict(members))

    for seed in range(15):
        for text in run_trial("schema", seed, WALK_COUNT):
            json.loads(text, object_pairs_hook=count_repeated_keys)
            counts["nested ends"] += b"]}" in text
    assert counts["repeated keys"] >= 10
    assert counts["nested ends"] >= 10
