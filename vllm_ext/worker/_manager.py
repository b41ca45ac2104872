"""vLLM's adaptive verification, with the budget taken from the plan.

Ranking slots and laying out the ragged batch stay vLLM's, on the device.
"""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from dspark_plugin.runtime import Hook, overrides
from vllm_ext._names import GPU

_MODULE = f"{GPU}.spec_decode.adaptive_verification"
_MANAGER = f"{_MODULE}:AdaptiveVerificationManager"
RELIES_ON = (
    *overrides(  # what follows a bar is vLLM 0.35's
        _MANAGER,
        get_num_tokens="scheduled_tokens scheduled_drafts slots | num_tokens_per_req draft_tokens",
        compact_batch="num_draft_tokens_per_req num_scheduled_tokens cu_num_logits_np",
        reallocate_drafts="idx_mapping | req_ids idx_mapping",
        add_request="req_idx",
        record_confidences="confidence_probs input_batch",
        batches_to_profile="capture_sizes",
        set_initial_cost_curves="samples",
    ),
    Hook(_MANAGER, "_batch_budget _confidence_probs _draft_survival _max_total_logits num_bonus_tokens"),
    Hook(_MANAGER, "_cu_num_logits query_start_loc"),
    Hook(f"{_MODULE}:assign_draft_token_budget", "confidence_probs idx_mapping capacities draft_budget survival"),
)


class BudgetManager(adaptive_verification.AdaptiveVerificationManager):
    budget: int | None = None
    """For the step being prepared. None verifies every draft."""
    _batch_budget: Any

    @property
    def confidences(self) -> torch.Tensor:
        """[max_requests, block_size] on the device: what slots are ranked by."""
        return self._confidence_probs

    @property
    def max_logits(self) -> int:
        """The most anchors and drafts that vLLM can verify in one ragged step."""
        return self._max_total_logits

    def get_num_tokens(self, scheduled_tokens: Any, scheduled_drafts: Any, slots: Any = None) -> int:
        """Each request's counts come as arrays in batch order, or from vLLM 0.35 by its id."""
        if isinstance(scheduled_tokens, dict):
            drafts = {request: len(scheduled_drafts.get(request, ())) for request in scheduled_tokens}
            others = {request: tokens - drafts[request] for request, tokens in scheduled_tokens.items()}
            offered, rest = sum(drafts.values()), sum(others.values())
        else:
            drafts, others = scheduled_drafts, scheduled_tokens - scheduled_drafts
            offered, rest = int(scheduled_drafts.sum()), int((scheduled_tokens - scheduled_drafts).sum())
        most = min(offered, max(0, self.max_logits - len(drafts) * self.num_bonus_tokens))
        budget = most if self.budget is None else min(self.budget, most)
        self._batch_budget = (drafts, others, budget)
        return rest + budget

    def compact_batch(self, drafts: Any, tokens: Any, logit_starts: Any) -> tuple[Any, Any]:
        tokens, logit_starts = super().compact_batch(drafts, tokens, logit_starts)
        self._known_starts = logit_starts if self._batch_budget[-1] in (0, drafts.sum()) else None
        return tokens, logit_starts

    def reallocate_drafts(self, *given: Any) -> tuple[torch.Tensor, torch.Tensor, int, Any]:
        """With all drafts verified or none, the host's layout is exact. vLLM would redo it in seven launches."""
        if (starts := self._known_starts) is None:
            return super().reallocate_drafts(*given)
        (*_, budget), self._batch_budget = self._batch_budget, None
        return async_tensor_h2d(starts, out=self._cu_num_logits[: len(starts)]), self.query_start_loc, budget, None

    def keep_best(self, lengths: torch.Tensor, idx_mapping: torch.Tensor, budget: int) -> torch.Tensor:
        """Cut [requests] `lengths` in place to the `budget` best slots, which must be fewer than all."""
        adaptive_verification.assign_draft_token_budget(
            self.confidences, idx_mapping, lengths, budget, self._draft_survival
        )
        # Ranks can differ in a confidence's last bit. vLLM does the same wherever it cuts blocks itself.
        return get_tp_group().broadcast(lengths, src=0)

    def add_request(self, req_idx: int) -> None:
        # Before its first draft a request can hold only padding, which deserves no budget.
        self.confidences[req_idx].zero_()

    # The stock manager copies confidences to the host, waits for them, and profiles its own costs.
    # The plugin's device step and controller do without the wait, and time their own steps.

    def record_confidences(self, confidence_probs: torch.Tensor, input_batch: Any) -> None:
        return

    def batches_to_profile(self, capture_sizes: list[int]) -> Iterator[dict[str, int]]:
        return iter(())

    def set_initial_cost_curves(self, samples: list[Any]) -> None:
        return
