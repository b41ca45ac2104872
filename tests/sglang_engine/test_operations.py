"""One server under `auto` beside a plain one: requests of every kind, the audit, and Prometheus."""

import pytest
from transformers import AutoTokenizer

from tests import operations
from tests.commands import trained_through
from tests.prometheus import check_dashboard_and_rules, needs_prometheus
from tests.sglang_engine import spies
from tests.sglang_engine.servers import server, speculation
from tests.support import PAIRS


@pytest.fixture(scope="module")
def plain():
    with server() as running:
        yield running


@pytest.fixture(scope="module")
def sglang(steep):
    with server(*speculation(**steep), spies=[spies.plain_every_third_step]) as running:
        yield running


@needs_prometheus
def test_the_dashboard_and_the_rules(sglang):
    check_dashboard_and_rules(sglang, lambda: operations.texts(sglang, operations.WITH_REPEATS))


def test_schemas_stop_strings_and_several_choices(sglang, plain):
    operations.check_schemas_stop_strings_and_several_choices(sglang, plain)


def test_penalties(sglang, plain):
    requests, wanted = operations.penalised(plain)
    assert operations.with_trimmed_blocks(sglang, requests) == wanted


def test_logprobs(sglang, plain):
    operations.check_logprobs(sglang, plain)


def test_sampled_choices(sglang):
    operations.check_sampled_choices(sglang, AutoTokenizer.from_pretrained(PAIRS / "qwen3/target").decode)


def test_length_limits(sglang, plain):
    found, wanted = operations.check_length_limits(sglang, plain)
    assert (found["choices"], found["usage"]) == (wanted["choices"], wanted["usage"])


def test_cancelled_streams(sglang, plain):
    operations.check_cancelled_streams(sglang, plain)


def test_the_audit_passes(sglang, plain, capsys):
    operations.check_audit_passes(sglang, plain, capsys)


def test_an_audit_of_two_plain_servers_is_inconclusive(plain, capsys):
    operations.check_audit_is_inconclusive(plain, plain, capsys)


def test_the_audit_passes_stock_sglang_by_its_own_counts(plain, capsys):
    with server(*speculation(), env={"DSPARK_PLUGIN": "off"}) as stock:
        report = operations.audit(stock, plain, capsys, "--sampled-tokens=200", "--max-new-tokens=16")
    assert report["greedy"]["passed"] is True
    assert report["greedy"]["verified_drafts"] > 0


def test_under_plain_the_drafter_never_runs_and_an_audit_is_inconclusive(plain, capsys):
    requests = [(row, {}) for row in operations.ROWS]
    with server(*speculation(policy="plain"), spies=[spies.on_passes]) as idle:
        with idle.counted() as count:
            assert operations.texts(idle, requests) == operations.texts(plain, requests)
        assert idle.notes("drafter") == [] != idle.notes("target")
        assert "Policy plain" in idle.startup_line
        operations.check_audit_is_inconclusive(idle, plain, capsys)
    assert count["plain_rounds"] == count["rounds"] > 0 == count["proposed_tokens"]
    assert count["replayed_steps"] == count["steps"]


def test_a_trace_that_is_rotated_under_load_loses_no_round(tmp_path):
    with server(*speculation(trace=tmp_path / "t.jsonl"), spies=[spies.plain_every_third_step]) as recording:
        operations.check_trace_rotation(recording, tmp_path / "t.jsonl")


def test_the_audit_fails_a_server_that_is_lenient_when_it_samples(plain, capsys):
    with server(*speculation("weak", policy="fixed"), spies=[spies.lenient]) as lossy:
        report = operations.audit(lossy, plain, capsys, "--sampled-tokens=1000", "--max-new-tokens=32")
    assert (report["greedy"]["passed"], report["distribution"]["passed"]) == (True, False)


def test_the_audit_fails_a_server_that_accepts_drafts_unseen(plain, capsys):
    with server(*speculation("weak"), env={"SGLANG_SIMULATE_ACC_LEN": "2"}) as lossy:
        report = operations.audit(lossy, plain, capsys, "--sampled-tokens=1", "--max-new-tokens=16")
    assert "fault" in {difference["kind"] for difference in report["greedy"]["differences"]}


def test_a_drafter_trained_on_its_answers_is_served_with_its_calibration_and_no_plugin(plain, tmp_path):
    drafter, rounds = trained_through(plain, tmp_path)
    flags = speculation(drafter, confidence_sts_path=drafter / "calibration.json")
    with server(*flags, env={"DSPARK_PLUGIN": "off", "SGLANG_RAGGED_VERIFY_MODE": "compact"}) as stock:
        outputs = stock.outputs([row["prompt_ids"] for row in operations.ROWS])
        assert "STS calibration loaded" in stock.log()
    assert [output["output_ids"] for output in outputs] == [row["output_ids"] for row in operations.ROWS]
    assert [output["meta_info"]["spec_verify_ct"] for output in outputs] == rounds
