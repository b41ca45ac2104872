"""A real engine as a child process, on the loopback address."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PRIVATE_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_START_SECONDS, _REQUEST_SECONDS, _STOP_SECONDS = 1800, 600, 20

# A proxy from the environment cannot reach this machine's loopback address.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class EngineError(RuntimeError):
    """The engine did not start, or stopped answering."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def get(self, route: str) -> str:
        with _http.open(self.url + route, timeout=_REQUEST_SECONDS) as response:
            return response.read().decode()

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with _http.open(request, timeout=_REQUEST_SECONDS) as response:
                return json.load(response)
        except OSError as error:
            raise self.failure(f"the engine failed a request ({error})") from None

    def model(self) -> str:
        return json.loads(self.get("/v1/models"))["data"][0]["id"]

    def counters(self) -> Counter[str]:
        """Every counter on `/metrics`, summed over its labels."""
        return counters(self.get("/metrics"))

    def failure(self, what: str) -> EngineError:
        return EngineError("\n".join([f"{what}. Its log ends:", *self.log().splitlines()[-25:]]))


def counters(metrics: str) -> Counter[str]:
    totals: Counter[str] = Counter()
    for name, value in re.findall(r"^([\w:]+_total)(?:\{.*\})? (\d[\d.e+-]*)", metrics, re.MULTILINE):
        totals[name] += round(float(value))
    return totals


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def engine_server(
    engine: str,
    arguments: Sequence[str],
    *,
    env: Mapping[str, str],
    waiting: Callable[[float], None] = lambda seconds: None,
) -> Iterator[Server]:
    """Run the engine's server with these arguments until the block ends. `waiting` is called while it starts."""
    port = free_port()
    module = ["vllm.entrypoints.cli.main", "serve"] if engine == "vllm" else ["sglang.launch_server"]
    command = [sys.executable, "-m", *module, *arguments]
    with tempfile.NamedTemporaryFile(prefix="dspark-engine-", suffix=".log") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**env, **_PRIVATE_ENV},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a group of its own, so that all of it can be stopped
        )
        try:
            server = Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
            _await_health(server, process, waiting)
            yield server
        finally:
            _stop(process)


def _await_health(server: Server, process: subprocess.Popen[bytes], waiting: Callable[[float], None]) -> None:
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < _START_SECONDS:
        if process.poll() is not None:
            raise server.failure(f"the engine exited with status {process.returncode} while starting")
        with suppress(OSError), _http.open(server.url + "/health", timeout=10):
            return
        waiting(elapsed)
        time.sleep(0.5)
    raise server.failure(f"the engine was not ready after {_START_SECONDS} s")


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
