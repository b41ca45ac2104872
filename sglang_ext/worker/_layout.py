"""Laying out a planned step: it verifies what was planned, in a graph or past the largest, and the host never waits.

SGLang's own planner still ranks the slots and picks the graph. It only no longer chooses the budget.
"""

import dataclasses
from typing import Any

import msgspec
from sglang.srt.speculative.dspark_components.dspark_planner import DSparkVerifyPlanner, ragged_capture_max_slots
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from dspark_plugin.runtime import Hook, overrides
from dspark_plugin.runtime.planning import StepLimits
from dspark_plugin.scheduler.cost import Timing
from sglang_ext._paths import DSPARK, PLANNER
from sglang_ext.worker._side import WorkerSide

_LAYOUT = "sglang.srt.speculative.ragged_verify:RaggedVerifyLayout"
RELIES_ON = (
    Hook(
        PLANNER,
        "gamma is_compact_mode model_runner _dynamic_graph_tier _schedule_cfg _budget_planner "
        "schedules_verify_budget _align_verify_tokens_to_graph_tier",
    ),
    Hook(f"{DSPARK}.dspark_planner:DSparkScheduleConfig", "survival_eps"),
    Hook(f"{DSPARK}.dspark_planner:HostConfidenceBudgetPlanner", "forced_budget_frac"),
    Hook("sglang.srt.managers.overlap_utils:FutureMap", "needs_confidence_relay"),
    Hook(f"{PLANNER}._schedule_verify_lens", "req_pool_indices prefix_lens device confidence budget"),
    Hook(f"{PLANNER}._budget_aligned_to_graph_tier", "req_pool_indices budget global_num_reqs dp_tier_num_tokens"),
    Hook(_LAYOUT, "verify_lens_cpu total_verify_tokens"),
    Hook(f"{_LAYOUT}.from_verify_lens_device", "verify_lens graph_num_tokens"),
    *overrides(
        PLANNER,
        is_verify_all="",
        prepare_verify_budget="batch future_map",
        _budget_from_resolved="resolved req_pool_indices_cpu",
        resolve_verify_token_budget="draft_input confidence prefix_lens req_pool_indices",
        _plan_verifies_every_draft="num_reqs budget",
        schedule_layout="req_pool_indices prefix_lens device confidence budget",
    ),
    *overrides(_LAYOUT, padded_to_bucket="padded_bs cap"),
)


def step_limits(side: WorkerSide, lengths: list[int], *, edits_logits: bool) -> StepLimits:
    """Of a batch with these lengths on the host. With overlap, those are a round behind the device's.

    SGLang applies penalties, grammars and the like along a chain. So a batch that `edits_logits` takes no trees.
    """
    worker, widths = side.worker, side.widths
    context_length, graphs = worker.model_runner.model_config.context_len, widths.graphs
    # A wide step stays clear of the context's end, with its padding and the round that the host has not yet seen.
    wide = widths.get(side.copy_size + 1) if side.copy_size else None
    may_widen = (
        wide is not None
        and len(lengths) <= wide.max_requests
        and max(lengths) + 2 * wide.tokens + wide.most_padding <= context_length
    )
    # A batch that fills its graph's rows has its padding added to its last request, whose page table may end first.
    window = worker.gamma + max(worker.gamma, side.copy_size) + 2
    may_pad = len(lengths) != graphs.bucket_requests or lengths[-1] + widths.most_padding + window <= context_length
    has_room_for_trees = side.trees is not None and max(lengths) + 2 * side.trees.widest <= context_length
    return StepLimits(
        may_branch=has_room_for_trees and not edits_logits,
        max_lookup_slots=side.copy_size * may_widen,
        may_exclude_requests=side.may_exclude_requests,
        may_pad=may_pad,
        has_plain_graphs=1 in widths,
    )


class _KeptLayout(RaggedVerifyLayout, frozen=True):  # type: ignore[call-arg]
    """One that serves many steps. Attention pads a layout to its graph's rows before each replay, with a kernel."""

    padded: dict[tuple[int, int | None], Any] = msgspec.field(default_factory=dict)

    def padded_to_bucket(self, *, padded_bs: int, cap: int | None = None) -> Any:
        if (padded_bs, cap) not in self.padded:
            self.padded[padded_bs, cap] = RaggedVerifyLayout.padded_to_bucket(self, padded_bs=padded_bs, cap=cap)
        return self.padded[padded_bs, cap]


