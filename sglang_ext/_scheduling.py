"""The scheduler's side of a step: plan before it, observe after it.

Each tensor rank has a scheduler of its own. The first holds the controller and sends the others its plan.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.managers.scheduler_components import batch_result_processor

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import UPKEEP, read_notes
from dspark_plugin.runtime.monitoring import Exporter, GuardedController, Monitor
from dspark_plugin.runtime.serving import Steering
from dspark_plugin.scheduler import Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Timing
from sglang_ext._layout import has_room_for, pads_past_the_context
from sglang_ext._worker import Step, WorkerSide, declining_rows

_PREFILL = dataclasses.replace(UPKEEP, timing=Timing.PREFILL)


class SchedulerSide:
    def __init__(
        self,
        worker: Any,
        *,
        guard: GuardedController | None,
        worker_side: WorkerSide | None,
        monitor: Monitor | None,
        export: Exporter | None,
        steering: Steering | None,
    ) -> None:
        """All but `worker_side` are only on the first rank. Without that one, whole blocks are verified."""
        self.guard, self.worker_side, self._monitor, self.export = guard, worker_side, monitor, export
        self.steering = steering
        worker._proposer.dspark_worker = worker  # a request may opt out of whole blocks too
        self.max_requests: int | None = None
        self._block_size, self._planner, self._group = worker.gamma, worker._verify_planner, worker._tp_sync._tp_group
        self._table_size = len(Kind) * 2 * self._block_size

    def plan(self, batch: Any) -> Step | None:
        side, requests, budgets = self.worker_side, len(batch.reqs), self._planner._budget_planner
        assert side is not None
        side.sample = _PREFILL if self.guard and batch.forward_mode.is_extend() else None
        decodes = batch.forward_mode.is_decode() and not batch.is_extend_in_batch and requests
        # SGLang's own profiler pins a budget while it measures.
        if not decodes or (budgets is not None and budgets.forced_budget_frac is not None):
            return None
        message, plan = np.zeros(5 + self._table_size + requests), Plan(budget=0)
        shifts = copy_calibration = None  # the other ranks take their blocks and lengths from the first
        declining, kinds = declining_rows(batch.reqs), _kinds(batch.reqs)
        head, table, resting = message[:5], message[5:-requests], message[-requests:]
        if self.guard is not None:
            sampled = float(np.mean(kinds == Kind.SAMPLED))
            plan, shape = self._first_ranks_plan(batch.reqs, declining, sampled, self.guard, side)
            head[:] = plan.budget, plan.draft, plan.max_requests or 0, plan.copy, plan.reach
            calibration, copy_calibration = self.guard.calibrations
            table[:] = calibration.ravel()
            if plan.resting:
                resting[:] = [request in plan.resting for request in shape.ids]
            shifts = self.guard.shifts(shape, plan)
        if self._group.world_size > 1:
            torch.distributed.broadcast(
                torch.from_numpy(message), src=self._group.ranks[0], group=self._group.cpu_group
            )
        budget, draft, max_requests, copy, reach = map(int, head)
        self.max_requests = max_requests or None
        # A ragged step has no one width, unless it is plain or has room for long copies.
        width = side.widths.get(1 + (budget // requests if budgets is None else reach))
        if budgets is not None and draft and not reach:
            width = None
        return Step(
            budget=budget,
            draft=bool(draft or (width is None and budgets is None and not reach)),
            copy=bool(copy),
            reach=reach,
            price=plan.price,
            width=width,
            resting=resting > 0,
            declining=declining,
            offers=bool(budget) or self.guard is None or self.guard.options.policy != "plain",
            calibration=table.reshape(len(Kind), 2, -1),
            copy_calibration=np.ones((len(Kind), 2, side.copy_size)) if copy_calibration is None else copy_calibration,
            kinds=kinds,
            shifts=np.zeros((requests, 2)) if shifts is None else shifts,
        )

    def _first_ranks_plan(
        self,
        requests: list[Any],
        declining: NDArray[np.bool_],
        sampled: float,
        guard: GuardedController,
        side: WorkerSide,
    ) -> tuple[Plan, StepShape]:
        shape = StepShape.decoding([r.rid for r in requests], self._block_size, [r.seqlen for r in requests], sampled)
        wide = side.widths.get(side.copy_size + 1) if side.copy_size else None
        if wide and has_room_for(wide, self._planner, requests):
            shape = dataclasses.replace(shape, reach=side.copy_size)
        if declining.any():
            shape = dataclasses.replace(shape, declining=frozenset(compress(shape.ids, declining)))
        plan = guard.plan(shape) or Plan(budget=shape.max_drafts)
        if declining.any() and not side.can_void:
            plan = dataclasses.replace(plan, budget=0, length=plan.length and 0, reach=0)
        if wide and plan.reach > self._block_size:
            plan = dataclasses.replace(plan, budget=wide.filled(shape.requests, plan.budget))
        unpadded = plan.reach > self._block_size or (not (plan.draft or plan.reach) and 1 in side.widths)
        if whole := not unpadded and pads_past_the_context(self._planner, requests, plan.budget, side.copy_size):
            plan = dataclasses.replace(plan, budget=shape.max_drafts, resting=frozenset())
        blocks, offered = (shape.requests - len(plan.resting)) * plan.draft, shape.under(plan) if plan.reach else shape
        side.sample = untimed_sample(offered, plan, blocks=blocks, as_planned=not (whole or side.waited))
        return plan, shape

    @contextmanager
    def observing(self, step: Step | None, result: Any, requests: list[Any]) -> Iterator[None]:
        """Around SGLang's work on a step's result, once the step's tokens are on the host.

        The step is observed when the requests have taken those tokens, and before they are sent. So whoever has an
        answer finds it in the metrics.
        """
        if (monitor := self._monitor) is None:
            yield
            return
        # The overlap scheduler runs a request one step past its end, which is no round.
        rows = np.flatnonzero([not (request.finished() or request.is_retracted) for request in requests])
        outcome, send = self._outcome(step, result, requests, rows), batch_result_processor.stream_then_release
        lengths_before = [(requests[row], len(requests[row].output_ids)) for row in rows]

        @functools.cache
        def observe_once() -> None:
            report = monitor.observe(outcome.as_taken(_last_tokens(lengths_before)))
            if self.export is not None:
                self.export(report)

        def observe_and_send(*given: Any, **more: Any) -> None:
            observe_once()
            send(*given, **more)

        with swapped(batch_result_processor, "stream_then_release", observe_and_send):
            yield
        observe_once()

    def _outcome(self, step: Step | None, result: Any, requests: list[Any], rows: NDArray[np.intp]) -> Outcome:
        side, block_size = self.worker_side, self._block_size
        drafted = np.ones(len(rows), bool) if step is None else step.draft & ~step.resting[rows]
        caps = accepted = proposed = np.full(len(rows), step.reach) if step and step.reach else block_size * drafted
        declining, offers = (declining_rows(requests), True) if step is None else (step.declining, step.offers)
        if declining.any() or not offers:
            drafted &= (takes := ~declining[rows] & offers)
            caps = accepted = proposed = proposed * takes
        if proposed.any():
            verified = result.speculative_num_draft_tokens if result.cap_lens is None else result.cap_lens.numpy()[rows]
            caps = np.minimum(verified - 1, proposed)
            accepted = np.minimum(result.accept_lens.numpy()[rows] - 1, caps)
        outcome = Outcome(
            ids=[requests[row].rid for row in rows],
            proposed=proposed,
            verify_lens=caps if self._planner.is_compact_mode or result.cap_lens is None else proposed,
            caps=caps,
            accepted=accepted,
            confidence_logits=None if step is None or step.logits is None else step.logits[rows].astype(np.float64),
            kinds=None if step is None else step.kinds[rows],
            contexts=np.array([request.seqlen for request in requests])[rows],
            room=np.array([each.sampling_params.max_new_tokens - len(each.output_ids) for each in requests])[rows],
            overruns=len(requests) - len(rows),
            replayed=bool(result.can_run_cuda_graph),
            timed=side.clock.finished() if side else (),
            failed=side is not None and side.allocations.take_failure(),
        )
        if step is not None and step.notes is not None:
            came = result.next_token_ids.numpy().reshape(len(requests), -1)[rows, 0]
            copies = read_notes(
                step.notes[rows], came, drafted=drafted, looked=~step.declining[rows], block_size=block_size
            )
            outcome = outcome.with_copies(copies)
        return outcome


def _last_tokens(lengths_before: list[tuple[Any, int]]) -> dict[int, int]:
    """By row, the tokens that each request took which has now ended, or whose output SGLang has dropped."""
    return {
        row: (len(request.output_ids) if request.finished_len is None else request.finished_len) - before
        for row, (request, before) in enumerate(lengths_before)
        if request.finished() or len(request.output_ids) == before
    }


def _kinds(requests: list[Any]) -> NDArray[np.integer]:
    return np.array([Kind.of(greedy=r.sampling_params.top_k == 1, constrained=r.grammar is not None) for r in requests])


def run_batch(original: Callable[..., Any], scheduler: Any, batch: Any, *rest: Any, **kwargs: Any) -> Any:
    if not ((side := vars(scheduler).get("dspark")) and side.worker_side):
        return original(scheduler, batch, *rest, **kwargs)
    step = side.worker_side.step = side.plan(batch)
    result = original(scheduler, batch, *rest, **kwargs)
    result.dspark_step = step
    return result


def launch_step(original: Callable[..., Any], scheduler: Any, batch: Any) -> Any:
    launched = original(scheduler, batch)
    if batch.after_idle_gap:
        _note_wait(scheduler)
    return launched


def pause(original: Callable[..., None], scheduler: Any) -> None:
    _note_wait(scheduler)
    return original(scheduler)


def _note_wait(scheduler: Any) -> None:
    if (side := vars(scheduler).get("dspark")) and side.worker_side:
        side.worker_side.waited = True


def process_result(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    if not ((side := vars(scheduler).get("dspark")) and batch.forward_mode.is_decode()):
        return original(scheduler, batch, result)
    if result.copy_done is not None and result.accept_lens is not None and result.accept_lens.is_cpu:
        result.copy_done.synchronize()  # SGLang's own first move
        with side.observing(getattr(result, "dspark_step", None), result, batch.reqs):
            return original(scheduler, batch, result)
    return original(scheduler, batch, result)


def admissible(original: Callable[..., int], scheduler: Any, running_bs: int, *rest: Any, **kwargs: Any) -> int:
    room, side = original(scheduler, running_bs, *rest, **kwargs), vars(scheduler).get("dspark")
    return min(room, side.max_requests - running_bs) if side and side.max_requests else room


def admit_prefilled(original: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    """A server that only decodes admits requests by another way."""
    if not ((side := vars(scheduler).get("dspark")) and side.max_requests):
        return original(scheduler, running_batch)
    most = min(side.max_requests, scheduler.get_max_running_requests())
    with swapped(scheduler, "get_max_running_requests", lambda: most):
        return original(scheduler, running_batch)
