"""Timing decode steps at start, in the shapes that serving produces.

Stock vLLM times dummy batches of one token a request, and leaves out the LM head and the sampler. These
are whole steps of made-up requests that verify real drafts, so a request and a draft get their own prices.
"""

import functools
import logging
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch.distributed import ReduceOp
from vllm import SamplingParams, envs

from dspark_plugin.scheduler.cost import StepSample
from vllm_ext._ranks import agreed, together
from vllm_ext._rehearsal import Rehearsal, most_requests, output_of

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
    context = min(_SHORT_CONTEXT, room)
    for requests in _doublings(_most_requests(runner, context, lengths)):
        samples += _time_batch(worker, requests, context, lengths)
        if agreed(round(1000 * max(sample.seconds for sample in samples)), ReduceOp.MAX) > _SLOW_STEP_MS:
            break
    context, ends = min(_LONG_CONTEXT, room), [block_size, 0]
    if long_requests := min(_LONG_CONTEXT_REQUESTS, requests // 8 or 1, _most_requests(runner, context, ends)):
        samples += _time_batch(worker, long_requests, context, ends)
    return samples


def _block_size(runner: Any) -> int:
    return runner.speculative_config.dspark_launch.block_size


def _doublings(most: int) -> list[int]:
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


def _all_tokens(context: int, lengths: list[int]) -> int:
    return context + (_TIMED_STEPS + 1) * (sum(lengths) + len(lengths) + 1)


def _most_requests(runner: Any, context: int, lengths: list[int]) -> int:
    width = lengths[0] + 1
    return most_requests(runner, all_tokens=_all_tokens(context, lengths), step_tokens=width, verified_tokens=width)


def _time_batch(worker: Any, requests: int, context: int, lengths: list[int]) -> list[StepSample]:
    """Requests enter as if all but the last token of their prompt had been found in the cache."""
    runner = worker.model_runner
    # Each ends in its own token, so that an MoE model spreads the batch over its experts.
    prompts = [[0] * (context - 1) + [(number + 1) * 7919 % runner.vocab_size] for number in range(requests)]
    greedy = SamplingParams(temperature=0.0, max_tokens=runner.max_model_len - context)
    batch = Rehearsal(worker, prompts, [greedy] * requests)
    with batch.running():
        first = batch.first_step(
            all_tokens=_all_tokens(context, lengths), next_slots=_block_size(runner), cached_tokens=context - 1
        )
        _wait(_launch(batch, first))
        # The steps with no draft pass come last, since they leave nothing to verify.
        return [*(_time_shape(batch, length, draft=True) for length in lengths), _time_shape(batch, 0, draft=False)]


def _time_shape(batch: Rehearsal, length: int, *, draft: bool) -> StepSample:
    runner, requests = batch.worker.model_runner, len(batch.requests)
    context_tokens = sum(request.num_computed_tokens for request in batch.requests.values())
    # With async scheduling a step is launched while the one before it runs, and so it is here.
    overlap = runner.vllm_config.scheduler_config.async_scheduling and not runner.use_pp and runner.device.type != "cpu"
    finished, running = [], None
    for _ in range(_TIMED_STEPS + 1):  # the first only warms the shape
        launched = _launch(batch, batch.decode_step(slots=length, next_slots=_block_size(runner) * draft))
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
        context_tokens=context_tokens,
        drafted=draft,
        seconds=statistics.median(end - start for start, end in pairwise(finished)),
    )


def _launch(batch: Rehearsal, step: Any) -> Any:
    for name, request in batch.requests.items():  # as if every draft were accepted, since no one waits to hear
        request.num_computed_tokens += step.num_scheduled_tokens[name]
    return together(functools.partial(batch.launch, step))


def _wait(launched: Any) -> float:
    together(functools.partial(output_of, launched))
    return time.perf_counter()
