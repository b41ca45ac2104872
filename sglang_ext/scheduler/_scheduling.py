"""The scheduler's side of a step: plan before it, observe after it.

Each tensor rank has a scheduler of its own. The first holds the planner, and the others follow its plans.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from sglang.srt.managers.scheduler_components import batch_result_processor

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.device import UPKEEP, Lockstep, PlanRelay
from dspark_plugin.runtime.monitoring import Exporter
from dspark_plugin.runtime.planning import Batch, Planner, Request, Verified, dormant_salt
from dspark_plugin.runtime.serving import DrafterSwap, Reply, Steering
from dspark_plugin.scheduler.cost import Timing
from sglang_ext._paths import EXECUTION, SCHEDULER
from sglang_ext.worker import Step, WorkerSide, step_limits

RELIES_ON = (
    Hook("sglang.srt.managers.schedule_batch:Req", "rid seqlen finished is_retracted grammar sampling_params"),
    Hook(
        "sglang.srt.managers.schedule_batch:ScheduleBatch",
        "reqs forward_mode is_extend_in_batch after_idle_gap seq_lens seq_lens_cpu seq_lens_sum req_pool_indices "
        "sampling_info",
    ),
    Hook(
        "sglang.srt.managers.utils:GenerationBatchResult",
        "accept_lens cap_lens can_run_cuda_graph copy_done next_token_ids speculative_num_draft_tokens __dict__",
    ),
    Hook(f"{EXECUTION}.forward_mode:ForwardMode.is_decode"),
    Hook(f"{EXECUTION}.forward_mode:ForwardMode.is_extend"),
    Hook(f"{EXECUTION}.forward_mode:ForwardMode.is_idle"),
    Hook(f"{SCHEDULER}.get_max_running_requests"),
    Hook(
        "sglang.srt.managers.scheduler_components.batch_result_processor:stream_then_release", "stream reqs release_ops"
    ),
    Hook(
        "sglang.srt.managers.schedule_batch:Req", "finished_len eos_token_ids tokenizer _user_cache_salt cached_tokens"
    ),
    Hook("sglang.srt.managers.io_struct:TokenizedGenerateReqInput", "cache_salt session_params session_id"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams", "ignore_eos stop_token_ids"),
)

_PREFILL = dataclasses.replace(UPKEEP, timing=Timing.PREFILL)


@dataclasses.dataclass(kw_only=True)
class SchedulerSide:
    """It is the scheduler's `dspark` attribute."""

    worker_side: WorkerSide | None
    """Without it, SGLang verifies whole blocks, and they are only counted."""
    planner: Planner | None
    """This, the exporter and the steering are only on the first tensor rank."""
    export: Exporter | None = None
    steering: Steering | None = None
    swap: DrafterSwap | None = None
    relay: PlanRelay | None = None
    lockstep: Lockstep | None = None
    reply: Reply | None = None
    """To the last attempt to steer."""
    max_requests: int | None = None
    admits_dormant: bool = False
    """Both are of the last plan, which all ranks have taken at the same step."""
    _prefill_passes: int = 0

    def plan(self, batch: Any) -> tuple[Planner | None, Step] | None:
        """For a batch that decodes: its step, and the planner that is to observe it."""
        side, planner, requests = self.worker_side, self.planner, batch.reqs
        decodes = batch.forward_mode.is_decode() and not batch.is_extend_in_batch and requests
        if side and self.lockstep:
            _join_other_ranks(self.lockstep, side, batch)
        if side and decodes and not side.budget_is_pinned:
            side.step = self._planned_step(side, requests, edits_logits=batch.sampling_info.facts.edits_logits)
            side.sample = side.step.planned.sample
            return planner, side.step
        prefills = batch.forward_mode.is_extend()
        self._prefill_passes += prefills
        if side:
            side.step, side.sample = None, _PREFILL if planner and prefills else None
        if self.relay:
            self.relay.drop_earlier_plan()  # another request may since have taken one of its ids
        if planner is None or not (batch.forward_mode.is_decode() and requests):
            return None
        counter = Planner(planner.abilities, None, planner.monitor) if side else planner
        return counter, Step(counter.plan(_batch_of(requests, follows_on=True)))

    def _planned_step(self, side: WorkerSide, requests: list[Any], *, edits_logits: bool) -> Step:
        limits = step_limits(side, [request.seqlen for request in requests], edits_logits=edits_logits)
        limits = limits._replace(shared=self.lockstep.step) if self.lockstep else limits
        batch = _batch_of(requests, follows_on=not side.has_waited, prefill_passes=self._prefill_passes)
        self._prefill_passes = 0
        planned = self.planner.plan(batch, limits) if self.planner else None
        if self.lockstep and planned:
            self.lockstep.ask_for(planned.wish)
        if self.swap and planned:
            planned.goes_back = self.swap.must_go_back
        if self.relay:
            planned = self.relay.exchange(planned, [request.rid for request in requests], limits)
            planned.follows_on = batch.follows_on  # each rank knows this for itself
        assert planned is not None
        if self.swap and planned.goes_back:
            self.swap.go_back()
        self.max_requests, self.admits_dormant = planned.plan.max_requests, planned.plan.admits_dormant
        return side.plan_step(planned)

    def process(
        self, process: Callable[[], Any], planner: Planner, step: Step, result: Any, requests: list[Any]
    ) -> Any:
        """Around SGLang's work on a step's result, once the step's tokens are on the host.

        The step is observed when the requests have taken those tokens, and before they are sent. So whoever has an
        answer finds it in the metrics.
        """
        # The overlap scheduler runs a request one step past its end, which is no round.
        rows = [row for row, request in enumerate(requests) if not (request.finished() or request.is_retracted)]
        lengths_before = [(requests[row], len(requests[row].output_ids)) for row in rows]
        unobserved, send = [self._verified(step, result, requests, rows)], batch_result_processor.stream_then_release

        def observe() -> None:
            verified = unobserved.pop()._replace(last_tokens=_last_tokens(lengths_before))
            _, report = planner.observe(step.planned, verified)
            if report and self.export is not None:
                self.export(report)

        def observe_and_send(*given: Any, **more: Any) -> None:
            if unobserved:
                observe()
            send(*given, **more)

        with swapped(batch_result_processor, "stream_then_release", observe_and_send):
            processed = process()
        if unobserved:
            observe()
        return processed

    def _verified(self, step: Step, result: Any, requests: list[Any], rows: list[int]) -> Verified:
        side, taking, width = self.worker_side, [requests[row] for row in rows], result.speculative_num_draft_tokens
        lengths = np.full(len(rows), width) if result.cap_lens is None else result.cap_lens.numpy()[rows]
        is_capped = side is not None and result.cap_lens is not None and side.caps_whole_blocks
        return Verified(
            ids=[request.rid for request in taking],
            accepted=result.accept_lens.numpy()[rows] - 1,
            first_tokens=result.next_token_ids.numpy()[::width][rows],
            contexts=[request.seqlen for request in taking],
            room=[request.sampling_params.max_new_tokens - len(request.output_ids) for request in taking],
            lengths=lengths - 1,
            notes=None if step.notes is None else step.notes.of(rows),
            tree_notes=None if step.tree_notes is None else step.tree_notes[rows],
            overruns=len(requests) - len(rows),
            timed=side.device.clock.finished() if side else (),
            replayed=bool(result.can_run_cuda_graph),
            ran_whole_blocks=is_capped,
            failed=side is not None and side.device.guard.take_failure(),
        )


