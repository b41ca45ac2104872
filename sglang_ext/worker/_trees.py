"""A step that verifies trees, inside SGLang's step for blocks.

The target's pass gets the mask, the positions and the links that SGLang's own tree verifier gives it. The accepted path
is then moved to the front of the window, so that all the rest of the step sees a chain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from sglang.srt.speculative.spec_utils import commit_mamba_states_after_verify
from torch import Tensor

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.device import Beam, DeviceStep, Paths, TreeStep
from dspark_plugin.runtime.planning import StepPlan
from dspark_plugin.scheduler import TreeSize
from sglang_ext._paths import WORKER
from sglang_ext.launch import tree_request_sizes
from sglang_ext.worker._seeds import NodeSampler
from sglang_ext.worker._widths import Widths

RELIES_ON = (
    Hook(
        "sglang.srt.speculative.spec_utils:commit_mamba_states_after_verify",
        "target_worker batch accept_lens accept_index draft_token_num",
    ),
    Hook("sglang.srt.speculative.dflash_info:DFlashVerifyInput", "positions topk custom_mask"),
    Hook("sglang.srt.mem_cache.memory_pool:MHATokenToKVPool.move_kv_cache", "tgt_loc src_loc"),
    Hook("sglang.srt.sampling.sampling_batch_info:SamplingFacts", "edits_logits"),
    Hook(WORKER, "_need_mamba_verify_commit target_worker"),
)


def tree_sizes(widths: Widths) -> tuple[TreeSize, ...]:
    """Without graphs, no batch is padded."""
    return tuple(
        TreeSize(nodes, width.request_sizes or tuple(range(1, tree_request_sizes(nodes, range(1, 1000))[-1] + 1)))
        for nodes, width in widths.trees.items()
    )


@dataclass(slots=True)
class _InFlight:
    """The trees of the step that is being launched."""

    batch: Any
    trees: Tensor
    chains: Tensor
    positions: Tensor | None = None
    hidden_and_logits: Any = None
    paths: Paths | None = None


class Trees:
    def __init__(self, worker: Any, blocks: DeviceStep, beam: Beam, steps_in_flight: int) -> None:
        runner, self.sizes = worker.model_runner, tree_sizes(worker.model_runner.dspark)
        self._worker, self._core = worker, TreeStep(blocks, beam, steps_in_flight)
        self.widest = 1 + self.sizes[-1].nodes
        rows = max(size.tokens(size.requests[-1]) for size in self.sizes)
        longest_row = runner.model_config.context_len + self.widest
        self._mask = torch.ones(rows * longest_row, dtype=torch.bool, device=worker.device)
        self._sampler = NodeSampler(runner)
        self._now: _InFlight | None = None

    def choose(self, planned: StepPlan, batch: Any, anchors: Tensor, drafts: Tensor, chains: Tensor) -> Tensor:
        """[2, requests, width]: each node's token, and its parent."""
        self._now = _InFlight(batch, self._core.choose(planned, batch.req_pool_indices, anchors, drafts), chains)
        return self._now.trees

    def verify(self, planned: StepPlan, verify_input: Any, forward: Callable[[], Any]) -> Any:
        """Around the target's pass."""
        now, size = self._now, planned.plan.tree
        assert now is not None
        assert size is not None
        layout, width = self._core.lay_out(now.trees, now.batch.seq_lens, self._mask), 1 + size.nodes
        # A back end may copy the mask, so it gets no more than a bound. With overlap, the host is a round behind.
        longest = max([request.seqlen for request in now.batch.reqs]) + self.widest
        verify_input.custom_mask = self._mask[: size.tokens(len(planned.ids)) * (longest + width)]
        verify_input.positions = now.positions = layout.positions.view(-1)
        verify_input.topk = 2
        verify_input.retrieve_next_token = layout.first_children
        verify_input.retrieve_next_sibling = layout.next_siblings
        result = forward()
        now.hidden_and_logits = result.logits_output
        return result

    def accept(self, logits: Tensor, sampling_info: Any, cached_lengths: Tensor) -> tuple[Any, NDArray[np.float32]]:
        """What SGLang would have of a chain that is the accepted path, and the notes that are on their way."""
        now, runner, greedy = self._now, self._worker.model_runner, sampling_info.facts.all_greedy
        assert now is not None
        assert now.positions is not None
        keeps_logits = now.batch.return_logprob or sampling_info.sampling_mask_batch_indices is not None
        if greedy:
            drawn = logits.argmax(-1)
        else:
            drawn = self._sampler.draw(
                logits.clone() if keeps_logits else logits, now.batch, sampling_info, now.positions
            )
        self._worker._tp_sync.sync(
            SpecTpSyncSite.DSPARK_ACCEPT_GREEDY if greedy else SpecTpSyncSite.DSPARK_ACCEPT_SAMPLE, drawn
        )
        cache_slots, output = now.batch.out_cache_loc, now.hidden_and_logits
        paths = now.paths = self._core.walk(now.trees, drawn, now.chains, cached_lengths, cache_slots)
        runner.token_to_kv_pool.move_kv_cache(cache_slots, paths.cache_slots.view(-1))
        output.hidden_states = output.hidden_states.index_select(0, paths.rows.view(-1))
        if keeps_logits:
            logits.copy_(logits.index_select(0, paths.rows.view(-1)))
        accepted = BlockAccept(
            num_correct_drafts=paths.accepted,
            cap_trim_lens=paths.zeros,
            accept_lens=paths.emitted,
            bonus_tokens=paths.last_tokens,
            tokens=paths.tokens,
            new_seq_lens=paths.new_lengths,
        )
        return accepted, self._core.send_notes(len(cached_lengths))

    @property
    def paths(self) -> Paths:
        """Of the last step that accepted."""
        assert self._now is not None
        assert self._now.paths is not None
        return self._now.paths


@hook(
    f"{WORKER}._commit_target_mamba_states_after_verify", "batch seq_lens_pre_verify seq_lens_post_verify accept_lens"
)
def commit_states(original: Callable[..., None], worker: Any, **given: Any) -> None:
    """A recurrent layer has kept a state for each node, and that of the path's last node stands."""
    side = vars(worker).get("dspark")
    if not (worker._need_mamba_verify_commit and side and side.step and side.step.planned.plan.tree):
        return original(worker, **given)
    rows = side.trees.paths.rows
    return commit_mamba_states_after_verify(
        worker.target_worker, given["batch"], given["accept_lens"], rows, rows.shape[1]
    )
