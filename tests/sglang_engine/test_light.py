"""Light draft passes, and a dormant drafter."""

import functools

import pytest

from dspark_plugin.runtime.device.kernels import _on_host
from dspark_plugin.scheduler import Controller
from tests import sparing
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, note, server, speculation
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, p_value
from tests.sglang_engine.test_sparing import OUTPUTS, PROMPTS, ROWS, numbered, planning, rounds_of

SEEDED = [{"temperature": 1.5, "sampling_seed": seed, "max_new_tokens": 24} for seed in range(len(PROMPTS))]
ONE_GRAPH = "--max-running-requests=64", "--cuda-graph-bs-decode", 64


def light_when_told(folder):
    plan, observe, light, make_certain = (
        Controller.plan,
        Controller.observe,
        sparing.light_by_turns(),
        _on_host.make_certain,
    )
    Controller.plan = lambda *args: (light if (folder / "light").exists() else plan)(*args)
    Controller.observe = lambda *args: (note("first", drafts=sparing.first_drafts(args[1])), observe(*args))
    # The control takes the slots that a short pass left for draws from whatever logits lie there.
    _on_host.make_certain = lambda logits, tokens, drawn_slots, rows: make_certain(
        logits, tokens, drawn_slots.clamp(min=7 * (folder / "control").exists()), rows
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_light_passes_keep_the_text_and_the_law(ranks, steep, tmp_path):
    """With one rank they replay graphs of their own. Two run eagerly, with the rows of the LM head split."""
    flags, env = (ONE_GRAPH, {}) if ranks == 1 else (("--max-running-requests=16", "--tp-size=2"), EAGER)
    watching = [functools.partial(light_when_told, tmp_path), spies.on_passes]
    with server(*speculation(**steep), *flags, env=env, spies=watching) as sglang, sglang.counted() as count:
        seeded = sglang.generate(PROMPTS, SEEDED)
        assert sglang.generate(PROMPTS * 5) == OUTPUTS * 5  # so many answers put their tokens on the shortlist
        (tmp_path / "light").touch()
        assert sglang.generate(PROMPTS * 4) == OUTPUTS * 4
        sparing.check_each_light_pass_drafts_well([each["drafts"] for each in sglang.notes("first")])
        passes = {(each["tokens"] // each["requests"], each["replayed"]) for each in sglang.notes("drafter")}
        assert passes == {(slots, ranks == 1) for slots in (2, 4, 7)}
        assert sglang.generate(PROMPTS, SEEDED) == seeded
        if ranks == 1:
            assert p_value(sglang) > UNSEEDED_SIGNIFICANCE
            (tmp_path / "control").touch()
            assert p_value(sglang) < UNSEEDED_SIGNIFICANCE
    assert count["controller_errors"] == 0 < min(count["shortlist_steps"], count["short_pass_steps"])


def on_upkeep():
    from sglang.srt.models.dspark import DSparkDraftMixin

    write = DSparkDraftMixin.write_target_hidden_kv
    DSparkDraftMixin.write_target_hidden_kv = lambda *args, **given: (note("upkeep"), write(*args, **given))[1]


def test_a_dormant_request_costs_no_upkeep_and_leaves_no_hole_for_one_that_drafts(steep, tmp_path):
    row, told = ROWS[0], tmp_path / "dormant"
    long_prompt, rest = row["prompt_ids"] + row["output_ids"][:36], row["output_ids"][36:]
    watching = [functools.partial(planning, sparing.dormant_when_told, path=told), on_upkeep]
    with server(*speculation(**steep), env=EAGER, spies=watching) as sglang:
        told.touch()
        numbered(sglang, [[7]], 0, tokens=20)
        with sglang.counted() as dormant:
            assert numbered(sglang, [long_prompt], 1) == [rest]
            upkeep = len(sglang.notes("upkeep"))
            [again] = sglang.outputs([long_prompt], rid=["2"])
            assert len(sglang.notes("upkeep")) == upkeep
        told.unlink()
        numbered(sglang, [[7]], 3, tokens=4)
        [awake] = sglang.outputs([long_prompt], rid=["4"])
        rounds = rounds_of(sglang)
    assert dormant["dormant_steps"] == dormant["steps"] > 0 == dormant["verified_tokens"]
    assert again["output_ids"] == awake["output_ids"] == rest
    assert again["meta_info"]["cached_tokens"] > 0 == awake["meta_info"]["cached_tokens"]
    assert sparing.wrong_blocks(rounds[4], row, at_least=3) == 0
