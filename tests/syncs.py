"""Finding the torch calls that would make the host wait for a GPU."""

import sys
from collections import Counter

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

READS_ON_HOST = {"item", "tolist", "numpy", "cpu", "equal", "allclose"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains", "repr", "format")
}
SIZE_DEPENDS_ON_DATA = {"nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"}
COPIES_FROM_HOST = {"tensor", "as_tensor", "new_tensor", "cuda"}
DEVICE_STAND_INS = (
    "vllm_ext.cpu",
    "sglang_ext.cpu",
    "dspark_plugin.cpu",
    "dspark_plugin.runtime.device.kernels._on_host",
)


class SyncWatch(TorchFunctionMode):
    """Counts, by calling module, the torch calls that would make the host wait for a GPU."""

    def __init__(self, host_storage=()):
        super().__init__()
        self.syncs, self.host_storage = Counter(), host_storage

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in READS_ON_HOST | SIZE_DEPENDS_ON_DATA | COPIES_FROM_HOST or self._blocks(name, args, kwargs):
            self.note(name)
        return func(*args, **kwargs)

    def _blocks(self, name, args, kwargs):
        if name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(p, list | np.ndarray) or getattr(p, "dtype", None) == torch.bool for p in parts):
                return True
        if kwargs.get("non_blocking"):
            return False
        if name == "to":
            return "device" in kwargs or any(isinstance(arg, str | torch.device) for arg in args)
        return name in ("copy_", "__setitem__") and args[0].untyped_storage().data_ptr() in self.host_storage

    def note(self, name):
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("__torch_function__", "handle_torch_function", "waited") or frame.f_globals[
            "__name__"
        ].startswith("torch."):
            frame = frame.f_back
        module = frame.f_globals["__name__"]
        if not module.startswith(DEVICE_STAND_INS):
            self.syncs[module, name] += 1


def buffers(owner, path=(), seen=None):
    """The address of every tensor that one of the plugin's objects holds, or those of the plugin's that it holds."""
    found, seen = {}, {id(owner)} if seen is None else seen
    for name, value in (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).items():
        holds_buffers = type(value).__module__.startswith("dspark_plugin.runtime.device")
        if isinstance(value, torch.Tensor):
            found[(*path, name)] = value.data_ptr()
        elif (holds_buffers or name == "_lookups" or type(value).__name__ == "BudgetManager") and id(value) not in seen:
            seen.add(id(value))
            found |= buffers(value, (*path, name), seen)
    return found
