"""The worker's side of a step: carry out the plan, calibrate the block, and send its logits to the host.

All of it is device work outside the captured graphs, and none waits.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult, DraftProposal
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.utils.device import async_h2d

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import (
    CONFIDENCE_EPS,
    NOTES,
    UPKEEP,
    AllocationGuard,
    Backlog,
    Calibrator,
    Copier,
    HostRing,
    StepClock,
)
from dspark_plugin.runtime.serving import declines_drafts
from dspark_plugin.scheduler.cost import StepSample
from sglang_ext import _drafting
from sglang_ext._copies import History, with_blocks
from sglang_ext._seeds import draw_plainly
from sglang_ext._widths import Width, captured

_STEPS_IN_FLIGHT = 4


@dataclass(kw_only=True)
class Step:
    """A decode step, from its plan to its result."""

    budget: int
    draft: bool
    copy: bool
    reach: int
    price: float
    width: Width | None
    """Unless it takes SGLang's own graphs."""
    resting: NDArray[np.bool_]  # [requests]
    declining: NDArray[np.bool_]  # [requests]
    offers: bool
    """False under policy plain, where data-parallel ranks still run the drafter, and nothing comes of it."""
    calibration: NDArray[np.floating]
    kinds: NDArray[np.integer]  # [requests]
    copy_calibration: NDArray[np.floating]
    shifts: NDArray[np.floating]  # [requests, 2]
    confidences: torch.Tensor | None = None
    """On the device: what the slots are ranked by, where there are copies."""
    notes: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    """[requests, block_size], raw. This and the notes are valid from the moment that the step's tokens are."""


