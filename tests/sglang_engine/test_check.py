"""The check at start, with faults planted in the real engine's graphs."""

import functools
import itertools

import pytest

from dspark_plugin.cli import main
from tests.copying import NEW_TOKENS, repeating
from tests.sglang_engine import spies
from tests.sglang_engine.servers import GREEDY, note, server, speculation
from tests.support import expected

ROWS = [*expected()[:4], *repeating()]
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"][:NEW_TOKENS] for row in ROWS]
ONE_LENGTH = "--disable-cuda-graph-padding"


def answers(sglang):
    """Together, one by one, and for requests that want no drafts."""
    greedy = GREEDY | {"max_new_tokens": NEW_TOKENS}
    alone = [sglang.generate([prompt], greedy)[0] for prompt in PROMPTS]
    declining = sglang.generate(PROMPTS, greedy | {"custom_params": {"dspark": False}})
    return [sglang.generate(PROMPTS, greedy), alone, declining]


def info(sglang):
    return next(sample.labels for sample in sglang.metrics() if sample.name == "dspark_info")


def miscaptured(faults, rank=None):
    """A spy. `faults` names one for each width whose graphs are to have it."""
    import torch
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    from dspark_plugin.cpu._graph import Graph
    from sglang_ext.worker._widths import Width

    in_place, replay, planted = Width.in_place, Graph.replay, []

    def wrong_positions(width):
        return width.graphs.buffers.positions, width.graphs.buffers.positions + 1

    def stale_mask(width):
        """Attention is told the lengths of a step ago."""
        lengths = width.attention.forward_metadata.cache_seqlens_int32
        return lengths, torch.where(lengths > 2 * width.tokens, lengths - width.tokens, lengths)

    def noted(width):
        here = rank in (None, torch.distributed.get_rank()) and width.tokens in faults
        fault = here and {"positions": wrong_positions, "mask": stale_mask}[faults[width.tokens]]
        planted[:] = [(width, fault)] * here
        return in_place(width)

    def replayed(graph):
        for width, fault in planted:
            assert isinstance(width.graphs, DecodeCudaGraphRunner)
            if graph in width.graphs.backend._graphs.values():
                buffer, wrong = fault(width)
                buffer.copy_(wrong)
        replay(graph)

    Width.in_place, Graph.replay = noted, replayed


def on_compiled_kernels():
    """What a GPU would compile a kernel for: Triton tells apart 1, multiples of 16 and the rest, and torch 1 row."""
    from sglang.kernels.ops.speculative.dspark.dspark_schedule import ScheduleVerifyLensTopk
    from sglang.srt.layers import sampler

    from sglang_ext.scheduler import _start

    check_steps = _start.check_steps

    def scheduled(schedule, **given):
        (requests, slots), budget = given["confidence"].shape, given["budget"]
        sizes = [1 if size == 1 else 16 * (size % 16 == 0) for size in (requests * slots, budget)]
        note("kernel", variant=["schedule", slots, sizes[0], budget and sizes[1]])
        return schedule(**given)

    def drawn(draw, logprobs, *rest):
        note("kernel", variant=["seeded", str(logprobs.dtype), len(logprobs) == 1])
        return draw(logprobs, *rest)

    def watched(*given):
        """By now the CPU back end has put its own kernels in."""
        ScheduleVerifyLensTopk.execute = functools.partial(scheduled, ScheduleVerifyLensTopk.execute)
        sampler.multinomial_with_seed = functools.partial(drawn, sampler.multinomial_with_seed)
        return check_steps(*given)

    _start.check_steps = watched


def test_every_kind_passes_leaves_no_trace_and_warms_what_traffic_runs(steep):
    with server(*speculation(**steep), spies=[on_compiled_kernels]) as sglang:
        assert "steps: seeded, plain, trimmed, copies, wide, resting, shortlist, trees." in sglang.startup_line
        assert (info(sglang)["check"], info(sglang)["turned_off"]) == ("passed", "")
        assert not [name for name in +sglang.counters() if name.startswith("dspark_") or "token" in name]
        assert {output["meta_info"]["cached_tokens"] for output in sglang.outputs(PROMPTS[:1])} == {0}
        assert answers(sglang) == [OUTPUTS] * 3
        for count, filters in itertools.product((1, 3), ({}, {"top_p": 0.8})):
            sglang.generate(PROMPTS[:count], {"max_new_tokens": 8, "sampling_seed": 5, **filters})
        warmed, served = ({tuple(each["variant"]) for each in sglang.notes("kernel", at)} for at in (True, False))
    assert {variant[0] for variant in served} == {"schedule", "seeded"}
    assert served <= warmed


@pytest.mark.parametrize(
    ("flags", "faults", "rank", "turned_off"),
    [
        ([ONE_LENGTH], {2: "positions", 4: "mask"}, None, ["length 1", "length 3"]),
        ([], {1: "mask", 16: "positions"}, None, ["plain", "wide"]),
        (["--tp-size=2"], {1: "positions"}, 1, ["plain"]),
    ],
    ids=["two lengths", "plain and wide", "on the second rank"],
)
def test_a_faulty_width_is_turned_off_and_answers_are_exact(flags, faults, rank, turned_off, steep, capsys):
    planted = functools.partial(miscaptured, faults, rank)
    with server(*speculation(**steep, control=True), *flags, spies=[planted], faulty=True) as sglang:
        with sglang.counted() as count:
            assert answers(sglang) == [OUTPUTS] * 3
        assert (info(sglang)["check"], info(sglang)["turned_off"]) == ("failed", ",".join(turned_off))
        assert all(f"has turned off DSpark's {kind!r} steps" in sglang.log() for kind in turned_off)
        assert main(["status", "--url", sglang.url]) == 1
        assert main(["set", "--url", sglang.url, "policy=plain"]) == (2 if "plain" in turned_off else 0)
    assert count["controller_errors"] == 0 < count["accepted_tokens"]
    assert f"TURNED OFF: these steps failed the check at start: {', '.join(turned_off)}." in capsys.readouterr().out


def test_without_the_check_such_a_fault_spoils_the_answers(steep):
    planted = functools.partial(miscaptured, {1: "mask", 16: "positions"})
    with server(*speculation(**steep), spies=[planted, spies.unchecked]) as sglang:
        assert answers(sglang) != [OUTPUTS] * 3


def mistrimming():
    """A spy. A trimmed step has wrong positions."""
    from sglang.srt.speculative.dspark_components.dspark_verify import TargetVerifyExecutor

    run = TargetVerifyExecutor._run_ragged

    @functools.wraps(run)
    def shifted(executor, **given):
        if given["ragged_window"].window_index is not None:
            given["ragged_window"].positions.add_(3)
        return run(executor, **given)

    TargetVerifyExecutor._run_ragged = shifted


def test_faulty_trimming_leaves_whole_blocks():
    with server(*speculation(), spies=[mistrimming], faulty=True) as sglang, sglang.counted() as count:
        assert "whole blocks, as in stock SGLang, because trimmed steps failed the check" in sglang.startup_line
        assert answers(sglang) == [OUTPUTS] * 3
    assert count["verified_tokens"] == count["proposed_tokens"] > 0


def test_data_parallel_ranks_that_step_together_are_checked_together():
    flags = "--tp-size=2", "--attn-dp-size=2", "--enable-dp-lm-head", "--disable-decode-cuda-graph"
    with server(*speculation(), *flags) as sglang:
        assert sglang.log().count("the check at start passed these steps: seeded, trimmed, copies.") == 2
        assert sglang.generate(PROMPTS[:2], GREEDY | {"max_new_tokens": NEW_TOKENS}) == OUTPUTS[:2]
