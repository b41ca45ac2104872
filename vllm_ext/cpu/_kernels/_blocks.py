"""Torch versions of the kernels that keep block tables and other per-request rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ext.cpu._kernels._ragged import owners_and_offsets

NO_SLOT = -1


def gather_block_tables(
    self: Any,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if out is not None:
        return NotImplemented
    requests = len(idx_mapping)
    for group, gathered in enumerate(self.input_block_tables):
        owned = self.num_blocks.gpu[group, idx_mapping][:, None]
        columns = torch.arange(int(owned.max()) if requests else 0)
        blocks = self.block_tables[group].gpu[idx_mapping, : len(columns)]
        if num_computed_tokens is not None and (reach := self._sliding_window_reach[group]):
            behind_window = (num_computed_tokens[idx_mapping][:, None] - reach) // self.block_sizes[group]
            blocks *= columns >= behind_window
        rows = gathered[:requests, : len(columns)]
        rows.copy_(torch.where(columns < owned, blocks, rows))
        gathered[requests : max(num_reqs_padded, self._num_dirty_rows)] = 0
    self._num_dirty_rows = requests
    return tuple(gathered[:num_reqs_padded] for gathered in self.input_block_tables)


def compute_slot_mappings(
    self: Any,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    if out is not None or self.cp_size > 1 or not all(self._slot_mapping_enabled) or (idx_mapping < 0).any():
        return NotImplemented
    owners, _ = owners_and_offsets(query_start_loc[: len(idx_mapping) + 1])
    states, positions = idx_mapping[owners], positions[: len(owners)]
    self.slot_mappings.fill_(NO_SLOT)
    for slots, table, size in zip(self.slot_mappings, self.block_tables, self.block_sizes, strict=True):
        slots[: len(owners)] = table.gpu[states, positions // size].long() * size + positions % size
    return self.slot_mappings[:, :num_tokens_padded]


def apply_write(self: Any) -> None:
    if not self._staged_write_indices:
        return
    flat, row_stride = self.gpu.numpy().reshape(-1), self.gpu.stride(0)
    contents = np.concatenate([np.asarray(chunk).astype(flat.dtype) for chunk in self._staged_chunks()])
    pieces = np.split(contents, self._staged_write_cu_lens[:-1])
    for row, column, piece in zip(self._staged_write_indices, self._staged_write_starts, pieces, strict=True):
        start = row * row_stride + column
        flat[start : start + len(piece)] = piece
    self.clear_staged_writes()


def apply_writes(self: Any, tensors: Sequence[Any], output_ptrs: Tensor, output_strides: Tensor) -> None:
    for tensor in tensors:
        apply_write(tensor)
