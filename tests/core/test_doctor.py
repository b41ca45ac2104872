"""`dspark doctor` on configs, tables and calibrations."""

import json
import random
import re
import shutil
import subprocess
import sys

import pytest

from dspark_plugin.cli import main
from tests.support import CLEAN_ENV, PAIRS, ROOT, SHARED, SPECULATORS, write_json

FIELD, QWEN3 = SHARED / "field", PAIRS / "qwen3/target"
DRAFTER = json.loads((PAIRS / "qwen3/drafter-markov/config.json").read_text())
TARGET = json.loads((QWEN3 / "config.json").read_text())
needs_field_files = pytest.mark.skipif(not FIELD.exists(), reason="third parties' files are not in the repository")


def doctor(capsys, *arguments):
    capsys.readouterr()
    status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    print(report)
    assert status == bool(faults(report))
    assert all(finding["cause"] and finding["fix"] for finding in report["findings"])
    return report


def faults(report, severity="fault"):
    found = [finding for finding in report["findings"] if finding["severity"] == severity]
    return {finding["check"]: f"{finding['cause']}. {finding['fix']}" for finding in found}


def test_sound_configs_give_only_a_note_of_what_was_left_out(tmp_path, capsys):
    files = write_json(tmp_path / "t.json", TARGET), write_json(tmp_path / "d.json", DRAFTER)
    report = doctor(capsys, "--target", files[0], "--drafter", files[1])
    assert [(finding["severity"], finding["check"]) for finding in report["findings"]] == [("note", "skipped")]
    wanted = {
        "dialect": "deepspec",
        "block_size": 7,
        "target_layer_ids": [0, 1, 2],
        "markov_rank": 32,
        "head": "vanilla",
    }
    assert report["drafter"].items() >= wanted.items()


@pytest.mark.parametrize(
    ("drafter", "target", "flags", "severity", "check", "words"),
    [
        ({}, {"hidden_size": 256}, [], "fault", "sizes", "hidden size of 128"),
        ({}, {"text_config": {"vocab_size": 700}}, [], "fault", "sizes", "this one's is 700"),
        ({}, {"num_hidden_layers": 2}, [], "fault", "sizes", "the target has 2"),
        ({}, {"num_hidden_layers": 6}, [], "fault", "sizes", "target of 4 layers"),
        ({"target_layer_ids": [0, 1, 3]}, {}, [], "fault", "taps", "last layer"),
        ({"target_layer_ids": [2, 1, 0]}, {}, [], "fault", "taps", "do not rise"),
        ({"target_layer_ids": [-1, 1, 2]}, {}, [], "warning", "taps", "embedding"),
        ({"num_target_layers": 30}, {"num_hidden_layers": 30}, [], "warning", "taps", "first quarter"),
        ({"mask_token_id": 640}, {}, [], "fault", "config", "outside a 'vocab_size'"),
        ({"mask_token_id": 3}, {}, [], "warning", "mask token", "ends a text"),
        ({}, {"eos_token_id": [7, 8]}, [], "warning", "tokenizer", "another tokenizer"),
        ({"max_position_embeddings": 100}, {}, [], "warning", "length limit", "100 and the target's 8192. vLLM raises"),
        ({}, {"dtype": "float16"}, [], "warning", "dtype", "bfloat16"),
        ({}, {}, ["--block-size=9"], "warning", "block size", "trained on 7"),
    ],
)
def test_each_static_check(drafter, target, flags, severity, check, words, tmp_path, capsys):
    files = write_json(tmp_path / "t.json", TARGET | target), write_json(tmp_path / "d.json", DRAFTER | drafter)
    assert words in (
        said := faults(doctor(capsys, "--target", files[0], "--drafter", files[1], *flags), severity)[check]
    )
    is_for_another_target = check in ("sizes", "tokenizer")
    assert bool(re.search(r"\btrain\b", said, re.IGNORECASE)) == ("copies alone" in said) == is_for_another_target


@pytest.mark.parametrize(
    ("name", "words"),
    [("K3DSparkModel", "only vLLM can"), ("LingDSparkModel", "only SGLang can"), ("NextDSparkModel", "is newer than")],
)
def test_a_family_that_only_engines_run_is_named_and_not_passed(name, words, tmp_path, capsys):
    assert main(["doctor", "--json", "--drafter", str(write_json(tmp_path / "d.json", {"architectures": [name]}))]) == 2
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert words in finding["cause"]
    assert "the plugin then schedules it" in finding["cause"]


@pytest.mark.parametrize("rise", [0, 0.2])
@pytest.mark.parametrize("seed", range(5))
def test_a_cost_table_must_rise_beyond_its_noise(seed, rise, tmp_path, capsys):
    rates = [50 / (1 + rise * (at / 11) ** 2 + random.Random(12 * seed + at).uniform(-0.02, 0.02)) for at in range(12)]
    table = {"sample_batch_tokens": [2**at for at in range(12)], "sample_steps_per_sec": rates}
    found = faults(doctor(capsys, "--sps", write_json(tmp_path / "t.json", table)))
    assert ("beyond its noise" in found.get("cost table", "")) == bool(found) == (not rise)


def test_tokenizers_that_differ_and_a_mask_that_is_text(tmp_path, capsys):
    tokenizer = json.loads((QWEN3 / "tokenizer.json").read_text())
    first, second = list(vocabulary := tokenizer["model"]["vocab"])[300:302]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    write_json(tmp_path / "tokenizer.json", tokenizer)
    write_json(tmp_path / "config.json", DRAFTER | {"mask_token_id": 400})
    report = doctor(capsys, "--target", QWEN3, "--drafter", tmp_path)
    assert "differ in 2 tokens" in faults(report)["tokenizer"]
    assert "ordinary text" in faults(report, "warning")["mask token"]


