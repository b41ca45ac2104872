"""`dspark train` on an agent's traffic: long prompts, logged answers, an adapter, and a limit on time."""

import functools
import json
import time

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from dspark_plugin.cli import main
from dspark_plugin.commands.train import _held_out, _loss
from dspark_plugin.decoding import Decoder, Target, _passes, _plain
from dspark_plugin.drafter import weights_fingerprint
from dspark_plugin.support.reports import _heartbeat
from tests.logs import user
from tests.reference.test_training import QWEN3, SHORT, private_folder
from tests.support import PAIRS, expected, with_config, write_json

ROWS = expected()


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_held_out, "_ROUNDS", 50)

    def run(out, rows, *flags):
        log = write_json(tmp_path / f"{out}.json", rows)
        given = f"--target={QWEN3}", f"--prompts={log}", f"--out={tmp_path / out}", "--json", "--keep-answers"
        assert main(["train", *given, *SHORT, *flags]) == 0
        facts, said = capsys.readouterr()
        stored = np.load(private_folder(tmp_path / out) / "answers/0.npy").tolist()
        return json.loads(facts), [(row[2 : 2 + row[0]], row[2 + row[0] :][: row[1]]) for row in stored], said

    return run


def in_parts_of(tokens, monkeypatch):
    for module in (_plain, _passes, _loss):
        monkeypatch.setattr(module, "TOKENS_IN_A_PASS", tokens)


@pytest.mark.parametrize("flags", [[], ["--cache-gb=1"]])
@pytest.mark.parametrize("window", [None, 16])
def test_reading_in_parts_and_cutting_to_the_window_change_no_loss(window, flags, train, tmp_path, monkeypatch):
    init = with_config(PAIRS / "qwen3/drafter-weak", tmp_path / "init", trained_length=window)
    rows = [{"prompt_ids": row["prompt_ids"] + row["output_ids"][:40]} for row in ROWS if len(row["output_ids"]) > 60]
    flags = "--steps=2", "--temperature=0", f"--init={init}", *flags
    with monkeypatch.context() as uncut:
        uncut.setattr("dspark_plugin.commands.train._run.added_window", lambda *given: None)
        whole, answers, _ = train("whole", rows, *flags)
    in_parts_of(13, monkeypatch)
    parts, same_answers, _ = train("parts", rows, *flags)
    assert (parts["loss"], same_answers) == (pytest.approx(whole["loss"], rel=2e-3), answers)
    config = json.loads((tmp_path / "parts/config.json").read_text())
    assert config["trained_length"] == window
    assert config["trained_for"] == {"name": "target", "weights": weights_fingerprint(str(QWEN3))}


def test_the_reference_decoder_reads_a_prompt_in_parts(monkeypatch):
    def rounds():
        found = decoder.generate(prompts, policy="fixed", max_new_tokens=48)
        return [(each.output_ids, each.accepted_drafts_per_round) for each in found]

    prompts = [row["prompt_ids"] + row["output_ids"][:-4] for row in ROWS]
    assert max(map(len, prompts)) > 3 * 8
    decoder = Decoder(QWEN3, PAIRS / "qwen3/drafter-markov", device="cpu")
    whole = rounds()
    in_parts_of(8, monkeypatch)
    assert rounds() == whole


def test_a_prompt_is_left_out_only_if_the_target_has_no_room_for_it(train):
    rows = [{"prompt_ids": [7] * length} for length in (5000, 8190)]
    _, texts, said = train("d", rows, "--steps=1", "--answers-per-prompt=1", "--batch-size=2")
    assert [len(prompt) for prompt, _ in texts] == [5000]
    assert "Left out 1 prompts" in said


def test_logged_answers_are_used_and_the_target_gives_those_that_are_missing(train):
    tokenizer, whole = Target(QWEN3).tokenizer, [row for row in ROWS if len(row["output_ids"]) < 96][:2]
    replies = [{"choices": [{"message": {"content": tokenizer.decode(row["output_ids"][:-1])}}]} for row in whole]
    rows = [
        {"request": {"messages": [user(whole[0]["prompt"])]}, "response": replies[1]},
        {"prompt": whole[1]["prompt"]},
    ]
    flags = "--steps=1", "--temperature=0", "--max-new-tokens=96"
    _, texts, _ = train("logged", rows, *flags, "--logged-answers")
    assert sorted(texts) == sorted((row["prompt_ids"], whole[1]["output_ids"]) for row in whole)
    _, texts, said = train("own", rows, *flags)
    assert sorted(texts) == sorted((row["prompt_ids"], row["output_ids"]) for row in whole)
    assert "--logged-answers" in said


def test_with_an_adapter_it_learns_the_adapted_targets_answers(train, tmp_path, capsys):
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=64, target_modules=["o_proj"], init_lora_weights=False)
    (adapted := get_peft_model(Target(QWEN3).model, config)).save_pretrained(tmp_path / "adapter")
    prompt = ROWS[0]["prompt_ids"]
    wanted = adapted.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)[0, len(prompt) :].tolist()
    _, [(_, answer)], _ = train(
        "d", [{"prompt_ids": prompt}], "--steps=1", "--temperature=0", f"--lora={tmp_path / 'adapter'}"
    )
    assert answer == wanted != ROWS[0]["output_ids"][:16]
    assert (
        main(
            ["train", f"--target={tmp_path / 'adapter'}", f"--prompts={tmp_path / 'd.json'}", f"--out={tmp_path / 'e'}"]
        )
        == 2
    )
    assert "is a LoRA adapter" in capsys.readouterr().err


def test_minutes_bound_every_phase_and_no_phase_is_silent(train, monkeypatch):
    """Time is made up: each of the target's passes takes two seconds, so one batch of whole answers would overrun."""
    now, forward = [time.monotonic()], type(Target(QWEN3).model).forward
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(_heartbeat, "_LOOK_SECONDS", 0.001)

    def slow(*given, **more):
        now[0] += 2
        return forward(*given, **more)

    monkeypatch.setattr(type(Target(QWEN3).model), "forward", functools.wraps(forward)(slow))
    rows, started = [{"prompt_ids": [*row["prompt_ids"], 9 + n]} for n in range(20) for row in ROWS], now[0]
    facts, _, said = train("d", rows, "--minutes=3", "--max-new-tokens=96", f"--init={PAIRS / 'qwen3/drafter-weak'}")
    assert 150 < now[0] - started <= 186
    assert facts["steps"] > 3
    assert all(f"Still {phase}" in said for phase in ("gathering answers", "measuring"))
