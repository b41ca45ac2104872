"""The worker's state from step to step, and what it does before and after each of SGLang's forward passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.device import UPKEEP, Backlog, DeviceStep, DrafterOutput, History
from dspark_plugin.runtime.planning import Notes, StepPlan
from dspark_plugin.scheduler.cost import StepSample
from sglang_ext._paths import WORKER
from sglang_ext.worker._light import LightPasses
from sglang_ext.worker._trees import Trees
from sglang_ext.worker._widths import Width, Widths

RELIES_ON = (
    Hook("sglang.srt.managers.schedule_batch:Req", "origin_input_ids output_ids kv retraction_count"),
    Hook("sglang.srt.managers.req:ReqKvInfo", "req_pool_idx"),
)

_STEPS_IN_FLIGHT = 4
_is_dormant = attrgetter("dspark.is_dormant")


@dataclass(slots=True)
class Step:
    """A decode step, from its plan to its result."""

    planned: StepPlan
    width: Width | None = None
    """None if the step takes SGLang's own window and graphs."""
    notes: Notes | None = None
    tree_notes: NDArray[np.float32] | None = None


class WorkerSide(ABC):
    """It is the `dspark` attribute of the worker and of its components, if the plugin schedules this launch."""

    is_ragged = caps_whole_blocks = may_rest = False
    may_exclude_requests = True

    def __init__(self, worker: Any, args: Any, *, rows: int, copy_size: int) -> None:
        """SGLang has so many `rows` for requests."""
        device, runner = torch.empty(0, device=worker.device).device, worker.model_runner
        model, group, slots = runner.model_config, worker._tp_sync._tp_group, max(worker.gamma, copy_size)
        self.worker, self.copy_size = worker, copy_size
        self.widths: Widths = runner.dspark
        self.light: LightPasses = worker.dspark_light_passes
        self.device = DeviceStep(
            block_size=worker.gamma,
            copy_size=copy_size,
            rows=rows,
            vocab_size=model.vocab_size,
            steps_in_flight=_STEPS_IN_FLIGHT,
            device=device,
            ranks=group.device_group if group.world_size > 1 else None,
        )
        self.trees: Trees | None = None
        if self.widths.trees and self.light.beam and self.light.searching:
            self.trees = Trees(worker, self.device, self.light.beam, _STEPS_IN_FLIGHT)
        widest_draft = max((copy_size, *self.widths.trees))
        self.history = History(rows, model.context_len if copy_size else 0, widest_draft, device)
        self.backlog: Backlog | None = None
        # Flat, so that a step of any width has a contiguous view.
        self.tokens = torch.zeros(rows * slots, dtype=torch.int64, device=device)
        self.chances = torch.zeros(rows * slots, dtype=torch.float32, device=device)
        # These stand in for what the drafter would give, in a step without it or with no confidence head.
        self.anchors = torch.zeros(rows, worker.gamma, dtype=torch.int64, device=device)
        self.unit_temperatures = torch.ones(rows, dtype=torch.float32, device=device)
        self.zero_logits = torch.zeros(rows, worker.gamma, dtype=torch.float32, device=device)

        self.step: Step | None = None
        """The one being launched. None leaves the batch to SGLang."""
        self.idle_width: Width | None = None
        """That of the other data-parallel ranks' step, which this rank joins with no requests."""
        self.sample: StepSample | None = None
        """What the time of the batch being launched is a sample of, on the rank that learns from it."""
        self.may_drop_upkeep = self.never_drafts = self.drops_upkeep = False
        """The last is of the batch being launched: none of its requests will ever get the drafter's drafts."""
        self.has_waited = True
        """The engine has idled or been paused since the last step."""
        self._owners: dict[int, tuple[object, int]] = {}
        """By row, the request whose text is in it, and how often that request had been retracted."""

    @abstractmethod
    def attach(self) -> None:
        """From now on the worker takes planned steps."""

    @abstractmethod
    def unobserved(self) -> AbstractContextManager[None]:
        """For made-up steps, which SGLang must neither record nor learn from."""

    @abstractmethod
    def recording(
        self, drafts: list[list[int]] | None, record: Callable[[Tensor, Tensor], None]
    ) -> AbstractContextManager[None]:
        """For a made-up step, which verifies those drafts if any are given. `record` gets its inputs and its logits."""

    @property
    def budget_is_pinned(self) -> bool:
        """SGLang's own profiler does that while it measures."""
        return False

    def plan_step(self, planned: StepPlan) -> Step:
        plan = planned.plan
        if plan.tree:
            width = self.widths.trees.get(plan.tree.nodes)
        elif not self.is_ragged:
            width = self.widths.get(1 + plan.budget // len(planned.ids))
        elif plan.draft and not plan.lookup_slots:
            width = None
        else:  # beside ragged graphs, only a plain step and a long copy have a width of their own
            width = self.widths.get(1 + plan.lookup_slots)
        return Step(planned, width)

    def run(self, batch: Any, forward: Callable[[], Any]) -> Any:
        """Around SGLang's forward pass of any batch."""
        if self.has_waited:
            self.device.clock.mark(None)
            self.has_waited = False
            if self.light.heads is not None:
                self.light.heads.mark_stale()
        step, rows, cached_lengths = self.step, batch.req_pool_indices, batch.seq_lens
        width = step.width if step else self.idle_width
        if step and step.planned.shortlist_changes is not None and self.light.heads is not None:
            with self.device.guard:
                self.light.heads.change(step.planned.shortlist_changes)
        self.drops_upkeep = self.may_drop_upkeep and (self.never_drafts or all(map(_is_dormant, batch.reqs)))
        if self.backlog is not None:
            is_plain = width and width.tokens == 1 and not self.drops_upkeep
            self.backlog.begin(step.planned.ids if step and is_plain and not step.planned.plan.draft else ())
        decodes = batch.forward_mode.is_decode() and not batch.is_extend_in_batch and batch.reqs
        if decodes and (self.copy_size or self.light.heads):
            self.admit(batch)
        else:
            self.release(batch)
        with width.in_place() if width else nullcontext():
            result = forward()
        if decodes and self.copy_size:
            self.history.write(rows, cached_lengths, result.next_token_ids.view(len(rows), -1), after_anchor=True)
        self.device.clock.mark(self.sample)
        return result

    def make_blocks(
        self, batch: Any, drafter: DrafterOutput | None, tokens: Tensor, chances: Tensor, *, ranks_by_chances: bool
    ) -> None:
        """Fill `tokens` and `chances` for the step that is being launched."""
        step = self.step
        assert step is not None
        texts = self.history.texts(batch.req_pool_indices, batch.seq_lens, max([each.seqlen for each in batch.reqs]))
        self.device.make_blocks(
            step.planned,
            step.planned.ids,
            texts,
            drafter,
            tokens=tokens,
            chances=chances,
            chances_by_row=False,
            ranks_by_chances=ranks_by_chances,
        )
        if step.planned.has_notes:
            step.notes = self.device.send_notes(np.array([request.kv.req_pool_idx for request in batch.reqs]))

    def begin_drafters_prefill(self) -> None:
        """The drafter's share of a prefill is timed apart from the target's."""
        if self.sample:
            self.device.clock.mark(self.sample)
            self.sample = UPKEEP

    def admit(self, batch: Any) -> None:
        """Put on the device the text and the stop tokens of each request that is new to its row."""
        owners = {request.kv.req_pool_idx: (request.dspark, request.retraction_count) for request in batch.reqs}
        if owners.items() <= self._owners.items():
            return
        joined = {
            row: each for row, each in zip(owners, batch.reqs, strict=True) if self._owners.get(row) != owners[row]
        }
        if self.light.heads is not None:
            self.light.heads.admit({row: request.origin_input_ids for row, request in joined.items()})
        if not self.copy_size:
            self._owners |= owners
            return
        self.device.admit({row: _stop_tokens(request) for row, request in joined.items()})
        with self.device.guard:
            for row, request in joined.items():
                self.history.admit(row, [*request.origin_input_ids, *request.output_ids])
            # With overlap, the host does not yet have the token that the prefill gave.
            anchors = batch.spec_info.bonus_tokens.view(-1, 1)
            self.history.write(batch.req_pool_indices, batch.seq_lens, anchors, after_anchor=False)
            self._owners |= owners  # after a failure, the next step tries again

    def release(self, batch: Any) -> None:
        """A prefill adds nothing to the texts on the device, so its requests are admitted again when they decode."""
        for request in batch.reqs:
            self._owners.pop(request.kv.req_pool_idx, None)


def _stop_tokens(request: Any) -> list[int | None]:
    """Under `ignore_eos`, SGLang ignores the request's own stop tokens too."""
    params, tokenizer = request.sampling_params, request.tokenizer
    if params.ignore_eos:
        return []
    of_tokenizer = [] if tokenizer is None else [tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())]
    return [*(request.eos_token_ids or ()), *of_tokenizer, *(params.stop_token_ids or ())]


@hook(f"{WORKER}.forward_batch_generation", "batch")
def forward(original: Callable[..., Any], worker: Any, batch: Any, *rest: Any, **kwargs: Any) -> Any:
    if not (side := vars(worker).get("dspark")):
        return original(worker, batch, *rest, **kwargs)
    return side.run(batch, lambda: original(worker, batch, *rest, **kwargs))
