"""Real steps with experts, recurrent layers and latent attention, on SGLang's own model classes and Triton kernels."""

import functools

import pytest

from tests.families import checks
from tests.families.data import FAMILIES, HYBRIDS, NAMES, rows_of
from tests.laws import SIGNIFICANCE
from tests.marks import thorough_but
from tests.sglang_engine.servers import EAGER, server, speculation
from tests.sglang_models import served as shared
from tests.support import chi_square


def serving(family, options, *flags, **more):
    # Each graph is run three times before it is captured, so there are few. Latent attention needs this back end.
    flags = "--cuda-graph-bs-decode", "1", "8", *flags, *["--attention-backend=triton"] * (family == "deepseek_v3")
    return server(
        *speculation(FAMILIES / family / "drafter", **options), *flags, target=FAMILIES / family / "target", **more
    )


@pytest.mark.parametrize("family", thorough_but(NAMES, *{*NAMES} - {"qwen3_next"}))
def test_under_graphs(family, tmp_path):
    is_slow = family in HYBRIDS  # the check takes a minute in the interpreter; the test of copies alone has it
    spies = [shared.forcing_plans, *[shared.leaving_out_the_check] * is_slow]
    with serving(family, checks.gpu_like(tmp_path), spies=spies) as sglang:
        assert is_slow or "the check at start passed" in sglang.startup_line
        checks.check_each_policy(own := shared.served(sglang, rows_of(family)))
        shared.check_every_kind_of_step_with_retraction(sglang, own.rows)
        has_trees = "trees where they pay" in sglang.startup_line
        assert has_trees == (family not in ("nemotron_h", "deepseek_v3"))
        if has_trees:
            shared.check_trees(sglang, own.rows)
        shared.only_copy(sglang)
        with sglang.counted() as count:
            checks.check_a_long_copy(own, 7)
        [again] = sglang.outputs([own.rows[-1]["prompt_ids"]])
    assert again["output_ids"] == own.rows[-1]["output_ids"]
    assert again["meta_info"]["cached_tokens"] > 0 < count["replayed_steps"]


@pytest.mark.parametrize("family", thorough_but(NAMES, "qwen3_5_text"))
def test_eagerly(family, tmp_path):
    spies = [shared.forcing_plans, shared.leaving_out_the_check]
    with serving(family, checks.gpu_like(tmp_path), "--disable-decode-cuda-graph", spies=spies) as sglang:
        shared.check_every_kind_of_step_with_retraction(sglang, rows_of(family))


def keeping_the_first_slots_state():
    from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2

    commit = DSparkWorkerV2._commit_target_mamba_states_after_verify
    DSparkWorkerV2._commit_target_mamba_states_after_verify = functools.wraps(commit)(
        lambda worker, **given: commit(worker, **given | {"accept_lens": given["accept_lens"].clamp(max=1)})
    )


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_control_the_state_of_the_wrong_slot_gives_other_text(family):
    rows, spies = rows_of(family)[:3], [keeping_the_first_slots_state, shared.leaving_out_the_check]
    with serving(family, {"policy": "fixed"}, spies=spies, env=EAGER) as sglang:
        outputs = sglang.generate([row["prompt_ids"] for row in rows], {"temperature": 0, "max_new_tokens": 21})
    assert outputs != [row["output_ids"] for row in rows]


def test_sampled_output_of_a_hybrid_keeps_the_law():
    prompt, law = checks.open_prompt_and_law("qwen3_5_text")
    flags, spies = ("--disable-radix-cache", "--random-seed=0"), [shared.leaving_out_the_check]
    with serving("qwen3_5_text", {"budget_fraction": 0.3}, *flags, spies=spies, env=EAGER) as sglang:
        with sglang.counted() as count:
            texts = sglang.generate([prompt] * 150, {"temperature": 1, "max_new_tokens": 4})
        colder = sglang.generate([prompt] * 80, {"temperature": 0.3, "max_new_tokens": 4})
    assert chi_square(list(map(tuple, texts)), law) > SIGNIFICANCE > chi_square(list(map(tuple, colder)), law)
    assert 0 < count["accepted_tokens"] < count["verified_tokens"]
