"""The time and memory of finding copies, beside a plain step of SmolLM2 in Transformers at the same context."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.profiler import profile

from dspark_plugin.decoding import Target
from dspark_plugin.drafter import TARGET
from dspark_plugin.drafter.copies import find_copies
from dspark_plugin.scheduler.confidence import COPY_SIZE

_CONTEXTS, _TURNS, _MOST_SHARE = (400, 4000), 9, 0.03


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@torch.inference_mode()
def main() -> int:
    model, shares = Target(TARGET).model, []
    for context in _CONTEXTS:
        text = torch.randint(50, (1, context))  # so few tokens that matches are everywhere
        cache = model(text, logits_to_keep=1).past_key_values
        step = partial(model, text[:, -1:], past_key_values=cache)
        match = partial(find_copies, text, torch.tensor([0]), torch.tensor([context]), np.array([context]), COPY_SIZE)
        shares.append(statistics.median(seconds(match) / seconds(step) for _ in range(_TURNS)))
        with profile(profile_memory=True) as trace:
            match()
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events() or ())
        print(f"At {context} tokens: {shares[-1]:.2%} of a step, and {allocated / context:.0f} bytes a token")
    return int(max(shares) > _MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
