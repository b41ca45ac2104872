"""The arms' servers. Only one runs at a time: the others are frozen, or where there is no room for them, ended."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from dspark_plugin.runtime._environment import FROZEN_SECONDS
from dspark_plugin.commands.bench._arms import Arm
from dspark_plugin.commands.bench._pausing import Player
from dspark_plugin.commands._launch import Launch
from dspark_plugin.support.servers._process import EngineError, engine_server

_STARTS_AT_ONCE = 2


class Servers:
    def __init__(self, launch: Launch, common: Sequence[str], folder: Path, progress: Callable[[str], None]) -> None:
        """`common` holds the engine's flags for every arm."""
        self._launch, self._common, self._folder, self._progress = launch, common, folder, progress
        self._started: dict[tuple[str, int | None], tuple[Player, ExitStack]] = {}

    def only(self, arms: Sequence[Arm]) -> dict[str, Player | EngineError]:
        """These arms' servers, frozen, by name. Any others are ended."""
        wanted = {(arm.name, arm.context): arm for arm in arms}
        for key in self._started.keys() - wanted.keys():
            self._started.pop(key)[1].close()
        with ThreadPoolExecutor(_STARTS_AT_ONCE) as pool:
            return dict(zip((arm.name for arm in arms), pool.map(self._player, arms), strict=True))

    def close(self) -> None:
        with ExitStack() as all_of_them:
            for _, stack in self._started.values():
                all_of_them.push(stack)
            self._started = {}

    def _player(self, arm: Arm) -> Player | EngineError:
        if (key := (arm.name, arm.context)) not in self._started:
            try:
                self._started[key] = self._start(arm)
            except EngineError as error:
                return error
        return self._started[key][0]

    def _start(self, arm: Arm) -> tuple[Player, ExitStack]:
        self._progress(f"Starting {arm.name}")
        env, home = self._launch.environment(), tempfile.mkdtemp(dir=self._folder)
        np.zeros(1).tofile(frozen_seconds := Path(home, "frozen"))
        # Each start finds no learned profile, but the models and compiled kernels that are cached.
        cache = Path(env.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        env = {"HF_HOME": str(cache / "huggingface"), "VLLM_CACHE_ROOT": str(cache / "vllm")} | env
        env |= {"XDG_CACHE_HOME": home, FROZEN_SECONDS: str(frozen_seconds), "DSPARK_PLUGIN": "off", **arm.env}
        with ExitStack() as stack:
            server = stack.enter_context(engine_server(self._launch.engine, [*self._common, *arm.arguments], env=env))
            player = Player(server, frozen_seconds)
            stack.callback(player.thaw)
            player.freeze()
            return player, stack.pop_all()
