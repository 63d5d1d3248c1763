"""A cache hit equals a fresh compile, and any failure of the cache is only a miss."""

import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import regex

import fsmcache.keys
from fsmcache import Cache, get_or_compile, get_vocabulary
from fsmcompile import CompileError, Options, SchemaWarning, Vocabulary, compile_json_schema
from fsmcompile.inputs import Input
from fsmcompile.inspection import BYTE_VOCABULARY
from tests.support.real_tokenizers import HUB_NAMES
from tests.support.walks import accepts_bytes
from tests.workflow.files import PERSON, read_directory, save_tokenizer, write_file


def test_a_hit_compiles_nothing(monkeypatch):
    expected = compile_json_schema(PERSON, BYTE_VOCABULARY).to_bytes()
    assert get_or_compile(PERSON, BYTE_VOCABULARY).to_bytes() == expected
    monkeypatch.delattr(Input, "compile_table")
    assert (
        get_or_compile(Path(write_file("a.json", PERSON)), BYTE_VOCABULARY).to_bytes() == expected
    )


def test_every_input_of_a_table_is_in_its_key(monkeypatch):
    tokens = [*BYTE_VOCABULARY, None]
    reordered = PERSON | {"properties": dict(reversed(PERSON["properties"].items()))}
    calls = [
        lambda: get_or_compile(PERSON, BYTE_VOCABULARY),
        lambda: get_or_compile(reordered, BYTE_VOCABULARY),
        lambda: get_or_compile(PERSON, BYTE_VOCABULARY, Options(max_whitespace=0)),
        lambda: get_or_compile(PERSON, BYTE_VOCABULARY, prefix="x"),
        lambda: get_or_compile(PERSON, Vocabulary(tokens, [256], name="bytes")),
        lambda: get_or_compile(PERSON, Vocabulary(tokens, [257], name="bytes")),
        lambda: get_or_compile(PERSON, Vocabulary([b"ab", *tokens[1:]], [257], name="bytes")),
        lambda: get_or_compile("true", BYTE_VOCABULARY),
        lambda: get_or_compile("true", BYTE_VOCABULARY, kind="regex"),
        lambda: get_or_compile({"const": 1}, BYTE_VOCABULARY),
        lambda: get_or_compile({"const": True}, BYTE_VOCABULARY),
    ]
    for call in calls * 2:
        call()
    assert Cache().info().tables == len(calls)
    monkeypatch.setattr(fsmcache.keys, "_compute_compiler_digest", lambda: "next")
    calls[0]()
    assert Cache().info().tables == len(calls) + 1


@pytest.mark.parametrize("version", [(unicodedata, "unidata_version"), (regex, "__version__")])
@pytest.mark.parametrize(
    ("source", "kind", "tables"),
    [
        (r"\p{Greek}", "regex", 2),
        (r"(?u)\d", "regex", 2),
        ({"type": "string", "pattern": r"^\p{Ogham}$"}, None, 2),
        ({"type": "string", "pattern": r"^\d$"}, None, 1),
    ],
)
def test_unicodes_version_counts_where_it_is_read(monkeypatch, version, source, kind, tables):
    get_or_compile(source, BYTE_VOCABULARY, kind=kind)
    monkeypatch.setattr(*version, "next")
    get_or_compile(source, BYTE_VOCABULARY, kind=kind)
    assert Cache().info().tables == tables


def test_the_same_tokens_under_another_name_are_a_hit(monkeypatch):
    renamed = Vocabulary(list(BYTE_VOCABULARY), [256], name="renamed")
    expected = compile_json_schema(PERSON, renamed).to_bytes()
    get_or_compile(PERSON, BYTE_VOCABULARY)
    monkeypatch.delattr(Input, "compile_table")
    assert get_or_compile(PERSON, renamed).to_bytes() == expected


def test_a_hit_warns_as_compiling_does():
    for _ in range(2):
        with pytest.warns(SchemaWarning, match="maxLength") as caught:
            get_or_compile({"type": "string", "maxlength": 1}, BYTE_VOCABULARY)
        assert len(caught) == 1


def test_a_changed_reference_is_noticed():
    source = Path(write_file("a.json", {"$ref": "b.json"}))
    for value in (1, 2):
        write_file("b.json", {"const": value})
        assert accepts_bytes(get_or_compile(source, BYTE_VOCABULARY), str(value))


