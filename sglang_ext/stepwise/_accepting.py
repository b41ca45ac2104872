"""Sampled requests. Plain decoding's sampler draws each slot's token, and a draft stands only if it is that token.

For drafts that were not sampled, no exact rule accepts more. A request with a seed also gets plain decoding's text.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative import eagle_utils

from dspark_plugin.runtime import Hook, hook, swapped
from sglang_ext._paths import SCHEDULER
from sglang_ext.launch import launch_of
from sglang_ext.worker import draw_each_slot

_UTILITIES = "sglang.srt.speculative.eagle_utils"
RELIES_ON = (Hook(f"{_UTILITIES}:sampling_argmax", "logits"),)

_samplers: list[Any] = []
"""That of this process's target, if the plugin schedules it. SGLang's function is not told whose logits it has."""


@hook(f"{SCHEDULER}.init_all_attention_backends")
def note_sampler(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    is_ours = launch_of(scheduler.server_args) is not None
    _samplers[:] = [scheduler.tp_worker.model_runner.sampling_pipeline.sampler] * is_ours


@hook(
    f"{_UTILITIES}:_tree_accept",
    "verify_input batch logits_output next_token_logits vocab_shard sampling_info candidates",
)
def accept(original: Callable[..., Any], **given: Any) -> Any:
    info, logits, (requests, width) = given["sampling_info"], given["next_token_logits"], given["candidates"].shape
    if not _samplers or info.facts.all_greedy:
        return original(**given)
    rows = torch.arange(requests, device=logits.device)
    drawn = draw_each_slot(_samplers[0], logits, info, rows, given["batch"].seq_lens, width=width, slots=width)
    if (ranks := get_dp_tp_group()).world_size > 1:
        ranks.broadcast(drawn, src=0)
    greedy = SamplingBatchInfo.greedy(requests, vocab_size=info.vocab_size, device=logits.device)
    with swapped(eagle_utils, "sampling_argmax", lambda logits: drawn):
        return original(**given | {"sampling_info": greedy})
