"""The plugin's own kernels. Each is written in Triton for a GPU, and has a twin in NumPy that defines its result.

Both modules have the same functions, which write into the tensors that they are given. Their docstrings are with the
twins, in `_on_host.py`. The kernels for trees have a pair of modules of their own.
"""

import importlib
from types import ModuleType

import torch

from dspark_plugin.runtime._environment import cpu_interprets_all_kernels
from dspark_plugin.runtime.device.kernels import _on_host, _on_host_trees
from dspark_plugin.runtime.device.kernels._on_host import find_copy
from dspark_plugin.runtime.device.kernels._sizes import (
    BEAM,
    CHILDREN,
    LONGEST_MATCH,
    PAGE_TOKENS,
    STOP_TOKENS,
    VOCAB_PARTS,
)


def for_device(device: torch.device) -> ModuleType:
    """Triton is imported only where it is needed. It comes with either engine."""
    if device.type == "cpu" and not cpu_interprets_all_kernels():
        return _on_host
    return importlib.import_module("dspark_plugin.runtime.device.kernels._triton")


def for_trees(device: torch.device) -> ModuleType:
    if for_device(device) is _on_host:
        return _on_host_trees
    return importlib.import_module("dspark_plugin.runtime.device.kernels._triton_trees")
