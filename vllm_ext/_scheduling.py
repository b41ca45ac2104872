"""The scheduler's side of a step: plan before it, observe after it.

The controller lives here, in the engine core, and its plan travels with the batch. So there is one
decision for all ranks, with no collective to agree on it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dspark_plugin.confidence._live import Kind
from dspark_plugin.monitoring._monitor import Monitor
from dspark_plugin.scheduler._guard import GuardedController
from dspark_plugin.scheduler._step import Outcome, StepShape, untimed_sample
from dspark_plugin.serving._device import CONFIDENCE_EPS
from vllm_ext import _metrics
from vllm_ext._messages import Orders


class SchedulerSide:
    def __init__(self, guard: GuardedController | None, monitor: Monitor, max_logits: int | None) -> None:
        """With no controller, whole blocks are verified and only counted."""
        self.guard, self.monitor = guard, monitor
        self.max_requests: int | None = None
        self._max_logits = max_logits

    def plan(self, step: Any, requests: dict[str, Any]) -> None:
        drafts = step.scheduled_spec_decode_tokens
        step.dspark_offered = offered = {request: len(block) for request, block in drafts.items() if block}
        if self.guard is None or not step.num_scheduled_tokens:
            return
        shape = self._shape(step, offered, requests)
        plan = self.guard.plan(shape)
        step.dspark_orders = Orders(
            plan=plan,
            sample=untimed_sample(shape, plan, drafted=bool(offered)),
            calibration=self.guard.controller.calibration.table,
            kinds={request: kind for request in step.num_scheduled_tokens if (kind := _kind(requests[request]))},
        )
        self.max_requests = plan.max_requests if plan else None
        if plan is None or plan.cap_only:
            return
        if not plan.draft:  # vLLM still hands the drafter the target's states
            step.num_spec_tokens_to_schedule = 0
        if plan.length is None:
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

    def outcome(self, step: Any, output: Any, requests: dict[str, Any]) -> Outcome:
        """Call before vLLM takes in the output, while `requests` still stand as the step found them."""
        offered, drafts = getattr(step, "dspark_offered", {}), step.scheduled_spec_decode_tokens
        orders = getattr(step, "dspark_orders", None)
        rounds, overruns = [], 0
        for row, (request_id, tokens) in enumerate(zip(output.req_ids, output.sampled_token_ids or (), strict=False)):
            request = requests.get(request_id)
            scheduled = len(drafts.get(request_id, ()))
            # Async scheduling runs a request one step past its end; that and a prefill are no rounds.
            if request is None or request.is_finished():
                overruns += 1
            elif tokens and request.num_output_tokens > 0 and step.num_scheduled_tokens[request_id] - scheduled == 1:
                kind = orders.kinds.get(request_id, 0) if orders else 0
                rounds.append((row, offered.get(request_id, 0), scheduled, len(tokens) - 1, kind))
        rows, proposed, verify_lens, accepted, kinds = np.array(rounds, dtype=np.int64).reshape(-1, 5).T
        logits = caps = None
        if (reported := getattr(output, "dspark_rounds", None)) is not None:
            caps = reported[rows, -1].astype(np.int64)
            verify_lens = verify_lens if orders and orders.plan and orders.plan.cap_only else caps
            confidences = reported[rows, :-1].astype(np.float64).clip(CONFIDENCE_EPS, 1 - CONFIDENCE_EPS)
            logits = np.log(confidences / (1 - confidences))
        return Outcome(
            proposed=proposed,
            verify_lens=verify_lens,
            caps=caps,
            accepted=accepted,
            confidence_logits=logits,
            kinds=kinds,
            overruns=overruns,
            timed=getattr(output, "dspark_timed", ()),
            failed=getattr(output, "dspark_failed", False),
        )


def _kind(request: Any) -> int:
    greedy = request.sampling_params is None or request.sampling_params.temperature == 0
    return Kind.of(greedy=greedy, constrained=request.use_structured_output).value


def create(original: Callable[..., None], scheduler: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    scheduler.dspark = vars(vllm_config).pop("dspark_scheduler_side", None)
    original(scheduler, vllm_config, *rest, **kwargs)
    scheduler.dspark_admits = scheduler.max_num_active_reqs


def plan(original: Callable[..., None], scheduler: Any, scheduler_output: Any) -> None:
    if side := getattr(scheduler, "dspark", None):
        side.plan(scheduler_output, scheduler.requests)
        scheduler.max_num_active_reqs = min(side.max_requests or scheduler.dspark_admits, scheduler.dspark_admits)
    original(scheduler, scheduler_output)


def observe(original: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    if not (side := getattr(scheduler, "dspark", None)):
        return original(scheduler, scheduler_output, model_runner_output)
    outcome = side.outcome(scheduler_output, model_runner_output, scheduler.requests)
    report = side.monitor.observe(outcome) if scheduler_output.num_scheduled_tokens else {}
    outputs = original(scheduler, scheduler_output, model_runner_output)
    for output in outputs.values():
        if report and (stats := output.scheduler_stats) is not None:
            if "dspark_proposed_tokens_total" in report:
                _metrics.count_trimmed_drafts(stats, outcome, scheduler.num_spec_tokens)
            output.scheduler_stats = _metrics.with_report(stats, report)
    return outputs
