"""Fixtures for real servers. Each module starts its own, so that only one runs at a time."""

from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from tests.hosts.servers.models import save_tiny_model
from tests.support.real_servers import HOSTS, start_server

_PARSERS = {
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
    "sglang": ["--tool-call-parser", "qwen"],
}


@pytest.fixture(scope="module", params=HOSTS)
def host(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    save_tiny_model(directory := tmp_path_factory.mktemp("tiny"))
    return directory


@pytest.fixture(scope="session")
def get_token_id(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model).convert_tokens_to_ids


@pytest.fixture(scope="module")
def start_host(host, tiny_model, tmp_path_factory):
    """Return a function that starts `host` with the tiny model, its parsers and an empty cache.

    The model seldom ends a reply by itself, so `on_token_limit` defaults to "complete".
    """

    @contextmanager
    def start_host(*arguments, settings="", on_token_limit="complete", **environment):
        if on_token_limit:
            settings += f'\non-token-limit = "{on_token_limit}"'
        directory = tmp_path_factory.mktemp(host)
        (directory / "serve.toml").write_text(settings)
        defaults = {
            "LMFE_COMPILE_SERVE": directory / "serve.toml",
            "LMFE_COMPILE_CACHE": directory / "cache",
        }
        arguments = ["--reasoning-parser", "qwen3", *_PARSERS[host], *arguments]
        with start_server(
            host, tiny_model, arguments, directory / "log", **defaults | environment
        ) as server:
            yield server

    return start_host
