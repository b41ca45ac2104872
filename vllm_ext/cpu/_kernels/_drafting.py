"""Torch versions of the kernels that set up a draft pass and share out the verify budget."""

from typing import Any

import torch
from torch import Tensor

from vllm_ext.cpu._kernels._blocks import NO_SLOT
from vllm_ext.cpu._kernels._ragged import owners_and_offsets


def prepare_dflash_inputs(
    input_buffers: Any,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
    block_stride: int | None = None,
) -> None:
    if cp_size > 1:
        return NotImplemented
    requests = input_batch.num_reqs if num_reqs_override is None else num_reqs_override
    states, starts = input_batch.idx_mapping[:requests], input_batch.query_start_loc[: requests + 1]

    def slots(owners: Tensor, positions: Tensor) -> Tensor:
        blocks = block_table[owners, (positions // block_size).clamp(max=block_table.shape[1] - 1)].long()
        return torch.where(blocks != 0, blocks * (block_stride or block_size) + positions % block_size, NO_SLOT)

    def store(buffer: Tensor, values: Tensor, padding: int) -> None:
        buffer.fill_(padding)[: values.numel()] = values.flatten()

    # The context is the target's rows, less the rejected ones.
    owners, _ = owners_and_offsets(starts)
    kept_ends = starts[1:] - num_rejected[:requests]
    kept = torch.arange(len(owners)) < kept_ends[owners]
    positions = input_batch.positions[: len(owners)] * kept
    context_positions[: len(owners)] = positions
    context_slot_mapping[: len(owners)] = torch.where(kept, slots(owners, positions), NO_SLOT)

    # The block is the anchor and then masks, right after the context.
    rows = torch.arange(requests * num_query_per_req).view(requests, -1)
    positions = input_batch.positions[kept_ends - 1][:, None] + 1 + rows[0]
    tokens = torch.full_like(rows, parallel_drafting_token_id)
    tokens[:, 0] = torch.where(
        num_sampled[:requests] > 0, last_sampled.view(-1)[states], next_prefill_tokens.view(-1)[states]
    )
    store(input_buffers.input_ids, tokens, 0)
    store(input_buffers.positions, positions.clamp(max=max_model_len - 1), 0)
    store(input_buffers.is_padding, torch.zeros_like(rows), True)
    store(input_buffers.query_start_loc, rows[:, 0], rows.numel())
    store(input_buffers.seq_lens, (positions[:, -1] + 1).clamp(max=max_model_len), 0)
    store(query_slot_mapping, slots(torch.arange(requests)[:, None], positions), NO_SLOT)

    first = 0 if sample_from_anchor else 1
    store(sample_indices, rows[:, first:], 0)
    store(sample_pos, positions[:, first:] + 1 - first, 0)
    store(sample_idx_mapping, states[:, None].expand(-1, num_speculative_steps), -1)
    temperature[states], seeds[states] = input_temperature[states], input_seeds[states]


def assign_draft_token_budget(
    confidence_probs: Tensor, idx_mapping: Tensor, capacities: Tensor, draft_budget: int, survival: Tensor
) -> None:
    """As in the kernel, a tie goes to the earlier request and, within it, to the shallower slot."""
    block_size = confidence_probs.shape[1]
    survivals = confidence_probs[idx_mapping].numpy().cumprod(axis=1)  # torch would multiply in float64
    ranked = torch.where(torch.arange(block_size) < capacities[:, None], torch.from_numpy(survivals), -1)
    admitted = ranked.flatten().argsort(descending=True, stable=True)[:draft_budget]
    capacities.copy_(torch.bincount(admitted // block_size, minlength=len(capacities)))
