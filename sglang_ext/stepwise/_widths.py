"""Steps of other lengths, and draft passes of fewer slots. Each has attention back ends and graphs of its own."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import eagle_worker_v2 as stock

from dspark_plugin.runtime import Hook, swapped
from dspark_plugin.scheduler import DraftPass
from sglang_ext._paths import EAGLE
from sglang_ext.worker import Swaps, Width, Widths, all_swapped, build_width

_FOR_DRAFTING = (
    "speculative_num_steps",
    "draft_attn_backend",
    "cuda_graph_runner",
    "_topk1_parents_prealloc",
    "_topk1_score_indices_prealloc",
)
_FOR_UPKEEP = "speculative_num_draft_tokens", "draft_extend_attn_backend", "cuda_graph_runner_for_draft_extend"
RELIES_ON = (
    Hook(f"{EAGLE}:EagleDraftWorker", " ".join([*_FOR_DRAFTING, *_FOR_UPKEEP, "parallel_layout draft_runner"])),
    Hook(f"{EAGLE}:EagleDraftWorker.init_attention_backend"),
    Hook(f"{EAGLE}:EagleDraftWorker._capture_cuda_graphs"),
    Hook(f"{EAGLE}:EAGLEWorkerV2._override_worker_state", "speculative_num_steps speculative_num_draft_tokens"),
    Hook(f"{EAGLE}:draft_tp_context", "layout"),
    Hook(f"{EAGLE}:draft_model_scope"),
)


class ShortPasses(dict[DraftPass, Swaps]):
    """With the drafter's attributes in each."""

    heads = None
    """There is no shortlist."""


class StepwiseWidths(Widths):
    def __init__(self, worker: Any, wanted: list[int]) -> None:
        self.short_passes = ShortPasses()
        super().__init__(worker, wanted)

    def _build(self, tokens: int) -> Width:
        worker, drafter, slots = self._worker, self._worker.draft_worker, tokens - 1
        with worker._override_worker_state(slots, tokens):
            # Only a copy fills the slots past the block, so a wide step needs no passes for them.
            drafts_at_most = swapped(drafter, "speculative_num_steps", 1) if slots > worker.gamma else nullcontext()
            with stock.draft_tp_context(drafter.parallel_layout), stock.draft_model_scope(), drafts_at_most:
                drafter.init_attention_backend()
                drafter._capture_cuda_graphs()
            runner = drafter.draft_runner
            drafting = (*_as_it_is(drafter, _FOR_DRAFTING), *_as_it_is(runner, ["draft_attn_backend"]))
            swaps = (
                *_as_it_is(worker, ["speculative_num_steps", "speculative_num_draft_tokens"]),
                *_as_it_is(drafter, _FOR_UPKEEP),
                *_as_it_is(runner, ["attn_backend"]),
            )
            width = build_width(worker, tokens, swaps)
        if 0 < slots < worker.gamma:
            self.short_passes[DraftPass(slots, shortlisted=False)] = drafting
        return width


def _as_it_is(owner: object, names: Any) -> Swaps:
    return tuple((owner, name, getattr(owner, name)) for name in names)


@contextmanager
def stated(slots: int, swaps: Swaps = ()) -> Iterator[None]:
    """Some attention back ends read the length from SGLang's settings."""
    with get_spec().override(speculative_num_steps=slots, speculative_num_draft_tokens=slots + 1), all_swapped(swaps):
        yield
