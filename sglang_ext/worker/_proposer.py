"""Each request's block for a planned step: the drafter's pass if there is one, and then the core's device step."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockProposer, DraftBlockResult, DraftProposal
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.utils.device import async_h2d

from dspark_plugin.runtime import Hook, overrides
from dspark_plugin.runtime.device import DrafterOutput, kernels
from dspark_plugin.scheduler import DraftPass
from sglang_ext._paths import DSPARK, WORKER
from sglang_ext.worker._drafting import for_rows, with_own_window
from sglang_ext.worker._laws import with_slots
from sglang_ext.worker._seeds import propose_greedily
from sglang_ext.worker._side import Step, WorkerSide

_PROPOSER = f"{DSPARK}.dspark_draft:DraftBlockProposer"
RELIES_ON = (
    Hook(WORKER, "gamma _hosts_draft _tp_sync _verify_planner _verify_epilogue _proposer draft_model model_runner"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSync", "_tp_group enabled sync"),
    Hook("sglang.srt.speculative.spec_tp_sync:SpecTpSyncSite", "DSPARK_PLAN DSPARK_ACCEPT_GREEDY DSPARK_ACCEPT_SAMPLE"),
    Hook(
        f"{DSPARK}.dspark_draft:DraftProposal",
        "draft_block_ids draft_block confidence confidence_raw folded verify_ids acceptance_features",
    ),
    Hook(
        f"{DSPARK}.dspark_draft:DraftBlockResult",
        "draft_tokens corrected_logits greedy_mask temperatures greedy_draft vocab_shard",
    ),
    Hook(_PROPOSER, "gamma _mask_token_id"),
    *overrides(_PROPOSER, propose="batch draft_input verify_window bs device target_model sampling_info"),
)


class Proposer(DraftBlockProposer):
    dspark: WorkerSide | None = None

    def propose(self, **given: Any) -> Any:
        side = self.dspark
        if side is None or side.step is None:
            return self._without_declined(super().propose(**given), given)
        with side.device.clock.own_work:
            proposal = (self._with_trees if side.step.planned.plan.tree else self._planned)(side, side.step, given)
        if side.sample and side.sample.is_plain:
            side.device.clock.begin_plain_pass()
        return proposal

    def _planned(self, side: WorkerSide, step: Step, given: dict[str, Any]) -> Any:
        plan, requests = step.planned.plan, given["bs"]
        slots = step.width.tokens - 1 if step.width else self.gamma
        proposal = self._draft(side, step, slots, given) if plan.draft else _undrafted(side, given)

        # SGLang's verify graph accepts drafts from the epilogue's buffer, which is also where its draft graph writes.
        epilogue = None if step.width else side.worker._verify_epilogue
        in_graph = epilogue is not None and requests <= epilogue.max_bs and proposal.folded
        buffer = epilogue.draft_tokens_buf if epilogue is not None and in_graph else side.tokens
        tokens = buffer[: requests * slots].view(requests, slots)
        chances = side.chances[: requests * slots].view(requests, slots)
        if plan.draft or plan.lookups:
            drafter = _drafter_output(side, proposal) if plan.draft else None
            # Unless it has been told not to, SGLang gives all ranks the lengths that the first one chose.
            each_rank_chooses = side.is_ragged and not side.worker._tp_sync.enabled(SpecTpSyncSite.DSPARK_PLAN)
            side.make_blocks(given["batch"], drafter, tokens, chances, ranks_by_chances=each_rank_chooses)
        elif slots:
            tokens.zero_()

        block, logits = proposal.draft_block, None
        if slots and not (block.greedy_draft or given["sampling_info"].facts.all_greedy):
            logits = with_slots(block.corrected_logits, slots)
            drawn = block.draft_tokens.shape[1]
            if plan.lookup_slots or plan.resting or drawn < slots:  # any other token is a draw from a law all on it
                rows = given["batch"].req_pool_indices
                kernels.for_device(tokens.device).make_certain(logits, tokens, side.device.drawn_slots, rows)
        proposal = msgspec.structs.replace(
            proposal,
            draft_block=msgspec.structs.replace(block, draft_tokens=tokens, corrected_logits=logits),
            confidence=chances if slots and side.is_ragged else None,
            acceptance_features=None if step.width else proposal.acceptance_features,
            verify_ids=None,
            folded=in_graph,
        )
        return self._without_declined(proposal, given) if slots and (plan.draft or plan.lookup_slots) else proposal

    def _with_trees(self, side: WorkerSide, step: Step, given: dict[str, Any]) -> Any:
        """A tree holds the drafter's likeliest tokens, so no draft is sampled."""
        plan, requests, batch = step.planned.plan, given["bs"], given["batch"]
        assert side.trees is not None
        anchors = given["draft_input"].bonus_tokens.view(-1)
        propose = super().propose
        if not given["sampling_info"].facts.all_greedy:
            propose = functools.partial(propose_greedily, propose)
        with side.light.in_place(plan.light_pass or DraftPass(self.gamma, False), batch.req_pool_indices, anchors):
            proposal = propose(**with_own_window(side, given))
        slots = max(plan.lookup_slots, self.gamma)
        chains, chances = (each[: requests * slots].view(requests, slots) for each in (side.tokens, side.chances))
        drafter = _drafter_output(side, proposal)
        side.make_blocks(batch, drafter, chains, chances, ranks_by_chances=False)
        tokens, _ = side.trees.choose(step.planned, batch, anchors, drafter.tokens, chains)
        block = msgspec.structs.replace(proposal.draft_block, draft_tokens=tokens[:, 1:], corrected_logits=None)
        return DraftProposal(draft_block_ids=proposal.draft_block_ids, draft_block=block, verify_ids=tokens)

    def _draft(self, side: WorkerSide, step: Step, slots: int, given: dict[str, Any]) -> Any:
        plan, propose = step.planned.plan, super().propose
        if plan.light_pass and plan.light_pass in side.light:
            propose = functools.partial(_propose_lightly, propose, side, plan.light_pass)
        if plan.resting:
            rows = np.flatnonzero([request not in plan.resting for request in step.planned.ids])
            return for_rows(propose, side, rows, slots, given)
        return propose(**(with_own_window(side, given) if step.width else given))

    def _without_declined(self, proposal: Any, given: dict[str, Any]) -> Any:
        """Every request has a block. One that declines drafts gets mask tokens, which rank last and never come."""
        declines = [request.dspark.declines_drafts for request in given["batch"].reqs]
        if not any(declines):
            return proposal
        block = proposal.draft_block
        tokens = block.draft_tokens
        kept = [0 if each else tokens.shape[1] for each in declines]
        kept_slots = async_h2d(kept, dtype=torch.float32, device=given["device"])
        declined = (kept_slots == 0)[:, None]
        tokens.masked_fill_(declined, self._mask_token_id)  # in place, since the verify graph may read them there
        if block.vocab_shard is not None:  # a rank has only part of the drafts' law, so all are verified as copies are
            block = msgspec.structs.replace(block, corrected_logits=None, greedy_draft=True, vocab_shard=None)
        elif not (block.greedy_draft or given["sampling_info"].facts.all_greedy):
            rows, launch = torch.arange(len(tokens), device=tokens.device), kernels.for_device(tokens.device)
            launch.make_certain(block.corrected_logits, tokens, kept_slots, rows)
        confidence = None if proposal.confidence is None else proposal.confidence.masked_fill(declined, 0)
        return msgspec.structs.replace(proposal, draft_block=block, confidence=confidence, verify_ids=None)


