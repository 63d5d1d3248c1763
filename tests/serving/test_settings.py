"""The operator's settings, and the plugins' behaviour before a server starts."""

import pytest

from fsmcompile import Options
from fsmruntime.patching import wrap_method
from fsmserve import plugins
from fsmserve.errors import SetupError
from fsmserve.settings import (
    ARTIFACT_DIRECTORY_VARIABLE,
    SERVE_VARIABLE,
    ServerSettings,
    read_settings,
)


@pytest.fixture
def load_settings(tmp_path, monkeypatch):
    def load_settings(text):
        (tmp_path / "serve.toml").write_text(text)
        monkeypatch.setenv(SERVE_VARIABLE, str(tmp_path / "serve.toml"))
        return read_settings()

    monkeypatch.delenv(ARTIFACT_DIRECTORY_VARIABLE, raising=False)
    return load_settings


def test_a_file_has_the_servers_limits_and_the_compilers_options(load_settings):
    settings = load_settings('table-memory = "2MiB"\ncompile-seconds = 3\nunenforced = ["not"]')
    options = Options(unenforced=["not"])
    assert settings == ServerSettings(options=options, table_memory=2 << 20, compile_seconds=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prebuild-only = true", "did you mean prebuilt-only"),
        ("prebuilt-only = true", ARTIFACT_DIRECTORY_VARIABLE),
        ('on-token-limit = "close"', 'must be "truncate" or "complete"'),
        ("workers = 0", "workers must be"),
        ("compile-seconds = nan", "compile-seconds must be"),
        ('table-memory = "much"', "must be a size"),
        ("max-depth = 99", "max_depth"),
        ("workers", "serve.toml"),
    ],
)
def test_a_wrong_setting_is_named(load_settings, text, cause):
    with pytest.raises(SetupError, match=cause):
        load_settings(text)


def test_a_value_that_is_not_a_file_is_rejected(monkeypatch):
    monkeypatch.setenv(SERVE_VARIABLE, "yes")
    with pytest.raises(SetupError, match="on, off or a file"):
        read_settings()


def test_an_unsupported_release_is_stopped_only_if_serving_is_enabled(monkeypatch):
    monkeypatch.setattr(plugins, "version", lambda host: "0.360.1")
    monkeypatch.delenv(ARTIFACT_DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setenv(SERVE_VARIABLE, "off")
    plugins.register_vllm()  # vLLM is not installed here, so this shows that it is not imported.
    monkeypatch.setenv(SERVE_VARIABLE, "on")
    for register in plugins.register_vllm, plugins.register_sglang:
        with pytest.raises(SystemExit, match=r"supports .* and this is .* 0\.360\.1"):
            register()


def test_a_missing_method_stops_the_server():
    with pytest.raises(SystemExit, match=r"does not support.*pathlib:Path\.no_such_method"):
        wrap_method("pathlib:Path", "no_such_method", print)
