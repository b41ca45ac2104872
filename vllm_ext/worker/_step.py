"""A worker's side of a step: carry out the plan, make the next blocks, and report on those that were verified.

None of it waits for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.device import (
    UPKEEP,
    Backlog,
    DeviceGuard,
    DeviceStep,
    DrafterOutput,
    HostRing,
    ShortlistHeads,
    Texts,
)
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.planning import Notes, StepPlan
from dspark_plugin.scheduler import Plan
from dspark_plugin.scheduler.cost import Graphs, Timing
from vllm_ext._messages import OutputWithReport, WorkerReport, extend
from vllm_ext._names import BATCH, GPU, RUNNER
from vllm_ext.launch import VllmLaunch, launch_of
from vllm_ext.worker._graphs import take_replay
from vllm_ext.worker._manager import BudgetManager

RELIES_ON = (
    Hook(RUNNER, "speculator cudagraph_manager req_states max_num_reqs num_speculative_steps vocab_size"),
    Hook(BATCH, "num_reqs req_ids idx_mapping idx_mapping_np cu_num_logits num_draft_tokens num_draft_tokens_per_req"),
    Hook(f"{GPU}.states:RequestState", "all_token_ids total_len num_computed_tokens_np req_id_to_index"),
    Hook(f"{GPU}.async_utils:AsyncOutput", "model_runner_output copy_event"),
    Hook(f"{GPU}.dp_utils:DPSyncState", "num_tokens_across_dp"),
    Hook("vllm.sampling_params:SamplingParams", "eos_token_id stop_token_ids"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "device_group broadcast"),
)


class WorkerSide:
    def __init__(self, runner: Any, launch: VllmLaunch) -> None:
        device, rows, ranks = runner.device, runner.max_num_reqs, get_tp_group()
        steps_in_flight = runner.vllm_config.max_concurrent_batches + 1
        self._states, self._block_size = runner.req_states, launch.block_size
        self.device_step = DeviceStep(
            block_size=launch.block_size,
            copy_size=launch.copy_size,
            rows=rows,
            vocab_size=runner.vocab_size,
            steps_in_flight=steps_in_flight,
            device=device,
            ranks=ranks.device_group if ranks.world_size > 1 else None,
        )
        self.clock = self.device_step.clock
        self._blocks = torch.zeros(rows, runner.num_speculative_steps, dtype=torch.int64, device=device)
        self._unused_chances = torch.zeros_like(self._blocks, dtype=torch.float32)
        self._lengths_ring = HostRing(steps_in_flight, torch.zeros(rows, dtype=torch.int32, device=device))
        self.may_hold_lookup = np.zeros(rows, bool)
        """By row: the block may hold tokens that the drafter did not draw. Only the device knows whether it does."""
        self.drafter_slots = np.full(rows, launch.block_size, np.int32)
        """By row: the slots that the drafter filled, if the block is the drafter's."""
        # vLLM makes what these need after the buffers above.
        self.manager: BudgetManager | None = None
        self.backlog: Backlog | None = None
        self.shortlist: ShortlistHeads | None = None
        self.graphs = Graphs()
        # Of the step in hand.
        self.step: StepPlan | None = None
        self.runs_as_planned = True
        self._ends_drafting = False
        self._notes: Notes | None = None
        self._verified_tokens: NDArray[np.int32] | None = None

    def begin(self, scheduled: Any) -> None:
        """A made-up step may come with no plan. It then verifies whole blocks."""
        self.step = step = getattr(scheduled, "dspark", None)
        sample, proposes = step and step.sample, scheduled.num_spec_tokens_to_schedule > 0
        if step and not step.follows_on:
            self.clock.mark(None)
            if self.shortlist is not None:
                self.shortlist.mark_stale()
        if self.shortlist is not None and step and step.shortlist_changes is not None:
            with self.device_step.guard:
                self.shortlist.change(step.shortlist_changes)
        if self.backlog is not None:
            requests = list(scheduled.num_scheduled_tokens)
            is_plain = step and sample and not (proposes or scheduled.scheduled_new_reqs or step.drops_upkeep)
            is_plain = is_plain and scheduled.total_num_scheduled_tokens == len(requests)
            self.runs_as_planned &= not self.backlog.begin(requests if is_plain else ())
            self._ends_drafting = not proposes and bool(
                scheduled.scheduled_spec_decode_tokens or (sample and sample.drafted)
            )
        if self.manager is not None:
            self.manager.budget = step.plan.budget if step and sample and not step.plan.cap_only else None
        if sample and sample.is_plain:
            self.clock.begin_plain_pass()

    def admit(self, joining: list[Any]) -> None:
        """Under `ignore_eos`, vLLM leaves the model's own stop token out of a request's parameters."""
        by_row = {self._states.req_id_to_index[request.req_id]: request.sampling_params for request in joining}
        self.may_hold_lookup[list(by_row)] = False
        stops = {row: [own.eos_token_id, *(own.stop_token_ids or ())] if own else [] for row, own in by_row.items()}
        self.device_step.admit(stops)
        if self.shortlist is not None:
            rows = self._states.req_id_to_index
            self.shortlist.admit({rows[request.req_id]: request.prompt_token_ids or () for request in joining})

    def after_verify(self, batch: Any, num_sampled: Tensor, num_rejected: Tensor) -> None:
        """vLLM's copy of the step's tokens is queued after this, so what is sent here has landed when they have."""
        # A step is timed with the draft pass that made its blocks, which ran at the end of the step before.
        step = self.step
        sample = step.sample if step else None
        if sample and not self.runs_as_planned and sample.timing is Timing.DECODE:
            sample = replace(sample, timing=Timing.OTHER)
        self.clock.mark(sample)
        self.runs_as_planned, self._notes, self._verified_tokens = True, None, None
        if step is None:
            return
        lengths, held = None, batch.num_draft_tokens_per_req
        if step.plan.cap_only and step.plan.budget < batch.num_draft_tokens:
            lengths = self._caps(step.plan, batch) + 1
            # The token after the cap stays. Accepted or resampled, it is a draw from the target.
            dropped = (num_sampled - lengths).clamp_(min=0)
            num_sampled -= dropped
            num_rejected += dropped
        elif held is not None and batch.num_draft_tokens < held.sum():
            lengths = batch.cu_num_logits.diff()
        with self.device_step.guard:
            self._verified_tokens = None if lengths is None else self._lengths_ring.send(lengths)
            self._notes = self.device_step.send_notes(batch.idx_mapping_np) if step.has_notes else None

    def _caps(self, plan: Plan, batch: Any) -> Tensor:
        drafts = batch.cu_num_logits.diff() - 1
        if self.manager is None or plan.budget == 0:
            return drafts.clamp_(max=plan.length or 0)
        return self.manager.keep_best(drafts, batch.idx_mapping, plan.budget)

    def make_blocks(self, batch: Any, drafter: DrafterOutput | None, *, proposes: bool) -> Tensor:
        """[requests, vLLM's slots]. Unless the step `proposes`, vLLM discards them and the lookups are only scored."""
        step, blocks = self.step, self._blocks[: batch.num_reqs]
        drafter_slots = self._block_size if drafter is None else drafter.tokens.shape[1]
        self.drafter_slots[batch.idx_mapping_np] = drafter_slots
        if step is None or step.request_inputs is None:
            self.may_hold_lookup[batch.idx_mapping_np] = False
            return blocks if drafter is None else widened(drafter.tokens, blocks.shape[1])
        # vLLM keeps the texts for its penalties. On a GPU they lie in pinned memory.
        longest = (
            int((self._states.num_computed_tokens_np[batch.idx_mapping_np] + batch.num_scheduled_tokens).max()) + 1
        )
        texts = Texts(self._states.all_token_ids.gpu, batch.idx_mapping, self._states.total_len.gpu, True, 0, longest)
        tokens = blocks if proposes else blocks[:, :0]
        chances = self._unused_chances if self.manager is None else self.manager.confidences
        self.device_step.make_blocks(
            step, batch.req_ids, texts, drafter, tokens=tokens, chances=chances, chances_by_row=True
        )
        self.may_hold_lookup[batch.idx_mapping_np] = (
            step.plan.lookup_slots > 0 or drafter_slots < self._block_size or self.device_step.guard.has_failed
        )
        return blocks

    def report(self, replayed: bool) -> WorkerReport:
        if self._ends_drafting:  # the plain step that follows would have put this step's upkeep off
            self.clock.mark(UPKEEP)
        failed = self.device_step.guard.take_failure()
        return WorkerReport(replayed, self._notes, self._verified_tokens, self.clock.finished(), failed)


