"""Simulated: what halving and doubling each of the scheduler's tuned values does.

    python -m benchmarks.sensitivity [NAME ...]

A cell gives the mean share of the oracle's throughput over a few of the replay's cases, and the mean number of steps
that the watchdog takes to see a drafter break and then mend.
"""

import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import fmean

from benchmarks.replay import MIXES, PROFILES, Case, scene_of
from dspark_plugin.commands.plan import SimulatedServer, oracle, synthetic
from dspark_plugin.scheduler import Options, tuning
from tests.mixes import MixedServer, under_the_oracle

_A100, _, _H100, _L40S, _, _CPU = PROFILES
_CASES: list[Case] = [
    (_A100, 16, 512, "hard"),
    (_H100, 64, 8192, "poor"),
    (_L40S, 256, 512, "hard"),
    (_CPU, 4, 512, "poor"),
    (_CPU, 1, 512, "easy and poor"),
    (_CPU, 4, 512, "hard and useless"),
]
_FACTORS = "OUTLIER", "PROFILE_MISFIT"
_STEPS = 1200  # from a cold start, and all are counted
_USELESS = cache(lambda: synthetic(1.01, overconfidence=8))


@cache
def _best(case: Case, seed: int) -> float:
    scene = scene_of(case)
    return (under_the_oracle(scene, seed).run(_STEPS) if case[-1] in MIXES else oracle(scene)).tokens_per_s


def _share(case: Case, seed: int) -> float:
    scene = scene_of(case)
    server = MixedServer(scene, seed=seed) if case[-1] in MIXES else SimulatedServer(scene, Options(), seed=seed)
    return server.run(_STEPS).tokens_per_s / _best(case, seed)


def _steps_to_notice(seed: int) -> float:
    server, steps = SimulatedServer(good := scene_of((_H100, 1, 512, "easy")), Options(), seed=seed), 0
    server.run(300)
    for server.scene, broken in ((replace(good, workload=_USELESS()), True), (good, False)):
        steps += next((n for n in range(_STEPS) if server.step() and server.controller.falls_back == broken), _STEPS)
    return steps / 2


def measure(name: str, factor: float, seed: int = 0) -> str:
    logging.disable(logging.WARNING)
    usual = getattr(tuning, name)
    # A factor is halved in its excess over 1.
    changed = 1 + (usual - 1) * factor if name in _FACTORS else usual * factor
    setattr(tuning, name, max(round(changed), 1) if isinstance(usual, int) else changed)
    try:
        share, steps = fmean(_share(case, seed) for case in _CASES), fmean(map(_steps_to_notice, (seed, seed + 9)))
        return f"{share:.3f}, {steps:.0f}"
    finally:
        setattr(tuning, name, usual)


def main() -> None:
    names = sys.argv[1:] or [name for name in vars(tuning) if name.isupper()]
    with ProcessPoolExecutor() as pool:
        print("As they are, with four seeds:", *pool.map(measure, names[:1] * 4, [1] * 4, range(4)), sep="  ")
        halved, doubled = (pool.map(measure, names, [factor] * len(names)) for factor in (0.5, 2))
        print("| Name | Value | Halved | Doubled |\n|---|---|---|---|")
        for name, low, high in zip(names, halved, doubled, strict=True):
            print(f"| `{name}` | {getattr(tuning, name):g} | {low} | {high} |", flush=True)


if __name__ == "__main__":
    main()
