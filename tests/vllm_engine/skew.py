"""Loaded by each worker of a test server. The second rank's clock runs wild, and its confidences are a little off."""

import json
import os
from pathlib import Path

import numpy as np
import torch

from dspark_plugin.runtime.device._clock import _HostEvent
from vllm_ext._worker import WorkerSide

_record, _after_verify, _blocks = _HostEvent.record, WorkerSide.after_verify, WorkerSide.blocks


def skewed_record(event):
    _record(event)
    event._seconds += torch.distributed.get_rank() * os.urandom(1)[0]


def noted_verify(side, batch, *counts):
    with Path(os.environ["TEST_NOTES"], str(torch.distributed.get_rank())).open("a") as file:
        print(json.dumps([side._proposes, batch.cu_num_logits.diff().tolist()]), file=file)
    _after_verify(side, batch, *counts)


def skewed_draft(side, *given, **more):
    confidences = side._speculator.draft_token_confidence_probs
    if torch.distributed.get_rank():
        confidences *= torch.tensor(np.random.default_rng().random(confidences.shape))
    return _blocks(side, *given, **more)


_HostEvent.record, WorkerSide.after_verify, WorkerSide.blocks = skewed_record, noted_verify, skewed_draft


class Skew:
    """vLLM wants a class to mix into its worker."""
