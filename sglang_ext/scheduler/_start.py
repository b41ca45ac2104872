"""Starting a scheduler: settle the mode, make the controller, and say in one line what will run.

The mode is the one thing that the plugin changes in a launch. Wherever one cannot hold it takes the next: ragged, one
length for the batch, and at last stock's whole blocks.
"""

import functools
import gc
import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_schedule, get_server_args
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode
from transformers import PretrainedConfig

from dspark_plugin.drafter import dialect_of, fingerprint
from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.device import Lockstep, PlanRelay, RankFailure, hardware_name, together
from dspark_plugin.runtime.monitoring import Exporter, StartCheck
from dspark_plugin.runtime.monitoring import Mode as Verifying
from dspark_plugin.runtime.serving import Key
from dspark_plugin.runtime.starting import Ready, start_serving
from dspark_plugin.scheduler import Abilities, Drafting
from dspark_plugin.support import InputError, first_sentence
from sglang_ext._flags import in_flags
from sglang_ext._paths import SCHEDULER, WORKER
from sglang_ext.launch import MODE_VARIABLE, NoRoom, SglangLaunch, launch_of, obstacle, uses_graphs
from sglang_ext.models import description_in, is_dflash2
from sglang_ext.scheduler._checking import check_steps
from sglang_ext.scheduler._scheduling import SchedulerSide
from sglang_ext.scheduler._swapping import RanksWeights, why_no_swaps
from sglang_ext.worker import (
    BlockSide,
    LightPasses,
    Widths,
    WorkerSide,
    can_leave_requests_out,
    can_search,
    capture_kept_open,
    extend_components,
    hand_to_components,
    tree_sizes,
)

RELIES_ON = (
    Hook(SCHEDULER, "server_args draft_worker tp_worker req_to_token_pool max_total_num_tokens"),
    Hook(WORKER, "_draft_requires_dp_sync"),
    Hook("sglang.srt.mem_cache.memory_pool:ReqToTokenPool", "req_to_token"),
    Hook("sglang.srt.distributed.parallel_state:GroupCoordinator", "cpu_group rank_in_group world_size device_group"),
)

logger = logging.getLogger(__name__)


@hook(f"{SCHEDULER}.__init__", "server_args")
def create(original: Callable[..., None], scheduler: Any, server_args: Any, *rest: Any, **kwargs: Any) -> None:
    if not (launch := launch_of(server_args)):
        return original(scheduler, server_args, *rest, **kwargs)
    args = resolved_view(server_args)
    os.environ[MODE_VARIABLE] = launch.mode.value
    if launch.may_fall_back and launch.mode is not Mode.STATIC:
        _foresee(launch, server_args)
    if launch.has_drafter and launch.mode is not Mode.STATIC and launch.in_lockstep:
        with in_flags():
            launch.settings.require_drafting_suffices()
    try:
        original(scheduler, server_args, *rest, **kwargs)
        if not (launch.is_stepwise or isinstance(scheduler.draft_worker, DSparkWorkerV2)):
            launch.require_whole_blocks_suffice(f"the plugin does not know {type(scheduler.draft_worker).__name__}")
        elif scheduler.draft_worker._hosts_draft:
            with in_flags():
                scheduler.dspark = _scheduler_side(scheduler, launch, args)
    except (
        SystemExit
    ) as stop:  # a rank that fails alone exits, and SGLang stops the others at once only for an Exception
        raise RuntimeError(f"This rank cannot go on starting ({stop.__cause__ or stop!r}).") from stop
    return None


def _hosts_a_drafter(worker: Any) -> bool:
    """Of several pipeline stages, only the last does."""
    return isinstance(worker, DSparkWorkerV2) and worker._hosts_draft


def _foresee(launch: SglangLaunch, server_args: Any) -> None:
    args = resolved_view(server_args)
    try:
        model, confident = model_config_of(server_args), not launch.has_drafter or _has_confidences(args)
        reason = obstacle(launch.mode, args, model, graphs=uses_graphs(), has_confidences=confident)
    except Exception as error:
        return launch.fall_back(f"the plugin could not check this set-up ({first_sentence(error)})", to_stock=True)
    return launch.fall_back(reason) if reason else None


@hook(f"{SCHEDULER}.maybe_init_draft_worker")
def build_drafter(original: Callable[[Any], None], scheduler: Any) -> None:
    """The mode is built into the drafter's worker, which makes checks of its own."""
    if not (launch := launch_of(scheduler.server_args)):
        return original(scheduler)
    _build_in_best_mode(original, scheduler, launch)
    return extend_components(scheduler.draft_worker) if _hosts_a_drafter(scheduler.draft_worker) else None


def _build_in_best_mode(original: Callable[[Any], None], scheduler: Any, launch: SglangLaunch) -> None:
    while launch.may_fall_back:
        try:
            return original(scheduler)
        except InputError:
            raise
        except ValueError as error:  # if the mode was not the cause, the last try raises it again
            launch.may_use_head = False
            launch.fall_back(f"SGLang refuses any other here ({first_sentence(error)})")
        gc.collect()
    return original(scheduler)


