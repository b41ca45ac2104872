"""Mixed load with cancellations on a real server: no request may be lost, and memory must stay flat.

    python -m benchmarks.soak --engine E [--target T --drafter D --prompts FILE] [--minutes 10]

Run it in that engine's environment. The plugin's memory is what Python and NumPy hold from its code, by tracemalloc.
A tensor shows there by its handle. The server's as a whole also grows as its KV cache and allocators fill, and with
tracemalloc's own tables. So stock DSpark then serves the same load as a control, read after as many requests.
"""

import argparse
import os
import random
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from dspark_plugin.commands import EngineCommand
from dspark_plugin.commands.audit import Client
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import PROMPTS, Prompt, read_prompts
from dspark_plugin.support.servers import EngineServer, engine_server
from tests.streaming import stream

_USERS, _REQUESTS_PER_LOAD = 12, 50
_MOST_GROWTH_KIB = 128
# On a CPU, oneDNN and torch keep a kernel for each shape of a product, up to 1,024 of them. Trimmed steps have many
# shapes, so those caches fill by hundreds of MiB over thousands of steps, which would hide a leak.
_SMALL_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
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


@contextmanager
def mixed_load(server: EngineServer, texts: Sequence[Prompt]) -> Iterator[list[str]]:
    """The kind of each request that has ended so far. The users at work change every so many, from one to all."""
    client, served, over = Client.connect(server.url), list[str](), threading.Event()
    prompts = [client.encode(text) for text in texts[:64]]

    def user(number: int) -> None:
        rng = random.Random(number)
        while not over.is_set():
            if number >= random.Random(len(served) // _REQUESTS_PER_LOAD).choice([1, _USERS // 3, _USERS]):
                time.sleep(0.5)
                continue
            kind = rng.choice(list(KINDS))
            body = {"model": client.model, "prompt": rng.choice(prompts), "max_tokens": rng.randint(1, 96)}
            cancel_after = rng.randrange(6) if kind == "cancelled" else None
            try:
                whole = stream(server, body | KINDS[kind], cancel_after=cancel_after)
            except (httpx.HTTPError, KeyError):
                whole = False
            served.append(kind if whole else "LOST")

    with ThreadPoolExecutor(_USERS) as pool:
        users = [pool.submit(user, number) for number in range(_USERS)]
        try:
            yield served
        finally:
            over.set()
    for each in users:
        each.result()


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
    with _traced_server(launch, args.engine_arguments, plugin="on") as (server, readings):
        with mixed_load(server, texts) as served:
            tenths = [_read(server, served, readings / str(tenth), seconds=6 * args.minutes) for tenth in range(10)]
        passed = _report(server, Counter(served), readings)
    _print_memory("With the plugin", tenths)
    with _traced_server(launch, args.engine_arguments, plugin="off") as (server, readings):
        with mixed_load(server, texts) as served:
            control = [
                _read(server, served, readings / str(tenth), requests=reading.requests)
                for tenth, reading in enumerate(tenths)
            ]
        print(f"Stock DSpark lost {served.count('LOST')} of {len(served)} requests")
    _print_memory("Stock DSpark", control)
    return int(not passed)


@contextmanager
def _traced_server(launch: EngineCommand, flags: Sequence[str], *, plugin: str) -> Iterator[tuple[EngineServer, Path]]:
    """The server, and the folder in which its processes note their memory."""
    from huggingface_hub.constants import HF_HOME

    path = [str(Path(__file__).with_name("traced")), *filter(None, [os.environ.get("PYTHONPATH")])]
    arguments = [*launch.serving(max_requests=_USERS, max_length=512), *launch.speculation(launch.block_size), *flags]
    with tempfile.TemporaryDirectory() as folder:
        env = _SMALL_KERNEL_CACHES | launch.environment()
        env |= {"DSPARK_PLUGIN": plugin, "PYTHONPATH": os.pathsep.join(path)}
        env |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": folder, "SOAK_READINGS": folder}
        with engine_server(launch.engine, arguments, env=env) as server:
            yield server, Path(folder)


@dataclass(frozen=True)
class _Reading:
    requests: int
    server_mib: float


def _read(server: EngineServer, served: list[str], notes: Path, *, seconds: float = 0, requests: int = 0) -> _Reading:
    """Ask for the processes' notes, and read the whole server once so many seconds and requests have passed."""
    notes.mkdir()
    time.sleep(seconds)
    while len(served) < requests:
        time.sleep(0.1)
    return _Reading(len(served), memory_mib(server))


def _print_memory(name: str, tenths: Sequence[_Reading]) -> None:
    growth = tenths[-1].server_mib - tenths[0].server_mib
    sizes = (f"{reading.requests}: {reading.server_mib:.0f}" for reading in tenths)
    print(f"{name}, the server's MiB by requests served: {', '.join(sizes)} ({growth:+.0f})", flush=True)


def _report(server: EngineServer, tally: Counter[str], readings: Path) -> bool:
    """Whether the plugin passed."""
    count = server.counters()
    ours = [sum(int(file.read_text()) for file in (readings / str(tenth)).iterdir()) / 1024 for tenth in range(1, 10)]
    growth = statistics.median(ours[-3:]) - statistics.median(ours[2:5])
    print(f"Requests: {dict(tally)}; {tally['LOST']} of {tally.total()} lost")
    print({name: count[f"dspark_{name}_total"] for name in ("steps", "rounds", "plain_rounds", "controller_errors")})
    print("The plugin's KiB:", *(f"{size:.0f}" for size in ours), f"({growth:+.0f} from the middle to the end)")
    if count["dspark_controller_errors_total"]:
        print(*re.findall(r"(?:controller failed|monitoring failed|short of memory)(?:.*\n){1,30}", server.log()))
    drafted = count["dspark_verified_tokens_total"]  # or nothing of the plugin was tested
    flat = min(ours) > 0 and growth < _MOST_GROWTH_KIB
    return bool(flat and drafted) and not (tally["LOST"] or count["dspark_controller_errors_total"])


if __name__ == "__main__":
    sys.exit(main())
