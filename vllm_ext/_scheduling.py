"""The scheduler's side of a step: plan before it, observe after it.

The controller lives here, in the engine core, and its plan travels with the batch. So there is one
decision for all ranks, with no collective to agree on it.
"""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from dspark_plugin import __version__
from dspark_plugin._counters import increments
from dspark_plugin.cost._fit import fit_cost_model
from dspark_plugin.cost._model import CostModel
from dspark_plugin.scheduler._controller import Controller, GuardedController
from dspark_plugin.scheduler._step import Outcome, StepShape
from vllm_ext import _metrics
from vllm_ext._launch import Launch, Mode, launch_of
from vllm_ext._worker import CONFIDENCE_EPS, Readiness, get_ready

logger = logging.getLogger("vllm.dspark_plugin")


class SchedulerSide:
    def __init__(self, controller: Controller | None, max_logits: int | None) -> None:
        """With no controller, whole blocks are verified and only counted."""
        self.guard = controller and GuardedController(controller)
        self._max_logits = max_logits
        self._errors_reported = 0

    def plan(self, step: Any, requests: dict[str, Any]) -> None:
        drafts = step.scheduled_spec_decode_tokens
        step.dspark_offered = offered = {request: len(block) for request, block in drafts.items() if block}
        if self.guard is None or not offered:
            return
        step.dspark_plan = plan = self.guard.plan(self._shape(step, offered, requests))
        if plan is None or plan.length is None or plan.cap_only:
            return
        # One length for the batch: to vLLM it looks as if the drafter had proposed no more than that.
        for request, count in offered.items():
            if (cut := count - plan.length) > 0:
                step.num_scheduled_tokens[request] -= cut
                step.total_num_scheduled_tokens -= cut
                if kept := drafts.pop(request)[: plan.length]:
                    drafts[request] = kept

    def _shape(self, step: Any, offered: dict[str, int], requests: dict[str, Any]) -> StepShape:
        scheduled = step.num_scheduled_tokens
        drafts = sum(offered.values())
        anchors = sum(tokens - offered.get(request, 0) == 1 for request, tokens in scheduled.items())
        return StepShape(
            requests=len(scheduled),
            anchors=anchors,
            blocks=len(offered),
            max_drafts=drafts if self._max_logits is None else min(drafts, max(0, self._max_logits - len(scheduled))),
            prefill_tokens=step.total_num_scheduled_tokens - drafts - anchors,
            context_tokens=sum(requests[request].num_computed_tokens for request in scheduled),
        )

    def observe(self, step: Any, output: Any, requests: dict[str, Any]) -> Outcome:
        """Call before vLLM takes in the output, while `requests` still stand as the step found them."""
        offered, drafts = getattr(step, "dspark_offered", {}), step.scheduled_spec_decode_tokens
        rounds = []
        for row, (request_id, tokens) in enumerate(zip(output.req_ids, output.sampled_token_ids or (), strict=False)):
            request = requests.get(request_id)
            scheduled = len(drafts.get(request_id, ()))
            # Async scheduling runs a request one step past its end; that and a prefill are no rounds.
            live = request is not None and not request.is_finished() and request.num_output_tokens > 0
            if tokens and live and step.num_scheduled_tokens[request_id] - scheduled == 1:
                rounds.append((row, offered.get(request_id, 0), scheduled, len(tokens) - 1))
        rows, proposed, verify_lens, accepted = np.array(rounds, dtype=np.int64).reshape(-1, 4).T
        logits = None
        if (reported := getattr(output, "dspark_rounds", None)) is not None:
            verify_lens = reported[rows, -1].astype(np.int64)
            confidences = reported[rows, :-1].astype(np.float64).clip(CONFIDENCE_EPS, 1 - CONFIDENCE_EPS)
            logits = np.log(confidences / (1 - confidences))
        outcome = Outcome(proposed=proposed, verify_lens=verify_lens, accepted=accepted, confidence_logits=logits)
        if self.guard is not None and rounds:
            self.guard.observe(outcome)
        return outcome

    def counters(self, outcome: Outcome) -> dict[str, int]:
        errors = self.guard.errors if self.guard else 0
        fresh_errors, self._errors_reported = errors - self._errors_reported, errors
        return increments(outcome, controller_errors=fresh_errors)


def prepare(core: Any, vllm_config: Any) -> None:
    """Ready the workers, make the controller, and say in one line what will run."""
    launch = launch_of(vllm_config)
    assert launch is not None
    controller, ready = None, None
    if launch.mode is not Mode.WHOLE:
        ready = next(filter(None, core.collective_rpc(get_ready)))
        launch.settle(vllm_config.speculative_config, ready.mode, ready.reason)
    line = f"{launch.mode.value}, because {launch.reason}"
    if ready is not None and ready.mode is not Mode.WHOLE:
        cost, costs = _cost_model(launch, ready)
        if cost is None and launch.options.policy != "fixed":
            line = f"{Mode.WHOLE.value}, because steps could not be timed; name a 'profile' in speculator_options"
        else:
            options = launch.options
            controller = Controller(
                options=options, calibration=launch.calibration, cost=cost, ragged=ready.mode is Mode.RAGGED
            )
            policy = (
                f"fixed at {options.budget_fraction:g}" if options.policy == "fixed" else f"{options.policy}, {costs}"
            )
            source = "the drafter's confidence head" if ready.has_confidence_head else "vLLM's acceptance estimator"
            line += f". Policy {policy}; confidences from {source}"
            line += f", calibrated by {options.calibration}" if options.calibration else ""
    logger.info("dspark-plugin %s: %s.", __version__, line)
    vllm_config.dspark_scheduler_side = SchedulerSide(controller, ready.max_logits if ready else None)


def _cost_model(launch: Launch, ready: Readiness) -> tuple[CostModel | None, str]:
    if launch.profile is not None:
        return dataclasses.replace(launch.profile, buckets=ready.buckets), f"costs from {launch.options.profile}"
    if ready.samples:
        try:
            return fit_cost_model(ready.samples, ready.buckets), f"costs timed in {len(ready.samples)} shapes"
        except (ValueError, RuntimeError):
            logger.exception("dspark-plugin could not fit a cost model to the steps that it timed.")
    return None, ""


def create(original: Callable[..., None], scheduler: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    scheduler.dspark = vars(vllm_config).pop("dspark_scheduler_side", None)
    original(scheduler, vllm_config, *rest, **kwargs)


def plan(original: Callable[..., None], scheduler: Any, scheduler_output: Any) -> None:
    if side := getattr(scheduler, "dspark", None):
        side.plan(scheduler_output, scheduler.requests)
    original(scheduler, scheduler_output)


def observe(original: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    if not (side := getattr(scheduler, "dspark", None)):
        return original(scheduler, scheduler_output, model_runner_output)
    outcome = side.observe(scheduler_output, model_runner_output, scheduler.requests)
    outputs = original(scheduler, scheduler_output, model_runner_output)
    for output in outputs.values():
        if (stats := output.scheduler_stats) is not None:
            _metrics.count_trimmed_drafts(stats, outcome, scheduler.num_spec_tokens)
            output.scheduler_stats = _metrics.with_counters(stats, side.counters(outcome))
    return outputs