@hook("sglang.srt.models.dspark:build_confidence_head", "config")
def build_head(original: Callable[[Any], Any], config: Any) -> Any:
    """SGLang builds the confidence head only for ragged batches, but one length is chosen from it too."""
    launch = launch_of(get_server_args())
    if not (launch and launch.verifying is Verifying.UNIFORM and launch.may_use_head):
        return original(config)
    with envs.SGLANG_RAGGED_VERIFY_MODE.override(Mode.COMPACT.value):
        return original(config) if getattr(config, "enable_confidence_head", None) else None


@hook(f"{SCHEDULER}.init_memory_pools")
def build_pools(original: Callable[[Any], None], scheduler: Any) -> None:
    """What is free is known only once both models are loaded, so a lack of room costs one more load of the drafter."""
    while True:
        try:
            return original(scheduler)
        except NoRoom as error:
            reason = str(error)
        launch = launch_of(scheduler.server_args)
        assert launch is not None
        launch.fall_back(reason)
        if (epilogue := scheduler.draft_worker._verify_epilogue) is not None:
            scheduler.tp_worker.model_runner.capture_tail_hooks.remove(epilogue.capture_hook)
        scheduler.draft_worker = epilogue = None
        gc.collect()
        scheduler.maybe_init_draft_worker()


@hook(f"{SCHEDULER}.init_all_cuda_graphs")
def capture_graphs(original: Callable[[Any], None], scheduler: Any) -> None:
    launch, worker = launch_of(scheduler.server_args), scheduler.draft_worker
    if not (launch and _hosts_a_drafter(worker)):
        return original(scheduler)
    with capture_kept_open():
        original(scheduler)
        widths = worker.model_runner.dspark = Widths(worker, launch.widths(worker.gamma))
        if launch.tree_nodes and not can_search(worker):
            launch.give_up_trees("the plugin cannot run this drafter's heads apart from its pass")
        widths.build_trees(launch.tree_nodes)
    launch.require_widths(widths, worker.gamma)
    is_ordinary = can_leave_requests_out(worker)
    light = launch.light_passes(worker.gamma, get_schedule().max_running_requests) if is_ordinary else []
    worker.dspark_light_passes = LightPasses(worker, light, len(worker.model_runner.req_to_token_pool.req_to_token))
    worker.dspark_light_passes.build_searching(tree_sizes(widths)[0].requests if widths.trees else ())
    if launch.has_drafter:
        worker.draft_model_runner.dspark = worker.dspark_light_passes
    return None


def _has_confidences(args: Any) -> bool:
    """Of a drafter that we cannot read, SGLang would assume a head, and fail if its weights are not there."""
    try:
        raw, _ = PretrainedConfig.get_config_dict(
            args.speculative_draft_model_path, revision=args.speculative_draft_model_revision
        )
    except (OSError, ValueError):
        return False
    return dialect_of(raw) is not None or is_dflash2(raw) or raw.get("enable_confidence_head") is True


def _scheduler_side(scheduler: Any, launch: SglangLaunch, args: Any) -> SchedulerSide:
    worker, mode, reason, side = scheduler.draft_worker, launch.verifying, launch.reason, None
    group, options = worker._tp_sync._tp_group, launch.settings.options
    on_all_ranks = functools.partial(together, cpu_group=get_parallel().tp_group.cpu_group)
    if mode is not Verifying.WHOLE:
        try:
            side = on_all_ranks(lambda: _worker_side(scheduler, launch, args))
        except RankFailure as failure:
            logger.exception("dspark-plugin could not start its scheduler.")
            cause = first_sentence(failure.__cause__ or failure)
            mode, reason = Verifying.WHOLE, f"its scheduler did not start ({cause})"

    def check(abilities: Abilities) -> StartCheck:
        assert side is not None
        side.attach()
        logger.info("DSpark checks each kind of step that it may take.")
        return check_steps(scheduler, side, abilities, options)

    ready = Ready(
        engine="SGLang",
        mode=mode,
        reason=reason,
        abilities=_abilities(side, launch, args) if side else Abilities(block_size=worker.gamma, ragged=False),
        graphs=lambda: worker.model_runner.dspark.graphs,
        target=(args.model_path, args.revision),
        drafter=description_in(worker.draft_model_runner.model_config.hf_config) if launch.has_drafter else None,
        confidences=_source_of_confidences(worker),
        drafter_kv_tokens=_drafter_kv_tokens(worker, scheduler.max_total_num_tokens) if launch.has_drafter else None,
        why_no_trees="they could not be built, or failed the check at start"
        if launch.tree_nodes
        else launch.why_no_trees,
        may_steer_to_cap=False,
        weights=functools.partial(RanksWeights, worker),
        why_no_swaps=why_no_swaps(worker, args) if launch.has_drafter and not launch.is_stepwise else None,
        shares_its_cache=bool(args.kv_events_config) or args.disaggregation_mode != "null",
        has_planner=group.rank_in_group == 0,
    )
    key = functools.partial(_key, worker, args, ragged=ready.abilities.ragged)
    serving = start_serving(launch.settings, ready, key=key, check_steps=check, together=on_all_ranks)
    if side:
        side.may_drop_upkeep, side.never_drafts = serving.abilities.may_drop_upkeep, options.never_drafts
    if serving.mode is Verifying.WHOLE:
        launch.require_whole_blocks_suffice(serving.reason)
        hand_to_components(worker, side := None)
    export = None
    if serving.startup:
        logger.info("%s", serving.startup.line)
        if args.enable_metrics:
            labels = args.served_model_name, get_parallel().dp_rank or 0
            export = Exporter(labels, serving.abilities.max_draft_length, serving.startup.info, options)
    relay = PlanRelay(serving.abilities, group.cpu_group) if side and group.world_size > 1 else None
    lockstep = None
    if launch.in_lockstep and serving.mode is Verifying.UNIFORM:
        if not serving.abilities.may_skip_drafter:
            launch.settings.require_drafting_suffices()
        lockstep = Lockstep(
            serving.abilities, get_parallel().tp_group.cpu_group, starts_plain=options.policy == "plain"
        )
    return SchedulerSide(
        worker_side=side,
        planner=serving.planner,
        export=export,
        steering=serving.steering,
        swap=serving.swap,
        relay=relay,
        lockstep=lockstep,
    )


