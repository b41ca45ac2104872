"""Steps that verify trees: the text, the law and the logprobs are those of plain decoding."""

import functools
import itertools
import time
import types

import pytest

from dspark_plugin.cli import main
from dspark_plugin.scheduler.confidence import load_recording
from tests import trees
from tests.copying import NEW_TOKENS, repeating
from tests.laws import NEW_TOKENS as SAMPLED_TOKENS
from tests.laws import exact_law, skewed_prompt
from tests.sglang_engine.servers import EAGER, GREEDY, server, speculation, with_sglang
from tests.sglang_engine.test_copies import planning
from tests.sglang_engine.test_features import LONG_OUTPUTS, LONG_PROMPTS, OUTPUTS, PROMPTS, retract_every_fourth_step
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE
from tests.sglang_engine.test_seeds import SEEDED, STOCK, alone, together
from tests.support import chi_square, linear_profile

BY_TURNS = functools.partial(planning, trees.by_turns)
FEW_GRAPHS = "--cuda-graph-bs-decode", 1, 8
EDITING = [
    (PROMPTS[0], GREEDY | more)
    for more in ({"frequency_penalty": 1.5}, {"repetition_penalty": 1.5}, {"regex": "([0-9]{2}, ){9}"}, {})
]


def logprobs(sglang):
    outputs = sglang.outputs(PROMPTS[:4], return_logprob=True, top_logprobs_num=2)
    chosen = [row[0] for each in outputs for row in each["meta_info"]["output_token_logprobs"]]
    return chosen + [row[1][0] for each in outputs for row in each["meta_info"]["output_top_logprobs"]]


def sharpening_when_told(told):
    """A spy, for the control."""
    from sglang_ext.worker import _trees

    draw = _trees.NodeSampler.draw
    _trees.NodeSampler.draw = lambda sampler, logits, *rest: draw(sampler, logits.mul_(1 + told.exists()), *rest)


@pytest.fixture(scope="module")
def plain():
    with server(*FEW_GRAPHS, env=STOCK) as sglang:
        return {"seeded": alone(sglang, SEEDED), "editing": together(sglang, EDITING), "logprobs": logprobs(sglang)}


@pytest.fixture(scope="module")
def sharpens(tmp_path_factory):
    return tmp_path_factory.mktemp("trees") / "sharpens"


@pytest.fixture(scope="module")
def sglang(steep, sharpens):
    spies = [BY_TURNS, functools.partial(sharpening_when_told, sharpens)]
    with server(*speculation("weak", **steep), "--random-seed=0", spies=spies) as running:
        yield running


def test_greedy_text_alone_and_together(sglang):
    rows = repeating()
    with sglang.counted() as count:
        assert sglang.generate(PROMPTS) == OUTPUTS
        assert [sglang.generate([prompt])[0] for prompt in PROMPTS[:3]] == OUTPUTS[:3]
        copied = sglang.generate([row["prompt_ids"] for row in rows], GREEDY | {"max_new_tokens": NEW_TOKENS})
    assert copied == [row["output_ids"][:NEW_TOKENS] for row in rows]
    trees.check_branches_were_accepted(count)
    assert count["replayed_steps"] == count["steps"]
    assert 0 < count["copied_accepted_tokens"] < count["accepted_tokens"]


def test_a_limit_or_a_stop_token_at_any_place_ends_the_answer_there(sglang):
    cuts = [(prompt, output, cut) for prompt, output in zip(PROMPTS[:3], OUTPUTS, strict=False) for cut in range(2, 16)]
    limited = [(prompt, GREEDY | {"max_new_tokens": cut}) for prompt, _, cut in cuts]
    stopped = [(prompt, GREEDY | {"stop_token_ids": [output[cut]]}) for prompt, output, cut in cuts]
    with sglang.counted() as count:
        found = together(sglang, limited + stopped)
    assert found[: len(cuts)] == [output[:cut] for _, output, cut in cuts]
    assert found[len(cuts) :] == [output[: output.index(output[cut]) + 1] for _, output, cut in cuts]
    assert count["rounds"] + count["accepted_tokens"] == sum(map(len, found)) - len(found)
    trees.check_branches_were_accepted(count)


def test_seeds_and_logprobs(sglang, plain):
    with sglang.counted() as seeded:
        assert together(sglang, SEEDED) == plain["seeded"]
    with sglang.counted() as scored:
        assert logprobs(sglang) == pytest.approx(plain["logprobs"], abs=1e-3)
    trees.check_branches_were_accepted(seeded)
    trees.check_branches_were_accepted(scored)


def test_each_request_is_sampled_by_its_own_settings_and_not_the_last_ones(sglang):
    hot = GREEDY | {"temperature": 50}
    with sglang.counted() as count:
        for cold in ({"temperature": 1e-4}, {"top_p": 1e-6}):
            assert sglang.generate(PROMPTS[:1], hot) != OUTPUTS[:1]
            assert sglang.generate(PROMPTS[:1], hot | cold) == OUTPUTS[:1]
    trees.check_branches_were_accepted(count)


