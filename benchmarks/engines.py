"""SmolLM2-135M on a CPU back end: Transformers, the plain engine, stock DSpark and the plugin, side by side.

Each arm is loaded once, in its own process, with nothing learned. They then work through the same
prompts in short turns. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from benchmarks.arms import Run, SglangArm, TransformersArm, VllmArm
from benchmarks.turns import Turns
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.tools._demo import PROMPTS

ARMS = ("transformers", "plain", "stock", "plugin")
_COLD_STEPS = 200
_GOLDEN = 0.618034  # its multiples fall evenly between 0 and 1

# In each arm's process. The plugin times its steps on the arm's own clock.
_arm: Any = None
_turns: Any = None
_OWN_TIME = SimpleNamespace(perf_counter=lambda: _turns.now())


def _join(turns: Turns, player: int) -> None:
    global _turns
    _turns, turns.me = turns, player


def _load(engine: str, arm: str, drafter: str, cache: str) -> None:
    global _arm
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=cache)
    engine_arm = VllmArm if engine == "vllm" else SglangArm
    with mock.patch("dspark_plugin.serving._device.time", _OWN_TIME):  # as forked processes keep it
        _arm = TransformersArm(_turns) if arm == "transformers" else engine_arm(_turns, arm, drafter)


def _run(prompts: list[list[int]], concurrency: int, new_tokens: int, spread: float) -> Run:
    shares = [2 * (number * _GOLDEN % 1) - 1 for number in range(1, len(prompts) + 1)]
    limits = [max(round(new_tokens * (1 + spread * share)), 1) for share in shares]
    _turns.wait()
    try:
        with mock.patch("dspark_plugin.serving._device.time", _OWN_TIME):
            return _arm.run(prompts, concurrency, limits)
    finally:
        _turns.finish()


def _forget_prompts() -> None:
    if not isinstance(_arm, TransformersArm):
        _arm.forget_prompts()


def _close() -> None:
    if isinstance(_arm, SglangArm):
        _arm.close()


def useless_drafter(folder: Path) -> str:
    """The bundled drafter with its tokens scrambled. Its confidence head is as hopeful as ever."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(DRAFTER, folder)
    tensors, name = load_file(DRAFTER / "model.safetensors"), "markov_head.markov_w2.weight"
    order = torch.randperm(len(tensors[name]), generator=torch.Generator().manual_seed(0))
    save_file(tensors | {name: 30 * tensors[name][order]}, folder / "model.safetensors")
    return str(folder)


def _read_prompts(path: Path | None) -> list[list[int]]:
    from transformers import AutoTokenizer

    if path is None:
        texts = [prompt for _, prompt in PROMPTS] * 4
    else:
        texts = [json.loads(line)["turns"][0] for line in path.read_text().splitlines() if line.strip()]
    chats = [[{"role": "user", "content": text}] for text in texts]
    return AutoTokenizer.from_pretrained(TARGET).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def _report(runs: dict[tuple[int, str], list[Run]]) -> bool:
    print(f"\n{'concurrency':>11}  {'arm':13}{'tokens/s':>9}{'min':>7}{'max':>7}  output")
    for (concurrency, arm), repeats in runs.items():
        rates = [run.tokens_per_s for run in repeats]
        outputs, reference = (
            [out for run in each for out in run.outputs] for each in (repeats, runs[concurrency, "plain"])
        )
        same = sum(a == b for a, b in zip(outputs, reference, strict=True))
        print(
            f"{concurrency:11}  {arm:13}{statistics.median(rates):9.1f}{min(rates):7.1f}{max(rates):7.1f}"
            f"  {same}/{len(reference)} as plain"
        )

    print()
    met = True
    for concurrency in sorted({concurrency for concurrency, _ in runs}):
        outside = statistics.median(run.outside_model or 0 for run in runs[concurrency, "plain"])
        met &= _line(concurrency, "plain, share outside the model", [outside], most=0.25)
        targets = {("plain", "transformers"): 1.0, ("plugin", "stock"): 1.2 if concurrency == 8 else None}
        for (arm, other), least in (targets | {("plugin", "plain"): 0.97}).items():
            if (concurrency, arm) in runs and (concurrency, other) in runs:
                pairs = zip(runs[concurrency, arm], runs[concurrency, other], strict=True)
                ratios = [a.tokens_per_s / b.tokens_per_s for a, b in pairs]
                met &= _line(concurrency, f"{arm} / {other}", ratios, least=least)
    return met


def _line(
    concurrency: int, name: str, values: list[float], least: float | None = None, most: float | None = None
) -> bool:
    value = statistics.median(values)
    fine = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if least else f"at most {most}" if most else ""
    each = " ".join(f"{value:.2f}" for value in values)
    print(f"{concurrency:11}  {name:32}{value:7.3f}  {target:14}{'' if fine else 'MISSED':7}{each}")
    return fine


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--prompts", type=Path, help="JSON Lines with `turns`; by default the demo's prompts")
    parser.add_argument("--concurrency", default="1,8")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--spread", type=float, default=0, help="answers are shorter or longer by up to this share")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--waves", type=int, default=2, help="prompts in a repeat, over the concurrency")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS, help="plain always runs")
    parser.add_argument("--useless-drafter", action="store_true", help="one that is almost never right")
    args = parser.parse_args()
    prompts = _read_prompts(args.prompts)
    prompts = [prompts[(start + third * len(prompts) // 3)] for start in range(len(prompts) // 3) for third in range(3)]

    runs: dict[tuple[int, str], list[Run]] = {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        drafter = useless_drafter(Path(folder, "drafter")) if args.useless_drafter else str(DRAFTER)
        names = list(dict.fromkeys(["plain", *args.arms]))
        turns, spawn, arms = Turns(len(names)), multiprocessing.get_context("spawn"), {}
        for player, arm in enumerate(names):
            print(f"loading {arm}", file=sys.stderr)
            arms[arm] = stack.enter_context(ProcessPoolExecutor(1, spawn, _join, (turns, player)))
            arms[arm].submit(_load, args.engine, arm, drafter, folder).result()
            stack.callback(arms[arm].submit, _close)

        def race(
            chosen: list[list[int]], concurrency: int, new_tokens: Callable[[str], int], spread: float = 0
        ) -> dict[str, Run]:
            for process in arms.values():
                process.submit(_forget_prompts).result()
            turns.start()
            running = {
                arm: process.submit(_run, chosen, concurrency, new_tokens(arm), spread) for arm, process in arms.items()
            }
            return {arm: future.result() for arm, future in running.items()}

        for concurrency in map(int, args.concurrency.split(",")):
            # Not counted: at most 200 steps at this load for the plugin, and a few for the others.
            race(
                (prompts[::-1] * concurrency)[: 2 * concurrency],
                concurrency,
                lambda arm: _COLD_STEPS // 2 if arm == "plugin" else 2,
            )
            count = max(3, args.waves * concurrency)
            for repeat in range(args.repeats):
                chosen = [prompts[(repeat * count + i) % len(prompts)] for i in range(count)]
                for arm, run in race(chosen, concurrency, lambda arm: args.new_tokens, args.spread).items():
                    runs.setdefault((concurrency, arm), []).append(run)
                    print(f"concurrency {concurrency}, {arm}: {run.tokens_per_s:.1f} tokens/s", file=sys.stderr)
    return 0 if _report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
