"""Keeping the size of a copy out of the work that verifies none.

vLLM's config names that size as the number of drafts, so vLLM would take it for every request in every step.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._launch import VllmLaunch, launch_of
from vllm_ext._scheduling import SHARE_OF_TOKENS, cut_drafts


def _widened_launch(vllm_config: Any) -> VllmLaunch | None:
    launch = launch_of(vllm_config)
    return launch if launch and launch.copy_size > launch.block_size else None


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
    if not (launch := _widened_launch(runner.vllm_config)):
        return original(runner, execute, sample, greedy)
    most_tokens = _most_verified_tokens(runner, launch)

    def execute_narrowed(step: Any) -> Any:
        if drafting := list(step.scheduled_spec_decode_tokens):
            cut_drafts(step, drafting, max(launch.block_size, math.ceil(most_tokens / len(drafting)) - 1))
        return execute(step)

    def sample_narrowed(masks: Any) -> Any:
        # vLLM warms up twice, and its kernel for masks is compiled for each number of rows that a request can have.
        return sample(_first_rows(masks, launch.block_size + 1) if masks and greedy else masks)

    return original(runner, execute_narrowed, sample_narrowed, greedy)


def _most_verified_tokens(runner: Any, launch: VllmLaunch) -> int:
    # Stock's warm-up has as many requests as fit a step with prompts of one token more than a block and its anchor.
    requests = warmup._cap_num_warmup_reqs(runner, runner.max_num_reqs, launch.block_size + 2)
    whole_blocks = requests * (launch.block_size + 1)
    if launch.mode is Mode.WHOLE:
        return whole_blocks
    most = max(whole_blocks, runner.max_num_tokens // SHARE_OF_TOKENS)
    return min(most, get_max_chunk_logits(runner.vocab_size)) if launch.mode is Mode.RAGGED else most


def make_masks(original: Callable[..., Any], scheduler: Any, step: Any) -> Any:
    """A grammar's masks go to every worker. Unless a constrained request holds a long copy, send only a block's."""
    masks = original(scheduler, step)
    if masks is None or not (launch := _widened_launch(scheduler.vllm_config)):
        return masks
    drafts = step.scheduled_spec_decode_tokens
    longest = max(len(drafts.get(request, ())) for request in masks.structured_output_request_ids)
    return masks if longest > launch.block_size else _first_rows(masks, launch.block_size + 1)


def _first_rows(masks: Any, rows: int) -> Any:
    words = masks.grammar_bitmask.shape[-1]
    by_request = masks.grammar_bitmask.reshape(len(masks.structured_output_request_ids), -1, words)
    return replace(masks, grammar_bitmask=by_request[:, :rows].reshape(-1, words))


def apply_masks(
    original: Callable[..., None], worker: Any, logits: Any, batch: Any, request_ids: list[str], bitmask: Any
) -> None:
    with swapped(worker, "mask_stride", len(bitmask) // max(len(request_ids), 1)):
        return original(worker, logits, batch, request_ids, bitmask)
