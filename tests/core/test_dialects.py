import json
import random

import pytest

from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._dialects import describe_config
from dspark_plugin.support._errors import InputError
from tests.core.test_files import damaged
from tests.support import PAIRS, SHARED, SPECULATORS

DEEPSPEC = json.loads((PAIRS / "qwen3/drafter-markov/config.json").read_text())
GEMMA = json.loads((PAIRS / "gemma4/drafter-markov/config.json").read_text())
MASKS_PREDICT = json.loads((SPECULATORS / "masks-predict/config.json").read_text())
V4 = {"model_type": "deepseek_v4", "hidden_size": 64, "vocab_size": 100, "num_hidden_layers": 9} | {
    "dspark_block_size": 5,
    "dspark_noise_token_id": 99,
    "dspark_target_layer_ids": [6, 7, 8],
    "dspark_markov_rank": 16,
}


def summary(description):
    return tuple(
        getattr(description, name)
        for name in ("dialect", "block_size", "sample_from_anchor", "target_layer_ids", "head")
    )


def test_speculators_counts_taps_from_one_and_the_anchor_in_its_block():
    description = describe_config(MASKS_PREDICT, "c")
    assert summary(description) == ("speculators", 5, False, (1,), "rnn")
    assert (description.backbone.windows, description.backbone.causal) == ((24, None), (True, False))


def test_a_silent_speculators_config_is_judged_by_its_proposal():
    assert not describe_config(MASKS_PREDICT | {"sample_from_anchor": None}, "c").sample_from_anchor
    assert describe_config(MASKS_PREDICT | {"sample_from_anchor": None, "block_size": 5}, "c").sample_from_anchor


def test_deepseek_v4_is_described_from_the_targets_config():
    description = describe_config(V4, "c")
    assert summary(description) == ("deepseek-v4", 5, True, (6, 7, 8), "vanilla")
    assert (description.mask_token_id, description.markov_rank, description.backbone) == (99, 16, None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (MASKS_PREDICT | {"target_layer_ids": [2]}, r"'target_layer_ids' \[2\] contradicts 'aux_hidden.*to \[1\]"),
        (MASKS_PREDICT | {"block_size": 5}, "'sample_from_anchor' is false.*'speculative_tokens' is 5"),
        (MASKS_PREDICT | {"hidden_size": 64}, "'hidden_size' is 64, but 'transformer_layer_config.hidden_size' is 128"),
        (DEEPSPEC | {"dflash_config": {"markov_rank": 8}}, "'markov_rank' is 32, but 'dflash_config.markov_rank' is 8"),
        (DEEPSPEC | {"rope_theta": 5}, "'rope_theta' is 5, but 'rope_parameters.rope_theta'"),
        (DEEPSPEC | {"markov_rank": 0}, "'confidence_head_with_markov' is true, but 'markov_rank' is 0"),
        (DEEPSPEC | {"markov_head_type": "lstm"}, "vanilla, gated or rnn"),
        (DEEPSPEC | {"mask_token_id": None}, "'mask_token_id' is missing"),
        (DEEPSPEC | {"mask_token_id": 640}, "outside a 'vocab_size'"),
        (DEEPSPEC | {"target_layer_ids": [1, 4]}, "'num_target_layers' is 4"),
        (DEEPSPEC | {"num_hidden_layers": 3}, "'layer_types' lists 2 layers"),
        (DEEPSPEC | {"layer_types": ["sliding_attention"] * 2}, "'sliding_window' is missing"),
        (DEEPSPEC | {"dflash_config": {"attention_mode": "mla"}}, "only 'gqa'"),
        (DEEPSPEC | {"architectures": ["Qwen3ForCausalLM"]}, "Is it the target"),
    ],
)
def test_a_contradiction_names_its_keys(config, message):
    with pytest.raises(InputError, match=message):
        describe_config(config, "config.json")


@pytest.mark.parametrize("config", [DEEPSPEC, GEMMA, MASKS_PREDICT, V4], ids=["deepspec", "gemma", "speculators", "v4"])
def test_a_damaged_config_is_described_or_refused_by_name(config):
    rng, refusals = random.Random(0), []
    for _ in range(1500):
        try:
            describe_config(config | one_damaged_key(rng, config), "c.json")
        except InputError as error:
            refusals.append(str(error))
    assert len(refusals) > 200
    assert all(refusal.startswith("c.json") for refusal in refusals)


def one_damaged_key(rng, config):
    key = rng.choice(list(config))
    return {key: damaged(rng, config[key])}


@pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
def test_published_configs():
    def read(name):
        return Checkpoint(str(SHARED / "field/drafters" / f"{name}.json")).description()

    five = (1, 9, 17, 25, 33)
    assert summary(read("dspark_qwen3_8b_block7.config")) == ("deepspec", 7, True, five, "vanilla")
    assert summary(read("specforge-qwen3-4b-dspark")) == ("specforge", 7, True, five, "vanilla")
    assert summary(read("specforge-qwen3-8b-dflash")) == ("specforge", 15, False, five, "none")
    assert summary(read("DeepSeek-V4-Flash-0731.config")) == ("deepseek-v4", 5, True, (40, 41, 42), "vanilla")
    assert read("specforge-qwen3.6-27b-dspark").backbone.rope_parameters["rope_theta"] == 1e7
    gemma = read("dspark_gemma4_12b_block7.config").backbone
    assert (gemma.head_dim, gemma.num_key_value_heads, gemma.rope_parameters["rope_type"]) == (512, 1, "proportional")
    with pytest.raises(InputError, match=r"Set 'target_layer_ids' to \[1, 13, 24\]"):
        read("Qwen3-0.6B-DSpark.config")
