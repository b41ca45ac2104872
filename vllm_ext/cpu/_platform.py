"""vLLM's CPU platform, without the compiled extension that the official wheel lacks."""

import importlib
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

from dspark_plugin.runtime import cpu_captures_graphs

# Each graph is run once before it is captured, which at a GPU's sizes would take a CPU minutes.
_GRAPH_TOKENS = 128


class TorchCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # What `--dtype auto` may pick. An explicit 16-bit type runs too, but no faster.
        return [torch.float32]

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
        if wanted.use_mla or wanted.use_sparse or wanted.kv_cache_dtype not in (None, "auto"):
            raise ValueError(
                "DSPARK_CPU has neither MLA, sparse attention nor a quantised KV cache. "
                "Use a model with ordinary attention, and leave --kv-cache-dtype at auto."
            )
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
        # The stock platform turns async scheduling and graphs off, and adds a worker process. Keep what a GPU runs.
        kept = parallel.distributed_executor_backend, scheduler.async_scheduling, compilation.cudagraph_capture_sizes
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend, scheduler.async_scheduling, compilation.cudagraph_capture_sizes = kept

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keep the GPUs' block size. The stock 128 would hide prefix-cache hits on short prompts."""
