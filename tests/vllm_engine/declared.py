"""vLLM's CUDA platform on a GPU that is only declared. Its own code resolves a launch, and no kernel runs.

The driver's answers are supplied here, tensors live on the CPU, and the other ranks of a group are silent. Run as a
program, this takes one device through the launches in a file, with the plugin off and on, and prints what it found.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.matrix import DEVICES, Cell

STAGES = ("arguments", "weights", "back ends", "engine core")


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """For the buffers that name CUDA themselves."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return func(*args, **kwargs | ({"device": "cpu"} if "cuda" in str(kwargs.get("device")) else {}))


def declare(device):
    major, minor = device.capability
    # As in vLLM's own image. Without the cubins, it would look for them on the network.
    os.environ.update(VLLM_HAS_FLASHINFER_CUBIN="1", FLASHINFER_CUDA_ARCH_LIST=f"{major}.{minor}")
    os.environ.update(CUDA_VISIBLE_DEVICES="")  # which keeps Triton on with no GPU
    properties = SimpleNamespace(
        name=device.name, major=major, minor=minor, total_memory=device.gibibytes * 2**30, multi_processor_count=128
    )
    torch.cuda.get_device_properties = lambda *args, **kwargs: properties
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0
    torch.cuda._lazy_init = gc.collect = lambda *args: None  # collecting takes longer than all the rest
    gc.disable()
    sys.setdlopenflags(os.RTLD_LAZY)  # the extensions then load with an empty driver, which they never call

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Declared(NonNvmlCudaPlatform):
        device_type = "cpu"
        graph_pool_handle = classmethod(lambda cls: (0, 0))
        device_count = classmethod(lambda cls: 8)
        is_pin_memory_available = classmethod(lambda cls: False)
        get_current_memory_usage = classmethod(lambda cls, device=None: 0)

    vllm.platforms._current_platform = Declared()
    importlib.import_module("vllm.v1.worker.cpu.shm")
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.model_executor.model_loader import base_loader

    base_loader.process_weights_after_loading = lambda *args, **kwargs: None  # it repacks them with kernels


def join_silent_ranks(config):
    """As the last rank, which holds the drafter."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    parallel, new_group = config.parallel_config, torch.distributed.new_group
    rank, world = parallel.world_size - 1, parallel.world_size_across_dp
    torch.distributed.init_process_group("fake", FakeStore(), rank=rank, world_size=world)
    torch.distributed.new_group = lambda ranks, **kwargs: new_group(ranks, backend="fake")
    parallel_state._WORLD = parallel_state.init_world_group(list(range(world)), rank, "fake")
    parallel_state._NODE_COUNT = 1
    parallel_state.init_model_parallel_group = lambda ranks, local_rank, backend, group_name=None, **kwargs: (
        parallel_state.GroupCoordinator(ranks, local_rank, backend, False, group_name=group_name)
    )
    parallel_state.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    if parallel_state._EP is not None:
        parallel_state._EP.device_communicator = SimpleNamespace(
            all2all_manager=mock.Mock(support_fault_tolerance=False)
        )


def stages(arguments, found):
    """Yields as each is passed."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.worker.gpu import cudagraph_utils
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.worker_base import WorkerBase
    from vllm.v1.worker.workspace import init_workspace_manager

    config = EngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    yield
    with set_current_vllm_config(config), OnTheCpu():
        join_silent_ranks(config)
        init_workspace_manager(torch.device("cpu"))
        found.runner = runner = GPUModelRunner(config, torch.device("cpu"))
        runner.load_model()
        current_platform.update_block_size_for_backend(config)
        yield
        worker = SimpleNamespace(vllm_config=config, model_runner=runner)
        layers = list(runner.get_kv_cache_layer_configs().values())
        resolve_kv_cache_layout(config, [WorkerBase.get_supported_kv_cache_layouts(worker)], layers)
        cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        yield
    config.__post_init__()  # the engine core checks the config once more, with the mode that the workers found
    yield


def launch(arguments, plugin):
    from vllm.config import CUDAGraphMode

    os.environ["DSPARK_PLUGIN"] = plugin
    found, passed = SimpleNamespace(), []
    try:
        for stage, _ in zip(STAGES, stages(arguments, found), strict=True):
            passed.append(stage)
    except Exception:
        traceback.print_exc()
    if "back ends" not in passed:
        return {"cell": Cell(passed[-1] if passed else "nothing")}
    runner = found.runner
    ours = getattr(runner.speculative_config, "dspark_launch", None)
    drafters = runner.speculator.draft_attn_layer_names
    groups = [group for groups in runner.attn_groups for group in groups if set(group.layer_names) - drafters]
    graphs = runner.cudagraph_manager._capture_descs.get(CUDAGraphMode.FULL, [])
    cell = Cell(
        stage=passed[-1],
        back_end="+".join(sorted({group.backend.get_name() for group in groups})),
        mode={"RAGGED": "ragged", "UNIFORM": "one length"}.get(ours and ours.mode.name, "whole blocks"),
        graphs=len(graphs),
    )
    return {
        "cell": cell,
        "reason": ours and ours.reason,
        "graphs": [(graph.num_reqs, graph.uniform_token_count, graph.num_tokens) for graph in graphs],
        "max_requests": runner.max_num_reqs,
        "drafter": drafter_of(runner),
    }


def drafter_of(runner):
    speculator, manager = runner.speculator, runner.adaptive_verification
    head = speculator.model.model.confidence_head if speculator.use_confidence_head else None
    return {
        "class": type(speculator.model).__name__,
        "confidence_weights": head and head.proj.weight.flatten().tolist(),
        "manager": manager and type(manager).__name__,
        "has_buffers": hasattr(runner, "dspark_buffers"),
    }


def forked(*args):
    """Each launch has a process of its own. What one imports is imported here, so that the next need not."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result, modules = pool.apply(launch, args), pool.apply(imported)
    for module in modules:
        with suppress(Exception):
            importlib.import_module(module)
    return result


def imported():
    return [name for name in sys.modules if name.startswith(("vllm.", "flashinfer", "transformers."))]


def main(device, launches):
    declare(DEVICES[device])
    results = {}
    for name, arguments in json.loads(Path(launches).read_text()).items():
        for plugin in ("off", "on"):
            print(f"===== {name}, with the plugin {plugin}", file=sys.stderr, flush=True)
            results.setdefault(name, []).append(forked(arguments, plugin))
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
