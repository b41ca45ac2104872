"""The net under start-up: a stage that fails in the plugin's mode is run again as stock vLLM would run it.

If the mode was not the cause, the second try fails too, and with vLLM's own error.
"""

import functools
import gc
import logging
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.workspace import unlock_workspace

from dspark_plugin.runtime import Hook
from dspark_plugin.runtime.device import RankFailure
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._names import GPU, SPECULATOR
from vllm_ext.worker._graphs import managers_of_the_batch, plan_graphs_as_stock
from vllm_ext.worker.starting._rehearsal import together

logger = logging.getLogger("vllm.dspark_plugin")

RELIES_ON = (
    Hook("vllm.v1.worker.gpu_worker:Worker", "determine_available_memory compile_or_warm_up_model elastic_ep_executor"),
    Hook("vllm.distributed.elastic_ep.elastic_execute:ElasticEPScalingExecutor._release_cuda_graphs"),
    Hook(f"{GPU}.cudagraph_utils:CudaGraphManager", "needs_capture"),
    Hook(SPECULATOR, "use_draft_logits _d2t_scatter_index _draft_scatter_buf _fuse_markov_bias"),
)


def guard_worker(worker: Any) -> None:
    """Both of these stages capture graphs and run whole steps."""
    if not worker.parallel_config.enable_elastic_ep:  # ranks that join later run them alone
        for stage in ("determine_available_memory", "compile_or_warm_up_model"):
            setattr(worker, stage, functools.partial(_run_stage, worker, getattr(worker, stage)))


def _run_stage(worker: Any, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if worker.vllm_config.speculative_config.dspark_launch.mode is not Mode.WHOLE:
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
    runner, launch = worker.model_runner, worker.vllm_config.speculative_config.dspark_launch
    launch.settle(worker.vllm_config.speculative_config, Mode.WHOLE, reason)
    runner.adaptive_verification = None
    if runner.rejection_sampler is not None:
        runner.rejection_sampler.enable_adaptive_verification = False
    gc.collect()
    if runner.cudagraph_manager is not None:
        worker.elastic_ep_executor._release_cuda_graphs()  # vLLM's one way to capture a second time
        for manager in managers_of_the_batch(runner):
            plan_graphs_as_stock(manager)
        if runner.cudagraph_manager.needs_capture():
            unlock_workspace()
    if runner.speculator is not None and launch.sampling_defaults and runner.batch_sharder is None:
        _draft_greedily(runner.speculator)  # the user did not ask for sampled drafts


def _draft_greedily(speculator: Any) -> None:
    """Give back the memory of the drafts' logits. No graph may be alive."""
    speculator.draft_logits = speculator._d2t_scatter_index = speculator._draft_scatter_buf = None
    speculator.use_draft_logits = speculator._fuse_markov_bias = False
    speculator.shared_noise = None
