"""The metrics that every adapter exports, under the same names."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from dspark_plugin.scheduler import STEERABLE, Cause, Options, Policy

MetricUpdates = dict[str, float]
"""Increments of counters and values of gauges. A key is a name or, for one with a label, `name:label`."""

INFO = "dspark_info"
COUNTERS = {
    "dspark_steps_total": "Decode steps.",
    "dspark_replayed_steps_total": "Decode steps whose verify pass was a replayed graph.",
    "dspark_shortlist_steps_total": "Decode steps whose drafts came from the shortlist, and not the whole vocabulary.",
    "dspark_short_pass_steps_total": "Decode steps for which the drafter filled fewer slots than a block has.",
    "dspark_dormant_steps_total": "Decode steps that left the drafter's cache unwritten.",
    "dspark_rounds_total": "Rounds: one request in one decode step.",
    "dspark_plain_rounds_total": "Rounds that had no draft, from the drafter or copied.",
    "dspark_nan_rounds_total": "Rounds in which the drafter gave NaN.",
    "dspark_proposed_tokens_total": "Draft tokens that were proposed, by the drafter or as a copy.",
    "dspark_budget_tokens_total": "Draft tokens that the budget allowed.",
    "dspark_verified_tokens_total": "Draft tokens that went through the target.",
    "dspark_accepted_tokens_total": "Draft tokens that were accepted.",
    "dspark_copied_tokens_total": "Of the verified tokens, those that were copied from the request's own text.",
    "dspark_copied_accepted_tokens_total": "Of those, the accepted ones.",
    "dspark_wasted_tokens_total": "Draft tokens that went through the target and were not accepted.",
    "dspark_tree_rounds_total": "Rounds that verified a tree of drafts.",
    "dspark_tree_accepted_tokens_total": "Draft tokens that those rounds accepted.",
    "dspark_tree_chain_tokens_total": "Draft tokens that those rounds would have accepted with a chain.",
    "dspark_position_verified_total": "Rounds that verified the draft at this position.",
    "dspark_position_reached_total": "Rounds in which it was within the budget, and all before it were accepted.",
    "dspark_position_accepted_total": "Rounds that accepted it.",
    "dspark_timed_steps_total": "Decode steps that were timed.",
    "dspark_step_seconds_total": "Their measured time.",
    "dspark_predicted_step_seconds_total": "Their time by the cost model.",
    "dspark_step_error_seconds_total": "The absolute difference between the two.",
    "dspark_busy_seconds_total": "The time of all steps, prefill included, while a speed-up could be estimated.",
    "dspark_estimated_plain_seconds_total": "What the same work would have taken with no drafts.",
    "dspark_graph_steps_total": "Timed steps that fitted a graph bucket.",
    "dspark_graph_padding_tokens_total": "Tokens of padding in those steps.",
    "dspark_controller_errors_total": "Errors in the plugin. None of them fails a request.",
}
GAUGES = {
    "dspark_calibration_ece": "Expected calibration error of survival, over recent observed prefixes.",
    "dspark_calibration_brier": "Brier score of the same.",
    "dspark_estimated_speedup": "Recent traffic's speed over its speed with no drafts. NaN while it cannot be known.",
    "dspark_estimated_speedup_error": "How far that may be off. If 1 is within it, drafts may be gaining or losing.",
    "dspark_step_p99_seconds": "The 99th percentile of recent timed steps.",
    "dspark_alarm": "1 while the watchdog sees this fault.",
    "dspark_fallback": "1 while the watchdog keeps the drafter from running.",
    "dspark_drafter_swaps": "The drafters that `dspark set` has swapped in. NaN if the launch allows none.",
    "dspark_drafter_rollbacks": "Those of them that did worse, so that the server went back.",
    "dspark_drafter_on_trial": "1 while the last of them is still being compared with the one before.",
    "dspark_option": "This option's present value: 1 or 0 for a switch or a file, and NaN for a limit that is not set.",
}
_SHOWN_OPTIONS = (*STEERABLE[1:], "control")


def option_gauges(options: Options) -> MetricUpdates:
    values = {name: getattr(options, name) for name in _SHOWN_OPTIONS} | {"trace": bool(options.trace)}
    gauges = {f"dspark_option:{name}": math.nan if value is None else float(value) for name, value in values.items()}
    return gauges | {f"{INFO}:{policy}": float(policy == options.policy) for policy in get_args(Policy)}


def _label(name: str) -> str | None:
    return (
        "position"
        if name.startswith("dspark_position_")
        else {"dspark_alarm": "cause", "dspark_option": "option"}.get(name)
    )


@functools.cache
def _families() -> dict[str, Any]:
    # It comes with each engine, and must not be imported before the engine has set its folder for several processes.
    from prometheus_client import Counter, Gauge

    info = ["model_name", "engine", "version", "mode", "policy", "profile", "check", "turned_off", "server"]
    kinds = ((COUNTERS, Counter), (GAUGES, functools.partial(Gauge, multiprocess_mode="mostrecent")))
    return {
        INFO: Gauge(INFO, "1, with labels that say what the server runs.", info, multiprocess_mode="mostrecent")
    } | {
        name: make(name, text, ["model_name", "engine", *filter(None, [_label(name)])])
        for metrics, make in kinds
        for name, text in metrics.items()
    }


class Exporter:
    """Every series is made here, at start, so none can grow with traffic."""

    def __init__(
        self, model_and_engine: Sequence[object], block_size: int, info: Mapping[str, str] | None, options: Options
    ) -> None:
        values: dict[str | None, Any] = {None: [None], "position": range(1, block_size + 1), "cause": list(Cause)}
        values["option"], self._update = _SHOWN_OPTIONS, {}
        families = dict(_families())
        about = families.pop(INFO)
        if info:
            about.labels(*model_and_engine, *info.values()).set(1)
            for policy in get_args(Policy) * options.control:
                self._update[f"{INFO}:{policy}"] = about.labels(
                    *model_and_engine, *{**info, "policy": policy}.values()
                ).set
        for name, family in families.items():
            for value in values[_label(name)]:
                series = family.labels(*model_and_engine, *filter(None, [value]))
                self._update[f"{name}:{value}" if value else name] = series.inc if name in COUNTERS else series.set
                if name in GAUGES:
                    series.set(0 if name in ("dspark_alarm", "dspark_fallback") else math.nan)
        swaps = dict.fromkeys((name for name in GAUGES if name.startswith("dspark_drafter_")), 0.0)
        self(option_gauges(options) | (swaps if options.drafter_folder else {}))

    def __call__(self, report: MetricUpdates) -> None:
        for key, value in report.items():
            if update := self._update.get(key):
                update(value)
