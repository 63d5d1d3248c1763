"""A Dask cluster and an S3 server, both on loopback. scripts/test-cluster sets them up."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
from distributed import LocalCluster

KEY, SECRET = "test-key", "test-secret"
SERVICES = ("master", "volume", "filer", "s3")


@pytest.fixture(scope="session")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as local_cluster:
        yield local_cluster


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    """The environment in which `s3://bucket` is a new bucket on a SeaweedFS server."""
    directory = tmp_path_factory.mktemp("seaweedfs")
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.{port}" for service in SERVICES for port in ("port", "port.grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    environment = {name: value for name, value in os.environ.items() if "AWS_" not in name} | {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }
    with (
        open(directory / "log", "wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            _create_bucket(server, ports["s3.port"])
            yield environment
        finally:
            server.kill()


def _find_free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _create_bucket(server, port):
    from s3fs import S3FileSystem

    for _ in range(120):
        assert server.poll() is None, "the S3 server has stopped"
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.5)
    S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}").mkdir("bucket")
