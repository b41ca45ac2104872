"""Keeping the size of a copy out of the work that verifies none.

vLLM's config names that size as the number of drafts, so vLLM would take it for every request in every step.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._names import GPU
from vllm_ext.launch import VllmLaunch, launch_of
from vllm_ext.scheduler import WIDE_STEP_DIVISOR, cut_drafts, first_mask_rows

_MASKS = f"{GPU}.structured_outputs:StructuredOutputsWorker"
RELIES_ON = (
    Hook(f"{GPU}.spec_decode.rejection_sampler:get_max_chunk_logits", "vocab_size"),
    Hook(_MASKS, "mask_stride"),
)


@hook(f"{GPU}.warmup:_warmup_kernels", "model_runner worker_execute_model worker_sample_tokens greedy")
def warm_up(
    original: Callable[..., None],
    runner: Any,
    execute: Callable[[Any], Any],
    sample: Callable[[Any], Any],
    greedy: bool = False,
) -> None:
    """Verify no more tokens in a step than serving can, because vLLM keeps the warm-up's peak of memory free for good.

    Its steps of one or two requests stay whole, so the kernels are still compiled for a copy's size.
    """
    if not (launch := launch_of(runner.vllm_config)):
        return original(runner, execute, sample, greedy)
    most_tokens = _most_verified_tokens(runner, launch)

    def execute_narrowed(step: Any) -> Any:
        if drafting := list(step.scheduled_spec_decode_tokens):
            length = max(launch.block_size, math.ceil(most_tokens / len(drafting)) - 1)
            cut_drafts(step, dict.fromkeys(drafting, length))
        return execute(step)

    def sample_narrowed(masks: Any) -> Any:
        # vLLM warms up twice, and its kernel for masks is compiled for each number of rows that a request can have.
        return sample(first_mask_rows(masks, launch.block_size + 1) if masks and greedy else masks)

    matcher = getattr(runner.rejection_sampler, "dspark", None)
    # Its requests have no seeds. They count as holding lookups, so that the kernels for matching are compiled too.
    with swapped(matcher, "may_hold_lookup", np.ones(runner.max_num_reqs, bool)) if matcher else nullcontext():
        return original(runner, execute_narrowed, sample_narrowed, greedy)


def _most_verified_tokens(runner: Any, launch: VllmLaunch) -> int:
    # Stock's warm-up has as many requests as fit a step with prompts of one token more than a block and its anchor.
    requests = warmup._cap_num_warmup_reqs(runner, runner.max_num_reqs, launch.block_size + 2)
    whole_blocks = requests * (launch.block_size + 1)
    if launch.mode is Mode.WHOLE:
        return whole_blocks
    most = max(whole_blocks, runner.max_num_tokens // WIDE_STEP_DIVISOR)
    return min(most, get_max_chunk_logits(runner.vocab_size)) if launch.mode is Mode.RAGGED else most


@hook(f"{_MASKS}.apply_grammar_bitmask", "logits input_batch grammar_req_ids grammar_bitmask")
def apply_masks(
    original: Callable[..., None], worker: Any, logits: Any, batch: Any, request_ids: list[str], bitmask: Any
) -> None:
    with swapped(worker, "mask_stride", len(bitmask) // max(len(request_ids), 1)):
        return original(worker, logits, batch, request_ids, bitmask)
