"""The scheduler's side of a step: vLLM's batch goes to the planner before it, and its output after it.

The plan travels with the batch. So there is one decision for all ranks, with no collective to agree on it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.device import Lockstep
from dspark_plugin.runtime.planning import Batch, Planner, Request, StepLimits, Verified, dormant_salt
from dspark_plugin.runtime.serving import DrafterSwap
from vllm_ext._messages import WorkerReport
from vllm_ext._names import SCHEDULED, SCHEDULER
from vllm_ext.scheduler._stats import report_in_stats

WIDE_STEP_DIVISOR = 4
"""A wide step takes at most this fraction of a step's tokens. vLLM counts every slot, and prefills need the rest."""
_record_of, _context_of = operator.attrgetter("dspark"), operator.attrgetter("num_computed_tokens")

RELIES_ON = (
    Hook(SCHEDULER, "max_num_active_reqs num_spec_tokens requests vllm_config"),
    Hook(f"{SCHEDULED}:SchedulerOutput", "num_scheduled_tokens total_num_scheduled_tokens scheduled_new_reqs"),
    Hook(f"{SCHEDULED}:SchedulerOutput", "scheduled_spec_decode_tokens num_spec_tokens_to_schedule"),
    Hook("vllm.v1.request:Request", "num_tokens num_computed_tokens num_output_tokens is_finished max_tokens"),
    Hook(
        "vllm.v1.request:Request", "sampling_params use_structured_output cache_salt prompt_token_ids output_token_ids"
    ),
    Hook("vllm.v1.engine:EngineCoreRequest", "cache_salt block_hashes"),
    Hook("vllm.sampling_params:SamplingParams", "temperature extra_args"),
    Hook("vllm.v1.outputs:ModelRunnerOutput", "req_ids sampled_token_ids"),
    Hook("vllm.v1.engine:EngineCoreOutputs", "outputs"),
    Hook("vllm.v1.engine:EngineCoreOutput", "request_id new_token_ids finish_reason"),
)


class SchedulerSide:
    def __init__(
        self, planner: Planner, *, max_logits: int | None, max_tokens: int, swap: DrafterSwap | None = None
    ) -> None:
        """Both limits are vLLM's, for one step."""
        self.planner, self._max_logits, self._max_tokens = planner, max_logits, max_tokens
        self.swap = swap
        self.lockstep: Lockstep | None = None
        self.was_paused = False
        self.admits_dormant = False
        self.max_running = 0
        """vLLM's own limit on requests, which a plan may lower for a while."""

    def plan(self, step: Any, requests: dict[str, Any]) -> None:
        scheduled, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        for joining in step.scheduled_new_reqs:  # after a preemption too
            requests[joining.req_id].dspark = _new_record(requests[joining.req_id])
        own = [*map(requests.__getitem__, scheduled)]
        held_slots = tuple([len(drafts.get(request, ())) for request in scheduled])
        batch = Batch(
            requests=tuple(map(_record_of, own)),
            contexts=[*map(_context_of, own)],
            follows_on=not self.was_paused and len(step.scheduled_new_reqs) < len(own),
            new_tokens=tuple(map(operator.sub, scheduled.values(), held_slots)),
            held_slots=held_slots,
        )
        limits = StepLimits(
            max_drafts=None if self._max_logits is None else max(self._max_logits - len(own), 0),
            max_lookup_slots=self._max_tokens // (WIDE_STEP_DIVISOR * len(own)) - 1,
            shared=self.lockstep.step if self.lockstep else None,
        )
        step.dspark = planned = self.planner.plan(batch, limits)
        self.was_paused, plan = False, planned.plan
        self.admits_dormant = plan.admits_dormant
        if self.lockstep:
            self.lockstep.ask_for(planned.wish)
        if planned.slots != held_slots:
            cut_drafts(step, dict(zip(scheduled, planned.slots, strict=True)))
        # With no slots, vLLM still hands the drafter the target's states.
        next_slots = max(plan.lookup_slots, self.planner.abilities.block_size) * (plan.draft or plan.lookup_slots > 0)
        step.num_spec_tokens_to_schedule = min(step.num_spec_tokens_to_schedule, next_slots)


def _new_record(request: Any) -> Request:
    params = request.sampling_params
    return Request.of(
        request.request_id,
        greedy=params is None or params.temperature == 0,
        constrained=request.use_structured_output,
        extra_arguments=params and params.extra_args,
        cache_salt=request.cache_salt,
        prompt=request.prompt_token_ids or (),
        answer=request.output_token_ids,
        cached_tokens=request.num_computed_tokens,
    )


