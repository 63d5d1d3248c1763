"""The contents of artifacts, and the rejection of damaged files by `load`."""

import gc
import io
import json
import pickle
import zipfile

import numpy as np
import pytest

import fsmruntime
from fsmcompile import Options, Vocabulary, compile_json_schema, compile_regex
from fsmruntime import DEAD, FINISHED, ArtifactError, VocabularyError
from fsmruntime.core import layout
from fsmruntime.core.sharing import SharedClassMap

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "n": {"type": "array", "minItems": 3, "items": {"$ref": "#"}},
    },
    "additionalProperties": {"enum": ["a", "b"]},
}


@pytest.fixture(scope="module")
def vocabulary(vocabulary_named):
    """Return a small vocabulary that still yields dense rows, large classes and deltas."""
    return Vocabulary([*list(vocabulary_named("gpt2"))[:6000], None, None], [6000], name="small")


@pytest.fixture(scope="module")
def table(vocabulary):
    return compile_json_schema(SCHEMA, vocabulary, Options(max_whitespace=5, max_depth=2))


def read_members(table):
    return dict(np.load(io.BytesIO(table.to_bytes()), allow_pickle=False))


def load_members(arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return fsmruntime.load(buffer)


def replace_metadata(table, **changes):
    arrays = read_members(table)
    fields = json.loads(arrays["metadata"].tobytes()) | changes
    return arrays | {"metadata": np.frombuffer(json.dumps(fields).encode(), np.uint8)}


def test_a_saved_table_round_trips(table, vocabulary, tmp_path):
    table.save(tmp_path / "a.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    for copy in (fsmruntime.load(tmp_path / "a.npz"), pickle.loads(pickle.dumps(table))):
        assert copy.to_bytes() == table.to_bytes()
        assert (copy.start, copy.metadata) == (table.start, table.metadata)
        copy.check_vocabulary(vocabulary)


def test_tables_share_their_class_map_and_masks(table, vocabulary):
    other = compile_json_schema(
        SCHEMA | {"properties": {"title": {"maxLength": 20, "type": "string"}}}, vocabulary
    )
    loaded = fsmruntime.load(io.BytesIO(table.to_bytes()))
    assert loaded.packed.shared_map is table.packed.shared_map is other.packed.shared_map
    assert set(loaded.packed.masks) == set(table.packed.masks) != set()


def test_a_table_outlives_those_that_it_shared_with(vocabulary):
    def compute_masks(table):
        states = [table.advance(table.start, token) for token in table.allowed_tokens(table.start)]
        return [table.allowed_tokens(state).tolist() for state in states]

    first = compile_json_schema({"type": "string", "pattern": "^[a-y ]*$"}, vocabulary)
    expected, second = compute_masks(first), fsmruntime.load(io.BytesIO(first.to_bytes()))
    del first
    gc.collect()
    fsmruntime.load(io.BytesIO(compile_json_schema(True, vocabulary).to_bytes()))
    assert compute_masks(second) == expected


@pytest.mark.parametrize("count", [256, 257, 65536, 65537])
def test_a_shared_map_of_any_width_gives_each_token_its_class(count):
    """Token t is class t. One node allows the odd ones, the first of which stops."""
    letters = compile_regex("a+", Vocabulary([b"a", None], [1]))
    arrays = letters.arrays
    start, entries = 2, np.zeros((len(range(3, count, 2)), layout.ENTRY_WIDTH), np.int32)
    entries[:, layout.CLASS] = range(3, count, 2)
    nodes = arrays.nodes[: start + 1].copy()
    nodes[:, [layout.FALLBACK, layout.SPARSE_ROW, layout.FIRST_TARGET]] = 0
    nodes[:, layout.DENSE_ROW], nodes[start, layout.SPARSE_ROW] = -1, 1
    changed = arrays._replace(
        shared_map=SharedClassMap.from_classes(np.arange(count)),
        class_overrides=arrays.class_overrides[:0],
        nodes=nodes,
        targets=np.zeros(1, np.int32),
        sparse_offsets=np.array([0, 0, len(entries)], np.int32),
        entries=entries,
        partitions=np.zeros((0, count), np.int32),
        dense_rows=arrays.dense_rows[:0],
        group_steps=arrays.group_steps[:0],
        bound_offsets=arrays.bound_offsets[: start + 2],
    )
    data = fsmruntime.Table(changed, start, letters.metadata).to_bytes()
    loaded, tokens = fsmruntime.load(io.BytesIO(data)), np.arange(2, count)
    after = loaded.advance_batch([start] * len(tokens), tokens)
    assert np.array_equal(after, np.where(tokens % 2, start, DEAD))
    assert loaded.allowed_tokens(start).tolist() == [*range(1, count, 2)]


def test_numpy_opens_an_artifact(table, vocabulary):
    metadata = json.loads(read_members(table)["metadata"].tobytes())
    assert (metadata["version"], metadata["fingerprint"]) == (2, vocabulary.fingerprint)
    assert json.loads(metadata["source"]["text"]) == SCHEMA
    assert metadata["source"]["options"]["max_whitespace"] == 5
    assert {narrowing["option"] for narrowing in metadata["source"]["narrowings"]} >= {
        "max_whitespace"
    }


def test_metadata_keeps_lone_surrogates_and_unknown_narrowing_kinds(table):
    narrowing = {"kind": "future", "pointer": "/\ud800", "detail": "\udc00", "option": None}
    source = json.loads(read_members(table)["metadata"].tobytes())["source"]
    source |= {"text": "\ud800", "narrowings": [narrowing], "special_tokens": {"\ud800": 6001}}
    loaded = load_members(replace_metadata(table, source=source, future_field=1)).metadata.source
    assert (loaded.text, loaded.special_tokens) == ("\ud800", {"\ud800": 6001})
    assert loaded.narrowings == (fsmruntime.Narrowing(**narrowing),)


def test_a_cached_class_map_does_not_hide_a_damaged_one(table):
    data = bytearray(table.to_bytes())
    fsmruntime.load(io.BytesIO(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        data[archive.getinfo("exceptions.npy").header_offset - 20] ^= 0xFF
    with pytest.raises(ArtifactError, match="damaged"):
        fsmruntime.load(io.BytesIO(data))


def test_a_failed_save_leaves_nothing(table, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match="taken"):
        table.save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_another_vocabulary_of_the_same_size_is_rejected(table, vocabulary):
    other = Vocabulary([*list(vocabulary)[:6000][::-1], None, None], [6000], name="other")
    with pytest.raises(VocabularyError, match=r"small.*other"):
        table.check_vocabulary(other)


def test_stop_tokens_can_be_added(table, vocabulary):
    loaded = fsmruntime.load(io.BytesIO(table.to_bytes()), stop_tokens=[6001, 7000])
    assert loaded.stop_tokens == (6000, 6001, 7000)
    ids = {text: token for token, text in enumerate(vocabulary)}
    complete = loaded.advance(loaded.advance(loaded.start, ids[b"{"]), ids[b"}"])
    assert loaded.allowed_tokens(complete).tolist() == [6000, 6001, 7000]
    assert (loaded.advance(complete, 7000), loaded.advance(loaded.start, 7000)) == (FINISHED, DEAD)
    for token, message in ((5, "as text"), (-1, "not a token id")):
        with pytest.raises(ArtifactError, match=message):
            fsmruntime.load(io.BytesIO(table.to_bytes()), stop_tokens=[token])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: replace_metadata(table, version=3), "format 3.*upgrade"),
        (lambda table: replace_metadata(table, format="other"), "not an artifact"),
        (lambda table: replace_metadata(table, start="2"), r"metadata is invalid.*\$\.start"),
        (lambda table: replace_metadata(table, source={}), "missing required field `kind`"),
        (lambda table: replace_metadata(table, start=10**30), "start state"),
        (lambda table: {"weights": np.zeros(3)}, "no 'metadata'"),
        (lambda table: read_members(table) | {"steps": np.zeros((2, 2))}, "'steps'.*type"),
        (lambda table: read_members(table) | {"steps": np.array([{}])}, "'steps'.*type"),
        (lambda table: read_members(table) | {"nodes": np.zeros(11, np.int8)}, "shape of nodes"),
    ],
)
def test_a_foreign_or_newer_file_is_reported(table, change, message):
    with pytest.raises(ArtifactError, match=message):
        load_members(change(table))


def test_a_missing_empty_or_truncated_file_is_rejected(table, tmp_path):
    with pytest.raises(ArtifactError, match="No such file"):
        fsmruntime.load(tmp_path / "missing.npz")
    data = table.to_bytes()
    for size in range(0, len(data), 97):
        with pytest.raises(ArtifactError, match="damaged"):
            fsmruntime.load(io.BytesIO(data[:size]))


def test_sizes_are_capped_before_inflating():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("metadata.npy", b"")
        archive.filelist[0].file_size = 1 << 40
    with pytest.raises(ArtifactError, match="inflate"):
        fsmruntime.load(buffer)


def exercise_table(table):
    """Step from every node. The two guard rows around the bitmask detect out-of-bounds writes."""
    rows = np.full((3, table.bitmask_words), 77, np.int32)
    tokens = np.unique(table.arrays.token_class, return_index=True)[1]
    node_bits, *other_widths, _ = table.arrays.widths.tolist()
    all_bits = (1 << min(sum(other_widths), 49 - node_bits)) - 1 << node_bits
    for node in range(table.state_count):
        for state, budget in ((node, 3), (node | 3 << node_bits, 999), (node | all_bits, 999)):
            table.fill_bitmask(state, rows[1], budget)
            after = table.advance_batch([state] * len(tokens), tokens).reshape(len(tokens), -1)
            assert after.min() >= 0
            assert (after[:, 0] % (1 << node_bits)).max() < table.state_count
    assert (rows[::2] == 77).all()


def test_mutated_bytes_are_rejected_or_harmless(table):
    rng, data = np.random.default_rng(0), table.to_bytes()
    rejected = 0
    for _ in range(1000):
        mutated = np.frombuffer(data, np.uint8).copy()
        # Half of the changes hit the zip's directory, which no checksum covers.
        indices = rng.integers(rng.choice([0, len(data) - 700]), len(data), rng.integers(1, 4))
        mutated[indices] = rng.integers(0, 256, len(indices))
        try:
            loaded = fsmruntime.load(io.BytesIO(mutated))
        except ArtifactError:
            rejected += 1
        else:
            assert loaded.to_bytes() == data
    assert rejected > 500


def test_mutated_values_are_rejected_or_stay_in_bounds(table):
    rng, original = np.random.default_rng(0), read_members(table)
    extremes = [-(2**31), -1000, -2, -1, 0, 1, 2, 7, 50, 1000, 2**24, 2**31 - 1]
    loaded = 0
    for _ in range(1000):
        name = rng.choice(list(layout.MEMBER_NAMES.values()))
        array = original[name].astype(np.int32)
        if rng.random() < 0.15:
            array = np.resize(array, (rng.integers(len(array) + 3), *array.shape[1:]))
        else:
            array.flat[rng.integers(array.size, size=2)] = rng.choice(extremes, 2)
        try:
            mutated = load_members(original | {name: array})
        except ArtifactError:
            continue
        exercise_table(mutated)
        loaded += 1
    assert 0 < loaded < 1000
