"""SGLang's EAGLE worker under a plan. It takes the planned length, and drafts as many slots as were planned."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from sglang.srt.layers.dp_attention import get_dp_tp_group
from sglang.srt.speculative import eagle_worker_v2 as stock
from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input
from sglang.srt.speculative.spec_tp_sync import SpecTpSync
from torch import Tensor

from dspark_plugin.runtime import Hook, hook, overrides, swapped
from dspark_plugin.support import InputError
from sglang_ext._paths import EAGLE, SCHEDULER
from sglang_ext.launch import launch_of
from sglang_ext.stepwise._side import StepwiseSide
from sglang_ext.stepwise._widths import StepwiseWidths, stated
from sglang_ext.worker import capture_kept_open

RELIES_ON = (
    *overrides(f"{EAGLE}:EAGLEWorkerV2", forward_batch_generation="batch", _build_trivial_verify_input="batch"),
    *overrides(
        f"{EAGLE}:EagleDraftWorker",
        draft="batch",
        _draft_extend_for_prefill="batch target_hidden_states next_token_ids",
        _draft_extend_for_decode="batch batch_result",
    ),
    Hook(
        f"{EAGLE}:build_eagle_verify_input",
        "batch draft_input parent_list top_scores_index draft_tokens draft_probs target_worker topk num_steps "
        "num_draft_tokens tree_mask_mode device",
    ),
    Hook(f"{EAGLE}:EagleDraftWorker", "tree_mask_mode target_worker"),
)


class PlannedDrafter(stock.EagleDraftWorker):
    dspark: StepwiseSide | None = None

    def draft(self, batch: Any, **more: Any) -> Any:
        if (side := self.dspark) is None or side.step is None:
            return super().draft(batch, **more)
        plan, draft_input, slots = side.step.planned.plan, batch.spec_info, self.speculative_num_draft_tokens - 1

        def verify_input(drafts: Tensor | None) -> Any:
            with stated(slots):
                tokens = side.chains(batch, drafts, slots)
                links = (each[: len(tokens)] for each in side.links[slots])
                sizes = {"topk": 1, "num_steps": slots, "num_draft_tokens": slots + 1}
                place = {name: getattr(self, name) for name in ("target_worker", "tree_mask_mode", "device")}
                return build_eagle_verify_input(batch, draft_input, *links, tokens, None, **sizes, **place)

        def with_drafts(
            batch: Any, draft_input: Any, parents: Any, order: Any, drafts: Tensor, *_: Any, **__: Any
        ) -> Any:
            return verify_input(drafts)

        with side.device.clock.own_work:
            if not plan.draft:
                return verify_input(None)
            short, passes = plan.light_pass, side.worker.dspark_light_passes
            with (
                stated(short.slots, passes[short]) if short else stated(side.worker.gamma),
                swapped(stock, "build_eagle_verify_input", with_drafts),
            ):
                return super().draft(batch, **more)

    def _draft_extend_for_prefill(self, *given: Any, **more: Any) -> Any:
        if self.dspark:
            self.dspark.begin_drafters_prefill()
        return super()._draft_extend_for_prefill(*given, **more)

    def _draft_extend_for_decode(self, *given: Any, **more: Any) -> None:
        """It keeps the drafter's cache, so it runs after a plain step too. There it is timed apart."""
        side = self.dspark
        with side.device.clock.upkeep() if side and side.sample and side.sample.is_plain else nullcontext():
            return super()._draft_extend_for_decode(*given, **more)


class StepwiseWorker(stock.EAGLEWorkerV2):
    """It also has those attributes of the DSpark worker by which the plugin knows one."""

    dspark: StepwiseSide | None = None
    dspark_side_class = StepwiseSide
    _acceptance_estimator = _block_pos_offsets = None
    _sharded_accept = False

    def __init__(self, *given: Any, **more: Any) -> None:
        super().__init__(*given, **more)
        self.draft_worker.__class__ = PlannedDrafter
        self.gamma, self.model_runner = self.speculative_num_steps, self.target_worker.model_runner
        self.draft_model_runner = self.draft_worker.draft_runner
        self.draft_model, self._tp_sync = self.draft_model_runner.model, SpecTpSync(get_dp_tp_group())

    def forward_batch_generation(self, batch: Any, *rest: Any, **more: Any) -> Any:
        forward = super().forward_batch_generation
        if (side := self.dspark) is None:
            return forward(batch, *rest, **more)
        with stated(side.step.width.tokens - 1) if side.step and side.step.width else nullcontext():
            return side.run(batch, lambda: forward(batch, *rest, **more))

    def _build_trivial_verify_input(self, batch: Any) -> Any:
        """That of a plain step, in which lookups may still be scored."""
        if (side := self.dspark) and side.step:
            plan = side.step.planned.plan
            with side.device.clock.own_work:
                if plan.draft or plan.lookups:  # with no slot to fill, the drafter's tokens are of no use
                    side.chains(batch, side.anchors[: len(batch.reqs)] if plan.draft else None, 0)
            if side.sample and side.sample.is_plain:
                side.device.clock.begin_plain_pass()
        return super()._build_trivial_verify_input(batch)


@hook("sglang.srt.speculative.spec_info:SpeculativeAlgorithm.create_worker", "server_args")
def choose_worker(original: Callable[..., Any], algorithm: Any, server_args: Any) -> Any:
    worker, launch = original(algorithm, server_args), launch_of(server_args)
    if not (launch and launch.is_stepwise):
        return worker
    if worker is not stock.EAGLEWorkerV2:
        raise InputError(f"This drafter runs in {worker.__name__}, which the plugin does not know. Remove its flags")
    return StepwiseWorker


@hook(f"{SCHEDULER}.init_all_cuda_graphs")
def capture_graphs(original: Callable[[Any], None], scheduler: Any) -> None:
    launch, worker = launch_of(scheduler.server_args), scheduler.draft_worker
    if not (launch and launch.is_stepwise):
        return original(scheduler)
    with capture_kept_open():
        original(scheduler)
        worker.model_runner.dspark = widths = StepwiseWidths(worker, launch.widths(worker.gamma))
    worker.dspark_light_passes = widths.short_passes
    return launch.require_widths(widths, worker.gamma)
