"""Simulated: `auto` against the oracle, plain decoding, each fixed length and a stock engine's planner.

    python -m benchmarks.replay [--engine E] [TABLE ...]

Run it in that engine's environment. It replays every profile in sps_profiles/, and the tables named.
Exits 1 if `auto` falls under 0.98 of any of the first three.
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.stock_planners import Planner, default_and_tuned
from dspark_plugin.scheduler.cost._profile import load_profile
from dspark_plugin.commands.plan import _simulation
from dspark_plugin.commands.plan._simulation import Scene
from dspark_plugin.commands.plan._workload import synthetic
from dspark_plugin.scheduler import allocate, survival

TEXTS = {"easy": 5.5, "hard": 2.5, "poor": 1.3}  # accepted lengths, with blocks of 7
TARGET = 0.98
Case = tuple[Path, int, int, str]


def cases(paths: list[Path]) -> Iterator[Case]:
    for path in paths:
        cost = load_profile(path).cost
        contexts = (512, 8192, 131072) if load_profile(path).modelled else (512,)
        for concurrency, context, text in product((1, 4, 16, 64, 256), contexts, TEXTS):
            if concurrency <= cost.verify.at[-1]:
                yield path, concurrency, context, text


def stock(scene: Scene, planner: Planner, *, calibrated: bool) -> float:
    confidences = (scene.workload.chances if calibrated else expit(scene.workload.logits)).astype(np.float32)
    steps = []
    for rows in scene.batches():
        budget = planner(confidences[(rows - 2 * len(rows)) % len(confidences)])
        steps.append(scene.step(rows, allocate(survival(confidences[rows]), budget)))
    return _simulation.mean_step(steps).tokens_per_s


_workload = cache(synthetic)


def replay(engine: str | None, case: Case) -> dict[str, float]:
    """Each policy's throughput, over the oracle's."""
    logging.disable(logging.WARNING)
    path, concurrency, context, text = case
    cost, workload = load_profile(path).cost.with_assumed_draft(), _workload(TEXTS[text])
    scene = Scene(cost=cost, workload=workload, concurrency=concurrency, context=context)
    rates = {
        "auto": _simulation.auto(scene).tokens_per_s,
        "plain": _simulation.plain(scene).tokens_per_s,
        "best fixed": max(_simulation.fixed(scene, length).tokens_per_s for length in range(1, 8)),
        "whole blocks": _simulation.fixed(scene, 7).tokens_per_s,
    }
    if engine:
        default, tuned = default_and_tuned(engine, scene)
        rates["stock, default"] = stock(scene, default, calibrated=False)
        # Only SGLang takes a calibration, and it is given a perfect one.
        rates["stock, best"] = max(stock(scene, planner, calibrated=engine == "sglang") for planner in tuned)
    oracle = _simulation.oracle(scene).tokens_per_s
    return {policy: rate / oracle for policy, rate in rates.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"])
    parser.add_argument("tables", nargs="*", type=Path)
    args = parser.parse_args()
    every = list(cases([*args.tables, *sorted((Path(__file__).parent.parent / "sps_profiles").glob("*.json"))]))
    results, missed = [], 0
    with ProcessPoolExecutor() as pool:
        for (path, *scene), shares in zip(every, pool.map(partial(replay, args.engine), every), strict=True):
            fine = shares["auto"] >= TARGET * max(1, shares["plain"], shares["best fixed"])
            missed += not fine
            results.append(shares)
            figures = "  ".join(f"{policy} {share:.3f}" for policy, share in shares.items())
            print(path.stem, *scene, figures, "" if fine else "MISSED", flush=True)
    print(f"\nShare of the oracle's throughput over {len(results)} simulated cases; auto missed {missed}")
    for policy in results[0]:
        shares_of_policy = [shares[policy] for shares in results]
        print(f"{policy:16}mean {statistics.mean(shares_of_policy):.3f}   worst {min(shares_of_policy):.3f}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
