"""What a target's own kernels and states allow."""

from typing import Any

from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.serving import has_room_for_states
from dspark_plugin.scheduler.confidence import COPY_SIZE
from vllm_ext._names import ARGUMENTS, SPECULATION

# Packages under `vllm.models` whose own kernels refuse adaptive verification, or are switched off by it.
# DeepSeek-V4 is among them everywhere but on CUDA.
SPECIAL_MODELS = frozenset({"deepseek_v4", "deepseek_v41", "ergo", "inkling2", "kimi_k3", "minimax_m3", "muse_spark"})
ANY_LENGTH_ATTENTION = ("AUTO", "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
_ANY_LENGTH_LATENT_ATTENTION = ("FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA")
_DEFAULT_REQUESTS = 1024

RELIES_ON = (
    Hook(ARGUMENTS, "max_num_seqs use_replayssm"),
    Hook(SPECULATION, "num_mtp_modules"),
    Hook("vllm.platforms.interface:Platform", "get_device_total_memory"),
)


def longest_copy(spec: Any, args: Any, block_size: int) -> int:
    """Copies pass the block only where no kernel is built for its size, and any states for their slots fit."""
    target, parallel = spec.target_model_config, spec.target_parallel_config
    backend = getattr(args, "attention_backend", None) or getattr(args.attention_config, "backend", None)
    any_length = ANY_LENGTH_ATTENTION + _ANY_LENGTH_LATENT_ATTENTION
    in_the_way = (
        (spec.method == "dspark" and not hasattr(spec, "dspark_description")) or special_family(spec),
        spec.method == "mtp" and spec.num_mtp_modules() > 1,  # vLLM uses as many of them as there are slots
        hasattr(target.hf_text_config, "index_topk"),  # sparse attention
        backend and getattr(backend, "name", backend).upper() not in any_length,
        parallel.use_ubatching
        or max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size) > 1,
        spec.num_speculative_tokens_per_batch_size,
        not has_room_past(spec, args, block_size),
    )
    return block_size if any(in_the_way) else COPY_SIZE


def has_room_past(spec: Any, args: Any, block_size: int) -> bool:
    """For the recurrent states of a whole copy's slots, if the target has any."""
    from vllm.platforms import current_platform

    target = spec.target_model_config
    if not (target.is_hybrid or target.is_attention_free):
        return True
    states = (args.max_num_seqs or _DEFAULT_REQUESTS) * (COPY_SIZE - block_size)
    device_bytes = current_platform.get_device_total_memory() * spec.target_parallel_config.tensor_parallel_size
    # ReplaySSM has a ring of a fixed length in place of those states.
    return not args.use_replayssm and has_room_for_states(
        target.hf_text_config.to_dict(), states=states, device_bytes=device_bytes
    )


def special_family(spec: Any) -> str | None:
    from vllm.platforms import current_platform

    if current_platform.is_out_of_tree() or current_platform.is_tpu():  # these bring a model runner of their own
        return current_platform.device_name
    special = SPECIAL_MODELS - {"deepseek_v4"} if current_platform.is_cuda() else SPECIAL_MODELS
    for model in (spec.target_model_config, spec.draft_model_config):
        module = getattr(model.registry.models.get(model.architecture), "module_name", "")
        if (family := module.removeprefix("vllm.models.").partition(".")[0]) in special:
            return family
    return None
