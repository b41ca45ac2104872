"""Starting the engine core: size the KV cache, ready the workers, make the planner, and say what will run."""

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.engine import core as engine_core

from dspark_plugin.drafter import fingerprint
from dspark_plugin.runtime import Hook, swapped
from dspark_plugin.runtime.device import Lockstep
from dspark_plugin.runtime.monitoring import Mode, StartCheck
from dspark_plugin.runtime.serving import Key, Reply, Steering
from dspark_plugin.runtime.starting import Ready, start_serving
from dspark_plugin.scheduler import Abilities
from dspark_plugin.scheduler.cost import Graphs, StepSample
from dspark_plugin.support import InputError
from vllm_ext.launch import EXACT_REJECTION, VllmLaunch, may_share_a_length, naming_the_options, steps_in_lockstep
from vllm_ext.scheduler._step import SchedulerSide
from vllm_ext.worker import allow_swaps, swap_weights
from vllm_ext.worker import starting as workers

logger = logging.getLogger("vllm.dspark_plugin")

_NO_ROOM = "the KV cache would not hold the longest request beside the graphs of any other mode"

RELIES_ON = (
    Hook("vllm.v1.engine.core:EngineCore", "model_executor"),
    Hook("vllm.v1.engine.core:EngineCore.collective_rpc", "method"),
    Hook(
        "vllm.v1.engine.core:finalize_extensible_kv_cache",
        "vllm_config kv_cache_config compilation_times | "
        "vllm_config kv_cache_configs scheduler_kv_cache_config compilation_times",  # vLLM 0.35's
    ),
    Hook("vllm.config.cache:CacheConfig", "cache_dtype kv_cache_size_tokens num_gpu_blocks"),
    Hook("vllm.config.scheduler:SchedulerConfig", "async_scheduling max_num_batched_tokens"),
)


def start_engine_core(initialize_kv_caches: Callable[[], Any], core: Any, vllm_config: Any) -> Any:
    """Returns the KV cache's config. By then the workers are warm, and vLLM is yet to make its scheduler."""
    launch = vllm_config.speculative_config.dspark_launch
    kv_cache_config = _size_kv_cache(initialize_kv_caches, core, vllm_config, launch)
    _start_planner(core, vllm_config, launch)
    return kv_cache_config


def _size_kv_cache(initialize: Callable[[], Any], core: Any, vllm_config: Any, launch: VllmLaunch) -> Any:
    """vLLM takes the mode's graphs out of the KV cache. It checks the rest by estimate, and again once they exist."""
    finalize, spec = engine_core.finalize_extensible_kv_cache, vllm_config.speculative_config

    def make_room() -> bool:
        if launch.mode is Mode.WHOLE or steps_in_lockstep(spec):
            return False
        core.collective_rpc(workers.retreat, args=(_NO_ROOM,))
        launch.settle(spec, Mode.WHOLE, _NO_ROOM)
        return True

    def finalize_or_retreat(*given: Any) -> int:
        try:
            return finalize(*given)
        except ValueError:
            if not make_room():
                raise
        return finalize(*given[:-1], core.model_executor.compile_or_warm_up_model())

    with swapped(engine_core, "finalize_extensible_kv_cache", finalize_or_retreat):
        try:
            return initialize()
        except ValueError:
            if vllm_config.cache_config.num_gpu_blocks is not None or not make_room():
                raise
        return initialize()


def _start_planner(core: Any, vllm_config: Any, launch: VllmLaunch) -> None:
    spec, worker = vllm_config.speculative_config, _ready_worker(core, vllm_config, launch)
    launch.require_options_honoured(spec)

    def check_steps(abilities: Abilities) -> StartCheck:
        logger.info("DSpark checks each kind of step that it may take.")
        return core.collective_rpc(workers.check_steps, args=(abilities, worker))[-1]

    def time_steps(abilities: Abilities) -> list[StepSample]:
        # Each rank of those that step together has its own cache, so they could disagree on timing steps.
        return [] if steps_in_lockstep(spec) else core.collective_rpc(workers.time_steps, args=(abilities,))[-1]

    kv_tokens = vllm_config.cache_config.kv_cache_size_tokens or 0
    ready = Ready(
        engine="vLLM",
        mode=launch.mode,
        reason=launch.reason,
        abilities=worker.abilities if worker else Abilities(block_size=launch.block_size, ragged=False),
        graphs=lambda: worker.graphs if worker else Graphs(),
        target=(vllm_config.model_config.model, vllm_config.model_config.revision),
        drafter=getattr(spec, "dspark_description", None),
        confidences=_source_of_confidences(launch, worker),
        drafter_kv_tokens=round(worker.drafter_kv_share * kv_tokens) if worker else None,
        may_steer_to_cap=True,
        weights=functools.partial(_WorkersWeights, core),
        why_no_swaps=_why_no_swaps(vllm_config),
        shares_its_cache=bool(vllm_config.kv_transfer_config or vllm_config.kv_events_config),
    )
    with naming_the_options():
        serving = start_serving(
            launch.settings,
            ready,
            key=lambda: _key(vllm_config, worker),
            check_steps=check_steps,
            time_steps=time_steps,
        )
    assert serving.planner
    assert serving.startup
    logger.info("%s", serving.startup.line)
    launch.mode, launch.reason, launch.info = serving.mode, serving.reason, serving.startup.info
    if serving.steering:
        _open_to_steering(core, serving.steering)
    max_logits, max_tokens = worker.max_logits if worker else None, vllm_config.scheduler_config.max_num_batched_tokens
    side = vllm_config.dspark_scheduler_side = SchedulerSide(
        serving.planner, max_logits=max_logits, max_tokens=max_tokens, swap=serving.swap
    )
    if may_share_a_length(spec):
        abilities = serving.abilities if serving.mode is Mode.UNIFORM else None
        side.lockstep = Lockstep(abilities, core.dp_group, starts_plain=launch.settings.options.policy == "plain")


