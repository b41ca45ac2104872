"""Each stand-in of the CPU back end against SGLang's own kernel."""

import functools
import types

import pytest
import torch

from dspark_plugin.cpu._triton import prepare_interpreter
from tests.sglang_engine.servers import note, server, speculation, with_sglang
from tests.support import chi_square, expected


def _rejection():
    from sglang.kernels.ops.speculative.dspark.dspark_accept import chain_speculative_sampling_triton as kernel

    from sglang_ext.cpu._kernels import reject

    prepare_interpreter()
    torch.manual_seed(0)
    requests, slots, vocabulary = 48, 3, 20
    target_probs = torch.randn(requests, slots + 1, vocabulary).softmax(-1)
    draft_probs = (target_probs[:, :-1].log() + torch.randn(requests, slots, vocabulary) / 2).softmax(-1)
    drafts = torch.multinomial(draft_probs.flatten(0, 1), 1).view(requests, slots)
    given = {
        "candidates": torch.nn.functional.pad(drafts, (1, 0)),
        "retrive_index": torch.arange(requests * (slots + 1)).view(requests, -1),
        "uniform_samples": torch.rand(requests, slots),
        "uniform_samples_for_final_sampling": torch.rand(requests),
        "target_probs": target_probs,
        "draft_probs": draft_probs,
        **dict.fromkeys(["retrive_next_token", "retrive_next_sibling"]),
        **{"threshold_single": 1.0, "threshold_acc": 1.0, "deterministic": True},
    }
    results = []
    for function in (kernel, lambda **arguments: reject(None, **arguments)):
        predicts, index = (torch.zeros(requests, slots + 1, dtype=torch.int32) for _ in range(2))
        accepted = torch.zeros(requests, dtype=torch.int32)
        function(predicts=predicts.view(-1), accept_index=index, accept_token_num=accepted, **given)
        results.append(
            [predicts.view(-1)[row[: count + 1]].tolist() for row, count in zip(index, accepted, strict=True)]
        )
    assert results[0] == results[1]
    assert {len(tokens) for tokens in results[0]} == {1, 2, 3, 4}


def test_rejection_gives_the_same_tokens_for_the_same_random_numbers():
    with_sglang(_rejection)


