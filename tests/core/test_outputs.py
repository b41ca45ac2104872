"""No command writes over one of its inputs, or over a file that is not its own earlier output."""

import os
import shutil

import pytest

from dspark_plugin.cli import main
from tests.core.test_plan import recorded
from tests.support import PAIRS, ROOT, linear_profile

PAIR = f"--target={PAIRS / 'qwen3/target'} --drafter={PAIRS / 'qwen3/drafter-markov'}"
WRITERS = {
    "profile --sps p.json --out {}": "x.json",
    "profile --sps p.json --format sglang-tokens --out {}": "x.json",
    "profile --sps p.json --format sglang-additive --out {}": "x.json",
    "plan --sps p.json --concurrency 1 --block-size 1 --out {}": "x.svg",
    "calibrate --trace t.jsonl --out {}": "x.json",
    "calibrate --trace t.jsonl --report {}": "x.html",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "plots"))
    linear_profile(tmp_path / "p.json", fixed=0.01, per_token=0.001)
    recorded(tmp_path / "t.jsonl", 600)
    shutil.copy(PAIRS / "qwen3/expected/drafter-markov.jsonl", "prompts.json")
    return tmp_path


def is_refused(command, folder, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    status = main(command.split())
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
    return status == 2 and "Name another" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *WRITERS.items(),
        ("calibrate --trace t.jsonl --out x.json", "x.report.html"),
        *((f"{command} {PAIR} --out x.html", name) for command in ("eval", "bench") for name in ("x.html", "x.json")),
        (f"eval {PAIR} --out .", "report.json"),
    ],
)
def test_an_unrelated_file_is_left_alone(command, name, folder, capsys):
    shutil.copy(ROOT / "tests/data/reference-pairs/qwen3/target/config.json", name)
    assert is_refused(command.format(name), folder, capsys)


@pytest.mark.parametrize(
    ("command", "name"), [*WRITERS.items(), (next(each for each in WRITERS if "plan" in each), "x.png")]
)
def test_a_command_can_be_run_again(command, name, folder):
    (folder / name).touch()  # as mktemp leaves it
    assert [main(command.format(name).split()) for _ in range(2)] == [0, 0]
    assert (folder / name).stat().st_size > 0


@pytest.mark.parametrize(
    "command",
    [
        "profile --sps p.json --out p.json --format sglang-tokens",
        "profile --sps p.json --out ./plots/../p.json",
        "profile --sps p.json --out link.json",
        "profile --sps p.json --out hard.json",
        "profile --sps p.json --out copy.json --format sglang-tokens",
        "profile --sps p.json --out /dev/null",
        f"profile {PAIR} --out same --trace same",
        f"profile {PAIR} --prompts prompts.json --trace prompts.json",
        "calibrate --trace t.jsonl --out t.jsonl",
        "calibrate --trace t.jsonl --out same --report same",
        f"eval {PAIR} --prompts prompts.json --out prompts.html",
    ],
)
def test_an_input_or_another_output_is_left_alone(command, folder, capsys):
    (folder / "plots").mkdir()
    os.symlink("p.json", "link.json")
    os.link("p.json", "hard.json")
    shutil.copy("p.json", "copy.json")
    assert is_refused(command, folder, capsys)


def test_a_link_is_written_through(folder):
    os.symlink("real.json", "link.json")
    assert main(["profile", "--sps=p.json", "--out=link.json"]) == 0
    assert (folder / "link.json").is_symlink()
    assert "dspark-profile" in (folder / "real.json").read_text()
