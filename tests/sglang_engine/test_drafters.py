"""Every dialect in SGLang, against DeepSpec, speculators and the reference decoder."""

import gc
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import expit

from dspark_plugin.decoding import Decoder
from dspark_plugin.support import CONTROL_ROUTE
from tests import drafter_keys, registries, spellings
from tests.sglang_engine import spies
from tests.sglang_engine.servers import server, speculation, with_sglang
from tests.support import (
    PAIRS,
    SPECULATORS,
    SPECULATORS_DRAFTERS,
    expected,
    in_dialect,
    interleaved,
    padded_drafter,
    speculators_blocks,
    with_config,
    with_tensors,
)


def check_rounds(sglang, rows):
    with sglang.counted() as count:
        assert sglang.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
    assert count["rounds"] == sum(len(row["accepted_drafts_per_round"]) for row in rows)


@pytest.mark.parametrize(("dialect", "name"), [("specforge", "gated"), ("speculators", "rnn")])
def test_another_dialect_takes_the_same_rounds_with_the_same_confidences(dialect, name, tmp_path):
    source, rows = PAIRS / f"qwen3/drafter-{name}", expected(name)[:3]
    [wanted] = Decoder(PAIRS / "qwen3/target", source, device="cpu").generate([rows[0]["prompt_ids"]], policy="fixed")
    drafter = in_dialect(dialect, source, tmp_path / "d")
    with server(*speculation(drafter, policy="fixed"), spies=[spies.on_controller]) as sglang:
        check_rounds(sglang, rows[:1])
        found = [logits for outcome in sglang.notes("outcome") for logits in outcome["confidence_logits"]]
        check_rounds(sglang, rows)
    assert expit(found) == pytest.approx(expit(wanted.confidence_logits_per_round), abs=1e-4)


def test_a_drafter_with_no_head_of_either_kind_is_scheduled(tmp_path, steep):
    drafter, rows = in_dialect("dflash", PAIRS / "qwen3/drafter-parallel", tmp_path / "d"), expected("parallel")
    with server(*speculation(drafter, **steep)) as sglang, sglang.counted() as count:
        assert sglang.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
    assert 0 < count["accepted_tokens"] <= count["verified_tokens"] < count["proposed_tokens"]


