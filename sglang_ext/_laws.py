"""The logits that sampled drafts were drawn from, where a step changes the block that the drafter wrote.

They span the vocabulary for every slot, so no step allocates them. It edits the drafter's own, or one spare buffer.
"""

from typing import Any

import torch
from sglang.srt.runtime_context import get_buffer, get_schedule, get_server_args, get_spec
from torch import Tensor

from sglang_ext._launch import SglangLaunch, launch_of
from sglang_ext._widths import wide_requests


def needs_spare(launch: SglangLaunch, block_size: int) -> bool:
    """Whether the launch may draft for a step of another width, or for only some of its requests."""
    options = launch.settings.options
    return bool(launch.widths(block_size)) and (options.policy != "plain" or options.control)


def spare_rows(launch: SglangLaunch, block_size: int) -> int:
    wide_rows = wide_requests(block_size, launch.copy_size + 1) * launch.copy_size
    return max(get_schedule().max_running_requests * block_size, wide_rows)


def make_spare(launch: SglangLaunch, worker: Any) -> None:
    if needs_spare(launch, worker.gamma):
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


def make_certain(logits: Tensor, tokens: Tensor, where: Tensor) -> None:
    """In place, put all of a slot's law on its token. `tokens` is [requests, slots], and `where` broadcasts to that."""
    tokens, where = tokens[..., None], where[..., None]
    own = logits.gather(2, tokens).masked_fill_(where, 0)
    logits.masked_fill_(where, -torch.inf).scatter_(2, tokens, own)
