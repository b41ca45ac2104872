"""What a steady decode step asks of the device and of the host, in the stock engine and under the plugin.

    python -m benchmarks.step_counts --engine E [--counts-only] [--details] [--json]

Run it in that engine's environment. It serves the tests' tiny pair on the CPU back end, under graphs, with the plugin's
default options. The plugin's clock shows a GPU's prices, so that it takes the steps which it would take there. The
counts are measured. The host's time is this CPU's, with replayed graphs left out. It exits 1 if a target is missed.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.steady_steps import TREE_SCENES

MOST_ADDED_OUTSIDE_GRAPHS, MOST_ADDED_KERNELS, MOST_PYTHON_CALLS, MOST_HOST_TIME = 12, 40, 205, 1.25
MOST_ADDED_BY_TREES = 20
"""Launches outside graphs, beyond those of the stock engine's chain."""
_COUNTED = "outside_graphs", "inside_graphs", "copies", "collectives", "python_calls"
Step = dict[str, Any]
Figures = dict[str, float]


def recorded_steps(engine: str, *, plugin: bool, timed: bool) -> dict[str, list[Step]]:
    """By scene. Each engine needs a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"DSPARK_CPU": "graphs", "DSPARK_PLUGIN": str(int(plugin)), "XDG_CACHE_HOME": folder}
        env |= {"PYTHONHASHSEED": "0"}
        command = [sys.executable, "-m", "benchmarks.steady_steps", engine, f"{folder}/steps", *["--timed"] * timed]
        done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            raise SystemExit(f"{done.stdout.decode(errors='replace')[-6000:]}\nIt exited with {done.returncode}.")
        by_scene = defaultdict(list)
        for step in map(json.loads, Path(folder, "steps").read_text().splitlines()):
            by_scene[step["scene"]].append(step)
    return by_scene


def figures(steps: list[Step]) -> Figures:
    """Means, so that work which is done only every few steps has its share. Only steps that draft have launches."""
    counted, timed = ([step for step in steps if step["counted"] is each] for each in (True, False))
    found = {name: statistics.fmean(sum(step[name].values()) for step in _for(name, counted)) for name in _COUNTED}
    return found | ({"host_ms": 1000 * statistics.fmean(step["host_seconds"] for step in timed)} if timed else {})


def _for(count: str, steps: list[Step]) -> list[Step]:
    return steps if count == "python_calls" else [step for step in steps if step["replays"] > 1]


def missed_targets(stock: Figures, plugin: Figures, *, of_trees: bool) -> list[str]:
    """The few Python calls that are counted in the stock engine are the hooks of the CPU back end."""
    outside = plugin["outside_graphs"] - stock["outside_graphs"]
    if of_trees:
        return ["launches outside graphs"] * (outside > MOST_ADDED_BY_TREES)
    met = {
        "launches outside graphs": outside <= MOST_ADDED_OUTSIDE_GRAPHS,
        "kernels": outside + plugin["inside_graphs"] - stock["inside_graphs"] <= MOST_ADDED_KERNELS,
        "Python calls": plugin["python_calls"] - stock["python_calls"] <= MOST_PYTHON_CALLS,
        "host time": plugin.get("host_ms", 0) <= MOST_HOST_TIME * stock.get("host_ms", 0),
    }
    return [target for target, is_met in met.items() if not is_met]


def print_differences(stock: list[Step], plugin: list[Step]) -> None:
    for name in _COUNTED:
        added: Counter[str] = Counter()
        for sign, steps in ((-1, stock), (1, plugin)):
            counted = _for(name, [step for step in steps if step["counted"]])
            for step in counted:
                added.update({where: sign * count / len(counted) for where, count in step[name].items()})
        for where, count in added.most_common():
            if abs(count) >= 0.25:
                print(f"    {name:15}{count:+7.1f}  {where}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--counts-only", action="store_true", help="do not time the host")
    parser.add_argument("--details", action="store_true", help="name the functions behind each difference")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    record = functools.partial(recorded_steps, args.engine, timed=not args.counts_only)
    steps = {"stock": record(plugin=False), "plugin": record(plugin=True)}
    report: dict[str, dict[str, Any]] = defaultdict(dict)
    for scene, arm in product(steps["stock"], steps):
        report[scene][arm] = figures(steps[arm][scene])
    missed = {scene: missed_targets(**arms, of_trees=scene in TREE_SCENES) for scene, arms in report.items()}
    if args.json:
        print(json.dumps({scene: arms | {"missed": missed[scene]} for scene, arms in report.items()}))
        return int(any(missed.values()))
    print("| Stock / plugin | Outside graphs | Inside graphs | Copies | Collectives | Python calls | Host, ms |")
    for scene, arms in report.items():
        cells = (f"{stock:.3g} / {arms['plugin'][name]:.3g}" for name, stock in arms["stock"].items())
        print(f"| {scene} | {' | '.join(cells)} |", *(f"Missed: {target}." for target in missed[scene]))
        if args.details:
            print_differences(steps["stock"][scene], steps["plugin"][scene])
    return int(any(missed.values()))


if __name__ == "__main__":
    sys.exit(main())
