"""The arms' servers. Only one runs at a time: the others are frozen, or where there is no room for them, ended."""

import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from dspark_plugin.bench._arms import Arm
from dspark_plugin.tools._launch import Launch
from dspark_plugin.tools._server import Server, engine_server


class Servers:
    def __init__(self, launch: Launch, common: Sequence[str], folder: Path, progress: Callable[[str], None]) -> None:
        """`common` holds the engine's flags for every arm."""
        self.together = False
        self._launch, self._common, self._folder, self._progress = launch, common, folder, progress
        self._started: dict[tuple[str, int | None], tuple[Server, ExitStack]] = {}

    def only(self, arm: Arm) -> Server:
        key = arm.name, arm.context
        if not self.together and key not in self._started:
            self.close()
        for other, (server, _) in self._started.items():
            _signal(server, signal.SIGCONT if other == key else signal.SIGSTOP)
        if key not in self._started:
            self._started[key] = self._start(arm)
        return self._started[key][0]

    def close(self) -> None:
        with ExitStack() as all_of_them:
            for _, stack in self._started.values():
                all_of_them.push(stack)
            self._started = {}

    def _start(self, arm: Arm) -> tuple[Server, ExitStack]:
        self._progress(f"Starting {arm.name}")
        env, stack = self._launch.environment(), ExitStack()
        # Each start finds no learned profile, but the models and compiled kernels that are cached.
        cache = Path(env.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        env = {"HF_HOME": str(cache / "huggingface"), "VLLM_CACHE_ROOT": str(cache / "vllm")} | env
        env |= {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=self._folder), "DSPARK_PLUGIN": "off", **arm.env}
        server = stack.enter_context(engine_server(self._launch.engine, [*self._common, *arm.arguments], env=env))
        stack.callback(_signal, server, signal.SIGCONT)
        return server, stack


def _signal(server: Server, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(server.pid, number)
