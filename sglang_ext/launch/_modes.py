"""The refusals that SGLang makes only once it has loaded the model, foreseen while the mode can still change."""

import pkgutil
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_platform
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode

from dspark_plugin.runtime import Hook
from sglang_ext._paths import CONTEXT, MODEL
from sglang_ext.launch._arguments import MEGAKERNELS, MODE_VARIABLE

RELIES_ON = (
    Hook(
        "sglang.srt.layers.attention.base_attn_backend:AttentionBackend",
        "supports_ragged_verify_graph needs_cpu_seq_lens",
    ),
    Hook(f"{CONTEXT}:get_platform"),
    Hook(MODEL, "has_asymmetric_kv hf_config hf_text_config attention_arch head_dim dtype"),
)

_BACKENDS = "sglang.srt.layers.attention"
# Attention back ends that read a ragged layout. Whether one also replays it in a graph, its class says.
RAGGED_BACKENDS = {
    "flashinfer": f"{_BACKENDS}.flashinfer_backend:FlashInferAttnBackend",
    "flashinfer with MLA": f"{_BACKENDS}.flashinfer_mla_backend:FlashInferMLAAttnBackend",
    "fa3": f"{_BACKENDS}.flashattention_backend:FlashAttentionBackend",
    "fa4": f"{_BACKENDS}.flashattention_backend:FlashAttentionBackend",
    "trtllm_mha": f"{_BACKENDS}.trtllm_mha_backend:TRTLLMHAAttnBackend",
    "trtllm_mla": f"{_BACKENDS}.trtllm_mla_backend:TRTLLMMLABackend",
    "dsv4": f"{_BACKENDS}.deepseek_v4_backend:DeepseekV4AttnBackend",
    "dspark_cpu": "sglang_ext.cpu._attention:TorchAttention",
}
_COMMON_HEAD_SIZES = (64, 128, 256)


def uses_graphs() -> bool:
    return get_exec().graph.cuda_graph_config.decode.backend != "disabled"


def obstacle(mode: Mode, args: Any, model_config: Any, *, graphs: bool, has_confidences: bool) -> str | None:
    """Why that mode cannot hold, if so. `args` is SGLang's resolved view of its arguments."""
    ragged, own_drafter = mode is Mode.COMPACT, model_config.hf_config.model_type.startswith("deepseek_v4")
    in_the_way = {
        "this drafter states no confidence head": not has_confidences,
        "this server only prefills": args.disaggregation_mode == "prefill",
        "a megakernel runs the step": any(getattr(args, name, False) for name in MEGAKERNELS),
        f"the plugin does not know {args.device}; set {MODE_VARIABLE}=compact to schedule anyway": args.device
        not in ("cuda", "cpu"),
        "linear attention verifies a full window": ragged and mambaish_config(model_config) is not None,
        "context parallelism splits a batch by its lengths": ragged and max(args.attn_cp_size, args.dcp_size) > 1,
        "HiSparse prepares a full window": ragged and args.enable_hisparse,
        "online compression takes no ragged batch": ragged
        and own_drafter
        and envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get(),
        "two-batch overlap takes no ragged batch": ragged and args.enable_two_batch_overlap,
        "ragged graphs need padding": ragged and graphs and args.disable_cuda_graph_padding,
        "idle data-parallel ranks cannot join a ragged graph": ragged
        and graphs
        and args.attn_dp_size > 1
        and not own_drafter,
    }
    reason = next((reason for reason, applies in in_the_way.items() if applies), None)
    return reason or (_backend_obstacle(args, model_config, graphs) if ragged else None)


def verifying_backend(args: Any) -> str:
    decodes = args.speculative_attention_mode == "decode"
    return (args.decode_attention_backend if decodes else args.prefill_attention_backend) or args.attention_backend


def _backend_obstacle(args: Any, model_config: Any, graphs: bool) -> str | None:
    name = verifying_backend(args)
    if name == "flashinfer" and model_config.attention_arch.name == "MLA":
        name = "flashinfer with MLA"
    if not (flaw := _backend_flaw(name, graphs)):
        return None
    better = _ragged_backend(args, model_config)
    return f"the {name} attention back end {flaw}" + (
        f" (on this device --attention-backend {better} can)" if better else ""
    )


def _backend_flaw(name: str, graphs: bool) -> str | None:
    if name not in RAGGED_BACKENDS:
        return "cannot take a ragged batch"
    # Its class claims ragged graphs everywhere, but there it runs XQA, which refuses them.
    if name == "trtllm_mha" and (get_platform().is_sm90 or get_platform().is_sm120):
        return "cannot take a ragged batch except on SM100"
    if not graphs:
        return None
    backend = pkgutil.resolve_name(RAGGED_BACKENDS[name])
    if not backend.supports_ragged_verify_graph:
        return "cannot replay a ragged batch in a CUDA graph"
    return "cannot plan a ragged batch without waiting for the GPU" if backend.needs_cpu_seq_lens else None


def _ragged_backend(args: Any, model_config: Any) -> str | None:
    """One that would trim this model's blocks on this device. Where that is in doubt, there is no advice."""
    platform, mla = get_platform(), model_config.attention_arch.name == "MLA"
    split = args.prefill_attention_backend or args.decode_attention_backend
    if split or args.kv_cache_dtype != "auto" or not platform.is_cuda:
        return None
    if not mla and (model_config.head_dim not in _COMMON_HEAD_SIZES or model_config.has_asymmetric_kv):
        return None
    if platform.is_sm100:
        return "trtllm_mla" if mla else "trtllm_mha"
    return "fa3" if platform.is_sm90 or (platform.device_sm // 10 == 8 and not mla) else None