def _join_other_ranks(lockstep: Lockstep, side: WorkerSide, batch: Any) -> None:
    """All ranks know if any of them prefills. In every other step, each decodes or joins in with no requests."""
    side.idle_width = None
    is_idle = batch.forward_mode.is_idle()
    if (is_idle or batch.forward_mode.is_decode()) and not batch.is_extend_in_batch:
        lockstep.advance()
        if lockstep.step and is_idle:
            side.idle_width = side.widths.get(1 + lockstep.step.length)


def _batch_of(requests: list[Any], *, follows_on: bool, prefill_passes: int = 0) -> Batch:
    """A request's last token is its anchor, which is not yet in the KV cache."""
    records, contexts = tuple([each.dspark for each in requests]), [each.seqlen - 1 for each in requests]
    return Batch(records, contexts, follows_on, prefill_passes=prefill_passes)


def _last_tokens(lengths_before: list[tuple[Any, int]]) -> dict[int, int]:
    """By row, the tokens that each request took which has now ended, or whose output SGLang has dropped."""
    return {
        row: (len(request.output_ids) if request.finished_len is None else request.finished_len) - before
        for row, (request, before) in enumerate(lengths_before)
        if request.finished() or len(request.output_ids) == before
    }


@hook(f"{SCHEDULER}.run_batch", "batch")
def run_batch(original: Callable[..., Any], scheduler: Any, batch: Any, *rest: Any, **kwargs: Any) -> Any:
    if not (side := vars(scheduler).get("dspark")):
        return original(scheduler, batch, *rest, **kwargs)
    for request in batch.reqs:
        if "dspark" not in vars(request):
            params, constrained = request.sampling_params, request.grammar is not None
            request.dspark = Request.of(
                request.rid,
                greedy=params.top_k == 1,
                constrained=constrained,
                extra_arguments=params.custom_params,
                cache_salt=request._user_cache_salt,
                prompt=request.origin_input_ids,
                answer=request.output_ids,
                cached_tokens=request.cached_tokens,
            )
    planned = side.plan(batch)
    result = original(scheduler, batch, *rest, **kwargs)
    if planned:
        result.dspark = planned
    return result


