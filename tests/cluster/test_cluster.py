"""Builds on a Dask cluster, and artifacts and cache in S3, give the bytes of a local build."""

import json
import subprocess
import sys

import pytest
from distributed import Client, get_task_stream

from tests.workflow.files import PERSON, read_directory, save_tokenizer, write_file


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tiny")
    write_file("schemas/_person.json", PERSON)
    for max_items in range(1, 5):
        write_file(
            f"schemas/s{max_items}.json", {"items": {"$ref": "_person.json"}, "maxItems": max_items}
        )


def run_command(*arguments, env=None, code=0):
    program = [sys.executable, "-m", "fsmcli", *arguments]
    result = subprocess.run(program, env=env, capture_output=True, text=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result


def run_build(output, cache, *arguments, **settings):
    location_flags = "-o", output, "--cache-dir", cache
    result = run_command(
        "build",
        "schemas",
        "-t",
        "tiny",
        *location_flags,
        "--format",
        "json",
        *arguments,
        **settings,
    )
    return sorted({outcome["status"] for outcome in json.loads(result.stdout or "[]")})


def test_dask_workers_need_none_of_the_files(cluster):
    write_file("schemas/bad.json", {"enum": []})
    with Client(cluster), get_task_stream() as stream:
        statuses = run_build("remote", "cache-remote", "--dask", cluster.scheduler_address, code=1)
    assert statuses == ["built", "failed"] and stream.data
    run_build("local", "cache-local", code=1)
    assert read_directory("remote") == read_directory("local")


def test_artifacts_and_cache_in_s3(s3_environment):
    env, cache = s3_environment, "s3://bucket/cache"
    assert run_build("s3://bucket/out", cache, env=env) == ["built"]
    assert run_build("s3://bucket/out", cache, "--check", env=env) == ["current"]
    assert run_build("copy", cache, env=env) == ["cached"]
    run_build("local", "cache-local")
    assert read_directory("copy") == read_directory("local")

    run_command(
        "match", "s3://bucket/out/s1.npz", "[]", "-t", "tiny", "--cache-dir", cache, env=env
    )
    program = "import fsmruntime; print(fsmruntime.ArtifactFolder('s3://bucket/out')['s2'])"
    assert b"json_schema" in subprocess.check_output([sys.executable, "-c", program], env=env)
    pruned = run_command("cache", "prune", "--max-size", "1", "--cache-dir", cache, env=env)
    assert "Removed 5 files" in pruned.stderr


def test_a_refusing_server_is_one_message(s3_environment):
    env = s3_environment | {"AWS_SECRET_ACCESS_KEY": "mistyped"}
    assert run_build("s3://bucket/refused", "cache", env=env, code=2) == []
    assert run_build("out", "s3://bucket/refused", env=env) == ["built"]
