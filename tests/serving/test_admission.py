"""The table registry, its workers and the admission rules, without a server."""

import io
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client import REGISTRY

from fsmcache import Cache, build
from fsmcache.keys import TableKey
from fsmcache.writer import ArtifactDirectoryWriter
from fsmcompile import Options
from fsmcompile.inputs import Origin
from fsmruntime import ArtifactError, Vocabulary, VocabularyError, load
from fsmruntime.core.layout import NO_BUDGET
from fsmserve.admission import AdmissionRequest, admit_request
from fsmserve.errors import RequestRejectedError
from fsmserve.prebuilt import has_unguarded_key_bit
from fsmserve.reasoning import ReasoningMarkers
from fsmserve.registry import TableRegistry
from fsmserve.settings import ServerSettings
from fsmserve.sources import RequestSource
from tests.serving.cases import STOP, get_token_id
from tests.support.real_servers import HEAVY_SCHEMA

MARKERS = ReasoningMarkers((get_token_id("[THINK]"),), (get_token_id("[/THINK]"),))
STRING = {"type": "string"}
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def make_source(schema, **dump_options):
    return RequestSource("json_schema", json.dumps(schema, **dump_options))


def count_tables(origin):
    return REGISTRY.get_sample_value("lmfe_tables_total", {"origin": origin}) or 0


@pytest.fixture(scope="module", autouse=True)
def _isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LMFE_COMPILE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def registry(vocabulary):
    """A registry whose tokenizer has a text token for which the model has no logit."""
    extended_vocabulary = Vocabulary(
        [*vocabulary, b"far"], [STOP], special_tokens=vocabulary.special_tokens
    )
    options = Options(unenforced=["uniqueItems"])
    settings = ServerSettings(options=options, workers=1, source_size=5000, table_memory=150_000)
    with closing(TableRegistry(extended_vocabulary, len(vocabulary), settings)) as registry:
        yield registry


def test_equivalent_sources_share_one_compile_and_are_then_in_memory(registry, vocabulary):
    before = count_tables("compiler")
    futures = [
        registry.request_table(make_source({"enum": ["far"]}, indent=index % 3))
        for index in range(9)
    ]
    [served] = {future.result() for future in futures}
    assert count_tables("compiler") == before + 1
    assert served.table.vocabulary_size == len(vocabulary)
    cached_future = registry.request_table(make_source({"enum": ["far"]}, indent=1))
    assert cached_future.done() and cached_future.result() is served


def test_the_operators_options_and_a_requests_compactness_apply(registry):
    source = make_source({"type": "array", "items": STRING, "uniqueItems": True})
    for is_compact in False, True:
        table = registry.request_table(source._replace(is_compact=is_compact)).result().table
        assert (ord(" ") in table.allowed_tokens(table.start)) != is_compact


def test_a_bad_source_is_rejected_with_its_cause(registry, tmp_path):
    (file := tmp_path / "other.json").write_text("{}")
    for bad_source, cause in [
        (RequestSource("json_schema", "{"), "not JSON"),
        (RequestSource("json_schema", str(file)), "not JSON"),
        (RequestSource("json_schema", "[" * 4000), "nested"),
        (RequestSource("json_schema", '{"not":' * 600 + "{}" + "}" * 600), "nested"),
        (make_source({"properties": {"\ud800": {"minimum": "x"}}}), r"/\\ud800/"),
        (make_source([STRING]), "must be an object"),
        (make_source({"properties": {"a": {"minimum": "x"}}}), "/properties/a/minimum"),
        (make_source({"properties": 3, "$defs": [], "anyOf": 3}), "must be"),
        (make_source({"$ref": str(file)}), "nothing is fetched"),
        (
            make_source({"$id": f"{tmp_path.as_uri()}/a.json", "$ref": file.name}),
            "nothing is fetched",
        ),
        (make_source({"const": "x" * 5000}), "source-size"),
        (RequestSource("regex", r"(a)\1"), "backreference"),
        (RequestSource("grammar", "root ::= other"), "other"),
        (RequestSource("artifact", "invoice"), "no artifact"),
    ]:
        with pytest.raises(RequestRejectedError, match=cause):
            admit_request(AdmissionRequest(bad_source, 100), registry).result()


