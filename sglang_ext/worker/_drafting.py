"""The draft pass of a planned step: for only some of the requests, for a narrower step, or left out."""

import copy
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.speculative.dspark_components.dspark_draft import resolve_draft_params
from sglang.srt.speculative.dspark_components.dspark_planner import alloc_verify_window
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.device import Backlog, StepClock
from sglang_ext._paths import ARGS, DSPARK, INJECTOR, MODEL, WORKER
from sglang_ext.worker._laws import spare

RELIES_ON = (
    Hook(
        ARGS,
        "enable_hierarchical_cache enable_unified_cache_external_linker enable_unified_memory enable_lmcache "
        "enable_flexkv radix_cache_backend disaggregation_decode_enable_offload_kvcache",
    ),
    Hook(MODEL, "model_is_mrope"),
    Hook("sglang.srt.mem_cache.kv.alloc.id_space:IdSpaceKind", "SLIDING_WINDOW"),
    Hook("sglang.srt.speculative.dflash_info_v2:DFlashDraftInputV2", "bonus_tokens nxt_kv_lens_cpu"),
    Hook(WORKER, "_draft_is_moe _sharded_accept _acceptance_estimator _draft_context draft_model_runner"),
    Hook(
        f"{DSPARK}.dspark_planner:alloc_verify_window",
        "batch bs device verify_num_draft_tokens block_pos_offsets model_runner seq_lens_cpu",
    ),
    Hook(f"{DSPARK}.dspark_draft:resolve_draft_params", "sampling_info bs device"),
    Hook(f"{INJECTOR}.inject_target_hidden", "target_hidden cache_loc positions"),
    Hook(INJECTOR, "ids_for swa_ring_size"),
)

# With any of these, something beside the worker moves the drafter's cache or copies it.
_READERS_OF_THE_CACHE = (
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "enable_lmcache",
    "enable_flexkv",
    "radix_cache_backend",
    "disaggregation_decode_enable_offload_kvcache",
)


def _is_ordinary(worker: Any) -> bool:
    if (runner := worker.draft_model_runner) is None:
        return False
    own_positions = getattr(worker.draft_model, "is_mrope_enabled", False) or runner.model_config.model_is_mrope
    return not (worker._draft_is_moe or own_positions)


def can_leave_requests_out(worker: Any) -> bool:
    return _is_ordinary(worker) and not worker._sharded_accept and worker._acceptance_estimator is None


def make_backlog(worker: Any, args: Any, clock: StepClock) -> Backlog | None:
    if not _is_ordinary(worker):
        return None
    injector, target = worker._kv_injector, worker.model_runner
    slides = worker.draft_model_runner.runner_ids.space(IdSpaceKind.SLIDING_WINDOW) or injector.swa_ring_size
    # A server that only decodes fills the cache by transfers, and copies it to the host when it retracts a request.
    shared = args.disaggregation_mode == "decode" or any(getattr(args, name) for name in _READERS_OF_THE_CACHE)
    if slides or shared:
        return None

    def write(states: Tensor, positions: Tensor, slots: Tensor) -> None:
        with clock.upkeep(), worker._draft_context():
            injector.inject_target_hidden(target_hidden=states, cache_loc=slots[0], positions=positions)

    width = len(target.spec_aux_config.dflash_target_layer_ids) * target.model_config.hidden_size
    return Backlog(write, torch.empty(0, width, dtype=target.dtype, device=worker.device))


def with_own_window(side: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The drafter fills a whole block, whatever the step's width."""
    batch, draft_input = given["batch"], given["draft_input"]
    window = alloc_verify_window(
        batch=batch,
        bs=given["bs"],
        device=given["device"],
        verify_num_draft_tokens=len(side.block_offsets),
        block_pos_offsets=side.block_offsets,
        model_runner=side.worker.model_runner,
        seq_lens_cpu=draft_input.nxt_kv_lens_cpu if batch.seq_lens_cpu is None else batch.seq_lens_cpu,
    )
    return given | {"verify_window": window, "anchor_prepared": False}


def for_rows(
    propose: Callable[..., Any], side: Any, rows_np: NDArray[np.intp], slots: int, given: dict[str, Any]
) -> Any:
    """A proposal for the whole batch, in which only those rows draft. The rest hold token 0, with no confidence."""
    batch, draft_input, info, requests = given["batch"], given["draft_input"], given["sampling_info"], given["bs"]
    rows, anchors = async_h2d(rows_np.tolist(), dtype=torch.int64, device=given["device"]), draft_input.bonus_tokens
    fewer = {
        "batch": _of_rows(batch, rows, rows_np, ("seq_lens", "req_pool_indices"), "seq_lens_cpu"),
        "draft_input": _of_rows(draft_input, rows, rows_np, ("bonus_tokens",), "nxt_kv_lens_cpu"),
        "sampling_info": _of_rows(info, rows, rows_np, ("temperatures", "top_ks")),
        "bs": len(rows_np),
    }
    proposal = propose(**with_own_window(side, given | fewer))

    def spread(own: Tensor | None, rest: float = 0) -> Any:
        return None if own is None else own.new_full((requests, *own.shape[1:]), rest).index_copy_(0, rows, own)

    block, logits = proposal.draft_block, None
    tokens, block_ids = spread(block.draft_tokens), spread(proposal.draft_block_ids)
    block_ids[:, 0] = anchors.view(-1)
    if block.corrected_logits is not None and not info.facts.all_greedy:
        # Token 0 is then a true draw from its row, and may be verified like any other.
        # They get the step's own width at once, since the spare buffer cannot be resized into itself.
        logits = spare(block.corrected_logits, requests, slots).fill_(-torch.inf)
        logits[..., 0] = 0
        logits[:, : tokens.shape[1]].index_copy_(0, rows, block.corrected_logits[:, :slots])
    params = resolve_draft_params(sampling_info=info, bs=requests, device=rows.device)
    block = msgspec.structs.replace(
        block,
        draft_tokens=tokens,
        corrected_logits=logits,
        greedy_mask=params.greedy_mask,
        temperatures=spread(block.temperatures, 1),
    )
    return msgspec.structs.replace(
        proposal,
        draft_block_ids=block_ids,
        draft_block=block,
        confidence=spread(proposal.confidence),
        confidence_raw=spread(proposal.confidence_raw, -torch.inf),
    )


def _of_rows(owner: Any, rows: Tensor, rows_np: NDArray[np.intp], on_device: tuple[str, ...], *on_host: str) -> Any:
    own = copy.copy(owner)
    for names, index in ((on_device, rows), (on_host, torch.from_numpy(rows_np))):
        for name in names:
            if (values := getattr(owner, name)) is not None:
                setattr(own, name, values[index])
    return own
