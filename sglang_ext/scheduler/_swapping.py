"""The drafter's weights on the ranks that share a step. Each has its own scheduler, so each makes the same calls."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dspark_plugin.drafter import Checkpoint
from dspark_plugin.drafter.model import SwappableWeights
from dspark_plugin.runtime.device import RankFailure, together
from dspark_plugin.support import InputError
from sglang_ext.models import follow_new_weights


class RanksWeights:
    def __init__(self, worker: Any, folder: Path) -> None:
        drafter, self._group = worker.draft_model, worker._tp_sync._tp_group.cpu_group

        def follow_change() -> None:
            follow_new_weights(drafter)
            if heads := worker.dspark_light_passes.heads:
                heads.mark_stale()

        self._own = SwappableWeights(
            drafter, Checkpoint(*drafter.config.dspark_plugin_checkpoint), folder, follow_change
        )

    def stage(self, name: object) -> None:
        self._on_all_ranks(lambda: self._own.stage(name))

    def apply(self) -> None:
        self._on_all_ranks(self._own.apply)

    def go_back(self) -> None:
        self._own.go_back()

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        try:
            together(work, self._group)
        except RankFailure as failure:
            raise InputError(str(failure.__cause__ or failure)) from failure


def why_no_swaps(worker: Any, args: Any) -> str | None:
    if args.enable_memory_saver:
        return "its weights may be released"
    is_quantised = worker.draft_model is not None and worker.draft_model_runner.model_config.quantization
    return "that drafter is quantised" if is_quantised else None
