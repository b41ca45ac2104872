"""Sparing the drafter work: resting requests leave its pass, and in plain steps its upkeep is put off."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import BACKLOG_ROWS, BACKLOG_STEPS, Backlog


def is_ordinary(runner: Any) -> bool:
    """Nothing but vLLM's own speculator reads the batch's rows or the drafter's cache between two steps."""
    config, speculator = runner.vllm_config, runner.speculator
    parallel = config.parallel_config
    split = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    # Sharded sampling gives a request its rank by its place in the batch, which `without` would change.
    split = split or runner.batch_sharder is not None
    own = type(speculator) is DSparkSpeculator and hasattr(speculator.speculative_config, "dspark_description")
    return own and not split and speculator.draft_watermarker is None


def make_backlog(runner: Any) -> Backlog | None:
    speculator, config = runner.speculator, runner.vllm_config
    if not is_ordinary(runner) or config.kv_transfer_config is not None or runner.max_num_tokens < BACKLOG_ROWS:
        return None
    drafter = speculator.speculative_config.dspark_description
    if min(filter(None, drafter.backbone.windows), default=BACKLOG_STEPS + 1) <= BACKLOG_STEPS:
        return None

    def write(states: Tensor, positions: Tensor, slots: Tensor) -> None:
        rows = len(positions)
        speculator.context_positions[:rows], speculator._context_slot_mappings[:, :rows] = positions, slots
        with runner.draft_context():
            speculator._store_hidden_states(rows, None, [states])
            speculator._precompute_context_kv(0, rows)

    width = len(drafter.target_layer_ids) * drafter.target_hidden_size
    like = torch.empty(0, width, dtype=config.model_config.dtype, device=runner.device)
    return Backlog(write, like, len(speculator._context_slot_mappings))


def write_backlog_before_pauses(worker: Any) -> None:
    """While an engine is paused, its weights and its KV cache may be unmapped or replaced. So no rows may wait then.

    Each of vLLM's pauses ends by waiting for the device. A trainer may also put a worker to sleep with no pause.
    """
    for name in ("synchronize_device", "sleep", "discard"):
        if method := getattr(worker, name, None):  # another platform's worker may be unable to sleep
            setattr(worker, name, functools.partial(_after_backlog, worker, method))


def _after_backlog(worker: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (side := getattr(worker.model_runner, "dspark", None)) and side.backlog is not None:
        side.backlog.begin(())
    return method(*args, **kwargs)


def put_off(propose: Callable[..., Tensor], speculator: Any, backlog: Backlog, *given: Any, **more: Any) -> Tensor:
    """vLLM still works out where the rows belong."""
    with swapped(speculator, "_store_hidden_states", _nothing), swapped(speculator, "_precompute_context_kv", _nothing):
        drafts = propose(speculator, *given, **more)
    backlog.add(given[4], speculator.context_positions, speculator._context_slot_mappings)
    return drafts


def _nothing(*_: Any) -> None:
    return


def without(
    propose: Callable[..., Tensor], speculator: Any, resting: Collection[object], *given: Any, **more: Any
) -> Tensor:
    """Every request's context is stored, and then the others draft, as a batch of their last accepted tokens."""
    batch, metadata, slots, hidden, taps, sampled, rejected, *rest = given
    rows_np = np.flatnonzero([request not in resting for request in batch.req_ids])
    drafts = propose(speculator, *given, **more | {"num_speculative_tokens": 0})
    if not (count := len(rows_np)):
        return drafts
    rows = async_tensor_h2d(rows_np, device=drafts.device)
    last = batch.query_start_loc[rows + 1] - rejected[rows] - 1
    fewer = copy.copy(batch)
    fewer.num_reqs = fewer.num_tokens = count
    fewer.idx_mapping, fewer.positions = batch.idx_mapping[rows], batch.positions[last]
    fewer.num_scheduled_tokens = np.ones(count, np.int32)
    fewer.query_start_loc = torch.arange(count + 1, dtype=batch.query_start_loc.dtype, device=rows.device)
    fewer.seq_lens_cpu_upper_bound = batch.seq_lens_cpu_upper_bound[rows_np]
    for table in speculator.block_tables.input_block_tables:  # the next step gathers them afresh
        table[:count] = table[rows]
    states = hidden[last], [tap[last] for tap in taps]
    propose(speculator, fewer, metadata, slots, *states, sampled[rows], rejected.new_zeros(count), *rest, **more)
    for buffer in (speculator.draft_tokens, speculator.draft_token_confidence_probs):
        buffer[rows] = buffer[:count].clone()
    return drafts
