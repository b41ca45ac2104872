"""What the plugin adds to the messages that vLLM already sends on each step.

The plan goes out as `SchedulerOutput.dspark_plan`. The two replies have slots, so they are subclassed.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

Extended = TypeVar("Extended")


@dataclass
class OutputWithRounds(ModelRunnerOutput):
    dspark_rounds: NDArray[np.float32] | None = None
    """[requests, block_size + 1]: the verified block's raw confidences, then its verify length."""


@dataclass
class StatsWithCounters(SchedulerStats):
    dspark_counters: dict[str, int] | None = None
    """Increments. A reader that does not know this field skips it."""


def extend(message: Any, cls: type[Extended], **more: Any) -> Extended:
    return cls(**{field.name: getattr(message, field.name) for field in dataclasses.fields(message)}, **more)
