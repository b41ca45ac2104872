"""The scheduler's side of a step: plan before it, observe after it.

The controller lives here, in the engine core, and its plan travels with the batch. So there is one
decision for all ranks, with no collective to agree on it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dspark_plugin.runtime.device import CONFIDENCE_EPS, read_notes
from dspark_plugin.runtime.monitoring import GuardedController, Monitor
from dspark_plugin.runtime.serving import declines_drafts
from dspark_plugin.scheduler import Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Timing
from vllm_ext import _metrics
from vllm_ext._launch import VllmLaunch
from vllm_ext._messages import PlannedStep

SHARE_OF_TOKENS = 4  # one in this many


class SchedulerSide:
    def __init__(
        self,
        guard: GuardedController | None,
        monitor: Monitor,
        launch: VllmLaunch,
        max_logits: int | None,
        max_tokens: int,
    ) -> None:
        """With no controller, whole blocks are verified and only counted."""
        self.guard, self.monitor = guard, monitor
        self.max_requests: int | None = None
        self._max_logits, self._max_tokens = max_logits, max_tokens
        self._block_size, self._copy_size = launch.block_size, launch.copy_size
        self.paused = False
        """The scheduler has been paused since its last step."""
        # Each is about the end of a request's last step: it had no draft pass, and a copy was looked for.
        self._undrafted: set[Any] = set()
        self._looked: set[Any] = set()
        self._declining: set[str] = set()
        self._prefilled = False

    def plan(self, step: Any, requests: dict[str, Any]) -> None:
        drafts, scheduled = step.scheduled_spec_decode_tokens, step.num_scheduled_tokens
        # A request that joins with its prompt in the cache has never been drafted for. vLLM pads it with placeholders.
        joining = {request.req_id for request in step.scheduled_new_reqs}  # after a preemption too
        step.dspark_undrafted, self._undrafted = _take(self._undrafted, scheduled, joining, requests)
        step.dspark_looked, self._looked = _take(self._looked, scheduled, joining, requests)
        # vLLM has scheduled a block for these, though nothing filled it.
        cut_drafts(step, (step.dspark_undrafted - step.dspark_looked) & drafts.keys(), 0)
        self._declining = (self._declining & requests.keys()) - joining
        self._declining |= {request for request in joining if _declines(requests[request])}
        declining = self._declining & scheduled.keys()
        cut_drafts(step, list(drafts) if self.guard and self.guard.options.policy == "plain" else declining, 0)
        step.dspark_padded = padded = joining & drafts.keys()
        cut_drafts(step, padded, self._block_size)
        offered = {request: len(block) for request, block in drafts.items() if block and request not in padded}
        step.dspark_offered = offered
        step.num_spec_tokens_to_schedule = min(step.num_spec_tokens_to_schedule, self._block_size)
        if self.guard is None or not scheduled:
            return
        kinds = {request: kind for request in scheduled if (kind := _kind(requests[request]))}
        shape = self._shape(step, offered, declining, kinds, requests)
        plan = self.guard.plan(shape)
        self.max_requests = plan.max_requests if plan else None
        if plan is not None and not plan.cap_only:
            self._carry_out(plan, step)
        # A step is timed from the end of the last. With no request to carry on, the engine may have idled in between.
        follows_on, self.paused = not (self.paused or scheduled.keys() <= joining), False
        # That interval holds the drafter's work on the step before, which after a prefill is much.
        as_planned = follows_on and not (self._prefilled or padded & drafts.keys())
        sample = untimed_sample(shape, plan, blocks=shape.blocks - shape.undrafted, as_planned=as_planned)
        self._prefilled = sample.timing is Timing.PREFILL
        shifts = self.guard.shifts(shape, plan)
        calibration, copy_calibration = self.guard.calibrations
        step.dspark_planned = PlannedStep(
            plan=plan,
            sample=sample,
            follows_on=follows_on,
            shifts={} if shifts is None else dict(zip(shape.ids, shifts.tolist(), strict=True)),
            calibration=calibration,
            copy_calibration=copy_calibration if plan and plan.reach else None,
            kinds=kinds,
            reports=bool(offered or step.dspark_looked),
        )

    def _carry_out(self, plan: Plan, step: Any) -> None:
        offered, scheduled = step.dspark_offered, step.num_scheduled_tokens
        # With no slots, vLLM still hands the drafter the target's states.
        if step.num_spec_tokens_to_schedule and (plan.reach > self._block_size or not (plan.draft or plan.reach)):
            step.num_spec_tokens_to_schedule = plan.reach
        if plan.copy:
            self._looked |= scheduled.keys()
        self._undrafted |= plan.resting if plan.draft else scheduled.keys() if plan.copy else set()
        # Padding serves only to give a request its neighbours' length.
        cut_drafts(step, step.dspark_padded, min(plan.length or 0, max(offered.values(), default=0)))
        if plan.length is not None:
            cut_drafts(step, offered, plan.length)

    def _shape(
        self, step: Any, offered: dict[str, int], declining: set[str], kinds: dict[str, int], requests: dict[str, Any]
    ) -> StepShape:
        scheduled, blocks = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        drafts = sum(offered.values())
        others = [tokens - len(blocks.get(request, ())) for request, tokens in scheduled.items()]
        ids = [request for request, tokens in zip(scheduled, others, strict=True) if tokens == 1]
        return StepShape(
            requests=len(scheduled),
            ids=ids,
            blocks=len(offered),
            max_drafts=drafts if self._max_logits is None else min(drafts, max(0, self._max_logits - len(scheduled))),
            prefill_tokens=sum(others) - len(ids),
            context_tokens=sum(requests[request].num_computed_tokens for request in scheduled),
            contexts=[requests[request].num_computed_tokens for request in ids],
            sampled=[*kinds.values()].count(Kind.SAMPLED) / len(scheduled),
            # vLLM counts every slot that is offered against its tokens for a step, and prefills need most of those.
            reach=min(self._copy_size, self._max_tokens // (SHARE_OF_TOKENS * len(scheduled)) - 1),
            undrafted=len(step.dspark_undrafted & offered.keys()),
            declining=frozenset(declining.intersection(ids) if declining else ()),
        )

    def outcome(self, step: Any, output: Any, requests: dict[str, Any]) -> Outcome:
        """Call before vLLM takes in the output, while `requests` still stand as the step found them."""
        offered, drafts = step.dspark_offered, step.scheduled_spec_decode_tokens
        planned = getattr(step, "dspark_planned", None)
        rounds, overruns = [], 0
        for row, (request_id, tokens) in enumerate(zip(output.req_ids, output.sampled_token_ids or (), strict=False)):
            request = requests.get(request_id)
            scheduled = len(drafts.get(request_id, ()))
            # Async scheduling runs a request one step past its end; that and a prefill are no rounds.
            if request is None or request.is_finished():
                overruns += 1
            elif request_id in step.dspark_padded:
                continue
            elif tokens and request.num_output_tokens > 0 and step.num_scheduled_tokens[request_id] - scheduled == 1:
                kind = planned.kinds.get(request_id, 0) if planned else 0
                lengths = offered.get(request_id, 0), scheduled, len(tokens) - 1
                room = request.max_tokens - request.num_output_tokens
                rounds.append((row, *lengths, kind, request.num_tokens, room, tokens[0]))
        columns = np.array(rounds, np.int64).reshape(-1, 8).T
        rows, proposed, verify_lens, accepted, kinds, contexts, rooms, came = columns
        logits = caps = None
        if (reported := getattr(output, "dspark_rounds", None)) is not None:
            caps = reported[rows, -1].astype(np.int64)
            verify_lens = verify_lens if planned and planned.plan and planned.plan.cap_only else caps
            confidences = reported[rows, : self._block_size].astype(np.float64).clip(CONFIDENCE_EPS, 1 - CONFIDENCE_EPS)
            logits = np.log(confidences / (1 - confidences))
        outcome = Outcome(
            ids=[output.req_ids[row] for row in rows],
            proposed=proposed,
            verify_lens=verify_lens,
            caps=caps,
            accepted=accepted,
            confidence_logits=logits,
            kinds=kinds,
            contexts=contexts,
            room=rooms,
            overruns=overruns,
            timed=getattr(output, "dspark_timed", ()),
            replayed=getattr(output, "dspark_replayed", False),
            failed=getattr(output, "dspark_failed", False),
        )
        if reported is None or not step.dspark_looked:
            return outcome
        looked, undrafted = (
            np.array([request in each for request in outcome.ids], bool)
            for each in (step.dspark_looked, step.dspark_undrafted)
        )
        notes, drafted = reported[rows, self._block_size : -1], (proposed > 0) & ~undrafted
        return outcome.with_copies(read_notes(notes, came, drafted=drafted, looked=looked, block_size=self._block_size))


def _last_tokens(outcome: Outcome, outputs: dict[int, Any]) -> dict[int, int]:
    """By row, the tokens that vLLM sends to each request that has ended, or whose output it has dropped."""
    sent = {each.request_id: each for client in outputs.values() for each in client.outputs if each.new_token_ids}
    return {
        row: 0 if output is None else len(output.new_token_ids)
        for row, output in enumerate(map(sent.get, outcome.ids))
        if output is None or output.finish_reason is not None
    }


def _take(known: set[Any], scheduled: Any, joining: set[Any], requests: Any) -> tuple[set[Any], set[Any]]:
    """Those of this step that have kept their state, and those of other steps that still live."""
    return (known & scheduled.keys()) - joining, known.difference(scheduled) & requests.keys()


def cut_drafts(step: Any, request_ids: Iterable[str], length: int) -> None:
    """To vLLM it then looks as if the drafter had proposed no more than that."""
    drafts = step.scheduled_spec_decode_tokens
    for request in request_ids:
        if (cut := len(drafts.get(request, ())) - length) > 0:
            step.num_scheduled_tokens[request] -= cut
            step.total_num_scheduled_tokens -= cut
            if kept := drafts.pop(request)[:length]:
                drafts[request] = kept


def _declines(request: Any) -> bool:
    return request.sampling_params is not None and declines_drafts(request.sampling_params.extra_args)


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


def set_pause_state(original: Callable[..., None], scheduler: Any, pause_state: Any) -> None:
    if side := getattr(scheduler, "dspark", None):
        side.paused = True
    original(scheduler, pause_state)


def observe(original: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    if not (side := getattr(scheduler, "dspark", None)):
        return original(scheduler, scheduler_output, model_runner_output)
    outcome = side.outcome(scheduler_output, model_runner_output, scheduler.requests)
    outputs = original(scheduler, scheduler_output, model_runner_output)
    outcome = outcome.as_taken(_last_tokens(outcome, outputs))
    report = side.monitor.observe(outcome) if scheduler_output.num_scheduled_tokens else {}
    for output in outputs.values():
        if report and (stats := output.scheduler_stats) is not None:
            if "dspark_rounds_total" in report:
                _metrics.count_trimmed_drafts(stats, outcome, scheduler.num_spec_tokens)
                _metrics.discount_drafts_past_the_end(stats, outcome)
            output.scheduler_stats = _metrics.with_report(stats, report)
    return outputs
