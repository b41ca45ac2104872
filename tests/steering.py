"""What a server with `control` must do in either engine. Its key is `KEY`."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import httpx
import pytest

from dspark_plugin.cli import main
from dspark_plugin.scheduler.confidence import load_trace
from dspark_plugin.support import CONTROL_ROUTE
from tests.copying import repeating
from tests.operations import COUNT, ROWS, complete, texts
from tests.support import eventually

KEY = "right"


@pytest.fixture(scope="module", autouse=True)
def key():
    with mock.patch.dict(os.environ, DSPARK_API_KEY=KEY):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


def command(capsys, name, server, *more):
    capsys.readouterr()
    status = main([name, "--url", server.url, *more])
    said = capsys.readouterr()
    return status, said.out + said.err


def options(server):
    return server.post(CONTROL_ROUTE, {})


def eight_users(server, wanted):
    return users(server, rows := ROWS[:4] + repeating(), wanted(rows))


@contextmanager
def users(server, rows, wanted):
    """Each asks again and again, and every answer is checked. One that is wanted as text may end in any way."""
    done = threading.Event()

    def user(row, answer):
        answers = 0
        while not done.is_set():
            [found] = texts(server, [(row, {})])
            assert (found[0][0] if isinstance(answer, str) else found) == answer
            answers += 1
        return answers

    with ThreadPoolExecutor(8) as pool:
        asking = [pool.submit(user, *pair) for pair in zip(rows, wanted, strict=True)]
        try:
            yield
        finally:
            done.set()
        assert all(user.result() for user in asking)


def over_some_steps(server, steps=40):
    before = server.counters()
    eventually(lambda: (server.counters() - before)["dspark_steps_total"] >= steps)
    added = server.counters() - before
    return {name: added[f"dspark_{name}_tokens_total"] for name in ("proposed", "verified", "copied")} | {
        name: added[f"dspark_{name}_total"] for name in ("steps", "replayed_steps", "controller_errors")
    }


def check_every_policy_under_load(server, plain, capsys, *, graphs=True, ranks=1):
    turns = [
        "policy=auto",
        "policy=plain",
        "budget_fraction=0.4",
        "policy=plain",
        "policy=auto copy=false",
        "copy=true",
    ]
    with eight_users(server, lambda rows: texts(plain, [(row, {}) for row in rows])):
        for turn in turns:
            assert command(capsys, "set", server, *turn.split())[0] == 0
            if ranks > 1:  # each has steps of the old policy in flight, and the answer has waited for neither
                over_some_steps(server, 4 * ranks)
            count = over_some_steps(server)
            print(turn, count)
            assert count["controller_errors"] == 0
            assert count["replayed_steps"] > count["steps"] / 3 or not graphs
            assert (count["proposed"] == count["verified"] == 0) == (turn == "policy=plain")
            assert count["copied"] == 0 or turn in (turns[0], turns[-1])
            if "fraction" in turn:
                assert 0.3 < count["verified"] / count["proposed"] < 0.5
                _, said = command(capsys, "status", server)
                assert "verifies 40% of all drafts, because its policy is fixed" in said, said
        engines = json.loads(command(capsys, "status", server, "--json")[1])["engines"]
    assert {(engine["policy"], engine["options"]["copy"]) for engine in engines} == {("auto", 1)}
    assert any(engine["busy"] for engine in engines)
    total = server.counters()
    assert 0 < total["dspark_timed_steps_total"] <= total["dspark_steps_total"]


def check_refusals(server, folder, capsys):
    before = options(server)
    (folder / "link").symlink_to(folder.parent / "outside.jsonl")
    for change, words in [
        ("max_p99_step_ms=-1", "max_p99_step_ms"),
        ("budget_fraction=0.5", "has no effect under policy 'plain'"),
        ("learn=false", "needs a restart"),
        ("polcy=auto", "did you mean"),
        *((f"trace={path}", "trace_folder") for path in ("../outside.jsonl", folder.parent / "outside.jsonl", "link")),
    ]:
        status, said = command(capsys, "set", server, "policy=plain", change)
        assert (status, "nothing was changed" in said, words in said) == (2, True, True), said
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        reply = httpx.post(server.url + CONTROL_ROUTE, json={"policy": "plain"}, headers=headers, trust_env=False)
        assert reply.status_code == 401
    headers = {"Authorization": f"Bearer {KEY}"}
    for body in (b"[]", b"{", b'{"trace": "\\ud800"}', b'{"trace": "\\u0000"}', b'{"policy": null}', b"[" * 9000):
        assert httpx.post(server.url + CONTROL_ROUTE, content=body, headers=headers, trust_env=False).status_code == 400
    assert options(server) == before
    assert not (folder.parent / "outside.jsonl").exists()


def check_a_trace_starts_and_stops(server, folder, capsys):
    assert command(capsys, "set", server, "policy=auto", "trace=rounds.jsonl")[0] == 0
    assert "It records a trace" in command(capsys, "status", server)[1]
    complete(server, COUNT)
    assert command(capsys, "set", server, "trace=none")[0] == 0
    eventually(lambda: '"logits"' in (folder / "rounds.jsonl").read_text())
    assert "It records a trace" not in command(capsys, "status", server)[1]
    rounds = len(load_trace(folder / "rounds.jsonl"))
    complete(server, COUNT)
    command(capsys, "status", server)  # which takes longer than a writer waits
    assert len(load_trace(folder / "rounds.jsonl")) == rounds


def check_a_request_opts_out(server, plain, field):
    def accepted(requests):
        before = server.counters()
        assert texts(server, requests) == texts(plain, [(row, {}) for row, _ in requests])
        return (server.counters() - before)["dspark_accepted_tokens_total"]

    out, quoting = {field: {"dspark": False}}, repeating()[0]
    server.post(CONTROL_ROUTE, {"budget_fraction": 1})
    alone = accepted([(COUNT, {})])
    assert accepted([(COUNT, {}), (COUNT, out), (quoting, out)]) == alone > 0
    server.post(CONTROL_ROUTE, {"policy": "auto"})
    assert accepted([(COUNT, out), (quoting, out)]) == 0
    assert accepted([(COUNT, {}), *[(quoting, out)] * 3]) < 40


def check_no_route(server, capsys):
    status, said = command(capsys, "set", server, "policy=plain")
    assert status == 2
    assert "option `control`" in said
