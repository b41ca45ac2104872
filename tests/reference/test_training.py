"""`dspark train` on the reference targets."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from dspark_plugin.cli import main
from dspark_plugin.commands.train import _answers, _held_out
from dspark_plugin.decoding import Decoder
from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.support.prompts import read_prompts, tokens_of
from dspark_plugin.support.servers._process import free_port
from tests.prompts import reference_prompts
from tests.support import CLEAN_ENV, PAIRS, PRIVATE_ENV, ROOT, SPECULATORS, expected

QWEN3 = PAIRS / "qwen3/target"
SHORT = "--batch-size=4", "--anchors=8", "--max-new-tokens=16", "--device=cpu"


@pytest.fixture
def arguments(tmp_path):
    prompts = reference_prompts(tmp_path / "prompts.json", 90)
    return lambda out, *more, target=QWEN3: [
        *("train", f"--target={target}", f"--prompts={prompts}", f"--out={tmp_path / out}", "--json", *map(str, more))
    ]


@pytest.fixture
def train(arguments, capsys, monkeypatch):
    monkeypatch.setattr(_held_out, "_ROUNDS", 100)

    def run(*more, **named):
        capsys.readouterr()
        assert main(arguments(*more, **named)) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


def accepted_length(drafter, family="qwen3"):
    rows = expected(family=family)
    decoder = Decoder(PAIRS / family / "target", drafter, device="cpu")
    runs = list(decoder.generate([row["prompt_ids"] for row in rows], policy="fixed", max_new_tokens=96, batch_size=12))
    assert [run.output_ids for run in runs] == [row["output_ids"] for row in rows]
    rounds = [drafts for run in runs for drafts in run.accepted_drafts_per_round]
    return 1 + sum(rounds) / len(rounds)


def holders(folder, prompts):
    """The files there in which some prompt can be found: as text, or as tokens in digits or in binary."""
    tokenizer, long = AutoTokenizer.from_pretrained(QWEN3), [ids for ids in prompts if len(ids) > 5]
    traces = {text.encode() for ids in long for text in (tokenizer.decode(ids), str(ids)[1:-1])}
    traces |= {np.array(ids, kind).tobytes() for ids in long for kind in (np.int16, np.int32, np.int64)}
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return [path for path, content in files.items() if any(trace in content for trace in traces)]


def private_folder(folder):
    run = json.loads((folder / "training/run.json").read_text())
    return Path(os.environ["XDG_STATE_HOME"], "dspark-plugin/training", run["id"])


def check_prompts_stay_private(folder):
    private = private_folder(folder)
    tokenizer = AutoTokenizer.from_pretrained(QWEN3)
    prompts = [tokens_of(tokenizer, prompt, 0) for prompt in read_prompts(folder.parent / "prompts.json")]
    assert holders(folder, prompts) == [] != holders(private, prompts)
    assert stat.S_IMODE(private.stat().st_mode) == 0o700
    return private


def test_it_learns_and_leaves_a_calibrated_checkpoint_in_deepspecs_format(train, tmp_path):
    facts = train("d", "--steps=40", "--anchors=24", "--max-new-tokens=72", "--device=cpu", "--keep-answers")
    folder, theirs = tmp_path / "d", PAIRS / "qwen3/drafter-markov"
    assert accepted_length(folder) > 1.3 * accepted_length(PAIRS / "qwen3/drafter-weak")
    assert load_file(folder / "model.safetensors").keys() == load_file(theirs / "model.safetensors").keys()
    assert load_calibration(folder / "calibration.json", 7).bias != (0,) * 7
    assert facts["held_out"]["prompts"] > 0
    assert facts["target_revision"] in (folder / "README.md").read_text()
    assert "Weights can memorise" in (folder / "README.md").read_text()
    assert b"loss/l1" in next(folder.glob("training/logs/events.*")).read_bytes()
    check_prompts_stay_private(folder)
    assert main(["doctor", f"--target={QWEN3}", f"--drafter={folder}"]) == 0


@pytest.mark.parametrize(
    ("family", "flags", "has", "lacks"),
    [
        ("qwen3", ["--head=gated", "--block-size=3"], "markov_head.gate_proj.weight", "d2t"),
        (
            "qwen3",
            ["--head=rnn", "--taps=0,2", "--layers=1"],
            "markov_head.joint_proj.weight",
            "layers.1.mlp.up_proj.weight",
        ),
        ("qwen3", ["--head=none", "--no-embeddings"], "confidence_head.proj.weight", "lm_head.weight"),
        ("qwen3", ["--draft-vocab-size=200", "--no-embeddings"], "lm_head.weight", "embed_tokens.weight"),
        ("gemma4", ["--temperature=0"], "embed_tokens.weight", "d2t"),
    ],
)
def test_each_kind_of_drafter_trains(family, flags, has, lacks, train, tmp_path):
    facts = train("d", "--steps=12", *SHORT, *flags, target=PAIRS / family / "target")
    names = load_file(tmp_path / "d/model.safetensors").keys()
    assert has in names
    assert lacks not in names
    assert facts["loss"]["total"] < 2.5  # it starts at 3


def test_a_padded_vocabulary_drafts_as_the_reduced_one_does(train, tmp_path):
    flags, drafted = ("--steps=12", *SHORT, "--draft-vocab-size=200", "--no-embeddings"), []
    train("reduced", *flags, "--markov-rank=15")
    assert "SGLang with or without" in train("padded", *flags, "--markov-rank=16", "--pad-vocab")["served_by"]
    assert not {"d2t", "lm_head.weight"} & load_file(tmp_path / "padded/model.safetensors").keys()
    for name in ("reduced", "padded"):
        decoder = Decoder(QWEN3, tmp_path / name, device="cpu")
        [run] = decoder.generate([expected()[0]["prompt_ids"]], policy="fixed", max_new_tokens=48)
        drafted.append(run)
    assert drafted[0].accepted_drafts_per_round == drafted[1].accepted_drafts_per_round
    assert np.allclose(*(run.confidence_logits_per_round for run in drafted), atol=1e-3)


def test_fine_tuning_starts_from_the_drafter_and_improves_it(train, tmp_path):
    weak = PAIRS / "qwen3/drafter-weak"
    train("same", "--steps=1", f"--init={weak}", "--learning-rate=1e-12", *SHORT)
    before, after = (load_file(folder / "model.safetensors") for folder in (weak, tmp_path / "same"))
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    train("better", "--steps=30", f"--init={weak}", "--anchors=16", "--max-new-tokens=48", "--device=cpu")
    assert accepted_length(tmp_path / "better") > 1.1 * accepted_length(weak)


def test_fine_tuning_keeps_another_dialect(train, tmp_path):
    train("d", "--steps=2", f"--init={SPECULATORS / 'masks-predict'}", *SHORT)
    assert "speculators_config" in json.loads((tmp_path / "d/config.json").read_text())
    assert accepted_length(tmp_path / "d") >= 1


def test_a_run_that_is_killed_and_resumed_ends_where_an_unbroken_one_does(arguments, train, tmp_path, capsys):
    flags = "--steps=24", *SHORT, "--keep-answers"
    program = f"""
