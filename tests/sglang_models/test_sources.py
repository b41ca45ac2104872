"""Copies with no drafter, and DFlash, DFlash2, EAGLE-3 and MTP as sources beside copies."""

import pytest

from dspark_plugin.support import EngineError
from tests.families import checks
from tests.families.data import DFLASH_ROUNDS, EAGLE3, FAMILIES, dense_rows, dflash, rows_of
from tests.laws import NEW_TOKENS, SIGNIFICANCE, exact_law, skewed_prompt
from tests.sglang_engine.servers import NO_OVERLAP, server, speculation
from tests.sglang_models import served as shared
from tests.support import PAIRS, chi_square

COPY = "--speculative-algorithm=COPY"


def flags_of(options):
    return speculation(**options)[2:]


@pytest.mark.parametrize("version", [1, 2])
def test_dflash(version, tmp_path):
    flags = "--speculative-algorithm=DFLASH", f"--speculative-draft-model-path={dflash(tmp_path / 'd', version)}"
    with server(*flags, *flags_of(checks.gpu_like(tmp_path)), spies=[shared.forcing_plans]) as sglang:
        assert "the check at start passed" in sglang.startup_line
        (own := shared.served(sglang, dense_rows())).steer({"policy": "fixed"})
        assert [own.answer([row])["rounds"] for row in (own.rows[0], own.rows[-1])] == DFLASH_ROUNDS[version]
        own.steer({"policy": "auto"})
        assert own.answer(own.rows[-1:])["rounds"] < DFLASH_ROUNDS[version][-1]
        checks.check_each_policy(own)
        own.steer({"budget_fraction": 0.5})
        texts = sglang.generate([skewed_prompt()] * 400, {"temperature": 1, "max_new_tokens": NEW_TOKENS})
        assert chi_square(list(map(tuple, texts)), exact_law()) > SIGNIFICANCE
        shared.check_every_kind_of_step_with_retraction(sglang, own.rows)


@pytest.mark.parametrize("version", [1, 2])
def test_whole_blocks_of_dflash_take_the_rounds_of_sglangs_own_worker(version, tmp_path):
    drafter, rows = dflash(tmp_path / "d", version, from_anchor=False), dense_rows()[::7]
    flags = "--speculative-algorithm=DFLASH", f"--speculative-draft-model-path={drafter}", "--disable-decode-cuda-graph"
    greedy, rounds = {"temperature": 0, "max_new_tokens": checks.NEW_TOKENS}, []
    for own, spies in (([], []), (flags_of({"policy": "fixed"}), [shared.leaving_out_the_check])):
        with server(*flags, *own, spies=spies) as sglang:
            assert ("dspark-plugin" in sglang.log()) == bool(own)
            outputs = sglang.in_batches([row["prompt_ids"] for row in rows], 1, greedy)
        rounds.append([output["meta_info"]["spec_verify_ct"] for output in outputs])
    assert rounds[0] == rounds[1]
    assert rounds[0][0] < checks.NEW_TOKENS / 2


def eagle3(steps=4, topk=1):
    sizes = {"num-steps": steps, "eagle-topk": topk, "num-draft-tokens": steps + 1}
    return (
        "--speculative-algorithm=EAGLE3",
        f"--speculative-draft-model-path={EAGLE3}",
        *(f"--speculative-{name}={size}" for name, size in sizes.items()),
    )


def stepwise(name):
    """Its flags, its target, and rows of which the last repeats itself."""
    if name == "eagle3":
        return eagle3(), PAIRS / "qwen3/target", dense_rows()
    flags = "--speculative-algorithm=NEXTN", '--json-model-override-args={"mtp_num_hidden_layers": 1}'
    return flags, FAMILIES / "qwen3_5_text/target", rows_of("qwen3_5_text")


