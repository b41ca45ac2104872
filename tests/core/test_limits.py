"""Huge and useless input is refused early, in little memory and in few words. Input at the limits still opens."""

import gzip
import json
import re
import subprocess
import sys

import pyarrow
import pytest
from pyarrow import parquet

from dspark_plugin.cli import main
from dspark_plugin.drafter import DRAFTER
from dspark_plugin.runtime.serving import add_route
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.confidence import load_trace
from dspark_plugin.scheduler.cost import load_profile
from dspark_plugin.support import CONTROL_ROUTE, InputError, _progress
from dspark_plugin.support.prompts import _limits, _reading, _records, read_prompts
from tests.support import CLEAN_ENV, ROOT

MIB = 2**20
PROFILE = '{"format": "dspark-profile", "version": 2, '
MESSAGE = json.dumps({"role": "user", "content": "a" * 1000})
PLAN, CALIBRATE = ["plan", "--sps"], ["calibrate", "--trace"]
TRAIN = ["train", "--target=none", "--out=none", "--prompts"]


def write(path, start, unit, mebibytes, end=""):
    """A gzip may be many joined, so that a huge one is quick to make."""
    pack = gzip.compress if path.suffix == ".gz" else bytes
    part = pack(unit.encode() * (MIB // len(unit.encode())))
    path.write_bytes(pack(start.encode()) + part * mebibytes + pack(end.encode()))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("command", "name", "content", "words"),
    [
        (PLAN, "curve.json", (PROFILE + '"verify": {"at": [', '"x",', 14, "0]}}"), "'verify.at.0' is 'x'"),
        (PLAN, "buckets.json", (PROFILE + '"buckets": [', "0,", 14, "0]}"), "'buckets.0' is 0"),
        (PLAN, "table.json", ('{"sample_batch_tokens": [', '"",', 14, "0]}"), "'sample_batch_tokens.0' is ''"),
        (PLAN, "lists.json", (PROFILE + '"verify": [', "[[]],", 14, "0]}"), "lists, objects and keys"),
        (CALIBRATE, "trace.jsonl", ('{"logits": [', '"",', 14, "0]}"), "line 1: 'logits.0' is ''"),
        (TRAIN, "blank.jsonl.gz", ("", "\n", 16_000), "long stretch without a prompt"),
        (TRAIN, "useless.jsonl.gz", ("", '{"a": 1}\n', 16_000), "a row needs one of prompt"),
        (TRAIN, "cjk.jsonl.gz", ('{"prompt": "', "漢", 180, '"}'), "over 64 MiB"),
        (TRAIN, "list.json.gz", ("[", MESSAGE + ",", 200, MESSAGE + "]"), "over 64 MiB"),
        (TRAIN, "ids.jsonl.gz", ('{"prompt_ids": [', "300,", 200, "0]}"), "over 4,194,304 values"),
    ],
    ids=lambda value: value if isinstance(value, str) and ".json" in value else "",
)
def test_a_command_refuses_a_huge_file_within_1_gib(command, name, content, words, tmp_path):
    program = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # so that a read of hours fails
from dspark_plugin.cli import main
sys.exit(main())
"""
    line = [sys.executable, "-c", program, *command, write(tmp_path / name, *content)]
    env = CLEAN_ENV | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread reserves addresses
    result = subprocess.run(line, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr[-1000:]
    assert words in result.stderr
    assert len(result.stderr) < 2000


@pytest.mark.parametrize(
    ("flag", "content", "words"),
    [
        ("--sps", {"format": "x" * 10**5}, "where a 'dspark-profile' file is needed"),
        ("--sps", {"format": "dspark-profile", "version": 2, "x" * 10**5: 1}, "unknown key 'xxx"),
        ("--sps", {"format": "dspark-profile", "version": 2, "key": dict.fromkeys(range(5000))}, "over 4,096 keys"),
        ("--sts", {"format": "dspark-calibration", "version": 2, "scale": [0] * 10**5, "bias": [0]}, "'scale.0' is 0"),
        ("--sts", {"temperatures": [0] * 10**5}, "'temperatures.0' is 0"),
        ("--drafter", {"target_layer_ids": ["x"] * 10**5}, "lists 100,000 values"),
        ("--drafter", {"markov_head_type": "x" * 10**5}, "must be vanilla"),
        ("--drafter", {"hidden_size": [0.5] * 4000}, "'hidden_size' is [0.5"),
    ],
)
def test_a_refusal_quotes_little_of_its_file(flag, content, words, tmp_path, capsys):
    config = json.loads((DRAFTER / "config.json").read_text()) if flag == "--drafter" else {}
    (tmp_path / "config.json").write_text(json.dumps(config | content))
    assert main(["doctor", "--static", flag, str(tmp_path / "config.json")]) != 0
    assert words in (said := " ".join("".join(capsys.readouterr()).split()))
    assert len(said) < 3000
    assert not re.search(r"and [\d,]+ more|after validation", said), "it went on past the first bad value"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (json.dumps(dict.fromkeys(range(1500), 0)), "and 1,497 more"),
        (json.dumps({"k" * 16_000: 0}), "unknown key"),
        ('{"policy": ' + "[" * 500 + "]" * 500 + "}", "send a JSON object"),
    ],
    ids=["many keys", "a long key", "deep"],
)
def test_the_steering_route_answers_a_bad_body_briefly(body, words):
    pytest.importorskip("starlette", reason="an engine brings it")
    from starlette.applications import Starlette
    from starlette.testclient import TestClient

    async def ask(changes, apply):
        try:
            return [{"options": Options().steered(changes).model_dump(mode="json")}]
        except InputError as error:
            return [{"error": str(error)}]

    add_route(app := Starlette(), ask)
    reply = TestClient(app).post(CONTROL_ROUTE, content=body)
    assert (reply.status_code, words in reply.text) == (400, True)
    assert len(reply.content) < 1000


def test_a_long_valid_profile_opens_whole(tmp_path):
    points = list(range(1, 100_000))
    (tmp_path / "p.json").write_text(PROFILE + f'"verify": {json.dumps({"at": points, "seconds": points})}}}')
    assert list(load_profile(tmp_path / "p.json").verify.at) == points


@pytest.fixture
def small_limits(monkeypatch):
    for module in (_limits, _records):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 300_000)
    monkeypatch.setattr(_limits, "_MOST_WORK_WITHOUT_A_PROMPT", 2 * MIB)
    monkeypatch.setattr(_reading, "_MOST_EXCESS_UNUSABLE", 1000)


def saved(path, prompt):
    """Among short ones, so that a mean size tells nothing."""
    prompts = ["a", prompt, *["b"] * 9]
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.table({"prompt": prompts}), path)
        return path
    text = {
        ".txt": "\n".join(each.replace("\n", " ") for each in prompts),
        ".csv": "\n".join(f'"{each}"' for each in ["prompt", *prompts]),
        ".jsonl": "\n".join(json.dumps({"prompt": each}, ensure_ascii=False) for each in prompts),
        ".json": json.dumps(prompts, ensure_ascii=False),
    }[path.suffixes[0]]
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("name", ["p.txt", "p.csv", "p.jsonl", "p.json", "p.jsonl.gz", "p.parquet"])
def test_a_row_is_measured_in_bytes_in_every_format(name, small_limits, tmp_path):
    line = "\n" + "漢" * 333  # 1,000 bytes
    assert len(read_prompts(saved(tmp_path / name, "a" + line * 299))[1]) == 1 + 334 * 299
    with pytest.raises(InputError, match="too large to be a prompt"):
        read_prompts(saved(tmp_path / name, "a" + line * 301))


def test_a_list_of_very_many_messages_is_no_conversation(tmp_path, monkeypatch):
    monkeypatch.setattr(_records, "MAX_ROW_MESSAGES", 10)
    (tmp_path / "p.json").write_text(f"[{','.join([MESSAGE] * 11)}]")
    with pytest.raises(InputError, match="lists over 10 messages"):
        read_prompts(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("p.txt", "", "\n"),
        ("p.txt.gz", "", " \n"),
        ("p.csv", "prompt,id\n", ",\n"),
        ("p.csv.gz", "prompt,id\n", ",7\n"),
        ("p.jsonl", "", " "),
        ("p.jsonl", "", "{}\n"),
        ("p.jsonl", "", "[]"),
        ("p.jsonl", "", "{damaged\n"),
        ("p.jsonl", "", "damaged\n"),
        ("p.jsonl", "", json.dumps({"id": "x" * 10**5})),
        ("p.jsonl", "", json.dumps({"id": [0] * 10**4})),
        ("p.jsonl", "", '{"id": 1}\n' * 9 + '{"prompt": "a"}\n'),
        ("p.json", "[", ","),
        ("p.json", "[", "7,"),
    ],
    ids=lambda value: value[:12],
)
def test_a_useless_file_is_refused_before_its_end(name, start, unit, small_limits, tmp_path):
    """Its last byte would be refused as no text."""
    with pytest.raises(InputError, match=r"long stretch without a prompt|of the first [\d,]+ rows"):
        read_prompts(write(tmp_path / name, start, unit, 3, "\0"))


def test_useless_stretches_between_prompts_do_not_add_up(small_limits, tmp_path):
    rows = json.dumps({"prompt": "a" * 200_000}) + "\n{damaged\n" + "{}\n" * 300 + '{"prompt": "b"}' + "\n" * 3000
    (tmp_path / "p.jsonl").write_text(rows * 12)
    assert list(read_prompts(tmp_path / "p.jsonl")) == ["a" * 200_000, "b"] * 12


def test_an_object_of_very_many_keys_is_not_searched_for_a_prompt(tmp_path, capsys):
    table = dict.fromkeys(range(70_000), 1)
    (tmp_path / "p.json").write_text(json.dumps([table, {"table": table, "body": {"question": "a"}}]))
    assert list(read_prompts(tmp_path / "p.json")) == ["a"]
    assert "item 1: it has over 65,536 keys" in capsys.readouterr().err


def test_json_within_a_string_may_not_nest_deeply_either(tmp_path):
    row = {"prompt": "a", "chat_template_kwargs": '{"a": ' * 100 + "1" + "}" * 100}
    (tmp_path / "p.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match="must hold an object"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("read", "name"),
    [(read_prompts, "training-1/prompts.json"), (load_trace, "trace-2.jsonl")],
    ids=["prompts", "trace"],
)
def test_only_a_long_read_shows_progress(read, name, monkeypatch, capsys):
    path = ROOT / "tests/data/formats" / name
    for seconds, said in ((3600, ""), (0, f"Reading {path}: 0 MiB so far\n")):
        monkeypatch.setattr(_progress, "_FIRST_SECONDS", seconds)
        assert len(read(path))
        assert capsys.readouterr() == ("", said)
