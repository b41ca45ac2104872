"""Indexing into a flat batch in which each request owns a run of rows."""

import numpy as np
import torch
from torch import Tensor


def owners_and_offsets(starts: Tensor) -> tuple[Tensor, Tensor]:
    """For [requests + 1] run boundaries: each row's request, and its place in that request's run."""
    owners = torch.from_numpy(np.arange(len(starts) - 1).repeat(np.diff(starts.numpy())))  # torch's wakes its threads
    return owners, torch.arange(len(owners)) - starts[owners]
