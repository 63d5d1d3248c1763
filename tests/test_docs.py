"""The Python examples in the docs run, and every relative link resolves to a file."""

import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def find_python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text(encoding="utf-8"))


def run_page(page):
    """Execute the Python blocks of `page` in order, and return their global namespace."""
    namespace = {"__name__": "__main__"}
    for block in find_python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [*filter(find_python_blocks, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMFE_COMPILE_CACHE", str(tmp_path / "cache"))
    assert run_page(page).keys() > {"__name__", "__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("package", ["fsmcompile", "fsmruntime", "fsmcache"])
def test_every_export_is_in_the_api_page(package):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(import_module(package).__all__) <= set(re.findall(r"`(\w+)", page))