def test_a_batch_with_a_penalty_or_a_grammar_takes_chains(sglang, plain):
    with sglang.counted() as count:
        assert together(sglang, EDITING[:3]) == plain["editing"][:3]
    assert count["tree_rounds"] == 0 < count["accepted_tokens"]
    assert together(sglang, EDITING) == plain["editing"]


def test_sampled_text_keeps_its_law(sglang, sharpens):
    def p_value(samples):
        texts = sglang.generate([skewed_prompt()] * samples, {"temperature": 1, "max_new_tokens": SAMPLED_TOKENS})
        return chi_square(list(map(tuple, texts)), exact_law())

    with sglang.counted() as count:
        assert p_value(800) > UNSEEDED_SIGNIFICANCE
    trees.check_branches_were_accepted(count)
    sharpens.touch()
    assert p_value(400) < UNSEEDED_SIGNIFICANCE
    sharpens.unlink()


@pytest.mark.parametrize(
    ("drafter", "flags", "env"),
    [
        ("rnn", ["--attention-backend=triton", "--page-size=4"], {}),
        ("gated", ["--tp-size=2"], {}),
        ("parallel", ["--page-size=4"], EAGER),
    ],
    ids=["triton and pages", "two ranks", "no head, eagerly"],
)
def test_with_other_heads_retraction_and_the_prefix_cache(drafter, flags, env, steep):
    spies = [BY_TURNS, retract_every_fourth_step]
    with server(*speculation(drafter, **steep), *FEW_GRAPHS, *flags, env=env, spies=spies) as sglang:
        with sglang.counted() as count:
            outputs = sglang.outputs(PROMPTS)
        cached = sglang.outputs(LONG_PROMPTS)  # they begin with answers that trees have left in the cache
    assert [output["output_ids"] for output in outputs + cached] == OUTPUTS + LONG_OUTPUTS
    assert sum(output["meta_info"]["num_retractions"] for output in outputs) > 0
    assert all(output["meta_info"]["cached_tokens"] > 30 for output in cached)
    trees.check_branches_were_accepted(count)


def test_left_to_itself_it_takes_trees_where_tokens_are_cheap_until_it_is_told_not_to(tmp_path, capsys):
    profile, trace = linear_profile(tmp_path / "p.json", fixed=1, per_token=1e-4, draft=0.1), tmp_path / "t.jsonl"
    with server(*speculation("weak", profile=profile, learn=False, control=True, trace=trace), *FEW_GRAPHS) as sglang:
        assert "trees where they pay" in sglang.startup_line
        with sglang.counted() as with_trees:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert main(["set", "--url", sglang.url, "tree=false"]) == 0
        with sglang.counted() as with_chains:
            assert sglang.generate(PROMPTS) == OUTPUTS
        main(["status", "--url", sglang.url])
        time.sleep(1)
    assert with_trees["tree_rounds"] > 0.8 * with_trees["rounds"]
    assert with_trees["rounds"] < 0.9 * with_chains["rounds"]
    assert with_chains["tree_rounds"] == 0
    said = " ".join(capsys.readouterr().out.split())
    assert all(words in said for words in ("rounds verified a tree, which gave 1.", "Its option tree is false."))
    surplus = load_recording(trace).tree_surplus
    assert 0 < surplus[15] < surplus[31]


def leaving_the_path_where_it_is():
    """A spy."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    MHATokenToKVPool.move_kv_cache = functools.wraps(MHATokenToKVPool.move_kv_cache)(lambda *given, **more: None)


def test_the_check_at_start_turns_faulty_trees_off(steep):
    spies = [BY_TURNS, leaving_the_path_where_it_is]
    with server(*speculation("weak", **steep), *FEW_GRAPHS, spies=spies, faulty=True) as sglang:
        with sglang.counted() as count:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert "has turned off DSpark's 'trees' steps" in sglang.log()
    assert count["tree_rounds"] == 0 < count["accepted_tokens"]


def _tree_sizes():
    from sglang_ext.launch import _sizes

    for running, stock in itertools.product(range(1, 40), ([32], [*range(1, 9), *range(10, 41, 2)], range(1, 40))):
        _sizes.get_schedule = functools.partial(types.SimpleNamespace, max_running_requests=running)
        sizes = _sizes.tree_request_sizes(15, stock)
        assert sizes[-1] == min(running, 16)
        assert {size for size in (1, 2, 4, 8, 16) if size <= running} <= {*sizes}
        assert len(sizes) <= 10


def test_a_batch_whose_trees_fill_whole_tiles_is_never_padded():
    with_sglang(_tree_sizes)
