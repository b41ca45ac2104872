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
from typing import Any, TypeVar

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_server_args
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode
from transformers import PretrainedConfig

from dspark_plugin.drafter import dialect_of, length_limit
from dspark_plugin.runtime.checking import PLAIN, TRIMMED, Abilities, require_options_honoured
from dspark_plugin.runtime.device import RankFailure, hardware_name, together
from dspark_plugin.runtime.monitoring import Exporter, Monitor, Startup
from dspark_plugin.runtime.monitoring import Mode as Verifying
from dspark_plugin.runtime.serving import Key, Steering, fingerprint, start_controller
from dspark_plugin.scheduler import Drafting
from dspark_plugin.support import InputError
from sglang_ext._checking import check_steps
from sglang_ext._checkpoints import description_in
from sglang_ext._drafting import can_leave_requests_out
from sglang_ext._flags import in_flags
from sglang_ext._launch import MODE_VARIABLE, SglangLaunch, in_brief, launch_of
from sglang_ext._memory import NoRoom
from sglang_ext._modes import obstacle, uses_graphs
from sglang_ext._scheduling import SchedulerSide
from sglang_ext._widths import build_widths
from sglang_ext._worker import WorkerSide

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def create(original: Callable[..., None], scheduler: Any, server_args: Any, *rest: Any, **kwargs: Any) -> None:
    if not (launch := launch_of(server_args)):
        return original(scheduler, server_args, *rest, **kwargs)
    args = resolved_view(server_args)
    os.environ[MODE_VARIABLE] = launch.mode.value
    if launch.may_fall_back and launch.mode is not Mode.STATIC:
        _foresee(launch, server_args)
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


def _foresee(launch: SglangLaunch, server_args: Any) -> None:
    args = resolved_view(server_args)
    try:
        model, confident = model_config_of(server_args), _has_confidences(args)
        reason = obstacle(launch.mode, args, model, graphs=uses_graphs(), has_confidences=confident)
    except Exception as error:
        return launch.fall_back(f"the plugin could not check this set-up ({in_brief(error)})", to_stock=True)
    return launch.fall_back(reason) if reason else None


def build_drafter(original: Callable[[Any], None], scheduler: Any) -> None:
    """The mode is built into the drafter's worker, which makes checks of its own."""
    launch = launch_of(scheduler.server_args)
    while launch and launch.may_fall_back:
        try:
            return original(scheduler)
        except InputError:
            raise
        except ValueError as error:  # if the mode was not the cause, the last try raises it again
            launch.may_use_head = False
            launch.fall_back(f"SGLang refuses any other here ({in_brief(error)})")
        gc.collect()
    return original(scheduler)


def build_head(original: Callable[[Any], Any], config: Any) -> Any:
    """SGLang builds the confidence head only for ragged batches, but one length is chosen from it too."""
    launch = launch_of(get_server_args())
    if not (launch and launch.verifying is Verifying.UNIFORM and launch.may_use_head):
        return original(config)
    with envs.SGLANG_RAGGED_VERIFY_MODE.override(Mode.COMPACT.value):
        return original(config) if getattr(config, "enable_confidence_head", None) else None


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


