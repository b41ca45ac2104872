"""The worker's side of a step: carry out the plan, calibrate the block, and send its logits to the host.

All of it is device work outside the captured graphs, and none waits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult, DraftProposal
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import CONFIDENCE_EPS, AllocationGuard, Calibrator, HostRing, StepClock
from dspark_plugin.scheduler.cost import StepSample

_STEPS_IN_FLIGHT = 4


@dataclass(kw_only=True)
class Step:
    """A decode step, from its plan to its result."""

    budget: int
    draft: bool
    calibration: NDArray[np.floating]
    kinds: NDArray[np.integer]  # [requests]
    sample: StepSample | None
    logits: NDArray[np.float32] | None = None
    """[requests, block_size], raw. Valid from the moment that the step's tokens are."""


class WorkerSide:
    def __init__(self, worker: Any, *, requests: int) -> None:
        device, block_size = torch.empty(0, device=worker.device).device, worker.gamma
        self.step: Step | None = None
        """The one being launched. None leaves a step to SGLang."""
        self.waited = False
        """The engine has idled or been paused since the last step, so the next one's time would count that too."""
        self.plain_layouts: dict[int, Any] = {}
        """By the number of requests, which is all that the layout of a step with no draft depends on."""
        self.clock = StepClock(_STEPS_IN_FLIGHT, device)
        self._calibrate = Calibrator(slots=_STEPS_IN_FLIGHT, requests=requests, block_size=block_size, device=device)
        self._ring = HostRing(_STEPS_IN_FLIGHT, (requests, block_size), device)
        self._no_tokens = torch.zeros(requests, block_size, dtype=torch.long, device=device)
        self._anchors = torch.zeros_like(self._no_tokens)
        self._unused_temperatures = torch.ones(requests, dtype=torch.float32, device=device)
        self._no_confidences = torch.zeros(requests, block_size, dtype=torch.float32, device=device)
        self._tp_sync, self.allocations = worker._tp_sync, AllocationGuard()

    def attach(self, worker: Any) -> None:
        planner = worker._verify_planner
        planner._schedule_cfg.survival_eps = 0.0  # spend the whole budget, as the step was priced
        worker.dspark = planner.dspark = worker._proposer.dspark = self

    def calibrated(self, step: Step, proposal: Any) -> Any:
        confidences, logits = proposal.confidence, proposal.confidence_raw
        with self.allocations:
            logits = confidences.logit(CONFIDENCE_EPS) if logits is None else logits.float()
            # On the stream of the forward pass, so it lands before the step's tokens do.
            pinned, step.logits = self._ring.next(len(logits))
            pinned.copy_(logits, non_blocking=True)
            confidences = self._calibrate(logits, step.calibration, step.kinds)
        if confidences is proposal.confidence:
            confidences.nan_to_num_(0.0)  # a NaN's share of the budget would go unspent, and the layout counts on it
        if not self._tp_sync.enabled(SpecTpSyncSite.DSPARK_PLAN):
            # Ranks can differ in the last bit, and must still rank the slots alike.
            self._tp_sync._tp_group.broadcast(confidences, src=0)
        return msgspec.structs.replace(proposal, confidence=confidences)

    def no_proposal(self, *, bs: int, draft_input: Any, sampling_info: Any, **_: Any) -> Any:
        """A block that no budget goes to. Verification still hands the drafter the target's states."""
        block_ids = self._anchors[:bs]
        block_ids[:, 0] = draft_input.bonus_tokens.view(-1)
        block = DraftBlockResult(
            draft_tokens=self._no_tokens[:bs],
            corrected_logits=None,
            greedy_mask=sampling_info.top_ks[:bs] <= 1,
            temperatures=self._unused_temperatures[:bs],
            greedy_draft=True,
        )
        return DraftProposal(draft_block_ids=block_ids, draft_block=block, confidence=self._no_confidences[:bs])


def step_of(owner: Any) -> Step | None:
    side = vars(owner).get("dspark")
    return side and side.step


def forward(original: Callable[..., Any], worker: Any, *rest: Any, **kwargs: Any) -> Any:
    result = original(worker, *rest, **kwargs)
    if side := vars(worker).get("dspark"):
        side.clock.mark(None if side.waited or side.step is None else side.step.sample)
        side.waited = False
    return result


def propose(original: Callable[..., Any], proposer: Any, **given: Any) -> Any:
    if (step := step_of(proposer)) is None:
        return original(proposer, **given)
    side = proposer.dspark
    return side.calibrated(step, original(proposer, **given)) if step.draft else side.no_proposal(**given)


def record_labels(original: Callable[..., None], observers: Any, **given: Any) -> None:
    """SGLang's STS recorder labels by the target's best token. Give it what was really accepted."""
    if not observers._sts_collect_path:
        return original(observers, **given)
    from sglang.srt.speculative.dspark_components import dspark_observability

    labels = given["num_correct_drafts"] + given["cap_trim_lens"], None
    with swapped(dspark_observability, "compute_dflash_correct_drafts_and_bonus", lambda **_: labels):
        return original(observers, **given)
