"""Any of vLLM's speculators under a plan: it drafts or not, with so many slots, and hands its blocks on.

Each class here goes in front of one of vLLM's own.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.autoregressive import cudagraph_utils as stepwise_graphs
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator, DraftModelSpeculator

from dspark_plugin.runtime import Hook, overrides, swapped
from dspark_plugin.runtime.device import DrafterOutput
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.scheduler import DraftPass
from vllm_ext._names import GPU
from vllm_ext.launch import VllmLaunch, steps_in_lockstep
from vllm_ext.worker._step import WorkerSide, widened

_SPECULATORS = f"{GPU}.spec_decode"
_MODEL = f"{_SPECULATORS}.speculator:DraftModelSpeculator"
RELIES_ON = (
    *overrides(
        f"{_SPECULATORS}.speculator:BaseSpeculator",
        propose="input_batch attn_metadata slot_mappings last_hidden_states aux_hidden_states num_sampled num_rejected "
        "last_sampled next_prefill_tokens temperature seeds",
    ),
    *overrides(_MODEL, load_model="target_model", init_cudagraph_manager="cudagraph_mode", capture=""),
    Hook(_MODEL, "enable_adaptive_verification use_acceptance_estimator draft_token_confidence_probs draft_tokens"),
    Hook(f"{_SPECULATORS}.draft_logits:DraftLogitsCache", "values"),
    Hook(
        f"{_SPECULATORS}.autoregressive.cudagraph_utils:build_dynamic_sd_schedule_lookup",
        "num_speculative_tokens_per_batch_size vllm_max_batch_size vllm_num_speculative_tokens",
    ),
    Hook(f"{_SPECULATORS}.ngram.speculator:NgramGPUSpeculator", "drafts vllm_config"),
    Hook(
        f"{_SPECULATORS}.eagle.speculator:EagleSpeculator",
        "prefill_cudagraph_manager decode_cudagraph_manager",
    ),
)


class Planned(BaseSpeculator):
    dspark: WorkerSide | None = None
    """Once the worker is ready, unless it verifies whole blocks."""
    shared_noise: Any = None
    light: Any = None
    drafts_stepwise = False

    @property
    def launch(self) -> VllmLaunch:
        return self.vllm_config.speculative_config.dspark_launch

    @property
    def light_passes(self) -> Sequence[DraftPass]:
        return ()

    @property
    def own_graphs(self) -> Any:
        """The manager of the draft pass's graphs, if it has any."""
        return None

    def propose(self, *given: Any, **more: Any) -> Tensor:
        if asked := more.get("num_speculative_tokens"):  # the scheduler also counts the slots that only a copy fills
            more["num_speculative_tokens"] = min(asked, self.launch.block_size)
        if (side := self.dspark) is None or more.get("dummy_run"):
            return widened(self.propose_as_stock(*given, **more), self.launch.copy_size)
        if side.step and not side.step.plan.draft:
            more["num_speculative_tokens"] = 0
        with side.clock.own_work:
            drafter = self.draft(side, *given, **more)
            return side.make_blocks(given[0], drafter if more["num_speculative_tokens"] else None, proposes=bool(asked))

    def draft(self, side: WorkerSide, *given: Any, **more: Any) -> DrafterOutput:
        """It takes the arguments of `propose`. With no speculative tokens it only keeps the drafter's cache."""
        return DrafterOutput(self.propose_as_stock(*given, **more), self.draft_token_confidence_probs, are_logits=False)

    def propose_as_stock(self, *given: Any, **more: Any) -> Tensor:
        return super().propose(*given, **more)


class CopiesAlone(Planned):
    """In front of vLLM's n-gram method, which serves if the launch falls back to whole blocks."""

    def __init__(self, vllm_config: Any, device: Any, req_states: Any) -> None:
        super().__init__(vllm_config, device, req_states)
        self.enable_adaptive_verification = vllm_config.speculative_config.enable_adaptive_verification
        self.draft_token_confidence_probs = self.drafts.float()
        self._no_drafts = DrafterOutput(self.drafts.clone(), self.draft_token_confidence_probs, are_logits=False)

    def draft(self, side: WorkerSide, *given: Any, **more: Any) -> DrafterOutput:
        """Only made-up steps ask for a draft pass. They get token 0, with no confidence."""
        return self._no_drafts._replace(tokens=self._no_drafts.tokens[: given[0].num_reqs])


class PlannedModel(Planned, DraftModelSpeculator):
    def load_model(self, target_model: Any) -> None:
        if self.launch.mode is Mode.UNIFORM:
            # vLLM computes confidences only for ragged batches, but one length is chosen from them too.
            self.enable_adaptive_verification = self.use_acceptance_estimator = True
        super().load_model(target_model)
        if self.draft_logits is not None:
            _pad_draft_logits(self.draft_logits, self.launch.copy_size)

    @property
    def may_choose_passes(self) -> bool:
        launch = self.launch
        is_free = launch.mode is not Mode.WHOLE and not steps_in_lockstep(self.speculative_config)
        return is_free and launch.settings.options.may_choose


class PlannedStepwise(PlannedModel):
    """MTP and EAGLE, which draft a token at a time. The first pass also keeps the cache, so it runs in every step."""

    drafts_stepwise = True

    @property
    def light_passes(self) -> Sequence[DraftPass]:
        block_size = self.launch.block_size
        if not self.may_choose_passes:
            return ()
        sizes = {1} if self.speculative_config.uses_dynamic_speculative_decoding() else {1, -(-block_size // 2)}
        return [DraftPass(slots, shortlisted=False) for slots in sorted(sizes - {block_size}, reverse=True)]

    @property
    def own_graphs(self) -> Any:
        return self.decode_cudagraph_manager

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The first pass reads the target's attention metadata, so its graphs must be as ragged as the target's."""
        self.enable_adaptive_verification = self.launch.mode is Mode.RAGGED
        super().init_cudagraph_manager(cudagraph_mode)

    def capture(self) -> None:
        """vLLM would capture a pass for each slot of a copy, and write past the drafter's buffers."""
        spec, block_size = self.speculative_config, self.launch.block_size
        with ExitStack() as stack:
            stack.enter_context(swapped(spec, "num_speculative_tokens", block_size))
            if (slots := [each.slots for each in self.light_passes]) and slots[0] > 1:
                # One graph may hold all the later passes. vLLM captures one for each length in a user's table of them.
                table = lambda *_, **__: [block_size, *slots]  # noqa: E731
                stack.enter_context(swapped(spec, "num_speculative_tokens_per_batch_size", [(1, 1, block_size)]))
                stack.enter_context(swapped(stepwise_graphs, "build_dynamic_sd_schedule_lookup", table))
            super().capture()

    def draft(self, side: WorkerSide, *given: Any, **more: Any) -> DrafterOutput:
        if side.step and (light_pass := side.step.plan.light_pass):
            more["num_speculative_tokens"] = min(more["num_speculative_tokens"], light_pass.slots)
        tokens, confidences, are_logits = super().draft(side, *given, **more)
        slots = more["num_speculative_tokens"]
        return DrafterOutput(tokens[:, :slots], confidences[:, :slots], are_logits)


def _pad_draft_logits(cache: Any, copy_size: int) -> None:
    """The kernels of rejection read a row for every slot, even one with no draft. Past the block it is the next's."""
    if (spare := copy_size - cache.values.shape[1]) > 0:
        (requests, slots, vocab), like = cache.values.shape, cache.values[0, 0, :1].clone()
        cache.values = None
        cache.values = like.repeat(requests * slots + spare, vocab)[: requests * slots].view(requests, slots, vocab)
