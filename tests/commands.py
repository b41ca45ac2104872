"""Checks on real processes that both engines share."""

import json
import shlex
import subprocess
import sys
import time

import psutil

from dspark_plugin.cli import main
from dspark_plugin.commands import EngineCommand
from dspark_plugin.decoding import Decoder
from dspark_plugin.priced import MACHINES
from dspark_plugin.scheduler.confidence import COPY_SIZE
from tests.prompts import reference_prompts
from tests.support import CLEAN_ENV, PAIRS, ROOT, expected, write_json

DEMO = [sys.executable, "-m", "dspark_plugin", "demo"]


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def idle_cores(processes):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(2)
    busy = cpu_seconds()
    time.sleep(4)
    return (cpu_seconds() - busy) / 4


def check_demo(engine):
    env = CLEAN_ENV | {"DSPARK_CPU": "graphs"}
    result = subprocess.run([*DEMO, "--engine", engine, "--json"], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    answers = json.loads(result.stdout)["answers"]
    assert {answer["domain"] for answer in answers} == {"maths", "code", "chat", "edit"}
    assert answers[-1]["copied_share"] > 0.3
    for answer in answers:
        assert answer["text"] in result.stderr
        assert 0 <= answer["verified_share"] <= 1
        assert 0 <= answer["plain_share"] <= 1
        # Less the token of the prefill, and give or take what the last round ran over.
        assert -1.1 < answer["rounds"] * answer["accepted_length"] - answer["tokens"] < COPY_SIZE


def check_doctor(engine):
    """With no arguments. The engine's list of plugins leaves this one out, which is the one fault."""
    env = CLEAN_ENV | {f"{engine.upper()}_PLUGINS": "another"}
    result = subprocess.run([*DEMO[:-1], "doctor", "--json"], env=env, capture_output=True, text=True)
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert ["does not load the plugin" in each["cause"] for each in findings if each["severity"] == "fault"] == [True]
    assert [each["severity"] for each in findings if each["check"] == "hooks"] == ["note"]


def doctor_serves(engine, *engine_flags, env=None):
    """The report of `dspark doctor --serve` on the tiny pair: on the GPU if there is one, and else under graphs."""
    pair = f"--target={PAIRS / 'qwen3/target'}", f"--drafter={PAIRS / 'qwen3/drafter-markov'}"
    prompts = f"--prompts={PAIRS / 'qwen3/expected/drafter-markov.jsonl'}"
    command = [*DEMO[:-1], "doctor", "--serve", f"--engine={engine}", *pair, prompts, "--json", "--", *engine_flags]
    result = subprocess.run(command, env=CLEAN_ENV | (env or {}), capture_output=True, text=True)
    print(result.stdout, result.stderr[-3000:])
    report = json.loads(result.stdout)
    assert result.returncode == any(finding["severity"] == "fault" for finding in report["findings"])
    return report


def check_doctor_serves(engine, *engine_flags, **more):
    """It finds no fault. Returns its start-up line, the drills by name, and the causes of its warnings about them."""
    report = doctor_serves(engine, *engine_flags, **more)
    assert [finding for finding in report["findings"] if finding["severity"] == "fault"] == []
    drills = {drill["name"]: drill for drill in report["serving"]["drills"]}
    assert len(drills) == 7
    assert drills["whole blocks"]["accepted_tokens"] > drills["whole blocks"]["rounds"]
    warnings = [finding["cause"] for finding in report["findings"] if finding["check"] in ("serve", "graphs")]
    return report["serving"]["startup_line"], drills, warnings


def benched(folder, *flags):
    """`dspark bench` on the tiny pair: its JSON, and its rows by arm and concurrency."""
    prompts = write_json(folder / "p.json", [{"prompt_ids": row["prompt_ids"], "domain": "<b>"} for row in expected()])
    pair = f"--target={PAIRS / 'qwen3/target'}", f"--drafter={PAIRS / 'qwen3/drafter-markov'}", f"--prompts={prompts}"
    load = "--concurrency=1,3", "--repeats=2", "--requests=2", "--max-new-tokens=64", f"--out={folder}", "--json"
    result = subprocess.run([*DEMO[:-1], "bench", *pair, *load, *flags], env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    report, page = json.loads(result.stdout), (folder / "report.html").read_text()
    assert "<svg" in page
    assert "<td><b>" not in page
    assert "<th>&lt;b&gt;</th>" in page
    assert ("Simulated, and not measured on a GPU" in page) == report["simulated"] == ("--priced=h100" in flags)
    if not report["simulated"] or "--arms=adaptive" in flags:  # a priced run rehearses only for those arms
        assert [verdict["concurrency"] for verdict in report["plugin"] if verdict["allowed_speed_up"] >= 1] == [1, 3]
    assert any(verdict["estimated_speed_up"] for verdict in report["plugin"])
    for row in report["rows"]:
        assert row["same_as_plain"] == 1
        assert row["requests"] == {1: 4, 3: 6}[row["concurrency"]]
        assert row["kv_tokens"] > 0
        assert (row["accepted_length"] is None) == (row["arm"] in ("plain", "slowed"))
    return report, {(row["arm"], row["concurrency"]): row for row in report["rows"]}


def benched_on_the_priced_clock(folder, engine, *flags):
    """A second server of the plugin gives the very same figures, and useless launches cost what they should."""
    launch = EngineCommand(
        engine=engine, device="CPU", target="", drafter=str(PAIRS / "qwen3/drafter-markov"), block_size=7
    )
    twin = f"--arm=twin=DSPARK_PLUGIN=on {shlex.join(launch.speculation(7))}"
    slowed = f"--arm=slowed=PYTHONPATH={ROOT / 'tests/useless_launches'}"
    report, rows = benched(folder, "--priced=h100", twin, slowed, *flags)
    assert report["failed"] == {}
    for users in (1, 3):
        assert rows["twin", users]["tokens_per_s"] == rows["plugin", users]["tokens_per_s"]
        assert rows["plugin", users]["speed_up"]["value"] > 2
    plain_ms, slowed_ms = (rows[arm, 1]["tpot_ms"]["p50"] for arm in ("plain", "slowed"))
    assert 5.5 < plain_ms < 6.5, "as an H100 reads 15 GB"
    # Every step pays the device's time for them. An answer's first step may also wait for the host to launch them.
    machine, seconds_each = MACHINES["h100"], (slowed_ms - plain_ms) / 1000 / 50
    assert 0.98 * machine.kernel_seconds < seconds_each < machine.kernel_seconds + machine.launch_seconds / 63
    return rows


def trained_through(server, folder):
    """A drafter from a short run of `dspark train` on this server's answers, and its greedy rounds by the reference."""
    prompts, target = reference_prompts(folder / "prompts.json", 90), PAIRS / "qwen3/target"
    flags = f"--prompts={prompts}", f"--out={folder / 'd'}", "--steps=16", "--anchors=16", "--max-new-tokens=32"
    assert main(["train", f"--target={target}", f"--url={server.url}/v1", "--device=cpu", *flags]) == 0
    runs = Decoder(target, folder / "d", device="cpu").generate(
        [row["prompt_ids"] for row in expected()], policy="fixed"
    )
    rounds = [len(run.accepted_drafts_per_round) for run in runs]
    assert sum(rounds) < 0.8 * sum(len(row["output_ids"]) for row in expected())
    return folder / "d", rounds