def widened(drafts: Tensor, slots: int) -> Tensor:
    return torch.nn.functional.pad(drafts, (0, slots - drafts.shape[1])) if slots > drafts.shape[1] else drafts


@hook(f"{RUNNER}.load_model")
def make_buffers(original: Callable[..., None], runner: Any, *rest: Any, **kwargs: Any) -> None:
    """They are made with the weights, so that vLLM counts them when it sizes the KV cache."""
    original(runner, *rest, **kwargs)
    launch = launch_of(runner.vllm_config)
    if launch and launch.mode is not Mode.WHOLE and runner.speculator is not None:
        # Confidences and cut blocks are broadcast on torch's own group, which takes its memory when it is first used.
        # This stands outside the guard, since a rank that left it out would leave the others waiting.
        get_tp_group().broadcast(torch.zeros(1, device=runner.device))
        with DeviceGuard():
            runner.dspark_buffers = WorkerSide(runner, launch)


@hook(f"{RUNNER}.execute_model", "scheduler_output")
def execute(original: Callable[..., Any], runner: Any, scheduler_output: Any, *rest: Any, **kwargs: Any) -> Any:
    if runner.cudagraph_manager is not None:
        take_replay(runner.cudagraph_manager)  # a dummy run's replay is not this step's
    if side := getattr(runner, "dspark", None):
        side.begin(scheduler_output)
    output = original(runner, scheduler_output, *rest, **kwargs)
    if side and scheduler_output.scheduled_new_reqs:  # vLLM has just given them their rows
        side.admit(scheduler_output.scheduled_new_reqs)
    return output


