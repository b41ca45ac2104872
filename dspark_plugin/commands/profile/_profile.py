"""`dspark profile`: put a real server under each load, and take what it learns."""

import json
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.scheduler.cost._profile import Profile, additive_table, load_profile, token_table
from dspark_plugin.commands.plan._workload import PAPER_BLOCK_SIZE
from dspark_plugin.runtime.serving._writers import PAUSE_SECONDS
from dspark_plugin.runtime.serving._start import STEPS_WORTH_SAVING
from dspark_plugin.commands.demo._demo import PROMPTS
from dspark_plugin.commands._launch import Launch
from dspark_plugin.support.prompts._reading import Prompt
from dspark_plugin.support.servers._process import Server

_NEW_TOKENS = 96
_SAVE_SECONDS = 30
_TABLE_REQUESTS = 512


def measure(
    launch: Launch,
    *,
    concurrencies: Sequence[int],
    context: int,
    steps: int,
    prompts: Sequence[Prompt] | None,
    engine_arguments: Sequence[str],
    progress: Callable[[str], None],
) -> tuple[Profile, Path]:
    """The profile, and where the next server with the same set-up will find it."""
    steps = max(steps, STEPS_WORTH_SAVING)
    with launch.serve(max_requests=None, more=engine_arguments, progress=progress) as (server, startup_line):
        if not (path := learning_path(startup_line)):
            raise InputError(f"this server learns no costs, so there is nothing to profile. It says: {startup_line}")
        model = json.loads(server.get("/v1/models"))["data"][0]
        # The made-up long prompt goes first, so that real text has the last word on the calibration.
        if (length := min(context, model["max_model_len"] - 2 * _NEW_TOKENS)) > 0:
            progress(f"Timing {steps} steps with {length} tokens of context")
            filler = random.Random(0).choices(range(100, 200), k=length)
            _load(server, model["id"], [filler], concurrencies[len(concurrencies) // 2], steps)
        for concurrency in concurrencies:
            progress(f"Timing {steps} steps at concurrency {concurrency}")
            _load(server, model["id"], prompts or [text for _, text in PROMPTS], concurrency, steps)
        return saved_profile(server, path, ended=time.time()), path


def learning_path(startup_line: str) -> Path | None:
    learning = re.search(r"learning into (.*?\.json)", startup_line)
    return Path(learning[1]) if learning else None


def saved_profile(server: Server, path: Path, *, ended: float) -> Profile:
    """With all that was learned until the time `ended`. A server saves when its steps pause."""
    while not (os.path.exists(path) and path.stat().st_mtime > ended):
        if time.time() > ended + _SAVE_SECONDS:
            raise server.failure(f"the server did not save {path}")
        time.sleep(PAUSE_SECONDS / 4)
    return load_profile(path)


def _load(server: Server, model: str, prompts: Sequence[Prompt], concurrency: int, steps: int) -> None:
    def ask(prompt: Prompt) -> None:
        body = {"model": model, "temperature": 0, "max_tokens": _NEW_TOKENS, "ignore_eos": True}
        if isinstance(prompt[0], int):
            server.post("/v1/completions", body | {"prompt": prompt})
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            server.post("/v1/chat/completions", body | {"messages": messages})

    sent, wanted = 0, server.counters()["dspark_rounds_total"] + steps * concurrency
    with ThreadPoolExecutor(concurrency) as pool:
        while server.counters()["dspark_rounds_total"] < wanted:
            list(pool.map(ask, [prompts[(sent + i) % len(prompts)] for i in range(concurrency)]))
            sent += concurrency


def in_format(profile: Profile, format: str, *, context: int, block_size: int | None) -> dict[str, Any]:
    if format == "dspark":
        return profile.content()
    if profile.modelled:
        raise InputError("this profile is a model, and SGLang's tables could not say so. Measure one with --target")
    table = additive_table if format == "sglang-additive" else token_table
    block_size = block_size or profile.block_size or PAPER_BLOCK_SIZE
    return table(profile.cost, context_per_request=context, max_requests=_TABLE_REQUESTS, block_size=block_size)
