"""Loaded by each worker of a test server. The second rank fails in the third step that is timed at start."""

import itertools

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_sample_tokens, _steps = GPUModelRunner.sample_tokens, itertools.count(1)


def stumbling(runner, grammar_output):
    output = _sample_tokens(runner, grammar_output)
    if next(_steps) == 3 and torch.distributed.get_rank() == 1:
        raise torch.OutOfMemoryError("on this rank alone")
    return output


GPUModelRunner.sample_tokens = stumbling


class Stumble:
    """vLLM wants a class to mix into its worker."""