@hook(f"{SCHEDULER}.handle_generate_request", "recv_req")
def admit(original: Callable[..., Any], scheduler: Any, recv_req: Any, *rest: Any, **kwargs: Any) -> Any:
    """A session's turns go on from each other's cache, so their salt is left alone."""
    in_session = recv_req.session_params is not None or recv_req.session_id is not None
    if (side := vars(scheduler).get("dspark")) and not in_session:
        salt = side.swap.salted(recv_req.cache_salt) if side.swap else recv_req.cache_salt
        recv_req.cache_salt = dormant_salt(salt) if side.admits_dormant else salt
    return original(scheduler, recv_req, *rest, **kwargs)


@hook(f"{SCHEDULER}.process_batch_result", "batch result")
def process_result(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    planner, step = getattr(result, "dspark", (None, None))
    if (
        planner
        and step
        and result.copy_done is not None
        and result.accept_lens is not None
        and result.accept_lens.is_cpu
    ):
        result.copy_done.synchronize()  # SGLang's own first move
        return scheduler.dspark.process(lambda: original(scheduler, batch, result), planner, step, result, batch.reqs)
    return original(scheduler, batch, result)


@hook(f"{SCHEDULER}._on_step_launch", "batch")
def launch_step(original: Callable[..., Any], scheduler: Any, batch: Any) -> Any:
    launched = original(scheduler, batch)
    if batch.after_idle_gap:
        _note_wait(scheduler)
    return launched


@hook(f"{SCHEDULER}._record_scheduler_state_for_paused_engine")
def pause(original: Callable[..., None], scheduler: Any) -> None:
    _note_wait(scheduler)
    return original(scheduler)


def _note_wait(scheduler: Any) -> None:
    if (side := vars(scheduler).get("dspark")) and side.worker_side:
        side.worker_side.has_waited = True


@hook(f"{SCHEDULER}.get_num_allocatable_reqs", "running_bs")
def admissible(original: Callable[..., int], scheduler: Any, running_bs: int, *rest: Any, **kwargs: Any) -> int:
    room, side = original(scheduler, running_bs, *rest, **kwargs), vars(scheduler).get("dspark")
    return min(room, side.max_requests - running_bs) if side and side.max_requests else room


@hook("sglang.srt.disaggregation.decode:SchedulerDisaggregationDecodeMixin._get_new_prebuilt_batch", "running_batch")
def admit_prefilled(original: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    """A server that only decodes admits requests by another way."""
    if not ((side := vars(scheduler).get("dspark")) and side.max_requests):
        return original(scheduler, running_batch)
    most = min(side.max_requests, scheduler.get_max_running_requests())
    with swapped(scheduler, "get_max_running_requests", lambda: most):
        return original(scheduler, running_batch)
