"""Torch versions of the sampling and rejection kernels."""

import math
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ext.cpu._kernels import _noise


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    temperatures = temperature[expanded_idx_mapping]
    logits /= torch.where(temperatures == 0, 1, temperatures)[:, None]


def greedy_argmax(logits: Tensor) -> Tensor:
    """NaN counts as -inf. NumPy's argmax is several times as fast as torch's."""
    values = logits.float().numpy()
    best = values.argmax(axis=-1)
    if np.isnan(np.take_along_axis(values, best[..., None], axis=-1)).any():
        best = np.where(np.isnan(values), -np.inf, values).argmax(axis=-1)
    return torch.from_numpy(best)


def _draw(logits: Tensor, seed: int, position: int, *, drafting: bool = False) -> int:
    return _noise.draw(logits.float().numpy(), seed, position, drafting=drafting)


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if use_fp64 or logits_cache_source is not None or logits_cache_row_mapping is not None:
        return NotImplemented
    if bias is not None:
        logits = logits + bias
    live = expanded_idx_mapping >= 0
    temperatures, seeds = temperature[expanded_idx_mapping] * live, seed[expanded_idx_mapping]
    if logits_cache is not None and logits_cache_col is not None:
        slots = logits_cache_col.expand(len(logits)).long()
        # Row by row, since torch would index each number on its own.
        for state, slot, own in zip(expanded_idx_mapping.tolist(), slots.tolist(), logits, strict=True):
            if state >= 0:
                logits_cache[state, slot, : len(own)] = own
        seeds = seeds ^ slots << 32  # fresh noise when a position is drafted again from another slot
    sampled = greedy_argmax(logits)
    for row in temperatures.nonzero().flatten().tolist():
        scaled = logits[row].float() / temperatures[row] if apply_temperature else logits[row]
        sampled[row] = _draw(scaled, int(seeds[row]), int(pos[row]), drafting=is_drafting)
    return sampled


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    pos = positions[logits_indices]
    anchored_in_prompt = pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    return input_ids[logits_indices].masked_fill_(anchored_in_prompt & (expanded_local_pos > 0), -1), pos


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: Tensor | None = None,
    watermarking: Tensor | None = None,
    watermarking_skip_mask: Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    other_rule = fly_window_size or synthetic_conditional_rates is not None
    if other_rule or use_fp64 or contexts is not None:
        return NotImplemented
    cache = draft_logits_cache  # releases differ in what they make of one with a narrower vocabulary
    if cache is not None and (cache.row_mapping is not None or cache.values.shape[-1] < target_logits.shape[1]):
        return NotImplemented
    starts, tokens, positions = cu_num_logits.tolist(), draft_sampled.tolist(), pos.tolist()
    best = greedy_argmax(target_logits).tolist()
    temperatures, seeds = temperature[idx_mapping].tolist(), seed[idx_mapping].tolist()
    draft_temperature = temperature if draft_temperature is None else draft_temperature
    emitted = []
    for request, state in enumerate(idx_mapping.tolist()):
        rows = slice(starts[request], starts[request + 1])
        drafts = tokens[rows][1:]
        if temperatures[request] == 0:
            agreed = next((k for k, draft in enumerate(drafts) if draft != best[rows][k]), len(drafts))
            emitted.append(best[rows][: agreed + 1])
            continue
        draft_logits = None
        if draft_logits_cache is not None:
            draft_logits = draft_logits_cache.values[state, : len(drafts), : target_logits.shape[1]]
            draft_logits = draft_logits.float() / draft_temperature[state]
        verify = _verify_as_a_block if use_block_verification else _verify_in_turn
        emitted.append(verify(target_logits[rows], draft_logits, drafts, seeds[request], positions[rows]))
    padded = [block + [0] * (num_speculative_steps + 1 - len(block)) for block in emitted]
    return torch.tensor(padded), torch.tensor([len(block) for block in emitted], dtype=torch.int32)


def _verify_in_turn(
    target_logits: Tensor,  # [drafts + 1, vocab]
    draft_logits: Tensor | None,  # [drafts, vocab]; None for greedy drafts
    drafts: list[int],  # -1 where a slot holds no draft
    seed: int,
    positions: list[int],
) -> list[int]:
    """The accepted drafts and one more token."""
    accepted = 0
    for draft in drafts:
        if draft < 0:
            break
        target_logprobs = target_logits[accepted].float().log_softmax(-1)
        draft_logprobs = None if draft_logits is None else draft_logits[accepted].log_softmax(-1)
        log_ratio = target_logprobs[draft] - (0 if draft_logprobs is None else draft_logprobs[draft])
        if not log_ratio > math.log(_noise.uniform(seed, positions[accepted])):
            if draft_logprobs is None:
                residual = target_logprobs.index_fill(0, torch.tensor(draft), -torch.inf)
            else:
                covered = (draft_logprobs - target_logprobs).exp()
                residual = torch.where(covered < 1, target_logprobs + torch.log1p(-covered), -torch.inf)
            return [*drafts[:accepted], _draw(residual, seed, positions[accepted])]
        accepted += 1
    return [*drafts[:accepted], _draw(target_logits[accepted], seed, positions[accepted])]


def _verify_as_a_block(
    target_logits: Tensor, draft_logits: Tensor | None, drafts: list[int], seed: int, positions: list[int]
) -> list[int]:
    """The same under block verification, which keeps the longest prefix that passes a test of its own."""
    drafts = list(takewhile(lambda draft: draft >= 0, drafts))
    count, slots = len(drafts), np.arange(len(drafts))
    target = target_logits[:count].float().softmax(-1).numpy()
    if draft_logits is None:
        drafter = np.zeros_like(target)
        drafter[slots, drafts] = 1
    else:
        drafter = draft_logits[:count].softmax(-1).numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = (target[slots, drafts] / drafter[slots, drafts]).tolist()
        weights = list(accumulate(ratios, lambda weight, ratio: min(weight * ratio, 1.0), initial=1.0))
        if not count or _noise.uniform(seed ^ count - 1 << 32, positions[count - 1]) <= weights[count]:
            return [*drafts, _draw(target_logits[count], seed, positions[count])]
        for kept in reversed(range(count)):
            residual = np.maximum(weights[kept] * target[kept] - drafter[kept], 0)
            mass = float(residual.sum())
            if (
                not kept
                or _noise.uniform(seed ^ kept - 1 << 32, positions[kept - 1]) * (mass + 1 - weights[kept]) <= mass
            ):
                break
        return [*drafts[:kept], _draw(torch.from_numpy(np.log(residual)), seed, positions[kept])]
