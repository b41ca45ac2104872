"""The target's pass of a step, its acceptance, and what is then handed to the drafter and to SGLang's recorders."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
import torch
from sglang.srt.runtime_context import get_schedule, get_spec
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.speculative.dspark_components import dspark_observability
from sglang.srt.speculative.dspark_components.dspark_kv_inject import TargetHiddenKvInjector
from sglang.srt.speculative.dspark_components.dspark_verify import TargetVerifyExecutor
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from dspark_plugin.runtime import Hook, overrides, swapped
from sglang_ext._paths import DSPARK, EXECUTOR, INJECTOR
from sglang_ext.worker._seeds import draw_plainly
from sglang_ext.worker._side import WorkerSide

_OBSERVERS = f"{DSPARK}.dspark_observability:DsparkStepObservers"
RELIES_ON = (
    Hook("sglang.srt.sampling.verify_accept:BlockAccept", "num_correct_drafts bonus_tokens cap_trim_lens"),
    Hook(f"{DSPARK}.dspark_planner:VerifyWindow", "positions_2d iteration_ids"),
    Hook("sglang.srt.sampling.verify_accept:BlockAccept", "new_seq_lens"),
    Hook(f"{DSPARK}.dspark_observability:compute_dflash_correct_drafts_and_bonus", "candidates target_predict"),
    *overrides(
        EXECUTOR,
        run_non_compact="batch draft_input verify_ids_2d verify_window",
        run_compact="batch layout draft_block_ids draft_tokens bs device verify_window inject_gate",
        _forward_prepared_verify="batch verify_input seq_lens_cpu_backup seq_lens_sum_backup",
        _run_ragged="batch layout ragged_window iteration_ids",
        accept_and_finalize="folded_accept bs verify_ids_2d target_logits draft_block sampling_info draft_input "
        "layout prefix_lens draft_tokens",
        commit_hidden="batch layout hidden_strided verify_window logits_output commit_lens bs run_compact",
    ),
    *overrides(INJECTOR, inject_prefill="placement target_hidden token_indices target_hidden_is_projected"),
    Hook(_OBSERVERS, "observe_verify_step _sts_collect_path"),
    Hook("sglang.srt.managers.schedule_batch:ScheduleBatch", "return_logprob"),
)


class Executor(TargetVerifyExecutor):
    dspark: WorkerSide | None = None
    always_spreads_logits = False
    """For a reader of each slot's logits that a batch does not announce."""
    _replayed_logits: Tensor | None = None
    """Packed, as the graph that was last replayed wrote them."""

    def run_non_compact(self, **given: Any) -> Any:
        with self._stated_width():
            return super().run_non_compact(**given)

    def run_compact(self, *, batch: Any, layout: Any, inject_gate: bool = False, **given: Any) -> Any:
        """`inject_gate` is set if the graph's own greedy acceptance stands, and then only logprobs read the logits."""
        with self._stated_width():
            result, hidden = super().run_compact(batch=batch, layout=layout, inject_gate=inject_gate, **given)
        if self.verify_epilogue is not None and result.can_run_cuda_graph:
            logits, is_read = self._replayed_logits, not inject_gate or batch.return_logprob
            if (is_read or self.always_spreads_logits) and not layout.is_full_block(self.verify_num_draft_tokens):
                logits = self.verify_epilogue.spread_logits(logits, given["bs"])
            result.logits_output.next_token_logits = logits
        return result, hidden

    def _forward_prepared_verify(self, *, verify_input: Any, **given: Any) -> Any:
        forward = functools.partial(super()._forward_prepared_verify, verify_input=verify_input, **given)
        if (side := self.dspark) and side.trees and side.step and side.step.planned.plan.tree:
            return side.trees.verify(side.step.planned, verify_input, forward)
        return forward()

    def _stated_width(self) -> AbstractContextManager[Any]:
        """Some attention back ends read the window from SGLang's settings."""
        width = self.dspark and self.dspark.step and self.dspark.step.width
        return get_spec().override(speculative_num_draft_tokens=width.tokens) if width else nullcontext()

    def _run_ragged(self, *, batch: Any, layout: Any, **given: Any) -> Any:
        """Whenever the host holds the requests' lengths, SGLang waits to add the layout's, even if nothing reads them.

        It holds them without overlap, and for a drafter on FlashInfer.
        """
        if layout.verify_lens_cpu is not None or self.model_runner.attn_backend.needs_cpu_seq_lens:
            result = super()._run_ragged(batch=batch, layout=layout, **given)
        else:
            with swapped(batch, "seq_lens_cpu", None), swapped(batch, "seq_lens_sum", None):
                result = super()._run_ragged(batch=batch, layout=layout, **given)
        self._replayed_logits = result.logits_output.next_token_logits if result.can_run_cuda_graph else None
        return result

    def accept_and_finalize(self, **given: Any) -> Any:
        drawn_from = given["target_logits"], given["sampling_info"], given["prefix_lens"]
        if (side := self.dspark) and side.trees and side.step and side.step.planned.plan.tree:
            accepted, side.step.tree_notes = side.trees.accept(*drawn_from)
            return accepted
        if self.verify_num_draft_tokens == 1:
            return self._accept_anchors(*drawn_from)
        accepted = super().accept_and_finalize(**given)
        if not given["folded_accept"] or get_schedule().launches_before_result:
            return accepted
        # Without overlap the batch keeps these lengths, and reads them after the next replay has overwritten its own.
        return msgspec.structs.replace(accepted, new_seq_lens=accepted.new_seq_lens.clone())

    def _accept_anchors(self, logits: Tensor, sampling_info: Any, prefix_lens: Tensor) -> Any:
        """A plain step has nothing to accept, and draws its tokens as plain decoding does."""
        greedy = sampling_info.facts.all_greedy
        tokens = draw_plainly(self.model_runner, logits, sampling_info, prefix_lens).to(torch.int64)
        self._tp_sync.sync(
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

    def commit_hidden(self, **given: Any) -> None:
        if self.dspark and self.dspark.drops_upkeep:
            return None
        backlog = self.dspark.backlog if self.dspark else None
        if backlog is None or not backlog.takes_step:
            return super().commit_hidden(**given)
        window = given["verify_window"]
        slots = self.kv_injector.ids_for(window.iteration_ids)
        return backlog.add([given["logits_output"].hidden_states], window.positions_2d.view(-1), slots)


class Injector(TargetHiddenKvInjector):
    dspark: WorkerSide | None = None

    def inject_prefill(self, placement: Any, **given: Any) -> None:
        if (side := self.dspark) and side.drops_upkeep:
            return
        if side:
            side.begin_drafters_prefill()
        super().inject_prefill(placement, **given)


class Observers(dspark_observability.DsparkStepObservers):
    dspark: WorkerSide | None = None

    def observe_verify_step(self, **given: Any) -> None:
        step = self.dspark and self.dspark.step
        if step and (step.width or step.planned.plan.lookup_slots):  # SGLang's observers know only its own blocks
            return None
        if not self._sts_collect_path:
            return super().observe_verify_step(**given)
        # SGLang's STS recorder labels by the target's best token. Give it what was really accepted.
        labels = given["num_correct_drafts"] + given["cap_trim_lens"], None
        with swapped(dspark_observability, "compute_dflash_correct_drafts_and_bonus", lambda **_: labels):
            return super().observe_verify_step(**given)
