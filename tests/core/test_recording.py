"""A server's trace loses no round in silence: under rotation, at its limit, or beside another server."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from dspark_plugin.runtime.serving import _recording, _writers
from dspark_plugin.runtime.serving._recording import append, open_trace
from dspark_plugin.scheduler import Outcome
from dspark_plugin.scheduler.confidence._trace import Trace, load_recording, load_trace
from dspark_plugin.support._errors import InputError
from tests.support import CLEAN_ENV, ROOT, eventually

FORMATS = ROOT / "tests/data/formats"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_writers, "PAUSE_SECONDS", 0.01)
    return tmp_path / "t.jsonl"


def numbered(*numbers):
    """Rounds that can be told apart by their first logit."""
    count = len(numbers)
    return Trace(np.array([[n, 0, 0] for n in numbers]), np.full(count, 3), np.ones(count, int), np.zeros(count, int))


def numbers_in(path):
    return load_trace(path).logits[:, 0].tolist()


def step(number):
    """One round with a draft, and two plain ones."""
    lengths, logits = np.array([3, 0, 0]), np.full((3, 3), float(number))
    contexts = np.array([50, 10, 30])
    return Outcome(
        ids="abc",
        proposed=lengths,
        verify_lens=lengths,
        accepted=lengths // 3,
        confidence_logits=logits,
        contexts=contexts,
    )


def test_a_step_gives_a_line_for_each_block_and_one_for_its_plain_rounds(path):
    _writers.TraceWriter(path, 3)(step(2))
    eventually(lambda: path.exists() and path.read_text().count("\n") == 3)
    assert list(map(json.loads, path.read_text().splitlines())) == [
        {"format": "dspark-trace", "version": 3, "block_size": 3},
        {
            "step": 0,
            "source": "drafter",
            "context": 50,
            "logits": [2] * 3,
            "verified": 3,
            "accepted": 1,
            "kind": "greedy",
        },
        {"step": 0, "source": "none", "context": 20, "rounds": 2},
    ]


@pytest.mark.parametrize("rotate", ["move", "copy and delete", "copy and empty"])
def test_after_rotation_each_part_opens_and_a_launch_goes_on(rotate, path):
    parts = [path.with_name(name) for name in "ab"]
    for number, part in enumerate(parts):
        append(path, 3, numbered(number).lines().encode())
        (shutil.move if rotate == "move" else shutil.copy)(path, part)
        path.write_bytes(b"") if rotate == "copy and empty" else path.unlink(missing_ok=True)
    append(path, 3, numbered(2).lines().encode())
    open_trace(path, 3)
    assert [numbers_in(part) for part in (*parts, path)] == [[0], [1], [2]]
    path.write_bytes(b"".join(part.read_bytes() for part in (*parts, path)))
    assert numbers_in(path) == [0, 1, 2], "joined again"


@pytest.mark.parametrize("lines_lost", [0, 1], ids=["whole", "with no header"])
def test_a_trace_of_version_1_opens_and_is_added_to(lines_lost, path):
    path.write_text("".join((FORMATS / "trace-1.jsonl").read_text().splitlines(keepends=True)[lines_lost:]))
    before = numbers_in(path)
    with path.open("a") as file:
        file.write('{"logits": [1.0, ')  # as a server that is killed leaves it
    for number in (7, 8):
        append(path, 3, numbered(number).lines().encode())
    assert numbers_in(path) == [*before, 7, 8]
    assert [json.loads(line).get("version") for line in path.read_text().splitlines()] == [3] + [None] * 5


def test_at_its_limit_it_keeps_the_latest_rounds_and_says_so_once(path, monkeypatch, caplog):
    monkeypatch.setattr(_recording, "MAX_BYTES", 4000)
    writer = _writers.TraceWriter(path, 3)
    for number in range(200):
        writer._waiting.append((number, step(number)))
        writer.write()
        kept = numbers_in(path)
        assert kept == list(range(number + 1 - len(kept), number + 1))
        assert path.stat().st_size <= 4000
        assert number < 30 or path.stat().st_size > 1700
    assert caplog.text.count("older half is dropped") == 1


@pytest.mark.parametrize("then", ["a launch", "another server's rotation"])
def test_the_part_that_a_kill_during_rotation_leaves_is_removed(then, path, monkeypatch):
    lines = numbered(*range(60)).lines().encode()
    append(path, 3, lines)
    program = f"""
