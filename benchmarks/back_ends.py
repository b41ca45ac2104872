"""The CPU back ends' own speed: plain decoding of SmolLM2-135M, beside Transformers' `generate`.

Each is loaded once, in its own process. They then work through the same prompts in short turns. Exits 1 if a target
is missed. `dspark bench` measures speculation.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.arms import Run, SglangArm, TransformersArm, VllmArm
from benchmarks.turns import Turns
from dspark_plugin.drafter import TARGET
from dspark_plugin.support.prompts import load_tokenizer, read_prompts, tokens_of

_ARMS = {"vllm": VllmArm, "sglang": SglangArm, "transformers": TransformersArm}
_LEAST_RATIO, _MOST_OUTSIDE = 1.0, 0.25

_arm: Any = None  # in each arm's process


def _load(name: str, turns: Turns, arm_number: int) -> None:
    global _arm
    turns.me = arm_number
    _arm = _ARMS[name](turns)


def _call(method: str) -> None:
    getattr(_arm, method, lambda: None)()


def _run(prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
    _arm.turns.wait()
    try:
        return _arm.run(prompts, concurrency, new_tokens)
    finally:
        _arm.turns.finish()


def _meets_targets(concurrency: int, races: list[list[Run]]) -> bool:
    ratios = [engine.tokens_per_s / other.tokens_per_s for engine, other in races]
    ratio, outside = statistics.median(ratios), statistics.median(engine.outside_model or 0 for engine, _ in races)
    same = [a == b for engine, other in races for a, b in zip(engine.outputs, other.outputs, strict=True)]
    print(
        f"Concurrency {concurrency}: {ratio:.2f} times Transformers ({min(ratios):.2f} to {max(ratios):.2f}; at least "
        f"{_LEAST_RATIO:g}), {outside:.0%} of a step outside the model (at most {_MOST_OUTSIDE:.0%}), "
        f"{sum(same)} of {len(same)} answers the same"
    )
    return ratio >= _LEAST_RATIO and outside <= _MOST_OUTSIDE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--prompts", type=Path, help="by default the demo's")
    parser.add_argument("--concurrency", default="1,8")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tokenizer, texts = load_tokenizer(TARGET), read_prompts(args.prompts)
    prompts = [tokens_of(tokenizer, text, number) for number, text in enumerate(texts, 1)]

    turns, spawn, met = Turns(2), multiprocessing.get_context("spawn"), True
    with ExitStack() as stack:
        arms = []
        for arm_number, name in enumerate((args.engine, "transformers")):
            arms.append(stack.enter_context(ProcessPoolExecutor(1, spawn, _load, (name, turns, arm_number))))
            stack.callback(arms[-1].submit, _call, "close")

        def race(concurrency: int, repeat: int, new_tokens: int) -> list[Run]:
            count = max(3, 2 * concurrency)
            chosen = [prompts[(repeat * count + i) % len(prompts)] for i in range(count)]
            for arm in arms:
                arm.submit(_call, "forget_prompts").result()
            turns.start()
            return [each.result() for each in [arm.submit(_run, chosen, concurrency, new_tokens) for arm in arms]]

        for concurrency in map(int, args.concurrency.split(",")):
            race(concurrency, -1, 2)  # to warm up
            met &= _meets_targets(concurrency, [race(concurrency, n, args.new_tokens) for n in range(args.repeats)])
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
