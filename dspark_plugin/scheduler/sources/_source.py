"""One draft source as the controller knows it: its calibration, its yields and its cost."""

import abc
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._forecast import Floats
from dspark_plugin.scheduler.confidence import Calibration, LiveCalibration, Trace
from dspark_plugin.scheduler.cost import CostModel, Load
from dspark_plugin.scheduler.sources._runs import Run, Runs
from dspark_plugin.scheduler.sources._yields import Yields


class DraftSource(abc.ABC):
    def __init__(self, calibration: Calibration, yields: Yields) -> None:
        self.calibration = LiveCalibration(calibration)
        self.yields = yields
        """What it adds to the blocks of the sources that come before it."""

    @abc.abstractmethod
    def seconds(self, cost: CostModel, load: Load) -> float:
        """What it adds to a step in which it runs for every request."""

    def judge(
        self, ids: Sequence[Hashable], contexts: Sequence[int], rounds: Trace, *, calibrates: bool, steps: int
    ) -> Floats:
        """The confidences of these rounds, once their labels have moved each request's shift."""
        confidences = self.calibration.confidences(rounds.logits, rounds.kinds)
        if calibrates:
            self.calibration.learn(rounds, confidences, steps)
        return self.yields.shifted(ids, contexts, confidences, rounds if calibrates else None)


class DrafterSource(DraftSource):
    """The engine's own drafter. Until a block has been seen, all of its slots are expected to be accepted."""

    def __init__(self, calibration: Calibration, max_draft_length: int) -> None:
        self._whole_block = (np.arange(max_draft_length) < len(calibration.scale)).astype(float)
        super().__init__(calibration, Yields(self._whole_block))

    def forget_yields(self) -> None:
        self.yields = Yields(self._whole_block)

    def seconds(self, cost: CostModel, load: Load) -> float:
        return float(
            cost.draft_seconds(requests=load.requests, context_tokens=load.context_tokens, sampled=load.sampled)
        )


class LookupSource(DraftSource):
    """A source with no model, such as the copy. Until a proposal has been seen, none is expected to be accepted."""

    def __init__(self, name: str, calibration: Calibration, block_size: int) -> None:
        super().__init__(calibration, Yields(np.zeros(len(calibration.scale)), states=len(Run)))
        self.name, self.runs = name, Runs(block_size)
        # By the state of a request's run. Each starts as one round that gained a token, so a new lookup is used.
        self._added_tokens, self._compared_rounds = np.ones((2, len(Run)))

    def seconds(self, cost: CostModel, load: Load) -> float:
        return cost.lookup_seconds

    def added_tokens(self, ids: Sequence[Hashable]) -> float:
        """What it is expected to add to a step of these requests in which all other sources run too."""
        return float(self.runs.requests_by_run(ids) @ (self._added_tokens / self._compared_rounds))

    def compare(self, runs: NDArray[np.intp], added_tokens: Floats) -> None:
        """Take in rounds in which all sources ran, with what this one added to each."""
        rounds = np.bincount(runs, minlength=len(Run))
        kept = (1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS) ** rounds
        self._added_tokens = kept * self._added_tokens + np.bincount(runs, added_tokens, len(Run))
        self._compared_rounds = kept * self._compared_rounds + rounds
