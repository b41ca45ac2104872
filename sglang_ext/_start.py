"""Starting a scheduler: settle the mode, make the controller, and say in one line what will run.

The mode is the one thing that the plugin changes in a launch. Wherever it cannot hold, the launch becomes stock's.
"""

import gc
import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.dspark_components.dspark_planner import ragged_capture_num_tokens
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode
from transformers import PretrainedConfig

from dspark_plugin.drafter import dialect_of
from dspark_plugin.runtime.device import hardware_name
from dspark_plugin.runtime.monitoring import Exporter, Monitor, Startup
from dspark_plugin.runtime.monitoring import Mode as Verifying
from dspark_plugin.runtime.serving import Key, fingerprint, start_controller
from dspark_plugin.scheduler import Drafting
from dspark_plugin.support import InputError
from sglang_ext._flags import in_flags
from sglang_ext._launch import MODE_VARIABLE, SglangLaunch, in_brief, launch_of
from sglang_ext._memory import NoRoom
from sglang_ext._modes import obstacle, uses_graphs
from sglang_ext._scheduling import SchedulerSide
from sglang_ext._worker import WorkerSide

logger = logging.getLogger(__name__)


def create(original: Callable[..., None], scheduler: Any, server_args: Any, *rest: Any, **kwargs: Any) -> None:
    if not (launch := launch_of(server_args)):
        return original(scheduler, server_args, *rest, **kwargs)
    args = resolved_view(server_args)
    os.environ[MODE_VARIABLE] = launch.mode.value
    if launch.may_fall_back and (reason := _foreseen(launch, server_args)):
        launch.fall_back(reason)
    if launch.mode is not Mode.STATIC and _steps_in_lockstep(args):
        with in_flags():
            launch.settings.require_drafting_suffices()
    original(scheduler, server_args, *rest, **kwargs)
    if not isinstance(scheduler.draft_worker, DSparkWorkerV2):
        launch.require_whole_blocks_suffice(f"the plugin does not know {type(scheduler.draft_worker).__name__}")
    elif scheduler.draft_worker._hosts_draft:
        scheduler.dspark = _scheduler_side(scheduler, launch, args)
    return None


def _steps_in_lockstep(args: Any) -> bool:
    """Data-parallel ranks do, and may share the drafter's collectives."""
    return args.attn_dp_size > 1


def _foreseen(launch: SglangLaunch, server_args: Any) -> str | None:
    args = resolved_view(server_args)
    try:
        model, confident = model_config_of(server_args), _has_confidences(args)
        return obstacle(launch.mode, args, model, graphs=uses_graphs(), has_confidences=confident)
    except Exception as error:
        return f"the plugin could not check this set-up ({in_brief(error)})"


def build_drafter(original: Callable[[Any], None], scheduler: Any) -> None:
    """The mode is built into the drafter's worker, which makes checks of its own."""
    if not ((launch := launch_of(scheduler.server_args)) and launch.may_fall_back):
        return original(scheduler)
    try:
        return original(scheduler)
    except InputError:
        raise
    except ValueError as error:  # if the mode was not the cause, the second try raises it again
        launch.fall_back(f"SGLang refuses any other here ({in_brief(error)})")
    gc.collect()
    return original(scheduler)


def build_pools(original: Callable[[Any], None], scheduler: Any) -> None:
    """What is free is known only once both models are loaded, so a lack of room costs one more load of the drafter."""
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
    return original(scheduler)


def _has_confidences(args: Any) -> bool:
    """Of a drafter that we cannot read, SGLang would assume a head, and fail if its weights are not there."""
    try:
        raw, _ = PretrainedConfig.get_config_dict(
            args.speculative_draft_model_path, revision=args.speculative_draft_model_revision
        )
    except (OSError, ValueError):
        return False
    return dialect_of(raw) is not None or raw.get("enable_confidence_head") is True


def _scheduler_side(scheduler: Any, launch: SglangLaunch, args: Any) -> SchedulerSide:
    worker = scheduler.draft_worker
    group = worker._tp_sync._tp_group
    first = group.rank_in_group == 0
    buckets = tuple(ragged_capture_num_tokens(model_runner=worker.model_runner) or ())
    guard, worker_side, scheduling, reason = None, None, None, launch.reason
    if launch.mode is not Mode.STATIC:
        failure = None
        try:
            worker_side = WorkerSide(worker, requests=len(scheduler.req_to_token_pool.req_to_token))
            if first:
                drafting = Drafting.ALWAYS if _steps_in_lockstep(args) else Drafting.AT_START
                key = _key(worker, args)
                guard, scheduling = start_controller(
                    launch.settings, key, ragged=True, drafting=drafting, buckets=buckets
                )
        except Exception as error:
            logger.exception("dspark-plugin could not start its scheduler.")
            failure = in_brief(error)
        if _on_any_rank(failure is not None, group):
            reason = f"its scheduler did not start ({failure or 'on another rank'})"
            launch.require_whole_blocks_suffice(reason)
            guard, worker_side, scheduling = None, None, None
    if worker_side:
        worker_side.attach(worker)
    monitor = export = None
    if first:
        mode = Verifying.RAGGED if scheduling else Verifying.WHOLE
        head = getattr(worker.draft_model, "confidence_head", None) is not None
        startup = Startup(engine="SGLang", mode=mode, reason=reason, scheduling=scheduling, has_confidence_head=head)
        logger.info("%s", startup.line)
        monitor = Monitor(guard, worker.gamma, buckets)
        if args.enable_metrics:
            export = Exporter((args.served_model_name, get_parallel().dp_rank or 0), worker.gamma, startup.info)
    return SchedulerSide(worker, guard=guard, worker_side=worker_side, monitor=monitor, export=export)


def _on_any_rank(happened: bool, group: Any) -> bool:
    count = torch.tensor(int(happened), device="cpu")
    if group.world_size > 1:
        torch.distributed.all_reduce(count, group=group.cpu_group)
    return bool(count)


def _key(worker: Any, args: Any) -> Key:
    return Key(
        hardware=hardware_name(torch.device(worker.device)),
        engine=f"SGLang {version('sglang')}",
        target=fingerprint(args.model_path, args.revision),
        drafter=fingerprint(args.speculative_draft_model_path, args.speculative_draft_model_revision),
        block_size=worker.gamma,
        dtype=f"{worker.model_runner.dtype}, quantisation {args.quantization}, KV {args.kv_cache_dtype}",
        parallelism=f"tensor {args.tp_size}, data {args.attn_dp_size}, expert {args.ep_size}",
        back_end=f"{args.attention_backend}, graphs {uses_graphs()}, overlap {not args.disable_overlap_schedule}",
    )
