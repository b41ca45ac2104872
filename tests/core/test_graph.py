"""The stand-in for a CUDA graph."""

import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dspark_plugin.cpu._graph import CaptureError, Graph, capture, kernel, kernel_with_result
from dspark_plugin.cpu._layers import rms_norm
from dspark_plugin.cpu._linear import PackedLinear
from dspark_plugin.cpu._metadata import MetadataCheck, ReplayError
from dspark_plugin.cpu._paged import paged_attention, store_in_pages
from tests.graph_rules import HOST_READS, RULES, a_read_on_the_host_aborts_the_capture, captured
from tests.support import CLEAN_ENV, ROOT


@pytest.fixture(params=[False, True], ids=["autograd", "inference"])
def either_mode(request):
    with torch.inference_mode(request.param):
        yield


@pytest.mark.parametrize("rule", RULES)
def test_it_keeps_a_graphs_rules(rule, either_mode):
    rule("cpu")


@pytest.mark.parametrize("read", HOST_READS)
def test_a_read_on_the_host_aborts_the_capture(read, either_mode):
    a_read_on_the_host_aborts_the_capture(read, "cpu")


def test_a_replay_fails_with_attention_metadata_that_its_capture_was_not_given():
    check, graph, lengths = MetadataCheck(), Graph(), torch.ones(4)
    metadata = {"splits": 2, "lengths": lengths[:2]}
    check.note(metadata)
    with capture(graph):
        check.launch()
    check.note(metadata | {"lengths": lengths.add_(1)[:2]})
    graph.replay()
    for name, value in [("splits", 1), ("lengths", lengths[:3]), ("lengths", lengths[:2].clone()), ("mask", lengths)]:
        check.note(metadata | {name: value})
        with pytest.raises(ReplayError, match=f"graph: {name} is"):
            graph.replay()
    check.note(metadata | {"splits": 1})
    check.launch()  # an eager pass uses it, so it is not the next replay's
    graph.replay()


def test_a_replay_waits_for_a_rank_that_is_late():
    store, mine, graph = torch.distributed.HashStore(), torch.ones(2), Graph()

    def joined(rank):
        options = torch.distributed.ProcessGroupGloo._Options()
        options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group, gloo = torch.distributed.ProcessGroup(store, rank, 2), torch.distributed.ProcessGroup.BackendType.GLOO
        group._register_backend(mine.device, gloo, torch.distributed.ProcessGroupGloo(store, rank, 2, options))
        return group

    def late():
        group = joined(1)
        for _ in ("capture", "replay"):
            time.sleep(0.1)
            group.allreduce([torch.full((2,), 10.0)]).wait()

    with ThreadPoolExecutor(1) as pool:
        other, group = pool.submit(late), joined(0)
        with capture(graph):
            group.allreduce([mine]).wait()
            doubled = mine * 2
        assert mine.tolist() == [1, 1]
        graph.replay()
        assert doubled.tolist() == [22, 22]
        other.result()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        *(f"{rule.__name__}(" for rule in RULES),
        *(f"a_read_on_the_host_aborts_the_capture({name!r}, " for name in HOST_READS),
    ],
)
def test_a_real_graph_keeps_the_same_rules(call, needs_gpu):
    """Each in a process of its own, since an aborted capture leaves CUDA unusable."""
    program = f"from tests import graph_rules; graph_rules.{call}'cuda')"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_kernel_may_read_on_the_host_and_runs_at_each_replay(either_mode):
    @kernel
    def double(x, out):
        out.numpy()[:] = 2 * x.numpy()

    @kernel_with_result
    def total(x, calls):
        calls += 1
        return torch.tensor([sum(x.tolist())])

    x, out, calls = torch.ones(2), torch.zeros(2), torch.zeros(1)
    replay = captured(lambda: (double(x + 1, out), total(out, calls) + 1)[1], "cpu")
    assert (out.tolist(), calls.item()) == ([0, 0], 0)
    x.fill_(2)
    assert (replay(), out.tolist(), calls.item()) == ([13], [6, 6], 1)


def test_a_kernel_whose_shape_follows_the_data_fails_its_replay():
    x = torch.ones(3)
    replay = captured(lambda: kernel_with_result(torch.nonzero)(x), "cpu")
    x[0] = 0
    with pytest.raises(CaptureError, match="depends on the data"):
        replay()


def test_memory_that_nothing_wrote_is_poisoned(either_mode):
    x = torch.ones(2)
    with capture(graph := Graph()):
        result, numbers, indices = x + 1, torch.empty(3), torch.empty(1, dtype=torch.int64)
        numbers[:2] = x
    assert result.isnan().all(), "before the first replay"
    numbers.zero_()
    graph.replay()
    assert result.tolist() == [2, 2]
    assert numbers.tolist() == pytest.approx([1, 1, math.nan], nan_ok=True)
    with pytest.raises(IndexError):
        x[indices]


def test_a_deep_model_takes_the_memory_of_one_layer():
    x, weight = torch.randn(4, 8), torch.randn(8, 8)
    linear = PackedLinear(weight)

    def model():
        hidden = x
        for _ in range(50):
            hidden = rms_norm(linear(hidden) + hidden, weight[0], 1e-6)
        return hidden

    with capture(graph := Graph()):
        replayed = model()
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, model())
    assert len(graph._pool._latest) <= 4


def test_paged_attention_reads_its_metadata_at_each_replay_and_writes_no_padding():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 6, 2, 4)
    keys, values = torch.zeros(2, 4, 2, 2, 4)
    starts, lengths, slots = torch.zeros(3, dtype=torch.int32), torch.zeros(2, dtype=torch.int32), torch.full((6,), -1)
    table = torch.tensor([[3, 1], [2, 0]], dtype=torch.int32)
    with capture(graph := Graph()):
        store_in_pages(key, value, keys, values, slots)
        output = torch.empty_like(query)
        options = {"scale": 0.5, "causal": True, "window": None, "soft_cap": None}
        paged_attention(query, keys, values, output, starts, lengths, table, **options)
    starts[:], lengths[:], slots[:4] = torch.tensor([0, 3, 4]), torch.tensor([3, 1]), torch.tensor([6, 7, 2, 4])
    graph.replay()
    for rows in (slice(0, 3), slice(3, 4)):
        by_head = (each[rows].transpose(0, 1) for each in (query, key, value))
        wanted = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=0.5)
        torch.testing.assert_close(output[rows], wanted.transpose(0, 1))
    assert output[4:].isnan().all()
    assert not keys[0].any()
