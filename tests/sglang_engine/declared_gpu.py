"""A GPU that is only declared, on which SGLang's real scheduler starts as the first rank.

SGLang takes its CUDA branches, with the device's own defaults, back ends and checks. Tensors lie in host memory, the
kernel libraries are placeholders, collectives do nothing, and no model is run. So this shows whether a launch starts
and how, and nothing of what it would compute. Call `declare` before SGLang is imported.
"""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from dspark_plugin.runtime import select_interpreter

NO_TRITON = mock.patch("triton.runtime.interpreter.InterpretedFunction.run", lambda *args, **kwargs: None)  # noqa: PT008
"""Stop it to have Triton's kernels run, in its interpreter."""
_LIBRARIES = {"flashinfer", "sgl_kernel", "sgl_fa3", "deep_gemm", "cutlass", "quack", "tilelang", "flash_mla"}


class _Planner:
    """In place of FlashInfer's wrappers, of which SGLang asks only whether they were given a mask."""

    def __init__(self, *args, custom_mask_buf=None, **kwargs):
        self._custom_mask_buf = custom_mask_buf

    def __getattr__(self, name):
        return mock.MagicMock(name=name)


class _Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := type(name, (_Planner,), {}) if name.endswith("Wrapper") else mock.MagicMock())
        return value


class _Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _LIBRARIES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        return


class OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        kwargs.pop("pin_memory", None)
        if name != "device" and _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if name in ("to", "_parse_to"):
            args = ["cpu" if _is_gpu(arg) and not isinstance(arg, int) else arg for arg in args]
        return func(*args, **kwargs)


def _is_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def declare(device):
    select_interpreter()
    import torch._dynamo
    import torchvision  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    major, minor = device.capability
    total = device.gibibytes * 2**30
    properties = types.SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        total_memory=total,
        multi_processor_count=128,
        is_integrated=False,
        uuid="declared",
    )

    class Stream(mock.MagicMock):
        def __init__(self, *args, **kwargs):
            super().__init__()
            self.cuda_stream, self.device = id(self), torch.device("cuda", 0)

        def _get_child_mock(self, **kwargs):
            return mock.MagicMock(**kwargs)

    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 2,
        "current_device": 0,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "get_device_properties": properties,
        "get_device_name": device.name,
        "get_device_capability": device.capability,
        "mem_get_info": (total, total),
        "graph_pool_handle": (0, 0),
        "stream": contextlib.nullcontext(),
        "memory_stats": {},
        "cudart": types.SimpleNamespace(cudaHostRegister=lambda *args: 0, cudaHostUnregister=lambda *args: 0),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
    }
    vars(torch.cuda).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch._C._get_accelerator = lambda: torch.device("cuda")
    NO_TRITON.start()
    sys.meta_path.insert(0, _Libraries())
    importlib.import_module("deep_gemm").transform_sf_into_required_layout = lambda scales, *args, **kwargs: scales
    importlib.import_module("sgl_kernel.scalar_type").scalar_types.uint4.size_bits = 4
    importlib.import_module("cutlass.cute").ceil_div = lambda size, tile: -(-size // tile)
    _fake_collectives()
    sys.addaudithook(_stay_on_this_machine)
    os.environ.update(SGLANG_USE_MESSAGE_QUEUE_BROADCASTER="0", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1")


def _stay_on_this_machine(event, args):
    """With a GPU, a library may go looking for kernels to download."""
    host = args[0] if event == "socket.getaddrinfo" else args[1] if event == "socket.connect" else None
    if (host[0] if isinstance(host, tuple) else host) not in (None, "127.0.0.1", "localhost", "::1"):
        raise PermissionError(f"a launch on a declared GPU may not connect to {host}")


def _fake_collectives():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed = torch.distributed
    start, new_group = distributed.init_process_group, distributed.new_group
    distributed.init_process_group = lambda *, world_size, rank, **_: start(
        "fake", world_size=world_size, rank=rank, store=FakeStore()
    )
    distributed.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    distributed.monitored_barrier = lambda **_: None
