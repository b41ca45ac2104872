"""Loaded by each worker of a test server. The second rank fails in the third step that is timed at start."""

import itertools

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dspark_plugin.runtime.starting import _timing

_sample_tokens, _time_steps, _steps = GPUModelRunner.sample_tokens, _timing._time_steps, itertools.count(1)


def stumbling(runner, grammar_output):
    output = _sample_tokens(runner, grammar_output)
    if next(_steps) == 3 and torch.distributed.get_rank() == 1:
        raise torch.OutOfMemoryError("on this rank alone")
    return output


def timing(*arguments):
    GPUModelRunner.sample_tokens = stumbling
    return _time_steps(*arguments)


_timing._time_steps = timing


class Stumble:
    """vLLM wants a class to mix into its worker."""
