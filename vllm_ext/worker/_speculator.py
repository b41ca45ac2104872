"""vLLM's speculators that draft a block in one pass. DSpark's can also leave requests out, and put its upkeep off."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu import spec_decode
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from dspark_plugin.runtime import Hook, hook, overrides, swapped
from dspark_plugin.runtime.device import Backlog, DrafterOutput
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.scheduler import DraftPass
from vllm_ext._names import BATCH, GPU, SPECULATOR
from vllm_ext.launch import EXACT_REJECTION, launch_of
from vllm_ext.worker._light import LightPasses, may_have_light_passes
from vllm_ext.worker._matching import SharedNoise
from vllm_ext.worker._planned import CopiesAlone, PlannedModel, PlannedStepwise
from vllm_ext.worker._step import WorkerSide

_WIDE_CONTEXT_ROWS = 128
"""The drafter's graph stores so many rows of a wide step. For so few, a GPU only waits for the weights."""

RELIES_ON = (
    *overrides(
        SPECULATOR,
        load_model="target_model",
        init_cudagraph_manager="cudagraph_mode",
        capture="",
        prepare_propose="input_batch num_sampled num_rejected sampler",
        _num_graph_context_tokens="num_reqs",
        _prepare_eplb_forward="num_unpadded_tokens",
        _sample_logits="logits idx_map sample_pos step",
        _sample_sequential="num_reqs head_hidden",
        _sample_sequential_sharded="num_reqs head_hidden",
        _store_hidden_states="num_tokens last_hidden_states aux_hidden_states",
        _precompute_context_kv="start end",
    ),
    Hook(f"{GPU}.spec_decode:resolve_obj_by_qualname", "qualname"),
    Hook(SPECULATOR, "context_positions _context_slot_mappings block_tables draft_logits draft_watermarker"),
    Hook(SPECULATOR, "model seeds sample_indices sample_pos sample_idx_mapping max_num_tokens"),
    Hook(BATCH, "positions query_start_loc num_scheduled_tokens num_tokens seq_lens_cpu_upper_bound"),
    Hook(f"{GPU}.block_table:BlockTables", "input_block_tables"),
)


@hook(f"{GPU}.model_runner:init_speculator", "vllm_config")
def create_speculator(original: Callable[..., Any], vllm_config: Any, *rest: Any, **kwargs: Any) -> Any:
    if not (launch := launch_of(vllm_config)):
        return original(vllm_config, *rest, **kwargs)
    resolve = spec_decode.resolve_obj_by_qualname

    def resolve_to_planned(name: str) -> type:
        """Some models have a subclass of their own."""
        stock = resolve(name)
        if stock is DSparkSpeculator:
            return PlannedSpeculator
        return type(stock.__name__, (_PLANNED[vllm_config.speculative_config.method], stock), {})

    with (
        swapped(spec_decode, "resolve_obj_by_qualname", resolve_to_planned),
        swapped(vllm_config.speculative_config, "num_speculative_tokens", launch.block_size),
    ):
        return original(vllm_config, *rest, **kwargs)


class PlannedBlocks(PlannedModel):
    """DFlash and its kin."""

    @property
    def own_graphs(self) -> Any:
        return self.query_cudagraph_manager

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        """vLLM stores any further rows outside the graph, in a dozen launches."""
        wide_rows = min(num_reqs * (self.launch.copy_size + 1), _WIDE_CONTEXT_ROWS, self.max_num_tokens)
        return max(super()._num_graph_context_tokens(num_reqs), wide_rows)