def test_a_schema_that_is_not_a_file_reads_no_file():
    path = Path(write_file("b.json", {"const": 1}))
    for source in ({"$ref": "b.json"}, {"$ref": path.absolute().as_uri()}, "b.json"):
        with pytest.raises(CompileError):
            get_or_compile(source, BYTE_VOCABULARY)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(damage, tokenizer):
    expected = get_or_compile(PERSON, tokenizer).to_bytes()
    directory = Cache().location
    before = read_directory(directory)
    for name, data in before.items():
        write_file(Path(directory, name), damage(data))
    assert get_or_compile(PERSON, tokenizer).to_bytes() == expected
    assert read_directory(directory) == before


def test_an_unusable_cache_costs_one_warning(caplog):
    table = get_or_compile({"const": 1}, BYTE_VOCABULARY, cache=Cache(write_file("a-file", "")))
    assert accepts_bytes(table, "1")
    assert len(caplog.records) == 1 and "without the cache" in caplog.text


def test_the_least_recently_used_entries_are_removed_first():
    cache, keys = Cache("store", max_bytes=3500), [digit * 64 for digit in "0123"]
    for age, key in enumerate(keys[:3], start=1):
        cache.put("table", key, bytes(1000))
        os.utime(f"store/{key}.table", (age, age))
    cache.get("table", keys[0])
    cache.put("table", keys[3], bytes(1000))
    assert [cache.get("table", key) is not None for key in keys] == [True, False, True, True]


def test_the_commands_touch_only_entries(run, tokenizer):
    write_file("store/notes.txt", "mine")
    run("build", "--regex", "a", "-t", tokenizer, "--cache-dir", "store")
    assert "tables        1" in run("cache", "info", "--cache-dir", "store").stdout
    assert "Removed 0" in run("cache", "prune", "--cache-dir", "store", "--max-size", "1GB").stderr
    assert "Removed 2" in run("cache", "clear", "--cache-dir", "store").stderr
    assert list(read_directory("store")) == ["notes.txt"]


def test_a_changed_tokenizer_is_noticed():
    first = get_vocabulary(save_tokenizer("tiny", [("a", "b")]))
    second = get_vocabulary(save_tokenizer("tiny", [("b", "a")]))
    assert len(first) == len(second) and first.fingerprint != second.fingerprint
    write_file("tiny/generation_config.json", {"eos_token_id": [257, 258]})
    assert get_vocabulary("tiny").stop_tokens == (257, 258)


def test_a_hub_revision_can_be_pinned(monkeypatch):
    """The Hub's local cache has two commits, and the older one has an extra stop token."""
    old, new, repository = "a" * 40, "b" * 40, Path("hub/models--shop--tiny").absolute()
    save_tokenizer(repository / "snapshots" / old, [("a", "b")])
    write_file(repository / "snapshots" / old / "generation_config.json", {"eos_token_id": [258]})
    save_tokenizer(repository / "snapshots" / new, [("c", "d")])
    for commit in (old, new):
        write_file(repository / "snapshots" / commit / "config.json", {"model_type": "llama"})
    write_file(repository / "refs/main", new), write_file(repository / "refs/v1", old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    expected = {"": (b"cd", (257,)), f"@{old}": (b"ab", (257, 258)), "@v1": (b"ab", (257, 258))}
    for is_warm in (False, True):
        if is_warm:
            monkeypatch.delattr(Vocabulary, "from_tokenizer")
        for revision, expected_values in expected.items():
            vocabulary = get_vocabulary(f"shop/tiny{revision}")
            assert (vocabulary[256], vocabulary.stop_tokens) == expected_values


def test_a_directory_name_may_contain_an_at_sign(tokenizer):
    assert get_vocabulary(shutil.copytree(tokenizer, "tiny@2")).name == "tiny@2"


def test_a_hub_name_is_read_once(monkeypatch, vocabulary_named):
    expected = vocabulary_named("gpt2")
    get_vocabulary(HUB_NAMES["gpt2"])
    monkeypatch.delattr(Vocabulary, "from_tokenizer")
    cached = get_vocabulary(HUB_NAMES["gpt2"])
    for field in ("fingerprint", "stop_tokens", "special_tokens", "name"):
        assert getattr(cached, field) == getattr(expected, field)
