"""Every head and dialect in vLLM, against DeepSpec, speculators and the reference decoder."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file
from vllm import ModelRegistry, SamplingParams

from dspark_plugin.decoding import Decoder
from dspark_plugin.scheduler._controller import Controller
from tests import drafter_keys, registries, spellings
from tests.support import (
    PAIRS,
    REFERENCE_DRAFTERS,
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
from tests.vllm_engine.engines import configure, counted, engine, speculation
from vllm_ext.launch._checkpoints import _describe

FIXED = {"policy": "fixed"}


@pytest.fixture
def outcomes(monkeypatch):
    seen = []
    monkeypatch.setattr(
        Controller, "observe", lambda self, outcome: seen.extend([outcome] if len(outcome.proposed) else [])
    )
    return seen


def check_rounds(vllm, rows):
    with counted() as count:
        assert vllm.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
    assert count["rounds"] == sum(len(row["accepted_drafts_per_round"]) for row in rows)


@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_tokens_rounds_and_confidences(family, name, outcomes):
    rows = expected(name, family)
    reference = Decoder(PAIRS / family / "target", PAIRS / family / f"drafter-{name}", device="cpu")
    with engine(speculation(name, family, FIXED), family=family) as vllm:
        check_rounds(vllm, rows)
        for wanted in reference.generate([row["prompt_ids"] for row in rows[:3]], policy="fixed"):
            outcomes.clear()
            vllm.generate([wanted.prompt_ids])
            found = np.concatenate([outcome.confidence_logits for outcome in outcomes])
            assert sigmoid(found) == pytest.approx(sigmoid(wanted.confidence_logits_per_round), abs=1e-4)


def sigmoid(logits):
    return 1 / (1 + np.exp(-np.array(logits)))


@pytest.mark.parametrize(
    ("dialect", "name"),
    [
        ("specforge", "markov"),
        ("specforge", "gated"),
        ("speculators", "markov"),
        ("speculators", "rnn"),
        ("dflash", "parallel"),
    ],
)
def test_every_dialect_takes_the_same_rounds(dialect, name, tmp_path):
    drafter = in_dialect(dialect, PAIRS / f"qwen3/drafter-{name}", tmp_path / "d")
    with engine({"method": "dspark", "model": drafter, "speculator_options": FIXED}) as vllm:
        check_rounds(vllm, expected(name)[: 1 if dialect == "dflash" else 3])


@pytest.mark.parametrize("name", SPECULATORS_DRAFTERS)
def test_a_checkpoint_from_speculators_drafts_what_it_drafts_there(name):
    with engine({"model": str(SPECULATORS / name), "speculator_options": FIXED}, async_scheduling=False) as vllm:
        # Within the sliding window, at whose far edge vLLM and speculators differ.
        for wanted in [block for block in speculators_blocks(name) if len(block["ids"]) < 20]:
            vllm.llm.llm_engine.add_request(
                "0", {"prompt_token_ids": wanted["ids"][:-1]}, SamplingParams(temperature=0)
            )
            assert vllm.llm.llm_engine.step()[0].outputs[0].token_ids[-1] == wanted["ids"][-1]
            speculator = vllm.runner.speculator
            assert speculator.draft_tokens[0].tolist() == wanted["tokens"]
            assert speculator.draft_token_confidence_probs[0].numpy() == pytest.approx(
                sigmoid(wanted["confidence_logits"]), abs=1e-4
            )
            while vllm.llm.llm_engine.has_unfinished_requests():
                vllm.llm.llm_engine.step()


@pytest.mark.parametrize("name", ["gated", "rnn", "parallel"])
@pytest.mark.parametrize(
    "how", [{"dspark_draft_topk": 640}, {"draft_sample_method": "probabilistic"}], ids=["top-k", "sampled"]
)
def test_the_speculators_other_paths_take_the_same_rounds(name, how):
    with engine(speculation(name, options=FIXED, **how)) as vllm:
        check_rounds(vllm, expected(name)[:3])


def test_a_dflash_checkpoint_is_ours_only_by_name_and_is_scheduled_from_the_estimator(tmp_path, steep, plugin_log):
    drafter, rows = in_dialect("dflash", PAIRS / "qwen3/drafter-parallel", tmp_path / "d"), expected("parallel")[:3]
    assert configure({"model": drafter, "num_speculative_tokens": 7}).speculative_config.method == "dflash"
    with engine(speculation(options=steep, model=drafter)) as vllm, counted() as count:
        few = SamplingParams(temperature=0, max_tokens=12)  # the estimator's kernels are interpreted
        assert vllm.generate([row["prompt_ids"] for row in rows], few) == [row["output_ids"][:12] for row in rows]
    assert "acceptance estimator" in plugin_log[0]
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]


def test_a_plain_vanilla_drafter_keeps_vllms_own_class():
    assert configure(speculation()).speculative_config.draft_model_config.architecture == "Qwen3DSparkModel"


def test_a_missing_tensor_stops_the_launch(tmp_path):
    drafter = with_tensors(with_config(PAIRS / "qwen3/drafter-rnn", tmp_path / "d"), drop=["confidence_head.proj.bias"])
    with pytest.raises(ValueError, match=r"missing: confidence_head\.proj\.bias"), engine(speculation(model=drafter)):
        pass


def test_a_contradictory_config_that_stock_vllm_serves_only_gets_a_warning(tmp_path, plugin_log):
    drafter = with_config(SPECULATORS / "anchor-predicts", tmp_path / "d", target_layer_ids=[1, 3])
    assert configure({"method": "dspark", "model": drafter}).speculative_config.method == "dspark"
    assert "Set 'target_layer_ids' to [0, 2]" in plugin_log[0]


@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_a_padded_vocabulary_is_narrowed_and_drafts_the_same(method, tmp_path):
    drafter, rows = padded_drafter(tmp_path / "d")
    spec = {"method": "dspark", "model": drafter, "draft_sample_method": method, "speculator_options": FIXED}
    with engine(spec) as vllm:
        model = vllm.runner.speculator.model
        assert model.lm_head.org_vocab_size == model.model.markov_head.markov_w2.org_vocab_size == 426
        check_rounds(vllm, rows)
        with counted() as count:
            vllm.generate([row["prompt_ids"] for row in rows], SamplingParams(temperature=0.3, max_tokens=64, seed=0))
        assert count["accepted_tokens"] > 0.3 * count["rounds"]
        model.load_weights(load_file(f"{drafter}/model.safetensors").items())  # an update, at full size
        check_rounds(vllm, rows[:1])


@pytest.mark.parametrize("name", ["markov", "gated", "rnn"])
def test_weights_may_arrive_in_parts_as_a_trainer_sends_them(name):
    """The drafter starts from dummies, so no load is ever of the whole of it."""
    tensors = list(load_file(PAIRS / f"qwen3/drafter-{name}/model.safetensors").items())
    loaded = []
    for parts, load in ((1, {}), (5, {"draft_load_config": {"load_format": "dummy"}})):
        with engine(speculation(name, options=FIXED, **load), enforce_eager=True) as vllm:
            drafter = vllm.runner.speculator.model
            for first in range(parts):
                drafter.load_weights(tensors[first::parts])
            loaded.append({key: tensor.tolist() for key, tensor in drafter.state_dict().items()})
            del loaded[-1]["model.mask_embedding"]  # vLLM's placeholder, which no checkpoint holds and nothing reads
    assert loaded[0] == loaded[1]


@pytest.mark.parametrize("key", ["rope_is_neox_style", "is_neox_style"])
def test_interleaved_rope_and_omitted_keys(key, tmp_path):
    keys = {key: False, "confidence_head_with_markov": None, "markov_rank": None}
    drafter = interleaved(PAIRS / "qwen3/drafter-markov", tmp_path / "d", **keys)
    with engine(speculation(options=FIXED, model=str(drafter))) as vllm:
        check_rounds(vllm, expected()[:4])


def test_every_drafter_in_the_registry_is_ours_or_left_as_vllm_reads_it(tmp_path):
    for name in registries.check_families("vLLM", ModelRegistry.get_supported_archs()):
        model = str(with_config(PAIRS / "qwen3/drafter-markov", tmp_path / name, architectures=[name]))
        spec = SimpleNamespace(
            method="dspark", model=model, revision=None, draft_model_config=SimpleNamespace(model=model)
        )
        assert _describe(spec) is None


def test_every_key_that_the_drafter_classes_read_is_honoured_or_refused():
    drafter_keys.check_keys(
        "vllm", *(f"model_executor/models/{name}.py" for name in ("qwen3_dflash", "qwen3_dspark", "gemma4_dspark"))
    )


def test_other_spellings_take_the_reference_decoders_rounds_and_another_target_is_named(tmp_path, plugin_log):
    drafter, rows = spellings.for_another_target(tmp_path, expected()[:4])
    with engine(speculation(options=FIXED, model=drafter)) as vllm:
        assert "made for a/b" in "".join(plugin_log)
        check_rounds(vllm, rows)
