"""A server that compiles nothing, and picks up changes to its artifact directory."""

import json
import time

import pytest

from tests.hosts.servers.clients import (
    PERSON,
    Order,
    RequestCase,
    build_artifacts,
    check_reply,
    expect_rejection,
    get_reasoning,
    is_valid_json,
    make_schema_case,
    make_schema_format,
    parse_order,
    send_chat,
)


@pytest.fixture(scope="module")
def artifact_directory(host, tiny_model, tmp_path_factory):
    artifact_directory = tmp_path_factory.mktemp("prebuilt") / "artifacts"
    build_artifacts(tiny_model, artifact_directory, person=PERSON, order=Order)
    return artifact_directory


@pytest.fixture(scope="module")
def server(start_host, artifact_directory):
    with start_host(
        settings="prebuilt-only = true", LMFE_COMPILE_ARTIFACTS=artifact_directory
    ) as server:
        yield server


@pytest.mark.parametrize("thinks", [False, True])
def test_a_schema_is_found_however_it_is_written(server, thinks):
    reworded = {"description": "A person.", **dict(reversed(PERSON.items()))}
    assert (
        bool(get_reasoning(check_reply(server, make_schema_case(reworded), thinks=thinks)))
        == thinks
    )
    assert server.get_metric("lmfe_tables_total", origin="prebuilt") >= 1
    assert server.get_metric("lmfe_compile_seconds_count") == 0


def test_a_model_that_was_built_serves_parse(server):
    assert isinstance(parse_order(server), Order)


def test_another_order_of_properties_is_another_schema(server):
    reordered = PERSON | {"properties": dict(reversed(PERSON["properties"].items()))}
    before = server.get_metric("lmfe_refusals_total", reason="not_prebuilt")
    with expect_rejection("no artifact"):
        send_chat(server, response_format=make_schema_format(reordered))
    assert server.get_metric("lmfe_refusals_total", reason="not_prebuilt") == before + 1


def test_a_new_artifact_is_served_without_a_restart(server, artifact_directory, tiny_model):
    case = make_schema_case(schema := {"enum": ["new"]})
    with expect_rejection("no artifact"):
        check_reply(server, case)
    build_artifacts(tiny_model, artifact_directory, new=schema)
    check_reply(server, case)


def test_a_request_to_vllm_may_name_its_artifact(server, artifact_directory, tiny_model):
    if server.host != "vllm":
        pytest.skip("only vLLM passes a request's own arguments on")

    def make_artifact_arguments(name):
        return {"extra_body": {"vllm_xargs": {"lmfe_artifact": name}}}

    case = RequestCase(
        make_artifact_arguments("person"), lambda message: is_valid_json(message.content, PERSON)
    )
    assert get_reasoning(check_reply(server, case, thinks=True, stream=True))
    for word in ("first", "second"):
        build_artifacts(tiny_model, artifact_directory, word={"const": word})
        time.sleep(1.1)
        assert (
            json.loads(send_chat(server, **make_artifact_arguments("word")).message.content) == word
        )
    for name in (
        "other",
        "../artifacts/person",
        "person.npz",
        str(artifact_directory / "person"),
        3,
    ):
        with expect_rejection("no artifact"):
            send_chat(server, **make_artifact_arguments(name))
    with expect_rejection("use_beam_search"):
        send_chat(
            server,
            extra_body=make_artifact_arguments("person")["extra_body"] | {"use_beam_search": True},
        )
    with expect_rejection("set by the server"):
        send_chat(server, extra_body={"vllm_xargs": {"lmfe_stages": ["a"]}})
