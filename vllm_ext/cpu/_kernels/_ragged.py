"""Indexing into a flat batch in which each request owns a run of rows."""

import torch
from torch import Tensor


def owners_and_offsets(starts: Tensor) -> tuple[Tensor, Tensor]:
    """For [requests + 1] run boundaries: each row's request, and its place in that request's run."""
    owners = torch.repeat_interleave(starts.diff().long())
    return owners, torch.arange(len(owners)) - starts[owners]