class WorkerSide:
    def __init__(self, worker: Any, args: Any, widths: dict[int, Width], *, requests: int, copy_size: int) -> None:
        device, block_size = torch.empty(0, device=worker.device).device, worker.gamma
        self.step: Step | None = None
        """The one being launched. None leaves a step to SGLang."""
        self.sample: StepSample | None = None
        """What the time of the batch being launched is a sample of, on the rank that learns from it."""
        self.widths, self.graphs = widths, captured(worker, widths)
        self.clock = StepClock(_STEPS_IN_FLIGHT, device)
        self.backlog: Backlog | None = _drafting.make_backlog(worker, args, self.clock) if 1 in widths else None
        self.worker, self.offsets = worker, worker._block_pos_offsets
        self.waited = True
        """The engine has idled or been paused since the last step."""
        self.plain_layouts: dict[int, Any] = {}
        """By the number of requests, which is all that the layout of a step with no draft depends on."""
        self._calibrate = Calibrator(slots=_STEPS_IN_FLIGHT, requests=requests, block_size=block_size, device=device)
        self._ring = HostRing(_STEPS_IN_FLIGHT, (requests, block_size), device)
        self._no_tokens = torch.zeros(requests, block_size, dtype=torch.long, device=device)
        self._anchors = torch.zeros_like(self._no_tokens)
        self._unused_temperatures = torch.ones(requests, dtype=torch.float32, device=device)
        self._no_confidences = torch.zeros(requests, block_size, dtype=torch.float32, device=device)
        self._tp_sync, self.allocations = worker._tp_sync, AllocationGuard()
        self.copy_size, self.history, self.can_void = copy_size, None, not worker._sharded_accept
        if copy_size:
            model, group = worker.model_runner.model_config, worker._tp_sync._tp_group
            self.history = History(requests, model.context_len, copy_size, device)
            self._notes = HostRing(_STEPS_IN_FLIGHT, (requests, NOTES), device)
            self._copier = Copier(
                slots=_STEPS_IN_FLIGHT,
                requests=requests,
                size=copy_size,
                vocab_size=model.vocab_size,
                device=device,
                allocations=self.allocations,
                broadcast=lambda tensor: group.broadcast(tensor, src=0),
            )

    def attach(self, worker: Any) -> None:
        planner = worker._verify_planner
        # Where ranks take the largest one's graph, the others fill it with drafts and not with padding.
        planner._align_verify_tokens_to_graph_tier |= planner.is_compact_mode and not planner._dynamic_graph_tier
        planner._schedule_cfg.survival_eps = 0.0  # spend the whole budget, as the step was priced
        _hand_to_the_hooks(worker, self)

    def detach(self, worker: Any) -> None:
        _hand_to_the_hooks(worker, None)

    def confidences(self, step: Step, proposal: Any) -> torch.Tensor | None:
        """Calibrated, if anything on the device reads them."""
        confidences, logits = proposal.confidence, proposal.confidence_raw
        if confidences is None:  # with no head, the calibration alone learns each position's rate
            confidences = logits = self._no_confidences[: len(step.kinds)]
        wanted = step.copy or self.worker._verify_planner.schedules_verify_budget
        with self.allocations:
            logits = confidences.logit(CONFIDENCE_EPS) if logits is None else logits.float()
            # On the stream of the forward pass, so it lands before the step's tokens do.
            pinned, step.logits = self._ring.next(len(logits))
            pinned.copy_(logits, non_blocking=True)
            if wanted:
                return self._calibrate(logits, step.calibration, step.kinds, step.shifts[:, 0])
        # A NaN's share of the budget would go unspent, and the layout counts on it.
        return confidences.nan_to_num_(0.0) if wanted else None

    def agreed(self, confidences: torch.Tensor) -> torch.Tensor:
        """Ranks can differ in the last bit, and must still rank the slots alike."""
        if not self._tp_sync.enabled(SpecTpSyncSite.DSPARK_PLAN):
            self._tp_sync._tp_group.broadcast(confidences, src=0)
        return confidences

    def with_copies(self, step: Step, proposal: Any, confidences: torch.Tensor | None, given: dict[str, Any]) -> Any:
        assert self.history is not None
        slots, rested = step.width.tokens - 1 if step.width else self.worker.gamma, None
        if step.draft and step.resting.any():
            rested = async_h2d(step.resting.tolist(), dtype=torch.bool, device=given["device"])
        blocks = self._copier(
            self.history.texts(given["batch"]),
            [self._stop_row(request) for request in given["batch"].reqs],
            (step.copy_calibration, step.kinds, step.shifts[:, 1]) if step.reach else None,
            proposal.draft_block.draft_tokens if step.draft else None,
            confidences,
            rested,
            step.price,
            max(slots, 1),
        ).within(slots)
        pinned, step.notes = self._notes.next(len(step.kinds))
        pinned.copy_(blocks.notes.float(), non_blocking=True)
        if not step.reach:
            return proposal
        if self.worker._verify_planner.schedules_verify_budget:
            step.confidences = self.agreed(blocks.confidences.contiguous())
        proposal = with_step_blocks(self.worker, step, proposal, blocks.tokens, blocks.copied, given)
        return msgspec.structs.replace(proposal, acceptance_features=None) if step.width else proposal

    def _stop_row(self, request: Any) -> NDArray[np.float32]:
        if (row := vars(request).get("dspark_stop_row")) is None:
            row = request.dspark_stop_row = self._copier.stop_row(_stop_tokens(request))
        return row

    def no_proposal(self, length: int, *, bs: int, draft_input: Any, sampling_info: Any, **_: Any) -> Any:
        """A block that no budget goes to. Verification still hands the drafter the target's states."""
        block_ids = self._anchors[:bs]
        block_ids[:, 0] = draft_input.bonus_tokens.view(-1)
        block = DraftBlockResult(
            draft_tokens=self._no_tokens[:bs, :length],
            corrected_logits=None,
            greedy_mask=sampling_info.top_ks[:bs] <= 1,
            temperatures=self._unused_temperatures[:bs],
            greedy_draft=True,
        )
        return DraftProposal(
            draft_block_ids=block_ids, draft_block=block, confidence=self._no_confidences[:bs] if length else None
        )


