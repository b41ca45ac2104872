"""The logits that sampled drafts were drawn from, where a step changes the block that the drafter wrote.

They span the vocabulary for every slot, so no step allocates them. It edits the drafter's own, or one spare buffer.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_buffer, get_server_args, get_spec
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from torch import Tensor

from dspark_plugin.runtime import Hook, hook
from sglang_ext._paths import CONTEXT, SCHEDULER
from sglang_ext.launch import launch_of, needs_spare, spare_rows

RELIES_ON = (Hook(f"{CONTEXT}:get_buffer", "name factory"),)


@hook(f"{SCHEDULER}.init_all_attention_backends")
def make_buffers(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    launch, worker = launch_of(scheduler.server_args), scheduler.draft_worker
    if launch and isinstance(worker, DSparkWorkerV2) and worker._hosts_draft and needs_spare(launch, worker.gamma):
        model = worker.model_runner.model_config
        dtype = worker.draft_model.markov_head.step_logits_dtype(torch.promote_types(model.dtype, torch.bfloat16))
        spare(torch.empty(0, 0, model.vocab_size, dtype=dtype, device=worker.device), 0, 0)


def spare(like: Tensor, requests: int, slots: int) -> Tensor:
    """[requests, slots, vocabulary], unwritten. Every call returns the same memory."""
    vocab_size = like.shape[2]

    def allocate() -> Tensor:
        launch = launch_of(get_server_args())
        assert launch is not None
        return like.new_empty(spare_rows(launch, get_spec().speculative_num_draft_tokens - 1) * vocab_size)

    buffer = get_buffer(f"dspark_plugin_logits_{like.dtype}", allocate)
    return buffer[: requests * slots * vocab_size].view(requests, slots, vocab_size)


def with_slots(logits: Tensor, slots: int) -> Tensor:
    """Contiguous, and with that many slots for each request. Those that `logits` lacks are unwritten."""
    if logits.shape[1] == slots:
        return logits
    resized, kept = spare(logits, len(logits), slots), min(slots, logits.shape[1])
    resized[:, :kept] = logits[:, :kept]
    return resized
