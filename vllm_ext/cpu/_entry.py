"""The `vllm.platform_plugins` entry point. Every vLLM process imports it, so it imports almost nothing."""

import os
import sys

from dspark_plugin.runtime import cpu_selected, select_interpreter


def select_platform() -> str | None:
    if not cpu_selected():
        return None
    select_interpreter()
    # vLLM turns Triton off when it finds no GPU, unless the GPUs are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # The stock binding wants a NUMA node for each worker.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # All workers share this machine, so their traffic has no reason to leave it.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return "vllm_ext.cpu._platform.TorchCpuPlatform"
