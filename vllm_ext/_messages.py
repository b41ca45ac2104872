"""What the plugin adds to the messages that vLLM already sends on each step.

The plan goes out as `SchedulerOutput.dspark_planned`. The replies have slots, so they are subclassed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreReadyResponse
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

from dspark_plugin.scheduler import Plan
from dspark_plugin.scheduler.cost import StepSample

Extended = TypeVar("Extended")


@dataclass
class OutputWithRounds(ModelRunnerOutput):
    dspark_rounds: NDArray[np.float32] | None = None
    """For each request: the drafter's raw confidences, the copier's notes, and the verify length or cap."""
    dspark_timed: Sequence[StepSample] = ()
    dspark_failed: bool = False
    dspark_replayed: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class PlannedStep:
    plan: Plan | None
    """None verifies every draft."""
    sample: StepSample
    follows_on: bool
    """If not, the engine may have idled since its last step."""
    calibration: NDArray[np.floating]
    kinds: dict[str, int]
    """Of the requests that are not greedy."""
    shifts: dict[Hashable, list[float]]
    """For the drafter, and for a copy."""
    copy_calibration: NDArray[np.floating] | None
    reports: bool
    """Some request holds a block, or notes on a copy."""


@dataclass
class StatsWithReport(SchedulerStats):
    dspark_report: dict[str, float] | None = None
    """A reader that does not know this field skips it."""


@dataclass
class ReadyWithInfo(EngineCoreReadyResponse):
    dspark_info: dict[str, str] | None = None


def extend(message: Any, cls: type[Extended], **more: Any) -> Extended:
    return cls(**{name: getattr(message, name) for name in message.__dataclass_fields__}, **more)
