"""For `step_counts`, which runs this as a program: an engine serves the tiny pair, and its steady steps go to a file.

A step is steady if the same requests decode in it, in the steps before it and in the next.
"""

import argparse
import functools
import json
import os
import random
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dspark_plugin.runtime import plugin_enabled

SCENES = {
    f"{'sampled' if temperature else 'greedy'}, {requests}": (temperature, requests)
    for temperature in (0.0, 0.7)
    for requests in (1, 8)
}
TREE_SCENES = {f"{scene}, trees": SCENES[scene] for scene in ("greedy, 1", "sampled, 8")}
"""For SGLang, which is kept to chains in the others."""
_PAIR = Path(__file__).parent.parent / "tests/data/reference-pairs/qwen3"
_NEW_TOKENS, _BLOCK_SIZE = 128, 7
_WARM_UP_BATCHES, _TIMED_BATCHES = 4, 3
_STEPS_IN_FLIGHT = 3
# About those of a 4B model on an H100.
_STEP_SECONDS, _DRAFT_PASS_SECONDS, _TOKEN_SECONDS, _NOISE = 4e-3, 1e-3, 1e-5, 0.02
_LOOKUP_SECONDS = 3e-5


class Recorder:
    def __init__(self, path: Path) -> None:
        from dspark_plugin.cpu import StepCounter

        self._path, self._counter = path, StepCounter()
        self._batches: deque[tuple[str, int]] = deque(maxlen=_STEPS_IN_FLIGHT + 1)
        self._counter.begin(counts=False)
        _show_a_gpus_prices()

    def next_step(self, label: str, requests: int, *, had_trees: bool = False) -> None:
        """End one step and begin another. The `label` is one that `batches` gave."""
        counts = self._counter.end()
        scene, purpose, _ = label.split("/")
        steady = (
            self._batches.count((label, requests)) == self._batches.maxlen
            and requests == (SCENES | TREE_SCENES)[scene][1]
        )
        steady &= had_trees == (scene in TREE_SCENES and plugin_enabled())
        if steady and purpose != "warm-up":
            with self._path.open("a") as file:
                print(json.dumps({"scene": scene, "counted": purpose == "counted", **vars(counts)}), file=file)
        self._batches.append((label, requests))
        self._counter.begin(counts=purpose == "counted")


def _show_a_gpus_prices() -> None:
    """No real time reaches the controller, so every run takes the same steps."""
    from dspark_plugin.runtime import starting
    from dspark_plugin.runtime.device import StepClock

    mark, noise, now = StepClock.mark, random.Random(0), 0.0
    starting.time_steps = lambda *_, **__: []

    def priced_mark(clock: Any, sample: Any) -> None:
        nonlocal now
        if sample and sample.requests:
            seconds = _STEP_SECONDS + _DRAFT_PASS_SECONDS * sample.drafted + _TOKEN_SECONDS * sample.tokens
            now += seconds * noise.gauss(1, _NOISE)
        clock.own_work.seconds = 2 * _LOOKUP_SECONDS * clock._lookups
        clock._lookup_work.seconds = _LOOKUP_SECONDS * clock._lookups
        mark(clock, sample)
        clock._marks[-1][0]._seconds = now

    StepClock.mark = priced_mark  # type: ignore[method-assign, assignment]


def batches(scenes: dict[str, tuple[float, int]], *, timed: bool) -> Iterator[tuple[str, list[list[int]], float]]:
    """Each one's label, prompts and temperature."""
    rows = map(json.loads, (_PAIR / "expected/drafter-markov.jsonl").read_text().splitlines())
    prompts = [row["prompt_ids"] for row in rows]
    # Only the plugin has anything to learn, and only its steps differ from each other.
    purposes = ["warm-up"] * _WARM_UP_BATCHES + ["counted"] if plugin_enabled() else []
    purposes += ["counted"] + ["timed"] * _TIMED_BATCHES * timed
    for scene, (temperature, requests) in scenes.items():
        for number, purpose in enumerate(purposes, -len(purposes)):
            own = [prompts[(number + user) % len(prompts)] for user in range(requests)]
            yield f"{scene}/{purpose}/{number}", own, temperature


def serve_with_vllm(path: Path, *, timed: bool) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, SamplingParams

    recorder, label = Recorder(path), ""
    drafter = {"method": "dspark", "model": str(_PAIR / "drafter-markov"), "num_speculative_tokens": _BLOCK_SIZE}
    sizes = {"max_model_len": 256, "max_num_seqs": 8, "block_size": 16}
    llm = LLM(str(_PAIR / "target"), speculative_config=drafter, disable_log_stats=False, **sizes)
    core, step = llm.llm_engine.engine_core.engine_core, llm.llm_engine.step

    def recorded_step() -> Any:
        recorder.next_step(label, len(core.scheduler.running))
        return step()

    llm.llm_engine.step = recorded_step
    for label, prompts, temperature in batches(SCENES, timed=timed):  # noqa: B007  (the recorder reads it)
        params = SamplingParams(temperature=temperature, max_tokens=_NEW_TOKENS, ignore_eos=True)
        llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)


def _run_sglangs_scheduler(path: Path, *given: Any, **more: Any) -> None:
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

    recorder, run_event_loop = Recorder(path), Scheduler.run_event_loop

    def recorded_loop(scheduler: Any) -> None:
        run_batch, side = scheduler.run_batch, vars(scheduler).get("dspark")
        if side:  # the tiny drafter's chains are so good that trees would seldom be chosen
            side.planner.controller.sources.trees.surplus = lambda nodes: 10.0

        def recorded_batch(batch: Any, *rest: Any, **options: Any) -> Any:
            label = batch.reqs[0].rid.partition("#")[0]
            had_trees = bool(side and side.planner.controller._last_plan[1].tree)
            if side and side.planner.controller.options.tree != (takes_trees := label.partition("/")[0] in TREE_SCENES):
                side.planner.steer(side.planner.controller.options.model_copy(update={"tree": takes_trees}))
            recorder.next_step(label, len(batch.reqs), had_trees=had_trees)
            return run_batch(batch, *rest, **options)

        scheduler.run_batch = recorded_batch
        run_event_loop(scheduler)

    Scheduler.run_event_loop = recorded_loop
    run_scheduler_process(*given, **more)


def serve_with_sglang(path: Path, *, timed: bool) -> None:
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(functools.partial(_run_sglangs_scheduler, path))
    drafter = {"speculative_algorithm": "DSPARK", "speculative_draft_model_path": str(_PAIR / "drafter-markov")}
    # The CPU back end's own limit on the KV cache would leave so small a model no room for trees.
    sizes = {"context_length": 256, "max_running_requests": 8, "max_total_tokens": 4096}
    engine = Engine(model_path=str(_PAIR / "target"), enable_metrics=True, random_seed=0, **drafter, **sizes)
    for label, prompts, temperature in batches(SCENES | TREE_SCENES, timed=timed):
        params = {"temperature": temperature, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True}
        engine.generate(input_ids=prompts, sampling_params=params, rid=[f"{label}#{n}" for n in range(len(prompts))])
    engine.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--timed", action="store_true")
    args = parser.parse_args()
    {"vllm": serve_with_vllm, "sglang": serve_with_sglang}[args.engine](args.path, timed=args.timed)
