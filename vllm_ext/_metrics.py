"""Our metrics on vLLM's `/metrics`.

They ride to the front end inside the scheduler's statistics. A `vllm.stat_logger_plugins` entry point
would be simpler, but having one turns statistics on for every server, against `--disable-log-stats`.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from dspark_plugin.runtime.monitoring import Exporter, MetricUpdates
from dspark_plugin.scheduler import Outcome
from vllm_ext._launch import launch_of
from vllm_ext._messages import ReadyWithInfo, StatsWithReport, extend

exporters: dict[int, Exporter] = {}
"""Of the latest logger, by engine."""


def expect_reports() -> None:
    """Have the front end decode the extra field. It must precede the first decoder of engine outputs."""
    EngineCoreOutputs.__annotations__["scheduler_stats"] = StatsWithReport | None


def with_report(stats: Any, report: MetricUpdates) -> Any:
    return extend(stats, StatsWithReport, dspark_report=report)


def count_trimmed_drafts(stats: Any, outcome: Outcome, block_size: int) -> None:
    """Give vLLM's own figures the drafts that one length for the batch hid, and not the empty slots beside a copy."""
    drafted = outcome.proposed[outcome.proposed > 0]
    spec = stats.spec_decoding_stats or SpecDecodingStats.new(block_size)
    if spec.num_draft_tokens >= drafted.sum() and outcome.copies is None:
        return
    stats.spec_decoding_stats = spec if len(drafted) else None
    spec.num_drafts, spec.num_draft_tokens = len(drafted), int(drafted.sum())
    spec.num_draft_tokens_per_pos = (drafted[:, None] > np.arange(block_size)).sum(axis=0).tolist()


def discount_drafts_past_the_end(stats: Any, outcome: Outcome) -> None:
    """vLLM counts every draft that the target accepted, also those that the answer had no room for."""
    if (spec := stats.spec_decoding_stats) is None:
        return
    gained = outcome.gained
    for row in np.flatnonzero(gained < outcome.accepted):
        for slot in range(gained[row], outcome.accepted[row]):
            spec.num_accepted_tokens -= 1
            spec.num_accepted_tokens_per_pos[slot] -= 1


def send_info(original: Callable[[Any], Any], core: Any) -> Any:
    launch = launch_of(core.vllm_config)
    return extend(original(core), ReadyWithInfo, dspark_info=launch.info) if launch else original(core)


def receive_info(original: Callable[..., None], client: Any, payload: bytes) -> None:
    original(client, payload)
    if payload and (launch := launch_of(client.vllm_config)):
        launch.info = msgspec.msgpack.decode(payload).get("dspark_info") or launch.info


def create_logger(original: Callable[..., None], stat_logger: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    original(stat_logger, vllm_config, *rest, **kwargs)
    if launch := launch_of(vllm_config):
        block_size = vllm_config.speculative_config.num_speculative_tokens
        labels = stat_logger.per_engine_labelvalues
        given = block_size, launch.info, launch.settings.options
        stat_logger.dspark_exporters = {engine: Exporter(labels[engine], *given) for engine in labels}
        exporters.update(stat_logger.dspark_exporters)


def record(
    original: Callable[..., None],
    stat_logger: Any,
    scheduler_stats: Any,
    iteration_stats: Any,
    mm_cache_stats: Any = None,
    engine_idx: int = 0,
    **kwargs: Any,
) -> None:
    original(stat_logger, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx, **kwargs)
    if report := getattr(scheduler_stats, "dspark_report", None):
        stat_logger.dspark_exporters[engine_idx](report)
