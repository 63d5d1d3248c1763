"""Each test runs in an empty working directory, with a separate cache."""

import sys

import pytest
from typer.testing import CliRunner

from fsmcli.app import app
from tests.workflow.files import save_tokenizer


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("LMFE_COMPILE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """The directory of a tiny tokenizer."""
    return save_tokenizer(tmp_path_factory.mktemp("tokenizers") / "tiny")


@pytest.fixture
def run():
    """A function that runs the CLI in this process, and asserts that its exit code is `code`.

    An uncaught exception fails the test.
    """

    def run_command(*arguments, code=0, input=None):
        result = CliRunner().invoke(app, list(arguments), input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_command