def cut_drafts(step: Any, lengths: dict[str, int]) -> None:
    """To vLLM it then looks as if the drafter had proposed no more than that for each of these requests."""
    drafts = step.scheduled_spec_decode_tokens
    for request, length in lengths.items():
        if (cut := len(drafts.get(request, ())) - length) > 0:
            step.num_scheduled_tokens[request] -= cut
            step.total_num_scheduled_tokens -= cut
            if kept := drafts.pop(request)[:length]:
                drafts[request] = kept


def _verified(step: Any, output: Any, requests: dict[str, Any]) -> Verified:
    """Call before vLLM takes in the output, while `requests` still stand as the step found them."""
    scheduled, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
    joining = {*map(operator.attrgetter("req_id"), step.scheduled_new_reqs)}
    ids, rounds, overruns = [], [], 0
    for place, (name, tokens) in enumerate(zip(output.req_ids, output.sampled_token_ids or (), strict=False)):
        request, decodes = requests.get(name), scheduled[name] == 1 + len(drafts.get(name, ()))
        if request is None or request.is_finished():  # async scheduling runs a request one step past its end
            overruns += 1
        elif tokens and decodes and name not in joining and (written := request.num_output_tokens):
            ids.append(name)
            rounds.append((place, len(tokens) - 1, tokens[0], request.num_tokens, request.max_tokens - written))
    places, accepted, first_tokens, contexts, room = np.array(rounds, np.intp).reshape(-1, 5).T
    report = getattr(output, "dspark", None) or WorkerReport()
    return Verified(
        ids=ids,
        accepted=accepted,
        first_tokens=first_tokens,
        contexts=contexts,
        room=room,
        lengths=None if report.verified_tokens is None else report.verified_tokens[places] - 1,
        notes=None if report.notes is None else report.notes.of(places),
        overruns=overruns,
        timed=report.timed,
        replayed=report.replayed,
        ran_whole_blocks=step.dspark.plan.cap_only,
        failed=report.failed,
    )


def _last_tokens(ids: list[Any], outputs: dict[int, Any]) -> dict[int, int]:
    """By place in `ids`, the tokens that vLLM sends to each request that has ended, or whose output it has dropped."""
    sent = {each.request_id: each for client in outputs.values() for each in client.outputs if each.new_token_ids}
    return {
        place: 0 if output is None else len(output.new_token_ids)
        for place, output in enumerate(map(sent.get, ids))
        if output is None or output.finish_reason is not None
    }


@hook(f"{SCHEDULER}.__init__", "vllm_config")
def create(original: Callable[..., None], scheduler: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    scheduler.dspark = side = vars(vllm_config).pop("dspark_scheduler_side", None)
    original(scheduler, vllm_config, *rest, **kwargs)
    if side:
        side.max_running = scheduler.max_num_active_reqs


@hook(f"{SCHEDULER}._update_after_schedule", "scheduler_output")
def plan(original: Callable[..., None], scheduler: Any, step: Any) -> None:
    if (side := getattr(scheduler, "dspark", None)) and step.num_scheduled_tokens:
        side.plan(step, scheduler.requests)
        scheduler.max_num_active_reqs = min(step.dspark.plan.max_requests or side.max_running, side.max_running)
    original(scheduler, step)


@hook("vllm.v1.engine.core:EngineCore.preprocess_add_request", "request")
def admit(original: Callable[..., Any], core: Any, request: Any) -> Any:
    if side := getattr(core.scheduler, "dspark", None):
        salt = side.swap.salted(request.cache_salt) if side.swap else request.cache_salt
        if (salt := dormant_salt(salt) if side.admits_dormant else salt) != request.cache_salt:
            request.cache_salt, request.block_hashes = salt, None  # so that it is hashed anew
    return original(core, request)


@hook(f"{SCHEDULER}.set_pause_state", "pause_state")
def set_pause_state(original: Callable[..., None], scheduler: Any, pause_state: Any) -> None:
    if side := getattr(scheduler, "dspark", None):
        side.was_paused = True
    original(scheduler, pause_state)


@hook(f"{SCHEDULER}.update_from_output", "scheduler_output model_runner_output")
def observe(original: Callable[..., Any], scheduler: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
    if not (planned := getattr(scheduler_output, "dspark", None)):
        return original(scheduler, scheduler_output, model_runner_output)
    verified = _verified(scheduler_output, model_runner_output, scheduler.requests)
    outputs = original(scheduler, scheduler_output, model_runner_output)
    if last_tokens := _last_tokens(verified.ids, outputs):
        verified = verified._replace(last_tokens=last_tokens)
    outcome, report = scheduler.dspark.planner.observe(planned, verified)
    if (swap := scheduler.dspark.swap) and swap.must_go_back:
        swap.go_back()
        report |= swap.gauges()
    report_in_stats(outputs, outcome, report, scheduler.num_spec_tokens)
    return outputs
