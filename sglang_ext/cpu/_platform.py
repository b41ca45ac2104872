"""An out-of-tree platform that runs SGLang's GPU code on torch alone."""

import numpy as np
import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform
from torch import Tensor

from dspark_plugin.runtime import cpu_captures_graphs
from sglang_ext._paths import STEPWISE


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT  # as CPU, SGLang would import a build of its kernels that the wheel lacks

    @property
    def capabilities(self) -> PlatformCapabilities:
        return PlatformCapabilities(graph_capture=cpu_captures_graphs())

    def get_default_attention_backend(self) -> str:
        return "dspark_cpu"

    def get_speculative_cache_locs_fn(self) -> object:
        return _cache_locs

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("DFLASH", *STEPWISE)  # it is not asked of DSpark

    def supports_speculative_draft_attention_backend(self, algorithm: str, backend: str) -> bool:
        return True

    def get_speculative_graph_runner_cls(self, algorithm: str, phase: str) -> type:
        from sglang.srt.speculative import eagle_worker_v2 as eagle

        return eagle.EAGLEDraftCudaGraphRunner if phase == "draft_decode" else eagle.EAGLEDraftExtendCudaGraphRunner

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang_ext.cpu._layers import speed_up

        for layer in model.modules():
            speed_up(layer)


def _cache_locs(
    *,
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    batch_size: int,
    draft_token_num: int,
    device: object,
) -> Tensor:
    """Each request's cache slots from its start to its end, packed, and padded to whole blocks."""
    positions = start_offset.numpy()[:, None] + np.arange(draft_token_num)
    held = positions < end_offset.numpy()[:, None]
    slots = np.zeros(batch_size * draft_token_num, dtype=np.int64)
    rows = req_pool_indices.numpy()[held.nonzero()[0]]
    slots[: len(rows)] = req_to_token.numpy()[rows, positions[held]]
    return torch.from_numpy(slots)