def _hand_to_the_hooks(worker: Any, side: WorkerSide | None) -> None:
    worker.dspark = worker._verify_planner.dspark = worker._proposer.dspark = worker._verify_executor.dspark = side
    worker._observers.dspark = worker._kv_injector.dspark = side


def _stop_tokens(request: Any) -> list[int | None]:
    """Under `ignore_eos`, SGLang ignores the request's own stop tokens too."""
    params, tokenizer = request.sampling_params, request.tokenizer
    if params.ignore_eos:
        return []
    of_tokenizer = [] if tokenizer is None else [tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())]
    return [*(request.eos_token_ids or ()), *of_tokenizer, *(params.stop_token_ids or ())]


def declining_rows(requests: list[Any]) -> NDArray[np.bool_]:
    """[requests]: those that have asked for no drafts."""
    return np.array([declines_drafts(request.sampling_params.custom_params) for request in requests], bool)


def _voided(worker: Any, step: Step | None, proposal: Any, declining: NDArray[np.bool_], given: dict[str, Any]) -> Any:
    """Every request has a block. For one that wants none it is of mask tokens, which rank last and never come."""
    rows, block = async_h2d(declining.tolist(), dtype=torch.bool, device=given["device"])[:, None], proposal.draft_block
    if block.vocab_shard is not None:  # a rank has only part of the drafts' law, so each is verified as a copy would be
        block = msgspec.structs.replace(block, greedy_draft=True, vocab_shard=None)
        proposal = msgspec.structs.replace(proposal, draft_block=block)
    tokens = block.draft_tokens.masked_fill(rows, worker._mask_token_id)
    if step and step.confidences is not None:
        step.confidences = step.confidences.masked_fill(rows, 0)
    confidence = None if proposal.confidence is None else proposal.confidence.masked_fill(rows, 0)
    proposal = with_step_blocks(worker, step, proposal, tokens, rows[:, 0], given)
    return msgspec.structs.replace(proposal, confidence=confidence)


def with_step_blocks(
    worker: Any, step: Step | None, proposal: Any, tokens: torch.Tensor, copied: torch.Tensor, given: dict[str, Any]
) -> Any:
    epilogue = None if step and step.width else worker._verify_epilogue
    return with_blocks(proposal, tokens, copied, epilogue, samples=not given["sampling_info"].facts.all_greedy)


def step_of(owner: Any) -> Step | None:
    side = vars(owner).get("dspark")
    return side and side.step


def forward(original: Callable[..., Any], worker: Any, batch: Any, *rest: Any, **kwargs: Any) -> Any:
    if not (side := vars(worker).get("dspark")):
        return original(worker, batch, *rest, **kwargs)
    if side.waited:
        side.clock.mark(None)
        side.waited = False
    width = side.step and side.step.width
    plain = width and width.tokens == 1 and not side.step.draft
    if side.backlog is not None:
        side.backlog.begin([request.rid for request in batch.reqs] if plain else ())
    with width.in_place(worker) if width else nullcontext():
        result = original(worker, batch, *rest, **kwargs)
    side.clock.mark(side.sample)
    return result


def store_prompt(original: Callable[..., None], injector: Any, *rest: Any, **kwargs: Any) -> None:
    """The drafter's share of a prefill is timed apart from the target's."""
    if (side := vars(injector).get("dspark")) and side.sample:
        side.clock.mark(side.sample)
        side.sample = UPKEEP
    return original(injector, *rest, **kwargs)


def propose(original: Callable[..., Any], proposer: Any, **given: Any) -> Any:
    if not (side := vars(proposer).get("dspark")):
        return _proposal(original, proposer, given)
    with side.clock.own_work():
        proposal = (_proposal_in_history if side.history else _proposal)(original, proposer, given)
    if side.sample and side.sample.is_plain:
        side.clock.begin_plain_pass()
    return proposal


