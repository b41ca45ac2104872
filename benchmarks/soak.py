"""Mixed load with cancellations on a real server: no request may be lost, and memory must stay flat.

    python -m benchmarks.soak --engine E [--target T --drafter D --prompts FILE] [--minutes 10]

Run it in that engine's environment. The plugin's memory is what Python and NumPy hold from its code, by tracemalloc.
A tensor shows there by its handle. The server's as a whole also grows as its KV cache and allocators fill.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from dspark_plugin.commands import EngineCommand
from dspark_plugin.commands.audit import Client
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import PROMPTS, Prompt, read_prompts
from dspark_plugin.support.servers import EngineServer

_USERS, _SECONDS_PER_LOAD = 12, 20
_MOST_GROWTH_KIB = 128
_SCHEMA = {"type": "object", "properties": {"age": {"enum": [3, 41]}}, "required": ["age"]}
KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.9},
    "several": {"temperature": 1, "n": 2},
    "stopped": {"temperature": 0, "stop": ["e", "4"]},
    "schema": {
        "max_tokens": 12,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    },
    "cancelled": {"max_tokens": 128, "ignore_eos": True},
}


def stream(server: EngineServer, body: dict[str, Any], *, cancel_after: int | None) -> bool:
    """Whether every choice ended, or the request got as far as its cancellation."""
    ended, url = 0, f"{server.url}/v1/completions"
    with httpx.stream("POST", url, json=body | {"stream": True}, timeout=300, trust_env=False) as response:
        for number, line in enumerate(line for line in response.iter_lines() if line.startswith("data: {")):
            if number == cancel_after:
                return True
            ended += sum(choice["finish_reason"] in ("stop", "length") for choice in json.loads(line[6:])["choices"])
    return ended == body.get("n", 1)


def user(number: int, server: EngineServer, model: str, prompts: list[list[int]], until: float) -> Counter[str]:
    """The number of users at work changes every so often, from one to all."""
    rng, tally = random.Random(number), Counter[str]()
    while (now := time.monotonic()) < until:
        if number >= random.Random(now // _SECONDS_PER_LOAD).choice([1, _USERS // 3, _USERS]):
            time.sleep(0.5)
            continue
        kind = rng.choice(list(KINDS))
        body = {"model": model, "prompt": rng.choice(prompts), "max_tokens": rng.randint(1, 96), **KINDS[kind]}
        try:
            whole = stream(server, body, cancel_after=rng.randrange(6) if kind == "cancelled" else None)
        except (httpx.HTTPError, KeyError):
            whole = False
        tally[kind if whole else "LOST"] += 1
    return tally


def memory_mib(server: EngineServer) -> float:
    """Private memory alone: pages of libraries come and go with the machine's other work."""
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    return sum(process.memory_info().rss - process.memory_info().shared for process in family) / 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=str(DRAFTER))
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("engine_arguments", nargs="*", metavar="-- ENGINE FLAGS")
    args = parser.parse_args()
    texts = read_prompts(args.prompts) if args.prompts else [text for _, text in PROMPTS]
    launch = EngineCommand.find(args.engine, target=args.target, drafter=args.drafter)
    with tempfile.TemporaryDirectory() as folder:
        from huggingface_hub.constants import HF_HOME

        path = [str(Path(__file__).with_name("traced")), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(
            HF_HOME=HF_HOME, XDG_CACHE_HOME=folder, SOAK_READINGS=folder, PYTHONPATH=os.pathsep.join(path)
        )
        serving = launch.serve(max_requests=_USERS, max_length=512, more=args.engine_arguments)
        with serving as (server, _):
            return _soak(server, texts, args.minutes, Path(folder))


def _soak(server: EngineServer, texts: Sequence[Prompt], minutes: float, readings: Path) -> int:
    client, until, whole = Client.connect(server.url), time.monotonic() + 60 * minutes, []
    prompts = [client.encode(text) for text in texts[:64]]
    with ThreadPoolExecutor(_USERS) as pool:
        users = [pool.submit(user, number, server, client.model, prompts, until) for number in range(_USERS)]
        for tenth in range(10):
            (readings / str(tenth)).mkdir()
            time.sleep(6 * minutes)
            whole.append(memory_mib(server))
    tally, count = sum((each.result() for each in users), Counter[str]()), server.counters()
    ours = [sum(int(file.read_text()) for file in (readings / str(tenth)).iterdir()) / 1024 for tenth in range(1, 10)]
    growth = statistics.median(ours[-3:]) - statistics.median(ours[2:5])
    print(f"Requests: {dict(tally)}; {tally['LOST']} of {tally.total()} lost")
    print({name: count[f"dspark_{name}_total"] for name in ("steps", "rounds", "plain_rounds", "controller_errors")})
    print("The server's MiB, after each tenth of the run:", *(f"{size:.0f}" for size in whole))
    print("The plugin's KiB:", *(f"{size:.0f}" for size in ours), f"({growth:+.0f} from the middle to the end)")
    if count["dspark_controller_errors_total"]:
        print(*re.findall(r"(?:controller failed|monitoring failed|short of memory)(?:.*\n){1,30}", server.log()))
    drafted = count["dspark_verified_tokens_total"]  # or nothing of the plugin was tested
    flat = min(ours) > 0 and growth < _MOST_GROWTH_KIB
    return int(bool(tally["LOST"] or count["dspark_controller_errors_total"] or not (flat and drafted)))


if __name__ == "__main__":
    sys.exit(main())
