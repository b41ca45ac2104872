"""The priced clock, with no engine. Each engine's tests run `dspark bench --priced` whole."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspark_plugin.cli import main
from dspark_plugin.cpu import Graph, Group, capture, paged_attention
from dspark_plugin.priced import MACHINES, Timeline
from dspark_plugin.priced.metering import Meter, Pass

H100 = replace(MACHINES["h100"], noise=0.0)
HIDDEN, VOCAB = 48, 1000


@pytest.fixture
def meter(monkeypatch):
    for owner, name in ((Graph, "_add"), (Graph, "replay"), (Group, "attend")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # a meter wraps these for good
    meter = Meter(H100)
    meter.operators.learn_sizes(hidden_size=HIDDEN, vocab_size=VOCAB, markov_rank=8)
    return meter


def priced(meter, work):
    """The host's seconds, and those until the device is done, from a start at which the host is far ahead."""
    timeline = meter.timeline
    timeline.queue(host_seconds=0, device_seconds=1)
    host, device = timeline.now(), timeline.done_at()
    with meter.watching():
        work()
    return timeline.now() - host, timeline.done_at() - device


@pytest.mark.parametrize(("overlaps", "seconds"), [(True, 3), (False, 5)])
@pytest.mark.parametrize("sides", [(2, 3), (3, 2)], ids=["device-bound", "host-bound"])
def test_a_step_takes_the_longer_side_with_overlap_and_both_without(overlaps, seconds, sides):
    timeline, events = Timeline(), []
    for _ in range(10):
        timeline.queue(host_seconds=sides[0], device_seconds=0)
        timeline.queue(host_seconds=0, device_seconds=sides[1])
        events.append(timeline.event_class()())
        events[-1].record()
        assert not events[-1].query()
        events[max(len(events) - 1 - overlaps, 0)].synchronize()
    assert events[-2].elapsed_time(events[-1]) == 1000 * seconds


def test_fifty_launches_cost_the_host_outside_a_graph_and_only_the_device_inside_one(meter):
    x, graph = torch.zeros(3), Graph()

    def launch():
        for _ in range(50):
            x.view(3).add_(1)

    with capture(graph):
        launch()
    (host, device), (replaying_host, replaying_device) = priced(meter, launch), priced(meter, graph.replay)
    assert device == pytest.approx(replaying_device) == pytest.approx(50 * H100.kernel_seconds)
    assert host == pytest.approx(50 * (H100.launch_seconds + 2 * H100.array_call_seconds), rel=0.02)
    assert H100.launch_seconds <= replaying_host < 2 * H100.launch_seconds


def test_a_head_costs_its_share_of_the_stated_vocabulary(meter):
    hidden, weights = torch.ones(1, HIDDEN), torch.ones(VOCAB, HIDDEN)
    whole, quarter = (priced(meter, lambda n=n: hidden @ weights[:n].T)[1] for n in (VOCAB, VOCAB // 4))
    assert whole == pytest.approx(2 * H100.vocab_size * H100.hidden_size / H100.bytes_per_second, rel=0.04)
    assert quarter - H100.kernel_seconds == pytest.approx((whole - H100.kernel_seconds) / 4)


def test_a_replay_is_priced_by_its_own_context_and_the_graphs_rows(meter):
    rows, cache, lengths = torch.ones(128, 1, 4), torch.ones(1, 4096, 1, 4), torch.tensor([9])
    batch = torch.zeros_like(rows), torch.tensor([0, 1]), lengths, torch.zeros(1, 1, dtype=torch.long)
    options = {"scale": 1, "causal": True, "window": None, "soft_cap": None}
    model = SimpleNamespace(forward=lambda x: [paged_attention(x, cache, cache, *batch, **options) for _ in range(3)])
    meter.price_as(Pass.TARGET, model, "forward", layers=3)
    with capture(graph := Graph()):
        model.forward(rows)
    for context in (10, 4000):
        lengths.fill_(context)
        wanted = H100.pass_seconds(H100.target, rows=128, kv_tokens=context, pairs=context)
        assert priced(meter, graph.replay)[1] == pytest.approx(wanted)
        assert priced(meter, lambda: model.forward(rows))[1] == pytest.approx(wanted)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_a_pass_never_gets_cheaper_as_it_grows_and_has_steps(machine):
    rises = np.diff([machine.pass_seconds(machine.target, rows=n, kv_tokens=0, pairs=0) for n in range(1, 1024)])
    assert rises.min() > 0
    assert rises[255] > 10 * rises[254]


def test_the_sparse_machine_follows_a_published_curve_up_to_64_tokens():
    """Inkling-Small on two GB10s, from drowzeys' published SGLang table, as a multiple of its step of 8 tokens."""
    machine, published = MACHINES["sparse"], {16: 1.32, 32: 1.90, 64: 2.71}
    seconds = {n: machine.pass_seconds(machine.target, rows=n, kv_tokens=0, pairs=0) for n in (8, *published)}
    assert {n: seconds[n] / seconds[8] for n in published} == pytest.approx(published, rel=0.1)


@pytest.mark.parametrize("flag", ["--within=0.02", "--relaunch"])
def test_the_flags_for_a_stopwatchs_noise_are_refused(flag, capsys):
    assert main(["bench", "--target=t", "--drafter=d", "--priced=H100", flag]) != 0
    assert "--priced has none" in capsys.readouterr().err
