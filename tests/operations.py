"""What each engine's server must do alike over HTTP, beside a plain one of the same target."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dspark_plugin.cli import main
from dspark_plugin.scheduler.confidence._trace import load_recording
from tests.laws import NEW_TOKENS, SIGNIFICANCE, exact_law, skewed_prompt
from tests.streaming import stream
from tests.support import PAIRS, chi_square, eventually, expected

ROWS = expected()
COUNT, RECORD, STORY = (next(row for row in ROWS if row["kind"] == kind) for kind in ("count", "record", "story"))
PROMPTS_FILE = PAIRS / "qwen3/expected/drafter-markov.jsonl"
MAX_LENGTH = 256
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["ada", "bo"]}, "age": {"enum": [3, 41]}, "active": {"type": "boolean"}},
    "required": ["name", "age", "active"],
    "additionalProperties": False,
}
# Past its end an answer is new to the drafter and goes round in circles, so some of it is copied.
WITH_REPEATS = [(row, more) for row in ROWS for more in ({}, {"ignore_eos": True, "max_tokens": 160})]
PENALTIES = [{"repetition_penalty": 2.0}, {"frequency_penalty": 2.0, "presence_penalty": 2.0}]


def complete(server, row, **more):
    model = server.model["id"]
    body = {"model": model, "prompt": row["prompt_ids"], "temperature": 0, "max_tokens": 40}
    return server.post("/v1/completions", body | more)


def texts(server, requests):
    """Sent at once, so that they share a budget."""
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = pool.map(lambda request: complete(server, request[0], **request[1]), requests)
    return [[(choice["text"], choice["finish_reason"]) for choice in reply["choices"]] for reply in replies]


def with_trimmed_blocks(server, requests):
    before = server.counters()
    found = texts(server, requests)
    added = server.counters() - before
    assert added["dspark_accepted_tokens_total"] > 0
    assert added["dspark_verified_tokens_total"] < added["dspark_proposed_tokens_total"]
    assert added["dspark_controller_errors_total"] == 0
    return found


def check_schemas_stop_strings_and_several_choices(server, plain):
    [[(whole, _)]] = texts(plain, [(COUNT, {})])
    schema = {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}}
    # Stop strings at one token after another, so that some fall inside a block.
    requests = [(COUNT, {"stop": [word]}) for word in whole.split()[3:8]]
    requests += [(RECORD, {"response_format": schema}), (STORY, {"response_format": schema})]
    requests += [(RECORD, {"n": 3, "temperature": 0.5, "top_p": 0.01})]
    wanted = texts(plain, requests)
    assert with_trimmed_blocks(server, requests) == wanted
    assert [reason for [(_, reason)] in wanted[:6]] == ["stop"] * 6
    assert json.loads(wanted[5][0][0]).keys() == SCHEMA["properties"].keys()
    assert len(wanted[-1]) == 3


def penalised(plain):
    """Requests whose text the penalties change, with that text."""
    requests = [(row, penalty) for row in (RECORD, STORY) for penalty in PENALTIES]
    wanted = texts(plain, requests)
    assert sum(a != b for a, b in zip(wanted, texts(plain, [(row, {}) for row, _ in requests]), strict=True)) >= 2
    return requests, wanted


def check_logprobs(server, plain):
    found, wanted = (complete(each, STORY, logprobs=2)["choices"][0]["logprobs"] for each in (server, plain))
    assert found["tokens"] == wanted["tokens"]
    assert found["token_logprobs"] == pytest.approx(wanted["token_logprobs"], abs=1e-3)
    for ours, theirs in zip(found["top_logprobs"], wanted["top_logprobs"], strict=True):
        assert sorted(ours.values()) == pytest.approx(sorted(theirs.values()), abs=1e-3)


def check_sampled_choices(server, decode):
    """`n` answers to one prompt share its cache, and must still be independent draws."""
    drawn = []
    for _ in range(8):
        reply = complete(server, {"prompt_ids": skewed_prompt()}, n=64, temperature=1, max_tokens=NEW_TOKENS)
        drawn += [choice["text"] for choice in reply["choices"]]
    assert chi_square(drawn, {decode(ids): chance for ids, chance in exact_law().items()}) > SIGNIFICANCE / 100


def check_length_limits(server, plain):
    """The request's own, at each place in a block, and the model's."""
    requests = [(COUNT, {"max_tokens": tokens}) for tokens in range(9, 16)]
    assert with_trimmed_blocks(server, requests) == texts(plain, requests)
    long = {"prompt_ids": ((COUNT["prompt_ids"] + COUNT["output_ids"]) * 20)[: MAX_LENGTH - 20]}
    found, wanted = (complete(each, long, max_tokens=20, ignore_eos=True) for each in (server, plain))
    assert found["choices"][0]["finish_reason"] == "length"
    return found, wanted


def cancel_a_stream(server, row):
    body = {"model": server.model["id"], "prompt": row["prompt_ids"], "max_tokens": 200, "ignore_eos": True}
    assert stream(server, body, cancel_after=0)


def check_cancelled_streams(server, plain):
    requests = [(row, {"max_tokens": 96}) for row in ROWS[:4]]
    with ThreadPoolExecutor(3) as pool:
        cancelled = pool.map(lambda row: cancel_a_stream(server, row), ROWS)
        found = with_trimmed_blocks(server, requests)
        assert len(list(cancelled)) == len(ROWS)
    assert found == texts(plain, requests)
    eventually(lambda: is_idle(server))
    assert texts(server, requests) == found


def is_idle(server):
    before = server.counters()["dspark_rounds_total"]
    time.sleep(0.5)
    return server.counters()["dspark_rounds_total"] == before


def audit(server, plain, capsys, *more):
    capsys.readouterr()
    urls = "--url", server.url, "--reference-url", f"{plain.url}/v1/"
    status = main(["audit", *urls, "--prompts", str(PROMPTS_FILE), "--json", *more])
    report = json.loads(capsys.readouterr().out)
    print(report)
    assert status == {True: 0, False: 1, None: 2}[report["passed"]]
    return report


def check_audit_passes(server, plain, capsys):
    report = audit(server, plain, capsys, "--max-new-tokens=32", "--sampled-tokens=1000", "--concurrency=8")
    assert report["passed"] or report["distribution"]["p_value"] < SIGNIFICANCE
    assert report["greedy"]["differences"] == report["warnings"] == []
    assert report["distribution"]["p_value"] > SIGNIFICANCE / 100  # these draws have no seed
    assert report["distribution"]["detectable_share"] < 0.5
    assert min(report[test]["verified_drafts"] for test in ("greedy", "distribution")) > 100


def check_audit_is_inconclusive(server, plain, capsys):
    """Of a server that verifies no draft."""
    report = audit(server, plain, capsys, "--max-new-tokens=8", "--sampled-tokens=1")
    assert report["greedy"]["differences"] == []
    assert report["passed"] is report["greedy"]["passed"] is report["distribution"]["passed"] is None
    assert any("policy fixed" in warning for warning in report["warnings"])


def check_trace_rotation(server, path):
    """The server records in `path`, which holds no round yet. It is moved away twice while requests run."""
    before, done = server.counters(), threading.Event()
    parts = [path.with_name(f"{path.name}.{number}") for number in (1, 2)] + [path]

    def load():
        while not done.is_set():
            texts(server, [(row, {}) for row in ROWS[:4]])

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load)
        try:
            for part in parts:
                eventually(lambda: path.exists() and '"logits"' in path.read_text())
                path.rename(part)
        finally:
            done.set()
        running.result()
    added = server.counters() - before

    def recorded():
        found = [load_recording(part) for part in parts]
        copies_alone = sum(part.read_text().count('"source": "copy"') for part in parts)
        return copies_alone + sum(len(each.drafted) + each.plain_after.sum() for each in found)

    eventually(lambda: round(recorded()) == added["dspark_rounds_total"])
    assert all(json.loads(line)["context"] > 0 for line in path.read_text().splitlines()[1:])
