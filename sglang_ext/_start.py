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
from dspark_plugin._counters import COUNTERS
from dspark_plugin.drafter._dialects import dialect_of
from dspark_plugin.scheduler._controller import Drafting
from dspark_plugin.serving._cache import Key, fingerprint
from dspark_plugin.serving._device import hardware_name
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
    if launch.mode is not Mode.STATIC:
        worker_side = WorkerSide(worker, requests=len(scheduler.req_to_token_pool.req_to_token))
    if worker_side and first:
        guard, policy = start_controller(
            launch.settings,
            _key(worker, args),
            ragged=True,
            # Data-parallel ranks step together, and may share the drafter's collectives.
            drafting=Drafting.ALWAYS if args.attn_dp_size > 1 else Drafting.AT_START,
            buckets=tuple(ragged_capture_num_tokens(model_runner=worker.model_runner) or ()),
        )
        source = "SGLang's acceptance estimator" if worker.draft_model.confidence_head is None else "the drafter"
        line += f". {policy}; confidences from {source}"
    if first:
        logger.info("dspark-plugin %s: %s.", __version__, line)
    count = _counting(args.served_model_name) if first and args.enable_metrics else None
    return SchedulerSide(worker, guard=guard, worker_side=worker_side, count=count)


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


def _counting(model_name: str) -> Callable[[dict[str, int]], None]:
    from prometheus_client import Counter  # only now is its folder for several processes set

    labels = {"model_name": model_name, "engine": get_parallel().dp_rank or 0}
    counters = {name: Counter(name, text, list(labels)).labels(**labels) for name, text in COUNTERS.items()}

    def count(increments: dict[str, int]) -> None:
        for name, increment in increments.items():
            if increment:
                counters[name].inc(increment)

    return count
