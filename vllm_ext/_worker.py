"""A worker's side of a step: carry out the plan, calibrate the next block, report the verified one.

All of it is device work on buffers made at start, outside the captured graphs, and none waits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.distributed.parallel_state import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d

from dspark_plugin.runtime.device import (
    CONFIDENCE_EPS,
    NOTES,
    UPKEEP,
    AllocationGuard,
    Backlog,
    Calibrator,
    Copier,
    StepClock,
    hardware_name,
)
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.scheduler import Plan
from dspark_plugin.scheduler.cost import Graphs, Timing
from vllm_ext import _copies, _drafting
from vllm_ext._graphs import captured, take_replay
from vllm_ext._launch import VllmLaunch, launch_of
from vllm_ext._manager import BudgetManager
from vllm_ext._messages import OutputWithRounds, PlannedStep, extend
from vllm_ext._ring import OutcomeRing
from vllm_ext._seeds import share_noise


@dataclass(frozen=True, kw_only=True)
class Readiness:
    """What the controller needs to know from the worker that samples."""

    mode: Mode
    reason: str
    has_buffers: bool
    has_confidence_head: bool
    graphs: Graphs
    may_rest: bool
    drafter_kv_share: float
    max_logits: int | None
    hardware: str
    attention: str


class WorkerSide:
    def __init__(self, runner: Any, launch: VllmLaunch) -> None:
        device, block_size = runner.device, launch.block_size
        slots, requests = runner.vllm_config.max_concurrent_batches + 1, runner.max_num_reqs
        self._speculator, self._states = runner.speculator, runner.req_states
        self.manager: BudgetManager | None = None
        """In ragged mode. vLLM makes it after these buffers."""
        self.backlog: Backlog | None = None
        self.graphs = Graphs()
        self.as_planned = True
        """Whether the step in hand takes the time that its plan would take alone."""
        self._calibrate = Calibrator(slots=slots, requests=requests, block_size=block_size, device=device)
        self.clock = StepClock(slots, device)
        # Each request's latest block, by its row in the runner's state.
        self._held = torch.zeros(requests, block_size + NOTES, dtype=torch.float32, device=device)
        self._raw_confidences, self._notes = self._held.split([block_size, NOTES], dim=1)
        self._ring = OutcomeRing(
            slots=slots,
            requests=requests,
            columns=block_size + NOTES,
            device=device,
            main_stream=runner.main_stream,
            copy_stream=runner.output_copy_stream,
        )
        self._allocations = AllocationGuard()
        self._copier = None
        if launch.copy_size:
            self._copier = Copier(
                slots=slots,
                requests=requests,
                size=launch.copy_size,
                vocab_size=runner.vocab_size,
                device=device,
                allocations=self._allocations,
                broadcast=get_tp_group().broadcast,
            )
        self._stop_rows: dict[str, NDArray[np.float32]] = {}
        self._planned: PlannedStep | None = None
        self._holds_drafts = self._proposes = False
        self._rounds: NDArray[np.float32] | None = None

    @property
    def plan(self) -> Plan | None:
        return self._planned.plan if self._planned else None

    @property
    def copied(self) -> torch.Tensor:
        """[max_requests] on the device: above 0 where the block is a copy."""
        return self._notes[:, 0]

    def begin(self, step: Any) -> None:
        self._planned = getattr(step, "dspark_planned", None)
        if self._planned and not self._planned.follows_on:
            self.clock.mark(None)
        if self._copier:
            for request_id in step.finished_req_ids:
                self._stop_rows.pop(request_id, None)
            for request in step.scheduled_new_reqs:
                self._stop_rows[request.req_id] = self._copier.stop_row(_stop_tokens(request.sampling_params))
        if self.backlog is not None:
            requests = list(step.num_scheduled_tokens)
            plain = not (step.num_spec_tokens_to_schedule or step.scheduled_new_reqs)
            plain = plain and self._planned is not None and step.total_num_scheduled_tokens == len(requests)
            self.as_planned &= not self.backlog.begin(requests if plain else ())
        self._holds_drafts = bool(getattr(step, "dspark_offered", step.scheduled_spec_decode_tokens))
        self._proposes, plan = step.num_spec_tokens_to_schedule > 0, self.plan
        if self.manager is not None:
            self.manager.budget = None if plan is None or plan.cap_only else plan.budget
        if self._planned and self._planned.sample.is_plain:
            self.clock.begin_plain_pass()

    def after_verify(self, batch: Any, num_sampled: torch.Tensor, num_rejected: torch.Tensor) -> None:
        # A step is timed with the draft pass that made its blocks, which ran at the end of the step before.
        sample = self._planned.sample if self._planned else None
        if sample is not None and sample.timing is Timing.DECODE and not self.as_planned:
            sample = replace(sample, timing=Timing.OTHER)
        self.clock.mark(sample)
        self.as_planned = True
        self._rounds = None
        if not (self._planned.reports if self._planned else self._holds_drafts):
            return
        lengths, plan = batch.cu_num_logits.diff() - 1, self.plan
        if plan is not None and plan.cap_only and plan.budget < batch.num_draft_tokens:
            self._cap(plan, lengths, batch.idx_mapping)
            # The token after the cap stays. Accepted or resampled, it is a draw from the target.
            dropped = (num_sampled - 1 - lengths).clamp_(min=0)
            num_sampled -= dropped
            num_rejected += dropped
        with self._allocations:
            self._rounds = self._ring.send(self._held[batch.idx_mapping], lengths)

    def _cap(self, plan: Plan, lengths: torch.Tensor, idx_mapping: torch.Tensor) -> None:
        if self.manager is None or plan.budget == 0:
            lengths.clamp_(max=plan.length or 0)
        else:
            self.manager.keep_best(lengths, idx_mapping, plan.budget)

    def after_draft(self) -> dict[str, Any]:
        """What the step's output carries back."""
        # The plain step that follows would have put this off.
        if self._holds_drafts and self.backlog is not None and not self._proposes:
            self.clock.mark(UPKEEP)
        timed, failed = self.clock.finished(), self._allocations.take_failure()
        return {"dspark_rounds": self._rounds, "dspark_timed": timed, "dspark_failed": failed}

    def blocks(self, batch: Any, drafts: torch.Tensor, *, drafted: bool) -> torch.Tensor:
        """The next blocks, from the drafter's if it has `drafted`, and from copies."""
        planned, plan, rows, confidences = self._planned, self.plan, batch.idx_mapping, None
        if planned and self._proposes:
            kinds = np.array([planned.kinds.get(request, 0) for request in batch.req_ids])
            shifts = np.array([planned.shifts.get(request, (0.0, 0.0)) for request in batch.req_ids])
        if drafted:
            self._raw_confidences[rows] = raw = self._speculator.draft_token_confidence_probs[: len(rows)]
            if planned and (self.manager is not None or (plan and plan.reach)):
                confidences = raw
                with self._allocations:
                    confidences = self._calibrate(raw.logit(CONFIDENCE_EPS), planned.calibration, kinds, shifts[:, 0])
        if self._copier and planned and plan and plan.copy:
            table = planned.copy_calibration if self._proposes else None
            rested = np.array([request in plan.resting for request in batch.req_ids]) if plan.resting else None
            blocks = self._copier(
                _copies.texts(self._states, batch),
                [self._stop_rows[request] for request in batch.req_ids],
                None if table is None else (table, kinds, shifts[:, 1]),
                drafts if drafted else None,
                confidences,
                None if rested is None else async_tensor_h2d(rested, device=rows.device),
                plan.price,
                plan.reach,
            )
            drafts, confidences, self._notes[rows] = blocks.tokens, blocks.confidences, blocks.notes.float()
        elif self._copier and drafted:
            self.copied.index_fill_(0, rows.long(), 0)
        if self.manager is not None and confidences is not None and self._proposes:
            self.manager.confidences[rows] = _copies.widened(confidences, self.manager.confidences.shape[1])
        return drafts