class PlannedSpeculator(PlannedBlocks, DSparkSpeculator):
    shared_noise: SharedNoise | None
    light: LightPasses | None

    @property
    def light_passes(self) -> Sequence[DraftPass]:
        return self.light.passes if self.light else ()

    def load_model(self, target_model: Any) -> None:
        super().load_model(target_model)
        self.model.dspark_serves = True
        is_exact = self.speculative_config.rejection_sample_method in EXACT_REJECTION and self.draft_watermarker is None
        if self.draft_logits is not None and is_exact:
            self.shared_noise = SharedNoise(self.seeds, self.launch.block_size)
        if self.may_choose_passes and type(self) is PlannedSpeculator and may_have_light_passes(self):
            self.light = LightPasses(self)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        if self.light is not None:
            self.light.plan_graphs()

    def capture(self) -> None:
        super().capture()
        if self.light is not None and self.launch.mode is not Mode.WHOLE:
            self.light.capture(super().capture)

    def draft(self, side: WorkerSide, *given: Any, **more: Any) -> DrafterOutput:
        plan = side.step.plan if side.step and more["num_speculative_tokens"] else None
        with self.light.in_place(plan.light_pass) if self.light and plan and plan.light_pass else nullcontext():
            if side.step and side.step.drops_upkeep:
                drafts = self.draft_tokens[: given[0].num_reqs]
            elif side.backlog is not None and side.backlog.takes_step:
                drafts = self._put_upkeep_off(side.backlog, *given, **more)
            elif plan and plan.resting:
                drafts = self._propose_without(plan.resting, *given, **more)
            else:
                drafts = self.propose_as_stock(*given, **more)
            return DrafterOutput(drafts, self.draft_token_confidence_probs, are_logits=False)

    def _put_upkeep_off(self, backlog: Backlog, *given: Any, **more: Any) -> Tensor:
        """vLLM still works out where the rows belong."""
        with swapped(self, "_store_hidden_states", _nothing), swapped(self, "_precompute_context_kv", _nothing):
            drafts = self.propose_as_stock(*given, **more)
        backlog.add(given[4], self.context_positions, self._context_slot_mappings)
        return drafts

    def write_upkeep(self, states: Tensor, positions: Tensor, slots: Tensor) -> None:
        """For rows that were put off."""
        rows = len(positions)
        self.context_positions[:rows], self._context_slot_mappings[:, :rows] = positions, slots
        self._store_hidden_states(rows, None, [states])
        self._precompute_context_kv(0, rows)

    def _propose_without(self, resting: Collection[object], *given: Any, **more: Any) -> Tensor:
        """Every request's context is stored, and then the others draft, as a batch of their last accepted tokens."""
        batch, metadata, slots, hidden, taps, sampled, rejected, *rest = given
        rows_np = np.flatnonzero([request not in resting for request in batch.req_ids])
        drafts = self.propose_as_stock(*given, **more | {"num_speculative_tokens": 0})
        if not (count := len(rows_np)):
            return drafts
        rows = async_tensor_h2d(rows_np, device=drafts.device)
        last = batch.query_start_loc[rows + 1] - rejected[rows] - 1
        fewer = copy.copy(batch)
        fewer.num_reqs = fewer.num_tokens = count
        fewer.idx_mapping, fewer.positions = batch.idx_mapping[rows], batch.positions[last]
        fewer.num_scheduled_tokens = np.ones(count, np.int32)
        fewer.query_start_loc = torch.arange(count + 1, dtype=batch.query_start_loc.dtype, device=rows.device)
        fewer.seq_lens_cpu_upper_bound = batch.seq_lens_cpu_upper_bound[rows_np]
        for table in self.block_tables.input_block_tables:  # the next step gathers them afresh
            table[:count] = table[rows]
        states = hidden[last], [tap[last] for tap in taps]
        self.propose_as_stock(fewer, metadata, slots, *states, sampled[rows], rejected.new_zeros(count), *rest, **more)
        for buffer in (self.draft_tokens, self.draft_token_confidence_probs):
            buffer[rows] = buffer[:count].clone()
        return drafts

    def prepare_propose(self, input_batch: Any, num_sampled: Any, num_rejected: Any, sampler: Any) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        if self.shared_noise:
            self.shared_noise.follow(sampler.sampling_states, input_batch.idx_mapping_np)

    def _prepare_eplb_forward(self, num_unpadded_tokens: int) -> None:
        """vLLM calls this last of all before a draft pass, when that pass's inputs are in place."""
        super()._prepare_eplb_forward(num_unpadded_tokens)
        if self.shared_noise and self.shared_noise.is_in_use:
            self.sample_pos -= self.shared_noise.position_salts[self.sample_idx_mapping]

    def _sample_logits(self, logits: Tensor, idx_map: Tensor, sample_pos: Tensor, step: int, *rest: Any) -> Tensor:
        with swapped(self, "seeds", self.shared_noise.seeds_by_slot[step] if self.shared_noise else self.seeds):
            return super()._sample_logits(logits, idx_map, sample_pos, step, *rest)

    def _sample_sequential(self, num_reqs: int, head_hidden: Tensor) -> None:
        light = self.light
        sample = light.sample_from_shortlist if light and light.is_shortlisting else super()._sample_sequential
        self._sample_from_finite(sample, num_reqs, head_hidden)

    def _sample_sequential_sharded(self, num_reqs: int, head_hidden: Tensor) -> None:
        self._sample_from_finite(super()._sample_sequential_sharded, num_reqs, head_hidden)

    def _sample_from_finite(self, sample: Callable[[int, Tensor], None], num_reqs: int, head_hidden: Tensor) -> None:
        """vLLM's verifier answers a draft law of NaN with token 0. Any proper law keeps the output exact."""
        if self.draft_logits is None:
            return sample(num_reqs, head_hidden)
        sample(num_reqs, head_hidden.nan_to_num(0.0, 0.0, 0.0))
        confidences = self.draft_token_confidence_probs[:num_reqs]
        sums = head_hidden.sum(dim=-1, dtype=torch.float32)[self.sample_indices[: confidences.numel()]]
        confidences.add_(sums.view_as(confidences), alpha=0)  # zero times a sum that is not finite tells the watchdog
        return None


_PLANNED = {"dspark": PlannedSpeculator, "dflash": PlannedBlocks, "ngram": CopiesAlone}
_PLANNED |= dict.fromkeys(("mtp", "eagle", "eagle3"), PlannedStepwise)


def _nothing(*_: Any) -> None:
    return
