"""The reference decoder's own costs, for the policies that need some and were given no profile."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dspark_plugin.decoding._batch import Batch, Request
from dspark_plugin.decoding._policies import Lengths, Policy
from dspark_plugin.decoding._sampling import Sampling
from dspark_plugin.drafter.model import Drafter
from dspark_plugin.scheduler import StepShape
from dspark_plugin.scheduler.cost import CostModel, StepSample, fit_cost_model

_CONTEXT, _ROUNDS = 8, 3


@dataclass(frozen=True)
class _OneLength(Policy):
    length: int

    def cut(self, shape: StepShape, confidence_logits: NDArray[np.float64]) -> tuple[Lengths, Lengths]:
        return np.full(shape.requests, self.length), np.zeros(shape.requests, dtype=np.intp)


def time_rounds(target: Any, drafter: Drafter, batch_size: int) -> CostModel:
    block_size, samples = drafter.description.block_size, []
    for requests in sorted({1, batch_size}):
        made_up = [Request([0] * _CONTEXT, 10**9, (), torch.Generator()) for _ in range(requests)]
        batch = Batch(target, drafter, made_up, Sampling())
        for length in sorted({0, block_size // 2, block_size}):
            seconds = []
            for _ in range(_ROUNDS):
                started = time.perf_counter()
                batch.round(_OneLength(length))  # it reads its tokens on the host, so it has finished on return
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