def _stop_tokens(params: Any) -> list[int | None]:
    """Under `ignore_eos`, vLLM leaves the model's own out of both."""
    return [params.eos_token_id, *(params.stop_token_ids or ())] if params else []


def make_buffers(original: Callable[..., None], runner: Any, *rest: Any, **kwargs: Any) -> None:
    """With the weights, so that vLLM counts them when it sizes the KV cache."""
    original(runner, *rest, **kwargs)
    launch = launch_of(runner.vllm_config)
    if launch and launch.mode is not Mode.WHOLE and runner.speculator is not None:
        # Copies and cut blocks are broadcast on torch's own group, which takes its memory when it is first used.
        # This stands outside the guard, since a rank that left it out would leave the others waiting.
        get_tp_group().broadcast(torch.zeros(1, device=runner.device))
        with AllocationGuard():
            runner.dspark_buffers = WorkerSide(runner, launch)


def get_ready(worker: Any) -> Readiness | None:
    """Runs on every worker, once it is warm. Earlier pipeline stages return None."""
    runner = worker.model_runner
    launch = launch_of(worker.vllm_config)
    assert launch is not None
    if runner.speculator is None:
        return None
    # The sampler was made before a back end could refuse ragged batches.
    runner.rejection_sampler.enable_adaptive_verification = launch.mode is Mode.RAGGED
    manager, side = runner.adaptive_verification, vars(runner).pop("dspark_buffers", None)
    if side is not None and launch.mode is not Mode.WHOLE:
        runner.dspark, side.manager = side, manager
        runner.speculator.dspark = runner.cudagraph_manager.dspark = runner.rejection_sampler.dspark = side
        side.graphs = captured(runner)
        with AllocationGuard():  # not among the weights, which a sleeping engine may discard
            side.backlog = _drafting.make_backlog(runner)
    return Readiness(
        mode=launch.mode,
        reason=launch.reason,
        has_buffers=hasattr(runner, "dspark"),
        has_confidence_head=runner.speculator.use_confidence_head,
        graphs=captured(runner),
        may_rest=_drafting.is_ordinary(runner),
        drafter_kv_share=_drafter_kv_share(runner),
        max_logits=manager.max_logits if manager else None,
        hardware=hardware_name(runner.device),
        attention="+".join(sorted({group.backend.get_name() for groups in runner.attn_groups for group in groups})),
    )


