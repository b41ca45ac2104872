"""Torch versions of the kernels that lay out a batch and record its results."""

import torch
from torch import Tensor

from vllm_ext.cpu._kernels._ragged import owners_and_offsets


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    starts = query_start_loc.tolist()
    states = torch.stack([idx_mapping, num_computed_tokens[idx_mapping], prefill_len[idx_mapping]], dim=1)
    for row, (state, done, prompt_len) in enumerate(states.tolist()):
        if done < prompt_len:
            end = done + starts[row + 1] - starts[row]
            input_ids[starts[row] : starts[row + 1]] = all_token_ids[state, done:end]
            upcoming = all_token_ids[state, end:prompt_len][: len(next_prefill_tokens)]
            next_prefill_tokens[:, state] = 0
            next_prefill_tokens[: len(upcoming), state] = upcoming


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    starts, done = query_start_loc[: len(idx_mapping) + 1], num_computed_tokens[idx_mapping]
    owners, offsets = owners_and_offsets(starts)
    pos[: len(owners)] = done[owners] + offsets
    seq_lens.zero_()[: len(done)] = done + starts.diff()


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    if num_new_sampled_tokens != 1:
        return NotImplemented
    owners, offsets = owners_and_offsets(cu_num_logits)
    from_end = cu_num_logits.diff()[owners] - offsets
    rows = query_start_loc[owners + 1] - from_end
    generated = seq_lens[owners] - from_end >= prefill_len[idx_mapping][owners]
    blocks = torch.cat([last_sampled_tokens[idx_mapping].view(-1, 1), draft_tokens[idx_mapping]], dim=1)
    input_ids[rows[generated]] = blocks[owners, offsets][generated].to(input_ids.dtype)
    return rows


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    owners, offsets = owners_and_offsets(cu_num_logits)
    return idx_mapping[owners], offsets.int()


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    if single_token:
        num_sampled.fill_(1)
    past_prompt = seq_lens[: len(idx_mapping)] >= prefill_len[idx_mapping]
    return num_sampled.mul_(past_prompt), (cu_num_logits.diff() - num_sampled) * past_prompt


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    if query_start_loc is None or draft_tokens is not None:  # an earlier pipeline stage
        return NotImplemented
    rows, offsets = (torch.arange(sampled_tokens.shape[1]) < num_sampled[:, None]).nonzero(as_tuple=True)
    states, tokens = idx_mapping[rows], sampled_tokens[rows, offsets]
    positions = total_len[states] + offsets
    fits = positions < all_token_ids.shape[1]  # a last block may overshoot the length limit
    all_token_ids[states[fits], positions[fits]] = tokens[fits].to(all_token_ids.dtype)
    last = offsets == num_sampled[rows] - 1
    last_sampled_tokens.view(-1)[states[last]] = tokens[last].to(last_sampled_tokens.dtype)
    if output_bin_counts is not None:
        output_bin_counts.index_put_((states, tokens), output_bin_counts.new_ones(()), accumulate=True)
    total_len[idx_mapping] += num_sampled
    num_computed_tokens[idx_mapping] += query_start_loc[: len(idx_mapping) + 1].diff() - num_rejected
