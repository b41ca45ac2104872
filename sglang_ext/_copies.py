"""Copies in SGLang: each request's text on the device, and a proposal with the chosen blocks in it."""

from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from dspark_plugin.runtime.device import Texts
from sglang_ext._laws import make_certain, with_slots


class History:
    """A row for each of SGLang's request slots. The host writes it once, and the device adds what it verifies."""

    def __init__(self, slots: int, context_length: int, copy_size: int, device: torch.device) -> None:
        # With overlap a request runs on past its end, and the host's length of it is a round behind.
        self._lag = 2 * (copy_size + 1)
        self._tokens = torch.zeros(slots, context_length + 2 * self._lag, dtype=torch.int32, device=device)
        self._owners: dict[int, tuple[object, int]] = {}

    def admit(self, requests: list[Any]) -> None:
        """A row is wiped when it changes hands, so whatever is not yet written in it is no one's text."""
        for request in requests:
            mark = vars(request).setdefault("dspark_mark", object())  # a user may give two requests one id
            if self._owners.get(slot := request.kv.req_pool_idx) != (owner := (mark, request.retraction_count)):
                self._owners[slot], row = owner, self._tokens[slot].zero_()
                text = [*request.origin_input_ids, *request.output_ids][: len(row)]
                row[: len(text)] = async_h2d(text, dtype=torch.int64, device=row.device)

    def write(self, batch: Any, positions: Tensor, tokens: Tensor) -> None:
        """[requests, slots] of each. Drafts that are then rejected lie past the text's end, and are written over."""
        self._tokens[batch.req_pool_indices[:, None], positions] = tokens.to(torch.int32)

    def texts(self, batch: Any) -> Texts:
        bounds = np.array([request.seqlen for request in batch.reqs]) + self._lag
        return Texts(history=self._tokens, rows=batch.req_pool_indices, lengths=batch.seq_lens + 1, bounds=bounds)


def with_blocks(proposal: Any, tokens: Tensor, copied: Tensor, epilogue: Any, *, samples: bool) -> Any:
    """`epilogue` is that of the step's graph, if it has one."""
    block, tokens = proposal.draft_block, tokens.contiguous()
    logits = block.corrected_logits if samples and not block.greedy_draft else None
    if logits is not None:  # a copied token is a draw from a law that is all on it
        logits, drafted = with_slots(logits, tokens.shape[1]), block.draft_tokens.shape[1]
        make_certain(logits[:, :drafted], tokens[:, :drafted], copied[:, None])
        if drafted < tokens.shape[1]:
            logits[:, drafted:].fill_(-torch.inf).scatter_(2, tokens[:, drafted:, None], 0)
    if folded := proposal.folded and epilogue is not None and len(tokens) <= epilogue.max_bs:
        epilogue.draft_tokens_buf[: tokens.numel()] = tokens.flatten()  # where the verify graph reads them
    return msgspec.structs.replace(
        proposal,
        draft_block=msgspec.structs.replace(block, draft_tokens=tokens, corrected_logits=logits),
        confidence=None,
        verify_ids=None,
        folded=folded,
    )
