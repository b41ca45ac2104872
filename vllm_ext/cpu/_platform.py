"""vLLM's CPU platform, without the compiled extension that the official wheel lacks."""

import importlib
import os
import sys
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from dspark_plugin.runtime import cpu_captures_graphs, swapped

# Each graph is run once before it is captured, which at a GPU's sizes would take a CPU minutes.
_GRAPH_TOKENS = 128
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_GPU_CODE = (
    "vllm.model_executor.layers.mamba.",
    "vllm.model_executor.layers.fused_moe.oracle.",
    "vllm.models.deepseek_v4.common.",
)
"""These modules are told that this is no CPU. Their code for one needs the compiled extension."""
_INTEL_GPU_CODE = (
    "vllm.models.deepseek_v4",
    "vllm.v1.attention.backends.mla.indexer",
    "vllm.v1.attention.backends.mla.sparse_swa",
)
"""These choose DeepSeek-V4's classes, whose own for a CPU have no drafter."""


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # What `--dtype auto` may pick. An explicit 16-bit type runs too, but no faster.
        return [torch.float32]

    def is_cpu(self) -> bool:
        return not sys._getframe(1).f_globals["__name__"].startswith(_GPU_CODE)

    def is_xpu(self) -> bool:
        return sys._getframe(1).f_globals["__name__"] in _INTEL_GPU_CODE

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # nothing is compiled, so the trip through torch's dispatcher buys nothing

    @classmethod
    def import_kernels(cls) -> None:
        importlib.import_module("vllm_ext.cpu._ops")

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:  # an engine is being configured, not a command line parsed
            # It replaces torch's streams and events, and must precede any import of the model runner.
            importlib.import_module("vllm.v1.worker.cpu.shm")

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """The stock overrides tune Triton's CPU compiler. The worker sets up the interpreter instead."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        wanted = attn_selector_config
        if wanted.use_sparse or wanted.kv_cache_dtype not in (None, "auto"):
            raise ValueError(
                "DSPARK_CPU has neither sparse attention nor a quantised KV cache. "
                "Use a GPU for this model, or leave --kv-cache-dtype at auto."
            )
        if wanted.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        if cpu_captures_graphs():
            return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        return "vllm_ext.cpu._attention.TorchAttentionBackend"

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return cpu_captures_graphs()

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return 0, 0  # each graph has a pool of its own

    def get_cudagraph_capture_defaults(self, vllm_config: Any) -> Any:
        from vllm.config.compilation import CUDAGraphCaptureDefaults

        return CUDAGraphCaptureDefaults(legacy_max_tokens=_GRAPH_TOKENS)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_ext.cpu._graphs.CapturablePunica" if cpu_captures_graphs() else super().get_punica_wrapper()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        super().apply_config_platform_defaults(vllm_config)
        # Compiling needs a C++ toolchain and minutes at each start, and the interpreter has no JIT to warm.
        model, compilation = vllm_config.model_config, vllm_config.compilation_config
        compilation.mode, vllm_config.kernel_config.enable_jit_warmup = CompilationMode.NONE, False
        if model is not None and not cpu_captures_graphs():
            model.enforce_eager = True
        # Piecewise graphs need compiling too.
        eager = model is None or model.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE if eager else CUDAGraphMode.FULL_DECODE_ONLY

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        compilation = vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_ext.cpu._worker.TorchCpuWorker"
        # The stock platform turns async scheduling and graphs off, adds a worker process, and with latent attention
        # gives up the prefix cache. It also overrules how the user starts processes. Keep what a GPU runs.
        start_method = os.environ.get(_START_METHOD, "spawn")
        with (
            swapped(parallel, "distributed_executor_backend", parallel.distributed_executor_backend),
            swapped(scheduler, "async_scheduling", scheduler.async_scheduling),
            swapped(compilation, "cudagraph_capture_sizes", compilation.cudagraph_capture_sizes),
            swapped(scheduler, "enable_chunked_prefill", scheduler.enable_chunked_prefill),
            swapped(scheduler, "max_num_batched_tokens", scheduler.max_num_batched_tokens),
            swapped(vllm_config.cache_config, "enable_prefix_caching", vllm_config.cache_config.enable_prefix_caching),
        ):
            super().check_and_update_config(vllm_config)
        os.environ[_START_METHOD] = start_method

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keep the GPUs' block size. The stock 128 would hide prefix-cache hits on short prompts."""
        if vllm_config.model_config is not None and vllm_config.model_config.is_hybrid:
            super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)
