"""`dspark eval`, and `dspark calibrate` from prompts and from SGLang's recordings."""

import json
import re

import numpy as np
import pytest
import torch

from dspark_plugin.cli import main
from dspark_plugin.scheduler.confidence import load_calibration, lookup_logits
from tests.copying import repeating
from tests.core.test_calibrating import overconfident
from tests.prompts import reference_prompts
from tests.support import PAIRS, expected, write_json

TARGET = f"--target={PAIRS / 'qwen3/target'}"


def test_drafters_side_by_side_have_deepspecs_lengths(tmp_path, capsys):
    domains = {"markov": "markov", "weak": "<script>weak"}  # each was recorded on prompts of its own
    rows = [{"prompt_ids": row["prompt_ids"], "domain": domains[name]} for name in domains for row in expected(name)]
    drafters = [str(PAIRS / f"qwen3/drafter-{name}") for name in ("markov", "weak")]
    flags = f"--prompts={write_json(tmp_path / 'p.json', rows)}", "--temperature=0,1", f"--out={tmp_path / 'r'}"
    assert main(["eval", TARGET, "--drafter", *drafters, *flags, "--batch-size=24", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "r/report.json").read_text())
    assert [(run["drafter"], run["temperature"]) for run in report["runs"]] == [
        (d, t) for d in drafters for t in (0, 1)
    ]
    for name, run in zip(("markov", "weak"), report["runs"][::2], strict=True):
        answers = [row["accepted_drafts_per_round"] for row in expected(name)]
        found, whole = run["domains"][domains[name]], np.concatenate([each[:-1] for each in answers])
        assert found["accepted_length"] == pytest.approx(1 + np.concatenate(answers).mean())
        assert found["survival"] == pytest.approx([(whole > slot).mean() for slot in range(7)])
    for run in report["runs"]:
        assert np.cumprod([each or 0 for each in run["conditional_acceptance"]]) == pytest.approx(run["survival"])
        assert np.dot(run["distribution"], range(1, 9)) == pytest.approx(run["threshold_sweep"][0]["accepted_length"])
        verified = [row["verified_per_round"] for row in run["threshold_sweep"]]
        assert verified == sorted(verified, reverse=True)
        assert verified[0] == 7 > verified[-1]
        assert list(run["seconds"]) == ["draft", "head", "schedule", "verify", "sample", "commit"]
        assert min(run["seconds"].values()) > 0
    page = (tmp_path / "r/report.html").read_text()
    assert page.count("<svg") == 2 * 3 * 5
    assert "&lt;script&gt;weak" in page
    assert not re.search('<script|src=|href=(?!"#)', page)


def test_acceptance_is_given_by_context_with_and_without_a_window(capsys):
    drafter, prompts = PAIRS / "qwen3/drafter-markov", PAIRS / "qwen3/expected/drafter-markov.jsonl"
    flags = [TARGET, f"--drafter={drafter}", f"--prompts={prompts}", "--context=1,300"]
    assert main(["eval", *flags, "--draft-window=off,16", "--max-new-tokens=24", "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["draft_window"] for run in runs] == ["off", 16]
    for run in runs:
        assert [row["up_to"] for row in run["by_context"]] == [256, 512]
        assert sum(row["rounds"] for row in run["by_context"]) == run["rounds"]
    assert runs[0]["by_context"] != runs[1]["by_context"]
    main(["doctor", *flags])
    assert re.search(
        r"context up to +rounds +accepted length +with window 256\n(.*\n)? +256 .*\n +512 ", capsys.readouterr().out
    )
    for command in ("eval", "doctor"):
        assert main([command, *flags[:-1], "--context=100000"]) == 2
        assert "leaves no room for an answer" in capsys.readouterr().err


def test_answers_of_one_token_give_no_figures_and_no_error(tmp_path, capsys):
    flags = f"--drafter={PAIRS / 'qwen3/drafter-weak'}", "--max-new-tokens=1", f"--out={tmp_path / 'r.html'}"
    assert main(["eval", TARGET, *flags]) == 0
    assert json.loads((tmp_path / "r.json").read_text())["runs"][0]["accepted_length"] is None


def test_calibrating_from_prompts(tmp_path, capsys):
    flags = f"--drafter={PAIRS / 'qwen3/drafter-weak'}", f"--prompts={reference_prompts(tmp_path / 'p.json', 150)}"
    assert main(["calibrate", TARGET, *flags, "--batch-size=50", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["after"]["ece"] <= 0.02 < report["before"]["ece"]


class Trap:
    def __reduce__(self):
        return print, ("the pickle ran",)


def test_sglangs_recordings_are_read_as_weights_only(tmp_path, capsys):
    rounds = overconfident(np.random.default_rng(0), 4000, cut=False)
    for number, rows in enumerate(np.split(np.arange(4000), 2)):
        survived = np.arange(5) < rounds.accepted[rows, None]
        shard = {"logits": torch.tensor(rounds.logits[rows]), "prefix_mask": torch.tensor(survived).float()}
        torch.save(shard, tmp_path / f"sts.{number}.pt")
    assert main(["calibrate", "--trace", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sum(report["rounds"].values()) == 4000
    assert report["after"]["ece"] < report["before"]["ece"] / 3
    torch.save({"logits": Trap()}, tmp_path / "sts.2.pt")
    assert main(["calibrate", "--trace", str(tmp_path)]) == 2
    assert "the pickle ran" not in capsys.readouterr().out


def test_copies_lift_the_accepted_length_of_text_that_repeats(tmp_path, capsys):
    prompts = write_json(tmp_path / "p.json", [{"prompt_ids": row["prompt_ids"]} for row in repeating()])
    flags = f"--drafter={PAIRS / 'qwen3/drafter-weak'}", f"--prompts={prompts}", "--max-new-tokens=48", "--copy=true"
    assert main(["eval", TARGET, *flags, "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert run["accepted_length_with_copies"] > 1.5 * run["accepted_length"]
    assert 0 < run["copied_rounds"] <= 1


def test_a_trace_with_copies_calibrates_them(tmp_path):
    rng, rounds = np.random.default_rng(0), []
    for right in rng.random(600) < 0.2:  # a match of 8 would promise 0.8
        copied = {"match": 8, "verified": 1, "accepted": int(right)}
        rounds.append({"logits": [rng.normal()], "verified": 1, "accepted": int(rng.integers(2)), "copied": copied})
    lines = [{"format": "dspark-trace", "version": 2, "block_size": 1}, *rounds]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["calibrate", f"--trace={tmp_path / 't.jsonl'}", f"--out={tmp_path / 'c.json'}"]) == 0
    chances = load_calibration(tmp_path / "c.json", 1).for_copies(15).confidences(lookup_logits(np.array([8]), 15))
    assert chances[0, 0] == pytest.approx(0.2, abs=0.05)


def test_a_larger_tree_lifts_the_accepted_length_further(tmp_path, capsys):
    prompts = write_json(tmp_path / "p.json", [{"prompt_ids": row["prompt_ids"]} for row in expected()[:6]])
    flags = f"--drafter={PAIRS / 'qwen3/drafter-weak'}", f"--prompts={prompts}", "--max-new-tokens=48"
    assert main(["eval", TARGET, *flags, "--tree-nodes=7,31", "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert run["accepted_length"] < run["accepted_length_with_trees"]["7"] < run["accepted_length_with_trees"]["31"]
