"""Loaded by each worker of a test server. The second rank's clock runs wild, and its confidences are a little off."""

import json
import os
from pathlib import Path

import numpy as np
import torch

from dspark_plugin.runtime.device._clock import _HostEvent
from vllm_ext.worker._step import WorkerSide

_record, _after_verify, _blocks = _HostEvent.record, WorkerSide.after_verify, WorkerSide.make_blocks


def skewed_record(event):
    _record(event)
    event._seconds += torch.distributed.get_rank() * os.urandom(1)[0]


def noted_verify(side, batch, *counts):
    with Path(os.environ["TEST_NOTES"], str(torch.distributed.get_rank())).open("a") as file:
        print(json.dumps([bool(side.step and side.step.plan.draft), batch.cu_num_logits.diff().tolist()]), file=file)
    _after_verify(side, batch, *counts)


def skewed_draft(side, batch, drafter, **more):
    if drafter is not None and torch.distributed.get_rank():
        drafter.confidences.mul_(torch.tensor(np.random.default_rng().random(drafter.confidences.shape)))
    return _blocks(side, batch, drafter, **more)


_HostEvent.record, WorkerSide.after_verify, WorkerSide.make_blocks = skewed_record, noted_verify, skewed_draft


class Skew:
    """vLLM wants a class to mix into its worker."""
