"""The scheduler's side of a step: plan before it, observe after it.

Each tensor rank has a scheduler of its own. The first holds the controller and sends the others its plan.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Exporter, GuardedController, Monitor
from dspark_plugin.scheduler import Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler.confidence import Kind
from sglang_ext._layout import pads_past_the_context
from sglang_ext._worker import Step, WorkerSide


class SchedulerSide:
    def __init__(
        self,
        worker: Any,
        *,
        guard: GuardedController | None,
        worker_side: WorkerSide | None,
        monitor: Monitor | None,
        export: Exporter | None,
    ) -> None:
        """Only the first rank has `guard`, `monitor` and `export`. With no `worker_side`, whole blocks are verified."""
        self.guard, self.worker_side, self._monitor, self._export = guard, worker_side, monitor, export
        self.max_requests: int | None = None
        self._block_size, self._planner, self._group = worker.gamma, worker._verify_planner, worker._tp_sync._tp_group
        self._message = torch.zeros(3 + len(Kind) * 2 * self._block_size, dtype=torch.float64, device="cpu")

    def plan(self, batch: Any) -> Step | None:
        decodes = batch.forward_mode.is_decode() and not batch.is_extend_in_batch and batch.reqs
        # SGLang's own profiler pins a budget while it measures.
        if not (decodes and self.worker_side) or self._planner._budget_planner.forced_budget_frac is not None:
            return None
        message, sample = self._message.numpy(), None
        if self.guard is not None:
            shape = StepShape.decoding([r.rid for r in batch.reqs], self._block_size, sum(r.seqlen for r in batch.reqs))
            plan = self.guard.plan(shape) or Plan(budget=shape.max_drafts)
            sample = untimed_sample(shape, plan, drafted=plan.draft)
            if pads_past_the_context(self._planner, batch.reqs, plan.budget):  # whole blocks need no padding
                plan, sample = dataclasses.replace(plan, budget=shape.max_drafts), None
            message[:3] = plan.budget, plan.draft, plan.max_requests or 0
            message[3:] = self.guard.controller.calibration.table.ravel()
        if self._group.world_size > 1:
            torch.distributed.broadcast(self._message, src=self._group.ranks[0], group=self._group.cpu_group)
        self.max_requests = int(message[2]) or None
        return Step(
            budget=int(message[0]),
            draft=bool(message[1]),
            calibration=message[3:].reshape(len(Kind), 2, -1),
            kinds=_kinds(batch.reqs),
            sample=sample,
        )

    def observe(self, step: Step | None, result: Any, requests: list[Any]) -> None:
        """Call once SGLang has waited for the step's tokens, and before the requests take them."""
        if self._monitor is None:
            return
        # The overlap scheduler runs a request one step past its end, which is no round.
        rows = np.flatnonzero([not (request.finished() or request.is_retracted) for request in requests])
        side, block_size = self.worker_side, self._block_size
        proposed = np.full(len(rows), block_size * (step is None or step.draft))
        caps = accepted = proposed
        if step is None or step.draft:
            caps = proposed if result.cap_lens is None else np.minimum(result.cap_lens.numpy()[rows] - 1, proposed)
            accepted = np.minimum(result.accept_lens.numpy()[rows] - 1, caps)
        outcome = Outcome(
            ids=[requests[row].rid for row in rows],
            proposed=proposed,
            verify_lens=caps if self._planner.is_compact_mode else proposed,
            caps=caps,
            accepted=accepted,
            confidence_logits=None if step is None or step.logits is None else step.logits[rows].astype(np.float64),
            kinds=None if step is None else step.kinds[rows],
            contexts=np.array([request.seqlen for request in requests])[rows],
            overruns=len(requests) - len(rows),
            replayed=bool(result.can_run_cuda_graph),
            timed=side.clock.finished() if side else (),
            failed=side is not None and side.allocations.take_failure(),
        )
        report = self._monitor.observe(outcome)
        if self._export is not None:
            self._export(report)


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
        side.observe(getattr(result, "dspark_step", None), result, batch.reqs)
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