@hook(f"{GPU}.model_runner:dispatch_cg_and_sync_dp", "cudagraph_manager num_reqs num_tokens")
def agree_on_size(
    original: Callable[..., Any], manager: Any, num_reqs: int, num_tokens: int, *rest: Any, **kwargs: Any
) -> Any:
    """Data-parallel ranks that step together take as long as the largest, so the others learn nothing from it."""
    graph, ranks = original(manager, num_reqs, num_tokens, *rest, **kwargs)
    if ranks is not None and (side := getattr(manager, "dspark", None)):
        side.runs_as_planned &= int(ranks.num_tokens_across_dp.max()) <= side.graphs.padded(num_tokens, num_reqs)
    return graph, ranks


@hook(f"{RUNNER}.sample", "hidden_states input_batch")
def sample(
    original: Callable[..., Any], runner: Any, hidden_states: Any, input_batch: Any, *rest: Any, **kwargs: Any
) -> Any:
    output, num_sampled, num_rejected = original(runner, hidden_states, input_batch, *rest, **kwargs)
    if side := getattr(runner, "dspark", None):
        side.after_verify(input_batch, num_sampled, num_rejected)
    return output, num_sampled, num_rejected


@hook(f"{RUNNER}.sample_tokens", "grammar_output")
def sample_tokens(original: Callable[..., Any], runner: Any, grammar_output: Any) -> Any:
    output = original(runner, grammar_output)
    if output is None or runner.speculator is None or not launch_of(runner.vllm_config):
        return output
    side, replayed = getattr(runner, "dspark", None), take_replay(runner.cudagraph_manager)
    pending = getattr(output, "output", output)  # a KV connector that checksums wraps it
    report = side.report(replayed) if side else WorkerReport(replayed)
    pending.model_runner_output = extend(pending.model_runner_output, OutputWithReport, dspark=report)
    return output
