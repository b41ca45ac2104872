"""Timing decode steps at start, in the shapes that serving produces.

Stock vLLM times dummy batches of one token a request, and leaves out the LM head and the sampler. These
are whole steps of made-up requests that verify real drafts, so a request and a draft get their own prices.
"""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.distributed import ReduceOp
from vllm import SamplingParams, envs
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu import warmup

from dspark_plugin.scheduler.cost import StepSample
from vllm_ext._ranks import agreed, together

logger = logging.getLogger("vllm.dspark_plugin")

_TIMED_STEPS = 3
_SHORT_CONTEXT, _LONG_CONTEXT = 64, 4096
_LONG_CONTEXT_REQUESTS = 4
# Batches stop doubling once a step is this slow, which bounds start-up on a CPU. Costs go on in a line.
_SLOW_STEP_MS = 300


def time_steps(worker: Any, captured: Sequence[int] = ()) -> list[StepSample]:
    """Every rank must call this. They run the same steps, and give up at the same one if any of them fails.

    Where only some verify lengths have graphs, `captured` lists them.
    """
    logger.info("DSpark times its steps, since it has no profile for this set-up.")
    try:
        return _time_steps(worker, captured)
    except Exception:
        logger.exception("dspark-plugin could not time the engine's steps.")
        return []


def _time_steps(worker: Any, captured: Sequence[int]) -> list[StepSample]:
    if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:  # the other ranks are serving, and would not join in
        return []
    runner = worker.model_runner
    block_size = _block_size(runner)
    lengths = sorted({block_size, 0, *(captured or (min(3, block_size), 1))}, reverse=True)
    lengths = [length for length in lengths if length <= block_size]
    room = runner.max_model_len - (len(lengths) * (_TIMED_STEPS + 1) + 2) * (block_size + 1)
    if room < 2:
        return []
    samples: list[StepSample] = []
    runner.kv_connector.set_disabled(True)
    try:
        with runner.eplb.suppress():
            context = min(_SHORT_CONTEXT, room)
            for requests in _doublings(_most_requests(runner, context, lengths)):
                samples += _time_batch(worker, requests, context, lengths)
                if agreed(round(1000 * max(sample.seconds for sample in samples)), ReduceOp.MAX) > _SLOW_STEP_MS:
                    break
            context, ends = min(_LONG_CONTEXT, room), [block_size, 0]
            if long_requests := min(_LONG_CONTEXT_REQUESTS, requests // 8 or 1, _most_requests(runner, context, ends)):
                samples += _time_batch(worker, long_requests, context, ends)
    finally:
        runner.kv_connector.set_disabled(False)
    return samples


def _block_size(runner: Any) -> int:
    return runner.speculative_config.dspark_launch.block_size


def _doublings(most: int) -> list[int]:
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


def _blocks_per_group(runner: Any, context: int, lengths: list[int]) -> list[int]:
    tokens = context + (_TIMED_STEPS + 1) * (sum(lengths) + len(lengths) + 1)
    count = warmup._warmup_block_counter(runner)
    return [count(tokens, group) for group in runner.kv_cache_config.kv_cache_groups]


def _most_requests(runner: Any, context: int, lengths: list[int]) -> int:
    in_cache = (runner.kv_cache_config.num_blocks - 1) // sum(_blocks_per_group(runner, context, lengths))
    in_step = warmup._cap_num_warmup_reqs(runner, runner.max_num_reqs, lengths[0] + 1)
    if (manager := runner.adaptive_verification) is not None:
        in_step = min(in_step, manager.max_logits // (lengths[0] + 1))
    return agreed(min(in_cache, in_step), ReduceOp.MIN)


def _time_batch(worker: Any, requests: int, context: int, lengths: list[int]) -> list[StepSample]:
    with _admitted(worker, requests, context, lengths) as batch:
        # The steps with no draft pass come last, since they leave nothing to verify.
        return [*(batch.time(length, draft=True) for length in lengths), batch.time(0, draft=False)]


@dataclass
class _Batch:
    worker: Any
    request_ids: list[str]
    computed: int
    """Tokens of each request in the cache, if every draft was accepted."""

    def step(self, length: int, *, draft: bool) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(self.request_ids, length + 1)
        step.total_num_scheduled_tokens = len(self.request_ids) * (length + 1)
        step.num_spec_tokens_to_schedule = _block_size(self.worker.model_runner) if draft else 0
        if length:
            step.scheduled_spec_decode_tokens = {request: [-1] * length for request in self.request_ids}
        return step

    def launch(self, step: SchedulerOutput) -> Any:
        def run() -> Any:
            self.worker.execute_model(step)
            return self.worker.sample_tokens(None)

        self.computed += step.total_num_scheduled_tokens // len(self.request_ids)
        return together(run)

    def time(self, length: int, *, draft: bool) -> StepSample:
        requests, context = len(self.request_ids), self.computed
        # With async scheduling a step is launched while the one before it runs, and so it is here.
        overlap = self.worker.vllm_config.scheduler_config.async_scheduling and not self.worker.model_runner.use_pp
        overlap = overlap and self.worker.model_runner.device.type != "cpu"
        finished, running = [], None
        for _ in range(_TIMED_STEPS + 1):  # the first only warms the shape
            step = self.step(length, draft=draft)
            cached = step.scheduled_cached_reqs
            cached.req_ids = self.request_ids
            cached.new_block_ids = [None] * requests
            cached.num_computed_tokens = [self.computed] * requests
            cached.num_output_tokens = [1] * requests
            launched = self.launch(step)
            if not overlap:
                finished.append(_wait(launched))
            elif running is not None:
                finished.append(_wait(running))
            running = launched
        if overlap:
            finished.append(_wait(running))
        return StepSample(
            requests=requests,
            tokens=requests * (length + 1),
            context_tokens=requests * context,
            drafted=draft,
            seconds=statistics.median(end - start for start, end in pairwise(finished)),
        )


def _wait(output: Any) -> float:
    # An earlier pipeline stage has no tokens to wait for.
    together(output.get_output if isinstance(output, AsyncModelRunnerOutput) else torch.accelerator.synchronize)
    return time.perf_counter()


@contextmanager
def _admitted(worker: Any, requests: int, context: int, lengths: list[int]) -> Iterator[_Batch]:
    """Requests that enter as if all but the last token of their prompt had been found in the cache."""
    runner = worker.model_runner
    batch = _Batch(worker, [f"_dspark_timing_{i}_" for i in range(requests)], computed=context - 1)
    free_blocks = iter(range(1, runner.kv_cache_config.num_blocks))
    blocks_per_group = _blocks_per_group(runner, context, lengths)
    first = batch.step(0, draft=True)
    for i, request in enumerate(batch.request_ids):
        # Each ends in its own token, so that an MoE model spreads the batch over its experts.
        prompt = [0] * (context - 1) + [(i + 1) * 7919 % runner.vocab_size]
        first.scheduled_new_reqs.append(
            NewRequestData(
                req_id=request,
                prompt_token_ids=prompt,
                prefill_token_ids=prompt,
                num_computed_tokens=context - 1,
                block_ids=tuple([next(free_blocks) for _ in range(count)] for count in blocks_per_group),
                sampling_params=SamplingParams(temperature=0.0, max_tokens=runner.max_model_len - context),
                pooling_params=None,
                mm_features=[],
                lora_request=None,
            )
        )
    try:
        _wait(batch.launch(first))
        yield batch
    finally:
        last = SchedulerOutput.make_empty()
        last.finished_req_ids = set(batch.request_ids)
        worker.execute_model(last)
        torch.accelerator.synchronize()
