"""SmolLM2-135M on the CPU back end: Transformers, plain vLLM, stock DSpark and the plugin, side by side.

Each arm is loaded once, in its own process. They then take turns, so that a slow spell of the machine
falls on all of them. Greedy, float32, prefill included. Exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark_plugin.cost._profile import save_profile
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.tools._demo import PROMPTS

ARMS = ("transformers", "plain", "stock", "plugin")


@dataclass(frozen=True)
class Run:
    outputs: list[list[int]]
    seconds: float
    outside_model: float | None = None
    """The share of decode steps' time that was spent outside the target's layers and LM head."""

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.outputs)) / self.seconds


class TransformersArm:
    def __init__(self) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)

    def run(self, prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
        outputs, started = [], time.perf_counter()
        for first in range(0, len(prompts), concurrency):
            batch = self.tokenizer.pad({"input_ids": prompts[first : first + concurrency]}, return_tensors="pt")
            rows = self.model.generate(**batch, do_sample=False, max_new_tokens=new_tokens)
            for row in rows[:, batch["input_ids"].shape[1] :].tolist():
                stop = self.tokenizer.eos_token_id
                outputs.append(row[: row.index(stop) + 1] if stop in row else row)
        return Run(outputs, time.perf_counter() - started)


class VllmArm:
    def __init__(self, arm: str) -> None:
        os.environ.update(DSPARK_CPU="1", DSPARK_PLUGIN="on" if arm == "plugin" else "off")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
        from vllm import LLM

        speculation = {"method": "dspark", "model": str(DRAFTER), "num_speculative_tokens": 5}
        self.llm = LLM(TARGET, speculative_config=None if arm == "plain" else speculation, disable_log_stats=False)
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.model_seconds, self.prefilled = 0.0, False
        runner = self.core.model_executor.driver_worker.worker.model_runner
        runner.model.forward = self._timed(runner.model.forward)
        runner.model.compute_logits = self._timed(runner.model.compute_logits)
        prepare_inputs = runner.prepare_inputs

        def note_prefill(*args: Any) -> Any:
            batch = prepare_inputs(*args)
            self.prefilled = batch.has_prefill
            return batch

        runner.prepare_inputs = note_prefill

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.model_seconds += time.perf_counter() - started
            return result

        return timed

    def run(self, prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
        """Keeps `concurrency` requests in the engine for as long as prompts last."""
        from vllm import SamplingParams

        self.llm.reset_prefix_cache()
        engine, params = self.llm.llm_engine, SamplingParams(temperature=0, max_tokens=new_tokens)
        outputs: dict[int, list[int]] = {}
        sent, in_steps, in_model, started = 0, 0.0, 0.0, time.perf_counter()
        while len(outputs) < len(prompts):
            while sent < len(prompts) and sent - len(outputs) < concurrency:
                engine.add_request(str(sent), {"prompt_token_ids": prompts[sent]}, params)
                sent += 1
            self.model_seconds, step_started = 0.0, time.perf_counter()
            results = engine.step()
            if not self.prefilled:
                in_steps += time.perf_counter() - step_started
                in_model += self.model_seconds
            outputs |= {int(r.request_id): list(r.outputs[0].token_ids) for r in results if r.finished}
        return Run([outputs[i] for i in range(len(prompts))], time.perf_counter() - started, 1 - in_model / in_steps)


_arm: Any = None  # in each arm's process


def _load(arm: str) -> None:
    global _arm
    _arm = TransformersArm() if arm == "transformers" else VllmArm(arm)


def _run(prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
    return _arm.run(prompts, concurrency, new_tokens)


def _cost_model() -> Any:
    return _arm.core.scheduler.dspark.guard.controller.cost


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
        reference = runs[concurrency, "plain"][0].outputs
        same = min(sum(a == b for a, b in zip(run.outputs, reference, strict=True)) for run in repeats)
        print(
            f"{concurrency:11}  {arm:13}{statistics.median(rates):9.1f}{min(rates):7.1f}{max(rates):7.1f}"
            f"  {same}/{len(reference)} as plain"
        )

    def ratio(concurrency: int, arm: str, other: str) -> float:
        pairs = zip(runs[concurrency, arm], runs[concurrency, other], strict=True)
        return statistics.median(a.tokens_per_s / b.tokens_per_s for a, b in pairs)

    print()
    met = True
    for concurrency in sorted({concurrency for concurrency, _ in runs}):
        outside = statistics.median(run.outside_model or 0 for run in runs[concurrency, "plain"])
        figures = [  # name, value, least, most
            ("plain / transformers", ratio(concurrency, "plain", "transformers"), 1.0, None),
            ("plain, share outside the model", outside, None, 0.25),
            (
                "plugin / stock",
                ratio(concurrency, "plugin", "stock"),
                1.2 if concurrency == 8 else None,
                None,
            ),
            ("plugin / plain", ratio(concurrency, "plugin", "plain"), None, None),
        ]
        for name, value, least, most in figures:
            fine = (least is None or value >= least) and (most is None or value <= most)
            met &= fine
            target = f"at least {least}" if least else f"at most {most}" if most else ""
            print(f"{concurrency:11}  {name:32}{value:6.2f}  {target}{'' if fine else '  MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with `turns`; by default the demo's prompts")
    parser.add_argument("--concurrency", default="1,8")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--save-profile", nargs=2, metavar=("FILE", "ORIGIN"), help="keep the plugin's start-up profile"
    )
    args = parser.parse_args()
    prompts = _read_prompts(args.prompts)

    runs: dict[tuple[int, str], list[Run]] = {}
    with ExitStack() as stack:
        arms = {arm: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for arm in ARMS}
        for arm, process in arms.items():
            print(f"loading {arm}", file=sys.stderr)
            process.submit(_load, arm).result()
            process.submit(_run, prompts[:2], 2, 8).result()
        if args.save_profile:
            path, origin = args.save_profile
            save_profile(Path(path), arms["plugin"].submit(_cost_model).result(), origin=origin)
        for concurrency in map(int, args.concurrency.split(",")):
            count = min(len(prompts), max(6, 3 * concurrency))
            chosen = [prompts[i * len(prompts) // count] for i in range(count)]  # spread over the file
            chosen = [prompt for start in range(3) for prompt in chosen[start::3]]  # and mixed in each batch
            for repeat in range(args.repeats):
                for arm, process in arms.items():
                    run = process.submit(_run, chosen, concurrency, args.new_tokens).result()
                    runs.setdefault((concurrency, arm), []).append(run)
                    print(
                        f"concurrency {concurrency}, repeat {repeat + 1}, {arm}: {run.tokens_per_s:.1f} tokens/s",
                        file=sys.stderr,
                    )
    return 0 if _report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
