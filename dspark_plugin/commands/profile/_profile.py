"""`dspark profile`: put a real server under each load, and take what it learns."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from dspark_plugin.commands._launch import EngineCommand, server_info
from dspark_plugin.commands.audit import Client
from dspark_plugin.commands.load import Cell, Traffic, take_steps
from dspark_plugin.runtime.serving import PAUSE_SECONDS, STEPS_WORTH_SAVING, profiles_folder
from dspark_plugin.scheduler.cost import Profile, load_profile
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Prompt
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers import EngineServer

_NEW_TOKENS = 96
_SAVE_SECONDS = 120


def measure(
    launch: EngineCommand,
    *,
    concurrencies: Sequence[int],
    context: int,
    steps: int,
    prompts: Sequence[tuple[str, Prompt]],
    engine_arguments: Sequence[str],
) -> tuple[Profile, Path]:
    """The profile, and where the next server with the same set-up will find it."""
    steps = max(steps, STEPS_WORTH_SAVING)
    with launch.serve(more=engine_arguments) as (server, startup_line):
        if not (path := learning_path(server)):
            raise InputError(f"this server learns no costs, so there is nothing to profile. It says: {startup_line}")
        client = Client.connect(server.url)
        traffic = Traffic(lambda prompt, _: client.encode(prompt), prompts, _NEW_TOKENS, ignore_eos=True)
        # The lengthened prompts go first, so that real text has the last word on the calibration.
        long = min(context, client.max_length - 2 * _NEW_TOKENS)
        loads = [(long, concurrencies[len(concurrencies) // 2])] * (long > 0) + [(0, users) for users in concurrencies]
        for cell in (Cell(context=length, temperature=0, concurrency=users) for length, users in loads):
            progress(f"Timing {steps} steps at {cell}")
            take_steps(server, traffic, cell, steps)
        return saved_profile(server, traffic, path), path


def learning_path(server: EngineServer, cache_home: Path | None = None) -> Path | None:
    return profiles_folder(cache_home) / name if (name := server_info(server).get("profile")) else None


def saved_profile(server: EngineServer, traffic: Traffic, path: Path) -> Profile:
    """With all that has been learned. A server saves when its steps pause, so it is given a few more."""
    ended = time.time()
    take_steps(server, traffic, Cell(context=0, temperature=0, concurrency=1), 1)
    with server.awake():
        while not (os.path.exists(path) and path.stat().st_mtime > ended):
            if time.time() > ended + _SAVE_SECONDS:
                raise server.failure(f"the server did not save {path}")
            time.sleep(PAUSE_SECONDS / 4)
    return load_profile(path)