def _propose_lightly(propose: Callable[..., Any], side: WorkerSide, light_pass: DraftPass, **given: Any) -> Any:
    is_short = light_pass.slots < side.worker.gamma
    with side.light.in_place(light_pass, given["batch"].req_pool_indices):
        proposal = propose(**given | {"anchor_prepared": False} if is_short else given)
    if not is_short:
        return proposal
    block_ids = side.anchors[: given["bs"]]  # the verifier reads the anchors from rows of a whole block's length
    block_ids[:, 0] = proposal.draft_block_ids[:, 0]
    return msgspec.structs.replace(proposal, draft_block_ids=block_ids)


def _drafter_output(side: WorkerSide, proposal: Any) -> DrafterOutput:
    tokens = proposal.draft_block.draft_tokens
    if proposal.confidence_raw is not None:
        return DrafterOutput(tokens, proposal.confidence_raw.float(), are_logits=True)
    if proposal.confidence is not None:  # from SGLang's acceptance estimator
        return DrafterOutput(tokens, proposal.confidence.float(), are_logits=False)
    return DrafterOutput(
        tokens, side.zero_logits[:, : tokens.shape[1]], are_logits=True
    )  # the calibration learns each position's rate


def _undrafted(side: WorkerSide, given: dict[str, Any]) -> Any:
    """In place of the drafter's proposal. Its tokens are yet to be written, wherever the verify graph reads them."""
    requests = given["bs"]
    block_ids = side.anchors[:requests]
    block_ids[:, 0] = given["draft_input"].bonus_tokens.view(-1)
    block = DraftBlockResult(
        draft_tokens=None,
        corrected_logits=None,
        greedy_mask=given["sampling_info"].top_ks[:requests] <= 1,
        temperatures=side.unit_temperatures[:requests],
        greedy_draft=True,
    )
    return DraftProposal(draft_block_ids=block_ids, draft_block=block, folded=True)
