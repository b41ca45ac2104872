"""A real engine as a child process, on the loopback address."""

import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from dspark_plugin.support._errors import EngineError, InputError
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers._client import Http, counters_of

_PRIVATE_ENV = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_START_SECONDS, _STOP_SECONDS = 1800, 20
# What each engine logs as a stage begins. Until the first, its processes import their code.
_STAGES = {
    "loading the weights, or fetching them": "Starting to load model|Loading model from|Load weight begin",
    "compiling the model, which later starts take from a cache": "for vLLM's torch.compile|Dynamo bytecode",
    "making the KV cache": "KV cache size|KV Cache is allocated",
    "capturing graphs": r"Capturing .*[gG]raphs|Capture .*graph begin",
    "checking each kind of step": "DSpark checks each kind",
    "timing steps, which later starts take from a cache": "DSpark times its steps",
    "opening its port and warming up": r"dspark-plugin \d\S*: |Started server process",
}


class EngineServer:
    cache_home: Path | None = None
    """Its `XDG_CACHE_HOME`, if it was given one of its own."""

    def __init__(self, url: str, pid: int, log_path: Path) -> None:
        self.url, self.pid, self.log_path, self.http = url, pid, log_path, Http(url)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def get(self, route: str) -> str:
        with self._blamed():
            return self.http.send(route).text

    def post(self, route: str, body: Mapping[str, Any]) -> Any:
        with self._blamed():
            return self.http.send(route, body).json()

    def flush_caches(self) -> None:
        """Only SGLang has this."""
        self.get("/flush_cache")

    def metrics(self) -> list[Any]:
        with self._blamed():
            return self.http.metrics()

    def counters(self) -> Counter[str]:
        return counters_of(self.metrics())

    @functools.cached_property
    def model(self) -> dict[str, Any]:
        return json.loads(self.get("/v1/models"))["data"][0]

    def now(self) -> float:
        return time.perf_counter()

    def awake(self) -> AbstractContextManager[Self]:
        """For a server that may be paused, the time in which it runs."""
        return nullcontext(self)

    def failure(self, what: str) -> EngineError:
        lines = self.log().splitlines()
        # The cause is often in another process, far above the end. A warning may quote an error that never came.
        lines = [line for line in lines if not re.search(r"\bWARNING\b.*\wError: ", line)]
        cause = [line for line in lines[:-25] if re.search(r"\wError: ", line)][:1]
        return EngineError("\n".join([f"{what}. From its log:", *cause, *["..."] * len(cause), *lines[-25:]]))

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.failure(f"the engine failed a request ({error})") from None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def engine_server(engine: str, arguments: Sequence[str], *, env: Mapping[str, str]) -> Iterator[EngineServer]:
    """Run the engine's server with these arguments until the block ends."""
    port = free_port()
    module = ["vllm.entrypoints.cli.main", "serve"] if engine == "vllm" else ["sglang.launch_server"]
    with engine_process([*module, *arguments, "--host", "127.0.0.1", "--port", str(port)], env=env) as (process, log):
        server = EngineServer(f"http://127.0.0.1:{port}", process.pid, log)
        _await_health(server, process)
        yield server


@contextmanager
def engine_process(
    module_and_arguments: Sequence[str], *, env: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run a Python module until the block ends. Gives the process and its log."""
    with tempfile.NamedTemporaryFile(prefix="dspark-engine-", suffix=".log") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *module_and_arguments],
            env={**env, **_PRIVATE_ENV},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
            start_new_session=True,  # a group of its own, so that all of it can be stopped
        )
        try:
            yield process, Path(log.name)
        finally:
            _stop(process)


def _await_health(server: EngineServer, process: subprocess.Popen[bytes]) -> None:
    started, stages = time.monotonic(), dict(_STAGES)
    progress("  0 s: importing the engine")
    while time.monotonic() - started < _START_SECONDS:
        if process.poll() is not None:
            raise server.failure(f"the engine exited with status {process.returncode} while starting")
        log = server.log()
        for _, stage in sorted((found.start(), name) for name in stages if (found := re.search(stages[name], log))):
            progress(f"{time.monotonic() - started:3.0f} s: {stage}")
            del stages[stage]
        with suppress(InputError):
            server.http.send("/health", seconds=10)
            return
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
