"""Starting a scheduler: settle the mode, make the controller, and say in one line what will run."""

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

from dspark_plugin import __version__
from dspark_plugin.drafter._dialects import dialect_of
from dspark_plugin.monitoring._metrics import Exporter
from dspark_plugin.monitoring._monitor import Monitor
from dspark_plugin.scheduler._controller import Drafting
from dspark_plugin.serving._cache import Key, fingerprint
from dspark_plugin.serving._device import Shield, hardware_name
from dspark_plugin.serving._start import start_controller
from sglang_ext._launch import MODE_VARIABLE, Launch, launch_of
from sglang_ext._modes import obstacle, uses_graphs
from sglang_ext._scheduling import SchedulerSide
from sglang_ext._worker import WorkerSide

logger = logging.getLogger(__name__)

_MODE_NAMES = {
    Mode.COMPACT: "ragged verification",
    Mode.CAP_ACCEPT: "whole blocks with capped acceptance",
    Mode.STATIC: "whole blocks, as in stock SGLang",
}


def create(original: Callable[..., None], scheduler: Any, server_args: Any, *rest: Any, **kwargs: Any) -> None:
    if not (launch := launch_of(server_args)):
        return original(scheduler, server_args, *rest, **kwargs)
    args = resolved_view(server_args)
    if not launch.insisted and launch.mode is not Mode.STATIC:
        model, confident = model_config_of(server_args), _has_confidences(args)
        if reason := obstacle(launch.mode, args, model, graphs=uses_graphs(), has_confidences=confident):
            launch.mode, launch.reason = Mode.STATIC, reason
    os.environ[MODE_VARIABLE] = launch.mode.value
    original(scheduler, server_args, *rest, **kwargs)
    if isinstance(scheduler.draft_worker, DSparkWorkerV2) and scheduler.draft_worker._hosts_draft:
        scheduler.dspark = _scheduler_side(scheduler, launch, args)
    return None


def _has_confidences(args: Any) -> bool:
    """Of a drafter that we cannot read, SGLang would assume a head, and fail if its weights are not there."""
    try:
        raw, _ = PretrainedConfig.get_config_dict(
            args.speculative_draft_model_path, revision=args.speculative_draft_model_revision
        )
    except (OSError, ValueError):
        return False
    return dialect_of(raw) is not None or raw.get("enable_confidence_head") is True


def _scheduler_side(scheduler: Any, launch: Launch, args: Any) -> SchedulerSide:
    worker = scheduler.draft_worker
    first = worker._tp_sync._tp_group.rank_in_group == 0
    guard, worker_side, line = None, None, f"{_MODE_NAMES[launch.mode]}, because {launch.reason}"
    if launch.mode is not Mode.STATIC and not (worker_side := _worker_side(scheduler)):
        line = f"{_MODE_NAMES[Mode.STATIC]}, because there is no memory for the plugin's buffers"
    buckets: tuple[int, ...] = ()
    if worker_side and first:
        buckets = tuple(ragged_capture_num_tokens(model_runner=worker.model_runner) or ())
        guard, policy = start_controller(
            launch.settings,
            _key(worker, args),
            ragged=True,
            # Data-parallel ranks step together, and may share the drafter's collectives.
            drafting=Drafting.ALWAYS if args.attn_dp_size > 1 else Drafting.AT_START,
            buckets=buckets,
        )
        source = "SGLang's acceptance estimator" if worker.draft_model.confidence_head is None else "the drafter"
        line += f". {policy}; confidences from {source}"
    monitor = export = None
    if first:
        logger.info("dspark-plugin %s: %s.", __version__, line)
        monitor = Monitor(guard, worker.gamma, buckets)
    if first and args.enable_metrics:
        export = Exporter((args.served_model_name, get_parallel().dp_rank or 0), worker.gamma)
    return SchedulerSide(worker, guard=guard, worker_side=worker_side, monitor=monitor, export=export)


def _worker_side(scheduler: Any) -> WorkerSide | None:
    """Every rank has one, or none does."""
    worker, side = scheduler.draft_worker, None
    with Shield():
        side = WorkerSide(worker, requests=len(scheduler.req_to_token_pool.req_to_token))
    failures, group = torch.tensor(int(side is None), device="cpu"), worker._tp_sync._tp_group
    if group.world_size > 1:
        torch.distributed.all_reduce(failures, group=group.cpu_group)
    if side is None or failures:
        return None
    side.attach(worker)
    return side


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
