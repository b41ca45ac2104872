"""`dspark bench` on a list of loads, each with its own rivals. Servers stay up from one load to the next."""

import argparse
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from dspark_plugin.commands import EngineCommand, bench
from dspark_plugin.commands.load import Cell, Traffic
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import load_tokenizer, read_domains, tokens_of

NO_COPY = "plugin-no-copy"
_MOST_ERROR, _WITHIN = 0.1, 0.02
_SMALL_CACHE = {"vllm": "--kv-cache-memory-bytes=600M", "sglang": "--max-total-tokens=12000"}  # so that five fit
_SAMPLED = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.8, "rejection_sample_method": "block"}


@dataclass(frozen=True)
class Load:
    name: str
    users: int
    rivals: Sequence[str]
    """Five servers fill 23 GB, and the plugin and plain decoding are two. An engine leaves out those that it lacks."""
    domains: Sequence[str] = ("math", "code", "chat")
    temperature: float = 0
    context: int = 0
    drafter: str = "bundled"
    new_tokens: int = 64
    parts: Mapping[str, slice] = field(default_factory=dict)
    """Of a domain's prompts, so that a server which remembers its answers meets none twice."""
    least: Mapping[str, float] = field(default_factory=lambda: {"": 0.98})
    """The plugin's speed over each arm whose name starts so. The longest start counts."""

    @property
    def cell(self) -> Cell:
        return Cell(context=self.context, temperature=self.temperature, concurrency=self.users)

    def prompts(self, rows: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
        each = ([row for row in rows if row[0] == name][self.parts.get(name, slice(None))] for name in self.domains)
        return [row for own in each for row in own]


def _arms(launch: EngineCommand, load: Load) -> Iterator[bench.Arm]:
    plugin, size = bench.plugin(launch), launch.block_size
    arms = [bench.Arm(name, learns=False) for name in ("plain", bench.CONTROL)]
    arms += [bench.fixed(launch, length) for length in range(1, size + 1)]
    arms += bench.lookups(launch, ("ngram", "suffix"), range(1, 16), repeats=load.users > 1)
    if launch.engine == "vllm":  # SGLang samples its drafts by default
        arms.append(bench.Arm("stock-sampled", launch.speculation(size, **_SAMPLED), learns=False))
        no_copy = launch.speculation(size, speculator_options={"copy": False})
    else:
        no_copy = [*plugin.arguments, "--speculative-dspark-copy=false"]
    known = {arm.name: arm for arm in [*arms, replace(plugin, name=NO_COPY, arguments=no_copy)]}
    yield from [known[name] for name in ("plain", *load.rivals) if name in known][:4]
    yield plugin


def _measure(servers: bench.Servers, launch: EngineCommand, traffic: Traffic, load: Load, most: int) -> dict[str, Any]:
    unused: dict[str, Any] = {"kinds": (), "lengths": (), "added": (), "relaunch": False, "engine_arguments": ()}
    requests = 1 if load.context else max(len(load.domains), 3)
    design = bench.Design(cells=[load.cell], repeats=most, within=_WITHIN, requests=requests, **unused)
    results = bench.Results(together=True)
    bench.Match(servers, traffic, design, results).play(list(_arms(launch, load)))
    figures = bench.Figures(results, traffic, bench.Limits(None, None))
    turns = {arm: own for (_, arm), own in results.turns.items() if arm not in results.failed}
    over = {arm: bench.estimate(turns["plugin"], own) for arm, own in turns.items() if arm != "plugin"}
    own = next(row for row in figures.rows if row.arm == "plugin")
    domains = ", ".join(f"{name} {ratio:.2f}" for name, ratio in own.speed_up_by_domain.items())
    print(f"{load.name}, {load.users} users: the plugin estimates {own.estimated_speed_up or 0:.2f}; {domains}")
    met = not results.failed and abs((own.estimated_speed_up or 0) - own.speed_up.value) <= _MOST_ERROR
    if own.speed_up.low and own.speed_up.high and not own.speed_up.low <= 1 <= own.speed_up.high:
        met &= ((own.estimated_speed_up or 0) > 1) == (own.speed_up.value > 1)
    for arm, ratio in over.items():
        least = load.least[max(filter(arm.startswith, load.least), key=len)]
        print(f"  over {arm}: {ratio:.3f}{f', under {least}' * (ratio.value < least)}", flush=True)
        met &= ratio.value >= least
    rows, over_each = list(map(asdict, figures.rows)), {arm: asdict(ratio) for arm, ratio in over.items()}
    return {"load": load.name, "met": met, "over": over_each, "failed": results.failed, "rows": rows}


def main(all_loads: Sequence[Load], description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--engine", choices=["vllm", "sglang"])
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="with each load's domains")
    for name in ("useless", "weak"):
        parser.add_argument(f"--{name}", metavar="DRAFTER", help="without it, its loads are left out")
    parser.add_argument("--only", nargs="+", metavar="NAME:USERS", help="such as chat:16")
    parser.add_argument("--repeats", type=int, default=8, help="at most")
    parser.add_argument("--out", type=Path, help="a file to add a line of JSON to, for each load")
    args = parser.parse_args()
    drafters = {"bundled": str(DRAFTER), "useless": args.useless, "weak": args.weak}
    loads = [load for load in all_loads if drafters[load.drafter]]
    loads = [load for load in loads if not args.only or f"{load.name}:{load.users}" in args.only]
    launch = EngineCommand.find(args.engine, target=TARGET, drafter=drafters["bundled"])
    encode, met = partial(tokens_of, load_tokenizer(TARGET)), True
    prompts = [row for file in args.prompts for row in read_domains(file)]
    traffics = [Traffic(encode, load.prompts(prompts), load.new_tokens) for load in loads]
    common = bench.room_for(launch, max(traffics, key=lambda each: each.longest(0)), [load.cell for load in loads])
    common += [_SMALL_CACHE[launch.engine]] * (launch.device == "CPU")
    with tempfile.TemporaryDirectory() as folder, closing(bench.Servers(launch, common, Path(folder))) as servers:
        for load, traffic in zip(loads, traffics, strict=True):
            found = _measure(servers, replace(launch, drafter=drafters[load.drafter]), traffic, load, args.repeats)
            met &= found["met"]
            if args.out:
                with args.out.open("a") as file:
                    print(json.dumps({"engine": launch.engine, "device": launch.device, **found}), file=file)
    return int(not met)
