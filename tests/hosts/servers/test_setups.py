"""Other configurations: the server's own flags, serving disabled, and other tokenizers."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.hosts.servers.clients import (
    ON_TOKEN_LIMIT,
    PERSON,
    RequestCase,
    build_artifacts,
    check_reply,
    expect_rejection,
    is_valid_json,
    make_override,
    make_schema_case,
    send_chat,
)
from tests.hosts.servers.models import save_mistral_model
from tests.support.real_servers import SERVE_SCRIPT, start_server

OTHER = {"enum": ["other"]}


def test_the_servers_own_flag_serves_prebuilt_artifacts(host, start_host, tiny_model, tmp_path):
    build_artifacts(tiny_model, directory := tmp_path / "artifacts", person=PERSON)
    flag = {
        "vllm": ["--logits-processors", "fsmruntime.vllm:TableLogitsProcessor"],
        "sglang": ["--grammar-backend", "lmfe-prebuilt"],
    }[host]
    with start_host(*flag, LMFE_COMPILE_SERVE="off", LMFE_COMPILE_ARTIFACTS=directory) as server:
        if host == "vllm":
            arguments = {
                "extra_body": {
                    "vllm_xargs": {"lmfe_artifact": "person", ON_TOKEN_LIMIT: "complete"}
                }
            }
            check_reply(
                server,
                RequestCase(arguments, lambda message: is_valid_json(message.content, PERSON)),
                thinks=True,
            )
            # vLLM's own backend serves this request.
            check_reply(server, make_schema_case(OTHER), max_tokens=200)
        else:
            check_reply(
                server, make_schema_case(PERSON), thinks=True, extra_body=make_override(server)
            )
            with expect_rejection("no artifact"):
                check_reply(server, make_schema_case(OTHER), stream=True)
        assert server.get_metric("lmfe_outputs_total") == 1


def test_a_server_with_serving_disabled_is_unchanged(start_host):
    with start_host(LMFE_COMPILE_SERVE="off") as server:
        assert (
            send_chat(server, **make_schema_case(OTHER).arguments, max_tokens=2).finish_reason
            == "length"
        )
        assert "lmfe" not in server.fetch_page("/metrics")


def test_a_server_with_a_wrong_setting_does_not_start(start_host):
    with (
        pytest.raises(RuntimeError, match="did you mean workers"),
        start_host(settings="worker = 1"),
    ):
        pass


def test_vllm_reads_mistrals_own_tokenizer(tmp_path):
    save_mistral_model(tmp_path)
    arguments = ["--tokenizer-mode", "mistral"]
    with start_server(
        "vllm", tmp_path, arguments, tmp_path / "log", LMFE_COMPILE_SERVE="on"
    ) as server:
        body = make_override(server) | {"chat_template_kwargs": None}
        check_reply(server, make_schema_case(PERSON), max_tokens=20, extra_body=body)


def test_sglang_gets_the_masks_of_a_tree_of_drafts():
    # This installs SGLang's environment if it is missing.
    subprocess.run([SERVE_SCRIPT, "sglang", "--help"], check=True, capture_output=True)
    envs = Path(os.environ.get("HOST_ENVS", SERVE_SCRIPT.parents[1] / ".venv-hosts"))
    test_directory = Path(__file__).parent
    command = [envs / "sglang-server" / "bin" / "python", test_directory / "draft_tree.py"]
    subprocess.run(
        command,
        check=True,
        env=os.environ | {"PYTHONPATH": str(test_directory / "cpu" / "sglang_stub")},
    )