import os, sys, torch
from dspark_plugin.cli import main
from dspark_plugin.commands.train import _loop
torch.set_num_threads({torch.get_num_threads()})
take_step = _loop.Loop._take_step
def dying(loop, rate):
    if loop.step == 9:
        loop._save()
    if loop.step == 14:
        os.fsync = lambda file: os.kill(os.getpid(), 9)
        loop._save()
    take_step(loop, rate)
_loop.Loop._take_step = dying
main()
"""
    killed = subprocess.run([sys.executable, "-c", program, *arguments("broken", *flags)], env=CLEAN_ENV)
    assert killed.returncode == -signal.SIGKILL
    private = check_prompts_stay_private(tmp_path / "broken")
    # A second copy of the run, laid out as version 1 kept it.
    old = shutil.copytree(
        private, shutil.copytree(tmp_path / "broken", tmp_path / "old") / "training", dirs_exist_ok=True
    )
    stored = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps({key: stored[key] for key in stored.keys() - {"id"}} | {"version": 1}))
    assert main(arguments("old", *flags)) == 0
    assert "Resuming at step" in capsys.readouterr().err
    assert check_prompts_stay_private(tmp_path / "old") != private
    assert main(arguments("broken", *flags)) == 0
    assert "Resuming at step" in capsys.readouterr().err
    train("whole", *flags)
    train("other", *flags, "--seed=1")
    broken, moved, whole, other = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("broken", "old", "whole", "other")
    )
    assert broken == moved == whole != other
    assert not [*tmp_path.glob("*/training/*state*"), *private.glob("*state*")]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_of_each_version_resumes_and_its_data_is_private(version, tmp_path, monkeypatch, capsys):
    """It was stopped before its first step, with all its answers. It names the target from the root of a clone."""
    stored = shutil.copytree(ROOT / f"tests/data/formats/training-{version}", tmp_path / "stored")
    monkeypatch.setenv("XDG_STATE_HOME", str(stored / "state"))
    monkeypatch.setattr(_held_out, "_ROUNDS", 100)
    monkeypatch.setattr(_answers, "shard", lambda *args, **kwargs: pytest.fail("its answers were not found"))
    monkeypatch.chdir(ROOT)
    [answers] = (path.read_bytes() for path in stored.rglob("*.npy"))
    flags = f"--prompts={stored / 'prompts.json'}", f"--out={stored / 'out'}", "--steps=2", "--max-new-tokens=8"
    assert main(["train", f"--target={QWEN3.relative_to(ROOT)}", *flags, "--device=cpu", "--keep-answers"]) == 0
    private = check_prompts_stay_private(stored / "out")
    assert (private / "answers/0.npy").read_bytes() == answers
    assert str(private) in capsys.readouterr().err


def test_a_finished_runs_prompts_are_deleted_unless_it_was_asked_to_keep_them(train, tmp_path):
    flags, folder = ("--steps=1", *SHORT), tmp_path / "d"
    facts = train("d", *flags, "--keep-answers")
    assert train("d", *flags) == facts, "the choice is remembered"
    private, weights = check_prompts_stay_private(folder), (folder / "model.safetensors").read_bytes()
    train("longer", *flags, f"--init={folder}")
    assert not private_folder(tmp_path / "longer").exists()
    assert check_prompts_stay_private(folder), "another run's are left alone"
    assert train("d", *flags, "--no-keep-answers") == facts == train("d", *flags)
    assert not private.exists()
    assert (folder / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_an_earlier_release_finished_opens_and_loses_its_prompts(version, tmp_path, monkeypatch, capsys):
    stored = shutil.copytree(ROOT / f"tests/data/formats/training-{version}", tmp_path / "stored")
    run, facts = stored / "out/training/run.json", {"steps": 2, "served_by": "vLLM", "held_out": None}
    run.write_text(json.dumps(json.loads(run.read_text()) | {"finished": True}))
    run.with_name("summary.json").write_text(json.dumps(facts))
    monkeypatch.setenv("XDG_STATE_HOME", str(stored / "state"))
    flags = f"--prompts={stored / 'prompts.json'}", f"--out={stored / 'out'}", "--steps=2", "--max-new-tokens=8"
    assert main(["train", f"--target={QWEN3.relative_to(ROOT)}", *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == facts
    assert not list(stored.rglob("*.npy"))


def test_a_folder_that_would_hold_the_private_one_is_refused(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "d/state"))
    assert main(arguments("d", "--steps=1")) == 2
    assert "would hold your prompts" in capsys.readouterr().err


def test_a_run_that_is_stopped_while_it_answers_keeps_its_answers(arguments, train, tmp_path, monkeypatch):
    flags, shard, asked = ("--steps=40", *SHORT), _answers.shard, []

    def stopping(number, *rest):
        asked.append(number)
        if asked == [0, 1]:
            raise KeyboardInterrupt
        return shard(number, *rest)

    monkeypatch.setattr(_answers, "shard", stopping)
    assert main(arguments("broken", *flags)) == 130
    check_prompts_stay_private(tmp_path / "broken")
    assert train("broken", *flags)["loss"] == train("whole", *flags)["loss"]
    assert asked == [0, 1, 1, 0, 1]


def test_two_processes_give_the_loss_of_one(arguments, train):
    flags = "--steps=8", *SHORT, "--batch-size=9"
    torchrun = "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = [sys.executable, "-m", *torchrun, "-m", "dspark_plugin", *arguments("two", *flags)]
    result = subprocess.run(command, env=CLEAN_ENV | PRIVATE_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    two, one = json.loads(result.stdout), train("one", *flags)
    assert two["hardware"].startswith("2 ×")
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-3)
    assert two["loss"] != pytest.approx(train("half", *flags, "--batch-size=4")["loss"], rel=1e-2)


def test_minutes_end_a_run(train):
    facts = train("d", "--minutes=0.05", "--answers-per-prompt=1000", *SHORT)
    assert facts["steps"] >= 1
    assert facts["answers"] < 50_000, "its prompts would allow over 80,000"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--taps=1,3"], "last layer"),
        (["--taps=-1,1"], "embedding"),
        (["--draft-vocab-size=640"], "under the target's 640"),
        (["--head=none", "--markov-rank=8"], "no effect"),
        (["--pad-vocab"], "needs --draft-vocab-size"),
        ([f"--init={PAIRS / 'qwen3/drafter-weak'}", "--block-size=3"], "--block-size cannot change"),
        (["--url=nowhere://a"], "not a server's address"),
    ],
)
def test_bad_input_is_named_before_any_work(flags, words, arguments, tmp_path, capsys):
    assert main(arguments("d", "--steps=1", *flags)) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "d").exists()


def test_it_overwrites_neither_a_model_nor_another_run(arguments, train, tmp_path, capsys):
    shutil.copytree(PAIRS / "qwen3/drafter-weak", tmp_path / "model")
    assert main(arguments("model", "--steps=1")) == 2
    assert "would be overwritten" in capsys.readouterr().err
    first = train("d", "--steps=1", *SHORT)
    assert main(arguments("d", "--steps=2", *SHORT)) == 2
    assert "another --steps" in (said := capsys.readouterr().err)
    assert f"--init {tmp_path / 'd'}" in said
    assert train("d", "--steps=1", *SHORT) == first


@pytest.mark.gpu
def test_on_a_gpu_it_learns_in_bfloat16(needs_gpu, train, tmp_path):
    train("d", "--steps=60", "--device=cuda")
    assert accepted_length(tmp_path / "d") > 1.3 * accepted_length(PAIRS / "qwen3/drafter-weak")


def test_fine_tuning_says_when_it_has_made_a_drafter_worse(arguments, capsys, monkeypatch):
    monkeypatch.setattr(_held_out, "_ROUNDS", 100)
    init = f"--init={PAIRS / 'qwen3/drafter-markov'}"
    assert main(arguments("d", *SHORT, init, "--steps=4", "--learning-rate=0.5", "--answers-per-prompt=1")) == 0
    said = capsys.readouterr()
    facts = json.loads(said.out)
    assert facts["against_init"]["after"] < facts["against_init"]["before"]
    assert "It got worse" in said.err
    assert facts["answers"] <= 90


def test_a_padded_drafter_is_fine_tuned_on_the_tokens_that_it_can_draft(train, tmp_path):
    padded = train("p", *SHORT, "--steps=2", "--draft-vocab-size=16", "--pad-vocab", "--answers-per-prompt=1")
    tuned = train("t", *SHORT, "--steps=2", f"--init={tmp_path / 'p'}", "--answers-per-prompt=1")
    assert max(tuned["loss"].values()) < 2 * max(padded["loss"].values())
    tables = [load_file(tmp_path / name / "model.safetensors")["markov_head.markov_w2.weight"] for name in "pt"]
    assert torch.equal(tables[0][:, -1], tables[1][:, -1])
