"""What a CUDA graph does, as checks that take a device. The CPU's stand-in and a real graph must pass the same ones."""

from types import SimpleNamespace

import pytest
import torch

from dspark_plugin.cpu import _graph


def captured(region, device):
    """A function that replays the region, and reads what it returned."""
    on_cpu = device == "cpu"
    graph = _graph.Graph() if on_cpu else torch.cuda.CUDAGraph()
    with (_graph.capture if on_cpu else torch.cuda.graph)(graph):
        result = region()
    return lambda: (graph.replay(), result.tolist())[1]


def a_write_in_place_is_seen_and_a_rebound_buffer_is_not(device):
    first = torch.tensor([1.0, 2.0], device=device)
    owner = SimpleNamespace(scale=first)
    replay = captured(lambda: owner.scale + 10, device)
    first.mul_(2)
    assert replay() == [12, 14]
    owner.scale = torch.zeros(2, device=device)
    assert replay() == [12, 14]


def python_runs_once_and_its_numbers_are_frozen(device):
    x, runs = torch.ones(1, device=device), [None]
    replay = captured(lambda: (runs.append(None), x * len(runs))[1], device)
    runs.append(None)
    assert [replay(), replay()] == [[2], [2]]
    assert len(runs) == 3


def capture_computes_nothing(device):
    count = torch.zeros(1, device=device)
    replay = captured(lambda: count.add_(1) * 5, device)
    assert count.item() == 0
    assert [replay(), replay()] == [[5], [10]]


def views_follow_their_base_and_copies_are_made_afresh(device):
    x = torch.zeros(2, 3, device=device)

    def region():
        flat = x.T.reshape(-1)
        flat[::2].neg_()
        return flat.view(3, 2).unsqueeze_(0)[0, 1:]

    replay = captured(region, device)
    x.copy_(torch.arange(6).view(2, 3))
    assert replay() == replay() == [[-1, 4], [-2, 5]]


def random_numbers_are_fresh_in_each_replay(device):
    replay = captured(lambda: torch.rand(4, device=device), device)
    assert replay() != replay()


RULES = [
    a_write_in_place_is_seen_and_a_rebound_buffer_is_not,
    python_runs_once_and_its_numbers_are_frozen,
    capture_computes_nothing,
    views_follow_their_base_and_copies_are_made_afresh,
    random_numbers_are_fresh_in_each_replay,
]
HOST_READS = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "branch": lambda x: x if x[0] else -x,
    "slice": lambda x: x[: x[0]],
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "repeat": lambda x: x.repeat_interleave(x),
    "equal": lambda x: torch.equal(x, x + 1),
    "from the host": lambda x: torch.tensor([1, 2], device=x.device),
}


def a_read_on_the_host_aborts_the_capture(name, device):
    x = torch.ones(3, dtype=torch.int64, device=device)
    HOST_READS[name](x)
    with pytest.raises(RuntimeError, match=r"(?i)captur"):
        captured(lambda: HOST_READS[name](x), device)