class VerifyPlanner(DSparkVerifyPlanner):
    dspark: WorkerSide | None = None

    def take_plans(self) -> None:
        # Where ranks take the largest one's graph, the others fill it with drafts and not with padding.
        self._align_verify_tokens_to_graph_tier |= self.is_compact_mode and not self._dynamic_graph_tier
        self._schedule_cfg.survival_eps = 0.0  # spend the whole budget, as the step was priced
        self._kept_layouts: dict[tuple[int, int, int], Any] = {}
        """By requests, slots and budget: those of whole blocks and of anchors alone, which no chance bears on."""

    def prepare_verify_budget(self, batch: Any, future_map: Any) -> None:
        """SGLang would send each step's confidences to the host and wait for them, and a planned budget needs none.

        It calls this before every step, and only where it has that relay. So the switch holds for the whole step.
        """
        future_map.needs_confidence_relay = not (self.dspark and self.dspark.step)
        super().prepare_verify_budget(batch, future_map)

    def _budget_from_resolved(self, **given: Any) -> int | None:
        """With overlap, SGLang asks for the budget ahead of the step too, so that ranks can agree on a graph."""
        step = self.dspark and self.dspark.step
        return step.planned.plan.budget if step else super()._budget_from_resolved(**given)

    def resolve_verify_token_budget(self, **given: Any) -> int | None:
        """SGLang offers the confidences of the very drafts that are being cut. A planned budget never reads them."""
        step = self.dspark and self.dspark.step
        return step.planned.plan.budget if step else super().resolve_verify_token_budget(**given)

    @property
    def is_verify_all(self) -> bool:
        return not (self.dspark and self.dspark.step) and super().is_verify_all

    def _plan_verifies_every_draft(self, *, num_reqs: int, budget: int | None) -> bool:
        """SGLang would verify every draft whenever that takes the same graph, which the controller has weighed."""
        if step := self.dspark and self.dspark.step:
            return budget == len(step.planned.ids) * self.gamma
        return super()._plan_verifies_every_draft(num_reqs=num_reqs, budget=budget)

    def schedule_layout(self, **given: Any) -> Any:
        if (side := self.dspark) is None or (step := side.step) is None:
            return super().schedule_layout(**given)
        if (step.width and not step.width.ragged) or not self.schedules_verify_budget:
            return None
        requests, budget = len(step.planned.ids), given["budget"]
        key = requests, self.gamma, budget
        layout = self._kept_layouts[key] if key in self._kept_layouts else self._new_layout(requests, given)
        # A wide step has few graphs, and data-parallel ranks all take the largest one's. Either may pad more than was
        # priced. With no layout, SGLang verifies whole blocks.
        if (sample := side.sample) and self.is_compact_mode and (step.width or not self._dynamic_graph_tier):
            tokens = requests * (self.gamma + 1) if layout is None else layout.graph_num_tokens
            if tokens > side.widths.graphs.padded(sample.tokens, requests):
                side.sample = dataclasses.replace(sample, timing=Timing.OTHER)
        return layout

    def _new_layout(self, requests: int, given: dict[str, Any]) -> Any:
        budget = given["budget"]
        is_whole = self.is_compact_mode and budget == requests * self.gamma
        has_graph = requests <= (ragged_capture_max_slots(model_runner=self.model_runner) or 0)
        # Data-parallel ranks must agree on a shape, so theirs is always SGLang's to choose.
        if is_whole or has_graph or not self._dynamic_graph_tier:
            layout = super().schedule_layout(**given)
        else:  # past its largest graph SGLang would verify whole blocks, and with no graphs read lengths on the host
            names: tuple[str, ...] = "req_pool_indices", "prefix_lens", "device", "confidence", "budget"
            lengths = self._schedule_verify_lens(**{name: given[name] for name in names})
            layout = RaggedVerifyLayout.from_verify_lens_device(verify_lens=lengths, graph_num_tokens=requests + budget)
        if layout is not None and layout.verify_lens_cpu is None:
            # SGLang leaves the total out of a layout that is made on the device, and FlashInfer sizes a buffer by it.
            names = "req_pool_indices", "budget", "global_num_reqs", "dp_tier_num_tokens"
            drafts = self._budget_aligned_to_graph_tier(**{name: given.get(name) for name in names})
            known = {"total_verify_tokens": requests + drafts, "verify_lens_cpu": None if drafts else [1] * requests}
            layout = msgspec.structs.replace(layout, **known)
        if (is_whole or not budget) and self._dynamic_graph_tier and layout is not None and layout.verify_lens_cpu:
            layout = self._kept_layouts[requests, self.gamma, budget] = _KeptLayout(**msgspec.structs.asdict(layout))
        return layout
