"""vLLM's CPU worker, on interpreted Triton, torch kernels and packed weights."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  (it must patch torch before the rest is imported)

import os
from typing import Any

import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils import cpu_resource_utils
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.workspace import init_workspace_manager

from dspark_plugin.cpu import prepare_interpreter
from dspark_plugin.runtime import cpu_captures_graphs, cpu_interprets_all_kernels, swapped
from vllm_ext.cpu import _deepseek_v4, _families, _kernels
from vllm_ext.cpu._estimator import prepare_estimator
from vllm_ext.cpu._graphs import prepare_capture
from vllm_ext.cpu._layers import speed_up

_DEFAULT_KV_BYTES = 2 * 2**30


class TorchCpuWorker(cpu_worker.CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The stock worker wants a NUMA node for each data-parallel rank.
        cpu_resource_utils.get_visible_memory_node = lambda assigned=None: cpu_resource_utils.get_memory_affinity()
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        prepare_interpreter()
        # Its Triton kernel does not run in the interpreter, and the wheel lacks its CPU's. It has a torch path too.
        topk_topp_sampler.HAS_TRITON = False
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
        _kernels.use_torch_kernels(not cpu_interprets_all_kernels())
        prepare_estimator()
        if self.parallel_config.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // self.parallel_config.world_size))
        # The stock worker asks for preloaded libraries that only vLLM's own CPU kernels use.
        with swapped(cpu_worker.logger, "disabled", True):
            super().init_device()
        if cpu_captures_graphs():
            prepare_capture()
        if self.model_config.is_moe:
            _families.prepare_experts()
        if self.model_config.is_hybrid:
            _families.prepare_recurrent_layers()
        if self.model_config.hf_config.model_type == "deepseek_v4":
            _deepseek_v4.require_runnable(self.model_config)
            _deepseek_v4.prepare_deepseek_v4()
        elif self.model_config.use_mla:
            _families.prepare_latent_attention()
        init_workspace_manager(self.device)
        # vLLM drops to one thread once it serves, as suits a GPU's host. The stock worker also refuses
        # that, but with a warning each time.
        torch.set_num_threads = lambda threads: None  # type: ignore[assignment]

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        models = filter(None, (self.model_runner.get_model(), self.model_runner.get_draft_model()))
        for layer in torch.nn.ModuleList(models).modules():  # each once, though the two share an LM head
            speed_up(layer)

    def compile_or_warm_up_model(self) -> Any:
        if cpu_captures_graphs() and self.model_runner.needs_cudagraph_capture():
            self.model_runner.capture_model()
        return super().compile_or_warm_up_model()

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            # The stock default takes nine tenths of the machine.
            one_request = self._kv_bytes_per_token() * (self.model_config.max_model_len + 4 * cache.block_size)
            one_request += self._state_bytes_per_request()
            all_requests = one_request * self.scheduler_config.max_num_seqs
            return int(1.25 * max(one_request, min(all_requests, _DEFAULT_KV_BYTES / 1.25)))
        return super().determine_available_memory()

    def _state_bytes_per_request(self) -> int:
        """A recurrent layer keeps a state for each draft, beside a few of its own."""
        layers = sum(isinstance(layer, MambaBase) for layer in self.compilation_config.static_forward_context.values())
        return layers * (self.cache_config.mamba_page_size_padded or 0) * (self.vllm_config.num_speculative_tokens + 4)

    def _kv_bytes_per_token(self) -> int:
        layers = self.compilation_config.static_forward_context.values()
        numbers = sum(2 * getattr(layer, "num_kv_heads", 0) * getattr(layer, "head_size", 0) for layer in layers)
        return numbers * self.model_config.dtype.itemsize
