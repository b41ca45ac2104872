"""Each request's chain for a planned step: the drafter's tokens or a copy, at the step's length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.speculative import eagle_utils
from torch import Tensor

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import DrafterOutput
from sglang_ext.worker import WorkerSide


class StepwiseSide(WorkerSide):
    may_exclude_requests = False

    def __init__(self, worker: Any, args: Any, *, rows: int, copy_size: int) -> None:
        super().__init__(worker, args, rows=rows, copy_size=copy_size)
        device = self.tokens.device
        # As SGLang makes them for its own length. A chain of one draft has no parents.
        self.links = {
            slots: (
                torch.arange(-1, slots - 1, device=device)[: slots * (slots > 1)].repeat(rows, 1),
                torch.arange(slots, device=device).repeat(rows, 1),
            )
            for slots in (worker.gamma, *(tokens - 1 for tokens in self.widths))
        }
        """By slots: each draft's parent, and its index."""

    def attach(self) -> None:
        self.worker.dspark = self.worker.draft_worker.dspark = self

    def chains(self, batch: Any, drafts: Tensor | None, slots: int) -> Tensor:
        """[requests, slots], from the drafter's tokens if it ran. A slot that no source fills holds token 0."""
        assert self.step is not None
        plan, requests = self.step.planned.plan, len(batch.reqs)
        tokens, chances = (each[: requests * slots].view(requests, slots) for each in (self.tokens, self.chances))
        if not (plan.draft or plan.lookups):
            return tokens.zero_()
        # These drafters give no confidences, so the calibration learns each position's rate.
        drafter = None if drafts is None else DrafterOutput(drafts, self.zero_logits[:, : drafts.shape[1]], True)
        self.make_blocks(batch, drafter, tokens, chances, ranks_by_chances=False)
        return tokens

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        yield

    @contextmanager
    def recording(self, drafts: list[list[int]] | None, record: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
        chains, accept = self.chains, eagle_utils._tree_accept

        def given_chains(*given: Any) -> Tensor:
            tokens = chains(*given)
            return tokens if drafts is None else tokens.copy_(tokens.new_tensor(drafts)[:, : tokens.shape[1]])

        def recorded_accept(**given: Any) -> Any:
            record(given["candidates"], given["next_token_logits"])
            return accept(**given)

        with swapped(self, "chains", given_chains), swapped(eagle_utils, "_tree_accept", recorded_accept):
            yield
