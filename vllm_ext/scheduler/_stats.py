"""What the engine core tells the front end: the plugin's metrics, and true figures in vLLM's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.monitoring import MetricUpdates
from dspark_plugin.scheduler import Outcome
from vllm_ext._messages import ReadyWithInfo, StatsWithReport, extend
from vllm_ext.launch import launch_of

_STATS = "vllm.v1.spec_decode.metrics:SpecDecodingStats"
RELIES_ON = (
    Hook("vllm.v1.engine:EngineCoreOutputs", "scheduler_stats"),
    Hook("vllm.v1.metrics.stats:SchedulerStats", "spec_decoding_stats"),
    Hook(_STATS, "new num_drafts num_draft_tokens num_draft_tokens_per_pos"),
    Hook(_STATS, "num_accepted_tokens num_accepted_tokens_per_pos"),
)


def report_in_stats(outputs: dict[int, Any], outcome: Outcome, report: MetricUpdates, slots: int) -> None:
    for output in outputs.values():
        if (stats := output.scheduler_stats) is None:
            continue
        if len(outcome.ids):
            _count_proposed_drafts(stats, outcome, slots)
        if outcome.ends_a_request and stats.spec_decoding_stats is not None:
            _discount_drafts_past_the_end(stats.spec_decoding_stats, outcome)
        if report:
            output.scheduler_stats = extend(stats, StatsWithReport, dspark_report=report)


def _count_proposed_drafts(stats: Any, outcome: Outcome, slots: int) -> None:
    """vLLM counts the slots that it scheduled. They leave out drafts that were cut, and hold gaps beside a copy."""
    spec, proposed = stats.spec_decoding_stats, outcome.proposed[outcome.proposed > 0]
    if (total := int(proposed.sum())) == (spec.num_draft_tokens if spec else 0):
        return
    spec = spec or SpecDecodingStats.new(slots)
    spec.num_drafts, spec.num_draft_tokens = len(proposed), total
    spec.num_draft_tokens_per_pos = (proposed[:, None] > np.arange(slots)).sum(axis=0).tolist()
    stats.spec_decoding_stats = spec if total else None


def _discount_drafts_past_the_end(spec: Any, outcome: Outcome) -> None:
    """vLLM counts every draft that the target accepted, also those that the answer had no room for."""
    for gained, accepted in zip(outcome.gained, outcome.accepted, strict=True):
        for slot in range(gained, accepted):
            spec.num_accepted_tokens -= 1
            spec.num_accepted_tokens_per_pos[slot] -= 1


@hook("vllm.v1.engine.core:EngineCoreProc._make_ready_response")
def send_info(original: Callable[[Any], Any], core: Any) -> Any:
    launch = launch_of(core.vllm_config)
    return extend(original(core), ReadyWithInfo, dspark_info=launch.info) if launch else original(core)
