"""The CPU back end's two entry points. Every SGLang process imports them, so they import almost nothing."""

import os
import sys

from dspark_plugin.runtime import cpu_selected, select_interpreter


def select_platform() -> str | None:
    if not cpu_selected():
        return None
    select_interpreter()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Compiling needs a C++ toolchain, and would stall the first request with a penalty for a minute.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # All workers share this machine, so their traffic has no reason to leave it.
    os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return "sglang_ext.cpu._platform:TorchCpuPlatform"


def register() -> None:
    if select_platform():
        from sglang_ext.cpu._arguments import accept_cpu

        accept_cpu()
