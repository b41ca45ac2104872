"""Readying a process that runs the model."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_schedule, get_server_args

from dspark_plugin.cpu import prepare_interpreter
from dspark_plugin.runtime import Hook, cpu_captures_graphs, cpu_interprets_all_kernels, install
from sglang_ext._paths import STEPWISE
from sglang_ext.cpu._collectives import register_collectives
from sglang_ext.cpu._families import FAMILY_HOOKS, bind_triton_kernels
from sglang_ext.cpu._trees import tree_hooks

_DEFAULT_KV_BYTES = 2 * 2**30

_KERNELS = "sglang.kernels.ops.speculative.dspark"
_DRAFTER = "sglang.srt.models.dspark"
_HOOKS = (
    Hook(
        "sglang.srt.model_executor.model_runner:adjust_config_with_unaligned_cpu_tp",
        "model_config",
        f"{__name__}:unpadded",
    ),
    Hook("sglang.srt.utils.numa_utils:init_threads_binding", "numa_index world_size", f"{__name__}:share_cores"),
    Hook(
        "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
        wrapper=f"{__name__}:kv_bytes",
    ),
    Hook(
        "sglang.srt.layers.logits_processor:LogitsProcessor._compute_lm_head",
        "hidden_states lm_head",
        "sglang_ext.cpu._layers:target_logits",
    ),
    Hook(f"{_DRAFTER}:project_through_lm_head", "hidden lm_head", "sglang_ext.cpu._layers:draft_logits"),
    Hook(
        "sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._move_kv_cache_impl",
        "tgt_loc src_loc",
        "sglang_ext.cpu._kernels:move_in_cache",
    ),
    Hook("sglang.srt.layers.sampler:multinomial_with_seed", wrapper="sglang_ext.cpu._kernels:seeded_draw"),
    Hook("sglang.srt.models.dflash:CandidateSelector.sample_path", wrapper="sglang_ext.cpu._kernels:as_one_launch"),
)
_IN_TORCH = "sglang_ext.cpu._kernels"
_KERNEL_HOOKS = (
    Hook(f"{_KERNELS}.dspark_verify_window:BuildRaggedVerifyWindow.execute", wrapper=f"{_IN_TORCH}:ragged_window"),
    Hook(f"{_KERNELS}.dspark_schedule:ScheduleVerifyLensTopk.execute", wrapper=f"{_IN_TORCH}:best_lengths"),
    Hook("sglang.srt.mem_cache.allocation:assign_req_to_token_pool_func", wrapper=f"{_IN_TORCH}:assign_slots"),
    Hook(f"{_KERNELS}.markov_sample:MarkovSampleStep.execute", wrapper=f"{_IN_TORCH}:markov_step"),
    Hook(f"{_KERNELS}.dspark_verify_window:ScatterCompactToStrided.execute", wrapper=f"{_IN_TORCH}:scatter"),
    Hook(f"{_KERNELS}.dspark_verify_window:BuildOutTokens.execute", wrapper=f"{_IN_TORCH}:out_tokens"),
    Hook(f"{_KERNELS}.dspark_accept:chain_speculative_sampling_triton", wrapper=f"{_IN_TORCH}:reject"),
    Hook("sglang.srt.speculative.dspark_components.dspark_verify:accept_draft_tokens", wrapper=f"{_IN_TORCH}:accept"),
    Hook(f"{_KERNELS}.dspark_accept:sampling_argmax", wrapper=f"{_IN_TORCH}:best_tokens"),
    Hook(
        "sglang.srt.speculative.dspark_components.dspark_verify:scatter_compact_to_strided_into",
        "compact verify_lens out stride fill_value point_mass_fill",
        f"{_IN_TORCH}:scatter_into",
    ),
)


@functools.cache
def prepare_process(*, lora: bool, algorithm: str) -> None:
    prepare_interpreter()
    bind_triton_kernels()
    register_collectives()
    hooks: tuple[Hook, ...] = _HOOKS + FAMILY_HOOKS + (tree_hooks() if algorithm in ("NGRAM", *STEPWISE) else ())
    if cpu_captures_graphs() or algorithm in STEPWISE:
        from sglang_ext.cpu._graphs import GRAPH_HOOKS, stand_in_for_cuda

        stand_in_for_cuda()
        hooks += _KERNEL_HOOKS + GRAPH_HOOKS
    elif not cpu_interprets_all_kernels():
        hooks += _KERNEL_HOOKS
    if mismatches := install(hooks):
        raise RuntimeError(f"DSPARK_CPU does not fit this SGLang: {mismatches[0]}")
    # A CPU does its work as it is asked for, so there is never anything to wait for.
    torch.Tensor.record_stream = lambda tensor, stream: None  # type: ignore[method-assign, assignment]
    # In places it pins memory without asking the platform.
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
    if lora:
        for name in ("tensor", "zeros", "empty", "full"):
            setattr(torch, name, functools.partial(_unpinned, getattr(torch, name)))


def _unpinned(make: Callable[..., torch.Tensor], *args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
    return make(*args, **kwargs)


def unpadded(original: Callable[..., Any], model_config: Any, *rest: Any) -> Any:
    """Split heads over ranks as on a GPU. Padding them is for SGLang's own CPU kernels."""
    return model_config


def share_cores(original: Callable[..., Any], *, numa_index: int, world_size: int) -> None:
    """The stock binding wants a NUMA node for each rank."""
    if world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // world_size))


def kv_bytes(original: Callable[..., int], configurator: Any, *rest: Any, **kwargs: Any) -> int:
    """The stock default takes most of the machine."""
    available, typed = original(configurator, *rest, **kwargs), get_server_args()
    if typed.mem_fraction_static is not None or typed.max_total_tokens is not None:
        return available
    model = configurator.model_config
    per_token = 2 * model.num_hidden_layers * model.get_total_num_kv_heads() * model.head_dim * model.dtype.itemsize
    one_request = 1.25 * per_token * model.context_len  # with room for the drafter's
    all_requests = one_request * (get_schedule().max_running_requests or 256)
    return min(available, int(max(one_request, min(all_requests, _DEFAULT_KV_BYTES))))
