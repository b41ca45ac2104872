"""The net under start-up: a stage that fails in the plugin's mode is run again as stock vLLM would run it.

If the mode was not the cause, the second try fails too, and with vLLM's own error.
"""

import functools
import gc
import logging
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import core as engine_core
from vllm.v1.worker.workspace import unlock_workspace

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._graphs import plan_graphs_as_stock
from vllm_ext._launch import launch_of, steps_in_lockstep
from vllm_ext._ranks import RankFailure, together
from vllm_ext._sampled import draft_greedily

logger = logging.getLogger("vllm.dspark_plugin")

_NO_ROOM = "the KV cache would not hold the longest request beside the graphs of any other mode"


def guard_worker(worker: Any) -> None:
    """Both of these stages capture graphs and run whole steps."""
    if not worker.parallel_config.enable_elastic_ep:  # ranks that join later run them alone
        for stage in ("determine_available_memory", "compile_or_warm_up_model"):
            setattr(worker, stage, functools.partial(_run_stage, worker, getattr(worker, stage)))


def _run_stage(worker: Any, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _mode(worker.vllm_config) is not Mode.WHOLE:
        try:
            return together(lambda: stage(*args, **kwargs))
        except RankFailure as failure:
            logger.debug("Falling back to whole blocks.", exc_info=failure)
            reason = f"vLLM failed to start in any other mode ({failure})"
        # Out here, the error no longer holds the memory of the frames that it passed through.
        retreat(worker, reason)
    return stage(*args, **kwargs)


def retreat(worker: Any, reason: str) -> None:
    """Put a worker back to whole blocks, with none of its graphs captured."""
    runner, launch = worker.model_runner, launch_of(worker.vllm_config)
    assert launch is not None
    launch.settle(worker.vllm_config.speculative_config, Mode.WHOLE, reason)
    runner.adaptive_verification = None
    if runner.rejection_sampler is not None:
        runner.rejection_sampler.enable_adaptive_verification = False
    gc.collect()
    if runner.cudagraph_manager is not None:
        worker.elastic_ep_executor._release_cuda_graphs()  # vLLM's one way to capture a second time
        plan_graphs_as_stock(runner.cudagraph_manager)
        if runner.cudagraph_manager.needs_capture():
            unlock_workspace()
    draft_greedily(runner, launch)


def size_kv_cache(initialize: Callable[[], Any], core: Any, vllm_config: Any) -> Any:
    """vLLM takes the mode's graphs out of the KV cache. It checks the rest by estimate, and again once they exist."""
    finalize = engine_core.finalize_extensible_kv_cache

    def finalize_or_retreat(*given: Any) -> int:
        *configs, measured = given
        try:
            return finalize(*configs, measured)
        except ValueError:
            if not _make_room(core, vllm_config):
                raise
        return finalize(*configs, core.model_executor.compile_or_warm_up_model())

    with swapped(engine_core, "finalize_extensible_kv_cache", finalize_or_retreat):
        try:
            return initialize()
        except ValueError:
            allocated = vllm_config.cache_config.num_gpu_blocks is not None
            if allocated or not _make_room(core, vllm_config):
                raise
        return initialize()


def _make_room(core: Any, vllm_config: Any) -> bool:
    launch = launch_of(vllm_config)
    assert launch is not None
    if launch.mode is Mode.WHOLE or steps_in_lockstep(vllm_config.speculative_config):
        return False
    core.collective_rpc(retreat, args=(_NO_ROOM,))
    launch.settle(vllm_config.speculative_config, Mode.WHOLE, _NO_ROOM)
    return True


def _mode(vllm_config: Any) -> Mode:
    launch = launch_of(vllm_config)
    assert launch is not None
    return launch.mode
