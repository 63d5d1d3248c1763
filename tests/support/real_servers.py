"""Starts vLLM or SGLang through `scripts/serve-cpu`, for the tests and the benchmark."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

SERVE_SCRIPT = Path(__file__).parents[2] / "scripts" / "serve-cpu"
HOSTS = ("vllm", "sglang")
# `HEAVY_SCHEMA` is within the compiler's own limits, and compiles in about 90 seconds.
_SLOW_PATTERN = "([ab]*a[ab]{17}|[ab]*b[ab]{17})$"
HEAVY_SCHEMA = {
    "properties": {f"p{index}": {"pattern": f"^{index}:{_SLOW_PATTERN}"} for index in range(300)}
}
_START_TIMEOUT_SECONDS = 1800  # The first start installs the server.


class Server:
    """A running server, with an OpenAI client. `log` is the path of its output."""

    def __init__(self, host, port, log, pid=None):
        self.host, self.url, self.log, self.pid = host, f"http://127.0.0.1:{port}", log, pid
        self.client = OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=900)

    def fetch_page(self, path):
        with urlopen(self.url + path, timeout=60) as reply:
            return reply.read().decode()

    def get_metric(self, name, **labels):
        """Return the sum of the samples that have this `name` and these `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.fetch_page("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def is_up(self):
        with suppress(OSError):
            return bool(self.fetch_page("/v1/models"))
        return False


def start_server(host, model, arguments, log, **environment):
    """Return a context manager that serves `model` as "model", and logs to the file `log`."""
    model_arguments = [model] if host == "vllm" else ["--model-path", model, "--enable-metrics"]
    return run_server(host, [SERVE_SCRIPT, host, *model_arguments, *arguments], log, environment)


@contextmanager
def run_server(host, command, log, environment):
    """Run `command` with a free port on loopback, and yield its `Server` once that is up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--served-model-name", "model", "--port", port]
    with open(log, "w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=file,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            start_new_session=True,
        )
    try:
        server, deadline = (
            Server(host, port, log, process.pid),
            time.monotonic() + _START_TIMEOUT_SECONDS,
        )
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{host} did not start:\n{Path(log).read_text()[-4000:]}")
            time.sleep(1)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
