"""What the plugin adds to the messages that vLLM already sends between its processes.

A step's plan goes to the workers as `SchedulerOutput.dspark`. The replies have slots, so they are subclassed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreReadyResponse
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

from dspark_plugin.runtime.planning import Notes
from dspark_plugin.scheduler.cost import StepSample

Extended = TypeVar("Extended")


class WorkerReport(NamedTuple):
    replayed: bool = False
    notes: Notes | None = None
    verified_tokens: NDArray[np.int32] | None = None
    """For each request, anchor included. None unless the device cut or capped the blocks."""
    timed: Sequence[StepSample] = ()
    failed: bool = False


@dataclass
class OutputWithReport(ModelRunnerOutput):
    dspark: WorkerReport | None = None


@dataclass
class StatsWithReport(SchedulerStats):
    dspark_report: dict[str, float] | None = None
    """A reader that does not know this field skips it."""


@dataclass
class ReadyWithInfo(EngineCoreReadyResponse):
    dspark_info: dict[str, str] | None = None


def extend(message: Any, cls: type[Extended], **more: Any) -> Extended:
    return cls(**{name: getattr(message, name) for name in message.__dataclass_fields__}, **more)