def _markov_step():
    from sglang.kernels.ops.speculative.dspark.markov_sample import MarkovSampleStep

    from sglang_ext.cpu._kernels import markov_step

    torch.manual_seed(0)
    rows, base, bias = 4000, torch.randn(8), torch.randn(8)
    given = {
        "base_logits": base.repeat(rows, 1),
        "bias": bias.repeat(rows, 1),
        "temperatures": torch.tensor([0.0, 2.0]).repeat(rows // 2),
        "offset": torch.zeros(1, dtype=torch.int64),
        **{"key": 1, "step": 0, "step_dtype": torch.float32},
    }
    for function in (MarkovSampleStep.execute, lambda **arguments: markov_step(None, None, **arguments)):
        tokens = function(logits_out=(kept := torch.empty(rows, 8)), **given)
        assert torch.equal(kept[0], base + bias)
        assert set(tokens[::2].tolist()) == {(base + bias).argmax().item()}
        for temperature, fits in ((2, True), (1.5, False)):
            law = dict(enumerate(((base + bias) / temperature).softmax(-1).tolist()))
            assert (chi_square(tokens[1::2].tolist(), law) > 1e-3) == fits
        for fresh in ({"step": 1}, {"offset": given["offset"] + 1}):
            assert not torch.equal(function(logits_out=kept, **given | fresh), tokens)


def test_a_draft_step_has_the_same_law_and_fresh_noise():
    with_sglang(_markov_step)


def _scatter():
    from sglang.kernels.ops.speculative.dspark.dspark_verify_window import ScatterCompactToStrided

    from sglang_ext.cpu._kernels import scatter

    layout = types.SimpleNamespace(verify_lens=torch.tensor([1, 4, 2], dtype=torch.int32), graph_num_tokens=7)
    given = {"compact": torch.randn(7, 5), "layout": layout, "fill_value": 0.0, "verify_num_draft_tokens": 4}
    assert torch.equal(scatter(None, None, **given), ScatterCompactToStrided.execute(**given))


def test_scatter_puts_each_row_in_the_same_place():
    with_sglang(_scatter)


def _scatter_into():
    from sglang.kernels.ops.speculative.dspark.dspark_verify_window import scatter_compact_to_strided_into as kernel

    from sglang_ext.cpu._kernels import scatter_into

    prepare_interpreter()
    given = {"compact": torch.randn(8, 5), "verify_lens": torch.tensor([1, 4, 2, 0]), "stride": 4, "fill_value": -9.0}
    for point_mass_fill in (False, True):
        ours = scatter_into(None, out=torch.empty(16, 5), point_mass_fill=point_mass_fill, **given)
        assert torch.equal(ours, kernel(out=torch.empty(16, 5), point_mass_fill=point_mass_fill, **given))


def test_a_graphs_scatter_fills_the_same_padding():
    with_sglang(_scatter_into)


def _ragged_window():
    from sglang.kernels.ops.speculative.dspark.dspark_verify_window import BuildRaggedVerifyWindow
    from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

    from sglang_ext.cpu._kernels import ragged_window

    prepare_interpreter()
    space, lengths = types.SimpleNamespace, torch.tensor([1, 4, 2])
    given = {
        "batch": space(seq_lens=torch.tensor([5, 2, 9]), req_pool_indices=torch.tensor([3, 1, 2])),
        "layout": RaggedVerifyLayout.from_verify_lens_device(verify_lens=lengths, graph_num_tokens=12),
        "draft_block_ids": torch.randint(1, 99, (3, 3)),
        "draft_tokens": torch.randint(1, 99, (3, 3)),
        "model_runner": space(req_to_token_pool=space(req_to_token=torch.randperm(64, dtype=torch.int32).view(4, 16))),
        **{"bs": 3, "device": "cpu", "verify_num_draft_tokens": 4},
    }
    ours, sglangs = ragged_window(None, None, **given), BuildRaggedVerifyWindow.execute(**given)
    for name in ours.__struct_fields__:
        assert getattr(ours, name).tolist() == getattr(sglangs, name).tolist(), name


def test_a_packed_batch_is_padded_to_its_graph_in_the_same_way():
    with_sglang(_ragged_window)


def _page_table():
    from sglang.kernels.ops.attention.metadata import normal_decode_set_metadata as kernel

    from sglang_ext.cpu._gpu_attention import fill_page_table

    prepare_interpreter()
    slots, rows, prefixes = torch.randperm(64).int().view(4, 16), torch.tensor([3, 1, 0]), torch.tensor([5, 15, 1])
    for page_size in (1, 4):
        results = []
        for function in (kernel, functools.partial(fill_page_table, None)):
            written = [torch.full(shape, -7, dtype=torch.int32) for shape in ([3], [4], [3, 16 // page_size])]
            function(*written, slots, rows, 16 // page_size, prefixes, 3, page_size, None, skip_page_table=False)
            results.append([tensor.tolist() for tensor in written])
        assert results[0] == results[1]


def test_flash_attentions_page_table_is_the_same():
    with_sglang(_page_table)


def _assign_slots():
    from sglang.srt.mem_cache.allocation import assign_req_to_token_pool_func as kernel

    from sglang_ext.cpu._kernels import assign_slots

    prepare_interpreter()
    rows, starts, ends = torch.tensor([[3, 0, 2], [5, 9, 0], [8, 9, 4]])
    tables = torch.zeros(2, 4, 10, dtype=torch.int32)
    kernel(rows, tables[0], starts, ends, torch.arange(11, 18), 3)
    assign_slots(None, rows, tables[1], starts, ends, torch.arange(11, 18), 3)
    assert torch.equal(*tables)
    assert tables[0].count_nonzero() == 7


def test_new_slots_go_to_the_same_places():
    with_sglang(_assign_slots)


def note_interpreted_kernels():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda kernel, *args, **more: (
        note("kernel", name=kernel.fn.__name__),
        run(kernel, *args, **more),
    )


@pytest.mark.parametrize("kernels", ["graphs", "1", "interpret"])
def test_by_default_no_step_pays_for_the_interpreter(kernels):
    flags = speculation("weak", tree=kernels != "interpret")  # the control needs no trees, which take minutes there
    with server(*flags, env={"DSPARK_CPU": kernels}, spies=[note_interpreted_kernels]) as sglang:
        at_start = len(sglang.notes("kernel"))
        for temperature in (0, 1):
            sglang.generate(
                [row["prompt_ids"] for row in expected()[:4]], {"temperature": temperature, "max_new_tokens": 12}
            )
        interpreted = {row["name"] for row in sglang.notes("kernel")[at_start:]}
    assert bool(interpreted) == (kernels == "interpret"), interpreted
