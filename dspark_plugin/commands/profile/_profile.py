"""`dspark profile`: put a real server under each load, and take what it learns."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dspark_plugin.commands._launch import EngineCommand, server_info
from dspark_plugin.commands.load import Cell, Traffic, take_steps
from dspark_plugin.commands.plan import PAPER_BLOCK_SIZE
from dspark_plugin.runtime.serving import PAUSE_SECONDS, STEPS_WORTH_SAVING, profiles_folder
from dspark_plugin.scheduler.cost import Profile, additive_table, load_profile, token_table
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Prompt
from dspark_plugin.support.servers import EngineServer

_NEW_TOKENS = 96
_SAVE_SECONDS = 120
_TABLE_REQUESTS = 512


def measure(
    launch: EngineCommand,
    *,
    concurrencies: Sequence[int],
    context: int,
    steps: int,
    prompts: Sequence[tuple[str, Prompt]],
    engine_arguments: Sequence[str],
    progress: Callable[[str], None],
) -> tuple[Profile, Path]:
    """The profile, and where the next server with the same set-up will find it."""
    steps, traffic = max(steps, STEPS_WORTH_SAVING), Traffic(launch.target, prompts, _NEW_TOKENS, ignore_eos=True)
    with launch.serve(max_requests=None, more=engine_arguments, progress=progress) as (server, startup_line):
        if not (path := learning_path(server)):
            raise InputError(f"this server learns no costs, so there is nothing to profile. It says: {startup_line}")
        # The lengthened prompts go first, so that real text has the last word on the calibration.
        long = min(context, server.model["max_model_len"] - 2 * _NEW_TOKENS)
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


def in_format(profile: Profile, format: str, *, context: int, block_size: int | None) -> dict[str, Any]:
    if format == "dspark":
        return profile.content()
    if profile.modelled:
        raise InputError("this profile is a model, and SGLang's tables could not say so. Measure one with --target")
    table = additive_table if format == "sglang-additive" else token_table
    block_size = block_size or profile.block_size or PAPER_BLOCK_SIZE
    return table(profile.cost, context_per_request=context, max_requests=_TABLE_REQUESTS, block_size=block_size)