class _WorkersWeights:
    def __init__(self, core: Any, folder: Path) -> None:
        self._core = core
        core.collective_rpc(allow_swaps, args=(folder,))

    def stage(self, name: object) -> None:
        self._on_all_workers("stage", name)

    def apply(self) -> None:
        self._on_all_workers("apply")

    def go_back(self) -> None:
        self._core.collective_rpc(swap_weights, args=("go_back",))

    def _on_all_workers(self, *given: object) -> None:
        if error := next(filter(None, self._core.collective_rpc(swap_weights, args=given)), None):
            raise InputError(error)


def _why_no_swaps(vllm_config: Any) -> str | None:
    if vllm_config.model_config.enable_sleep_mode:
        return "its weights may be asleep"
    drafter = vllm_config.speculative_config.draft_model_config
    return "that drafter is quantised" if drafter and drafter.quantization else None


def _source_of_confidences(launch: VllmLaunch, worker: workers.Readiness | None) -> str:
    if not launch.has_drafter:
        return "the lengths of matches, since there is no drafter"
    return "the drafter's confidence head" if worker and worker.has_confidence_head else "vLLM's acceptance estimator"


def _ready_worker(core: Any, vllm_config: Any, launch: VllmLaunch) -> workers.Readiness | None:
    """The mode follows what the workers found. With whole blocks they do nothing for the plugin, and this is None."""
    if launch.mode is Mode.WHOLE:
        return None
    first, *others = filter(None, core.collective_rpc(workers.get_ready))
    launch.settle(vllm_config.speculative_config, first.mode, first.reason)
    if not all(worker.has_buffers or worker.mode is Mode.WHOLE for worker in (first, *others)):
        launch.mode, launch.reason = Mode.WHOLE, "the plugin's buffers could not be made"
    return None if launch.mode is Mode.WHOLE else first


def _open_to_steering(core: Any, steering: Steering) -> None:
    """The front end's route calls this method of the engine core, between two of its steps."""

    def steer(changes: str, apply: bool) -> Reply:
        return steering(json.loads(changes), apply) | {"engine": getattr(core, "engine_index", 0)}

    core.dspark_steer = steer


def _key(vllm_config: Any, worker: Any) -> Key:
    model, spec, parallel = vllm_config.model_config, vllm_config.speculative_config, vllm_config.parallel_config
    # What is accepted, and so the calibration, follows the rule of rejection.
    rejection = "" if spec.rejection_sample_method in EXACT_REJECTION else f", {spec.rejection_sample_method} rejection"
    return Key(
        hardware=worker.hardware,
        engine=f"vLLM {vllm.__version__}",
        target=fingerprint(model.model, model.revision),
        drafter=fingerprint(spec.draft_model_config.model, spec.revision)
        + f", {spec.method}" * (spec.method != "dspark"),
        block_size=worker.abilities.block_size,
        dtype=f"{model.dtype}, quantisation {model.quantization}, KV {vllm_config.cache_config.cache_dtype}",
        parallelism=f"tensor {parallel.tensor_parallel_size}, pipeline {parallel.pipeline_parallel_size}, "
        f"data {parallel.data_parallel_size}",
        back_end=f"{worker.attention}, graphs {vllm_config.compilation_config.cudagraph_mode}, "
        f"async {vllm_config.scheduler_config.async_scheduling}, {worker.mode.name.lower()}{rejection}",
    )