def test_a_flattened_speculators_config_is_flagged_and_still_described(tmp_path, capsys):
    config = json.loads((SPECULATORS / "anchor-predicts/config.json").read_text())
    report = doctor(capsys, "--drafter", write_json(tmp_path / "c.json", config | {"target_layer_ids": [1, 3]}))
    assert "Set 'target_layer_ids' to [0, 2]" in faults(report)["config"]
    assert report["drafter"]["target_layer_ids"] == [0, 2]


def by_tokens(*milliseconds):
    tokens = [2**power for power in range(len(milliseconds))]
    return {"sample_batch_tokens": tokens, "sample_steps_per_sec": [1000 / each for each in milliseconds]}


def additive(alpha, theta):
    return {
        "bias_seconds": 0.02,
        "bs_probes": [1, 8],
        "alpha_seconds": alpha,
        "m_probes": [0, 64],
        "theta_seconds": theta,
    }


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (by_tokens(20, 19.8, 25, 24.5, 40), None),
        (additive([0, 0.002], [0, 0.01]), None),
        (by_tokens(20), "never rises"),
        (by_tokens(20, 20, 20.01), "never rises"),
        (additive([0, 0.002], [0, -1e-6]), "never rises"),
        (by_tokens(20, 30, 24, 40), "from 30.00 ms to 24.00 ms at 4"),
        (additive([0, -0.005], [0, 0.01]), "as requests rise"),
        (by_tokens(20, 30) | {"sample_batch_tokens": [1]}, "must match"),
    ],
)
def test_cost_tables(table, words, tmp_path, capsys):
    found = faults(doctor(capsys, "--sps", write_json(tmp_path / "t.json", table)))
    assert words in found["cost table"] if words else found == {}


@pytest.mark.parametrize("profile", sorted((ROOT / "sps_profiles").glob("*.json")), ids=lambda path: path.stem)
def test_the_shipped_profiles_pass(profile, capsys):
    assert faults(doctor(capsys, "--sps", profile)) == {}


@pytest.mark.parametrize(
    ("temperatures", "severity"),
    [([1.2] * 7, None), ([1] * 5, "fault"), ([0] * 7, "fault"), ([1] * 9, "warning"), ([40] * 7, "warning")],
)
def test_calibrations(temperatures, severity, tmp_path, capsys):
    files = write_json(tmp_path / "s.json", {"temperatures": temperatures}), write_json(tmp_path / "d.json", DRAFTER)
    findings = doctor(capsys, "--sts", files[0], "--drafter", files[1])["findings"]
    assert [each["severity"] for each in findings if each["check"] == "calibration"] == [severity] * bool(severity)


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--drafter", None, "Check the path"),
        ("--drafter", "{", "not valid JSON"),
        ("--drafter", json.dumps(TARGET), "Is it the target?"),
        ("--target", json.dumps(DRAFTER), "Give it as --drafter"),
        ("--sps", json.dumps(TARGET), "not a cost profile"),
        ("--sts", "{}", "not a calibration"),
        ("--sps", "[" * 10**6, "nested"),
        ("--prompts", '{"topic": "a"}', "line 1"),
    ],
    ids=range(8),
)
def test_unusable_input_exits_2(flag, content, words, tmp_path, capsys):
    if content is not None:
        (tmp_path / "f.json").write_text(content)
    assert main(["doctor", flag, str(tmp_path / "f.json")]) == 2
    assert words in capsys.readouterr().err


def test_a_config_saved_on_windows_gives_the_same_findings(tmp_path, capsys):
    config = DRAFTER | {"target_layer_ids": [0, 1, 3]}
    wanted = doctor(capsys, "--drafter", write_json(tmp_path / "c.json", config))
    shouted = json.dumps({key.upper(): value for key, value in config.items()}, indent=2)
    (tmp_path / "c.json").write_bytes(shouted.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert doctor(capsys, "--drafter", tmp_path / "c.json") == wanted


def test_static_checks_need_no_torch_and_print_cause_and_fix(tmp_path):
    folder = shutil.copytree(PAIRS / "qwen3/drafter-markov", tmp_path / "d")
    write_json(folder / "config.json", DRAFTER | {"target_layer_ids": [0, 1, 3]})
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None, safetensors=None); "
        "from dspark_plugin.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, "doctor", "--target", QWEN3, "--drafter", folder]
    result = subprocess.run(command, env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    for words in ("FAULT (taps)", "Fix: Set 'target_layer_ids'", "need torch", "1 fault found"):
        assert words in result.stdout


@needs_field_files
def test_the_files_from_the_field(capsys):
    paths = {
        "--drafter": FIELD.glob("drafters/*.json"),
        "--sps": FIELD.glob("sps/*"),
        "--target": FIELD.glob("targets/*"),
    }
    flagged = {path.name for flag, each in paths.items() for path in each if faults(doctor(capsys, flag, path))}
    assert flagged == {"Qwen3-0.6B-DSpark.config.json", "qwen3-14b_rtxpro6000.additive.json"}
    drafter = "--drafter", FIELD / "drafters/dspark_qwen3_8b_block7.config.json"
    assert not faults(doctor(capsys, *drafter, "--target", FIELD / "targets/Qwen--Qwen3-8B.json"))
    assert "sizes" in faults(doctor(capsys, *drafter, "--target", FIELD / "targets/Qwen--Qwen3-4B.json"))
