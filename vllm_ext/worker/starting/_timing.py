"""Made-up steps for the timing at start.

Stock vLLM times dummy batches of one token a request, and leaves out the LM head and the sampler.
These are whole steps.
"""

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.distributed import ReduceOp
from vllm import SamplingParams, envs

from dspark_plugin.runtime import starting
from dspark_plugin.scheduler import Abilities
from dspark_plugin.scheduler.cost import StepSample
from vllm_ext.worker.starting._rehearsal import Rehearsal, agreed, most_requests, output_of, together

logger = logging.getLogger("vllm.dspark_plugin")


def time_steps(worker: Any, abilities: Abilities) -> list[StepSample]:
    logger.info("DSpark times its steps, since it has no profile for this set-up.")
    if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:  # the other ranks are serving, and would not join in
        return []
    return starting.time_steps(_Stage(worker, abilities.block_size), abilities)


class _Stage:
    def __init__(self, worker: Any, block_size: int) -> None:
        self._worker, self._block_size = worker, block_size
        self.max_model_len, self.vocab_size = worker.model_runner.max_model_len, worker.model_runner.vocab_size

    def most_requests(self, *, all_tokens: int, step_tokens: int) -> int:
        runner = self._worker.model_runner
        return most_requests(runner, all_tokens=all_tokens, step_tokens=step_tokens, verified_tokens=step_tokens)

    def most_on_any_rank(self, value: int) -> int:
        return agreed(value, ReduceOp.MAX)

    @contextmanager
    def cached(self, prompts: Sequence[list[int]], all_tokens: int) -> Iterator["_Batch"]:
        context = len(prompts[0])
        greedy = SamplingParams(temperature=0.0, max_tokens=self.max_model_len - context)
        batch = _Batch(self._worker, prompts, [greedy] * len(prompts))
        with batch.running():
            first = batch.first_step(all_tokens=all_tokens, next_slots=self._block_size, cached_tokens=context - 1)
            _wait(batch.launch_unheard(first))
            yield batch


class _Batch(Rehearsal):
    context_tokens = 0

    def run(self, steps: int, *, length: int, draft: bool) -> list[float]:
        runner = self.worker.model_runner
        next_slots = runner.speculative_config.dspark_launch.block_size * draft
        # With async scheduling a step is launched while the one before it runs, and so it is here.
        overlaps = (
            runner.vllm_config.scheduler_config.async_scheduling and not runner.use_pp and runner.device.type != "cpu"
        )
        ends, running = [], []
        for _ in range(steps):
            running.append(self.launch_unheard(self.decode_step(slots=length, next_slots=next_slots)))
            if len(running) > overlaps:
                ends.append(_wait(running.pop(0)))
        return [*ends, *map(_wait, running)]

    def launch_unheard(self, step: Any) -> Any:
        """No one waits to hear what was accepted, so the requests move on as if every draft had been."""
        for name, request in self.requests.items():
            request.num_computed_tokens += step.num_scheduled_tokens[name]
        self.context_tokens = sum(request.num_computed_tokens for request in self.requests.values())
        return together(functools.partial(self.launch, step))


def _wait(launched: Any) -> float:
    together(functools.partial(output_of, launched))
    return time.perf_counter()
