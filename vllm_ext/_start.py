"""Starting the engine core: ready the workers, make the controller, and say in one line what will run."""

import logging
from typing import Any

import vllm

from dspark_plugin.drafter import length_limit
from dspark_plugin.runtime.checking import PLAIN, TRIMMED, Abilities, require_options_honoured
from dspark_plugin.runtime.monitoring import Mode, Monitor, Startup
from dspark_plugin.runtime.serving import Key, Steering, fingerprint, start_controller
from dspark_plugin.scheduler import Drafting
from vllm_ext._checking import check_steps, within
from vllm_ext._launch import EXACT_REJECTION, launch_of, steps_in_lockstep
from vllm_ext._profiling import time_steps
from vllm_ext._scheduling import SchedulerSide
from vllm_ext._steering import open_core
from vllm_ext._worker import Readiness, get_ready

logger = logging.getLogger("vllm.dspark_plugin")


def prepare(core: Any, vllm_config: Any) -> None:
    launch = launch_of(vllm_config)
    assert launch is not None
    guard, workers = None, []
    if launch.mode is not Mode.WHOLE:
        workers = list(filter(None, core.collective_rpc(get_ready)))
        launch.settle(vllm_config.speculative_config, workers[0].mode, workers[0].reason)
        if not all(worker.has_buffers or worker.mode is Mode.WHOLE for worker in workers):
            launch.mode, launch.reason = Mode.WHOLE, "the plugin's buffers could not be made"
    launch.require_options_honoured(vllm_config.speculative_config)
    ready = workers[0] if launch.mode is not Mode.WHOLE else None
    lockstep, scheduling, check, offering = steps_in_lockstep(vllm_config.speculative_config), None, None, launch
    if ready:
        abilities = Abilities(
            block_size=launch.block_size,
            ragged=ready.mode is Mode.RAGGED,
            drafting=Drafting.ALWAYS if lockstep else Drafting.AT_END,
            lengths=tuple(width - 1 for width in ready.graphs.widths),
            may_rest=ready.may_rest,
            copy_size=launch.copy_size,
            wide=launch.copy_size > launch.block_size,
        )
        logger.info("DSpark checks each kind of step that it may take.")
        check = core.collective_rpc(check_steps, args=(abilities, ready.graphs, ready.max_logits))[-1]
        abilities = abilities.without(check.turned_off)
        offering = within(launch, abilities)
        if TRIMMED in check.turned_off:
            ready, launch.mode, launch.reason = None, Mode.WHOLE, "trimmed steps failed the check at start"
        launch.require_options_honoured(vllm_config.speculative_config)
        require_options_honoured(launch.settings, check.turned_off)
    if ready:
        guard, scheduling = start_controller(
            launch.settings,
            _key(vllm_config, launch.block_size, ready),
            graphs=ready.graphs,
            # Each rank of those that step together has its own cache, so they could disagree on timing steps.
            time_steps=lambda: () if lockstep else core.collective_rpc(time_steps, args=(abilities.lengths,))[-1],
            **abilities.for_controller,
        )
        if launch.settings.options.control:
            plain_failed = check is not None and PLAIN in check.turned_off
            open_core(
                core, Steering(guard, launch.block_size, lockstep=lockstep, can_cap=True, plain_failed=plain_failed)
            )
    startup = Startup(
        engine="vLLM",
        mode=launch.mode,
        reason=launch.reason,
        scheduling=scheduling,
        check=check,
        confidences="the drafter's confidence head"
        if ready and ready.has_confidence_head
        else "vLLM's acceptance estimator",
        drafter_kv_tokens=ready
        and round(ready.drafter_kv_share * (vllm_config.cache_config.kv_cache_size_tokens or 0)),
    )
    logger.info("%s", startup.line)
    launch.info = startup.info
    spec = vllm_config.speculative_config
    limit = length_limit(getattr(spec, "dspark_description", None))
    monitor = Monitor(guard, spec.num_speculative_tokens, ready.graphs if ready else None, limit)
    vllm_config.dspark_scheduler_side = SchedulerSide(
        guard,
        monitor,
        offering,
        ready.max_logits if ready else None,
        vllm_config.scheduler_config.max_num_batched_tokens,
    )


def _key(vllm_config: Any, block_size: int, ready: Readiness) -> Key:
    model, spec, parallel = vllm_config.model_config, vllm_config.speculative_config, vllm_config.parallel_config
    # What is accepted, and so the calibration, follows the rule of rejection.
    rejection = "" if spec.rejection_sample_method in EXACT_REJECTION else f", {spec.rejection_sample_method} rejection"
    return Key(
        hardware=ready.hardware,
        engine=f"vLLM {vllm.__version__}",
        target=fingerprint(model.model, model.revision),
        drafter=fingerprint(spec.draft_model_config.model, spec.revision),
        block_size=block_size,
        dtype=f"{model.dtype}, quantisation {model.quantization}, KV {vllm_config.cache_config.cache_dtype}",
        parallelism=f"tensor {parallel.tensor_parallel_size}, pipeline {parallel.pipeline_parallel_size}, "
        f"data {parallel.data_parallel_size}",
        back_end=f"{ready.attention}, graphs {vllm_config.compilation_config.cudagraph_mode}, "
        f"async {vllm_config.scheduler_config.async_scheduling}, {ready.mode.name.lower()}{rejection}",
    )
