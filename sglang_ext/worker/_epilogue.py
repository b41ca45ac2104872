"""The tail of a ragged verify graph, which accepts greedy drafts without moving any logits.

SGLang's own spreads the packed logits out to a whole block for every request that the graph could hold, and reads them
again for their argmax. This one takes the argmax of the packed rows, and spreads out only those tokens.
"""

from typing import Any

import torch
from sglang.kernels.ops.speculative.dspark import dspark_accept
from sglang.srt.speculative.dspark_components import dspark_verify
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from dspark_plugin.runtime import Hook, overrides
from sglang_ext._paths import DSPARK, EPILOGUE

RELIES_ON = (
    Hook(
        EPILOGUE,
        "max_bs stride gamma verify_lens_buf draft_tokens_buf strided_logits strided_hidden folds_commit _tp_sync "
        "simulated_num_correct_drafts _static_step_state read_accept read_block_accept_lens",
    ),
    Hook(f"{EPILOGUE}._ensure_out", "buf compact"),
    Hook(f"{EPILOGUE}._commit_inject", "accept_lens verify_lens seq_lens req_pool_indices bs"),
    Hook(f"{DSPARK}.dspark_verify:scatter_compact_to_strided_into", "compact verify_lens out stride fill_value"),
    Hook(
        f"{DSPARK}.dspark_verify:build_block_accept",
        "correct_len bonus cap_trim_lens prefix_lens draft_tokens gamma verify_num_draft_tokens tp_sync sync_site",
    ),
    Hook(
        "sglang.kernels.ops.speculative.dspark.dspark_accept:accept_greedy",
        "candidates target_logits verify_num_draft_tokens cutoff_verify_lens target_predict",
    ),
    *overrides(
        EPILOGUE,
        begin_step="verify_lens armed",
        __call__="compact_logits compact_hidden input_ids seq_lens req_pool_indices bs",
    ),
)

_PADDING_LOGIT = -1e4
"""As in SGLang. A slot that is not verified then has all of its law on token 0."""


class Epilogue(dspark_verify.DsparkVerifyEpilogue):
    strided_logits: Tensor
    strided_hidden: Tensor
    _begun_with: tuple[Tensor | None, bool] | None = None

    def begin_step(self, verify_lens: Tensor | None, armed: bool) -> None:
        """A layout that is kept from step to step has the same tensor of lengths, which need not be copied again."""
        if verify_lens is None or len(verify_lens) > self.max_bs:  # a batch past the largest graph does not fit
            verify_lens, armed = None, False
        last, self._begun_with = self._begun_with, (verify_lens, armed)
        if last is None or last[0] is not verify_lens or last[1] != armed or self._static_step_state is not None:
            super().begin_step(verify_lens, armed)

    def __call__(self, **given: Any) -> None:
        if self.simulated_num_correct_drafts is not None:  # the simulation draws from the logits of any slot
            return super().__call__(**given)
        logits, hidden, requests = given["compact_logits"], given["compact_hidden"], given["bs"]
        self.strided_logits = self._ensure_out(self.strided_logits, logits)
        self.strided_hidden = self._ensure_out(self.strided_hidden, hidden)
        lengths = self.verify_lens_buf[:requests]
        self._spread(hidden, self.strided_hidden, requests, fill_value=0.0)
        candidates, predictions = (
            self._spread(tokens.view(-1, 1), tokens.new_empty(requests * self.stride, 1), requests, fill_value=0)
            for tokens in (given["input_ids"], dspark_accept.sampling_argmax(logits).to(torch.int64))
        )
        accepted, bonus, trimmed = dspark_accept.AcceptGreedy.execute(
            candidates=candidates.view(requests, self.stride),
            target_logits=logits,
            verify_num_draft_tokens=self.stride,
            cutoff_verify_lens=lengths,
            target_predict=predictions,
        )
        accept = dspark_verify.build_block_accept(
            correct_len=accepted,
            bonus=bonus,
            cap_trim_lens=trimmed,
            prefix_lens=given["seq_lens"][:requests],
            draft_tokens=self.draft_tokens_buf[: requests * self.gamma].view(requests, self.gamma),
            gamma=self.gamma,
            verify_num_draft_tokens=self.stride,
            tp_sync=self._tp_sync,
            sync_site=SpecTpSyncSite.DSPARK_ACCEPT_GRAPH,
            out=self.read_accept(requests),
            block_accept_lens_out=self.read_block_accept_lens(requests),
        )
        if self.folds_commit:
            self._commit_inject(accept.accept_lens, lengths, given["seq_lens"], given["req_pool_indices"], requests)
        return None

    def spread_logits(self, packed: Tensor, requests: int) -> Tensor:
        """[requests * stride, vocabulary]. It runs after the graph, and only for the requests that the batch has."""
        return self._spread(packed, self.strided_logits, requests, fill_value=_PADDING_LOGIT, point_mass_fill=True)

    def _spread(self, packed: Tensor, out: Tensor, requests: int, **fill: Any) -> Tensor:
        lengths, rows = self.verify_lens_buf[:requests], out[: requests * self.stride]
        return dspark_verify.scatter_compact_to_strided_into(
            compact=packed, verify_lens=lengths, out=rows, stride=self.stride, **fill
        )
