"""The pre-commit hooks, run by pre-commit in temporary repositories.

The tests use the hook ids that end in -system, because the others install a new environment.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from fsmcli.repository import SOURCE_PATH_PATTERN
from tests.workflow.files import write_file

HOOKS = Path(__file__).parents[2] / ".pre-commit-hooks.yaml"
MODEL = "import pydantic\nclass Order(pydantic.BaseModel):\n    item: {}\n"


def run_git(*arguments):
    identity = "-c", "user.name=Tests", "-c", "user.email=tests@example.com"
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def create_repository():
    (
        run_git("init", "--quiet"),
        run_git("add", "."),
        run_git("commit", "--quiet", "--message", "Start"),
    )


@pytest.fixture
def run_hook(tmp_path, monkeypatch):
    """A function that stages all changes, runs one hook, and asserts its exit code."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    repository = tmp_path / "hooks"
    repository.mkdir()
    with monkeypatch.context() as context:
        context.chdir(repository)
        shutil.copy(HOOKS, ".")
        create_repository()
        revision = run_git("rev-parse", "HEAD")
    hooks = [{"id": f"lmfe-compile-{name}-system"} for name in ("check", "build-check")]
    write_file(".gitignore", "__pycache__")
    write_file(
        ".pre-commit-config.yaml",
        {"repos": [{"repo": str(repository), "rev": revision, "hooks": hooks}]},
    )

    def stage_and_run(name, code):
        run_git("add", ".")
        command = [sys.executable, "-m", "pre_commit", "run", f"lmfe-compile-{name}-system"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == code and "Skipped" not in result.stdout, result.stdout
        return result.stdout

    return stage_and_run


def test_a_change_that_breaks_another_file_fails_without_configuration(run_hook):
    write_file("schemas/a.json", {"$ref": "b.json#/$defs/b"}), write_file("package.json", "{,}")
    write_file("schemas/b.json", {"$defs": {"b": {"const": 1}}})
    create_repository()
    write_file("schemas/b.json", {"$defs": {"renamed": {"const": 1}}})
    output = run_hook("check", code=1)
    assert "schemas/a.json:2" in output and "Checked 2 sources: 1 error" in output
    os.remove("schemas/b.json")
    assert "schemas/a.json:2" in run_hook("check", code=1)
    os.remove("schemas/a.json")
    run_hook("check", code=0)


def test_models_are_checked_and_a_deleted_source_is_noticed(run_hook, tokenizer):
    settings = f'sources = ["schemas", "depot.models:Order"]\ntokenizers = [{tokenizer!r}]'
    write_file("pyproject.toml", f"[tool.lmfe-compile]\n{settings}")
    write_file("src/depot/models.py", MODEL.format("int"))
    write_file("schemas/a.regex", "a"), write_file("schemas/b.regex", "b")
    subprocess.run([sys.executable, "-m", "fsmcli", "build"], check=True)
    create_repository()
    run_hook("build-check", code=0)

    write_file("src/depot/models.py", MODEL.format("pydantic.FilePath"))
    assert "src/depot/models.py:" in run_hook("check", code=1)
    write_file("src/depot/models.py", MODEL.format("bool")), os.remove("schemas/b.regex")
    output = run_hook("build-check", code=1)
    assert "the source changed" in output and "no source makes it" in output


def test_the_hook_and_the_command_agree_on_conventional_names():
    assert yaml.safe_load(HOOKS.read_text())[0]["files"] == SOURCE_PATH_PATTERN
