"""The time and memory of finding copies, beside a plain step of SmolLM2 in Transformers at the same context.

Both run on the CPU, where the search is the NumPy twin of its kernels.
"""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import torch

from dspark_plugin.decoding import Target
from dspark_plugin.drafter import TARGET
from dspark_plugin.runtime.device import LOOKUPS, Texts
from dspark_plugin.scheduler.confidence import COPY, COPY_SIZE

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
        texts = Texts(text.int(), torch.tensor([0]), torch.tensor([context]), False, 0, context)
        matched, tokens = torch.zeros(1, dtype=torch.int32), torch.zeros(1, COPY_SIZE, dtype=torch.int32)
        match = partial(LOOKUPS[COPY](1, text.device).propose, texts, matched, tokens)
        shares.append(statistics.median(seconds(match) / seconds(step) for _ in range(_TURNS)))
        tracemalloc.start()
        match()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"At {context} tokens: {shares[-1]:.2%} of a step, and {peak_bytes / context:.0f} bytes a token")
    return int(max(shares) > _MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