import os, pathlib
from dspark_plugin.runtime.serving import _recording
_recording.MAX_BYTES, os.fsync = 4000, lambda file: os.kill(os.getpid(), 9)
_recording.append(pathlib.Path({str(path)!r}), 3, {lines!r})
"""
    assert subprocess.run([sys.executable, "-c", program], env=CLEAN_ENV, cwd=ROOT).returncode == -signal.SIGKILL
    assert len(list(path.parent.glob(".*.partial"))) == 1
    assert numbers_in(path) == list(range(60))
    monkeypatch.setattr(_recording, "MAX_BYTES", 4000)
    open_trace(path, 3) if then == "a launch" else append(path, 3, lines)
    assert not list(path.parent.glob(".*.partial"))


def test_reading_takes_little_more_memory_than_the_arrays(path):
    append(path, 3, numbered(*range(20_000)).lines(copies=[(4, 15, 2)] * 20_000).encode())
    tracemalloc.start()
    recording = load_recording(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    arrays = *vars(recording.drafted).values(), *vars(recording.copied).values()
    arrays += recording.plain_after, recording.beside, recording.matched
    assert recording.drafted.logits[:, 0].tolist() == list(range(20_000))
    assert (recording.copied.logits == recording.copied.logits[0]).all()
    assert peak < 1.3 * sum(array.nbytes for array in arrays)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_the_last_line_may_be_unfinished(encoding, path):
    text = (numbered(*range(3000)).lines() + '\n{"logits": [1.0, \n\n').replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert numbers_in(path) == list(range(3000))
    path.write_bytes((text + numbered(0).lines()).encode(encoding))
    with pytest.raises(InputError, match="line 3002 is not valid JSON"):
        load_trace(path)


def test_servers_that_share_a_file_lose_nothing_while_it_is_moved(path):
    def write(first):
        for number in range(first, first + 300):
            append(path, 3, numbered(number).lines().encode())

    writers, parts = [threading.Thread(target=write, args=(first,)) for first in (0, 300)], []
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers) or path.exists():
        if path.exists() and path.stat().st_size:
            parts.append(path.rename(path.with_name(str(len(parts)))))
    assert sorted(number for part in parts for number in numbers_in(part)) == list(range(600))


def test_rounds_wait_while_the_file_cannot_be_written(path, caplog):
    folder = path.with_name("gone")
    writer = _writers.TraceWriter(folder / "t.jsonl", 3)
    writer(step(1))
    eventually(lambda: "Cannot write" in caplog.text)
    folder.mkdir()
    writer(step(2))
    eventually(lambda: not writer._running)
    recording = load_recording(folder / "t.jsonl")
    drafted, plain = recording.drafted, recording.plain_after
    assert (drafted.logits[:, 0].tolist(), plain.tolist()) == ([1, 2], [2, 2])


def test_rounds_that_cannot_even_wait_are_reported(path, monkeypatch, caplog):
    monkeypatch.setattr(_writers, "_MOST_WAITING", 2)
    writer = _writers.TraceWriter(path.with_name("gone") / "t.jsonl", 3)
    for number in range(5):
        writer(step(number))
    assert caplog.text.count("it misses rounds") == 1


@pytest.mark.parametrize(
    "content",
    [
        "mine",
        '{"source": "gsm8k", "prompt": "2 + 2?"}\n',
        '{"format": "dspark-trace", "version": 2, "block_size": 5}\n',
    ],
)
def test_it_is_not_written_into_another_file(content, path):
    path.write_text(content)
    with pytest.raises(InputError, match="is not a trace of blocks of 3"):
        open_trace(path, 3)
    assert path.read_text() == content
