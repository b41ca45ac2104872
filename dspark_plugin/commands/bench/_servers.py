"""The arms' servers. Only one runs at a time: the others are paused, or where there is no room for them, ended."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from dspark_plugin.commands._launch import EngineCommand
from dspark_plugin.commands.bench._arms import Arm
from dspark_plugin.commands.bench._pausing import PausableServer, with_paused_clock
from dspark_plugin.commands.load import priced_server
from dspark_plugin.support import EngineError
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers import EngineServer, engine_server

_STARTS_AT_ONCE = 2


def _key(arm: Arm) -> tuple[str, ...]:
    return arm.name, str(arm.context), *arm.arguments


class Servers:
    def __init__(self, launch: EngineCommand, common: Sequence[str], folder: Path) -> None:
        """`common` holds the engine's flags for every arm."""
        self._launch, self._common, self._folder = launch, common, folder
        self._started: dict[tuple[str, ...], tuple[EngineServer, ExitStack]] = {}

    def only(self, arms: Sequence[Arm]) -> dict[str, EngineServer | EngineError]:
        """These arms' servers, paused, by name. Any others are ended."""
        wanted = set(map(_key, arms))
        for key in self._started.keys() - wanted:
            self._started.pop(key)[1].close()
        with ThreadPoolExecutor(_STARTS_AT_ONCE) as pool:
            return dict(zip((arm.name for arm in arms), pool.map(self._server, arms), strict=True))

    def close(self) -> None:
        with ExitStack() as all_of_them:
            for _, stack in self._started.values():
                all_of_them.push(stack)
            self._started = {}

    def _server(self, arm: Arm) -> EngineServer | EngineError:
        if (key := _key(arm)) not in self._started:
            try:
                self._started[key] = self._start(arm)
            except EngineError as error:
                return error
        return self._started[key][0]

    def _start(self, arm: Arm) -> tuple[EngineServer, ExitStack]:
        progress(f"Starting {arm.name}")
        env, home = self._launch.environment(), Path(tempfile.mkdtemp(dir=self._folder))
        # Each start finds no learned profile, but the models and compiled kernels that are cached.
        cache = Path(env.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        env = {"HF_HOME": str(cache / "huggingface"), "VLLM_CACHE_ROOT": str(cache / "vllm")} | env
        env |= {"XDG_CACHE_HOME": str(home), "DSPARK_PLUGIN": "off", **arm.env}
        engine, machine, arguments = self._launch.engine, self._launch.priced, [*self._common, *arm.arguments]
        with ExitStack() as stack:
            if machine:
                priced = stack.enter_context(priced_server(engine, machine, arguments, env=env))
                priced.cache_home = home
                return priced, stack.pop_all()
            started = stack.enter_context(engine_server(engine, arguments, env=with_paused_clock(env, home)))
            server = PausableServer(started, home)
            stack.callback(server.resume)
            server.pause()
            return server, stack.pop_all()
