"""The controller's own cost: its host time for a step, next to a stock planner's, and its memory.

    python -m benchmarks.controller --engine E [--memory-steps N]

Run it in that engine's environment. The time is that of `plan` and `observe`, refits included.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy.special import expit

from benchmarks.stock_planners import default_and_tuned
from dspark_plugin.commands.plan import Scene, SimulatedServer, synthetic
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.cost import load_profile

_ROOFLINE = Path(__file__).parent.parent / "sps_profiles/qwen3-8b_roofline_h100-sxm.json"
_TURNS, _STEPS_PER_TURN, _MOST_MICROSECONDS = 5, 1024, 150


def host_time(engine: str, scene: Scene) -> float:
    server, spent = SimulatedServer(scene, Options()), dict.fromkeys(["ours", "stock"], 0.0)

    def timed(who: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            started = time.perf_counter()
            result = function(argument)
            spent[who] += time.perf_counter() - started
            return result

        return call

    for method in ("plan", "observe"):
        setattr(server.controller, method, timed("ours", getattr(server.controller, method)))
    planner = timed("stock", default_and_tuned(engine, scene)[1][0])
    confidences, turns = expit(scene.workload.logits).astype(np.float32), []
    for _ in range(_TURNS + 1):  # the first is not counted
        spent.update(ours=0, stock=0)
        for step in range(_STEPS_PER_TURN):
            server.step()
            planner(confidences[scene.workload.rows(step, scene.concurrency)])
        turns.append({who: 1e6 * seconds / _STEPS_PER_TURN for who, seconds in spent.items()})
    ours, stock = (statistics.median(turn[who] for turn in turns[1:]) for who in spent)
    print(f"A step of {scene.concurrency} requests: ours {ours:.0f} us, {engine}'s {stock:.0f} us")
    return ours


def memory(scene: Scene, steps: int) -> bool:
    """Under a load and a context that never stop changing."""
    server, rng, sizes = SimulatedServer(scene, Options()), np.random.default_rng(0), []
    for tenth in range(1, 11):
        for _ in range(steps // 1000):
            load, context = (int(2 ** rng.uniform(0, most)) for most in (8, 17))
            server.scene = replace(scene, concurrency=load, context=context)
            server.run(100)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
        print(f"after {tenth * steps // 10} steps: {sizes[-1]:.1f} MiB", flush=True)
    return sizes[-1] < sizes[0] + 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["vllm", "sglang"], required=True)
    parser.add_argument("--memory-steps", type=int, default=1_000_000)
    args = parser.parse_args()
    scene = Scene(cost=load_profile(_ROOFLINE).cost, workload=synthetic(), concurrency=256, context=2048)
    _, usual, tenfold = (host_time(args.engine, replace(scene, concurrency=requests)) for requests in (4, 256, 2560))
    met = [
        usual <= _MOST_MICROSECONDS,
        tenfold <= 10 * usual,
        not args.memory_steps or memory(scene, args.memory_steps),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
