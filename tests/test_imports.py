"""Imports follow the layering, and heavy libraries are loaded only where they are needed."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from itertools import combinations
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each package's source root, lowest layer first. A package may import those before it.
PACKAGES = {
    "fsmruntime": "runtime",
    "fsmcompile": ".",
    "fsmcache": "cache",
    "fsmserve": "serving",
    "fsmcli": "cli",
}

# The subpackages of each package. Each may import only those before it.
STAGES = {
    "fsmruntime": ["core", "jit", "kernels", "artifacts", "decoding", "torch", "transformers"],
    "fsmcompile": [
        *("automata", "fragments", "tokens", "regex", "grammar", "schema"),
        *("composition", "tags", "tools", "inputs", "inspection"),
    ],
    "fsmcompile.schema": ["parse", "pydantic", "logic", "build"],
}
# Imports that the order allows but the design forbids: a front end depends neither on the token
# stage nor on another front end, and the last two stages use only the public compiler interface.
FORBIDDEN_IMPORTS = [
    ("regex", "tokens"),
    ("grammar", "tokens"),
    ("schema", "tokens"),
    ("schema", "grammar"),
]
FORBIDDEN_IMPORTS += [
    (stage, lower)
    for stage in ("inputs", "inspection")
    for lower in ("automata", "fragments", "tokens", "regex", "grammar")
]
# The modules of `fsmserve`, in layers. Each may import only those of earlier layers.
SERVING_LAYERS = [
    ["errors", "memory", "metrics", "sources"],
    ["prebuilt", "reasoning", "settings"],
    ["workers"],
    ["registry"],
    ["admission"],
    ["sglang.grammar", "sglang.hooks", "vllm.outputs"],
    ["sglang.backend", "vllm.front_end"],
    ["vllm.drafts", "vllm.hooks"],
    ["plugins"],
]


def iter_imports(package):
    """Yield (importer, imported) as tuples of names, counting imports inside functions."""
    root = ROOT / PACKAGES[package]
    for path in sorted((root / package).rglob("*.py")):
        importer = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((importer, tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = resolve_name(relative, ".".join(importer[:-1])).split(".")
                yield from ((importer, (*module, alias.name)) for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_packages_import_only_lower_layers(package):
    layers = list(PACKAGES)
    forbidden = {*layers[layers.index(package) + 1 :], "benchmarks", "tests"}
    assert [pair for pair in iter_imports(package) if pair[1][0] in forbidden] == []


@pytest.mark.parametrize("package", STAGES)
def test_data_moves_through_the_stages_one_way(package):
    stages, prefix = STAGES[package], tuple(package.split("."))
    directory = ROOT.joinpath(PACKAGES[prefix[0]], *prefix)
    assert {path.parent.name for path in directory.glob("*/__init__.py")} == set(stages)
    forbidden = {
        (*prefix, a, *prefix, b) for a, b in [*combinations(stages, 2), *FORBIDDEN_IMPORTS]
    }
    depth = len(prefix) + 1
    assert [
        pair for pair in iter_imports(prefix[0]) if pair[0][:depth] + pair[1][:depth] in forbidden
    ] == []


def test_serving_modules_import_only_earlier_layers():
    layer_indices = {name: index for index, layer in enumerate(SERVING_LAYERS) for name in layer}
    root = ROOT / PACKAGES["fsmserve"] / "fsmserve"
    paths = [path.relative_to(root).with_suffix("") for path in root.rglob("[!_]*.py")]
    assert {".".join(path.parts) for path in paths} == layer_indices.keys()

    def get_layer_index(parts):
        """Return the layer of the module that `parts` starts with, or -1 for an `__init__`."""
        return layer_indices.get(".".join(parts[1:3]), layer_indices.get(parts[1], -1))

    violations = [
        (importer, imported)
        for importer, imported in iter_imports("fsmserve")
        if imported[0] == "fsmserve" and get_layer_index(imported) >= get_layer_index(importer)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("package", "heavy_modules"),
    [
        ("fsmruntime", {"fsmcompile", "numba", "tokenizers", "torch", "transformers"}),
        ("fsmcompile", {"pydantic", "torch", "transformers"}),
        ("fsmcache", {"numba", "torch", "transformers"}),
        ("fsmserve.plugins", {"numba", "sglang", "torch", "transformers", "vllm"}),
        ("fsmcli", {"numba", "numpy", "torch", "transformers"}),
    ],
)
def test_importing_a_package_is_light(package, heavy_modules):
    program = f"import sys, {package}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert heavy_modules.isdisjoint(loaded)


def test_tests_import_nothing_from_the_benchmarks():
    pattern = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    paths = (ROOT / "tests").rglob("*.py")
    assert [path for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == []
