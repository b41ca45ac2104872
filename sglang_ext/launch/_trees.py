"""Which launches can verify trees. SGLang builds some of its pools for chains, and must be told not to."""

from collections.abc import Callable
from typing import Any

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mambaish_config
from sglang.srt.runtime_context import get_server_args

from dspark_plugin.runtime import Hook, hook
from sglang_ext._paths import ARGS, MODEL

RELIES_ON = (
    Hook("sglang.srt.configs.hybrid_arch:hybrid_gdn_config", "model_config"),
    Hook(ARGS, "enable_linear_replayssm enable_linear_replayssm_spec enable_unified_memory pp_size"),
    Hook(MODEL, "attention_arch sliding_window_size attention_chunk_size"),
)

_TREE_ATTENTION = {None, "fa3", "flashinfer", "triton", "dspark_cpu"}


def tree_obstacle(args: Any, target: Any) -> str | None:
    """For a launch that can already take steps as wide as a copy."""
    back_ends = {args.attention_backend, args.prefill_attention_backend, args.decode_attention_backend}
    config = target.hf_text_config
    kinds = {*(getattr(config, "layer_types", None) or ())} - {"full_attention", "linear_attention"}
    has_window = target.sliding_window_size and getattr(config, "use_sliding_window", True)
    in_the_way = {
        "its attention back end takes no tree's mask": back_ends - _TREE_ATTENTION,
        "the target has latent attention": target.attention_arch.name == "MLA",
        # SGLang's kernels measure a window by a node's place in the batch, and not by its depth.
        "the target's attention has a window": kinds or has_window or target.attention_chunk_size,
        "only GDN keeps a recurrent state for each node": mambaish_config(target) and not hybrid_gdn_config(target),
        "ReplaySSM follows a chain": args.enable_linear_replayssm or args.enable_linear_replayssm_spec,
        "the KV cache is in unified memory": args.enable_unified_memory,
        "the target is split into pipeline stages": args.pp_size > 1,
    }
    return next((reason for reason, applies in in_the_way.items() if applies), None)


def _launch_with_trees() -> Any:
    launch = vars(get_server_args()).get("_dspark_launch")
    return launch if launch and launch.tree_nodes else None


@hook("sglang.srt.mem_cache.memory_pool:conv_window_dedup_enabled")
def share_conv_windows(original: Callable[..., bool], *given: Any, **more: Any) -> bool:
    """Along a chain, each slot's window overlaps the last one's. Each node of a tree needs its own."""
    return original(*given, **more) and not _launch_with_trees()


@hook("sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._linear_lossless_verify_enabled")
def replays_states(original: Callable[[Any], bool], configurator: Any) -> bool:
    """SGLang then keeps no state for each slot. That saves much memory at every load, so trees give way."""
    if (replays := original(configurator)) and (launch := _launch_with_trees()):
        launch.give_up_trees("the GDN kernel that was asked for follows a chain")
    return replays