@pytest.mark.parametrize("name", ["eagle3", "mtp"])
def test_a_stepwise_drafter(name, tmp_path):
    flags, target, rows = stepwise(name)
    flags = *flags, "--cuda-graph-bs-decode", "1", "8"
    with server(*flags, target=target) as stock:
        assert "dspark-plugin" not in stock.log()
        greedy = {"temperature": 0, "max_new_tokens": checks.NEW_TOKENS}
        outputs = stock.in_batches([rows[0]["prompt_ids"], rows[-1]["prompt_ids"]], 1, greedy)
        stock_rounds = [output["meta_info"]["spec_verify_ct"] for output in outputs]
    spies = [shared.forcing_plans, *[shared.leaving_out_the_check] * (name == "mtp")]
    with server(*flags, *flags_of(checks.gpu_like(tmp_path)), target=target, spies=spies) as sglang:
        assert name == "mtp" or "the check at start passed" in sglang.startup_line
        (own := shared.served(sglang, rows)).steer({"policy": "fixed"})
        assert [own.answer([row])["rounds"] for row in (rows[0], rows[-1])] == stock_rounds
        own.steer({"policy": "auto"})
        count = own.answer(rows[-1:])
        assert count["replayed_steps"] >= count["rounds"] < stock_rounds[-1]
        checks.check_each_policy(own)
        if name == "eagle3":
            own.steer({"budget_fraction": 0.5})
            texts = sglang.generate([skewed_prompt()] * 400, {"temperature": 1, "max_new_tokens": NEW_TOKENS})
            assert chi_square(list(map(tuple, texts)), exact_law()) > SIGNIFICANCE
            seeded = [{"temperature": 1.5, "max_new_tokens": 24, "sampling_seed": seed} for seed in range(4)]
            drafted = sglang.generate([rows[0]["prompt_ids"]] * 4, seeded)
            own.steer({"policy": "plain"})
            assert drafted == sglang.generate([rows[0]["prompt_ids"]] * 4, seeded) != [drafted[0]] * 4
        shared.check_every_kind_of_step_with_retraction(sglang, rows)


@pytest.mark.parametrize("more", [[], ["--attention-backend=triton", NO_OVERLAP]], ids=["ragged", "one length"])
def test_copies_alone(more, tmp_path):
    with server(COPY, *more, *flags_of(checks.gpu_like(tmp_path)), spies=[shared.forcing_plans]) as sglang:
        assert "since there is no drafter" in sglang.startup_line
        assert "the check at start passed" in sglang.startup_line
        count = (own := shared.served(sglang, dense_rows())).answer(own.rows)
        assert 0 < count["accepted_tokens"] == count["copied_accepted_tokens"] < count["verified_tokens"]
        count = own.answer(own.rows[-1:])
        assert count["accepted_tokens"] > 2 * count["rounds"]
        with pytest.raises(EngineError, match="only copies"):
            own.steer({"policy": "fixed"})
        own.steer({"policy": "plain"})
        assert own.answer(own.rows)["verified_tokens"] == 0
        shared.only_copy(sglang)
        with sglang.counted() as count:
            texts = sglang.generate([skewed_prompt(1)] * 400, {"temperature": 1, "max_new_tokens": NEW_TOKENS})
    assert chi_square(list(map(tuple, texts)), exact_law(1)) > SIGNIFICANCE
    assert 0 < count["copied_accepted_tokens"] < count["copied_tokens"]


def test_copies_alone_on_a_hybrid_with_no_option():
    flags = COPY, "--max-running-requests=2"
    with server(*flags, target=FAMILIES / "qwen3_5_text/target") as sglang:
        assert "copies of up to 15 tokens" in sglang.startup_line
        assert "the check at start passed" in sglang.startup_line
        shared.served(sglang, rows_of("qwen3_5_text")).answer(rows_of("qwen3_5_text")[-2:])


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ([COPY, "--speculative-draft-model-path=x"], {}, "takes no --speculative-draft-model-path"),
        ([COPY, "--speculative-dspark-budget-fraction=0.5"], {}, "policy 'fixed' is for a drafter"),
        ([COPY], {"SGLANG_RAGGED_VERIFY_MODE": "static"}, "Use NGRAM instead"),
        (
            [
                "--speculative-algorithm=DFLASH",
                f"--speculative-draft-model-path={PAIRS / 'qwen3/target'}",
                *flags_of({"policy": "auto"}),
            ],
            {},
            "only stock DFLASH runs",
        ),
        (["--speculative-algorithm=NGRAM", *flags_of({"policy": "auto"})], {}, "DSPARK, COPY, DFLASH"),
        ([*eagle3(topk=2), *flags_of({"policy": "auto"})], {}, "it drafts a tree"),
        ([*eagle3(), *flags_of({"draft_window": 64})], {}, "--speculative-dspark-draft-window is for a DSpark"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, env, said):
    with pytest.raises(EngineError) as refusal, server(*flags, env=env):
        pass
    assert said in refusal.value.whole_log
