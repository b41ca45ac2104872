"""The plugin against plain decoding and the stock engine's best settings, on the priced clock. It is all simulated.

    python -m benchmarks.priced --engine E --prompts FILE ... --drafter FULL --out runs.jsonl [--only PATTERN ...]

FULL is a drafter for SmolLM2 with its whole vocabulary. A priced run always gives the same figure, so an arm that is in
the output file is not run again, unless `--again` names it. It exits 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.priced_loads import LOADS, Load
from benchmarks.useless_drafter import write_useless_drafter
from dspark_plugin.commands import EngineCommand, bench
from dspark_plugin.commands.load import Traffic
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.support.prompts import load_tokenizer, read_domains, tokens_of
from tests.families.data import EAGLE3, FAMILIES, dflash
from tests.support import with_config

_TINY = Path(__file__).parent.parent / "tests/data/reference-pairs/qwen3"
_HYBRID = FAMILIES / "qwen3_5_text"
Run = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    engine: str
    prompts: Sequence[tuple[str, Any]]
    full_drafter: str
    folder: Path

    def launch(self, load: Load) -> EngineCommand:
        drafters = {"full": self.full_drafter, "bundled": DRAFTER, "useless": self.folder / "useless"}
        drafters |= {"": "", "eagle3": EAGLE3, "dflash": self.folder / "dflash", "dflash2": self.folder / "dflash2"}
        return EngineCommand.find(
            self.engine,
            target=self._target(load),
            drafter=str(drafters.get(load.drafter, _TINY / load.drafter)),
            block_size={"dflash": 7, "eagle3": 5, "mtp": 3}.get(load.method),
            method=load.method,
            priced=load.machine,
        )

    def traffic(self, load: Load) -> Traffic:
        if load.is_tiny:
            target, prompts = str(_TINY / "target"), read_domains(_TINY / "expected/drafter-markov.jsonl")
        else:
            target, prompts = TARGET, [row for row in self.prompts if row[0] in load.domains]
        if load.method == "mtp":  # its last prompt is one to copy from
            prompts = read_domains(_HYBRID / "expected.jsonl")[:-1]
        return Traffic(partial(tokens_of, load_tokenizer(target)), prompts, load.new_tokens)

    def _target(self, load: Load) -> str:
        if load.method == "mtp":
            return str(self.folder / "mtp")
        return str(_TINY / "target") if load.is_tiny else TARGET


def _arms(launch: EngineCommand, load: Load, traffic: Traffic, folder: Path) -> Iterator[bench.Arm]:
    """Those that the load names, if the engine has them."""
    lengths = range(1, launch.block_size + 1)
    arms = [bench.Arm("plain", learns=False), *(bench.fixed(launch, length) for length in lengths)]
    arms += [arm for length in lengths for arm in bench.tuned(launch, length, samples=True)]
    arms += bench.lookups(launch, ("ngram", "suffix"), range(1, 16), repeats=load.users > 1)
    if launch.engine == "vllm":  # SGLang's needs a rehearsal first
        arms += bench.adaptive(launch, traffic, load.context, None, folder)
    elif "stock-adaptive" in load.rivals:
        arms.append(bench.Arm("stock-adaptive"))
    arms += bench.chains(launch)
    yield from (arm for arm in arms if arm.name in ("plain", *load.rivals))
    yield bench.plugin(launch, **load.options)


def _run(setting: Setting, load: Load, arm: bench.Arm) -> Run:
    launch, traffic = setting.launch(load), setting.traffic(load)
    unused: dict[str, Any] = {"kinds": (), "lengths": (), "added": (), "relaunch": False, "engine_arguments": ()}
    design = bench.Design(cells=[load.cell], repeats=1, requests=load.requests, **unused)
    results, folder = bench.Results(together=True), Path(tempfile.mkdtemp(dir=setting.folder))
    with closing(bench.Servers(launch, bench.room_for(launch, traffic, design.cells), folder)) as servers:
        if not (arm.arguments or arm.name == "plain"):
            rehearsal, _ = bench.rehearsed(servers, launch, traffic, design.cells, folder)
            arm = bench.adaptive(launch, traffic, load.context, rehearsal, folder)[0]
        bench.Match(servers, traffic, design, results).play([arm])
    run: Run = {"engine": launch.engine, "load": load.name, "arm": arm.name}
    if arm.name in results.failed:
        return run | {"failed": results.failed[arm.name]}
    [turn], drafts = results.turns[load.cell, arm.name], results.drafts[load.cell, arm.name]
    texts = hash(tuple(int(token) for each in sorted(turn.answers, key=_number) for token in each.text.split()))
    return run | {"tokens_per_s": turn.tokens / turn.seconds, "drafts": drafts, "texts": texts}


def _number(answer: Any) -> int:
    return answer.question.number


def _meets_targets(load: Load, runs: dict[str, Run]) -> bool:
    speeds = {arm: run["tokens_per_s"] for arm, run in runs.items() if "failed" not in run}
    own = speeds.pop("plugin")
    best = max(speeds, key=speeds.__getitem__)
    targets = {("plain", load.least_over_plain), (best, load.least_over_best)}
    misses = [f"under {least} of {arm}" for arm, least in sorted(targets) if own / speeds[arm] < least]
    misses += ["other text than plain"] * (not load.temperature and runs["plugin"]["texts"] != runs["plain"]["texts"])
    misses += [f"{arm} failed: {run['failed']}" for arm, run in runs.items() if "failed" in run]
    print(f"| {load.name} | {own / speeds['plain']:.3f} | {own / speeds[best]:.3f} | {best} |", *misses)
    return not misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="with each load's domains")
    parser.add_argument("--drafter", required=True, metavar="FULL")
    parser.add_argument("--out", type=Path, required=True, help="a file with a line of JSON for each run")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="of loads, such as 'h100 mixed *'")
    parser.add_argument("--again", nargs="+", default=[], metavar="ARM")
    parser.add_argument("--jobs", type=int, default=1, help="the runs at a time; each takes a core and up to 6 GB")
    args = parser.parse_args()
    loads = [load for load in LOADS if any(fnmatch(load.name, pattern) for pattern in args.only)]
    args.out.touch()
    runs = {
        (run["load"], run["arm"]): run
        for run in map(json.loads, args.out.read_text().splitlines())
        if run["engine"] == args.engine and run["arm"] not in args.again
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        prompts = [row for file in args.prompts for row in read_domains(file)]
        setting = Setting(args.engine, prompts, args.drafter, Path(folder))
        write_useless_drafter(setting.folder / "useless")
        with_config(_HYBRID / "target", setting.folder / "mtp", mtp_num_hidden_layers=1)
        for name, version in (("dflash", 1), ("dflash2", 2)):  # in a layout that the stock engine has too
            dflash(setting.folder / name, version, from_anchor=args.engine == "vllm")
        arms = [
            (each, arm)
            for each in loads
            for arm in _arms(setting.launch(each), each, setting.traffic(each), Path(folder))
        ]
        for run in pool.map(
            lambda pair: _run(setting, *pair), [(each, arm) for each, arm in arms if (each.name, arm.name) not in runs]
        ):
            runs[run["load"], run["arm"]] = run
            with args.out.open("a") as file:
                print(json.dumps(run), file=file)
    print("| Simulated | Over plain | Over the best other arm | Which is |")
    met = [
        _meets_targets(each, {arm.name: runs[each.name, arm.name] for own, arm in arms if own is each})
        for each in loads
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
