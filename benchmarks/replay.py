"""Simulated: `auto` against the oracle, plain decoding, each fixed length and a stock engine's planner.

    python -m benchmarks.replay [--engine E] [TABLE ...]

Run it in that engine's environment. It replays every profile in sps_profiles/, and the tables named: first with
requests that are all alike, and then with easy and hard ones, in one batch and one after another. It exits 1 if `auto`
falls short of its targets on the first kind.
"""

import argparse
import logging
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.stock_planners import Planner, default_and_tuned
from dspark_plugin.commands.plan import WARM_UP_STEPS, Scene, auto, fixed, mean_step, oracle, plain, synthetic
from dspark_plugin.scheduler import allocate, survival
from dspark_plugin.scheduler.cost import load_profile
from tests.mixes import MixedServer, easy_and_hard, under_the_oracle

TEXTS = {"easy": 5.5, "hard": 2.5, "poor": 1.3}  # accepted lengths, with blocks of 7
MIXES = {"easy and poor": (5.5, 1.3), "hard and useless": (2.5, 1.05)}
MEAN_TARGET, WORST_TARGET = 0.99, 0.97
PROFILES = sorted((Path(__file__).parent.parent / "sps_profiles").glob("*.json"))
Case = tuple[Path, int, int, str]


def cases(paths: list[Path]) -> Iterator[Case]:
    for path in paths:
        cost = load_profile(path).cost
        contexts = (512, 8192, 131072) if load_profile(path).modelled else (512,)
        for concurrency, context, text in product((1, 4, 16, 64, 256), contexts, TEXTS):
            if concurrency <= cost.verify.at[-1]:
                yield path, concurrency, context, text


def mixed_cases(paths: list[Path]) -> list[Case]:
    return [(path, users, 512, mix) for path, users, mix in product(paths, (1, 4, 16), MIXES)]


def scene_of(case: Case) -> Scene:
    logging.disable(logging.WARNING)
    path, concurrency, context, text = case
    workload = easy_and_hard(*MIXES[text]) if text in MIXES else _workload(TEXTS[text])
    cost = load_profile(path).cost.with_assumed_draft()
    return Scene(cost=cost, workload=workload, concurrency=concurrency, context=context)


def replay_mixed(case: Case) -> dict[str, float]:
    """As `replay`. Here the oracle also knows which requests are hard."""
    scene = scene_of(case)
    (server := MixedServer(scene)).run(WARM_UP_STEPS)
    ours = server.run(2 * scene.steps)
    (knowing := under_the_oracle(scene)).run(WARM_UP_STEPS)
    best = knowing.run(2 * scene.steps).tokens_per_s
    return {"auto": ours.tokens_per_s / best, "plain": plain(scene).tokens_per_s / best}


def stock(scene: Scene, planner: Planner, *, calibrated: bool) -> float:
    confidences = (scene.workload.chances if calibrated else expit(scene.workload.logits)).astype(np.float32)
    steps = []
    for rows in scene.batches():
        budget = planner(confidences[(rows - 2) % len(confidences)])
        steps.append(scene.step(scene.workload.chances[rows], allocate(survival(confidences[rows]), budget)))
    return mean_step(steps).tokens_per_s


_workload = cache(synthetic)


def replay(engine: str | None, case: Case) -> dict[str, float]:
    """Each policy's throughput, over the oracle's."""
    scene = scene_of(case)
    rates = {
        "auto": auto(scene).tokens_per_s,
        "plain": plain(scene).tokens_per_s,
        "best fixed": max(fixed(scene, length).tokens_per_s for length in range(1, 8)),
        "whole blocks": fixed(scene, 7).tokens_per_s,
    }
    if engine:
        default, tuned = default_and_tuned(engine, scene)
        rates["stock, default"] = stock(scene, default, calibrated=False)
        # Only SGLang takes a calibration, and it is given a perfect one.
        rates["stock, best"] = max(stock(scene, planner, calibrated=engine == "sglang") for planner in tuned)
    best = oracle(scene).tokens_per_s
    return {policy: rate / best for policy, rate in rates.items()}


def summed_up(title: str, every: list[Case], results: Iterable[dict[str, float]]) -> list[float]:
    """Prints each case and each policy, and returns the shares of `auto`."""
    by_policy = defaultdict(list)
    for (path, *scene), shares in zip(every, results, strict=True):
        print(path.stem, *scene, *(f" {policy} {share:.3f}" for policy, share in shares.items()), flush=True)
        for policy, share in shares.items():
            by_policy[policy].append(share)
    print(f"\nShare of the oracle's throughput over {len(every)} simulated cases of {title}")
    for policy, own in by_policy.items():
        print(f"{policy:16}mean {statistics.mean(own):.3f}   worst {min(own):.3f}")
    return by_policy["auto"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"])
    parser.add_argument("tables", nargs="*", type=Path)
    args = parser.parse_args()
    alike, mixed = list(cases([*args.tables, *PROFILES])), mixed_cases([*args.tables, *PROFILES])
    with ProcessPoolExecutor() as pool:
        shares = summed_up("like requests", alike, pool.map(partial(replay, args.engine), alike))
        summed_up("mixed requests", mixed, pool.map(replay_mixed, mixed))
    return int(statistics.mean(shares) < MEAN_TARGET or min(shares) < WORST_TARGET)


if __name__ == "__main__":
    sys.exit(main())
