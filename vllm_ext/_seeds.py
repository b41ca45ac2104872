"""A seeded request gets plain decoding's text, whatever was drafted and however its blocks were cut.

Plain decoding draws each token with noise that is keyed by the seed and the position. Rejection sampling has the same
law, but spends other noise. So for such a request every verified position is drawn as plain decoding would draw it,
and a draft is accepted only if it is that token. That is also what rejection sampling comes to for a copy, whose law
is all on one token. So a copy takes the same path, and needs no logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from dspark_plugin.runtime import swapped
from vllm_ext._launch import EXACT_REJECTION


def create_sampler(
    original: Callable[..., None], verifier: Any, sampler: Any, spec_config: Any, *rest: Any, **kwargs: Any
) -> None:
    original(verifier, sampler, spec_config, *rest, **kwargs)
    # A watermark has noise of its own, and the other rules accept what plain decoding would not draw.
    exact = spec_config.rejection_sample_method in EXACT_REJECTION and verifier.watermark_key is None
    verifier.dspark_launch = getattr(spec_config, "dspark_launch", None) if exact else None


def verify(original: Callable[..., Any], verifier: Any, *arguments: Any) -> Any:
    if not (launch := verifier.dspark_launch):
        return original(verifier, *arguments)
    logits, draft_logits, _, _, _, idx_mapping, idx_mapping_np = arguments[:7]
    states, matching, side = verifier.sampler.sampling_states, None, vars(verifier).get("dspark")
    if states.any_explicit_seed(idx_mapping_np):
        matching = async_tensor_h2d(states.seeds_set[idx_mapping_np], device=logits.device)
    if launch.copy_size and draft_logits is not None and states.temperature.np[idx_mapping_np].any():
        copied = side.copied[idx_mapping] > 0 if side else torch.zeros_like(idx_mapping, dtype=torch.bool)
        matching = copied if matching is None else matching | copied
    if matching is None:
        return original(verifier, *arguments)
    sample = functools.partial(_sample, rejection_sampler.rejection_sample, matching, launch.block_size)
    with swapped(rejection_sampler, "rejection_sample", sample):
        return original(verifier, *arguments)


def _sample(
    reject: Callable[..., tuple[Tensor, Tensor]], matching: Tensor, block_size: int, *arguments: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """[requests, slots + 1] tokens, and how many of each request's count. Each path skips what the other is for."""
    logits, draft_logits, inputs, starts, positions, requests, states, slots, temperatures, seeds = arguments[:10]
    by_state = torch.zeros_like(temperatures, dtype=torch.bool).index_put_((requests,), matching)
    drafters_own = inputs.masked_fill(slots > block_size * ~by_state[states], -1)
    tokens, counts = reject(logits, draft_logits, drafters_own, *arguments[3:], **options)
    noise = {"apply_temperature": False, "is_drafting": False, "use_fp64": options["use_fp64"]}
    drawn = gumbel.gumbel_sample(logits, states, temperatures * by_state, seeds, positions, **noise)
    rows = starts[:-1, None] + torch.arange(tokens.shape[1], device=starts.device)
    verified, rows = rows < starts[1:, None], rows.clamp_(max=len(drawn) - 1)
    # Each row's input is the draft for the row before it.
    accepted = ((drawn[rows[:, :-1]] == inputs[rows[:, 1:]]) & verified[:, 1:]).cumprod(dim=1).sum(dim=1)
    return drawn[rows].where(matching[:, None], tokens), (accepted + 1).where(matching, counts).to(counts.dtype)


def note_seeds(
    original: Callable[..., None], speculator: Any, input_batch: Any, num_sampled: Any, num_rejected: Any, sampler: Any
) -> None:
    original(speculator, input_batch, num_sampled, num_rejected, sampler)
    if (seeded := getattr(speculator, "dspark_seeded", None)) is not None:
        async_tensor_h2d(sampler.sampling_states.seeds_set.astype("int64"), out=seeded)


def draft_slot(
    original: Callable[..., Tensor],
    speculator: Any,
    logits: Tensor,
    idx_map: Tensor,
    sample_pos: Tensor,
    step: int,
    *rest: Any,
) -> Tensor:
    """A sampled draft that shares the target's noise is mostly the target's token. No output depends on this.

    vLLM keeps the two apart by moving a draft's position and mixing its slot into the seed. Both are undone here.
    """
    if (seeded := getattr(speculator, "dspark_seeded", None)) is None:
        return original(speculator, logits, idx_map, sample_pos, step, *rest)
    positions = sample_pos - seeded[idx_map] * gumbel._DRAFT_NOISE_SALT.value
    with swapped(speculator, "seeds", speculator.seeds ^ seeded * (step << 32)):
        return original(speculator, logits, idx_map, positions, step, *rest)


def share_noise(speculator: Any) -> None:
    """Before the drafter's graphs are captured, since they read this buffer."""
    exact = speculator.speculative_config.rejection_sample_method in EXACT_REJECTION
    if exact and speculator.draft_logits is not None and speculator.draft_watermarker is None:
        speculator.dspark_seeded = torch.zeros_like(speculator.seeds)