def capture_graphs(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    launch, worker = launch_of(scheduler.server_args), scheduler.draft_worker
    if launch and isinstance(worker, DSparkWorkerV2) and worker._hosts_draft:
        wanted = launch.widths(worker.gamma)
        worker.dspark_widths, worker.model_runner.dspark_worker = build_widths(worker, wanted), worker
        if launch.verifying is Verifying.UNIFORM and wanted and wanted[0] not in worker.dspark_widths:
            worker.dspark_widths.clear()
            launch.fall_back("the graphs of a narrower step could not be captured")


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
    first = worker._tp_sync._tp_group.rank_in_group == 0
    guard, worker_side, scheduling, check, reason = None, None, None, None, launch.reason
    try:
        if launch.verifying is not Verifying.WHOLE:
            worker_side = _on_all_ranks(worker, lambda: _worker_side(scheduler, launch, args))
            worker_side.attach(worker)
            abilities = _abilities(worker_side, launch, args)
            logger.info("DSpark checks each kind of step that it may take.")
            check = check_steps(scheduler, worker_side, abilities, launch.settings.options)
            if TRIMMED in check.turned_off:
                raise _OnlyWholeBlocks("trimmed steps failed the check at start")
            with in_flags():
                require_options_honoured(launch.settings, check.turned_off)
            given: dict[str, Any] = abilities.without(check.turned_off).for_controller | {"graphs": worker_side.graphs}
            start = functools.partial(start_controller, launch.settings, _key(worker, args, ragged=abilities.ragged))
            guard, scheduling = _on_all_ranks(worker, lambda: start(**given) if first else (None, None))
    except _OnlyWholeBlocks as why:
        launch.require_whole_blocks_suffice(reason := str(why))
        if worker_side:
            worker_side.detach(worker)
        worker_side = None
    monitor = export = steering = None
    if first:
        startup = Startup(
            engine="SGLang",
            mode=launch.verifying if scheduling else Verifying.WHOLE,
            reason=reason,
            scheduling=scheduling,
            check=check,
            confidences=_source_of_confidences(worker),
            drafter_kv_tokens=_drafter_kv_tokens(worker, scheduler.max_total_num_tokens),
        )
        logger.info("%s", startup.line)
        limit = length_limit(description_in(worker.draft_model_runner.model_config.hf_config))
        slots = max(worker.gamma, worker_side.copy_size if worker_side else 0)
        monitor = Monitor(guard, slots, worker_side.graphs if worker_side else None, limit)
        if args.enable_metrics:
            labels = args.served_model_name, get_parallel().dp_rank or 0
            export = Exporter(labels, slots, startup.info, launch.settings.options)
        if guard and launch.settings.options.control:
            plain_failed = check is not None and PLAIN in check.turned_off
            steering = Steering(
                guard, worker.gamma, lockstep=_steps_in_lockstep(args), can_cap=False, plain_failed=plain_failed
            )
    return SchedulerSide(
        worker, guard=guard, worker_side=worker_side, monitor=monitor, export=export, steering=steering
    )


class _OnlyWholeBlocks(Exception):
    """Its message follows the word "because". It is raised on every rank."""


def _on_all_ranks(worker: Any, start: Callable[[], Result]) -> Result:
    try:
        return together(start, worker._tp_sync._tp_group.cpu_group)
    except RankFailure as failure:
        logger.exception("dspark-plugin could not start its scheduler.")
        cause = failure.__cause__ if isinstance(failure.__cause__, Exception) else failure
        raise _OnlyWholeBlocks(f"its scheduler did not start ({in_brief(cause)})") from None


def _worker_side(scheduler: Any, launch: SglangLaunch, args: Any) -> WorkerSide:
    worker = scheduler.draft_worker
    copy_size = max(worker.gamma, max(worker.dspark_widths, default=0) - 1) * bool(launch.copy_size)
    if worker._sharded_accept:
        with in_flags():
            launch.settings.require_no_copies("each rank accepts drafts by its own part of the vocabulary")
        copy_size = 0
    requests = len(scheduler.req_to_token_pool.req_to_token)
    return WorkerSide(worker, args, worker.dspark_widths, requests=requests, copy_size=copy_size)


def _abilities(side: WorkerSide, launch: SglangLaunch, args: Any) -> Abilities:
    worker, ragged = side.worker, launch.verifying is Verifying.RAGGED
    return Abilities(
        block_size=worker.gamma,
        ragged=ragged,
        drafting=Drafting.ALWAYS if _steps_in_lockstep(args) else Drafting.AT_START,
        lengths=() if ragged else tuple(sorted({worker.gamma, *(width - 1 for width in side.widths)})),
        may_rest=can_leave_requests_out(worker),
        copy_size=side.copy_size,
        wide=side.copy_size > worker.gamma,
    )


def _source_of_confidences(worker: Any) -> str:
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
        drafter=fingerprint(args.speculative_draft_model_path, args.speculative_draft_model_revision),
        block_size=worker.gamma,
        dtype=f"{worker.model_runner.dtype}, quantisation {args.quantization}, KV {args.kv_cache_dtype}",
        parallelism=f"tensor {args.tp_size}, data {args.attn_dp_size}, expert {args.ep_size}",
        back_end=f"{args.attention_backend}, graphs {uses_graphs()}, overlap {not args.disable_overlap_schedule}"
        + ", one length" * (not ragged),
    )
