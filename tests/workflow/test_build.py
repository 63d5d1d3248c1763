"""Builds are incremental and reproducible, and a failed build does not damage its output."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import pytest

from fsmcache import Cache, build
from fsmcache.keys import compute_table_key
from fsmcache.workers import BuildTask, compile_all
from fsmcompile.inspection import BYTE_VOCABULARY
from fsmruntime import ArtifactError, ArtifactFolder, StorageError, Vocabulary, load
from fsmruntime.artifacts.storage import Storage
from fsmruntime.manifest import MANIFEST_FILE_NAME
from tests.support.walks import accepts_bytes
from tests.workflow.files import (
    PERSON,
    make_numbered_origins,
    read_directory,
    save_tokenizer,
    write_file,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build_statuses(run, tokenizer):
    def run_build(*arguments, code=0):
        result = run("build", "-t", tokenizer, "--format", "json", *arguments, code=code)
        return {outcome["name"]: outcome["status"] for outcome in json.loads(result.stdout)}

    return run_build


def start_python(program, *arguments, **variables):
    directories = [str(ROOT / name) for name in ("", "runtime", "cache", "cli")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(directories)} | variables
    return subprocess.Popen([sys.executable, "-c", program, *arguments], env=environment)


def test_only_what_changed_is_built(build_statuses):
    (
        write_file("s/a.json", {"$ref": "_part.json"}),
        write_file("s/_part.json", PERSON),
        write_file("s/b.re", "b+"),
    )
    assert build_statuses("s", "--check", code=1) == {"a": "stale", "b": "stale"}
    assert not Path("artifacts").exists()
    assert build_statuses("s") == {"a": "built", "b": "built"}
    write_file("s/_part.json", json.dumps(PERSON))
    assert build_statuses("s", "--check") == {"a": "current", "b": "current"}
    write_file("s/_part.json", {"const": 1})
    assert build_statuses("s") == {"a": "built", "b": "current"}
    write_file("artifacts/b.npz", b"damaged")
    assert build_statuses("s") == {"a": "current", "b": "cached"}
    write_file(f"artifacts/{MANIFEST_FILE_NAME}", "{")
    assert build_statuses("s") == {"a": "cached", "b": "cached"}
    assert build_statuses("s", "--stop-token", "259") == {"a": "built", "b": "built"}


def test_a_stale_artifact_reports_the_reason(run, build_statuses, tokenizer):
    def get_stale_reason(*flags, tokenizer=tokenizer):
        command = "build", "a.json", "--check", "-t", tokenizer, *flags
        [outcome] = json.loads(run(*command, "--format", "json", code=1).stdout)
        for format in ("text", "github"):
            assert outcome["reason"] in run(*command, "--format", format, code=1).stdout
        return outcome["reason"]

    write_file("a.json", {"$ref": "b.json"}), write_file("b.json", {"const": 1})
    assert get_stale_reason() == "the manifest does not list it"
    build_statuses("a.json")
    assert get_stale_reason("--max-depth", "3") == "the options changed"
    assert get_stale_reason("--stop-token", "259") == "the stop tokens changed"
    other = save_tokenizer("other", [("c", "d"), ("e", "f")])
    assert get_stale_reason(tokenizer=other) == "the tokenizer changed"
    os.remove("artifacts/a.npz")
    assert get_stale_reason() == "its file is missing"
    write_file("a.json", {"$ref": "b.json", "title": "a"}), write_file("b.json", {"const": 2})
    assert get_stale_reason() == "the source and a file that it refers to changed"


def test_a_manifest_of_the_first_release_is_served_and_updated():
    build(make_numbered_origins(1), BYTE_VOCABULARY, "out")
    manifest = json.loads(Path("out", MANIFEST_FILE_NAME).read_text())
    del manifest["artifacts"]["s0"]["inputs"]
    manifest["artifacts"]["s0"]["key"] = "0" * 64
    write_file(f"out/{MANIFEST_FILE_NAME}", manifest)
    assert accepts_bytes(ArtifactFolder("out")["s0"], "0")
    [outcome] = build(make_numbered_origins(1), BYTE_VOCABULARY, "out", dry_run=True)
    assert outcome.reason == "the version of lmfe-compile changed"
    assert [
        outcome.status for outcome in build(make_numbered_origins(1), BYTE_VOCABULARY, "out")
    ] == ["cached"]


def test_a_tokenizers_directory_may_be_renamed(run, build_statuses, tokenizer):
    build_statuses(write_file("a.json", PERSON))
    run("build", "a.json", "--check", "-t", shutil.copytree(tokenizer, "renamed"))


def test_a_worker_with_other_versions_is_refused(monkeypatch):
    source = make_numbered_origins(1)[0].read()
    task = BuildTask(source, compute_table_key(source, BYTE_VOCABULARY))
    monkeypatch.setattr("fsmcache.keys._compute_compiler_digest", lambda: "next")
    [compiled] = compile_all({"s0": task}, BYTE_VOCABULARY, jobs=1)
    assert compiled.result.cause == "on the worker, the version of lmfe-compile changed"


@pytest.mark.parametrize("name", ["表" * 78, "\U0001f600" * 62, "a" * 251], ids=len)
def test_any_name_that_fits_is_built(build_statuses, name):
    assert build_statuses(write_file(f"{name}.re", "a")) == {name: "built"}
    assert ArtifactFolder("artifacts")[name].metadata.source.text == "a"


def test_a_name_that_does_not_fit_is_refused(run, tokenizer):
    assert (
        "rename" in run("build", write_file("表" * 84 + ".re", "a"), "-t", tokenizer, code=2).stderr
    )


def test_a_damaged_manifest_is_not_replaced_by_a_shorter_one(run, build_statuses, tokenizer):
    write_file("a.re", "a+"), write_file("b.re", "b+")
    build_statuses("a.re")
    write_file(f"artifacts/{MANIFEST_FILE_NAME}", "<<<<<<< HEAD")
    before = read_directory("artifacts")
    assert "a.npz" in run("build", "b.re", "-t", tokenizer, code=2).stderr
    assert read_directory("artifacts") == before
    assert build_statuses("a.re", "b.re") == {"a": "cached", "b": "built"}


def test_a_bad_source_stops_no_other_and_keeps_its_artifact(build_statuses):
    write_file("a.json", PERSON)
    build_statuses("a.json")
    before = read_directory("artifacts")["a.npz"]
    (
        write_file("a.json", "{,}"),
        write_file("b.json", {"const": 1}),
        write_file("c.json", {"enum": []}),
    )
    assert build_statuses(".", code=1) == {"a": "failed", "b": "built", "c": "failed"}
    assert read_directory("artifacts")["a.npz"] == before
    assert list(ArtifactFolder("artifacts")) == ["a", "b"]


def test_a_misspelt_keyword_is_reported_by_every_build(run, tokenizer):
    write_file("a.json", '{"type": "string",\n"maxlength": 1}')
    for _ in range(2):
        assert "a.json:2:1: warning[misspelt]" in run("build", "a.json", "-t", tokenizer).stderr


@pytest.mark.filterwarnings("error")
def test_what_is_not_enforced_is_annotated_once(run, tokenizer):
    write_file("a.json", '{"type": "string",\n"format": "colour",\n"maxlength": 1}')
    command = "build", "a.json", "-t", tokenizer, "--format", "github"
    for _ in range(2):
        assert sorted(line.split("::")[1] for line in run(*command).stdout.splitlines()) == [
            "warning file=a.json,line=2,col=1,title=lmfe-compile ignored",
            "warning file=a.json,line=3,col=1,title=lmfe-compile misspelt",
        ]
    assert "ignored" not in run(*command, "--allow", "ignored").stdout


def test_a_schema_that_constrains_nothing_is_reported_by_every_build(run, tokenizer):
    write_file("a.json", {"$defs": {"a": PERSON}})
    for _ in range(2):
        assert "allows any JSON" in run("build", "a.json", "-t", tokenizer).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--stop-token", "0"], "is the text b'!'"), (["-o", "a.npz"], "directory")],
)
def test_flags_that_would_give_an_unusable_result_are_refused(run, tokenizer, flags, message):
    assert message in run("build", "--regex", "a", "-t", tokenizer, *flags, code=2).stderr
    assert not os.listdir()


def test_two_sources_with_one_stem_are_refused(run, tokenizer):
    write_file("x/a.json", PERSON), write_file("y/A.regex", "a")
    assert "would both be" in run("build", "x", "y", "-t", tokenizer, code=2).stderr
    run("build", "x", "--name", "../a", "-t", tokenizer, code=2)
    assert not Path("artifacts").exists()
    run("build", "x", "./x/a.json", "-t", tokenizer)


def test_only_prune_removes_artifacts(build_statuses):
    (
        write_file("a.json", PERSON),
        write_file("b.regex", "b"),
        write_file("artifacts/own.npz", "mine"),
    )
    build_statuses("a.json"), build_statuses("b.regex")
    assert list(ArtifactFolder("artifacts")) == ["a", "b"]
    assert build_statuses("b.regex", "--prune", "--check", code=1) == {"a": "stale", "b": "current"}
    assert build_statuses("b.regex", "--prune") == {"a": "removed", "b": "current"}
    assert read_directory("artifacts").keys() == {"b.npz", "own.npz", MANIFEST_FILE_NAME}


def test_prune_keeps_a_source_that_was_renamed_where_case_is_ignored(build_statuses, monkeypatch):
    build_statuses(write_file("x/A.json", PERSON))
    Path("artifacts/A.npz").rename("artifacts/a.npz")
    monkeypatch.setattr(
        Storage, "remove_file", lambda self, name: (self.local_path / name.lower()).unlink()
    )
    assert build_statuses(write_file("y/a.json", PERSON), "--prune") == {
        "A": "removed",
        "a": "cached",
    }
    assert read_directory("artifacts").keys() == {"a.npz", MANIFEST_FILE_NAME}


def test_the_same_inputs_give_the_same_bytes_anywhere(run, tokenizer):
    (
        write_file("x/a.json", {"items": {"$ref": "_b.json"}, "type": "array"}),
        write_file("x/_b.json", PERSON),
    )
    write_file("x/c.regex", "c+"), write_file("x/d.json", {"enum": []})
    shutil.copytree("x", "deep/y"), shutil.copytree(tokenizer, "deep/tiny")
    run("build", "x", "-t", tokenizer, "-o", "one", code=1)
    other = ["-t", "deep/tiny", "-o", "two", "--cache-dir", "other", "--jobs", "2"]
    assert "unsatisfiable" in run("build", os.path.abspath("deep/y"), *other, code=1).stderr
    assert read_directory("one") == read_directory("two")


def test_a_bare_build_follows_the_configuration(run, tokenizer):
    write_file("a.json", PERSON), save_tokenizer("other", [("c", "d")])
    settings = f'sources = ["a.json"]\ntokenizers = [{tokenizer!r}, "other"]\noutput = "out"'
    write_file("pyproject.toml", f"[tool.lmfe-compile]\n{settings}")
    run("build")
    assert ArtifactFolder("out/tiny")["a"].metadata.vocabulary_name == "tiny"
    assert ArtifactFolder("out/other")["a"].metadata.vocabulary_name == "other"
    assert "are in out/other, out/tiny" in run("inspect", "out", code=2).stderr


def test_an_up_to_date_build_does_not_import_the_compiler(build_statuses, tokenizer):
    build_statuses(write_file("a.json", PERSON))
    program = """if True:
        import sys
        from fsmcli.app import app
        app(sys.argv[1:], standalone_mode=False)
        assert not {"numba", "transformers", "torch"} & sys.modules.keys()
    """
    assert start_python(program, "build", "a.json", "-t", tokenizer).wait() == 0


def test_a_directory_loads_only_what_its_manifest_names():
    build(make_numbered_origins(2), BYTE_VOCABULARY, "out")
    shutil.copy("out/s0.npz", "outside.npz")
    directory = ArtifactFolder("out")
    assert directory["s1"] is directory["s1"] and accepts_bytes(directory["s1"], "1")
    assert directory.get("../outside") is None
    write_file(
        f"out/{MANIFEST_FILE_NAME}",
        Path("out", MANIFEST_FILE_NAME).read_text().replace('"s0"', '"../outside"'),
    )
    for location in ("out", "absent"):
        with pytest.raises(ArtifactError, match="manifest"):
            ArtifactFolder(location)


def test_a_directory_serves_only_the_file_that_its_manifest_lists():
    build(make_numbered_origins(2), BYTE_VOCABULARY, "out")
    shutil.copy("out/s0.npz", "out/s1.npz")
    opened = ArtifactFolder("out")
    build(make_numbered_origins(1), Vocabulary([b"ab", *list(BYTE_VOCABULARY)[1:]], [256]), "out")
    for name in ("s0", "s1"):
        with pytest.raises(ArtifactError, match=f"{name}.npz in out is not the file"):
            opened[name]
    assert accepts_bytes(ArtifactFolder("out")["s0"], "0")


def test_a_directory_for_two_vocabularies_is_reported(caplog):
    build(make_numbered_origins(2), BYTE_VOCABULARY, "out")
    assert not caplog.records
    build(make_numbered_origins(1), Vocabulary([b"ab", *list(BYTE_VOCABULARY)[1:]], [256]), "out")
    assert caplog.messages == ["out also holds artifacts for other tokens: s1"]


def test_a_manifest_older_than_its_files_is_refused():
    build(make_numbered_origins(1), BYTE_VOCABULARY, "out")
    manifest = Path("out", MANIFEST_FILE_NAME).read_bytes()
    build(make_numbered_origins(1, offset=5), BYTE_VOCABULARY, "out")
    assert accepts_bytes(ArtifactFolder("out")["s0"], "5")
    write_file(f"out/{MANIFEST_FILE_NAME}", manifest)
    with pytest.raises(ArtifactError, match="not the file that the manifest lists"):
        ArtifactFolder("out")["s0"]


def test_artifacts_and_cache_may_be_urls(tmp_path):
    url = f"memory://{tmp_path.name}"
    for directory, status in [("a", "built"), ("a", "current"), ("b", "cached")]:
        [outcome] = build(
            make_numbered_origins(1),
            BYTE_VOCABULARY,
            f"{url}/{directory}",
            cache=Cache(f"{url}/cache"),
        )
        assert outcome.status == status
    assert accepts_bytes(ArtifactFolder(f"{url}/b")["s0"], "0")
    with pytest.raises(StorageError, match="cannot open"):
        ArtifactFolder("no-such-protocol://a")


def test_a_full_disk_leaves_existing_files_unchanged(monkeypatch, tmp_path):
    build(make_numbered_origins(2), BYTE_VOCABULARY, "out")
    before = read_directory("out"), read_directory(tmp_path / "cache")

    def write_partially(path, data, write_bytes=Path.write_bytes):
        write_bytes(path, data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(StorageError, match="No space left"):
        build(make_numbered_origins(2, offset=5), BYTE_VOCABULARY, "out")
    assert (read_directory("out"), read_directory(tmp_path / "cache")) == before


@pytest.mark.parametrize(("writes", "values"), [(1, "012"), (3, "512"), (5, "567")])
def test_a_build_that_is_killed_while_writing_loses_nothing(writes, values):
    """A build writes the manifest, then the three artifacts, and then the manifest again."""
    build(make_numbered_origins(3), BYTE_VOCABULARY, "out")
    program = """if True:
        import itertools, os, pathlib, signal, sys
        from tests.workflow.test_build import BYTE_VOCABULARY, build, make_numbered_origins
        write_bytes, count = pathlib.Path.write_bytes, itertools.count(1)
        def crash_on_write(path, data):
            if path.parent.name == "out" and next(count) == int(sys.argv[1]):
                write_bytes(path, data[:10])
                os.kill(os.getpid(), signal.SIGKILL)
            write_bytes(path, data)
        pathlib.Path.write_bytes = crash_on_write
        build(make_numbered_origins(3, offset=5), BYTE_VOCABULARY, "out", jobs=1)
    """
    assert start_python(program, str(writes)).wait() == -signal.SIGKILL
    for table, value in zip(ArtifactFolder("out").values(), values, strict=True):
        assert accepts_bytes(table, value)
    for scratch in Path("out").glob(".*"):
        os.utime(scratch, (1, 1))
    build(make_numbered_origins(3, offset=5), BYTE_VOCABULARY, "out")
    build(make_numbered_origins(3, offset=5), BYTE_VOCABULARY, "fresh")
    assert read_directory("out") == read_directory("fresh")


def test_a_directory_lock_also_applies_through_a_symlink():
    fcntl = pytest.importorskip("fcntl")
    os.symlink("out", "link")
    with Storage("out").hold_lock():
        descriptor = os.open("link", os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)
    assert not os.listdir("out")


def test_a_file_system_without_locks_supports_a_build(monkeypatch):
    def raise_no_locks(descriptor, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_no_locks)
    build(make_numbered_origins(1), BYTE_VOCABULARY, "out")
    assert accepts_bytes(ArtifactFolder("out")["s0"], "0")


def test_eight_processes_share_a_cache_and_a_directory():
    program = """if True:
        import sys
        from fsmcache import Cache, build
        from fsmcompile.inspection import BYTE_VOCABULARY
        from tests.workflow.files import make_numbered_origins
        origins = make_numbered_origins(28)
        selected = [*origins[:20], origins[20 + int(sys.argv[1])]]
        build(selected, BYTE_VOCABULARY, "out", cache=Cache(max_bytes=30_000), jobs=1)
    """
    # Each process has a separate temporary directory, as in containers that share only a volume.
    processes = [start_python(program, str(n), TMPDIR=mkdtemp(dir=Path.cwd())) for n in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    build(make_numbered_origins(28), BYTE_VOCABULARY, "alone", cache=Cache("other"))
    assert read_directory("out") == read_directory("alone")
    cache = Cache()
    for name in read_directory(cache.location):
        assert load(io.BytesIO(cache.get("table", name.removesuffix(".table"))))