def _worker_side(scheduler: Any, launch: SglangLaunch, args: Any) -> WorkerSide:
    worker = scheduler.draft_worker
    copy_size = max(worker.gamma, max(worker.model_runner.dspark, default=0) - 1) * bool(launch.copy_size)
    if worker._sharded_accept:
        launch.settings.require_no_copies("each rank accepts drafts by its own part of the vocabulary")
        copy_size = 0
    side_class = worker.dspark_side_class if launch.is_stepwise else BlockSide
    return side_class(worker, args, rows=len(scheduler.req_to_token_pool.req_to_token), copy_size=copy_size)


def _abilities(side: WorkerSide, launch: SglangLaunch, args: Any) -> Abilities:
    worker, ragged = side.worker, launch.verifying is Verifying.RAGGED
    # Ranks that share one length agree on the draft pass too. An idle one still joins a drafter that has collectives.
    must_draft = launch.in_lockstep and launch.has_drafter and (ragged or worker._draft_requires_dp_sync)
    return Abilities(
        block_size=worker.gamma,
        ragged=ragged,
        drafting=Drafting.ALWAYS if must_draft else Drafting.AT_START,
        has_drafter=launch.has_drafter,
        lengths=() if ragged else tuple(sorted({worker.gamma, *(width - 1 for width in side.widths)})),
        may_rest=side.may_rest,
        copy_size=side.copy_size,
        wide_buckets=tuple(size for width in side.widths.values() for size in width.buckets),
        light_passes=tuple(side.light),
        trees=side.trees.sizes if side.trees else (),
        drafts_stepwise=launch.is_stepwise,
        vocab_size=worker.model_runner.model_config.vocab_size,
        may_drop_upkeep=side.backlog is not None and not args.kv_events_config and args.disaggregation_mode == "null",
    )


def _source_of_confidences(worker: Any) -> str:
    if worker.draft_model is None:
        return "the lengths of matches, since there is no drafter"
    if getattr(worker.draft_model, "confidence_head", None) is not None:
        return "the drafter's confidence head"
    return "earlier rounds alone" if worker._acceptance_estimator is None else "SGLang's acceptance estimator"


def _drafter_kv_tokens(worker: Any, tokens: int) -> int | None:
    pools = (runner.token_to_kv_pool for runner in (worker.draft_model_runner, worker.model_runner))
    drafter, target = (getattr(pool, "mem_usage", 0) for pool in pools)
    return round(tokens * drafter / target) if target else None


def _key(worker: Any, args: Any, *, ragged: bool) -> Key:
    return Key(
        hardware=hardware_name(torch.device(worker.device)),
        engine=f"SGLang {version('sglang')}",
        target=fingerprint(args.model_path, args.revision),
        drafter=fingerprint(args.speculative_draft_model_path or args.model_path, args.speculative_draft_model_revision)
        + ", copies alone" * (worker.draft_model is None)
        + f", {args.speculative_algorithm}" * (args.speculative_algorithm != "DSPARK"),
        block_size=worker.gamma,
        dtype=f"{worker.model_runner.dtype}, quantisation {args.quantization}, KV {args.kv_cache_dtype}",
        parallelism=f"tensor {args.tp_size}, data {args.attn_dp_size}, expert {args.ep_size}",
        back_end=f"{args.attention_backend}, graphs {uses_graphs()}, overlap {not args.disable_overlap_schedule}"
        + ", one length" * (not ragged),
    )
