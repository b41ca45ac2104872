"""DSPARK_CPU=graphs: SGLang's own graph runner and GPU attention back ends, on the stand-in for a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_disagg, get_exec

from dspark_plugin.cpu import Graph, capture, capturing, kernel
from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.device import kernels
from sglang_ext.cpu._trees import import_without_kernels

_RUNNER = "sglang.srt.model_executor.runner.decode_cuda_graph_runner"
_ATTENTION = "sglang.srt.layers.attention"
_KERNELS = "sglang.kernels.ops.attention"
_GPU_ATTENTION = "sglang_ext.cpu._gpu_attention"
_METADATA = "sglang_ext.cpu._metadata"
_FLASH = f"{_ATTENTION}.flashattention_backend:FlashAttentionBackend"
_TRITON = f"{_ATTENTION}.triton_backend:TritonAttnBackend"

GRAPH_HOOKS = (
    Hook(
        "sglang.srt.model_executor.model_runner_components.cuda_graph_setup:capture_decode_graph",
        "model_runner",
        f"{__name__}:capture_graphs",
    ),
    Hook(f"{_RUNNER}:get_or_create_global_graph_capture_stream", wrapper=f"{__name__}:capture_stream"),
    Hook(f"{_RUNNER}:graph_capture", "stream", f"{__name__}:on_stream"),
    Hook("sglang.srt.model_executor.forward_mode:ForwardMode.is_cuda_graph"),
    Hook("sglang.srt.model_executor.forward_mode:ForwardMode.is_cpu_graph", wrapper=f"{__name__}:replays"),
    # Only on CUDA does the verify graph hold the acceptance too.
    Hook("sglang.srt.speculative.dspark_components.dspark_worker_v2:is_cuda", wrapper=f"{__name__}:as_on_cuda"),
    Hook("sglang.srt.managers.utils:_async_d2h", "tensor", f"{__name__}:copy_to_host"),
    Hook("sglang.srt.lora.torch_ops:sgemm_lora_b_graph_fwd", wrapper=f"{__name__}:lora_output"),
    Hook(
        "sglang.srt.lora.backend.torch_backend:TorchNativeLoRABackend.init_decode_cuda_graph_batch_info",
        "max_bs_in_cuda_graph num_tokens_per_req",
        f"{__name__}:lora_buffers",
    ),
    # The attention back ends keep their metadata, and lose only their kernels.
    Hook(f"{_ATTENTION}.attention_registry:get_device_capability", wrapper=f"{_GPU_ATTENTION}:hopper"),
    Hook(f"{_ATTENTION}.flashattention_backend:get_device_capability", wrapper=f"{_GPU_ATTENTION}:hopper"),
    Hook(f"{_FLASH}._init_flash_attention_functions", wrapper=f"{_GPU_ATTENTION}:bind_flash_attention"),
    Hook(
        f"{_ATTENTION}.flashattention_backend:normal_decode_set_metadata",
        "cache_seqlens_int32 cu_seqlens_k page_table req_to_token req_pool_indices max_seq_pages seq_lens "
        "seq_len_delta page_size swa_page_table",
        f"{_GPU_ATTENTION}:fill_page_table",
    ),
    Hook(f"{_ATTENTION}.flashattention_backend:merge_state_v2_wrapper", wrapper=f"{_GPU_ATTENTION}:merge_states"),
    Hook(
        f"{_ATTENTION}.flashattention_backend:prepare_tree_spec_metadata",
        "req_to_token req_indices seq_lens cu_seqlens custom_mask page_table cache_seqlens num_actual_tokens",
        f"{_GPU_ATTENTION}:list_ancestors",
    ),
    Hook(
        f"{_ATTENTION}.flashattention_backend:build_trtllm_mha_page_table",
        "req_to_token req_pool_indices cache_seqlens page_table page_size",
        f"{_GPU_ATTENTION}:list_pages",
    ),
    Hook(
        f"{_KERNELS}.extend_attention:extend_attention_fwd",
        "q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr kv_indptr kv_indices custom_mask is_causal "
        "mask_indptr max_len_extend k_scale v_scale sm_scale",
        f"{_GPU_ATTENTION}:triton_extend",
    ),
    Hook(
        f"{_KERNELS}.decode_attention:decode_attention_fwd",
        "q k_buffer v_buffer o kv_indptr kv_indices attn_logits attn_lse num_kv_splits max_kv_splits sm_scale",
        f"{_GPU_ATTENTION}:triton_decode",
    ),
    # Each replay checks that its metadata fits what the graph's kernels were given.
    Hook(f"{_FLASH}.init_forward_metadata_out_graph", "forward_batch", f"{_METADATA}:note_flash_attention"),
    Hook(f"{_TRITON}.init_forward_metadata_out_graph", "forward_batch", f"{_METADATA}:note_triton"),
    Hook(f"{_FLASH}.init_forward_metadata_in_graph", "forward_batch", f"{_METADATA}:check_in_graph"),
    Hook(f"{_TRITON}.init_forward_metadata_in_graph", "forward_batch", f"{_METADATA}:check_in_graph"),
)


def stand_in_for_cuda() -> None:
    """Call before the hooks are checked."""
    import_without_kernels(f"{_ATTENTION}.flashattention_backend", "merge_state_v2")
    for name in ("best_of_parts", "grow_beam"):  # the twins of those of the plugin's kernels that a graph holds
        setattr(twins := kernels.for_trees(torch.device("cpu")), name, kernel(getattr(twins, name)))
    vars(torch.cuda).update(CUDAGraph=Graph, is_current_stream_capturing=capturing)
    vars(torch.cpu).update(graph=capture, graph_pool_handle=lambda: (0, 0), is_current_stream_capturing=capturing)


def capture_graphs(original: Callable[..., Any], *, model_runner: Any, **given: Any) -> Any:
    """On a CPU, SGLang would turn to torch.compile, and with that off it captures nothing."""
    nothing = original(model_runner=model_runner, **given)
    only_prefills = get_disagg().disaggregation_mode == "prefill"
    if (
        get_exec().graph.cuda_graph_config.decode.backend == "disabled"
        or only_prefills
        or not model_runner.is_generation
    ):
        return nothing
    return msgspec.structs.replace(nothing, runner=DecodeCudaGraphRunner(model_runner))


def capture_stream(original: Callable[[], Any]) -> Any:
    return torch.cpu.Stream()


@contextmanager
def on_stream(original: Callable[..., Any], stream: Any) -> Iterator[Any]:
    yield SimpleNamespace(stream=stream)


def replays(original: Callable[[Any], bool], mode: Any) -> bool:
    """Otherwise verify and draft graphs would be captured, and never replayed."""
    return mode.is_cuda_graph()


def as_on_cuda(original: Callable[[], bool]) -> bool:
    return True


def copy_to_host(original: Callable[..., Any], tensor: torch.Tensor) -> torch.Tensor:
    """SGLang would hand over the graph's own buffer, which the next replay overwrites before it is read."""
    return tensor.clone()


def lora_buffers(
    original: Callable[..., None], backend: Any, max_bs_in_cuda_graph: int, num_tokens_per_req: int
) -> None:
    """SGLang's torch version sizes them by requests, and then fills them by tokens."""
    return original(backend, max_bs_in_cuda_graph * num_tokens_per_req, 1)


def lora_output(original: Callable[..., Any], *args: Any) -> Any:
    """SGLang's torch version reads the layer's offsets on the host, where the GPU's kernels do not."""
    *given, output = args
    if output is None:
        return original(*args)
    kernel(original)(*given, output)
    return output