def lose_the_ids_that_were_loaded():
    """As when the weights' memory is released and resumed, and an update then brings only parameters."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    def integers():
        return {id(each): each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.int64}

    def noted(runner):
        before = integers()
        load(runner)
        loaded.extend(each for key, each in integers().items() if key not in before)

    load, loaded, ModelRunner.load_model = ModelRunner.load_model, [], noted
    spies.once_started(lambda scheduler: [each.fill_(10**9) for each in loaded])


@pytest.mark.parametrize("name", SPECULATORS_DRAFTERS)
def test_a_checkpoint_from_speculators_drafts_what_it_drafts_there(name):
    flags = *speculation(SPECULATORS / name, policy="fixed"), "--disable-overlap-schedule"
    with server(*flags, spies=[spies.on_drafts, lose_the_ids_that_were_loaded]) as sglang:
        # Within the sliding window, at whose far edge the engines and speculators differ.
        for wanted in [block for block in speculators_blocks(name) if len(block["ids"]) < 20]:
            before = len(sglang.notes("block"))
            assert (
                sglang.generate([wanted["ids"][:-1]], {"temperature": 0, "max_new_tokens": 2})[0][0]
                == wanted["ids"][-1]
            )
            block = sglang.notes("block")[before]
            assert block["tokens"] == [wanted["tokens"]]
            assert np.array(block["confidences"][0]) == pytest.approx(expit(wanted["confidence_logits"]), abs=1e-4)
        sampled = sglang.generate([expected()[0]["prompt_ids"]] * 4, {"temperature": 1, "max_new_tokens": 8})
        assert [len(ids) for ids in sampled] == [8] * 4


@pytest.mark.parametrize("flags", [[], ["--tp-size=2"]], ids=str)
def test_a_gemma_4_drafter_takes_deepspecs_rounds_with_the_same_confidences(flags, steep):
    pair, rows = (PAIRS / "gemma4/target", PAIRS / "gemma4/drafter-markov"), expected("markov", "gemma4")
    [wanted] = Decoder(*pair, device="cpu").generate([rows[0]["prompt_ids"]], policy="fixed")
    launch = *speculation(pair[1], policy="fixed", control=True, **steep), *flags
    with server(*launch, target=pair[0], spies=[spies.on_controller]) as sglang:
        check_rounds(sglang, rows[:1])
        found = [logits for outcome in sglang.notes("outcome") for logits in outcome["confidence_logits"]]
        check_rounds(sglang, rows)
        sglang.post(CONTROL_ROUTE, {"policy": "auto"})
        assert sglang.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
    assert expit(found) == pytest.approx(expit(wanted.confidence_logits_per_round), abs=1e-4)


@pytest.mark.parametrize("key", ["is_neox_style", "rope_is_neox_style"])
def test_interleaved_rope_and_omitted_keys(key, tmp_path):
    keys = {key: False, "confidence_head_with_markov": None, "markov_rank": None}
    drafter = interleaved(PAIRS / "qwen3/drafter-markov", tmp_path / "d", **keys)
    with server(*speculation(drafter, policy="fixed")) as sglang:
        check_rounds(sglang, expected()[:4])


def walk_the_registry():
    from sglang.srt.models import registry

    from sglang_ext.models import _checkpoints

    # From the files, since some of these modules cannot be imported without a GPU.
    sources = "\n".join(path.read_text() for path in Path(registry.__file__).parent.rglob("*.py"))
    entries = " ".join(re.findall(r"^EntryClass = (?:\[.*?\]|\w+)", sources, re.MULTILINE | re.DOTALL))
    left = registries.check_families("SGLang", set(re.findall(r"\w+", entries)))
    left.remove("DFlash2DraftModel")  # the plugin serves it with a head of its own, which `test_dflash` runs
    for name in left:
        with tempfile.TemporaryDirectory() as folder:
            drafter = with_config(PAIRS / "qwen3/drafter-markov", Path(folder, "d"), architectures=[name])
            _checkpoints._served[str(drafter)] = None, "auto"
            assert _checkpoints.parse_config(lambda *_: mock.sentinel.stock, None, drafter) is mock.sentinel.stock


def test_every_drafter_in_the_registry_is_ours_or_left_as_sglang_reads_it():
    with_sglang(walk_the_registry)


def test_a_family_of_sglangs_own_drafts_as_in_stock_and_is_scheduled(tmp_path):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", architectures=["LingDSparkModel"])
    prompts = [row["prompt_ids"] for row in expected()[:4]]

    def rounds(sglang):
        return [(each["output_ids"], each["meta_info"]["spec_verify_ct"]) for each in sglang.outputs(prompts)]

    with server(*speculation(drafter), env={"DSPARK_PLUGIN": "off"}) as stock:
        wanted = rounds(stock)
    with server(*speculation(drafter, policy="fixed", control=True)) as sglang:
        assert rounds(sglang) == wanted
        sglang.post(CONTROL_ROUTE, {"policy": "auto"})
        assert sglang.generate(prompts) == [ids for ids, _ in wanted]


def test_a_drafter_whose_confidence_head_is_missing_still_serves_as_in_stock(tmp_path):
    dropped = ["confidence_head.proj.weight", "confidence_head.proj.bias"]
    drafter = with_tensors(with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d"), drop=dropped)
    with server(*speculation(drafter, policy="fixed")) as sglang:
        check_rounds(sglang, expected()[:3])
        assert "missing: confidence_head.proj.bias" in sglang.log()


def test_a_padded_vocabulary_is_narrowed_and_drafts_the_same(tmp_path):
    drafter, rows = padded_drafter(tmp_path / "d")
    with server(*speculation(drafter, policy="fixed"), spies=[spies.on_draft_widths]) as sglang:
        check_rounds(sglang, rows)
        with sglang.counted() as count:
            sglang.generate([row["prompt_ids"] for row in rows], {"temperature": 0.3, "max_new_tokens": 64})
        assert count["accepted_tokens"] > 0.3 * count["rounds"]
        assert {noted["rows"] for noted in sglang.notes("width")} == {426}


def test_every_key_that_the_drafter_classes_read_is_honoured_or_refused():
    modules = (
        "models/dflash",
        "models/dspark",
        "speculative/dflash_utils",
        "speculative/dspark_components/dspark_config",
    )
    drafter_keys.check_keys("sglang", *(f"srt/{name}.py" for name in modules))


def test_other_spellings_take_the_reference_decoders_rounds_and_another_target_is_named(tmp_path):
    drafter, rows = spellings.for_another_target(tmp_path, expected()[:4])
    with server(*speculation(drafter, policy="fixed"), "--cuda-graph-bs-decode", 4) as sglang:
        assert "made for a/b" in sglang.log()
        check_rounds(sglang, rows)
