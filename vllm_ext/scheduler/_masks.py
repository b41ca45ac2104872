"""A grammar's masks go to every worker. Unless a constrained request holds a long copy, only a block's are sent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dspark_plugin.runtime import Hook, hook
from vllm_ext._names import SCHEDULED, SCHEDULER
from vllm_ext.launch import launch_of

RELIES_ON = (Hook(f"{SCHEDULED}:GrammarOutput", "structured_output_request_ids grammar_bitmask"),)


@hook(f"{SCHEDULER}.get_grammar_bitmask", "scheduler_output")
def make_masks(original: Callable[..., Any], scheduler: Any, step: Any) -> Any:
    masks = original(scheduler, step)
    if masks is None or not ((launch := launch_of(scheduler.vllm_config)) and launch.has_wide_steps):
        return masks
    drafts = step.scheduled_spec_decode_tokens
    longest = max(len(drafts.get(request, ())) for request in masks.structured_output_request_ids)
    return masks if longest > launch.block_size else first_mask_rows(masks, launch.block_size + 1)


def first_mask_rows(masks: Any, rows: int) -> Any:
    words = masks.grammar_bitmask.shape[-1]
    by_request = masks.grammar_bitmask.reshape(len(masks.structured_output_request_ids), -1, words)
    return replace(masks, grammar_bitmask=by_request[:, :rows].reshape(-1, words))
