"""Plain SmolLM2-135M in Transformers, vLLM and SGLang, each ready to be timed. Greedy, float32, prefill included."""

import asyncio
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.turns import Turns
from dspark_plugin.drafter import TARGET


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
    def __init__(self, turns: Turns) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
        self.model.register_forward_pre_hook(lambda *_: turns.between_steps())
        self.turns = turns

    def run(self, prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
        outputs, started = [], self.turns.now()
        for first in range(0, len(prompts), concurrency):
            batch = self.tokenizer.pad({"input_ids": prompts[first : first + concurrency]}, return_tensors="pt")
            rows = self.model.generate(**batch, do_sample=False, max_new_tokens=new_tokens)
            stop = self.tokenizer.eos_token_id
            for row in rows[:, batch["input_ids"].shape[1] :].tolist():
                outputs.append(row[: row.index(stop) + 1] if stop in row else row)
        return Run(outputs, self.turns.now() - started)


class VllmArm:
    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        os.environ.update(DSPARK_CPU="1")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
        from vllm import LLM

        self.llm = LLM(TARGET, disable_log_stats=False)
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

    def forget_prompts(self) -> None:
        self.llm.reset_prefix_cache()

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = self.turns.now()
            result = function(*args, **kwargs)
            self.model_seconds += self.turns.now() - started
            return result

        return timed

    def run(self, prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
        """Keeps `concurrency` requests in the engine for as long as prompts last."""
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        outputs: dict[int, list[int]] = {}
        sent, in_steps, in_model, started = 0, 0.0, 0.0, self.turns.now()
        while len(outputs) < len(prompts):
            while sent < len(prompts) and sent - len(outputs) < concurrency:
                params = SamplingParams(temperature=0, max_tokens=new_tokens)
                engine.add_request(str(sent), {"prompt_token_ids": prompts[sent]}, params)
                sent += 1
            self.turns.between_steps()
            self.model_seconds, step_started = 0.0, self.turns.now()
            results = engine.step()
            if not self.prefilled:
                in_steps += self.turns.now() - step_started
                in_model += self.model_seconds
            outputs |= {int(r.request_id): list(r.outputs[0].token_ids) for r in results if r.finished}
        return Run(
            [outputs[i] for i in range(len(prompts))], self.turns.now() - started, 1 - in_model / (in_steps or 1)
        )


class SglangArm:
    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        os.environ.update(DSPARK_CPU="1")
        from sglang.srt.plugins import load_plugins

        load_plugins()
        import sglang

        self.seconds = multiprocessing.Array("d", 2, lock=False)  # in decode steps, and in their model
        self._time_the_scheduler()
        self.engine = sglang.Engine(model_path=TARGET)

    def _time_the_scheduler(self) -> None:
        """It runs in a process of its own, which is forked so that it inherits this."""
        from sglang.srt.models.llama import LlamaForCausalLM

        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
        forward, last_end = LlamaForCausalLM.forward, 0.0

        def timed(model: Any, input_ids: Any, positions: Any, forward_batch: Any, *rest: Any, **kwargs: Any) -> Any:
            nonlocal last_end
            self.turns.between_steps()
            started = self.turns.now()
            output = forward(model, input_ids, positions, forward_batch, *rest, **kwargs)
            before, last_end = last_end, self.turns.now()
            if forward_batch.forward_mode.is_decode():
                self.seconds[0] += last_end - before
                self.seconds[1] += last_end - started
            return output

        LlamaForCausalLM.forward = timed

    def run(self, prompts: list[list[int]], concurrency: int, new_tokens: int) -> Run:
        slots = asyncio.Semaphore(concurrency)

        async def one(prompt: list[int]) -> list[int]:
            params = {"temperature": 0, "max_new_tokens": new_tokens}
            async with slots:
                return (await self.engine.async_generate(input_ids=prompt, sampling_params=params))["output_ids"]

        async def every() -> list[list[int]]:
            return await asyncio.gather(*map(one, prompts))

        self.seconds[:], started = [0, 0], self.turns.now()
        outputs = self.engine.loop.run_until_complete(every())
        return Run(outputs, self.turns.now() - started, 1 - self.seconds[1] / (self.seconds[0] or 1))

    def forget_prompts(self) -> None:
        self.engine.flush_cache()

    def close(self) -> None:
        self.engine.shutdown()