def test_tables_are_bounded_by_memory_and_come_back_from_the_cache(registry):
    sources = [make_source(STRING | {"maxLength": 10 + number}) for number in range(40)]
    for source in sources:
        registry.request_table(source).result()
        assert REGISTRY.get_sample_value("lmfe_table_bytes") <= 150_000
    before, running = count_tables("cache"), []
    with pytest.raises(RequestRejectedError, match="running requests"):
        running.extend(registry.request_table(source).result() for source in sources)
    assert count_tables("cache") > before
    running.clear()
    registry.request_table(sources[-1]).result()
    with pytest.raises(RequestRejectedError, match="table-memory"):
        registry.request_table(RequestSource("regex", "[ab]*a[ab]{12}")).result()


@pytest.mark.parametrize(
    ("limit", "name"),
    [({"compile_seconds": 1}, "compile-seconds"), ({"compile_memory": 10**7}, "compile-memory")],
)
def test_a_heavy_source_costs_only_its_own_request(vocabulary, limit, name):
    with closing(
        TableRegistry(vocabulary, len(vocabulary), ServerSettings(workers=1, **limit))
    ) as registry:
        for _ in range(2):
            with pytest.raises(RequestRejectedError, match=name):
                registry.request_table(make_source(HEAVY_SCHEMA)).result()
        assert registry.request_table(RequestSource("regex", "ab")).result().table.min_tokens == 3


def test_reasoning_leaves_room_for_the_answer(registry):
    request = AdmissionRequest(
        RequestSource("regex", "a{5,}"), 8, MARKERS, on_token_limit="complete"
    )
    for changes, reasoning_budget in [
        ({}, 2),
        ({"budget": 28}, 12),
        ({"budget": 10_008}, 10_002 - 256),
        ({"budget": 28, "thinking_budget": 3}, 5),
    ]:
        constraint = admit_request(replace(request, **changes), registry).result()
        assert constraint.reasoning_budget == reasoning_budget
    with pytest.raises(RequestRejectedError, match=r"room for 7 tokens.* takes 8"):
        admit_request(replace(request, budget=7), registry).result()


def test_by_default_only_a_thinking_budget_reaches_the_masks(registry):
    request = AdmissionRequest(RequestSource("regex", "a{5,}"), 1, MARKERS)
    for thinking_budget, reasoning_end in (None, NO_BUDGET), (-1, NO_BUDGET), (0, 3), (3, 6):
        constraint = admit_request(
            replace(request, thinking_budget=thinking_budget), registry
        ).result()
        assert [stage.end for stage in constraint.get_stages()] == [reasoning_end, NO_BUDGET]
    with pytest.raises(RequestRejectedError, match="lmfe_on_token_limit must be"):
        admit_request(replace(request, on_token_limit=["complete"]), registry).result()


def test_only_a_stop_that_no_output_contains_is_accepted(registry):
    request = AdmissionRequest(make_source(STRING), 50, MARKERS, conflicts={"min_tokens": 0})
    admit_request(
        replace(request, stop_tokens=[STOP, get_token_id("<s>")], stop_strings=["</s>"]), registry
    ).result()
    for changes, name in [
        ({"stop_tokens": [ord(",")]}, "stop_token_ids"),
        ({"stop_tokens": MARKERS.end}, "stop_token_ids"),
        ({"stop_strings": ["\n\n"]}, "stop has"),
        ({"stop_strings": ["[/THINK]"]}, "stop has"),
        ({"conflicts": {"min_tokens": 3}}, "min_tokens"),
    ]:
        with pytest.raises(RequestRejectedError, match=name):
            admit_request(replace(request, **changes), registry).result()


@pytest.fixture
def build_artifacts(tmp_path):
    """Return a function that builds schemas by name, and returns prebuilt-only settings."""

    def build_artifacts(vocabulary, options=Options(), **schemas):  # noqa: B008
        origins = [
            Origin(name, name, value=schema, options=options) for name, schema in schemas.items()
        ]
        build(origins, vocabulary, tmp_path, cache=Cache(), jobs=1)
        return ServerSettings(str(tmp_path), prebuilt_only=True)

    return build_artifacts