def _drafter_kv_share(runner: Any) -> float:
    """The bytes of a token in the drafter's layers, over those in the target's."""
    groups = runner.kv_cache_config.kv_cache_groups
    sizes = {
        layer: spec.page_size_bytes / group.block_size
        for group in groups
        for layer, spec in group.kv_cache_specs.items()
    }
    drafter = sum(sizes.get(layer, 0) for layer in runner.speculator.draft_attn_layer_names)
    return drafter / max(sum(sizes.values()) - drafter, 1)


def load_drafter(original: Callable[..., None], speculator: Any, target_model: Any) -> None:
    launch = launch_of(speculator.vllm_config)
    if launch and launch.mode is Mode.UNIFORM:
        # vLLM computes confidences only for ragged batches, but one length is chosen from them too.
        speculator.enable_adaptive_verification = speculator.use_acceptance_estimator = True
    original(speculator, target_model)
    if launch:
        speculator.model.dspark_serves = True
        share_noise(speculator)
        _copies.pad_draft_logits(speculator, launch.copy_size)


def execute(original: Callable[..., Any], runner: Any, scheduler_output: Any, *rest: Any, **kwargs: Any) -> Any:
    if runner.cudagraph_manager is not None:
        take_replay(runner.cudagraph_manager)  # a dummy run's replay is not this step's
    if side := getattr(runner, "dspark", None):
        side.begin(scheduler_output)
    return original(runner, scheduler_output, *rest, **kwargs)


def agree_on_size(
    original: Callable[..., Any], manager: Any, num_reqs: int, num_tokens: int, *rest: Any, **kwargs: Any
) -> Any:
    """Data-parallel ranks that step together take as long as the largest, so the others learn nothing from it."""
    graph, ranks = original(manager, num_reqs, num_tokens, *rest, **kwargs)
    if ranks is not None and (side := getattr(manager, "dspark", None)):
        side.as_planned &= int(ranks.num_tokens_across_dp.max()) <= side.graphs.padded(num_tokens, num_reqs)
    return graph, ranks


def propose(original: Callable[..., Any], speculator: Any, *given: Any, **more: Any) -> Any:
    if not (launch := launch_of(speculator.vllm_config)):
        return original(speculator, *given, **more)
    if not (side := getattr(speculator, "dspark", None)) or more.get("dummy_run"):
        return _copies.widened(original(speculator, *given, **more), launch.copy_size)
    with side.clock.own_work():
        return _copies.widened(_planned_blocks(original, speculator, side, *given, **more), launch.copy_size)


def _planned_blocks(original: Callable[..., Any], speculator: Any, side: WorkerSide, *given: Any, **more: Any) -> Any:
    if side.plan and not side.plan.draft:
        more["num_speculative_tokens"] = 0
    if side.backlog is not None and side.backlog.takes_step:
        drafts = _drafting.put_off(original, speculator, side.backlog, *given, **more)
    elif side.plan and side.plan.resting and more["num_speculative_tokens"]:
        drafts = _drafting.without(original, speculator, side.plan.resting, *given, **more)
    else:
        drafts = original(speculator, *given, **more)
    return side.blocks(given[0], drafts, drafted=bool(more["num_speculative_tokens"]))


def sample(
    original: Callable[..., Any], runner: Any, hidden_states: Any, input_batch: Any, *rest: Any, **kwargs: Any
) -> Any:
    output, num_sampled, num_rejected = original(runner, hidden_states, input_batch, *rest, **kwargs)
    if side := getattr(runner, "dspark", None):
        side.after_verify(input_batch, num_sampled, num_rejected)
    return output, num_sampled, num_rejected


def sample_tokens(original: Callable[..., Any], runner: Any, grammar_output: Any) -> Any:
    output = original(runner, grammar_output)
    if output is None or runner.speculator is None or not launch_of(runner.vllm_config):
        return output
    report = side.after_draft() if (side := getattr(runner, "dspark", None)) else {}
    pending = getattr(output, "output", output)  # a KV connector that checksums wraps it
    pending.model_runner_output = extend(
        pending.model_runner_output, OutputWithRounds, dspark_replayed=take_replay(runner.cudagraph_manager), **report
    )
    return output
