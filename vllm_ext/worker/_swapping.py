"""A worker's part in a swap of the drafter. The engine core calls it on every worker, between two steps."""

import logging
from pathlib import Path
from typing import Any

from dspark_plugin.drafter import Checkpoint
from dspark_plugin.drafter.model import SwappableWeights
from dspark_plugin.runtime import Hook
from dspark_plugin.support import InputError, first_sentence

logger = logging.getLogger("vllm.dspark_plugin")

RELIES_ON = (Hook("vllm.model_executor.models.qwen3_dspark:Qwen3DSparkForCausalLM.process_weights_after_loading"),)


def allow_swaps(worker: Any, folder: Path) -> None:
    """Earlier pipeline stages have no drafter."""
    if (speculator := worker.model_runner.speculator) is None:
        return

    def follow_change() -> None:
        speculator.model.process_weights_after_loading()
        if speculator.light and speculator.light.heads:
            speculator.light.heads.mark_stale()

    spec = worker.vllm_config.speculative_config
    launched = Checkpoint(spec.draft_model_config.model, spec.revision)
    worker.dspark_weights = SwappableWeights(speculator.model, launched, folder, follow_change)


def swap_weights(worker: Any, action: str, *given: object) -> str | None:
    """An error is returned, since one that a worker raised would stop the engine."""
    try:
        if weights := getattr(worker, "dspark_weights", None):
            getattr(weights, action)(*given)
    except Exception as error:
        if isinstance(error, InputError):
            return str(error)
        logger.exception("DSpark could not swap its drafter.")
        return f"a worker failed ({first_sentence(error)}). See the server's log"
    return None
