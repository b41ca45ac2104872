"""The loads on which speculation is most likely to lose: chat, many users, poor drafters, sampling, long prompts.

It is `dspark bench` with servers that stay up from one load to the next. It prints a table, and exits 1 if the plugin
is under 0.98 of plain decoding or of the best stock setting, or if its own estimate is off by more than 0.1.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dspark_plugin.commands import EngineCommand, bench
from dspark_plugin.commands.load import Cell, Traffic
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import load_tokenizer, read_domains, tokens_of

_LEAST_RATIO, _MOST_ERROR, _WITHIN = 0.98, 0.1, 0.02
_NEW_TOKENS = 64
_SMALL_CACHE = {"vllm": "--kv-cache-memory-bytes=600M", "sglang": "--max-total-tokens=12000"}  # so that five fit
_SAMPLED = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.8, "rejection_sample_method": "block"}


@dataclass(frozen=True)
class Load:
    name: str
    users: int
    rivals: Sequence[str]
    """No more than two, since five servers fill 23 GB."""
    domains: Sequence[str] = ("math", "code", "chat")
    temperature: float = 0
    context: int = 0
    drafter: str = "bundled"

    @property
    def cell(self) -> Cell:
        return Cell(context=self.context, temperature=self.temperature, concurrency=self.users)


LOADS = (
    Load("mixed", 1, ["stock", "stock-3"]),
    Load("sampled", 1, ["stock", "stock-3"], temperature=0.7),
    Load("sampled-maths-code", 1, ["stock", "stock-sampled"], ["math", "code"], temperature=0.7),
    Load("mixed", 8, ["stock", "stock-2"]),
    Load("mixed", 16, ["stock", "stock-2"]),
    Load("sampled", 8, ["stock-2"], temperature=0.7),
    Load("chat", 1, ["stock-2"], ["chat"]),
    Load("chat", 16, ["stock-2"], ["chat"]),
    Load("long", 1, ["stock-2"], context=4000),
    Load("useless", 1, [], drafter="useless"),
    Load("useless", 8, [], drafter="useless"),
    Load("weak", 8, ["stock-2"], drafter="weak"),
)


def _arms(launch: EngineCommand, load: Load) -> Iterator[bench.Arm]:
    yield from (bench.Arm(name, learns=False) for name in ("plain", bench.CONTROL))
    for name in load.rivals:
        if name != "stock-sampled":
            yield bench.fixed(launch, int(name.partition("-")[2] or launch.block_size))
        elif launch.engine == "vllm":  # SGLang samples its drafts by default
            yield bench.Arm(name, launch.speculation(launch.block_size, **_SAMPLED), learns=False)
    yield bench.plugin(launch)


def _measure(servers: bench.Servers, launch: EngineCommand, traffic: Traffic, load: Load, most: int) -> dict[str, Any]:
    unused: dict[str, Any] = {"kinds": (), "lengths": (), "added": (), "relaunch": False, "engine_arguments": ()}
    design = bench.Design(cells=[load.cell], repeats=most, within=_WITHIN, requests=1 if load.context else 3, **unused)
    results = bench.Results(together=True)
    bench.Match(servers, traffic, design, results).play(list(_arms(launch, load)))
    figures = bench.Figures(results, traffic, bench.Limits(None, None))
    rows, [verdict] = {row.arm: row for row in figures.rows}, figures.verdicts
    own, control = rows["plugin"], rows[bench.CONTROL].speed_up
    print(
        f"| {load.name} | {load.users} | {control:.3f} | {own.speed_up:.3f} | {own.estimated_speed_up or 0:.2f} "
        f"| {verdict.over_best_other:.3f}, {verdict.best_other} | {own.speed_up_by_domain.get('chat', 0):.2f} |",
        flush=True,
    )
    honest = abs((own.estimated_speed_up or 0) - own.speed_up.value) <= _MOST_ERROR
    met = honest and verdict.over_best_other.value >= _LEAST_RATIO
    return {"load": load.name, "met": met, "plugin": asdict(verdict), "rows": list(map(asdict, figures.rows))}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"])
    parser.add_argument("--prompts", type=Path, help="with the domains math, code and chat; by default the demo's")
    for name in ("useless", "weak"):
        parser.add_argument(f"--{name}", metavar="DRAFTER", help="without it, its loads are left out")
    parser.add_argument("--only", nargs="+", metavar="NAME:USERS", help="such as chat:16")
    parser.add_argument("--repeats", type=int, default=8, help="at most")
    parser.add_argument("--out", type=Path, help="a file to add a line of JSON to, for each load")
    args = parser.parse_args()
    drafters = {"bundled": str(DRAFTER), "useless": args.useless, "weak": args.weak}
    loads = [load for load in LOADS if drafters[load.drafter]]
    loads = [load for load in loads if not args.only or f"{load.name}:{load.users}" in args.only]
    launch = EngineCommand.find(args.engine, target=TARGET, drafter=drafters["bundled"])
    encode, prompts, met = partial(tokens_of, load_tokenizer(TARGET)), read_domains(args.prompts), True
    common = bench.room_for(launch, Traffic(encode, prompts, _NEW_TOKENS), [load.cell for load in loads])
    common += [_SMALL_CACHE[launch.engine]] * (launch.device == "CPU")
    print("| Load | Users | Control | Over plain | Estimated | Over the best other arm | Chat alone |")
    with tempfile.TemporaryDirectory() as folder, closing(bench.Servers(launch, common, Path(folder))) as servers:
        for load in loads:
            traffic = Traffic(encode, [row for row in prompts if row[0] in load.domains], _NEW_TOKENS)
            found = _measure(servers, replace(launch, drafter=drafters[load.drafter]), traffic, load, args.repeats)
            met &= found["met"]
            if args.out:
                with args.out.open("a") as file:
                    print(json.dumps({"engine": launch.engine, "device": launch.device, **found}), file=file)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
