"""The reference decoder and the commands, on targets with experts, recurrent layers and latent attention."""

import functools
import json

import pytest
from transformers import AutoConfig

from dspark_plugin import cli
from dspark_plugin.commands.train._recipe import Recipe, drafter_config
from dspark_plugin.decoding import Decoder, _passes
from tests.families.data import FAMILIES, rows_of
from tests.families.make import CONFIGS

FOLDING = ["qwen3_next", "qwen3_5_text", "nemotron_h", "deepseek_v4"]


@functools.cache
def decoder(family):
    return Decoder(FAMILIES / family / "target", FAMILIES / family / "drafter", device="cpu")


def generate(family, **options):
    return list(decoder(family).generate([row["prompt_ids"] for row in rows_of(family)], max_new_tokens=48, **options))


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_output_is_that_of_transformers(family, steep):
    for options in ({"budget_fraction": 0.5}, {"profile": steep["profile"]}):
        runs = generate(family, **options)
        assert [run.output_ids for run in runs] == [row["output_ids"] for row in rows_of(family)]
        accepted = sum(sum(run.accepted_drafts_per_round) for run in runs)
        assert 0 < accepted < sum(sum(run.verified_drafts_per_round) for run in runs)


@pytest.mark.parametrize("family", FOLDING)
def test_control_a_state_that_keeps_rejected_drafts_gives_other_text(family, monkeypatch):
    monkeypatch.setattr(_passes.SeparatePasses, "_cache_up_to", lambda passes, row, length: passes._tried[row][0])
    assert [run.output_ids for run in generate(family, policy="fixed")] != [
        row["output_ids"] for row in rows_of(family)
    ]


@pytest.mark.parametrize("family", CONFIGS)
def test_prompts_of_unlike_lengths_are_answered_together_as_alone(family):
    rows = rows_of(family)
    assert decoder(family)._target.answer([row["prompt_ids"] for row in rows], 48) == [r["output_ids"] for r in rows]


@pytest.mark.parametrize("family", CONFIGS)
def test_train_eval_and_the_doctor(family, tmp_path, capsys):
    prompts, drafter = tmp_path / "prompts.jsonl", tmp_path / "drafter"
    prompts.write_text("\n".join(json.dumps({"prompt": row["prompt_ids"]}) for row in rows_of(family)[:6]))
    given = [f"--target={FAMILIES / family / 'target'}", f"--prompts={prompts}"]
    assert cli.main(["train", *given, f"--out={drafter}", "--steps=25", "--layers=1", "--answers-per-prompt=1"]) == 0
    capsys.readouterr()
    assert cli.main(["eval", *given, f"--drafter={drafter}", "--temperature=0", "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert run["accepted_length"] > 2
    assert cli.main(["doctor", *given, f"--drafter={drafter}"]) == 0


@pytest.mark.parametrize(("family", "heads"), [("deepseek_v3", 32), ("deepseek_v4", 32)])
def test_a_drafter_for_latent_attention_has_ordinary_heads(family, heads):
    config = drafter_config(Recipe(target=family, prompts=""), AutoConfig.for_model(family), 0)
    assert [config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")] == [heads, 8, 128]