def test_changes_to_the_artifact_directory_are_picked_up(
    vocabulary, build_artifacts, tmp_path, monkeypatch
):
    monkeypatch.setattr("fsmserve.prebuilt._REFRESH_INTERVAL_SECONDS", 0)
    registry = TableRegistry(
        vocabulary, len(vocabulary), ServerSettings(str(tmp_path), prebuilt_only=True)
    )

    def get_schema(source):
        return json.loads(registry.request_table(source).result().table.metadata.source.text)

    for word in "first", "second":
        with pytest.raises(RequestRejectedError, match="no artifact"):
            get_schema(make_source({"const": word}))
        build_artifacts(vocabulary, word={"const": word})
        assert (
            get_schema(make_source({"const": word}))
            == get_schema(RequestSource("artifact", "word"))
            == {"const": word}
        )
    (tmp_path / "lmfe-manifest.json").write_text("{")
    assert get_schema(RequestSource("artifact", "word")) == {"const": "second"}


@pytest.mark.parametrize("extra_properties", [False, True])
def test_an_artifact_serves_its_closed_schema_only_if_it_is_closed(
    vocabulary, build_artifacts, extra_properties
):
    schema = {"type": "object", "properties": {"a": STRING}}
    settings = build_artifacts(vocabulary, Options(extra_properties=extra_properties), a=schema)
    registry = TableRegistry(vocabulary, len(vocabulary), settings)
    assert registry.request_table(make_source(schema)).exception() is None
    rejection = registry.request_table(
        make_source(schema | {"additionalProperties": False})
    ).exception()
    assert isinstance(rejection, RequestRejectedError) == extra_properties


def test_an_artifact_loses_the_tokens_that_have_no_logits(vocabulary, build_artifacts):
    extended_vocabulary = Vocabulary([*vocabulary, b"z"], [STOP])
    registry = TableRegistry(
        extended_vocabulary, len(vocabulary), build_artifacts(extended_vocabulary, string=STRING)
    )
    table = load(io.BytesIO(registry.request_table(make_source(STRING)).result().artifact))
    assert table.vocabulary_size == len(vocabulary)
    table.check_vocabulary(registry.vocabulary)

    extended_vocabulary = Vocabulary([*vocabulary, b"true"], [STOP])
    with pytest.raises(VocabularyError, match="logits"):
        TableRegistry(
            extended_vocabulary,
            len(vocabulary),
            build_artifacts(extended_vocabulary, string={"type": "boolean"}),
        )


def test_an_artifact_in_which_a_key_can_overflow_is_rejected_until_rebuilt(
    byte_vocabulary, build_artifacts, tmp_path
):
    path = FORMATS_DIRECTORY / "unguarded-key.npz"
    table, writer = load(path), ArtifactDirectoryWriter(tmp_path, ["union"])
    writer.add_artifact("union", TableKey("earlier", {}), table, path.read_bytes())
    writer.commit_changes()
    with pytest.raises(ArtifactError, match=r"union: built by an earlier release.*build it again"):
        TableRegistry(
            byte_vocabulary, len(byte_vocabulary), ServerSettings(str(tmp_path), prebuilt_only=True)
        )

    settings = build_artifacts(byte_vocabulary, union=json.loads(table.metadata.source.text))
    registry = TableRegistry(byte_vocabulary, len(byte_vocabulary), settings)
    assert registry.request_table(RequestSource("artifact", "union")).exception() is None


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_artifact_without_a_union_has_no_unguarded_key_bit(version):
    assert not has_unguarded_key_bit(load(FORMATS_DIRECTORY / f"format-{version}.npz"))


def test_a_server_does_not_start_with_unusable_artifacts(
    vocabulary, byte_vocabulary, build_artifacts
):
    settings = build_artifacts(byte_vocabulary, string=STRING)
    with pytest.raises(VocabularyError, match="string: built for other tokens"):
        TableRegistry(vocabulary, len(vocabulary), settings)
    with pytest.raises(ArtifactError, match="lmfe-compile build"):
        TableRegistry(
            vocabulary, len(vocabulary), replace(settings, artifacts=f"{settings.artifacts}/no")
        )
