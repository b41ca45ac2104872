"""The reference decoder's own costs, for the policies that need some and were given no profile."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dspark_plugin.decoding._batch import Batch, Request
from dspark_plugin.decoding._policies import Chances, Lengths, Policy, whole_blocks
from dspark_plugin.decoding._sampling import Sampling
from dspark_plugin.drafter.model import Drafter
from dspark_plugin.scheduler import Plan
from dspark_plugin.scheduler.confidence import Calibration
from dspark_plugin.scheduler.cost import CostModel, StepSample, fit_cost_model

_CONTEXT, _ROUNDS = 8, 3


@dataclass(frozen=True)
class _OneLength(Policy):
    length: int

    def cut(self, plan: Plan, chances: Chances, offered: Lengths, context_tokens: int) -> Lengths:
        return np.full(len(chances), self.length)


def time_rounds(target: Any, drafter: Drafter, batch_size: int) -> CostModel:
    block_size, samples = drafter.description.block_size, []
    planner = whole_blocks(Calibration.identity(block_size))
    for requests in sorted({1, batch_size}):
        made_up = [Request([0] * _CONTEXT, 10**9, (), torch.Generator()) for _ in range(requests)]
        batch = Batch(target, drafter, made_up, Sampling())
        for length in sorted({0, block_size // 2, block_size}):
            seconds = []
            for _ in range(_ROUNDS):
                started = time.perf_counter()
                batch.round(_OneLength(planner, length))  # it has finished on return, since it reads its tokens
                seconds.append(time.perf_counter() - started)
            samples.append(
                StepSample(
                    requests=requests,
                    tokens=requests * (length + 1),
                    context_tokens=0,
                    drafted=True,
                    seconds=min(seconds),
                )
            )
    return fit_cost_model(samples)