def _proposal_in_history(original: Callable[..., Any], proposer: Any, given: dict[str, Any]) -> Any:
    side, batch, positions = proposer.dspark, given["batch"], given["verify_window"].positions_2d
    side.history.admit(batch.reqs)
    side.history.write(batch, positions[:, :1], given["draft_input"].bonus_tokens.view(-1, 1))
    proposal = _proposal(original, proposer, given)
    if positions.shape[1] > 1:
        side.history.write(batch, positions[:, 1:], proposal.draft_block.draft_tokens)
    return proposal


def _proposal(original: Callable[..., Any], proposer: Any, given: dict[str, Any]) -> Any:
    if (step := step_of(proposer)) is None:
        proposal, worker = original(proposer, **given), vars(proposer).get("dspark_worker")
        if worker is not None and (declining := declining_rows(given["batch"].reqs)).any():
            return _voided(worker, None, proposal, declining, given)
        return proposal
    side, draft, confidences = proposer.dspark, functools.partial(original, proposer), None
    if not step.draft:
        proposal = side.no_proposal(0 if step.width else proposer.gamma, **given)
    else:
        if step.resting.any():
            proposal = _drafting.for_rows(draft, side, np.flatnonzero(~step.resting), given)
        else:
            proposal = draft(**(_drafting.with_own_window(side.worker, side.offsets, given) if step.width else given))
        confidences = side.confidences(step, proposal)
    if step.copy:
        proposal = side.with_copies(step, proposal, confidences, given)
    else:
        if confidences is not None:
            proposal = msgspec.structs.replace(proposal, confidence=side.agreed(confidences))
        proposal = _drafting.shortened(proposal, step.width.tokens - 1) if step.width and step.draft else proposal
    voids = step.declining.any() and side.can_void and (step.draft or step.reach)
    if voids and proposal.draft_block.draft_tokens.numel():
        return _voided(side.worker, step, proposal, step.declining, given)
    return proposal


def verify(original: Callable[..., Any], executor: Any, **given: Any) -> Any:
    if not ((step := step_of(executor)) and step.width):
        return original(executor, **given)
    with get_spec().override(speculative_num_draft_tokens=step.width.tokens):
        return original(executor, **given)


def accept_anchors(executor: Any, *, target_logits: Any, sampling_info: Any, prefix_lens: Any, **_: Any) -> Any:
    """A plain step has nothing to accept, and draws its tokens as plain decoding does."""
    greedy = sampling_info.facts.all_greedy
    tokens = draw_plainly(executor.model_runner, target_logits, sampling_info, prefix_lens).to(torch.int64)
    executor._tp_sync.sync(
        SpecTpSyncSite.DSPARK_ACCEPT_GREEDY if greedy else SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, tokens
    )
    nothing = torch.zeros_like(tokens, dtype=torch.int32)
    return BlockAccept(
        num_correct_drafts=nothing,
        cap_trim_lens=nothing,
        accept_lens=nothing + 1,
        bonus_tokens=tokens,
        tokens=tokens[:, None],
        new_seq_lens=prefix_lens + 1,
    )


def store_context(original: Callable[..., None], executor: Any, **given: Any) -> None:
    side = vars(executor).get("dspark")
    if not (side and side.backlog is not None and side.backlog.takes_step):
        return original(executor, **given)
    window = given["verify_window"]
    slots = executor.kv_injector.ids_for(window.iteration_ids)
    return side.backlog.add([given["logits_output"].hidden_states], window.positions_2d.view(-1), slots)


def record_labels(original: Callable[..., None], observers: Any, **given: Any) -> None:
    """SGLang's STS recorder labels by the target's best token. Give it what was really accepted."""
    if (step := step_of(observers)) and (step.width or step.reach):  # SGLang's observers know only its own blocks
        return None
    if not observers._sts_collect_path:
        return original(observers, **given)
    from sglang.srt.speculative.dspark_components import dspark_observability

    labels = given["num_correct_drafts"] + given["cap_trim_lens"], None
    with swapped(dspark_observability, "compute_dflash_correct_drafts_and_bonus", lambda **_: labels):
        return original(observers, **given)
