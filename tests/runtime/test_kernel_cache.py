"""A kernel returns the right value in every state of its disk cache."""

import errno
import importlib
import subprocess
import sys

import numba
import pytest
from numba.core.caching import CacheImpl, IndexDataCacheFile

from fsmruntime.jit import cache as kernel_cache
from fsmruntime.jit import decorators
from fsmruntime.jit.parallel import compile_in_background

KERNEL = """
from fsmruntime.jit.decorators import kernel
from fsmtoy.constants import STEP

@kernel
def step(value):
    return value + STEP
"""


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Return a function that imports the kernel as a new process would."""
    (tmp_path / "fsmtoy").mkdir()
    (tmp_path / "fsmtoy" / "kernels.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load_kernel(step=1):
        (tmp_path / "fsmtoy" / "constants.py").write_text(f"STEP = {step}")
        kernel_cache._compute_source_stamp.cache_clear()
        kernel_cache._scan_module.cache_clear()
        importlib.invalidate_caches()
        for name in ("fsmtoy", "fsmtoy.kernels", "fsmtoy.constants"):
            sys.modules.pop(name, None)
        loaded = importlib.import_module("fsmtoy.kernels").step
        assert loaded(10) == 10 + step
        return loaded

    return load_kernel


def test_a_changed_dependency_makes_the_code_stale(fresh_kernel):
    fresh_kernel(1)
    assert fresh_kernel(1).stats.cache_hits
    assert not fresh_kernel(2).stats.cache_hits


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("contents", [b"", b"\x80\x05 damaged"])
def test_a_damaged_file_is_replaced(fresh_kernel, tmp_path, suffix, contents):
    fresh_kernel()
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(contents)
    assert not fresh_kernel().stats.cache_hits
    assert fresh_kernel().stats.cache_hits


def test_a_disk_that_fills_between_the_index_and_the_code(fresh_kernel, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fresh_kernel(1)
    monkeypatch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
    fresh_kernel(2)
    assert not fresh_kernel(2).stats.cache_hits


def test_no_writable_directory(fresh_kernel, monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert fresh_kernel().stats.cache_path is None


def test_another_process_compiles_only_while_this_one_has_to(fresh_kernel, tmp_path):
    other = tmp_path / "fsmtoy" / "other.py"
    other.write_text(KERNEL + "job = lambda: step(1)")
    with compile_in_background("fsmtoy.other:job"):
        fresh_kernel()
    loaded = sys.modules.pop(importlib.import_module("fsmtoy.other").__name__)
    assert loaded.job() == 2
    assert loaded.step.stats.cache_hits

    other.write_text(f"open({str(tmp_path / 'started')!r}, 'w')")
    with compile_in_background("fsmtoy.other:job"):
        assert fresh_kernel().stats.cache_hits
    assert not (tmp_path / "started").exists()


def test_another_process_imports_nothing_from_the_working_directory(
    fresh_kernel, tmp_path, monkeypatch
):
    (directory := tmp_path / "work").mkdir()
    (directory / "pkgutil.py").write_text("open('stray', 'w')")
    (tmp_path / "fsmtoy" / "other.py").write_text("job = lambda: open('done', 'w')")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with compile_in_background("fsmtoy.other:job"):
        fresh_kernel()
    assert {path.name for path in directory.iterdir()} == {"pkgutil.py", "done"}


def test_an_application_functions_start_no_process(tmp_path, monkeypatch):
    """numba compiles a lifted loop with a dispatcher of another kind, when it is first run."""

    @numba.jit(forceobj=True, looplift=True)
    def sum_range(count):
        total = 0
        for number in range(count):
            total += number
        return total

    sum_range.compile("(int64,)")
    (tmp_path / "own.py").write_text("import numba\none = numba.njit(cache=True)(lambda: 1)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a process started"))
    for run in (lambda: sum_range(2), importlib.import_module("own").one):
        with compile_in_background("fsmtoy.other:job"):
            assert run() == 1


def test_an_application_function_need_not_have_a_module():
    listener = decorators._CompileLogger()
    with numba.core.event.install_listener("numba:compile", listener):
        assert numba.njit(eval("lambda: 1", {}))() == 1
    assert not listener.has_logged


def test_the_warm_command_leaves_no_kernel_uncompiled():
    program = """
import pkgutil, sys
from importlib import import_module
import fsmcompile, fsmruntime.kernels
from fsmcli.app import app

app(["warm"], standalone_mode=False)
for package in (fsmcompile, fsmruntime.kernels):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        for name, value in vars(import_module(module.name)).items():
            if hasattr(value, "py_func") and not value.targetoptions.get("no_cpython_wrapper"):
                print(name, len(value.signatures))
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "_walk_states 1" in lines
    assert [line for line in lines if not line.endswith(" 1")] == []
