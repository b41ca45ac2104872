"""Timing whole decode steps of made-up requests at start, so that a request and a draft each get their own price."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Protocol

from dspark_plugin.scheduler import Abilities
from dspark_plugin.scheduler.cost import StepSample

logger = logging.getLogger(__name__)

_TIMED_STEPS = 3
_SHORT_CONTEXT, _LONG_CONTEXT = 64, 4096
_LONG_CONTEXT_REQUESTS = 4
_SLOW_STEP_MS = 300
"""Batches stop doubling once a step is this slow, which bounds start-up on a CPU. Costs go on in a straight line."""


class TimedBatch(Protocol):
    context_tokens: int
    """Summed over its requests."""

    def run(self, steps: int, *, length: int, draft: bool) -> list[float]:
        """Take steps in which each request verifies that length. Returns the host's time at the end of each."""


class TimingStage(Protocol):
    """An engine that is ready to serve. Each of its ranks has one."""

    max_model_len: int
    vocab_size: int

    def most_requests(self, *, all_tokens: int, step_tokens: int) -> int:
        """That all ranks can take in one batch."""

    def cached(self, prompts: Sequence[list[int]], all_tokens: int) -> AbstractContextManager[TimedBatch]:
        """The requests enter as if all but the last token of their prompts had been found in the prefix cache."""

    def most_on_any_rank(self, value: int) -> int: ...


def time_steps(stage: TimingStage, abilities: Abilities) -> list[StepSample]:
    """Every rank must call this. They run the same steps, and give up at the same one if any of them fails."""
    try:
        return _time_steps(stage, abilities)
    except Exception:
        logger.exception("dspark-plugin could not time the engine's steps.")
        return []


def _time_steps(stage: TimingStage, abilities: Abilities) -> list[StepSample]:
    block_size = abilities.block_size
    wanted = {block_size, 0, *(abilities.lengths or (3, 1))}
    lengths = sorted((length for length in wanted if length <= block_size), reverse=True)
    room = stage.max_model_len - (len(lengths) * (_TIMED_STEPS + 1) + 2) * (block_size + 1)
    if room < 2:
        return []
    samples: list[StepSample] = []
    context = min(_SHORT_CONTEXT, room)
    most = stage.most_requests(all_tokens=_all_tokens(context, lengths), step_tokens=block_size + 1)
    for requests in sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0}):
        samples += _time_batch(stage, requests, context, lengths)
        if stage.most_on_any_rank(round(1000 * max(sample.seconds for sample in samples))) > _SLOW_STEP_MS:
            break
    context, lengths = min(_LONG_CONTEXT, room), [block_size, 0]
    most = stage.most_requests(all_tokens=_all_tokens(context, lengths), step_tokens=block_size + 1)
    if long_requests := min(_LONG_CONTEXT_REQUESTS, requests // 8 or 1, most):
        samples += _time_batch(stage, long_requests, context, lengths)
    return samples


def _all_tokens(context: int, lengths: list[int]) -> int:
    return context + (_TIMED_STEPS + 1) * (sum(lengths) + len(lengths) + 1)


def _time_batch(stage: TimingStage, requests: int, context: int, lengths: list[int]) -> list[StepSample]:
    # Each prompt ends in its own token, so that an MoE model spreads the batch over its experts.
    prompts = [[0] * (context - 1) + [(number + 1) * 7919 % stage.vocab_size] for number in range(requests)]
    samples = []
    with stage.cached(prompts, _all_tokens(context, lengths)) as batch:
        # The steps with no draft pass come last, since they leave nothing to verify.
        for length, draft in [*((length, True) for length in lengths), (0, False)]:
            context_tokens = batch.context_tokens
            ends = batch.run(_TIMED_STEPS + 1, length=length, draft=draft)  # the first only warms the shape
            seconds = statistics.median(end - start for start, end in pairwise(ends))
            size = {"requests": requests, "tokens": requests * (length + 1), "context_tokens": context_tokens}
            samples.append(StepSample(**size, drafted=draft, seconds=seconds))  # type: ignore[arg-type]
    return samples
