"""A cheap step for a loaded drafter that is not asked to draft."""

from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import DeferredWrites


def defer_context(runner: Any) -> None:
    """With more than one cache group, a freed block of the drafter's could by now be the target's."""
    speculator = runner.speculator
    if not (
        type(speculator).__name__ == "DSparkSpeculator"
        and len(runner.kv_cache_config.kv_cache_groups) == 1
        and runner.vllm_config.kv_transfer_config is None
    ):
        return
    propose, deferred = speculator.propose, DeferredWrites()

    def write(states: Tensor, positions: Tensor, slots: Tensor) -> None:
        drafter = speculator.model
        drafter.precompute_and_store_context_kv(drafter.combine_hidden_states(states), positions, slots)

    def propose_or_defer(*args: Any, **more: Any) -> Any:
        batch, taps = (args[0], args[4]) if len(args) > 4 else (None, None)  # a dummy run names its arguments
        if batch is None or not taps or batch.num_draft_tokens or more.get("num_speculative_tokens") != 0:
            deferred.flush()
            return propose(*args, **more)
        rows = batch.num_tokens
        written = speculator.block_tables.slot_mappings[0, :rows]
        deferred.add(write, torch.cat(taps, dim=-1)[:rows], batch.positions[:rows].clone(), written.clone())
        return speculator.draft_tokens[: batch.num_reqs]

    speculator.propose = propose_or_defer
