"""Others' checkpoints: what changes a drafter's sums is honoured, or refused by name."""

import json

import pytest
import torch

from dspark_plugin.cli import main
from dspark_plugin.decoding import Decoder, InputError
from dspark_plugin.drafter import describe_for, weights_fingerprint
from dspark_plugin.drafter._engine_keys import ENGINE_KEYS
from tests import spellings
from tests.support import PAIRS, expected, with_config, write_json

TARGET, ROWS = PAIRS / "qwen3/target", expected("gated")
CONFIG = json.loads((spellings.SOURCE / "config.json").read_text())


def rounds(drafter):
    found = Decoder(TARGET, drafter, device="cpu").generate(
        [row["prompt_ids"] for row in ROWS], policy="fixed", max_new_tokens=96
    )
    return [each.accepted_drafts_per_round for each in found]


def doctor(capsys, *flags):
    status = main(["doctor", *map(str, flags)])
    return status, " ".join(" ".join(capsys.readouterr()).split())


@pytest.mark.parametrize("name", spellings.SAME)
def test_another_spelling_takes_the_same_rounds(name, tmp_path):
    drafter = spellings.respelt(tmp_path / "d", spellings.SAME[name])
    assert rounds(drafter) == [row["accepted_drafts_per_round"] for row in ROWS]


def test_control_sinks_that_take_a_share_change_the_rounds(tmp_path):
    assert rounds(spellings.all_at_once(tmp_path / "d")) != [row["accepted_drafts_per_round"] for row in ROWS]


@pytest.mark.parametrize(("engine", "key"), [(engine, key) for engine, keys in ENGINE_KEYS.items() for key in keys])
def test_a_key_that_one_engine_computes_is_left_to_it_and_refused_elsewhere(engine, key, tmp_path):
    config, warnings = CONFIG | {"dflash_config": {key: False if ENGINE_KEYS[engine][key] is True else 3}}, []
    assert describe_for(engine, config, "d", lambda *given: warnings.append(given)) is None
    assert key in str(warnings)
    with pytest.raises(InputError, match=f"'{key}'.*serve this drafter with {engine}"):
        describe_for(*ENGINE_KEYS.keys() - {engine}, config, "d", print)
    with pytest.raises(InputError, match=f"'{key}'.*only {engine}"):
        Decoder(TARGET, with_config(spellings.SOURCE, tmp_path / "d", **config))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"embedding": torch.zeros(CONFIG["hidden_size"]), "mask_token_id": 9}, "for the mask token 9"),
        ({"embedding": torch.zeros(7, CONFIG["hidden_size"]), "per_position": True}, "per_position"),
        ({"embedding": print}, "holds no 'embedding'"),
    ],
)
def test_a_masks_file_that_cannot_be_used_is_named(saved, message, tmp_path, capsys):
    torch.save(saved, f"{with_config(spellings.SOURCE, tmp_path / 'd')}/mask_embedding.pt")
    status, said = doctor(capsys, "--drafter", tmp_path / "d")
    assert (status, message in said) == (1, True)


def test_a_lost_rope_theta_is_named_with_the_targets_value(tmp_path, capsys):
    theta = CONFIG["rope_parameters"]["rope_theta"]
    drafter = with_config(spellings.SOURCE, tmp_path / "d", rope_parameters={"rope_theta": theta / 300})
    status, said = doctor(capsys, "--target", TARGET, "--drafter", drafter)
    assert (status, f"Set 'rope_theta' to {theta:.0f} " in said, "another target" in said) == (1, True, False)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("config", {"architectures": ["LlamaForCausalLMEagle3"]}, "an EAGLE-3 head"),
        ("config", {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "draft_vocab_size": 9}, "EAGLE-3"),
        ("config", {"speculators_model_type": "eagle3", "architectures": ["Speculator"]}, "method eagle3"),
        ("config", {"architectures": ["DeepseekV3ForCausalLMNextN"]}, "an MTP head"),
        ("config", {"architectures": ["GlmForCausalLM"], "num_nextn_predict_layers": 1}, "an MTP head of its own"),
        ("config", {"architectures": ["MuseGlimmerAssistantModel"]}, "only vLLM and SGLang can run"),
        ("adapter_config", {"peft_type": "LORA", "base_model_name_or_path": "a/b"}, "a LoRA adapter for a/b"),
    ],
)
def test_what_is_no_dspark_drafter_is_named_for_what_it_is(name, config, words, tmp_path, capsys):
    write_json(tmp_path / f"{name}.json", config)
    status, said = doctor(capsys, "--drafter", tmp_path)
    assert (status, words in said, "Is it the target?" in said) == (2, True, False)


def test_a_drafter_that_records_another_target_points_to_training_and_to_copies(tmp_path, capsys):
    for weights, warns in ((weights_fingerprint(str(TARGET)), False), ("0" * 16, True)):
        drafter = with_config(spellings.SOURCE, tmp_path / weights, trained_for={"name": "a/b", "weights": weights})
        said = doctor(capsys, "--static", "--target", TARGET, "--drafter", drafter)[1]
        assert [words in said for words in ("made for a/b", "`dspark train`", "copies alone")] == [warns] * 3
