"""Putting the plugin's side of a worker to use once vLLM has warmed it, and telling the engine core what it can do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.device import BACKLOG_ROWS, BACKLOG_STEPS, Backlog, DeviceGuard, hardware_name
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.scheduler import Abilities, Drafting
from dspark_plugin.scheduler.cost import Graphs
from vllm_ext._names import RUNNER, SPECULATOR, VERIFIER
from vllm_ext.launch import steps_in_lockstep
from vllm_ext.worker._graphs import captured, wide_buckets
from vllm_ext.worker._speculator import PlannedSpeculator

RELIES_ON = (
    Hook(RUNNER, "adaptive_verification rejection_sampler attn_groups kv_cache_config batch_sharder draft_context"),
    Hook(VERIFIER, "enable_adaptive_verification"),
    Hook(SPECULATOR, "draft_attn_layer_names use_confidence_head"),
    Hook("vllm.v1.worker.gpu_worker:Worker", "model_runner synchronize_device sleep discard"),
    Hook("vllm.v1.kv_cache_interface:KVCacheSpec", "page_size_bytes"),
    Hook("vllm.v1.kv_cache_interface:KVCacheGroup", "kv_cache_specs block_size"),
)


@dataclass(frozen=True, kw_only=True)
class Readiness:
    mode: Mode
    reason: str
    abilities: Abilities
    graphs: Graphs
    has_buffers: bool
    has_confidence_head: bool
    drafter_kv_share: float
    max_logits: int | None
    hardware: str
    attention: str


def get_ready(worker: Any) -> Readiness | None:
    """Earlier pipeline stages do not sample, and return None."""
    runner, spec = worker.model_runner, worker.vllm_config.speculative_config
    if runner.speculator is None:
        return None
    launch, graphs, manager = spec.dspark_launch, captured(runner), runner.adaptive_verification
    light, matcher = runner.speculator.light, runner.rejection_sampler.dspark
    # The verifier was made before a back end could refuse ragged batches.
    runner.rejection_sampler.enable_adaptive_verification = launch.mode is Mode.RAGGED
    if (side := vars(runner).pop("dspark_buffers", None)) and launch.mode is not Mode.WHOLE:
        runner.dspark = runner.speculator.dspark = runner.cudagraph_manager.dspark = side
        side.manager, side.graphs = manager, graphs
        if matcher:
            matcher.may_hold_lookup, matcher.drawn_slots = side.may_hold_lookup, side.device_step.drawn_slots
            matcher.drafter_slots = side.drafter_slots
        side.shortlist = light and light.heads
        with DeviceGuard():  # it is not made with the weights, which a sleeping engine may discard
            side.backlog = _make_backlog(worker)
    abilities = Abilities(
        block_size=launch.block_size,
        ragged=launch.mode is Mode.RAGGED,
        drafting=Drafting.ALWAYS if launch.has_drafter and steps_in_lockstep(spec) else Drafting.AT_END,
        has_drafter=launch.has_drafter,
        lengths=tuple(width - 1 for width in graphs.widths),
        may_rest=_is_ordinary(runner),
        copy_size=launch.copy_size,
        wide_buckets=wide_buckets(runner),
        # A short block's other slots are verified as a lookup's are, which takes the matcher.
        light_passes=tuple(
            each for each in runner.speculator.light_passes if matcher or each.slots == launch.block_size
        ),
        drafts_stepwise=runner.speculator.drafts_stepwise,
        vocab_size=runner.vocab_size,
        may_drop_upkeep=bool(side and side.backlog and worker.vllm_config.kv_events_config is None),
    )
    return Readiness(
        mode=launch.mode,
        reason=launch.reason,
        abilities=abilities,
        graphs=graphs,
        has_buffers=hasattr(runner, "dspark"),
        has_confidence_head=getattr(runner.speculator, "use_confidence_head", False),
        drafter_kv_share=_drafter_kv_share(runner) if launch.has_drafter else 0.0,
        max_logits=manager.max_logits if manager else None,
        hardware=hardware_name(runner.device),
        attention="+".join(sorted({group.backend.get_name() for groups in runner.attn_groups for group in groups})),
    )


def _is_ordinary(runner: Any) -> bool:
    """Nothing but vLLM's own speculator reads the batch's rows or the drafter's cache between two steps."""
    parallel, speculator = runner.vllm_config.parallel_config, runner.speculator
    is_split = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    # Sharded sampling gives a request its rank by its place in the batch, which resting requests would change.
    is_split = is_split or runner.batch_sharder is not None
    is_known = type(speculator) is PlannedSpeculator and hasattr(speculator.speculative_config, "dspark_description")
    return is_known and not is_split and speculator.draft_watermarker is None


def _make_backlog(worker: Any) -> Backlog | None:
    runner, config = worker.model_runner, worker.vllm_config
    if not _is_ordinary(runner) or config.kv_transfer_config is not None or runner.max_num_tokens < BACKLOG_ROWS:
        return None
    drafter = config.speculative_config.dspark_description
    if min(filter(None, drafter.backbone.windows), default=BACKLOG_STEPS + 1) <= BACKLOG_STEPS:
        return None

    def write(states: Tensor, positions: Tensor, slots: Tensor) -> None:
        with runner.draft_context():
            runner.speculator.write_upkeep(states, positions, slots)

    def write_before(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        backlog.begin(())
        return method(*args, **kwargs)

    width = len(drafter.target_layer_ids) * drafter.target_hidden_size
    like = torch.empty(0, width, dtype=config.model_config.dtype, device=runner.device)
    backlog = Backlog(write, like, len(runner.speculator._context_slot_mappings))
    # While an engine is paused, its weights and its KV cache may be unmapped or replaced, so no rows may wait then.
    # Each of vLLM's pauses ends by waiting for the device. A trainer may also put a worker to sleep with no pause.
    for name in ("synchronize_device", "sleep", "discard"):
        if method := getattr(worker, name, None):  # another platform's worker may be unable to sleep
            setattr(worker, name, functools.partial(write_before, method))
    return backlog


def _drafter_kv_share(runner: Any) -> float:
    """The bytes of a token in the drafter's layers, over those in the target's."""
    groups = runner.kv_cache_config.kv_cache_groups
    sizes = {
        name: spec.page_size_bytes / each.block_size for each in groups for name, spec in each.kv_cache_specs.items()
    }
    drafter = sum(sizes.get(layer, 0) for layer in runner.speculator.draft_attn_layer_names)
    return drafter / max(sum(sizes.values()) - drafter, 1)
